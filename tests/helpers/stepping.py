"""A wall clock that a test can step under running programs, and a scheduler that lives by it."""

import signal
import time
from datetime import datetime
from pathlib import Path

import psutil

from helpers.containers import Container
from helpers.sandbox import alive, fake_clock, until


def instant_of(text):
    return int(datetime.fromisoformat(text).timestamp())


class Clock:
    """It runs at the real speed between steps. It needs a box, whose /etc it is kept in."""

    def __init__(self, instant):
        self.file = Path("/etc/test-clock")
        self.env = fake_clock("") | {"FAKETIME_NO_CACHE": "1"}
        self.env["FAKETIME_TIMESTAMP_FILE"] = str(self.file)
        del self.env["FAKETIME"]
        self.set(instant)

    def set(self, instant):
        draft = self.file.with_suffix(".draft")
        draft.write_text(f"{instant - time.time() + 0.01:+.3f}\n")
        draft.rename(self.file)


def recorded_instants(host):
    """List how far the scheduler on a host has seen to each line, by its record."""
    records = (path for path in host.spool.glob(".*--cron*/*") if "." not in path.name)
    words = (word for path in records for word in path.read_text().split())
    return [int(word.partition("=")[2]) for word in words if word.startswith("instant=")]


class SteppedContainer(Container):
    """A container whose scheduler and lines see one Clock.

    The daemon of a claim or of a restarted run is a fresh program, and sees the real clock.
    """

    def __init__(self, box, instant):
        super().__init__(box)
        self.clock = Clock(instant)

    def start(self, *options, env=(), wait=True):
        super().start(*options, env=self.clock.env | dict(env), wait=wait)

    def step(self, instant):
        """Set the clock, and wake the scheduler, which could take a minute to notice."""
        self.clock.set(instant)
        self.send(signal.SIGCONT)

    def settle(self, instant):
        """Wait until the scheduler has seen to all runs up to an instant, and they have ended."""

        def is_idle():
            children = psutil.Process(self.pid).children()
            return not any(alive(child.pid) for child in children) and not self.host.states()

        until(lambda: min(recorded_instants(self.host)) >= instant, "the record to move on")
        until(is_idle, "all runs to end")
