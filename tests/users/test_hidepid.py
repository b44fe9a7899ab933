"""Hosts on which /proc hides other users' processes."""

import re
from pathlib import Path

import pytest

from helpers.sandbox import HOLD, NX, alive, fake_clock, minute_ago, schedule, until

pytestmark = [pytest.mark.slow, pytest.mark.needs("root")]


@pytest.fixture(autouse=True, params=[1, 2])
def hidepid(request, box):
    box.mount("proc", "/proc", "proc", options=f"hidepid={request.param}")


@pytest.mark.parametrize("action", [("-x", "all"), ("-R", "1h"), ("-U", "dba", "job")])
@pytest.mark.crossed
def test_root_starts_a_users_job_and_the_user_can_cancel_it(box, host, job, action):
    if "-x" in action:
        host.nx(job, user="dba", status=75)
        host.reboot()
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}", user="dba")
    before = len(job.starts)
    host.nx(*action, status=75 * ("-U" in action), env={"ROOT_SECRET": "hunter2"})
    until(lambda: host.events("dba").count("failed") > before)
    until(lambda: [listed["state"] for listed in host.jobs()] == ["waiting"])
    assert len(job.starts) == before + 1
    seen = host.run("cat", f"/proc/{host.jobs()[0]['pid']}/environ", user="dba").out
    assert ("hunter2" in seen) == ("-U" in action)  # as in the job's own environment
    host.nx("-k", "all", user="dba")
    host.settle()
    assert host.events("dba")[-1] == "cancelled"


def test_a_lock_is_waited_for(box, host):
    holder, waiter = box.job("holder", HOLD, allowed=True), box.job(allowed=True)
    host.start(NX, "--lock", "db", holder, user="dba")
    holder.started()
    skipped = host.nx("--lock", "db", "--skip-if-busy", waiter, user="dba")
    assert skipped.err == "" and host.events("dba") == ["skipped"]


def test_a_timeout_ends_the_job(box, host):
    job = box.job(body="sleep 600")
    host.nx("--timeout", "1s", job, user="dba", status=75)
    assert not alive(job.started())


@pytest.mark.needs("faketime")
def test_root_sees_from_a_users_log_that_a_line_may_be_new(host):
    host.nx("true", user="dba", env=fake_clock("-20m"))
    host.crontab(f"{schedule(minute_ago(10))} noexcuses false", user="dba", age=60)
    assert host.missed() == [] and len(host.unaccounted()) == 1


@pytest.mark.needs("cron", "faketime")
@pytest.mark.parametrize("shell", ["/bin/dash", "/bin/bash"])
def test_a_line_on_its_way_to_the_wrapper_is_not_missed(box, host, shell):
    gate, due = box.job("gate", HOLD, allowed=True), minute_ago(1)
    lock = gate.dir / "turn"
    host.start("flock", lock, gate, user="dba")
    gate.started()
    line = f"{schedule(due)} flock {lock} noexcuses true"
    host.use_system_crontabs()
    crontab = host.crontab(f"SHELL={shell}", line, user="dba")
    crontab.parent.chmod(0o1731)
    host.cron(due)
    waiter = rf"-> FLOCK .*:{lock.stat().st_ino} "
    until(lambda: re.search(waiter, Path("/proc/locks").read_text()))
    assert host.nx("-v", "--unsure", "-R", "1h", user="dba").out == ""
