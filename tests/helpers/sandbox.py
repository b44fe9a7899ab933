"""Private machines for the tests: their own /etc, /var, host names, users and processes.

The test process moves into a mount namespace of its own, so nothing here can reach a real crontab,
spool or configuration. It adopts every daemon, so it can see and end exactly what it has started.
"""

import ctypes
import fcntl
import json
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from os.path import samestat
from pathlib import Path

import psutil

import noexcuses

REPO = Path(__file__).resolve().parents[2]
DATA = REPO / "tests" / "data"
CRONS = REPO / ".tools" / "crons"  # .ci/build-crons makes them
NX = str(Path(sys.executable).with_name("noexcuses"))
USERS = {"dba": 61001, "eve": 61002}
EXTRA_GROUP = 61010  # dba's
DEADLINE = int(os.environ.get("TEST_DEADLINE", "60"))
IS_WHOLE = bool(os.environ.get("TEST_WHOLE"))  # every crash point, combination and full size
SEED = int(os.environ.get("TEST_SEED", "1"))
CRASHED = re.compile(r" event=crashed\b")

LIBC = ctypes.CDLL(None, use_errno=True)
NEW_MOUNTS, NEW_HOSTNAME, NEW_USERS = 0x20000, 0x4000000, 0x10000000
BIND, RECURSIVE, PRIVATE, REMOUNT, READ_ONLY = 0x1000, 0x4000, 0x40000, 32, 1


def call(name, *args):
    args = [os.fsencode(arg) if isinstance(arg, (str, Path)) else arg for arg in args]
    if getattr(LIBC, name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}{args}: {os.strerror(ctypes.get_errno())}")


def is_real_root():
    """Tell whether other users can be had, which a user namespace with one id doesn't allow."""
    return os.geteuid() == 0 and int(Path("/proc/self/uid_map").read_text().split()[2]) > 1


