"""Run a command under ptrace, and kill noexcuses as it enters one state-changing system call.

    tracer.py POINT process|machine COMMAND...

The point `1.2:7` is the seventh such call of the second child of the command, so it is the same
call however the processes are scheduled. Only Python processes count, daemons included. `process`
kills just the one that makes the call, and `machine` kills them all with their jobs. The result is
a line of JSON on stdout: the points that were reached, and whether the kill fell into the gap.
"""

import ctypes
import json
import os
import platform
import signal
import struct
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

CALLS = {
    "aarch64": """openat 56 write 64 pwrite 68 fsync 82 fsync 83 rename 38 rename 276 unlink 35
        truncate 46 chmod 52 flock 32 fork 220 fork 435 exec 221 kill 129 setsid 157 utime 88
        wait 260 exit 94""",
    "x86_64": """openat 257 write 1 pwrite 18 fsync 74 fsync 75 rename 82 rename 264 rename 316
        unlink 87 unlink 263 truncate 77 chmod 91 flock 73 fork 56 fork 57 fork 58 fork 435 exec 59
        kill 62 setsid 112 utime 280 wait 61 exit 231""",
}[platform.machine()].split()
NAMES = dict(zip(map(int, CALLS[1::2]), CALLS[::2], strict=True))
TRACE_ME, CONTINUE_TO_CALL, SET_OPTIONS, GET_CHILD, GET_CALL = 0, 24, 0x4200, 0x4201, 0x420E
FORK_EVENTS = (1, 2, 3)
FOLLOW_EVERYTHING = 1 | 2 | 4 | 8 | 16  # mark calls; follow fork, vfork, clone and exec
ALL_CHILDREN = 0x40000000
ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


def entered_call(pid):
    """Give the name and arguments of the state-changing call that a process enters, if any."""
    info = ctypes.create_string_buffer(88)
    ptrace(GET_CALL, pid, 88, info)
    number, *args = struct.unpack_from("7Q", info, 24)
    name = NAMES.get(number) if info.raw[0] == 1 else None
    reads = name == "openat" and not args[2] & os.O_CREAT
    # Polls change nothing, and their number varies, which would move the points after them.
    probes = (name == "flock" and not args[1] & 2) or (name == "wait" and args[2] & os.WNOHANG)
    if name and not (reads or probes) and os.path.samefile(f"/proc/{pid}/exe", sys.executable):
        return name, args
    return None, args


class Gap:
    """The one gap in which a success may be repeated.

    It opens when a wrapper lets its job through the gate, and closes with its next write to the
    state file.
    """

    def __init__(self):
        self.owners, self.last = set(), {}

    def see(self, pid, name, args):
        """Take a call that is being entered, and so know that the one before it has been made."""
        previous = self.last.get(pid)
        if previous == "gate":
            self.owners.add(pid)
        elif previous == "pwrite":
            self.owners.discard(pid)
        self.last[pid] = name
        if name == "write" and args[2] == 1:
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                gate = os.pread(memory.fileno(), 1, args[1]) == b"!"
            title = Path(f"/proc/{pid}/cmdline").read_bytes()
            launches_a_line = b"\0-c\0" in title or b"noexcuses: -R (" in title
            self.last[pid] = "gate" if gate and not launches_a_line else name


class Family:
    """The live processes, each named by its descent."""

    def __init__(self, first):
        self.names, self.children, self.seen = {first: "1"}, Counter(), {first}

    def add(self, parent, child):
        if child not in self.seen:
            self.seen.add(child)
            self.children[parent] += 1
            self.names[child] = f"{self.names.get(parent)}.{self.children[parent]}"

    def see(self, pid, status):
        """Take a stop. A child's first one may come before or after its parent's, at the fork."""
        if pid not in self.seen:
            self.add(int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]), pid)
        if status >> 16 in FORK_EVENTS:
            child = ctypes.c_ulong()
            ptrace(GET_CHILD, pid, None, ctypes.byref(child))
            if child.value:
                self.add(pid, child.value)


def trace(target, everything, command):
    first = os.fork()
    if not first:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        ptrace(TRACE_ME, 0, None, None)
        os.execvp(command[0], command)
    os.waitpid(first, 0)
    ptrace(SET_OPTIONS, first, None, FOLLOW_EVERYTHING)
    ptrace(CONTINUE_TO_CALL, first, None, None)
    family, counts, reached, gap = Family(first), Counter(), {}, Gap()
    while True:
        try:
            pid, status = os.waitpid(-1, ALL_CHILDREN)
        except ChildProcessError:
            return {"reached": reached, "gap": False}
        if not os.WIFSTOPPED(status):
            family.names.pop(pid, None)
            continue
        stop = os.WSTOPSIG(status)
        with suppress(OSError):  # it has been killed meanwhile
            family.see(pid, status)
            name, args = entered_call(pid) if stop == signal.SIGTRAP | 0x80 else (None, ())
            if name:
                gap.see(pid, name, args)
                counts[pid] += 1
                reached[f"{family.names[pid]}:{counts[pid]}"] = name
                if target in reached:
                    victims = set(family.names) if everything else {pid}
                    kill(victims, everything)
                    return {"reached": reached, "gap": bool(gap.owners & victims)}
        passed_on = 0 if stop & 0x7F in (signal.SIGTRAP, signal.SIGSTOP) else stop
        ptrace(CONTINUE_TO_CALL, pid, None, passed_on)


def kill(victims, everything):
    """Kill some processes. When we exit, the others go on untraced."""
    for pid in victims:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    with suppress(ChildProcessError):
        while everything:  # also those that were forked a moment ago
            pid, status = os.waitpid(-1, ALL_CHILDREN)
            if os.WIFSTOPPED(status):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    print(json.dumps(trace(sys.argv[1], sys.argv[2] == "machine", sys.argv[3:])), flush=True)
