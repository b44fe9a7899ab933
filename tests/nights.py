"""Give a host a past: nights on which its lines ran, and nights on which it was down."""

import time

from sandbox import fake_clock, minute_ago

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
