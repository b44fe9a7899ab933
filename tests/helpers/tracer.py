"""Run a command under ptrace, and kill noexcuses at one system call, or make that call fail.

    tracer.py POINT process|machine|failure COMMAND...

The point `1.2:fsync-state:3` is the third sync of a state file by the command's second child. So it
is the same call however the processes are scheduled, and whatever other calls come before it.

Only Python processes count, daemons included. `process` kills just the one that enters the call,
and `machine` kills them all with their jobs; these count the calls that change something. `failure`
counts those that can fail for want of a resource, and gives an error in place of the call. The
result is a line of JSON on stdout: the points that were reached, each with its call and file, and
whether the kill fell into the gap.
"""

import ctypes
import errno
import json
import os
import platform
import signal
import struct
import sys
from collections import Counter
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

CALLS = {
    "aarch64": """openat 56 write 64 pwrite 68 fsync 82 fsync 83 rename 38 rename 276 unlink 35
        truncate 46 chmod 52 flock 32 fork 220 fork 435 exec 221 kill 129 setsid 157 utime 88
        wait 260 exit 94 pipe 59 dup 23 fcntl 25 socket 198 send 206""",
    "x86_64": """openat 257 write 1 pwrite 18 fsync 74 fsync 75 rename 82 rename 264 rename 316
        unlink 87 unlink 263 truncate 77 chmod 91 flock 73 fork 56 fork 57 fork 58 fork 435 exec 59
        kill 62 setsid 112 utime 280 wait 61 exit 231 pipe 22 pipe 293 dup 32 fcntl 72 socket 41
        send 44""",
}[platform.machine()].split()
NAMES = dict(zip(map(int, CALLS[1::2]), CALLS[::2], strict=True))
ERRORS = {
    **dict.fromkeys(("openat", "pipe", "dup", "socket"), errno.EMFILE),
    **dict.fromkeys(("write", "rename"), errno.ENOSPC),
    **dict.fromkeys(("pwrite", "fsync", "unlink", "truncate", "chmod", "utime"), errno.EIO),
    "flock": errno.ENOLCK,
    "fork": errno.EAGAIN,
    "exec": errno.ENOMEM,
    "send": errno.ENOBUFS,
}
LOCAL_SOCKET = 1
DUPLICATE = (0, 1030)  # F_DUPFD and F_DUPFD_CLOEXEC
INSTALLATION = Path(sys.executable).parent.parent
# Opens that are left out, as they are many: /proc, the C library's files, Python's modules, and the
# listings of the empty folder behind the spool.
ROUTINE = ("/proc", "/sys", "/usr", "/lib", "/etc", "/var/tmp", sys.base_prefix, str(INSTALLATION))
GET_REGISTERS, SET_REGISTERS, GENERAL_REGISTERS, ARM_CALL_NUMBER = 0x4204, 0x4205, 1, 0x404
# The register set and the index of a call's number, and of its result.
NUMBER, RESULT = {
    "aarch64": ((ARM_CALL_NUMBER, 0), (GENERAL_REGISTERS, 0)),
    "x86_64": ((GENERAL_REGISTERS, 15), (GENERAL_REGISTERS, 10)),
}[platform.machine()]
TRACE_ME, CONTINUE_TO_CALL, SET_OPTIONS, GET_CHILD, GET_CALL = 0, 24, 0x4200, 0x4201, 0x420E
FORK_EVENTS = (1, 2, 3)
FOLLOW_EVERYTHING = 1 | 2 | 4 | 8 | 16  # mark calls; follow fork, vfork, clone and exec
ALL_CHILDREN = 0x40000000
ptrace = ctypes.CDLL(None, use_errno=True).ptrace
ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


def read_memory(pid, address, size):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def file_of(pid, name, args):
    """Give the path that a call opens or executes, or that its descriptor stands for."""
    if name in ("openat", "exec"):
        address = args[1] if name == "openat" else args[0]
        return os.fsdecode(read_memory(pid, address, 512).partition(b"\0")[0])
    if name in ("write", "pwrite", "fsync", "truncate", "chmod", "flock"):
        return os.readlink(f"/proc/{pid}/fd/{args[0]}")
    return ""