def enter_user_namespace():
    """Become root of a namespace, if we aren't root. This must come before any thread."""
    uid, gid = os.geteuid(), os.getegid()
    if uid:
        call("unshare", NEW_USERS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")


def enter_mount_namespace():
    call("unshare", NEW_MOUNTS | NEW_HOSTNAME)
    call("mount", "none", "/", None, RECURSIVE | PRIVATE, None)
    call("prctl", 36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:  # as under nohup; children would inherit it
            signal.signal(number, lambda *_: None)


def until(condition, what="", timeout=DEADLINE):
    """Wait for a condition, and give its value. A look that takes long is made less often."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < deadline, f"timed out waiting for {what or 'a condition'}"
        time.sleep(min(0.02 + 3 * (now - began), 1))


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until_at_rest(pid):
    """Wait until a process has done what it can for now: it waits for something, or has ended."""

    def is_at_rest():
        try:
            return psutil.Process(pid).status() in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True

    until(is_at_rest, f"{pid} to come to rest")


def is_idle(cron):
    """Tell whether a cron's jobs have ended. BusyBox takes 10 s to reap them."""
    return not any(alive(child.pid) for child in psutil.Process(cron.pid).children())


def kill(pid, number=signal.SIGKILL):
    """End a process. A helper that it has only just forked must let go of its locks too."""

    def is_starting(child):
        with suppress(psutil.NoSuchProcess):
            return child.name() == "noexcuses" and child.status() == psutil.STATUS_RUNNING
        return False

    children = psutil.Process(pid).children()
    os.kill(pid, number)
    until(lambda: not alive(pid) and not any(map(is_starting, children)), f"the end of {pid}")


def until_unlocked(path):
    def take():
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    with path.open() as file:
        until(take, f"the lock on {path}")


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def tail(path, size=2**22):
    """Give the last lines of a file that may be huge, or no text at all."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size).decode(errors="replace").split("\n")


def reserve_port():
    """Give a port on which nothing listens, and which no one else will be given.

    Its socket stays bound until the tests end, so the kernel passes over it when it picks a port.
    A server can still listen there, and again after a restart, as all ours set SO_REUSEADDR.
    """
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port = holder.getsockname()[1]
    holder.detach()
    return port


def minute_ago(minutes):
    return (int(time.time()) // 60 - minutes) * 60


def schedule(instant):
    """Give the fields of a line that fires at this minute, once a year."""
    t = time.gmtime(instant)
    return f"{t.tm_min} {t.tm_hour} {t.tm_mday} {t.tm_mon} *"


def stamp(instant):
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(instant))


def iso(instant):
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(instant))


def fake_clock(setting):
    """Give the variables under which a program sees another wall clock."""
    library = next(Path("/usr/lib").glob("**/faketime/libfaketime.so.1"))
    return {
        "LD_PRELOAD": str(library),
        "FAKETIME": setting,
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "NO_FAKE_STAT": "1",
    }


class Job:
    """A script that fails until it is allowed to succeed, and records all that happens to it."""

    def __init__(self, box, name, body="", allowed=False):
        self.dir = box.folder(name + ".d")
        self.path = box.script(
            name,
            f"""cd {self.dir}; umask 0
exec 9>>lock; flock -n 9 || echo overlap >>overlaps
echo "${{NOEXCUSES_ATTEMPT:-0}} ${{NOEXCUSES_SCHEDULED:-none}} $(uname -n) $$ $*" >>starts
{body}
test -e allowed || exit 3
echo "$NOEXCUSES_SCHEDULED $(uname -n) $*" >>successes
""",
        )
        if allowed:
            self.allow()

    def __str__(self):
        return self.path

    def allow(self):
        (self.dir / "allowed").touch()

    def release(self):
        """End the wait of a job whose body is HOLD."""
        (self.dir / "released").touch()

    starts = property(lambda self: lines(self.dir / "starts"))
    successes = property(lambda self: lines(self.dir / "successes"))
    overlaps = property(lambda self: lines(self.dir / "overlaps"))

    def started(self, count=1):
        """Wait for an attempt, and give its pid."""
        until(lambda: len(self.starts) >= count, f"attempt {count}")
        return int(self.starts[count - 1].split()[3])


HOLD = "until test -e released; do sleep 0.1 9>&-; done"


class Host:
    """A host name with a /var and a configuration of its own.

    Its crontabs are copies in a `cronpath`, where a run is missed if nothing was logged before it.
    After `use_system_crontabs` or `cron` they are in cron's own folder, where that takes proof.
    """

    COPIES = "cronpath = /var/copies\n"

    def __init__(self, box, name):
        self.box, self.name = box, name
        self.var = box.folder(f"{name}.var", 0o755)
        self.spool, self.tmp = self.var / "noexcuses", self.var / "tmp"
        self.crontabs = self.copies = self.var / "copies"
        self.system_crontabs = self.var / "spool/cron/crontabs"
        modes = {self.spool: 0o1777, self.tmp: 0o1777, self.system_crontabs: 0o1730}
        for folder, mode in (*modes.items(), (self.copies, 0o755)):
            folder.mkdir(parents=True)
            folder.chmod(mode)
        (self.var / "run").mkdir()
        self.cron_name, self.cron_options = "debian", []
        self.conf, self.boot_id = box.dir / f"{name}.conf", box.dir / f"{name}.boot"
        self.conf.write_text("mindelay = 0\nstagger = 0\n")
        self.boot_id.write_text(os.urandom(16).hex())

    def configure(self, **settings):
        with self.conf.open("a") as file:
            file.writelines(f"{name} = {value}\n" for name, value in settings.items())

    def enter(self):
        """Move the calling thread onto this host."""
        call("unshare", NEW_MOUNTS | NEW_HOSTNAME)
        call("mount", self.var, "/var", None, BIND | RECURSIVE, None)
        call("mount", self.boot_id, "/proc/sys/kernel/random/boot_id", None, BIND, None)
        call("mount", self.conf, "/etc/noexcuses.conf", None, BIND, None)
        socket.sethostname(self.name)

    def start(self, *command, user="root", env=(), before=None, **options):
        """Start a command on this host.

        A thread enters the host for it. Doing so in the child would take a fork of this large
        process, which costs as much as a start of Python.
        """
        words = [word if isinstance(word, bytes) else str(word) for word in command]
        options = {"stdin": subprocess.DEVNULL, "cwd": self.box.home(user), **options}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        options = {"encoding": "utf-8", "errors": "surrogateescape", **options}
        options |= {"env": self.box.env(user) | dict(env), "preexec_fn": before}
        if user != "root":
            uid = USERS[user]
            options |= {"user": uid, "group": uid, "extra_groups": os.getgrouplist(user, uid)}

        def enter_and_start():
            self.enter()
            return subprocess.Popen(words, **options)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_start).result()

    def run(self, *command, status=0, input=None, **options):
        """Run a command, and any sweep that it leaves, to the end. Check its exit status."""
        user = options.get("user", "root")
        earlier = self.sweep_stamps(user)
        if input is not None:
            options["stdin"] = subprocess.PIPE
        process = self.start(*command, **options)
        process.out, process.err = process.communicate(input, timeout=DEADLINE)
        for path, _ in self.sweep_stamps(user).items() - earlier.items():
            until_unlocked(path)
        assert status in (None, process.returncode), (process.returncode, process.err, process.out)
        assert "Traceback" not in (process.err or "")
        return process

    def nx(self, *args, **options):
        return self.run(NX, *args, **options)

    def sh(self, script, shell="sh", **options):
        return self.run(shell, "-c", script, **options)

    def fail(self, *args, **options):
        """Guard a job whose first attempt fails, and give the pid of its daemon once that waits."""
        before = self.states()
        self.nx(*args, status=75, **options)
        (state,) = set(self.states()).difference(before)
        pid = noexcuses.decode_run(state.read_bytes()).pid
        until_at_rest(pid)
        return pid

    def await_daemon(self):
        """Wait until the one saved run shows as waiting, and give the pid of its daemon."""
        (pid,) = until(lambda: [run["pid"] for run in self.jobs() if run["state"] == "waiting"])
        return pid

    def jobs(self, **options):
        return json.loads(self.nx("-l", "-v", "--json", status=None, **options).out)

    def missed(self, period="1h", *args, **options):
        return self.nx(*args, "-M", period, **options).out.splitlines()

    def unaccounted(self, period="1h", *args, **options):
        """List the unsure runs too. Only this shows that a run is known to have happened."""
        return self.missed(period, "--unsure", *args, **options)

    def spooled(self):
        """List what is in the spool, apart from the users' private folders."""
        return sorted(set(self.spool.iterdir()) - set(self.spool.glob(".noexcuses[.-]*.*")))

    def sweep_stamps(self, user="root"):
        """Give the time of a user's last sweep, by the file that it keeps locked while it runs."""
        stamps = {}
        for folder in (self.spool, self.tmp):
            path = folder / f".noexcuses.{self.name}.{user}/swept"
            with suppress(OSError):
                stamps[path] = path.stat().st_mtime_ns
        return stamps

    def make_sweep_due(self):
        """Have each user's next guarded job leave a sweep behind, as if a minute had passed."""
        for path in self.var.glob("[nt]*/.noexcuses.*/swept"):
            until_unlocked(path)
            os.utime(path, (0, 0))

    def put_off_sweep(self):
        """Keep root's jobs from leaving a sweep for a minute, so that killed runs stay dead."""
        folder = self.spool / f".noexcuses.{self.name}.root"
        folder.mkdir(0o700, exist_ok=True)
        (folder / "swept").touch(0o600)

    def states(self):
        return sorted(self.var.glob("[nt]*/noexcuses.*.state.*"))

    def log_path(self, user="root"):
        return self.spool / f"noexcuses.{self.name}.{user}.log"

    def events(self, user="root"):
        return [re.search(r" event=(\w+)$", line)[1] for line in lines(self.log_path(user))]

    def processes(self):
        """List the live processes that have this host's /var, all of which we have started."""
        found, seen, var = [], set(), self.var.stat()
        # A daemon can fork and exit between two looks, so look until there is nothing new.
        while pids := {name for name in os.listdir("/proc") if name.isdigit()} - seen:
            seen |= pids
            for pid in pids:
                with suppress(OSError, psutil.Error):
                    if samestat(os.stat(f"/proc/{pid}/root/var"), var):
                        found.append(psutil.Process(int(pid)))
        return found

    def settle(self):
        """Wait until every run has ended and nothing is left running."""
        until(lambda: not self.processes() and not self.states(), "all runs to end")

    def quiet(self):
        until(lambda: not self.processes(), "all processes to end")

    def crash(self):
        """Kill all processes as one: none may see another die."""
        while processes := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in processes:
                    with suppress(psutil.Error):
                        process.send_signal(number)

    def reboot(self):
        self.crash()
        self.boot_id.write_text(os.urandom(16).hex())

    def use_system_crontabs(self):
        """Keep the crontabs, those so far and those to come, where cron reads them."""
        if self.crontabs == self.copies:
            self.crontabs = self.system_crontabs
            for path in self.copies.iterdir():
                path.rename(self.crontabs / path.name)
            self.conf.write_text(self.conf.read_text().replace(self.COPIES, ""))

    def install_cron(self, command):
        """Replace Debian's cron, for the whole box, with a build in CRONS and its options.

        The builds are cronie, cronie-debian (with Debian's spool folder) and busybox. This must
        come before any crontab. It needs the marks `root` and `crons`.
        """
        self.cron_name, *self.cron_options = command.split()
        if self.cron_name == "debian":
            return self.use_system_crontabs()
        self.box.install_cron(CRONS / self.cron_name)
        if self.cron_name == "cronie":
            self.system_crontabs.rmdir()
            self.system_crontabs = self.system_crontabs.parent
            self.system_crontabs.chmod(0o700)
        elif "/etc/crontabs" in self.cron_options:  # as on Alpine
            self.system_crontabs.rmdir()
            self.system_crontabs.symlink_to("/etc/crontabs")
            self.system_crontabs = Path("/etc/crontabs")
            self.system_crontabs.mkdir(exist_ok=True)
        return self.use_system_crontabs()

    def crontab(self, *rows, user="root", age=500 * 86400):
        """Install a crontab that has not been changed for age seconds."""
        if self.crontabs == self.copies and "cronpath" not in self.conf.read_text():
            self.conf.write_text(self.conf.read_text() + self.COPIES)
        path = self.crontabs / user
        if self.cron_name != "busybox" and "-P" not in self.cron_options:  # else it is inherited
            rows = (f"PATH={self.box.path}", *rows)
        path.write_text("".join(f"{row}\n" for row in rows))
        path.chmod(0o600)
        os.chown(path, 0 if self.cron_name == "busybox" else USERS.get(user, 0), -1)
        os.utime(path, (time.time() - age,) * 2)
        return path

    def cron(self, instant, speed=1, output=subprocess.DEVNULL, **env):
        """Start the real cron with its clock just before instant. Its jobs see the real clock."""
        self.use_system_crontabs()
        env |= fake_clock("@" + stamp(instant - 2 * speed) + (f" x{speed}" if speed > 1 else ""))
        library, link = env["LD_PRELOAD"], self.var / "run/clock.so"
        if self.cron_name == "busybox":
            link.unlink(missing_ok=True)
            link.symlink_to(library)
            env["LD_PRELOAD"] = str(link)
        program = "/usr/sbin/cron" if self.cron_name == "debian" else "/usr/sbin/crond"
        command = (*map("=".join, env.items()), program, "-f", *self.cron_options)
        script = 'mount -t tmpfs none /run; exec env "$@"'
        daemon = self.start("sh", "-c", script, "sh", *command, stdout=output, stderr=output)
        if self.cron_name == "busybox":  # its jobs inherit LD_PRELOAD, so make that harmless
            maps = Path(f"/proc/{daemon.pid}/maps")
            until(lambda: "libfaketime" in maps.read_text(), "crond to start")
            link.unlink()
            link.symlink_to(Path(library).parent.with_name("libc.so.6"))
        return daemon


class Box:
    """One test's world."""

    def __init__(self, spared=()):
        self.spared = spared
        self.dir = Path(tempfile.mkdtemp(prefix="nx", dir="/tmp"))
        self.dir.chmod(0o755)
        self.mounts, self.hosts = [], {}
        self.expects_crash = False
        self.bin = self.folder("bin", 0o755)
        self.path = f"{self.bin}:/usr/bin:/bin"
        (self.bin / "noexcuses").symlink_to(NX)
        self.mailbox = self.folder("mail")
        sendmail = self.script("sendmail", f"cd {self.mailbox}; cat >.$$; mv .$$ $$")
        try:
            self.make_etc()
            self.mount(self.folder("shm", 0o1777), "/dev/shm", flags=BIND)  # faketime litters it
            self.open_installation()
            for path, stand_in in (("/usr/sbin/sendmail", sendmail), ("/usr/local/etc", None)):
                if os.path.exists(path):
                    self.mount(stand_in or self.folder("local-etc"), path, flags=BIND)
        except OSError:
            self.close()
            raise

    def folder(self, name, mode=0o777):
        path = self.dir / name
        path.mkdir(exist_ok=True)
        path.chmod(mode)
        return path

    def script(self, name, body):
        path = self.bin / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return str(path)

    def preload(self, source, *options):
        """Build a C library, and give the variables that load it into a program. It needs gcc."""
        library = self.dir / "preloaded.so"
        command = ["gcc", "-shared", "-fPIC", *options, "-o", library, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return {"LD_PRELOAD": str(library)}

    def mount(self, source, target, kind=None, flags=0, options=None):
        call("mount", source, target, kind, flags, options)
        self.mounts.append(target)

    def unmount(self, target):
        self.mounts.remove(target)
        call("umount2", target, 2)  # MNT_DETACH

    @contextmanager
    def hanging(self, target):
        """Cover a folder with a FUSE file system whose server never answers. This needs root."""
        with open("/dev/fuse", "r+b", buffering=0) as fuse:
            options = f"fd={fuse.fileno()},rootmode=40000,user_id=0,group_id=0,allow_other"
            self.mount("x", target, "fuse", options=options)
            try:
                yield
            finally:
                self.unmount(target)

    def overlay(self, target):
        upper, work = (self.folder(f"{name}{len(self.mounts)}", 0o755) for name in "uw")
        options = f"lowerdir={target},upperdir={upper},workdir={work}"
        self.mount("overlay", target, "overlay", options=options)
        return upper

    def install_cron(self, build):
        """Hide Debian's cron, and put a build's crond and crontab in its place."""
        self.overlay("/usr/sbin")
        for name in ("cron", "crond", "sendmail"):
            Path("/usr/sbin", name).unlink(missing_ok=True)
        shutil.copy(build / "crond", "/usr/sbin")
        shutil.copy(self.bin / "sendmail", "/usr/sbin")
        folder = self.folder("setuid", 0o755)
        self.mount("none", folder, "tmpfs", options="mode=755")  # /tmp may be nosuid
        os.chmod(shutil.copy(build / "crontab", folder), 0o4755)
        self.mount(folder / "crontab", "/usr/bin/crontab", flags=BIND)
        Path("/etc/cron.deny").touch()  # without it, cronie's crontab serves only root

    def make_etc(self):
        real = {name: Path("/etc", name).read_text() for name in ("passwd", "group")}
        fresh = {
            "passwd": re.sub(r"(?m)^(root|dba|eve):.*\n", "", real["passwd"]),
            "group": real["group"] + f"backups:x:{EXTRA_GROUP}:dba\n",
            **dict.fromkeys(("shadow", "crontab", "noexcuses.conf", "environment"), ""),
        }
        for user, uid in {"root": 0, **USERS}.items():
            fresh["passwd"] += f"{user}:x:{uid}:{uid}::{self.home(user)}:/bin/sh\n"
            fresh["shadow"] += f"{user}:*:19000:0:99999:7:::\n"
            fresh["group"] += f"{user}:x:{uid}:\n" if uid else ""
            with suppress(OSError):
                os.chown(self.folder(user, 0o700), uid, uid)
        self.overlay("/etc")
        for name, text in fresh.items():
            Path("/etc", name).unlink(missing_ok=True)
            Path("/etc", name).write_text(text)
        for name in ("cron.d", "default"):
            Path("/etc", name).mkdir(exist_ok=True)
            self.mount(self.folder(name, 0o755), f"/etc/{name}", flags=BIND)
        self.set_zone("UTC")

    def open_installation(self):
        """Let the other users reach a Python that lies in a private folder, such as root's home."""
        paths = (Path(sys.prefix), Path(sys.base_prefix), REPO)
        for folder in sorted({part for path in paths for part in (path, *path.parents)}):
            if is_real_root() and not folder.stat().st_mode & 1:
                self.overlay(folder)

    def set_zone(self, zone):
        Path("/etc/localtime").unlink(missing_ok=True)
        Path("/etc/localtime").symlink_to(f"/usr/share/zoneinfo/{zone}")

    def home(self, user="root"):
        return self.dir / user

    def env(self, user="root"):
        return {"PATH": self.path, "HOME": str(self.home(user)), "LOGNAME": user}

    def host(self, name):
        self.hosts[name] = Host(self, name)
        return self.hosts[name]

    def job(self, name="job", body="", allowed=False):
        return Job(self, name, body, allowed)

    def mails(self):
        return [path.read_text() for path in self.mailbox.glob("[0-9]*")]

    def crashes(self):
        """List the entries, in any log of any host, that tell of an unexpected error."""
        mounts = (line.split() for line in lines(Path("/proc/self/mounts")))
        may_hang = {Path(point) for _, point, kind, *_ in mounts if kind.startswith("fuse")}
        found, folders = [], [self.dir]
        while folders:
            with suppress(OSError):
                for path in set(folders.pop().iterdir()) - may_hang:
                    with suppress(OSError):
                        mode = path.lstat().st_mode
                        if stat.S_ISDIR(mode):
                            folders.append(path)
                        elif stat.S_ISREG(mode) and path.match("noexcuses.*.log*"):
                            found += [line for line in tail(path) if CRASHED.search(line)]
        return found

    def close(self):
        """End and reap all that the test has started."""
        while children := [
            child for child in psutil.Process().children() if child.pid not in self.spared
        ]:
            for child in children:
                with suppress(psutil.Error, ChildProcessError):
                    child.kill()
                    os.waitpid(child.pid, os.WNOHANG)
        for target in self.mounts[::-1]:
            self.unmount(target)
        shutil.rmtree(self.dir, ignore_errors=True)
