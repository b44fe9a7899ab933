"""The crash sweep for --cron: hit each system call of a launch, and restart the scheduler."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from helpers import sweeps
from helpers.containers import SET_UP, UID, UNSHARE
from helpers.sandbox import DEADLINE, NX, alive, iso, lines, until
from helpers.stepping import SteppedContainer, instant_of, recorded_instants
from helpers.sweeps import TRACER, clear

pytestmark = [pytest.mark.slow, pytest.mark.needs("root", "setpriv", "faketime")]

DUE = instant_of("2027-01-04T02:00:00+00:00")
BEFORE, AFTER = DUE - 1800, DUE + 1800
ACCEPTED = ("once", "repeated in the gap", "held")
FOLDERS = ("/var/noexcuses", f"/var/noexcuses/.noexcuses.--cron.{UID}")  # synced after a rename
PATIENCE = 0.5  # for those who sit out a pause after a fault, before the restart comes


def process_of(point):
    return point.partition(":")[0]


class Trial:
    """A new scheduler that starts its line's first run on time.

    The variant `machine` has it as pid 1 of a container. In the others it runs on a host, where its
    children outlive it and meet its successor.
    """

    scenario, runs, arguments = "--cron punctual", (DUE,), ("",)

    def __init__(self, box, variant):
        self.box, self.variant = box, variant
        self.top = self.victim = None  # what start() has started, and the traced scheduler
        self.depth = 0  # how many generations below the top the scheduler is
        self.app = SteppedContainer(box, BEFORE)
        self.host, self.records = self.app.host, box.folder("records")
        self.job = box.script(
            "job",
            f"""trap '' TERM; cd {self.records}; run=$NOEXCUSES_SCHEDULED$1
exec 9>>lock.$run; flock -n 9 || echo $run >>overlaps
echo $run >>successes""",
        )
        # The end of the plain line has the record written while the wrapper is still starting.
        command = "; ".join(f"noexcuses -d0 {self.job} {word}" for word in self.arguments)
        self.app.write(f"0,10 2 * * * {command}", "0 2 * * * true")

    def start(self, *tracer):
        """Start a scheduler, under a tracer if one is given."""
        app = self.app
        command = app.as_its_user(NX, "--json", "--cron", app.file, env=app.clock.env)
        if self.variant == "machine":
            command = (*UNSHARE, "sh", "-c", SET_UP, os.urandom(6).hex(), *command)
        self.depth = bool(tracer) + (self.variant == "machine")
        with app.err.open("a") as err:
            env = {"BOX": str(self.box.dir)}
            self.top = self.host.start(*tracer, *command, env=env, cwd=app.file.parent, stderr=err)

    def scheduler(self):
        """Give the latest scheduler's process, or None if it has ended."""
        with suppress(psutil.Error, IndexError):
            process = psutil.Process(self.top.pid)
            for _ in range(self.depth):
                process = process.children()[0]
            return process if alive(process.pid) else None
        return None

    def is_at_rest(self, instant):
        """Tell whether the scheduler has seen to all up to an instant, and is alone."""
        if min(recorded_instants(self.host), default=0) < instant:
            return False
        if len(self.host.states()) > self.has_held():
            return False
        return len(self.host.processes()) <= self.depth + 1

    def has_held(self):
        """Tell whether a run is held because a later job of its line has overtaken it."""
        return bool(self.app.notices("not the one before it"))

    def has_started(self):
        return bool(self.app.notices(" guarded"))

    def is_hit(self):
        return self.top.poll() is not None

    def prepare(self):
        self.app.clock.set(BEFORE)

    def play(self):
        """Make the run come due, once the scheduler has nothing else to do."""
        until(lambda: self.is_hit() or (self.has_started() and self.is_asleep()), "the start")
        self.app.clock.set(DUE)
        self.send(signal.SIGCONT)

    def is_asleep(self):
        with suppress(psutil.Error, AttributeError):
            scheduler = self.scheduler()
            return scheduler.status() == psutil.STATUS_SLEEPING and not scheduler.children()
        return False

    def send(self, number):
        with suppress(psutil.Error, AttributeError):
            self.victim.send_signal(number)

    def crash(self, point):
        """Play the scenario up to a point, and give what the tracer has seen."""
        self.host.crash()
        with suppress(ChildProcessError):  # the orphans of earlier trials
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        clear(self.records, self.host.spool, self.host.tmp)
        clear(self.box.dir / "shm")  # what libfaketime leaves there changes its calls
        self.app.err.write_text("")
        self.prepare()
        self.start(*TRACER, point, self.variant)
        until(lambda: self.scheduler() or self.is_hit(), "the scheduler's process")
        self.victim = self.scheduler()
        self.play()
        until(lambda: self.is_hit() or self.is_at_rest(self.runs[-1]), f"the runs, for {point}")
        if not self.is_hit():
            self.send(signal.SIGTERM)
        with self.top.stdout as answer:
            result = answer.readline()
        assert self.top.wait(DEADLINE) == 0, self.app.err.read_text()
        for survivor in self.host.processes():  # a new child stops itself for its tracer
            with suppress(psutil.Error):
                survivor.send_signal(signal.SIGCONT)
        return json.loads(result)

    def stop_survivor(self):
        """Let a scheduler that has outlived the fault deal with it, and stop it."""
        deadline = time.monotonic() + PATIENCE

        def has_had_its_time():
            is_alone = len(self.host.processes()) <= 1 and self.successes()
            return is_alone or time.monotonic() > deadline or self.is_victim_gone()

        until(has_had_its_time)
        self.send(signal.SIGTERM)
        until(self.is_victim_gone, "the scheduler to stop")

    def is_victim_gone(self):
        return not self.victim or not alive(self.victim.pid)

    def successes(self):
        return lines(self.records / "successes")

    def verdict(self, excuse=""):
        """Restart the scheduler, and judge the outcome."""
        self.stop_survivor()
        starts = len(self.app.notices(" guarded"))
        self.start()
        until(lambda: len(self.app.notices(" guarded")) > starts, "the restart")
        try:
            until(lambda: self.is_at_rest(self.runs[-1]))
        except AssertionError:
            return "stuck"
        self.scheduler().terminate()
        assert self.top.wait(DEADLINE) == 0
        self.top.stdout.close()
        if "Traceback" in self.app.err.read_text() or self.box.crashes():
            return "crashed"
        if lines(self.records / "overlaps"):
            return "overlapped"
        owed = {iso(instant) + word for instant in self.runs for word in self.arguments}
        if self.has_held() and self.successes() == sorted(owed)[1:]:
            return "held"
        if set(self.successes()) != owed:
            return "lost"
        repeats = len(self.successes()) - len(owed)
        if repeats:
            return f"repeated {excuse}" if excuse and repeats == 1 else "repeated"
        return "once"

    def points(self, reached):
        """Choose from the first record until the stop, and leave out what other sweeps have.

        That is the job, the tidying, and most of a wrapper once it has told of its saved run.
        """
        names, calls = list(reached), list(reached.values())
        first_record = calls.index(["rename", ""])
        stopping = max(n for n, call in enumerate(calls) if call == ["write", str(self.app.err)])
        jobs = [point for point in names if reached[point] == ["exec", self.job]]
        wrappers = tuple(process_of(job).rpartition(".")[0] for job in jobs)
        swept = wrappers[: len(self.arguments)]

        def is_wanted(index):
            point, (call, path) = names[index], calls[index]
            if process_of(point) not in swept:
                return not point.startswith(wrappers) and self.matters(call, path)
            if index <= names.index(f"{process_of(point)}:send:2"):
                return self.matters(call, path)
            is_ending = call == "unlink" or point.endswith(":pwrite-state:2")
            return is_ending and self.variant == "machine"

        return [names[index] for index in range(first_record + 1, stopping) if is_wanted(index)]

    def matters(self, call, path):
        """A kill matters on either side of a step that others can see, and a failure in it."""
        if call in ("fork", "rename", "pwrite", "send") or path == "/bin/sh":
            return True
        if self.variant != "failure":
            return path in FOLDERS
        return call == "openat" and path.startswith(("/var/noexcuses", str(self.app.file)))


