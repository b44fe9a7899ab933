"""A daemon that was killed in this boot comes back with one of its user's next guarded jobs."""

import os
import signal
import time

import pytest

from helpers.backlogs import OWN_DAEMONS, fail_runs, has_processes, named_job, succeeded
from helpers.sandbox import alive, fake_clock, kill, until


def sweep(host, **options):
    """Run a healthy job that leaves a sweep behind, and wait for the end of that."""
    host.make_sweep_due()
    host.nx("true", **options)
    host.make_sweep_due()


def states(host):
    return [run["state"] for run in host.jobs()]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_daemon_comes_back_and_keeps_its_delay(host, job, number):
    pid = host.fail(job)
    (before,) = host.jobs()
    kill(pid, number)
    sweep(host)
    host.await_daemon()
    has_processes(host, 1)
    (after,) = host.jobs()
    assert after["id"] == before["id"] and alive(after["pid"])
    assert after["next_attempt"] > before["scheduled"] and len(job.starts) == 1
    job.allow()
    host.nx("-x", after["pid"])
    host.settle()
    assert len(job.successes) == 1


@pytest.mark.slow
def test_a_killed_backlog_comes_back_and_drains_unasked(box, host):
    job = named_job(box)
    fail_runs(host, range(10), "-d", "2s", job)
    host.crash()
    job.allow()
    sweep(host)
    host.settle()
    assert set(succeeded(job)) == set(range(10)) and len(job.successes) == 10


@pytest.mark.slow
def test_sweeps_give_a_killed_backlog_one_daemon(host, job):
    fail_runs(host, range(10), job)
    kill(host.jobs()[OWN_DAEMONS]["pid"])
    for _ in range(2):
        sweep(host)
        until(lambda: states(host) == ["waiting"] * 6 + ["queued"] * 4, "a new daemon")
        has_processes(host, OWN_DAEMONS + 1)
    assert len(job.starts) == 10


def test_a_sweep_is_made_at_most_once_a_minute(host, job):
    kill(host.fail(job))
    host.quiet()
    host.nx("true")
    host.quiet()
    assert states(host) == ["stopped"]


@pytest.mark.parametrize("how", ["--stop", "reboot"])
def test_a_run_that_was_stopped_waits_for_x(host, job, how):
    pid = host.fail(job)
    if how == "reboot":
        host.reboot()
    else:
        host.nx("--stop")
        assert not alive(pid)
    sweep(host)
    host.quiet()
    assert states(host) == ["stopped"] and len(job.starts) == 1


@pytest.mark.needs("root")
def test_only_its_own_user_revives_a_run(host, job):
    kill(host.fail(job, user="dba"))
    for user in ("eve", "root"):
        sweep(host, user=user)
        host.quiet()
    sweep(host, user="dba")
    until(lambda: states(host) == ["waiting"], "a new daemon")


def test_a_job_that_names_the_program_by_a_relative_path_revives_too(host, job):
    kill(host.fail("-d", "1s", job))
    job.allow()
    host.make_sweep_due()
    host.sh("../bin/noexcuses true")
    host.settle()
    assert len(job.successes) == 1


@pytest.mark.needs("faketime")
def test_a_sweep_whose_clock_is_ahead_of_the_spools_spares_a_file_that_is_being_made(host):
    fresh, stale = (host.spool / f"noexcuses.cron1.draft.{name}.aB3xYz" for name in ("a", "b"))
    fresh.touch()
    stale.touch()
    os.utime(stale, (time.time() - 2 * 86400,) * 2)
    sweep(host, env=fake_clock("+10d"))
    assert fresh.exists() and not stale.exists()
