"""Stop a command just after a chosen system call, so that a test can play the other side of a race.

strace stops the command and its descendants after every call of some kinds, and they are continued
until a call fits a pattern. So a call is chosen by its kind and its file, never by its number.
"""

import os
import re
import select
import signal
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from helpers.sandbox import DEADLINE, kill

OPEN, STAT, LOCK = "/^open", "%%stat", "flock"
WRITE, NAME, UNLINK = "/^p?write|^sendfile|^copy_file", "/^rename|^link", "/^unlink"


def tracer_of(pid):
    with suppress(OSError):
        return int(re.search(r"TracerPid:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    return 0


class Stepped:
    """A command that goes on only while the test asks for its calls.

    With a fault, such as `error=EIO`, the calls get that instead of a stop. Paths limit the calls
    to those on these files. Writes need that wherever a run's owner is traced: it answers SIGCONT
    with a write to its wake-up pipe, so it would never get on.
    """

    def __init__(self, host, kinds, *command, fault="", paths=()):
        fifo = host.box.dir / f"calls.{os.urandom(4).hex()}"
        os.mkfifo(fifo)
        self.trace = open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115
        self.host, self.unread, self.stopped, self.tracer = host, b"", 0, 0
        self.calls = defaultdict(str)
        kinds = ",".join(kinds)
        options = ["-D", "-f", "-y", "-s", "4096", "-o", fifo, "-e", f"trace={kinds}"]
        options += ["-e", f"inject={kinds}:{fault or 'signal=STOP'}"]
        options += [f"--trace-path={path}" for path in paths]
        if not host.sweep_stamps():  # the first job's sweep would mix its calls with the command's
            host.put_off_sweep()
        self.process = host.start("strace", *options, *command)

    def next_line(self, deadline):
        while b"\n" not in self.unread:
            left = deadline - time.monotonic()
            assert left > 0 and select.select([self.trace], [], [], left)[0], "no such call came"
            data = self.trace.read(65536)
            assert data, "the command has ended without the awaited call"
            self.unread += data
        line, _, self.unread = self.unread.partition(b"\n")
        pid, text = line.decode().split(None, 1)
        self.tracer = self.tracer or tracer_of(pid)
        return int(pid), text

    def run_to(self, pattern):
        """Go on until a process has stopped after a call that fits, and give strace's text."""
        deadline = time.monotonic() + DEADLINE
        while True:
            if self.stopped:
                with suppress(ProcessLookupError):
                    os.kill(self.stopped, signal.SIGCONT)
            self.stopped = 0
            pid, text = self.next_line(deadline)
            if text.startswith("--- stopped by SIGSTOP"):
                self.stopped, call = pid, self.calls.pop(pid, "")
                if re.search(pattern, call):
                    return call
            elif not text.startswith("---"):
                self.calls[pid] += text  # a call that another process interrupts takes two lines

    def watch_for(self, pattern):
        """Under a fault, which stops nothing, wait for a call that fits, and give its text."""
        deadline = time.monotonic() + DEADLINE
        while not re.search(pattern, text := self.next_line(deadline)[1]):
            pass
        return text

    def release(self):
        """Let everything go on untraced."""
        assert self.tracer
        pids = [process.pid for process in self.host.processes()]
        traced = [pid for pid in pids if tracer_of(pid) == self.tracer]
        kill(self.tracer)
        self.trace.close()
        for pid in traced:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def finish(self):
        """Let the command run to its end, and give its stdout and stderr."""
        self.release()
        out, err = self.process.communicate(timeout=DEADLINE)
        assert "Traceback" not in err
        return out, err

    def lose_power(self):
        """Reboot the host here. strace dies with it, which continues no stopped process."""
        self.host.reboot()
        self.trace.close()
        self.process.communicate(timeout=DEADLINE)
