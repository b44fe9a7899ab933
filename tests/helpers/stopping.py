"""Stop the program at a chosen system call, so that a test can play the other side of a race."""

import os
import re
import signal
from pathlib import Path

import psutil

from helpers.sandbox import NX, alive, kill, lines, until

STOPPED = "--- stopped by SIGSTOP ---"
STATE, TICKET, LOG = r"\.state\.", r"\.lock\.", r"\.log>"


class Stopped:
    """noexcuses under strace, which stops it after each of some kinds of call.

    With `before`, each call is first refused with EINTR, so the stop comes before Python repeats
    it. `write` can't be among the calls: the handler of SIGCONT makes one.
    """

    def __init__(self, host, calls, *args, before=False, children=False, env=None):
        self.trace = host.box.dir / f"trace.{os.urandom(4).hex()}"
        self.stops, self.stopped = 0, None
        self.call = self.previous_call = ""
        injection = f"inject={calls}:signal=STOP" + (":error=EINTR:when=1+2" if before else "")
        strace = ["strace", "-D", "-y", "-o", self.trace, "-e", f"trace={calls}", "-e", injection]
        strace += ["-f"] if children else []
        strace += [f"-E{name}={value}" for name, value in (env or {}).items()]
        self.process = host.start(*strace, NX, *args)
        self.pid = self.process.pid

    def calls_stopped_at(self):
        """List the pid and the call of each stop so far."""
        latest, stops = {}, []
        for line in lines(self.trace):
            number, text = re.match(r"(\d*) *(.*)", line).groups()
            pid = int(number or self.pid)
            if text == STOPPED:
                stops.append((pid, latest[pid]))
            elif re.match(r"\w+\(", text):
                latest[pid] = text
        return stops

    def step(self):
        """Go on to the next stop, and give its call."""
        if self.stopped:
            os.kill(self.stopped, signal.SIGCONT)
        until(lambda: self.calls_stopped_at()[self.stops :] or not alive(self.pid), "a stop")
        assert alive(self.pid), f"it has ended without the call:\n{self.trace.read_text()}"
        self.previous_call = self.call
        self.stopped, self.call = self.calls_stopped_at()[self.stops]
        self.stops += 1
        return self.call

    def run_to(self, pattern, when=lambda: True):
        """Go on to a call that matches, at which the condition holds."""
        until(lambda: re.search(pattern, self.step()) and when(), f"a call like {pattern}")

    def children(self):
        return psutil.Process(self.pid).children()

    def resume(self):
        """Go on with no more stops, and give the process."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        tracer = int(re.search(r"TracerPid:\s*(\d+)", status)[1])
        assert tracer
        kill(tracer)
        os.kill(self.stopped, signal.SIGCONT)
        return self.process
