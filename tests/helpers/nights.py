"""Give a host a past: nights on which its lines ran, and nights on which it was down."""

import time
from contextlib import contextmanager

from helpers.sandbox import DEADLINE, fake_clock, minute_ago

HOUR, DAY = 3600, 86400


def last_nights():
    """Give the times of a daily line's last runs, newest first. Each is on a full hour."""
    newest = minute_ago(180) // HOUR * HOUR
    return [newest - days * DAY for days in range(5)]


def daily(instant):
    t = time.gmtime(instant)
    return f"{t.tm_min} {t.tm_hour} * * *"


def clock_at(instant):
    """Give the variables for a clock that is now a few seconds past instant."""
    return fake_clock(f"{instant + 3 - int(time.time()):+d}")


def run_at(host, command, *instants, **options):
    """Run a line's command as it would have been run at these times, oldest first."""
    for instant in sorted(instants):
        host.sh(command, env=clock_at(instant), **options)


@contextmanager
def started_by_cron(host, command, instant, shell="/bin/sh"):
    """Start a line in the past, under a process that has cron's name and ways, and give that.

    What starts after the block sees the real clock, also with the line's saved variables.
    """
    cron, clock = host.box.dir / "cron", host.box.dir / "clock"
    if not cron.exists():
        cron.symlink_to("/bin/sh")
    env = clock_at(instant) | {"FAKETIME_TIMESTAMP_FILE": str(clock)}
    clock.write_text(env.pop("FAKETIME"))
    script = 'setsid "$0" -c "$1" >/dev/null 2>&1; exit 0'
    yield host.start(cron, "-c", script, shell, command, env=env)
    clock.write_text("+0")


def run_by_cron(host, command, instant, **options):
    with started_by_cron(host, command, instant, **options) as cron:
        cron.wait(DEADLINE)


def recover(host, *options, period="1d"):
    """Run -R and all that it starts, and give its warnings."""
    result = host.nx(*options, "-R", period)
    host.settle()
    return result.err


def minutes_of(job):
    return [start.split()[1] for start in job.starts]


def assert_nothing_missed(host, *options, period="1d"):
    result = host.nx(*options, "-M", period)
    assert (result.out, result.err) == ("", "")
