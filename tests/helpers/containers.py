"""Namespaces that stand in for a container, with a scheduler as their pid 1.

Each start has a new host name and new pids, a uid with no account, no HOME and a read-only root.
The host's spool is its volume, and the box stays writable for the jobs' records.
"""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from datetime import datetime

import psutil

from helpers.sandbox import DEADLINE, NX, alive, fake_clock, lines, until

UID = 61099
UNSHARE = ("unshare", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc")
SET_UP = """set -e
hostname "$0"
mount --rbind "$BOX" "$BOX"
mount --rbind /var/noexcuses /var/noexcuses
for folder in / /etc /var; do mount -o remount,bind,ro "$folder"; done
cd "$PWD"
exec "$@"
"""


def clock_at(text):
    """Give the variables under which the clock runs on from a time, for all processes alike."""
    return fake_clock(f"{instant(text) - time.time():+.0f}")


def instant(text):
    return int(datetime.fromisoformat(text).timestamp())


def successes(job):
    """List the scheduled instants of a job's successes, in order of time."""
    return sorted(instant(row.split()[0]) for row in job.successes)


def has_gap(instants):
    return len(set(instants)) <= instants[-1] - instants[0]


def is_unbroken(instants):
    """Tell whether each second from the first to the last is there, and just once."""
    return instants == list(range(instants[0], instants[-1] + 1))


class Container:
    """A crontab, a volume and a log that outlast each start. It needs the mark `root`."""

    def __init__(self, box, name="app", file=None):
        self.box, self.host = box, box.hosts.get(name) or box.host(name)
        self.file = file or box.folder(f"{name}.app") / "crontab"
        logs = box.folder(f"{name}.{os.urandom(4).hex()}.logs")
        self.out, self.err = logs / "out", logs / "err"
        self.process = self.pid = self.name = None

    def write(self, *rows):
        """Replace the crontab in one step."""
        draft = self.file.with_name("draft")
        draft.write_text("".join(f"{row}\n" for row in rows))
        draft.rename(self.file)

    def as_its_user(self, *command, env=()):
        user = ("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups")
        return (*user, "env", "-i", *map("=".join, dict(env).items()), *command)

    def launch(self, *command, env=(), **options):
        """Start any command as pid 1. Its output is added to the log."""
        name = self.name = os.urandom(6).hex()
        with self.out.open("a") as out, self.err.open("a") as err:
            self.process = self.host.start(
                *(*UNSHARE, "sh", "-c", SET_UP, name, *self.as_its_user(*command, env=env)),
                env={"BOX": str(self.box.dir)},
                **{"cwd": self.file.parent, "stdout": out, "stderr": err, **options},
            )

        def find_first_process():
            with suppress(psutil.Error, IndexError):
                self.pid = psutil.Process(self.process.pid).children()[0].pid
                return True
            return self.process.poll() is not None

        until(find_first_process, "pid 1")

    def start(self, *options, env=(), wait=True):
        """Start the scheduler with --json and no grace, and wait until it has its crontab."""
        loads = len(self.notices(" guarded"))
        self.launch(NX, "--json", "--grace", "0", *options, "--cron", self.file, env=env)
        if wait:
            until(lambda: len(self.notices(" guarded")) > loads, "the scheduler to start")

    def send(self, number):
        os.kill(self.pid, number)

    def stop(self, number=signal.SIGTERM):
        """Signal pid 1, wait for the end of the container, and give its exit status."""
        self.send(number)
        status = self.process.wait(DEADLINE)
        until(lambda: not alive(self.pid), "the container to end")
        return status

    def nx(self, *args, env=(), **options):
        """Run noexcuses in the live container, as `docker exec` would."""
        enter = ("nsenter", f"--target={self.pid}", "--pid", "--mount", "--uts", "--wd")
        options = {"stdin": subprocess.DEVNULL, **options}
        return self.host.run(*enter, *self.as_its_user(NX, *args, env=env), **options)

    def events(self, *kinds):
        """List the scheduler's own JSON lines, or those of some kinds."""
        text = self.err.read_text().rpartition("\n")[0] if self.err.exists() else ""
        found = (json.loads(row) for row in text.splitlines() if row.startswith('{"time"'))
        return [event for event in found if not kinds or event["event"] in kinds]

    def notices(self, word=""):
        return [each["message"] for each in self.events("notice") if word in each["message"]]

    def output(self):
        return lines(self.out)

    def await_events(self, kind, count=1):
        """Wait for so many events of a kind, and give all of that kind."""
        until(lambda: len(self.events(kind)) >= count, f"{count} events of the kind {kind}")
        return self.events(kind)

    def reload(self):
        """Send HUP, and wait until a changed crontab is in force."""
        loads = len(self.notices(" guarded"))
        self.send(signal.SIGHUP)
        until(lambda: len(self.notices(" guarded")) > loads, "the new crontab")

    def catch_up(self, *jobs):
        """Wait until jobs of each second have had a run after now, and all before that one."""
        now = time.time()
        for job in jobs:
            until(lambda job=job: max(successes(job), default=0) > now, f"a new run of {job}")
            until(lambda job=job: not has_gap(successes(job)), f"the earlier runs of {job}")
