"""Guard a cronjob: retry it until it succeeds, across reboots, downtime and hosts.

Glossary:

    job      A command in a folder, as a crontab's line has it.
    run      One scheduled start of a job. It is kept until it has an outcome.
    attempt  One start of the command for a run. Any but the first is a retry.
    state    A run's file. Unless no spool can be written, it is durable before the first attempt.
             It goes once the run's end is durable in the log. These two are the only truth.
    owner    The process that has the state's lock: the wrapper, which the crontab's line has
             called, or later a daemon.
    spool    The folder for states, logs and kept output. A mirror is its copy on a shared mount.
    fleet    The hosts that share a store, through which a --once run succeeds on only one of them.
    phase    Where a run is in its life; see below.
    hold     To keep a run from starting until -x names it.
    pause    A time in which no attempt of some jobs starts, and their runs are queued.
    turn     The right to make an attempt while other runs wait: a ticket, or a fleet's lease.
    backlog  A job's runs beyond the first few. They are queued, and one daemon takes them in turn.
    claim    The promise of -R to start a line for some missed minutes. It is stored like a run.
    launch   One such start. The line's own wrapper then makes the run.
    account  A user, with their settings and folders.
    call     One use of noexcuses in a line. If a start of the line is cut off between two calls,
             what is left of it is its remainder.
    head     The tests and preparations, such as `cd`, in front of a line's first call.
    tail     The steps behind a call that wait for its success, as `| gzip > f && upload` does.
             Messages and stored fields call it the rest of the line.
    owed     Said of a run that cron should have started, and that nothing has excused.
    verdict  What has become of a scheduled run that the log doesn't wholly account for.
    trail    What a shell that we start notes of its way to the calls, through marks in its text.
    cursor   The instant up to which a scheduler (--cron) has seen to a line's runs.

Where to begin:

    A run's life   main(), guard_command() and guard_run() lead to Guard.loop(). Owner.detach()
                   makes the daemon, and RunRecords has the order of the records.
    A line         Crontab.parse() makes Lines, and a Form parses the shell text of each.
                   start_line() starts one in place of cron.
    A verdict      Audit.verdicts() gathers the evidence, and judge() has the rules.

The life cycle. Phase names the phases, REACTIONS says what each signal and other event does in
each, and Guard.loop() has the transitions:

    STARTING or STANDBY --turn--> RUNNING --success--> ENDING --logged--> no file
                                     | failure           ^
                                     v                   | success
                                  WAITING --due, turn--> RETRYING --failure--> WAITING

    While it waits, a run can also be cancelled, expire or give way, which leads to ENDING.
    Without its owner it is CUT_SHORT, STOPPED, QUEUED or HELD. Then -x, a sweep or a Backlog gives
    it a new owner, for whom it is ORPHANED as long as the old owner's attempt lives on.

Each section says what it owns, and uses only those above it:

    Foundations   Messages, System calls, Settings, Options, Formats
    Storage       Spools, Log upkeep, Mirrors, Scheduler links, Accounts, History
    Shell text    Shell syntax, Forms
    One run       Input, Output, Turns, Fleets, Job processes, Records, Line starts, Attempts,
                  Tails, The retry loop, Restarting, Backlogs
    Missed runs   Schedules, Crontabs, Crons, Matching, Verdicts, Evidence, Launching
    Interfaces    Admin, Actions on runs, Actions on lines, Converting, Findings, Checking, Status,
                  Scheduler, Manual, Command line

Every guarded job pays for the imports at the top, so the costly ones (re, json, subprocess and the
third-party packages) are made in the functions that need them.
"""

from __future__ import annotations

import gc
import os
import sys

gc.disable()  # it would only slow the start; a daemon turns it on again

# A crontab's PYTHONPATH is meant for the job. It must not shadow the modules that we import.
if "PYTHONPATH" in os.environ:
    JOB_PATH = {os.path.abspath(part) for part in os.environ["PYTHONPATH"].split(os.pathsep)}
    sys.path.sort(key=lambda part: os.path.abspath(part) in JOB_PATH)

import errno
import fcntl
import itertools
import marshal
import pwd
import resource
import select
import stat
import time
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
    from dataclasses import replace
    from typing import Any, Literal, NoReturn, TypeVar

    from typing_extensions import dataclass_transform

    T = TypeVar("T")
    R = TypeVar("R", bound="Record")
    C = TypeVar("C", bound="Cursor")
else:
    import _signal as signal  # the same calls, without the time that it takes to make the enums

    # To mypy a Record is a dataclass, so it checks the fields' names. Real ones cost a job 10 ms.
    def dataclass_transform(**_):
        return lambda cls: cls

    def replace(record, **changes):
        return type(record)(**vars(record) | changes)


__version__ = "2.0.0"

MINUTE, HOUR, DAY = 60, 3600, 86400
MIB = 1 << 20
FOREVER = float("inf")


# ==================================================================================================
# Messages
#
# Errors that are meant for the user, the quoting that keeps their text text, and the Console
# through which all output goes.
# ==================================================================================================

EXIT_FAILED, EXIT_USAGE, EXIT_RETRYING = 1, 2, 75


class Failure(Exception):
    """Something went wrong, and the text tells the user what."""


class UsageError(Failure):
    """The command line is wrong."""


class ExitProcess(Exception):
    """This process has no more to do. A negative status means: die of that signal."""

    def __init__(self, status: int) -> None:
        self.status = status


class ignoring:
    """Like contextlib.suppress, whose import costs a job 3 ms; then() gets what is ignored."""

    def __init__(self, *kinds: type[Exception], then: Callable[[Exception], object] = id) -> None:
        self.kinds, self.then = kinds, then

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        if isinstance(error, self.kinds):
            self.then(error)
        return isinstance(error, self.kinds)


def one_line(text: str) -> str:
    """Join the lines of another program's or a library's message."""
    return " ".join(text.split())


def explain(error: BaseException) -> str:
    """Word an exception for the user."""
    if isinstance(error, OSError) and error.strerror:
        named = isinstance(error.filename, str)
        return f"{error.filename}: {error.strerror}" if named else error.strerror
    if isinstance(error, Failure):
        return str(error)
    return one_line(str(error)) or type(error).__name__


def printable(text: str, spare: str = "") -> str:
    r"""Write control characters and undecodable bytes as \xNN, so that text stays text."""
    if text.isprintable():
        return text
    return "".join(
        char
        if char.isprintable() or char in spare
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in text
    )


def describe_crash(error: Exception) -> str:
    """Return an unexpected error's type, place and text."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    place = f" in {trace.tb_frame.f_code.co_name}, line {trace.tb_lineno}" if trace else ""
    return f"{type(error).__name__}{place}: {explain(error)}"


def quote(word: str) -> str:
    """Quote a word for the shell, if it needs it, on one line."""
    if word and word.isascii() and all(char.isalnum() or char in "@%+=:,./-_" for char in word):
        return word
    if word.isprintable():
        return "'" + word.replace("'", "'\\''") + "'"
    for char, escaped in (("\\", "\\\\"), ("'", "\\'"), ("\n", "\\n"), ("\t", "\\t")):
        word = word.replace(char, escaped)
    return f"$'{printable(word)}'"


def quote_all(words: Iterable[str]) -> str:
    """Show a command as it could be typed."""
    return " ".join(map(quote, words))


def plural(things: Sequence[object], noun: str) -> str:
    """Return "1 run" or "2 runs"."""
    return f"1 {noun}" if len(things) == 1 else f"{len(things)} {noun}s"


def first_few(problems: list[str], path: str, most: int) -> list[str]:
    """Shorten the list of a file's problems, and count the rest."""
    if len(problems) <= most + 1:
        return problems
    return [*problems[:most], f"{path}: {len(problems) - most} more bad lines"]


def write_all(fd: int, data: bytes) -> None:
    """Write all of data, also to a descriptor that the caller left non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


class Console:
    """Where messages go. Nothing is buffered, since we fork, and no failed write stops the work."""

    def __init__(self, quiet: bool = False, verbose: bool = False, mute: bool = False) -> None:
        self.quiet, self.verbose, self.mute = quiet, verbose, mute
        self.failed = False
        self.may_pass = False  # one of the failures may not come again
        self.told: set[str] = set()
        self.errors: set[str] = set()
        self.write_error: Callable[[bytes], None] = lambda message: write_all(2, message)

    def write(self, data: bytes) -> None:
        """Put data on stdout as it is. A reader that has seen enough is no error."""
        try:
            write_all(1, data)
        except BrokenPipeError:
            pass
        except OSError as error:
            self.error(f"cannot write the output: {explain(error)}")

    def show(self, *lines: str) -> None:
        """Put lines on stdout."""
        self.write(os.fsencode("".join(printable(line, "\t") + "\n" for line in lines)))

    def announce(self, line: str) -> None:
        """Show a line under -v."""
        if self.verbose:
            self.show(line)

    def tell(self, message: str) -> None:
        """Put a message on stderr, once."""
        if not self.mute and message not in self.told:
            self.told.add(message)
            with ignoring(OSError):
                self.write_error(os.fsencode(f"noexcuses: {printable(message)}\n"))

    def warn(self, message: str) -> None:
        """Tell, unless -q was given."""
        if not self.quiet:
            self.tell(message)

    def error(self, message: str, may_pass: bool = True) -> None:
        """Tell, and remember that an admin action has failed in part."""
        self.failed, self.may_pass = True, self.may_pass or may_pass
        self.errors.add(message)
        self.tell(message)

    def carrying_on(self, subject: str = "") -> ignoring:
        """Turn a failure of a block into an error message, so that the other items are served."""
        prefix = f"{subject}: " if subject else ""
        return ignoring(Failure, OSError, then=lambda error: self.error(prefix + explain(error)))


# ==================================================================================================
# System calls
#
# Time, descriptors, users, processes and signals, as this program needs them. Nothing here knows
# what a run is.
# ==================================================================================================


# Time

EARLIEST_TIME = 1_000_000_000  # in 2001. A clock that has not been set begins at 1970 or 2000.


def minute_of(instant: float) -> int:
    """Return the start of the minute in which an instant lies."""
    return int(instant) // MINUTE * MINUTE


def is_plausible(instant: float) -> bool:
    """Tell whether a recorded time can be right: not in the future, and not from an unset clock."""
    return EARLIEST_TIME < instant < time.time() + 2


def local_time(instant: float) -> str:
    """Write an instant as the log and -M show it."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(instant))


def iso_time(instant: float) -> str:
    """Write an instant in ISO 8601, with its offset."""
    text = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(instant))
    return f"{text[:-2]}:{text[-2:]}"


def set_zone(name: str | None) -> None:
    """Read and write local times in this zone, or else in the system's."""
    os.environ.pop("TZ", None)
    os.environ.update({} if name is None else {"TZ": name})
    time.mktime(time.gmtime(DAY))  # this calls tzset(3), which some builds of Python hide


def sleep(seconds: float) -> None:
    """Sleep for a length of time. time.sleep() aims at a moment, which fails under libfaketime."""
    select.select([], [], [], max(seconds, 0))


def growing_intervals(longest: float, first: float = 0.05) -> Iterator[float]:
    """Yield the intervals of a poll: short while the wait is young, and cheap once it is old."""
    interval = first
    while True:
        yield min(interval, longest)
        interval = min(interval * 1.5, longest)


class Deadline:
    """A moment that no step of the wall clock moves. Only CLOCK_BOOTTIME counts a suspend."""

    def __init__(self, seconds: float = FOREVER, clock: int = time.CLOCK_MONOTONIC) -> None:
        self.clock = clock
        self.reset(seconds)

    def reset(self, seconds: float) -> None:
        """Move it to so many seconds from now."""
        self.at = time.clock_gettime(self.clock) + seconds

    def left(self) -> float:
        """Return the seconds that remain, which are negative once it has passed."""
        return self.at - time.clock_gettime(self.clock)

    def has_passed(self) -> bool:
        """Tell whether its time has come."""
        return self.left() <= 0


def poll_until(condition: Callable[[], object], seconds: float) -> bool:
    """Wait briefly for another process, deaf to events. Return whether the condition came true."""
    deadline, intervals = Deadline(seconds), growing_intervals(0.05, first=0.001)
    while not condition():
        if deadline.has_passed():
            return False
        sleep(next(intervals))
    return True


# Files and descriptors

CHUNK = 128 * 1024
SQUASHED = "it gives our files another owner; on NFS, export it with no_root_squash"
TRUST_VARIABLE = "NOEXCUSES_TRUSTED"  # the device of the volume of --trust-spool


def new_id() -> str:
    """Make six random letters and digits, a letter first so that no id looks like a pid."""
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
    return "".join(letters[byte % (62 if at else 52)] for at, byte in enumerate(os.urandom(6)))


def digest(*parts: str) -> str:
    """Make a short name for some text. It tells a user's own things apart; it keeps no secret."""
    data = os.fsencode("\0".join(parts))
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"


def is_trusted(status: os.stat_result) -> bool:
    """Tell whether a file is on a volume that we trust, where owner and mode mean nothing."""
    return os.environ.get(TRUST_VARIABLE) == str(status.st_dev)


def owner_of(status: os.stat_result) -> int:
    """Return the uid that a file belongs to."""
    return os.geteuid() if is_trusted(status) else status.st_uid


def make_private(fd: int) -> None:
    """Give a file the mode 0600, whatever the job's umask."""
    if not is_trusted(os.fstat(fd)):
        os.fchmod(fd, 0o600)


def refuse_untrusted(path: str, status: os.stat_result) -> None:
    """Raise unless this is a plain file that only we can have written."""
    for wrong, what in (
        (stat.S_ISLNK(status.st_mode), "is a symlink"),
        (not stat.S_ISREG(status.st_mode), "is not a regular file"),
        (status.st_nlink > 1, "has a second hard link"),
        (owner_of(status) != os.geteuid(), "belongs to another user"),
        (status.st_mode & stat.S_IWOTH and not is_trusted(status), "can be written by anyone"),
    ):
        if wrong:
            raise Failure(f"{path}: refused, as it {what}")


def open_own(path: str, flags: int) -> int:
    """Open a file of ours in a folder where anyone may have planted something else."""
    refuse_untrusted(path, os.lstat(path))
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        refuse_untrusted(path, os.fstat(fd))
    except Failure:
        os.close(fd)
        raise
    return fd


def create(path: str, flags: int = 0) -> int:
    """Make a new private file."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | flags, 0o600)
    try:
        if owner_of(os.fstat(fd)) != os.geteuid():
            raise OSError(errno.EPERM, SQUASHED)
        make_private(fd)
    except OSError:
        remove(path)
        os.close(fd)
        raise
    return fd


class auto_close:
    """Closes a file descriptor at the end of a with block."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __enter__(self) -> int:
        return self.fd

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)


def is_own(path: str) -> bool:
    """Tell whether something belongs to the current user."""
    with ignoring(FileNotFoundError, NotADirectoryError, PermissionError):
        return owner_of(os.lstat(path)) == os.geteuid()
    return False


def remove(path: str) -> None:
    """Remove a file if that can be done. What stays is tidied later, or does no harm."""
    with ignoring(OSError):
        os.unlink(path)


def make_private_folder(path: str) -> None:
    """Make a folder with mode 0700, if it is missing and that can be done."""
    with ignoring(OSError):
        if not os.path.lexists(path):
            os.mkdir(path, 0o700)
            os.chmod(path, 0o700)  # whatever the job's umask


def list_folder(path: str) -> list[str]:
    """Return the names in a folder, or none if there is no such folder."""
    try:
        return os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


def sync_and_close(fd: int) -> None:
    """Make an open file or folder durable."""
    with auto_close(fd):
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems have no such call
                raise


def sync_folder(path: str) -> None:
    """Make the name of a new file durable."""
    sync_and_close(os.open(os.path.dirname(path), os.O_RDONLY))


def sync_written_file(path: str) -> None:
    """Make a file that a job has written durable, with its name. Raise OSError if the disk fails.

    If it can't be found or opened, as after a mv, sync the file system of its folder, or else all.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        return
    path, folder = os.path.realpath(path), -1
    try:
        folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        if folder < 0 or linux_call("syncfs", folder) < 0:
            os.sync()
        close_all({folder} - {-1})
    else:
        sync_and_close(file)
        sync_and_close(folder)


def is_linked(fd: int, path: str) -> bool:
    """Tell whether path still names this open file."""
    try:
        return os.path.samestat(os.fstat(fd), os.lstat(path))
    except OSError:
        return False


def file_id(fd: int) -> str:
    """Return what tells an open file, pipe or socket from all others."""
    status = os.fstat(fd)
    return f"{status.st_dev}:{status.st_ino}"


def try_lock(fd: int, kind: int) -> bool:
    """Take a flock without waiting, and return whether that worked."""
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(fd: int) -> bool:
    """Tell whether another process holds a file's exclusive lock."""
    free = try_lock(fd, fcntl.LOCK_SH)
    fcntl.flock(fd, fcntl.LOCK_UN)
    return not free


def take_lock(fd: int) -> bool:
    """Take a file's exclusive flock, unless another process has that. Return whether we did."""
    # One that only looks holds the shared lock for an instant, which is worth waiting for.
    poll_until(lambda: try_lock(fd, fcntl.LOCK_EX) or is_locked(fd), 2)
    return try_lock(fd, fcntl.LOCK_EX)


def chunks(fd: int, offset: int = 0) -> Iterator[bytes]:
    """Read a file from offset, leaving its own position alone."""
    while data := os.pread(fd, CHUNK, offset):
        offset += len(data)
        yield data


def write_durably(fd: int, pieces: Iterable[bytes]) -> None:
    """Write pieces, and make them durable."""
    for piece in pieces:
        write_all(fd, piece)
    os.fsync(fd)


def poll_fds(fds: Iterable[int], timeout: float, writing: Iterable[int] = ()) -> dict[int, int]:
    """Wait until one of fds can be read, or one of writing written. Return their events."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    for fd in writing:
        poller.register(fd, select.POLLOUT)
    return dict(poller.poll(1000 * min(max(timeout, 0), DAY)))


def silence(*fds: int) -> None:
    """Point descriptors at /dev/null."""
    with auto_close(os.open(os.devnull, os.O_RDWR)) as null:
        for fd in fds:
            os.dup2(null, fd)


def close_all(fds: Iterable[int]) -> None:
    """Close some descriptors."""
    for fd in fds:
        os.close(fd)


def close_others(exclude: Iterable[int]) -> None:
    """Close all descriptors but the standard three and these."""
    try:
        fds: Iterable[int] = map(int, os.listdir("/proc/self/fd"))
    except OSError:
        fds = range(os.sysconf("SC_OPEN_MAX"))
    keep = {0, 1, 2, *exclude}
    for fd in fds:
        if fd not in keep:
            os.closerange(fd, fd + 1)


class Libc:
    """The C library, through _ctypes. ctypes, which wraps that, would add a tenth to a start."""

    loaded: Libc | None = None

    def __init__(self) -> None:
        import _ctypes

        class Function(_ctypes.CFuncPtr):
            _flags_ = _ctypes.FUNCFLAG_CDECL

        class Long(_ctypes._SimpleCData):  # type: ignore[type-arg]
            _type_ = "l"

        self.function, self.long = Function, Long
        self._handle = _ctypes.dlopen(None)  # type: ignore[arg-type]


def linux_call(name: str, *args: int | bytes) -> int:
    """Call a function of the C library that Python lacks. Return -1 if it fails."""
    try:
        libc = Libc.loaded = Libc.loaded or Libc()
        function = libc.function((name, libc))  # type: ignore[arg-type]
    except (AttributeError, ImportError):
        return -1
    return int(function(*(libc.long(arg) if isinstance(arg, int) else arg for arg in args)))


def find_program(name: str, path: str, cwd: str = "/") -> str:
    """Find a program as a shell in cwd would."""
    folders = [""] if "/" in name else path.split(":")
    paths = (os.path.join(cwd, folder, name) for folder in folders)
    return next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), "")


# Users


def find_user(uid: int) -> pwd.struct_passwd:
    """Look up a user. One without an account, as in many containers, goes by number."""
    try:
        return pwd.getpwuid(uid)
    except KeyError:
        return pwd.struct_passwd((str(uid), "", uid, 65534, "", "/", ""))


def effective_user() -> pwd.struct_passwd:
    """Look up the user whose rights we have."""
    return find_user(os.geteuid())


def look_up_user(name: str) -> pwd.struct_passwd | None:
    """Return the user of a name, if there is one."""
    try:
        return pwd.getpwnam(name)
    except (KeyError, ValueError):
        return effective_user() if name == str(os.geteuid()) else None


def user_named(name: str) -> pwd.struct_passwd:
    """Return the user of a name, or raise Failure."""
    if user := look_up_user(name):
        return user
    raise Failure(f"no such user: {quote(name)}")


def is_user(name: str, user: pwd.struct_passwd) -> bool:
    """Tell whether a name stands for a user. Two names can share a uid."""
    if name in (user.pw_name, str(user.pw_uid)):
        return True
    named = look_up_user(name)
    return named is not None and named.pw_uid == user.pw_uid


def groups_of(user: pwd.struct_passwd, without: Container[str] = ()) -> list[int]:
    """List a user's gids, without some."""
    return [gid for gid in os.getgrouplist(user.pw_name, user.pw_gid) if str(gid) not in without]


def set_effective_user(user: pwd.struct_passwd, groups: list[int]) -> None:
    """Set the effective uid and gid to a user's, with some groups."""
    os.setgroups(groups)
    os.setegid(groups[0] if groups and user.pw_gid not in groups else user.pw_gid)
    os.seteuid(user.pw_uid)
    if not all(os.access(path, os.R_OK, effective_ids=True) for path in (__file__, os.__file__)):
        os.seteuid(0)  # the user can't read root's installation, so load what may be needed later
        for module in ("_ctypes", "daemon", "gzip", "json", "psutil", "subprocess", "termios"):
            __import__(module)
        os.seteuid(user.pw_uid)


def commit_identity() -> None:
    """Set the real and saved ids to the effective ones, so that there is no way back to root."""
    if os.getuid() != os.geteuid():
        os.setregid(os.getegid(), os.getegid())
        os.setreuid(os.geteuid(), os.geteuid())


def become(user: pwd.struct_passwd, groups: list[int]) -> None:
    """Become a user for good, with some groups."""
    if user.pw_uid != os.geteuid():
        set_effective_user(user, groups)
        commit_identity()


class acting_as:
    """Have only a user's rights to files during a block.

    The real id stays root's, so that the user can't stop this process while it serves others. To
    signal or to run anything, use call_in_child() inside the block: its child is wholly the user.
    """

    def __init__(self, user: pwd.struct_passwd) -> None:
        self.user = user
        self.uid, self.gid, self.groups = os.geteuid(), os.getegid(), os.getgroups()

    def __enter__(self) -> None:
        if self.user.pw_uid != self.uid:
            set_effective_user(self.user, groups_of(self.user))

    def __exit__(self, *_: object) -> None:
        if self.user.pw_uid != self.uid:
            os.seteuid(self.uid)
            os.setegid(self.gid)
            os.setgroups(self.groups)


# Processes

GRACE = 10  # seconds between TERM and KILL
HALF_TICK = 0.005  # seconds; a process's birth is known to a clock tick
NOT_STARTED = -1  # the status of an attempt whose command could not be started
PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 4, 36
PR_CAPBSET_DROP, PR_GET_SECUREBITS, PR_SET_SECUREBITS, PR_SET_NO_NEW_PRIVS = 24, 27, 28, 38
CRON_NAMES = ("cron", "crond")
MARKED = "_nx() "  # how a text with Marks begins


def describe_status(status: int) -> str:
    """Put a wait status into words."""
    if status <= 0:  # a failure on another host, or under the Perl tool, has none
        return "not started" if status else "failed"
    return f"signal {status & 127}" if status & 127 else f"exit {status >> 8}"


def this_machine() -> str:
    """Return the host name up to its first dot."""
    return os.uname().nodename.partition(".")[0]


def machine_id() -> str:
    """Return what tells this machine from others under any name, if it has such an id."""
    with ignoring(OSError), open("/etc/machine-id", "rb", buffering=0) as file:
        return digest(text) if (text := os.fsdecode(file.read()).strip()) else ""
    return ""


def read_proc(path: str) -> bytes:
    """Read a file of Linux's /proc, or return nothing."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def as_variables(items: Iterable[str]) -> dict[str, str]:
    """Read NAME=value items. Of two with one name the first counts, as for getenv(3)."""
    found: dict[str, str] = {}
    for name, equals, value in (item.partition("=") for item in items):
        if name and equals:
            found.setdefault(name, value)
    return found


def without_marks(text: str) -> str:
    """Return a shell's text as its line has it. Marks leaves that in a final comment."""
    return text.rpartition("\n#")[2] if text.startswith(MARKED) else text


class Process:
    """What /proc says of a process. What we may not see of it is empty."""

    def __init__(self, pid: int) -> None:
        name, _, rest = read_proc(f"{pid}/stat").partition(b"(")[2].rpartition(b")")
        fields = rest.split() or [b"Z", *[b"0"] * 19]
        self.pid, self.name = pid, os.fsdecode(name)
        # A process whose first thread has ended shows as a zombie while the others run.
        self.alive = fields[0] not in b"ZX" or int(fields[17]) > 1
        self.parent, self.group, self.session = map(int, fields[1:4])
        self.born = int(fields[19]) / os.sysconf("SC_CLK_TCK")  # in seconds after boot

    def id(self) -> ProcessId:
        """Return its identity."""
        return ProcessId(self.pid, self.born, this_boot())

    def arguments(self) -> list[str]:
        """Return its command line."""
        return os.fsdecode(read_proc(f"{self.pid}/cmdline")).split("\0")[:-1]

    def shell_text(self) -> str:
        """Return its TEXT if it is `sh -c TEXT`, or nothing."""
        words = self.arguments()[1:]
        return without_marks(words[1]) if len(words) == 2 and words[0] == "-c" else ""

    def environment(self) -> dict[str, str]:
        """Return the variables that it began with."""
        return as_variables(os.fsdecode(read_proc(f"{self.pid}/environ")).split("\0"))

    def status(self, name: str) -> list[str]:
        """Return the words of a row of its status, such as Uid."""
        row = os.fsdecode(read_proc(f"{self.pid}/status")).partition(f"\n{name}:")[2]
        return row.partition("\n")[0].split()

    def folder(self) -> str:
        """Return its working directory."""
        with ignoring(OSError):
            return os.readlink(f"/proc/{self.pid}/cwd")
        return ""

    def open_files(self) -> dict[str, str]:
        """Map its descriptors to what they name."""
        folder, found = f"/proc/{self.pid}/fd", {}
        with ignoring(OSError):
            for fd in os.listdir(folder):
                with ignoring(OSError):
                    found[fd] = os.readlink(f"{folder}/{fd}")
        return found

    def is_cron(self) -> bool:
        """Tell whether it is cron. Anyone can take the name, so its real uid must be root's."""
        is_applet = self.name.startswith("busybox") and self.arguments()[1:2] == ["crond"]
        return (self.name in CRON_NAMES or is_applet) and self.status("Uid")[:1] == ["0"]

    def owns_run(self) -> bool:
        """Tell whether it has a state file open."""
        names = map(os.path.basename, self.open_files().values())
        return any(name.startswith("noexcuses.") and ".state." in name for name in names)


def processes() -> list[Process]:
    """List the live processes that we can see, oldest first, so parents before their children."""
    found = (Process(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return sorted((p for p in found if p.alive), key=lambda process: (process.born, process.pid))


def with_descendants(pids: set[int], among: list[Process]) -> list[Process]:
    """List those of some processes that have one of these pids, or descend from one that has."""
    while more := {process.pid for process in among if process.parent in pids} - pids:
        pids = pids | more
    return [process for process in among if process.pid in pids]


def ancestors() -> Iterator[Process]:
    """Yield our parent, its parent and so on, as far as they can be seen."""
    process = Process(os.getppid())
    while process.alive:
        yield process
        process = Process(process.parent)


def is_from_outside() -> bool:
    """Tell whether we were put into a container's processes from outside, as by `docker exec`."""
    *_, eldest = Process(os.getpid()), *ancestors()
    return eldest.parent == 0 and eldest.pid != 1


def has_children() -> bool:
    """Tell whether this process has a child, alive or not yet reaped."""
    with ignoring(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def reap_children() -> Iterator[tuple[int, int]]:
    """Collect the children that have ended, and yield each one's pid and wait status."""
    with ignoring(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended


def has_group(pid: int) -> bool:
    """Tell whether any process is left in a group."""
    with ignoring(OSError):
        os.killpg(pid, 0)
        return True
    return False


def instant_of(start: float) -> float:
    """Convert seconds after boot to an instant."""
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + start


def this_boot() -> str:
    """Name the machine, boot and pid namespace: the scope in which a pid means something."""
    with ignoring(OSError):
        boot_id = os.fsdecode(read_proc("sys/kernel/random/boot_id"))
        return digest(this_machine(), boot_id, os.readlink("/proc/self/ns/pid"))[:8]
    return digest(this_machine(), str(round(instant_of(0))))[:8]


def uptime_names(boot: str) -> list[str]:
    """Return the ids of the present uptime: as we see it, and as a user who can't see pid 1 does.

    A container restarts without a new boot, but with a new pid 1.
    """
    return [digest(boot, str(start))[:8] for start in (Process(1).born or 0, 0)]


class ProcessId:
    """One process for all time: a pid alone is reused, and means nothing in another boot."""

    def __init__(self, pid: int, born: float, boot: str) -> None:
        self.pid, self.born, self.boot = pid, born, boot

    def encode(self) -> str:
        """Write it for a file."""
        return f"{self.pid} {self.born:.3f} {self.boot}"

    @staticmethod
    def decode(text: str) -> ProcessId:
        """Undo encode(), or raise ValueError."""
        pid, born, boot = text.split()
        return ProcessId(int(pid), float(born), boot)

    def matches(self, process: Process) -> bool:
        """Tell whether a process of this boot is this one. Pids can't wrap in one clock tick."""
        return process.pid == self.pid and abs(process.born - self.born) < HALF_TICK

    def is_alive(self) -> bool:
        """Tell whether this very process is still running here."""
        if self.pid <= 0 or self.boot != this_boot():
            return False
        process = Process(self.pid)
        return process.alive and self.matches(process)

    def send(self, number: int) -> None:
        """Send it a signal, unless it has gone."""
        if self.is_alive():
            with ignoring(OSError):
                os.kill(self.pid, number)


def is_our_caller(process: ProcessId) -> bool:
    """Tell whether a process is this one or one of its ancestors."""
    callers = (Process(os.getpid()), *ancestors())
    return process.boot == this_boot() and any(map(process.matches, callers))


class Family:
    """A process and its descendants, also those that have left its group or lost their parent."""

    def __init__(self, root: ProcessId) -> None:
        self.root = root
        self.known: dict[int, float] = {}  # births by pid: once a parent dies, no other tie remains
        self.reaper = os.getpid()  # the process that adopts the family's orphans
        self.spared: set[int] = set()  # the pids of the reaper's children that are no members

    def members(self) -> list[Process]:
        """List the live members, oldest first, so that parents precede their children."""
        root = self.root
        if root.pid <= 0 or root.boot != this_boot():
            return []
        if root.born < Process(1).born - HALF_TICK:  # in a container's last pid namespace
            return []
        younger = [
            p for p in processes() if p.born > root.born - HALF_TICK and p.pid not in self.spared
        ]
        # If the pid has been reused, its group and session are a stranger's.
        is_reused = any(p.pid == root.pid and not root.matches(p) for p in younger)
        pids = set()
        for process in younger:
            is_tied = not is_reused and root.pid in (process.pid, process.group, process.session)
            # The daemon of a run that the job has started is that run's.
            is_adopted = process.parent == self.reaper and not process.owns_run()
            if is_tied or is_adopted or self.known.get(process.pid) == process.born:
                pids.add(process.pid)
        members = with_descendants(pids, younger)
        self.known = {process.pid: process.born for process in members}
        return members

    def send(self, *numbers: int) -> bool:
        """Signal each member, and return whether there was one.

        Parents go first, as a shell that outlived its command would carry on with the next.
        """
        members = self.members()
        for process in members:
            for number in numbers:
                process.id().send(number)
        return bool(members)

    def end(self, grace: float, wait: Callable[[float], object] = sleep) -> None:
        """Send TERM, and after grace seconds KILL. Some can't be killed: root's, or stuck ones."""
        kill, give_up = Deadline(grace), Deadline(grace + GRACE)
        is_alive = self.send(signal.SIGTERM, signal.SIGCONT)
        while is_alive and not give_up.has_passed():
            wait(0.05)
            is_alive = self.send(signal.SIGKILL) if kill.has_passed() else bool(self.members())


def cron_shell() -> Process | None:
    """Return the process that cron has started for our line, if it has.

    That leads a session; under BusyBox, only a group within cron's own session.
    """
    session, group = os.getsid(0), os.getpgrp()
    leader = Process(session)
    if Process(leader.parent).is_cron():
        return leader
    with ignoring(OSError):
        for _ in range(2):  # timeout(1) makes a group of its own
            leader = Process(group)
            if not leader.parent or os.getsid(leader.parent) != session:
                break
            if Process(leader.parent).is_cron():
                return leader
            group = os.getpgid(leader.parent)
    return None


def command_digest(key: str) -> str:
    """Return the part of a Line.key that names its command. Under cron a run has only that."""
    return key.partition(".")[0]


def cron_origin() -> tuple[float, str]:
    """If cron started our line, say when, and return the line's digest if that still shows."""
    shell = cron_shell()
    if not shell:
        return 0, ""
    text = shell.shell_text()
    return min(instant_of(shell.born) + 0.5, time.time()) // 1, digest(text) if text else ""


def inherited_environment() -> list[str]:
    """Return the environment as we got it, before Python added LC_CTYPE to it."""
    if os.access("/proc/self/environ", os.R_OK):
        return os.fsdecode(read_proc("self/environ")).split("\0")[:-1]
    return [f"{name}={value}" for name, value in os.environ.items()]


# Signals and children

MOUNT_TIME = 4
HELPER_TIME = 30  # seconds for the notify command and for sendmail
CATCHABLE = sorted(set(range(1, 32)) - {signal.SIGKILL, signal.SIGSTOP})
PASSED_ON: set[int] = {signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


class Signals:
    """A self-pipe: each signal is added to pending, and ends a poll()."""

    def __init__(self) -> None:
        self.pending: set[int] = set()
        # Python has already ignored PIPE and XFSZ, so the caller's choice for them is not known.
        ignored = {number for number in CATCHABLE if signal.getsignal(number) == signal.SIG_IGN}
        self.ignored = ignored - {signal.SIGPIPE, signal.SIGXFSZ}
        caught: set[int] = {signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD, signal.SIGCONT}
        caught |= {signal.SIGINT, *PASSED_ON} - ignored
        for number in caught:
            signal.signal(number, lambda number, _: self.pending.add(number))
        self.blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, caught)
        self.fd = -1

    def listen(self) -> None:
        """Make the pipe, unless there is one. That can fail, so it waits until the run is saved."""
        if self.fd < 0:
            self.fd, sink = os.pipe()
            os.set_blocking(sink, False)
            signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
            os.write(sink, b"\0")  # for whatever has happened so far

    def leave_parent(self) -> None:
        """Forget, in a child that becomes a daemon, the parent's signals and its pipe."""
        self.pending.clear()
        self.fd = -1

    def poll(self, reading: list[int], seconds: float, writing: list[int]) -> dict[int, int]:
        """Call poll_fds() so that a signal ends the wait too."""
        self.listen()
        ready = poll_fds([self.fd, *reading], seconds, writing)
        if self.fd in ready:
            os.read(self.fd, 4096)
        return ready

    def take_all(self) -> Iterator[int]:
        """Yield the signals that have come, and forget each."""
        while self.pending:
            yield self.pending.pop()

    def forget(self, numbers: set[int]) -> None:
        """Forget these signals, if they have come."""
        self.pending -= numbers


def reset_signals(ignored: Iterable[int] = (), blocked: Iterable[int] = ()) -> None:
    """Undo what Python, we and our caller have done to signals."""
    signal.set_wakeup_fd(-1)
    for number in CATCHABLE:
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


class signals_blocked:
    """Puts signals off during a block. Each fork needs it: Python drops those that a child gets in
    its first moment, and later ones would reach handlers that are meant for the parent.
    """

    def __enter__(self) -> None:
        self.mask = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)

    def __exit__(self, *_: object) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self.mask)


def fork(work: Callable[[], object]) -> int:
    """Do work in a child, which starts with signals blocked, and never returns to the caller."""
    with signals_blocked():
        pid = os.fork()
        if not pid:
            try:
                work()
                os._exit(0)
            finally:
                os._exit(EXIT_FAILED)
    return pid


def drop_inherited(*keep: int, blocked: Iterable[int] = ()) -> None:
    """Close a forked child's descriptors but keep, and leave the parent's session and folder."""
    os.setsid()
    os.chdir("/")
    reset_signals(ignored=(signal.SIGPIPE, signal.SIGXFSZ), blocked=blocked)
    silence(*{0, 1, 2} - set(keep))
    close_others(keep)


class Child:
    """A forked helper, with a pipe that runs up from it or down to it, if it needs one.

    work gets the child's end of that pipe. The child exits with 1 if work raises, else with 0.
    """

    def __init__(self, work: Callable[[int], object], pipe: Literal["", "up", "down"] = "") -> None:
        source, sink = os.pipe() if pipe else (-1, -1)
        self.fd, theirs = (source, sink) if pipe == "up" else (sink, source)
        self.status: int | None = None
        try:
            self.pid = fork(lambda: work(theirs))
        except OSError:
            self.close()
            raise
        finally:
            if pipe:
                os.close(theirs)

    def read(self, seconds: float) -> bytes | None:
        """Return all that it writes, or None if that takes longer. Then close the pipe."""
        deadline, pieces = Deadline(seconds), []
        try:
            while poll_fds([self.fd], deadline.left()):
                pieces.append(os.read(self.fd, MIB))
                if not pieces[-1]:
                    return b"".join(pieces)
            return None
        finally:
            self.close()

    def close(self) -> None:
        """Close our end of the pipe."""
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1

    def has_ended(self, wait: bool = False) -> bool:
        """Reap it if it has exited, which sets status."""
        if self.status is None:
            try:
                pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            except ChildProcessError:  # Waiter reaps whichever child ends
                pid, status = self.pid, 0
            self.status = status if pid else None
        return self.status is not None

    def leave(self, seconds: float) -> None:
        """Let it end by itself. A crond that is pid 1 reaps no orphan, so then wait that long."""
        deadline = Deadline(seconds if Process(1).is_cron() else 0)
        while not deadline.has_passed() and not self.has_ended():
            sleep(0.002)

    def kill(self) -> None:
        """Send it SIGKILL, unless it has ended."""
        if not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)


class NoAnswer(Failure):
    """A helper has not finished in time."""


def call_in_child(work: Callable[[], T], timeout: float, linger: float = 0) -> T:
    """Return the result of work that may hang, done in a child that is wholly the effective user.

    Only a process can put a bound on a dead mount or a black hole. After timeout seconds this
    raises NoAnswer, and the child has linger seconds more to live.
    """

    def serve(sink: int) -> None:
        drop_inherited(sink)
        commit_identity()
        signal.setitimer(signal.ITIMER_REAL, timeout + linger + 1)  # in case we are killed
        try:
            answer: tuple[Any, str] = work(), ""
        except Exception as error:  # the stores' libraries raise all kinds
            answer = None, explain(error)
        write_all(sink, marshal.dumps(answer))

    child = Child(serve, "up")
    data = child.read(timeout)
    if data is None:
        if not linger:
            child.kill()  # no wait: a dead mount can outlast even this
        raise NoAnswer(f"no answer within {timeout:.3g} s")
    child.has_ended(wait=True)
    try:
        result, problem = marshal.loads(data)
    except (EOFError, ValueError):
        raise Failure("the helper process was killed") from None
    if problem:
        raise Failure(problem)
    return result  # type: ignore[no-any-return]


def as_user(uid: int, timeout: float, work: Callable[..., T], *args: object) -> T:
    """Do work wholly as a user, in a helper that can't hold us up for longer than timeout."""
    with acting_as(find_user(uid)):
        return call_in_child(lambda: work(*args), timeout)


def ask_each(uid: int, question: Callable[[str], T], paths: Iterable[str]) -> dict[str, T]:
    """Ask about some paths as a user. Those on a dead mount are left out of the answer."""

    def ask(some: Sequence[str]) -> dict[str, T]:
        return as_user(uid, MOUNT_TIME / 2, lambda: {path: question(path) for path in some})

    paths = sorted(set(paths))
    answers: dict[str, T] = {}
    with ignoring(NoAnswer):
        return ask(paths) if paths else {}
    if len(paths) > 1:
        for path in paths:
            with ignoring(NoAnswer):
                answers |= ask([path])
    return answers


def run_helper(args: Sequence[str], env: dict[str, str], cwd: str, data: bytes = b"") -> str:
    """Run the notify command or sendmail, in a helper, and return what went wrong."""
    from subprocess import PIPE, Popen

    cwd = cwd if os.access(cwd, os.X_OK) else "/"
    child = Popen(args, stdin=PIPE, env=env, cwd=cwd, start_new_session=True)
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(child.pid, signal.SIGKILL))
    signal.alarm(HELPER_TIME)
    child.communicate(data)
    if not signal.alarm(0):
        return f"timed out after {HELPER_TIME}s"
    code = child.returncode
    how = f"exit {code}" if code > 0 else f"signal {-code}"
    return f"could not start ({how})" if code in (126, 127) else f"ended with {how}" if code else ""


def set_title(title: str) -> None:
    """Replace the arguments that every user can read in ps."""
    fields = read_proc("self/stat").rpartition(b")")[2].split()
    start, end = map(int, fields[45:47] or (0, 0))
    if size := end - start:
        # If the last byte is not NUL, Linux shows only what precedes the first one.
        linux_call("memmove", start, (os.fsencode(title)[: size - 2] + b"\0").ljust(size), size)


def daemonize(umask: int, keep: list[int]) -> None:
    """Detach this child. python-daemon's defaults would all leak into the job, so none is used."""
    import daemon

    gc.enable()
    signal.set_wakeup_fd(-1)
    # Its own goes through every number, and in a container the limit can be a billion.
    daemon.daemon.close_all_open_files = close_others
    for fd, name in enumerate(("stdin", "stdout", "stderr")):  # None if the caller closed it
        setattr(sys, name, getattr(sys, name) or open(fd, "rb", closefd=False))  # noqa: SIM115
    with open(os.devnull, "r+b") as null:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), null)
        context = daemon.DaemonContext(detach_process=True, prevent_core=False, **streams)
        context.umask, context.signal_map = umask, {}
        context.files_preserve = [fd for fd in keep if fd >= 0]
        context.open()


# ==================================================================================================
# Settings
#
# The parsers of values, the one table of settings (Controls and Config), and the configuration
# files.
# ==================================================================================================

UNITS = (("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", 1))
UNIT_WORDS = {
    **dict.fromkeys(("w", "wk", "wks", "week", "weeks"), 7 * DAY),
    **dict.fromkeys(("d", "day", "days"), DAY),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), MINUTE),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
}
LONGEST_PERIOD = 36500 * DAY
LONGEST_WINDOW = 400 * DAY
LARGEST_TEXT = 4 * MIB
BOM = b"\xef\xbb\xbf"
SYSTEM_CONFIGS = ("/etc/noexcuses.conf", "/usr/local/etc/noexcuses.conf")
DEFAULT_SPOOL, FALLBACK_SPOOL = "/var/noexcuses", "/var/tmp"
PERL_SPOOL = "/var/run/noexcuses"  # it is only read, since a reboot empties it
CONFIG_VARIABLE = "NOEXCUSES_CONFIG"  # stands for -C, from the scheduler to its jobs
SCHEDULER_VARIABLE = "NOEXCUSES_CRON"  # a SchedulerNote, from --cron to all that it starts
GIVEN_VARIABLE = "NOEXCUSES_GIVEN"  # see describe_given()
EPOCH_VARIABLE = "NOEXCUSES_EPOCH"
FLEET_SCHEMES = ("redis", "rediss", "consul", "consuls")


def is_number(text: str) -> bool:
    """Tell whether text is a run of ASCII digits that int() converts at once."""
    return text.isascii() and text.isdigit() and len(text) < 100


def parse_period(text: str) -> int:
    """Convert numbers with units, largest first, or a bare number of seconds, to seconds."""
    pieces = itertools.groupby(text.strip().lower(), str.isdigit)
    words = ["".join(chars).strip() for _, chars in pieces]
    if len(words) < 2:
        words.append("s")
    seconds, previous = 0, FOREVER
    for count, unit in itertools.zip_longest(words[::2], words[1::2], fillvalue=""):
        size = UNIT_WORDS.get(unit, 0)
        if not (is_number(count) and 0 < size < previous):
            raise Failure(f"bad period {quote(text)}: write [#d][#h][#m][#s], such as 1h30m")
        seconds, previous = seconds + int(count) * size, size
    if seconds > LONGEST_PERIOD:
        raise Failure(f"bad period {quote(text)}: the limit is {format_period(LONGEST_PERIOD)}")
    return seconds


def parse_span(text: str) -> int:
    """Convert a period for which zero makes no sense."""
    seconds = parse_period(text)
    if not seconds:
        raise Failure(f"bad period {quote(text)}: it must be at least 1s")
    return seconds


def format_period(seconds: float) -> str:
    """Write seconds as a period."""
    text, rest = "", max(0, int(seconds))
    for letter, size in UNITS:
        count, rest = divmod(rest, size)
        text += f"{count}{letter}" if count else ""
    return text or "0s"


def parse_count(text: str) -> int:
    """Convert a number of attempts."""
    if not (is_number(text) and 0 < int(text) <= 1_000_000):
        raise Failure(f"bad number {quote(text)}: write one from 1 to 1000000")
    return int(text)


def parse_statuses(text: str) -> str:
    """Normalise a list of exit statuses to the form 3,24."""
    words = text.replace(",", " ").split()
    if not words or not all(is_number(word) and int(word) < 256 for word in words):
        raise Failure(f"bad exit statuses {quote(text)}: list numbers up to 255, such as 3,24")
    return ",".join(str(int(word)) for word in words)


def parse_switch(text: str) -> bool:
    """Convert yes or no, in their usual spellings."""
    if text.lower() in ("yes", "y", "true", "on", "1"):
        return True
    if text.lower() in ("no", "n", "false", "off", "0"):
        return False
    raise Failure(f"bad value {quote(text)}: write yes or no")


def parse_text(text: str) -> str:
    """Accept any value but an empty one."""
    if not text.strip():
        raise Failure("the value is empty")
    return text


def parse_cron(text: str) -> str:
    """Accept the name of a cron."""
    if text.lower() not in ("debian", "cronie", "busybox"):
        raise Failure(f"bad cron {quote(text)}: write debian, cronie or busybox")
    return text.lower()


def parse_folder(text: str) -> str:
    """Accept an absolute path. A relative one would name another folder for each job."""
    if not text.startswith("/"):
        raise Failure(f"bad directory {quote(text)}: write an absolute path")
    return os.path.normpath(text)


def parse_paths(text: str) -> tuple[str, ...]:
    """Split a list of absolute paths at blanks, commas or colons."""
    return tuple(map(parse_folder, text.replace(",", " ").replace(":", " ").split()))


def parse_fleet(text: str) -> str:
    """Accept a store's URL. It may hold a password, so the message never shows it."""
    scheme, found, rest = text.partition("://")
    if not (found and rest and scheme.lower() in FLEET_SCHEMES):
        raise Failure("the URL must begin with redis://, rediss://, consul:// or consuls://")
    return f"{scheme.lower()}://{rest}"


def parse_host(text: str) -> str:
    """Cut a host name to the part that file names carry."""
    host = text.partition(".")[0]
    if not 0 < len(host) <= 64 or not host.isprintable() or "/" in host or " " in host:
        raise UsageError(f"bad host name {quote(text)}")
    return host


UNSET: Any = None  # the default of a field that is set before it is read


@dataclass_transform(eq_default=False, kw_only_default=True)
class Record:
    """Named fields, whose types and defaults are the class's attributes. replace() copies one."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)


class Setting:
    """A row of the table of settings, which is the two classes below.

    In a class body it registers itself in SETTINGS, and leaves its default in its place.
    """

    def __init__(
        self, default: object, parse: Callable[[str], object], option: str, help: str, in_file: bool
    ) -> None:
        self.default, self.parse = default, parse
        self.flag, _, self.value_name = option.partition(" ")
        self.help = help
        self.in_file = in_file  # a configuration file may set it

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        SETTINGS[self.flag.lstrip("-") or name] = self
        setattr(owner, name, self.default)


def setting(
    default: T, parse: Callable[[str], T], option: str = "", help: str = "", in_file: bool = True
) -> T:
    """Declare a setting. option is its flag and the name of its value, as -h shows them."""
    return Setting(default, parse, option, help, in_file)  # type: ignore[return-value]


SETTINGS: dict[str, Setting] = {}  # filled as the two classes are defined


class Controls(Record):
    """The settings that decide how a run is carried out. They are saved with the run.

    A new control needs a line here, an item in the manual, and its effect: in AttemptGate if it
    decides when an attempt may start, in Attempt if it acts during one, and in
    Guard.record_failure if it decides what follows.
    """

    delay: int = setting(HOUR, parse_period)
    mindelay: int = setting(MINUTE, parse_period)
    timeout: int = setting(0, parse_span, "--timeout period", "end an attempt that runs longer")
    backoff: int = setting(
        0, parse_span, "--backoff period", "double the delay after each failure, up to this"
    )
    expire: int = setting(
        0, parse_span, "--expire period", "give up this long after the scheduled time"
    )
    max_attempts: int = setting(
        0, parse_count, "--attempts number", "give up after so many failed attempts"
    )
    ok: str = setting(
        "", parse_statuses, "--ok codes", "exit statuses that count as success besides 0"
    )
    jitter: int = setting(
        0, parse_period, "--jitter period", "wait up to this long before each attempt"
    )
    silent: bool = setting(False, parse_switch, "--silent", "show output only if the attempt fails")
    latest: bool = setting(
        False, parse_switch, "--latest", "let a new run of this command replace older ones", False
    )
    lock: str = setting("", parse_text, "--lock name", "take turns with other jobs under this name")
    flock: str = setting("", parse_text, "--flock file", "lock this file, as flock(1) does", False)
    skip_if_busy: bool = setting(
        False, parse_switch, "--skip-if-busy", "skip this run rather than wait for a lock", False
    )
    notify: str = setting(
        "", parse_text, "--notify command", "run this after each attempt and each other ending"
    )
    once: bool = setting(
        False, parse_switch, "--once [=name]", "succeed on just one host of a fleet", False
    )
    once_name: str = ""
    mirror: str = setting("", parse_folder)
    config: str = SYSTEM_CONFIGS[0]  # the file that -C named


class Config(Controls):
    """All the settings in force. Those added here are not saved: each process reads them anew."""

    stagger: int = setting(1, parse_period)
    grace: int = setting(5, parse_period)
    spool: str = setting(DEFAULT_SPOOL, parse_folder)
    system_spool: str = ""  # that setting without the user's rc file
    host: str = setting("", parse_host)
    cron: str = setting("", parse_cron)
    cronpath: str = setting("", parse_folder)
    syscron: tuple[str, ...] = setting(("/etc/crontab", "/etc/cron.d"), parse_paths)
    path: str = setting("/usr/bin:/bin", parse_text)
    supath: str = setting("/usr/bin:/bin", parse_text)
    psfp: str = setting("ps -fp", parse_text)
    pslp: str = setting("", str)  # the Perl tool's; it has no effect
    keep: int = setting(30 * DAY, parse_period)
    rotate: bool = setting(True, parse_switch)
    syslog: bool = setting(False, parse_switch)
    fleet: str = setting("", parse_fleet)
    fleetprefix: str = setting("noexcuses/", parse_text)
    lease: int = setting(MINUTE, parse_span)

    def controls(self) -> dict[str, Any]:
        """Return the values that a run takes with it."""
        return {name: value for name, value in vars(self).items() if hasattr(Controls, name)}


CONTROLS = [each for each in SETTINGS.values() if each.flag]
SYNONYMS = {"psfull": "psfp", "pslong": "pslp"}


def check_text(path: str, data: bytes) -> bytes:
    """Return a file's data, unless it is too large or no text."""
    if len(data) > LARGEST_TEXT:
        raise Failure(f"{path}: larger than the limit of 4 MiB")
    if b"\0" in data:
        raise Failure(f"{path}: holds NUL bytes, so it is a binary file or UTF-16, not plain text")
    return data


def read_text_file(path: str) -> tuple[bytes, os.stat_result]:
    """Read a configuration file or a crontab. A FIFO or a huge file is refused, not waited for."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) and path != os.devnull:
            raise Failure(f"{path}: not a regular file")
        data = os.read(fd, min(status.st_size, LARGEST_TEXT) + 1)
    finally:
        os.close(fd)
    return check_text(path, data), status


def strip_comment(line: str) -> str:
    """Cut a line at the first # that is not between quotes."""
    at = 0
    while at < len(line) and line[at] != "#":
        end = line.find(line[at], at + 1) if line[at] in "'\"" else at
        at = max(at, end) + 1
    return line[:at]


def is_quoted(value: str) -> bool:
    """Tell whether a value is one string between matching quotes."""
    return value.startswith(("'", '"')) and value.find(value[0], 1) == len(value) - 1


def apply_setting(config: Config, line: str, home: str) -> None:
    """Apply one `name = value` line. An empty value means the default."""
    name, found, value = (part.strip() for part in line.partition("="))
    name = SYNONYMS.get(name.lower(), name.lower())
    if not found or not name.replace("-", "_").isidentifier():
        raise Failure("expected `name = value`")
    if name not in SETTINGS or not SETTINGS[name].in_file:
        raise Failure(f"unknown setting {quote(name)}")
    row, value = SETTINGS[name], value[1:-1] if is_quoted(value) else value
    if row.parse is parse_folder and value.startswith("~/"):
        value = home + value[1:]
    if not value and name != "syscron":
        vars(config).pop(row.name, None)
        return
    try:
        setattr(config, row.name, row.parse(value))
    except Failure as error:
        raise Failure(f"{name}: {error}") from None


def apply_file(config: Config, path: str, home: str, console: Console) -> None:
    """Apply one configuration file. Whatever is wrong with it is a warning: the job must run."""
    try:
        data, status = read_text_file(path)
        # With sudo, HOME may be another user's, and settings name commands.
        if path != config.config and status.st_uid not in (0, os.geteuid()):
            raise Failure(f"{path}: belongs to another user")
    except (Failure, OSError) as error:
        console.warn(f"cannot read the configuration {explain(error)}")
        return
    problems = []
    for number, raw in enumerate(data.removeprefix(BOM).splitlines(), 1):
        line = strip_comment(os.fsdecode(raw)).strip()
        try:
            if line:
                apply_setting(config, line, home)
        except Failure as error:
            problems.append(f"{path} line {number}: {error}")
    for problem in first_few(problems, path, 5):
        console.warn(problem)


def system_config(path: str, home: str, console: Console) -> Config:
    """Read the file that -C named, or else the system's."""
    path = path or os.environ.get(CONFIG_VARIABLE, "")
    if path in ("", *SYSTEM_CONFIGS[:1]) and not os.path.lexists(path):
        path = next(filter(os.path.lexists, SYSTEM_CONFIGS), path)
    config = Config(config=path or SYSTEM_CONFIGS[0])
    if path:
        apply_file(config, path, home, console)
    return config


def personal_config(system: Config, home: str, console: Console) -> Config:
    """Lay a user's ~/.noexcusesrc over the system's settings."""
    config = replace(system, system_spool=system.spool)
    path = os.path.join(home, ".noexcusesrc")
    if os.path.lexists(path):
        apply_file(config, path, home, console)
    return config


def load_config(path: str, home: str) -> Config:
    """Read both configuration files as some other invocation does, which gives the warnings."""
    console = Console(mute=True)
    return personal_config(system_config(path, home, console), home, console)


# ==================================================================================================
# Options
#
# The table of flags, and a command line split by it.
# ==================================================================================================

# Flags, the name of the value, and the line in -h. A value in brackets is optional.
EVERYDAY_OPTIONS = (
    ("-h --help", "", "show this help"),
    ("-V --version", "", "show the version"),
    ("-m", "", "show the manual"),
    ("-r", "", "print the manual as roff"),
    ("-w", "", "print the manual as HTML"),
    ("-q", "", "no warnings"),
    ("-v", "", "announce each job that is acted on; detail for -l"),
    ("-d", "period", "delay between attempts (default 1h)"),
    ("-C", "file", "read this instead of /etc/noexcuses.conf"),
)
ADMIN_OPTIONS = (
    ("-l", "", "list outstanding jobs"),
    ("-p", "", "run ps on their daemons"),
    ("-k -c", "pid...|all", "cancel"),
    ("-x", "pid...|all", "try now, restarting the daemon if it is gone"),
    ("-M", "period", "print the runs that cron missed in this period"),
    ("-R", "period", "start the runs that cron missed in this period"),
    ("-D", "", "with -M or -R: print the evidence first"),
    ("--unsure", "", "with -M or -R: include the runs that may have run"),
    ("--match", "text", "only the commands that contain this text"),
    ("--run", "text", "run the crontab line that contains this, as cron would"),
    ("--at", "time", "with --run: for this past scheduled time"),
    ("--pause", "[period]", "start no attempt; queue the runs that come due"),
    ("--skip", "", "with --pause: skip those runs"),
    ("--resume", "", "end your pauses"),
    ("--stop", "", "end all daemons and attempts, as for a shutdown"),
    ("--cron", "file", "run this crontab in the foreground, in place of cron"),
    ("--grace", "period", "with --cron: the time for jobs to finish at a stop (default 5s)"),
    ("--trust-spool", "", "with --cron: use a volume that forces an owner or a mode"),
    ("-U", "user", "become this user first (root only)"),
    ("-H", "host", "act under this host's name"),
    ("-A", "host", "adopt this host's jobs from the mirror"),
    ("-f -F", "", "forget the jobs that another host has adopted"),
)
REPORT_OPTIONS = (
    ("--status", "[period]", "show how each job is doing; exit 1 unless all is well"),
    ("--metrics", "[period]", "print the same for Prometheus"),
    ("--convert", "[file]", "print the crontab with each job guarded"),
    ("--check", "[file]", "look for what will go wrong in the crontabs"),
    ("--system", "", "with those two: the file has a user column"),
    ("--history", "period", "show the runs of this period"),
    ("--output", "id|pid", "show a run's kept output"),
    ("--json", "", "with -l, -M, --cron and the reports: JSON"),
)
OPTION_GROUPS: Sequence[tuple[str, Sequence[tuple[str, str, str]]]] = (
    ("Options", EVERYDAY_OPTIONS),
    ("Administration", ADMIN_OPTIONS),
    ("Controls for a job", [(each.flag, each.value_name, each.help) for each in CONTROLS]),
    ("Reports", REPORT_OPTIONS),
)
FLAGS = {
    flag: (flags.split()[0], value)
    for _, group in OPTION_GROUPS
    for flags, value, _ in group
    for flag in flags.split()
}
DOCUMENTS = ("-h", "-V", "-m", "-r", "-w")
ACTIONS = (
    "-l",
    "-p",
    "-k",
    "-x",
    "-M",
    "-R",
    "-A",
    "-f",
    "--run",
    "--pause",
    "--resume",
    "--stop",
    *(flag for flag, value, _ in REPORT_OPTIONS if value),
    "--cron",  # last: with another action, it only says which scheduler that is for
)
REPORTS = ("--status", "--metrics", "--check", "--history", "--output", "-M")
MODIFIERS = {  # and the actions that each goes with
    "-D": ("-M", "-R"),
    "--unsure": ("-M", "-R"),
    "--at": ("--run",),
    "--skip": ("--pause",),
    "--grace": ("--cron",),
    "--system": ("--convert", "--check"),
    "--json": ("-l", "-M", "--status", "--history", "--check", "--cron"),
    "--match": (
        *("-l", "-p", "-k", "-x", "-M", "-R"),
        *("--history", "--status", "--metrics", "--pause", "--resume"),
    ),
}
BUILTINS = (
    *("cd", "pushd", ".", "source", "exec", "eval", "command", "export", "set", "unset", "umask"),
    *("ulimit", "trap", "alias", "if", "for", "while", "until", "case", "{", "!", "[[", ":"),
)


def split_assignments(args: Sequence[str]) -> tuple[dict[str, str], Sequence[str]]:
    """Split a command into its leading NAME=value words and the rest, as env(1) does."""
    variables = {}
    while len(args) > 1 and "=" in args[0] and args[0].partition("=")[0].isidentifier():
        name, _, value = args[0].partition("=")
        variables[name], args = value, args[1:]
    return variables, args


class NotAProgram(UsageError):
    """The command is a word that only a shell knows."""

    def __init__(self, name: str, args: Sequence[str], line: str = "") -> None:
        self.name, self.words = name, args
        self.cause = f"{name} is part of the shell, not a program"
        line = line or f"noexcuses {quote(quote_all(args) + ' && ...')}"
        super().__init__(f"{self.cause}; write: {line}")


class Options:
    """A command line, split but with its values still text: crontab lines are read with it too."""

    def __init__(self, words: Sequence[str]) -> None:
        self.given: dict[str, str] = {}
        self.args = list(words)
        self.targets: list[str] = []  # of -k or -x
        while self.args and self.args[0].startswith("-") and self.args[0] != "-":
            word = self.args.pop(0)
            if word == "--":
                break
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                self.take(flag, value if equals else None)
            elif FLAGS.get(word[:2], ("", ""))[1]:
                self.take(word[:2], word[2:] or None)
            else:
                self.take(word[:2], None)
                if word[2:3] == "-":
                    raise UsageError(f"unknown option {quote(word)}")
                self.args[:0] = [f"-{word[2:]}"] if word[2:] else []
        self.action = next((flag for flag in DOCUMENTS + ACTIONS if flag in self.given), "")
        if self.action == "-R" and "--cron" in self.given:  # how far the scheduler looks back
            self.action = "--cron"

    def take(self, flag: str, value: str | None) -> None:
        """Record one option, with the next word as its value if it needs one."""
        if flag not in FLAGS:
            raise UsageError(f"unknown option {quote(flag)}")
        name, wanted = FLAGS[flag]
        if value is not None and not wanted:
            raise UsageError(f"{flag} takes no value")
        if value == "":
            raise UsageError(f"{flag}= needs a value")
        has_operand = self.args and (self.args[0] == "-" or not self.args[0].startswith("-"))
        named = name in ACTIONS and wanted and has_operand
        if value is None and (named or (wanted and not wanted.startswith("["))):
            if not self.args:
                raise UsageError(f"{flag} needs a value: {flag} {wanted}")
            value = self.args.pop(0)
        if name in ACTIONS and self.given.get(name, value or "") != (value or ""):
            raise UsageError(f"{flag} can be given only once")
        self.given[name] = value or ""

    def check(self) -> None:
        """Refuse options that make no sense together."""
        given = self.given
        actions = [flag for flag in ACTIONS if flag in given]
        controls = [control.flag for control in CONTROLS if control.flag in given]
        if len(actions) > 1 and actions[1] != "--cron":
            raise UsageError(f"{actions[0]} and {actions[1]} exclude one another")
        for flag, allowed in MODIFIERS.items():
            if flag in given and self.action not in allowed:
                raise UsageError(f"{flag} needs {' or '.join(', '.join(allowed).rsplit(', ', 1))}")
        if "-D" in given and "--json" in given:
            raise UsageError("-D needs -M or -R, without --json")
        if self.action == "--cron" and "-U" in given:
            raise UsageError("--cron takes no -U; start it as that user")
        if actions and controls:
            raise UsageError(f"{controls[0]} is for a job, not for {self.action}")
        if given.get(self.action) == "" and FLAGS[self.action][1] and self.args:
            given[self.action] = self.args.pop(0)  # as in --check --json FILE
        for flag in ("--match", "--run", "--cron"):
            if flag in given and not given[flag].strip():  # as from an unset variable
                raise UsageError(f"{flag} needs some text")
        if self.action in ("-k", "-x"):
            self.targets = [given[self.action], *self.args]
            self.args = [word for word in self.args if not word.isalnum() and "_" not in word]
            if len(self.targets) > 1 and "all" in map(str.lower, self.targets) and not self.args:
                raise UsageError(f"{self.action} takes either `all` or pids and ids")
            if "--match" in given and given[self.action].lower() != "all":
                raise UsageError(f"--match needs {self.action} all")
        if actions and self.args:
            raise UsageError(f"{self.action} takes no command, but got {quote(self.args[0])}")
        if not actions and not self.args:
            raise UsageError("no command given")
        if self.args and (name := split_assignments(self.args)[1][0]) in BUILTINS:
            raise NotAProgram(name, self.args)

    def apply(self, config: Config, console: Console) -> None:
        """Lay the options over the settings."""
        for control in CONTROLS:
            if control.flag in self.given:
                text = "yes" if control.parse is parse_switch else self.given[control.flag]
                try:
                    setattr(config, control.name, control.parse(text))
                except Failure as error:
                    raise UsageError(f"{control.flag}: {error}") from None
        config.once_name = self.given.get("--once", "")
        if config.skip_if_busy and not (config.lock or config.flock):
            raise UsageError("--skip-if-busy needs --lock or --flock")
        try:
            config.delay = parse_period(self.given.get("-d", str(config.delay)))
        except Failure as error:
            console.warn(f"-d: {error}; using {format_period(config.delay)}")


def show_controls(controls: Controls) -> list[str]:
    """Return the options that ask for the controls in force."""
    words = []
    for control in CONTROLS:
        value = getattr(controls, control.name)
        if control.name == "once" and controls.once_name:
            words.append(f"--once={controls.once_name}")
        elif value is True:
            words.append(control.flag)
        elif value:
            is_period = control.value_name == "period"
            words += [control.flag, format_period(value) if is_period else str(value)]
    return words


# ==================================================================================================
# Formats
#
# A Run, a log Entry and a FleetRecord; a run's Phase; and how each is stored, by us and by the Perl
# tool. No file is opened here.
# ==================================================================================================

ENDINGS = (
    "succeeded",
    "cancelled",
    "expired",
    "skipped",
    "superseded",
    "elsewhere",  # another host finished it
    "adopted",  # written by the host that took it
    "forgotten",  # written by the host that it was taken from
    "closed",  # a claim of -R has made all its launches
)
LOG_EVENTS = (
    *ENDINGS,
    "failed",
    "recovered",  # -R's shell reached the line's wrapper
    "unreached",  # it did not
    "takeover",  # -A was run for this host
    "undelivered",  # the notify command, sendmail, the rest of the line or a `>` file has failed
    "crashed",  # the run's owner has met an error that it can't handle
    "paused",
    "resumed",
)
# These account for no run.
NO_RUN = ("unreached", "takeover", "closed", "undelivered", "crashed", "paused", "resumed")
REST_OF_LINE = "the rest of its line"  # begins the reason of an undelivered entry
UNWRITTEN = "its output could not be written"  # so does this


def escape(text: str) -> str:
    """Put any text on one line, reversibly."""
    return printable(text.replace("\\x", "\\x5cx"))


def unescape(text: str) -> str:
    """Undo escape()."""
    if "\\x" not in text:
        return text
    first, *others = os.fsencode(text).split(b"\\x")
    return os.fsdecode(first + b"".join(bytes([int(part[:2], 16)]) + part[2:] for part in others))


INTERPRETERS = ("sh", "bash", "python", "perl", "php", "ruby", "node", "cd")


class Origin(Record):
    """Which run this is. The state file and every log entry carry it."""

    started: float = 0.0  # when the wrapper started
    cron_started: float = 0.0  # when cron started its line, if cron did
    cwd: str = ""
    pwd: str = ""  # the shell's name for that folder, if a symlink makes it differ
    line: str = ""  # the digest of its crontab line, if known
    launch: str = ""  # the tag of the launch that it comes from; in a claim, the stem of those tags
    inherited: bool = False  # from the Perl tool, whose own log accounts for it


class CallerFacts(Record):
    """How a run has parted from its line's shell. The state file and the log carry this too."""

    by_daemon: bool = False  # its success was a daemon's, so its line's shell has not seen it
    interrupted: bool = False  # its wrapper was stopped or killed, and so perhaps its line's shell


class Recipe(Record):
    """What it takes to make the same attempt again."""

    args: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    # Under --cron, env has only what its line has set. The scheduler gives the rest to each retry.
    inherits: bool = False
    file_env: tuple[str, ...] = ()  # the crontab's variables, for when the line has left that
    unset: tuple[str, ...] = ()  # the names that its line has removed
    user: str = ""  # whose run it is, whoever owns the file; the first release left this out
    umask: int = 0o022
    nice: int = 0
    folder_is_closed: bool = False  # to its user, as root's home is behind sudo
    limits: tuple[str, ...] = ()  # NAME:soft:hard
    ignored: tuple[str, ...] = ()  # the numbers of ignored signals
    # What the caller has taken away, as setpriv does. The file is its user's, so it grants nothing.
    dropped_groups: tuple[str, ...] = ()  # the gids of its account that it lacked
    dropped_capabilities: tuple[str, ...] = ()  # the numbers that were not in its bounding set
    no_new_privileges: bool = False
    securebits: int = 0
    shell: tuple[str, ...] = ()  # the caller, if it is `sh -c TEXT`: that shell, and the text
    shell_env: tuple[str, ...] = ()  # the variables that it began with, where ours differ
    callers: tuple[str, ...] = ()  # PID BIRTH TEXT of the shells above it that have several steps
    stdin_path: str = ""
    stdin_offset: str = ""
    scheduler: str = ""  # the SchedulerNote of the one that has started it, if any
    # keep | null | append, PATH | replace, PATH, OFFSET, INODE | scheduler, its DESCRIPTOR
    stdout: tuple[str, ...] = ("keep",)
    stderr: tuple[str, ...] = ("stdout",)  # the same, or: one stream with stdout


class Progress(Record):
    """The part of a run that changes."""

    serial: int = 0
    id: str = ""
    host: str = ""
    adopted_from: tuple[str, ...] = ()  # its host and id before it was adopted
    scheduled: int = 0
    scheduled_text: str = ""  # the same as the job sees it
    machine: str = ""  # where its last owner ran; -H does not change this
    machine_id: str = ""  # nor does a new host name change this
    boot: str = ""
    pid: int = 0
    born: float = 0.0
    daemon: bool = False
    attempt_pid: int = 0  # the attempt in progress
    attempt_born: float = 0.0
    began: float = 0.0
    alive: float = 0.0  # when the first attempt was last seen running
    attempts: int = 0
    failures: int = 0
    status: int = 0
    note: str = ""  # what went wrong, if the status doesn't say
    due: float = 0.0  # for display only: the wait itself ignores the wall clock
    input: str = ""  # none | file | saved | partial
    input_size: int = 0
    input_read: int = 0  # how much of that the successful retry has consumed
    stamps: tuple[str, ...] = ()  # of the `>` files, as the first attempt left them
    has_reader: bool = False  # the first attempt's stdout was a pipe into another program
    wrote: float = 0.0  # when an attempt may last have written the `>` file of its shell text
    fleet_host: str = ""  # the host that has this fleet run
    trouble: str = ""  # why the fleet's store can't be used
    held: str = ""  # why it waits until -x names it
    forced: bool = False  # -x has named it
    queue: str = ""  # the key of the backlog that it waits in
    owes_rest: bool = False  # it has succeeded late, and the rest of its line has yet to run
    parked: bool = False  # no sweep revives it: after --stop, or a fault of its owner
    stopped: bool = False  # the last attempt ended after a SIGTERM to its owner
    reboots: int = 0  # how many attempts in a row have ended with the machine
    outcome: str = ""


def time_variables(instant: int, text: str) -> dict[str, str]:
    """Return the variables that tell a job its scheduled time, which text has in ISO 8601."""
    return {"NOEXCUSES_SCHEDULED": text, EPOCH_VARIABLE: str(instant)}


class Run(Controls, Origin, Recipe, Progress, CallerFacts):
    """One scheduled start of a command."""

    given: Mapping[str, str] = {}  # the variables that it inherits; they are never stored

    def environment(self) -> dict[str, str]:
        """Return the job's variables."""
        inherited = {name: value for name, value in self.given.items() if name not in self.unset}
        return inherited | as_variables(self.env)

    def is_with_caller(self) -> bool:
        """Tell whether its wrapper has yet to get a status for the line's shell."""
        return not (self.failures or self.daemon or self.queue or self.held)

    def hold_reason(self) -> str:
        """Return why no attempt may start unless -x names this run; or nothing."""
        if self.outcome:
            return ""
        if self.input == "partial" and not self.held:
            return "only part of its input was saved"
        return self.held

    def home(self) -> str:
        """Return the folder whose .noexcusesrc the run has read."""
        return self.environment().get("HOME") or effective_user().pw_dir

    def attempt(self) -> ProcessId:
        """Return the process of the attempt in progress, which may have outlived its owner."""
        return ProcessId(self.attempt_pid, self.attempt_born, self.boot)

    def program(self) -> str:
        """Return the name of the job's program; for an interpreter, with that of its script."""
        words = " ".join(split_assignments(self.args)[1][:4]).split()
        names = [os.path.basename(word) for word in words if not word.startswith("-")]
        is_interpreter = names and names[0].rstrip("0123456789.") in INTERPRETERS
        return " ".join(names[: 2 if is_interpreter else 1])

    def folder(self) -> str:
        """Return the folder by the name that the shell had for it, which may follow a symlink."""
        return self.pwd or self.cwd

    def accepts(self, status: int | None) -> bool:
        """Tell whether a wait status is a success: exit 0, or one that --ok lists."""
        return status in (0, *(int(code) << 8 for code in self.ok.split(",") if code))

    def is_out_of_attempts(self) -> bool:
        """Tell whether it has failed as often as --attempts allows."""
        return 0 < self.max_attempts <= self.failures

    def next_delay(self) -> int:
        """Return the delay after one more failure."""
        doubled = max(self.delay, 1) << min(self.failures, 32)
        return min(doubled, max(self.backoff, self.delay))

    def replaces_output(self) -> bool:
        """Tell whether stdout or stderr goes to a `>` file."""
        return "replace" in (self.stdout[0], self.stderr[0])

    def is_healthy(self) -> bool:
        """Tell whether nothing has gone wrong with it so far."""
        return not (self.failures or self.note or self.trouble or self.queue)

    def tag(self) -> str:
        """Name its output files."""
        return self.id

    def launch_tag(self) -> str:
        """Name the start of its line, for the wrappers that follow it there."""
        return self.launch or self.id

    def result(self) -> str:
        """Describe the last attempt."""
        return self.trouble or self.note or (describe_status(self.status) if self.failures else "")

    def forget_processes(self) -> None:
        """Forget the pids of an earlier boot."""
        self.attempt_pid = 0


class ClaimRecipe(Record):
    """What a claim has promised."""

    minutes: tuple[str, ...] = ()
    text: str = ""  # the line's input, after its %
    after: tuple[str, ...] = ()  # the runs whose first attempts it follows


class ClaimProgress(Record):
    """How far a claim has got."""

    minutes_done: int = 0
    first_call: int = 0  # the line's call from which its present launch goes on
    condition_passed: bool = False  # a start of its line has failed behind its test
    leftover: int = 0  # the shell that has ended, but perhaps not all that it began


class Claim(Run, ClaimRecipe, ClaimProgress):
    """The promise to start a crontab line once for each of some missed minutes.

    It is stored, owned and cancelled like a run. Its command is the line's shell.
    """

    def minutes_left(self) -> int:
        """Count the launches that it has yet to finish."""
        return len(self.minutes) - self.minutes_done

    def is_with_caller(self) -> bool:
        return False

    def is_healthy(self) -> bool:
        return False

    def tag(self) -> str:
        """Each launch has its own output files."""
        return f"{self.launch}-{self.minutes_done}"

    def launch_tag(self) -> str:
        return f"{self.tag()}.{self.first_call}" if self.first_call else self.tag()

    def result(self) -> str:
        """Describe what is left of it."""
        runs = f"{self.minutes_left()} missed run(s)"
        part = f", from job {self.first_call + 1} of the line on" if self.first_call else ""
        plan = f"{runs}, held as {self.held}" if self.held else f"recovering {runs}{part}"
        return self.trouble or self.note or plan

    def forget_processes(self) -> None:
        self.attempt_pid = self.leftover = 0


class EntryFields(Record):
    """Our own fields of a log entry, besides those of Origin."""

    id: str = ""
    attempt: int = 0
    scheduled: int = 0
    written: float = 0.0
    machine: str = ""
    boot: str = ""
    pid: int = 0
    mirrored: bool = False
    took: float = 0.0  # the time of a first or successful attempt, if that began later than the run
    previous: float = 0.0  # see Log.link
    once_name: str = ""
    reason: str = ""
    by: str = ""  # the host that adopted it
    output: tuple[str, ...] = ()
    event: str = ""


class Entry(Origin, CallerFacts, EntryFields):
    """One line of a log."""

    host: str = ""
    user: str = ""
    config: str = ""
    delay: str = ""
    args: tuple[str, ...] = ()
    rc: int = 0
    local: str = ""  # the local time that its line begins with
    wall: str = ""  # in a Perl entry, which has no instant: the local time of the start

    def run_key(self) -> tuple[str, float, str]:
        """Return what tells its run from all others. Six letters alone don't, in a long log."""
        return self.id, self.started, self.launch

    def began(self) -> float:
        """Return the instant from which it accounts for a scheduled run."""
        return self.scheduled if self.launch else self.cron_started or self.started

    def is_prompt(self) -> bool:
        """Tell whether it ends a first attempt that began with the run, and so in the same boot."""
        has_waited = self.written - self.duration() - self.started > 10
        return self.attempt == 1 and self.event in ("succeeded", "failed") and not has_waited

    def duration(self) -> float:
        """Return how long the attempt of a success took."""
        return self.took or max(self.written - self.started, 0)

    def heading(self) -> str:
        """Return the time that its line begins with. A recovered run goes by its missed minute."""
        return self.wall or local_time(self.scheduled if self.launch else self.started)


FINISHED = ("done", "cancelled")  # the last stages of a fleet's record
RECORD_LIFE = 7 * DAY  # for a finished one
UNFINISHED_LIFE = 30 * DAY  # for one that no host writes any more


class FleetRecord(Record):
    """What the store holds for one fleet run, or for one fleet lock. Never a command."""

    stage: str = ""  # running | waiting | done | cancelled
    holder: str = ""  # host:id
    serial: int = 0
    hold_time: float = 0.0  # how long others must see it unchanged before they may claim it
    attempts: int = 0
    failures: int = 0
    tried: tuple[str, ...] = ()  # the holders that have failed in this round
    ended: int = 0
    expires: int = 0

    def progress(self) -> tuple[bool, str]:
        """Return a key that sorts records by how far their runs have got."""
        return self.stage in FINISHED, self.stage

    def life(self) -> int:
        """Return the seconds for which the store must keep this."""
        return RECORD_LIFE if self.stage in FINISHED else UNFINISHED_LIFE + int(self.hold_time)


class SchedulerNote(Record):
    """What a scheduler tells its jobs and the admin commands of itself."""

    crontab: str = ""  # the file that it runs
    host: str = ""  # the name that its runs go under, whatever the machine's is
    folder: str = ""
    zone: str = ""  # its TZ
    config: str = ""  # the file that its -C names
    path: str = ""  # of its SchedulerFile, if a spool can be written
    socket: str = ""
    secret: str = ""  # anyone can reach that socket, so each message must hold this
    streams: tuple[str, ...] = ()  # the file_id() of its stdout and of its stderr
    pid: int = 0
    born: float = 0.0
    boot: str = ""

    def spool(self) -> str:
        """Return the folder that holds the private folder of its record."""
        return os.path.dirname(os.path.dirname(self.path))

    def process(self) -> ProcessId:
        """Return its process."""
        return ProcessId(self.pid, self.born, self.boot)


class Cursor(Record):
    """A line that a scheduler has, and how far it has seen to that line's runs."""

    key: str = ""  # as Line.key
    identity: str = ""  # as Line.identity
    former_keys: tuple[str, ...] = ()  # its last few, from before its options were changed
    instant: int = 0  # no run up to this one is owed any more
    passed: int = 0  # the scheduler has had the line at least until then
    unsettled: tuple[str, ...] = ()  # START:STOP of the times up to then that may owe runs
    is_retired: bool = False  # and has it no longer: it has left the file, with runs owed
    source: str = ""  # a crontab of just this line, while it has such times
    number: int = 0  # of the line in its file
    when: str = ""
    zone: str = ""
    former_zone: str = ""  # of the last scheduler, while its downtime owes runs
    rezoned: int = 0  # when that one last had the line, if its zone was another
    is_guarded: bool = False

    def keys_before(self, key: str) -> tuple[str, ...]:
        """Return the former keys that it has once it goes by this one."""
        return tuple(each for each in (*self.former_keys, self.key) if each not in (key, ""))[-10:]

    def open_times(self, end: int) -> list[range]:
        """List the times before end in which its line may owe runs."""
        spans = [range(*map(int, text.split(":"))) for text in self.unsettled]
        if not self.is_retired:
            spans.append(range(max(self.instant, self.passed) + 1, end))
        return [range(span.start, min(span.stop, end)) for span in spans if span.start < end]


class Pause(Record):
    """One use of --pause."""

    user: str = ""  # who has asked for it
    host: str = ""  # it holds for the runs under this name
    machine: str = ""  # and for all on this machine, unless it was given for just that name
    match: str = ""
    since: float = 0.0
    until: float = 0.0  # or 0, if it has no period
    skip: bool = False

    def left(self) -> float:
        """Return the seconds that it has yet to last."""
        return self.until - time.time() if self.until else FOREVER

    def is_for(self, host: str) -> bool:
        """Tell whether it holds for this machine's runs under a host's name."""
        return self.host == host or self.machine == this_machine()

    def describe(self) -> str:
        """Say by whom and until when."""
        end = f"until {local_time(self.until)}" if self.until else f"since {local_time(self.since)}"
        return f"paused by {self.user} {end}"


class Phase:
    """Where a run is in its life. This is never stored: phase_of() derives it."""

    # The run has an owner. REACTIONS says what each event means to it.
    STARTING = "starting"  # no attempt yet, and nothing is wrong
    RUNNING = "running"  # an attempt is in progress, and nothing is wrong
    STANDBY = "standby"  # another host of the fleet has the run, and nothing is wrong
    WAITING = "waiting"  # it has failed, is stuck or was missed, and waits for its next attempt
    RETRYING = "retrying"  # that attempt is in progress, though it may be its first
    ORPHANED = "orphaned"  # an attempt of an earlier owner is still in progress
    ENDING = "ending"  # it has an outcome, and the records of that are being made
    # The run has no owner, so no process to take a signal. -x gives it one, and -k ends it.
    CUT_SHORT = "cut short"  # its owner died before any attempt had ended
    STOPPED = "stopped"  # its owner has gone after a failure, or with the ending unfinished
    QUEUED = "queued"  # it waits in a Backlog, whose daemon takes it in its turn
    HELD = "held"  # it starts only if -x names it

    OWNED = (STARTING, RUNNING, STANDBY, WAITING, RETRYING, ORPHANED, ENDING)
    ATTEMPTING = (RUNNING, RETRYING, ORPHANED)
    OUTSTANDING = (WAITING, RETRYING, ORPHANED, CUT_SHORT, STOPPED, QUEUED, HELD)


def phase_of(run: Run, owned: bool) -> str:
    """Return a run's Phase, from its state file and from whether that is locked."""
    if run.outcome:
        return Phase.ENDING if owned else Phase.STOPPED
    if not owned:
        if run.hold_reason():
            return Phase.HELD
        if run.queue:
            return Phase.QUEUED
        return Phase.STOPPED if run.failures else Phase.CUT_SHORT
    if run.attempt_pid and run.attempt_born < run.born:
        return Phase.ORPHANED
    if run.attempt_pid:
        return Phase.RUNNING if run.is_healthy() else Phase.RETRYING
    if not run.is_healthy():
        return Phase.WAITING
    return Phase.STANDBY if run.once and run.daemon else Phase.STARTING


# Format 1. Stored files depend on each field's name and default, so those never change. A field may
# be added, and one that is renamed keeps its old name here.
WIRE_NAMES = {
    "adopted_from": "former",
    "attempt_born": "job_born",
    "attempt_pid": "job",
    "callers": "caller",
    "condition_passed": "got_yes",
    "cron_started": "fired",
    "dropped_capabilities": "no_capability",
    "dropped_groups": "no_group",
    "fleet_host": "holder",
    "folder_is_closed": "closed",
    "forced": "vouched",
    "has_reader": "piped",
    "hold_time": "patience",
    "is_guarded": "guarded",
    "is_retired": "retired",
    "launch": "claim",
    "minutes_done": "cursor",
    "no_new_privileges": "no_new_privs",
    "scheduled_text": "moment",
    "stage": "state",
    "start_after": "pause",
}


def fields_of(*classes: type) -> list[str]:
    """List the fields that some classes declare themselves, in their order."""
    return [name for cls in classes for name in cls.__annotations__]


class Codec:
    """Writes a record's fields as `name=value` words, and reads them back.

    A value that equals the field's default is left out, a tuple repeats its name, and a reader
    skips the names that it doesn't know.
    """

    def __init__(self, cls: type, names: Iterable[str]) -> None:
        self.rows = [(WIRE_NAMES.get(name, name), name, getattr(cls, name)) for name in names]
        self.kinds = {wire: (name, type(default)) for wire, name, default in self.rows}
        self.known: dict[str, tuple[str, object]] = {}  # by word: most of a log's come again

    def pack(self, record: Record) -> str:
        """Return the words for a record."""
        words = []
        for wire, attribute, default in self.rows:
            value = getattr(record, attribute, default)
            if value == default:
                continue
            items = value if isinstance(value, tuple) else (value,)
            for item in items:
                text = f"{item:.3f}" if isinstance(item, float) else str(item)
                words.append(wire + "=" + escape(text).replace(" ", "\\x20"))
        return " ".join(words)

    def unpack(self, record: R, text: str) -> R:
        """Fill a record from words and return it. Raise ValueError for a value we never write."""
        values = vars(record)
        lists: dict[str, list[str]] = {}
        known = self.known
        if len(known) > 5000:
            known.clear()
        for word in text.split(" "):
            if word in known:
                attribute, values[attribute] = known[word]
                continue
            wire, _, value = word.partition("=")
            attribute, kind = self.kinds.get(wire, ("", None))
            if kind is str:
                values[attribute] = unescape(value)
            elif kind is tuple:
                lists.setdefault(attribute, []).append(unescape(value))
                continue
            elif kind is bool:
                values[attribute] = value == "True"
            elif kind:
                values[attribute] = kind(value)
                if not -100 < values[attribute] < 2e11:  # every time in this range has a date
                    raise ValueError(word)
            else:
                continue
            known[word] = attribute, values[attribute]
        for attribute, items in lists.items():
            values[attribute] = tuple(items)
        return record


FIXED_CODEC = Codec(Claim, fields_of(Controls, Origin, Recipe, ClaimRecipe))
PROGRESS_CODEC = Codec(Claim, fields_of(Progress, CallerFacts, ClaimProgress))
# The event comes last, so that a line which ends in a known event is whole.
ENTRY_CODEC = Codec(Entry, dict.fromkeys(["id", *fields_of(Origin, CallerFacts, EntryFields)]))
SCHEDULER_CODEC = Codec(SchedulerNote, fields_of(SchedulerNote))
CURSOR_CODEC = Codec(Cursor, fields_of(Cursor))
PAUSE_CODEC = Codec(Pause, fields_of(Pause))
FLEET_CODEC = Codec(FleetRecord, fields_of(FleetRecord))

# A state file is this header, a request, two slots and the fixed fields, a line each. Progress is
# written to the slots in turn, in place: a torn write leaves the other slot, a full disk can't
# refuse it, and the file never grows. The fixed fields come last, so a cut file fails its checksum.
STATE_MAGIC, STATE_VERSION = b"noexcuses state ", 1
STATE_HEADER = STATE_MAGIC + b"%d\n" % STATE_VERSION
REQUEST_AT, REQUEST_SIZE = len(STATE_HEADER), 16
SLOTS_AT, SLOT_SIZE = REQUEST_AT + REQUEST_SIZE, 2048
FIXED_AT = SLOTS_AT + 2 * SLOT_SIZE
LARGEST_STATE = 16 * MIB


def seal(text: str, size: int = 0) -> bytes:
    """Return text as a line with a CRC-32 in front, padded to size."""
    data = os.fsencode(text)
    return (b"%08x %s" % (zlib.crc32(data), data)).ljust(size - 1) + b"\n"


def unseal(line: bytes) -> str:
    """Undo seal(), or return nothing if the line is not whole."""
    data = line[9:-1].rstrip(b" ")
    whole = line.endswith(b"\n") and line[:9] == b"%08x " % zlib.crc32(data)
    return os.fsdecode(data) if whole else ""


def encode_progress(run: Run) -> bytes:
    """Fill one slot. Texts for people are shortened until it fits; the rest always does."""
    while len(slot := seal(PROGRESS_CODEC.pack(run), SLOT_SIZE)) > SLOT_SIZE:
        longest = max(("note", "trouble", "held", "fleet_host"), key=lambda n: len(getattr(run, n)))
        text = getattr(run, longest)
        if len(text) < 2:
            raise OSError(errno.EOVERFLOW, "the run's progress doesn't fit into its state file")
        run = replace(run)
        setattr(run, longest, text[: len(text) // 2])
    return slot


def encode_request(outcome: str) -> bytes:
    """Fill the line through which others ask a run's owner to end it."""
    return outcome.encode().ljust(REQUEST_SIZE - 1) + b"\n"


def encode_run(run: Run) -> bytes:
    """Make a whole state file."""
    fixed = seal(FIXED_CODEC.pack(run))
    return STATE_HEADER + encode_request("") + 2 * encode_progress(run) + fixed


def decode_run(data: bytes) -> Run:
    """Undo encode_run()."""
    version = data[:40].partition(b"\n")[0].removeprefix(STATE_MAGIC)
    if data.startswith(STATE_MAGIC) and version.isdigit() and int(version) > STATE_VERSION:
        raise Failure(f"written by a newer noexcuses (format {int(version)})")
    fixed = unseal(data[FIXED_AT : data.find(b"\n", FIXED_AT) + 1])
    runs = []
    for at in (SLOTS_AT, SLOTS_AT + SLOT_SIZE):
        with ignoring(ValueError):
            if slot := unseal(data[at : at + SLOT_SIZE]):
                runs.append(PROGRESS_CODEC.unpack(Run(), slot))
    with ignoring(ValueError):
        if runs and data.startswith(STATE_HEADER):
            run = FIXED_CODEC.unpack(max(runs, key=lambda run: run.serial), fixed)
            minutes = vars(run).get("minutes", ())
            if run.args and all(is_number(word) and len(word) < 12 for word in minutes):
                return Claim(**vars(run)) if minutes else run
    raise Failure("damaged state file")


def decode_perl_run(data: bytes, written: float, home: str) -> Run:
    """Read a state file of the Perl noexcuses, 0.2 or 1.0."""
    *lines, unfinished = os.fsdecode(data).split("\n")
    fields = {}
    for name in ("host", "pid", "config", "delay"):
        if lines and lines[0].startswith(f"{name} "):
            fields[name] = lines.pop(0).partition(" ")[2]
    env = [line[4:] for line in itertools.takewhile(lambda line: line.startswith("env "), lines)]
    pid, delay, args = fields.get("pid", ""), fields.get("delay", ""), lines[len(env) :]
    if unfinished or not args or not all(is_number(n) and len(n) < 10 for n in (pid, delay)):
        raise Failure("damaged state file")
    run = Run(args=tuple(args), env=tuple(env), cwd=home, delay=int(delay), inherited=True)
    run.config, run.pid = fields.get("config", run.config), int(pid)
    run.host = run.machine = fields["host"][:64]
    run.started = min(max(written, 0), time.time())
    run.scheduled = minute_of(run.started)
    run.scheduled_text, run.attempts, run.failures = iso_time(run.scheduled), 1, 1
    run.daemon = True
    return run


def entry_for(run: Run, user: str, event: str) -> Entry:
    """Describe an event in the life of a run."""
    shared = {name: getattr(run, name) for name in fields_of(Origin, CallerFacts)}
    entry = Entry(
        **shared,
        id=run.id,
        host=run.host,
        user=user,
        event=event,
        config=run.config,
        delay=format_period(run.delay),
        args=run.args,
        rc=run.status,
        attempt=run.attempts,
        scheduled=run.scheduled,
        pid=run.pid,
        written=time.time(),
        once_name=run.once_name,
    )
    if not run.status and event not in ("succeeded", "failed", "recovered", "unreached"):
        entry.rc = NOT_STARTED  # whoever greps for rc=0 wants successes
    if isinstance(run, Claim):
        entry.launch = run.tag()
        if event == "skipped":  # that ends one of its runs, and not the claim
            entry.id = new_id()
    return entry


def for_each_minute(entry: Entry, run: Run) -> list[Entry]:
    """Repeat an entry about a claim for each of its minutes that is left."""
    if not isinstance(run, Claim):
        return [entry]
    left = list(enumerate(run.minutes))[max(run.minutes_done, 0) :]
    return [replace(entry, launch=f"{run.launch}-{at}", scheduled=int(each)) for at, each in left]


def escape_for_log(text: str) -> str:
    """Escape text for a log line, in which << and >> enclose the arguments."""
    return escape(text).replace("<<", "<\\x3c").replace(">>", ">\\x3e")


def logged_command(args: Sequence[str]) -> str:
    """Write a command as it stands in a log line."""
    return " cmd=" + " ".join(f"<<{escape_for_log(arg)}>>" for arg in args or [""]) + " rc="


def encode_entry(entry: Entry) -> bytes:
    """Write a log line: the original's fields, then ours."""
    return os.fsencode(
        f"{entry.heading()} host={entry.host}"
        f" user={entry.user} config={escape_for_log(entry.config)} delay={entry.delay}"
        f"{logged_command(entry.args)}{entry.rc}"
        f" logtime={local_time(entry.written)} # {ENTRY_CODEC.pack(entry)}\n"
    )


def wall_clock(text: str) -> tuple[int, int, int, int, int, int, int, int, int]:
    """Convert a log's local time to what time.mktime() takes."""
    year, month, day = map(int, text[:10].split("-"))
    hour, minute, second = map(int, text[11:].split(":"))
    if len(text) != 19 or not 1970 <= year < 8000:
        raise ValueError(text)
    return year, month, day, hour, minute, second, 0, 0, -1


def written_at(line: bytes) -> float:
    """Return when a log line was written, without reading the rest; or 0 if that doesn't show."""
    tail = line.rpartition(b" logtime=")[2]
    _, found, value = tail.partition(b" written=")
    with ignoring(ValueError, OverflowError):
        if found:
            return float(value.partition(b" ")[0])
        return time.mktime(wall_clock(os.fsdecode(tail[:19])))  # the Perl tool's
    return 0


def decode_entry(line: bytes) -> Entry:
    """Read a log line of ours or of the Perl tool. Raise ValueError if it is torn."""
    body, _, tail = line.rstrip(b"\r").rpartition(b" logtime=")
    body, _, rc = body.rpartition(b" rc=")
    comment = os.fsdecode(tail[19:])
    ours = comment not in ("", " # recovered", " # fake")
    # Our arguments never hold <<, so the last cmd=<< skips a torn line that this one was glued to.
    head, _, command = body.rpartition(b" cmd=<<") if ours else body.partition(b" cmd=")
    entry = Entry(rc=int(rc))
    before, _, entry.delay = os.fsdecode(head).rpartition(" delay=")
    before, _, entry.config = before.partition(" config=")
    before, _, entry.user = before.partition(" user=")
    before, _, entry.host = before.partition(" host=")
    if ours:
        ENTRY_CODEC.unpack(entry, comment)
        if entry.event not in LOG_EVENTS or not command.endswith(b">>"):
            raise ValueError(comment)
        entry.args = tuple(map(unescape, os.fsdecode(command[:-2]).split(">> <<")))
        entry.config, entry.local = sys.intern(unescape(entry.config)), before[-19:]
        entry.host, entry.user = sys.intern(entry.host), sys.intern(entry.user)
        entry.delay = sys.intern(entry.delay)
        return entry
    left, right = (b"<<", b">>") if command.startswith(b"<<") else (b"\xab", b"\xbb")
    if not (command.startswith(left) and command.endswith(right)):
        raise ValueError(command)
    words = command[len(left) : -len(right)].split(right + b" " + left)
    entry.args, entry.wall, entry.attempt = tuple(map(os.fsdecode, words)), before, 1
    entry.started = time.mktime(wall_clock(before))
    entry.written = time.mktime(wall_clock(os.fsdecode(tail[:19])))
    entry.scheduled = minute_of(entry.started)
    entry.event = "recovered" if comment else "failed" if entry.rc else "succeeded"
    return entry


# ==================================================================================================
# Spools
#
# One user's files in some folders: each run's StateFile with its lock, the Log, and an Index that
# finds a job's saved runs. All durable writes of a run are here.
# ==================================================================================================


OUTPUT_ROLES = ("output", "errors")
# Then come the output of the rest of a line, and what was meant for a newer run's `>` file.
KEPT_ROLES = (*OUTPUT_ROLES, "rest", "diverted")
MOST_RUNS = 200_000  # of one user, and log lines, that an action takes into memory

UNKNOWN_TIME = -1.0


def parse_name(name: str) -> tuple[str, str, str]:
    """Split the name of a spool file other than a log into its host, role and id."""
    parts = name.split(".")
    if parts[0] == "noexcuses" and len(parts[-1]) == 6 and parts[-1].replace("_", "a").isalnum():
        if len(parts) == 3:  # the Perl 0.2
            return parts[1], "state", parts[2]
        if len(parts) == (4 if parts[2:3] == ["state"] else 5):
            return parts[1], parts[2], parts[3]
    return "", "", ""


def draft_path(path: str, host: str) -> str:
    """Name a file beside another, to be renamed once it is whole. Spool.tidy() removes the rest."""
    return f"{os.path.dirname(path)}/noexcuses.{host}.draft.{new_id()}.{new_id()}"


def rightful_user(run: Run, owner: pwd.struct_passwd) -> str:
    """Name the user whose run this is, if that is not the owner of its file; or return nothing.

    Without a record of that, the variables must tell. su leaves some of them as they were, so any
    one that fits will do, and root's say nothing against a user.
    """
    if run.user:
        return "" if is_user(run.user, owner) else run.user
    env = run.environment()
    names = [env[name] for name in ("LOGNAME", "USER") if env.get(name, "root") != "root"]
    if env.get("HOME") == owner.pw_dir or any(is_user(name, owner) for name in names):
        return ""
    return names[0] if names else ""


def perl_daemon(run: Run, uid: int) -> ProcessId:
    """Find the Perl tool's daemon for a run, by its pid, owner and command line."""
    import psutil

    with ignoring(psutil.Error, OverflowError, ValueError):
        process = psutil.Process(run.pid)
        title = " ".join(process.cmdline())
        names = [os.path.basename(word) for word in title.split() if not word.startswith("-")]
        is_named = any(name.startswith("noexcuses") for name in names[:2])
        # One that the Perl tool's -x started has that command line, not the job's.
        has_command = title.endswith(" ".join(run.args)) or "".join(names).startswith("perl")
        is_older = process.create_time() < run.started + MINUTE
        is_here = run.host == this_machine() and process.uids().real == uid
        if is_named and has_command and is_older and is_here:
            return Process(run.pid).id()
    return ProcessId(0, 0, "")


class StateFile:
    """A run's state file. We own the run while fd is open."""

    def __init__(self, run: Run, path: str = "") -> None:
        self.run, self.path = run, path
        self.fd = -1
        self.uid = os.geteuid()
        self.owned = False  # by anyone, when it was read
        self.perl = False
        self.pending: tuple[str, ...] = ()  # its former host and id, while an adoption is half done

    def read(self, fd: int) -> None:
        """Load the file. Its name says which host and run it is, whatever its text says."""
        status = os.fstat(fd)
        if status.st_size > LARGEST_STATE:
            raise Failure(f"{self.path}: refused, as it is larger than 16 MiB")
        data = os.pread(fd, status.st_size, 0)
        self.perl = data.startswith(b"host ")
        try:
            if self.perl:
                run = decode_perl_run(data, status.st_mtime, find_user(status.st_uid).pw_dir)
            else:
                run = decode_run(data)
            if self.perl:  # its daemon holds no lock
                self.owned = perl_daemon(run, status.st_uid).is_alive()
            owner = find_user(owner_of(status))
            if not self.owned and (user := rightful_user(run, owner)):
                raise Failure(f"it is a run of {user}, but the file belongs to {owner.pw_name}")
        except Failure as error:
            raise Failure(f"{self.path}: {error}; left alone") from None
        host, _, name = parse_name(os.path.basename(self.path))
        written = (run.host, run.id or name)
        self.pending = written if written != (host, name) else ()
        self.run, run.host, run.id = run, host, name

    def look(self) -> bool:
        """Load the file without taking it. Return whether it is still there."""
        try:
            with auto_close(open_own(self.path, os.O_RDONLY)) as fd:
                self.owned = is_locked(fd)
                self.read(fd)
                # An owner unlinks and then unlocks, which must not pass for an owner that died.
                return is_linked(fd, self.path)
        except FileNotFoundError:
            return False

    def take(self) -> bool:
        """Become the owner, unless there is one or the run is gone."""
        try:
            fd = open_own(self.path, os.O_RDWR)
        except FileNotFoundError:
            return False
        # An owner unlinks and then unlocks, so the lock that we get may be a finished run's.
        if not (take_lock(fd) and is_linked(fd, self.path)):
            os.close(fd)
            return False
        self.fd, self.owned = fd, False
        try:
            self.read(fd)
        except (Failure, OSError):
            self.release()
            raise
        return True

    def release(self) -> None:
        """Stop being the owner."""
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1

    def is_claim(self) -> bool:
        """Tell whether it holds a Claim."""
        return isinstance(self.run, Claim)

    def phase(self) -> str:
        """Return the run's Phase, as of the last look() or as our own."""
        return phase_of(self.run, self.owned or self.fd >= 0)

    def is_saved(self) -> bool:
        """Tell whether a reboot would find this run."""
        return self.fd >= 0 and is_linked(self.fd, self.path)

    def write(self, path: str) -> None:
        """Put the whole run at path, locked. The name appears only once the content is durable."""
        data = encode_run(self.run)
        if len(data) > LARGEST_STATE:
            raise OSError(errno.EFBIG, "arguments and environment are over 16 MiB", path)
        draft = draft_path(path, self.run.host)
        fd = create(draft)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            write_durably(fd, [data])
            os.rename(draft, path)
            draft = path
            sync_folder(path)
        except OSError:
            if draft != self.path:
                remove(draft)
            os.close(fd)
            raise
        # An earlier file stays open: should its folder come back, nobody may take that copy.
        self.fd, self.path, self.perl, self.pending = fd, path, False, ()

    def owner(self) -> ProcessId:
        """Return the process that last owned the run."""
        run = self.run
        return perl_daemon(run, self.uid) if self.perl else ProcessId(run.pid, run.born, run.boot)

    def commit(self) -> bool:
        """Make the run's progress durable, and return whether that worked. Nothing else does it."""
        self.run.note = printable(self.run.note)[:150]
        if self.fd < 0:
            return False
        self.run.serial += 1
        try:
            self.write_slot(self.fd)
        except OSError:
            self.run.serial -= 1  # so that the next write spares the good slot
            return False
        return self.is_saved()

    def write_slot(self, fd: int) -> None:
        """Make the run's progress durable in the file, or in a copy of it."""
        at = SLOTS_AT + self.run.serial % 2 * SLOT_SIZE
        if os.pwrite(fd, encode_progress(self.run), at) < SLOT_SIZE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        getattr(os, "fdatasync", os.fsync)(fd)

    def ask(self, outcome: str) -> None:
        """Ask the owner, present or future, to end the run."""
        with ignoring(FileNotFoundError), auto_close(open_own(self.path, os.O_RDWR)) as fd:
            if os.pread(fd, REQUEST_AT, 0) == STATE_HEADER:
                os.pwrite(fd, encode_request(outcome), REQUEST_AT)
                os.fsync(fd)

    def request(self) -> str:
        """Return the ending that was asked for, if any."""
        with ignoring(OSError):
            outcome = os.fsdecode(os.pread(self.fd, REQUEST_SIZE, REQUEST_AT)).strip()
            return outcome if outcome in ENDINGS else ""
        return ""


def name_of(state: StateFile) -> str:
    """Name the user who owns a run's file."""
    return find_user(state.uid).pw_name


def lines_backwards(fd: int, oldest: float) -> Iterator[bytes]:
    """Read a log from its end, until a whole chunk and what precedes it are older than oldest.

    One old line is not enough to stop at: clocks are stepped, and mirrors are caught up late.
    """
    end, partial = os.fstat(fd).st_size, b""
    while end:
        start = max(0, end - CHUNK)
        if len(partial) > LARGEST_STATE:
            raise Failure("it has a line longer than 16 MiB")
        lines = (os.pread(fd, end - start, start) + partial).split(b"\n")
        partial = lines.pop(0) if start else b""
        end = start
        yield from filter(None, reversed(lines))
        if lines and written_at(lines[0]) < oldest:
            newest = max(map(written_at, lines))
            if EARLIEST_TIME < newest < oldest and not has_later_line(fd, start, newest + HOUR):
                return


def has_later_line(fd: int, end: int, instant: float) -> bool:
    """Sample a log above the offset end, in growing steps, for a line written after instant.

    If there is one, the lines below it were written under a slow clock.
    """
    step = 4096
    while end:
        end, step = max(0, end - step), step * 2
        lines = os.pread(fd, 4096, end).split(b"\n")[:-1]
        if any(instant < written_at(line) < time.time() for line in lines):
            return True
    return False


def lines_compressed(fd: int, suffix: str, oldest: float) -> Iterator[bytes]:
    """Read a compressed log from its end, up to the first line written since oldest."""
    module = {"gz": "gzip", "bz2": "bz2", "xz": "lzma"}.get(suffix)
    if not module:
        raise Failure(f"cannot unpack .{suffix}; rotate logs with gzip, bzip2 or xz")
    with open(fd, "rb", closefd=False) as raw, __import__(module).open(raw) as file:
        lines = (line.rstrip(b"\n") for line in iter(lambda: file.readline(LARGEST_STATE), b""))
        recent = itertools.dropwhile(lambda line: EARLIEST_TIME < written_at(line) < oldest, lines)
        yield from reversed(list(filter(None, recent)))


def append_lines(fd: int, data: bytes) -> None:
    """Append to a log durably, on a new line even if the last writer was cut short."""
    size = os.fstat(fd).st_size
    write_durably(fd, [data if not size or os.pread(fd, 1, size - 1) == b"\n" else b"\n" + data])


class TooMany(Failure):
    """A period has more runs than we take into memory."""

    def __init__(self) -> None:
        super().__init__(f"the period has over {MOST_RUNS:,} runs or log lines; give a shorter one")


def at_most(lines: Iterable[bytes]) -> list[bytes]:
    """Return a log's lines, or refuse if they are more than we take into memory."""
    found = list(itertools.islice(lines, MOST_RUNS + 1))
    if len(found) > MOST_RUNS:
        raise TooMany
    return found


class Listings:
    """Lists folders, and remembers those that are crowded with other files until they change."""

    def __init__(self) -> None:
        self.known: dict[tuple[int, int, int], list[str]] = {}

    def names(self, folder: str, status: os.stat_result) -> list[str]:
        """Return the names of noexcuses files in a folder, whose status has just been read."""
        version = (status.st_dev, status.st_ino, status.st_ctime_ns)
        if version in self.known:
            return self.known[version]
        everything = os.listdir(folder)
        names = [name for name in everything if name.startswith("noexcuses.")]
        # Within one tick of the file system's clock, a further change would not show.
        if len(everything) - len(names) > 5000 and status.st_ctime < time.time() - 2:
            self.known = {version: names}
        return names


class Spool:
    """One user's files under one host name, in some folders. The first is preferred for writing."""

    def __init__(
        self,
        folders: Iterable[str],
        host: str,
        user: str,
        console: Console | None = None,
        lenient: bool = False,
    ) -> None:
        self.folders = list(dict.fromkeys(folders))
        self.host, self.user = host, user
        self.console = console or Console(mute=True)
        self.lenient = lenient  # a folder that can't be listed counts as empty: a job must go on
        self.log, self.index, self.listings = Log(self), Index(self), Listings()

    def paths(self, word: str = "") -> Iterator[tuple[str, str]]:
        """List anyone's noexcuses files whose names hold word, as folder and name."""
        seen = set()
        for folder in self.folders:
            with ignoring(NotADirectoryError, OSError if self.lenient else FileNotFoundError):
                # One that we can't read holds nothing of ours, unless it is ours and broken.
                if not (os.access(folder, os.R_OK, effective_ids=True) or is_own(folder)):
                    continue
                status = os.stat(folder)
                if (status.st_dev, status.st_ino) in seen:
                    continue
                seen.add((status.st_dev, status.st_ino))
                names = [name for name in self.listings.names(folder, status) if word in name]
                yield from ((folder, name) for name in sorted(names))

    def private_folder(self, folder: str, make: bool = False) -> str:
        """Return our own subfolder of a folder, or nothing. No run depends on what it holds."""
        path = f"{folder}/.noexcuses.{self.host}.{self.user}"
        if make:
            make_private_folder(path)
        with ignoring(OSError):
            status = os.lstat(path)
            is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
            if stat.S_ISDIR(status.st_mode) and (is_private or is_trusted(status)):
                return path
        return ""

    def private_folders(self) -> list[str]:
        """List the private folders that exist."""
        return list(filter(None, map(self.private_folder, self.folders)))

    def keep_error(self, run_id: str, text: bytes) -> None:
        """Replace the kept end of a run's stderr. Nothing depends on that, so this never fails."""
        paths = [f"{folder}/error.{run_id}" for folder in self.private_folders()]
        for path in paths:
            remove(path)
        if text and paths:
            with ignoring(OSError), auto_close(create(paths[0])) as fd:
                write_all(fd, text)

    def kept_error(self, run_id: str) -> bytes:
        """Return the end of the stderr of a run's last failed attempt, or nothing."""
        for folder in self.private_folders():
            path = f"{folder}/error.{run_id}"
            with ignoring(Failure, OSError), auto_close(open_own(path, os.O_RDONLY)) as fd:
                return os.read(fd, CHUNK)
        return b""

    def files(
        self, role: str, tag: str = "", host: str = "", skip: Container[str] = ()
    ) -> list[str]:
        """List our own files of one role, or only those of one run, except the paths in skip.

        Apart from the state, a run's files end in random letters and are found by listing: another
        user could take a name that can be foreseen.
        """
        found = []
        for folder, name in self.paths(tag):
            path = f"{folder}/{name}"
            if path not in skip:
                its_host, its_role, its_tag = parse_name(name)
                if its_role == role and tag in ("", its_tag) and host in ("", its_host):
                    found.append(path)
        return list(filter(is_own, found))

    def states(self, skip: Iterable[str] = ()) -> list[StateFile]:
        """Read our own runs, of any host, except the paths in skip."""
        found, seen = [], set(skip)
        # A claim moves on once its wrapper has saved a run, which the first listing may lack.
        for _ in range(2):
            paths = self.files("state", skip=seen)
            seen.update(paths)
            found += self.read_states(paths)
        return found

    def read_states(self, paths: Iterable[str]) -> list[StateFile]:
        """Read those of some state files that still exist. A bad one is reported and left alone."""
        found = []
        for path in paths:
            try:
                state = StateFile(Run(), path)
                if state.look():
                    found.append(state)
            except (Failure, OSError) as error:
                self.console.error(explain(error), may_pass=isinstance(error, OSError))
        return found

    def states_of(self, ids: Iterable[str]) -> list[StateFile]:
        """Read some of our own runs under this host's name, without listing any folder."""
        paths = (self.state_path(folder, run_id) for run_id in ids for folder in self.folders)
        return self.read_states(filter(is_own, paths))

    def state_path(self, folder: str, run_id: str) -> str:
        """Return the path that a run's state file has in a folder."""
        return f"{folder}/noexcuses.{self.host}.state.{run_id}"

    def state_ids(self) -> set[str]:
        """Return the ids in the names of this host's state files, whoever owns them."""
        return {name[-6:] for _, name in self.paths(f"noexcuses.{self.host}.state.")}

    def is_perls(self, folder: str) -> bool:
        """Tell whether we look into a folder only because the Perl tool may have used it."""
        return folder == PERL_SPOOL != self.folders[0]

    def convert(self, state: StateFile) -> None:
        """Give a run of the Perl tool, which we have taken, a state file of ours that will last."""
        path = state.path
        if not self.is_perls(os.path.dirname(path)):
            state.write(path)
        elif all(each.perl for each in self.states_of([state.run.id])):
            self.save(state)
            remove(path)
        else:
            remove(path)
            raise Failure(f"{path}: its run is in our spool already")

    def in_first_folder(self, work: Callable[[str], T]) -> T:
        """Do work in the first folder that allows it."""
        problems = []
        for folder in itertools.filterfalse(self.is_perls, self.folders):
            try:
                result = work(folder)
            except OSError as error:
                # The default spool is optional; any other was asked for.
                if folder != DEFAULT_SPOOL or not isinstance(error, FileNotFoundError):
                    problems.append(f"{folder}: {error.strerror}")
            else:
                if problems:
                    self.console.warn(f"cannot write the spool {problems[0]}; using {folder}")
                return result
        raise Failure("; ".join(problems))

    def save(self, state: StateFile) -> None:
        """Give a run a state file."""

        def write(folder: str) -> None:
            while os.path.lexists(path := self.state_path(folder, state.run.id)):
                state.run.id = new_id()
            state.write(path)

        self.in_first_folder(write)
        self.index.add(state)

    def new_file(self, role: str, tag: str, source: int = -1) -> tuple[int, str]:
        """Make a durable file for a run, where there is room: empty, or a copy of source."""

        def write(folder: str) -> tuple[int, str]:
            space = os.statvfs(folder)
            if space.f_blocks and not (space.f_bavail if os.geteuid() else space.f_bfree):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            path = f"{folder}/noexcuses.{self.host}.{role}.{tag}.{new_id()}"
            fd = create(path)
            try:
                if source >= 0:
                    write_durably(fd, chunks(source))
                sync_folder(path)
            except OSError:
                remove(path)
                os.close(fd)
                raise
            return fd, path

        return self.in_first_folder(write)

    def copy_input(self, run: Run, path: str) -> None:
        """Save a run's input from another spool's file."""
        with auto_close(open_own(path, os.O_RDONLY)) as source:
            os.close(self.new_file("stdin", run.id, source)[0])

    def saved_input(self, run: Run) -> str:
        """Find the whole of a run's saved input."""
        paths = self.files("stdin", run.id, run.host)
        return next((path for path in paths if os.lstat(path).st_size == run.input_size), "")

    def outputs(self, tag: str) -> list[str]:
        """List a run's output files."""
        paths = [f"{folder}/{name}" for folder, name in self.paths(f".{tag}.")]
        wanted = [(self.host, role, tag) for role in KEPT_ROLES]
        names = {path: parse_name(os.path.basename(path)) for path in filter(is_own, paths)}
        return [path for each in wanted for path, name in names.items() if name == each]

    def discard(self, state: StateFile) -> None:
        """Remove an ended run's state file, and the input that it no longer needs."""
        run = state.run
        if run.input in ("saved", "partial"):
            for path in self.files("stdin", run.id, run.host):
                remove(path)
        self.index.remove(state)
        if state.fd < 0 or state.is_saved():
            remove(state.path)

    def tidy(self, keep: int) -> None:
        """Remove the old output of ended runs, and whatever a crash left half made.

        The files of other runs are touched, or those in /var/tmp might be cleaned away.
        """
        names = [(f"{folder}/{name}", *parse_name(name)) for folder, name in self.paths()]
        live = {tag for _, _, role, tag in names if role == "state"}
        lives = dict.fromkeys(("stdin", "draft", "exempt"), DAY)
        lives |= dict.fromkeys(("error", "line", *KEPT_ROLES), keep)
        for folder in self.private_folders():
            for name in list_folder(folder):
                role, _, tag = name.partition(".")
                if role in ("error", "line", "draft", "exempt"):
                    names.append((f"{folder}/{name}", self.host, role, tag))
        for path, _, role, tag in names:
            with ignoring(OSError):
                status = os.lstat(path)
                age = time.time() - status.st_mtime
                if not role or owner_of(status) != os.geteuid():
                    continue
                if role == "draft":  # it may be in use, and a file server's clock is not ours
                    age = min(age, os.stat(os.path.dirname(path)).st_mtime - status.st_mtime)
                is_perls = role == "state" and status.st_size < FIXED_AT  # its date is its start
                if tag[:6] in live:
                    if age > DAY and not is_perls:
                        os.utime(path, follow_symlinks=False)
                elif age > lives.get(role, FOREVER):
                    os.unlink(path)

    def under(self, host: str) -> Spool:
        """Return the same folders under a host's name, without any messages."""
        return Spool(self.folders, host, self.user, lenient=self.lenient)


class Log:
    """One user's log under one host name: its current file in each folder, and rotated ones."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.name = f"noexcuses.{spool.host}.{spool.user}.log"

    def open(self, folder: str) -> int:
        """Open it for appending. If something else has its name, use a spare beside it."""
        path, flags = f"{folder}/{self.name}", os.O_RDWR | os.O_APPEND
        with ignoring(FileExistsError):
            if not os.path.lexists(path):
                os.close(create(path))
        try:
            fd = open_own(path, flags)
        except Failure as error:
            self.spool.console.warn(f"{error}; logging to {self.name}.spare-* instead")
            spares = [other for other in self.paths() if other.startswith(f"{path}.spare-")]
            for spare in spares:
                with ignoring(Failure):
                    return open_own(spare, flags)
            fd = create(f"{path}.spare-{new_id()}", flags)
        if not os.fstat(fd).st_size:
            sync_folder(path)
        return fd

    def append(self, *entries: Entry) -> bool:
        """Append entries, and return whether they are durable."""

        def write(folder: str) -> None:
            with auto_close(self.open(folder)) as fd:
                poll_until(lambda: try_lock(fd, fcntl.LOCK_EX), 2)  # worth a short wait, not a job
                entries[0].previous = self.link(fd)
                append_lines(fd, b"".join(map(encode_entry, entries)))
                self.note_written(folder, entries[-1].written)

        try:
            self.spool.in_first_folder(write)
        except Failure as error:
            self.spool.console.error(f"cannot write the log: {error}")
            return False
        return True

    def link(self, fd: int) -> float:
        """Return when the previous entry was written, if that is not the last line of this file."""
        size, noted = os.fstat(fd).st_size, self.last_written()
        if not size:
            return noted or UNKNOWN_TIME
        last_line = os.pread(fd, 8192, max(0, size - 8192)).rstrip(b"\n").rpartition(b"\n")[2]
        return noted if noted > written_at(last_line) else 0.0

    def note_written(self, folder: str, instant: float, sync: bool = False) -> None:
        """Note, outside the log, when its last entry was written."""
        if private := self.spool.private_folder(folder, make=True):
            path, flags = f"{private}/logged", os.O_WRONLY | os.O_CREAT
            with ignoring(OSError), auto_close(os.open(path, flags, 0o600)) as fd:
                make_private(fd)
                os.write(fd, b"%20.3f\n" % instant)
                if sync:
                    os.fsync(fd)

    def note_loss(self) -> None:
        """Note an entry that could not be written. That note has its room, also on a full disk."""
        for folder in self.spool.folders:
            self.note_written(folder, time.time() + 0.002, sync=True)  # later than a torn line

    def last_written(self) -> float:
        """Return that note, or 0. If no entry has that time, part of the log has been lost."""
        instants = [0.0]
        for private in self.spool.private_folders():
            with ignoring(Failure, OSError, ValueError):
                instants.append(float(read_text_file(f"{private}/logged")[0]))
        return max(instant for instant in instants if 0 <= instant < 2e11)

    def paths(self) -> list[str]:
        """List the files that are named like it, whoever owns them; ours with the newest first."""
        found, prefixes = list(self.spool.paths(self.name)), (f"{self.name}.", f"{self.name}-")
        current = [f"{folder}/{name}" for folder, name in found if name == self.name]
        others = [f"{folder}/{name}" for folder, name in found if name.startswith(prefixes)]
        return current + others[::-1]

    def lines_of(self, path: str, since: float) -> Iterator[bytes]:
        """Read one file's lines, newest first: all written since then, and some from before."""
        since = since if since < time.time() + HOUR else 0  # a wrong time sets no bound
        oldest = since - 2 * HOUR  # the Perl tool logs local time, which can go back
        suffix = path.rpartition(".")[2]
        is_packed = suffix in ("gz", "bz2", "xz", "zst", "lz4", "Z")
        if is_packed and EARLIEST_TIME < os.lstat(path).st_mtime < since:
            return
        with auto_close(open_own(path, os.O_RDONLY)) as fd:
            try:
                if is_packed:
                    yield from lines_compressed(fd, suffix, oldest)
                else:
                    yield from lines_backwards(fd, oldest)
            except Exception as error:  # each way of packing has its own
                raise Failure(f"{path}: {explain(error)}") from None

    def lines(self, since: float, known: Container[bytes] = ()) -> Iterator[bytes]:
        """Read the lines of all its files that can be read, each up to a known line."""
        seen: set[str] = set()
        while paths := [path for path in self.paths() if path not in seen]:  # after a rotation too
            seen.update(paths)
            for path in paths:
                with ignoring(Failure, OSError):
                    lines = self.lines_of(path, since)
                    yield from itertools.takewhile(lambda line: line not in known, lines)

    def entries(self, since: float, word: str = "") -> Iterator[Entry]:
        """Read the entries that hold word, newest first, skipping whatever can't be read."""
        wanted = os.fsencode(word)
        for line in self.lines(since):
            if wanted in line:
                with ignoring(ValueError):
                    yield decode_entry(line)

    def events(self, run_id: str, started: float) -> list[str]:
        """List the events of a run, newest first."""
        entries = (entry for entry in self.entries(started, f" id={run_id} ") if entry.id == run_id)
        # Ids repeat in a long log. A run of the Perl tool has no fixed start to compare.
        return [e.event for e in entries if e.inherited or abs(e.started - started) < 0.01]

    def ending(self, run: Run) -> str:
        """Return the event with which a run ended, or nothing."""
        return next((event for event in self.events(run.id, run.started) if event in ENDINGS), "")


def without_numbers(text: str) -> str:
    """Return text without its digits, which is mostly what a date in a command changes."""
    return text.translate(dict.fromkeys(b"0123456789"))


class IndexItem:
    """A run's place in the Index: the name of an empty file. Names sort by the runs' age."""

    def __init__(self, name: str) -> None:
        """Read a name, or raise ValueError."""
        self.name = name
        _, _, self.id, self.args, shape, folder, self.start = name.split("-")
        self.key = shape + folder  # of its backlog: commands that differ only in numbers share one
        self.keys = (self.key, self.args + folder, folder)  # with those that version 1.0 has saved

    @staticmethod
    def of(run: Run) -> IndexItem:
        """Return a run's item."""
        args, shape = digest(*run.args), without_numbers("\0".join(run.args))
        # Runs that cron has started in one minute come from different lines.
        start = str(run.scheduled) if run.cron_started or run.scheduler else run.id
        times = f"{max(run.scheduled, 0):012d}-{max(run.started, 0):016.3f}"
        # Runs with different delays can't share a backlog, which has one delay.
        digests = f"{args}-{digest(shape)[:8]}-{digest(run.folder(), str(run.delay))[:8]}"
        return IndexItem(f"{times}-{run.id}-{digests}-{start}")


class Index:
    """Finds the saved runs of one program, without reading the others or listing the spool.

    It is a subfolder of the private folder for each program, with an item for each run. The state
    files stay the truth: a sweep, or -x all, repairs the items that a crash has left wrong.
    """

    def __init__(self, spool: Spool) -> None:
        self.spool = spool

    def place(self, folder: str, run: Run, make: bool = False) -> str:
        """Return the subfolder for a run's program in one of the spool's folders, or nothing."""
        private = self.spool.private_folder(folder, make)
        path = private and f"{private}/{digest(without_numbers(run.program()))}"
        if path and make:
            make_private_folder(path)
        return path

    def add(self, state: StateFile) -> None:
        """Make a run's item. A claim has none."""
        if state.is_claim() or state.perl:
            return
        if place := self.place(os.path.dirname(state.path), state.run, make=True):
            with ignoring(OSError):
                os.close(os.open(f"{place}/{IndexItem.of(state.run).name}", os.O_CREAT, 0o600))

    def remove(self, state: StateFile) -> None:
        """Remove a run's item."""
        if place := self.place(os.path.dirname(state.path), state.run):
            remove(f"{place}/{IndexItem.of(state.run).name}")

    def items(self, run: Run) -> list[IndexItem]:
        """List the items of a run's program, oldest first."""
        found = []
        for place in filter(None, (self.place(folder, run) for folder in self.spool.folders)):
            for name in list_folder(place):
                with ignoring(ValueError):
                    found.append(IndexItem(name))
        return sorted(found, key=lambda item: item.name)

    def is_complete(self) -> bool:
        """Tell whether a sweep has added the runs that an earlier release saved."""
        folders = self.spool.private_folders()
        return any(os.path.exists(f"{folder}/indexed") for folder in folders)

    def repair(self, states: list[StateFile]) -> None:
        """Add the items that these runs lack, and remove those whose runs have gone."""
        ours = (state for state in states if state.run.host == self.spool.host and not state.perl)
        names = {IndexItem.of(state.run).name: state for state in ours}
        privates = self.spool.private_folders()
        for place in (f"{private}/{name}" for private in privates for name in list_folder(private)):
            for name in list_folder(place):
                with ignoring(ValueError):
                    if not names.pop(name, None) and not self.spool.states_of([IndexItem(name).id]):
                        remove(f"{place}/{name}")
            with ignoring(OSError):
                if time.time() - os.stat(place).st_mtime > 40 * DAY:
                    os.rmdir(place)
        for state in names.values():
            self.add(state)
        for private in privates:
            with ignoring(OSError):
                os.close(os.open(f"{private}/indexed", os.O_CREAT, 0o600))


# ==================================================================================================
# Log upkeep
#
# What keeps an old log small and quick to read: its rotation, and a Summary of it.
# ==================================================================================================

LARGEST_LOG = 8 * MIB  # a larger one is rotated
KEPT_RUNS, MOST_JOBS = 12, 10_000  # in a Summary: of each job, and in all


def rotate_log(log: Log) -> None:
    """Set a large log aside, pack what was set aside, and remove what is over 400 days old.

    A file stays unpacked for some hours, as late writers and most readers still need it.
    """
    import re

    for path in filter(is_own, log.paths()):
        name, status = os.path.basename(path), os.lstat(path)
        age = time.time() - status.st_mtime
        ours = re.fullmatch(re.escape(log.name) + r"\.\d{8}T\d{6}Z-\w{6}(\.xz)?", name)
        if name == log.name and status.st_size > LARGEST_LOG:
            os.rename(path, f"{path}.{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{new_id()}")
            sync_folder(path)
        elif ours and age > LONGEST_WINDOW and status.st_mtime > EARLIEST_TIME:
            remove(path)
        elif ours and not ours[1] and age > 3 * HOUR * status.st_size / LARGEST_LOG:
            pack_file(path, log.spool.host)


def pack_file(path: str, host: str) -> None:
    """Replace a file by one that xz has packed. The new one is durable before the old one goes."""
    import lzma

    draft = draft_path(path, host)
    packer = lzma.LZMACompressor(filters=[{"id": lzma.FILTER_LZMA2, "dict_size": MIB, "pb": 0}])
    with auto_close(open_own(path, os.O_RDONLY)) as source, auto_close(create(draft)) as fd:
        try:
            for piece in chunks(source):
                write_all(fd, packer.compress(piece))
            write_durably(fd, [packer.flush()])
            os.utime(fd, (os.fstat(source).st_mtime,) * 2)
            os.rename(draft, f"{path}.xz")
        finally:
            remove(draft)
    sync_folder(path)
    remove(path)


def job_of(entry: Entry) -> tuple[str, str]:
    """Return what the runs of one job have in common, though its arguments may hold a date."""
    import re

    dates = r"(?<!\d)(20[2-9]\d\D?[01]\d[\d:._T-]*|[12]\d{9,})"
    return entry.pwd or entry.cwd, re.sub(dates, "", "\0".join(entry.args))


def relevant_runs(runs: Iterable[list[Entry]]) -> list[list[Entry]]:
    """Choose among one job's runs, each given as its entries, those that a verdict may need."""
    now = time.time()
    ordered = sorted(runs, key=lambda run: run[0].began() * (run[0].began() < now + HOUR))
    successes = [run for run in ordered if any(entry.event == "succeeded" for entry in run)]
    days: dict[str, list[list[Entry]]] = {}
    for run in ordered:
        days.setdefault((run[0].local or run[0].wall)[:10], []).append(run)
    ends_of_days = [day[at] for day in list(days.values())[-8:] for at in (0, -1)]
    return [ordered[0], *successes[-1:], *ends_of_days, *ordered[-KEPT_RUNS:]]


def summarize(entries: Iterable[Entry]) -> set[Entry]:
    """Choose the entries of a log that stand for the whole of it.

    Those are each job's relevant runs, each boot's first and last entry, and the entries that
    show where a part of the log is lost.
    """
    ordered = sorted(entries, key=lambda entry: entry.written)
    jobs: dict[object, dict[object, list[Entry]]] = {}
    names: dict[object, object] = {}  # job_of() is slow
    boots: dict[str, list[Entry]] = {}
    for entry in ordered:
        command = (entry.args, entry.pwd, entry.cwd)
        name = names.get(command) or names.setdefault(command, job_of(entry))
        jobs[name] = jobs.pop(name, {})  # so the most recent come last
        jobs[name].setdefault(entry.run_key(), []).append(entry)
        boots.setdefault(entry.boot, []).append(entry)
    kept = {boot[at] for boot in list(boots.values())[-50:] for at in (0, -1)}
    for job in list(jobs.values())[-MOST_JOBS:]:
        kept.update(entry for run in relevant_runs(job.values()) for entry in (run[0], *run[-3:]))
    by_time = {entry.written: entry for entry in ordered}
    kept.update(entry for entry in ordered if entry.previous and entry.previous not in by_time)
    linked = kept
    while linked := {by_time[e.previous] for e in linked if e.previous in by_time} - kept:
        kept |= linked
    return kept


class Summary:
    """A log, thinned out: its size doesn't grow with time. It can always be rebuilt from the log.

    A copy in the private folder spares all but the newest lines from being read again.
    """

    BATCH = 20_000  # lines
    WORTH_SAVING = 1000  # new lines

    def __init__(self, log: Log) -> None:
        self.log, self.entries = log, dict[bytes, Entry]()  # by their lines
        self.saved = 0.0  # when the copy was

    def read(self) -> dict[bytes, Entry]:
        """Return its lines with their entries, oldest first. Save it if it is well behind."""
        began, count = time.time(), 0
        if self.log.paths():
            self.load()
        lines = self.log.lines(self.saved, known=set(self.entries))
        while batch := list(itertools.islice(lines, self.BATCH)):
            count += len(batch)
            self.add(batch)
            kept = summarize(self.entries.values())
            self.entries = {line: entry for line, entry in self.entries.items() if entry in kept}
        self.entries = dict(sorted(self.entries.items(), key=lambda item: item[1].written))
        if count >= self.WORTH_SAVING:
            with ignoring(OSError):
                self.save(began)
        return self.entries

    def add(self, lines: Iterable[bytes]) -> None:
        """Take some lines, apart from torn ones."""
        for line in lines:
            with ignoring(ValueError, OverflowError):
                self.entries[line] = decode_entry(line)

    def load(self) -> None:
        """Read the copy, if there is a whole one."""
        for folder in self.log.spool.private_folders():
            path = f"{folder}/summary"
            with ignoring(Failure, OSError), auto_close(open_own(path, os.O_RDONLY)) as fd:
                saved, *lines = os.fsencode(unseal(b"".join(chunks(fd)))).split(b"\n")
                if saved.isdigit() and self.saved < int(saved) <= time.time():
                    self.saved = int(saved)
                    self.add(lines)

    def save(self, instant: float) -> None:
        """Replace the copy. It needs no sync, as a torn one is rebuilt."""
        folder = self.log.spool.private_folder(os.path.dirname(self.log.paths()[0]), make=True)
        if folder:
            draft = f"{folder}/draft.{new_id()}"
            with auto_close(create(draft)) as fd:
                write_all(fd, seal(os.fsdecode(b"\n".join([b"%d" % instant, *self.entries]))))
            os.rename(draft, f"{folder}/summary")


# ==================================================================================================
# Mirrors
#
# The copy of a spool on a shared mount: how it is caught up, and how another host adopts its runs.
# ==================================================================================================

SMALL_INPUT = MIB  # more than this goes to the mirror only after detaching
LONGEST_CATCH_UP = 50_000  # log lines


class Mirror:
    """The second copy of a user's spool. Any call may hang, so callers use a helper process.

    A run's state reaches the mirror before its log lines do, and leaves after them. So a run that
    the mirror's log knows, with no ending and no state there, has been moved away.
    """

    def __init__(self, local: Spool, config: Config) -> None:
        self.config, self.host, self.folder = config, local.host, config.mirror
        self.local = local.under(local.host)
        self.remote = Spool([config.mirror], local.host, local.user)

    def hosts(self) -> list[str]:
        """List the hosts that this mirror counts as mounted for: those that have a log in it."""
        names = (name for _, name in self.remote.paths(".log") if not parse_name(name)[1])
        return [name.split(".")[1] for name in names]

    def covers(self, run: Run) -> bool:
        """Tell whether a run belongs here: only then does its daemon look for an adoption."""
        configured = run.mirror == self.folder or run.config == self.config.config
        return run.host == self.host and (configured or bool(run.adopted_from))

    def locked_log(self, host: str) -> auto_close:
        """Open a host's log, and keep others from changing that host's files meanwhile."""
        fd = self.remote.under(host).log.open(self.folder)
        fcntl.flock(fd, fcntl.LOCK_EX)
        return auto_close(fd)

    def last_heard(self, machine: str, before: float = FOREVER) -> float:
        """Find when a machine last wrote to this host's log, or 0."""
        entries = self.remote.log.entries(0, f" machine={escape(machine)} ")
        times = (entry.written for entry in entries if is_plausible(entry.written))
        return next((written for written in times if written < before), 0)

    def lacking_lines(self) -> list[bytes]:
        """List the local log lines that are not there yet, oldest first.

        Those are the lines of each log below the last one that is there, whatever their times say.
        Only for a log with no such line must the times decide.
        """
        since = self.last_heard(this_machine())
        there = set(self.remote.log.lines(since))
        lacking: list[bytes] = []
        for path in self.local.log.paths():
            with ignoring(Failure, OSError):
                is_current = path.endswith(self.local.log.name)
                lines = self.local.log.lines_of(path, 0 if is_current else since)
                tail = []
                for line in itertools.islice(lines, LONGEST_CATCH_UP - len(lacking)):
                    if line in there:
                        break
                    tail.append(line)
                else:
                    tail = [x for x in tail if not EARLIEST_TIME < written_at(x) < since - HOUR]
                lacking += filter(written_at, tail)
        return lacking[::-1]

    def remote_ending(self, run: Run, has_copy: bool) -> str:
        """Return the ending that an adoption has given a local run, or nothing."""
        # An adopter renames the copy first, and logs that next.
        if not has_copy and self.is_renamed(run):
            return "forgotten"
        if not has_copy and "adopted" in self.remote.log.events(run.id, run.started):
            return "forgotten"
        if len(run.adopted_from) == 2:  # its first host may have been alive, and in mid-attempt
            host, run_id = run.adopted_from
            if "succeeded" in self.remote.under(host).log.events(run_id, run.started):
                return "elsewhere"
        return ""

    def is_renamed(self, run: Run) -> bool:
        """Tell whether an adopter has renamed a run's copy, and not yet finished with it."""
        # The copy keeps its id, unless the run has been adopted before.
        paths = self.remote.files("state", "" if run.adopted_from else run.id)
        return any(copy.pending == (run.host, run.id) for copy in self.remote.read_states(paths))

    def put(self, state: StateFile, copy: StateFile | None, largest: float) -> None:
        """Bring one run's copy up to date."""
        run = state.run
        if run.input == "saved" and run.input_size <= largest and not self.remote.saved_input(run):
            with ignoring(FileNotFoundError):  # the run has just ended
                self.remote.copy_input(run, self.local.saved_input(run))
        if not copy or copy.perl:
            path = copy.path if copy else f"{self.folder}/noexcuses.{run.host}.state.{run.id}"
            twin = StateFile(run)
            twin.write(path)
            twin.release()
        elif copy.pending or copy.run.serial < run.serial:
            with auto_close(open_own(copy.path, os.O_RDWR)) as fd:
                state.write_slot(fd)

    def catch_up(self, largest: float, own: Run | None) -> tuple[dict[str, str], bool]:
        """Add what is lacking and remove what has ended: for every run, or as far as it shows.

        With the caller's own run, only those are read whose names or log lines differ. Return the
        endings that adoptions have given local runs, and whether the mirror has lost its log.
        """
        ids = self.local.state_ids()
        if not ids and not self.local.log.paths() and not self.local.files("state", host=self.host):
            return {}, False
        log_missing = self.host not in self.hosts()
        with self.locked_log(self.host) as log:
            # In this order, each copy that goes has its ending among the lines, and each run that
            # has a line among them gets its copy.
            if own:
                ids = {own.id} | (ids ^ self.remote.state_ids())
            copies = self.remote.states_of(ids) if own else self.remote.states()
            over = {copy.run.id for copy in copies if self.local.log.ending(copy.run)}
            lacking = self.lacking_lines()
            if own:
                logged = {os.fsdecode(line.rpartition(b" # id=")[2][:6]) for line in lacking}
                more = set(filter(str.isalnum, logged)) - ids
                copies += self.remote.states_of(more)
                states = self.local.states_of(ids | more)
            else:
                states = self.local.states()
            mine = {copy.run.id: copy for copy in copies if copy.run.host == self.host}
            remote_endings = {}
            for state in states:
                run = state.run
                if self.covers(run) and not run.outcome:
                    copy = mine.pop(run.id, None)
                    if remote_ending := self.remote_ending(run, has_copy=bool(copy)):
                        remote_endings[run.id] = remote_ending
                    elif not state.perl:
                        self.put(state, copy, largest)
            if lacking:
                append_lines(log, b"\n".join(lacking) + b"\n")
            for run_id in over & mine.keys():
                self.remote.discard(mine[run_id])
        return remote_endings, log_missing and any(b" mirrored=" in line for line in lacking)

    def moved_away(self) -> list[str]:
        """List the local runs that the mirror has known and no longer has."""
        # In this order: a run that is being copied right now has its state there before its lines.
        runs = [state.run for state in self.local.states() if self.covers(state.run)]
        known = {run.id for run in runs if self.remote.log.events(run.id, run.started)}
        there = {path[-6:] for path in self.remote.files("state", host=self.host)}
        gone = [run for run in runs if run.id not in there]
        return [run.id for run in gone if run.id in known or self.is_renamed(run)]

    def rename_states(self, old: str) -> None:
        """Rename another host's state files to this host. Of several adopters, one gets each."""
        theirs = self.remote.under(old)
        if not theirs.log.paths() and not theirs.files("state", host=old):
            return
        with self.locked_log(old) as log:
            now = time.time()
            notice = entry_for(Run(host=old, started=now), theirs.user, "takeover")
            notice.by = self.host
            append_lines(log, encode_entry(notice))
            for copy in self.remote.states():
                run = copy.run
                if run.host != old or theirs.log.ending(run):
                    continue
                # A run that comes back needs a new id, or the record of its adoption would end it.
                name = f"noexcuses.{self.host}.state.{new_id() if run.adopted_from else run.id}"
                taken = {each for _, each in (*self.remote.paths(), *self.local.paths())}
                while name in taken:
                    name = f"noexcuses.{self.host}.state.{new_id()}"
                os.rename(copy.path, f"{self.folder}/{name}")
                sync_folder(copy.path)

    def finish_adoption(self) -> list[tuple[str, ...]]:
        """Finish the adoption of each renamed run, and list their commands.

        Every step may be repeated. The last one, which writes the new name into the mirror's copy,
        marks the adoption as done.
        """
        commands = []
        for found in self.remote.states():
            if found.run.host != self.host or not found.pending:
                continue
            with self.locked_log(self.host):
                if found.look() and found.pending:
                    self.adopt(found)
                    commands.append(found.run.args)
        return commands

    def adopt(self, copy: StateFile) -> None:
        """Log one renamed run under its old host, and copy it to the spool."""
        run, (host, run_id) = copy.run, copy.pending
        old = replace(run, host=parse_host(host), id=run_id)
        theirs = self.remote.under(old.host)
        if "adopted" not in theirs.log.events(run_id, run.started):
            entry = replace(entry_for(old, theirs.user, "adopted"), by=self.host)
            with auto_close(theirs.log.open(self.folder)) as log:
                append_lines(log, encode_entry(entry))
        run.adopted_from, run.machine = copy.pending, this_machine()
        run.boot, run.attempt_pid, run.stopped = "", 0, False
        run.serial += 1
        state = StateFile(run)
        if not self.local.files("state", run.id, run.host) and not self.local.log.ending(run):
            if source := self.remote.saved_input(old):
                self.local.copy_input(run, source)
            self.local.save(state)
            state.release()
        self.put(state, copy, FOREVER)
        for path in self.remote.files("stdin", old.id, old.host):
            remove(path)


# ==================================================================================================
# Scheduler links
#
# What a scheduler (--cron) shares with its runs: its record on disk, its socket, and the variables
# that it gives to each attempt.
# ==================================================================================================


class SchedulerFile:
    """A scheduler's record: a line for its SchedulerNote, and one for each Cursor.

    It lies in a private folder whose name doesn't depend on the host's, beside a lock file and a
    list of places.
    """

    HOST = "--cron"  # stands for the host in that folder's name

    def __init__(self, path: str) -> None:
        self.path = path

    @staticmethod
    def notes(spool: Spool) -> list[SchedulerNote]:
        """List the notes of a user's schedulers, alive or not."""
        folders = spool.under(SchedulerFile.HOST).private_folders()
        names = ((folder, name) for folder in folders for name in sorted(list_folder(folder)))
        files = (SchedulerFile(f"{folder}/{name}") for folder, name in names if "." not in name)
        return list(filter(None, (file.note() for file in files)))

    def rows(self) -> Iterator[str]:
        """Read its lines, if it exists."""
        with ignoring(FileNotFoundError), open(open_own(self.path, os.O_RDONLY), "rb") as file:
            for line in file:
                if not (row := unseal(line)):
                    raise Failure(f"{self.path}: damaged")
                yield row

    def note(self) -> SchedulerNote | None:
        """Return its note, if that can be read."""
        with ignoring(Failure, OSError, StopIteration, ValueError):
            return SCHEDULER_CODEC.unpack(SchedulerNote(), next(self.rows()))
        return None

    def cursors(self) -> dict[str, Cursor]:
        """Return its cursors, by their keys."""
        cursors = (CURSOR_CODEC.unpack(Cursor(), row) for row in list(self.rows())[1:])
        return {cursor.key: cursor for cursor in cursors}

    def write(self, note: SchedulerNote, cursors: Iterable[Cursor]) -> None:
        """Replace it, durably and in one step."""
        rows = (SCHEDULER_CODEC.pack(note), *map(CURSOR_CODEC.pack, cursors))
        draft = f"{self.path}.draft"
        make_private_folder(os.path.dirname(draft))  # in case it has been cleaned away
        remove(draft)
        with auto_close(create(draft)) as fd:
            write_durably(fd, [b"".join(map(seal, rows))])
        os.rename(draft, self.path)
        sync_folder(self.path)

    def places(self) -> list[tuple[str, str]]:
        """List the host names and spools under which its lines' wrappers have filed runs."""
        found = {}
        with (
            ignoring(FileNotFoundError),
            open(open_own(f"{self.path}.places", os.O_RDONLY), "rb") as file,
        ):
            for row in filter(None, map(unseal, file)):  # a torn one has had no run
                host, _, spool = row.partition(" ")
                found[host, unescape(spool)] = True
        return list(found)

    def add_place(self, host: str, spool: str) -> None:
        """Add to those, durably. A wrapper does so before it saves a run there."""
        path, flags = f"{self.path}.places", os.O_WRONLY | os.O_APPEND | os.O_CREAT
        is_new = (host, spool) not in self.places()
        with auto_close(os.open(path, flags | os.O_NOFOLLOW, 0o600)) as fd:
            make_private(fd)
            write_durably(fd, [b"\n" + seal(f"{host} {escape(spool)}")] if is_new else [])
        sync_folder(path)

    def open_locks(self) -> list[int]:
        """Open the files that its scheduler keeps locked: one for all users, and its own."""
        private, host = os.path.split(self.path)
        shared, locks = f"{os.path.dirname(private)}/.noexcuses-cron.{host}.lock", []
        with ignoring(OSError), auto_close(os.open(shared, os.O_CREAT | os.O_EXCL)) as fd:
            os.fchmod(fd, 0o666)  # on NFS, only a writer can lock
        with ignoring(OSError):
            locks.append(os.open(shared, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK))
        return [*locks, os.open(f"{self.path}.lock", os.O_RDWR | os.O_CREAT, 0o600)]

    def is_locked(self) -> bool:
        """Tell whether a scheduler has it."""
        with ignoring(OSError), auto_close(os.open(f"{self.path}.lock", os.O_RDONLY)) as fd:
            return is_locked(fd)
        return False


def decode_note(text: str) -> SchedulerNote:
    """Read a packed SchedulerNote. A garbled one names no scheduler."""
    try:
        return SCHEDULER_CODEC.unpack(SchedulerNote(), text)
    except ValueError:
        return SchedulerNote()


def current_note(text: str) -> SchedulerNote:
    """Read a packed SchedulerNote. If that scheduler has a successor, return the successor's."""
    note = decode_note(text)
    return SchedulerFile(note.path).note() or note


def peer_uid(link: Any) -> int:
    """Return the user at the other end of a Unix socket."""
    import _socket

    credentials = link.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[4:8], sys.byteorder)  # between the pid and the gid


def call_scheduler(run: Run, message: dict[str, Any]) -> int:
    """Send an event to a run's scheduler; or, with {"stream": 1 or 2}, return a copy of that.

    With {"environment": KEY}, return a file that holds the present variables of that line.
    With {"stopped": PID, "launch": TAG} a wrapper says that it is about to die of a SIGTERM.
    The run goes on without a scheduler, so any failure gives -1.
    """
    import _socket  # socket and json, which wrap these, would each add a third to a start
    from _json import encode_basestring_ascii

    def encode(value: object) -> str:
        is_text = isinstance(value, str)
        return encode_basestring_ascii(printable(str(value))[:1000]) if is_text else str(value)

    note = current_note(run.scheduler)
    fields = {"secret": note.secret, **message}
    pairs = (f'"{name}": {encode(value)}' for name, value in fields.items() if value is not None)
    with ignoring(OSError):
        link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        try:
            link.settimeout(GRACE)
            link.connect(f"\0{note.socket}")
            if peer_uid(link) in (0, os.geteuid()):
                link.send(("{" + ", ".join(pairs) + "}").encode())
                if "event" not in message:  # the others wait for an answer
                    answer = link.recvmsg(1, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC)
                    for _, _, data in answer[1]:
                        return int.from_bytes(data, sys.byteorder)
        finally:
            link.close()
    return -1


def fingerprint(item: str) -> str:
    """Name a NAME=value item without its value."""
    return f"{item.partition('=')[0]}:{digest(item)[:8]}"


def describe_given(env: dict[str, str], from_file: Container[str] = ()) -> dict[str, str]:
    """Add to a line's variables the one by which its wrappers know them. + marks the file's."""
    words = ("+" * (name in from_file) + fingerprint(f"{name}={env[name]}") for name in env)
    return env | {GIVEN_VARIABLE: " ".join(words)}


def separate_given(run: Run) -> None:
    """Keep a new run from storing the variables that its line has from a scheduler."""
    env = run.environment()
    words = set(env.get(GIVEN_VARIABLE, "").split())
    if words and SCHEDULER_VARIABLE in env:
        run.file_env = tuple(item for item in run.env if f"+{fingerprint(item)}" in words)
        given = {*run.file_env, *(item for item in run.env if fingerprint(item) in words)}
        run.given = as_variables([*given, f"{GIVEN_VARIABLE}={env[GIVEN_VARIABLE]}"])
        run.env = tuple(item for item in run.env if item.partition("=")[0] not in run.given)
        run.unset = tuple({word.lstrip("+").rpartition(":")[0] for word in words} - env.keys())
        run.inherits = True


def inherit_variables(run: Run) -> None:
    """Ask a run's scheduler for the variables that it inherits now. Failing that, the last stay."""
    fd = call_scheduler(run, {"environment": run.line}) if run.inherits else -1
    if fd >= 0:
        with auto_close(fd):
            has_line, *items = os.fsdecode(b"".join(chunks(fd))).split("\0")
        run.given = as_variables(items if has_line else (*run.file_env, *items))


# ==================================================================================================
# Accounts
#
# An Account says which folders hold a user's files, and Pauses which of their jobs must wait.
# ==================================================================================================


class Account:
    """A user, with their settings and the folders that hold their files, under one host name.

    Root opens those files inside `with account.acting()`, and does all else through as_user().
    """

    def __init__(
        self,
        user: pwd.struct_passwd,
        config: Config,
        host: str,
        console: Console | None = None,
        first: str = "",
        last: str = "",
        lenient: bool = False,
    ) -> None:
        self.user, self.config = user, config
        self.host = host or config.host or parse_host(this_machine())
        perls = PERL_SPOOL if os.path.isdir(PERL_SPOOL) else ""
        first = "" if first == PERL_SPOOL else first
        folders = filter(None, (first, config.spool, FALLBACK_SPOOL, last, perls))
        self.spool = Spool(folders, self.host, user.pw_name, console, lenient)
        self.mirror_down = False  # it has failed once for this attempt, which is enough

    @staticmethod
    def of_saved_run(state: StateFile, console: Console | None = None) -> Account:
        """Return the effective user's account as one of their runs has known it."""
        run = state.run
        inherit_variables(run)
        config = load_config(run.config, run.home())
        config.mirror = config.mirror or run.mirror
        folder = os.path.dirname(state.path)
        return Account(effective_user(), config, run.host, console, first=folder, lenient=True)

    def is_standby(self) -> bool:
        """Tell whether we act, through -H, for another host."""
        return self.host not in (self.config.host, this_machine())

    def acting(self) -> acting_as:
        """Have only this user's rights to files during a block."""
        return acting_as(self.user)

    def mirror(self) -> Mirror:
        """Return the mirror, which may hang, and so must be used in a helper only."""
        return Mirror(self.spool, self.config)

    def catch_up_mirror(self, own: Run | None = None, largest: int = SMALL_INPUT) -> dict[str, str]:
        """Bring the mirror up to date, if there is one. Return Mirror.catch_up's endings."""
        if not self.config.mirror or self.mirror_down:
            return {}
        folder, console = self.config.mirror, self.spool.console
        timeout = MOUNT_TIME + (largest - SMALL_INPUT) / MIB
        try:
            endings, log_missing = call_in_child(
                lambda: self.mirror().catch_up(largest, own), timeout
            )
        except (Failure, OSError) as error:
            self.mirror_down = True
            console.warn(f"cannot write the mirror {folder}: {explain(error)}")
            return {}
        if log_missing:
            console.warn(f"the mirror {folder} has lost this host's log; is it mounted?")
        return endings


class Accounts:
    """Loads other users' accounts. A home or a spool that hangs is waited for only once."""

    def __init__(self, console: Console | None = None, last: str = "") -> None:
        self.console = console
        self.last = last  # a folder in which every user may have files
        self.configs: dict[tuple[int, str, str], Config | str] = {}  # or why there is none
        self.listings = Listings()  # all users have /var/tmp

    def get(self, user: pwd.struct_passwd, host: str, path: str, home: str) -> Account:
        """Return a user's account under the file path and home's rc file, or raise NoAnswer."""

        def load() -> dict[str, Any]:
            config = load_config(path, home)
            os.path.isdir(config.spool)  # it is better to hang here than in the parent
            return vars(config)

        key = (user.pw_uid, path, home)
        if key not in self.configs:
            try:
                is_us = user.pw_uid == os.getuid()
                values = load() if is_us else as_user(user.pw_uid, MOUNT_TIME, load)
                self.configs[key] = Config(**values)
            except NoAnswer as error:
                self.configs[key] = f"the home, settings or spool of {user.pw_name}: {error}"
        config = self.configs[key]
        if isinstance(config, str):
            raise NoAnswer(config)
        account = Account(user, replace(config), host, self.console, last=self.last)
        account.spool.listings = self.listings
        return account


def contains(args: Sequence[str], text: str) -> bool:
    """Tell whether a job is one that --match means."""
    return not text or text in " ".join(args) or text in quote_all(args)


class Pauses:
    """The pauses that bear on an account: its user's and root's. Each of the two has one file."""

    def __init__(self, account: Account) -> None:
        self.spool = spool = account.spool
        folders, shared = spool.folders, account.config.system_spool
        folders = [*folders, shared] if account.user.pw_uid else [shared, *folders]
        self.places = Spool(filter(None, folders), spool.host, spool.user, spool.console)

    def path(self, folder: str, uid: int) -> str:
        """Return the name that a user's file has in a folder."""
        return f"{folder}/.noexcuses-pause.{uid}"

    def read(self, *uids: int) -> list[Pause]:
        """List the pauses of some users that have yet to end. Another's file counts for nothing."""
        found = []
        for folder, uid in itertools.product(self.places.folders, uids):
            if not os.path.exists(path := self.path(folder, uid)):
                continue
            with ignoring(FileNotFoundError, ValueError):
                status = os.lstat(path)
                if (status.st_uid == uid or is_trusted(status)) and stat.S_ISREG(status.st_mode):
                    for row in os.fsdecode(read_text_file(path)[0]).splitlines():
                        found.append(PAUSE_CODEC.unpack(Pause(), row))
        return [pause for pause in found if pause.left() > 0]

    def in_force(self, host: str) -> list[Pause]:
        """List those that hold for our runs under a host's name."""
        try:
            return [pause for pause in self.read(*{0, os.geteuid()}) if pause.is_for(host)]
        except (Failure, OSError) as error:  # it is so old that --status calls it unhealthy
            return [Pause(user=f"a file that can't be read ({explain(error)})")]

    def find(self, host: str, *jobs: Sequence[str]) -> Pause | None:
        """Return the longest pause that holds for any of some jobs."""
        pauses = self.in_force(host)
        fitting = (pause for pause in pauses if any(contains(args, pause.match) for args in jobs))
        return max(fitting, key=Pause.left, default=None)

    def write(self, pauses: list[Pause]) -> None:
        """Replace our own pauses, durably and in one step."""

        def write_in(folder: str) -> str:
            path = self.path(folder, os.geteuid())
            draft = draft_path(path, self.spool.host)
            with auto_close(create(draft)) as fd:
                if not (os.geteuid() or is_trusted(os.fstat(fd))):
                    os.fchmod(fd, 0o644)  # every user's jobs read root's
                write_durably(fd, (os.fsencode(f"{PAUSE_CODEC.pack(each)}\n") for each in pauses))
            os.rename(draft, path)
            sync_folder(path)
            return path

        written = self.places.in_first_folder(write_in) if pauses else ""
        for path in (self.path(folder, os.geteuid()) for folder in self.places.folders):
            if is_own(path) and not (written and os.path.samefile(path, written)):
                os.unlink(path)
                sync_folder(path)

    def exempt(self, run_id: str) -> None:
        """Let a run make one attempt during a pause, as -x has named it."""
        for folder in self.spool.private_folders()[:1]:
            os.close(os.open(f"{folder}/exempt.{run_id}", os.O_CREAT | os.O_RDONLY, 0o600))

    def exemptions(self, run: Run) -> list[str]:
        """List the files that exempt a run, or the claim that has launched it."""
        places = itertools.product(self.spool.private_folders(), (run.id, run.launch[:6]))
        return list(filter(os.path.exists, (f"{folder}/exempt.{name}" for folder, name in places)))


# ==================================================================================================
# History
#
# What the logs and the state files say of each run, folded into one KnownRun.
# ==================================================================================================


class KnownRun:
    """What the logs and the state files say of one run."""

    def __init__(self, entry: Entry) -> None:
        self.first = self.last = entry
        self.state: StateFile | None = None
        self.unfinished = ""  # what went wrong with the rest of its line, or with its `>` file

    def is_real(self) -> bool:
        """Tell whether a wrapper was started, or a claim has promised that."""
        return self.last.event not in NO_RUN

    def is_claim(self) -> bool:
        """Tell whether it is a claim's own record of a launch."""
        if self.state:
            return self.state.is_claim()
        return self.last.event == "recovered" or self.last.launch.startswith(f"{self.last.id}-")

    def has_succeeded_at_once(self) -> bool:
        """Tell whether its first attempt has succeeded, and left the rest to its line's shell."""
        if self.state:
            run = self.state.run
            return run.outcome == "succeeded" and run.attempts == 1 and not run.by_daemon
        return self.last.event == "succeeded" and self.last.attempt == 1 and not self.last.by_daemon

    def is_unsaved_failure(self) -> bool:
        """Tell whether it has a logged failure of ours, but neither an ending nor a state file."""
        return self.last.event == "failed" and not (self.state or self.last.wall)

    def was_retried(self) -> bool:
        """Tell whether its line's shell has not seen it succeed. One that is called off exits 0."""
        return not (self.has_succeeded_at_once() or self.last.event in ("skipped", "superseded"))

    def has_caller(self) -> bool:
        """Tell whether its line's shell is waiting for its wrapper now."""
        state = self.state
        if not (state and state.owned and state.run.is_with_caller()):
            return False
        # A scheduler's earlier container had another name, but has gone.
        is_remote = state.run.machine != this_machine() and not state.run.scheduler
        return is_remote or state.owner().is_alive()

    def was_interrupted(self) -> bool:
        """Tell whether its wrapper was stopped or killed, and so perhaps its line's shell."""
        if self.state and not self.has_caller():
            return self.state.run.interrupted or self.state.run.is_with_caller()
        return self.last.interrupted


class History:
    """Log entries and state files, folded into runs. The runs keep the order of the log."""

    def __init__(self) -> None:
        self.runs: dict[object, KnownRun] = {}

    @staticmethod
    def read(spool: Spool, since: float, word: str = "", claims: bool = False) -> History:
        """Return a spool's saved runs, and the logged ones whose entries hold word."""
        history = History()
        states = spool.states()  # first, so that a run which ends meanwhile is in the log
        wanted, entries = os.fsencode(word), []
        lines = at_most(line for line in spool.log.lines(since) if wanted in line)
        while lines:  # each one's memory is freed for its entry
            with ignoring(ValueError):
                entries.append(decode_entry(lines.pop()))
        history.add_log(entries)
        for state in states:
            if state.run.host == spool.host and (claims or not state.is_claim()):
                history.add_state(state, spool.user)
        return history

    def add(self, entry: Entry, key: object = None) -> KnownRun:
        """Take one entry. Only a later step in the run's life replaces the last one."""
        key = key or entry.run_key()
        known = self.runs.get(key)
        if not known:
            known = self.runs[key] = KnownRun(entry)
        elif entry.event not in NO_RUN and known.last.event not in ENDINGS:
            known.last = entry if entry.attempt >= known.last.attempt else known.last
        if entry.event == "undelivered" and entry.reason.startswith((REST_OF_LINE, UNWRITTEN)):
            known.unfinished = entry.reason
        return known

    def add_log(self, entries: Iterable[Entry]) -> None:
        """Take one file's entries, oldest first."""
        copies: dict[object, int] = {}
        for entry in entries:
            if entry.wall:  # the Perl tool's has no id: only a copy in another file is the same
                text = (entry.wall, entry.written, entry.args, entry.event)
                copies[text] = copies.get(text, 0) + 1
                self.add(entry, (text, copies[text]))
            else:
                self.add(entry)

    def add_state(self, state: StateFile, user: str) -> None:
        """Take a saved run or, for a claim, the runs that it has yet to launch."""
        for entry in for_each_minute(entry_for(state.run, user, ""), state.run):
            known = self.runs.setdefault(entry.run_key(), KnownRun(entry))
            known.last = known.last if known.is_real() else entry
            known.state = state


# ==================================================================================================
# Shell syntax
#
# Reads shell text without running anything: what the shell would expand becomes a wildcard.
# read_commands() gives the simple Commands, group_steps() joins those into Steps, and find_calls()
# finds each use of noexcuses among them.
# ==================================================================================================

ONE, MANY, BREAK = "\ufdd0", "\ufdd1", "\ufdd2"  # Unicode's noncharacters; see Word
SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "ash", "mksh")
KEYWORDS = ("!", "{", "}", "if", "then", "elif", "else", "while", "until", "do")

PYTHON_RUNNERS = ("uv", "poetry", "pipenv", "pdm")  # prefixes, if `run` follows
# Programs that run the rest of their arguments: their options that take a value, and whether an
# operand comes before the command.
PREFIXES = {
    "nice": ("-n --adjustment", 0),
    "ionice": ("-c -n --class --classdata", 0),
    "env": ("-u -C --unset --chdir", 0),
    "flock": ("-w -E -c --wait --timeout --conflict-exit-code --command", 1),
    "timeout": ("-s -k --signal --kill-after", 1),
    "time": ("-f -o --format --output", 0),
    "stdbuf": ("-i -o -e", 0),
    "systemd-cat": ("-t -p --identifier --priority", 0),
    "xargs": ("-a -d -E -I -L -n -P -s", 0),
    "sudo": ("-u -g -C -D -p -T --user --group --chdir", 0),
    **dict.fromkeys(("su", "runuser"), ("-c -u -g -G -s -w --command --user --group --shell", 1)),
    "setpriv": (
        "--reuid --regid --ruid --rgid --euid --egid --groups --inh-caps --ambient-caps"
        " --bounding-set --securebits --pdeathsig --selinux-label --apparmor-profile"
        " --landlock-access --landlock-rule --ptracer --seccomp-filter",
        0,
    ),
    **dict.fromkeys(("taskset", "chrt", "gosu", "su-exec"), ("", 1)),
    **dict.fromkeys(PYTHON_RUNNERS, ("-C -p --directory --project --python --env-file --with", 1)),
    **dict.fromkeys(("exec", "command", "nohup", "setsid", "nocache", "eatmydata"), ("", 0)),
    **dict.fromkeys(("chronic", "cronic", "run-one", "python", "perl"), ("", 0)),
    **dict.fromkeys(SHELLS, ("-o -O", 0)),
}
PIPES, SEPARATORS = ("|", "|&"), (";", "&", "\n")
CLEARING = {  # their options that clear the environment; sudo always may
    "env": ("-", "-i", "-u", "--ignore-environment", "--unset"),
    "setpriv": ("--reset-env",),
    **dict.fromkeys(("su", "runuser"), ("-", "-l", "--login")),
}

NESTING = {
    **dict.fromkeys(("(", "{", "if", "for", "while", "until", "case"), 1),
    **dict.fromkeys((")", "}", "fi", "done", "esac"), -1),
}
BLOCK_TESTS = ("if", "elif", "while", "until")

# Kinds of commands
GREPS = ("grep", "egrep", "fgrep", "zgrep")
SOURCES = (".", "source")
NOT_TESTS = ("", "cd", "sleep", "mkdir", "touch", "echo", "export", "umask", *SOURCES)
CONDITIONS = ("test", "[", "[[", "which", "type", "hash", "pgrep", "pidof", "mountpoint")
QUESTIONS = ("ping", "ping6", "nc", "cmp", "diff", "on_ac_power")  # conditions, before && or ||
INHERITED_SETUP = ("cd", "export", "umask", "ulimit")  # a child of the shell inherits what they do
SHELL_ONLY = (
    *("", *SOURCES, "set", "unset", "eval", "exec", "trap", "read", "alias"),
    *("pushd", "popd", "declare", "typeset", "readonly", "shopt", "let"),
)
HARMLESS = ("sleep", "exit", "true", ":")
MAILERS = ("mail", "mailx", "msmtp", "mutt", "sendmail", "ssmtp")
SINKS = (*MAILERS, "logger", "systemd-cat", "ts")  # their status says nothing of the job
SHELL_VERSIONS = ("echo", "printf", "pwd", "kill", "time", "wait", "exit")  # unlike the programs
QUICK_COMMANDS = (
    *(*CONDITIONS, *INHERITED_SETUP, *SHELL_ONLY, *SHELL_VERSIONS, *NESTING),
    *("true", "false", ":", "date", "logger", "touch", "mkdir"),
)
SHELL_SYNTAX = "$&*(){}[]'\";\\|?<>~`#= \t\n"


def is_shell_text(args: Sequence[str]) -> bool:
    """Tell whether a command is a lone argument that holds spaces or shell syntax."""
    return len(args) == 1 and any(char in SHELL_SYNTAX for char in args[0])


class Word:
    """A shell word, twice. In both, ONE stands for any text and MANY for any words.

    text has the values of the crontab's variables filled in, which the line may yet change. pattern
    assumes nothing.
    """

    def __init__(self, text: str = "", pattern: str = "") -> None:
        self.text, self.pattern = text, pattern
        self.inner: dict[int, str] = {}  # the commands that it substitutes, by where they begin
        self.start = self.end = 0  # where it stands in the command

    def add(self, text: str, pattern: str = "") -> None:
        """Append literal text, or an expansion's likely text and its wildcard."""
        self.text += text
        self.pattern += pattern or text

    def split(self) -> list[Word]:
        """Split at the blanks in the values of unquoted variables."""
        if BREAK not in self.text:
            return [self]
        first, *others = [piece for piece in self.text.split(BREAK) if piece] or [MANY]
        self.text = first
        return [self, *(Word(piece, MANY) for piece in others)]

    def is_assignment(self) -> bool:
        """Tell whether it has the form NAME=value."""
        name, equals, _ = self.text.partition("=")
        return bool(equals) and name.isidentifier()

    def is_wrapper(self) -> bool:
        """Tell whether it names this program."""
        return os.path.basename(self.text) in ("noexcuses", "noexcuses.py")


def is_known(text: str) -> bool:
    """Tell whether text holds no wildcard."""
    return ONE not in text and MANY not in text


class Redirect(Record):
    """A redirection, such as `2>>` and its target."""

    operator: str
    target: str
    start: int  # where it stands in the command
    span: slice  # and where its target does

    def has_file(self) -> bool:
        """Tell whether it opens a file that may be out of reach."""
        is_inline = self.operator.endswith("&") or "<<" in self.operator
        return not is_inline and self.target != os.devnull

    def replaces_file(self) -> bool:
        """Tell whether it empties a file for stdout."""
        return self.has_file() and self.operator in (">", "1>", ">|", "&>")


class Command:
    """A simple command, and the operator that follows it. It may be empty, as before a `(`."""

    def __init__(self) -> None:
        self.words: list[Word] = []
        self.redirects: list[Redirect] = []
        self.operator = ""
        self.inner: dict[int, str] = {}  # as Word.inner, for its words and redirections
        self.start = self.end = -1  # where it stands in the text, unless it is empty
        self.is_unclosed = False  # the text ends inside one of its quotes or brackets

    def arguments(self) -> list[Word]:
        """Return its words from its name on, without the keywords and assignments in front."""
        return list(
            itertools.dropwhile(lambda w: w.text in KEYWORDS or w.is_assignment(), self.words)
        )

    def texts(self) -> list[str]:
        """Return the same as text."""
        return [word.text for word in self.arguments()]

    def first_word(self) -> str:
        """Return its first word, which may be a keyword; or nothing."""
        return self.words[0].text if self.words else ""

    def name(self) -> str:
        """Return the name of its program, or nothing."""
        path = "".join(self.texts()[:1])
        name = os.path.basename(path)
        return path if name in (*BUILTINS, *SHELL_ONLY) else name  # bin/export is no builtin

    def files(self) -> list[Redirect]:
        """List its redirections that open a file."""
        return [redirect for redirect in self.redirects if redirect.has_file()]


class Lexer:
    """Reads shell text, a word at a time."""

    def __init__(self, text: str, env: dict[str, str]) -> None:
        self.text, self.env, self.at = text, env, 0
        self.unclosed = False

    def match(self, pattern: str) -> str:
        """Consume and return what a regular expression matches here, or nothing."""
        import re

        found = re.compile(f"(?as){pattern}").match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found.group() if found else ""

    def closed_by(self, closer: str) -> str:
        """Consume up to a closing bracket or quote, past nested ones, and return what is inside."""
        start, stack = self.at, [closer]
        while stack and self.at < len(self.text):
            char = self.text[self.at]
            self.at += 2 if char == "\\" and stack[-1] != "'" else 1
            if char == stack[-1]:
                stack.pop()
            elif stack[-1] in ")}" and char in "({'\"`":
                stack.append({"(": ")", "{": "}"}.get(char, char))
            elif stack[-1] == '"' and char == "$" and self.match(r"\("):
                stack.append(")")
        self.unclosed = self.unclosed or bool(stack)
        return self.text[start : self.at - (not stack)]

    def expansion(self, word: Word, wildcard: str) -> bool:
        """Consume a $ or ` expansion, if one begins here."""
        if name := self.match(r"\$[A-Za-z_]\w*|\$\{\w+\}").strip("${}"):
            value = self.env.get(name, wildcard)
            if wildcard == MANY:
                value = "".join(BREAK if c in " \t" else MANY if c in "*?" else c for c in value)
            word.add(value, wildcard)
            return True
        opener = self.match(r"\$[({\d@*#?$!-]|`" + (r"|[<>]\(" if wildcard == MANY else ""))
        if opener and opener[-1] in "({`":
            start, inside = self.at, self.closed_by({"(": ")", "{": "}", "`": "`"}[opener[-1]])
            if opener[-1] != "{" and not inside.startswith("("):
                word.inner[start] = inside
        word.add(wildcard if opener else "")
        return bool(opener)

    def double_quoted(self, word: Word) -> None:
        """Consume the rest of a "..." string."""
        while not self.match('"'):
            if self.at >= len(self.text):
                self.unclosed = True
                return
            if not self.expansion(word, ONE):
                word.add(self.match(r'\\[$`"\\]')[1:] or self.match(r'[^"$`\\]+|.'))

    def word(self) -> Word:
        """Consume one word."""
        word = Word()
        if self.match(r"~(?=[/\s;&|<>()]|$)"):
            word.add(self.env.get("HOME", ONE), ONE)
        elif self.match(r"~[\w.+-]*"):
            word.add(ONE)
        while True:
            if self.expansion(word, MANY):
                continue
            if self.match("'"):
                word.add(self.closed_by("'"))
            elif self.match(r'\$?"'):
                self.double_quoted(word)
            elif self.match(r"\$'(?:\\.|[^'\\])*'"):
                word.add(ONE)
            elif self.match(r"[*?]|\[[^\s;&|<>()'\"$`\]]+\]|\{[^\s;&|<>(){}]*(?:,|\.\.)[^\s{}]*\}"):
                word.add(MANY)
            elif self.match(r"(?<=[=:])~"):  # bash expands it, dash doesn't
                word.add("~", ONE)
            elif text := self.match(r"\\.")[1:] or self.match(r"[\w/.,+@%-]+|[^ \t\n;&|<>()]"):
                word.add(text)
            else:
                return word


def read_commands(text: str, env: dict[str, str]) -> list[Command]:
    """Split shell text into its simple commands, dropping comments. env has known variables."""
    lexer, commands = Lexer(text, env), [Command()]
    while True:
        lexer.match(r"[ \t]*(?:#[^\n]*)?")
        start, command = lexer.at, commands[-1]
        if start >= len(text):
            command.is_unclosed = lexer.unclosed
            return commands
        if operator := lexer.match(r"(?:\d*(?:<<<|<<-?|[<>]&|>>|>\||<>|[<>](?!\())|&>>?)[ \t]*"):
            target, span = lexer.word(), slice(start + len(operator), lexer.at)
            command.inner |= target.inner
            command.redirects.append(
                Redirect(operator=operator.strip(), target=target.text, start=start, span=span)
            )
        elif operator := lexer.match(r"&&|\|\||\|&|[;&|()\n]"):
            command.operator = operator
            commands.append(Command())
            if operator not in "()":
                continue
        else:
            for word in lexer.word().split():
                word.start, word.end = start, lexer.at
                command.words.append(word)
                command.inner |= word.inner
        command.start, command.end = start if command.start < 0 else command.start, lexer.at


def is_filter(command: Command) -> bool:
    """Tell whether a pipeline's stage may fail, or leave its input unread, when all is well."""
    import re

    name, script = command.name(), " ".join(command.texts()[1:])
    if name == "sed":
        return bool(re.search(r"(^|[\d/;{\s])[qQ]($|[;}\s])", script))
    return name in (*GREPS, "head") or (name.endswith("awk") and "exit" in script)


class Step:
    """One command at the top level of a line: a simple one, or a whole group, loop or `if`."""

    def __init__(self, parts: list[Command]) -> None:
        self.parts, self.operator = parts, parts[-1].operator
        self.start = min(part.start for part in parts if part.start >= 0)
        self.end = max(part.end for part in parts)
        self.is_compound = len(parts) > 1
        self.command = Command() if self.is_compound else parts[0]  # if it is a simple one
        self.name = self.command.name()
        self.redirects = [redirect for part in parts for redirect in part.redirects]
        self.files = [redirect for redirect in self.redirects if redirect.has_file()]
        self.is_negated = self.command.first_word() == "!"

    def begins_with_wrapper(self) -> bool:
        """Tell whether it is a simple command whose program is noexcuses."""
        return not self.is_negated and any(w.is_wrapper() for w in self.command.arguments()[:1])

    def has_wrapper(self) -> bool:
        """Tell whether it is a simple command that names noexcuses, perhaps behind a prefix."""
        return any(word.is_wrapper() for word in self.command.words)

    def assigns(self) -> set[str]:
        """Return the names that it sets or exports, or that stand in front of its command."""
        words = (word for part in self.parts for word in part.words)
        return {word.text.partition("=")[0] for word in words if word.is_assignment()}


def group_steps(commands: list[Command]) -> list[Step]:
    """Join simple commands into steps. Raise Failure for what a shell would refuse."""
    steps, parts, depth = list[Step](), list[Command](), 0
    for command in commands:
        operator = command.operator
        if command.start < 0 and not parts:
            if operator in ("", "\n"):
                continue
            raise Failure(f"the shell can't read it: there is a stray {operator}")
        parts.append(command)
        names = (word.text for word in command.words)
        for name in itertools.takewhile((*KEYWORDS, *NESTING).__contains__, names):
            depth += NESTING.get(name, 0)
        if not any(part.first_word() == "case" for part in parts):  # a pattern ends in a lone )
            depth += NESTING.get(operator, 0)
        if depth < 0:
            stray = operator or command.first_word()
            raise Failure(f"the shell can't read it: there is a stray {stray}")
        if not depth and operator != ")":
            steps.append(Step(parts))
            parts = []
    if commands[-1].is_unclosed or depth:
        raise Failure("a quote, bracket or block is not closed")
    if steps and steps[-1].operator in ("&&", "||", *PIPES):
        raise Failure(f"the shell can't read it: nothing follows {steps[-1].operator}")
    return steps


def is_exit(step: Step) -> bool:
    """Tell whether a step is sure to end its shell: it is `exit`, or `{ ...; exit; }`."""
    if not step.is_compound:
        return step.name == "exit"
    *inside, closer = step.parts
    is_group = (inside[0].first_word(), closer.first_word()) == ("{", "}")
    is_reached = all(part.operator in (";", "\n") for part in inside[-2:])
    return is_group and is_reached and inside[-1].name() == "exit"


def exits_with_failure(step: Step) -> bool:
    """Tell whether a step is sure to end its shell, other than with `exit 0`."""
    return is_exit(step) and all(part.texts() != ["exit", "0"] for part in step.parts)


def has_errexit(commands: Iterable[Command]) -> bool:
    """Tell whether some commands leave their shell with `set -e`."""
    sign, is_on = "", False
    for word in (word for each in commands if each.name() == "set" for word in each.texts()):
        is_bundle = word.startswith(("-", "+"))
        sign = word[0] if is_bundle else sign
        if word == "errexit" or (is_bundle and "e" in word):
            is_on = sign == "-"
    return is_on


def is_condition(step: Step) -> bool:
    """Tell whether a step only asks something, so that its failure means "not now"."""
    texts = step.command.texts()
    is_lookup = texts[:2] in (["command", "-v"], ["command", "-V"])
    if step.name in CONDITIONS or step.is_negated or is_lookup:
        return True
    is_asked = step.operator in ("&&", "||")
    if step.name in GREPS or (step.name == "systemctl" and "is-active" in texts):
        return is_asked or any(text.startswith("-") and "q" in text for text in texts)
    return is_asked and (step.name in QUESTIONS or texts[:2] == ["git", "diff"])


def is_idle(step: Step) -> bool:
    """Tell whether a step does no work, as a condition, a cd, or a lone >/dev/null."""
    if not (step.files or any(part.words for part in step.parts)):
        return True
    return is_condition(step) or step.name in (*INHERITED_SETUP, *HARMLESS, "disown")


def prepares(step: Step) -> bool:
    """Tell whether a step can leave anything in the shell for later steps, such as a folder."""
    if step.is_compound:
        is_subshell = step.parts[0].operator == "(" and not step.parts[0].words
        return not is_subshell
    return step.name in (*INHERITED_SETUP, *SHELL_ONLY)


def names_in(steps: list[Step]) -> set[str]:
    """Return all the words of some steps, without folders."""
    words = (word for step in steps for part in step.parts for word in part.words)
    return {os.path.basename(word.text) for word in words}


def commands_in(steps: list[Step]) -> set[str]:
    """Return what the simple commands of some steps call."""
    return {part.name() for step in steps for part in step.parts}


def split_after(steps: list[Step], *operators: str) -> list[list[Step]]:
    """Split steps into groups that end with one of some operators."""
    groups: list[list[Step]] = [[]]
    for step in steps:
        groups[-1].append(step)
        if step.operator in operators:
            groups.append([])
    return list(filter(None, groups))


def uses_bash_redirect(steps: list[Step]) -> bool:
    """Tell whether steps have &> or &>>, which dash reads as & and a redirection."""
    return any(redirect.operator.startswith("&>") for step in steps for redirect in step.redirects)


def ignores_files(command: Command) -> bool:
    """Tell whether a command only reports or tidies, and so reads none of a job's files."""
    name, args = command.name(), command.texts()[1:]
    if command.inner or any("<" in each.operator for each in command.redirects):
        return False
    if name == "find":
        return args[-1:] == ["-delete"]
    if name not in ("curl", "wget"):
        return name in ("", "fi", *HARMLESS, "echo", "logger", "touch", "chmod", "chown", "chgrp")
    flags = [arg for arg in args if arg.startswith("-") and not set(arg) & set("@=T")]
    return all("://" in arg or is_number(arg) or arg in (*flags, os.devnull) for arg in args)


def replacing_redirects(text: str) -> list[tuple[Redirect, bool]]:
    """List each `>` into a file in shell text, and whether a later step may read that file."""
    found: list[tuple[Redirect, bool]] = []
    for command in read_commands(text, {}) if ">" in text else ():
        if not (found and ignores_files(command)):
            found = [(redirect, True) for redirect, _ in found]
            found += [(each, False) for each in command.redirects if each.replaces_file()]
    return found


def written_files(text: str, env: dict[str, str], folder: str) -> Iterator[tuple[str, bool, bool]]:
    """Yield each path that shell text redirects into, and whether it appends and has stderr.

    What isn't known of a path is a wildcard.
    """
    scope = Call(env=env, folder=folder)
    for command in read_commands(text, env) if ">" in text else ():
        joins_streams = any(each.operator == "2>&" for each in command.redirects)
        for redirect in command.files():
            if ">" in redirect.operator:
                has_stderr = joins_streams or redirect.operator.startswith(("2>", "&>"))
                path = change_folder(scope, redirect.target).folder
                yield path, ">>" in redirect.operator, has_stderr
        scope = follow_cd(scope, command)


def has_fixed_file(command: str) -> bool:
    """Tell whether a line has a `>` into a file whose name holds no command's output, as a date."""
    names = (command[redirect.span] for redirect, _ in replacing_redirects(command))
    return any("$(" not in name and "`" not in name for name in names)


def shell_text_in(args: Sequence[str]) -> str:
    """Return a command's last argument if that is shell text, alone or behind `sh -c`."""
    args = split_assignments(args)[1]
    is_shell = os.path.basename(args[0]) in SHELLS and args[-2:-1] in (("-c",), ("-lc",))
    return args[-1] if is_shell or is_shell_text(args) else ""


def hides_failure(args: Sequence[str]) -> bool:
    """Tell whether a command is `sh -c TEXT` with a pipeline, and without pipefail."""
    is_shell = len(args) > 2 and os.path.basename(args[0]) in SHELLS and args[1] == "-c"
    return is_shell and "pipefail" not in args[2] and needs_pipefail(args[2])


def needs_pipefail(text: str) -> bool:
    """Tell whether shell text has a pipeline, and none in which a healthy stage can fail.

    grep fails if nothing matches, the writer to head dies of SIGPIPE, and so does yes. A stage
    like `{ grep x || true; }` has seen to that itself.
    """
    if "|" not in text:
        return False
    texts, has_pipe = [text], False
    while texts:
        after_pipe = False
        for command in read_commands(texts.pop(), {}):
            texts += command.inner.values()
            is_tamed = command.operator == "||" and command.first_word() == "{"
            may_fail = after_pipe and is_filter(command) and not is_tamed
            if may_fail or (command.operator in PIPES and command.name() == "yes"):
                return False
            after_pipe = command.operator in PIPES or (after_pipe and not command.name())
            has_pipe = has_pipe or after_pipe
    return has_pipe


def quote_rest(line: str, first_word: str) -> str:
    """Rewrite a line so that all from its job's first word on is one argument; or give nothing."""
    import re

    found = re.fullmatch(rf"(?s)(.*?noexcuses.*?\s)({re.escape(first_word)}\s.*)", line)
    return found[1] + quote(found[2].strip()) if found else ""


def fits(pattern: Sequence[str], words: Sequence[str]) -> bool:
    """Tell whether words are a possible expansion of a pattern. It takes linear time per part."""
    if not any(MANY in word for word in pattern) and len(pattern) != len(words):
        return False
    text = "\0" + "\0".join(words) + "\0"
    # A word that is only MANY may vanish, so the separators on its two sides may be one.
    whole = "".join(
        f"{BREAK}\0" if word and not word.strip(MANY) else f"{word}\0" for word in pattern
    )
    first, *parts = f"\0{whole}".replace(MANY, ONE).replace(BREAK, ONE + BREAK).split(ONE)
    if not parts or not text.startswith(first):
        return text == first
    at = len(first)
    for count, part in enumerate(parts, 1):
        at, part = at - part.startswith(BREAK), part.lstrip(BREAK)
        found = text.find(part, at if count < len(parts) else max(at, len(text) - len(part)))
        if found < 0:
            return False
        at = found + len(part)
    return True


class Call(Record):
    """One use of noexcuses in a crontab line, and what surrounds it.

    One without a program is a scope: the shell's folder, user and variables so far.
    """

    program: str = ""
    options: Options = Options([])
    args: tuple[str, ...] = ()
    pattern: tuple[str, ...] = ()
    env: dict[str, str]
    folder: str = ""
    moved: bool = False  # the line has changed folder
    user: str = ""  # the line has changed user
    tainted: bool = False  # a variable holds a command's output
    conditional: bool = False  # a test of a command's output comes first
    problem: str = ""  # why noexcuses will refuse its arguments
    needs_quotes: bool = False  # they begin with a word of the shell
    sourced: bool = False  # an earlier . or source may have set PATH
    tested: tuple[str, ...] = ()  # the words of the conditions that come first
    prefixes: tuple[str, ...] = ()  # the programs in front of it
    start: int = 0  # where its command stands in the line
    may_lose_environment: bool = False  # a program in front clears it, as `env -i` and sudo do
    inside: str = ""  # the text of the `sh -c`, or the like, that it is in
    host_may_vary: bool = False  # its -H comes from a variable
    skips_if_busy: bool = False  # a program in front does, as `flock -n`
    is_in_login: bool = False  # in a login shell, which sets a PATH of its own
    is_captured: bool = False  # it is in a command substitution
    loops: int = 0  # how many it is inside

    def has_option(self, flag: str) -> bool:
        """Tell whether its wrapper is given an option."""
        return flag in self.options.given

    def is_behind(self, *programs: str) -> bool:
        """Tell whether one of some programs stands in front of it."""
        return any(os.path.basename(prefix) in programs for prefix in self.prefixes)

    def may_log_elsewhere(self) -> bool:
        """Tell whether its runs may be in another log than its line's, or lack the line's tag."""
        has_place = self.has_option("-C") or self.has_option("-H") or self.user
        return bool(has_place) or self.may_lose_environment

    def may_repeat(self) -> bool:
        """Tell whether one start of its line can make several runs of it."""
        return self.loops > 0 or self.is_behind("xargs")


def change_folder(scope: Call, target: str) -> Call:
    """Follow a cd."""
    target = ONE if target == "-" else target
    base = "" if target.startswith((ONE, MANY)) else scope.folder
    return replace(scope, folder=os.path.normpath(os.path.join(base, target)), moved=True)


def follow_cd(scope: Call, command: Command) -> Call:
    """Return the scope after a command, if that is a cd."""
    if command.name() != "cd":
        return scope
    targets = [text for text in command.texts()[1:] if text not in ("-P", "-L", "--")]
    return change_folder(scope, targets[0] if targets else scope.env.get("HOME", ONE))


def is_uid(text: str) -> bool:
    """Tell whether a user is given by number."""
    return text.isdecimal() and len(text) < 10


def change_user(scope: Call, program: str, user: str, options: dict[str, str]) -> Call:
    """Follow sudo, su or the like. A login begins in a home that we don't know."""
    logins = {"-i", "--login"} if program == "sudo" else {"-", "-l", "--login"}
    user = user.partition(":")[0]  # gosu takes a group too
    user = find_user(int(user)).pw_name if is_uid(user) else user
    return replace(scope, user=user, folder=ONE if logins & options.keys() else scope.folder)


def take_assignments(words: list[Word], scope: Call) -> Call:
    """Remove keywords and NAME=value words from the front of a command, and apply the latter."""
    scope = replace(scope, env=dict(scope.env))
    while words:
        if words[0].is_assignment():
            name, _, value = words[0].text.partition("=")
            scope.env[name] = value
            scope.tainted = scope.tainted or bool(words[0].inner)
        elif words[0].text not in (*KEYWORDS, "export"):
            break
        words.pop(0)
    return scope


def wrapper_call(words: list[Word], scope: Call) -> list[Call]:
    """Read the arguments of noexcuses itself. An admin call, or a bare mention, guards nothing."""
    call = replace(scope, program=words[0].text)
    try:
        call.options = Options([word.text for word in words[1:]])
        if call.options.action or not call.options.args:
            return []
        call.options.check()
    except UsageError as error:
        call.options, call.needs_quotes = Options(["--", ONE]), isinstance(error, NotAProgram)
        call.problem = error.cause if isinstance(error, NotAProgram) else str(error)
    call.args = tuple(call.options.args)
    call.pattern = tuple(word.pattern for word in words[-len(call.args) :])
    call.user = call.options.given.get("-U", call.user)
    host = call.options.given.get("-H")
    call.host_may_vary = any(word.text == host != word.pattern for word in words)
    return [call]


def take_options(words: list[Word], valued: Sequence[str]) -> dict[str, str]:
    """Remove a prefix's options from the front of words, as getopt(3) reads them, and return them.

    valued lists those that take a value.
    """
    options = {}
    while words and words[0].text.startswith("-"):
        text = words.pop(0).text
        if text == "--":
            break
        if text.startswith("--") or text == "-":
            flag, _, value = text.partition("=")
        else:  # a bundle, which ends with the first letter that takes a value
            for at in range(1, len(text)):
                flag, value = f"-{text[at]}", text[at + 1 :]
                if flag in valued:
                    break
                options[flag] = ""
        if flag in valued and not value and words:
            value = words.pop(0).text
        options[flag] = value
    return options


def take_prefix(name: str, words: list[Word]) -> tuple[dict[str, str], str]:
    """Remove the options and the operand of one of PREFIXES from words, and return them."""
    valued, has_operand = PREFIXES[name]
    options, operand = take_options(words, valued.split()), ""
    is_named = name == "runuser" and options.keys() & {"-u", "--user"}
    if has_operand and words and not is_named:
        operand = words.pop(0).text
        options |= take_options(words, valued.split())
    return options, operand


def gives_up(options: Iterable[str]) -> bool:
    """Tell whether flock's options make it give up on a busy lock."""
    return not {"-n", "--nonblock", "--nb", "-w", "--wait", "--timeout"}.isdisjoint(options)


def command_calls(words: list[Word], scope: Call, depth: int) -> list[Call]:
    """Find noexcuses in one simple command, behind the programs that only run another."""
    while words:
        name = os.path.basename(words[0].text)
        if words[0].is_wrapper():
            return wrapper_call(words, scope)
        name = name.rstrip("0123456789.")  # python3.12
        if name not in PREFIXES:
            break
        scope, words = replace(scope, prefixes=(*scope.prefixes, words[0].text)), words[1:]
        options, operand = take_prefix(name, words)
        user = options.get("-u") or options.get("--user")
        if name in PYTHON_RUNNERS and operand != "run":
            break
        is_cleared = not options.keys().isdisjoint(CLEARING.get(name, ()))
        scope.may_lose_environment |= is_cleared or name == "sudo"
        scope.skips_if_busy |= name == "run-one" or (name == "flock" and gives_up(options))
        if name in ("sudo", "su", "runuser", "gosu", "su-exec"):
            scope = change_user(scope, name, user or operand or "root", options)
        elif "--reuid" in options:
            scope = change_user(scope, name, options["--reuid"], options)
        if folder := options.get("--chdir") or options.get("-D" if name == "sudo" else "-C"):
            scope = change_folder(scope, folder) if name in ("env", "sudo") else scope
        text = options.get("-c") or options.get("--command")
        if name in SHELLS and "-c" in options and words:
            text, scope.is_in_login = words[0].text, bool(options.keys() & {"-l", "--login"})
        if text and name in (*SHELLS, "flock", "su", "runuser"):
            return find_calls(
                read_commands(text, scope.env), replace(scope, inside=text), depth + 1
            )
        scope = take_assignments(words, scope)
    return []


def asks_for_output(command: Command, scope: Call, commands: list[Command]) -> bool:
    """Tell whether a command is a test that uses another's output, as `[ $(date +%u) = 1 ]`."""
    has_expansion = not all(is_known(word.pattern) for word in command.words)
    if not (any(word.inner for word in command.words) or (scope.tainted and has_expansion)):
        return False
    if any(word.text in (*BLOCK_TESTS, "case") for word in command.words[:2]):
        return True
    has_conditions = any(each.operator in ("&&", "||") for each in commands)
    is_asked = has_conditions and command.operator in ("&&", "||", "|")
    return is_asked and command.name() not in NOT_TESTS


def find_calls(commands: list[Command], scope: Call, depth: int = 0) -> list[Call]:
    """Find each use of noexcuses on a job, following the shell's state from command to command."""
    calls: list[Call] = []
    outer: list[Call] = []  # the scopes outside the open subshells
    for command in commands if depth < 8 else ():
        words = list(command.words)
        here = take_assignments(words, scope)
        here.loops += {"do": 1, "done": -1}.get(command.first_word(), 0)
        found = command_calls(words, here, depth)
        for text in command.inner.values():
            inner = replace(scope, is_captured=True)
            found += find_calls(read_commands(text, scope.env), inner, depth + 1)
        calls += [replace(call, start=command.start) for call in found]

        # Assignments last only if no command follows them.
        scope = follow_cd(replace(scope if words else here, loops=here.loops), command)
        scope.sourced |= command.name() in SOURCES
        scope.conditional |= not found and asks_for_output(command, scope, commands)
        if command.name() in ("test", "[", "command", "which", "mkdir"):
            scope.tested += tuple(command.texts())
        if command.operator == "(":
            outer.append(scope)
        elif command.operator == ")" and outer:
            before = outer.pop()
            scope.folder, scope.moved = before.folder, before.moved
    return calls


def config_path(call: Call) -> str:
    """Return the file that a call's -C names, or its scheduler's; or nothing."""
    path = call.options.given.get("-C") or call.env.get(CONFIG_VARIABLE, "")
    return path and os.path.normpath(os.path.join(call.folder, path))


# ==================================================================================================
# Forms
#
# How a line is understood. A Form is shell text, parsed once: its steps, its calls, the head of
# tests and preparations in front of those, and the Tail behind each. Where the text is of no form
# that we know, the Form says why. A retry runs the job and then its tail; only a launch runs the
# head again.
#
# The admin actions and the scheduler have Line.form. A wrapper has no crontab, so tail_of() parses
# the text of its parent shell.
# ==================================================================================================


class Tail(Record):
    """What a line's shell has left undone at its wrapper's failure, and is owed after a retry.

    That is the wrapper's pipeline and && chain; or all that follows, if the shell has exited.
    """

    text: str  # as the line has it
    script: str  # as it is run
    calls: Sequence[Call]  # in it
    stages: int = 0  # of the wrapper's own pipeline, after it
    has_chain: bool = True  # more than that pipeline waits for the success
    ends_line: bool = False
    may_say_no: bool  # it has only wrappers and conditions, so status 1 is no failure
    own_variables: set[str]  # those that the line sets for the wrapper alone
    has_own_host: bool  # the wrapper has -H
    changes_user: bool  # the wrapper has -U, and a later one is meant for another user
    shares_input: bool  # the job reads the line's own input, and leaves it what is unread
    is_fleets: bool  # it begins with another --once job, so every host may run it


def changes_shell(step: Step) -> bool:
    """Tell whether a step may change how its shell runs the later ones."""
    return not commands_in([step]).isdisjoint(("exec", "set", "trap", "eval"))


class TailFinder:
    """Reads what follows a call that is one of a line's steps."""

    def __init__(self, form: Form, index: int) -> None:
        self.form, self.call = form, form.calls[index]
        at = form.steps.index(form.step_of[index])
        self.earlier, (self.own, *self.later) = form.steps[:at], form.steps[at:]
        self.is_fed = bool(self.earlier) and self.earlier[-1].operator in PIPES
        self.chain: list[Step] = []
        self.operator = self.own.operator  # that follows the chain
        while self.operator in ("&&", *PIPES):
            self.chain.append(self.later.pop(0))
            self.operator = self.chain[-1].operator

    def find(self) -> tuple[Tail | None, str]:
        """Return the tail, if there is one; or else why a retry can't run it."""
        skipped, setup = self.steps_behind_exit(), list(filter(prepares, self.earlier))
        if skipped and not self.why_shell_differs(skipped, setup):  # else the chain may still run
            return replace(self.describe(skipped, setup), ends_line=True), ""
        if not self.chain:
            return None, ""
        setup = [step for step in self.earlier if not step.is_compound]
        if problem := self.why_shell_differs(self.chain, setup):
            return None, problem
        if self.operator == "&" or (self.own.operator in PIPES and any(map(changes_shell, setup))):
            return None, "the line changes its shell, or goes into the background"
        tail = self.describe(self.chain, setup)
        operators = [step.operator for step in (self.own, *self.chain[:-1])]
        tail.stages = len(list(itertools.takewhile(PIPES.__contains__, operators)))
        tail.has_chain = "&&" in operators
        stages, chain = self.chain[: tail.stages], self.chain[tail.stages :]
        if stages and is_filter(stages[-1].command):  # a grep that finds nothing has not failed
            excuse = " || exit $(($? == 1 ? 0 : $?)); "
            tail.script = self.form.text_of(stages) + excuse + self.form.text_of(chain)
        return tail, ""

    def steps_behind_exit(self) -> list[Step]:
        """List the steps that `|| exit` or `set -e` skips, if more than a chain."""
        is_negated = self.is_fed and any(step.is_negated for step in self.earlier)
        if self.own.operator in PIPES or is_negated or not self.later:
            return []
        handler, *others = self.later
        if self.operator == "||" and is_exit(handler) and handler.operator in (";", "\n"):
            inner_lists = split_after(others, *SEPARATORS)[:-1]
            if self.call.sourced and not all(is_exit(steps[-1]) for steps in inner_lists):
                return []  # the file may have set -e, or +e
            return [*self.chain, *self.later] if self.chain and others else others
        is_fatal = has_errexit(step.command for step in self.earlier) and not self.call.sourced
        return self.later if is_fatal and self.own.operator in (";", "\n") else []

    def why_shell_differs(self, steps: list[Step], setup: list[Step]) -> str:
        """Return why a second shell can't run some steps as the first would after setup, or ""."""
        import re

        form, firsts = self.form, [each[0] for each in self.form.lists]
        for step in filter(changes_shell, setup):
            is_sure = step in firsts and step.operator in (";", "\n", "&&")
            if not (is_sure and re.fullmatch(r"set(\s+[-+]?[a-zA-Z]+)+", form.text_of([step]))):
                return "the line changes its shell"
        assigned = {name for step in self.earlier for name in step.assigns()}
        exports = (step for step in self.earlier if step.name == "export")
        exported = {name for step in exports for name in step.assigns()} | form.env.keys()
        has_source = any(step.name in (*SOURCES, "read") for step in self.earlier)
        for name in re.findall(r"\$\{?(\w+|[?$!])", form.text_of(steps)):
            is_lost = name not in exported and (name in assigned or has_source)
            if is_lost or name in ("?", "$", "!") or name in assigned & self.own.assigns():
                return f"it uses ${name}, which is not exported"
        return ""

    def describe(self, steps: list[Step], setup: list[Step]) -> Tail:
        """Make a tail of some later steps, behind each `set` among the earlier ones in setup."""
        form, own = self.form, self.own
        options = "".join(f"{form.text_of([step])}; " for step in filter(changes_shell, setup))
        text = options + form.text_of(steps) + (" &" if steps[-1].operator == "&" else "")
        calls = [call for call in form.calls if steps[0].start <= call.start < steps[-1].end]
        others = [step for step in steps if not step.begins_with_wrapper()]
        asks = [is_condition(step) and step.operator == "&&" for step in others]
        prefix = itertools.takewhile(Word.is_assignment, own.command.words)
        has_own_input = self.is_fed or any("<" in each.operator for each in own.redirects)
        is_job_next = calls and own.operator not in PIPES and steps[0].begins_with_wrapper()
        return Tail(
            text=text,
            script=text,
            calls=calls,
            may_say_no=bool(asks) and all(asks),
            own_variables={word.text.partition("=")[0] for word in prefix},
            has_own_host=self.call.has_option("-H"),
            changes_user=bool(self.call.user) and any(c.user != self.call.user for c in calls),
            shares_input=not (has_own_input or own.operator in PIPES),
            is_fleets=bool(is_job_next) and calls[0].has_option("--once"),
        )


def without_wrappers(text: str, env: dict[str, str]) -> tuple[str, str]:
    """Return shell text without its wrappers, and the first of those with its options."""
    wrapper = ""
    for words in (command.words for command in reversed(read_commands(text, env))):
        at = next((at for at, word in enumerate(words[:-1]) if word.is_wrapper()), None)
        if at is not None:
            with ignoring(UsageError, IndexError):
                job = words[-len(Options([word.text for word in words[at + 1 :]]).args)]
                wrapper = text[words[at].start : job.start].strip()
                text = text[: words[at].start] + text[job.start :]
    return text, wrapper


def can_prepare_again(step: Step) -> bool:
    """Tell whether a step does no work, and leaves a second shell as it has left the first."""
    if step.is_compound or step.files or step.command.inner:
        return False
    return is_idle(step) or step.name in ("", *SOURCES, "set", "unset")


def setup_in(steps: list[Step]) -> list[Step]:
    """Return the part of a list that prepares the shell for later ones, without the work behind."""
    preparing = list(filter(prepares, steps))
    if not preparing:
        return []
    return steps if all(map(can_prepare_again, steps)) else steps[: steps.index(preparing[-1]) + 1]


def may_be_function(step: Step) -> bool:
    """Tell whether a step may call what a sourced file has defined, as `conda activate` does."""
    is_bare = any("/" not in text for text in step.command.texts()[:1])
    is_program = step.begins_with_wrapper() or step.name in PREFIXES
    return is_bare and not (is_program or can_prepare_again(step))


def is_preparation(step: Step) -> bool:
    """Tell whether a step in front of a wrapper must succeed, as `cd` must, and so is no test."""
    is_lock = step.name == "mkdir" and "-p" not in step.command.texts()
    is_listed = step.name in (*NOT_TESTS, *INHERITED_SETUP, "pushd", "set")
    return is_listed and not (is_lock or step.is_compound or step.is_negated)


def is_fallible_preparation(command: Command) -> bool:
    """Tell whether a command is one of the preparations that can fail, as `cd` can."""
    name = command.name()
    if name == "mkdir":
        return "-p" in command.texts()
    return name in ("cd", "pushd", "touch", "ulimit", *SOURCES) or bool(command.inner and not name)


def may_fail_on_the_way(commands: Iterable[Command]) -> bool:
    """Tell whether commands have such a preparation or a redirection, also inside `sh -c`."""
    for command in commands:
        if command.files() or is_fallible_preparation(command):
            return True
        for word in command.words[1:]:
            inner = read_commands(word.text, {})
            if find_calls(inner, Call(env={})) and may_fail_on_the_way(inner):
                return True
    return False


class Form:
    """Shell text, parsed once. A call goes by its index.

    We understand a job with a head of tests and preparations, and a Tail behind it; and a list of
    such jobs. Of any other line we only say what may go wrong.
    """

    def __init__(self, text: str, env: dict[str, str], folder: str = "") -> None:
        self.text, self.env = text, env
        self.commands = read_commands(text, env)
        self.calls = find_calls(self.commands, Call(env=env, folder=folder))
        self.syntax_error = ""
        try:
            self.steps = group_steps(self.commands)
        except Failure as error:  # then it counts as one group
            whole = Command()
            whole.start, whole.end = 0, len(text)
            self.syntax_error, self.steps = str(error), [Step([whole, *self.commands])]
        self.lists = split_after(self.steps, *SEPARATORS)
        self.step_of = [next(s for s in self.steps if call.start < s.end) for call in self.calls]
        self.list_of = [next(each for each in self.lists if step in each) for step in self.step_of]
        self.head = self.steps[: self.steps.index(self.step_of[0])] if self.calls else []
        self.has_loop = any(map(Call.may_repeat, self.calls))
        self.has_several_runs = self.has_loop or len(self.calls) > 1

        found = dict(enumerate(map(self.find_tail, range(len(self.calls)))))
        self.tails = {index: tail for index, (tail, _) in found.items() if tail}
        # Why no retry can run what follows a call
        self.tail_problems = {index: problem for index, (_, problem) in found.items() if problem}
        # After a start has been cut off between its runs
        self.why_cannot_go_on = self.why_not_a_list() if self.has_several_runs else ""

    def text_of(self, steps: list[Step]) -> str:
        """Return some steps in a row as they are written."""
        return self.text[steps[0].start : steps[-1].end] if steps else ""

    def commands_between(self, start: int, end: float = FOREVER) -> list[Command]:
        """List the simple commands that begin in a part of the text."""
        return [command for command in self.commands if start <= command.start < end]

    def calls_of(self, args: Sequence[str]) -> list[int]:
        """List the calls that a run with these arguments may come from."""
        return [index for index, call in enumerate(self.calls) if fits(call.pattern, args)]

    # The head

    def is_test(self, step: Step) -> bool:
        """Tell whether a step may say "not now", and so keep the shell from a wrapper."""
        if is_preparation(step):  # as in `cd x || exit 0`
            handler = self.steps[self.steps.index(step) + 1] if step.operator == "||" else None
            return bool(handler and not exits_with_failure(handler))
        may_exit = "exit" in commands_in([step]) and not is_exit(step)
        return step.operator in ("&&", "||") or is_condition(step) or may_exit

    def has_work_in_head(self) -> bool:
        """Tell whether a step in front of the first call may not bear repeating."""
        others = (step for step in self.head if not (is_idle(step) or is_exit(step)))
        return any(step.is_compound or step.name not in QUICK_COMMANDS for step in others)

    def is_plain_call(self, index: int) -> bool:
        """Tell whether a call is a step of the line, which makes one run if it can be started."""
        call, step = self.calls[index], self.step_of[index]
        is_step = step.has_wrapper() and self.step_of.count(step) == 1
        may_escape = call.prefixes and self.list_of[index][-1].operator == "&"  # its process group
        may_be_skipped = call.is_behind("flock", "run-one", "xargs", "setsid")
        return is_step and not (may_be_skipped or may_escape)

    def has_test(self) -> bool:
        """Tell whether something in front of the first call asks whether it is to run."""
        call = self.calls[0]
        front = self.commands_between(self.step_of[0].start, call.start + 1)
        has_block = any(command.first_word() in BLOCK_TESTS for command in front)
        return has_block or call.skips_if_busy or any(map(self.is_test, self.head))

    def may_fail_to_prepare(self) -> bool:
        """Tell whether a preparation that can fail comes before the first call."""
        front = self.commands_between(0, self.calls[0].start)
        return self.calls[0].moved or any(map(is_fallible_preparation, front))

    def may_skip_first(self) -> bool:
        """Tell whether a test may keep the shell from the first call."""
        return any(map(self.is_test, self.head)) or not self.is_plain_call(0)

    def may_fail_before(self, index: int) -> bool:
        """Tell whether a step that is no test may keep the shell from a call."""
        step = self.step_of[index]
        start = max((each.end for each in self.step_of if each.end <= step.start), default=0)
        return may_fail_on_the_way(self.commands_between(start, step.end))

    def status_shows_failure(self) -> bool:
        """Tell whether a failure on the way to the one wrapper would show in the line's status."""
        is_last = self.step_of[0] is self.steps[-1] and not self.steps[-1].operator
        return not self.has_several_runs and (is_last or not self.may_fail_before(0))

    # The tail

    def find_tail(self, index: int) -> tuple[Tail | None, str]:
        """Return what follows a call's retry, if anything; or else why that can't be run."""
        call, step = self.calls[index], self.step_of[index]
        if step.begins_with_wrapper() and not call.is_captured:
            tail, problem = TailFinder(self, index).find()
            if tail and len(self.calls_of(call.args)) > 1:
                return None, "the line has that job more than once"
            return tail, problem
        own, *later = itertools.dropwhile(lambda part: part.start != call.start, step.parts)
        closers = itertools.takewhile(lambda each: each.name() in ("", "fi", "done"), later)
        operators = {own.operator, *(each.operator for each in closers)}
        if call.is_captured or step.operator in PIPES or operators & {"&&", *PIPES}:
            return None, "noexcuses is inside a group, or another program starts it"
        return None, ""

    def tail_ends_line(self, index: int) -> bool:
        """Tell whether a call's failure ends its shell, and a retry runs all that follows."""
        return index in self.tails and self.tails[index].ends_line

    def why_steps_may_be_lost(self, index: int) -> str:
        """Return why a call's failure may skip steps that no retry would run, or nothing."""
        call, step, its_list = self.calls[index], self.step_of[index], self.list_of[index]
        own, *later = self.commands_between(call.start)
        if index in self.tail_problems:
            return self.tail_problems[index]
        if own.first_word() in BLOCK_TESTS:
            return "its job is the test of an if or a loop"
        if step.operator == "||" and any(each.operator == "&&" for each in its_list[-2:]):
            return "its || and && can't be told apart"
        if self.tail_ends_line(index) or (its_list is self.lists[-1] and not step.is_compound):
            return ""
        in_list = self.commands_between(call.start, its_list[-1].end)
        has_handler = "||" in {its_list[0].operator, *(each.operator for each in in_list)}
        has_functions = call.sourced or any(c.words and c.operator == "(" for c in self.commands)
        has_jump = {each.name() for each in in_list} & {"exit", "exec", "break", "continue", "kill"}
        is_excused = own.operator == "&&" or in_list[-1].name() in ("true", ":")
        is_fatal = has_errexit(self.commands_between(0, call.start)) and not is_excused
        has_test = any(each.name() in (*CONDITIONS, "case") for each in later)
        is_tested = has_test and "$?" in self.text[call.start :]
        may_end_line = (has_handler and (has_functions or has_jump)) or is_fatal or is_tested
        return "its failure may end the line" if may_end_line else ""

    # The list

    def why_not_a_list(self) -> str:
        """Return why a start may be unable to go on behind one of its wrappers, or nothing."""
        import re

        if any(step.operator == "&" for step in self.steps):
            return "a part of it goes into the background"
        if self.has_loop or not all(map(self.is_plain_call, range(len(self.calls)))):
            return "a job is inside a group or a loop, or a program in front may skip it"
        for index in range(1, len(self.calls)):
            if problem := self.why_not_owed(index) or self.why_setup_is_lost(index):
                return problem
            if re.search(r"\$\{?([?!$]|PIPESTATUS|RANDOM)", self.text_from(index)):
                return "its later jobs use values of the first shell"
        return ""

    def why_not_owed(self, index: int) -> str:
        """Return why a call may not be owed though the one before it has succeeded, or nothing."""
        previous, step, steps = self.step_of[index - 1], self.step_of[index], self.list_of[index]
        way = self.steps[self.steps.index(previous) : self.steps.index(step)]
        front = [each for each in way if each in steps]
        has_test = not all(each is previous or is_preparation(each) for each in front)
        if has_test or any(each.operator != "&&" for each in front):
            return "a test, a pipe or an || stands between two jobs"
        if self.calls[index].user and not self.calls[index].has_option("-U"):
            return "it changes the user between two jobs"
        may_exit = has_errexit(self.commands_between(0, step.start)) or any(
            commands_in([each]) & {"exit", "exec"} and not is_preparation(before)
            for before, each in itertools.pairwise(way)
        )
        is_plain = all(is_preparation(each) or is_exit(each) for each in way[1:])
        if may_exit and not (is_plain and self.tail_ends_line(index - 1)):
            return "its later jobs depend on the status of an earlier step"
        return self.tail_problems.get(index - 1, "") if previous in steps else ""

    def steps_done_before(self, index: int) -> list[Step]:
        """List the steps that a start leaves out if it goes on from a later call."""
        is_same_list = self.list_of[index] is self.list_of[index - 1]
        last = self.step_of[index - 1] if is_same_list else self.list_of[index - 1][-1]
        return self.steps[: self.steps.index(last) + 1]

    def why_setup_is_lost(self, index: int) -> str:
        """Return why a second shell can't be prepared for a call as the first was, or nothing."""
        done = self.steps_done_before(index)
        if self.calls[index].sourced and (step := next(filter(may_be_function, done), None)):
            return f"its {step.name} may be a function, whose effect can't be repeated"
        for steps in split_after(done, ";", "\n"):
            if step := next(itertools.filterfalse(can_prepare_again, setup_in(steps)), None):
                name = step.name or ("group" if step.is_compound else "assignment")
                return f"its {name} prepares the shell for later jobs, and can't be repeated"
        return ""

    def text_from(self, index: int) -> str:
        """Return shell text that goes on with a list from a call.

        It has the steps that are left, behind the earlier ones that have prepared the shell.
        """
        if not index:
            return self.text
        done, text = self.steps_done_before(index), ""
        for steps in split_after(done, ";", "\n"):
            if setup := setup_in(steps):
                text += self.text_of(setup) + (" && " if steps[-1].operator == "&&" else "; ")
        return text + self.text[self.steps[len(done)].start :]


def program_label(args: Sequence[str]) -> str:
    """Return the name of a job's program, past flock and the like; nothing of its arguments."""
    if is_shell_text(args):
        steps = (
            s for s in Form(args[0], {}).steps if s.name not in (*INHERITED_SETUP, *SHELL_ONLY)
        )
        return next((program_label(step.command.texts()) for step in steps), "sh")
    name, *rest = split_assignments(args)[1] or [""]
    name = os.path.basename(name)
    if name not in PREFIXES or name in (*SHELLS, "python", "perl"):
        return name
    words = list(map(Word, rest))
    options, _ = take_prefix(name, words)
    text = options.get("-c") if name in ("flock", "su", "runuser") else ""
    return program_label([text] if text else [word.text for word in words]) or name


# ==================================================================================================
# Input
#
# Keeps what a job's first attempt reads, so that a retry gets the same bytes.
# ==================================================================================================

LARGEST_INPUT = 1 << 30

# Programs that hand their stdin to one command and never read it themselves.
NON_READERS = ("flock", "timeout", "time", "sudo", "su", "runuser", "setsid", "strace", "faketime")


def path_of(fd: int, access: int) -> str:
    """Return the path by which a retry can open this file again, or nothing."""
    with ignoring(OSError):
        path = os.readlink(f"/proc/self/fd/{fd}")
        # A spool file was given to us by another run, and goes with that run.
        if is_linked(fd, path) and os.access(path, access):
            return "" if parse_name(os.path.basename(path))[1] else path
    return ""


def is_null(fd: int) -> bool:
    """Tell whether a descriptor is /dev/null, or the stand-in for a closed one."""
    status = os.fstat(fd)
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev


def is_stream(fd: int) -> bool:
    """Tell whether a descriptor is a pipe or a socket."""
    return stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)


def is_finished(fd: int, timeout: float = 0) -> bool:
    """Tell whether a pipe has no writer left, waiting at most timeout seconds for that."""
    poller = select.poll()
    poller.register(fd, 0)
    return bool(poller.poll(1000 * timeout))


def unread(fd: int) -> int:
    """Count the bytes that wait in a pipe."""
    import termios

    with ignoring(OSError):
        return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)
    return 0


def peek(fd: int) -> bytes | None:
    """Copy what waits in a pipe without consuming it, if the system can."""
    size = unread(fd)
    source, sink = os.pipe()
    with auto_close(source), auto_close(sink), ignoring(OSError, AttributeError):
        fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ))
        if linux_call("tee", fd, sink, size, 2) == size:  # SPLICE_F_NONBLOCK
            return os.read(source, size)
    return None


def pipe_with(text: str) -> int:
    """Return a pipe that holds a line's % input, and has no writer left."""
    source, sink = os.pipe()
    with auto_close(sink):
        write_all(sink, os.fsencode(text))
    return source


class StdinUsers:
    """What our callers have to do with the pipe on our stdin."""

    def __init__(self) -> None:
        is_live = is_stream(0) and not (is_finished(0) and stat.S_ISFIFO(os.fstat(0).st_mode))
        self.shared = not is_live  # a calling shell may read from it after us
        self.written = False  # a caller is its writer
        if is_live:
            pipe = os.readlink("/proc/self/fd/0")
            for caller in ancestors():
                for fd, target in caller.open_files().items():
                    if target == pipe:
                        self.add(caller, f"/proc/{caller.pid}/fd/{fd}")

    def add(self, caller: Process, link: str) -> None:
        """Take note of one descriptor for the pipe, given as its link in /proc."""
        if link.endswith("/0") and caller.name not in NON_READERS:
            self.shared = True
        with ignoring(OSError):
            self.written = self.written or bool(os.lstat(link).st_mode & stat.S_IWUSR)


def memory_file(name: str) -> int:
    """Make a file that has no path, and return its descriptor or -1."""
    return linux_call("memfd_create", name.encode(), 1)  # MFD_CLOEXEC


def scratch_file(spool: Spool, role: str, tag: str) -> tuple[int, str]:
    """Make a file for a run: in the spool or, if none can be written, in memory with no path."""
    try:
        return spool.new_file(role, tag)
    except Failure:
        if (fd := memory_file(role)) < 0:
            raise OSError(errno.ENOSPC, "no spool can be written") from None
        return fd, ""


class Input:
    """Keeps what the first attempt's stdin carries, so that a retry gets the same bytes."""

    def __init__(self, state: StateFile, spool: Spool) -> None:
        self.state, self.spool = state, spool
        self.copy = -1  # the bytes so far
        self.reader = -1  # shares its offset with the last retry's stdin
        self.source = -1  # a pipe that we read for the job, until its end
        self.sink = -1  # the pipe through which the job gets them
        self.unsent = b""  # read from source, and not yet written to sink
        self.watch = -1  # tells whether anyone has written to a pipe that we must not read
        self.shared = self.expected = self.draining = False
        self.lost = ""

    def capture(self, users: StdinUsers) -> None:
        """Decide how stdin is kept, and keep what can be kept before the job starts."""
        run = self.state.run
        if is_null(0) or os.isatty(0):
            return
        if not is_stream(0):
            self.capture_file()
            return
        if users.shared and (unread(0) or run.cron_started):
            # A short input's writer is about to finish.
            is_finished(0, 2 if run.cron_started else 0.2)
        if is_finished(0) and not unread(0):
            return
        if is_finished(0) and (data := peek(0)) is not None:
            self.keep(data)
            self.complete()
        elif users.shared:
            self.shared, run.input = True, "partial" if unread(0) else ""
            self.watch = linux_call("inotify_init1", os.O_CLOEXEC)
            linux_call("inotify_add_watch", self.watch, b"/proc/self/fd/0", 2)  # IN_MODIFY
        else:
            # If we die before a producer's first byte, the run must not go on with no input.
            self.source, self.expected = os.dup(0), not users.written
            run.input = "partial" if self.expected or unread(0) else ""

    def capture_file(self) -> None:
        """Remember a file by its path or, if it has none (a here-document), copy it."""
        run, offset = self.state.run, 0
        with ignoring(OSError):
            offset = os.lseek(0, 0, os.SEEK_CUR)
        if path := path_of(0, os.R_OK):
            run.input, run.stdin_path, run.stdin_offset = "file", path, str(offset)
            return
        run.input = "partial"
        with ignoring(OSError):  # what the job can't read, a retry doesn't get
            for piece in chunks(0, offset):
                if not self.keep(piece):
                    break
        self.complete()

    def record(self, kind: str) -> None:
        """Make durable how much of the input is kept."""
        self.state.run.input = kind
        self.state.commit()

    def keep(self, data: bytes) -> bool:
        """Append to the copy, and return whether that is still complete."""
        run = self.state.run
        if run.input != "partial":
            self.record("partial")
        try:
            if self.copy < 0:
                self.copy = scratch_file(self.spool, "stdin", run.id)[0]
            if not self.lost and os.fstat(self.copy).st_size + len(data) > LARGEST_INPUT:
                self.lost = "its input is larger than the limit of 1 GiB"
            if not self.lost:
                write_all(self.copy, data)
        except OSError as error:
            self.lost = f"its input could not be saved: {explain(error)}"
        return not self.lost

    def complete(self) -> None:
        """Note that the input has ended."""
        if self.source >= 0:
            os.close(self.source)
        self.source = -1
        if self.copy < 0 and not self.lost:
            self.record("")
        elif not self.lost:
            with ignoring(OSError):
                os.fsync(self.copy)
                self.state.run.input_size = os.fstat(self.copy).st_size
                self.record("saved")

    def for_first_attempt(self) -> int:
        """Return the pipe through which we feed the job, or -1 if it reads the caller's stdin."""
        if self.source < 0:
            return -1
        reader, self.sink = os.pipe()
        os.set_blocking(self.sink, False)
        return reader

    def for_retry(self) -> int:
        """Open the input again."""
        run = self.state.run
        if isinstance(run, Claim):  # a line's % input comes through a pipe, as from cron
            return pipe_with(run.text)
        if run.input == "file":
            fd = os.open(run.stdin_path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            os.set_blocking(fd, True)
        else:
            fd = os.open(f"/dev/fd/{self.copy}" if self.copy >= 0 else os.devnull, os.O_RDONLY)
        with ignoring(OSError, ValueError):
            os.lseek(fd, int(run.stdin_offset or 0), os.SEEK_SET)
        if run.shell and run.input == "saved":
            self.close_reader()
            self.reader = os.dup(fd)
        return fd

    def close_reader(self) -> int:
        """Return the offset up to which the last retry has read, and forget that."""
        if self.reader < 0:
            return 0
        with auto_close(self.reader) as fd:
            self.reader = -1
            return os.lseek(fd, 0, os.SEEK_CUR)

    def for_tail(self) -> int:
        """Open the input again, from where the successful retry has left it."""
        fd = self.for_retry()
        self.close_reader()
        os.lseek(fd, self.state.run.input_read, os.SEEK_SET)
        return fd

    def wanted(self) -> tuple[list[int], list[int]]:
        """List the descriptors to wait for, to read and to write."""
        if self.watch >= 0:
            return [self.watch], []
        if self.unsent:
            return [], [self.sink]
        # Before the job starts, and once it has closed its stdin, the producer waits.
        reading = self.source >= 0 and (self.sink >= 0 or self.draining)
        return [self.source] if reading else [], []

    def move(self, ready: dict[int, int]) -> None:
        """Pump bytes from the producer to the copy and the job, without blocking."""
        if self.watch in ready:
            os.close(self.watch)
            self.watch = -1
            self.record("partial")
        if self.source in ready:
            data = b""
            with ignoring(OSError):
                data = os.read(self.source, CHUNK)
            self.unsent = data if self.sink >= 0 else b""
            if not data or (not self.keep(data) and self.sink < 0):
                self.complete()
        try:
            if self.unsent:
                self.unsent = self.unsent[os.write(self.sink, self.unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.stop_feeding()
        if self.source < 0 and not self.unsent:
            self.stop_feeding()

    def stop_feeding(self) -> None:
        """Close the job's pipe."""
        if self.sink >= 0:
            os.close(self.sink)
        self.sink, self.unsent = -1, b""

    def is_flowing(self) -> bool:
        """Tell whether a pipe has carried data, and has not ended yet."""
        return self.source >= 0 and (self.copy >= 0 or bool(poll_fds([self.source], 0)))

    def drain(self) -> None:
        """From now on, read the pipe only to keep it."""
        self.stop_feeding()
        self.draining = True

    def leave_caller(self) -> None:
        """Let go of the caller's stdin. Only a producer that has yet to begin is listened to."""
        self.move(poll_fds([self.watch] if self.watch >= 0 else [], 0))
        if self.shared and (self.state.run.input or unread(0)):
            self.lost = "its input, a pipe that the calling shell shares, was still being written"
            self.record("partial")
        if self.source >= 0 and self.expected:
            self.record("")  # so far, an idle pipe
        elif self.source >= 0:
            self.complete()
        self.shared, self.watch = False, -1

    def stop_listening(self) -> None:
        """Give up on a producer that has not begun to write."""
        if self.source >= 0:
            self.complete()

    def is_awaited(self) -> bool:
        """Tell whether a producer may yet write, so that a process must stay to listen."""
        return self.source >= 0

    def close(self) -> None:
        """Close the copy."""
        self.close_reader()
        if self.copy >= 0:
            os.close(self.copy)
        self.copy = -1

    def abandon(self) -> None:
        """Let go of the caller's stdin once the run has ended."""
        self.stop_feeding()
        for fd in {self.source, self.watch} - {-1}:
            os.close(fd)
        self.source = self.watch = -1

    def load(self) -> None:
        """Open the input that an earlier owner saved, whole or not."""
        run = self.state.run
        if run.input not in ("saved", "partial"):
            return
        if run.input == "saved" and (whole := self.spool.saved_input(run)):
            self.copy = open_own(whole, os.O_RDONLY)
            return
        run.input = "partial"
        for folder, name in self.spool.paths(run.id):
            if parse_name(name) == (run.host, "stdin", run.id):
                self.copy = open_own(f"{folder}/{name}", os.O_RDONLY)  # it names a changed owner
                return

    def ensure_saved(self) -> None:
        """Put the copy into the spool, if it is only in memory or its file has gone."""
        run = self.state.run
        if run.input == "saved" and self.copy >= 0 and not self.spool.saved_input(run):
            fd, _ = self.spool.new_file("stdin", run.id, self.copy)
            os.close(self.copy)
            self.copy = fd


# ==================================================================================================
# Output
#
# Sends what a retry writes to where the first attempt's output went. LastErrors learns the end of
# an attempt's stderr, for --status and the notify command.
# ==================================================================================================

SHOWN = ("keep", "scheduler")  # the plans for output that is meant for people
KEPT_ERROR = 4096  # bytes
KEPT_END = 32 * 1024  # of a failed attempt's output, at each end
RESERVE = 64 * MIB  # of the spool, or a twentieth if that is less, which no output may take


def closed_path_of(fd: int) -> str:
    """Return a file's path if its folder is closed to us, as root's may be behind sudo."""
    path = ""
    try:
        path = os.readlink(f"/proc/self/fd/{fd}")
        os.stat(path)
    except OSError as error:
        if error.errno == errno.EACCES and os.fstat(fd).st_nlink:
            return "" if parse_name(os.path.basename(path))[1] else path
    return ""


def is_mail_file(path: str) -> bool:
    """Tell whether a file is the one in which BusyBox's crond collects a job's mail."""
    return path.startswith("/var/spool/cron/cron.") and path.rpartition(".")[2].isdigit()


def is_crons_own(fd: int) -> bool:
    """Tell whether a file is cron's own stdout or stderr, which BusyBox passes on to its jobs."""
    if shell := cron_shell():
        for number in (1, 2):
            with ignoring(OSError):
                if os.path.samestat(os.fstat(fd), os.stat(f"/proc/{shell.parent}/fd/{number}")):
                    return True
    return False


def describe_output(fd: int, scheduler: str) -> tuple[str, ...]:
    """Return where a retry must send what the first attempt writes to fd."""
    if scheduler and file_id(fd) in (streams := current_note(scheduler).streams):
        return "scheduler", str(1 + streams.index(file_id(fd)))
    if is_null(fd):
        return ("null",)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        return ("keep",)
    path = path_of(fd, os.F_OK) or closed_path_of(fd)
    if not path or is_mail_file(path):
        return ("keep",)
    if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND or is_crons_own(fd):
        return "append", path
    return "replace", path, str(os.lseek(fd, 0, os.SEEK_CUR)), str(os.fstat(fd).st_ino)


def stamp(path: str) -> str:
    """Return a file's inode, size and mtime, so that any later change to it shows."""
    with ignoring(OSError):
        status = os.stat(path)
        return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"
    return "gone"


def stamp_outputs(run: Run, until: float = FOREVER) -> tuple[str, ...]:
    """Stamp stdout's and stderr's `>` files, if they are ours and unchanged after until."""
    stamps = []
    for plan in (run.stdout, run.stderr):
        found = stamp(plan[1]) if plan[0] == "replace" else "-"
        ours = found.startswith(f"{plan[-1]}:") and int(found.split(":")[2]) / 1e9 <= until
        stamps.append(found if ours else "-")
    return tuple(stamps)


def holds_beginning(fd: int, offset: int, source: int) -> bool:
    """Tell whether what a file holds from offset on is a beginning of the file source."""
    pairs = itertools.zip_longest(chunks(fd, offset), chunks(source), fillvalue=b"")
    return all(whole.startswith(part) for part, whole in pairs)


class Output:
    """Opens an attempt's stdout and stderr, and delivers what the successful one wrote."""

    def __init__(self, run: Run, spool: Spool) -> None:
        self.run, self.spool = run, spool
        self.files: dict[str, int] = {}  # the attempt's files in the spool, by role
        self.paths: dict[str, str] = {}  # and their names, unless they are only in memory

    def plans(self) -> Iterator[tuple[int, str, tuple[str, ...]]]:
        """Return stdout and stderr as descriptor, role and plan."""
        return zip((1, 2), OUTPUT_ROLES, (self.run.stdout, self.run.stderr), strict=True)

    def open(self, first: bool, is_piped: bool) -> dict[int, int]:
        """Return new descriptors to put in the place of 1 and 2. A first attempt needs none."""
        run, streams = self.run, dict[int, int]()
        if first and not run.silent:
            return streams
        self.drop(*OUTPUT_ROLES, "rest")
        for fd, role, plan in self.plans():
            one_mail = not (first or is_piped) and plan == run.stdout == ("keep",)
            if 1 in streams and (plan[0] == "stdout" or one_mail):
                streams[2] = os.dup(streams[1])
            elif first and plan[0] not in SHOWN:
                continue
            elif plan[0] == "scheduler" and not run.silent:
                streams |= self.scheduler_stream(fd, int(plan[1]))
            elif plan[0] == "null":
                streams[fd] = os.open(os.devnull, os.O_WRONLY)
            elif plan[0] == "append":
                with ignoring(OSError):  # then it is kept, like other output with nowhere to go
                    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
                    streams[fd] = os.open(plan[1], flags, 0o666)
                    os.set_blocking(streams[fd], True)
            if fd not in streams:
                self.files[role], self.paths[role] = scratch_file(self.spool, role, run.tag())
                streams[fd] = os.dup(self.files[role])
        return streams

    def scheduler_stream(self, fd: int, number: int) -> dict[int, int]:
        """Return {fd: a copy of one of the scheduler's descriptors}, or nothing if it has gone."""
        if not self.run.scheduler:
            return {}
        copy = call_scheduler(self.run, {"stream": number})
        if copy >= 0:
            return {fd: copy}
        note = current_note(self.run.scheduler)
        if note.pid == 1 and note.boot == this_boot():
            sleep(GRACE / 2)  # our container is being killed, which can take a busy kernel a moment
        return {}

    def open_for_tail(self, is_piped: bool) -> dict[int, int]:
        """Return the descriptors for the rest of a line. Its input may be the job's output."""
        self.drop("rest")
        self.files["rest"], self.paths["rest"] = scratch_file(self.spool, "rest", self.run.tag())
        has_input = is_piped and self.run.stdout == ("keep",) and "output" in self.files
        path = f"/proc/self/fd/{self.files['output']}" if has_input else os.devnull
        streams = {0: os.open(path, os.O_RDONLY)}
        for fd in (1, 2):
            streams |= self.scheduler_stream(fd, fd) or {fd: os.dup(self.files["rest"])}
        return streams

    def divert(self, text: str, since: float) -> str:
        """Return shell text changed to spare its result's `>` file, if that is newer than since.

        The shell decides, as only it can expand the name. It writes to a file in the spool instead,
        or else removes that one.
        """
        redirects = replacing_redirects(text)
        if not redirects:  # a file that the job has diverted must outlast the rest of its line
            return text
        self.drop("diverted")
        if len(redirects) > 1 or since == FOREVER:  # several files may belong together
            return text
        redirect, may_be_read = redirects[0]
        if may_be_read:
            return text
        fd, path = self.spool.new_file("diverted", self.run.tag())
        self.files["diverted"], self.paths["diverted"] = fd, path
        os.utime(fd, (since, since))
        choice = (
            f"f={text[redirect.span]}; k={quote(path)};"
            ' if [ -s "$f" ] && [ "$f" -nt "$k" ]; then f=$k; else command -p rm -f "$k"; fi;'
            ' printf %s "$f"'
        )
        return f'{text[: redirect.span.start]}"$({choice})"{text[redirect.span.stop :]}'

    def has_spared_file(self) -> bool:
        """Tell whether the last attempt is known to have left that `>` file alone."""
        fd = self.files.get("diverted")
        return fd is not None and is_linked(fd, self.paths["diverted"])

    def is_undelivered(self) -> bool:
        """Tell whether some output has had to stay out of its `>` file."""
        return any(role in self.files and plan[0] == "replace" for _, role, plan in self.plans())

    def load(self) -> None:
        """Open the files that an earlier owner's attempt wrote."""
        for path in self.spool.outputs(self.run.tag()):
            role = parse_name(os.path.basename(path))[1]
            with ignoring(Failure, OSError):
                self.files[role], self.paths[role] = open_own(path, os.O_RDONLY), path

    def drop(self, *roles: str) -> None:
        """Throw away the last attempt's output, or some of it."""
        for role in self.files.keys() & (roles or KEPT_ROLES):
            remove(self.paths.pop(role))
            os.close(self.files.pop(role))

    def close(self) -> None:
        """Close the files, and leave them in the spool."""
        while self.files:
            os.close(self.files.popitem()[1])

    def room(self) -> float:
        """Return how many more bytes the attempt may write: below 0 if it has taken too many."""
        room = FOREVER
        for fd in self.files.values():
            space = os.fstatvfs(fd)
            if space.f_blocks:  # else it is in memory
                reserve = min(RESERVE, space.f_blocks * space.f_frsize // 20)
                # A little is always allowed, as others may have filled the disk.
                little = 2 * KEPT_END - os.fstat(fd).st_size
                room = min(room, max(space.f_bavail * space.f_frsize - reserve, little))
        return room

    def is_cut_off(self) -> bool:
        """Tell whether the attempt has filled the spool, so that some output is missing."""
        return self.room() < 0 and any(not os.fstatvfs(fd).f_bavail for fd in self.files.values())

    def shorten(self) -> None:
        """Cut a failed attempt's output down to its beginning and its end."""
        for fd in self.files.values():
            with ignoring(OSError):
                size = os.fstat(fd).st_size
                if size > 2 * KEPT_END + 100:
                    mark = b"\n[noexcuses: %d bytes cut]\n" % (size - 2 * KEPT_END)
                    rest = mark + os.pread(fd, KEPT_END, size - KEPT_END)
                    os.ftruncate(fd, KEPT_END + len(rest))
                    os.pwrite(fd, rest, KEPT_END)

    def sync(self) -> None:
        """Make the attempt's output durable."""
        for fd in self.files.values():
            if os.fstat(fd).st_size:
                os.fsync(fd)

    def replay(self, first: bool) -> None:
        """Show what --silent held back: to the caller of a first attempt, or to a scheduler."""
        for fd, role, plan in self.plans():
            if role not in self.files or not (first or plan[0] == "scheduler"):
                continue
            copies = {} if first else self.scheduler_stream(fd, int(plan[1]))
            with ignoring(OSError):
                for target in [fd] if first else copies.values():
                    for piece in chunks(self.files[role]):
                        write_all(target, piece)
            close_all(copies.values())

    def deliver(self, again: bool) -> str:
        """Copy a successful retry's output over what the first attempt wrote to a `>` file.

        Return what has gone wrong, unless the file has been touched. Either way the output is kept.
        """
        problem = ""
        for fd, role, plan in self.plans():
            if role not in self.files:
                continue
            has_text = os.fstat(self.files[role]).st_size > 0
            if plan[0] == "replace":
                left_as = self.run.stamps[fd - 1] if self.run.stamps else ""
                is_touched = stamp(plan[1]) not in (left_as, "gone")
                try:
                    if self.replace(self.files[role], plan, left_as, again):
                        self.drop(role)
                except FileNotFoundError:  # it has been moved away, which is a touch
                    pass
                except OSError as error:
                    if has_text and not is_touched:
                        problem = f"{UNWRITTEN} to {plan[1]}: {error.strerror}"
            elif plan[0] == "append" and has_text and self.run.scheduler:  # no mail tells of it
                problem = f"{UNWRITTEN} to {plan[1]}, which could not be opened"
            elif plan[0] in SHOWN and self.run.silent:
                self.drop(role)
        return problem

    def replace(self, source: int, plan: tuple[str, ...], left_as: str, again: bool) -> bool:
        """Fill one file, and return True; unless its stamp is no longer left_as."""
        path, offset = plan[1], int(plan[2])
        flags = (os.O_RDWR if again else os.O_WRONLY) | os.O_NONBLOCK | os.O_NOCTTY
        is_new = self.run.adopted_from and not os.path.lexists(path)  # it was on the first host
        if is_new:
            flags |= os.O_CREAT | os.O_EXCL
        with auto_close(os.open(path, flags, 0o666)) as fd:
            if not is_new and stamp(path) != left_as:
                # That may be our own doing: a crash can have cut an earlier copy short.
                is_same_file = left_as.startswith(f"{os.fstat(fd).st_ino}:")
                if not (again and is_same_file and holds_beginning(fd, offset, source)):
                    return False
            os.ftruncate(fd, offset)
            os.lseek(fd, offset, os.SEEK_SET)
            write_durably(fd, chunks(source))
        with ignoring(OSError):  # the folder may be closed to us
            sync_folder(path)
        return True

    def kept(self) -> tuple[str, ...]:
        """Remove empty files, and name the others. They stay for `keep` from now."""
        for role in [role for role, fd in self.files.items() if not os.fstat(fd).st_size]:
            self.drop(role)
        paths = tuple(filter(None, map(self.paths.get, self.files)))
        for path in paths:
            with ignoring(OSError):
                os.utime(path)
        return paths

    def for_mail(self, is_piped: bool) -> Iterator[bytes]:
        """Read the kept output that was meant for people. Of the rest, say only where it is."""
        shown = []
        for role, fd in self.files.items():
            if reason := self.why_not_mailed(role, is_piped):
                place = f"kept in {self.paths[role]}" if self.paths[role] else "lost"
                yield os.fsencode(f"Output that was meant for {reason}. It is {place}.\n\n")
            else:
                shown.append(fd)
        yield from itertools.chain(*map(chunks, shown))

    def why_not_mailed(self, role: str, is_piped: bool) -> str:
        """Return what some kept output was meant for and why it isn't there, if it is data."""
        plan = {"output": self.run.stdout, "errors": self.run.stderr}.get(role, ("keep",))
        if role == "diverted":
            return "the line's `>` file has been held back, as a newer run has written that"
        if plan[0] == "append":
            return f"{plan[1]} has been held back, as that could not be opened"
        if plan[0] == "replace" and self.run.outcome != "succeeded":
            return f"{plan[1]} has been held back, as the job has failed"
        if plan[0] == "replace":
            return f"{plan[1]} has been held back, as that has changed or can't be written"
        if role == "output" and is_piped:
            return "a pipe has been held back, as the rest of the line has not finished"
        return ""


class LastErrors:
    """Learns the end of what one attempt writes to stderr, wherever that goes.

    A file is read back, if that is allowed. Otherwise the job gets a pipe of ours instead, and a
    child passes on what comes through it, for as long as anyone writes.
    """

    def __init__(self, streams: dict[int, int], is_shared: bool) -> None:
        """streams has the descriptors that replace the job's 1 and 2, and is changed to suit.

        is_shared says that other jobs write to the same stderr, so a file is not read back.
        """
        self.target = self.source = self.barrier = -1
        self.child: Child | None = None
        self.text, self.start, self.is_read_back = b"", 0, False
        # Until the child is there, our death would cost the job SIGPIPE. A brief job needs none.
        # But a container can be killed at any moment, so its log must get each line at once.
        self.child_due = Deadline(0 if is_shared else 0.02)
        stderr, stdout = streams.get(2, 2), streams.get(1, 1)
        is_closed = stderr == 2 and not os.get_inheritable(2)
        status = os.fstat(stderr)
        is_file = stat.S_ISREG(status.st_mode)
        if is_file and not is_shared and can_read_back(stderr):
            appends = fcntl.fcntl(stderr, fcntl.F_GETFL) & os.O_APPEND
            self.start = status.st_size if appends else os.lseek(stderr, 0, os.SEEK_CUR)
            self.target, self.is_read_back = os.dup(stderr), True
        elif not is_closed and (is_file or is_stream(stderr) or is_null(stderr)):
            self.target = os.dup(stderr)
            self.source, sink = os.pipe()
            if not is_null(stderr) and os.path.sameopenfile(stdout, stderr):  # keep their order
                streams[1] = os.dup(sink)
                if stdout != 1:
                    os.close(stdout)
            if stderr != 2:
                os.close(stderr)
            streams[2] = sink

    def wanted(self) -> list[int]:
        """List the descriptors to wait for."""
        return [self.source] if self.source >= 0 else []

    def next_look(self) -> float:
        """Return the seconds until service() is due, whether or not the job writes."""
        return self.child_due.left() if self.source >= 0 else FOREVER

    def service(self) -> None:
        """Start the child if it is due or the job has written; close a pipe that stays empty."""
        if self.source >= 0 and (self.child_due.has_passed() or poll_fds([self.source], 0)):
            self.child_due.reset(1)  # in case the fork fails
            self.hand_over()

    def hand_over(self) -> None:
        """Leave the pipe to a child, unless it is empty for good."""
        if not is_finished(self.source) or self.waiting():
            try:
                barrier, self.barrier = os.pipe()
                with auto_close(barrier):
                    self.child = Child(lambda reply: self.relay(barrier, reply), "up")
            except OSError:  # then we pass on what has come
                self.close("barrier")
                with ignoring(OSError):
                    write_all(self.target, self.read(self.waiting()))
                return
        self.close("source")

    def waiting(self) -> int:
        """Count the bytes in the pipe. Asking poll first spares a quiet job an import."""
        poller = select.poll()
        poller.register(self.source, select.POLLIN)
        has_data = any(events & select.POLLIN for _, events in poller.poll(0))
        return unread(self.source) if has_data else 0

    def read(self, size: int) -> bytes:
        """Read from the pipe, and remember the end."""
        data = os.read(self.source, size) if size else b""
        self.text = (self.text + data[-KEPT_ERROR:])[-KEPT_ERROR:]
        return data

    def relay(self, barrier: int, reply: int) -> None:
        """Be the child. When barrier closes: reply with the text, pass all on, and hang up.

        TERM ends it only if its reader has stalled, or a job that cleans up would get SIGPIPE.
        """
        drop_inherited(self.source, self.target, barrier, reply, blocked=[signal.SIGTERM])
        set_title("noexcuses: stderr")
        pending, is_open = b"", True
        while is_open or pending or barrier >= 0:
            reading = [self.source] if is_open and not pending else []
            reading += [barrier] if barrier >= 0 else []
            writing = [self.target] if pending else []
            ready = poll_fds(reading, GRACE / 2 if writing else FOREVER, writing)
            if not ready and signal.SIGTERM in signal.sigpending():
                return
            if self.source in ready:
                pending = self.read(CHUNK)
                is_open = bool(pending)
            if barrier in ready:
                barrier = -1
                pending += self.read(self.waiting()) if is_open else b""
                with ignoring(BrokenPipeError):
                    os.write(reply, b"." + self.text)
            try:
                if self.target in ready:  # a pipe takes this much without blocking
                    pending = pending[os.write(self.target, pending[: select.PIPE_BUF]) :]
            except BlockingIOError:
                pass
            except OSError:  # its reader has gone, which the job must feel too
                self.close("source")
                pending, is_open = b"", False
            if barrier < 0 and not pending and reply >= 0:
                os.close(reply)
                reply = -1

    def finish(self) -> bytes:
        """Return the text, once all that the job has written has been passed on."""
        with ignoring(OSError):
            if self.source >= 0:
                self.hand_over()
            self.close("barrier")
            if self.child and poll_fds([self.child.fd], GRACE):
                self.text = os.read(self.child.fd, 2 * KEPT_ERROR)[1:]
                is_finished(self.child.fd, GRACE)
            elif self.is_read_back:
                self.text = self.read_back()
        self.close("source", "target")
        if self.child:
            self.child.close()
            self.child.leave(0.2)
        return self.text

    def read_back(self) -> bytes:
        """Return what the job has added to a file. Cron's is open for reading, but root's alone."""
        if fcntl.fcntl(self.target, fcntl.F_GETFL) & os.O_RDWR:
            return end_of(self.target, self.start)
        return read_end(f"/proc/self/fd/{self.target}", self.start)

    def close(self, *names: str) -> None:
        """Close some of our descriptors."""
        for name in names:
            if getattr(self, name) >= 0:
                os.close(getattr(self, name))
            setattr(self, name, -1)


def can_read_back(fd: int) -> bool:
    """Tell whether we may read the file that a descriptor writes to."""
    is_open_for_it = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR
    return bool(is_open_for_it) or os.access(f"/proc/self/fd/{fd}", os.R_OK)


def end_of(fd: int, start: float) -> bytes:
    """Return the last KEPT_ERROR bytes of an open plain file, from the offset start on."""
    return os.pread(fd, KEPT_ERROR, int(max(start, os.fstat(fd).st_size - KEPT_ERROR)))


def read_end(path: str, start: float = 0) -> bytes:
    """Open a plain file, and return end_of() it."""
    with auto_close(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)) as fd:
        return end_of(fd, start)


class ErrorFiles:
    """The files to which a job's own shell text sends stderr, as they were before an attempt."""

    def __init__(self, run: Run) -> None:
        files = written_files(shell_text_in(run.args), run.environment(), run.folder())
        self.before = [(path, stamp(path), appends) for path, appends, errors in files if errors]

    def added(self) -> bytes:
        """Return the end of what the attempt has written to the last one that it has changed."""
        for path, before, appends in reversed(self.before):
            with ignoring(OSError):
                if os.path.isfile(path) and stamp(path) != before:
                    is_extended = appends and before.startswith(f"{os.stat(path).st_ino}:")
                    return read_end(path, int(before.split(":")[1]) if is_extended else 0)
        return b""


# ==================================================================================================
# Turns
#
# Which run may make an attempt now, on one host: by a Ticket or a FileLock. is_crowd() says whether
# runs are too many, and must wait in the backlog that a QueueFile names.
# ==================================================================================================


class Turn:
    """The right to make an attempt, which only one run has at a time: a Ticket or a Lease.

    Its times are on the monotonic clock.
    """

    renew_at = FOREVER  # when renew() is next due

    def acquire(self) -> bool:
        """Take the turn if it is free, without waiting. Return whether we have it."""
        raise NotImplementedError

    def is_free(self) -> bool:
        """Tell whether acquire() would work, if that is cheap to see at every wake-up."""
        return False

    def is_busy(self) -> bool:
        """Tell whether a live run is known to have the turn that acquire() didn't get."""
        return True

    def busy_for(self) -> float:
        """Return the seconds for which another run is known to have had the turn."""
        return 0

    def next_look(self) -> Deadline:
        """Return when acquire() is worth trying again in any case."""
        raise NotImplementedError

    def assign(self, process: ProcessId) -> None:
        """Name the process that uses the turn."""

    def streams(self) -> dict[int, int]:
        """Return the descriptors that a job which uses the turn inherits, as for execute()."""
        return {}

    def renew(self) -> None:
        """Keep the turn, if it can run out."""

    def is_lost(self) -> bool:
        """Tell whether we have had the turn, and must no longer count on it."""
        return False

    def last_moment(self) -> float:
        """Return when a job that uses the turn must be dead, unless it is renewed."""
        return FOREVER

    def release(self) -> None:
        """Give up the turn, or the wait for it."""
        raise NotImplementedError


class TicketPlace(Record):
    """What a ticket's file says."""

    number: int = 0  # 0 while its waiter is choosing one
    path: str = ""
    process: ProcessId = ProcessId(0, 0, "")  # the waiter, or later its job

    def order(self) -> tuple[int, str]:
        """Return the key by which the queue is sorted. Two waiters can choose one number."""
        return self.number, os.path.basename(self.path)


class Ticket(Turn):
    """A place in the queue for a named lock, among this user's runs on this host.

    flock alone doesn't keep the order of arrival, so this is Lamport's bakery. Each waiter has a
    file that it keeps locked. The file is empty while the waiter chooses a number above all others,
    and then holds that number; the lowest live number has the turn.
    """

    def __init__(self, spool: Spool, *name: str) -> None:
        self.spool, self.name = spool, digest(*name)
        self.ahead = ""  # the path of the ticket just before ours
        while True:
            self.fd, path = spool.new_file("lock", self.name)
            fcntl.flock(self.fd, fcntl.LOCK_EX)
            if is_linked(self.fd, path):  # else another waiter took it for a dead one's
                break
            os.close(self.fd)
        self.place = TicketPlace(path=path)
        self.holder = self.place.process  # the first in the queue, when we last read all of it
        try:
            self.place.number = 1 + max((other.number for other in self.others()), default=0)
            self.write(Process(os.getpid()).id())
        except OSError:
            self.release()
            raise

    def write(self, process: ProcessId) -> None:
        """Put our number and a process into the file."""
        os.pwrite(self.fd, f"{self.place.number} {process.encode()}".ljust(100).encode(), 0)

    @staticmethod
    def clear_dead(spool: Spool, *name: str) -> None:
        """Remove the dead tickets of a queue, which perhaps nobody will join again."""
        with ignoring(OSError):
            for path in spool.files("lock", digest(*name)):
                Ticket.read(path)

    @staticmethod
    def read(path: str) -> TicketPlace | None:
        """Return another ticket's place, or clear the ticket away if it is dead.

        An attempt that has outlived its owner still has the turn.
        """
        gone = (Failure, FileNotFoundError, PermissionError, ValueError)  # or it never was a ticket
        with ignoring(*gone), auto_close(open_own(path, os.O_RDONLY)) as fd:
            is_ownerless = try_lock(fd, fcntl.LOCK_SH)
            number, _, process = os.pread(fd, 100, 0).decode().strip().partition(" ")
            place = TicketPlace(number=int(number or 0), path=path)
            if len(process.split()) == 3:
                place.process = ProcessId.decode(process)
            if not is_ownerless or place.process.is_alive():
                return place
            remove(path)
        return None

    def others(self) -> list[TicketPlace]:
        """List the other live tickets, in their order."""
        paths, ours = self.spool.files("lock", self.name), self.place.path
        if ours not in paths and os.path.lexists(ours):
            raise OSError(errno.EIO, "the queue for its lock can't be listed")
        places = (self.read(path) for path in paths if path != ours)
        return sorted(filter(None, places), key=TicketPlace.order)

    def acquire(self) -> bool:
        # While the one just ahead lives, only that one is read.
        previous = self.read(self.ahead) if self.ahead else None
        if previous and previous.order() < self.place.order():
            return False
        queue: list[TicketPlace] = []

        def all_have_chosen() -> bool:
            queue[:] = self.others()
            return all(place.number for place in queue)

        poll_until(all_have_chosen, 1)  # a newcomer chooses its number in an instant
        ahead = [place for place in queue if place.order() < self.place.order()]
        self.ahead = ahead[-1].path if ahead else ""
        self.holder = (ahead[0] if ahead else self.place).process
        # A job that has the turn may call noexcuses, and would then wait for us for ever.
        return not ahead or is_our_caller(ahead[0].process)

    is_free = acquire

    def busy_for(self) -> float:
        return time.time() - instant_of(self.holder.born) if self.holder.is_alive() else 0

    def next_look(self) -> Deadline:
        return Deadline(1)  # a waiter that dies wakes nobody

    def assign(self, process: ProcessId) -> None:
        with ignoring(OSError):
            self.write(process)

    def release(self) -> None:
        remove(self.place.path)
        os.close(self.fd)
        with ignoring(OSError):
            for place in self.others()[:1]:
                place.process.send(signal.SIGCHLD)  # it wakes a waiter, and can harm no process


class FileLock(Turn):
    """The lock that flock(1) takes. As there, it lasts while any process of the job has it open."""

    def __init__(self, path: str) -> None:
        flags = os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK
        if os.access(path, os.W_OK) and os.path.isfile(path):
            flags |= os.O_RDWR  # on NFS, only a writer can lock
        self.fd = os.open(path, flags if os.path.isdir(path) else flags | os.O_CREAT, 0o666)
        self.intervals = growing_intervals(1)

    def acquire(self) -> bool:
        return try_lock(self.fd, fcntl.LOCK_EX)

    def next_look(self) -> Deadline:
        return Deadline(next(self.intervals))

    def streams(self) -> dict[int, int]:
        return {self.fd: os.dup(self.fd)}

    def release(self) -> None:
        os.close(self.fd)


MOST_DAEMONS = 5  # how many runs of a job may have daemons of their own


class QueueFile:
    """The file through which a backlog's daemon is found: it is locked, and names that process.

    Its first byte is a request to the daemon.
    """

    # Each includes those before it: none; runs have failed; runs have had no attempt; -x all.
    REQUESTS = NOTHING, NEW_RUNS, TRY_NEW, TRY_ALL = b" ", b"+", b"1", b"!"

    def __init__(self, spool: Spool, run: Run, key: str, make: bool = False) -> None:
        places = (spool.index.place(folder, run, make) for folder in spool.folders)
        self.place = next(filter(None, places), "")
        self.path = self.place and f"{self.place}/queue.{key}"
        self.fd = -1  # while we are its daemon

    def mutex(self) -> auto_close:
        """Keep others, during a block, from queueing a run and from leaving the backlog."""
        fd = os.open(self.place, os.O_RDONLY)
        poll_until(lambda: try_lock(fd, fcntl.LOCK_EX), 10)  # failing that, a sweep revives it
        return auto_close(fd)

    def is_served(self) -> bool:
        """Tell whether it has a daemon."""
        with ignoring(OSError), auto_close(os.open(self.path, os.O_RDONLY)) as fd:
            return is_locked(fd)
        return False

    def lock(self) -> bool:
        """Become its daemon, and return True; unless it has one. Call this in mutex()."""
        fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        make_private(fd)
        if take_lock(fd):
            self.fd = fd
        else:
            os.close(fd)
        return self.fd >= 0

    def sign(self) -> None:
        """Put this process into the file."""
        with ignoring(OSError):
            os.pwrite(self.fd, f" {Process(os.getpid()).id().encode()}".ljust(60).encode(), 1)

    def release(self) -> None:
        """Stop being its daemon. Call this in mutex()."""
        remove(self.path)
        os.close(self.fd)
        self.fd = -1

    def request(self) -> bytes:
        """Return the present request, or b"" if none could be written. Call this as its daemon."""
        with ignoring(OSError):
            return os.pread(self.fd, 1, 0).strip(b"\0")
        return b""

    def swap_request(self, old: bytes, new: bytes) -> bool:
        """Replace the request if it is one of old, and return whether it was."""
        with ignoring(OSError), auto_close(os.open(self.path, os.O_RDWR)) as fd:
            if os.pread(fd, 1, 0).strip(b"\0") in old:
                return bool(os.pwrite(fd, new, 0))
        return False

    def wake(self, number: int = signal.SIGHUP) -> None:
        """Tell its daemon to try now; or with SIGCHLD, only to look at its runs."""
        with (
            ignoring(Failure, OSError, ValueError),
            auto_close(os.open(self.path, os.O_RDONLY)) as fd,
        ):
            ProcessId.decode(os.pread(fd, 60, 1).decode()).send(number)


def is_crowd(items: Iterable[IndexItem]) -> bool:
    """Tell whether some runs of one job are too many for a daemon each."""
    return len({item.start for item in items}) > MOST_DAEMONS


# ==================================================================================================
# Fleets
#
# A Lease is a run's turn among several hosts. It is a record in a Store, which is Redis or Consul.
# ==================================================================================================

STORE_TIME = 5  # seconds for one exchange with the store
STORE_VARIABLES = ("CONSUL_HTTP_TOKEN", "CONSUL_CACERT", "SSL_CERT_FILE", "SSL_CERT_DIR")
RECORD_MAGIC = "noexcuses 1 "


def decode_record(key: str, text: str) -> FleetRecord:
    """Read a record. A missing one has no state."""
    with ignoring(ValueError):
        record = FLEET_CODEC.unpack(FleetRecord(), text)
        known = record.stage in ("running", "waiting", *FINISHED)
        if not text or (known and text.startswith(RECORD_MAGIC)):
            return record
    raise Failure(f"the record {quote(key)} is garbled; correct or delete it")


class Store:
    """Where a fleet's records are kept."""

    def read(self, key: str) -> tuple[str, Any]:
        """Return a record, or nothing, and the version that swap() needs."""
        raise NotImplementedError

    def swap(self, key: str, version: Any, text: str, life: int) -> bool:
        """Replace a record if it is still that version. It is to last for life seconds."""
        raise NotImplementedError

    def probe(self, key: str) -> None:
        """Write and remove a record, to see that runs could."""
        raise NotImplementedError

    def inspect(self) -> tuple[str, str]:
        """Return how this store could lose a record, and what can't be seen of that."""
        return "", ""


class RedisStore(Store):
    """Records in Redis."""

    SWAP = """
        if (redis.call('get', KEYS[1]) or '') ~= ARGV[1] then return 0 end
        redis.call('set', KEYS[1], ARGV[2])
        redis.call('expire', KEYS[1], ARGV[3])
        return 1
    """

    def __init__(self, url: str) -> None:
        import redis

        self.client: Any = redis.Redis.from_url(url)

    def read(self, key: str) -> tuple[str, Any]:
        value = self.client.get(os.fsencode(key))
        return "?" if value == b"" else os.fsdecode(value or b""), value or b""

    def swap(self, key: str, version: Any, text: str, life: int) -> bool:
        args = (os.fsencode(key), version, os.fsencode(text), life)
        return bool(self.client.eval(self.SWAP, 1, *args))

    def probe(self, key: str) -> None:
        if self.info().get("cluster_enabled"):
            raise Failure("it is a node of a Redis Cluster; use a Redis of its own")
        self.swap(key, self.read(key)[1], "probe", life=0)

    def info(self) -> dict[str, Any]:
        """Return what INFO shows, if it is allowed."""
        from redis import ResponseError

        with ignoring(ResponseError):
            return dict(self.client.info())
        return {}

    def inspect(self) -> tuple[str, str]:
        from redis import ResponseError

        found, info = {}, self.info()
        if "aof_enabled" in info:
            found["appendonly"] = "yes" if info["aof_enabled"] else "no"
        if "maxmemory_policy" in info:
            found["maxmemory"] = str(info.get("maxmemory"))
            found["maxmemory-policy"] = info["maxmemory_policy"]
        with ignoring(ResponseError):  # a managed Redis refuses CONFIG
            found |= self.client.config_get("append*") | self.client.config_get("maxmemory*")
        wanted = {"appendonly": "yes", "appendfsync": "always"}
        if found.get("maxmemory") != "0":
            wanted["maxmemory-policy"] = "noeviction"
        wrong, unseen = [], []
        for name, value in wanted.items():
            if name not in found:
                unseen.append(f"`{name} {value}`")
            elif found[name] != value:
                wrong.append(f"`{name} {value}`")
        problem = f"this Redis can forget that a run is done; set {' and '.join(wrong)}"
        doubt = f"this Redis refuses CONFIG, so can't see whether it has {' and '.join(unseen)}"
        return problem if wrong else "", doubt if unseen else ""


class ConsulStore(Store):
    """Records in Consul's key-value store."""

    def __init__(self, url: str) -> None:
        import ssl
        from urllib.parse import parse_qsl, unquote, urlsplit

        import consul

        parts, system = urlsplit(url), ssl.get_default_verify_paths()
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        if options.keys() - {"dc"}:
            raise Failure("its URL has an option other than ?dc=")
        # The library would let the variable win, even if it is empty.
        variable = os.environ.pop("CONSUL_HTTP_TOKEN", "")
        named = map(os.environ.get, ("CONSUL_CACERT", "SSL_CERT_FILE", "SSL_CERT_DIR"))
        authorities = next(filter(None, (*named, system.cafile, system.capath)), True)
        self.kv: Any = consul.Consul(
            host=f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname,
            port=parts.port or 8500,
            token=unquote(parts.password or parts.username or "") or variable or None,
            scheme="https" if parts.scheme == "consuls" else "http",
            consistency="consistent",
            dc=options.get("dc") or None,
            verify=authorities,
        ).kv

    @staticmethod
    def path(key: str) -> str:
        """Escape the parts of a key that HTTP would take for steps in a path."""
        steps = {"": "\\x", ".": "\\x2e", "..": "\\x2e\\x2e"}
        return "/".join(steps.get(part, part) for part in key.split("/"))

    def read(self, key: str) -> tuple[str, Any]:
        _, item = self.kv.get(self.path(key))
        return (os.fsdecode(item["Value"] or b"?"), item["ModifyIndex"]) if item else ("", 0)

    def swap(self, key: str, version: Any, text: str, life: int) -> bool:
        swapped = bool(self.kv.put(self.path(key), os.fsencode(text), cas=version))
        if swapped and decode_record(key, text).stage in FINISHED:
            with ignoring(Exception):  # housekeeping must not make a success look unreported
                self.prune(self.path(key).rpartition("/")[0])
        return swapped

    def probe(self, key: str) -> None:
        self.kv.put(self.path(key), b"probe", cas=0)
        self.kv.delete(self.path(key))

    def prune(self, job: str) -> None:
        """Delete a few of a job's old records, since Consul's keys don't expire."""
        now = time.time()
        keys = self.kv.get(f"{job}/", keys=True)[1] or []
        old = [key for key in keys if key < f"{job}/{utc_minute(now - RECORD_LIFE)}"]
        for key in {*old[:3], *old[-5:]}:
            with ignoring(Failure):
                text, version = self.read(key)
                record = decode_record(key, text)
                if 0 < record.ended < now - RECORD_LIFE or 0 < record.expires < now:
                    self.kv.delete(key, cas=version)


def utc_minute(instant: float) -> str:
    """Write a minute as keys carry it. A run of @every may have seconds too."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(instant)).replace(":00Z", "Z")


def fleet_key(config: Config, user: str, *parts: str) -> str:
    """Name a record."""
    return config.fleetprefix.lstrip("/") + "/".join(map(escape, (user, *parts)))


def run_key(config: Config, user: str, run: Run) -> str:
    """Name the record of one scheduled run."""
    import hashlib

    # A run of the first release, which recorded no user, keeps the key that it was saved with.
    folder = run.folder() if run.user else run.cwd
    job = hashlib.sha256(os.fsencode("\0".join((folder, *run.args)))).hexdigest()[:32]
    return fleet_key(config, user, run.once_name or job, utc_minute(run.scheduled))


def ask_store(config: Config, env: dict[str, str], work: Callable[[Store], T], timeout: float) -> T:
    """Do work with the store, on a connection of its own, under a hard deadline."""
    from urllib.parse import unquote

    def connect() -> T:
        os.environ.clear()
        os.environ.update(credentials)
        return work(RedisStore(config.fleet) if extra == "redis" else ConsulStore(config.fleet))

    if not config.fleet:
        raise Failure("--once needs the `fleet` setting")
    scheme, _, rest = config.fleet.partition("://")
    extra = "redis" if scheme.startswith("redis") else "consul"
    try:
        __import__(extra)  # once, here, rather than in each helper
    except ImportError:
        raise Failure(f"--once needs noexcuses to be installed with its [{extra}] extra") from None
    credentials = {name: env[name] for name in STORE_VARIABLES if name in env}
    try:
        return call_in_child(connect, timeout)
    except (Failure, OSError) as error:
        login, _, address = rest.rpartition("@")
        address, _, query = address.partition("?")
        secrets = [login.partition(":")[2] or login, env.get("CONSUL_HTTP_TOKEN", "").strip()]
        secrets += [item.partition("=")[2] for item in query.split("&") if "password" in item]
        message = explain(error)
        if any(char in login for char in "/?#[]"):  # the message would quote a piece of it
            message = "write / ? # [ and ] in the password as %2F %3F %23 %5B and %5D"
        for secret in filter(None, [*secrets, *map(unquote, secrets)]):
            message = message.replace(secret, "***")
        raise Failure(f"the store {scheme}://{address}: {message}") from None


class Lease(Turn):
    """One host's view of one record in the store, and its turn on that record."""

    def __init__(self, config: Config, run: Run, key: str) -> None:
        self.config, self.run, self.key = config, run, key
        self.me = f"{this_machine()}:{run.id}"
        self.record, self.text = FleetRecord(), ""
        self.seen_at = 0.0  # since when we have seen that text unchanged
        self.versions_seen = 0
        self.made_at = time.monotonic()
        self.renewed = 0.0  # when we asked for the last renewal; the answer may be much later
        self.is_ours = self.was_ours = False
        self.retry_delay: float | None = None  # after a failure: how long all hosts must wait
        self.intervals = growing_intervals(min(self.interval(), 5))

    def interval(self) -> float:
        """Return the seconds between two looks at the record."""
        delay = max(self.run.delay, self.run.mindelay, 1)
        return max(0.1, min(self.config.lease / 6, delay / 2))

    def change(
        self, decide: Callable[[FleetRecord, str], bool], timeout: float = STORE_TIME
    ) -> None:
        """Read the record, and write it back if decide() changes it and returns True."""

        def exchange(store: Store) -> str:
            while True:
                text, version = store.read(self.key)
                record = decode_record(self.key, text)
                if record.stage in FINISHED or not decide(record, text):
                    return text
                record.serial += 1
                record.expires = int(time.time()) + record.life()
                text = RECORD_MAGIC + FLEET_CODEC.pack(record)
                if store.swap(self.key, version, text, record.life()):
                    return text

        try:
            text = ask_store(self.config, self.run.environment(), exchange, timeout)
        except Failure:
            self.text = ""  # the holder may have been unable to renew, too: count afresh
            raise
        if text != self.text:
            self.seen_at = time.monotonic()
            self.versions_seen += 1
        self.record, self.text = decode_record(self.key, text), text

    def names_us(self, record: FleetRecord) -> bool:
        """Tell whether a record says that the turn is ours."""
        return record.stage == "running" and record.holder == self.me

    def free_at(self) -> float:
        """Return the moment from which the record, if it stays unchanged, may be taken."""
        free_at = self.seen_at + self.record.hold_time
        # Hosts that have failed give way to the others, or the job might never leave a broken host.
        if self.record.stage == "waiting" and self.me in self.record.tried:
            free_at += 3 * self.interval()
        return free_at

    def acquire(self, due: bool = True, eager: bool = True, create: bool = True) -> bool:
        """Read the record, and take it if we are due and it is free. eager skips a retry delay."""

        def decide(record: FleetRecord, text: str) -> bool:
            skips_delay = eager and record.stage == "waiting"
            is_free = text == stale or skips_delay or self.names_us(record)
            if not due or not (is_free if text else create):
                return False
            record.stage, record.holder = "running", self.me
            record.hold_time = float(self.config.lease)
            if self.me in record.tried:  # a new round
                record.tried = ()
            return True

        asked = time.monotonic()
        stale = self.text if asked >= self.free_at() else ""
        self.change(decide)
        is_prompt = time.monotonic() < asked + self.config.lease / 3
        self.is_ours = self.was_ours = due and is_prompt and self.names_us(self.record)
        if self.is_ours:
            self.renewed, self.renew_at = asked, asked + self.config.lease / 6
            self.retry_delay = None
        return self.is_ours

    def is_busy(self) -> bool:
        return self.versions_seen > 1  # one look can't tell a live holder from a dead one

    def busy_for(self) -> float:
        return time.monotonic() - self.made_at

    def next_look(self) -> Deadline:
        return Deadline(next(self.intervals))

    def renew(self) -> None:
        """Renew it if that is due. It is lost to another host, or after two thirds of its time."""
        asked, lease = time.monotonic(), self.config.lease
        if self.is_ours and self.renew_at <= asked < self.give_up_at():
            self.renew_at = min(asked + lease / 6, self.give_up_at())
            timeout = min(STORE_TIME, lease / 3, self.give_up_at() - asked)
            with ignoring(Failure):
                self.change(lambda record, _: self.names_us(record), timeout)
                self.is_ours, self.renewed = self.names_us(self.record), asked
        if not self.is_ours or time.monotonic() >= self.give_up_at():
            self.is_ours, self.renew_at = False, FOREVER

    def give_up_at(self) -> float:
        """Return when a host that couldn't renew must begin to end its job."""
        return self.renewed + self.config.lease * 2 / 3

    def last_moment(self) -> float:
        return self.renewed + self.config.lease * 0.9  # a little before another host may start

    def is_lost(self) -> bool:
        return self.was_ours and not (self.is_ours and time.monotonic() < self.give_up_at())

    def release(self) -> None:
        """Let any host go next. If the store can't be told, the lease runs out."""

        def decide(record: FleetRecord, _: str) -> bool:
            if not self.names_us(record):
                return False
            record.stage, record.hold_time = "waiting", float(self.retry_delay or 0)
            if self.retry_delay is not None:
                record.attempts, record.failures = self.run.attempts, self.run.failures
                record.tried = (*record.tried[-99:], self.me)
            return True

        self.is_ours = self.was_ours = False
        if self.names_us(self.record):
            with ignoring(Failure):
                self.change(decide)

    def finish(self, stage: str, displace: bool = True) -> None:
        """End the run on all hosts; without displace, only if no other host is running it."""

        def decide(record: FleetRecord, _: str) -> bool:
            if not displace and record.stage == "running" and record.holder != self.me:
                return False
            record.stage, record.holder, record.ended = stage, self.me, int(time.time())
            return True

        self.is_ours = self.was_ours = False
        self.change(decide)


def run_lease(config: Config, run: Run) -> Lease:
    """Return the current user's view of a run's record."""
    return Lease(config, run, run_key(config, effective_user().pw_name, run))


# ==================================================================================================
# Job processes
#
# What a job inherits from its caller, and how a retry gets the same again. A JobProcess is one
# attempt's process, and a Watchdog ends it if its fleet's lease runs out.
# ==================================================================================================


LIMITS = ("CORE", "CPU", "FSIZE", "DATA", "STACK", "NOFILE", "AS", "NPROC", "MEMLOCK")

# Runs the text $1 with pipefail: in this shell, $0, or else in the bash $2, made to act like dash.
WITH_PIPEFAIL = """
(set -o pipefail) 2>/dev/null && exec "$0" -o pipefail -c "$1"
test -n "$2" && exec "$2" --norc +B -O xpg_echo -o pipefail -c "$1"
echo "noexcuses: without bash, a failure inside this pipeline can go unseen" >&2
exec "$0" -c "$1"
"""


def describe_process(run: Run) -> None:
    """Record what a child of this process would inherit."""
    run.umask = os.umask(0o077)
    os.umask(run.umask)
    run.nice = os.getpriority(os.PRIO_PROCESS, 0)
    limits = ((name, resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))) for name in LIMITS)
    run.limits = tuple(f"{name}:{soft}:{hard}" for name, (soft, hard) in limits)
    with ignoring(OSError):  # a folder that is already gone: retries fail rather than go elsewhere
        run.cwd = os.getcwd()
        run.folder_is_closed = not os.access(".", os.X_OK)
        pwd = run.environment().get("PWD", run.cwd)
        if pwd != run.cwd and os.path.isabs(pwd) and os.path.samefile(pwd, "."):
            run.pwd = pwd


def note_shell(run: Run) -> None:
    """Record the caller, if it is `sh -c TEXT` whose further steps may wait for our success."""
    parent = Process(os.getppid())
    text = parent.shell_text()
    shell = "".join(parent.arguments()[:1])
    if os.path.basename(shell) in SHELLS and any(mark in text for mark in ("|", "&&", "set ")):
        run.shell = (shell, text)
        originals = () if run.inherits else map("=".join, parent.environment().items())
        run.shell_env = tuple(set(originals) - set(run.env))


def note_callers(run: Run) -> None:
    """Record the shells above us, past the likes of sudo, whose text may have further steps."""
    rows = {}
    for caller in itertools.islice(ancestors(), 4):
        if caller.name not in (*SHELLS, *PREFIXES):
            break
        words = caller.arguments()
        flags = "".join(word for word in words[1:-1] if word[:1] == "-" and word[1:].isalpha())
        text = without_marks(words[-1]) if flags.endswith("c") and words[-2].endswith("c") else ""
        if any(operator in text for operator in ";&|\n"):
            options = "set -e; " if "e" in flags else ""
            rows[text] = f"{caller.pid} {caller.born} {options}{text}"
    run.callers = tuple(rows.values())


def tail_of(run: Run) -> Tail | None:
    """Return a run's tail, if it has one that can be reproduced."""
    if len(run.shell) != 2:
        return None
    form = Form(run.shell[1], run.environment())
    indexes = form.calls_of(run.args)
    return form.tails.get(indexes[0]) if len(indexes) == 1 else None


def is_piped(run: Run) -> bool:
    """Tell whether a run's stdout was meant for another program of its line."""
    tail = tail_of(run)
    return run.has_reader or bool(tail and tail.stages)


def stdout_has_reader() -> bool:
    """Tell whether our stdout is a pipe that another process has as its stdin."""
    for process in processes() if is_stream(1) else ():
        with ignoring(OSError):
            if os.path.samestat(os.stat(f"/proc/{process.pid}/fd/0"), os.fstat(1)):
                return stat.S_ISFIFO(os.fstat(1).st_mode)
    return False


def later_stages(count: int) -> list[Process]:
    """List so many stages that follow us in a pipeline, or none if they are not all there."""
    siblings = [process for process in processes() if process.parent == os.getppid()]
    readers = {process.open_files().get("0"): process for process in siblings}
    writer, found = Process(os.getpid()), []
    for _ in range(count):  # and no further, as the last one may write to what we read
        if not (reader := readers.pop(writer.open_files().get("1", ""), None)):
            return []
        found.append(reader)
        writer = reader
    return found


def drop_foreign_output(run: Run) -> None:
    """Empty our line's `>` file again. An older run may have filled it while we waited."""

    def has_older_writer() -> bool:  # as the gzip behind that run, which may not have ended yet
        older = (p for p in processes() if p.born < shell.born and p.pid not in callers)
        return any(process.open_files().get("1") == name for process in older)

    tail, shell, callers = tail_of(run), Process(os.getppid()), {p.pid for p in ancestors()}
    last = [Process(os.getpid()), *later_stages(tail.stages if tail else 0)][-1]
    path, name = f"/proc/{last.pid}/fd/1", last.open_files().get("1")
    with ignoring(OSError, ValueError):
        _, offset, _, flags, *_ = read_proc(f"{last.pid}/fdinfo/1").split()
        if os.path.isfile(path) and int(flags, 8) & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY:
            poll_until(lambda: not has_older_writer(), 2)
            if not int(offset):
                os.truncate(path, 0)


def break_pipeline(run: Run) -> None:
    """End the last stage of our pipeline, so that it fails and its && chain waits for the retry."""

    def find_stages() -> bool:
        found[:] = [process.id() for process in later_stages(stages)]
        return bool(found)

    tail, found = tail_of(run), list[ProcessId]()
    stages = tail.stages if tail and tail.has_chain else 0
    if stages and is_stream(1):
        poll_until(lambda: find_stages() and not unread(1), 2)
    if found:
        for number in (signal.SIGPIPE, signal.SIGTERM):  # a shell keeps quiet about the first
            found[-1].send(number)
            poll_until(lambda: not found[-1].is_alive(), 0.5)


def is_waiting_shell(process: Process, others: Iterable[Process]) -> bool:
    """Tell whether a process is a shell or a flock that only waits to pass a job's status on.

    Were it ended with that job, a job that finishes its work on TERM would seem to have failed.
    """
    children = [other for other in others if other.parent == process.pid]
    if not children:
        return False
    steps = Form(process.shell_text(), {}).steps if process.name in SHELLS else []
    if not steps:
        return process.name == "flock"
    *setup, job = steps
    is_set_up = all(step.name in (*INHERITED_SETUP, *SOURCES) for step in setup)
    has_output = any(step.command.inner for step in steps)
    is_at_job = is_set_up or is_past(setup, job, children)
    return is_at_job and bool(job.name) and not (job.operator or has_output)


def is_past(earlier: list[Step], step: Step, children: list[Process]) -> bool:
    """Tell whether a shell's child shows that it has got through an && chain to its last step.

    A name can mislead. Behind a ; that would let a step which we have cut short pass unnoticed.
    """
    is_chain = all(each.operator == "&&" for each in earlier)
    if not is_chain or step.name in names_in(earlier) or len(children) > 1:
        return False
    leading = children[0].arguments()[:3]  # a script follows its interpreter and an option
    return step.name in map(os.path.basename, leading)


def describe_restrictions(run: Run, user: pwd.struct_passwd) -> None:
    """Record the rights that we lack, and that a restart by root would give back to the job.

    What pid 1 lacks too is left out, as a deploy may mend a job by giving its container more.
    """
    if user.pw_uid:
        ours = {os.getegid(), *os.getgroups()}
        groups = os.getgrouplist(user.pw_name, user.pw_gid)
        run.dropped_groups = tuple(str(gid) for gid in groups if gid not in ours)
    own, first = Process(os.getpid()), Process(1)  # a hidden one counts as having all rights
    bounding, system_bounding = (int("".join(p.status("CapBnd")) or "-1", 16) for p in (own, first))
    dropped = system_bounding & ~bounding
    run.dropped_capabilities = tuple(str(bit) for bit in range(64) if dropped & 1 << bit)
    run.no_new_privileges = own.status("NoNewPrivs") == ["1"] != first.status("NoNewPrivs")
    run.securebits = max(linux_call("prctl", PR_GET_SECUREBITS, 0, 0, 0, 0), 0)


def drop_capabilities(run: Run) -> None:
    """Take out of our bounding set what the run's caller took out. Only root can."""
    for bit in range(64):
        if str(bit) in run.dropped_capabilities:
            linux_call("prctl", PR_CAPBSET_DROP, bit, 0, 0, 0)


def restore_restrictions(run: Run) -> None:
    """Restrict a child that is about to run one of the run's commands, and is wholly its user."""
    drop_capabilities(run)
    if run.securebits:
        linux_call("prctl", PR_SET_SECUREBITS, run.securebits, 0, 0, 0)
    if run.no_new_privileges:
        linux_call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def restore_process(run: Run) -> None:
    """Put back what was described. Only root can raise a priority or a hard limit."""
    restore_restrictions(run)
    os.umask(run.umask)
    with ignoring(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, run.nice)
    for name, soft, hard in (limit.split(":") for limit in run.limits):
        which = getattr(resource, f"RLIMIT_{name}")
        for ceiling in (resource.getrlimit(which)[1], int(hard)):
            with ignoring(ValueError, OSError):
                resource.setrlimit(which, (int(soft), ceiling))
    os.chdir("/" if run.folder_is_closed else run.folder())  # a job can't have used a closed one


def program_of(run: Run) -> str:
    """Name a run's program without any argument: that may be a password."""
    args = split_assignments(run.args)[1]
    return "sh" if is_shell_text(args) else printable(os.path.basename(args[0]))[:40]


def title_of(run: Run) -> str:
    """Name a run's owner for ps."""
    return f"noexcuses: {'-R' if isinstance(run, Claim) else program_of(run)} ({run.id})"


def ids_of_daemons() -> set[str]:
    """Return the ids in the titles of live owners. An unsaved run shows only there."""
    titles = ("".join(process.arguments()[:1]) for process in processes())
    return {title[-7:-1] for title in titles if title.startswith("noexcuses: ")}


def shell_command(text: str, env: dict[str, str]) -> list[str]:
    """Return the arguments that run text in the user's shell, with pipefail where that is right."""
    shell = env.get("SHELL", "")
    if os.path.basename(shell) not in SHELLS or not find_program(shell, ""):
        shell = "/bin/sh"
    if not needs_pipefail(text):
        return [shell, "-c", text]
    bash = find_program("bash", f"/bin:/usr/bin:{env.get('PATH', '')}")
    return [shell, "-c", WITH_PIPEFAIL, shell, text, bash]


def execute(
    command: Sequence[str], env: dict[str, str], streams: dict[int, int], gate: int = -1
) -> None:
    """Replace this process with a job or a line's shell. Nothing else starts either of them.

    streams has the descriptors to put in the place of others. With a gate, wait for a byte from it.
    """
    for fd, stream in streams.items():
        os.dup2(stream, fd)
    variables, args = split_assignments(command)
    env = env | variables
    program = find_program(args[0], env.get("PATH", os.defpath), "")
    if not program and is_shell_text(args):
        args = shell_command(args[0], env)
        program, args[0] = args[0], os.path.basename(args[0])
    if gate >= 0 and not os.read(gate, 1):  # the owner has died: start nothing
        return
    if not program and "/" not in args[0]:
        raise Failure("command not found")
    try:
        os.execve(program or args[0], list(args), env)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise Failure(error.strerror) from None
    with open(program, "rb") as file:
        if b"\0" in file.readline(80):
            raise Failure(os.strerror(errno.ENOEXEC))
    os.execve("/bin/sh", ["sh", program, *args[1:]], env)  # a script without #!


class JobProcess:
    """The process of one attempt. It waits at a gate until its pid has been recorded."""

    def __init__(
        self,
        args: Sequence[str],
        env: dict[str, str],
        streams: dict[int, int],
        prepare: Callable[[], None],
    ) -> None:
        """Fork it, and have it call prepare() and execute(). Here, streams are then closed."""

        def start() -> None:
            os.close(self.gate)
            try:
                prepare()
                execute(args, env, streams, gate)
            except (Failure, OSError, ValueError) as error:
                name = split_assignments(args)[1][0]
                message = f"cannot run {quote(name)[:500]}: {explain(error)[:500]}"
                os.write(report, os.fsencode(message))

        linux_call("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # its orphans stay findable
        ours, theirs = list[int](), list(streams.values())
        try:
            gate, self.gate = os.pipe()
            ours, theirs = [self.gate], [*theirs, gate]
            self.report, report = os.pipe()
            ours, theirs = [*ours, self.report], [*theirs, report]
            self.pid = fork(start)
        except OSError:
            close_all(ours)
            raise
        finally:
            close_all(theirs)
        self.id = Process(self.pid).id()
        self.status: int | None = None
        self.problem = ""  # why it could not be started

    def start(self) -> None:
        """Open the gate."""
        with auto_close(self.gate), ignoring(BrokenPipeError):
            os.write(self.gate, b"!")

    def ended(self, status: int) -> None:
        """Record the wait status, and the reason if the command could not be started."""
        with auto_close(self.report):
            self.problem = os.fsdecode(os.read(self.report, 4096))
        self.status = NOT_STARTED if self.problem else status

    def signal(self, number: int) -> None:
        """Signal it, and its group if it leads one. Until it is reaped, the pid is safe."""
        if self.status is None:
            with ignoring(OSError):
                os.kill(-self.pid if os.getpgid(self.pid) == self.pid else self.pid, number)


class Watchdog:
    """A child that kills a fleet job if its owner dies, or stops renewing the lease."""

    def __init__(self, job: ProcessId, deadline: float) -> None:
        def watch(source: int) -> None:
            drop_inherited(source)
            until = deadline
            family.spared.add(os.getpid())
            while poll_fds([source], until - time.monotonic()) and (news := os.read(source, 4096)):
                until = float(news.split()[-1])
                family.members()  # to know them before the owner, their reaper, may die
            family.send(signal.SIGKILL)
            family.end(grace=0)

        self.deadline, family = deadline, Family(job)
        self.child = Child(watch, "down")

    def extend(self, deadline: float) -> None:
        """Move the deadline, which is on the monotonic clock."""
        if deadline > self.deadline:
            self.deadline = deadline
            with ignoring(BrokenPipeError):
                os.write(self.child.fd, b"%f\n" % deadline)

    def dismiss(self) -> None:
        """Call it off."""
        self.child.kill()
        self.child.has_ended(wait=True)
        self.child.close()


# ==================================================================================================
# Records
#
# What a run's owner writes down and sends out. RunRecords has the order in which an ending becomes
# durable. end_run() takes those steps for a run that is not ours.
# ==================================================================================================

CANCEL_GRACE = 5
NOTIFIED = ("succeeded", "expired", "cancelled", "skipped", "superseded")
LARGEST_MAIL = MIB
FEW_MAILS = 3  # from a process that ends many runs in a row


def expand_variables(text: str, env: dict[str, str]) -> str:
    """Replace $NAME and ${NAME}, as cronie does in a mail address."""
    import re

    return re.sub(r"(?a)\$(\w+)|\$\{(\w+)\}", lambda found: env.get(found[1] or found[2], ""), text)


def mail(run: Run, user: str, subject: str, body: Iterable[bytes]) -> str:
    """Send mail as cron would have, and return what went wrong."""
    env = run.environment()
    to = expand_variables(env.get("MAILTO", user), env).strip()
    sendmail = find_program("sendmail", env.get("PATH", "") + ":/usr/sbin:/usr/lib")
    if not to or not sendmail:
        return ""
    headers = {
        "From": expand_variables(env.get("MAILFROM", ""), env) or user,
        "To": to,
        "Subject": f"Cron <{user}@{run.host}> {subject}"[:200],
        "Auto-Submitted": "auto-generated",
        "MIME-Version": "1.0",
        "Content-Type": env.get("CONTENT_TYPE") or "text/plain; charset=UTF-8",
        "Content-Transfer-Encoding": env.get("CONTENT_TRANSFER_ENCODING") or "8bit",
    }
    head = "".join(f"{name}: {printable(value)}\n" for name, value in headers.items())
    text = b"".join(itertools.islice(body, LARGEST_MAIL // CHUNK + 2))
    if len(text) > LARGEST_MAIL:
        notice = f"\n[cut at 1 MiB; see: noexcuses --output {run.id}]\n".encode()
        text = text[: LARGEST_MAIL - len(notice)] + notice
    message = os.fsencode(head) + b"\n" + text
    return call_in_child(
        lambda: run_helper([sendmail, "-i", "-t"], env, "/", message), HELPER_TIME + 1
    )


def failure_status(status: int) -> int:
    """Convert the wait status of a run that has not succeeded to a number from 1 to 255."""
    if status == NOT_STARTED:
        return 127
    if os.WIFSIGNALED(status):
        return 128 + os.WTERMSIG(status)
    return os.WEXITSTATUS(status) or 1


def notify(run: Run, event: str, error: bytes) -> str:
    """Run the notify command, and return what went wrong. Do this in a helper."""
    env = run.environment() | {
        "NOEXCUSES_EVENT": event,
        "NOEXCUSES_ID": run.id,
        "NOEXCUSES_ERROR": os.fsdecode(error.replace(b"\0", b"")),
        "NOEXCUSES_ATTEMPT": str(run.attempts),
        "NOEXCUSES_STATUS": "0" if event == "succeeded" else str(failure_status(run.status)),
        **time_variables(run.scheduled, run.scheduled_text),
        "NOEXCUSES_COMMAND": quote_all(run.args)[:30_000],
    }
    restore_restrictions(run)
    return run_helper(shell_command(run.notify, {}), env, run.folder())


def is_same_job(run: Run | Entry, other: Run) -> bool:
    """Tell whether two runs have one command and one folder, by either of its names."""
    same_name = (run.pwd or run.cwd) == other.folder()
    return run.args == other.args and (same_name or run.cwd == other.cwd)


def is_newer(run: Run | Entry, other: Run) -> bool:
    """Tell whether a run comes after another; within one minute, whether it started later."""
    return (run.scheduled, run.started) > (other.scheduled, other.started)


def saved_runs_of_job(run: Run, spool: Spool, most: int = MOST_RUNS) -> list[StateFile]:
    """List the other saved runs of a run's job, or at least the newest so many."""
    spool, args = spool.under(run.host), digest(*run.args)
    if spool.index.is_complete():
        ids = [item.id for item in spool.index.items(run) if item.args == args]
        states = spool.states_of(ids[-most:])
    else:
        states = [
            state for state in spool.states() if state.run.host == run.host and not state.perl
        ]
    return [state for state in states if state.run.id != run.id and is_same_job(state.run, run)]


def overtaken_at(run: Run, spool: Spool) -> float:
    """Return since when a run's `>` file may hold a newer run's success, or else FOREVER."""
    starts = [
        entry.written - entry.duration() - 0.02  # a file's clock lags by a tick
        for entry in spool.log.entries(run.scheduled, logged_command(run.args))
        if entry.event == "succeeded"
        and entry.written > run.wrote
        and is_same_job(entry, run)
        and is_newer(entry, run)
    ]
    return max(run.wrote, min(starts, default=FOREVER))


SYSLOG_CRON = 9 << 3  # the facility
SYSLOG_LEVELS = {  # err, warning and notice; any other ending is info
    **dict.fromkeys(("expired", "undelivered", "crashed"), 3),
    "failed": 4,
    **dict.fromkeys(("succeeded", "cancelled"), 5),
}


def send_syslog(run: Run, event: str) -> None:
    """Tell syslog of an event, unless that would mean a wait. syslog(3) can block."""
    import socket

    text = f"{event}: {program_of(run)}, run {run.id} of {run.scheduled_text}"
    text += f", attempt {run.attempts}" if run.attempts else ""
    text += f": {describe_status(run.status)}" if event == "failed" else ""
    priority = SYSLOG_CRON | SYSLOG_LEVELS.get(event, 6)
    message = os.fsencode(f"<{priority}>noexcuses[{os.getpid()}]: {text}")
    with ignoring(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.sendto(message, socket.MSG_DONTWAIT, "/dev/log")


class Outbox:
    """Keeps a backlog or a claim from mailing for each run: a few mails go out, then a summary."""

    def __init__(self) -> None:
        self.sent = 0
        self.rows: list[str] = []  # one for each mail that is withheld
        self.records: RunRecords | None = None  # of the last of those

    def send_summary(self) -> None:
        """Mail the list of what has been withheld, if anything has, and begin to count anew."""
        rows, self.rows, self.sent = self.rows, [], 0
        if rows and self.records:
            text = "These runs would each have sent a mail. Their output is kept in these files:"
            body = os.fsencode("\n".join((text, "", *rows, "")))
            self.records.mail(
                f"{len(rows)} more run(s): {quote_all(self.records.run.args)}", [body]
            )
        self.sent = 0


class RunRecords:
    """The records that a run's owner keeps: the state file, the log and the mirror.

    A success becomes durable in this order, so that a crash between two steps loses nothing:

    1. The attempt's files are synced, for at most a minute: Owner.sync_files(). Then its output is,
       and the outcome in the state file: record_success(). The job is never started again.
    2. A fleet's store is told: FleetRun.tell_fleet().
    3. If the line has a tail, that runs: TailRunner.finish(). Then the output is copied into its
       `>` file, unless the tail has had that done, and the log gets its entry: log_ending().
    4. Mail and the notify command go out: tell_ending().
    5. The mirror gets the entry and loses its copy, and last the state file goes: remove().

    RunFinisher takes steps 2 to 5, for other endings too. end_run() takes 3 to 5 for a run that
    has no owner, but reports a tail in place of running it.
    """

    def __init__(self, state: StateFile, account: Account) -> None:
        self.state, self.run, self.account = state, state.run, account
        self.spool, self.console = account.spool, account.spool.console
        self.output = Output(self.run, self.spool)
        self.outbox = Outbox()
        self.has_mailed = False  # about the run's end

    def entry(self, event: str, reason: str = "", output: tuple[str, ...] = ()) -> Entry:
        """Describe something that happens to the run now."""
        entry = entry_for(self.run, self.spool.user, event)
        entry.reason, entry.output = reason, output
        entry.machine, entry.boot = this_machine(), uptime_names(self.run.boot)[0]
        entry.mirrored = bool(self.account.config.mirror)
        is_timed = event == "succeeded" or (event == "failed" and self.run.attempts == 1)
        if is_timed and self.run.began > self.run.started + 1:
            entry.took = max(entry.written - self.run.began, 0.001)
        return entry

    def log(self, event: str, reason: str = "", output: tuple[str, ...] = ()) -> None:
        """Log an event other than the run's end."""
        self.append(self.entry(event, reason, output))
        self.tell_scheduler(event, reason)
        if self.account.config.syslog and event in SYSLOG_LEVELS:
            send_syslog(self.run, event)

    def append(self, *entries: Entry) -> bool:
        """Add to the log, and return whether that worked. An unsaved run must leave some trace."""
        is_logged = self.spool.log.append(*entries)
        if not (is_logged or self.state.is_saved()):
            self.spool.log.note_loss()
        return is_logged

    def tell_scheduler(self, event: str, reason: str = "") -> None:
        """Tell the run's scheduler of an event, if it has one."""
        run = self.run
        if not run.scheduler or event in ("recovered", "closed"):
            return
        facts: dict[str, Any] = {"event": event, "key": run.line, "launch": run.launch}
        facts |= {"id": run.id, "scheduled": run.scheduled_text, "message": reason or None}
        if not isinstance(run, Claim):
            facts["attempt"], facts["program"] = run.attempts, program_of(run)
        if event in ("succeeded", "failed", "unreached"):
            facts["status"] = run.status and failure_status(run.status)
            facts["duration"] = round(time.time() - run.began, 3) if run.began else None
        if event == "failed":
            delay = format_period(round(run.due - time.time()))
            plan = "stopped, and saved for a restart" if run.stopped else f"retry due in {delay}"
            facts["message"] = f"{reason}; {plan}" if reason else plan
        call_scheduler(run, facts)

    def sync_mirror(self, largest: int = SMALL_INPUT) -> str:
        """Catch the mirror up. Return the ending that another host has given the run, if any."""
        return self.account.catch_up_mirror(self.run, largest).get(self.run.id, "")

    def record_owner(self, daemon: bool) -> None:
        """Record that this process is the owner."""
        # If it has been root, /proc may hide it and its children from their user. It can be opened
        # to them now: it has no secret or descriptor of root's, except what -U gives the job too.
        linux_call("prctl", PR_SET_DUMPABLE, 1, 0, 0, 0)
        run, me = self.run, Process(os.getpid()).id()
        if run.boot != me.boot:
            run.forget_processes()
        run.pid, run.born, run.boot = me.pid, me.born, me.boot
        run.machine, run.machine_id = this_machine(), machine_id()
        run.daemon, run.parked = daemon, False
        self.state.commit()

    def record_success(self, status: int) -> None:
        """Take step 1. Raise OSError if the output can't be saved, which fails the attempt."""
        self.output.sync()
        self.run.status, self.run.note = status, ""
        self.record_outcome("succeeded")

    def record_outcome(self, outcome: str) -> None:
        """Record that no further attempt is to be made."""
        self.run.outcome, self.run.attempt_pid = outcome, 0
        self.state.commit()

    def log_ending(self, again: bool) -> bool:
        """Take step 3, and return whether the log has the entry. again: it may be half done."""
        run = self.run
        if again and self.spool.log.ending(run):
            return True
        if run.outcome == "succeeded" and (problem := self.output.deliver(again)):
            self.log("undelivered", problem)
        if run.outcome == "cancelled" and isinstance(run, Claim):
            # With it goes the run that it is launching.
            for state in self.spool.under(run.host).states():
                if state.run.launch == run.launch_tag():
                    with ignoring(Failure, OSError):
                        end_run(state, "cancelled")
        if run.outcome == "closed" and not self.account.config.mirror:  # only a mirror needs it
            return True
        entry = self.entry(run.outcome, output=self.output.kept())
        entry.took = 0.0 if again else entry.took  # after a crash, the attempt's end is not known
        return self.append(*for_each_minute(entry, run) or [entry])

    def tell_ending(self) -> None:
        """Take step 4."""
        run, command = self.run, quote_all(self.run.args)
        self.tell_scheduler(
            run.outcome, f"output is kept: noexcuses --output {run.id}" if self.output.files else ""
        )
        is_routine = run.outcome == "closed" or (run.outcome, run.attempts) == ("succeeded", 1)
        if self.account.config.syslog and not is_routine:
            send_syslog(run, run.outcome)
        if run.outcome == "succeeded" and self.output.files and not self.has_mailed:
            self.mail(command, self.output.for_mail(is_piped(run)))
        if run.outcome == "expired":
            cause = f"--expire {format_period(run.expire)}"
            cause = f"--attempts {run.max_attempts}" if run.is_out_of_attempts() else cause
            text = (
                f"noexcuses gave up the run of {run.scheduled_text} after {run.attempts} attempts,"
                f" because of {cause}:\n\n    {command}\n\n"
            )
            output = self.output.for_mail(is_piped(run))
            self.mail(f"expired: {command}", itertools.chain([os.fsencode(text)], output))
        if run.outcome in NOTIFIED:
            self.notify(run.outcome)

    def remove(self) -> None:
        """Take step 5."""
        self.sync_mirror()
        self.spool.discard(self.state)

    def mail(self, subject: str, body: Iterable[bytes]) -> None:
        """Mail the run's owner. If that fails, the log says so, and the output stays."""
        if self.run.scheduler:  # its log takes the place of mail
            return
        outbox = self.outbox
        outbox.sent += 1
        if outbox.sent > FEW_MAILS:
            words = (self.run.scheduled_text, subject[:80], *self.output.paths.values())
            outbox.rows.append(printable("  ".join(words)))
            outbox.records = self
            return
        try:
            problem = mail(self.run, self.spool.user, subject, body)
        except (Failure, OSError) as error:
            problem = f"could not start: {explain(error)}"
        if problem:
            self.log("undelivered", f"sendmail {problem}")

    def report_tail(self, problem: str, text: str) -> None:
        """Log and mail that the job has succeeded, but not the rest of its line, which is text."""
        reason = f"{REST_OF_LINE} {problem}"
        self.log("undelivered", reason, self.output.kept())
        message = f"The job has succeeded, but {reason}:\n\n    {text}\n\n"
        if self.run.by_daemon:
            message += f"For the job's output: noexcuses --output {self.run.id}\n\n"
        body = itertools.chain([os.fsencode(message)], self.output.for_mail(is_piped(self.run)))
        self.mail(f"unfinished: {quote_all(self.run.args)}", body)
        self.has_mailed = True

    def notify(self, event: str) -> None:
        """Run the notify command. Past a second it goes on by itself, so it holds nothing up."""

        def log(problem: str) -> str:
            reason = problem and f"the notify command {problem}"
            if reason:
                self.log("undelivered", reason)
            return reason

        if not self.run.notify:
            return
        error_text = self.spool.kept_error(self.run.id)
        try:
            reason = call_in_child(
                lambda: log(notify(self.run, event, error_text)), 1, HELPER_TIME + 5
            )
        except NoAnswer:
            return
        except (Failure, OSError) as error:
            reason = log(f"could not start: {explain(error)}")
        if "could not start" in reason:  # other failures may be meant, as in `test ... && page`
            self.console.warn(reason)


def held_message(run: Run) -> str:
    """Return why a run is held, and how to start it. A scheduler's log must show no argument."""
    name = f"the run of {run.scheduled_text}" if run.scheduler else quote_all(run.args)
    if run.scheduler and isinstance(run, Claim) and run.minutes_left() > 1:
        name += f", with {run.minutes_left() - 1} later one(s),"
    remedy = f"to start it anyway: noexcuses -x {run.id}"
    return f"{name} is held, as {run.hold_reason()}; {remedy}"


def take_or_ask(state: StateFile, outcome: str, wait: bool) -> bool:
    """Ask a run's owner to end it. Return True if it has none, and is now ours."""
    if state.take():
        return True
    state.ask(outcome)
    kill = Deadline(2 * CANCEL_GRACE + 2)
    while not state.take():
        if not state.look():
            return False
        machine = state.run.machine
        if state.owned and machine != this_machine():
            raise Failure(f"its daemon is on {machine}, and ends it before the next attempt")
        if kill.left() < -CANCEL_GRACE:
            raise Failure("its owner does not let go of it")
        state.owner().send(signal.SIGKILL if kill.has_passed() else signal.SIGCONT)
        if not wait or (outcome != "cancelled" and state.run.attempt().is_alive()):
            return False
        sleep(0.02)
    return True


def end_run(state: StateFile, outcome: str, wait: bool = True) -> None:
    """End one of our own runs that another process owns, or that none does.

    Only a cancel ends an attempt in progress. Other endings come about after it.
    """
    if state.perl:
        Family(state.owner()).end(CANCEL_GRACE)
    try:
        if not take_or_ask(state, outcome, wait):
            return
        run = state.run
        is_unreported = run.once and run.outcome == "succeeded"  # its next owner tells the fleet
        if outcome != "cancelled" and (is_unreported or run.attempt().is_alive()):
            state.ask(outcome)  # of its next owner
            return
        if run.attempt().is_alive():
            Family(run.attempt()).end(CANCEL_GRACE)
        records = RunRecords(state, Account.of_saved_run(state))
        if state.perl:
            records.spool.convert(state)
        records.output.load()
        run.boot = this_boot()
        records.record_outcome(run.outcome or outcome)
        if not records.log_ending(again=True):
            raise Failure("cannot write the log")
        if run.owes_rest and (tail := tail_of(run)):
            records.report_tail(f"was not finished, as its run was {outcome}", tail.text)
        records.tell_ending()
        records.remove()
        records.output.close()
        clear_tickets(run, records.spool)
    finally:
        state.release()


def clear_tickets(run: Run, spool: Spool) -> None:
    """Remove the tickets that a killed owner of a run has left."""
    if run.lock:
        Ticket.clear_dead(spool, "lock", run.lock)
    if run.latest:
        Ticket.clear_dead(spool, "latest", run.folder(), *run.args)
    elif ">" in "".join((*run.shell, *run.args)):
        Ticket.clear_dead(spool, "file", run.folder(), *run.args)


# ==================================================================================================
# Line starts
#
# How we start a line's shell in place of cron: start_line() does it for -R, --run, --cron and a
# tail. A LaunchNote tells the line's wrappers which start they belong to.
#
# A line's exit status can't tell a failed `cd` from a test that has said no. So Marks rewrites the
# line: as the shell begins each step, it appends INDEX=KIND to a file, the Trail. INDEX is that of
# the next call. `test -f x && noexcuses job` notes 0=test, and if the test says yes, 0=step. The
# last kind for a call counts:
#
#   step    That step must succeed, so the call owes a run.
#   test    That step may say no, so it owes none. A `lookup` may do so with status 127.
#   maybe   That step is a group or the like, in which either may happen.
#
# The word `work` says that the head may not bear repeating.
# ==================================================================================================

LAUNCH_VARIABLE = "NOEXCUSES_CLAIM"  # a LaunchNote
TRAIL_VARIABLE = "NOEXCUSES_TRAIL"
MARK_FUNCTION = f'{MARKED}{{ echo "$@" 2>/dev/null >>"${{{TRAIL_VARIABLE}:-/dev/null}}" || :; }}; '
LONGEST_MARKED = 5000  # as the text with its marks must fit into one argument


def is_claims_tag(tag: str) -> bool:
    """Tell whether a Run.launch_tag() names a claim's launch, and so a start that is made up."""
    return "-" in tag


class LaunchNote(Record):
    """What a shell that we start tells its line's wrappers, through LAUNCH_VARIABLE.

    A daemon of an earlier release may write it, so the words keep their order.
    """

    NO_HOST = "-"

    tag: str  # as Run.launch_tag()
    minute: int  # the scheduled time
    line: str  # as Line.key
    host: str
    forced: bool = False  # -x or --at has asked for this start
    mirror_down: bool = False

    def encode(self) -> str:
        """Return the variable's value."""
        flags = f"{self.forced:d}{self.mirror_down:d}"
        return f"{self.tag} {self.minute} {self.line} {flags} {self.host}"

    @staticmethod
    def find(env: Mapping[str, str]) -> LaunchNote | None:
        """Return the note among some variables, if there is a valid one."""
        words = env.get(LAUNCH_VARIABLE, "").split()
        if len(words) != 5 or not is_number(words[1]):
            return None
        tag, minute, line, flags, host = words
        note = LaunchNote(tag=tag, minute=int(minute), line=line, host=host)
        note.forced, note.mirror_down = flags.startswith("1"), flags.endswith("1")
        # A scheduler's claim is made just once, so it must also count after a step back.
        latest = 2e11 if SCHEDULER_VARIABLE in env else time.time()
        return note if 0 < note.minute < latest else None


class Marks:
    """The text that we give to a line's shell, and the first words of its Trail."""

    def __init__(self, form: Form) -> None:
        import re

        self.form, self.text = form, form.text
        self.first_words = ["0=step"] if form.calls else []
        self.first_words += ["work"] if form.has_work_in_head() else []
        self.insertions: list[tuple[int, str]] = []
        self.all_words: set[str] = set()
        for pipeline in split_after(form.steps, "&&", "||", *SEPARATORS):
            self.mark(pipeline)
        if self.all_words <= {"0=step"} or not self.insertions:
            return
        end = form.step_of[-1].end
        uses_last_step = re.search(r"\$\{?(\?|_\b|PIPESTATUS)", form.text[:end])  # a mark sets them
        is_bourne = os.path.basename(form.env.get("SHELL", "")) in SHELLS
        is_odd = len(form.text) > LONGEST_MARKED or form.text.endswith("\\")
        if uses_last_step or is_odd or form.syntax_error or not is_bourne:
            kind = "maybe" if may_fail_on_the_way(form.commands_between(0, end)) else "test"
            self.all_words = {f"{index}={kind}" for index in range(len(form.calls))}
            self.first_words += sorted(self.all_words)
            return
        for at, text in sorted(self.insertions, key=lambda insertion: insertion[0])[::-1]:
            self.text = self.text[:at] + text + self.text[at:]
        self.text = f"{MARK_FUNCTION}{self.text}\n#{form.text}"  # that comment: without_marks()

    def is_unsure(self) -> bool:
        """Tell whether a start that lacks a run may leave it open whether that is owed."""
        return any(word.endswith("=maybe") for word in self.all_words)

    def mark(self, pipeline: list[Step]) -> None:
        """Have the shell note the beginning of a pipeline."""
        form, start, end = self.form, pipeline[0].start, pipeline[-1].end
        inside = [index for index, step in enumerate(form.step_of) if step in pipeline]
        later = [index for index, step in enumerate(form.step_of) if step.start > start]
        words = [f"{index}={self.kind_of_call(index)}" for index in inside]
        if later and not inside and (kind := self.kind_of_step(pipeline[-1])):
            words = [f"{later[0]}={kind}"]
        self.all_words.update(words)
        if pipeline[0] is form.steps[0]:  # the shell is sure to begin that
            self.first_words += words
        elif words:
            self.insertions += [(start, f"{{ _nx {' '.join(words)}; "), (end, "; }")]

    def kind_of_step(self, step: Step) -> str:
        """Return the kind of a step in front of a wrapper, or nothing if it decides nothing."""
        if is_exit(step) or (step.name in (*HARMLESS, "echo", "logger") and not step.files):
            return ""
        if not self.form.is_test(step):
            return "step"
        return "lookup" if step.name in ("command", "type") else "test"

    def kind_of_call(self, index: int) -> str:
        """Return the kind of a call's own step. An `if` is a test, so its branch gets a mark."""
        form, step = self.form, self.form.step_of[index]
        if form.is_plain_call(index):
            return "step"
        kind = "maybe" if may_fail_on_the_way(step.parts) else "test"
        keywords = [part.words[0] for part in step.parts if part.words]
        branches = [word for word in keywords if word.text in ("then", "else")]
        branches = [word for word in branches if word.start <= form.calls[index].start]
        if not branches or keywords[0].text != "if" or keywords[-1].end != step.end:
            return kind
        self.all_words.add(f"{index}={kind}")
        self.insertions.append((branches[-1].end, f" _nx {index}={kind};"))
        return "test"


def was_killed(status: int) -> bool:
    """Tell whether a wait status is that of a process which was killed, or never started."""
    return status == NOT_STARTED or os.WIFSIGNALED(status)


def ended_by_signal(status: int) -> bool:
    """Tell whether a signal has ended a shell, or the last command that it ran."""
    return 128 < failure_status(status) < 128 + signal.NSIG


class Trail:
    """What one shell notes, through its Marks, of its way to the wrappers."""

    AFTER_WORK = "a job of its line could not be started, and a retry would repeat earlier work"
    NO_AFTER_YES = "its test said yes before its line failed, and now says no"
    NO_OR_FAILED = "its line ended before its job, because a step failed or a test said no"
    PASSED_OVER = "its line has failed to reach one of its jobs, and can only be started anew"

    def __init__(self, first_words: Sequence[str] = ()) -> None:
        self.first_words, self.words = first_words, list(first_words)
        self.fd = -1  # of a file in memory, while the shell runs

    def open(self, text: str, env: dict[str, str], streams: dict[int, int]) -> None:
        """Make that file if text has marks, and add it to its shell's variables and streams."""
        if not text.startswith(MARKED):
            return
        if (fd := memory_file("trail")) < 0:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        self.fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 30)  # to a number that no line uses
        env[TRAIL_VARIABLE], streams[self.fd] = f"/proc/self/fd/{self.fd}", fd

    def read(self) -> None:
        """Take what the shell has noted so far."""
        if self.fd >= 0:
            self.words = [*self.first_words, *os.fsdecode(os.pread(self.fd, MIB, 0)).split()]

    def close(self) -> None:
        """Read the file for the last time, once the shell has ended."""
        self.read()
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1

    def kinds(self) -> list[str]:
        """List the last kind of step that the shell has begun for each call."""
        return list(dict(word.split("=", 1) for word in self.words if "=" in word).values())

    def due_runs(self) -> int:
        """Count the runs that the shell would have made if nothing had failed."""
        return sum(kind in ("step", "maybe") for kind in self.kinds())

    def was_cut_off(self, status: int) -> bool:
        """Tell by the shell's wait status that a command of it was killed, or could not start."""
        unstartable = (126,) if "lookup" in self.kinds() else (126, 127)
        return failure_status(status) in unstartable or ended_by_signal(status)

    def has_failed_after_yes(self, runs: int) -> bool:
        """Tell whether a start has got past a test, and has then failed to make any run."""
        was_asked = any(word.endswith(("=test", "=lookup")) for word in self.words)
        return not runs and self.due_runs() > 0 and was_asked

    def hold_reason(self, runs: int, status: int) -> str:
        """Return why a start that has made so many runs lacks one that no retry may make; or ""."""
        if runs >= self.due_runs() or ended_by_signal(status):  # then no step is at fault
            return ""
        if "maybe" in self.kinds():
            return self.NO_OR_FAILED
        return self.AFTER_WORK if "work" in self.words and not runs else ""


def hide_trail() -> None:
    """Keep the descriptor of our line's Trail from the job."""
    path = os.environ.get(TRAIL_VARIABLE, "")
    with ignoring(OSError, ValueError):
        if path and os.readlink(path).startswith("/memfd:trail"):
            os.set_inheritable(int(os.path.basename(path)), False)


def start_line(
    spawn: Callable[[Sequence[str], dict[str, str], dict[int, int]], T],
    shell: str,
    text: str,
    env: dict[str, str],
    streams: dict[int, int],
    note: LaunchNote | None,
    trail: Trail | None = None,
) -> T:
    """Start a shell on a line, or on what is left of one. spawn is execute(), or forks for that.

    Without a note, the line's wrappers go by the present time. Text with Marks needs a trail.
    """
    env = env | ({LAUNCH_VARIABLE: note.encode()} if note else {})
    if trail:
        trail.open(text, env, streams)
    return spawn((shell, "-c", text), env, streams)


# ==================================================================================================
# Attempts
#
# An Owner is this process in charge of a run. Its Waiter does all the waiting, and REACTIONS says
# what each event means meanwhile. An Attempt watches one start of the command.
# ==================================================================================================

HANDOVER_VARIABLE = "NOEXCUSES_RESUME"  # from -x or -R to the process that becomes the daemon
HEARTBEAT = 5  # seconds
SPOOL_FULL = "its output would fill the spool"
LEASE_LOST = "lease lost"
FASTEST_OUTPUT = 2000 * MIB  # bytes a second
FLEET_ENDINGS = {"done": "elsewhere", "cancelled": "cancelled"}  # by the stage of the record


class RunEnded(Exception):
    """The run is over, without a successful attempt here."""

    def __init__(self, outcome: str) -> None:
        self.outcome = outcome


class MustQueue(Exception):
    """A run would have to wait, and is to do that in a backlog, with no process of its own."""


class TurnLost(Exception):
    """The attempt can't start after all, for a lost lease or a pause, and must ask again."""


class Event:
    """What can happen to a run's owner while it waits."""

    STOP = "stop"  # SIGTERM; or SIGINT to a daemon
    CTRL_C = "ctrl-c"  # SIGINT in the foreground
    TRY_NOW = "try now"  # SIGHUP to a daemon, as from -x
    SIGNAL = "signal"  # SIGQUIT, SIGUSR1 or SIGUSR2; or SIGHUP in the foreground
    CANCEL = "cancel"  # -k, here or on another host of the fleet
    GIVE_WAY = "give way"  # a newer run or another host has taken the run's place
    EXPIRE = "expire"  # the time of --expire is up, or the number of --attempts
    TURN_LOST = "turn lost"  # a lease could not be renewed

    ALL = (STOP, CTRL_C, TRY_NOW, SIGNAL, CANCEL, GIVE_WAY, EXPIRE, TURN_LOST)


# What each event means in each phase of an owned run. Waiter.react() carries it out:
#
#   leave    exit now; the run stays saved         stop    pass TERM on; leave if the attempt fails
#   end      end the run, with the event's ending  pass    pass the signal on to the job
#   wake     make the next attempt due now         kill    end the attempt, with all its processes
#   requeue  give up all turns, and ask again      soon    kill in 2 s: the job has had the Ctrl-C
#   -        nothing. A signal is forgotten; the other events last, and count in a later phase.
#
# fmt: off
REACTIONS = {
    #                 STOP     CTRL_C   TRY_NOW SIGNAL  CANCEL  GIVE_WAY EXPIRE TURN_LOST
    Phase.STARTING: ("leave", "end",   "wake", "-",    "end",  "end",   "end", "requeue"),
    Phase.STANDBY:  ("leave", "end",   "wake", "-",    "end",  "end",   "end", "requeue"),
    Phase.WAITING:  ("leave", "end",   "wake", "-",    "end",  "end",   "end", "requeue"),
    Phase.RUNNING:  ("stop",  "soon",  "wake", "pass", "kill", "-",     "-",   "kill"),
    Phase.RETRYING: ("stop",  "soon",  "wake", "pass", "kill", "-",     "-",   "kill"),
    Phase.ORPHANED: ("leave", "leave", "wake", "-",    "kill", "-",     "-",   "-"),
    Phase.ENDING:   ("leave", "leave", "wake", "-",    "-",    "-",     "-",   "-"),
}
# fmt: on


class Waiter:
    """The one place where a run's owner waits, and where events are given their meaning.

    Meanwhile it moves the input along, reaps children, renews turns and services the attempt.
    """

    def __init__(self, state: StateFile, signals: Signals, stdin: Input) -> None:
        self.state, self.run = state, state.run
        self.signals, self.input = signals, stdin
        self.turns: list[Turn] = []  # those that we have or wait for, in the order of asking
        self.lease: Lease | None = None  # on a fleet run, whether it is ours or not
        self.attempt: Attempt | None = None
        self.due = Deadline(0, time.CLOCK_BOOTTIME)  # of the next attempt
        self.wakes = 0  # how often -x has asked for an attempt since the last one
        self.has_waited = bool(self.run.launch)  # so this is no prompt first attempt
        self.stopping = self.interrupted = False  # STOP or CTRL_C has come

    def until(
        self, condition: Callable[[], object], deadline: Deadline | None = None, poll: float = 0
    ) -> bool:
        """Wait for a condition or a deadline, and return whether the condition has come true.

        It is tested at each wake-up, so it must not fork: a child's exit is a wake-up. If nothing
        announces it, give poll, the longest time between two tests.
        """
        deadline = deadline or Deadline()
        intervals = growing_intervals(poll) if poll else itertools.repeat(FOREVER)
        while True:
            self.handle_events()
            if condition():
                return True
            if deadline.has_passed():
                return False
            self.poll(min(deadline.left(), next(intervals)))

    def sleep(self, seconds: float) -> None:
        """Wait for a time, or until -x asks for an attempt."""
        wakes = self.wakes
        self.until(lambda: self.wakes > wakes, Deadline(seconds))

    def wait_for_orphan(self) -> None:
        """Wait for an attempt that an earlier owner's death has left running, or time it out."""
        run, orphan = self.run, self.run.attempt()
        if (run.outcome and not run.owes_rest) or not orphan.is_alive():
            return
        timeout = Deadline(instant_of(orphan.born) + (run.timeout or FOREVER) - time.time())
        while not self.until(lambda: not orphan.is_alive(), timeout, poll=1):
            Family(orphan).end(GRACE)
            timeout.reset(GRACE)
        run.alive = time.time()

    def poll(self, seconds: float) -> None:
        """Sleep until anything happens, at most for seconds, and do the chores."""
        if self.attempt:
            seconds = min(seconds, self.attempt.next_look())
        else:
            self.has_waited = True
        if self.reaction(Event.EXPIRE) == "end":
            seconds = min(seconds, self.time_left())
        for turn in self.turns:
            seconds = min(seconds, turn.renew_at - time.monotonic())
        reading, writing = self.input.wanted()
        if self.attempt and self.attempt.errors:
            reading += self.attempt.errors.wanted()
        self.input.move(self.signals.poll(reading, seconds, writing))
        # No renewal may come between the job's end and the record of it. And a job that succeeds
        # while a renewal fails has succeeded: it must not count as ended for the lost lease.
        if not self.reap():
            for turn in self.turns:
                turn.renew()
            self.reap()
        if self.attempt:
            self.attempt.service()

    def reap(self) -> bool:
        """Collect the children that have ended, and return whether the job is one of them."""
        for pid, status in reap_children():
            if self.attempt and pid == self.attempt.job.pid:
                self.attempt.job.ended(status)
                return True
        return False

    def time_left(self) -> float:
        """Return the seconds until the run is given up. A prompt first attempt is made."""
        run, lease = self.run, self.lease
        if run.is_out_of_attempts():
            return 0
        is_running = lease and lease.text and lease.record.stage == "running"
        runs_elsewhere = is_running and lease not in self.turns
        age_is_unknown = run.scheduled < EARLIEST_TIME < time.time()
        if not run.expire or not self.has_waited or runs_elsewhere or age_is_unknown:
            return FOREVER
        return run.scheduled + run.expire - time.time()

    def handle_events(self) -> None:
        """React to all that has happened."""
        for number in self.signals.take_all():
            if number == signal.SIGTERM or (number == signal.SIGINT and self.run.daemon):
                self.react(Event.STOP)
            elif number == signal.SIGINT:
                self.interrupted = True
                self.react(Event.CTRL_C, "cancelled")
            elif number == signal.SIGHUP and self.run.daemon:
                self.react(Event.TRY_NOW)
            elif number in PASSED_ON:
                self.react(Event.SIGNAL, number=number)
        fleet_stage = self.lease.record.stage if self.lease else ""
        ending = self.state.request() or FLEET_ENDINGS.get(fleet_stage)
        if ending:
            self.react(Event.CANCEL if ending == "cancelled" else Event.GIVE_WAY, ending)
        if self.time_left() <= 0:
            self.react(Event.EXPIRE, "expired")
        if any(turn.is_lost() for turn in self.turns):
            self.react(Event.TURN_LOST, LEASE_LOST)

    def reaction(self, event: str) -> str:
        """Look an event up in REACTIONS."""
        return REACTIONS[phase_of(self.run, owned=True)][Event.ALL.index(event)]

    def react(self, event: str, ending: str = "", number: int = 0) -> None:
        """Do what REACTIONS says. ending is what the event makes of the run, or of its attempt."""
        attempt = self.attempt
        match self.reaction(event):
            case "leave":
                raise ExitProcess(-signal.SIGTERM)
            case "end":
                raise RunEnded(ending)
            case "requeue":
                raise TurnLost
            case "wake":
                self.wakes += 1
                self.due.reset(0)
            case "stop":
                self.stopping = True
                if attempt:  # else it has just ended, and its files are being synced
                    attempt.signal(signal.SIGTERM)
            case "pass" if attempt:
                attempt.signal(number)
            case "soon" if attempt:
                attempt.limit(2, ending)
            case "kill" if attempt:
                attempt.limit(0, ending)
            case "kill":  # an earlier owner's
                Family(self.run.attempt()).end(CANCEL_GRACE)

    def release_turns(self) -> None:
        """Give up every turn, the last one first."""
        while self.turns:
            self.turns.pop().release()


class Result(Record):
    """How an attempt went."""

    status: int = NOT_STARTED  # its wait status
    problem: str = ""  # why it has failed, if the status doesn't say
    took: float = 0
    succeeded: bool = False
    cancelled: bool = False


class Attempt:
    """One start of a run's command, from the fork until its processes have gone."""

    def __init__(self, owner: Owner, job: JobProcess, errors: LastErrors | None = None) -> None:
        self.state, self.run, self.waiter = owner.state, owner.run, owner.waiter
        self.output, self.lease_time = owner.records.output, owner.account.config.lease
        self.deadline, self.why_ended = Deadline(), ""  # when it is ended, and what that means
        # Should we die, the last sign of life tells who has changed a `>` file since.
        has_heartbeat = owner.has_caller and self.run.replaces_output()
        self.heartbeat = Deadline(HEARTBEAT if has_heartbeat else FOREVER)
        self.is_signalled = False
        self.watchdog: Watchdog | None = None
        self.job, self.family, self.errors = job, Family(job.id), errors

    def carry_out(self) -> Result:
        """Let the job through its gate, and wait for its end."""
        run, waiter, job = self.run, self.waiter, self.job
        began, run.began, run.fleet_host = time.monotonic(), time.time(), ""
        self.record_process(job.id)
        waiter.attempt, waiter.wakes = self, 0
        try:
            if self.last_moment() < FOREVER:
                self.watchdog = Watchdog(job.id, self.last_moment())
                self.family.spared.add(self.watchdog.child.pid)
            if run.timeout:
                self.limit(run.timeout, f"timed out after {format_period(run.timeout)}")
            waiter.signals.forget(PASSED_ON)  # these came before the attempt
            job.start()
            problem = self.supervise()
        except Exception:  # leave no job that nobody watches
            self.family.end(GRACE)
            raise
        finally:
            waiter.attempt = None
            if self.watchdog:
                self.watchdog.dismiss()
        return Result(
            status=job.status or 0,
            problem=problem or job.problem,
            took=time.monotonic() - began,
            succeeded=not problem and run.accepts(job.status),
            cancelled=problem == "cancelled",
        )

    def supervise(self) -> str:
        """Wait until the attempt is over, ending it if need be. Return why we ended it, if so."""
        waiter, job = self.waiter, self.job
        if waiter.until(self.is_over, self.deadline):
            if not (waiter.interrupted and job.status):
                return SPOOL_FULL if self.output.is_cut_off() else ""
            self.why_ended = "cancelled"
        why = self.why_ended
        graces = {
            SPOOL_FULL: 0,
            "cancelled": CANCEL_GRACE,
            LEASE_LOST: min(GRACE, self.lease_time // 6),
        }
        self.family.end(graces.get(why, GRACE), waiter.poll)
        waiter.until(lambda: job.status is not None)
        return why

    def is_over(self) -> bool:
        """Tell whether the job has ended and, if a signal from us did that, its descendants too."""
        status = self.job.status
        if status is None:
            return False
        was_stopped = self.is_signalled and (self.waiter.stopping or os.WIFSIGNALED(status))
        if not was_stopped or self.run.accepts(status):
            return True
        survivors = self.family.members()
        if survivors and survivors[0].pid != self.run.attempt_pid:
            self.record_process(survivors[0].id())
        return not survivors

    def record_process(self, process: ProcessId) -> None:
        """Record the process for which later attempts, and the waiters for our turns, must wait."""
        self.run.attempt_pid, self.run.attempt_born = process.pid, process.born
        self.state.commit()
        for turn in self.waiter.turns:
            turn.assign(process)

    def limit(self, seconds: float, why: str) -> None:
        """Have the attempt ended after so many seconds, unless it is to be ended sooner."""
        if seconds < self.deadline.left():
            self.deadline.reset(seconds)
            self.why_ended = why

    def signal(self, number: int) -> None:
        """Pass a signal on: TERM to all the job's descendants, any other to the job."""
        self.is_signalled = True
        if number == signal.SIGTERM:
            members = self.family.members()
            for process in [each for each in members if not is_waiting_shell(each, members)]:
                process.id().send(number)
        else:
            self.family.members()  # to know them while the job lives
            self.job.signal(number)

    def last_moment(self) -> float:
        """Return when the job must be dead, unless our turns are renewed."""
        return min((turn.last_moment() for turn in self.waiter.turns), default=FOREVER)

    def next_look(self) -> float:
        """Return the seconds until the attempt needs a look that no signal asks for."""
        if self.job.status is not None:  # for its survivors
            return 1
        until_full = max(self.output.room() / FASTEST_OUTPUT, 0.05)
        for_errors = self.errors.next_look() if self.errors else FOREVER
        return min(self.heartbeat.left(), until_full, for_errors)

    def service(self) -> None:
        """Do what is due after a wake-up."""
        if self.watchdog:
            self.watchdog.extend(self.last_moment())
        if self.errors:
            self.errors.service()
            self.family.spared.add(self.errors.child.pid if self.errors.child else 0)
        if self.job.status is None and self.output.room() < 0:
            self.limit(0, SPOOL_FULL)
        if self.job.status is None and self.heartbeat.has_passed():
            self.heartbeat.reset(HEARTBEAT)
            self.run.alive = time.time()
            self.state.commit()


class Handover(Record):
    """What DaemonStarter tells the process that it starts, through HANDOVER_VARIABLE."""

    fd: int = 0  # of the state file, which is locked already
    path: str = ""
    start_after: int = 0  # seconds
    named: bool = False  # -x has named this run, so it starts even if it is held or queued
    try_all: bool = False  # -x all wants an attempt for each run in its backlog
    mirror_down: bool = False


HANDOVER_CODEC = Codec(Handover, fields_of(Handover))


class Owner:
    """This process as the owner of a saved run or a claim: what a Guard and a Launch both need.

    It begins in the foreground, with its caller's descriptors, or else resumes another's run.
    """

    def __init__(
        self, state: StateFile, account: Account, signals: Signals, has_caller: bool
    ) -> None:
        self.state, self.run, self.account = state, state.run, account
        self.console, self.signals = account.spool.console, signals
        self.has_caller = has_caller  # the next attempt gets the caller's descriptors and terminal
        self.records = RunRecords(state, account)
        self.input = Input(state, account.spool)
        self.waiter = Waiter(state, signals, self.input)
        self.keeps: list[int] = []  # further descriptors that its daemon needs
        self.was_ending = bool(self.run.outcome)  # so its last owner may have made some records

    def begin(self, stdin: StdinUsers) -> None:
        """Save a new run, with all that a retry needs of the caller."""
        run = self.run
        self.console.write_error = self.write_error
        run.ignored = tuple(map(str, sorted(self.signals.ignored)))
        run.stdout, run.stderr = (describe_output(fd, run.scheduler) for fd in (1, 2))
        if os.path.sameopenfile(1, 2):
            run.stderr = ("stdout",)
        note_shell(run)
        note_callers(run)
        self.input.capture(stdin)
        self.records.record_owner(daemon=False)
        self.ensure_saved()
        self.records.tell_scheduler("saved")
        set_title(title_of(run))  # until the run was saved, -R could know it only by its arguments
        self.records.sync_mirror()

    def resume(self, handover: Handover, is_daemon: bool = False) -> None:
        """Become the daemon of a run that has no owner, or of a claim that -R has saved."""
        run, waiter = self.run, self.waiter
        run.interrupted |= run.is_with_caller()
        run.daemon = is_daemon
        set_title(title_of(run))
        if self.state.perl:
            self.account.spool.convert(self.state)
        self.input.load()
        self.records.output.load()
        if handover.named and run.hold_reason():
            run.held, run.forced, run.reboots = "", True, 0
            self.state.commit()
            if run.input == "partial":
                self.input.complete()
        if run.hold_reason():
            run.held = run.hold_reason()
            self.state.commit()
            raise Failure(held_message(run))
        if not (run.failures or isinstance(run, Claim) or run.once or run.queue):
            run.note = "cut short"
        run.due = time.time() + handover.start_after
        waiter.due.reset(handover.start_after)
        waiter.wakes, waiter.has_waited = 1, True
        self.detach(0)
        if is_daemon or not run.daemon:  # detach() has not recorded us
            self.records.record_owner(is_daemon)
        if not run.outcome and (ending := self.account.spool.log.ending(run)):
            self.records.record_outcome(ending)  # the state could not be written when it ended
            self.was_ending = True

    def ensure_saved(self) -> None:
        """Save the run, unless it is saved. It goes on either way."""
        try:
            self.input.ensure_saved()
            if not self.state.is_saved():
                self.account.spool.save(self.state)
        except Failure as error:
            self.console.error(f"cannot save the run ({error}); it would not survive a reboot")

    def reread_config(self) -> None:
        """Pick up a mirror, a store or a scheduler's variable that has changed since the start."""
        inherit_variables(self.run)
        fresh = load_config(self.run.config, self.run.home())
        vars(self.account.config).update(vars(fresh))

    def write_error(self, message: bytes) -> None:
        """Write to stderr. If that is the job's `>` file, our line doesn't count as a touch."""
        was_untouched = self.run.stamps == stamp_outputs(self.run)
        write_all(2, message)
        if was_untouched and self.run.replaces_output():
            self.run.stamps = stamp_outputs(self.run)
            self.state.commit()

    def spawn(
        self, args: Sequence[str], env: dict[str, str], streams: dict[int, int]
    ) -> JobProcess:
        """Fork a command. A first attempt inherits what a retry gets from the state file."""

        def prepare() -> None:
            if not self.has_caller:
                os.setsid()
                restore_process(run)
            elif run.once and not any(os.isatty(streams.get(fd, fd)) for fd in (0, 1, 2)):
                os.setpgid(0, 0)  # for the watchdog; but a terminal would stop such a job
            blocked = self.signals.blocked if self.has_caller else ()
            reset_signals(set(map(int, run.ignored)), blocked)

        run = self.run
        for turn in self.waiter.turns:
            streams |= turn.streams()
        env = env | time_variables(run.scheduled, run.scheduled_text)
        return JobProcess(args, env, streams, prepare)

    def open_streams(self) -> dict[int, int]:
        """Return the descriptors that the next attempt gets in the place of 0, 1 and 2."""
        self.signals.listen()
        has_reader = not self.has_caller and is_piped(self.run)
        streams = self.records.output.open(self.has_caller, has_reader)
        try:
            stdin = self.input.for_first_attempt() if self.has_caller else self.input.for_retry()
        except OSError:
            close_all(streams.values())
            raise
        return streams | {0: stdin} if stdin >= 0 else streams

    def sync_files(self, paths: Sequence[str]) -> None:
        """Make the files durable that an attempt has written. Raise OSError if the disk fails.

        A child does it, so that leases are renewed meanwhile, and a dead mount costs only a minute.
        """

        def sync_all() -> None:
            for path in dict.fromkeys(paths):
                sync_written_file(path)

        def in_child(sink: int) -> None:
            drop_inherited(sink)
            set_title("noexcuses: sync")
            try:
                sync_all()
            except OSError as error:
                os.write(sink, b"%d" % (error.errno or errno.EIO))

        if not paths:
            return
        try:
            child = Child(in_child, "up")
        except OSError:
            sync_all()
            return
        self.waiter.until(child.has_ended, Deadline(MINUTE))
        if number := child.read(0):
            raise OSError(int(number), os.strerror(int(number)))

    def await_due(self, chore: Callable[[], None] = lambda: None) -> None:
        """Wait until the next attempt is due, and keep the run saved meanwhile.

        That takes a look each minute, which also notices the end of a suspend.
        """
        waiter = self.waiter

        def is_due() -> bool:
            if not self.has_caller:
                self.ensure_saved()
                chore()
            return waiter.due.has_passed()

        while True:
            seconds = min(waiter.due.left(), MINUTE if self.state.is_saved() else HEARTBEAT)
            if waiter.until(is_due, Deadline(seconds)):
                return

    def await_input(self) -> None:
        """Read the input to its end, if a producer has begun to write."""
        self.waiter.until(lambda: not self.input.is_flowing())

    def find_pause(self, *jobs: Sequence[str]) -> Pause | None:
        """Return the pause that keeps the run, or one of the jobs that it starts, from starting."""
        pauses = Pauses(self.account)
        pause = pauses.find(self.run.host, self.run.args, *jobs)
        return pause if pause and not pauses.exemptions(self.run) else None

    def hold(self, reason: str) -> NoReturn:
        """Exit, and leave the run HELD."""
        self.run.held = reason
        self.state.commit()
        self.records.sync_mirror()
        self.console.error(held_message(self.run))
        raise ExitProcess(EXIT_RETRYING)

    def leave_caller(self) -> None:
        """Take from the caller's descriptors all that a retry needs, and let go of them."""
        if self.run.outcome:
            self.input.abandon()
        elif self.has_caller:
            self.run.stamps = self.run.stamps or stamp_outputs(self.run)
            self.run.has_reader = self.run.stdout == ("keep",) and stdout_has_reader()
            self.state.commit()
            self.input.drain()
            self.await_input()
            self.input.leave_caller()
            self.has_caller = False
            break_pipeline(self.run)
            if self.input.lost:
                self.hold(self.input.lost)

    def detach(self, status: int) -> None:
        """Go on as a daemon: the only way out of the foreground.

        This returns in the daemon, or if none could be made. The parent exits with status,
        once -l shows that daemon.
        """
        if self.run.daemon:
            return
        self.leave_caller()
        with signals_blocked():
            try:
                source, sink = os.pipe()
                child = os.fork()
            except OSError as error:
                self.console.warn(f"cannot detach, so retrying in the foreground: {explain(error)}")
                return
            if not child:
                self.become_daemon(sink, status)
                return
        os.close(sink)
        with auto_close(source):
            is_up = os.read(source, 1)
        os.waitpid(child, 0)
        if is_up:
            raise ExitProcess(status)
        self.console.warn("the daemon did not start, so retrying in the foreground")

    def become_daemon(self, sink: int, status: int) -> None:
        """Be the child of detach(). The caller's stderr is kept for one last line."""
        run, outputs = self.run, self.records.output.files.values()
        keep = [sink, self.state.fd, self.input.copy, self.input.source, *outputs, *self.keeps]
        try:
            with auto_close(os.dup(2)) as stderr:
                is_watched = self.console.verbose or os.isatty(2)
                self.signals.leave_parent()
                daemonize(run.umask, [*keep, stderr])
                self.signals.listen()
                if status and run.failures and not run.fleet_host and is_watched:
                    os.dup2(stderr, 2)
                    failure = f"{quote_all(run.args)} failed ({run.result()})"
                    when = local_time(run.due)
                    self.console.warn(f"{failure}; pid {os.getpid()} tries again at {when}")
                    os.dup2(1, 2)
        except Exception as error:  # python-daemon has its own
            self.console.error(f"cannot detach: {explain(error)}")
            os._exit(EXIT_FAILED)
        self.waiter.has_waited = True
        self.records.record_owner(daemon=True)
        with auto_close(sink), ignoring(BrokenPipeError):
            os.write(sink, b".")

    def check_crowding(self, is_paused: bool = False) -> None:
        """Raise MustQueue if the run, which is about to wait, is paused or one of too many."""
        run, spool = self.run, self.account.spool
        if not run.queue and self.state.is_saved() and not self.input.is_awaited():
            with ignoring(OSError):
                own = IndexItem.of(run)
                like_it = [each for each in spool.index.items(run) if each.key == own.key]
                older = [item for item in like_it if item.name < own.name]
                has_backlog = QueueFile(spool, run, own.key).is_served()
                if is_paused or has_backlog or is_crowd([*older, own]):
                    run.queue = own.key
        if run.queue:
            raise MustQueue

    def go_to_background(self, is_paused: bool = False) -> None:
        """Get ready for a long wait: as a daemon, or in a backlog."""
        self.leave_caller()
        self.check_crowding(is_paused)
        self.detach(EXIT_RETRYING)

    def release(self) -> None:
        """Let go of the run and its files. If it has not ended, it stays QUEUED."""
        self.waiter.release_turns()
        if self.state.is_saved():
            self.run.pid = 0  # the daemon's would name many runs
            self.state.commit()
        with ignoring(OSError, ValueError):  # our parent may not have exited yet, and shares it
            fcntl.flock(self.state.fd, fcntl.LOCK_UN)
        self.state.release()
        self.records.output.close()
        self.input.close()

    def serve(self, work: Callable[[], T]) -> T:
        """Return the result of work. An unexpected error is logged: a daemon has no stderr."""
        try:
            return work()
        except ExitProcess as leave:
            if leave.status < 0:
                if self.run.scheduler:  # that is stopping, and its successor restarts the run
                    self.park()
                if self.has_caller and not self.run.outcome:
                    break_pipeline(self.run)
                    self.tell_scheduler_of_stop()
            raise
        except Exception as error:
            is_told = isinstance(error, Failure) and (self.run.queue or not self.run.daemon)
            if not is_told:
                self.records.log("crashed", describe_crash(error))
                self.park()
            raise
        finally:
            self.waiter.release_turns()

    def tell_scheduler_of_stop(self) -> None:
        """Let a scheduler that is stopping end our line's shell, before that can go on."""
        if self.run.scheduler:
            call_scheduler(self.run, {"stopped": os.getpid(), "launch": self.run.launch})

    def park(self) -> None:
        """Record that the run is to stay without an owner until -x."""
        self.run.parked = True
        self.state.commit()


# ==================================================================================================
# Tails
#
# What is left of a line. After a retry's success, a TailRunner runs the steps that have waited for
# it. find_remainder() says which calls a start that was cut off has not reached.
# ==================================================================================================

REPEATS_GUARDED = "was cut short, and can't be run again without repeating a guarded job"
WRONG_USER = "its guarded jobs would run as the user of the first one's -U"
FILE_TOUCHED = "was not run, as its `>` file has been touched by another run, or can't be written"

TAIL_NOT_RUN = "may have been skipped, or run on partial output, and must be run by hand"


class Remainder(Record):
    """What is left of a start of a line that has reached only some of its wrappers."""

    runs: Sequence[KnownRun]  # those that it has made
    first_call: int = 0  # from which it goes on; 0 if it can only be started anew
    problem: str = ""  # why that is
    text: str = ""  # for the shell
    is_owed: bool = False  # no test can have kept the shell from the rest
    may_have_failed: bool = False  # on its way to a later wrapper

    def own_runs(self) -> list[KnownRun]:
        """List the runs that its shell has made, without those of a TailRunner."""
        ids = {known.last.id for known in self.runs}
        return [known for known in self.runs if known.last.launch not in ids]

    def was_interrupted(self) -> bool:
        """Tell whether the last wrapper that its shell has called was stopped or killed."""
        return max(self.own_runs(), key=lambda known: known.last.started).was_interrupted()


def place_runs(
    calls: Sequence[Call], runs: Iterable[KnownRun], first_call: int = 0
) -> dict[int, KnownRun]:
    """Give each run of one start to the first free call that it fits, from first_call on."""
    placed: dict[int, KnownRun] = {}
    for known in sorted(runs, key=lambda known: known.last.started):
        entry = known.last
        free = [i for i in range(first_call, len(calls)) if i not in placed]
        free = [i for i in free if fits(calls[i].pattern, entry.args)]
        in_folder = [i for i in free if calls[i].folder in (entry.cwd, entry.pwd)]
        if free:
            placed[(in_folder or free)[0]] = known
    return placed


def find_remainder(form: Form, runs: Sequence[KnownRun], first_call: int = 0) -> Remainder | None:
    """Return what is left of a start that has made these runs, if any wrapper may be."""
    placed = place_runs(form.calls, runs, first_call)
    retried = [index for index, known in placed.items() if known.was_retried()]
    in_tails = [call for at in retried if at in form.tails for call in form.tails[at].calls]
    unplaced = (index for index in range(first_call, len(form.calls)) if index not in placed)
    lacking = [index for index in unplaced if form.calls[index] not in in_tails]
    if not placed or not (lacking or form.has_loop):
        return None
    if form.why_cannot_go_on:
        may_have_failed = any(map(form.may_fail_before, lacking))
        return Remainder(runs=runs, problem=form.why_cannot_go_on, may_have_failed=may_have_failed)
    if 0 in placed and form.may_skip_first() and len(form.calls_of(placed[0].last.args)) > 1:
        return Remainder(runs=runs, problem="the log doesn't show which of its jobs have run")

    # Only a scheduler owes a run to a line that has failed behind its test.
    may_have_failed = SCHEDULER_VARIABLE in form.env and form.may_fail_before(0)
    if 0 in lacking and form.may_skip_first() and not may_have_failed:
        lacking = [index for index in lacking if form.list_of[index] is not form.list_of[0]]
    if not lacking:
        return None
    left = Remainder(runs=runs, is_owed=True)
    if lacking[0] < max(placed):
        left.problem = "a job is logged, but not the one before it"
    elif retried and form.calls[lacking[0]].sourced and not left.was_interrupted():
        left.problem = "a sourced file may have had it end at the failure of a job"
    else:
        left.first_call, left.text = lacking[0], form.text_from(lacking[0])
    return left


class TailRunner:
    """Runs what follows the wrapper in its line, after a retry's success."""

    def __init__(self, owner: Owner, tail: Tail) -> None:
        self.owner, self.tail = owner, tail
        self.run, self.records, self.output = owner.run, owner.records, owner.records.output

    def finish(self) -> None:
        """Run it once. If it fails, say so and keep the job's output, but repeat nothing."""
        run = self.run
        is_silent, run.silent = run.silent, False  # else its input would be dropped
        has_output = run.outcome == "succeeded"  # else another host has
        if has_output:
            self.output.deliver(self.owner.was_ending)
        if has_output and self.output.is_undelivered():
            problem = FILE_TOUCHED
        elif self.tail.changes_user:
            problem = f"was not run, as {WRONG_USER}"
        else:
            run.silent = is_silent
            problem = self.resume() if self.owner.was_ending else self.persist()
        run.silent = is_silent and not problem
        run.owes_rest, run.attempt_pid = False, 0
        self.owner.state.commit()
        if problem:
            self.records.report_tail(problem, self.tail.text)
        elif self.tail.stages and run.stdout == ("keep",):
            self.output.drop("output")

    def has_lost_file(self) -> bool:
        """Tell whether another run has taken a `>` file that it must read or write."""
        run, spool, text = self.run, self.records.spool, self.tail.text
        files = replacing_redirects(f"{shell_text_in(run.args)}\n{text}")
        is_needed = len(files) > 1 or any(may_be_read for _, may_be_read in files)
        if self.output.has_spared_file() and not self.tail.stages:
            return is_needed
        if not has_fixed_file(text):
            return False
        twins = saved_runs_of_job(run, spool, most=20)
        is_open = any(twin.owned and twin.run.is_with_caller() for twin in twins)
        return is_open or (is_needed and overtaken_at(run, spool) < FOREVER)

    def resume(self) -> str:
        """Carry it out after a crash, but for the wrappers that have made their runs already."""
        tail, form = self.tail, self.form()
        # A run that reads the job's output may have had its input cut off.
        if not form.calls or len(form.head) < tail.stages:
            return self.persist()
        placed = place_runs(form.calls, self.later_runs())
        unplaced = (call for index, call in enumerate(form.calls) if index not in placed)
        if tail.has_own_host or any(map(Call.may_log_elsewhere, unplaced)):
            return REPEATS_GUARDED
        if not placed:
            return self.persist()
        if left := find_remainder(form, list(placed.values())):
            if left.problem:
                return REPEATS_GUARDED
            self.tail = replace(tail, text=left.text, script=left.text, stages=0)
            return self.persist()
        retried = (index for index, known in placed.items() if known.was_retried())
        is_chained = any(form.list_of[index] is form.lists[-1] for index in retried)
        ends_with_wrapper = form.step_of[-1] is form.steps[-1]
        return "" if is_chained or ends_with_wrapper or self.is_handed_on() else REPEATS_GUARDED

    def form(self) -> Form:
        """Parse what is left to run."""
        return Form(self.tail.text, self.run.environment(), self.run.folder())

    def later_runs(self) -> list[KnownRun]:
        """List the runs that this start of the line has made after ours."""
        run, tag = self.run, self.run.launch_tag()
        history = History.read(self.records.spool.under(run.host), run.started, f" claim={tag} ")
        others = (known for known in history.runs.values() if known.last.id != run.id)
        return [k for k in others if k.last.launch == tag and k.last.started > run.started]

    def persist(self) -> str:
        """Carry it out. A lack of files or memory may pass, so try a few times to start it."""
        for seconds in (0, 0.2, 5, 60):
            self.owner.waiter.sleep(seconds)
            try:
                return FILE_TOUCHED if self.has_lost_file() else self.carry_out()
            except (Failure, OSError) as error:
                problem = f"could not start: {explain(error)}"
        return problem

    def environment(self) -> dict[str, str]:
        """Return the shell's variables: the job's, without those that were set for it alone."""
        env, names = self.run.environment(), self.tail.own_variables
        originals = {**self.run.given, **as_variables(self.run.shell_env)}.items()
        kept = {name: value for name, value in env.items() if name not in names}
        return kept | {name: value for name, value in originals if name in names}

    def launch_note(self) -> LaunchNote:
        """Put later wrappers' runs under our minute, or they would pass for the line's newest."""
        run = self.run
        return LaunchNote(
            tag=run.launch_tag(),
            minute=run.scheduled,
            line=run.line or digest(run.shell[1]),
            host=LaunchNote.NO_HOST if self.tail.has_own_host else run.host,
        )

    def carry_out(self) -> str:
        """Run it as the line's shell would have, and return what went wrong."""
        run, tail, began = self.run, self.tail, self.run.began
        # If it has been cut short, the file may be its own unfinished work.
        may_be_ours = self.owner.was_ending and not self.output.has_spared_file()
        since = FOREVER if may_be_ours else overtaken_at(run, self.records.spool)
        text = self.output.divert(tail.script, since)
        streams = self.output.open_for_tail(is_piped=bool(tail.stages))
        if tail.shares_input and run.input == "saved":
            with auto_close(self.owner.input.for_tail()) as stdin:
                os.dup2(stdin, streams[0], inheritable=False)
        note = self.launch_note() if tail.calls else None
        shell = start_line(self.owner.spawn, run.shell[0], text, self.environment(), streams, note)
        result = Attempt(self.owner, shell).carry_out()
        run.began = began
        with ignoring(OSError):
            self.output.sync()
        if result.status == NOT_STARTED:
            raise Failure(result.problem)
        try:
            files = written_files(tail.text, run.environment(), run.folder())
            self.owner.sync_files([path for path, _, _ in files])
        except OSError as error:
            return f"failed: its output could not be saved: {explain(error)}"
        fine = [0]
        if tail.may_say_no:
            fine.append(1 << 8)
        if tail.calls:  # another wrapper has taken over
            fine.append(EXIT_RETRYING << 8)
        if not result.problem and (result.status in fine or self.is_handed_on()):
            return ""
        return f"failed: {result.problem or describe_status(result.status)}"

    def is_handed_on(self) -> bool:
        """Tell whether a later wrapper's failure has ended it, so that its retry will go on."""
        form = self.form()
        placed = place_runs(form.calls, self.later_runs()) if form.calls else {}
        return any(known.was_retried() and form.tail_ends_line(i) for i, known in placed.items())


def report_lost_steps(records: RunRecords) -> None:
    """After a retry's success, log and mail it if the line has steps that may not have run."""
    run = records.run
    for row in run.callers:
        form = Form(row.split(" ", 2)[2], run.environment())
        for index in form.calls_of(run.args):
            reason = form.why_steps_may_be_lost(index)
            if index in form.tails and not tail_of(run):
                reason = "its shell has options"
            if reason:
                records.report_tail(f"{TAIL_NOT_RUN}, as {reason}", form.text)
                return


# ==================================================================================================
# The retry loop
#
# The life of a run. Guard.loop() makes attempts until there is an outcome. Each attempt passes an
# AttemptGate, a FleetRun deals with the other hosts, and a RunFinisher has the ending recorded.
# ==================================================================================================

HUNG = 3  # seconds after which a lock's holder is worth queueing behind
FLEET_UNKNOWN = "it is over 7 days old, and whether another host ran it is unknown"
PAUSED = "paused"  # the note of a run that has come due in a pause
ATTEMPTED = ("succeeded", "failed", "elsewhere")
EXIT_STATUSES = {"cancelled": EXIT_FAILED, "expired": EXIT_FAILED, "forgotten": EXIT_RETRYING}


class RunFinisher:
    """The last that the owner of a run with an outcome does."""

    def __init__(self, owner: Owner) -> None:
        self.owner, self.state, self.run = owner, owner.state, owner.run
        self.records, self.waiter = owner.records, owner.waiter

    def close(self, status: int, tell_fleet: Callable[[], bool] = lambda: True) -> int:
        """Make the records of the run's end, and return the exit status. See RunRecords.

        tell_fleet() returns whether the fleet knows.
        """
        records = self.records
        is_reported = tell_fleet()
        owes_rest = self.run.owes_rest and self.run.outcome in ("succeeded", "elsewhere")
        if owes_rest and (tail := tail_of(self.run)):
            TailRunner(self.owner, tail).finish()
        if self.run.outcome == "succeeded" and self.run.by_daemon and not records.has_mailed:
            report_lost_steps(records)
        is_logged = records.log_ending(again=self.owner.was_ending)
        self.waiter.release_turns()
        records.tell_ending()
        # Stay as long as leaving could make the run happen again: on another host, or here if the
        # state file is found without its outcome and the log lacks that too.
        while not (is_reported and (is_logged or self.state.fd < 0 or self.state.commit())):
            self.owner.detach(status)
            self.await_another_try(is_reported)
            is_reported = is_reported or self.state.request() == "cancelled" or tell_fleet()
            is_logged = is_logged or records.log_ending(again=True)
        if is_logged:
            records.remove()
        return -signal.SIGINT if self.waiter.interrupted else status

    def await_another_try(self, is_reported: bool) -> None:
        """Wait before close() tries again; not if -x asks, or if -k calls the report off."""
        waiter, wakes = self.waiter, self.waiter.wakes

        def is_asked() -> bool:
            return waiter.wakes > wakes or (not is_reported and self.state.request() == "cancelled")

        waiter.until(is_asked, Deadline(min(self.owner.account.config.lease / 6, 10)))


class FleetRun:
    """A run's dealings with the store, under --once."""

    def __init__(self, owner: Owner) -> None:
        self.owner, self.run, self.waiter = owner, owner.run, owner.waiter
        self.config = owner.account.config

    def await_lease(self) -> None:
        """Stand by until this host has the run."""
        run, waiter = self.run, self.waiter
        if self.owner.has_caller:
            self.owner.await_due()  # --jitter
        while True:
            lease = waiter.lease = waiter.lease or run_lease(self.config, run)
            is_due = waiter.due.has_passed()
            # Without a record, an old run may be one that another host has done.
            may_create = run.forced or time.time() - run.scheduled < RECORD_LIFE
            try:
                if lease.acquire(is_due, eager=waiter.wakes > 0, create=may_create):
                    waiter.turns.append(lease)
            except Failure as error:
                waiter.lease = None
                self.owner.reread_config()
                self.await_store(str(error), lease.interval())
                continue
            if is_due:
                waiter.wakes = 0
            self.note(lease)
            waiter.handle_events()
            if lease.is_ours:
                return
            if is_due and lease.names_us(lease.record):
                continue  # the answer was too slow to leave enough of the lease
            if not lease.text and not may_create:
                self.owner.hold(FLEET_UNKNOWN)
            self.owner.go_to_background()
            self.owner.ensure_saved()
            soonest = max(waiter.due.left(), lease.free_at() - time.monotonic())
            waiter.sleep(soonest if 0 < soonest < lease.interval() else lease.interval())

    def note(self, lease: Lease) -> None:
        """Keep what -l shows of the run up to date."""
        run, record = self.run, lease.record
        before = encode_progress(run)
        run.attempts = max(run.attempts, record.attempts)
        run.failures = max(run.failures, record.failures)
        run.fleet_host = "" if record.holder == lease.me else record.holder.rpartition(":")[0][:64]
        if not (lease.is_ours and run.lock):  # else the trouble may be with the lock, which is next
            run.trouble = ""
        if encode_progress(run) != before:
            self.owner.state.commit()

    def await_store(self, trouble: str, seconds: float) -> None:
        """Say why the store can't be used, and wait a while without any turn."""
        run = self.run
        self.waiter.release_turns()
        self.owner.console.warn(f"{trouble}; the run is saved, and starts when that is put right")
        if run.trouble != printable(trouble)[:150]:
            run.trouble, run.fleet_host = printable(trouble)[:150], ""
            self.owner.state.commit()
        self.waiter.handle_events()
        self.owner.go_to_background()
        self.waiter.sleep(seconds)

    def tell_fleet(self) -> bool:
        """Tell the fleet how the run has ended. Return False if that must be tried again."""
        run, waiter = self.run, self.waiter
        ends_everywhere = run.outcome in ("succeeded", "expired", "skipped", "superseded")
        if not (ends_everywhere or waiter.interrupted) or run.note == PAUSED:
            return True
        lease = waiter.lease or run_lease(self.config, run)
        succeeded = run.outcome == "succeeded"
        # Unreported, the record must stay `running`: a release would invite another host.
        waiter.turns = [turn for turn in waiter.turns if turn is not lease]
        try:
            lease.finish("done" if succeeded else "cancelled", displace=succeeded)
        except Failure as error:
            promise = "; the success will be reported later" if succeeded else ""
            self.owner.console.warn(f"{error}{promise}")
            self.owner.reread_config()
            return not succeeded
        return True

    def had_ended_already(self) -> bool:
        """Tell whether another host had ended the run before this one came to it."""
        lease = self.waiter.lease
        is_new = not (self.waiter.has_waited or self.run.began)
        return bool(is_new and lease and lease.record.holder != lease.me)


def has_newer(run: Run, spool: Spool) -> bool:
    """Tell whether a later run of the same job has been, or will be, attempted here."""
    if not is_plausible(run.started):
        return False
    twins = (state.run for state in saved_runs_of_job(run, spool))
    others: list[Run | Entry] = [twin for twin in twins if twin.attempts or not twin.skip_if_busy]
    history = History()
    history.add_log(list(spool.log.entries(run.scheduled, logged_command(run.args)))[::-1])
    limit = FOREVER
    for known in reversed(history.runs.values()):
        entry = known.first
        if entry.id == run.id and is_plausible(entry.written):
            limit = entry.written + 2  # above this entry, a later time comes from a fast clock
        elif is_same_job(entry, run) and entry.started < limit and entry.event in ATTEMPTED:
            others.append(entry)
    return any(is_plausible(other.started) and is_newer(other, run) for other in others)


def has_own_redirect(run: Run) -> bool:
    """Tell whether a run's command is shell text that may write a `>` file."""
    return ">" in shell_text_in(run.args)


class AttemptGate:
    """All that an attempt waits for: its time, its input, its turns and the job's other runs."""

    def __init__(self, owner: Owner, fleet: FleetRun | None) -> None:
        self.owner, self.run, self.fleet = owner, owner.run, fleet
        self.records, self.waiter, self.spool = owner.records, owner.waiter, owner.account.spool
        self.has_counted = False  # the runs like it, while waiting for a turn
        self.has_met_other = False  # a run that had a turn or an attempt before ours
        # A made-up run waits for a lock, as that may be held by its own job's retry.
        self.may_skip = self.run.skip_if_busy and not is_claims_tag(self.run.launch)

    def wait_until_allowed(self) -> None:
        """Wait until an attempt may start, with all the turns that it needs."""
        run, owner = self.run, self.owner
        pause = owner.find_pause()
        if pause and owner.has_caller:
            self.skip_or_queue(pause)
        if run.latest and not run.skip_if_busy:
            self.supersede(patiently=False)
        if pause:
            owner.go_to_background(is_paused=True)
            self.waiter.sleep(min(pause.left(), MINUTE))  # it is one that can't be queued
            raise TurnLost
        if self.fleet:
            self.fleet.await_lease()
        owner.await_due()
        if not owner.has_caller:
            owner.await_input()
            owner.input.stop_listening()
            if owner.input.lost:
                owner.hold(owner.input.lost)
            owner.reread_config()
            owner.ensure_saved()
        # Turns are always taken in this order, so that two runs can't wait for each other.
        if run.lock:
            self.take(Ticket(self.spool, "lock", run.lock), self.may_skip)
        if run.flock:
            self.take(FileLock(os.path.join(run.folder(), run.flock)), self.may_skip)
        if run.latest:
            self.take(Ticket(self.spool, "latest", run.folder(), *run.args), may_skip=False)
        else:
            self.take_file_turn()
        if run.lock and self.fleet:
            self.take_fleet_lock(self.fleet)
        if run.latest:
            self.supersede(patiently=True)
        if owner.has_caller and (self.has_met_other or (run.latest and run.shell)):
            drop_foreign_output(run)
        if self.waiter.has_waited and not self.fleet and (ending := self.records.sync_mirror()):
            raise RunEnded(ending)
        self.waiter.handle_events()
        if self.waiter.has_waited:
            if owner.find_pause():
                raise TurnLost
            for path in Pauses(owner.account).exemptions(run):
                remove(path)

    def skip_or_queue(self, pause: Pause) -> None:
        """Skip a new run that has come due in a pause, or say that it is to be queued."""
        run, console = self.run, self.owner.console
        is_skipped = pause.skip and not is_claims_tag(run.launch)
        text = f"{pause.describe()}, so the run is {'skipped' if is_skipped else 'queued'}"
        self.records.tell_scheduler("notice", text)
        if (console.verbose or os.isatty(2)) and not run.scheduler:
            console.warn(text)
        run.note = PAUSED
        if is_skipped:
            raise RunEnded("skipped")

    def take(self, turn: Turn, may_skip: bool) -> None:
        """Wait for a turn, or end a run that is to be skipped rather than wait."""
        self.waiter.turns.append(turn)
        while not turn.acquire():
            self.has_met_other = True
            if may_skip and not self.run.attempts and turn.is_busy():
                raise RunEnded("skipped")
            # In a backlog it is the only waiter already.
            if turn.busy_for() > HUNG and not self.run.queue and not self.has_counted:
                self.has_counted = True
                self.owner.check_crowding()
            self.waiter.until(turn.is_free, turn.next_look())

    def take_fleet_lock(self, fleet: FleetRun) -> None:
        """Take the turn of --lock on all hosts."""
        run, config = self.run, self.owner.account.config
        lock = Lease(config, run, fleet_key(config, self.spool.user, ".lock", run.lock))
        try:
            self.take(lock, self.may_skip)
        except Failure as error:
            fleet.await_store(str(error), lock.interval())
            raise TurnLost from None
        run.trouble = ""

    def take_file_turn(self) -> None:
        """Keep a late attempt whose line has a `>` file apart from its job's other attempts."""
        run, has_caller = self.run, self.owner.has_caller
        if ">" not in "".join((*run.shell, shell_text_in(run.args))) and not run.replaces_output():
            return
        if has_caller and len(self.spool.index.items(run)) < 2:
            return
        tail, twins = tail_of(run), saved_runs_of_job(run, self.spool, most=20)
        texts = (shell_text_in(run.args), tail.text if tail else "")
        is_late = not has_caller or run.launch
        has_late_twin = any(twin.run.daemon or twin.run.launch or not twin.owned for twin in twins)
        if any(map(replacing_redirects, texts)) and (is_late or has_late_twin):
            self.take(Ticket(self.spool, "file", run.folder(), *run.args), may_skip=False)
            for twin in saved_runs_of_job(run, self.spool, most=20):
                self.wait_for_attempt(twin)  # a punctual one may have no ticket
        elif has_caller and run.stdout[0] == "replace":
            for twin in twins:
                if is_claims_tag(twin.run.launch) and twin.run.stdout[:2] == run.stdout[:2]:
                    self.wait_for_attempt(twin)

    def supersede(self, patiently: bool) -> None:
        """Under --latest, give way to a newer run, or else end the older ones."""
        run = self.run
        if has_newer(run, self.spool):
            raise RunEnded("superseded")
        for twin in saved_runs_of_job(run, self.spool):
            # A run from the future that is already saved is older than one that begins now.
            is_misdated = not (self.waiter.has_waited or is_plausible(twin.run.started))
            if is_misdated or (is_plausible(run.started) and is_newer(run, twin.run)):
                if patiently:
                    self.wait_for_attempt(twin)
                with ignoring(Failure, OSError):
                    end_run(twin, "superseded", wait=False)

    def wait_for_attempt(self, other: StateFile) -> None:
        """Wait for the end of another run's attempt."""
        self.has_met_other = True
        self.waiter.until(lambda: not (other.look() and other.run.attempt().is_alive()), poll=1)


class Guard:
    """Carries a run through to its end: the retry loop, and the controls that bear on it."""

    def __init__(self, owner: Owner) -> None:
        self.owner, self.run = owner, owner.run
        self.records, self.waiter, self.spool = owner.records, owner.waiter, owner.account.spool
        self.fleet = FleetRun(owner) if self.run.once else None
        self.defaults: dict[str, str] = {}  # for the variables that the run lacks
        self.gate = AttemptGate(owner, self.fleet)
        self.errors: LastErrors | None = None  # of the attempt that has yet to be recorded
        self.error_files: ErrorFiles | None = None

    def begin(self, stdin: StdinUsers) -> None:
        """Save a new run."""
        self.owner.begin(stdin)
        self.waiter.due.reset(self.jitter())

    def resume(self, handover: Handover, is_daemon: bool = False) -> None:
        """Take over a run that has no owner."""
        run, config = self.run, self.owner.account.config
        self.defaults = {"PATH": config.path if os.geteuid() else config.supath}
        self.owner.resume(handover, is_daemon)
        self.waiter.wait_for_orphan()
        run.attempt_pid = 0
        is_unrecorded = run.began > run.wrote and not self.records.output.has_spared_file()
        if is_unrecorded and has_own_redirect(run):  # that attempt was cut short
            run.wrote = time.time()
        if run.replaces_output() and not (run.stamps or run.outcome):
            # The first attempt was cut short. What changed the file after that was not the job.
            until = max(run.alive, run.started) + 2 * HEARTBEAT
            run.stamps = stamp_outputs(run, 0 if has_newer(run, self.spool) else until)
            self.owner.state.commit()

    def loop(self) -> int:
        """Make attempts until the run has an outcome, and return the exit status.

        Where it would wait, one of many runs raises MustQueue instead: -> QUEUED.
        """
        while not self.run.outcome:
            try:
                result = self.attempt()  # STARTING, STANDBY or WAITING -> RUNNING or RETRYING
                if not self.record_if_succeeded(result):  # -> ENDING
                    self.record_failure(result)  # -> WAITING
                    self.owner.go_to_background()  # a wrapper exits here, and its daemon goes on
                    self.mirror_large_input()
            except RunEnded as ended:  # -> ENDING
                self.run.owes_rest = ended.outcome == "elsewhere" and self.must_follow_fleet()
                self.records.record_outcome(ended.outcome)
            except TurnLost:  # back to the end of the queues
                self.waiter.release_turns()
        return self.finish()

    def finish(self) -> int:
        """Have the run's ending recorded, and return the exit status for its caller."""
        status = EXIT_STATUSES.get(self.run.outcome, 0)
        if self.fleet and self.fleet.had_ended_already():
            status = 0
        if self.owner.has_caller:
            spoilt = self.tail_with_touched_file()
            if not status and (spoilt or self.must_stop_chain()):
                status = EXIT_RETRYING
            if status:
                break_pipeline(self.run)
            if spoilt:
                self.records.report_tail(FILE_TOUCHED, spoilt.text)
        if not self.fleet:
            return RunFinisher(self.owner).close(status)
        return RunFinisher(self.owner).close(status, self.fleet.tell_fleet)

    def must_follow_fleet(self) -> bool:
        """Tell whether a standby is to stand by for the next job of its line too."""
        tail = tail_of(self.run)
        # Without its line, that job would go by the present minute, which differs between hosts.
        return bool(tail and tail.is_fleets and self.run.line and not self.owner.has_caller)

    def must_stop_chain(self) -> bool:
        """Tell whether an && follows that must not run, though we have no failure to report."""
        if self.run.outcome == "skipped" and (self.run.flock or self.run.note == PAUSED):
            return bool((tail := tail_of(self.run)) and tail.has_chain)
        tail = tail_of(self.run) if self.run.outcome == "superseded" else None
        if tail and tail.has_chain and not tail.calls:  # a guarded job is still owed
            return True
        is_done = self.run.outcome == "elsewhere"
        is_over = is_done or (self.fleet and self.fleet.had_ended_already())
        tail = tail_of(self.run) if is_over else None
        return bool(tail and tail.has_chain and not (is_done and tail.is_fleets))

    def tail_with_touched_file(self) -> Tail | None:
        """Return the && chain of a made-up run, if a newer run's shell has emptied its file."""
        run = self.run
        tail = tail_of(run) if run.outcome == "succeeded" and is_claims_tag(run.launch) else None
        if not (tail and tail.has_chain and has_fixed_file(run.shell[1])):
            return None
        history = History.read(self.spool.under(run.host), run.started, logged_command(run.args))
        later = (known.last for known in history.runs.values() if known.last.started > run.started)
        lines = {command_digest(e.line) for e in later if e.id != run.id and is_same_job(e, run)}
        is_touched = lines & {command_digest(run.line), ""}
        is_read = any(may_be_read for _, may_be_read in replacing_redirects(run.shell[1]))
        return tail if is_touched and is_read else None

    def attempt(self) -> Result:
        """Make the next attempt, when it is allowed. A lack of files or memory is a failure too."""
        run, owner = self.run, self.owner
        try:
            self.gate.wait_until_allowed()
            run.attempts += 1
            args, streams = self.arguments(), owner.open_streams()
            self.error_files = ErrorFiles(run)
            self.errors = LastErrors(
                streams, is_shared="scheduler" in (run.stdout[0], run.stderr[0])
            )
            self.records.tell_scheduler("started" if run.attempts == 1 else "retrying")
            env = self.defaults | run.environment() | {"NOEXCUSES_ATTEMPT": str(run.attempts)}
            env.pop(GIVEN_VARIABLE, None)
            job = owner.spawn(args, env, streams)
            result = Attempt(owner, job, self.errors).carry_out()
        except (Failure, OSError) as error:
            result = Result(problem=f"cannot start: {explain(error)}")
        if result.status == NOT_STARTED:
            owner.console.error(result.problem)
        return result

    def arguments(self) -> Sequence[str]:
        """Return the next attempt's command. Late shell text must spare a newer run's file."""
        run = self.run
        if (self.owner.has_caller and not run.launch) or not has_own_redirect(run):
            return run.args
        tail = tail_of(run)
        if tail and tail.has_chain and self.owner.has_caller:  # nothing would keep it from running
            return run.args
        text = self.records.output.divert(run.args[-1], overtaken_at(run, self.spool))
        return (*run.args[:-1], text)

    def finish_errors(self) -> bytes:
        """Return the end of the last attempt's stderr, once all of it has been passed on."""
        errors, self.errors = self.errors, None
        files, self.error_files = self.error_files, None
        text = errors.finish() if errors else b""
        return text or (files.added() if files and not self.run.outcome else b"")

    def jitter(self) -> float:
        """Return a random number of seconds, up to --jitter."""
        return self.run.jitter * int.from_bytes(os.urandom(4), "big") / 2**32

    def written_paths(self) -> list[str]:
        """List the files that the last attempt's redirections have written, outside the spool."""
        run = self.run
        direct = ("append", "replace") if self.owner.has_caller else ("append",)
        paths = [run.stdout[1]] if run.stdout[0] in direct else []
        files = written_files(shell_text_in(run.args), run.environment(), run.folder())
        return paths + [path for path, _, _ in files]

    def record_if_succeeded(self, result: Result) -> bool:
        """Make an attempt's success durable, if it was one. Return whether that is done."""
        input_read = self.owner.input.close_reader()
        if result.succeeded:
            try:
                self.owner.sync_files(self.written_paths())
                self.run.input_read = input_read
                self.run.by_daemon = not self.owner.has_caller
                self.run.owes_rest = self.run.by_daemon and bool(tail_of(self.run))
                self.run.interrupted |= self.owner.has_caller and self.waiter.stopping
                self.records.record_success(result.status)
            except OSError as error:
                result.problem = f"its output could not be saved: {explain(error)}"
        if self.run.outcome:
            self.finish_errors()
            if self.run.failures:
                self.spool.keep_error(self.run.id, b"")
        return bool(self.run.outcome)

    def record_failure(self, result: Result) -> None:
        """Record a failed attempt, and plan the next. Raise if there is to be none."""
        run, waiter = self.run, self.waiter
        run.status, run.attempt_pid = result.status, 0
        error = self.finish_errors()
        if result.cancelled:
            raise RunEnded("cancelled")
        delay = max(run.next_delay() - result.took, run.mindelay)
        has_started = result.took > 0
        is_asked_for = has_started and waiter.wakes  # -x came during the attempt
        waiter.due.reset(0 if is_asked_for else delay + self.jitter())
        run.failures += 1
        run.note, run.due = result.problem, time.time() + waiter.due.left()
        run.stopped = waiter.stopping
        run.interrupted |= self.owner.has_caller and waiter.stopping
        run.reboots = run.reboots if waiter.stopping else 0
        if self.owner.has_caller:
            run.stamps = stamp_outputs(run)
        may_have_written = self.owner.has_caller or has_own_redirect(run)
        if may_have_written and not self.records.output.has_spared_file():
            run.wrote = time.time()
        self.owner.state.commit()
        self.records.output.replay(first=self.owner.has_caller)
        self.records.output.shorten()  # before the log needs the room
        self.spool.keep_error(run.id, error)
        self.records.log("failed", run.note)
        if waiter.lease:
            waiter.lease.retry_delay = 0 if waiter.stopping else delay
        waiter.release_turns()
        self.records.notify("failed")
        if ending := self.records.sync_mirror():
            raise RunEnded(ending)
        if waiter.stopping:
            raise ExitProcess(-signal.SIGTERM)
        if run.is_out_of_attempts():
            raise RunEnded("expired")

    def mirror_large_input(self) -> None:
        """Copy to the mirror what was too large to keep the caller waiting for."""
        if self.run.input_size > SMALL_INPUT:
            self.records.sync_mirror(largest=self.run.input_size)
        self.owner.account.mirror_down = False  # the next attempt asks it afresh


# ==================================================================================================
# Restarting
#
# Gives a new owner to a run that has none: for -x and -R through a DaemonStarter, and after a
# kill through the sweep that guarded jobs leave behind.
# ==================================================================================================

BOOT_LOOP = "its last three attempts each ended with a reboot or a crash of the machine"


def count_reboot(state: StateFile) -> None:
    """Note whether a taken run's last attempt ended with the machine, and stop a boot loop."""
    run = state.run
    if run.outcome or not (run.attempt_pid or run.stopped):
        return
    run.stopped = False
    # A container's new pid namespace can have the number of its last one.
    if run.boot == this_boot() and run.born > Process(1).born - HALF_TICK:
        run.reboots = 0
    else:
        run.attempt_pid, run.reboots = 0, run.reboots + 1
    if run.reboots >= 3 and not run.scheduler:  # to a container, restarts are routine
        run.held = BOOT_LOOP
    state.commit()


class DaemonStarter:
    """Starts or wakes daemons for -x and -R, `stagger` apart, without waiting for that."""

    def __init__(self, stagger: int, console: Console) -> None:
        self.stagger, self.console = stagger, console
        self.offset = 0  # seconds from now to the next job's start
        self.mirror_down = False  # -R has just waited for it in vain
        self.try_all = False  # for -x all
        self.children: list[Child] = []
        self.sleepers: list[tuple[int, StateFile]] = []

    def next_offset(self) -> int:
        """Return the next job's place in time."""
        self.offset += self.stagger
        return self.offset - self.stagger

    def hand_over(self, state: StateFile, named: bool) -> None:
        """Give a run that we have taken to a new process.

        That is a fresh program: a user's daemon must hold nothing of root's memory.
        """

        def start(_: int) -> None:
            drop_inherited(2, state.fd)
            os.set_inheritable(state.fd, True)
            with self.console.carrying_on(state.path):
                os.execve(sys.executable, [sys.executable, sys.argv[0], title_of(state.run)], env)
            raise Failure

        finding_us = ("PYTHONPATH", "PYTHONUSERBASE", "HOME", TRUST_VARIABLE)  # not for the job
        env = {name: os.environ[name] for name in finding_us if name in os.environ}
        handover = Handover(fd=state.fd, path=state.path, named=named, try_all=self.try_all)
        handover.start_after = self.next_offset()
        # Later, the mirror may be back, with an adoption.
        handover.mirror_down = self.mirror_down and handover.start_after < MOUNT_TIME
        env[HANDOVER_VARIABLE] = HANDOVER_CODEC.pack(handover)
        try:
            self.children.append(Child(start))
        finally:
            state.release()

    def start(self, state: StateFile, named: bool = False, wake: bool = False) -> bool:
        """Give a run an owner if it has none, or wake its daemon. Return whether we did."""
        was_owned, deadline = state.owned, Deadline(2)
        while True:
            with acting_as(find_user(state.uid)):
                is_taken = not (state.perl and state.owned) and state.take()
                if not is_taken and not state.look():
                    return False
            run = state.run
            if is_taken:
                return self.start_taken(state, named)
            if not (wake and was_owned):
                return False  # another -x or -R has just taken it
            if run.machine != this_machine():
                raise Failure(f"its daemon is alive on {run.machine}")
            is_alive = state.owner().is_alive()
            if is_alive and run.daemon:
                self.sleepers.append((self.next_offset(), state))
                return True
            # Otherwise a failed first attempt is handing over to its daemon, or the owner is dying.
            if (is_alive and state.phase() not in Phase.OUTSTANDING) or deadline.has_passed():
                self.console.warn(f"pid {run.pid} is still busy with its first attempt")
                return False
            sleep(0.02)

    def start_taken(self, state: StateFile, named: bool) -> bool:
        """Hand over a run that we have taken, unless it is held. Return whether we did."""
        count_reboot(state)
        if named or not state.run.hold_reason():
            self.hand_over(state, named)
            return True
        state.release()
        # The line at boot has -q, and nobody has been told of a boot loop yet.
        say = self.console.tell if state.run.held == BOOT_LOOP else self.console.warn
        say(held_message(state.run))
        return False

    def wake(self, state: StateFile) -> None:
        """Tell a daemon to try now."""
        with ignoring(Failure):
            as_user(state.uid, 5, lambda: state.owner().send(signal.SIGHUP))

    def finish(self) -> None:
        """Wake the sleepers, and wait a little for the new daemons to be up."""

        def wake_later(_: int) -> None:
            drop_inherited()
            for due, state in later:
                sleep(due.left())
                self.wake(state)

        later = [(Deadline(offset), state) for offset, state in self.sleepers if offset]
        for offset, state in self.sleepers:
            if not offset:
                self.wake(state)
        if later:
            Child(wake_later)
        poll_until(lambda: all(child.has_ended() for child in self.children), 10)
        if any(child.has_ended() and child.status for child in self.children):
            self.console.failed = self.console.may_pass = True


def claims_last(states: Iterable[StateFile]) -> list[StateFile]:
    """Put claims after runs. A claim waits for its line's earlier runs only once they are owned."""
    return sorted(states, key=lambda state: state.is_claim())


def maintain_log(log: Log, config: Config) -> None:
    """Rotate a log and bring its Summary up to date, unless another process is at that."""
    paths = list(filter(is_own, log.paths()))
    if len(paths) < 2 and sum(map(os.path.getsize, paths)) < MIB:
        return
    private = log.spool.private_folder(os.path.dirname(paths[0]), make=True)
    with auto_close(os.open(private, os.O_RDONLY)) as fd:
        if try_lock(fd, fcntl.LOCK_EX):
            os.nice(10)
            Summary(log).read()
            if config.rotate:
                rotate_log(log)


def start_sweep(account: Account) -> None:
    """Have a child tidy the spool and revive daemons, unless one has in the last minute.

    Once an hour it maintains the log too.
    """

    def sweep(_: int) -> None:
        drop_inherited(fd)
        set_title("noexcuses: sweep")
        spool = account.spool.under(account.host)
        states = spool.states()
        spool.index.repair(states)
        spool.tidy(account.config.keep)
        revive(states, account)
        if time.time() // HOUR != swept // HOUR:
            os.close(fd)  # the next sweep need not wait for this
            maintain_log(spool.log, account.config)
            if account.config.mirror and not account.mirror_down:
                remote = account.mirror().remote.log
                call_in_child(lambda: maintain_log(remote, account.config), 10 * MINUTE)

    private = "".join(account.spool.private_folders()[:1])
    path = f"{private}/swept"
    with ignoring(OSError):
        swept = os.stat(path).st_mtime if private and os.path.exists(path) else 0
        if not private or abs(time.time() - swept) < MINUTE:
            return
        with auto_close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
            if try_lock(fd, fcntl.LOCK_EX):
                make_private(fd)
                os.utime(fd)
                Child(sweep).leave(MOUNT_TIME)


def revive(states: list[StateFile], account: Account) -> None:
    """Give a new daemon to each run, and each backlog, whose owner was killed in this boot."""
    starter, boot = DaemonStarter(0, Console(mute=True)), this_boot()
    # One whose daemon was stopped on purpose has a parked run.
    parked = (state.run for state in states if state.run.parked and state.run.boot == boot)
    backlogs = {(run.program(), run.queue) for run in parked}
    for state in states:
        run = state.run
        if run.boot != boot or run.host != account.host or run.parked:
            continue
        if state.phase() == Phase.QUEUED:
            is_seen = (run.program(), run.queue) in backlogs
            backlogs.add((run.program(), run.queue))
            if is_seen or QueueFile(account.spool, run, run.queue).is_served():
                continue
        elif state.phase() not in (Phase.CUT_SHORT, Phase.STOPPED):
            continue
        with ignoring(Failure, OSError):
            starter.offset = int(min(max(run.due - time.time(), 0), run.next_delay()))
            starter.start(state)


def queue_crowds(states: list[StateFile], spool: Spool) -> set[str]:
    """Queue those of a user's stopped runs that are too many for a daemon each, as for -x all.

    Return the ids of the runs that -x all must leave to a backlog: all in it but one, and the job's
    first few, which its daemon wakes in their turn.
    """
    jobs: dict[str, list[StateFile]] = {}
    for state in states:
        spool.index.add(state)  # an earlier release's are not in it
        is_special = state.perl or state.is_claim() or state.run.outcome
        if not is_special and state.phase() != Phase.HELD:
            jobs.setdefault(state.run.queue or IndexItem.of(state.run).key, []).append(state)
    left_alone = set()
    for key, runs in jobs.items():
        if any(s.run.queue for s in runs) or is_crowd(IndexItem.of(s.run) for s in runs):
            for state in runs:
                if state.phase() in (Phase.CUT_SHORT, Phase.STOPPED) and state.take():
                    state.run.queue = key
                    state.commit()
                    state.release()
        # Starting one queued run reaches its backlog's daemon, or makes one.
        if messenger := next((state for state in runs if state.phase() == Phase.QUEUED), None):
            others = (state.run for state in runs if state is not messenger)
            left_alone |= {run.id for run in others if run.queue or not run.once}
    return left_alone


# ==================================================================================================
# Backlogs
#
# A job's runs beyond the first few have no daemon of their own. A Backlog takes them in turn.
# guard_run() is where every run begins, and joins one if it must.
# ==================================================================================================

PROBES = 3  # the failed attempts after which a backlog waits for its delay


class Backlog:
    """The queued runs of one job, and the one daemon that takes them in turn.

    It makes a pass after each delay: the oldest run, and then others in rotation, so that one which
    always fails blocks none. PROBES failures end the pass. After a success, or for -x all, every
    run gets an attempt, oldest first. Between passes it owns the oldest run, like any daemon.
    A run that is paused counts as a failure, and the end of its pause is like -x all.
    """

    def __init__(self, owner: Owner) -> None:
        self.run, self.key = owner.run, owner.run.queue
        self.account, self.signals = owner.account, owner.signals
        self.spool = owner.account.spool.under(owner.run.host)
        self.file = QueueFile(self.spool, self.run, self.key, make=True)
        self.due = Deadline(0, time.CLOCK_BOOTTIME)  # of the next pass
        self.last_tried = ""  # the item of the last run that was tried in rotation
        self.paused_args: Sequence[str] = ()  # of the last run that has met a pause
        self.delay = 0.0  # what the runs that were tried in this pass have asked for
        self.tries_all = self.is_eager = False  # in this pass; is_eager skips the fleet's delays
        self.leases: dict[str, Lease] = {}  # by run id: a takeover must watch a record for a while
        self.saved_ids: set[str] = set()  # of its runs, when we last looked
        self.looked = time.time()
        self.outbox = Outbox()

    def join(self, owner: Owner, status: int, try_all: bool = False) -> bool:
        """Queue a run, and become the backlog's daemon if it has none. Then return True.

        If it has one, raise ExitProcess with status. False means that it can't be used.
        """
        owner.waiter.release_turns()
        owner.leave_caller()
        can_wait = self.run.attempts or self.run.once or owner.find_pause()
        request = QueueFile.NEW_RUNS if can_wait else QueueFile.TRY_NEW
        request = QueueFile.TRY_ALL if try_all else request
        try:
            with self.file.mutex():
                if not owner.state.commit():
                    return False
                is_ours = self.file.lock()
                weaker = QueueFile.REQUESTS[: QueueFile.REQUESTS.index(request)]
                self.file.swap_request(b"".join(weaker), request)
                if not is_ours:
                    owner.release()
        except OSError:
            return False
        if not is_ours:
            self.file.wake(signal.SIGCHLD if request == QueueFile.NEW_RUNS else signal.SIGHUP)
            raise ExitProcess(status)
        owner.keeps.append(self.file.fd)
        owner.detach(status)
        self.file.sign()
        has_missed_wake = self.file.request() not in (request, b"")  # before we had signed
        self.due.reset(owner.waiter.due.left() if self.run.failures and not has_missed_wake else 0)
        owner.release()
        return True

    def serve(self) -> int:
        """Make passes until no run is left, and return the exit status."""
        while True:
            try:
                oldest = self.take_oldest()
                if not oldest:
                    self.report()
                    return 0
                if self.with_run(oldest, self.wait_with):
                    self.make_pass()
                    start_sweep(self.account)
            except OSError:
                self.idle_waiter().sleep(1)

    def take_oldest(self) -> Owner | None:
        """Become the owner of the oldest run. If there is none, stop being the backlog's daemon."""
        if not self.keep_file():
            return None
        with self.file.mutex():  # or a run that is queued just now would be stranded
            oldest = next(filter(None, map(self.take, self.queued())), None)
            if not oldest:
                self.file.release()
            return oldest

    def keep_file(self) -> bool:
        """Make our QueueFile again if it has been deleted. Return whether we have one."""
        if not is_linked(self.file.fd, self.file.path):
            self.file = QueueFile(self.spool, self.run, self.key, make=True)
            with ignoring(FileNotFoundError), self.file.mutex():
                if self.file.lock():
                    self.file.sign()
        return self.file.fd >= 0

    def do_chores(self) -> None:
        """Do the chores of a wait between two passes."""
        with ignoring(OSError):
            self.keep_file()
        self.report()
        if self.paused_args and not Pauses(self.account).find(self.run.host, self.paused_args):
            self.file.swap_request(b"".join(QueueFile.REQUESTS), QueueFile.TRY_ALL)
            self.paused_args = ()
            self.due.reset(0)

    def report(self) -> None:
        """Send the summary of withheld mails, and tell of runs whose files have been deleted."""
        self.outbox.send_summary()
        with ignoring(OSError):
            if count := self.count_vanished():
                records = RunRecords(StateFile(self.run), self.account)
                text = f"{count} queued run(s) have vanished from the spool, and can't be retried"
                records.tell_scheduler("notice", text)
                hint = "To list the runs that the log doesn't account for: noexcuses --unsure -M 7d"
                records.mail(f"lost: {quote_all(self.run.args)}", [f"{text}.\n{hint}\n".encode()])

    def count_vanished(self) -> int:
        """Count the runs that have gone without an ending since the last look."""
        now = time.time()
        saved = Spool(self.spool.folders, self.spool.host, self.spool.user).state_ids()
        gone = self.saved_ids - saved
        if gone:
            gone -= ids_of_daemons()  # they save their runs again
            gone -= {e.id for e in self.spool.log.entries(self.looked) if e.event in ENDINGS}
        self.saved_ids, self.looked = saved & {item.id for item in self.queued()}, now
        return len(gone)

    def queued(self) -> list[IndexItem]:
        """List the runs that may be in this backlog, oldest first."""
        return [item for item in self.spool.index.items(self.run) if self.key in item.keys]

    def take(self, item: IndexItem) -> Owner | None:
        """Become the owner of a run, if it is queued here."""
        for state in self.spool.states_of([item.id]):
            if state.run.queue != self.key or state.phase() not in (Phase.QUEUED, Phase.STOPPED):
                continue
            with ignoring(Failure):
                if state.take():
                    count_reboot(state)
                    state.run.given = self.run.given  # in case the scheduler has gone
                    return Owner(state, Account.of_saved_run(state), self.signals, has_caller=False)
        return None

    def with_run(self, owner: Owner, work: Callable[[Guard], bool]) -> bool:
        """Resume a run that we have taken, do work with it, and let go of it again."""

        def resume_and_work() -> bool:
            guard.resume(Handover(), is_daemon=True)
            return work(guard)

        guard, owner.records.outbox = Guard(owner), self.outbox
        try:
            return owner.serve(resume_and_work)
        except ExitProcess as leave:
            if leave.status < 0:
                raise
            return False  # it is held now
        except Failure as error:  # it is held, or its input has changed owner
            owner.run.held = owner.run.held or str(error)[:150]
            return False
        finally:
            owner.release()
            if owner.waiter.stopping:  # that run has ended after all; the next one must not start
                self.signals.pending.add(signal.SIGTERM)

    def wait_with(self, guard: Guard) -> bool:
        """Wait with a run until the next pass is due. Return False if the run ends first."""
        run, guard.waiter.due = guard.run, self.due
        run.due = time.time() + max(self.due.left(), 0)
        guard.owner.state.commit()
        try:
            if not run.outcome:
                guard.owner.await_due(self.do_chores)
                return True
        except RunEnded as ended:
            guard.records.record_outcome(ended.outcome)
        guard.loop()
        return False

    def try_once(self, guard: Guard) -> bool:
        """Give a run one attempt, or one look at the fleet's store. Return whether it has ended."""
        run, waiter = guard.run, guard.waiter
        began = run.began
        waiter.lease, waiter.wakes = self.leases.pop(run.id, None), self.is_eager
        if waiter.lease:
            waiter.lease.run = run
        try:
            guard.loop()
        except MustQueue:
            if waiter.lease and len(self.leases) < 100:
                self.leases[run.id] = waiter.lease
            if pause := guard.owner.find_pause():
                self.paused_args = run.args
                self.delay = max(self.delay, min(pause.left(), max(run.delay, MINUTE)))
            elif run.began != began or not run.once:
                self.delay = max(self.delay, waiter.due.left(), 0.01)
            else:
                self.delay = max(self.delay, run_lease(guard.owner.account.config, run).interval())
            return False
        self.tries_all = self.tries_all or run.outcome == "succeeded"
        return True

    def make_pass(self) -> None:
        """Give some of the runs an attempt, or all of them; and plan the next pass."""
        self.delay, self.tries_all, self.is_eager = 0.0, False, False
        left, failures = self.queued(), 0
        while left and (self.tries_all or failures < PROBES):
            if self.file.swap_request(QueueFile.TRY_ALL, QueueFile.NOTHING):
                left, self.tries_all, self.is_eager = self.queued(), True, True
                continue
            item = left[0]
            if failures and not self.tries_all:
                item = next((each for each in left if each.name > self.last_tried), item)
                self.last_tried = item.name
            left.remove(item)
            owner = self.take(item)
            has_ended = self.with_run(owner, self.try_once) if owner else self.wake_own_daemon(item)
            failures += 0 if has_ended else 1
        while self.file.swap_request(QueueFile.TRY_NEW, QueueFile.NEW_RUNS):
            self.make_first_attempts()
        self.due.reset(self.delay)

    def make_first_attempts(self) -> None:
        """Give an attempt to each run that has had none, as it was queued behind a lock."""
        for item in self.queued():
            is_new = any(not state.run.attempts for state in self.spool.states_of([item.id]))
            if is_new and (owner := self.take(item)):
                self.with_run(owner, self.try_once)

    def wake_own_daemon(self, item: IndexItem) -> bool:
        """Have one of the job's first few runs tried, in its place. Return False if that fails.

        After a failure its daemon queues it here.
        """
        states = self.spool.states_of([item.id]) if self.key == item.key else []
        state = next((each for each in states if each.phase() == Phase.WAITING), None)
        if not state or not state.run.daemon or state.run.queue or state.run.once:
            return True
        failures, is_gone = state.run.failures, False

        def has_been_tried() -> bool:
            nonlocal is_gone
            is_gone = not state.look()
            return is_gone or state.run.failures > failures or not state.owned

        state.owner().send(signal.SIGHUP)
        self.idle_waiter().until(has_been_tried, Deadline(max(state.run.delay, MINUTE)), poll=1)
        self.tries_all = self.tries_all or is_gone
        self.delay = max(self.delay, 0 if is_gone else state.run.due - time.time())
        return is_gone

    def idle_waiter(self) -> Waiter:
        """Return a waiter for the moments in which we own no run."""
        nothing = StateFile(Run(daemon=True))
        return Waiter(nothing, self.signals, Input(nothing, self.spool))


def guard_run(owner: Owner, stdin: StdinUsers | None, handover: Handover) -> int:
    """Guard a run, and perhaps its backlog, and return the exit status.

    A new run comes with its caller's stdin. One that is handed over has none.
    """
    guard, run = Guard(owner), owner.run

    def work() -> Backlog | int:
        if stdin:  # the run is new
            guard.begin(stdin)
        else:
            guard.resume(handover)
        must_queue = bool(run.queue and not (handover.named or run.outcome))
        try_all = must_queue and handover.try_all  # not if it has had its attempt by then
        while True:
            if must_queue:
                try:
                    backlog = Backlog(owner)
                    if backlog.join(owner, EXIT_RETRYING if stdin else 0, try_all):
                        return backlog
                    run.queue = ""
                    owner.detach(EXIT_RETRYING)
                    owner.waiter.sleep(1)
                except RunEnded as ended:
                    guard.records.record_outcome(ended.outcome)
            try:
                return guard.loop()
            except MustQueue:
                must_queue = True

    result = owner.serve(work)
    if isinstance(result, Backlog):
        return result.serve()
    if run.outcome == "succeeded":
        wake_backlog(run, owner.account.spool)
    return result


def wake_backlog(run: Run, spool: Spool) -> None:
    """Tell the backlog of a job that works again. Only once, as its runs may fail for good."""
    file = QueueFile(spool, run, IndexItem.of(run).key)
    if file.swap_request(QueueFile.NEW_RUNS, QueueFile.NOTHING):
        file.wake()


# ==================================================================================================
# Schedules
#
# When cron starts a line. A Dialect has all that differs between the crons, and a Schedule the
# instants that five fields stand for.
# ==================================================================================================

NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
SCHEDULE_FIELDS = (
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day of month", 1, 31, ""),
    ("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("day of week", 0, 7, "sun mon tue wed thu fri sat"),
)
LONGEST_COMMAND = 998  # bytes, in Debian's cron
LONGEST_LINE = 60_000  # for any cron: the line's input must fit into a pipe
MOST_LINES, MOST_VARIABLES = 5000, 1000  # guarded lines, and variables, in one crontab
LONGEST_STEP = 3 * HOUR  # of the clock, for which cron makes up the runs


DEBIAN_CRONPATH = "/var/spool/cron/crontabs"
LOCALE_NAMES = ("LANG", "LANGUAGE", "LC_")  # how such variables begin


class Dialect(Record):
    """All that differs between the crons. The defaults are Debian's."""

    name: str = "debian"
    title: str = "Debian's cron"
    folders: tuple[str, ...] = (DEBIAN_CRONPATH,)  # where users' crontabs may be
    system_names: str = r"[A-Za-z0-9_-]+"  # of the files that it reads in cron.d; nothing for none
    mode_mask: int = 0o7777  # a user's crontab must be 0600 in these bits
    needs_root: bool = False  # as a crontab's owner
    bad_line: str = "Debian's cron ignores the whole file"
    ignores_junk: bool = True  # after a field's last number
    has_options: bool = False  # - before a line, -n before its command, CRON_TZ and RANDOM_DELAY
    escapes: tuple[str, ...] = ("\\%", "\\\\")  # they lose their backslash; with none, % is plain
    longest_command: int = LONGEST_COMMAND
    path: str = "/usr/bin:/bin"
    fixed: tuple[str, ...] = ("LOGNAME",)  # the variables that always name the user
    inherited: tuple[str, ...] = ()  # how the daemon's variables begin that jobs get
    pam_files: tuple[str, ...] = ("cron",)
    homeless: str = "/"  # where a job starts if HOME is missing; nothing if it doesn't
    follows_clock: bool = False  # each line does, also when the clocks change
    skips_overlap: bool = False  # it skips a run while the line's previous one is alive

    def input_part(self, written: str) -> str:
        """Return a command from its first unescaped % on, even if that is between quotes."""
        pieces = pieces_of(written) if self.escapes else []
        return "".join(pieces[pieces.index("%") :]) if "%" in pieces else ""

    def spelling(self, written: str) -> list[str]:
        """List how a crontab spells each character that the shell gets of a command."""
        pieces = pieces_of(written.removesuffix(self.input_part(written)))
        return [each for piece in pieces for each in ([piece] if piece in self.escapes else piece)]

    def split_input(self, written: str) -> tuple[str, str]:
        """Return what the shell gets of a command, and the input that cron makes of the rest."""
        parts = self.input_part(written)[1:].split("\\%")
        text = "%".join(part.replace("%", "\n") for part in parts)
        if text and not text.endswith("\n"):
            text += "\n"
        return "".join(piece[-1] for piece in self.spelling(written)), text

    def escape(self, text: str) -> str:
        """Return shell text as a crontab must spell it."""
        for escape in reversed(self.escapes):
            text = text.replace(escape[1], escape)
        return text


DEBIAN = Dialect()
CRONIE = Dialect(
    name="cronie",
    title="cronie",
    folders=(DEBIAN_CRONPATH, "/var/spool/cron/tabs", "/var/cron/tabs", "/var/spool/cron"),
    system_names=r"(?!.*(~|\.rpm(save|orig|new))$)[^.#].*",
    mode_mask=0o7533,
    bad_line="cronie drops this line",
    ignores_junk=False,
    has_options=True,
    escapes=("\\%",),
    longest_command=LONGEST_LINE,
    path="/usr/bin:/bin:/usr/sbin:/sbin",
    fixed=("LOGNAME", "USER"),
    inherited=(*LOCALE_NAMES, "RANDOM_DELAY", "MAILFROM"),
    pam_files=("crond", "cronie"),
    homeless="",
)
BUSYBOX = Dialect(
    name="busybox",
    title="BusyBox's crond",
    folders=(DEBIAN_CRONPATH, "/etc/crontabs"),
    system_names="",
    mode_mask=0,
    needs_root=True,
    bad_line="BusyBox's crond ignores this line",
    escapes=(),
    longest_command=LONGEST_LINE,
    path="/usr/sbin:/usr/bin:/sbin:/bin",
    fixed=("LOGNAME", "USER"),
    inherited=("",),
    pam_files=(),
    homeless="/var/spool/cron",
    follows_clock=True,
    skips_overlap=True,
)
SCHEDULER = Dialect(  # of --cron
    name="scheduler",
    title="--cron",
    system_names="",
    bad_line="--cron refuses the whole file",
    ignores_junk=False,  # 5#2 means something else to other schedulers
    longest_command=LONGEST_LINE,
    fixed=(),
)
DIALECTS = {dialect.name: dialect for dialect in (DEBIAN, CRONIE, BUSYBOX)}


def pieces_of(written: str) -> list[str]:
    """Split a command into its characters, keeping each backslash with the one after it."""
    import re

    return re.findall(r"(?s)\\.?|.", written)


class NotImitated(Failure):
    """A schedule that cron accepts, but whose runs we can't tell."""


class Field(Record):
    """What cron makes of one of a schedule's five fields."""

    values: Sequence[int] = ()
    is_star: bool = False  # for the two day fields: it leaves the choice to the other one
    flaw: str = ""  # an error in spite of which cron keeps the line


def parse_field(text: str, dialect: Dialect, what: str, low: int, high: int, names: str) -> Field:
    """Expand a schedule's field as Debian's cron or cronie does."""
    import re

    def number(word: str) -> int:
        if word.lower() in names.split():
            return low + names.split().index(word.lower())
        if is_number(word) and low <= int(word) <= high:
            return int(word)
        raise Failure(f"bad {what} {quote(text)}")

    if dialect.has_options and "~" in text:
        raise NotImitated(f"cronie draws the {what} {quote(text)} at random; write a number")
    values = set[int]()
    for item in text.split(","):
        # Every part is optional, so this always matches a beginning of the item.
        match = next(re.finditer(r"(?a)(?:(\*)|([^\W_]*)(?:-([^\W_]*))?)(?:/([^\W_]*))?", item))
        star, first, last, step = match.groups()
        if step is not None and not ((star or last) and is_number(step) and int(step)):
            raise Failure(f"bad {what} {quote(text)}: a step follows * or a range, and is not 0")
        start = low if star else number(first)
        stop = high if star else number(first if last is None else last)
        values.update(range(start, stop + 1, int(step or 1)))
        if start > stop and dialect.has_options:  # to Debian's cron it is empty
            problem = f"cronie's versions differ on the reversed range {quote(item)}"
            raise NotImitated(f"{problem}; write it from low to high, or as a list")
        if start > stop and dialect is SCHEDULER:
            raise Failure(f"bad {what} {quote(item)}: write ranges from low to high, or a list")
        if match.end() < len(item):  # junk ends the field: 5#2 is 5
            if not dialect.ignores_junk:
                raise Failure(f"bad {what} {quote(text)}")
            break
    return Field(values=sorted(values), is_star=text.startswith("*"))


def parse_busybox_field(text: str, what: str, low: int, high: int, names: str) -> Field:
    """Expand a field as BusyBox does: round a circle from 0, keeping what precedes an error."""
    import re

    offset = low if names else 0  # January is 0, but the first of a month is 1
    size = len(names.split()) or high + 1
    value = "|".join(("[0-9]{1,9}", *names.split()))
    pattern = re.compile(rf"(?ai)(?:(\*)|({value})(?:-({value})|(?![-0-9])))(?:/([0-9]{{1,9}}))?")

    def number(word: str) -> int:
        return int(word) - offset if is_number(word) else names.split().index(word.lower())

    is_below_range = offset and re.search(r"(?<![0-9/])0+\b", text)
    if is_below_range or re.search(r"-\*|/(?![0-9])|[0-9]{10}", text):
        raise NotImitated(f"BusyBox's crond misreads the {what} {quote(text)}; write plain numbers")
    values, flaw = set[int](), ""
    for item in text.split(","):
        if match := pattern.match(item):
            star, first, last, step = match.groups()
            start, stop = (0, size - 1) if star else (number(first), number(last or first))
            count = (stop - start) % size + 1 if stop < size else 1024  # then it gives up
            values.update((start + at) % size for at in range(0, count, int(step or 1) or count))
        if not match or match.end() < len(item) or stop >= size:
            flaw = f"bad {what} {quote(text)}"
            flaw += "; write Sunday as 0" if size == 7 and "7" in text else ""
            break
    found = sorted(value + offset for value in values if value + offset >= low)
    return Field(values=found, is_star=len(values) == size, flaw=flaw)


def utc_offset(instant: int) -> int:
    """Return the seconds by which the local clock is ahead of UTC."""
    return time.localtime(instant).tm_gmtoff


def instants(wall: int) -> list[int]:
    """List when the local clock shows a time: twice in autumn's repeat, never in spring's gap."""
    offsets = {utc_offset(wall - DAY), utc_offset(wall + DAY)}
    return sorted(wall - offset for offset in offsets if utc_offset(wall - offset) == offset)


class in_zone:
    """Has local times be those of a zone during a block. With no name, nothing changes."""

    def __init__(self, name: str | None) -> None:
        self.name, self.ours = name, os.environ.get("TZ")

    def __enter__(self) -> None:
        if self.name is not None:
            set_zone(self.name)

    def __exit__(self, *_: object) -> None:
        if self.name is not None:
            set_zone(self.ours)


def is_zone_path(zone: str) -> bool:
    """Tell whether a zone is a path. Root opens no file that a user names."""
    return zone.lstrip(":").startswith("/") or ".." in zone


def is_repeated(instant: int) -> bool:
    """Tell whether the local clock shows an instant's time for the second time."""
    return instant in instants(instant + utc_offset(instant))[1:]


class Schedule:
    """When cron starts a line. Wall times are counted like instants, as if the zone were UTC."""

    def __init__(self, texts: Sequence[str], dialect: Dialect, zone: str | None = None) -> None:
        """zone is that of CRON_TZ, or of a scheduler."""
        kinds = list(zip(texts, SCHEDULE_FIELDS, strict=True))
        if dialect is BUSYBOX:
            fields = [parse_busybox_field(text, *kind) for text, kind in kinds]
        else:
            fields = [parse_field(text, dialect, *kind) for text, kind in kinds]
        if zone and is_zone_path(zone) and dialect.has_options:
            raise NotImitated("its CRON_TZ is a path; write the zone's name")
        self.minutes, self.hours, days, months, weekdays = (field.values for field in fields)
        self.flaw = next((field.flaw for field in fields if field.flaw), "")
        self.wildcard = dialect.follows_clock or fields[0].is_star or fields[1].is_star
        self.zone = zone
        self.has_cronies_zone = zone is not None and dialect.has_options  # with its own DST rules
        self.firsts: dict[float, float] = {}  # what first_after() has found
        weekdays = sorted({weekday % 7 for weekday in weekdays})
        day, month, weekday = (",".join(map(str, values)) for values in (days, months, weekdays))
        # Both day fields must match if either is a star. Otherwise one is enough.
        both = fields[2].is_star or fields[4].is_star
        choices = [(day, weekday)] if both else [(day, "*"), ("*", weekday)]
        self.times = [h * HOUR + m * MINUTE for h in self.hours for m in self.minutes]
        has_times = month and self.times
        self.dates = [f"0 0 {d} {month} {w}" for d, w in choices if d and w and has_times]
        self.is_daily = bool(self.dates) and (len(days), len(months), len(weekdays)) == (31, 12, 7)

    def days(self, start: int, end: int) -> list[int]:
        """List the matching midnights between two wall times. croniter only gets plain lists."""
        if self.is_daily:
            return list(range(start - start % DAY + DAY, end, DAY))
        from datetime import datetime, timedelta

        from croniter import CroniterBadDateError, croniter

        epoch, found = datetime(1970, 1, 1), set()
        for expression in self.dates:
            dates = croniter(expression, epoch + timedelta(seconds=start), day_or=False)
            with ignoring(CroniterBadDateError):  # 31 February
                while (day := int((dates.get_next(datetime) - epoch).total_seconds())) < end:
                    found.add(day)
        return sorted(found)

    def starts_at(self, wall: int) -> list[int]:
        """List the starts for one matching wall time on a day when the clocks change."""
        found = instants(wall)
        if self.wildcard or self.has_cronies_zone:
            return found
        while not found:  # a skipped time is made up for in the first minute after the gap
            wall += MINUTE
            found = instants(wall)
        return found[:1]

    def starts(self, start: int, end: int) -> Sequence[int]:
        """List the instants at which cron starts the line, from start to just before end."""
        with in_zone(self.zone or None):
            found = self.matches(start, end)
        if not self.has_cronies_zone or self.wildcard:
            return found
        return [instant for instant in found if not is_repeated(instant)]  # by the system's clock

    def matches(self, start: int, end: int) -> list[int]:
        """List those instants as the local clock has them."""
        from bisect import bisect_left

        found, times = [], self.times
        for day in self.days(start - 2 * DAY, end + DAY):
            offset = utc_offset(day - DAY)
            if offset == utc_offset(day + 2 * DAY):
                first, last = (bisect_left(times, each + offset - day) for each in (start, end))
                found += [day + wall - offset for wall in times[first:last]]
            else:
                found += [instant for wall in times for instant in self.starts_at(day + wall)]
        return sorted(instant for instant in found if start <= instant < end)

    def first_after(self, instant: float) -> float:
        """Return the first start after an instant."""
        if instant not in self.firsts:
            self.firsts[instant] = min(self.next_starts(int(instant) + 1, 1), default=FOREVER)
        return self.firsts[instant]

    def next_starts(self, start: int, count: int) -> list[int]:
        """List the next few starts. A leap day falls on a given weekday within 40 years."""
        for span in (HOUR, 4 * DAY, 100 * DAY, 1200 * DAY, 125 * 365 * DAY):
            if len(found := self.starts(start, start + span)) >= count:
                break
        return list(found[:count])

    def last_starts(self, end: int, count: int) -> list[int]:
        """List the last few starts before end, within the longest window."""
        for span in (HOUR, 16 * DAY, LONGEST_WINDOW):
            if len(found := self.starts(end - span, end)) >= count:
                break
        return list(found[-count:])


class Every(Schedule):
    """`@every PERIOD`: the multiples of a period since 1970."""

    def __init__(self, period: int, zone: str | None) -> None:
        self.period, self.zone, self.minutes = period, zone, range(HOUR // period)
        self.flaw, self.wildcard, self.firsts = "", True, {}

    def starts(self, start: int, end: int) -> Sequence[int]:
        return range(start + -start % self.period, end, self.period)


def parse_schedule(when: str, dialect: Dialect, zone: str | None) -> Schedule:
    """Read five fields, a nickname other than @reboot, or a scheduler's @every."""
    fields = NICKNAMES.get(when, when).split(" ")
    if fields[0] == "@every" and dialect is SCHEDULER:
        return Every(parse_span(fields[1]), zone)
    if len(fields) != len(SCHEDULE_FIELDS):
        hint = "; it is for a scheduler, so add --cron before the file" if when == "@every" else ""
        raise Failure(f"bad schedule {quote(when)}{hint}")
    return Schedule(fields, dialect, zone)


# ==================================================================================================
# Crontabs
#
# From a crontab's text to its Lines. Crontab.add() gives each its Schedule, its environment and its
# Form. Nothing here reads a crontab's file.
# ==================================================================================================


NEVER_RUNS = "its job never runs: noexcuses refuses the arguments"


class Line(Record):
    """A crontab's line that starts a command. It is guarded if it has calls."""

    where: str = ""  # file and line number
    changed: float = 0.0  # when that file was
    is_copy: bool = False  # from a cronpath that this host's cron doesn't read
    user: str = ""
    row: int = 0  # its index in that file
    when: str = ""  # its schedule as the crontab has it
    at_boot: bool = False
    schedule: Schedule | None = None
    written: str = ""  # the command as the crontab has it
    command: str = ""  # as the shell gets it
    input: str = ""  # what follows a %
    dialect: Dialect = DEBIAN
    variables: Mapping[str, str] = {}  # those that the crontab sets
    env: dict[str, str] = UNSET  # see parse()
    form: Form = UNSET
    calls: Sequence[Call] = ()
    key: str = ""  # the digest of its command, a dot, and one that tells it from its twins
    problem: str = ""  # why its runs can't be judged
    doubt: str = ""  # why its environment is not known
    late_problem: str = ""  # under a scheduler: why a run can't be made up long after its time
    condition_passed: bool = False  # under a scheduler: an owed start has failed behind its test
    folder: str = ""  # where a scheduler starts it; cron does in HOME
    identity: str = ""  # under a scheduler: what stays the same when its wrappers' options change
    warnings: Sequence[str] = ()  # under a scheduler: how another one would read it differently
    rezoned: Container[int] = ()  # under a scheduler: the runs that only a change of zone owes
    unsettled: Sequence[range] | None = None  # under a scheduler: when a run can still be owed

    def parse(self, defaults: dict[str, str]) -> None:
        """Give it the variables that cron starts with, and parse its command."""
        self.env = {**defaults, **self.variables, **dict.fromkeys(self.dialect.fixed, self.user)}
        known = self.env | {"PATH": ONE} if self.doubt else self.env
        self.form = Form(self.command, known, self.folder or self.env["HOME"])
        self.calls = self.form.calls

    def delay(self) -> int:
        """Return by how many seconds cronie's RANDOM_DELAY may put off its start."""
        import re

        found = re.match(r"\s*\+?0*([0-9]{1,4})(?![0-9])", self.env.get("RANDOM_DELAY", ""))
        seconds = int(found[1]) * MINUTE if found and self.dialect.has_options else 0
        return seconds if seconds <= DAY else 0

    def options(self) -> str:
        """Return cronie's -n, with its blanks, if the command begins with that."""
        has_option = self.dialect.has_options and self.written.startswith(("-n ", "-n\t"))
        return self.written.removesuffix(self.written[2:].lstrip(" \t")) if has_option else ""

    def is_due_at(self, instant: float) -> bool:
        """Tell whether cron starts it in an instant's minute."""
        minute = minute_of(instant)
        return bool(self.schedule and self.schedule.starts(minute, minute + 1))

    def may_owe(self, instant: int) -> bool:
        """Tell whether a run can be owed: under a scheduler, only if that has yet to see to it."""
        return self.unsettled is None or any(instant in span for span in self.unsettled)

    def start_folder(self) -> str:
        """Return the folder in which cron starts it, as the effective user."""
        for folder in (self.folder or self.env["HOME"], self.dialect.homeless):
            if os.access(folder, os.X_OK, effective_ids=True):
                return folder
        return "/"

    def has_option(self, flag: str) -> bool:
        """Tell whether any of its wrappers is given an option."""
        return any(call.has_option(flag) for call in self.calls)

    def has_scheduler(self) -> bool:
        """Tell whether --cron starts it, whose record then shows which runs are owed."""
        return self.unsettled is not None

    def is_frequent(self) -> bool:
        """Tell whether it has twelve or more starts in some hours."""
        return bool(self.schedule and len(self.schedule.minutes) >= 12)

    def admin_calls(self) -> list[Options]:
        """List its calls of noexcuses that guard nothing, such as `noexcuses -x all`."""
        found = []
        for words in (command.words for command in self.form.commands):
            for at in (at for at, word in enumerate(words) if word.is_wrapper()):
                with ignoring(UsageError):
                    found.append(Options([word.text for word in words[at + 1 :]]))
        return [options for options in found if options.action]

    def facts(self) -> dict[str, Any]:
        """Describe it for --json."""
        return {"user": self.user, "command": self.written, "where": self.where}


def cut_problem(line: Line) -> str:
    """Return that a % cuts a line's quote, bracket or date format in two, if it does."""
    if not line.dialect.input_part(line.written):
        return ""
    form = line.form
    if form.steps and not (form.syntax_error or line.command.endswith(" +")):
        return ""
    return "cron ends the command at the first %, even in quotes; write \\%"


def mention_problem(line: Line) -> str:
    """Return the fault for which a line that holds the word noexcuses is not guarded, if any."""
    import re

    if line.calls or not re.search(r"(^|[\s/'\"(])noexcuses\s", line.written) or line.admin_calls():
        return ""
    if "noexcuses" not in line.command:
        return "cron ends the command at the first %, before noexcuses; write \\%"
    return line.form.syntax_error or user_column(line)


def user_column(line: Line) -> str:
    """Return that a command begins with a user's name, as in /etc/crontab, if it seems to."""
    name, *rest = line.form.commands[0].texts() or [""]
    is_user = name in ("root", "www-data", "nobody") or look_up_user(name)
    if rest and is_user and not find_program(name, line.env.get("PATH", "")):
        return f"this crontab has no column for the user; remove {name}"
    return ""


def may_begin_with_user(line: Line) -> bool:
    """Tell whether a line's first word seems to be a user, who need not exist on this host."""
    name, second, *_ = [*line.form.commands[0].texts(), "", ""]
    names = (*INTERPRETERS, *BUILTINS, *PREFIXES, *CONDITIONS, "noexcuses")
    is_program = name.rstrip("0123456789.") in names or find_program(name, line.env["PATH"])
    is_word = name.replace("-", "_").isidentifier()
    begins_command = second in names or second.startswith("/")
    return bool(user_column(line) or (is_word and begins_command and not is_program))


def why_broken(line: Line) -> str:
    """Return why a line that names noexcuses will never run its job, or nothing."""
    is_judged = line.calls or line.dialect is SCHEDULER
    if is_judged and line.schedule and line.schedule.first_after(time.time()) == FOREVER:
        return "this schedule never fires; correct its dates, and write ranges from low to high"
    if not line.calls:
        return mention_problem(line)
    refusals = [f"{NEVER_RUNS}: {call.problem}" for call in line.calls if call.problem]
    return cut_problem(line) or line.form.syntax_error or "".join(refusals[:1])


def parse_variable(text: str) -> tuple[str, str] | None:
    """Read a NAME=value line of a crontab. Nothing in it is expanded."""
    import re

    found = re.fullmatch(r"""(?s)("[^"=]+"|'[^'=]+'|[^ \t="']+)[ \t]*=(.*)""", text)
    if not found:
        return None
    name, value = found[1].strip("'\""), found[2].strip(" \t\r\v\f")
    if is_quoted(value):
        return name, value[1:-1]
    return None if value.startswith(("'", '"')) else (name, value)


class Crontab:
    """One crontab file of Debian's cron or cronie. Without a user, each line names its own."""

    def __init__(self, path: str, user: str, changed: float, dialect: Dialect) -> None:
        self.path, self.user, self.changed, self.dialect = path, user, changed, dialect
        self.env: dict[str, str] = {}
        self.lines: list[Line] = []
        self.count = 0  # of the guarded ones
        self.wants_all = False  # the lines that are not guarded too
        self.accepts_empty = dialect is not DEBIAN  # as in MAILTO=
        self.problems: list[str] = []
        self.advice: list[str] = []

    def rows(self, text: str) -> Iterator[tuple[int, str, bool]]:
        """Yield each row with its number, and whether it is complete."""
        rows = text.split("\n")
        for number, row in enumerate(rows, 1):
            yield number, row, number < len(rows)

    def parse(self, data: bytes, defaults: Callable[[str], dict[str, str]]) -> None:
        """Find the guarded lines, and cron's objections. defaults gives a user's variables."""
        for number, row, is_complete in self.rows(os.fsdecode(data)):
            text, where = row.lstrip(" \t"), f"{self.path} line {number}"
            comment = text.startswith("#")
            if "\r" in (text.rstrip("\r") if comment else text):
                self.problems.append(f"{where}: it has a CR; save the file with Unix line ends")
            if comment or not text:
                continue
            try:
                if number == 1 and data.startswith(BOM):
                    raise Failure("it begins with a byte order mark; save the file without one")
                if not is_complete:
                    raise Failure("the final newline is missing; add one")
                if len(text) > LONGEST_LINE:
                    raise Failure("it is too long; move the command into a script")
                line = Line(where=where, row=number - 1, dialect=self.dialect)
                if not self.take_variable(text, where):
                    self.add(line, self.split_entry(line, text), defaults)
            except Failure as error:
                if "\xa0" in text:
                    error = Failure(f"{error}; a no-break space is not a blank")
                effect = self.dialect.bad_line
                self.problems.append(f"{where}: {error} ({effect} until this is corrected)")
            if self.count > MOST_LINES or len(self.env) > MOST_VARIABLES:
                limits = f"{MOST_LINES} guarded lines or {MOST_VARIABLES} variables"
                raise Failure(f"{self.path}: it has more than the limit of {limits}")

    def take_variable(self, text: str, where: str) -> bool:
        """Record a NAME=value line, and return whether it is one."""
        variable = parse_variable(text)
        if not variable:
            return False
        name, value = variable
        if self.dialect is DEBIAN:  # it strips trailing blanks even between quotes
            value = value.rstrip(" \t")
        self.env = self.env | {name: value}  # the lines above keep theirs
        if text.rstrip().endswith("=") and not (value or self.accepts_empty):
            raise Failure(f'an empty value needs quotes: {name}=""')
        return True

    def split_entry(self, line: Line, text: str) -> list[str]:
        """Give a line its user and its written command, and return its schedule's fields."""
        import re

        if self.dialect.has_options and text.startswith("-"):
            if self.user and user_named(self.user).pw_uid:
                raise Failure("only root may begin a line with -")
            text = text[1:]
        count = 1 if text.startswith("@") else 5
        *fields, line.written = re.split(r"[ \t]+", text, maxsplit=count + (not self.user))
        command = line.written.removeprefix(line.options())
        is_junk = command.startswith(("*", "-") if self.dialect.has_options else "*")
        if len(fields) < count + (not self.user) or not command or is_junk:
            user = "" if self.user else ", a user"
            raise Failure(f"expected five time fields{user} and a command")
        if len(os.fsencode(command)) > (longest := self.dialect.longest_command):
            raise Failure(f"the command is longer than {longest} bytes; use a script")
        line.user = self.user or fields.pop()
        return fields

    def zone(self) -> str | None:
        """Return the zone of the next line's schedule, unless that is the system's."""
        return self.env.get("CRON_TZ") if self.dialect.has_options else None

    def add(self, line: Line, fields: list[str], defaults: Callable[[str], dict[str, str]]) -> None:
        """Read a line's schedule and command."""
        line.changed, line.when, line.variables = self.changed, " ".join(fields), self.env
        line.at_boot = fields == ["@reboot"]
        try:
            if not line.at_boot:
                line.schedule = parse_schedule(line.when, self.dialect, self.zone())
        except NotImitated as error:
            line.problem = str(error)
        self.read_command(line, defaults(line.user))
        self.count += bool(line.calls)
        if line.calls or (self.wants_all and len(self.lines) < 2 * MOST_LINES):
            self.lines.append(line)

    def read_command(self, line: Line, defaults: dict[str, str]) -> None:
        """Parse a line's command, and note what keeps its runs from being judged."""
        written = line.written.removeprefix(line.options())
        line.command, line.input = self.dialect.split_input(written)
        line.parse(defaults)
        variables = map("=".join, line.variables.items())
        line.key = f"{digest(line.command)}.{digest(line.input, *variables)}"
        doubts = (why_not_late(call) or why_unseen(call) for call in line.calls)
        line.problem = line.problem or next(filter(None, doubts), "")


class BusyBoxCrontab(Crontab):
    """A user's crontab as BusyBox's crond reads it."""

    MOST_ROWS = 255  # apart from comments, for a user other than root

    def rows(self, text: str) -> Iterator[tuple[int, str, bool]]:
        """A final backslash joins the next row, and the last needs no newline."""
        joined, first, count = "", 0, 0
        for number, row in enumerate((*text.split("\n"), ""), 1):
            joined, first = joined + row.removesuffix("\\"), first or number
            if row.endswith("\\") and len(joined) <= LONGEST_LINE:
                continue
            count += bool(joined.partition("#")[0].strip(" \t"))
            if count > self.MOST_ROWS and self.user != "root":
                problem = f"BusyBox's crond reads no more than {self.MOST_ROWS} lines"
                self.problems.append(f"{self.path} line {first}: {problem}")
                return
            yield first, joined, True
            joined, first = "", 0

    def take_variable(self, text: str, where: str) -> bool:
        """Only SHELL counts for a job, up to the first blank and with any quotes."""
        word = text.partition("#")[0].replace("\t", " ").partition(" ")[0]
        if word.startswith("SHELL="):
            self.env = {"SHELL": word.removeprefix("SHELL=")}
        elif not word.startswith("MAILTO="):
            if text.startswith((*"0123456789*@",)) or not parse_variable(text):
                return False
            self.advice.append(f"{where}: BusyBox's crond ignores it; set it in front of the job")
        return True

    def split_entry(self, line: Line, text: str) -> list[str]:
        """A # cuts a line anywhere, unless that has a nickname."""
        import re

        count = 1 if text.startswith("@") else 5
        kept = text if count == 1 else text.partition("#")[0].rstrip(" \t")
        *fields, line.written = re.split(r"[ \t]+", kept, maxsplit=count)
        if len(fields) < count or not line.written:
            raise Failure("expected five time fields and a command, before any #")
        if "#" not in kept and not text[len(kept) :][:1].isspace() and "#" in text:
            self.problems.append(f"{line.where}: BusyBox's crond cuts it at the #; use a script")
        line.user = self.user
        return fields


class SchedulerCrontab(Crontab):
    """A crontab for --cron: Debian's dialect, with @every and CRON_TZ, however it was saved."""

    def __init__(self, path: str, user: str, note: SchedulerNote) -> None:
        super().__init__(path, user, 0, SCHEDULER)
        self.note, self.wants_all = note, True
        self.copies: dict[str, int] = {}  # of each line so far

    def parse(self, data: bytes, defaults: Callable[[str], dict[str, str]]) -> None:
        if not data.removeprefix(BOM).strip():
            raise Failure(f"{self.path}: the file is empty")
        super().parse(data.removeprefix(BOM).replace(b"\r\n", b"\n") + b"\n", defaults)
        if len(self.lines) >= 2 * MOST_LINES:
            raise Failure(f"{self.path}: it has {2 * MOST_LINES} lines or more, which is too many")

    def split_entry(self, line: Line, text: str) -> list[str]:
        import re

        sixth = r"(?i)([^@\s]\S*\s+){5}([-\d*?/,#]|(?<=\d)L|sun|mon|tue|wed|thu|fri|sat)+\s"
        if re.match(sixth, text):
            raise Failure("it has more than five time fields; drop the others, or write @every 10s")
        fields = super().split_entry(line, text)
        if fields == ["@every"]:
            period, *command = re.split(r"[ \t]+", line.written, maxsplit=1)
            if not "".join(command) or not period[-1].isalpha():
                raise Failure("expected a period, such as 10s or 1h30m, and a command")
            fields, line.written = [*fields, period], command[0]
        return fields

    def zone(self) -> str | None:
        """The C library would take a zone that it doesn't know for UTC."""
        import re

        zone = self.env.get("CRON_TZ") or self.note.zone
        path = os.path.join(os.environ.get("TZDIR", "/usr/share/zoneinfo"), zone.lstrip(":"))
        is_rule = re.match(r"(UTC|GMT)$|([A-Za-z]{3,}|<.*>)[-+]?\d", zone)
        if zone and not is_rule and not os.path.isfile(path):
            raise Failure(f"the time zone {quote(zone)} is unknown; is tzdata installed?")
        return zone or None

    def read_command(self, line: Line, defaults: dict[str, str]) -> None:
        line.folder, path = self.note.folder, {**defaults, **line.variables}.get("PATH", "")
        if "noexcuses" in line.written and not find_program("noexcuses", path):
            line.variables = {**line.variables, "PATH": f"{path}:{os.path.dirname(sys.argv[0])}"}
        super().read_command(line, defaults)
        if self.dialect.input_part(line.written):
            raise Failure(
                "cron would end the command at the %, and other schedulers not; write \\%"
            )
        if problem := why_broken(line) or user_column(line):
            raise Failure(problem)
        days = line.when.split()[2::2]
        if "*" not in days and any(field.startswith("*") for field in days):
            line.warnings = ["both of its day fields must match; under supercronic, either may"]
        # Its record shows which runs were not started, so a condition hides nothing from us.
        line.problem = next(filter(None, map(why_unseen, line.calls)), "")
        line.late_problem = next(filter(None, map(why_not_late, line.calls)), "")
        # A line stays the same one, wherever it stands and whatever the variables are.
        command = line.command.rstrip()
        line.key = f"{digest(command)}.{self.numbered(line.when, line.written.rstrip())}"
        jobs = without_wrappers(command, line.env)[0]
        line.identity = self.numbered(line.when, jobs, str(len(line.calls)))
        line.unsettled = ()

    def numbered(self, *parts: str) -> str:
        """Name a line by some of its parts, and by how many lines so far have had the same."""
        name = digest(*parts)
        self.copies[name] = self.copies.get(name, 0) + 1
        return f"{name}-{self.copies[name]}"

    def take_variable(self, text: str, where: str) -> bool:
        is_variable = super().take_variable(text, where)
        if self.lines and "CRON_TZ" in self.env and "CRON_TZ" not in self.lines[0].variables:
            warning = "the CRON_TZ below it applies only to later lines; move that to the top"
            self.lines[0].warnings = list(dict.fromkeys([*self.lines[0].warnings, warning]))
        return is_variable


def why_not_late(call: Call) -> str:
    """Return why a late start of a call's line may not do what a punctual one would; or nothing."""
    given = call.options.given
    if call.conditional:
        return (
            "its test uses a command substitution, which may give another answer later;"
            " move the test into the job, which finds its date in $NOEXCUSES_SCHEDULED"
        )
    if "--once" in given and not is_known(given["--once"] or "".join((call.folder, *call.pattern))):
        return "with --once, expansions hide which job this is; give it a literal name: --once=NAME"
    return ""


def why_unseen(call: Call) -> str:
    """Return why a call's runs can't be found in any log, or nothing."""
    place = (config_path(call), call.options.given.get("-H", ""), call.env["HOME"], call.user)
    has_scheduler = SCHEDULER_VARIABLE in call.env  # whose variables change with each deploy
    if not all(map(is_known, place)) or (has_scheduler and call.host_may_vary):
        return "its -C, -H, -U or HOME is not known without running it; write the value out"
    needs_variables = has_scheduler and (call.user or CONFIG_VARIABLE in call.env)
    if needs_variables and call.may_lose_environment:
        return "a program in front of noexcuses hides the scheduler from it; put noexcuses first"
    return call.problem and f"{NEVER_RUNS}: {call.problem}"


# ==================================================================================================
# Crons
#
# Finds out which cron serves this host, and reads the crontabs as it does, with the environment
# that it gives to each line.
# ==================================================================================================


CRONPATHS = tuple(dict.fromkeys((*CRONIE.folders, *BUSYBOX.folders)))
PROGRAM_PATH = "/usr/sbin:/sbin:/usr/bin:/bin:/usr/local/sbin"  # where a cron is installed
CRON_SERVICES = (  # where its options are set
    "/lib/systemd/system/cron.service",
    "/etc/systemd/system/cron.service.d/override.conf",
    "/etc/default/cron",
    "/etc/sysconfig/crond",
)
LATEST_START = 5 * MINUTE  # a scheduler that is later than this makes a run up, as -R does
CRON_SLACK = 10  # seconds that cron has to start a run
BACKUP_ENDINGS = ("~", ".bak", ".old", ".orig", ".disabled", "-old", "-dist", "-new", "save")


def crontab_owners(folder: str) -> list[pwd.struct_passwd]:
    """List the users after whom a file in that folder is named."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return list(filter(None, map(look_up_user, sorted(names))))


def system_rows(path: str) -> list[str]:
    """Return the rows of one of the system's files without comments, or none if it is missing."""
    with ignoring(Failure, OSError):
        text = os.fsdecode(read_text_file(path)[0]).replace("\\\n", "")
        return [row for row in (strip_comment(row).strip() for row in text.splitlines()) if row]
    return []


def variables_in(path: str) -> dict[str, str]:
    """Return the variables of a file such as /etc/environment."""
    rows = (row.removeprefix("export ") for row in system_rows(path))
    return dict(filter(None, map(parse_variable, rows)))


def pam_rules(service: str, depth: int = 0) -> Iterator[dict[str, str]]:
    """Yield the options of each use of pam_env in a service, and in the files that it includes."""
    for words in map(str.split, system_rows(f"/etc/pam.d/{service}") if depth < 4 else ()):
        if {"@include", "include", "substack"} & set(words[:2]):
            yield from pam_rules(words[-1], depth + 1)
        elif any(word.endswith("pam_env.so") for word in words):
            yield dict(word.split("=", 1) for word in words if "=" in word)


class Pam:
    """The variables that PAM gives to cron's jobs, such as LANG."""

    def __init__(self, services: Sequence[str]) -> None:
        self.steps: list[tuple[list[str], dict[str, str]]] = []  # pam_env.conf, and then a file
        for options in itertools.chain(*map(pam_rules, services)):
            rows = system_rows(options.get("conffile", "/etc/security/pam_env.conf"))
            path = options.get("envfile", "/etc/environment")
            self.steps.append((rows, {} if options.get("readenv") == "0" else variables_in(path)))

    def environment(self, user: pwd.struct_passwd) -> dict[str, str]:
        """Return those of one user."""
        import re

        env: dict[str, str] = {}
        items = {"HOME": user.pw_dir, "SHELL": user.pw_shell, "PAM_USER": user.pw_name}

        def expand(found: re.Match[str]) -> str:
            return found[1] or (env if found[2] == "$" else items).get(found[3], "")

        for rows, variables in self.steps:
            for row in rows:
                given = dict(re.findall(r'\s(DEFAULT|OVERRIDE)=("[^"]*"|\S*)', row))
                texts = (given.get(key, "").strip('"') for key in ("OVERRIDE", "DEFAULT"))
                values = [re.sub(r"\\([$@])|([$@])\{(\w+)\}", expand, text) for text in texts]
                if any(values) or given.get("DEFAULT"):
                    env[row.split()[0]] = values[0] or values[1]
                else:
                    env.pop(row.split()[0], None)
            env |= variables
        return env


def running_cron() -> Process | None:
    """Return the cron daemon that serves our file system, if we can see one."""
    for process in processes():
        if process.is_cron() and not Process(process.parent).is_cron():
            try:
                if os.path.samefile(f"/proc/{process.pid}/root", "/"):
                    return process
            except PermissionError:
                if len(process.status("NSpid")) < 2:  # a container's has a second pid
                    return process
            except OSError:
                continue
    return None


def account_expiry(user: str) -> float:
    """Return when a user's account expires, after which cron runs nothing for it."""
    with ignoring(OSError, IndexError), open("/etc/shadow", errors="replace") as shadow:
        for row in shadow:
            if row.startswith(f"{user}:") and is_number(days := row.split(":")[7]):
                return int(days) * DAY
    return FOREVER


def has_crontabs(folder: str) -> bool:
    """Tell whether a folder holds a user's crontab, or may."""
    try:
        return any(os.path.isfile(f"{folder}/{user.pw_name}") for user in crontab_owners(folder))
    except OSError:
        return True


def identify(program: str) -> tuple[Dialect, Sequence[str]] | None:
    """Tell a cron's dialect, and the folders that it may read, from the strings in its file."""
    with ignoring(OSError), open(program, "rb") as file:
        data = file.read(16 * MIB)
        if b"BusyBox" in data or b"busybox" in data:
            return BUSYBOX, BUSYBOX.folders
        if b"RANDOM_DELAY" in data:
            built_in = [folder for folder in CRONIE.folders if f"{folder}\0".encode() in data]
            return CRONIE, built_in[:1] or CRONIE.folders
        if b"/var/spool/cron\0" in data:
            return DEBIAN, DEBIAN.folders
    return None


class Cron:
    """The cron that serves this host: the running one, or else the installed one."""

    def __init__(self, config: Config) -> None:
        self.config, self.process = config, running_cron()
        self.args = self.process.arguments() if self.process else []
        self.dialect, folders = self.find()
        if config.cron and config.cron != self.dialect.name:
            self.dialect, folders = DIALECTS[config.cron], DIALECTS[config.cron].folders
        used = itertools.chain(filter(has_crontabs, folders), filter(os.path.isdir, folders))
        self.folder = self.given_folder() or next(used, folders[0])  # of users' crontabs
        self.env = self.process.environment() if self.process else {}
        pid = self.process.pid if self.process else 0
        self.is_readable = os.access(f"/proc/{pid}/environ", os.R_OK)
        self.keeps_path = self.dialect is BUSYBOX or self.has_option("P")  # for its jobs
        self.takes_any_file = self.dialect is CRONIE and self.has_option("p")
        self.pam = Pam(self.dialect.pam_files)

    def find(self) -> tuple[Dialect, Sequence[str]]:
        """Return its dialect, and the folders that it may read."""
        if self.process:
            named = find_program("".join(self.args[:1]), PROGRAM_PATH)
            if running := identify(f"/proc/{self.process.pid}/exe") or identify(named):
                return running
        paths = (find_program(name, PROGRAM_PATH) for name in CRON_NAMES)
        installed = list(filter(None, map(identify, paths)))
        candidates = installed or [(dialect, dialect.folders) for dialect in DIALECTS.values()]
        in_use = (each for each in candidates if any(map(has_crontabs, each[1])))
        return next(in_use, candidates[0])

    def given_folder(self) -> str:
        """Return the folder that BusyBox's -c names, if any."""
        if not (self.process and self.dialect is BUSYBOX):
            return ""
        words = [Word(text) for text in self.args[1:] if text != "crond"]
        folder = take_options(words, ("-c", "-l", "-L", "-d")).get("-c", "")
        if folder and not folder.startswith("/"):  # it has entered that
            return self.process.folder()
        return folder and os.path.normpath(folder)

    def has_option(self, letter: str) -> bool:
        """Tell whether it runs, or will, with an option."""
        import re

        rows = [" ".join(self.args)]
        if not self.process:
            rows = [row for path in CRON_SERVICES for row in system_rows(path)]
        return any(re.search(rf"""[\s="']-[a-zA-Z]*{letter}""", row) for row in rows)

    def passes_on(self, env: Mapping[str, str], with_path: bool) -> dict[str, str]:
        """Return those of some variables that its jobs inherit from it."""
        return {
            name: value
            for name, value in env.items()
            if name.startswith(self.dialect.inherited) or (name == "PATH" and with_path)
        }

    def environment(self, name: str, noted: dict[str, str] | None = None) -> dict[str, str]:
        """Return the variables with which it starts a user's jobs. noted stands in for its own."""
        user = user_named(name)
        own = self.env if self.is_readable else variables_in("/etc/locale.conf")
        inherited = self.passes_on(own, self.keeps_path) if noted is None else noted
        pam = self.pam.environment(user)
        env = pam | inherited | {"HOME": user.pw_dir, **dict.fromkeys(self.dialect.fixed, name)}
        if self.dialect is BUSYBOX:
            env["SHELL"] = env.get("SHELL") or pwd.getpwuid(0).pw_shell or "/bin/sh"
        else:
            env["SHELL"] = "/bin/sh"
        if self.dialect is DEBIAN and self.keeps_path and "PATH" in pam:  # as on Ubuntu
            env["PATH"] = pam["PATH"]
        elif "PATH" not in inherited:
            env["PATH"] = self.set_path(user) or self.dialect.path
        return env

    def set_path(self, user: pwd.struct_passwd) -> str:
        """Return the PATH that the settings give to a user's jobs, if they do."""
        path = self.config.path if user.pw_uid else self.config.supath
        return "" if path == Config.path else path

    def lacks(self, line: Line, noted: dict[str, str] | None) -> bool:
        """Tell whether a line needs variables of the daemon's that are neither seen nor noted."""
        if self.dialect is BUSYBOX:
            return noted is None
        user = user_named(line.user)
        pam = self.pam.environment(user) if self.dialect is DEBIAN else {}
        has_path = "PATH" in {**line.variables, **pam, **(noted or {})} or self.set_path(user)
        return self.keeps_path and not has_path

    def new_crontab(self, path: str, user: str, changed: float) -> Crontab:
        """Return an empty crontab that reads text as it does."""
        kind = BusyBoxCrontab if self.dialect is BUSYBOX else Crontab
        crontab = kind(path, user, changed, self.dialect)
        release = "".join(system_rows("/etc/debian_version")).partition(".")[0]
        crontab.accepts_empty |= is_number(release) and int(release) >= 13
        return crontab


class CronNote(Record):
    """The variables that cron gave to a line, for when the daemon's can't be read.

    Only root can read those, and only while cron runs. So a wrapper that cron starts keeps a note
    in its private folder.
    """

    MOST = 50
    END = "end"  # a torn note lacks it
    line: str = ""  # the digest of its command, if the shell was still there
    args: Sequence[str] = ()
    env: dict[str, str]
    written: float = 0

    @staticmethod
    def keep(spool: Spool, run: Run) -> None:
        """Note what cron has given to our line, unless that depends on no daemon's variables."""
        shell = cron_shell()
        if not shell:
            return
        env, daemon = shell.environment(), Process(shell.parent)
        if shell.session == shell.pid:  # not BusyBox: keep none of the crontab's own secrets
            passes_path = any("P" in word for word in daemon.arguments()[1:])
            if daemon.name == "cron" and not passes_path:
                return
            env = {n: v for n, v in env.items() if n.startswith(("PATH", *CRONIE.inherited))}
        words = (run.line, str(len(run.args)), *run.args, *map("=".join, env.items()))
        for folder in filter(os.path.isdir, spool.folders):
            if env and (private := spool.private_folder(folder, make=True)):
                path = f"{private}/cron.{digest(without_numbers(' '.join(run.args)))}"
                with auto_close(create(f"{path}.{run.id}")) as fd:
                    write_all(fd, os.fsencode("\0".join((*words, CronNote.END))))
                os.rename(f"{path}.{run.id}", path)
                for old in CronNote.paths(private)[CronNote.MOST :]:
                    remove(old)
                return

    @staticmethod
    def paths(folder: str) -> list[str]:
        """List the notes in a private folder, newest first."""
        paths = (f"{folder}/{name}" for name in list_folder(folder) if name.startswith("cron."))
        return sorted(paths, key=os.path.getmtime, reverse=True)

    @staticmethod
    def read_all(spool: Spool) -> Iterator[CronNote]:
        """Yield a user's notes."""
        for folder in spool.private_folders():
            for path in CronNote.paths(folder):
                with ignoring(OSError, ValueError), auto_close(open_own(path, os.O_RDONLY)) as fd:
                    line, count, *words, end = os.fsdecode(os.read(fd, 4 * MIB)).split("\0")
                    if end != CronNote.END:
                        continue
                    env = dict(word.split("=", 1) for word in words[int(count) :])
                    written = os.fstat(fd).st_mtime
                    yield CronNote(line=line, args=words[: int(count)], env=env, written=written)

    def inherited(self, lines: list[Line]) -> dict[str, str] | None:
        """Return the variables that neither the crontab nor the line has set, if that shows."""
        exact = [line for line in lines if line.key.startswith(f"{self.line}.")]
        fitting = [
            (line, call) for line in lines for call in line.calls if fits(call.pattern, self.args)
        ]
        sources = exact or [line for line, _ in fitting]
        is_altered = not exact and any(alters_variables(line, call) for line, call in fitting)
        is_stale = any(s.dialect is not BUSYBOX and s.changed > self.written for s in sources)
        if is_altered or is_stale or not sources:
            return None
        own = {name for line in sources for name in line.variables}
        own |= set() if exact else {"OLDPWD", "PWD", "SHLVL", "_"}  # the shell's doing
        return {name: value for name, value in self.env.items() if name not in own}


def alters_variables(line: Line, call: Call) -> bool:
    """Tell whether a line may change the environment on the way to a wrapper."""
    has_setter = any(os.path.basename(name) in ("env", *SHELLS) for name in call.prefixes)
    return bool(has_setter or call.sourced or call.user or call.env != line.env)


class UnderWay(Record):
    """A process that may be cron's, on its way to a wrapper."""

    uid: int = 0
    started: float = 0.0
    command: str = ""  # if it is cron's shell
    calls: Sequence[Call] = ()  # if it is a command that has outlived that shell
    key: str = ""  # of its line, if a scheduler has started it

    def runs(self, line: Line) -> bool:
        """Tell whether it is running this line."""
        pairs = itertools.product(line.calls, self.calls)
        is_named = self.command == line.command or self.key == line.key
        return is_named or any(fits(a.pattern, b.args) for a, b in pairs)


def settled_start(process: Process) -> tuple[list[str], dict[str, str]]:
    """Return a process's arguments and variables. An exec hides both for a moment.

    A kernel thread, which has no session, never has any.
    """
    deadline = Deadline(2)
    while True:
        words, env = process.arguments(), process.environment()
        is_settled = not process.session or (words and (env or process.arguments() == words))
        if is_settled or deadline.has_passed() or not Process(process.pid).alive:
            return words, env
        sleep(0.001)


def as_under_way(process: Process, commands: set[str]) -> UnderWay | None:
    """Describe a process if it may be, or stand for, cron's shell for one of some commands."""
    words, env = settled_start(process)
    parent = Process(process.parent)
    seen = UnderWay(uid=int("".join(process.status("Uid")[:1]) or -1))
    seen.started = instant_of(process.born) + 0.5
    if words[1:-1] == ["-c"] and words[2] in commands and parent.arguments() != words:
        seen.command = words[2]
    elif parent.is_cron() or parent.session != process.session:  # as after an exec, or an &
        is_program = process.name.startswith(("noexcuses", "python", "perl"))
        if parent.is_cron() or not (is_program and process.folder() == "/"):  # else a daemon
            seen.calls = Form(quote_all(words), {}).calls
    is_crons = (seen.command or seen.calls) and LAUNCH_VARIABLE not in env
    return seen if is_crons and Process(process.pid).alive else None


def lines_under_way(commands: set[str]) -> list[UnderWay]:
    """List the processes that may be running one of these crontab commands, other than for -R."""
    found, looked = [], set[int]()
    for _ in range(2):  # one may fork and exit as we look
        for process in processes():
            if process.pid not in looked:
                looked.add(process.pid)
                found.append(as_under_way(process, commands))
    return list(filter(None, found))


def without_header(data: bytes) -> bytes:
    """Return a user's crontab as `crontab -l` shows it, without the three lines of Debian's."""
    has_header = data.startswith(b"# DO NOT EDIT THIS FILE") and data.count(b"\n") > 2
    return data.split(b"\n", 3)[3] if has_header else data


class CrontabReader:
    """Reads the crontabs that cron would run, as far as they are ours to serve."""

    def __init__(self, account: Account, wants_all: bool = False) -> None:
        self.wants_all = wants_all  # the lines that are not guarded too
        self.skipped: list[str] = []  # the files in a system's folder whose names cron refuses
        self.config, self.console, self.me = account.config, account.spool.console, account.user
        self.account, self.cron = account, Cron(account.config)
        self.dialect, self.folder = self.cron.dialect, self.config.cronpath or self.cron.folder
        self.is_elsewhere = os.path.realpath(self.folder) != os.path.realpath(self.cron.folder)
        self.has_copies = self.is_elsewhere and self.folder not in CRONPATHS
        self.syscron = self.config.syscron if self.dialect.system_names else ()
        set_zone(self.cron.env.get("TZ"))
        self.environments: dict[str, dict[str, str]] = {}  # by user
        self.advice: list[str] = []
        self.lines: list[Line] = []
        self.problems: list[str] = []
        self.broken: dict[str, str] = {}  # the first problem of each file that names us

    def defaults(self, name: str) -> dict[str, str]:
        """Return the variables with which cron starts a user's jobs."""
        if name not in self.environments:
            self.environments[name] = self.cron.environment(name)
        return self.environments[name]

    def noted(self, lines: list[Line]) -> dict[str, str] | None:
        """Return the variables that one user's lines have been seen to inherit from cron."""
        accounts, notes = Accounts(), list[CronNote]()
        guarded = [line for line in lines if line.calls]
        for line in {config_path(line.calls[0]): line for line in guarded}.values():
            with ignoring(Failure, OSError):
                account = line_account(line, self.account.host, accounts)
                with account.acting():
                    notes += CronNote.read_all(account.spool)
        found: dict[str, str] | None = None
        hidden = {name for line in guarded for name in line.variables}  # in some of the notes
        for note in sorted(notes, key=lambda note: (minute_of(note.written), note.line)):
            if (env := note.inherited(guarded)) is not None:
                found = {n: v for n, v in (found or {}).items() if n in hidden} | env
        return found and self.cron.passes_on(found, with_path=True)

    def use_notes(self) -> None:
        """Complete the lines' environments, if they depend on a daemon that we can't look into."""
        if self.cron.is_readable or not (self.dialect.inherited or self.cron.keeps_path):
            return
        users = dict.fromkeys(line.user for line in self.lines)
        for user in sorted(users, key=lambda name: name != self.me.pw_name):
            lines = [line for line in self.lines if line.user == user]
            noted = self.noted(lines)
            if noted and user == self.me.pw_name:
                set_zone(noted.get("TZ"))
            defaults = self.cron.environment(user, noted)
            has_other_zone = noted and noted.get("TZ") != os.environ.get("TZ")
            for line in lines:
                if (has_other_zone or self.cron.lacks(line, noted)) and not line.is_copy:
                    line.doubt = "the environment that it inherits from cron is not known"
                line.parse(defaults)

    def new_crontab(self, path: str, user: str, changed: float) -> Crontab:
        """Return an empty crontab of the right dialect."""
        return self.cron.new_crontab(path, user, changed)

    def under_way(self) -> list[UnderWay]:
        """List the processes that may be on their way to one of the lines' wrappers."""
        is_here = self.lines and not self.account.is_standby()
        return lines_under_way({line.command for line in self.lines}) if is_here else []

    def parse(self, path: str, user: str, data: bytes, changed: float) -> None:
        """Parse one crontab, and add its lines and problems to ours."""
        crontab, me = self.new_crontab(path, user, changed), self.me
        crontab.wants_all |= self.wants_all
        crontab.parse(data, self.defaults)
        self.problems += first_few(crontab.problems, path, 50)
        self.advice += first_few(crontab.advice, path, 50)
        is_ours = user or not me.pw_uid or os.fsencode(me.pw_name) in data
        if crontab.problems and b"noexcuses" in data and is_ours:
            self.broken[path] = crontab.problems[0]
        for line in crontab.lines:
            line.is_copy = bool(user) and self.has_copies
        wanted = (line for line in crontab.lines if line.calls or self.wants_all)
        self.lines += [line for line in wanted if not me.pw_uid or line.user == me.pw_name]

    def why_skipped(self, path: str, user: str) -> str:
        """Return why cron refuses a user's crontab, or one of the system's, or nothing."""
        is_live = not (user and self.has_copies)
        if self.dialect.needs_root and is_live:
            return "; it must belong to root" if os.stat(path).st_uid else ""
        if self.cron.takes_any_file and is_live:
            return ""
        follows_symlink = not user or (self.dialect is CRONIE and is_live)
        status = os.stat(path, follow_symlinks=follows_symlink)
        owner = user_named(user) if user else self.me
        has_hard_link = status.st_nlink > 1 and stat.S_ISREG(status.st_mode)
        if stat.S_ISLNK(status.st_mode) or (has_hard_link and (user or self.dialect is DEBIAN)):
            return ", as it is a link; copy it instead"
        if status.st_uid not in (0, owner.pw_uid) or status.st_mode & 0o022:
            return "; correct its owner, and chmod go-w"
        has_rule = is_live and (user or self.dialect.has_options) and not os.path.isdir(path)
        mask = self.dialect.mode_mask if has_rule else 0
        return ", as its mode is not 0600" if status.st_mode & mask != 0o600 & mask else ""

    def read_file(self, path: str, user: str = "") -> None:
        """Read a user's crontab, or one of the system's, unless cron would refuse it."""
        with ignoring(FileNotFoundError, NotADirectoryError):
            if reason := self.why_skipped(path, user):
                self.problems.append(f"{path}: cron skips it{reason}")
            elif not os.path.isdir(path):
                data, status = read_text_file(path)
                self.parse(path, user, without_header(data) if user else data, status.st_mtime)

    def ask_command(self) -> tuple[bytes, float]:
        """Return our own crontab from crontab(1), and its date, which Debian's can show."""
        import subprocess

        env = {"PATH": os.environ.get("PATH", "") + ":/usr/bin:/bin", "CRONTAB_NOHEADER": "N"}
        done = subprocess.run(["crontab", "-l"], env=env, capture_output=True, check=False)
        has_none = b"no crontab" in done.stderr or b"No such file" in done.stderr
        if done.returncode and not has_none:
            raise Failure(f"crontab -l says: {one_line(os.fsdecode(done.stderr))}")
        data, changed = done.stdout, os.stat(self.folder).st_mtime
        if data != without_header(data):
            with ignoring(ValueError):
                changed = time.mktime(time.strptime(os.fsdecode(data.split(b"\n")[1][-25:-1])))
        return without_header(data), changed

    def read_users(self) -> None:
        """Read our own crontab; as root, everyone's."""
        if self.config.cronpath and not os.path.isdir(self.folder):
            raise Failure(f"the cronpath {self.folder} is not a directory")
        if not self.me.pw_uid:
            for user in crontab_owners(self.folder):
                with self.console.carrying_on("cannot read a crontab"):
                    self.read_file(f"{self.folder}/{user.pw_name}", user.pw_name)
            return
        try:
            self.read_file(f"{self.folder}/{self.me.pw_name}", self.me.pw_name)
        except PermissionError:
            known = map(os.path.realpath, CRONPATHS[:-1])
            if os.path.realpath(self.folder) not in known:  # crontab(1) would show some other file
                raise
            self.parse("crontab -l", self.me.pw_name, *self.ask_command())

    def accepts_name(self, name: str) -> bool:
        """Tell whether cron reads a file of this name in a system's folder."""
        import re

        return bool(re.fullmatch(self.dialect.system_names, name))

    def read_system(self, path: str) -> None:
        """Read a crontab that has a user column, or those in a folder whose names cron accepts."""
        if not os.path.isdir(path):
            self.read_file(path)
            return
        for name in sorted(os.listdir(path)):
            with self.console.carrying_on("cannot read a crontab"):
                if self.accepts_name(name):
                    self.read_file(f"{path}/{name}")
                elif not name.startswith(".") and not name.endswith(BACKUP_ENDINGS):
                    with ignoring(Failure, OSError):
                        if b"noexcuses" in read_text_file(f"{path}/{name}")[0]:
                            self.skipped.append(f"{path}/{name}")

    def user_of(self, path: str) -> str:
        """Return whose crontab a named file is, by where it lies; nothing for the system's."""
        folder, name = os.path.split(os.path.abspath(path))
        if {f"{folder}/{name}", folder} & {*self.config.syscron, *Config.syscron}:
            return ""
        return name if folder == self.folder else self.me.pw_name

    def read_all(self) -> None:
        """Read the users' crontabs and the system's."""
        with self.console.carrying_on("cannot read a crontab"):
            self.read_users()
        for path in self.syscron:
            with self.console.carrying_on("cannot read a crontab"):
                self.read_system(path)
        self.use_notes()

    def read_draft(self, path: str, is_system: bool) -> tuple[bytes, Crontab]:
        """Read a crontab that need not be installed: a file, - for stdin, or else our own."""

        def defaults(name: str) -> dict[str, str]:  # a system's users need not exist here
            return self.defaults(name if look_up_user(name) else self.me.pw_name)

        user = "" if is_system else self.me.pw_name if path in ("", "-") else self.user_of(path)
        if path == "-":
            path, data = "stdin", check_text("stdin", sys.stdin.buffer.read(LARGEST_TEXT + 1))
        elif path:
            data = read_text_file(path)[0]
        else:
            path, data = self.own_name(), self.own_crontab()
        if not (user or self.dialect.system_names):
            raise Failure(f"{path}: {self.dialect.title} reads no system crontabs")
        crontab = self.new_crontab(path, user, 0)
        crontab.wants_all = True
        crontab.parse(data, defaults)
        if user and crontab.lines and all(map(may_begin_with_user, crontab.lines)):
            raise Failure(f"{path}: it seems to have a user column; if so, add --system")
        return data, crontab

    def read_named(self, path: str, is_system: bool = False) -> None:
        """Read the file that --check names."""
        folder, name = os.path.split(os.path.abspath(path))
        if folder in (*self.config.syscron, *Config.syscron) and not self.accepts_name(name):
            self.skipped.append(path)
        crontab = self.read_draft(path, is_system)[1]
        self.problems += first_few(crontab.problems, crontab.path, 50)
        self.advice += first_few(crontab.advice, crontab.path, 50)
        self.lines = [line for line in crontab.lines if look_up_user(line.user)]
        self.use_notes()
        self.lines = crontab.lines

    def own_name(self) -> str:
        """Name our own crontab."""
        return "crontab -l"

    def own_crontab(self) -> bytes:
        """Return the text of our own crontab, which is empty if we have none."""
        try:
            return without_header(read_text_file(f"{self.folder}/{self.me.pw_name}")[0])
        except FileNotFoundError:
            return b""
        except PermissionError:
            return self.ask_command()[0]


def pop_same_line(cursors: dict[str, C], key: str, identity: str) -> C | None:
    """Take a line's cursor out of some others, also if its wrappers had other options."""
    same = (each.key for each in cursors.values() if each.identity == identity)
    return cursors.pop(key if key in cursors else next(same, ""), None)


def stuck_lines(states: Iterable[StateFile]) -> set[str]:
    """Return the keys of the lines that have a claim whose launch keeps failing."""
    return {state.run.line for state in states if state.is_claim() and state.run.note}


class SchedulerReader(CrontabReader):
    """Reads a scheduler's crontab in place of cron's."""

    def __init__(self, account: Account, note: SchedulerNote, wants_all: bool = False) -> None:
        super().__init__(account, wants_all)
        self.note, self.file = note, SchedulerFile(note.path)
        self.dialect, self.folder, self.syscron = SCHEDULER, note.crontab, ()
        self.is_elsewhere = self.has_copies = False
        set_zone(note.zone or None)

    def defaults(self, name: str) -> dict[str, str]:
        if name not in self.environments:
            self.environments[name] = scheduler_environment(self.note, self.config)
        return self.environments[name]

    def new_crontab(self, path: str, user: str, changed: float) -> Crontab:
        return SchedulerCrontab(path, user, self.note)

    def user_of(self, path: str) -> str:
        return self.me.pw_name

    def own_crontab(self) -> bytes:
        return read_text_file(self.note.crontab)[0]

    def own_name(self) -> str:
        return self.note.crontab

    def use_notes(self) -> None:
        """Its lines inherit nothing from cron."""

    def is_served(self) -> bool:
        """Tell whether the scheduler is alive, here or in another container."""
        return self.note.process().is_alive() or self.file.is_locked()

    def read_all(self) -> None:
        """A run is missed if it lies after its line's cursor, and no scheduler is about to act."""
        path = self.note.crontab
        try:
            self.parse(path, self.me.pw_name, self.own_crontab(), 0)
        except (Failure, OSError) as error:
            self.problems.append(explain(error))
        self.broken = dict.fromkeys([path] if self.problems else [], "".join(self.problems[:1]))
        cursors = self.file.cursors()
        end = int(time.time()) - (LATEST_START + MINUTE if self.is_served() else 0)
        stuck = stuck_lines(self.account.spool.states())  # it puts off their later runs
        for line in self.lines:
            if cursor := pop_same_line(cursors, line.key, line.identity):
                recorded = cursor.passed + 1 if line.key in stuck else 0
                line.unsettled = cursor.open_times(max(end, recorded))

    def under_way(self) -> list[UnderWay]:
        notes = filter(None, (LaunchNote.find(process.environment()) for process in processes()))
        ours = (note for note in notes if note.host == self.note.host)
        return [UnderWay(uid=self.me.pw_uid, started=note.minute, key=note.line) for note in ours]


def scheduler_environment(note: SchedulerNote, config: Config) -> dict[str, str]:
    """Return the variables with which a scheduler starts its lines. If it has gone, ours serve."""
    own = Process(note.pid if note.process().is_alive() else os.getpid()).environment()
    env = {"PATH": config.path, "HOME": effective_user().pw_dir, **own, "SHELL": "/bin/sh"}
    for name in (LAUNCH_VARIABLE, GIVEN_VARIABLE):
        env.pop(name, None)
    if TRUST_VARIABLE in os.environ:
        env[TRUST_VARIABLE] = os.environ[TRUST_VARIABLE]
    if config.config not in SYSTEM_CONFIGS:
        env[CONFIG_VARIABLE] = config.config
    return env | {SCHEDULER_VARIABLE: SCHEDULER_CODEC.pack(note)}


def earliest_affordable(lines: Iterable[Line], now: int, most: int) -> int:
    """Return how far back we can look without meeting more than about so many runs."""
    daily = sum(len(line.schedule.starts(now - DAY, now)) for line in lines if line.schedule)
    return now - most * DAY // max(daily, 1)


def line_account(line: Line, host: str, accounts: Accounts) -> Account:
    """Return the account of a line's owner, which keeps -R's claims whoever runs the job."""
    call = line.calls[0]
    return accounts.get(user_named(line.user), host, config_path(call), call.env["HOME"])


def call_user(call: Call, owner: pwd.struct_passwd) -> pwd.struct_passwd:
    """Return the user as whom a call's wrapper will run. Raise Failure if we can't see its runs."""
    if problem := why_unseen(call):
        raise Failure(problem)
    user = owner
    if call.user:
        is_number = is_uid(call.user) and not call.has_option("-U")  # that takes only names
        user = find_user(int(call.user)) if is_number else user_named(call.user)
    if user != owner and owner.pw_uid:
        raise Failure(f"it runs noexcuses as {call.user}, whose log only root can judge")
    return user


def is_run_of(scheduler: SchedulerNote, run: Run) -> bool:
    """Tell whether a run is filed under a scheduler's name, or under another by its line's -H."""
    return scheduler.host in (run.host, decode_note(run.scheduler).host)


def call_account(call: Call, owner: pwd.struct_passwd, host: str, accounts: Accounts) -> Account:
    """Return the account, with the call's options applied, under which its wrapper will run."""
    user, given = call_user(call, owner), call.options.given
    home = call.env["HOME"] if user == owner else user.pw_dir
    host = parse_host(given["-H"]) if "-H" in given else host
    account = accounts.get(user, host, config_path(call), home)
    known = Options(["--"])
    known.given = {flag: value for flag, value in given.items() if is_known(value)}
    account.config.lock = account.config.lock or given.get("--lock") or given.get("--flock", "")
    try:
        known.apply(account.config, Console(mute=True))
    except UsageError as error:
        raise Failure(f"{NEVER_RUNS}: {error}") from None
    return account


# ==================================================================================================
# Matching
#
# The first step to a verdict. A RunMatcher lists the runs that cron owed to some lines, and gives
# each log entry to the one that it fits best. The runs that are left go to judge().
# ==================================================================================================


def start_of(entry: Entry, zone: str | None) -> Sequence[float]:
    """Return the instant from which an entry accounts for a run.

    A Perl entry has only a local time, in its line's zone, so in autumn it may have two.
    """
    if not entry.wall:
        return [entry.began()]
    import calendar

    wall = calendar.timegm(wall_clock(entry.wall))
    with in_zone(None if zone is None or is_zone_path(zone) else zone):
        return instants(wall)


class Fit(Record):
    """A call of a line that an entry may come from, and how well the two agree."""

    line: Line
    call_index: int = 0
    line_match: int = 0  # 1 if the entry names the line's command, 2 if also all else of the line
    folder_match: int = 2  # see RunMatcher.folder_match
    same_args: bool = False  # with no expansion to allow for
    same_config: bool = False


class Choice(Record):
    """A scheduled run that an entry may account for."""

    fit: Fit
    instant: int
    rank: tuple[int, ...]  # the highest wins


class RunMatcher:
    """One user's lines, the runs that cron owed them, and the entries that account for those.

    A line with several calls has a place for each at every instant. If any is taken it has been
    started, and find_remainder() tells whether that start is whole.
    """

    def __init__(self, lines: list[Line], start: int, end: int, real_names: dict[str, str]) -> None:
        self.start, self.end = start, end
        # A run that is too young to be missed must still take its entry, or an older one would.
        self.scheduled: dict[Line, Sequence[int]] = {}
        self.count = 0
        for line in lines:
            self.look_back(line, start)
        self.delays = {line: line.delay() for line in lines}
        # A scheduler tells its lines apart, twins too, and its runs have their line's key.
        self.named = {line.key: line for line in lines if line.dialect is SCHEDULER}
        self.real_names = real_names  # of the calls' folders, without symlinks
        self.taken: dict[tuple[Line, int], list[tuple[int, Entry]]] = {}  # with each call's index
        self.ambiguous: dict[tuple[Line, int], Line] = {}  # a run that may be the other line's
        self.cache: dict[object, list[Fit]] = {}
        self.index: dict[object, list[Line]] = {}  # by digest, and by the words they begin with
        for line in lines:
            keys: set[object] = {command_digest(line.key), tuple(line.written.split())}
            keys |= {tuple(itertools.takewhile(is_known, call.pattern)) for call in line.calls}
            for key in keys:
                self.index.setdefault(key, []).append(line)
        self.lengths = sorted({len(key) for key in self.index if isinstance(key, tuple)})

    def look_back(self, line: Line, start: int) -> None:
        """List a line's runs from start on. Raise TooMany if that makes too many."""
        self.scheduled[line] = line.schedule.starts(start, self.end + HOUR) if line.schedule else []
        self.count += len(self.scheduled[line])
        if self.count > MOST_RUNS:
            raise TooMany

    def folder_match(self, entry: Entry, call: Call) -> int:
        """Rate an entry's folder: 2 the call's, 1 perhaps, 0 not, -1 not in spite of a cd."""
        names = (entry.cwd, entry.pwd)
        real_name = self.real_names.get(call.folder)
        if call.folder in names or real_name == entry.cwd:
            return 2
        if not entry.cwd or (not real_name and any(fits([call.folder], [name]) for name in names)):
            return 1
        return -1 if call.moved else 0

    def fits_of(self, entry: Entry, line: Line) -> list[Fit]:
        """List the calls of one line that an entry may come from."""
        line_match = 0
        if command_digest(line.key) == command_digest(entry.line):
            line_match = 2 if line.key == entry.line else 1
        if entry.event == "recovered" and list(entry.args) == line.written.split():
            line_match += 1  # the Perl tool's -R logs the line itself
        found = []
        for index, call in enumerate(line.calls):
            if entry.user == (call.user or line.user) and fits(call.pattern, entry.args):
                configs = [config_path(call)] if config_path(call) else SYSTEM_CONFIGS
                fit = Fit(line=line, call_index=index, line_match=line_match)
                fit.folder_match = self.folder_match(entry, call)
                fit.same_args, fit.same_config = call.args == entry.args, entry.config in configs
                found.append(fit)
        if line_match and not found:
            return [Fit(line=line, line_match=line_match)]
        return found

    def fitting(self, entry: Entry) -> list[Fit]:
        """List the calls that an entry may come from; one of another line or folder comes last."""
        is_recovered = entry.event == "recovered"
        key = (entry.args, entry.cwd, entry.pwd, entry.line, entry.user, entry.config, is_recovered)
        if key not in self.cache:
            keys = (command_digest(entry.line), *(entry.args[:length] for length in self.lengths))
            lines = dict.fromkeys(line for key in keys for line in self.index.get(key, ()))
            found = [fit for line in lines for fit in self.fits_of(entry, line)]
            found = [fit for fit in found if fit.line_match] or found
            self.cache[key] = [fit for fit in found if fit.folder_match > 0] or found
        return self.cache[key]

    def choice(self, entry: Entry, fit: Fit, start: float, back: int = 0) -> Choice | None:
        """Return the line's latest run at an entry's start, or back runs before, if that fits."""
        import bisect

        starts = self.scheduled[fit.line]
        at = bisect.bisect_right(starts, start)
        if at <= back or not EARLIEST_TIME < start < self.end + 5 * MINUTE:
            return None
        instant = starts[at - 1 - back]
        is_punctual = start - instant < MINUTE + self.delays[fit.line]
        if entry.launch and instant != start:
            return None
        if not is_punctual and fit.folder_match < 0:  # by hand, elsewhere: it is another job
            return None
        # A Perl entry in autumn's repeated hour fits both passes equally well.
        recency = 0 if entry.wall and is_punctual else instant
        rank = (fit.line_match, is_punctual, fit.folder_match, fit.same_args, fit.same_config)
        return Choice(fit=fit, instant=instant, rank=(*rank, recency))

    def choices(self, entry: Entry) -> list[Choice]:
        """List the runs that an entry may account for, best first."""
        found: list[Choice] = []
        starts: dict[str | None, Sequence[float]] = {}
        for fit in self.fitting(entry):
            zone = fit.line.env.get("TZ")
            if zone not in starts:
                starts[zone] = start_of(entry, zone)
            found += filter(None, (self.choice(entry, fit, start) for start in starts[zone]))
        if len(found) < 2:
            return found
        found.sort(key=lambda choice: choice.rank, reverse=True)
        best = sum(choice.rank == found[0].rank for choice in found)
        return found[: best + 10]  # a late start gives way to the few runs that began meanwhile

    def starts_at(self, line: Line, instant: int) -> int:
        """Count a line's starts at an instant."""
        from bisect import bisect_left, bisect_right

        starts = self.scheduled[line]
        return bisect_right(starts, instant) - bisect_left(starts, instant)

    def is_free(self, choice: Choice) -> bool:
        """Tell whether a run still lacks an entry for a call. After DST's gap it can need two."""
        line, instant = choice.fit.line, choice.instant
        if (line, instant) not in self.taken:
            return True
        taken = [index for index, _ in self.taken[line, instant]]
        return taken.count(choice.fit.call_index) < self.starts_at(line, instant)

    def assign_entries(self, entries: Iterable[Entry]) -> None:
        """Give each entry to one run. Those that fit best, and fit the fewest, choose first."""
        options = {entry: choices for entry in entries if (choices := self.choices(entry))}

        def priority(entry: Entry) -> tuple[int, int]:
            return options[entry][0].fit.line_match, -len(options[entry])

        for entry in sorted(options, key=priority, reverse=True):
            free = list(filter(self.is_free, options[entry]))
            if entry.cron_started:  # with cron's own word on the start, no late one is possible
                best = options[entry][0]
                is_taken = not free or free[0].instant != best.instant
                free = self.caught_up_run(entry, best) if is_taken else free
            if not free:
                continue
            chosen, line = free[0], free[0].fit.line
            self.taken.setdefault((line, chosen.instant), []).append((chosen.fit.call_index, entry))
            for other in free[1:]:
                if other.rank == chosen.rank and other.fit.line.key != line.key:
                    self.ambiguous[other.fit.line, other.instant] = line

    def caught_up_run(self, entry: Entry, best: Choice) -> list[Choice]:
        """List the earlier run that cron has made up for with this start, if it may have.

        After a forward step of the clock, it starts the skipped runs of a line one after another.
        With RANDOM_DELAY too, a start can come after the next run was due.
        """
        start, delay = entry.cron_started, self.delays[best.fit.line]
        if start - best.instant < MINUTE and not delay:
            return []
        for back in itertools.count(1):
            choice = self.choice(entry, best.fit, start, back)
            if not choice or start - choice.instant > LONGEST_STEP + delay:
                break
            if self.is_free(choice):
                return [choice]
        return []

    def lines_of(self, entry: Entry) -> set[Line]:
        """Return the lines that an entry may be a run of."""
        return {fit.line for fit in self.fitting(entry) if fit.folder_match >= 0}

    def places(self) -> dict[Entry, Line]:
        """Return the line that each entry has been given to."""
        return {entry: line for (line, _), taken in self.taken.items() for _, entry in taken}

    def newest(self, line: Line) -> int:
        """Return the last of a line's runs that is due, or has begun."""
        starts = reversed(self.scheduled[line])
        return next(start for start in starts if start < self.end or (line, start) in self.taken)

    def due(self, line: Line) -> list[int]:
        """List the runs of a line that cron should have started by now."""
        return [instant for instant in self.scheduled[line] if instant < self.end]

    def begun(self, line: Line) -> list[int]:
        """List the runs of a line that an entry accounts for, and that could still be owed."""
        return [t for t in self.due(line) if (line, t) in self.taken and line.may_owe(t)]

    def unaccounted(self, line: Line) -> list[int]:
        """List the instants of a line's runs that nothing accounts for."""
        missing = []
        for instant, repeats in itertools.groupby(self.due(line)):
            if not line.may_owe(instant):
                continue
            indexes = [index for index, _ in self.taken.get((line, instant), ())]
            accounted = max(map(indexes.count, indexes), default=0)
            missing += list(repeats)[accounted:]
        return missing


# ==================================================================================================
# Verdicts
#
# How a verdict is reached; Audit.verdicts() has the steps in order. A run that the log accounts for
# needs none. judge() gives one to each other run, and to each start that may not be whole, from the
# LineEvidence of its line and the Timeline of its host. Nothing here reads a file.
# ==================================================================================================


UNSEEN = "it may have run unseen ({})"
CUT_OFF = "it may have been cut off between its jobs, and can only be started anew ({})"
LOG_LOST = "that part of the log is lost, or could not be written"
LINE_IS_NEW = "the line is new since then"
TEST_OR_FAILURE = "its test may have said no, or a step before its job may have failed"

RUNS_OF_PROOF = 3  # how many of a line's last runs must fit its schedule


class Host(Record):
    """What is known of a host besides its logs. The defaults mean that nothing is."""

    name: str
    now: float
    is_standby: bool = False  # we are another host, which acts for it
    boot_names: Sequence[str] = ()  # of the present uptime, as entries carry them
    boot_time: float = 0
    cron_since: float = FOREVER  # when the running cron started
    step: float = 0  # by how much the clock has been put forward since then
    has_log_zone: bool = True  # cron follows the zone of the log's local times


class TimeSpan(Record):
    """A time for which a log proves nothing."""

    start: float
    end: float
    entries: Sequence[Entry] = ()  # those that were written in it, if the clock was wrong


def wrong_clock_spans(log: list[Entry], now: float) -> list[TimeSpan]:
    """Find the entries of one file whose times are impossible, and when they were written."""
    stretches: list[TimeSpan] = []
    wrong: list[Entry] = []
    ceiling = now  # nothing above an entry can be later than that entry
    for entry in reversed(log):
        if not EARLIEST_TIME < entry.written < ceiling + 10 * MINUTE:
            wrong.append(entry)
            continue
        if wrong:
            stretches.append(TimeSpan(start=entry.written, end=ceiling, entries=wrong))
        ceiling, wrong = min(ceiling, entry.written), []
    return stretches + ([TimeSpan(start=0, end=ceiling, entries=wrong)] if wrong else [])


class Timeline:
    """What one user's logs say of the host's past: when it was up, and where they prove nothing.

    logs has each file's entries, oldest first. last_written is Log.last_written(), or UNKNOWN_TIME
    if that note and the current file have both gone.
    """

    def __init__(self, host: Host, logs: list[list[Entry]], last_written: float) -> None:
        self.host = host
        self.misdated = [each for log in logs for each in wrong_clock_spans(log, host.now)]
        wrong = {entry for stretch in self.misdated for entry in stretch.entries}
        everything = [entry for log in logs for entry in log if entry.host == host.name]
        # What a standby has done for the host says nothing of the host itself.
        own = (e for e in everything if not (host.is_standby and e.launch and e.machine != e.host))
        self.entries = sorted(set(own) - wrong, key=lambda entry: entry.written)
        self.times = [entry.written for entry in self.entries]
        self.boot_ends: dict[str, float] = {}  # by the name that entries have for the boot
        self.uptimes = self.find_uptimes()
        self.lost_until = 0.0  # up to then, a part of the log is missing
        written = {entry.written for entry in everything}
        # A standby begins a file of its own for the host, which says nothing of the earlier ones.
        linked = (entry for entry in everything if entry.previous)
        links = [(e.previous, e.written) for e in linked if e.previous > 0 or not self.is_guest(e)]
        for previous, following in (*links, (last_written, host.now)):
            if not previous or previous in written:
                continue
            if 0 < previous <= host.now:
                self.lost_until = max(self.lost_until, previous)
            elif self.entry_before(following):  # then the end of the missing part is not known
                self.lost_until = max(self.lost_until, following)

    def find_uptimes(self) -> list[TimeSpan]:
        """List the stretches in which cron is known to have been up.

        In this boot, an outage lasts until the running cron started; or until now, if none runs.
        """
        host, spans = self.host, dict[object, TimeSpan]()
        for entry in self.entries:
            is_by_cron = entry.cron_started and entry.is_prompt()
            start = minute_of(entry.cron_started) if is_by_cron else entry.written
            is_first = entry.attempt <= 1 and not entry.launch and entry.started < host.cron_since
            is_present = entry.boot in host.boot_names
            self.boot_ends[entry.boot] = host.now if is_present else entry.written
            if entry.boot and (is_first or not is_present):
                spans.setdefault(entry.boot, TimeSpan(start=start, end=0)).end = entry.written
        return [*spans.values(), TimeSpan(start=host.cron_since, end=host.now)]

    def is_guest(self, entry: Entry) -> bool:
        """Tell whether an entry comes from another machine than the one before it."""
        before = self.entry_before(entry.written)
        return bool(before and before.machine != entry.machine)

    def entry_before(self, instant: float) -> Entry | None:
        """Return the last entry that was written before an instant."""
        from bisect import bisect_left

        at = bisect_left(self.times, instant)
        return self.entries[at - 1] if at else None

    def entries_around(self, instant: float) -> list[Entry]:
        """Return the last entry before an instant, and the first after it."""
        from bisect import bisect_left

        at = bisect_left(self.times, instant)
        return self.entries[max(0, at - 1) : at + 1]

    def last_up(self, instant: float) -> float:
        """Return the last moment, up to an instant, at which cron is known to have been up."""
        ends = (min(span.end, instant) for span in self.uptimes if span.start <= instant)
        before = self.entry_before(instant)
        return max(*ends, 0, before.written if before and not before.boot else 0)  # the Perl's

    def was_up(self, instant: float) -> bool:
        """Tell whether cron is known to have been up at an instant."""
        return self.last_up(instant) == instant

    def is_in_this_boot(self, instant: float) -> bool:
        """Tell whether an instant lies after the last boot."""
        if instant < self.host.boot_time:
            return False
        later = itertools.takewhile(lambda entry: entry.written > instant, reversed(self.entries))
        return all(entry.boot in self.host.boot_names for entry in later)

    def has_other_zone(self, entry: Entry) -> bool:
        """Tell whether the system had another zone when an entry was written."""
        if not self.host.has_log_zone or entry.local in ("", entry.heading()):
            return False
        return entry.local != local_time(entry.started - 0.001)  # the log may have rounded it up


class LineEvidence:
    """All that bears on the verdicts for one line's runs. The caller fills in what applies."""

    def __init__(
        self, line: Line, matcher: RunMatcher, timeline: Timeline, entries: Iterable[Entry]
    ) -> None:
        """entries has one for each run that may be the line's, however old."""
        self.line, self.matcher, self.timeline = line, matcher, timeline
        self.under_way: set[int] = set()  # the runs whose shell has yet to reach the wrapper
        self.vanished: set[int] = set()  # the runs that have failed, and have no state or ending
        self.remainders: dict[int, Remainder] = {}  # of the starts that may not be whole
        self.alive: list[TimeSpan] = []  # when a start of the line by cron had yet to end
        self.unseen = ""  # why its wrappers' logs can't be read
        self.has_home = True
        self.lacks_folder = False  # for a file that its first wrapper's step opens
        self.account_expiry = FOREVER
        self.expire = FOREVER  # as --expire
        self.latest = False  # as --latest
        self.records: dict[int, FleetRecord] | None = None  # under --once: the store's, by instant
        past = [e for e in entries if EARLIEST_TIME < e.began() < timeline.host.now + MINUTE]
        self.past = sorted(past, key=Entry.began)
        # A launch by -R may log where cron's own start can't, as under a private /var/tmp.
        self.first_seen = min((e.began() for e in past if not e.launch), default=FOREVER)
        self.minutes = sorted({minute_of(e.began()) for e in past if self.is_scheduled(e)})
        self.skipped: dict[int, bool] = {}  # what has_skipped() has found
        self.misdated = [  # the times with a wrong clock in which the line has run
            span
            for span in timeline.misdated
            if any(line in matcher.lines_of(entry) for entry in span.entries)
        ]

    def has_skipped(self, last: int) -> bool:
        """Tell whether, in the week up to a run, cron was up at a due time that has no run.

        Only each day's first and last time are asked about, as a Summary has only their runs.
        """
        if last not in self.skipped and self.line.schedule:
            offset, ends = utc_offset(last), set[int]()
            for midnight in range(last - (last + offset) % DAY - 7 * DAY, last, DAY):
                due = self.line.schedule.starts(midnight, midnight + DAY)
                ends.update(due[:1], due[-1:])
            unlogged = (t for t in ends.difference(self.minutes) if self.minutes[0] <= t < last)
            self.skipped[last] = any(map(self.timeline.was_up, unlogged))
        return self.skipped[last]

    def overlaps(self, instant: int) -> bool:
        """Tell whether an earlier start was alive to BusyBox, which looks every 10 seconds."""
        slack = 11 if self.timeline.was_up(instant) else 0
        return any(each.start < instant <= each.end + slack for each in self.alive)

    def is_scheduled(self, entry: Entry) -> bool:
        """Tell whether an entry says something of this line's schedule, and not of a twin's."""
        twins = [fit.line for fit in self.matcher.fitting(entry) if fit.line is not self.line]
        if not twins:
            return True
        began = entry.began()
        return self.line.is_due_at(began) or not any(twin.is_due_at(began) for twin in twins)

    def entries_around(self, instant: int) -> list[Entry]:
        """Return the line's last run before an instant, and its first after that."""
        from bisect import bisect_left

        at = bisect_left(self.past, float(instant), key=Entry.began)
        return self.past[max(0, at - 1) : at + 1]


class Verdict(Record):
    """What has become of one scheduled run of a line, and why we think so."""

    RAN = "ran"  # on another host of the fleet, or as far as its tests let it
    UNDER_WAY = "under way"  # cron has started it, or is about to
    NOT_OWED = "not owed"  # cron would have skipped it, or a control has dropped it
    BEFORE_LINE = "before line"  # the line did not exist yet; only --unsure lists it
    MISSED = "missed"  # there is proof that cron owed it, and that it didn't run
    CUT_SHORT = "cut short"  # its wrapper died in the first attempt: Audit.cut_short()
    UNFINISHED = "unfinished"  # another host of the fleet may be at it
    FORGOTTEN = "forgotten"  # it is missed here, and the fleet's store no longer knows
    UNSURE = "unsure"  # it lacks an entry, but there is no proof that it was missed

    line: Line
    instant: int
    kind: str
    reason: str = ""
    run_id: str = ""  # if it was cut short
    job: str = ""  # that run's part of the line, if it has others
    remainder: Remainder | None = None  # if its line has been started, but may not have finished

    def command(self) -> str:
        """Return what -R would start, as a crontab has it."""
        text = self.remainder.text if self.remainder else self.job
        return self.line.dialect.escape(text) or self.line.written


def judge(evidence: LineEvidence, instant: int) -> tuple[str, str]:
    """Return the kind of Verdict, and the reason, by the first rule that fits a run."""
    line, host, remainder = evidence.line, evidence.timeline.host, evidence.remainders.get(instant)
    record = evidence.records.get(instant) if evidence.records else None

    # May it still be going on?
    if instant in evidence.under_way or cron_will_make_up(line, host, instant):
        return Verdict.UNDER_WAY, ""
    if remainder and any(known.has_caller() for known in remainder.own_runs()):
        return Verdict.UNDER_WAY, ""
    if remainder and not may_be_cut_off(evidence, instant, remainder):
        return Verdict.RAN, "as far as its conditions let it"
    if host.now < instant + line.delay() + MINUTE and line.delay() and not remainder:
        is_certain = host.cron_since <= instant
        return Verdict.UNDER_WAY, "" if is_certain else "left to cronie's RANDOM_DELAY for now"

    # Is it owed?
    if line.dialect.skips_overlap and evidence.overlaps(instant) and not remainder:
        return Verdict.NOT_OWED, "the previous run was still alive"
    if instant >= evidence.account_expiry:
        return Verdict.NOT_OWED, "the account has expired"
    if instant <= host.now - evidence.expire:
        return Verdict.NOT_OWED, "of --expire"
    if evidence.latest and instant != evidence.matcher.newest(line):
        return Verdict.NOT_OWED, "of --latest"

    # Has another host taken it?
    if record and record.stage in FINISHED:
        return Verdict.RAN, "on another host"
    if record and record.stage:
        return Verdict.UNFINISHED, f"unfinished on {record.holder.rpartition(':')[0]}"

    # Would it have been seen?
    if evidence.unseen:
        return Verdict.UNSURE, UNSEEN.format(evidence.unseen)
    if remainder and (doubt := remainder_doubt(evidence, instant, remainder)):
        return Verdict.UNSURE, doubt
    if instant in line.rezoned:
        return Verdict.UNSURE, "the time zone has changed, and that day's run has been made"
    if line.late_problem and not is_timely(evidence, instant):
        return Verdict.UNSURE, line.late_problem
    if line.has_scheduler() and instant <= evidence.timeline.lost_until:
        return Verdict.UNSURE, LOG_LOST
    has_proof = line.has_scheduler() or remainder  # a record, or its first runs
    doubt = "" if has_proof else find_doubt(evidence, instant)
    if doubt == LINE_IS_NEW:
        return Verdict.BEFORE_LINE, doubt

    # May its test have said no?
    may_be_refused = not (has_proof or instant in evidence.vanished) and line.form.has_test()
    if may_be_refused and evidence.timeline.was_up(instant):
        if line.form.may_fail_to_prepare() or evidence.lacks_folder:
            return Verdict.UNSURE, TEST_OR_FAILURE
        return Verdict.NOT_OWED, "its test has said no"

    # It is missed, if nothing is in doubt.
    if doubt:
        return Verdict.UNSURE, doubt
    if record and host.now - instant >= RECORD_LIFE:
        return Verdict.FORGOTTEN, "unknown, as the store keeps 7 days"
    if evidence.records is not None and not record:  # its wrapper will ask again, and wait
        return Verdict.UNFINISHED, ""
    return Verdict.MISSED, ""


def is_timely(evidence: LineEvidence, instant: int) -> bool:
    """Tell whether a run's start now would be as good as a punctual one."""
    is_newest = instant == evidence.matcher.newest(evidence.line)
    return evidence.timeline.host.now - instant < (LATEST_START if is_newest else MINUTE)


def is_start_of(line: Line, remainder: Remainder) -> bool:
    """Tell whether some runs come from a start of this very command, by cron or by us."""
    name = command_digest(line.key)
    return any(command_digest(known.last.line) == name for known in remainder.runs)


def may_be_cut_off(evidence: LineEvidence, instant: int, remainder: Remainder) -> bool:
    """Tell whether anything but a condition may have kept a start from its later wrappers."""
    from bisect import bisect_right

    line, timeline = evidence.line, evidence.timeline
    if line.has_scheduler():  # its scheduler has not seen it end
        return True
    if line.changed >= instant and not is_start_of(line, remainder):  # it had other text then
        return False
    if remainder.is_owed or remainder.may_have_failed or remainder.was_interrupted():
        return True
    starts = evidence.matcher.scheduled[line]
    at = bisect_right(starts, instant)
    next_due = starts[at] if at < len(starts) else FOREVER
    ends = (timeline.boot_ends.get(known.first.boot, 0) for known in remainder.runs)
    return all(end < min(next_due, timeline.host.now) for end in ends)


def remainder_doubt(evidence: LineEvidence, instant: int, remainder: Remainder) -> str:
    """Return what is lacking of the proof that a start was cut off, and can go on; or ""."""
    line = evidence.line
    if remainder.problem:
        return CUT_OFF.format(remainder.problem)
    if line.has_scheduler():
        return ""
    if not is_start_of(line, remainder):
        return "only the first of its jobs are logged"
    pattern = line.calls[remainder.first_call].pattern
    starts = [e.began() for e in evidence.past if not e.launch and fits(pattern, e.args)]
    if not (starts or remainder.was_interrupted()):
        return "no run of its later job has ever been logged"
    if any(abs(start - instant) < LONGEST_STEP and not line.is_due_at(start) for start in starts):
        return "one of its later jobs is logged at another time"
    return log_doubt(evidence, instant) or line.doubt


def log_doubt(evidence: LineEvidence, instant: int) -> str:
    """Return why the log may not show a run that has happened, or nothing."""
    timeline = evidence.timeline
    if instant <= timeline.lost_until:  # its recovery may be in that part too
        return LOG_LOST
    if any(stretch.start < instant < stretch.end for stretch in evidence.misdated):
        return "the clock was wrong"
    nearest = (*timeline.entries_around(instant), *evidence.entries_around(instant))
    if any(map(timeline.has_other_zone, nearest)):
        return "the time zone has changed"
    return ""


def find_doubt(evidence: LineEvidence, instant: int) -> str:
    """Return what is lacking of the proof that a run was owed and would have been seen; or ""."""
    line, timeline = evidence.line, evidence.timeline
    before = timeline.entry_before(instant)
    if other := evidence.matcher.ambiguous.get((line, instant)):
        return f"the log doesn't show which of this line and {other.where} ran"
    if line.is_copy and not before:
        return ""  # the admin vouches for it, as with the Perl tool
    if instant in evidence.vanished:
        return log_doubt(evidence, instant) or line.doubt
    is_new = line.changed >= instant and not (evidence.past and evidence.past[0].began() < instant)
    if is_new and instant > timeline.lost_until:
        return LINE_IS_NEW
    if doubt := dialect_doubt(evidence, instant) or log_doubt(evidence, instant):
        return doubt
    if line.changed >= instant:
        return "" if kept_its_schedule(evidence, instant) else "the crontab has changed since"
    if evidence.first_seen < instant:
        return ""
    if not before:
        return "the log doesn't reach back that far"
    if line.schedule and timeline.last_up(instant) >= line.schedule.first_after(line.changed):
        return "the host was up, yet no earlier run of the line is logged"
    return ""  # a new line, whose every run so far has fallen into an outage


def dialect_doubt(evidence: LineEvidence, instant: int) -> str:
    """Return why this host's cron may not have owed a run, or why we can't start it alike."""
    line = evidence.line
    if not evidence.has_home:
        return "its HOME is missing, and then cronie starts nothing"
    has_rest = len(line.form.commands_between(line.calls[0].start)) > 1
    may_overlap = line.dialect.skips_overlap and has_rest
    if may_overlap and evidence.timeline.was_up(instant):
        return "BusyBox's crond may have skipped it, if the rest of the line was still running"
    return line.doubt


def kept_its_schedule(evidence: LineEvidence, instant: int) -> bool:
    """Tell whether a crontab that has changed since a run was due must have had the line then.

    That takes a change after the outage, and the line's last runs before it on this very schedule.
    """
    from bisect import bisect_left

    line, timeline = evidence.line, evidence.timeline
    end = bisect_left(evidence.minutes, instant)
    minutes = evidence.minutes[max(0, end - RUNS_OF_PROOF) : end]
    if not (minutes and line.schedule):
        return False
    if not (timeline.host.is_standby or timeline.is_in_this_boot(line.changed)):
        return False
    if evidence.has_skipped(minutes[-1]):
        return False
    following = [line.schedule.first_after(minute) for minute in (minutes[0] - 1, *minutes)]
    next_due = following.pop()
    # One run says little about a line that has several in a day.
    is_enough = len(minutes) > 1 or next_due - minutes[0] >= DAY - HOUR
    return following == minutes and is_enough and timeline.last_up(instant) < next_due


def cron_will_make_up(line: Line, host: Host, instant: int) -> bool:
    """Tell whether a run lies in a step of the clock that cron has yet to wake up to."""
    is_wildcard = line.schedule and line.schedule.wildcard
    longest = HOUR if line.dialect.follows_clock else 5 * MINUTE if is_wildcard else LONGEST_STEP
    skipped_from = max(host.cron_since, host.now - 2 * MINUTE) - host.step
    return MINUTE <= host.step <= longest and instant > skipped_from


# ==================================================================================================
# Evidence
#
# Gathers what judge() needs. An Audit reads one user's state files, logs, mirrors and processes,
# has a RunMatcher match them to the lines, and returns the verdicts.
# ==================================================================================================


def stand_in_entries(mirror: Mirror, since: float) -> Iterator[Entry]:
    """Yield the mirror's saved runs of a host, and the runs that stand-ins made in its place."""
    remote, states = mirror.remote, mirror.remote.states()
    saved, host = History(), remote.host
    for state in states:
        saved.add_state(state, remote.user)
    for known in saved.runs.values():
        copy = known.state
        if copy and host in (copy.run.host, *copy.run.adopted_from[:1], *copy.pending[:1]):
            yield known.last
    for notice in remote.log.entries(mirror.last_heard(host, before=since), " event=takeover"):
        # The stand-in's own cron counts until this host is seen to start a run again.
        own = remote.log.entries(notice.written, f" machine={escape(host)} ")
        starts = [entry.started for entry in own if not entry.launch]
        back = min((t for t in starts if notice.written < t < time.time()), default=FOREVER)
        for known in History.read(remote.under(notice.by), since, claims=True).runs.values():
            if notice.written <= known.last.started < back and not known.last.wall:
                yield known.last


def mirrored_lines(
    mirror: Mirror, since: float, is_brief: bool
) -> tuple[dict[str, list[bytes]], list[bytes]]:
    """Read a host's logs in a mirror, and make log lines of all else that it knows of that host."""
    log, others = mirror.remote.log, []
    if is_brief:
        summary = Summary(log).read()
        logs = {f"{mirror.folder}/{log.name}": list(summary)[::-1]}
        takeovers = (entry.written for entry in summary.values() if entry.event == "takeover")
        since = max(min(takeovers, default=since), since - 7 * DAY)
    else:
        logs = {path: at_most(log.lines_of(path, since)) for path in filter(is_own, log.paths())}
    for entry in stand_in_entries(mirror, since):
        entry.event = entry.event or "failed"  # a saved run has none
        others.append(encode_entry(entry).rstrip(b"\n"))
    return logs, others


def summary_lines(mirror: Mirror) -> list[bytes]:
    """Return the lines of the Summary of a host's log in a mirror."""
    return list(Summary(mirror.remote.log).read())


def describe_host(account: Account, now: float) -> Host:
    """Return what can be seen of the host for which an account acts."""
    host = Host(name=account.host, now=now, is_standby=account.is_standby())
    host.has_log_zone = "TZ" not in os.environ
    if host.is_standby:
        return host
    host.boot_names, host.boot_time = uptime_names(this_boot()), instant_of(Process(1).born)
    if not Process(1).alive:  # /proc hides cron from us
        host.cron_since = host.boot_time
    if cron := running_cron():
        host.cron_since = instant_of(cron.born)
        # Its pid file has the time of its start by the clock as that was then.
        for root in (f"/proc/{cron.pid}/root", ""):
            with ignoring(Failure, OSError):
                text, status = read_text_file(f"{root}/run/crond.pid")
                if text.strip() == b"%d" % cron.pid:
                    host.step = host.cron_since - status.st_mtime
    return host


class LogsAndStates:
    """What the state files and logs say of the runs since some time; if brief, of the last few."""

    def __init__(self, console: Console, since: float, is_brief: bool = False) -> None:
        self.console, self.since, self.is_brief = console, since, is_brief
        self.states: dict[str, StateFile] = {}
        self.logs: dict[str, list[Entry]] = {}
        self.mirrors: set[object] = set()  # those that have been asked
        self.mirror_down = False
        self.last_written: dict[str, float] = {}  # for Timeline, by the name of the log

    def add_log(self, name: str, lines: Iterable[bytes]) -> None:
        """Decode a log's lines, which come newest first, and warn if some are torn."""
        entries, torn = [], 0
        for line in lines:
            try:
                entries.append(decode_entry(line))
            except (ValueError, OverflowError):
                torn += bool(line.strip())
        if torn:
            self.console.warn(f"{name}: {torn} torn or garbled line(s) ignored")
        self.logs[name] = entries[::-1]

    def read_states(self, account: Account) -> None:
        """Read an account's saved runs."""
        for state in account.spool.states():
            if state.run.host == account.host:
                self.states[state.path] = state

    def read_logs(self, account: Account) -> None:
        """Read an account's logs. Raise if one that may hold its entries can't be trusted."""
        log, folder = account.spool.log, account.config.spool
        current = f"{folder if os.path.isdir(folder) else FALLBACK_SPOOL}/{log.name}"
        # Before the log, so that the entry which it names is there already.
        self.last_written.setdefault(log.name, log.last_written())
        paths = log.paths()
        if self.is_brief and paths and current not in self.logs:
            if current in paths:
                os.close(open_own(current, os.O_RDONLY))
            self.logs[current] = list(Summary(log).read().values())
        if self.is_brief:
            return
        for path in paths:
            with ignoring(FileNotFoundError):
                # Anyone can plant a file. Only where the log belongs may that stop a recovery.
                if owner_of(os.lstat(path)) not in (0, os.geteuid()) and path != current:
                    self.console.warn(f"{path}: ignored, as it belongs to another user")
                elif path not in self.logs:
                    self.add_log(path, at_most(log.lines_of(path, self.since)))
        if any(path not in paths and is_own(path) for path in log.paths()):  # just rotated
            self.logs = {name: log for name, log in self.logs.items() if name not in paths}
            self.read_logs(account)

    def read_mirror(self, mirror: Mirror) -> None:
        """Read a mirror, if it answers. A recovery that waited for it could lose its runs."""
        place = (mirror.folder, mirror.host, mirror.remote.user)
        if place in self.mirrors:
            return
        self.mirrors.add(place)
        timeout = HELPER_TIME if self.is_brief else MOUNT_TIME + (time.time() - self.since) / DAY
        answered = False
        try:
            call_in_child(lambda: len(os.listdir(mirror.folder)), MOUNT_TIME)
            answered = True
            logs, others = call_in_child(
                lambda: mirrored_lines(mirror, self.since, self.is_brief), timeout
            )
        except Failure as error:
            self.mirror_down = self.mirror_down or not answered
            self.console.warn(f"cannot read the mirror {mirror.folder}: {error}")
            return
        for path, lines in logs.items():
            self.add_log(path, lines)
        here = {state.run.id for state in self.states.values()}
        if others := [line for line in others if decode_entry(line).id not in here]:
            self.add_log(f"{mirror.folder} (other runs of {mirror.remote.user})", others)

    def timeline(self, account: Account, host: Host, older: list[Entry]) -> Timeline:
        """Return what an account's logs, and some older entries of them, say of the host."""
        name = account.spool.log.name
        files = {path: log for path, log in self.logs.items() if f"/{name}" in path}
        has_current = any(path.endswith(name) or ".spare-" in path for path in files)
        last_written = self.last_written[name] or (0 if has_current else UNKNOWN_TIME)
        if 0 < last_written < self.since and not self.is_brief:  # we may not have read its file
            last_written = 0
        return Timeline(host, [*files.values(), *([entry] for entry in older)], last_written)

    def history(self) -> list[KnownRun]:
        """List all runs, and the claims for some."""
        history = History()
        for entries in self.logs.values():
            history.add_log(entries)
        for state in claims_last(self.states.values()):  # a wrapper's says more than its claim
            history.add_state(state, name_of(state))
        found = history.runs.values()
        return [known for known in found if known.is_real() and not known.last.inherited]


def one_for_each_launch(history: list[KnownRun]) -> list[KnownRun]:
    """List the runs to be matched. More of one launch could take the places of a twin line."""
    runs: dict[object, KnownRun] = {}
    for known in history:
        runs.setdefault(known.last.launch.partition(".")[0] or known, known)
    return list(runs.values())


def start_minute(entry: Entry) -> int:
    """Return what the runs from one start of a line have in common."""
    return entry.scheduled if entry.launch else minute_of(entry.began())


def is_claim_for(line: Line, entry: Entry) -> bool:
    """Tell whether an entry stands for a line's whole start, as a claim's or the Perl's -R's."""
    is_ours = entry.args[1:-1] == ("-c",) and entry.args[-1].rstrip() == line.command.rstrip()
    return is_ours or list(entry.args) == line.written.split()


class LineStarts:
    """The starts of a line that makes several runs, each with those that it has made."""

    def __init__(self, line: Line, matcher: RunMatcher) -> None:
        self.line, self.matcher = line, matcher
        self.runs: dict[int, list[KnownRun]] = {}  # by start_minute()

    @staticmethod
    def gather(
        lines: list[Line], matcher: RunMatcher, history: list[KnownRun]
    ) -> dict[Line, LineStarts]:
        """Return the LineStarts of those lines that need them."""
        found = {line: LineStarts(line, matcher) for line in lines if line.form.has_several_runs}
        places = matcher.places() if found else {}
        for known in history if found else ():
            entry = known.last
            own = matcher.named.get(entry.line) or places.get(entry)
            for line in found.keys() & ({own} if own else matcher.lines_of(entry)):
                found[line].runs.setdefault(start_minute(entry), []).append(known)
        return found

    def remainders(self) -> dict[int, Remainder]:
        """Return what may be left of each start that could still be owed, by its instant."""
        found, line = {}, self.line
        for instant in self.matcher.begun(line):
            minutes = {instant, *(start_minute(e) for _, e in self.matcher.taken[line, instant])}
            runs = [known for minute in minutes for known in self.runs.get(minute, ())]
            is_claimed = any(is_claim_for(line, known.last) for known in runs)
            if not is_claimed and (remainder := find_remainder(line.form, runs)):
                found[instant] = remainder
        return found


def output_folders(line: Line) -> list[str]:
    """List the folders of the files that a line opens for its first wrapper, as far as known."""
    targets = (redirect.target for redirect in line.form.step_of[0].files)
    paths = (os.path.join(line.calls[0].folder, target) for target in targets)
    return list(filter(is_known, map(os.path.dirname, paths)))


class Audit:
    """Gathers the evidence on one user's lines, and has each of their runs judged."""

    def __init__(
        self, own: Account, host: str, others: Accounts, lines: list[Line], window: range
    ) -> None:
        self.own_account, self.console, self.start = own, own.spool.console, window.start
        self.user = user_named(lines[0].user)
        self.line_accounts: dict[Line, Account] = {}  # of the lines that can be judged
        self.wrappers: dict[Line, list[Account]] = {}
        self.accounts: dict[object, Account] = {}  # all that have been read
        self.runs: list[KnownRun] = []
        self.starts: dict[Line, LineStarts] = {}
        self.left_out: dict[Line, str] = {}  # and why
        for line in lines:
            try:
                if line.problem:
                    raise Failure(line.problem)
                self.wrappers[line] = [
                    call_account(call, self.user, host, others) for call in line.calls
                ]
                self.line_accounts[line] = line_account(line, host, others)
            except NoAnswer as error:
                self.left_out[line] = str(error)
                self.console.error(f"{line.where}: left out; {error}")
            except Failure as error:
                self.left_out[line] = str(error)
                if line.dialect is SCHEDULER:  # its record shows what is unsure, and must be held
                    self.line_accounts[line], self.wrappers[line] = own, [own] * len(line.calls)
                else:
                    self.console.warn(f"{line.where}: left out, as {error}")
        # A line that is left out still takes its own entries, which another line might fit.
        folders = (call.folder for line in lines for call in line.calls if is_known(call.folder))
        real_names = ask_each(self.user.pw_uid, os.path.realpath, folders if self.wrappers else ())
        self.matcher = RunMatcher(lines, window.start, window.stop, real_names)
        # The log's local times may be in another zone than ours.
        zoned = any("TZ" in env for env in (os.environ, *(line.env for line in lines)))
        margin = DAY if zoned and lines[0].dialect is not SCHEDULER else 0
        # With no window, each line gets one of its own, from the log's Summary.
        self.files = LogsAndStates(self.console, window.start - margin, is_brief=not window)

    def gather(self) -> list[Line]:
        """Read the evidence, and list the lines for which all of it could be read."""
        accounts, lines_of = self.accounts, dict[object, set[Line]]()
        for line in self.line_accounts:
            for account in (self.line_accounts[line], *self.wrappers[line]):
                key = (account.user, account.host, account.config.spool, account.config.mirror)
                accounts[key] = account
                lines_of.setdefault(key, set()).add(line)
        unreadable = set[Line]()
        # The states come first, so that a run which ends meanwhile is in the one or the other.
        for read in (self.files.read_states, self.files.read_logs, self.read_mirrors):
            for place, account in accounts.items():
                try:
                    with account.acting():
                        read(account)
                except (Failure, OSError) as error:
                    unreadable |= lines_of[place]
                    self.console.error(
                        f"{explain(error)}; can't tell what {account.spool.user} missed"
                    )
        self.left_out |= dict.fromkeys(unreadable, "its log can't be read")
        return [line for line in self.line_accounts if line not in unreadable]

    def mirrors(self, account: Account) -> list[Mirror]:
        """List the mirrors that may know of an account's runs: its own, and ours."""
        folders = dict.fromkeys(
            filter(None, (account.config.mirror, self.own_account.config.mirror))
        )
        return [Mirror(account.spool, Config(mirror=folder)) for folder in folders]

    def read_mirrors(self, account: Account) -> None:
        """Read those mirrors."""
        for mirror in self.mirrors(account):
            self.files.read_mirror(mirror)

    def read_older(self, lines: set[Line]) -> list[Entry]:
        """Return the entries from before the window that the Summaries of some lines' logs have."""
        found: dict[bytes, Entry] = {}
        accounts = (account for line in lines for account in self.wrappers[line])
        places = {(each.spool.log.name, *each.spool.folders): each for each in accounts}
        for account in () if self.files.is_brief else places.values():
            with account.acting():
                found |= Summary(account.spool.log).read()
            for mirror in () if self.files.mirror_down else self.mirrors(account):
                try:
                    texts = as_user(account.user.pw_uid, HELPER_TIME, summary_lines, mirror)
                    found |= {text: decode_entry(text) for text in texts}
                except Failure as error:
                    self.console.warn(f"the search of {mirror.folder} was cut short: {error}")
        return [entry for entry in found.values() if EARLIEST_TIME < entry.written < self.start]

    def set_windows(self, lines: list[Line], entries: list[Entry]) -> None:
        """Have each line's last ten runs judged, and all those since its last logged one."""
        end, starts = self.matcher.end, {line: list[int]() for line in lines}
        for entry in entries:
            for line in self.matcher.lines_of(entry) & starts.keys():
                starts[line] += [start_minute(entry)] if is_plausible(entry.began()) else []
        earliest = earliest_affordable(lines, end, MOST_RUNS // 10)
        for line in lines:
            logged = sorted(starts[line])
            due = line.schedule.last_starts(end, 10) if line.schedule else []
            start = min([end, *due, max(logged[-1], earliest) if logged else end])
            has_more = len(logged) >= KEPT_RUNS  # the Summary may lack the runs before those
            self.matcher.look_back(line, max(start, logged[-KEPT_RUNS]) if has_more else start)

    def line_evidence(
        self, lines: set[Line], entries: list[Entry], seen: list[UnderWay]
    ) -> Iterator[LineEvidence]:
        """Prepare the lines that have runs without an entry for judge()."""
        older = self.read_older(lines)
        past: dict[Line, list[Entry]] = {line: [] for line in lines}
        for entry in (*entries, *(entry for entry in older if entry.event not in NO_RUN)):
            for line in self.matcher.lines_of(entry) & lines:
                past[line].append(entry)
        timelines: dict[str, Timeline] = {}
        homes = (line.env["HOME"] for line in lines if not (line.dialect.homeless or line.is_copy))
        folders = {line: output_folders(line) for line in lines if line.form.has_test()}
        exists = ask_each(
            self.user.pw_uid, os.path.isdir, itertools.chain(homes, *folders.values())
        )
        alive = self.first_attempts({line for line in lines if line.dialect.skips_overlap})
        for line in lines:
            account, configs = self.wrappers[line][0], [each.config for each in self.wrappers[line]]
            name = account.spool.log.name
            if name not in timelines:
                own = [entry for entry in older if entry.user == account.spool.user]
                timelines[name] = self.files.timeline(
                    account, describe_host(account, time.time()), own
                )
            evidence = LineEvidence(line, self.matcher, timelines[name], past[line])
            if line.dialect is not SCHEDULER:
                evidence.account_expiry = account_expiry(line.user)
            evidence.has_home = exists.get(line.env["HOME"], True)
            evidence.lacks_folder = not all(map(exists.get, folders.get(line, ())))
            evidence.alive = alive.get(line, [])
            evidence.expire = max(config.expire or FOREVER for config in configs)
            evidence.latest = all(config.latest for config in configs)
            evidence.unseen = self.left_out.get(line, "")
            for process in seen:
                if process.uid == self.user.pw_uid and process.runs(line):
                    starts = (t for t in self.matcher.scheduled[line] if t <= process.started)
                    evidence.under_way.add(max(starts, default=0))
                    evidence.alive.append(TimeSpan(start=process.started, end=FOREVER))
            yield evidence

    def first_attempts(self, lines: set[Line]) -> dict[Line, list[TimeSpan]]:
        """Return, for some lines, when cron was waiting for their wrappers."""
        found: dict[Line, list[TimeSpan]] = {line: [] for line in lines}
        for known in self.runs if lines else ():
            first, state = known.first, known.state
            is_running = not first.event and state and state.owned and not state.run.daemon
            if first.cron_started and not first.launch and (is_running or first.is_prompt()):
                end = FOREVER if is_running else first.written
                for line in self.matcher.lines_of(first) & lines:
                    found[line].append(TimeSpan(start=first.cron_started, end=end))
        return found

    def ask_fleet(
        self, line: Line, instants: list[int], indexes: Sequence[int]
    ) -> dict[int, FleetRecord] | None:
        """Return the store's records by instant: {} if the store fails, and None without --once.

        Of the records of several calls, the one that has got least far counts.
        """
        if not all(account.config.once for account in self.wrappers[line]):
            return None
        try:
            columns = [self.fleet_records(line, index, instants) for index in indexes]
        except Failure as error:
            self.console.error(f"{line.where}: {error}")
            return {}
        rows = zip(instants, *columns, strict=True)
        return {instant: min(records, key=FleetRecord.progress) for instant, *records in rows}

    def add_records(self, evidence: LineEvidence) -> None:
        """Add the fleet's records of the wrappers that a line's runs have yet to reach."""
        line = evidence.line
        wanted = {0: self.matcher.unaccounted(line)}
        for instant, remainder in evidence.remainders.items():
            if not remainder.problem:  # else it is not known which wrappers are left
                wanted.setdefault(remainder.first_call, []).append(instant)
        for first, instants in wanted.items():
            indexes = [first] if line.form.why_cannot_go_on else range(first, len(line.calls))
            if instants and (records := self.ask_fleet(line, instants, indexes)) is not None:
                evidence.records = (evidence.records or {}) | records

    def vanished_runs(self, history: list[KnownRun]) -> set[KnownRun]:
        """Find the runs that have a logged failure, but no daemon, no state file and no ending."""
        suspects = list(filter(KnownRun.is_unsaved_failure, history))
        if not suspects:
            return set()
        # In this order, so that a run which has been saved or has ended meanwhile is seen.
        known_ids, failed_here = ids_of_daemons(), set[str]()
        for account in self.accounts.values():
            with account.acting():
                known_ids |= account.spool.state_ids()
                for entry in account.spool.log.entries(min(k.last.started for k in suspects)):
                    (known_ids if entry.event in ENDINGS else failed_here).add(entry.id)
        vanished = failed_here - known_ids
        return {known for known in suspects if known.last.id in vanished}

    def reopen_vanished(self, vanished: Iterable[KnownRun]) -> dict[Line, set[int]]:
        """Return the instants of some vanished runs, and have a scheduler's lines owe them."""
        found: dict[Line, set[int]] = {}
        for known in vanished:
            for choice in self.matcher.choices(known.last)[:1]:
                line, instant = choice.fit.line, choice.instant
                found.setdefault(line, set()).add(instant)
                if line.unsettled is not None:
                    line.unsettled = [*line.unsettled, range(instant, instant + 1)]
        return found

    def verdicts(self, seen: list[UnderWay]) -> list[Verdict]:
        """Judge the window's runs, oldest first, except those that wrappers have seen to."""
        lines, found = self.gather(), list[Verdict]()
        history = self.files.history()
        vanished = self.vanished_runs(history)
        history = [known for known in history if known not in vanished]
        firsts = dict.fromkeys(one_for_each_launch(history))
        entries = [known.last for known in firsts]
        if self.files.is_brief:
            self.set_windows(lines, entries)
        owed_again = self.reopen_vanished(vanished)

        # Give each logged run to a scheduled one.
        stuck = {known for known in history if known.state and known.state.run.note}
        self.runs = [k for k in history if k in firsts or k in stuck or not k.is_claim()]
        self.matcher.assign_entries(entries)

        # Judge those that have none, and the starts that may lack their later jobs.
        self.starts = LineStarts.gather(lines, self.matcher, history)
        remainders = {line: starts.remainders() for line, starts in self.starts.items()}
        lacking = {line: self.matcher.unaccounted(line) for line in lines}
        for line, left in remainders.items():
            lacking[line] += left
        doubtful = {line for line in lines if lacking[line]}
        for evidence in self.line_evidence(doubtful, entries, seen):
            line = evidence.line
            evidence.vanished = owed_again.get(line, set())
            evidence.remainders = remainders.get(line, {})
            self.add_records(evidence)
            for instant in lacking[line]:
                kind, reason = judge(evidence, instant)
                found.append(Verdict(line=line, instant=instant, kind=kind, reason=reason))
                found[-1].remainder = evidence.remainders.get(instant)
        order = {line: at for at, line in enumerate(lines)}
        found += [verdict for verdict in self.cut_short() if verdict.line in order]
        return sorted(found, key=lambda v: (v.instant, order[v.line], v.kind != Verdict.CUT_SHORT))

    def cut_short(self) -> Iterator[Verdict]:
        """Yield a verdict for each run whose wrapper or claim died before an attempt ended."""
        saved = (known for known in self.runs if not known.last.event)
        entries = {k.last for k in saved if k.state and k.state.phase() == Phase.CUT_SHORT}
        for (line, instant), taken in self.matcher.taken.items():
            for index, entry in taken:
                if entry not in entries or line not in self.wrappers:
                    continue
                verdict = Verdict(
                    line=line, instant=instant, kind=Verdict.CUT_SHORT, run_id=entry.id
                )
                if line in self.starts:
                    verdict.job = quote_all((line.calls[index].program, *entry.args))
                records = self.ask_fleet(line, [instant], [index])
                if records is not None and (not records or records[instant].stage):
                    verdict.kind = Verdict.UNFINISHED  # its wrapper will find out
                yield verdict

    def fleet_records(self, line: Line, index: int, instants: list[int]) -> list[FleetRecord]:
        """Read the store's records of some runs of one of a line's calls."""
        account, call = self.wrappers[line][index], line.calls[index]
        # The shell may have begun in HOME by its real name, and older keys have only real names.
        home = call.env["HOME"]
        real_home = ask_each(account.user.pw_uid, os.path.realpath, [home]).get(home, home)
        folders = {call.folder, self.matcher.real_names.get(call.folder, call.folder)}
        if call.folder.startswith(f"{home}/"):
            folders.add(real_home + call.folder.removeprefix(home))
        job = Run(args=call.args, once_name=account.config.once_name)
        runs = (replace(job, scheduled=t, cwd=folder) for t in instants for folder in folders)
        keys = [run_key(account.config, account.user.pw_name, run) for run in runs]
        env = (dict(os.environ) if account.user == self.own_account.user else {}) | call.env

        def read(store: Store) -> list[str]:
            return [store.read(key)[0] for key in keys]

        with acting_as(account.user):
            texts = ask_store(account.config, env, read, STORE_TIME + len(keys) / 20)
        records = list(map(decode_record, keys, texts))
        groups = (records[at : at + len(folders)] for at in range(0, len(records), len(folders)))
        return [max(group, key=FleetRecord.progress) for group in groups]


# ==================================================================================================
# Launching
#
# Starts the runs that were missed. save_claim() makes the promise, and a Launch keeps it: it runs
# the line's shell for each minute, and sees whether that has reached its wrappers.
# ==================================================================================================


def split_into_claims(verdicts: Iterable[Verdict]) -> list[list[Verdict]]:
    """Split a line's runs, oldest first, into groups that a claim can hold."""
    groups: list[list[Verdict]] = []
    for verdict in verdicts:
        if verdict.remainder or not groups:
            groups.append([])
        groups[-1].append(verdict)
    return groups


def save_claim(
    account: Account, verdicts: list[Verdict], after: Iterable[str] = (), held: str = ""
) -> StateFile:
    """Save the promise to launch a line for some runs, as cron would have.

    Only the first of them may have a remainder.
    """
    line, remainder = verdicts[0].line, verdicts[0].remainder or Remainder(runs=())
    env, claim_id, minutes = line.env, new_id(), [verdict.instant for verdict in verdicts]
    claim = Claim(
        id=claim_id,
        launch=claim_id,
        host=account.host,
        machine=this_machine(),
        user=line.user,
        args=(env["SHELL"], "-c", line.command),
        env=tuple(map("=".join, env.items())),
        line=line.key,
        text=line.input,
        config=account.config.config,
        delay=account.config.delay,
        mindelay=account.config.mindelay,
        started=time.time(),
        minutes=tuple(map(str, minutes)),
        scheduled=minutes[0],
        scheduled_text=iso_time(minutes[0]),
        after=(*after, *(known.last.id for known in remainder.runs if known.state)),
        first_call=remainder.first_call,
        condition_passed=line.condition_passed,
        held=held,
    )
    if line.dialect is SCHEDULER:
        claim.scheduler = env[SCHEDULER_VARIABLE]
        claim.stdout, claim.stderr = ("scheduler", "1"), ("scheduler", "2")
        if current_note(claim.scheduler).process().is_alive():  # else the variables are our own
            claim.inherits, claim.env = True, ()
            claim.file_env = tuple(map("=".join, line.variables.items()))
    with account.acting():
        claim.cwd = line.start_folder()
        state = StateFile(claim)
        account.spool.save(state)
    state.release()
    return state


class LineRuns:
    """What a claim can see of its line's runs: of those that it must wait for, or has made."""

    def __init__(self, owner: Owner, claim: Claim) -> None:
        self.account, self.claim = owner.account, claim
        self.irrelevant = {owner.state.path}  # the state files that need not be read again
        self.accounts: dict[object, Account] = {}  # for other_states()
        self.form = Form(claim.args[-1], claim.environment(), claim.cwd)
        self.calls, self.has_fixed_file = self.form.calls, has_fixed_file(self.form.text)

    def why_log_unreadable(self) -> str:
        """Return why we can't see whether a launch has reached its wrappers, or nothing."""
        try:
            for call in self.calls if self.claim.scheduler else ():
                call_user(call, effective_user())
        except Failure as error:
            return UNSEEN.format(error)
        return ""

    def places(self) -> Iterator[tuple[Call, Account]]:
        """Yield each call with each account that may have its run."""
        claim, own = self.claim, self.account
        accounts = Accounts(last=self.account.spool.folders[0])
        # Without the note, a wrapper on a standby goes by its own host's name.
        hosts = (claim.host, "") if own.is_standby() else (claim.host,)
        for call, host in itertools.product(self.calls, hosts):
            yield call, call_account(call, effective_user(), host, accounts)

    def other_states(self) -> list[StateFile]:
        """Read the saved runs that may be relevant, also those of a wrapper's own user or spool."""
        if not self.accounts:
            accounts = [self.account]
            with ignoring(Failure, OSError):
                accounts += [each for call, each in self.places() if call.may_log_elsewhere()]
            self.accounts = {(each.user, *each.spool.folders): each for each in accounts}
        found: list[StateFile] = []
        for account in self.accounts.values():
            with account.acting():
                found += account.spool.under(self.claim.host).states(skip=self.irrelevant)
        return found

    def is_superseded(self) -> bool:
        """Tell whether each of the line's wrappers has --latest, and would give way at once."""
        if not all(call.has_option("--latest") for call in self.calls):
            return False
        with ignoring(Failure):
            for call in self.calls:
                account = call_account(call, effective_user(), self.claim.host, Accounts())
                run = Run(args=call.args, cwd=call.folder, host=account.host, started=time.time())
                run.scheduled = int(self.claim.minutes[-1])
                with account.acting():
                    if not has_newer(run, account.spool):
                        return False
            return bool(self.calls)
        return False

    def is_free(self) -> bool:
        """Tell whether the line's earlier runs are all past their first attempts.

        So must its later ones be, if its shell opens the same `>` file each time.
        """
        claim, is_free = self.claim, True
        for other in self.other_states():
            run = other.run
            is_same_start = self.is_of_same_start(run)
            is_earlier = run.id in claim.after or run.launch.startswith(f"{claim.launch}-")
            has_failed = run.failures and not (run.stopped or run.reboots)  # of its own accord
            may_matter = is_earlier or is_same_start or self.shares_file_with(run)
            may_be_stopping = is_same_start and run.stopped and claim.scheduler  # and so may we
            if has_failed or run.queue or not may_matter:
                self.irrelevant.add(other.path)
            elif other.owned or may_be_stopping:
                is_free = False
        return is_free

    def shares_file_with(self, run: Run) -> bool:
        """Tell whether a run's first attempt has a `>` file that our launch would open too."""
        is_same = any(fits(call.pattern, run.args) for call in self.calls)
        return self.has_fixed_file and is_same and run.is_with_caller()

    def is_of_same_start(self, run: Run) -> bool:
        """Tell whether a run comes from the start of a line whose remainder we are to launch."""
        claim = self.claim
        is_same_line = run.line in (claim.line, command_digest(claim.line))
        is_then = run.scheduled == claim.scheduled and not isinstance(run, Claim)
        return bool(claim.first_call) and is_same_line and is_then

    def is_launched(self, entry: Entry, call: Call) -> bool:
        """Tell whether a run comes from the present launch."""
        claim = self.claim
        if entry.launch or entry.cron_started:
            return entry.launch == claim.launch_tag() and entry.id != claim.id
        # `env -i` and sudo keep the note from the wrapper.
        return claim.began <= entry.started <= time.time() and fits(call.pattern, entry.args)

    def find_runs(self) -> list[KnownRun]:
        """List the runs that the present launch has made."""
        claim, history = self.claim, History()
        most = len(self.calls) - claim.first_call
        for call, account in self.places():
            with account.acting():
                # The states first, so that a run which ends meanwhile is in the log.
                for state in account.spool.states(skip=self.irrelevant):
                    if self.is_launched(entry_for(state.run, "", ""), call):
                        history.add_state(state, "")
                for entry in account.spool.log.entries(claim.began):
                    if self.is_launched(entry, call):
                        history.add(entry)
                    elif entry.written < claim.began and len(history.runs) >= most:
                        break  # the older entries matter only if the clock has gone back
        return list(history.runs.values())


class Launch:
    """Carries out a claim: starts a crontab line once for each of its minutes, in order.

    The line's own wrapper makes the run, and does any retrying. A launch that doesn't reach the
    wrapper leaves its minute missed, and one that is cut off between two goes on from there.
    """

    def __init__(self, owner: Owner, claim: Claim) -> None:
        self.owner, self.claim = owner, claim
        self.records, self.waiter = owner.records, owner.waiter
        self.line = LineRuns(owner, claim)
        self.form = self.line.form
        self.trail = Trail()  # of the last launch
        self.intervals = self.new_intervals()

    def new_intervals(self) -> Iterator[float]:
        """Yield the waits after a minute's failed launches, each of which repeats the line."""
        shortest = max(self.claim.mindelay, 1)
        return growing_intervals(max(self.claim.delay, shortest), first=shortest)

    def resume(self, handover: Handover) -> int:
        """Make the claim's remaining launches, and return the exit status."""
        claim = self.claim
        self.owner.resume(handover)
        self.waiter.wait_for_orphan()
        claim.leftover, claim.attempt_pid = claim.attempt_pid or claim.leftover, 0
        while not claim.outcome:
            try:
                self.launch_next()
            except RunEnded as ended:
                self.records.record_outcome(ended.outcome)
            except (Failure, OSError) as error:  # such as a fork that fails: the minute stays owed
                claim.note, claim.attempt_pid = f"cannot start: {explain(error)}", 0
                self.waiter.due.reset(next(self.intervals))
                claim.due = time.time() + self.waiter.due.left()
                self.owner.state.commit()
        self.records.outbox.send_summary()
        return RunFinisher(self.owner).close(0)

    def launch_next(self) -> None:
        """Start the line for the claim's present minute, and turn to the next."""
        claim = self.claim
        if claim.note:
            self.owner.await_due()
        if claim.began:
            self.conclude_earlier_launch()
        if claim.minutes_left() <= 0:
            raise RunEnded("closed")
        self.wait_until_allowed()
        if (
            claim.first_call and self.form.why_cannot_go_on
        ):  # an earlier release could go on with it
            self.hold_minute(CUT_OFF.format(self.form.why_cannot_go_on))
            self.advance([])
        elif reason := self.why_too_late():
            self.hold_minute(reason, claim.first_call)
            self.advance([], event="unreached")
        else:
            self.conclude(self.launch(self.form.text_from(claim.first_call)))

    def conclude_earlier_launch(self) -> None:
        """See to a launch that an earlier owner has begun, or that an error has cut short."""
        if reason := self.line.why_log_unreadable():
            self.hold_minute(reason, self.claim.first_call)
            self.advance([])
        elif runs := self.await_runs(was_cut=True):
            left = self.remainder(runs)
            if left:
                self.continue_from(left)
            if not left or left.problem:
                self.advance(runs)

    def conclude(self, result: Result) -> None:
        """Turn to the next minute after a launch, or raise Failure if this one is still owed."""
        claim, why_unseen = self.claim, self.line.why_log_unreadable()
        runs = [] if why_unseen else self.await_runs(was_cut=False)
        self.trail.close()
        if why_unseen:
            if self.may_have_failed(result.status):
                self.hold_minute(why_unseen, claim.first_call)
            self.advance([], result.problem)
            return
        left = self.remainder(runs)
        if claim.scheduler:  # no later -R would come back to its run
            self.retry_or_hold(result, len(runs), left)
        may_have_failed = self.trail.due_runs() or self.trail.was_cut_off(result.status)
        if runs or may_have_failed or not self.form.has_test():
            is_whole = runs and not (left and left.is_owed)
            self.advance(runs, result.problem, "recovered" if is_whole else "unreached")
        else:
            self.advance([], "its test has said no", "skipped")

    def retry_or_hold(self, result: Result, runs: int, left: Remainder | None) -> None:
        """Hold what a launch with so many runs has left undone, or raise Failure to retry it."""
        claim, trail, status = self.claim, self.trail, result.status
        how = f"with {describe_status(status)}" if status else "before its job"
        failure = Failure(result.problem or f"its line ended {how}")
        has_failed = was_killed(status) or runs < trail.due_runs()
        if reason := trail.hold_reason(runs, status):
            self.hold_minute(reason, claim.first_call)
        elif not runs:
            claim.condition_passed |= trail.has_failed_after_yes(0)
            if has_failed or trail.was_cut_off(status):
                raise failure
            if claim.condition_passed and not claim.forced:  # it may be owed still, or no longer
                self.hold_all(Trail.NO_AFTER_YES)
        elif has_failed and left:
            self.continue_from(left)
            if not left.problem:
                raise failure

    def wait_until_allowed(self) -> None:
        """Wait until a launch may be made. Raise RunEnded if there is to be none."""
        while pause := self.owner.find_pause(*(call.args for call in self.line.calls)):
            self.waiter.sleep(min(pause.left(), MINUTE))
        self.waiter.until(self.line.is_free, poll=1)
        self.owner.await_due()
        if self.line.has_fixed_file:  # a punctual run may have begun meanwhile
            self.waiter.until(self.line.is_free, poll=1)
        self.owner.reread_config()
        self.owner.ensure_saved()
        if ending := self.records.sync_mirror():
            raise RunEnded(ending)
        self.waiter.handle_events()
        if self.line.is_superseded():  # its shell would empty a newer run's `>` file
            raise RunEnded("superseded")

    def may_have_failed(self, status: int) -> bool:
        """Tell whether a launch whose runs we can't see may have failed to reach a wrapper."""
        is_fine = status in (0, EXIT_RETRYING << 8) and self.form.status_shows_failure()
        return self.trail.was_cut_off(status) or (self.trail.due_runs() > 0 and not is_fine)

    def why_too_late(self) -> str:
        """Return why a scheduler's launch, which has failed so far, can't be made now; or ""."""
        claim = self.claim
        is_late = time.time() > claim.scheduled + LATEST_START
        if claim.scheduler and claim.note and is_late and not claim.forced:
            return next(filter(None, map(why_not_late, self.line.calls)), "")
        return ""

    def launch(self, text: str) -> Result:
        """Run the line's shell to its end."""
        claim, owner, env = self.claim, self.owner, self.claim.environment()
        claim.attempts += 1
        self.trail.close()  # if the last launch could not be started
        marks = Marks(Form(text, env, claim.cwd))
        self.trail = Trail(marks.first_words)
        note = LaunchNote(
            tag=claim.launch_tag(), minute=claim.scheduled, line=claim.line, host=claim.host
        )
        note.forced, note.mirror_down = claim.forced, owner.account.mirror_down
        streams = owner.open_streams()
        shell = start_line(owner.spawn, claim.args[0], marks.text, env, streams, note, self.trail)
        result = Attempt(owner, shell).carry_out()
        claim.status, claim.stopped = result.status, self.waiter.stopping
        claim.leftover, claim.attempt_pid = claim.attempt_pid, 0
        if self.waiter.stopping:
            owner.state.commit()
            raise ExitProcess(-signal.SIGTERM)
        self.waiter.handle_events()
        if not result.succeeded:
            self.records.output.shorten()
        return result

    def remainder(self, runs: list[KnownRun]) -> Remainder | None:
        """Return what may be left of a launch that has made these runs."""
        return find_remainder(self.form, runs, self.claim.first_call)

    def continue_from(self, left: Remainder) -> None:
        """Make what is left of a launch the next one; or hold the minute, if it can't go on."""
        claim = self.claim
        if left.problem:
            self.hold_minute(CUT_OFF.format(left.problem))
        else:
            claim.first_call, claim.began, claim.leftover = left.first_call, 0.0, 0
            self.owner.state.commit()

    def hold_all(self, reason: str) -> NoReturn:
        """Exit, and leave the claim held with all its remaining minutes."""
        claim = self.claim
        claim.held, claim.note = reason, ""
        claim.began, claim.leftover, claim.pid = 0.0, 0, 0
        self.records.tell_scheduler("notice", held_message(claim))
        self.owner.hold(reason)

    def hold_minute(self, reason: str, first_call: int = 0) -> None:
        """Put the present minute into a held claim of its own, so that the later ones can go on."""
        claim = self.claim
        names = (*fields_of(Controls, Origin, Recipe, ClaimRecipe), "scheduled", "scheduled_text")
        held = Claim(**{name: getattr(claim, name) for name in names}, first_call=first_call)
        held.id = held.launch = new_id()
        held.host, held.machine, held.held = claim.host, claim.machine, reason
        held.minutes = (str(claim.scheduled),)
        state = StateFile(held)
        self.records.spool.save(state)
        state.release()
        self.records.tell_scheduler("notice", held_message(held))

    def await_runs(self, was_cut: bool) -> list[KnownRun]:
        """Find those runs, waiting up to an hour for what the launch has left in the background."""
        claim = self.claim
        leftovers = Family(ProcessId(claim.leftover, claim.attempt_born, claim.boot))
        deadline, intervals = Deadline(HOUR), growing_intervals(5)
        while True:
            may_come = not deadline.has_passed() and leftovers.members()  # before the search
            runs = self.line.find_runs()
            self.trail.read()
            is_whole = runs and not (was_cut and self.remainder(runs))
            if (is_whole and len(runs) >= self.trail.due_runs()) or not may_come:
                return runs
            self.waiter.sleep(next(intervals))

    def advance(self, runs: list[KnownRun], problem: str = "", event: str = "recovered") -> None:
        """Log what the wrapper's own entries don't say of a launch, and turn to the next minute."""
        claim, output = self.claim, self.records.output
        kept = output.kept()
        is_shown = event == "recovered" and any(known.last.launch for known in runs)
        is_second_start = claim.first_call or (claim.forced and self.form.has_several_runs)
        if kept or is_second_start or not is_shown:
            self.records.log(event, problem, kept)
        if kept:
            self.records.mail(claim.args[-1], output.for_mail(is_piped=False))
        output.close()
        self.owner.account.mirror_down = False
        claim.minutes_done, claim.first_call = claim.minutes_done + 1, 0
        claim.scheduled = int(claim.minutes[min(claim.minutes_done, len(claim.minutes) - 1)])
        claim.scheduled_text = iso_time(claim.scheduled)
        claim.began, claim.leftover, claim.reboots, claim.note = 0.0, 0, 0, ""
        self.intervals = self.new_intervals()
        self.owner.state.commit()


# ==================================================================================================
# Admin
#
# For whom an admin action acts: which users, runs and lines. The actions follow in the next
# sections.
# ==================================================================================================


class Admin:
    """Who runs an admin action, and how."""

    def __init__(
        self, options: Options, system: Config, account: Account, scheduler: SchedulerNote | None
    ) -> None:
        self.system = system  # the settings without our own rc file
        self.scheduler = scheduler  # it takes the place of cron
        self.account, self.me, self.host = account, account.user, account.host
        self.config, self.console = account.config, account.spool.console
        self.given, self.value = options.given, options.given[options.action]
        # Without a name, each user's own setting counts.
        self.given_host = self.host if "-H" in self.given or scheduler else ""
        self.hosts = {self.me.pw_uid: self.host}  # of the accounts that have been listed
        self.json, self.debug = "--json" in options.given, "-D" in options.given
        self.targets, self.match = options.targets, self.given.get("--match", "")
        self.commands: set[str] = set()  # of the lines that have been read
        self.others = Accounts(self.console, last=self.config.spool)
        self.rc_owners: set[int] | None = None

    def users_with_settings(self) -> set[int]:
        """Return the uids that may have an rc file, and so a private spool."""
        if self.rc_owners is None:
            # A directory service may not list its users, but those who have crontabs can be found.
            folders = [self.config.cronpath] if self.config.cronpath else CRONPATHS
            users = itertools.chain(pwd.getpwall(), *map(crontab_owners, folders))
            paths = {user.pw_uid: f"{user.pw_dir}/.noexcusesrc" for user in users}
            exists = ask_each(0, may_exist, paths.values())
            self.rc_owners = {uid for uid, path in paths.items() if exists.get(path, True)}
        return self.rc_owners

    def accounts(self, also: Iterable[int] = ()) -> list[Account]:
        """List the accounts that we serve. Root serves all that may have files."""
        found = [self.account]
        if self.me.pw_uid:
            return found
        owners = {*also, *owners_in(self.account.spool)}
        for user in map(find_user, sorted((owners | self.users_with_settings()) - {0})):
            try:
                found.append(
                    self.others.get(user, self.given_host, self.system.config, user.pw_dir)
                )
            except NoAnswer as error:  # their runs in the shared spool can still be served
                self.console.error(str(error))
                found.append(Account(user, self.system, self.given_host, self.console))
            except (Failure, OSError) as error:
                if user.pw_uid in owners:  # in a user namespace, root can't be every user
                    self.console.error(f"{user.pw_name}: {explain(error)}")
        self.hosts = {account.user.pw_uid: account.host for account in found}
        return found

    def account_of(self, line: Line | None, user: str) -> Account:
        """Return the account that has a line's runs, or else a user's."""
        if line:
            return call_account(line.calls[0], user_named(user), self.given_host, self.others)
        if user == self.me.pw_name:
            return self.account
        owner = user_named(user)
        return self.others.get(owner, self.given_host, self.system.config, owner.pw_dir)

    def crontabs(self, wants_all: bool = False) -> CrontabReader:
        """Return a reader for cron's crontabs, or for the scheduler's."""
        if self.scheduler:
            return SchedulerReader(self.account, self.scheduler, wants_all)
        return CrontabReader(self.account, wants_all)

    def places(self) -> list[Account]:
        """List the further accounts under which a scheduler's lines have filed runs."""
        note, own = self.scheduler or SchedulerNote(), []
        with self.console.carrying_on():
            own = scheduler_places(note, self.account)
        if not own:
            return []
        spools = {account.config.spool: account.spool for account in own}.values()
        owners = {uid for spool in spools for uid in owners_in(spool)} if not self.me.pw_uid else ()
        return [
            each for account in self.accounts(owners) for each in scheduler_places(note, account)
        ]

    def collect(
        self, work: Callable[[Spool], Iterable[T]], more: Iterable[Account] = ()
    ) -> list[T]:
        """Gather something from each user's spool, and from some more, as that user."""
        found: list[T] = []
        for account in (*self.accounts(), *more):
            with self.console.carrying_on(account.user.pw_name), account.acting():
                found += work(account.spool)
        return found

    def wants_line(self, line: Line) -> bool:
        """Tell whether --match lets a line through. A whole command names no longer one."""
        if self.match in self.commands:  # as in a remedy
            return line.written == self.match
        return self.match in line.written

    def wants_job(self, args: Sequence[str]) -> bool:
        """Tell the same of a run's arguments."""
        return contains(args, self.match)

    def check_match(self) -> None:
        """Refuse a --match that fits no run and no line, or a typo would pass for health."""
        if not self.match or self.states():
            return
        crontabs = self.crontabs()
        with self.console.carrying_on():
            crontabs.read_all()
        jobs = (call.args for line in crontabs.lines for call in line.calls)
        if not (any(map(self.wants_line, crontabs.lines)) or any(map(self.wants_job, jobs))):
            raise Failure(f"no run and no guarded line contains {quote(self.match)}")

    def states(self) -> list[StateFile]:
        """List the saved runs, by user and command; a scheduler's also in its lines' own spools."""
        more = {(account.user, account.config.spool): account for account in self.places()}
        found = {state.path: state for state in self.collect(Spool.states, more.values())}
        states = [state for state in found.values() if self.wants_job(state.run.args)]
        return sorted(states, key=lambda state: (name_of(state), state.run.args, state.run.started))

    def is_ours(self, state: StateFile) -> bool:
        """Tell whether a run is this host's, or one that was started here under another name."""
        if self.scheduler and is_run_of(self.scheduler, state.run):
            return True
        is_narrow = self.given.keys() & {"-H", "--cron"}
        names = {self.hosts.get(state.uid), self.host if is_narrow else this_machine()}
        return state.run.host in names or state.run.machine in names

    def name_pauses(self) -> bool:
        """Say which of our pauses and root's are in force, and return whether any is."""
        pauses = Pauses(self.account).in_force(self.host)
        for pause in pauses:
            jobs = f"the jobs with {quote(pause.match)}" if pause.match else "all jobs"
            self.console.warn(f"{jobs} are {pause.describe()}")
        return bool(pauses)

    def name_other_hosts(self, states: list[StateFile]) -> None:
        """Say which other names have stopped runs here, as after a change of the host's name."""
        stopped = [state.run.host for state in states if state.phase() not in Phase.OWNED]
        for host in dict.fromkeys(stopped):
            self.console.tell(
                f"{stopped.count(host)} stopped run(s) belong to the host {host};"
                f" to restart them here: noexcuses -H {quote(host)} -x all"
            )

    def pick(self) -> list[StateFile]:
        """Return the runs that -k or -x means. If one of them is not found, none is."""
        states = self.states()
        if self.value.lower() != "all":
            return list(dict.fromkeys(self.find(target, states) for target in self.targets))
        picked = [state for state in states if self.is_ours(state) and is_among_all(state)]
        if not picked:
            self.console.warn("no outstanding jobs")
            if "-x" in self.given:
                self.name_other_hosts([state for state in states if not self.is_ours(state)])
        return picked

    def find(self, target: str, states: list[StateFile]) -> StateFile:
        """Return the run that has a pid or an id."""
        named = [state for state in states if is_named(target, state.run.id, state.run.pid)]
        ours = list(filter(self.is_ours, named))
        if len(ours) > 1:
            ids = ", ".join(state.run.id for state in ours)
            raise Failure(f"several jobs have pid {target}; give one of their ids instead: {ids}")
        if not ours:
            hint = f" on this host; add -H {named[0].run.host}" if named else ""
            hint += "; nothing was done" if len(self.targets) > 1 else ""
            raise Failure(f"no job has the pid or id {quote(target)}{hint}")
        return ours[0]

    def command(self, *words: str) -> str:
        """Return a command to suggest, which acts for the same user, host and settings as ours."""
        flags = ["-C", "-U", "-H"] + ([] if {"-R", "--cron"} & set(words) else ["--cron"])
        if "all" in words and "--match" not in words:
            flags.append("--match")
        kept = [word for flag in flags if flag in self.given for word in (flag, self.given[flag])]
        return quote_all(["noexcuses", *kept, *words])

    def show_json(self, rows: Iterable[dict[str, Any]]) -> None:
        """Print rows as JSON."""
        import json

        self.console.write(json.dumps(list(rows), indent=1).encode() + b"\n")

    def show_table(self, rows: list[dict[str, Any]], columns: str) -> None:
        """Print some columns of those rows for people."""
        table = [[name.upper().replace("_", " ") for name in columns.split()]]
        table += [[table_cell(name, row[name]) for name in columns.split()] for row in rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        if rows:
            self.console.show(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))


def window_length(text: str) -> int:
    """Convert the period of an action that looks back."""
    try:
        period = parse_period(text or "7d")
    except Failure as error:
        raise UsageError(error) from None
    if period > LONGEST_WINDOW:
        raise UsageError(f"the period {text} is longer than the limit of 400 days")
    return period


def window_start(admin: Admin) -> int:
    """Return the start of the minute that lies one period back."""
    return minute_of(time.time() - window_length(admin.value))


def is_among_all(state: StateFile) -> bool:
    """Tell whether `all` means a run: an outstanding one, or this host's copy of a fleet's."""
    return state.phase() in Phase.OUTSTANDING or (state.run.once and state.run.daemon)


def table_cell(name: str, value: Any) -> str:
    """Write one of the JSON's facts for people."""
    if value is None:
        return "-"
    if name in ("scheduled", "next_attempt"):
        return str(value)[:19].replace("T", " ")
    if name in ("age", "time_to_success"):
        return format_period(value)
    return quote_all(value) if name == "command" else printable(str(value))


def may_exist(path: str) -> bool:
    """Tell whether a file exists, or is hidden from us, as a home on NFS is from root."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def scheduler_places(note: SchedulerNote, account: Account) -> list[Account]:
    """List a user's account as it is in each place where a scheduler's lines have filed runs."""
    places = SchedulerFile(note.path).places() if note.path else []
    console = account.spool.console
    return [Account(account.user, Config(spool=folder), host, console) for host, folder in places]


def owners_in(spool: Spool) -> list[int]:
    """List the users who have files in a spool."""
    owners = set()
    for folder, name in spool.paths():
        with ignoring(FileNotFoundError):
            owners.add(owner_of(os.lstat(f"{folder}/{name}")))
    return list(owners)


def is_named(target: str, run_id: str, pid: int) -> bool:
    """Tell whether an argument is this id or pid."""
    return target == run_id or (pid > 0 and target.lstrip("0") == str(pid))


# ==================================================================================================
# Actions on runs
#
# Those that need only the saved runs and the log. They select, signal, start and print.
# ==================================================================================================


# -l and -p


def run_state(state: StateFile) -> str:
    """Return the word that -l shows for a run's phase."""
    if state.phase() not in Phase.OWNED:
        return "queued" if state.phase() == Phase.QUEUED else "stopped"
    return "running" if state.phase() in Phase.ATTEMPTING or is_changing_owner(state) else "waiting"


def is_changing_owner(state: StateFile) -> bool:
    """Tell whether a run is on its way to a daemon, so that its pid is not yet the daemon's."""
    run = state.run
    is_gone = run.boot == this_boot() and not state.owner().is_alive()
    return state.phase() == Phase.WAITING and (not run.daemon or is_gone)


def state_facts(state: StateFile) -> dict[str, Any]:
    """Describe a run for -l -v and -l --json."""
    run, now = state.run, run_state(state)
    result = run.outcome or run.result()
    if state.phase() == Phase.HELD:
        result = f"held: {run.hold_reason()}"
    planned = now == "waiting" and run.due and not run.fleet_host
    return {
        "id": run.id,
        "pid": None if run.queue and not state.owned else run.pid,
        "user": name_of(state),
        "host": run.host,
        "state": now,
        "outstanding": state.phase() in Phase.OUTSTANDING,
        "scheduled": iso_time(run.scheduled),
        "age": max(0, int(time.time() - run.started)),
        "attempts": run.attempts,
        "last_result": result or None,
        "next_attempt": iso_time(run.due) if planned else None,
        "holder": run.fleet_host or None,
        "config": run.config,
        "delay": run.delay,
        "options": show_controls(run),
        "command": list(run.args),
    }


def invocation(admin: Admin, run: Run) -> list[str]:
    """Return the options and the command with which a run could be asked for."""
    words = ["-C", run.config] if run.config != admin.config.config else []
    words += ["-d", format_period(run.delay)] if run.delay != admin.config.delay else []
    words += show_controls(run) + (["--"] if run.args[0].startswith("-") else [])
    return [*words, *run.args]


def list_runs(admin: Admin) -> None:
    """-l"""
    runs = [
        state
        for state in admin.states()
        if admin.console.verbose or state.phase() in Phase.OUTSTANDING
    ]
    if not (admin.json or admin.console.verbose):
        for state in runs:
            run = state.run
            foreign = state.uid != admin.me.pw_uid or run.host != admin.host
            prefix = f"{name_of(state)}@{run.host} " if foreign else ""
            command = quote_all(invocation(admin, run))
            comment = f"  # {run.result()}" if isinstance(run, Claim) else ""
            is_pidless = (run.queue or not run.pid) and not state.owned
            name = f"{state.phase()} {run.id}" if is_pidless else f"pid {run.pid}"
            admin.console.show(f"{prefix}{name}: noexcuses {command}{comment}")
        return
    rows = list(map(state_facts, runs))
    if admin.json:
        admin.show_json(rows)
        return
    for row in rows:
        row["user"] += f"@{row['host']}" if row["host"] != admin.host else ""
        row["state"] += f" (on {row['holder']})" if row["holder"] else ""
        row["command"] = row["options"] + row["command"]
    admin.show_table(rows, "id pid user state age attempts last_result next_attempt command")
    admin.name_pauses()


def show_processes(admin: Admin) -> None:
    """-p"""
    import subprocess

    runs = [state for state in admin.states() if state.phase() in Phase.OUTSTANDING]
    if not runs:
        return
    # ps needs a pid to print its header, so without a daemon it gets ours.
    pids = [str(state.run.pid) for state in runs if state.owner().is_alive()]
    stand_in = str(os.getpid())
    command = f"{admin.config.psfp} {','.join(pids) or stand_in}"
    is_default = admin.config.psfp == Config.psfp
    if is_default:  # BusyBox's ps can't select processes
        command += " 2>/dev/null || ps"
    env = os.environ | {"PATH": os.environ.get("PATH", "") + ":" + admin.config.path}
    env.pop("COLUMNS", None)  # ps would cut the titles
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, env=env, check=False)
    commands = {title_of(state.run): invocation(admin, state.run) for state in runs}
    lines: list[str] = []
    for line in os.fsdecode(done.stdout).split("\n")[:-1]:
        columns, prefix, rest = line.partition("noexcuses: ")
        command_words = commands.get(prefix + rest.rstrip())
        if not (is_default and lines) or set(pids).intersection(columns.split()[:2]):
            lines.append(
                f"{columns}noexcuses {quote_all(command_words)}" if command_words else line
            )
    if done.returncode and not lines:
        raise Failure(f"`{admin.config.psfp}` failed; see the psfp setting")
    if not pids:  # only the header, if there is one
        lines = [line for line in lines[:1] if stand_in not in line.split()]
    admin.console.show(*lines)


# --history and --output


def run_facts(known: KnownRun) -> dict[str, Any]:
    """Describe a run for --history."""
    entry, state = known.last, known.state
    is_timed = entry.event == "succeeded" and EARLIEST_TIME < entry.started <= entry.written
    return {
        "id": entry.id or None,
        "scheduled": iso_time(entry.scheduled),
        "started": iso_time(entry.started),
        "user": entry.user,
        "outcome": run_state(state) if state and entry.event not in ENDINGS else entry.event,
        "attempts": state.run.attempts if state else entry.attempt,
        "time_to_success": round(entry.written - entry.started) if is_timed else None,
        "command": list(entry.args),
    }


def runs_since(spool: Spool, since: int) -> Iterator[KnownRun]:
    """Yield one user's runs that were scheduled since then."""
    for known in History.read(spool, since).runs.values():
        if known.last.scheduled >= since and known.is_real() and known.last.event != "recovered":
            known.last.user = spool.user  # whatever a line says
            yield known


def show_history(admin: Admin) -> None:
    """--history"""
    since = window_start(admin)
    runs = admin.collect(lambda spool: runs_since(spool, since), admin.places())
    runs = [known for known in runs if admin.wants_job(known.last.args)]
    if not runs:
        admin.check_match()
    if admin.scheduler:  # its places may share a folder
        runs = list({known.last.run_key(): known for known in runs}.values())
    runs.sort(key=lambda known: (known.last.scheduled, known.last.started))
    runs.reverse()
    rows = [run_facts(runs.pop()) for _ in range(len(runs))]  # each run makes room for its row
    if admin.json:
        admin.show_json(rows)
        return
    admin.show_table(rows, "id scheduled user outcome attempts time_to_success command")
    outcomes = [row["outcome"] for row in rows]
    counts = ", ".join(f"{outcomes.count(word)} {word}" for word in dict.fromkeys(outcomes))
    total = plural(rows, "run")
    admin.console.show(f"{total}: {counts}" if rows else total)


def show_output(admin: Admin) -> None:
    """--output"""

    def find(spool: Spool) -> list[tuple[float, list[int], bytes]]:
        since = time.time() - admin.config.keep - DAY
        history = History.read(spool, since, admin.value.lstrip("0"), claims=True)
        for state in spool.states():  # those of other hosts too
            history.add_state(state, spool.user)
        runs = sorted(history.runs.values(), key=lambda run: (not run.state, -run.last.started))
        for known in runs:
            entry = known.last
            pids = (known.first.pid, known.state.run.pid if known.state else entry.pid)
            if any(is_named(admin.value, entry.id, pid) for pid in pids):
                spool, tags = spool.under(entry.host), sorted({entry.id, entry.launch} - {""})
                files = [open_own(path, os.O_RDONLY) for tag in tags for path in spool.outputs(tag)]
                return [(entry.started, files, spool.kept_error(entry.id))]
        return []

    found = admin.collect(find, admin.places())
    if not found:
        raise Failure(f"no run has the pid or id {quote(admin.value)}")
    _, files, error = max(found)
    ends = [os.pread(fd, CHUNK, max(0, os.fstat(fd).st_size - CHUNK)) for fd in files]
    if not error and not any(ends):
        admin.console.warn(f"no output is kept for {quote(admin.value)}")
    extra = [] if any(end.endswith(error) for end in ends) else [error]
    for piece in itertools.chain(*map(chunks, files), extra):
        if os.isatty(1):
            piece = os.fsencode(printable(os.fsdecode(piece), "\n\t"))
        admin.console.write(piece)


# -k and -x


def cancel_run(state: StateFile, everywhere: bool, wait: bool) -> None:
    """Cancel one of our own runs."""
    run = state.run
    if run.once and everywhere and not run.outcome and not wait:  # once, on the first call
        try:
            run_lease(Account.of_saved_run(state).config, run).finish("cancelled")
        except Failure as error:
            remedy = "`-k all` cancels this host's copies only"
            raise Failure(f"{error}; not cancelled ({remedy})") from None
    end_run(state, "cancelled", wait)


def cancel(admin: Admin) -> None:
    """-k"""
    states, is_all = admin.pick(), admin.value.lower() == "all"
    if is_all and (claims := [state for state in states if state.is_claim()]):
        cancel_each(admin, claims)  # first, as they may have made more runs meanwhile
        states = [s for s in admin.states() if admin.is_ours(s) and is_among_all(s)]
    cancel_each(admin, states)
    if tags := {state.run.launch_tag() for state in states if state.is_claim()}:
        # A claim cancels the run that it is launching, unless that is another user's.
        cancel_each(admin, [state for state in admin.states() if state.run.launch in tags])


def cancel_each(admin: Admin, states: list[StateFile]) -> None:
    """Cancel runs, each user's in one helper."""

    def cancel_all(runs: list[StateFile]) -> list[str]:
        problems = []
        # Queued ones go first, or a backlog's daemon would take one after another as they end.
        runs.sort(key=lambda state: state.owned)
        for wait in (False, True):  # so that the owners all end their runs at the same time
            for state in runs:
                try:
                    cancel_run(state, everywhere, wait)
                except (Failure, OSError) as error:
                    problems.append(f"pid {state.run.pid}: {explain(error)}")
                    state.owned = False
            runs = [state for state in runs if state.owned]
        return problems

    everywhere = admin.value.lower() != "all"
    by_user: dict[int, list[StateFile]] = {}
    for state in states:
        admin.console.announce(f"Cancelling: {state.run.pid or state.run.id}")
        by_user.setdefault(state.uid, []).append(state)
    for uid, runs in by_user.items():
        with admin.console.carrying_on(find_user(uid).pw_name):
            for problem in as_user(uid, MINUTE + len(runs), cancel_all, runs):
                admin.console.error(problem)


def execute_runs(admin: Admin) -> None:
    """-x"""
    finish_adoptions(admin)
    starter = DaemonStarter(admin.config.stagger, admin.console)
    starter.try_all = admin.value.lower() == "all"
    states = admin.pick()
    if starter.try_all:
        admin.name_pauses()
    else:
        exempt_from_pauses(admin, states)
    start_runs(admin, states, starter)
    starter.finish()


def exempt_from_pauses(admin: Admin, states: list[StateFile]) -> None:
    """Let each of some runs make one attempt, if it is paused."""
    for state in states:
        run, user, folder = state.run, find_user(state.uid), os.path.dirname(state.path)
        with admin.console.carrying_on(f"pid {run.pid}"), acting_as(user):
            pauses = Pauses(Account(user, admin.config, run.host, first=folder))
            if pauses.find(run.host, run.args):
                pauses.exempt(run.id)


def start_runs(admin: Admin, states: list[StateFile], starter: DaemonStarter) -> None:
    """Have some runs tried now, through their daemons, their backlogs or new ones."""
    left_alone = set[str]()
    groups: dict[tuple[int, str, str], list[StateFile]] = {}
    for state in states:
        place = (state.uid, state.run.host, os.path.dirname(state.path))
        if starter.try_all:
            groups.setdefault(place, []).append(state)
    for (uid, host, folder), group in groups.items():
        user = find_user(uid)
        with admin.console.carrying_on(user.pw_name), acting_as(user):
            left_alone |= queue_crowds(group, Spool([folder], host, user.pw_name))
    for state in claims_last(states):
        with admin.console.carrying_on(f"pid {state.run.pid}"):
            is_left = state.run.id in left_alone
            if is_left or starter.start(state, named=not starter.try_all, wake=True):
                admin.console.announce(f"Executing: {quote_all(state.run.args)}")


# --pause, --resume and --stop


def change_pauses(admin: Admin, new: Pause | None) -> list[Pause]:
    """Put a pause in the place of ours with the same --match; or end those, or all. List those."""
    pauses, ticket = Pauses(admin.account), Ticket(admin.account.spool, "pause")
    try:
        if not poll_until(ticket.acquire, MINUTE):
            raise Failure("another --pause or --resume has been busy for a minute")
        present, means_all = pauses.read(os.geteuid()), not (new or admin.match)
        ours = (pause for pause in present if pause.is_for(admin.host))
        ended = [pause for pause in ours if means_all or pause.match == admin.match]
        pauses.write([pause for pause in (*present, new) if pause and pause not in ended])
    finally:
        ticket.release()
    for pause in [new] if new else ended:
        args = ("--match", pause.match) if pause.match else ("all",)
        run = Run(host=admin.host, id=new_id(), args=args, started=time.time(), boot=this_boot())
        records = RunRecords(StateFile(run), admin.account)
        records.log("paused" if new else "resumed", pause.describe())
    return ended


def pause_jobs(admin: Admin) -> None:
    """--pause"""
    try:
        period = parse_span(admin.value) if admin.value else 0
    except Failure as error:
        raise UsageError(error) from None
    crontabs = admin.crontabs()
    crontabs.console = Console(mute=True)  # one that can't be read must not hinder a pause
    crontabs.read_all()
    lines = [line for line in crontabs.lines if any(admin.wants_job(c.args) for c in line.calls)]
    if admin.match and not (lines or admin.states()):
        raise Failure(f"no guarded job contains {quote(admin.match)}; nothing is paused")
    pause = Pause(user=admin.me.pw_name, host=admin.host, match=admin.match, since=time.time())
    pause.machine = "" if admin.given.keys() & {"-H", "--cron"} else this_machine()
    pause.until, pause.skip = period and pause.since + period, "--skip" in admin.given
    change_pauses(admin, pause)
    admin.console.announce(pause.describe().capitalize())
    for line in (line for line in lines if pause.skip and has_fixed_file(line.command)):
        admin.console.warn(f"{line.where}: its shell will empty its `>` file at each skipped run")
    for state in filter(admin.is_ours, admin.states()):
        if state.run.attempt().is_alive() and not state.is_claim():
            admin.console.show(f"Still running: {state.run.id} {quote_all(state.run.args)}")


def resume_jobs(admin: Admin) -> None:
    """--resume"""
    ended, waiting = change_pauses(admin, None), []
    for state in filter(admin.is_ours, admin.collect(Spool.states, admin.places())):
        run = state.run
        was_paused = any(contains(run.args, pause.match) for pause in ended)
        is_held_back = run.queue or run.note == PAUSED or state.is_claim()
        if was_paused and is_held_back and state.phase() != Phase.HELD:
            waiting.append(state)
    starter = DaemonStarter(admin.config.stagger, admin.console)
    starter.try_all = True
    start_runs(admin, sorted(waiting, key=lambda state: state.run.scheduled), starter)
    starter.finish()
    is_paused = admin.name_pauses()
    if not ended:
        admin.console.warn("you have no such pause")
        admin.console.failed |= is_paused


def stop_own_runs(states: list[StateFile]) -> None:
    """End the owners and attempts of some of our own runs, and keep sweeps from reviving those."""
    for state in states:
        state.owner().send(signal.SIGTERM)
    poll_until(lambda: not any(state.owner().is_alive() for state in states), GRACE)
    for state in filter(StateFile.look, states):
        Family(state.run.attempt()).end(1)
        if not poll_until(state.take, 1):
            state.owner().send(signal.SIGKILL)
        else:
            state.run.parked = True
            state.commit()
            state.release()


def stop_runs(admin: Admin) -> None:
    """--stop"""
    for _ in range(5):  # a line's shell may go on to its next job
        by_user: dict[int, list[StateFile]] = {}
        for state in admin.states():
            is_alive = state.owner().is_alive() or state.run.attempt().is_alive()
            if is_alive and not (state.perl or state.run.scheduler):
                admin.console.announce(f"Stopping: {quote_all(state.run.args)}")
                by_user.setdefault(state.uid, []).append(state)
        if not by_user:
            return
        for uid, states in by_user.items():
            with admin.console.carrying_on(find_user(uid).pw_name):
                as_user(uid, MINUTE + len(states), stop_own_runs, states)
        sleep(0.2)
    raise Failure("some runs are still going")


# -A and -f


def reachable_mirrors(
    admin: Admin, timeout: float, console: Console
) -> list[tuple[int, Mirror, list[str]]]:
    """List each user's mirror, and the hosts that it is mounted for. Each is asked only once."""
    answers: dict[str, tuple[list[int], list[str]] | None] = {}

    def survey(mirror: Mirror) -> tuple[list[int], list[str]] | None:
        if mirror.folder not in answers:
            answers[mirror.folder] = None
            with console.carrying_on(f"the mirror {mirror.folder}"):
                look = call_in_child(lambda: (owners_in(mirror.remote), mirror.hosts()), timeout)
                answers[mirror.folder] = look
        return answers[mirror.folder]

    ours = survey(admin.account.mirror()) if admin.config.mirror else None
    found = []
    for account in admin.accounts(also=ours[0] if ours else ()):
        with account.acting():
            if account.config.mirror and (answer := survey(account.mirror())):
                found.append((account.user.pw_uid, account.mirror(), answer[1]))
    return found


def in_mirrors(admin: Admin, host: str, work: Callable[[Mirror], list[T]]) -> list[tuple[int, T]]:
    """Do work, as each user, in the mirrors that are mounted for a host. Fail if none is."""
    mirrors, results = reachable_mirrors(admin, MOUNT_TIME, admin.console), []
    if not mirrors and not admin.console.failed:
        raise Failure("no mirror is set; see the `mirror` setting")
    if mirrors and not any(host in hosts for _, _, hosts in mirrors):
        folder = mirrors[0][1].folder
        admin.console.warn(f"the mirror {folder} holds no log of {host}; is it mounted?")
        admin.console.failed = True
    for uid, mirror, hosts in mirrors:
        with admin.console.carrying_on(f"the mirror {mirror.folder}"):
            if host in hosts:
                results += [(uid, item) for item in as_user(uid, 10 * MINUTE, work, mirror)]
    return results


def adopt(admin: Admin) -> None:
    """-A"""

    def take_over(mirror: Mirror) -> list[tuple[str, ...]]:
        mirror.rename_states(old)
        commands = mirror.finish_adoption()
        for path in mirror.remote.files("state", host=old):
            StateFile(Run(), path).look()  # raises for a file that had to be left behind
        return commands

    old = parse_host(admin.value)
    if old == admin.host:
        raise UsageError(f"-A needs another host's name, and this host is {old}")
    for _, args in in_mirrors(admin, old, take_over):
        admin.console.announce(f"Adopting: {quote_all(args)}")


def finish_adoptions(admin: Admin) -> None:
    """Finish what a killed -A has left half done, if the mirror answers promptly."""
    for uid, mirror, _ in reachable_mirrors(admin, 0.7, Console(mute=True)):
        with ignoring(Failure):
            as_user(uid, MINUTE, Mirror.finish_adoption, mirror)


def forget(admin: Admin) -> None:
    """-f"""
    moved = set(in_mirrors(admin, admin.host, Mirror.moved_away))
    for state in admin.states():
        run = state.run
        if (state.uid, run.id) not in moved or run.host != admin.hosts.get(state.uid):
            continue
        if run.attempt().is_alive():
            admin.console.warn(f"pid {run.pid} is kept, as its attempt is running here")
            continue
        admin.console.announce(f"Forgetting: {quote_all(run.args)}")
        with admin.console.carrying_on(f"pid {run.pid}"):
            as_user(state.uid, MINUTE, end_run, state, "forgotten")


# ==================================================================================================
# Actions on lines
#
# -M and -R, which print or start what an Audit finds missed; and --run.
# ==================================================================================================

SEE_UNSURE = "this lists them, and with -R in place of -M it starts them"

HEAD_START = 2  # seconds that -R gives one user before it turns to the next


def run_line(instant: int, host: str, line: Line, command: str = "") -> str:
    """Return a scheduled run as -M shows it."""
    return f"{local_time(instant)} host {host} user {line.user} cmd {command or line.written}"


def by_line(verdicts: Iterable[Verdict]) -> dict[Line, list[Verdict]]:
    """Group verdicts by their lines."""
    groups: dict[Line, list[Verdict]] = {}
    for verdict in verdicts:
        groups.setdefault(verdict.line, []).append(verdict)
    return groups


def select_verdicts(admin: Admin, verdicts: list[Verdict], *kinds: str) -> list[Verdict]:
    """Return the verdicts of some kinds, and with --unsure those too. Else warn of the unsure."""
    verdicts = [verdict for verdict in verdicts if admin.wants_line(verdict.line)]
    if "--unsure" in admin.given:
        return [v for v in verdicts if v.kind in (*kinds, Verdict.UNSURE, Verdict.BEFORE_LINE)]
    for line, runs in by_line(v for v in verdicts if v.kind == Verdict.UNSURE).items():
        times = " to ".join(dict.fromkeys(local_time(run.instant) for run in (runs[0], runs[-1])))
        reasons = ", and ".join(dict.fromkeys(run.reason for run in runs))
        command = admin.command("--unsure", "--match", line.written, "-M", admin.value)
        admin.console.warn(
            f"{line.where}: can't tell whether {len(runs)} run(s) were missed ({times}), as"
            f" {reasons}; {SEE_UNSURE}: {command}"
        )
    return [verdict for verdict in verdicts if verdict.kind in kinds]


def warn_of_runs(admin: Admin, verdicts: list[Verdict], *kinds: str) -> None:
    """Give the reasons of the verdicts of some kinds."""
    for verdict in verdicts:
        if verdict.kind in kinds and verdict.reason and admin.wants_line(verdict.line):
            when = local_time(verdict.instant)
            admin.console.warn(f"{verdict.line.where}: the run of {when} is {verdict.reason}")


def entry_line(entry: Entry) -> str:
    """Show a log entry."""
    return (
        f"{entry.heading()} host {entry.host} user {entry.user} config {entry.config}"
        f" delay {entry.delay} cmd {quote_all(entry.args)} rc {entry.rc}"
        f" logtime {local_time(entry.written)}"
    )


def show_evidence(admin: Admin, audits: list[Audit], verdicts: list[Verdict]) -> None:
    """-D"""
    owed = []
    for audit in audits:
        for line in filter(admin.wants_line, audit.wrappers):
            owed += [(instant, line) for instant in audit.matcher.due(line)]
    owed.sort(key=lambda item: item[0])
    admin.console.show("Cronned:", *(run_line(t, admin.host, line) for t, line in owed), "")
    logs = {name: log for audit in audits for name, log in audit.files.logs.items()}
    for name, log in logs.items():
        entries = (e for e in log if e.written >= audits[0].start and e.event not in NO_RUN)
        entries = (entry for entry in entries if contains(entry.args, admin.match))
        admin.console.show(f"Logged {name}:", *map(entry_line, entries), "")
    unsure = [v for v in verdicts if v.kind == Verdict.UNSURE and admin.wants_line(v.line)]
    if unsure:
        rows = (f"{run_line(v.instant, admin.host, v.line)} # {v.reason}" for v in unsure)
        admin.console.show("Unsure:", *rows, "")


def guarded_lines(
    admin: Admin, crontabs: CrontabReader, patient: bool, at_boot: bool = False
) -> tuple[list[list[Line]], range, list[UnderWay]]:
    """Read the crontabs. Return each user's lines, the window, and the lines that are under way.

    Without a period, the window is empty.
    """
    start = window_start(admin)
    crontabs.read_all()
    for problem in crontabs.problems:
        admin.console.warn(problem)
    by_user: dict[str, list[Line]] = {}
    admin.commands = {line.written for line in crontabs.lines}
    for line in crontabs.lines:
        if at_boot or not line.at_boot:
            by_user.setdefault(line.user, []).append(line)
    now = time.time()
    minute = minute_of(now)
    is_early = now < minute + CRON_SLACK
    if patient and is_early and any(line.is_due_at(now) for line in crontabs.lines):
        sleep(minute + CRON_SLACK - now)
        now = minute + CRON_SLACK
    seen = crontabs.under_way() if by_user else []
    end = int(now) - CRON_SLACK + 1
    return list(by_user.values()), range(start if admin.value else end, end), seen


def show_missed(admin: Admin) -> None:
    """-M"""
    by_user, window, seen = guarded_lines(admin, admin.crontabs(), patient=False)
    audits = []
    for lines in by_user:
        with admin.console.carrying_on(lines[0].user):
            audits.append(Audit(admin.account, admin.given_host, admin.others, lines, window))
    verdicts = [verdict for audit in audits for verdict in audit.verdicts(seen)]
    verdicts.sort(key=lambda verdict: verdict.instant)
    missed = select_verdicts(admin, verdicts, Verdict.MISSED, Verdict.CUT_SHORT)
    warn_of_runs(admin, verdicts, Verdict.UNFINISHED, Verdict.FORGOTTEN, Verdict.UNDER_WAY)
    if admin.debug:
        show_evidence(admin, audits, verdicts)
        admin.console.show("Missing:")
    if not admin.json:
        admin.console.show(*(run_line(v.instant, admin.host, v.line, v.command()) for v in missed))
        return
    rows = []
    for verdict in missed:
        rows.append(
            {"scheduled": iso_time(verdict.instant), "host": admin.host, **verdict.line.facts()}
        )
        if verdict.command() != verdict.line.written:
            rows[-1]["remainder"] = verdict.command()
        if verdict.kind in (Verdict.UNSURE, Verdict.BEFORE_LINE):
            rows[-1]["unsure"] = verdict.reason
    admin.show_json(rows)


def start_missed(admin: Admin, audit: Audit, missed: list[Verdict], starter: DaemonStarter) -> None:
    """Save claims for one user's missed runs, and start those and whatever was cut short."""
    console, states = audit.console, audit.files.states.values()
    cut_short = {verdict.run_id for verdict in missed}
    claims = [state for state in states if state.is_claim() and not state.run.held]
    claims = [state for state in claims if admin.wants_job(state.run.args)]
    starting = [s for s in states if not s.owned and (s.run.id in cut_short or s in claims)]
    for line, verdicts in by_line(missed).items():
        after = {verdict.run_id for verdict in verdicts if verdict.run_id}
        after |= {state.run.id for state in claims if state.run.line == line.key}
        for group in split_into_claims(verdict for verdict in verdicts if not verdict.run_id):
            with console.carrying_on(f"{line.where}: not started, as it can't be saved"):
                starting.append(save_claim(audit.line_accounts[line], group, after))
                after = {starting[-1].run.id}
    for verdict in missed:
        console.announce(f"Recovering: {verdict.command()}")
    starter.mirror_down = audit.files.mirror_down
    for state in claims_last(starting):
        with console.carrying_on(state.path):
            starter.start(state)


def hold_doubtful(admin: Admin, audit: Audit, verdicts: list[Verdict]) -> list[Verdict]:
    """Save held claims for the runs that no later -R could decide. Return the other verdicts."""
    # A scheduler's cursor is about to pass its unsure runs.
    holds_unsure = admin.scheduler and "--unsure" not in admin.given
    held: dict[tuple[Line, str], list[Verdict]] = {}
    others = []
    for verdict in verdicts:
        if verdict.kind == Verdict.FORGOTTEN:
            held.setdefault((verdict.line, FLEET_UNKNOWN), []).append(verdict)
        elif verdict.kind == Verdict.UNSURE and holds_unsure:
            held.setdefault((verdict.line, verdict.reason), []).append(verdict)
        else:
            others.append(verdict)
    for (line, reason), runs in held.items():
        for group in split_into_claims(runs):
            claim = save_claim(audit.line_accounts[line], group, held=reason).run
            admin.console.warn(f"{line.where}: {held_message(claim)}")
    return others


def recover_user(
    admin: Admin, audit: Audit, seen: list[UnderWay], starter: DaemonStarter
) -> list[Verdict]:
    """Start one user's missed runs, and return the verdicts. One -R at a time does that."""
    account = next(iter(audit.line_accounts.values()), None)
    if not account:
        return []
    with account.acting():
        ticket = Ticket(account.spool.under(account.host), "recover", account.host)
    try:
        with acting_as(audit.user):
            if not poll_until(ticket.acquire, MINUTE):
                raise Failure("another -R has been busy for a minute; nothing is started")
        verdicts = audit.verdicts(seen)
        if admin.debug:
            show_evidence(admin, [audit], verdicts)
        warn_of_runs(admin, verdicts, Verdict.FORGOTTEN, Verdict.UNDER_WAY)
        verdicts = [verdict for verdict in verdicts if admin.wants_line(verdict.line)]
        verdicts = hold_doubtful(admin, audit, verdicts)
        # For an unfinished run of the fleet, that starts a standby.
        kinds = (Verdict.MISSED, Verdict.CUT_SHORT, Verdict.UNFINISHED)
        start_missed(admin, audit, select_verdicts(admin, verdicts, *kinds), starter)
        return verdicts
    finally:
        with acting_as(audit.user):
            ticket.release()


def recover(admin: Admin) -> None:
    """-R. Each user gets a process, so that one's huge log or hanging home holds up no other."""

    def serve(sink: int) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        try:
            audit = Audit(admin.account, admin.given_host, admin.others, lines, window)
            recover_user(admin, audit, seen, starter)
        except Exception as error:  # such as MemoryError, which fork() would keep silent about
            admin.console.error(f"{lines[0].user}: {explain(error)}")
        with auto_close(sink), ignoring(BrokenPipeError):
            os.write(sink, b"%d" % starter.offset)  # the next user's stagger goes on from here
        starter.finish()
        if admin.console.failed:
            raise Failure

    __import__("croniter")  # once, here, rather than in each user's process
    by_user, window, seen = guarded_lines(admin, admin.crontabs(), patient=True)
    starter, children = DaemonStarter(admin.config.stagger, admin.console), {}
    for lines in by_user:
        child = children[lines[0].user] = Child(serve, "up")
        starter.offset = int(child.read(HEAD_START) or starter.offset)
    for user, child in children.items():
        child.has_ended(wait=True)
        if child.status:
            admin.console.failed = True
            if os.WIFSIGNALED(child.status):
                admin.console.error(
                    f"{user}: the recovery ended with {describe_status(child.status)}"
                )


# --run


def past_start(line: Line, text: str) -> int:
    """Return the instant that --at names, or raise Failure unless a line was due then."""
    from datetime import datetime

    try:
        instant = int(datetime.fromisoformat(text.strip()).timestamp())
    except (ValueError, OverflowError):
        raise UsageError(f"bad time {quote(text)}: write it as '2026-12-29 06:00'") from None
    if not (line.schedule and line.calls):
        raise Failure(f"{line.where}: --at needs a guarded line with a schedule")
    if not EARLIEST_TIME < instant <= time.time():
        raise Failure(f"{text} is in the future, or too long ago; nothing is run")
    if not line.schedule.starts(instant, instant + 1):
        nearest = line.schedule.last_starts(instant, 1) + line.schedule.next_starts(instant, 1)
        times = " and ".join(map(local_time, nearest)) or "no time"
        raise Failure(f"{line.where} was not due at {text}, but at {times}; nothing is run")
    return instant


def takes_present_date(line: Line) -> bool:
    """Tell whether a line substitutes a date that is not its run's."""
    import re

    dates = re.findall(r"(?:\$\(|`)\s*\S*\bdate\b[^`)]*", line.command)
    return any("NOEXCUSES_" not in date for date in dates)


def backfill_note(admin: Admin, line: Line) -> LaunchNote:
    """Return the note that has a line's wrappers file their runs under the time of --at."""
    instant = past_start(line, admin.given["--at"])
    for state in admin.states():
        run = state.run
        entries = for_each_minute(entry_for(run, "", ""), run)
        is_then = any(entry.scheduled == instant for entry in entries)
        if is_then and command_digest(run.line) == command_digest(line.key):
            raise Failure(f"that run is outstanding; to try it now: {admin.command('-x', run.id)}")
    if any(call.may_lose_environment for call in line.calls):
        raise Failure(f"{line.where}: the time would not get past its sudo or env; nothing is run")
    if takes_present_date(line):
        raise Failure(f"{line.where}: its date would be today's; for the rewrite, see --check")
    if line.has_option("--latest"):
        admin.console.warn(f"{line.where}: with --latest, it gives way to any newer run")
    host = admin.given_host or LaunchNote.NO_HOST
    return LaunchNote(tag=f"{new_id()}-0", minute=instant, line=line.key, host=host, forced=True)


def run_crontab_line(admin: Admin) -> None:
    """--run"""
    crontabs = admin.crontabs(wants_all=True)
    crontabs.read_all()
    lines = [line for line in crontabs.lines if admin.value in f"{line.written}\n{line.command}"]
    if len(lines) != 1:
        for line in lines:
            admin.console.tell(f"{line.where}: {line.written}")
        raise Failure(f"{len(lines) or 'no'} lines contain {quote(admin.value)}; nothing is run")
    (line,) = lines
    if line.doubt:
        admin.console.warn(f"{line.where}: {line.doubt}")
    note = backfill_note(admin, line) if "--at" in admin.given else None
    env = line.env | (time_variables(note.minute, iso_time(note.minute)) if note else {})
    admin.name_pauses()
    user = user_named(line.user)
    become(user, groups_of(user))
    os.chdir(line.start_folder())
    os.umask(Run.umask)
    close_others(())
    reset_signals()
    with admin.console.carrying_on(env["SHELL"]):
        start_line(execute, env["SHELL"], line.command, env, {0: pipe_with(line.input)}, note)


# ==================================================================================================
# Converting
#
# --convert. A Converter works out the edits that guard one command, or says why none is safe.
# ==================================================================================================

SHUTDOWNS = ("reboot", "shutdown", "poweroff", "halt")
UNDONE_LATER = ("stop", "down", "pause", "mount")  # a later part of the line is likely to undo them
REMOVERS = ("rm", "kill", "pkill", "killall")  # a retry would remove what has come since
TIDIERS = (*REMOVERS, "rmdir", "diff", "cmp", *GREPS, "head")  # they may fail when all is well
FETCHERS = ("curl", "wget")
# Patterns for their options: those that keep no download, and those that send or save a file.
DISCARDS = {
    "curl": r"(o|--output) ?(/dev/null|-)(?!\S)",
    "wget": r"(O|--output-document=?) ?(/dev/null|-)(?!\S)|--spider",
}
MOVES_FILE = {
    "curl": r"(^| )-[a-zA-Z]*[oOFT]|--output|--form|--remote-name|-file|@",
    "wget": r"(^| )-[a-zA-Z]*O|--output-document|-file",
}
PROBERS = (*QUESTIONS, "pgrep", "pidof")
DATE_UNITS = {"sec": 1, "min": MINUTE, "hour": HOUR, "day": DAY, "week": 7 * DAY}


class Edit(Record):
    """Text to put in the place of a part of a command, which may be empty."""

    start: int
    end: int
    text: str


def insertion(at: int, text: str) -> Edit:
    """Return an edit that removes nothing."""
    return Edit(start=at, end=at, text=text)


def apply_edits(pieces: Sequence[str], edits: list[Edit]) -> str:
    """Join a text's pieces, one for each character, with some edits made in their order."""
    fronts, pieces = [""] * (len(pieces) + 1), [*pieces, ""]
    for edit in edits:
        fronts[edit.start] += edit.text
        pieces[edit.start : edit.end] = [""] * (edit.end - edit.start)
    return "".join(itertools.chain(*zip(fronts, pieces, strict=True)))


def scheduled_date(relative: str) -> str:
    """Return the -d for date(1) that is the run's time, moved as another -d says; or nothing."""
    import re

    names = {"yesterday": "-1 day", "tomorrow": "1 day", "today": "0 day", "now": "0 day"}
    text = names.get(relative.lower(), relative.lower()).replace("last", "-1").replace("next", "1")
    units = "|".join((*DATE_UNITS, "month", "year"))
    found = re.fullmatch(rf"\s*([-+]?\d+)\s*({units})(?:ond|ute)?s?( ago)?\s*", text)
    if not found:
        return ""
    count, unit = int(found[1]) * (-1 if found[3] else 1), found[2]
    if unit not in DATE_UNITS:  # only GNU's date takes this, as it did the original
        return f"-d $NOEXCUSES_SCHEDULED{count:+}{unit}"
    seconds = count * DATE_UNITS[unit]
    return f"-d @$(({EPOCH_VARIABLE}{seconds:+}))" if seconds else f"-d @${EPOCH_VARIABLE}"


def date_edit(command: Command, offset: int) -> list[Edit]:
    """Return the edit that has a call of date(1) tell the run's time, or raise Failure."""
    name, *words = command.arguments()
    start, end, relative = name.end, name.end, "now"
    while words:
        word = words.pop(0)
        if word.text in ("-d", "--date") and words:
            start, end, relative = word.start - 1, words[0].end, words.pop(0).text
        elif word.text.startswith(("-d", "--date=")):
            start, end = word.start - 1, word.end
            relative = word.text.removeprefix("--date=").removeprefix("-d")
        elif word.text in ("-r", "--reference"):  # that is a file's time
            return []
        elif not word.text.startswith(("+", "-u", "--u", "-I", "--iso", "-R", "--rfc")):
            relative = ""
    if relative.startswith("@"):
        return []
    if not (option := scheduled_date(relative)):
        raise Failure("its date can't be made to tell the run's time")
    return [Edit(start=offset + start, end=offset + end, text=f" {option}")]


def may_ask_date(word: str) -> bool:
    """Tell whether a word is date(1) or its format, as in `env date` and `$DATE +%F`."""
    return os.path.basename(word) == "date" or word.startswith("+%")


def date_edits(text: str, offset: int = 0, is_inner: bool = False) -> list[Edit]:
    """Return the edits that have each substituted date tell the run's time, or raise Failure."""
    import re

    edits = []
    for command in read_commands(text, {}) if "date" in text.lower() else ():
        is_fixed = "NOEXCUSES_" in text[command.start : command.end]
        if is_inner and command.name() == "date" and not is_fixed:
            edits += date_edit(command, offset)
        elif is_inner and not is_fixed and any(map(may_ask_date, command.texts())):
            raise Failure("its date can't be made to tell the run's time")
        for at, inner in command.inner.items():
            edits += date_edits(inner, offset + at, is_inner=True)
        quoted = (word.text for word in command.words if "NOEXCUSES_" not in word.text)
        if any(re.search(r"(\$\(|`)\s*\S*\bdate\b", each) for each in quoted):
            raise Failure("its date is quoted for another shell, which may not know the run's time")
    return edits


def is_report(step: Step) -> bool:
    """Tell whether a step only tells of the job: a ping that moves no file, a mark or a message."""
    import re

    if (name := program_in(step)) not in FETCHERS:
        return name in ("touch", "logger", "echo")
    options = " ".join(arg for arg in step.command.texts()[1:] if "://" not in arg)
    others = re.sub(DISCARDS[name], "", options)
    saves_by_default = name == "wget" and others == options
    redirects = any(each.operator != ">>" for each in step.files)
    return not (saves_by_default or redirects or re.search(MOVES_FILE[name], others))


def program_in(step: Step) -> str:
    """Name a simple command's program, past sudo, timeout and the like."""
    return step.name if step.name not in PREFIXES else program_label(step.command.texts())


def is_probe(steps: list[Step]) -> bool:
    """Tell whether a list asks if a service is up, and acts if it isn't."""
    first = steps[0]
    asks_server = program_in(first) in FETCHERS and is_report(first) and not is_report(steps[-1])
    return first.operator == "||" and (asks_server or program_in(first) in PROBERS)


def flock_options(step: Step) -> tuple[dict[str, str], list[Word]]:
    """Return the options of a step's flock, and the words that follow them. Or two empty ones."""
    words = step.command.arguments()
    words = list(itertools.dropwhile(lambda w: os.path.basename(w.text) != "flock", words))[1:]
    return take_options(words, PREFIXES["flock"][0].split()), words


def stops_early(step: Step) -> bool:
    """Tell whether a stage may leave its input unread, which kills the stage before it."""
    if step.name not in GREPS:
        return is_filter(step.command)
    return any(text.startswith("-") and set(text) & set("qml") for text in step.command.texts())


def work_in(steps: list[Step]) -> list[list[Step]]:
    """List the pipelines of a list whose failure is that of a job, and not of a test or trifle."""
    found = []
    for pipeline in split_after(steps, "&&", "||"):
        first = pipeline[0]
        is_minor = is_idle(first) or first.name in (*QUICK_COMMANDS, *TIDIERS)
        if (first.is_compound or not is_minor) and not is_condition(pipeline[-1]):
            found.append(pipeline)
    return found


def only_removes(steps: list[Step]) -> bool:
    """Tell whether all that some steps do is to remove files or end processes."""
    others = (step for step in steps if not (is_idle(step) or prepares(step) or is_report(step)))
    names = {program_in(step) for step in others}
    return bool(names) and names <= {*REMOVERS}


def writes_input_of(steps: list[Step], later: list[Step]) -> bool:
    """Tell whether some steps have a `>` into a file that later ones name, other than to tidy."""
    files = {each.target for step in steps for each in step.files if each.replaces_file()}
    readers = [step for step in later if step.name != "rm"]
    names = [word.text for step in readers for part in step.parts for word in part.words[1:]]
    names += [each.target for step in readers for each in step.redirects if each.operator == "<"]
    return any(name.rpartition("@")[2] in files for name in names)  # as curl -d @file


def has_relative_file(step: Step) -> bool:
    """Tell whether a step opens a file whose name depends on the directory."""
    return any(not redirect.target.startswith("/") for redirect in step.files)


def check_no_hidden_failure(lists: list[list[Step]]) -> None:
    """Refuse to quote lists in which a `;` or an `||` would hide a failure of their work."""
    is_strict = has_errexit(step.command for steps in lists for step in steps)
    for steps in lists:
        work, is_last = work_in(steps), steps is lists[-1]
        if any(step.operator == "||" and not is_condition(step) for step in steps[:-1]):
            is_waived = steps[-1].name in ("true", ":") and not is_last
            has_fallback = any(each[-1] is not steps[-1] for each in work)
            if has_fallback and not (is_waived or exits_with_failure(steps[-1])):
                raise Failure("what follows its || would hide the failure; use a script")
        elif work and not (is_last or is_strict):
            raise Failure("what follows its ; would hide the failure; write && or use a script")


def check_repeatable(steps: list[Step]) -> None:
    """Refuse to quote steps with a job, if they would report or remove again at each attempt."""
    acting = [step for step in steps if not (is_idle(step) or prepares(step))]
    for previous, step in itertools.pairwise(acting):
        name, options = program_in(step), [text for text in step.command.texts() if text[:1] == "-"]
        is_fed = previous.operator in PIPES
        if is_fed and (name in MAILERS or (name == "curl" and "@-" in step.command.texts())):
            raise Failure(f"each attempt would send its {name}; use a script")
        if step is acting[-1] and name == "wget" and not any("O" in each for each in options):
            raise Failure("its wget may be a report; if it is, add -O /dev/null")
        if name == "rm" and not any("f" in each for each in options):
            raise Failure("a missing file would fail its rm, and so repeat the job; write rm -f")
    if acting[1:] and program_in(acting[0]) in (*REMOVERS, "mv"):
        raise Failure(f"a retry would repeat its {program_in(acting[0])}, and hit newer work")


def check_group(step: Step) -> None:
    """Refuse a group or a block that holds a command which can fail when all is well."""
    previous, in_test = "", False
    for part in step.parts:
        if part.first_word() in ("then", "do"):
            in_test = False
        if any(word.text in BLOCK_TESTS for word in part.words[:2]):
            in_test = True
        name = part.name()
        asks = name in (*CONDITIONS, "command") and part.operator == "&&"
        is_filter = previous in PIPES and name in (*GREPS, "head")
        if not in_test and (asks or is_filter or name in ("flock", "cronic", "run-one")):
            raise Failure(f"{name} inside a group can fail, or hide a failure, when all is well")
        previous = part.operator


class Converter:
    """Works out the edits that guard a command. Raise Failure where that can't be done safely.

    Each list of the line (what lies between two ; or &) is taken by itself. Tests in front stay
    outside, and so do a filter or a report at the end, and what follows ||. The work between them
    gets the wrapper in front if it is a plain command, and else goes into quotes as a whole.
    """

    def __init__(self, command: str, env: dict[str, str], wrapper: str) -> None:
        self.command, self.env, self.wrapper = command, env, wrapper
        self.shell = os.path.basename(env.get("SHELL", "sh"))
        self.form = Form(command, env)
        self.steps = self.form.steps
        self.edits: list[Edit] = []
        self.quoted: list[range] = []  # the parts that go between single quotes
        self.has_several_steps = False  # in one of those

    def text_of(self, first: Step | Word, last: Step | Word) -> str:
        """Return a part of the command as it is written."""
        return self.command[first.start : last.end]

    def plan(self) -> None:
        """Fill in the edits."""
        if self.form.syntax_error:
            raise Failure(self.form.syntax_error)
        if self.shell not in SHELLS:
            raise Failure(f"its SHELL, {self.shell}, is not of the Bourne type")
        steps = self.steps
        if self.shell in ("sh", "dash") and uses_bash_redirect(steps):
            raise Failure("/bin/sh may read &> as &; write > file 2>&1")
        if "$!" in self.command or "wait" in names_in(steps):
            raise Failure("it waits for background jobs, but would not wait for their retries")
        if only_removes(steps):
            raise Failure("it only removes or kills, and a retry could hit what has come since")
        self.guard_lists(split_after(steps, *SEPARATORS))
        if not self.edits:
            raise Failure("it starts no job")
        for step in (each for each in steps if not (is_condition(each) or each.name == "echo")):
            is_outside = not any(step.start in part for part in self.quoted)
            if is_outside and date_edits(self.text_of(step, step)):
                raise Failure("a date outside its job would not be the run's; use a script")
        uses = [at for at in range(len(self.command)) if self.command.startswith("$$", at)]
        if any(0 < sum(at in part for at in uses) < len(uses) for part in self.quoted):
            raise Failure("its parts would differ in their $$")

    def guard_lists(self, lists: list[list[Step]]) -> None:
        """Guard each list by itself, as far as they are independent."""
        for at, steps in enumerate(lists):
            if at and "$?" in self.text_of(steps[0], steps[0]):
                return  # it asks how the job ended, as || does
            later = [step for each in lists[at + 1 :] for step in each]
            is_aside = all(map(is_report, steps)) and (self.edits or not all(map(is_report, later)))
            is_needed = any(map(prepares, steps)) or writes_input_of(steps, later)
            is_needed |= "exit" in commands_in(steps) and not all(map(is_idle, later))
            takes_date = is_needed and date_edits(self.text_of(steps[0], steps[-1]))
            if all(map(is_idle, steps)) and not takes_date:
                continue
            if (is_aside or only_removes(steps)) and not is_needed:
                continue
            in_background = steps[-1].operator == "&"
            if later and is_needed and not in_background:  # what follows depends on it
                work, reports = self.split_off_reports(steps + later)
                if not all(map(self.works_anywhere, reports)):
                    raise Failure("its report depends on its directory or variables")
                self.guard_whole(work, self.wrapper)
                return
            if later and (words := sorted(names_in(steps).intersection(UNDONE_LATER))):
                raise Failure(f"nothing would undo its {words[0]} after a retry; use a script")
            is_daemon = in_background and (is_condition(steps[0]) or "nohup" in names_in(steps))
            if is_daemon or is_probe(steps):
                raise Failure("it probes or starts a daemon, and a retry could start that twice")
            self.guard_list(steps)

    def guard_list(self, steps: list[Step]) -> None:
        """Guard one list of pipelines that && and || join."""
        pipelines, after_or = split_after(steps, "&&", "||"), False
        while pipelines[1:] and (is_condition(pipelines[0][-1]) or pipelines[0][0].name == "sleep"):
            has_later_and = any(pipeline[-1].operator == "&&" for pipeline in pipelines[1:])
            if pipelines[0][-1].operator == "||" and has_later_and:
                break  # then what follows the && is owed in either case
            after_or = pipelines.pop(0)[-1].operator == "||"
        work: list[Step] = []
        for pipeline in pipelines:
            work += pipeline
            if pipeline[-1].operator == "||" and not is_condition(pipeline[-1]):
                break
            if after_or and pipeline[-1].operator == "&&":
                raise Failure("its || and && can't be told apart from its work")
        follows_condition = work[0] is not steps[0] and not after_or
        if follows_condition and any(step.operator == "||" for step in work[:-1]):
            raise Failure("its || and && can't be told apart from its work")
        work = self.split_off_reports(work)[0]
        outside = steps[steps.index(work[-1]) + 1 :]
        if outside and any(is_condition(step) and step.operator == "&&" for step in work):
            raise Failure("what follows its job also depends on a test")
        if not all(map(self.works_anywhere, outside)):  # then its cd must stay outside too
            while work[1:] and work[0].operator == "&&" and prepares(work[0]):
                work = work[1:]
            if any(map(prepares, work)):
                raise Failure("what follows its job depends on its directory or variables")
        self.guard_work(work)

    def split_off_reports(self, steps: list[Step]) -> tuple[list[Step], list[Step]]:
        """Split some steps into their work, and the reports at their end, which are no job."""
        end = len(steps)
        while end > 1 and is_report(steps[end - 1]) and steps[end - 2].operator not in PIPES:
            if all(is_idle(each) or prepares(each) for each in steps[: end - 1]):
                break
            end -= 1
        return steps[:end], steps[end:]

    def works_anywhere(self, step: Step) -> bool:
        """Tell whether a step only reports, and needs no directory and no variable for that."""
        expands = set(self.text_of(step, step)) & set("$`*")
        has_path = step.name == "touch" and not step.command.texts()[-1].startswith("/")
        only_reports = is_report(step) or step.name in (*HARMLESS, *SINKS)
        return only_reports and not (expands or has_path or has_relative_file(step))

    def can_stay_outside(self, step: Step, has_setup: bool) -> bool:
        """Tell whether a pipeline's last stage is a filter that works outside the quotes."""
        needs_setup = has_setup and ("$" in self.text_of(step, step) or has_relative_file(step))
        is_hindered = needs_setup or step.command.inner or stops_early(step)
        return step.name in (*GREPS, *SINKS) and not is_hindered

    def guard_work(self, steps: list[Step]) -> None:
        """Guard the steps that are to succeed, leaving a filter at their end outside."""

        def is_setup(step: Step) -> bool:
            return prepares(step) and step.operator == "&&" and not step.is_compound

        setup = list(itertools.takewhile(is_setup, steps[:-1]))
        pipeline = steps[len(setup) :]
        if all(step.operator in PIPES for step in pipeline[:-1]):
            while pipeline[1:] and self.can_stay_outside(pipeline[-1], has_setup=bool(setup)):
                pipeline.pop()
        steps, first, last = setup + pipeline, pipeline[0], pipeline[-1]
        if len(pipeline) == 1 and "cronic" in names_in(pipeline):
            self.guard_inside_cronic(first)
            return
        wrapper = self.wrapper + self.take_lock(first, has_setup=bool(setup))
        if len(steps) == 1 and self.is_plain(first):
            self.check_work(steps)
            self.edits.insert(0, insertion(first.start, f"{wrapper} "))
            return
        # Outside the quotes, /dev/null hides nothing from us. It would silence a sourced file.
        words, is_sourced = last.command.words, any(step.name in SOURCES for step in setup)
        is_trailing = words and all(each.start > words[-1].start for each in last.redirects)
        leaves_redirects = len(pipeline) == 1 and is_trailing and not (last.files or is_sourced)
        self.guard_whole(steps, wrapper, words[-1].end if leaves_redirects else last.end)

    def guard_inside_cronic(self, step: Step) -> None:
        """Put the wrapper after cronic, which exits 0 whatever its job does."""
        name, *job = step.command.arguments()
        if step.name != "cronic" or not job:
            raise Failure("cronic hides the job's failure")
        self.edits.append(insertion(name.end, f" {self.wrapper}"))

    def take_lock(self, step: Step, has_setup: bool) -> str:
        """Remove a `flock -n FILE` or run-one from a step, and return our options for the same."""
        options, words = flock_options(step)
        name, *job = step.command.arguments() or [Word()]
        operators = {each.operator for each in self.steps if each.start >= step.start}
        if "||" in operators:  # that runs when the lock is busy, and would not after a skip
            return ""
        if step.name == "run-one" and job and "&&" not in operators:
            self.edits.append(Edit(start=name.start, end=job[0].start, text=""))
            return f" --lock one-{digest(*step.command.texts())[:6]} --skip-if-busy"
        is_simple = gives_up(options) and options.keys() <= {"-n", "--nonblock", "--nb", "-x", "-e"}
        if step.name != "flock" or not is_simple or len(words) < 2:
            return ""
        file, job = words[0], words[1:]
        is_absolute = file.pattern.startswith("/") and is_known(file.pattern)
        if file.inner or (has_setup and not is_absolute):
            return ""
        is_text = job[0].text in ("-c", "--command")
        end = job[0].end if is_text else job[0].start
        self.edits.append(Edit(start=name.start, end=end, text=f"{self.shell} -c" * is_text))
        if is_text and needs_pipefail(job[-1].text):
            raise Failure("flock -c hides a failure inside its pipeline; leave that out")
        return f" --flock {self.text_of(file, file)} --skip-if-busy"

    def is_plain(self, step: Step) -> bool:
        """Tell whether a step means the same with the wrapper in front, and opens no file."""
        command, words = step.command, step.command.arguments()
        needs_shell = step.name in (*BUILTINS, *SHELL_VERSIONS) or step.is_negated
        if not words or needs_shell or step.files or words[0].text.startswith("-"):
            return False
        is_literal = all(is_known(word.pattern) for word in command.words[: -len(words)])
        has_date = date_edits(self.text_of(step, step))
        return is_literal and step.start == command.words[0].start and not has_date

    def guard_whole(self, steps: list[Step], wrapper: str, end: int = 0) -> None:
        """Put steps into quotes behind the wrapper, so that nothing in them fails harmlessly."""
        start, end, lists = steps[0].start, end or steps[-1].end, split_after(steps, *SEPARATORS)
        self.check_work(steps)
        check_repeatable(steps)
        if "$?" in self.command[start:end] and lists[1:]:
            raise Failure("what follows its ; would hide the failure; write && or use a script")
        if any(step.operator == "&" for step in steps[:-1]):
            raise Failure("the status of what it starts in the background would be lost")
        if is_condition(steps[0]) and steps[0].operator == "&&" and lists[1:]:
            raise Failure("what follows its test depends on what that guards")
        self.edits.insert(0, insertion(start, f"{wrapper} '"))
        self.edits += date_edits(self.command[start:end], start)
        for pipeline in split_after(steps, "&&", "||", *SEPARATORS):
            first, last = pipeline[0], pipeline[-1]
            if not (is_condition(last) and last.operator in ("&&", "||")):
                self.excuse_filters(pipeline)
            elif last.operator == "&&" and last in lists[-1][:-1]:
                if any(s.operator == "||" for s in lists[-1][lists[-1].index(last) : -1]):
                    raise Failure("what follows its || also depends on a test")
                self.surround(first.start, last.end, "exit 0")
        check_no_hidden_failure(lists)
        self.edits.append(insertion(end, "'"))
        self.quoted.append(range(start, end))
        self.has_several_steps |= sum(len(work_in(each)) for each in lists) > 1

    def excuse_filters(self, pipeline: list[Step]) -> None:
        """Keep a quoted pipeline from failing because a grep finds nothing."""
        if pipeline[1:] and pipeline[0].name in GREPS:
            self.surround(pipeline[0].start, pipeline[0].end, "true")
        for step in pipeline[1:]:
            if stops_early(step):
                raise Failure(f"{step.name} may stop reading, so a failure before it can't be seen")
            if step.name in (*GREPS, *SINKS):
                self.surround(step.start, step.end, "true")

    def surround(self, start: int, end: int, otherwise: str) -> None:
        """Say what is to happen if a part of the quoted text fails."""
        self.edits += [insertion(start, "{ "), insertion(end, f" || {otherwise}; }}")]

    def check_work(self, steps: list[Step]) -> None:
        """Refuse work that may fail when all is well, or whose failure we would not see."""
        last, is_piped = steps[-1], len(steps) > 1 and steps[-2].operator in PIPES
        only_looks = last.name in (*GREPS, "diff", "cmp", "pkill", "killall")
        if is_condition(last) or (only_looks and not is_piped):
            raise Failure(f"the status of {last.name} doesn't say that it has failed")
        if names_in(steps).intersection(SHUTDOWNS):
            raise Failure("a shutdown could cut it short, and it would then run again at boot")
        for step in steps:
            is_replaced = any(
                step.start <= each.start < each.end <= step.end for each in self.edits
            )
            may_skip = gives_up(flock_options(step)[0]) or "run-one" in names_in([step])
            if may_skip and not is_replaced:
                raise Failure("a busy lock would be retried; write --flock FILE --skip-if-busy")
            if hides_failure(step.command.texts()):
                raise Failure(f"{step.name} -c hides a failure inside its pipeline; leave that out")
            if step.is_compound:
                check_group(step)
            elif "cronic" in names_in([step]):
                raise Failure("cronic hides the job's failure")


def convert_command(line: Line, written: str, wrapper: str) -> tuple[str, bool]:
    """Return a command, as a line's crontab has it, with its job guarded; or raise Failure.

    Also tell whether a retry of it repeats some steps that have succeeded.
    """
    dialect = line.dialect
    converter = Converter(dialect.split_input(written)[0], line.env, wrapper)
    converter.plan()
    pieces = dialect.spelling(written)
    for at in itertools.chain(*converter.quoted):
        pieces[at] = "'\\''" if pieces[at] == "'" else pieces[at]
    edits = [replace(edit, text=dialect.escape(edit.text)) for edit in converter.edits]
    converted = apply_edits(pieces, edits) + dialect.input_part(written)
    if len(os.fsencode(converted)) > (longest := dialect.longest_command):
        raise Failure(f"it would be longer than cron's {longest} bytes; use a script")
    form = Form(dialect.split_input(converted)[0], line.env)
    for reason in filter(None, map(form.why_steps_may_be_lost, range(len(form.calls)))):
        raise Failure(f"a retry could not finish the line, as {reason}")
    return line.options() + converted, converter.has_several_steps


# ==================================================================================================
# Findings
#
# What is wrong with a line, as far as its text shows. --check, --convert, --status and the
# scheduler's start all read the one list, Findings.
# ==================================================================================================


def quoted_form(line: Line) -> str:
    """Return the advice to write a line as --convert would, keeping its wrapper's options."""
    text, wrapper = without_wrappers(line.command, line.env)
    names = [command.words[0] for command in read_commands(text, line.env) if command.words]
    for word in reversed(names):
        is_job = (word.text,) in (call.args for call in line.calls) and is_known(word.pattern)
        if is_job and is_shell_text([word.text]) and len(Form(word.text, {}).lists) == 1:
            text = text[: word.start] + word.text + text[word.end :]
    onwards = line.form.commands_between(line.calls[0].start)
    may_hide_failure = any(
        command.operator in (*SEPARATORS, "||") and following.first_word() != "}"
        for command, following in itertools.pairwise(onwards)
    )
    needs_wrapper = any(call.prefixes and is_shell_text(call.args) for call in line.calls)
    has_several_users = len({call.options.given.get("-U") for call in line.calls}) > 1
    if not (may_hide_failure or needs_wrapper or has_several_users or Form(text, line.env).calls):
        with ignoring(Failure):
            written = line.dialect.escape(text) + line.dialect.input_part(line.written)
            return f"write: {convert_command(line, written, wrapper)[0]}"
    return "move the steps into a script that fails if any of them does, and guard that"


FREQUENT = "every run is retried and made up; for a poller or a watchdog, add --latest"


class Findings:
    """What is wrong with a line, the worst first. Each says what happens, and what to do."""

    def __init__(self, line: Line) -> None:
        self.line, self.form = line, line.form
        self.fault = why_broken(line)  # its job never runs
        self.problems: list[str] = []  # something will go wrong
        self.risks = list(line.warnings)  # it goes without one of our guarantees
        self.advice: list[str] = []  # it may be meant, but is worth knowing
        if not line.calls:
            self.look_for_hidden_wrapper()
        elif any(call.needs_quotes for call in line.calls):
            self.fault += f"; {quoted_form(line)}"
        elif not self.fault:
            self.look_at_schedule()
            for index in range(len(line.calls)):
                self.look_at_place(index)
                self.look_at_step(index)
                self.look_at_job(index)
            self.look_at_line()

    def look_for_hidden_wrapper(self) -> None:
        """Find noexcuses behind a program that we don't know."""
        mentioners = (*GREPS, *CONDITIONS, *SINKS, *PYTHON_RUNNERS, "echo", "printf", "pkill")
        for command in self.form.commands:
            words, name = command.words, command.name()
            at = next((at for at, word in enumerate(words) if word.is_wrapper()), 0)
            if at and name not in mentioners and wrapper_call(words[at:], Call(env=self.line.env)):
                self.risks.append(
                    f"noexcuses is started by {quote(name)}, which it doesn't know, so missed runs"
                    " are not made up; put noexcuses first"
                )

    def look_at_schedule(self) -> None:
        """Look at when the line runs."""
        line, schedule = self.line, self.line.schedule
        if schedule and schedule.flaw:
            self.problems.append(
                f"{schedule.flaw}; BusyBox's crond keeps the line, but may run it at other times"
            )
        if line.delay() and line.has_option("--once"):
            self.problems.append(
                "RANDOM_DELAY gives each host another minute, so each runs it; use --jitter instead"
            )
        if line.is_frequent() and not any(map(line.has_option, ("--latest", "--skip-if-busy"))):
            self.advice.append(f"it runs every five minutes or more often, and {FREQUENT}")

    def look_at_place(self, index: int) -> None:
        """Look at what a wrapper's place in the line does to its retries."""
        call, tail = self.line.calls[index], self.form.tails.get(index)
        lost = WRONG_USER if tail and tail.changes_user else self.form.tail_problems.get(index)
        inner = Form(call.inside, call.env)
        lost = lost or next(iter(inner.tail_problems.values()), "")
        files, problem = self.form.step_of[index].files, ""
        if call.is_behind("flock"):
            problem = "its retries don't hold flock's lock"
        elif hides_failure(call.args):
            problem = f"{call.args[0]} -c hides a failure inside its pipeline"
        elif "cronic" in map(os.path.basename, call.args[:1]):
            problem = "cronic exits 0, so its job is never retried"
        elif lost:
            problem = f"the steps after the job won't run after a retry, as {lost}"
        elif call.has_option("--once") and any(each.replaces_file() for each in files):
            problem = "with --once, each host that loses empties its > file"
        elif self.form.why_steps_may_be_lost(index):
            risk = "a failure may skip later steps, also if a retry succeeds"
            self.risks.append(f"{risk}; {quoted_form(self.line)}")
        if problem:
            self.problems.append(f"{problem}; {quoted_form(self.line)}")

    def look_at_step(self, index: int) -> None:
        """Look at a wrapper's user, and at the steps next to it."""
        line, call, step = self.line, self.line.calls[index], self.form.step_of[index]
        at = self.form.steps.index(step)
        earlier, following = self.form.steps[:at], self.form.steps[at + 1 : at + 2]
        if call.user not in ("", line.user) and any(">" in each.operator for each in step.files):
            self.advice.append(
                f"the shell opens its file as {line.user}, but a retry does so as {call.user};"
                " let that user write it, or write: noexcuses gosu USER job"
            )
        if line.has_scheduler() and call.user and not call.has_option("-U"):
            self.risks.append(
                "it changes the user in front of noexcuses, so a restart needs that user's"
                " account, and gives the job no group but that account's; put noexcuses first"
            )
        is_bare = call.is_in_login and "/" not in call.program
        if is_bare and not find_program(call.program, "/usr/local/bin:/usr/bin:/bin"):
            findings = self.problems if line.has_scheduler() else self.risks
            findings.append(f"a login shell sets its own PATH; write noexcuses as {sys.argv[0]}")
        if not step.has_wrapper():
            return
        if earlier and earlier[-1].operator in PIPES:
            self.advice.append(f"a failure before the pipe is not retried; {quoted_form(line)}")
        is_unguarded = following and not following[0].has_wrapper()
        if step.operator == ";" and is_unguarded and not self.form.tail_ends_line(index):
            self.advice.append(
                "the command after the ; doesn't wait for a retry; if it must, write && instead"
            )
        if step.operator == "||":
            self.advice.append(
                "the command after the || runs at the first failure, even if a retry succeeds"
            )

    def look_at_job(self, index: int) -> None:
        """Look for dates, reports and locks that --convert would have treated otherwise."""
        line, call = self.line, self.line.calls[index]
        text = call.args[0] if is_shell_text(call.args) else quote_all(call.args)
        steps = Form(text, call.env).steps
        if work_in(steps[:-1]) and steps[-2].operator == "&&" and is_report(steps[-1]):
            self.advice.append(f"if its report fails, the job is repeated; {quoted_form(line)}")
        if any(gives_up(flock_options(step)[0]) or step.name == "run-one" for step in steps):
            remedy = "in its place write: noexcuses --flock FILE --skip-if-busy job"
            self.advice.append(f"a busy lock counts as a failure, and is retried; {remedy}")
        late = "a late run would take the date anew"
        try:
            if date_edits(self.form.text[call.start : self.form.list_of[index][-1].end]):
                self.advice.append(f"{late}; {quoted_form(line)}")
        except Failure:  # it may be in the job's own text
            with ignoring(Failure):
                if edits := date_edits(text):
                    job = line.dialect.escape(quote(apply_edits(text, edits)))
                    self.advice.append(f"{late}; write its job as: {job}")

    def look_at_line(self) -> None:
        """Look at what keeps the line's runs from being judged or made up."""
        line, form = self.line, self.form
        in_fleet = [index for index, call in enumerate(line.calls) if call.has_option("--once")]
        if len(form.lists) > 1 and not all(map(form.tail_ends_line, in_fleet[:-1])):
            self.advice.append(
                "hosts that stand by for one job start the next at once; for order, write &&"
            )
        if line.has_scheduler() and Marks(form).is_unsure():
            self.risks.append(
                "a failed cd or redirection can't be told from a test that says no, so a start"
                " that makes no run is held; put noexcuses first, and quote the rest"
            )
        if line.at_boot:
            return
        if line.problem:
            self.problems.append(f"its missed runs can't be found: {line.problem}")
        if form.why_cannot_go_on and not self.risks:
            cause = f"if it is cut off between its jobs it can't go on, as {form.why_cannot_go_on}"
            self.risks.append(f"{cause}; give each its own line")
        if form.has_test() and form.may_fail_to_prepare() and not line.has_scheduler():
            risk = "a failed step can't be told from a test that says no, so such runs are unsure"
            self.risks.append(f"{risk}; {quoted_form(line)}")
        if line.late_problem:
            self.risks.append(f"its runs from a downtime will be held, as {line.late_problem}")
        if line.doubt:
            self.advice.append(
                f"missed runs are unsure until cron has started one guarded line, as {line.doubt}"
            )


# ==================================================================================================
# Checking
#
# --check adds to a line's Findings what only this host can show: its programs, folders, spools and
# stores. --convert prints a crontab with the Converter's edits, and the Findings of the result.
# ==================================================================================================


def restarts_at_boot(lines: Iterable[Line], user: str) -> bool:
    """Tell whether there is a sign that -x all runs for a user at boot."""
    import re

    for line in (line for line in lines if line.at_boot):
        has_x = any("-x" in options.given for options in line.admin_calls())
        if (has_x or "noexcuses.init" in line.command) and line.user in (user, "root"):
            return True
    for path in ("/etc/default/noexcuses.init", "/etc/default/noexcuses"):
        with ignoring(Failure, OSError):
            pattern = rb"""(?im)^(\xef\xbb\xbf)?\s*restart=['"]?(yes|y|true|on|1)\b"""
            return bool(re.search(pattern, read_text_file(path)[0]))
    return False


def boot_line(wrapper: str) -> str:
    """Return the command that restarts and recovers a user's jobs at boot."""
    return f"{wrapper} -q -x all; {wrapper} -R 1d".replace("%", "\\%")


def convert_crontab(admin: Admin) -> None:
    """--convert"""
    reader, console = admin.crontabs(wants_all=True), admin.console
    data, crontab = reader.read_draft(admin.value, "--system" in admin.given)
    rows, wrapper = os.fsdecode(data).split("\n"), quote(sys.argv[0])
    guarded, frequent = [line for line in crontab.lines if line.calls], list[str]()
    for line in crontab.lines:
        try:
            if line.calls or line.admin_calls() or "\r" in line.written:
                continue
            if line.at_boot:
                raise Failure("it runs at boot, and a daemon that it starts must not be retried")
            if problem := mention_problem(line) or cut_problem(line):
                raise Failure(problem)
            if crontab.user and user_column(line):
                raise Failure("it seems to have a user column; if so, add --system")
            if line.written not in rows[line.row]:
                raise Failure("it goes on in the next line")
            command = line.written.removeprefix(line.options())
            converted, has_several_steps = convert_command(line, command, wrapper)
        except Failure as error:
            console.warn(f"{line.where}: left as it is, as {error}")
            continue
        row = rows[line.row]
        is_cut = line.dialect is BUSYBOX and "#" not in line.written
        at = (row.partition("#")[0] if is_cut else row).rindex(line.written)
        rows[line.row] = row[:at] + converted + row[at + len(line.written) :]
        guarded.append(line)
        line.written = converted
        crontab.read_command(line, line.env)
        findings = Findings(line)
        for text in (*findings.problems, *findings.risks):
            console.warn(f"{line.where}: {text}")
        if has_several_steps:
            console.warn(f"{line.where}: a retry begins at its first step, so each must bear that")
        if line.schedule and len(line.schedule.minutes) > 1:
            frequent.append(str(line.row + 1))
    if frequent:
        lines = f"{crontab.path} line {', '.join(frequent)}"
        console.warn(f"{lines}: due more often than hourly; {FREQUENT}")
    for problem in first_few(crontab.problems, crontab.path, 50):
        console.error(problem)
    reader.console = Console(mute=True)
    reader.read_all()
    # Our own crontab is about to be replaced, so its line at boot counts for nothing.
    others = [line for line in reader.lines if line.user != crontab.user or "/etc/" in line.where]
    is_covered = all(restarts_at_boot(crontab.lines + others, line.user) for line in guarded)
    if not (is_covered or admin.scheduler or rows[-1]):
        rows[-1:] = [f"@reboot {'' if crontab.user else 'root '}{boot_line(wrapper)}", ""]
    console.write(os.fsencode("\n".join(rows)))


def call_problems(call: Call) -> Iterator[str]:
    """Yield what will go wrong with one use of noexcuses."""
    path = call.env.get("PATH", "")
    variables, args = split_assignments(call.args)
    programs = [(name, path) for name in call.prefixes[:1] if name not in (*BUILTINS, "time")]
    if not call.user:  # sudo and su have a PATH of their own
        programs.append((call.program, path))
        if not is_shell_text(args):
            programs.append((args[0], variables.get("PATH", path)))
    for name, path in programs:
        is_settled = name.startswith("/") or (is_known(path + call.folder) and not call.sourced)
        is_searchable = is_settled and is_known(name) and name not in call.tested
        lacks_folder = name.find("/") > 0 and not os.path.isdir(call.folder)  # told by itself
        if is_searchable and not lacks_folder and not find_program(name, path, call.folder):
            if "/" in name:
                yield f"{quote(name)} is missing or not executable; install it, or correct its path"
            else:
                yield f"{quote(name)} is not on this crontab's PATH ({path}); give its full path"
    if "PYTHONHOME" in call.env:
        yield "PYTHONHOME can keep noexcuses from starting; write noexcuses env PYTHONHOME=... job"
    try:
        if is_known(delay := call.options.given.get("-d", "0")):
            parse_period(delay)
    except Failure as error:
        yield f"-d: {error}"


def missing_folders(steps: list[Step], scope: Call) -> Iterator[str]:
    """Yield the folders that some steps change or write into, and that don't exist."""
    for at, step in enumerate(steps):
        if step.name == "mkdir" or step.is_compound or is_condition(step):
            return  # it may make the folder, or ask for it
        scope = follow_cd(scope, step.command)
        if step.name == "cd" and is_known(scope.folder) and not os.path.isdir(scope.folder):
            may_be_meant = step.operator == "||" or not all(map(is_idle, steps[:at]))
            yield from () if may_be_meant else [scope.folder]
            return
        for redirect in (each for each in step.files if ">" in each.operator):
            parent = os.path.dirname(os.path.join(scope.folder, redirect.target))
            if is_known(parent) and not os.path.isdir(parent):
                yield parent


def host_problems(line: Line) -> Iterator[str]:
    """Yield what is wrong with the account, programs and folders that a guarded line needs."""
    if account_expiry(line.user) <= time.time():
        yield f"cron won't run it, as the account has expired; renew that: chage -E -1 {line.user}"
    if not (line.dialect.homeless or line.is_copy or os.path.isdir(line.env["HOME"])):
        yield f"cronie won't run it, as its HOME {line.env['HOME']} is missing; create that"
    texts = [(line.form.steps, line.folder or line.env["HOME"])]  # each with its first folder
    for call in line.calls:
        yield from call_problems(call)
        if is_shell_text(call.args) and is_known(call.args[0]):
            texts.append((Form(call.args[0], call.env).steps, call.folder))
    shell = os.path.basename(os.path.realpath(line.env.get("SHELL", "/bin/sh")))
    if shell == "dash" and any(uses_bash_redirect(steps) for steps, _ in texts):
        yield "dash reads &> as &, so the job's status is lost; write > file 2>&1"
    for steps, start in texts:
        for folder in missing_folders(steps, Call(env=line.env, folder=start)):
            yield f"it needs {folder}, which doesn't exist; run: mkdir -p {quote(folder)}"


def checked_line(admin: Admin, line: Line, checked: set[object]) -> dict[str, Any]:
    """Return --check's row for a guarded line. Its paths are looked at as its user."""
    findings, user = Findings(line), look_up_user(line.user)
    problems = [findings.fault, *findings.problems]
    try:
        if user and admin.me.pw_uid in (0, user.pw_uid):
            problems += as_user(user.pw_uid, MOUNT_TIME, lambda: list(host_problems(line)))
            problems += check_accounts(line, admin, checked)
    except NoAnswer:
        problems.append("its directory or its PATH doesn't answer; is a mount dead?")
    starts = line.schedule.next_starts(int(time.time()) + 1, 3) if line.schedule else []
    if not admin.json:
        admin.console.show(f"{line.where}: {line.written}")
        admin.console.show(*(f"    next: {local_time(instant)}" for instant in starts))
    return line.facts() | {
        "next": list(map(iso_time, starts)),
        "problems": list(dict.fromkeys(filter(None, problems))),
        "advice": list(dict.fromkeys(findings.risks + findings.advice)),
    }


def storage_problems(config: Config, env: dict[str, str], console: Console) -> Iterator[str]:
    """Yield what is wrong with the places where the current user's runs are kept."""

    def probe(folder: str) -> None:
        remove(Spool([folder], this_machine(), "").new_file("draft", new_id())[1])

    def inspect(store: Store) -> tuple[str, str]:
        store.probe(fleet_key(config, effective_user().pw_name, ".check", new_id()))
        return store.inspect()

    optional = config.spool == DEFAULT_SPOOL and not os.path.lexists(DEFAULT_SPOOL)
    folders = {"spool": FALLBACK_SPOOL if optional else config.spool, "mirror": config.mirror}
    for name, folder in folders.items():
        try:
            if folder:
                as_user(os.geteuid(), MOUNT_TIME, probe, folder)
        except Failure as error:
            remedy = "" if SQUASHED in str(error) else "; make it or mount it, mode 1777"
            yield f"the {name} {folder} can't be written ({error}){remedy}"
    try:
        if config.once:
            weakness, doubt = ask_store(config, env, inspect, STORE_TIME)
            if doubt:
                console.warn(doubt)
            if weakness:
                yield weakness
    except Failure as error:
        yield str(error)


def check_accounts(line: Line, admin: Admin, checked: set[object]) -> Iterator[str]:
    """Yield what is wrong with a line's settings and folders, unless they have been checked."""
    if line.problem:
        return
    for call in line.calls:
        try:
            account = call_account(call, user_named(line.user), admin.given_host, admin.others)
        except Failure as error:
            yield str(error)
            continue
        config = account.config
        store = (config.fleet, *map(call.env.get, STORE_VARIABLES)) if config.once else ()
        key = (account.user, config.spool, config.mirror, store)
        if key not in checked:
            checked.add(key)
            with acting_as(account.user):
                problems = list(storage_problems(config, call.env, admin.console))
            yield from problems


def check_crontabs(admin: Admin) -> None:
    """--check"""
    crontabs, console = admin.crontabs(wants_all=True), admin.console
    if admin.value:
        crontabs.read_named(admin.value, "--system" in admin.given)
    else:
        crontabs.read_all()
    lines = [line for line in crontabs.lines if line.calls]
    general, advice = general_problems(admin, crontabs), crontabs.advice
    if not admin.json:
        places = [admin.value] if admin.value else [crontabs.folder, *crontabs.syscron]
        console.show(f"cron: {crontabs.dialect.name}; read: {' '.join(places)}")
    config = ["-C", os.path.abspath(admin.given["-C"])] if "-C" in admin.given else []
    for user in dict.fromkeys(line.user for line in lines):
        if not (admin.value or admin.scheduler or restarts_at_boot(crontabs.lines, user)):
            command = boot_line(quote_all([sys.argv[0], *config]))
            advice.append(f"nothing seems to restart {user}'s jobs at boot; add: @reboot {command}")
    for line in (line for line in crontabs.lines if not line.calls):
        findings = Findings(line)
        general += [f"{line.where}: it is not guarded: {findings.fault}"] if findings.fault else []
        advice += [f"{line.where}: {risk}" for risk in findings.risks]
    checked = set[object]()
    rows = [checked_line(admin, line, checked) for line in lines]
    for row in rows:
        row["problems"] = [problem for problem in row["problems"] if problem not in general]
    if general or advice:
        no_line = dict.fromkeys(Line().facts())
        rows.append({**no_line, "next": [], "problems": general, "advice": advice})
    if admin.json:
        admin.show_json(rows)
    report_findings(console, rows)


def report_findings(console: Console, rows: list[dict[str, Any]]) -> None:
    """Print the advice of --check's rows, and last, where the eye lands, their problems."""
    for row in rows:
        for text in row["advice"]:
            console.warn(": ".join(filter(None, (row["where"], "advice", text))))
    for row in rows:
        for text in row["problems"]:
            console.error(": ".join(filter(None, (row["where"], text))))


def general_problems(admin: Admin, crontabs: CrontabReader) -> list[str]:
    """List the problems that belong to no guarded line."""
    problems, cron = list(crontabs.problems), crontabs.cron
    if cron.process and crontabs.is_elsewhere and not (admin.value or admin.account.is_standby()):
        problems.append(f"cron runs from {cron.folder}, which we don't read; correct cronpath")
    for path in crontabs.skipped:
        problems.append(f"{path}: cron skips it for its name; use only letters, digits, - and _")
    # A line with --once is checked with its own variables, which may hold the credentials.
    used = any(line.has_option("--once") for line in crontabs.lines)
    ours = replace(admin.config, once=bool(admin.config.fleet) and not used)
    return problems + list(storage_problems(ours, dict(os.environ), admin.console))


# ==================================================================================================
# Status
#
# --status and --metrics. A JobStatus is one row of either.
# ==================================================================================================


UNHEALTHY = ("broken", "held", "stopped", "failing", "slow", "missed", "unsure")  # the worst first
RUN_LETTERS = {  # by a run's last event
    **dict.fromkeys(("succeeded", "elsewhere", "recovered"), "."),
    **dict.fromkeys(("failed", "expired"), "x"),
    "": ">",
}
DOUBTS = {Verdict.MISSED: "missed", Verdict.FORGOTTEN: "missed", Verdict.UNSURE: "unsure"}


class JobStatus:
    """How one guarded line is doing, or one outstanding job that has no line: a row of --status."""

    def __init__(
        self, admin: Admin, line: Line | None, runs: list[KnownRun], verdicts: list[Verdict]
    ) -> None:
        self.admin, self.line, self.now = admin, line, time.time()
        self.runs = sorted(runs, key=lambda known: (known.last.scheduled, known.last.started))
        self.saved = list(dict.fromkeys(known.state for known in self.runs if known.state))
        saved = ((known, known.state.phase()) for known in self.runs if known.state)
        self.outstanding = [known for known, phase in saved if phase in Phase.OUTSTANDING]
        entries = (known.last for known in self.runs)
        successes = [entry for entry in entries if entry.event in ("succeeded", "elsewhere")]
        self.last_success = max((entry.written for entry in successes), default=0)
        self.times = [entry.duration() for entry in successes if entry.event == "succeeded"][-10:]
        # Copies owe runs to an empty log, but a new line has no past to show.
        first = min(self.runs[0].last.scheduled if runs else FOREVER, line.changed if line else 0)
        doubts = (verdict for verdict in verdicts if verdict.kind in DOUBTS)
        self.doubts = [doubt for doubt in doubts if doubt.instant >= first or admin.value]
        last_run = self.runs[-1].last.scheduled if runs else 0
        self.series = [doubt for doubt in self.doubts if doubt.instant >= last_run]  # unbroken
        self.user = line.user if line else runs[0].last.user
        self.args = line.calls[0].args if line else runs[0].last.args
        self.state, self.reason, self.remedy, self.error = "", "", "", ""
        self.pause: Pause | None = None

    def is_healthy(self) -> bool:
        """Tell whether nothing needs doing. A pause that may have been forgotten does."""
        pause = self.pause
        is_forgotten = pause and not pause.until and self.now - pause.since > DAY
        return self.state not in UNHEALTHY and not is_forgotten

    def command(self) -> str:
        """Return the line's command, or else the job's."""
        return self.line.written if self.line else quote_all(self.args)

    def next_run(self) -> float:
        """Return when cron next starts it, or 0."""
        schedule = self.line.schedule if self.line else None
        instant = schedule.first_after(self.now) if schedule else 0
        return instant if instant < FOREVER else 0

    def diagnose(self, problem: str) -> None:
        """Set the state, its reason and its remedy. problem is why -M leaves the line out."""
        last = self.runs[-1].last if self.runs else None
        newest = self.last_start()
        expired = [known.last for known in newest if known.last.event == "expired"]
        unsaved = [known for known in newest if known.is_unsaved_failure()]
        # A late retry's tail may have failed since then.
        recent = (known for known in self.runs if last and known.last.written > last.started)
        unfinished = [known for known in (*newest, *recent) if known.unfinished]
        is_running = any(state.phase() in Phase.OWNED for state in self.saved)
        if not self.diagnose_saved():
            if expired:
                reason = "its last run has expired, or is out of attempts"
                self.found("failing", reason, "--output", expired[0].id)
                self.error = self.last_error(expired[0].id, expired[0].host)
            elif unsaved:
                self.found("failing", "its last run has failed, and could not be saved", "--check")
            elif self.series:
                self.diagnose_series()
            elif unfinished and TAIL_NOT_RUN in unfinished[0].unfinished:
                self.found("failing", unfinished[0].unfinished, "--check")
            elif unfinished:
                self.found("failing", unfinished[0].unfinished, "--output", unfinished[0].last.id)
            elif problem:
                self.found("unsure", f"its missed runs can't be found: {problem}", "--check")
            else:
                self.state = "running" if is_running else "ok" if last else "new"
                if last and last.event == "cancelled":  # on purpose, so there is nothing to do
                    self.reason = "its last run was cancelled"
        self.diagnose_pause()

    def diagnose_pause(self) -> None:
        """Record a pause. It takes the place of any state that it explains, or that must wait."""
        jobs = [call.args for call in self.line.calls] if self.line else []
        jobs += [known.last.args for known in (*self.runs[-1:], *self.outstanding[:1])]
        with ignoring(Failure, OSError):
            account = self.admin.account_of(self.line, self.user)
            with account.acting():
                self.pause = Pauses(account).find(account.host, *jobs)
        if self.pause and self.state in ("ok", "new", "running", "failing"):
            waiting = f", with {plural(self.outstanding, 'run')} waiting" * bool(self.outstanding)
            is_another_users = self.pause.user not in (self.admin.me.pw_name, "root")
            words = ["-U", self.user] if is_another_users else []
            words += ["--match", self.pause.match] if self.pause.match else []
            self.found("paused", self.pause.describe() + waiting, *words, "--resume")

    def last_start(self) -> list[KnownRun]:
        """List the last run of each job that the line's last start has made."""
        minute = self.runs[-1].last.scheduled if self.runs else 0
        by_job = {known.last.args: known for known in self.runs if known.last.scheduled == minute}
        has_several_jobs = self.line and len(self.line.calls) > 1
        return list(by_job.values()) if has_several_jobs else self.runs[-1:]

    def found(self, state: str, reason: str, *remedy: str) -> None:
        """Record an unhealthy state."""
        self.state, self.reason, self.remedy = state, reason, self.admin.command(*remedy)

    def diagnose_saved(self) -> bool:
        """Look for trouble among the saved runs, and return whether there is any."""
        stuck = [state for state in self.saved if state.phase() in Phase.OUTSTANDING]
        held = [state for state in stuck if state.phase() == Phase.HELD]
        served = {state.run.queue for state in stuck if state.owned and state.run.queue}
        stopped = [state for state in stuck if not state.owned and state.run.queue not in served]
        failing = [state for state in stuck if not state.is_claim() or state.run.note]
        if failing:
            run = max(failing, key=lambda state: state.run.began).run
            self.error = ": ".join(filter(None, (run.result(), self.last_error(run.id, run.host))))
        if held:
            more = f"; -l has {len(held) - 1} more" if held[1:] else ""
            self.found("held", f"held, as {held[0].run.hold_reason()}{more}", "-x", held[0].run.id)
        elif stopped:
            self.found("stopped", f"{plural(stopped, 'run')} with no daemon", *self.wake(stopped))
            if missed := [doubt for doubt in self.series if doubt.kind == Verdict.MISSED]:
                self.reason += f", and {plural(missed, 'missed run')}"
                self.remedy += f"; {self.admin.command(*self.recovery(missed, '-R'))}"
        elif failing:
            dues = [state.run.due for state in failing if state.phase() == Phase.WAITING]
            due = f", next attempt {short_time(min(dues))}" if dues and min(dues) > self.now else ""
            self.found("failing", f"{plural(failing, 'run')} outstanding{due}", *self.wake(failing))
        if self.state and not self.line:
            words = ["-k" if word == "-x" else word for word in self.wake(stuck)]
            self.reason += f"; no line has this job, so to give it up: {self.admin.command(*words)}"
        for state in (state for state in self.saved if not state.is_claim()):
            if state.phase() in Phase.ATTEMPTING and not self.state:
                self.diagnose_slow(state.run)
        return bool(self.state)

    def diagnose_slow(self, run: Run) -> None:
        """Record it if an attempt has outlasted three usual ones, or three later starts."""
        took, schedule = self.now - run.began, self.line.schedule if self.line else None
        later = schedule.next_starts(int(run.began) + 1, 3)[2:] if schedule else []
        reason = f"an attempt has taken {format_period(took)}"
        if self.times and took > max(3 * max(self.times), MINUTE):
            longest = short_period(max(self.times))
            self.found("slow", f"{reason}, against {longest} at most", "-k", run.id)
        elif later and later[0] < self.now and took > MINUTE:
            self.found("slow", f"{reason}, and its line has started 3 times since", "-k", run.id)

    def diagnose_series(self) -> None:
        """Record that the runs since the last logged one are missed or unsure."""
        missed = [doubt for doubt in self.series if doubt.kind != Verdict.UNSURE]
        doubts = missed or self.series
        first, form = doubts[0], doubts[0].line.form
        runs = f"the run of {short_time(first.instant)}"
        runs += f" and {plural(doubts[1:], 'later one')}" if doubts[1:] else ""
        if not missed:
            reason = f"{runs} may have been missed, but {doubts[-1].reason}; {SEE_UNSURE}"
            self.found("unsure", reason, "--unsure", *self.recovery(doubts, "-M"))
            return
        if first.remainder:
            reason = f"{runs} did not get to: {first.command()}"
        elif form.may_fail_to_prepare():
            reason = f"cron has not started {runs}, or a step before the job has failed"
        else:
            reason = f"cron has not started {runs}"
        self.found("missed", reason, *self.recovery(doubts, "-R"))

    def recovery(self, doubts: list[Verdict], action: str) -> list[str]:
        """Return the options that make -M or -R cover some runs of the line, and no older one."""
        first, line = doubts[0].instant, doubts[0].line
        start = first - DAY  # so that they are good for a while
        if doubts[0].kind == Verdict.UNSURE and line.schedule:
            earlier = line.schedule.starts(start - MINUTE, first)
            start = min(max([start, *(each + MINUTE for each in earlier)]), minute_of(first))
        period = min(max(minute_of(self.now) - minute_of(start), MINUTE), LONGEST_WINDOW)
        return ["--match", line.written, action, format_period(period)]

    def wake(self, states: list[StateFile]) -> list[str]:
        """Return the options that start some runs now."""
        others = [state.run.host for state in states if not self.admin.is_ours(state)]
        host = ["-H", others[0]] if others else []
        if len(states) <= 3:
            ids = (state.run.id for state in states if not others or state.run.host == others[0])
            return [*host, "-x", *ids]
        return [*host, *self.narrow(), "-x", "all"]

    def narrow(self) -> list[str]:
        """Return a --match for this job: as many of its arguments as the line spells out."""
        text = ""
        for count in range(1, len(self.args) + 1):
            longer = " ".join(self.args[:count])
            text = longer if longer in self.command() and is_known(longer) else text
        text = text or (self.line.written if self.line else "")
        return ["--match", text] if text and not self.admin.match else []

    def last_error(self, run_id: str, host: str) -> str:
        """Return the last line that a run's failed attempt wrote to stderr."""
        with ignoring(Failure, OSError):
            account = self.admin.account_of(self.line, self.user)
            with account.acting():
                text = os.fsdecode(account.spool.under(host).kept_error(run_id))
            return "".join(text.strip().splitlines()[-1:])
        return ""

    def letters(self) -> str:
        """Return a letter for each of the last ten runs."""
        letters = [(known.last.scheduled, letter_of(known)) for known in self.runs[-10:]]
        letters += [
            (v.instant, "?" if v.kind == Verdict.UNSURE else "m") for v in self.doubts[-10:]
        ]
        return "".join(letter for _, letter in sorted(letters)[-10:])

    def facts(self) -> dict[str, Any]:
        """Describe it for --json."""
        kinds = [DOUBTS[each.kind] for each in (self.doubts if self.admin.value else self.series)]
        median = round(sorted(self.times)[len(self.times) // 2], 3) if self.times else None
        return {
            "state": self.state,
            "healthy": self.is_healthy(),
            "where": self.line.where if self.line else None,
            "user": self.user,
            "schedule": self.line.when if self.line else None,
            "command": self.command(),
            "last_runs": self.letters(),
            "last_success": iso_time(self.last_success) if self.last_success else None,
            "usual_time": median,
            "next": iso_time(self.next_run()) if self.next_run() else None,
            "outstanding": len(self.outstanding),
            "missed": kinds.count("missed"),
            "unsure": kinds.count("unsure"),
            "error": self.error or None,
            "reason": self.reason or None,
            "remedy": self.remedy or None,
        }


def letter_of(known: KnownRun) -> str:
    """Return a run's letter in --status."""
    state = known.state
    if state and state.phase() in Phase.OUTSTANDING:
        is_untried = state.run.queue and not state.run.attempts
        return "m" if state.is_claim() else ">" if is_untried else "x"
    return RUN_LETTERS.get(known.last.event, "-")


def short_period(seconds: float) -> str:
    """Return a period in its two largest units."""
    for _, size in UNITS:
        if seconds >= size:
            step = {DAY: HOUR, HOUR: MINUTE}.get(size, 1)
            return format_period(seconds // step * step)
    return "0s"


def short_time(instant: float) -> str:
    """Return the time of day, or the date if that is over a day away."""
    distance = abs(instant - time.time())
    layout = "%H:%M" if distance < DAY else "%a %H:%M" if distance < 6 * DAY else "%Y-%m-%d"
    return time.strftime(layout, time.localtime(instant))


def line_statuses(
    admin: Admin, audit: Audit, lines: list[Line], seen: list[UnderWay]
) -> list[JobStatus]:
    """Return the JobStatus of each of one user's lines."""
    verdicts, matcher = by_line(audit.verdicts(seen)), audit.matcher
    places = matcher.places()
    runs: dict[Line, list[KnownRun]] = {line: [] for line in lines}
    for known in audit.runs:
        own = places.get(known.last) or matcher.named.get(known.last.line)
        fitting = [own] if own else matcher.lines_of(known.last)
        for line in sorted(fitting, key=lambda line: line.where)[:1]:
            runs[line].append(known)
    # The last success of a rare line lies before the period.
    rare = {
        line for line in audit.wrappers if not any(k.last.event == "succeeded" for k in runs[line])
    }
    successes = (entry for entry in audit.read_older(rare) if entry.event == "succeeded")
    newest = {line: entry for entry in successes for line in matcher.lines_of(entry) & rare}
    for line, entry in newest.items():
        runs[line].append(KnownRun(entry))
    found = []
    for line in lines:
        status = JobStatus(admin, line, runs[line], verdicts.get(line, []))
        problem = "" if line.at_boot else audit.left_out.get(line, "")
        if fault := Findings(line).fault or (problem if problem.startswith(NEVER_RUNS) else ""):
            status.found("broken", fault, "--check")
        else:
            status.diagnose(problem)
        found.append(status)
    return found


def file_status(admin: Admin, path: str) -> JobStatus:
    """Return a row for a whole crontab."""
    line = Line(where=path, user=admin.me.pw_name, when="-", written=path)
    line.calls = [Call(args=(path,), env={})]
    return JobStatus(admin, line, [], [])


def job_statuses(admin: Admin) -> list[JobStatus]:
    """Return the rows of --status, the unhealthy ones first."""
    crontabs = admin.crontabs()
    by_user, window, seen = guarded_lines(admin, crontabs, patient=False, at_boot=True)
    rows: list[JobStatus] = []
    for lines in by_user:
        with admin.console.carrying_on(lines[0].user):
            audit = Audit(admin.account, admin.given_host, admin.others, lines, window)
            rows += line_statuses(admin, audit, lines, seen)
    placed = {state.path for row in rows for state in row.saved}
    jobs: dict[object, History] = {}
    keys = {row.line.key for row in rows if row.line}
    for state in admin.states():
        if state.is_claim() and state.owned and state.run.line in keys:
            continue  # its line's row shows what it has launched
        is_renamed = not state.owned and state.run.machine_id == machine_id() != ""
        is_ours = admin.is_ours(state) or is_renamed
        if is_ours and state.path not in placed and state.phase() in Phase.OUTSTANDING:
            job = (state.uid, state.run.queue or (state.run.args, state.run.folder()))
            jobs.setdefault(job, History()).add_state(state, name_of(state))
    for history in jobs.values():
        rows.append(JobStatus(admin, None, list(history.runs.values()), []))
        rows[-1].diagnose("")
    order = (*UNHEALTHY, "paused", "")
    rows = [row for row in rows if admin.match in row.command() or admin.wants_job(row.args)]
    for path, problem in crontabs.broken.items():
        rows.append(file_status(admin, path))
        rows[-1].found("broken", problem, "--check")
    folders = admin.account.spool.folders
    if not any(os.access(folder, os.W_OK) for folder in folders):
        rows.append(file_status(admin, folders[0]))
        reason = f"no run can be saved; mount a volume there that uid {os.geteuid()} can write"
        rows[-1].found("broken", reason, "--check")
    if isinstance(crontabs, SchedulerReader) and not crontabs.is_served():
        rows.append(file_status(admin, crontabs.note.crontab))
        rows[-1].found("stopped", "its scheduler is not running", "--cron", crontabs.note.crontab)
    return sorted(rows, key=lambda row: order.index(row.state if row.state in order else ""))


def status_cells(row: JobStatus) -> dict[str, str]:
    """Return a row's cells, by their headings."""
    usual, now = row.facts()["usual_time"], row.now
    has_one_job = not row.line or len(row.line.calls) == 1
    job = row.command()
    if has_one_job and all(map(is_known, row.args)):
        job = row.args[0] if is_shell_text(row.args) else quote_all(row.args)
    return {
        "STATE": row.state,
        "LAST RUNS": row.letters() or "-",
        "LAST SUCCESS": f"{short_period(now - row.last_success)} ago" if row.last_success else "-",
        "TAKES": "-" if usual is None else short_period(usual),
        "NEXT": short_time(row.next_run()) if row.next_run() else "-",
        "SCHEDULE": row.line.when if row.line else "-",
        "COMMAND": printable(job if row.user == row.admin.me.pw_name else f"({row.user}) {job}"),
    }


def status_table(rows: list[JobStatus], width: int, has_colour: bool) -> Iterator[str]:
    """Yield the lines of --status for a terminal of some width."""
    import textwrap

    cells = [status_cells(row) for row in rows]
    widths = {name: max(len(name), *(len(each[name]) for each in cells)) + 2 for name in cells[0]}
    needed = min(widths.pop("COMMAND"), 30)
    for name in ("SCHEDULE", "TAKES", "NEXT", "LAST RUNS"):  # they give way to the command
        if sum(widths.values()) + needed > width:
            del widths[name]
    yield "".join(name.ljust(size) for name, size in widths.items()) + "COMMAND"
    for row, each in zip(rows, cells, strict=True):
        text = "".join(each[name].ljust(size) for name, size in widths.items()) + each["COMMAND"]
        text = text if len(text) <= width else text[: width - 3] + "..."
        colour = 33 if row.state in ("slow", "unsure") else 32 if row.is_healthy() else 31
        yield text.replace(row.state, f"\033[{colour}m{row.state}\033[m", 1) if has_colour else text
        margin = " " * widths["STATE"]
        detail = printable("; ".join(filter(None, (row.reason, row.error))))
        for part in textwrap.wrap(detail, width - len(margin), break_on_hyphens=False):
            yield margin + part
        if row.remedy:  # only the terminal may fold it, or it could not be pasted
            yield margin + printable(row.remedy)


def show_status(admin: Admin) -> None:
    """--status"""
    rows, console = job_statuses(admin), admin.console
    console.failed = console.failed or not all(row.is_healthy() for row in rows)
    if admin.json:
        admin.show_json(row.facts() for row in rows)
    elif rows:
        width = os.get_terminal_size(1).columns or 80 if os.isatty(1) else MIB
        has_colour = os.isatty(1) and not os.environ.get("NO_COLOR")
        lines = status_table(rows, max(width, 40), has_colour)
        console.write(os.fsencode("".join(f"{line}\n" for line in lines)))
    elif not admin.match:
        console.warn("no guarded lines, and no outstanding jobs")


METRICS: dict[str, tuple[str, Callable[[JobStatus], float | None]]] = {
    "healthy": (
        "Whether the job is healthy, as --status judges it",
        lambda row: int(row.is_healthy()),
    ),
    "last_success_timestamp_seconds": (
        "When it last succeeded",
        lambda row: row.last_success or None,
    ),
    "next_run_timestamp_seconds": ("When cron next starts it", lambda row: row.next_run() or None),
    "last_duration_seconds": (
        "How long its last success took",
        lambda row: row.times[-1] if row.times else None,
    ),
    "paused": ("Whether --pause holds it back", lambda row: int(bool(row.pause))),
    "outstanding_runs": ("Its runs that have yet to succeed", lambda row: len(row.outstanding)),
    "missed_runs": ("Its runs that cron didn't start", lambda row: row.facts()["missed"]),
    "unsure_runs": ("Its runs that may have been missed", lambda row: row.facts()["unsure"]),
}


def metric_labels(rows: list[JobStatus]) -> Iterator[str]:
    """Yield each row's labels. They depend on no other line, and hold no argument."""
    import hashlib

    copies: dict[str, int] = {}
    for row in rows:
        place = "" if row.line else row.runs[0].last.cwd
        labels = {
            "user": row.user,
            "program": program_label(row.args),
            "schedule": row.line.when if row.line else "",
            "line": hashlib.sha256(os.fsencode(place + row.command())).hexdigest()[:6],
        }
        identity = repr(labels)
        copies[identity] = copies.get(identity, 0) + 1
        labels["line"] += f"-{copies[identity]}" if copies[identity] > 1 else ""
        values = (
            printable(value).replace("\\", "\\\\").replace('"', '\\"') for value in labels.values()
        )
        yield ",".join(f'{name}="{value}"' for name, value in zip(labels, values, strict=True))


def show_metrics(admin: Admin) -> None:
    """--metrics"""
    rows = sorted(job_statuses(admin), key=lambda row: row.line.where if row.line else "")
    labels = list(metric_labels(rows))
    for name, (meaning, measure) in METRICS.items():
        lines = [f"# HELP noexcuses_{name} {meaning}.", f"# TYPE noexcuses_{name} gauge"]
        for row, label in zip(rows, labels, strict=True):
            if (value := measure(row)) is not None:
                lines.append(f"noexcuses_{name}{{{label}}} {round(value, 3)}")
        admin.console.show(*lines)
    meaning = "How many crontabs, logs and state files could not be read"
    lines = [f"# HELP noexcuses_errors {meaning}.", "# TYPE noexcuses_errors gauge"]
    admin.console.failed = False  # or the collector would keep its last file
    admin.console.show(*lines, f"noexcuses_errors {len(admin.console.errors)}")


# ==================================================================================================
# Scheduler
#
# --cron: starts a crontab's lines in place of cron. It only sleeps and starts shells. Children read
# the crontab, and make up runs as -R does, so that the sleeper holds none of their libraries.
#
# A guarded line's Cursor passes a run only once its wrappers or a claim have saved it, or its line
# has ended without the need. After a crash, the log and the state files tell which runs exist.
# ==================================================================================================

PLAN_TIME, PLAN_STARTS = HOUR, 600  # how far a plan reaches, and how many starts of one line
MOST_SPANS = 100  # of one line's owed times
SLOW_START = 1  # seconds that a line may take to reach its wrappers before that is recorded
LATEST_LEAD = 5  # seconds for an @reboot line with --latest to replace its run, before any restart
PASSING_TYPES = ("overlay", "fuse.fuse-overlayfs", "tmpfs", "ramfs")  # of file systems
EVENT_FACTS = ("line", "program", "id", "scheduled", "attempt", "status", "duration", "message")


class Task(Cursor):
    """A line as the sleeping scheduler keeps it."""

    program: str = ""
    calls: int = 0  # how many wrappers it has
    users: Sequence[str] = ()  # as whom they run, if that is another user
    first_words: Sequence[str] = ()  # of its Trail
    trusts_status: bool = False  # its one wrapper may be mute, but its status tells of that
    may_lose_environment: bool = False  # one of them may not know of us, as behind sudo
    warnings: Sequence[str] = ()  # its Findings
    has_loop: bool = False  # round one of them; that of an @reboot line may be endless
    has_latest: bool = False  # one of them
    has_plain_end: bool = False  # unguarded work follows the last one's && chain
    command: str = ""  # as its shell gets it
    input: str = ""
    env: dict[str, str]
    starts: Sequence[int] = ()  # as far as the plan reaches
    # Each run up to passed has been started, or is in one of these:
    owed: Sequence[range] = ()  # the times whose runs a Recovery must see to
    recovering: Sequence[range] = ()  # and those which one is seeing to
    condition_passed: bool = False  # as Line.condition_passed
    # The starts for which a Recovery must save a claim, each with the reason to hold that or ""
    failed_starts: Mapping[int, str] = {}

    def owe(self, *spans: range) -> None:
        """Add to the owed times. Too many are joined, with the settled times between them."""
        self.owed = sorted(filter(None, (*self.owed, *spans)), key=lambda span: span.start)
        if len(self.owed) > MOST_SPANS:
            self.owed = [range(self.owed[0].start, max(span.stop for span in self.owed))]


class Shell(Record):
    """A line's shell that the scheduler has started."""

    task: Task
    instant: int
    id: str
    began: float  # on the monotonic clock
    trail: Trail
    runs: int = 0  # how many its wrappers have saved
    event: str = ""  # the last that was heard of them
    is_recorded: bool = False  # the record holds its line's cursor back for it
    process: JobProcess | None = None
    status: int | None = None
    problem: str = ""  # why it could not be started

    def ended(self, status: int) -> None:
        """Record its wait status."""
        if self.process:
            self.process.ended(status)
            self.status, self.problem = self.process.status, self.process.problem

    def span(self) -> range:
        """Return the time of just its start."""
        return range(self.instant, self.instant + 1)

    def is_settled(self) -> bool:
        """Tell whether it owes no more runs, so that the cursor may pass it."""
        return self.runs >= self.task.calls and not self.task.has_loop

    def may_owe_runs(self, is_stopping: bool) -> bool:
        """Tell whether it has ended, other than by a condition, before some of its wrappers."""
        status = self.status or 0
        if self.is_settled() or (self.task.trusts_status and status in (0, EXIT_RETRYING << 8)):
            return False
        if self.runs < self.trail.due_runs():
            return True
        if not self.runs:
            return is_stopping or self.trail.was_cut_off(status)
        kinds = self.trail.kinds()
        was_at_last = len(kinds) == self.task.calls and kinds[-1] == "step"
        return (is_stopping or was_killed(status)) and (self.task.has_loop or not was_at_last)

    def note_failed_start(self) -> None:
        """Tell the next Recovery what the log can't show of a start that lacks a run."""
        task, trail, status = self.task, self.trail, self.status or 0
        task.condition_passed |= trail.has_failed_after_yes(self.runs)
        if task.may_lose_environment or self.runs >= trail.due_runs():
            return
        reason = trail.hold_reason(self.runs, status)
        is_at_boot = task.when == "@reboot" and not ended_by_signal(status)  # no Audit sees it
        if is_at_boot and self.runs:
            reason = Trail.PASSED_OVER
        if reason or is_at_boot:
            task.failed_starts = {**task.failed_starts, self.instant: reason}

    def has_dropped_work(self) -> bool:
        """Tell whether no retry would see to what follows its last job."""
        return self.is_settled() and (self.event == "succeeded" or self.task.has_plain_end)

    def facts(self) -> dict[str, Any]:
        """Describe it for the EventLog."""
        with in_zone(self.task.zone or None):
            facts: dict[str, Any] = {"id": self.id, "scheduled": iso_time(self.instant)}
        if self.status is not None:
            facts["status"] = self.status and failure_status(self.status)
            facts["duration"] = round(time.monotonic() - self.began, 3)
        return facts


class EventLog:
    """The scheduler's own lines on stderr, as text or as JSON."""

    def __init__(self, console: Console, as_json: bool) -> None:
        self.as_json = as_json
        self.dropped = 0  # lines, since stderr was last read
        console.write_error = self.write_message

    def write_message(self, message: bytes) -> None:
        """Write one of the Console's messages."""
        self.write("notice", message=os.fsdecode(message).removeprefix("noexcuses: ").rstrip())

    def may_be_in_line(self) -> bool:
        """Tell whether a job may have left a line of stderr unfinished. Only a file can show."""
        if stat.S_ISREG(os.fstat(2).st_mode) and can_read_back(2):
            return read_end("/proc/self/fd/2")[-1:] not in (b"", b"\n")
        return True

    def write(self, event: str, task: Task | None = None, **given: Any) -> None:
        """Write an event, with those of EVENT_FACTS that apply."""
        if task:
            given["line"] = task.number
            if task.calls < 2 or "program" not in given:
                given["program"] = task.program
        facts, now = {name: given.get(name) for name in EVENT_FACTS}, iso_time(time.time())
        if self.as_json:
            import json

            text = json.dumps({"time": now, "event": event, **facts})
        else:
            message = facts.pop("message")
            pairs = (f"{name}={value}" for name, value in facts.items() if value is not None)
            head = "" if event == "notice" else " ".join((event, *pairs))
            text = printable(": ".join(filter(None, (f"{now} noexcuses", head, message))))
        # A reader that has stalled must hold up neither the jobs nor a stop.
        if not poll_fds([], 0 if self.dropped else GRACE / 2, [2]):
            self.dropped += 1
            return
        with ignoring(OSError):
            opening = "\n" if self.as_json and self.may_be_in_line() else ""
            write_all(2, os.fsencode(f"{opening}{text}\n"))
        if dropped := self.dropped:
            self.dropped = 0
            self.write("notice", message=f"{dropped} of our lines were dropped, as none was read")


LARGEST_MESSAGE = 16 * 1024  # bytes
TOLD_EVENTS = (*LOG_EVENTS, "saved", "started", "retrying", "notice")
MESSAGE_TYPES = {
    **dict.fromkeys(("secret", "event", "key", "launch", "id", "scheduled"), str),
    **dict.fromkeys(("program", "message", "environment"), str),
    **dict.fromkeys(("attempt", "status", "stream", "stopped"), int),
    "duration": float,
}


def decode_message(data: bytes) -> dict[str, Any]:
    """Read a message to the scheduler, or return nothing. Any job can send one."""
    import json

    def is_valid(name: str, value: Any) -> bool:
        has_its_type = MESSAGE_TYPES.get(name) is type(value)
        return has_its_type and (value.isprintable() if type(value) is str else abs(value) < 2**31)

    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    is_object = isinstance(message, dict)
    return message if is_object and all(itertools.starmap(is_valid, message.items())) else {}


class SchedulerSocket:
    """The scheduler's end of call_scheduler()."""

    MOST_WAITING, MOST_LINKS = 4096, 200  # callers: in the kernel's queue, and with a descriptor

    def __init__(self, table: Timetable, last: SchedulerNote | None) -> None:
        """Listen, if possible where the last scheduler did, and put the place into the note."""
        import _socket

        self.table, note = table, table.note
        self.listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        self.secret = note.secret = last.secret if last else os.urandom(16).hex()
        fresh = f"noexcuses.{os.urandom(8).hex()}"
        try:
            note.socket = last.socket if last else fresh
            self.listener.bind(f"\0{note.socket}")
        except OSError:
            note.socket = fresh
            self.listener.bind(f"\0{note.socket}")
        self.listener.listen(self.MOST_WAITING)
        self.listener.setblocking(False)
        self.links: list[int] = []  # whose message has yet to come

    def wanted(self) -> list[int]:
        """List the descriptors to wait for."""
        return [self.listener.fileno(), *self.links]

    def events(self) -> Iterator[dict[str, Any]]:
        """Yield all the events that have come, and answer those who ask for a descriptor."""
        for _ in range(self.MOST_WAITING // self.MOST_LINKS + 1):
            with ignoring(OSError):
                while len(self.links) < self.MOST_LINKS:
                    self.links.append(self.listener._accept()[0])  # type: ignore[attr-defined]
            ready, is_full = poll_fds(self.links, 0), len(self.links) >= self.MOST_LINKS
            for fd in list(self.links):
                if fd in ready or len(self.links) >= self.MOST_LINKS:
                    self.links.remove(fd)
                    with ignoring(OSError):
                        yield from self.serve(fd)
            if not is_full:
                return

    def serve(self, fd: int) -> Iterator[dict[str, Any]]:
        """Deal with one caller, and hang up."""
        import _socket

        def send(descriptor: int) -> None:
            data = descriptor.to_bytes(4, sys.byteorder)
            link.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, data)])

        link = _socket.socket(fileno=fd)
        try:
            link.setblocking(False)
            message = decode_message(link.recv(LARGEST_MESSAGE))
            if message.pop("secret", None) != self.secret:
                return
            if message.get("stream") in (1, 2):
                send(message["stream"])
            elif "environment" in message:
                if items := self.table.variables_for(message["environment"], peer_uid(link)):
                    with auto_close(memory_file("environment")) as file:
                        write_all(file, os.fsencode("\0".join(items)))
                        send(file)
            elif "stopped" in message or message.get("event") in TOLD_EVENTS:
                yield {"key": "", "launch": ""} | message
        finally:
            link.close()


def read_lines(admin: Admin, note: SchedulerNote, data: bytes) -> list[Line]:
    """Return all the lines of a scheduler's crontab, or raise Failure with its first problem."""
    reader = SchedulerReader(admin.account, note, wants_all=True)
    reader.parse(note.crontab, admin.me.pw_name, data, 0)
    if reader.problems:
        raise Failure("; ".join(first_few(reader.problems, note.crontab, 3)))
    return reader.lines


def is_lone_wrapper(form: Form) -> bool:
    """Tell whether a line needs its shell only to start. That would report a TERM in the log."""
    first, *others = form.commands
    return not others and any(word.is_wrapper() for word in first.words[:1])


def has_plain_end(form: Form) -> bool:
    """Tell whether a guarded line ends with unguarded work, behind a ; or the like."""
    if not form.calls or form.tail_ends_line(len(form.calls) - 1):
        return False
    return form.lists[-1] is not form.list_of[-1] and not all(map(is_idle, form.lists[-1]))


def source_of(line: Line) -> str:
    """Return a crontab that has just one line, with its variables."""

    def spell(text: str) -> str:  # one with both kinds of quotes had none round it
        mark = next((mark for mark in "\"'" if mark not in text), "")
        return mark + text + mark

    variables = (f"{spell(name)}={spell(value)}\n" for name, value in line.variables.items())
    return f"{''.join(variables)}{line.when} {line.written}\n"


def task_for(line: Line) -> Task:
    """Return what the sleeping scheduler must know of a line, apart from its starts."""
    form, marks, findings = line.form, Marks(line.form), Findings(line)
    is_mute = any(call.may_lose_environment for call in line.calls)
    is_scheduled = bool(line.calls) and not line.at_boot
    command = f"exec {line.command}" if is_lone_wrapper(form) else marks.text
    return Task(
        key=line.key,
        identity=line.identity,
        number=line.row + 1,
        when=line.when,
        zone=(line.schedule.zone or "") if line.schedule else "",
        source=source_of(line) if is_scheduled else "",
        is_guarded=bool(line.calls),
        calls=len(line.calls),
        may_lose_environment=is_mute,
        trusts_status=is_mute and form.status_shows_failure(),
        warnings=findings.problems + findings.risks,
        has_loop=is_scheduled and form.has_loop,
        has_latest=line.has_option("--latest"),
        first_words=marks.first_words,
        has_plain_end=has_plain_end(form),
        program=program_label(line.calls[0].args if line.calls else [line.command]),
        command=command,
        env=describe_given(line.env, line.variables),
        users=[call.user for call in line.calls],
        input=line.input,
    )


def make_plan(lines: list[Line], start: int) -> tuple[list[dict[str, Any]], int]:
    """Return the fields of a Task for each line, and the instant at which their starts run out."""
    rows, end = [], start + LATEST_START + PLAN_TIME
    for line in lines:
        starts = line.schedule.starts(start, end) if line.schedule else []
        end = min([end, *starts[PLAN_STARTS : PLAN_STARTS + 1]])
        rows.append(vars(task_for(line)) | {"starts": list(starts[:PLAN_STARTS])})
    return rows, end


class Timetable:
    """The crontab in force, the plan of its starts, and the record of how far each line has got."""

    def __init__(self, admin: Admin, note: SchedulerNote) -> None:
        self.admin, self.console, self.note = admin, admin.console, note
        self.tasks: dict[str, Task] = {}  # by key
        self.retired: dict[str, Task] = {}  # the lines that have left the file, but may owe runs
        self.data = b""
        self.refused: bytes | str = ""  # the bad text, or why none could be read
        self.start = self.end = 0  # of the plan
        self.gone: list[Cursor] = []  # the lines that have left the file while we were down
        self.is_saved = False

    def plan(self, data: bytes, passed: int) -> None:
        """Put a text into force, or raise Failure. A new line's runs begin after passed."""

        def work() -> tuple[list[dict[str, Any]], int]:
            return make_plan(read_lines(self.admin, self.note, data), start)

        start = int(time.time()) - LATEST_START
        rows, self.end = call_in_child(work, MINUTE)
        old, self.tasks, self.data, self.start = self.tasks, {}, data, start
        for row in rows:
            if not (task := pop_same_line(old, row["key"], row["identity"])):
                task = self.retired.pop(row["key"], Task(env={}))
                task.passed, task.is_retired = max(task.passed, passed), False
            vars(task).update(row, former_keys=task.keys_before(row["key"]))
            self.tasks[task.key] = task
        for task in old.values():
            if task.source and task.passed:
                self.retired[task.key], task.is_retired = task, True
        self.is_saved = False

    def all_tasks(self) -> list[Task]:
        """List the lines in force, and the retired ones."""
        return [*self.tasks.values(), *self.retired.values()]

    def task_of(self, key: str) -> Task | None:
        """Return the line in force that a run with this key belongs to."""
        changed = (task for task in self.tasks.values() if key in task.former_keys)
        return self.tasks.get(key) or next(changed, None)

    def variables_for(self, key: str, uid: int) -> list[str]:
        """Return whether we have a line, and its variables; nothing for a user who has no line."""
        users = (user for task in self.all_tasks() for user in task.users if user)
        if uid not in (0, os.geteuid()) and not any(is_user(u, find_user(uid)) for u in users):
            return []
        if task := self.task_of(key):
            return ["found", *map("=".join, task.env.items())]
        env = describe_given(scheduler_environment(self.note, self.admin.config))
        return ["", *map("=".join, env.items())]

    def extend(self, now: float, margin: int) -> None:
        """Plan anew, unless the plan covers now and so many seconds more."""
        if not self.start <= now < self.end - margin:
            with self.console.carrying_on("cannot plan"):
                self.plan(self.data, int(now))

    def check_clock(self, now: float, look_back: int) -> None:
        """After a step back, wait for the clock; unless it can only have been wrong before."""
        passed = max((task.passed for task in self.tasks.values()), default=0)
        if passed > now + max(look_back, 7 * DAY) and now > EARLIEST_TIME:
            self.console.tell(f"the clock has gone back from {local_time(passed)}; starting afresh")
            for task in self.tasks.values():
                task.passed, task.owed = int(now), ()
            self.is_saved = False
        elif passed > now + MINUTE:
            self.console.tell(f"the clock has gone back; nothing starts until {local_time(passed)}")

    def reload(self, passed: int) -> None:
        """Read the file again. A bad one is reported once, and the old one stays in force."""
        data = None
        try:
            data = read_text_file(self.note.crontab)[0]
            if data == self.data:
                self.refused = ""
            elif data != self.refused:
                self.plan(data, passed)
                self.announce()
        except (Failure, OSError) as error:
            if explain(error) != self.refused:
                self.console.tell(f"{explain(error)}; the old lines stay in force")
            is_bad_text = data is not None and str(error).startswith(self.note.crontab)
            self.refused = data if data is not None and is_bad_text else explain(error)

    def announce(self) -> None:
        """Say what is in force."""
        tasks, self.refused = list(self.tasks.values()), ""
        guarded = sum(task.is_guarded for task in tasks)
        for task in tasks:
            for warning in task.warnings:
                self.console.tell(f"line {task.number}: {warning}")
        self.console.warn(f"{self.note.crontab}: {plural(tasks, 'line')}, {guarded} guarded")

    def resume(self, now: int) -> None:
        """Take over from the last scheduler. What has been due since is owed."""
        try:
            cursors = SchedulerFile(self.note.path).cursors()
        except Failure as error:
            self.console.tell(f"{error}; no run from before now is made up")
            cursors = {}
        for task in self.tasks.values():
            last = pop_same_line(cursors, task.key, task.identity)
            task.passed = max(now, last.instant, last.passed) if last else now
            task.former_keys = last.keys_before(task.key) if last else ()
            if last and task.is_guarded and last.instant > EARLIEST_TIME:
                task.owe(*last.open_times(task.passed + 1))
                if last.rezoned and last.unsettled:
                    task.former_zone, task.rezoned = last.former_zone, last.rezoned
                elif last.zone != task.zone:
                    task.former_zone, task.rezoned = last.zone, max(last.instant, last.passed)
        self.gone = list(cursors.values())
        for last in self.gone:
            if last.source:
                task = self.retired[last.key] = Task(**vars(last), env={})
                task.is_retired = True
                task.owe(*task.open_times(task.passed + 1))

    def take_due(self, task: Task, now: float) -> list[int]:
        """Return the runs of a line that are to start now. Those that are too late become owed."""
        if task.passed < EARLIEST_TIME < now:  # the clock has just been set
            task.passed, task.owed = int(now), ()
        reached = list(itertools.takewhile(lambda instant: instant <= now, task.starts))
        due = [instant for instant in reached if instant > task.passed]
        task.starts = task.starts[len(reached) :] if reached else task.starts
        timely = [t for t in due if now - t < (LATEST_START if t == due[-1] else CRON_SLACK)]
        if task.is_guarded and (timely != due or task.passed < self.start - 1):
            task.owe(range(task.passed + 1, timely[0] if timely else int(now) + 1))
        task.passed = max(task.passed, int(now))
        return timely

    def save(self, shells: Iterable[Shell]) -> None:
        """Record each line's cursor, which stays before the runs that nobody has saved yet."""
        spans = {task: [*task.owed, *task.recovering] for task in self.all_tasks()}
        for shell in shells:
            if not shell.is_settled():
                spans.setdefault(shell.task, []).append(shell.span())
                shell.is_recorded = True
        for task, unsettled in spans.items():
            task.instant = min([task.passed + 1, *(span.start for span in unsettled)]) - 1
            task.unsettled = tuple(f"{span.start}:{span.stop}" for span in unsettled)
        self.retired = {key: task for key, task in self.retired.items() if task.unsettled}
        cursors = (t if t.unsettled else replace(t, source="") for t in self.all_tasks())
        try:
            if self.note.path:
                SchedulerFile(self.note.path).write(self.note, cursors)
            self.is_saved = True
        except OSError as error:
            self.console.tell(f"cannot write {self.note.path}: {error.strerror}")


class Shells:
    """The shells that a scheduler has started, and what their wrappers have told it."""

    def __init__(self, table: Timetable, event_log: EventLog) -> None:
        self.table, self.host, self.event_log = table, table.note.host, event_log
        self.running: dict[int, Shell] = {}  # by pid
        self.is_stopping = False  # the scheduler

    def launch(self, task: Task, instant: int) -> None:
        """Start a line's shell."""

        def prepare() -> None:
            os.setsid()
            reset_signals()

        def spawn(args: Sequence[str], env: dict[str, str], streams: dict[int, int]) -> JobProcess:
            return JobProcess(args, env, streams, prepare)

        trail = Trail(task.first_words)
        shell = Shell(task=task, instant=instant, id=new_id(), began=time.monotonic(), trail=trail)
        env, note = task.env | time_variables(instant, shell.facts()["scheduled"]), None
        if task.is_guarded or task.when != "@reboot":  # that may be a server, with runs of its own
            note = LaunchNote(tag=shell.id, minute=instant, line=task.key, host=self.host)
        if not task.is_guarded:  # else its wrapper will say so
            self.event_log.write("started", task, **shell.facts())
        try:
            streams = {0: pipe_with(task.input)}
            shell.process = start_line(spawn, env["SHELL"], task.command, env, streams, note, trail)
            shell.process.start()
            self.running[shell.process.pid] = shell
        except OSError as error:
            shell.status, shell.problem = NOT_STARTED, f"cannot start: {explain(error)}"
            self.finish(shell)

    def hear(self, facts: dict[str, Any]) -> None:
        """Take an event from a run's owner."""
        if "stopped" in facts:
            self.end_line(facts["launch"], facts["stopped"])
            return
        is_new = facts["event"] == "saved"
        for shell in self.running.values():
            if shell.id == facts["launch"]:
                shell.event = facts["event"]
                shell.runs += 1 if is_new else 0
        if not is_new:
            self.event_log.write(task=self.table.task_of(facts["key"]), **facts)

    def end_line(self, launch: str, wrapper: int) -> None:
        """At a stop, end the shells round a wrapper whose job is unfinished, or they'd go on."""
        for pid, shell in self.running.items():
            if self.is_stopping and shell.id == launch:
                callers = [Process(wrapper)]
                while callers[-1].session == pid:
                    callers.append(Process(callers[-1].parent))
                for process in reversed(callers[1:-1]):
                    process.id().send(signal.SIGTERM)

    def record(self) -> float:
        """Make the record, if that is due. Return the seconds until it may be due again.

        A line that is slow to reach its wrappers must be recorded, in case a deploy drops it.
        """
        shells, now = self.running.values(), time.monotonic()
        unrecorded = (shell for shell in shells if not (shell.is_settled() or shell.is_recorded))
        seconds = min((shell.began + SLOW_START - now for shell in unrecorded), default=FOREVER)
        self.table.is_saved &= seconds > 0
        if self.table.is_saved:
            return seconds
        self.table.save(shells)
        return FOREVER

    def finish_ended(self) -> None:
        """Finish those that have ended. What one has left in the background may reach a wrapper."""
        for pid, shell in list(self.running.items()):
            if shell.status is not None and (shell.is_settled() or not has_group(pid)):
                self.finish(self.running.pop(pid))

    def finish(self, shell: Shell) -> None:
        """Tell of a shell's end, unless its wrapper has. A run that was cut off is owed."""
        task, status, problem = shell.task, shell.status or 0, shell.problem
        is_told = status in (0, EXIT_RETRYING << 8) or shell.event in ("failed", "cancelled")
        self.table.is_saved = False  # only now, or its syncs would hold the wrapper's up
        shell.trail.close()
        if shell.may_owe_runs(self.is_stopping):
            task.owe(shell.span())
            if not self.is_stopping:
                shell.note_failed_start()
        if not task.is_guarded or (task.may_lose_environment and not shell.runs):
            event = "failed" if status else "succeeded"
        elif not shell.runs:
            event = "unreached"
        elif not self.is_stopping and shell.runs < shell.trail.due_runs():
            event, problem = "unreached", "a step in front of one of its jobs has failed"
        elif self.is_stopping and status and shell.has_dropped_work():
            event, problem = "ended", "what follows its job has not finished, and is not guarded"
        elif is_told or self.is_stopping:
            return
        else:
            event = "ended"
        self.event_log.write(event, task, message=problem or None, **shell.facts())


def owed_by_new_zone(line: Line, task: Task) -> set[int]:
    """Return the runs of a downtime whose local times the last scheduler had already passed."""
    if not (task.rezoned and line.schedule):
        return set()
    with in_zone(task.former_zone or "/etc/localtime"):
        wall = task.rezoned + utc_offset(task.rezoned)
    with in_zone(task.zone or "/etc/localtime"):
        end = wall - utc_offset(task.rezoned) + 1
    former = parse_schedule(line.when, SCHEDULER, task.former_zone or "/etc/localtime")
    return set(line.schedule.starts(task.rezoned, end)) - set(former.starts(task.rezoned, end))


class Recovery:
    """The work of a scheduler's child: -x all at the start, and -R for the runs that are owed."""

    def __init__(self, admin: Admin, table: Timetable, look_back: int) -> None:
        self.admin, self.console, self.note = admin, admin.console, table.note
        self.now, self.look_back = int(time.time()), look_back
        self.lines = [line for line in read_lines(admin, table.note, table.data) if line.calls]
        for task in table.retired.values():
            where = f"the former line {task.number}"
            with self.console.carrying_on(where):
                (line,) = read_lines(admin, table.note, os.fsencode(task.source))
                self.lines.append(replace(line, key=task.key, where=where))
        tasks = {task.key: task for task in table.all_tasks()}
        for line in self.lines:
            line.condition_passed = tasks[line.key].condition_passed
            line.rezoned = owed_by_new_zone(line, tasks[line.key])
        self.starter = DaemonStarter(admin.config.stagger, admin.console)
        self.starter.try_all = True

    def states(self) -> list[StateFile]:
        """List the scheduler's saved runs, and the claims in a spool that only a line names."""
        found = {state.path: state for state in self.admin.states()}
        for line in {config_path(line.calls[0]): line for line in self.lines}.values():
            with ignoring(Failure):
                account = self.admin.account_of(line, line.user)
                with account.acting():
                    found |= {state.path: state for state in account.spool.states(skip=found)}
        return list(found.values())

    def restart(self) -> None:
        """Start the runs that have no owner, and say if another name's are left behind."""
        states = self.states()
        ours = [state for state in states if is_run_of(self.note, state.run)]
        if any(state.owned and state.run.boot != this_boot() for state in ours):
            self.console.error("the last scheduler's processes still have some runs")
        stopped = [state for state in ours if not state.owned]
        suspects = [state for state in stopped if state.run.reboots >= 2 and state.run.attempt_pid]
        start_runs(self.admin, [state for state in stopped if state not in suspects], self.starter)
        for state in suspects:  # the job may be what kills the container, so let others go first
            self.starter.offset = max(self.starter.offset, state.run.mindelay)
            self.starter.start(state)
        self.starter.offset = 0
        self.admin.name_other_hosts([state for state in states if state not in ours])

    def make_up(self, owed: dict[str, Sequence[range]]) -> set[str]:
        """Save claims for the runs in those times. Return the keys that must be looked at again."""
        stuck, seen = stuck_lines(self.states()), SchedulerReader(self.admin.account, self.note)
        earliest = earliest_affordable(self.lines, self.now, MOST_RUNS // 2)
        start = max(self.now - self.look_back, earliest)
        end = max([self.now + 1, *(span.stop for spans in owed.values() for span in spans)])
        wanted = [line for line in self.lines if line.key in owed.keys() - stuck]
        firsts = {line: self.first_owed(line, owed[line.key], start) for line in wanted}
        # A rare line's old run is judged alone, or the others would have too many.
        groups = [([line], first) for line, first in firsts.items() if first < start]
        recent = [line for line in self.lines if firsts.get(line, start) >= start]
        groups.append((recent, min((firsts.get(line, end) for line in recent), default=end)))
        for lines, first in (group for group in groups if group[1] < end):
            admin, window = self.admin, range(first, end)
            audit = Audit(admin.account, self.note.host, admin.others, lines, window)
            verdicts = recover_user(admin, audit, seen.under_way(), self.starter)
            stuck |= {each.line.key for each in verdicts if each.kind == Verdict.UNDER_WAY}
            for line, runs in by_line(v for v in verdicts if v.kind == Verdict.MISSED).items():
                self.console.warn(f"{line.where}: making up {plural(runs, 'run')}")
        return stuck & owed.keys()

    def first_owed(self, line: Line, spans: Sequence[range], start: int) -> int:
        """Have a line owe its runs in some spans from start on, and return the first one's time.

        Unless -R has set the limit, its newest run is owed however old it is.
        """
        never = self.now + LONGEST_PERIOD
        if not line.schedule:
            return never
        oldest = line.schedule.first_after(spans[0].start - 1)
        if oldest < min(start, spans[-1].stop) and "-R" not in self.admin.given:
            start = min([start, *line.schedule.last_starts(spans[-1].stop, 1)])
        if oldest < min(start, spans[-1].stop):
            self.console.tell(
                f"{line.where}: its runs from {local_time(oldest)} until"
                f" {local_time(start)} are too old to be made up"
            )
        line.unsettled = [range(max(span.start, start), span.stop) for span in spans]
        firsts = (line.schedule.starts(span.start, span.stop)[:1] for span in line.unsettled)
        return min(itertools.chain(*firsts), default=never)

    def claim_failed_starts(self, tasks: Iterable[Task]) -> None:
        """Save the claims that those tasks ask for, and start those that are not to be held."""
        failed = {task.key: task.failed_starts for task in tasks}
        for line in self.lines:
            for instant, reason in failed.get(line.key, {}).items():
                verdict = Verdict(line=line, instant=instant, kind=Verdict.MISSED)
                with self.console.carrying_on(line.where):
                    account = line_account(line, self.note.host, self.admin.others)
                    state = save_claim(account, [verdict], held=reason)
                    if reason:
                        self.console.warn(f"{line.where}: {held_message(state.run)}")
                    else:
                        self.starter.start(state)

    def warn_of_gone(self, cursors: list[Cursor]) -> None:
        """Say which lines were due between their last run and their removal, whenever that was."""
        for cursor in cursors:
            if cursor.is_guarded and cursor.when != "@reboot" and not cursor.is_retired:
                schedule = parse_schedule(cursor.when, SCHEDULER, cursor.zone or None)
                if (due := schedule.first_after(max(cursor.instant, cursor.passed))) <= self.now:
                    self.console.tell(
                        f"the former line {cursor.number} ({cursor.when}) has been changed or"
                        f" removed, so its runs from {local_time(due)} on are not made up"
                    )


class RecoveryRunner:
    """Forks one Recovery at a time, with growing waits for as long as some runs stay owed."""

    def __init__(self, admin: Admin, table: Timetable) -> None:
        self.admin, self.console, self.table = admin, admin.console, table
        self.look_back = window_length(admin.given.get("-R", ""))
        self.child: Child | None = None
        self.must_restart = True  # the outstanding runs have yet to be restarted
        self.due, self.intervals = Deadline(0), growing_intervals(MINUTE, first=1)
        self.earliest = Deadline(0)  # for lines that have only just come to owe runs
        self.left: set[str] = set()  # the keys of those that the last one has left owing

    def hear(self, facts: dict[str, Any]) -> None:
        """If a claim has got on, or has ended, look soon at the runs that have waited for it."""
        is_by_claim = is_claims_tag(facts["launch"]) or facts.get("id") == facts["launch"]
        if is_by_claim and facts.get("key") in self.left:
            self.left.remove(facts["key"])
            self.intervals = growing_intervals(MINUTE, first=1)

    def time_left(self) -> float:
        """Return the seconds until one is due. A line that is stuck puts off no other's runs."""
        owed = [task.key for task in self.table.all_tasks() if task.owed]
        if self.child or not (self.must_restart or owed or self.table.gone):
            return FOREVER
        has_news = not (self.must_restart or self.left.issuperset(owed))
        return min(self.due.left(), self.earliest.left()) if has_news else self.due.left()

    def start(self, socket: SchedulerSocket) -> None:
        """Fork a Recovery if one is due. It answers with the keys of the lines still owed."""

        def work(sink: int) -> None:
            socket.listener.close()
            reset_signals(ignored=(signal.SIGPIPE, signal.SIGXFSZ))
            self.console.may_pass = False
            with ignoring(Exception, then=lambda error: self.console.error(explain(error))):
                recovery = Recovery(self.admin, table, self.look_back)
                recovery.warn_of_gone(table.gone)
                if self.must_restart:
                    recovery.restart()
                recovery.claim_failed_starts(table.all_tasks())
                left = recovery.make_up(owed)
                recovery.starter.finish()
                os.set_blocking(sink, False)  # an answer that is cut short counts as none
                os.write(sink, marshal.dumps(left))
            if self.console.may_pass:
                raise Failure

        table = self.table
        if self.time_left() <= 0:
            owed = {task.key: task.owed for task in table.all_tasks() if task.owed}
            self.due.reset(next(self.intervals))
            self.earliest.reset(1)
            with self.console.carrying_on("cannot make up runs"):
                self.child, table.gone = Child(work, "up"), []
                for task in table.all_tasks():
                    task.recovering, task.owed, task.failed_starts = task.owed, (), {}

    def finish(self, child: Child, status: int) -> None:
        """Settle what a Recovery has seen to. The rest is owed again."""
        answer, tasks = child.read(0), self.table.all_tasks()
        left = {task.key for task in tasks}
        with ignoring(EOFError):
            left = marshal.loads(answer) if answer and not status else left
        for task in tasks:
            if task.key in left:
                task.owe(*task.recovering)
            task.recovering, task.condition_passed = (), task.condition_passed and bool(task.owed)
        if not (left or status):
            self.intervals = growing_intervals(MINUTE, first=1)
        self.left, self.must_restart = left, self.must_restart and bool(status)
        self.child, self.table.is_saved = None, False


class Shutdown:
    """Ends all that a scheduler has started.

    A run's owner gets TERM, and passes it on. The rest of its line is spared meanwhile, and for a
    while longer if the job succeeds after all. So is what a job starts in order to clean up.
    """

    def __init__(self, spool: Spool) -> None:
        self.spool = spool.under(spool.host)
        self.told: set[tuple[int, float]] = set()  # by pid and birth
        self.waiting: dict[int, int] = {}  # the sessions that are spared, with their owners
        self.ownerless: dict[int, float] = {}  # and since when each has been without that
        self.is_first = True

    def members(self) -> list[Process]:
        """List our descendants, parents first; after them, the daemons that -x has started."""
        found = {os.getpid()}
        if not has_children():
            states = (state for state in self.spool.states() if state.run.host == self.spool.host)
            found = {state.run.pid for state in states if state.owned and state.owner().is_alive()}
        return [each for each in with_descendants(found, processes()) if each.pid != os.getpid()]

    def release_lines(self, owners: Container[int], finishing: Container[int]) -> set[int]:
        """Return the sessions that are no longer to be spared."""
        now, released = time.monotonic(), set()
        for session, owner in list(self.waiting.items()):
            # The news of a success has come by the next look.
            grace = GRACE if session in finishing else 0
            if owner not in owners and now > self.ownerless.setdefault(session, now) + grace:
                released.add(session)
                del self.waiting[session]
        return released

    def advance(self, kill: bool, finishing: Container[int]) -> bool:
        """Send the signals that are due, and return whether anything is left.

        finishing has the sessions in which a run has succeeded.
        """
        members = self.members()
        owners = {process.pid: process.session for process in members if process.owns_run()}
        if self.is_first:
            self.waiting = {session: pid for pid, session in owners.items()}
        released = self.release_lines(owners, finishing)
        shells = {process.pid for process in members if is_waiting_shell(process, members)}
        guarded = set[int]()  # the owners, and their descendants
        for process in members:
            is_spared = process.parent in guarded
            if is_spared or process.pid in owners:
                guarded.add(process.pid)
            elif process.session not in released:
                is_cleaning = not self.is_first and process.parent != os.getpid()
                is_spared = is_cleaning or process.session in self.waiting
            if kill:
                process.id().send(signal.SIGKILL)
            elif not is_spared and (process.pid, process.born) not in self.told:
                self.told.add((process.pid, process.born))
                if process.pid in shells:
                    continue
                for number in (signal.SIGTERM, signal.SIGCONT):
                    process.id().send(number)
        self.is_first = False
        return bool(members) or has_children()


class Scheduler:
    """The loop of --cron: sleep until a line is due, start it, and see what has ended."""

    def __init__(self, admin: Admin, note: SchedulerNote) -> None:
        self.admin, self.console, self.note = admin, admin.console, note
        self.signals, self.table = Signals(), Timetable(admin, note)
        self.recoveries = RecoveryRunner(admin, self.table)
        self.shells = Shells(self.table, EventLog(self.console, admin.json))
        self.stop_signals = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
        if not any(map(os.isatty, (0, 1, 2))):  # images built on Apache stop with this
            self.stop_signals.add(signal.SIGWINCH)
            signal.signal(signal.SIGWINCH, lambda number, _: self.signals.pending.add(number))
        self.grace = window_length(admin.given.get("--grace", str(admin.config.grace)))
        self.stops = 0  # how many signals have asked us to stop
        self.looked = 0.0  # when start_due() was last called
        self.due = 0  # the instant that we sleep towards
        self.must_sweep = False  # a process has been killed, perhaps a run's daemon

    def run(self) -> None:
        """Serve the crontab until a signal comes."""
        note, table = self.note, self.table
        table.plan(read_text_file(note.crontab)[0], 0)  # a bad file need not wait for the lock
        if not self.await_lock():
            return
        linux_call("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        last = SchedulerFile(note.path).note()
        if not last:
            warn_of_other_records(self.admin.account)
        self.socket = SchedulerSocket(table, last)
        me = Process(os.getpid()).id()
        note.pid, note.born, note.boot = me.pid, me.born, me.boot
        note.streams = file_id(1), file_id(2)
        table.plan(read_text_file(note.crontab)[0], 0)
        table.resume(int(time.time()))
        table.save([])
        table.announce()
        for task in table.tasks.values():
            if task.when == "@reboot":
                self.shells.launch(task, int(time.time()))
                if task.has_latest:
                    self.recoveries.due.reset(LATEST_LEAD)
        while not self.stops:
            self.start_due()
            self.recoveries.start(self.socket)
            if self.must_sweep and self.looked % MINUTE < 1:  # on the minute, when we wake anyway
                self.must_sweep = False
                start_sweep(self.admin.account)
            self.wait(self.sleep_time())
        self.stop()

    def await_lock(self) -> bool:
        """Become the file's one scheduler on this spool. Return False if a signal comes first."""
        check_volume(self.admin.config.spool)
        folder = scheduler_folder(self.admin.account)
        if not folder:
            return True
        self.note.path = f"{folder}/{self.note.host}"
        locks = SchedulerFile(self.note.path).open_locks()
        while not all(map(take_lock, locks)):
            other = SchedulerFile(self.note.path).note() or self.note
            name = "" if other.crontab == self.note.crontab else f", which is also {other.host},"
            self.console.tell(f"waiting for the other scheduler of {other.crontab}{name} to end")
            self.signals.poll([], 0.5, [])
            if self.stop_signals & set(self.signals.take_all()):
                return False
        return True

    def sleep_time(self) -> float:
        """Return the seconds until the next start, or else until the next minute."""
        now, tasks = time.time(), self.table.tasks.values()
        if now >= self.table.end:  # no plan could be made
            return 1
        starts = (next((t for t in task.starts if t > task.passed), FOREVER) for task in tasks)
        start = min(starts, default=FOREVER)
        self.due = int(min(start, minute_of(self.looked) + MINUTE))
        seconds = self.due - now
        if self.due == start and seconds > 1:  # Linux lets a wait run over by up to 0.5%
            seconds *= 0.99
        return min(seconds, self.recoveries.time_left(), MINUTE)

    def start_due(self) -> None:
        """Start the lines that are due, by the file as it is now."""
        now, table = time.time(), self.table
        if not self.looked <= now < self.due:
            self.console.told.clear()
            is_punctual = 0 <= now - self.due < LATEST_START
            table.reload(self.due - 1 if is_punctual else int(now))
            table.check_clock(now, self.recoveries.look_back)
        self.looked = now
        table.extend(now, margin=0)
        for task in table.tasks.values() if now < table.end else ():
            for instant in table.take_due(task, now):
                self.shells.launch(task, instant)
        table.extend(now, margin=2 * MINUTE)  # now, when it delays no start

    def wait(self, seconds: float) -> None:
        """Make the record, sleep until anything happens, and deal with that."""
        self.signals.poll(self.socket.wanted(), min(seconds, self.shells.record()), [])
        numbers = set(self.signals.take_all())
        self.stops += len(numbers & self.stop_signals)
        if signal.SIGHUP in numbers and not self.stops:
            self.console.told.clear()
            self.table.refused = ""
            self.start_due()
            self.table.reload(int(time.time()))
        self.reap()
        for facts in self.socket.events():  # after the reaping: a wrapper tells, and then exits
            self.shells.hear(facts)
            self.recoveries.hear(facts)
        self.shells.finish_ended()

    def reap(self) -> None:
        """Collect the children that have ended, orphans too."""
        for pid, status in reap_children():
            self.must_sweep |= failure_status(status) == 128 + signal.SIGKILL
            shell, recovery = self.shells.running.get(pid), self.recoveries.child
            if shell and shell.status is None:
                shell.ended(status)
            elif recovery and pid == recovery.pid:
                self.recoveries.finish(recovery, status)

    def is_busy(self) -> bool:
        """Tell whether a line or a retry is running."""
        spool = self.admin.account.spool.under(self.note.host)
        return bool(self.shells.running) or any(s.run.attempt().is_alive() for s in spool.states())

    def stop(self) -> None:
        """After the grace, pass TERM on, and wait until all has ended. A second signal kills."""
        self.console.warn("stopping")
        grace = Deadline(self.grace)
        while self.stops < 2 and not grace.has_passed() and self.is_busy():
            self.wait(0.1)
        self.shells.is_stopping = True
        shutdown, finishing = Shutdown(self.admin.account.spool), set[int]()
        while shutdown.advance(self.stops > 1, finishing):
            self.wait(0.1)
            shells = self.shells.running.items()
            finishing = {pid for pid, shell in shells if shell.event == "succeeded"}
        self.wait(0)
        self.table.save(self.shells.running.values())


def is_lasting(folder: str) -> bool:
    """Tell whether a folder will outlive a container: it is not in memory, or in the image."""
    point, kind, real = "", "", os.path.realpath(folder) + "/"
    for row in os.fsdecode(read_proc("self/mounts")).splitlines():
        _, its_point, its_kind, *_ = row.split()
        if real.startswith(its_point.rstrip("/") + "/") and len(its_point) >= len(point):
            point, kind = its_point, its_kind
    return kind not in PASSING_TYPES and not (point == "/" and os.getpid() == 1)


def check_volume(spool: str) -> None:
    """Raise Failure if a spool forces an owner or a mode on files, as its runs would be refused."""
    path = f"{spool}/.noexcuses-probe.{new_id()}"
    with ignoring(OSError), auto_close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600)) as fd:
        status = os.fstat(fd)
        remove(path)
        if is_trusted(status) or (status.st_uid == os.geteuid() and not status.st_mode & 0o022):
            return
        raise Failure(
            f"the volume at {spool} gives our files the owner {status.st_uid} and the mode"
            f" {stat.S_IMODE(status.st_mode):04o}, so others may be able to change them; mount it"
            f" for uid {os.geteuid()} alone, or add --trust-spool if all who can write there may"
            " run commands as that user"
        )


def scheduler_folder(account: Account) -> str:
    """Return the private folder for a scheduler's record, or nothing. Warn unless it will last."""
    records, console = account.spool.under(SchedulerFile.HOST), account.spool.console
    spool, found = account.config.spool, ""
    for folder in records.folders:
        for host in (records.host, account.host):  # Kubernetes opens a volume's files to its group
            path = f"{folder}/.noexcuses.{host}.{records.user}"
            if is_own(path) and stat.S_ISDIR(os.lstat(path).st_mode):
                with ignoring(PermissionError):
                    os.chmod(path, 0o700)
        found = found or records.private_folder(folder, make=True)
    if found and not account.spool.log.last_written():  # so that note_loss() will have room
        account.spool.log.note_written(os.path.dirname(found), 0)
    remedy = f"mount a volume at {spool} that uid {os.geteuid()} can write"
    if not found or not is_lasting(found):
        console.tell(f"there is no lasting spool, so a restart can lose runs; {remedy}")
    elif os.path.dirname(found) != spool:
        console.tell(f"the runs are kept in {FALLBACK_SPOOL}, which may not last; {remedy}")
    return found


def warn_of_other_records(account: Account) -> None:
    """At a first start, say if the spool has a scheduler's past under another path or uid."""
    records, console = account.spool.under(SchedulerFile.HOST), account.spool.console
    for note in SchedulerFile.notes(account.spool):
        if note.host != account.host and not SchedulerFile(note.path).is_locked():
            console.warn(f"the runs of {note.crontab} are not taken over; for that: -H {note.host}")
    prefix = f".noexcuses.{records.host}."
    with ignoring(OSError):
        for name in list_folder(records.folders[0]) if os.getpid() == 1 else ():
            if name.startswith(prefix) and name != prefix + records.user:
                console.warn(f"the runs of the user {name.removeprefix(prefix)} are not taken over")


def run_scheduler(admin: Admin) -> None:
    """--cron"""
    assert admin.scheduler
    gc.enable()
    scheduler = Scheduler(admin, admin.scheduler)
    try:
        scheduler.run()
    except (Failure, OSError) as error:
        admin.console.error(explain(error))
        raise ExitProcess(EXIT_FAILED) from None
    raise ExitProcess(0)


# ==================================================================================================
# Manual
#
# The manual's text, which is the reference, and its renderers for a terminal, for roff and for
# HTML. The text comes last in the file.
# ==================================================================================================

USAGE = "usage: noexcuses [options] [--] cmd args..."
MANUAL_DATE = "2027-01-02"
HTML_STYLE = """
body { max-width: 50rem; margin: 2rem auto; padding: 0 1rem; font: 1rem/1.5 system-ui, sans-serif }
:root { color-scheme: light dark }
h2 { margin-top: 2rem; font-size: 1.15rem; border-bottom: 1px solid #8886 }
h3 { font-size: 1rem }
nav a { margin-right: .8rem; font-size: .85rem; white-space: nowrap }
pre { padding: .6rem .8rem; background: #8882; overflow-x: auto }
code, pre { font-size: .9rem }
dt { margin-top: .6rem; font-weight: bold }
dd { margin-left: 2rem }
"""


def manual_blocks() -> Iterator[tuple[str, str, str]]:
    """Split the manual into blocks of kind, term and text.

    Blank lines part the blocks. `# ` begins a section and `## ` a subsection; a block that is
    indented is an example; `- term` with indented lines below it is an item. Code is in backquotes.
    """
    for block in MANUAL.strip("\n").split("\n\n"):
        if block.startswith("#"):
            marks, _, title = block.partition(" ")
            yield marks, "", title
        elif block.startswith("    "):
            yield "example", "", "\n".join(line[4:] for line in block.split("\n"))
        elif block.startswith("- "):
            for item in block[2:].split("\n- "):
                term, _, text = item.partition("\n")
                yield "item", term, " ".join(text.split())
        else:
            yield "paragraph", "", " ".join(block.split())


def mark_code(text: str, mark: Callable[[str], str]) -> str:
    """Mark up what is between backquotes."""
    return "".join(mark(part) if at % 2 else part for at, part in enumerate(text.split("`")))


def manual_as_text() -> str:
    """-m"""
    import textwrap

    def wrap(text: str, margin: int) -> str:
        lines = textwrap.wrap(text.replace("`", ""), 79 - margin, break_on_hyphens=False)
        return textwrap.indent("\n".join(lines), " " * margin)

    pieces = []
    for kind, term, text in manual_blocks():
        if kind.startswith("#"):
            pieces.append(f"{text}\n" if kind == "#" else f"  {text}\n")
        elif kind == "example":
            pieces.append(textwrap.indent(text, " " * 8) + "\n\n")
        else:
            pieces.append((f"{wrap(term, 4)}\n{wrap(text, 8)}" if term else wrap(text, 4)) + "\n\n")
    return "".join(pieces).rstrip("\n") + "\n"


def manual_as_roff() -> str:
    """-r"""
    from textwrap import wrap

    def literal(text: str) -> str:
        names = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "~": r"\(ti", "^": r"\(ha"}
        return text.translate(str.maketrans(names))

    def prose(text: str) -> str:
        return mark_code(text, lambda code: f"\\fB{literal(code)}\\fR").replace(" - ", " \\- ")

    def guarded(lines: Iterable[str]) -> list[str]:
        return ["\\&" + line if line.startswith((".", "'")) else line for line in lines]

    title = f'.TH NOEXCUSES 1 {MANUAL_DATE} "noexcuses {__version__}" "User Commands"'
    lines, previous = [title, ".nh", ".ad l"], ""
    for kind, term, text in manual_blocks():
        opening = [] if previous.startswith("#") else [".PP"]
        if kind.startswith("#"):
            lines.append(f"{'.SH' if kind == '#' else '.SS'} {text}")
        elif kind == "example":
            lines += [*opening, ".RS 4", ".nf", *guarded(literal(text).split("\n")), ".fi", ".RE"]
        else:
            lines += [".TP", *guarded([prose(term)])] if term else opening
            lines += guarded(wrap(prose(text), 76, break_long_words=False, break_on_hyphens=False))
        previous = kind
    return "\n".join(lines) + "\n"


def manual_as_html() -> str:
    """-w"""
    from html import escape

    def prose(text: str) -> str:
        return mark_code(escape(text), "<code>{}</code>".format)

    body, links = [], []
    for kind, term, text in manual_blocks():
        html = prose(text)
        if kind == "#":
            anchor = text.lower().replace(" ", "-")
            links.append(f'<a href="#{anchor}">{html}</a>')
            body.append(f'<h2 id="{anchor}">{html}</h2>')
        elif kind == "item":
            body.append(f"<dl><dt>{prose(term)}</dt><dd>{html}</dd></dl>")
        else:
            tag = {"##": "h3", "example": "pre", "paragraph": "p"}[kind]
            body.append(f"<{tag}>{html}</{tag}>")
    head = '<meta charset="utf-8">\n<meta name="viewport" content="width=device-width">'
    page = "\n".join(["<h1>noexcuses(1)</h1>", "<nav>", *links, "</nav>", *body])
    page = page.replace("</dl>\n<dl>", "\n")
    return (
        f'<!DOCTYPE html>\n<html lang="en">\n<head>\n{head}\n<title>noexcuses(1)</title>\n'
        f"<style>{HTML_STYLE}</style>\n</head>\n<body>\n{page}\n</body>\n</html>\n"
    )


def help_text() -> str:
    """-h"""
    lines = [USAGE, "", "Run a command. If it fails, retry it in the background until it succeeds."]
    for title, group in OPTION_GROUPS:
        lines += ["", f"{title}:"]
        for flags, value, text in group:
            usage = flags.replace(" ", ", ") + (value if value.startswith("[=") else f" {value}")
            lines.append(f"  {usage:<19}{text}")
    lines += ["", "A period is [#d][#h][#m][#s], such as 1h30m. For more: noexcuses -m", ""]
    return "\n".join(lines)


def show_document(flag: str, console: Console) -> None:
    """Print what -h, -V, -m, -r or -w asks for."""
    render = {"-h": help_text, "-m": manual_as_text, "-r": manual_as_roff, "-w": manual_as_html}
    data = (render[flag]() if flag in render else f"noexcuses-{__version__}\n").encode()
    path = os.environ.get("PATH", os.defpath)
    pager = os.environ.get("PAGER") or find_program("less", path) or find_program("more", path)
    if flag == "-m" and os.isatty(1) and pager:
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the pager's
        if subprocess.run(pager, shell=True, input=data, check=False).returncode not in (126, 127):
            return
    console.write(data)


# ==================================================================================================
# Command line
#
# From the arguments to a guarded run or an admin action. Only main() exits.
# ==================================================================================================

COMMANDS: dict[str, Callable[[Admin], None]] = {
    "-l": list_runs,
    "-p": show_processes,
    "-k": cancel,
    "-x": execute_runs,
    "-M": show_missed,
    "-R": recover,
    "-A": adopt,
    "-f": forget,
    "--run": run_crontab_line,
    "--pause": pause_jobs,
    "--resume": resume_jobs,
    "--stop": stop_runs,
    "--status": show_status,
    "--metrics": show_metrics,
    "--convert": convert_crontab,
    "--check": check_crontabs,
    "--history": show_history,
    "--output": show_output,
    "--cron": run_scheduler,
}


def switch_user(user: pwd.struct_passwd, env: list[str], groups: Iterable[int] = ()) -> list[str]:
    """Do what -U asks, and return the environment as it is for that user."""
    name = user.pw_name
    if user.pw_uid == os.geteuid():
        return env
    if os.geteuid():
        raise Failure(f"only root can act as {name}")
    become(user, [*groups_of(user), *groups])
    with ignoring(OSError):
        if not os.access(os.getcwd(), os.X_OK):  # a retry could never get back there
            os.chdir(user.pw_dir if os.access(user.pw_dir, os.X_OK) else "/")
    own = {"HOME": user.pw_dir, "LOGNAME": name, "USER": name}
    # The user's settings name commands, such as psfp, which must learn nothing of root's.
    passed_on = ("PATH", LAUNCH_VARIABLE, SCHEDULER_VARIABLE, CONFIG_VARIABLE, TRUST_VARIABLE)
    kept = {name: os.environ[name] for name in passed_on if name in os.environ}
    os.environ.clear()
    os.environ.update(kept | own)
    others = [item for item in env if item.partition("=")[0] not in own]
    return [*others, *map("=".join, own.items())]


def with_gid(uid: int, gid: int) -> pwd.struct_passwd:
    """Return a user with another primary group, as a container may give them."""
    user = find_user(uid)
    return pwd.struct_passwd((*user[:3], gid, *user[4:]))


def is_scheduler(process: Process, *flags: str) -> bool:
    """Tell whether a process has --cron among its arguments, and some other options."""
    return {word.partition("=")[0] for word in process.arguments()} >= {"--cron", *flags}


def scheduler_user(
    options: Options, account: Account
) -> tuple[pwd.struct_passwd, list[int]] | None:
    """Return the user and groups of another user's scheduler, if root's action is meant for that.

    It is if that is pid 1, or if --cron names it. A report also is if nothing else runs jobs here.
    """
    first = Process(1)
    if is_scheduler(first) and (uid := int(first.status("Uid")[1])):
        return with_gid(uid, int(first.status("Gid")[1])), list(map(int, first.status("Groups")))
    is_named, is_report = "--cron" in options.given, options.action in REPORTS
    if not (is_named or is_report) or SchedulerFile.notes(account.spool):
        return None
    crontab = as_typed(options.given["--cron"]) if is_named else ""
    for name in sorted(list_folder(account.config.spool)):
        if name.startswith(".noexcuses.--cron."):
            status = os.lstat(f"{account.config.spool}/{name}")
            user = with_gid(status.st_uid, status.st_gid)
            with acting_as(user):
                notes = SchedulerFile.notes(Account(user, account.config, account.host).spool)
            if any(crontab in ("", note.crontab) for note in notes):
                return (user, []) if is_named or not is_cron_in_use(account) else None
    return None


def trust_spool(options: Options, spool: str) -> None:
    """Trust the spool's volume if --trust-spool was given: to us, or to our own scheduler."""
    others = processes() if options.action else [Process(1)]
    schedulers = (process for process in others if is_scheduler(process, "--trust-spool"))
    is_asked = any(each.status("Uid")[1:2] == [str(os.geteuid())] for each in schedulers)
    if is_asked or "--trust-spool" in options.given:
        with ignoring(OSError):
            if (device := os.stat(spool).st_dev) != os.stat("/").st_dev:
                os.environ[TRUST_VARIABLE] = str(device)


def as_typed(path: str) -> str:
    """Make a path absolute by the shell's name for our folder, which may follow a symlink."""
    with ignoring(KeyError, OSError):
        if os.path.isabs(os.environ["PWD"]) and os.path.samefile(os.environ["PWD"], "."):
            return os.path.normpath(os.path.join(os.environ["PWD"], path))
    return os.path.abspath(path)


def is_cron_in_use(account: Account) -> bool:
    """Tell whether cron runs, or has run guarded lines for us, or has some."""
    if running_cron() or any(account.spool.log.entries(0, " fired=")):
        return True
    crontabs = CrontabReader(Account(account.user, account.config, account.host))
    crontabs.read_all()
    set_zone(None)
    return bool(crontabs.lines)


def find_scheduler(account: Account, options: Options) -> SchedulerNote | None:
    """Return the scheduler that this invocation belongs to, if any. One is never taken for cron."""
    given, notes = options.given, SchedulerFile.notes(account.spool)
    if "--cron" in given:
        crontab = as_typed(given["--cron"])
        is_named = "-H" in given or account.config.host
        host = account.host if is_named else f"cron-{digest(crontab)[:8]}"
        last = next((note for note in notes if note.host == host), None)
        if last and options.action != "--cron":
            return last
        zone = Process(os.getpid()).environment().get("TZ", "")
        note = SchedulerNote(crontab=crontab, host=host, folder=os.getcwd(), zone=zone)
        note.config = account.config.config if "-C" in given else ""
        return note
    inherited = os.environ.get(SCHEDULER_VARIABLE)
    if "-H" in given and (options.action or not inherited):
        return next((note for note in notes if note.host == account.host), None)
    if inherited:
        return current_note(inherited)
    alive = [note for note in notes if note.process().is_alive()]
    if not options.action:
        return next((n for n in alive if is_our_caller(n.process()) or is_from_outside()), None)
    if not notes or is_cron_in_use(account):
        return None
    found = alive or [note for note in notes if os.path.exists(note.crontab)]
    for other in found[1:]:
        account.spool.console.warn(
            f"for the scheduler of {other.crontab}, add: --cron {quote(other.crontab)}"
        )
    return found[0] if found else None


def is_called_again(run: Run, spool: Spool) -> bool:
    """Tell whether this start of a line has made a run of this job before, as a loop does."""
    word = " once_name=" if run.once_name else logged_command(run.args)
    for known in History.read(spool, run.cron_started, word).runs.values():
        other = known.last
        same_job = other.once_name == run.once_name if run.once_name else is_same_job(other, run)
        if same_job and abs(other.cron_started - run.cron_started) < 2:
            return True
    return False


def new_run(options: Options, account: Account, env: list[str], note: LaunchNote | None) -> Run:
    """Describe the run that this invocation starts."""
    run = Run(**account.config.controls(), id=new_id(), host=account.host, started=time.time())
    run.user, run.args = account.user.pw_name, tuple(options.args)
    ours = (f"{LAUNCH_VARIABLE}=", f"{TRAIL_VARIABLE}=")
    run.env = tuple(item for item in env if not item.startswith(ours))
    run.cron_started, run.line = cron_origin()
    run.scheduled = minute_of(run.started)
    describe_process(run)
    describe_restrictions(run, account.user)
    is_late = 0 < run.cron_started < run.scheduled
    if note:
        run.launch, run.scheduled, run.line = note.tag, note.minute, note.line
        run.forced = note.forced
    elif is_late and not is_called_again(run, account.spool.under(run.host)):
        run.scheduled = minute_of(run.cron_started)
    run.scheduled_text = iso_time(run.scheduled)
    if "NOEXCUSES_EVENT" in os.environ and "--notify" not in options.given:
        run.notify = ""  # this is the notify command, which must not notify in its turn
    return run


def note_place(scheduler: SchedulerNote, account: Account) -> None:
    """Tell a scheduler's successors where to look for our run, if that is not in its own files."""
    place = (account.host, account.config.spool)
    if place != (scheduler.host, scheduler.spool()) and is_own(scheduler.path):
        try:
            SchedulerFile(scheduler.path).add_place(*place)
        except (Failure, OSError) as error:
            account.spool.console.warn(f"{explain(error)}; a restart may not find this run")


def guard_command(
    options: Options,
    account: Account,
    env: list[str],
    stdin: StdinUsers,
    scheduler: SchedulerNote | None,
) -> int:
    """Guard the command that the options name, and return the exit status."""
    note, host = LaunchNote.find(os.environ), account.host
    if note and note.host != LaunchNote.NO_HOST and "-H" not in options.given:
        host = parse_host(note.host)
    account = Account(account.user, account.config, host, account.spool.console, lenient=True)
    account.mirror_down = bool(note and note.mirror_down)
    state = StateFile(new_run(options, account, env, note))
    if scheduler:
        note_place(scheduler, account)
        state.run.scheduler = SCHEDULER_CODEC.pack(scheduler)
        separate_given(state.run)
        with in_zone(state.run.environment().get("CRON_TZ") or scheduler.zone or None):
            state.run.scheduled_text = iso_time(state.run.scheduled)
    if state.run.cron_started and not note:
        with ignoring(Failure, OSError):
            CronNote.keep(account.spool, state.run)
    owner = Owner(state, account, Signals(), has_caller=True)
    try:
        status = guard_run(owner, stdin, Handover())
    except ExitProcess as leave:
        status = leave.status
    if status >= 0:
        start_sweep(account)
    return status


def resume(text: str, console: Console) -> int:
    """Be the process that DaemonStarter.hand_over() has started, and return the exit status."""
    handover = HANDOVER_CODEC.unpack(Handover(), text)
    with ignoring(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)  # so that a nice admin doesn't limit the job
    user = find_user(owner_of(os.fstat(handover.fd)))
    has_account = user.pw_shell or user.pw_name != str(user.pw_uid)
    if not has_account and user.pw_uid != os.geteuid():
        remedy = "make one, or cancel the run with -k"
        raise Failure(f"{handover.path}: its owner, uid {user.pw_uid}, has no account; {remedy}")
    state = StateFile(Run(), handover.path)
    state.fd = handover.fd
    with acting_as(user):
        state.read(state.fd)
    if user.pw_uid != os.geteuid():  # the job's own process could no longer do it
        drop_capabilities(state.run)
    become(user, groups_of(user, without=state.run.dropped_groups))
    state.uid = user.pw_uid
    os.set_inheritable(state.fd, False)
    account = Account.of_saved_run(state, console)
    if state.run.inherits and not (state.run.given or state.run.outcome):
        raise Failure(
            f"{state.run.id} needs its scheduler's variables, and waits until that starts"
        )
    account.mirror_down = handover.mirror_down
    owner = Owner(state, account, Signals(), has_caller=False)
    if isinstance(claim := state.run, Claim):
        return owner.serve(lambda: Launch(owner, claim).resume(handover))
    return guard_run(owner, None, handover)


def read_settings(options: Options, path: str, console: Console) -> tuple[Config, Config]:
    """Return the system's settings, and those with the user's and the options on top."""
    home = os.environ.get("HOME") or effective_user().pw_dir
    system = system_config(path, home, console)
    config = personal_config(system, home, console)
    options.apply(config, console)
    return system, config


def check_not_an_option(args: Sequence[str]) -> None:
    """Refuse `noexcuses status` and the like on a terminal, which would be retried for ever."""
    word = "".join(args[:1])
    flag = {"list": "-l", "cancel": "-k", "retry": "-x"}.get(word, f"--{word}")
    is_option = flag in FLAGS and any(map(os.isatty, (0, 1, 2)))
    if is_option and not find_program(word, os.environ.get("PATH", os.defpath)):
        raise UsageError(f"there is no program {word}; did you mean: noexcuses {flag}")


def run_command(words: Sequence[str], console: Console) -> int:
    """Do what a command line asks, and return the exit status."""
    if os.environ.get(HANDOVER_VARIABLE, "").startswith("fd="):
        return resume(os.environ[HANDOVER_VARIABLE], console)
    options = Options(words)
    given = options.given
    if options.action in DOCUMENTS:
        show_document(options.action, console)
        return EXIT_FAILED if console.failed else 0
    try:
        options.check()
    except NotAProgram as error:
        line = quote_rest(Process(os.getppid()).shell_text(), error.words[0])
        shell = cron_shell()
        line = line.replace("%", "\\%") if shell and shell.session == shell.pid else line
        raise NotAProgram(error.name, error.words, line) from None
    check_not_an_option(options.args)
    if not os.path.isdir("/proc/self"):
        raise Failure("/proc is not mounted, so no job can be guarded; mount it")
    console.quiet, console.verbose = "-q" in given, "-v" in given
    host = parse_host(given["-H"]) if "-H" in given else ""
    path = given.get("-C", "")
    with ignoring(OSError):  # the current folder may be gone
        path = path and os.path.abspath(path)
    # After -U, what our callers and we ourselves show in /proc is closed to us.
    env = inherited_environment()
    stdin = None if options.action else StdinUsers()
    hide_trail()
    # cron's schedule follows the system's zone, whatever a crontab or a login sets for its jobs.
    set_zone(None)
    if "-U" in given:
        env = switch_user(user_named(given["-U"]), env)
    elif options.action not in ("", "--cron") and not os.geteuid():
        roots = Account(effective_user(), read_settings(options, path, console)[1], host)
        if found := scheduler_user(options, roots):
            env = switch_user(found[0], env, found[1])
    system, config = read_settings(options, path, console)
    trust_spool(options, config.spool)
    account = Account(effective_user(), config, host, console)
    if scheduler := find_scheduler(account, options):
        if scheduler.config and not (path or CONFIG_VARIABLE in os.environ):
            system, config = read_settings(options, scheduler.config, console)
        account = Account(account.user, config, host or scheduler.host, console)
    if stdin:  # there is no action, but a job
        return guard_command(options, account, env, stdin, scheduler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no child can be waited for
    set_zone(scheduler.zone if scheduler and scheduler.zone else None)
    admin = Admin(options, system, account, scheduler)
    if options.action not in ("--history", "--pause", "--resume"):  # they have their own rules
        admin.check_match()
    COMMANDS[options.action](admin)
    refused = options.action == "-A" and console.failed  # the mirror may not be mounted
    is_passive = options.action in ("-f", "--check", "--convert", "--status", "--metrics", "--stop")
    if not (is_passive or refused):
        account.catch_up_mirror()
    return EXIT_FAILED if console.failed else 0


def main() -> None:
    """The entry point."""
    # A closed 0, 1 or 2 must not go to one of our files. Its stand-in closes again for the job.
    for fd in (0, 1, 2):
        try:
            os.fstat(fd)
        except OSError:
            os.open(os.devnull, os.O_RDWR)
    with ignoring(OSError):  # we start copies of ourselves, from other folders
        sys.argv[0] = os.path.abspath(sys.argv[0])
    console = Console()
    try:
        status = run_command(sys.argv[1:], console)
    except ExitProcess as leave:
        status = leave.status
    except UsageError as error:
        console.error(str(error))
        with ignoring(OSError):
            write_all(2, f"{USAGE}\n".encode())
        status = EXIT_USAGE
    except (Failure, OSError, ImportError) as error:
        console.error(explain(error))
        status = EXIT_FAILED
    except KeyboardInterrupt:
        status = -signal.SIGINT
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)  # nothing is buffered, and this is quicker


MANUAL = r"""

# NAME

noexcuses - run a cronjob until it succeeds

# SYNOPSIS

    noexcuses [options] [--] cmd args...
    noexcuses action [options]

# DAILY USE

Put `noexcuses` before a command in a crontab:

    0 2 * * * /usr/local/bin/noexcuses /opt/jobs/dump > /srv/db.sql

If the command fails, noexcuses becomes a daemon and retries it every hour until it succeeds. A run
is one scheduled start of a job. An attempt is one try of that run. A run is outstanding from its
first failure until it ends. Each run is saved on disk first, so it survives a reboot. A job must
report failure by its exit status, and be safe to start again.

To guard an existing crontab:

    crontab -l > crontab.orig
    noexcuses --convert > new && crontab new && noexcuses --check

That also adds an `@reboot` line, which restarts outstanding runs and makes up the runs that cron
missed. `crontab crontab.orig` undoes it. From then on:

    noexcuses --status        How is each job doing?
    noexcuses --output ID     What did that run print?
    noexcuses -x ID           Try it again now
    noexcuses -k ID           Give it up
    noexcuses -M 1d           What has cron missed? -R starts that
    noexcuses --pause 1h      Start nothing for an hour

## States

`--status` shows one state for each line, with its reason and a command to paste. `-l -v` shows one
for each run, with its ID.

    State     Meaning                             What to do
    ok        All is well                         Nothing
    new       The line has no run yet             Nothing
    running   An attempt is in progress           Nothing
    paused    A pause is in force                 --resume ends it
    waiting,  An attempt has failed               Read --output, fix the
    failing                                       cause, and use -x
    queued    The run has no pid: it waits for    End the pause, or fix
              a pause, or its job's older runs    the older runs
    slow      An attempt has taken three times    Look at it, or use -k
              its usual time, or has outlasted
              three later starts
    stopped   The run has no daemon, as after     -x restarts it
              a reboot
    held      Starting the run might do harm      Read why. -x ID starts
                                                  it; -k ID drops it
    missed    Cron did not start a run            -R starts it
    unsure    A run is not logged, but may have   Check by hand. Start it
              happened, so nothing starts it      with --unsure -R 1d
    broken    The line or its crontab has an      --check names the error
              error, so the job never runs

The first four are healthy, except for a pause with no period that is over a day old. A line is also
`failing` if its last run expired, or if a later command, such as `&& upload`, has not run. `unsure`
clears at the line's next run.

The last ten runs show as `.` (succeeded), `x` (failed), `>` (not ended), `m` (missed), `?` (unsure)
or `-` (cancelled or skipped).

# OPTIONS

Options end at the first other word. A period is `[#d][#h][#m][#s]`, such as `1h30m`; `5min`, `1w`
and a bare number of seconds work too.

- `-h`, `--help`, `-V`, `--version`
  Show the options, or the version.
- `-m`, `-r`, `-w`
  Show this manual as text, roff or HTML.
- `-q`
  Give no warnings.
- `-v`
  Name each job that is acted on. With `-l`, show a table of all runs.
- `-C` file
  Read this instead of `/etc/noexcuses.conf`.
- `-U` user
  Become this user first; for root only. The job keeps root's environment, except `HOME`, `LOGNAME`
  and `USER`.
- `-H` host
  Act under this host name. `-H old -x all` restarts the runs of a former name.

## Controls for a job

- `-d` period
  The delay from the start of one attempt to the start of the next; 1h by default.
- `--backoff` period
  Double the delay after each failure, up to this.
- `--timeout` period
  End a longer attempt with all its descendants: TERM, and KILL after 10 seconds. It has then
  failed.
- `--expire` period
  Give the run up this long after its scheduled time, and mail its owner. Even a late run gets one
  attempt, unless it would have to wait.
- `--attempts` number
  Do the same after so many failed attempts. One that a shutdown ends counts too.
- `--ok` codes
  Exit statuses that count as success besides 0, such as `--ok 23,24`.
- `--jitter` period
  Wait a random time, up to this, before each attempt.
- `--silent`
  Show or mail output only if the attempt fails. Redirected output is unaffected.
- `--latest`
  Let a new run of this command in this directory replace the older ones. It waits for an attempt in
  progress. `-R` makes up only the newest run. This suits a poller or a mirror. Without it every run
  is kept.
- `--lock` name
  This user's attempts under this name go one at a time, in order of arrival. A retry delay holds no
  lock.
- `--flock` file
  Lock this file during each attempt, as flock(1) does.
- `--skip-if-busy`
  If the first attempt would have to wait for its lock, log a skip and exit 0. Retries and made-up
  runs wait. With `--flock`, an `&&` after the job doesn't run then.
- `--notify` command
  Run this shell command after each attempt and each other ending, for at most 30 seconds. See
  ENVIRONMENT.
- `--once`, `--once=`name
  Succeed on just one host. See SEVERAL HOSTS.

## Actions

A user acts on their own jobs, and root on everyone's. A run's id can stand for a pid.

- `--status` [period]
  Show each guarded line's state over its last ten runs, or this period. Exit 1 unless all are
  healthy. `NO_COLOR` turns colour off.
- `--metrics` [period]
  Print the same for Prometheus. See MONITORING.
- `-l`
  List the outstanding, stopped and held runs. When all is well it prints nothing.
- `-p`
  Run ps(1) on their daemons, with whole commands. A plain ps shows no arguments.
- `-x` pid...|all
  Try now, and restart the daemon if it is gone. `all` leaves held runs alone.
- `-k` pid...|all, `-c` pid...|all
  Cancel, and end any attempt: TERM, and KILL after 5 seconds. `all` spares healthy first attempts.
- `--pause` [period], `--skip`
  Start no attempt of a guarded job until the period ends, also across reboots. Attempts in progress
  finish, and are listed. `-x ID` still tries a run. A run that comes due is queued, and its caller
  gets 75. With `--skip` it is logged as skipped, and no `&&` after it runs. Made-up runs always
  wait. `--match` goes by the job, without its redirections, and a second pause with the same match
  replaces the first. The line's shell still empties a `>` file that is outside the quotes.
- `--resume`
  End your pauses, or the one with this `--match`. The queued runs start at once, each job's oldest
  first. A user can't end root's pause.
- `--stop`
  End the daemons and attempts, as for a shutdown: TERM, and KILL after 10 seconds. Their runs stay
  saved until `-x`.
- `-M` period, `-R` period
  Print, or start, the runs that cron missed. See MISSED RUNS.
- `-D`
  With `-M` or `-R`, first print the evidence.
- `--unsure`
  With `-M` or `-R`, include the unsure runs.
- `--match` text
  Act only on commands that contain this text.
- `--run` text
  Run the one crontab line that contains this text, in the foreground, as cron would.
- `--at` time
  With `--run`, run it for a past scheduled time, as in `--at '2026-12-29 06:00'`. The job sees that
  time, and the run is filed under it, even if it has succeeded before. A line whose `$(date)` would
  be today's is refused.
- `--history` period
  Show each run with its outcome.
- `--output` id|pid
  Print a run's kept output, and the last 4 KiB of stderr from its last failed attempt.
- `--convert` [file]
  Print your crontab, or this file (`-` is stdin), with each job guarded.
- `--check` [file]
  Show each guarded line's next runs, then advice, then problems. A problem makes it exit 1.
- `--system`
  With `--convert` or `--check`: the file has a user column, as in `/etc/cron.d`.
- `--json`
  Print JSON; for `-l`, `-M`, `--status`, `--history`, `--check` and `--cron`.
- `--cron` file, `--grace` period, `--trust-spool`
  Run this crontab in place of cron. See CONTAINERS.
- `-A` host, `-f`, `-F`
  Adopt a host's runs, or forget the adopted ones. See SEVERAL HOSTS.

# THE FORMS OF A LINE

noexcuses understands these forms, and combinations of them. W stands for noexcuses.

    Form   Example                        What happens
    Job    W job >> log 2>&1              It is retried, with its
           W MODE=prod job                redirections and variables
    Text   W 'cd x && dump | gzip > f'    It is one job, and a retry
                                          begins at its start
    Head   test -e on && cd x && W job    A test that says no skips the
                                          run. If a preparation fails,
                                          the run is still owed
    Tail   W dump | gzip > f && ping      The rest runs once, after the
                                          retry succeeds
    List   cd /srv; W a; W b              After a crash, -R goes on after
           W a && W b                     the last job that was reached

Quoted text runs under `$SHELL`, or `/bin/sh`. Any failed stage fails a pipeline, unless the text
pipes into grep, head, or a sed or awk that quits early, or out of yes.

In a head, the preparations are `cd`, assignments, `export`, `umask`, `ulimit`, `mkdir -p`, `touch`,
`sleep` and sourced files. Any other command before `&&` or `||` is a test, and so is an `if` round
a single job.

A tail is the rest of the pipeline and of the `&&` chain; `|| exit` and `set -e` count as `&&`. If
the first attempt fails, the `&&` waits, also after a pipeline. If the tail fails after a retry,
that is logged and mailed, and the job is not repeated. If the first attempt succeeds, noexcuses
doesn't watch the tail.

For anything else, quote the whole command. That means a group or a loop round noexcuses, a program
such as nice before it when `|` or `&&` follows, a test between two of them, `trap`, `eval`, or an
unexported variable in the rest of the line. Each job in such a line is still retried, and a wholly
missed run is made up. But a start that was cut off is unsure, and steps that a retry left undone
are only reported. `--check` names these lines.

A command after `;` or `||` doesn't wait for the job's retry. A shell word such as `cd` can't be the
job itself: write `noexcuses 'cd /srv && job'`. After `-U`, the rest of the line runs as that user
too.

A line counts as guarded if it calls noexcuses directly or in `sh -c`, or through nice, ionice, env,
flock, timeout, time, nohup, setsid, stdbuf, taskset, chrt, xargs, chronic, cronic, run-one,
nocache, eatmydata, systemd-cat, sudo, su, runuser, setpriv, gosu, su-exec, python or perl. The
`run` of uv, poetry, pipenv and pdm counts too. A call inside a script is retried, but never made
up.

## Converting

`--convert` installs nothing. It quotes work that has a `cd`, a pipeline or a redirection into a
file. Tests stay outside, and so do final reports, such as a ping to a monitor. A `date` is made to
tell the run's time, so a late run still writes its own night's file. A line that can't be guarded
safely stays as it is, with the reason on stderr.

    cd /srv && dump | gzip > db.gz
    noexcuses 'cd /srv && dump | gzip > db.gz'

    flock -n lock sync && curl -fsS https://example.org/ping
    noexcuses --flock lock --skip-if-busy sync && curl -fsS https://example.org/ping

As under cron, `>` empties the last good file before the job runs. For a backup with a fixed name,
write `noexcuses --latest 'dump > new && mv new db.sql'`.

# RETRIES

After a failure the caller gets exit status 75 at once, so cron doesn't wait. An attempt fails if it
exits non-zero, is killed, or can't start. In scripts, use `set -e -o pipefail` and `curl --fail`.

A retry has the same arguments, environment, directory, umask, niceness and resource limits, also
after a reboot. After `cd current` it follows that symlink anew. Groups and capabilities that were
dropped stay dropped. A chroot or cgroup lasts only if it comes after noexcuses in the command.

## Input

A retry gets the same stdin. A file is read again. A pipe, a here-document or cron's `%` text is
saved. A terminal becomes `/dev/null`. If only part of the input could be saved, the run is held.

## Output

- `>> file`
  A retry appends to that path.
- `> file`
  A retry writes to the spool, and on success replaces the file's contents. If something has touched
  the file since, such as the next night's run, the file is left alone. The output is then kept, and
  an `&&` after it is reported and not run.
- No redirection
  A successful retry's output is kept, and its first 1 MiB is mailed as by cron. `MAILTO`,
  `MAILFROM`, `CONTENT_TYPE` and `CONTENT_TRANSFER_ENCODING` apply, and `--silent` stops it. Output
  for a file or a pipe is never mailed; the mail says where it is kept.

Of a failed retry's output, the first and last 32 KiB are kept. An attempt that would fill the spool
is ended, and has failed. Before it records a success, noexcuses syncs the redirected files. It
waits at most a minute for that. A job must sync the files that it opens itself.

A retry that opens a `>` file takes turns with the job's other attempts. If a newer run has already
written that file, the retry's output stays in the spool, for `--output`. But quoted text that reads
the file again, as `'dump > f && upload f'` does, always overwrites it. Two runs that overlap share
the file, as they do under cron. Quoting the whole command avoids that.

## Signals

Ctrl-C at the first attempt cancels the run. SIGTERM goes to the job and its descendants, and the
run stays saved unless the job then exits 0. SIGHUP to a daemon means try now. QUIT, USR1 and USR2
go to the attempt. A daemon that is ended comes back with its user's next guarded job. Under
`--cron`, one that gets SIGTERM comes back at the next start.

## Long outages

The first five outstanding runs of a job have a daemon each. Further runs are queued, and share a
sixth. After each delay it tries the oldest and two others. Once any run succeeds, it goes through
them all, oldest first. A hung attempt holds them up, so give such a job `--timeout`. Runs that pile
up behind a lock are queued too. When many runs end in a row, they share one mail.

If the spool is full, a job still runs and is retried, and is saved when there is room. A run with a
lock waits for room. A daemon whose state file is deleted saves it again. Queued runs that are
deleted are lost, and a mail says how many.

# AT BOOT

Daemons end with the machine. This line restarts their runs and makes up missed ones, and is safe to
repeat:

    @reboot /usr/local/bin/noexcuses -q -x all; /usr/local/bin/noexcuses -R 1d

Give `-R` a period longer than your longest outage. As root, the line serves every user. A spool
that only a job's `-C` names needs its own `-x all`. If three attempts in a row end with the
machine, the run is held.

The script `noexcuses.init` does the same for an init system. It takes `start`, `restart`, `stop`,
`recover` and `status`. It reads `/etc/default/noexcuses.init`, or else `/etc/default/noexcuses`,
and by default does nothing. In this order, `relocated=yes` runs `-f`, `cancel=yes` runs `-k all`,
`restart=yes` runs `-x all`, and `recover=yes` runs `-R` for `period=1h`. `noexcuses=` names the
program. At a shutdown, `stop` runs `--stop`, so that an NFS spool can be unmounted; at other times
it does nothing. `recover` runs only `-R`.

For systemd, put these three into `/etc/systemd/system`, and enable the first and the last. The
timer recovers again whenever the clock is set, as when NTP corrects a board that has booted hours
behind. The `-` in `ExecStart` keeps the unit active after a failed step, so that `stop` still runs.

    # noexcuses.service
    [Unit]
    Description=Restart and recover guarded cronjobs
    Wants=network-online.target
    After=network-online.target remote-fs.target time-sync.target
    After=cron.service
    [Service]
    Type=oneshot
    RemainAfterExit=yes
    KillMode=process
    ExecStart=-/usr/local/sbin/noexcuses.init start
    ExecStop=/usr/local/sbin/noexcuses.init stop
    [Install]
    WantedBy=multi-user.target

    # noexcuses-recover.service
    [Unit]
    Description=Recover guarded cronjobs after a step of the clock
    After=noexcuses.service
    [Service]
    Type=oneshot
    KillMode=process
    ExecStart=/usr/local/sbin/noexcuses.init recover

    # noexcuses-recover.timer
    [Timer]
    OnClockChange=yes
    [Install]
    WantedBy=timers.target

# MISSED RUNS

`-M` compares the crontabs with the log, and prints the runs that are missing. It executes nothing.

    2027-01-04 02:00:00 host cron1 user dba cmd noexcuses /opt/jobs/dump

`-R` starts each of those lines as cron would, with `NOEXCUSES_SCHEDULED` set to the missed time.
Runs of one line go oldest first. `-R` doesn't wait for them, and never starts one twice. Through
`env -i`, sudo or `su -`, the job sees the present time. Running the job by hand counts for its
latest missed run.

A run is missed only on proof:

- It was owed.
  The crontab has not changed since. A later edit is fine if the line's last runs fit its present
  schedule.
- It would have been logged.
  The log has an earlier run of the line. Or the line is new, and the host was down.

Any other run is unsure, as when part of the log is lost, the clock was wrong, or the time zone has
changed. A line that has never run is new since its crontab's last change; only `--unsure` looks
further back. If a line has a test and the host was up, the test has said no, and nothing is owed.
With a preparation in that line too, the run is unsure. A line whose test uses a command
substitution can't be judged. Jobs of at(1) and anacron(8) are never made up.

Root reads all crontabs, and a user their own lines. A file that cron ignores is ignored here too. A
crontab's modification time tells when it changed, so don't install one with `cp -p`. The time zone
is the system's.

## Other crons

noexcuses follows the running cron, or else the installed one. `--check` names it.

                     Debian's cron    cronie            BusyBox's crond
    A bad line       stops its file   is dropped        may be misread
    % in a command   starts stdin     starts stdin      is plain
    # in a command   is the shell's   is the shell's    cuts the line
    Variables        any              any               only SHELL, MAILTO
    From the daemon  PATH, with -P    LANG; PATH (-P)   all variables
    Day */2          odd days         odd days          even days
    Weekday 7        Sunday           Sunday            every day
    Clocks change    runs once        runs once         is lost or repeated
    Still running    starts another   starts another    skips the run
    /etc/cron.d      no dotted names  dotted names too  is not read

cronie's `CRON_TZ` and `RANDOM_DELAY` are followed; `~` and reversed ranges can't be judged. Under
BusyBox or `-P`, runs are unsure until cron has started one guarded line, which notes the daemon's
variables. BusyBox doesn't pass `MAILTO` on, so also set it before noexcuses.

# CONTAINERS

    noexcuses --cron /app/crontab

This runs a crontab in the foreground, as pid 1 if need be. Mount a volume at `/var/noexcuses`, and
keep the uid and the file's path across deploys. No account or lasting host name is needed.

    0 2 * * *  noexcuses /app/dump
    @every 30s noexcuses --latest /app/poll
    @hourly    /app/tidy

Lines run in the scheduler's directory, with its environment and the file's variables. Only those
with noexcuses are guarded. `CRON_TZ`, or else `TZ`, sets the zone. `@reboot` lines run afresh at
each start. Nothing is mailed: all output goes to stdout and stderr, with a line for each event.

The file is read again before each start and on SIGHUP. A bad file is an error at the start; later,
the old lines stay in force. `noexcuses --cron FILE --check` finds that out before a deploy.

                         supercronic        noexcuses
    Seconds, years, 5#2  accepted           an error; write @every 10s
    L, W, ?, 0/5         accepted           an error; write */5 or a list
    fri-sun, 22-2        wrap round         an error; write a list
    %                    is plain           an error; write \%
    0 2 */2 * mon        either day field   both day fields
    CRON_TZ              the whole file     the lines below it
    Overlapping runs     skipped            started

In the container, `--status` and the other actions need no options, as root or as its user.
Elsewhere, or with several schedulers, add `--cron FILE`. Schedulers of a fleet that share a volume
each need an `-H`.

## Stops and deploys

On SIGTERM, SIGINT or SIGQUIT, or SIGWINCH without a terminal, the scheduler starts nothing more.
Jobs get 5 seconds to finish, or `--grace`, and then TERM. It waits for them, and exits 0. A second
signal kills them. A line whose job is cut short goes no further until the restart, and unguarded
steps after a `;` are dropped.

At its start the scheduler restarts the outstanding runs, and makes up those of its downtime. It
looks back as far as `-R` period says, and at most 100,000 runs. By default that is 7 days, and each
line's newest run however old. Editing a line's schedule or job forfeits its missed runs; its failed
runs are still retried. A retry gets the present environment, with its own line's variables on top.
What the line's shell has expanded, as in `noexcuses job $TOKEN`, is saved and logged as it was;
quote the job to avoid that. If a preparation fails, the line is tried again, with pauses that grow
from `mindelay` to `delay`; its later runs wait. After the clock goes back, the scheduler waits for
it.

A run that can't be made up safely is held, with its reason. That happens to other forms of line, to
a late run whose test uses a command substitution, after a change of zone, and when noexcuses comes
after sudo. To drop root, write `noexcuses gosu app job`.

A second scheduler for the same file and spool waits for the first, if the volume's locks reach
both; under gVisor they don't. A volume that forces an owner or a mode on files, as Azure Files and
EFS access points do, is refused. `--trust-spool` accepts it; then whoever can write there can run
commands as the scheduler's user.

# SEVERAL HOSTS

## A standby

With `mirror` set, state files, saved input and log lines are also written there. A mirror that
fails or hangs gives a warning, delays a job by at most 5 seconds, and is caught up later by at most
50,000 lines. When cron1 is down, run this on cron2, which has the same crontabs:

    noexcuses -A cron1; noexcuses -x all; noexcuses -H cron1 -R 1h

When cron1 is back, run this there:

    noexcuses -f; noexcuses -x all; noexcuses -R 1h

Each run succeeds once. But the mirror is a copy, not a lock: adopt only from a host that is down.

## One crontab on many hosts

Install the extra `redis` or `consul`, set `fleet`, and give every host the same line:

    0 2 * * * /usr/local/bin/noexcuses --once /opt/jobs/invoice

One host runs the job, and the `&&` after it. The others exit 75 and stand by. If that host dies or
the job fails there, another takes over. A host that can't reach the store waits for it, and ends
its attempt before `lease` runs out. A run can succeed twice only if its host is cut off as it
succeeds, is frozen, or the store loses writes.

A run is known by its user, arguments, directory and minute. If the arguments have expansions, name
it: `--once=invoice`. `--lock` then holds across the fleet. `-k ID` cancels on all hosts, and `-k
all` only here. The store keeps finished runs for 7 days and abandoned ones for 30; an older missed
run is held.

Redis needs `appendonly yes`, `appendfsync always` and no eviction, and must not be a cluster;
`--check` tests that. Write special characters in a password as `%XX`, and keep the file private:

    fleet = rediss://:password@db:6379/0?ssl_ca_certs=/etc/ssl/db-ca.pem
    fleet = consuls://:token@consul.example.org:8501?dc=west

Consul also takes `CONSUL_HTTP_TOKEN`, `CONSUL_CACERT`, `SSL_CERT_FILE` and `SSL_CERT_DIR` from the
crontab.

# MONITORING

The simplest check is the exit status of `--status`, which fails for a hung job too. `--metrics` has
these gauges, each with `noexcuses_` in front: `healthy`, `last_success_timestamp_seconds`,
`next_run_timestamp_seconds`, `last_duration_seconds`, `outstanding_runs`, `missed_runs`,
`unsure_runs`, `paused`, and `errors`, which counts what couldn't be read. The labels are `user`,
`program`, `schedule`, and `line`, a hash of the command. For node_exporter:

    PROM=/var/lib/prometheus/node-exporter/noexcuses.prom
    * * * * * /usr/local/bin/noexcuses -q --metrics > $PROM.new && mv $PROM.new $PROM

    groups:
      - name: noexcuses
        rules:
          - alert: CronjobUnhealthy
            expr: noexcuses_healthy == 0 or noexcuses_errors > 0
              or time() - node_textfile_mtime_seconds{file=~".*noexcuses.prom"} > 600
            for: 30m

To ping Healthchecks with each result, put this into `~/.noexcusesrc`:

    notify = curl -fsS "https://hc-ping.com/UUID/$NOEXCUSES_STATUS"

To send an alert at the third failure:

    ALERT=test $NOEXCUSES_EVENT$NOEXCUSES_ATTEMPT != failed3 || /opt/jobs/page
    0 2 * * * noexcuses --notify "$ALERT" /opt/jobs/dump

# EXAMPLES

## A small server whose jobs must never run together

    0 3 * * *   noexcuses --lock cron /opt/jobs/backup
    0 3 * * *   noexcuses --lock cron /opt/jobs/reindex
    */5 * * * * noexcuses --lock cron --skip-if-busy /opt/jobs/poll

## Different commands on different weekdays

    0 23 * * 1-6     noexcuses --expire 2h /opt/jobs/start
    0 1  * * *       noexcuses /opt/jobs/stop
    0 12 * * 3       noexcuses /opt/jobs/load full
    0 12 * * 0-2,4-6 noexcuses /opt/jobs/load partial

## A nightly dump named after its night

    DUMP=/opt/jobs/dump
    0 2 * * * noexcuses '$DUMP > db-$(date -d @$NOEXCUSES_EPOCH +\%F).sql'

# CONFIGURATION

noexcuses reads `/etc/noexcuses.conf` (or else `/usr/local/etc/noexcuses.conf`), then
`~/.noexcusesrc`, then the command line. Lines are `name = value`, and `#` starts a comment. An
empty value means the default. A bad line gives a warning, and never stops the job. Directories are
absolute, or begin with `~/`.

- `delay = 1h`, `mindelay = 1m`
  As `-d`; and the least pause between attempts.
- `stagger = 1s`
  The pause between the jobs that `-x` or `-R` starts.
- `spool = /var/noexcuses`
  Where runs and logs are kept: made by root with mode 1777, or private. Failing that, `/var/tmp`.
- `host`
  As `-H`. Set it where the host name may change.
- `mirror`
  A second copy of the spool. On NFS it needs `no_root_squash`.
- `keep = 30d`
  How long the output of finished runs is kept.
- `rotate = yes`
  Pack the log as it grows, and remove the packed files after 400 days.
- `syslog = no`
  Send syslog each failure, and each ending but a first attempt's success, without arguments. The
  facility is cron. A message is dropped if `/dev/log` is missing or full.
- `cron`
  `debian`, `cronie` or `busybox`, if detection won't do.
- `cronpath`
  The directory of users' crontabs. If cron doesn't read it, runs from before the log began count as
  missed.
- `syscron = /etc/crontab /etc/cron.d`
  The crontabs with a user column. Empty means none.
- `path = /usr/bin:/bin`, `supath = /usr/bin:/bin`
  `PATH` for users and for root, when `-R` or `-x` starts a job that has none.
- `psfp = ps -fp`
  The command for `-p`; also called `psfull`. `pslp` and `pslong` are ignored.
- `timeout`, `backoff`, `expire`, `attempts`, `ok`, `jitter`, `silent`, `lock`, `notify`, `grace`
  As the options.
- `fleet`, `fleetprefix = noexcuses/`, `lease = 60s`
  The store for `--once`; the start of its keys; and how long a silent host keeps a run.

# ENVIRONMENT

A job gets:

- `NOEXCUSES_SCHEDULED`, `NOEXCUSES_EPOCH`
  The run's scheduled time, in ISO 8601 and in seconds since 1970. It is the same at every attempt.
- `NOEXCUSES_ATTEMPT`
  The attempt's number, from 1.

The notify command also gets:

- `NOEXCUSES_EVENT`
  `succeeded`, `failed`, `expired`, `cancelled`, `skipped` or `superseded`.
- `NOEXCUSES_ID`, `NOEXCUSES_COMMAND`, `NOEXCUSES_ERROR`
  The run's id, its command, and the end of the last failed attempt's stderr.
- `NOEXCUSES_STATUS`
  0 for a success. Otherwise the exit status, 128 plus a signal's number, 127 if the job couldn't
  start, or 1.

Other variables that begin with `NOEXCUSES_` are for its own use; leave them as they are.

# FILES

These are in the spool, with mode 0600. A file that is damaged, is a link, or has the wrong owner is
reported and left alone.

- `noexcuses.HOST.state.ID`
  A run that has not ended.
- `noexcuses.HOST.ROLE.ID.*`
  Its `stdin`, and its kept `output`, `errors`, `rest` (of the line) or `diverted` output. A `lock`
  or `draft` is temporary.
- `noexcuses.HOST.USER.log`
  A line for each attempt and ending; in `.log.spare-*` if that name is taken.
- `.noexcuses.HOST.USER/`, `.noexcuses.--cron.USER/`
  Indexes and notes; and each scheduler's record. `.noexcuses-cron.*.lock`, which anyone can open,
  keeps a second scheduler waiting.
- `.noexcuses-pause.UID`
  A user's pauses. Anyone can read root's.

A log line looks like this, on one line:

    2027-01-04 02:00:01 host=cron1 user=dba config=/etc/noexcuses.conf
    delay=1h cmd=<</opt/jobs/dump>> <<two words>> rc=768
    logtime=2027-01-04 02:00:09 # id=aB3xYz started=... event=failed

`rc` is the raw wait status, or -1. `started`, `scheduled` and `written` are seconds since 1970.
`attempt`, `reason`, `output` and `interrupted` appear where they apply. Unprintable bytes are
written as `\xNN`. Besides the notify events there are `elsewhere` (another host finished it),
`adopted`, `forgotten`, `takeover`, `undelivered` (a mail, notify command, later step or file
failed), `crashed` (a fault in noexcuses), `paused`, `resumed`, and for `-R`, `recovered`,
`unreached` and `closed`.

noexcuses rotates a log at 8 MiB, into `.log.TIME-ID`, and packs that with xz some hours later. Logs
may also be rotated by others within the spool, and packed with gzip, bzip2 or xz. Keep each job's
last run, and as much as `-R` looks back. For logrotate:

    /var/noexcuses/noexcuses.*.log {
        su root root
        monthly
        rotate 14
        nocreate
        missingok
        compress
        delaycompress
    }

# JSON

Times are ISO 8601, lengths of time are seconds, and what doesn't apply is null.

- `-l`
  `id`, `pid`, `user`, `host`, `state`, `outstanding`, `scheduled`, `age`, `attempts`,
  `last_result`, `next_attempt`, `holder`, `config`, `delay`, `options`, `command`.
- `-M`
  `scheduled`, `host`, `user`, `command`, `where`; and if they apply, `unsure` and `remainder`.
- `--status`
  `state`, `healthy`, `where`, `user`, `schedule`, `command`, `last_runs`, `last_success`,
  `usual_time`, `next`, `outstanding`, `missed`, `unsure`, `error`, `reason`, `remedy`.
- `--history`
  `id`, `scheduled`, `started`, `user`, `outcome`, `attempts`, `time_to_success`, `command`.
- `--check`
  `where`, `user`, `command`, `next`, `problems`, `advice`. General findings have a null `where`.
- `--cron`
  One object a line: `time`, `event`, `line`, `program`, `id`, `scheduled`, `attempt`, `status`,
  `duration`, `message`. Further events are `started`, `retrying`, `ended` (the line failed outside
  its job) and `notice`. On a pipe, a newline comes before each object, in case a job has left a
  line unfinished.

# EXIT STATUS

- 0
  Success; or the run was skipped, superseded, or done by another host.
- 75
  The run has not succeeded here yet, so the `&&` after it must not run.
- 1
  An action failed or found a fault; or the run was cancelled or expired.
- 2
  The command line is wrong. The job was not run.

# LIMITS

Two attempts of one run never overlap. A success is repeated only if the machine or noexcuses dies
before it is recorded.

A period may reach back 400 days, and hold 200,000 runs of one user. Saved input is limited to 1
GiB, a state file to 16 MiB, and a configuration file or crontab to 4 MiB. A crontab may have 5000
guarded lines and 1000 variables.

noexcuses needs Linux with `/proc`. Under `hidepid` it can't end a set-uid job. Descriptors above 2
reach only the first attempt. A job's stderr may be a pipe of ours. SIGPIPE and SIGXFSZ start at
their defaults. `-R` doesn't apply PAM's limits. A `PYTHONHOME` in a crontab can stop noexcuses;
write `noexcuses env PYTHONHOME=... job`.

# THE PERL ORIGINAL

This is a clone of raf's Perl noexcuses, and reads the logs and saved jobs of its versions 0.2 and
1.0, also in `/var/run/noexcuses`. To replace it, end its daemons with SIGKILL and run `-x all`.

It differs on purpose. The original exits 0 after a failed first attempt, and retries in `/` with no
input or output. It reads no system crontabs, prefers `/usr/local/etc/noexcuses.conf`, and lets
`delay` win over `-d`.

# SEE ALSO

cron(8), crontab(5), anacron(8), flock(1), systemd.timer(5)
"""

if __name__ == "__main__":
    main()