def changes_state(name, args):
    reads = name == "openat" and not args[2] & os.O_CREAT
    return not reads and name not in ("pipe", "dup", "socket")


def can_fail(name, args, path):
    if name == "socket":  # a local one is the C library's, for its name service
        return args[0] != LOCAL_SOCKET
    if name == "write":  # no pipe and no /dev/null runs out of space
        return path.startswith("/") and path != os.devnull
    return name in ERRORS and not (name == "openat" and path.startswith(ROUTINE))


def entered_call(pid, mode):
    """Give the name, arguments and file of the call that a process enters, if it counts."""
    info = ctypes.create_string_buffer(88)
    ptrace(GET_CALL, pid, 88, info)
    number, *args = struct.unpack_from("7Q", info, 24)
    name = NAMES.get(number) if info.raw[0] == 1 else None
    if name == "fcntl":
        name = "dup" if args[1] in DUPLICATE else None
    # Polls change nothing, and their number varies, which would move the points after them.
    probes = (name == "flock" and not args[1] & 2) or (name == "wait" and args[2] & os.WNOHANG)
    if not name or probes or not (mode == "failure" or changes_state(name, args)):
        return None
    if not os.path.samefile(f"/proc/{pid}/exe", sys.executable):
        return None
    path = file_of(pid, name, args)
    return (name, args, path) if mode != "failure" or can_fail(name, args, path) else None


def set_register(pid, register_set, index, value):
    registers = (ctypes.c_long * 64)()
    size = 4 if register_set == ARM_CALL_NUMBER else ctypes.sizeof(registers)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(registers), size)
    ptrace(GET_REGISTERS, pid, register_set, vector)
    registers[index] = value
    if ptrace(SET_REGISTERS, pid, register_set, vector):
        sys.exit(f"cannot set a register: {os.strerror(ctypes.get_errno())}")


def fail(pid, error):
    """Skip the call that a process enters, and give it an error. When we exit, it goes on."""
    set_register(pid, *NUMBER, -1)
    ptrace(CONTINUE_TO_CALL, pid, None, None)
    os.waitpid(pid, ALL_CHILDREN)
    set_register(pid, *RESULT, -error)
    ptrace(CONTINUE_TO_CALL, pid, None, None)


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
            gate = read_memory(pid, args[1], 1) == b"!"
            title = Path(f"/proc/{pid}/cmdline").read_bytes()
            launches_a_line = b"\0-c\0" in title or b"noexcuses: -R (" in title
            self.last[pid] = "gate" if gate and not launches_a_line else name

    def members(self, stopped):
        """Give the pids that are in it. Only the stopped one is sure not to have made its call."""
        at_gate = {pid for pid, name in self.last.items() if name == "gate" and pid != stopped}
        return self.owners | at_gate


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


def role_of(path):
    """Say what a file is for, without the parts of its name that differ from run to run."""
    name = os.path.basename(path).lstrip(".")
    if name.endswith(".log"):
        return "log"
    if name.startswith("noexcuses."):
        return "".join(name.split(".")[2:3])
    return "".join(takewhile(str.isalpha, name))


def trace(target, mode, command):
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
            if stop == signal.SIGTRAP | 0x80 and (call := entered_call(pid, mode)):
                name, args, path = call
                gap.see(pid, name, args)
                series = f"{family.names[pid]}:{name}-{role_of(path)}".rstrip("-")
                counts[series] += 1
                reached[f"{series}:{counts[series]}"] = name, path
                if target in reached and mode == "failure":
                    fail(pid, ERRORS[name])
                    return {"reached": reached, "gap": False}
                if target in reached:
                    victims = set(family.names) if mode == "machine" else {pid}
                    kill(victims, mode == "machine")
                    return {"reached": reached, "gap": bool(gap.members(pid) & victims)}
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
    target, mode, *command = sys.argv[1:]
    print(json.dumps(trace(target, mode, command)), flush=True)