class DowntimeTrial(Trial):
    """A scheduler that makes up two runs from its downtime."""

    scenario, runs = "--cron made up", (DUE, DUE + 600)

    def __init__(self, box, variant):
        super().__init__(box, variant)
        self.app.start()
        assert self.app.stop() == 0
        self.copy = box.dir / "copy"
        subprocess.run(["cp", "-a", self.host.spool, self.copy], check=True)

    def prepare(self):
        subprocess.run(["cp", "-a", f"{self.copy}/.", self.host.spool], check=True)
        self.app.clock.set(AFTER)

    def play(self):
        """The runs are due already."""


class TwoJobsTrial(Trial):
    """The line has two wrappers, one after the other."""

    scenario, arguments = "--cron two jobs", ("a", "b")


class TwoJobsDowntimeTrial(DowntimeTrial):
    """One run of such a line is made up."""

    scenario, runs, arguments = "--cron two jobs made up", (DUE,), ("a", "b")

    def prepare(self):
        super().prepare()
        self.app.clock.set(DUE + 400)


SWEEPS = [
    pytest.param(kind, variant, id=f"{kind.scenario}-{variant}")
    for kind in (Trial, DowntimeTrial, TwoJobsTrial, TwoJobsDowntimeTrial)
    for variant in ("process", "machine", "failure")
    if (kind, variant) != (TwoJobsDowntimeTrial, "failure")  # the other two cover its calls
]


@pytest.mark.parametrize(("kind", "variant"), SWEEPS)
def test_no_crash_loses_or_repeats_a_schedulers_run(box, kind, variant, record_property):
    calls = sweeps.check(kind(box, variant), ACCEPTED, record_property)
    assert {"fork", "exec", "rename", "send"} <= {call for call, _ in calls}
