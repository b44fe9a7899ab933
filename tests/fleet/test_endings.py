"""--once: a run ends, and its record with it, whatever has gone wrong meanwhile."""

import os
import socket
import sysconfig

import pytest

from helpers import fleets, stores
from helpers.fleets import HOLD_FIRST, where
from helpers.sandbox import HOLD, lines, until

pytestmark = pytest.mark.slow

DAY = 86400


@pytest.mark.parametrize("kind", ["idle pipe", "pipe with data", "socket"])
def test_a_success_is_reported_although_the_input_ends_while_the_store_is_down(box, fleet, kind):
    job = box.job(body=HOLD, allowed=True)
    (host,) = fleet.add(1, lease=12)
    source, sink = [end.detach() for end in socket.socketpair()] if kind == "socket" else os.pipe()
    if kind == "pipe with data":
        os.write(sink, b"text\n")
    wrapper = fleet.start(host, job, stdin=source)
    os.close(source)
    job.started()
    host.relay.mode = "closed"
    job.release()
    assert "reported later" in wrapper.communicate(timeout=60)[1] and wrapper.returncode == 0
    os.close(sink)
    looks = host.relay.connections
    until(lambda: host.relay.connections > looks, "another try")
    host.relay.mode = "open"
    host.settle()
    (record,) = fleet.records().values()
    assert "state=done" in record and host.events() == ["succeeded"]


def lose_packages(fleet, host, command):
    """Leave a daemon, and then hide all installed packages from it."""
    hide = f"mount -t tmpfs none {sysconfig.get_path('purelib')}"
    host.sh(f"noexcuses --once {command}; test $? = 75 && {hide}", env=fleet.clock())


@pytest.mark.parametrize("cause", ["failure", "store down"])
def test_a_daemon_finishes_without_its_packages(fleet, job, cause):
    (host,) = fleet.add(1, lease=12, delay="1h")
    host.relay.mode = "closed" if cause == "store down" else "open"
    lose_packages(fleet, host, f"--lock db --latest {job}")
    job.allow()
    host.relay.mode = "open"
    host.nx("-x", "all")
    host.settle()
    assert where(job) == ["h0"] and "state=done" in "".join(fleet.records().values())


def test_a_daemon_without_its_packages_ends_an_attempt_that_times_out(box, fleet):
    job = box.job(body='test "$NOEXCUSES_ATTEMPT" != 1 || sleep 600', allowed=True)
    (host,) = fleet.add(1, lease=12)
    host.relay.mode = "closed"
    lose_packages(fleet, host, f"--timeout 2s {job}")
    host.relay.mode = "open"
    host.settle()
    assert len(job.successes) == 1 and not job.overlaps


def test_a_standby_takes_over_without_its_packages(box, fleet):
    job = box.job(body=HOLD_FIRST, allowed=True)
    first, second = fleet.add(2)
    fleet.start(first, job)
    job.started()
    lose_packages(fleet, second, job)
    first.crash()
    second.settle()
    assert where(job) == ["h1"]


@pytest.mark.parametrize("rubbish", ["rubbish", "", "noexcuses 1 state=odd"])
def test_a_garbled_lock_is_named_and_the_run_waits_for_the_remedy(box, fleet, rubbish):
    job, key = box.job(allowed=True), f"{fleet.prefix}root/.lock/db"
    (host,) = fleet.add(1)
    fleet.server.put(key, rubbish)
    with (box.dir / "errors").open("w") as errors:
        fleet.start(host, "--lock", "db", job, stderr=errors)
    (warning,) = until(lambda: lines(box.dir / "errors"), "a warning")
    assert "garbled" in warning and key in warning and not job.starts
    until(lambda: "garbled" in host.nx("-l", "-v").out, "the cause to be listed")
    assert job.path in host.nx("-l").out
    fleet.server.delete(key)
    host.settle()
    assert len(job.successes) == 1


def drop(fleet, host, days_ago, delay="1h", how="failed"):
    """Leave an unfinished record of a run that no host has any more, and give its key."""
    before = set(fleet.records())
    job = fleet.box.job(f"job{days_ago}", HOLD if how == "running" else "")
    wrapper = fleet.start(host, "--once=report", "-d", delay, job, at=-days_ago * DAY)
    job.started()
    if how == "running":
        host.reboot()
    wrapper.wait(60)
    host.nx("-k", "all")
    host.settle()
    (key,) = set(fleet.records()) - before
    return key


@pytest.mark.parametrize("how", ["failed", "running"])
@fleets.either_store
@pytest.mark.sampled
def test_the_record_of_a_dropped_run_lasts_thirty_days(fleet, how):
    (host,) = fleet.add(1, lease=60)
    old, recent = (drop(fleet, host, days, how=how) for days in (31, 29))
    fleet.run(host, "--once=report", "true", status=0)
    if isinstance(fleet.server, stores.Redis):  # which goes by its own clock
        assert [round(fleet.server.client.ttl(key) / DAY) for key in (old, recent)] == [30, 30]
    else:
        assert old not in fleet.records() and recent in fleet.records()


@fleets.either_store
def test_a_record_outlasts_a_long_delay(fleet):
    (host,) = fleet.add(1, lease=60)
    key = drop(fleet, host, 50, delay="40d")
    fleet.run(host, "--once=report", "true", status=0)
    assert key in fleet.records()
    if isinstance(fleet.server, stores.Redis):
        assert round(fleet.server.client.ttl(key) / DAY) == 70


@fleets.either_store
@pytest.mark.sampled
def test_old_records_that_must_stay_do_not_keep_others_from_going(fleet):
    (host,) = fleet.add(1, lease=60)
    old = drop(fleet, host, 40)
    recent = {drop(fleet, host, days) for days in range(10, 16)}
    fleet.run(host, "--once=report", "true", status=0)
    assert recent < set(fleet.records())
    if isinstance(fleet.server, stores.Redis):
        assert all(fleet.server.client.ttl(key) > 0 for key in fleet.records())
    else:
        assert old not in fleet.records()


def test_a_dead_holder_of_the_fleets_lock_makes_no_run_skip(box, fleet):
    job = box.job(allowed=True)
    (host,) = fleet.add(1)
    record = "noexcuses 1 state=running holder=gone:aB3xYz patience=1.000"
    fleet.server.put(f"{fleet.prefix}root/.lock/db", record)
    fleet.run(host, "--lock", "db", "--skip-if-busy", job, status=0)
    assert len(job.successes) == 1


@pytest.mark.parametrize("daemon", ["alive", "dead"])
def test_a_newer_run_does_not_call_off_the_report_of_a_success(box, fleet, daemon):
    job = box.job(body=HOLD, allowed=True)
    (host,) = fleet.add(1)
    wrapper = fleet.start(host, "--latest", job)
    job.started()
    host.relay.mode = "closed"
    job.release()
    assert wrapper.wait(30) == 0
    if daemon == "dead":
        host.crash()
    fleet.run(host, "--latest", job, at=60, status=75)
    host.relay.mode = "open"
    host.nx("-x", "all")
    host.settle()
    assert ["state=done" in record for record in fleet.records().values()] == [True, True]
