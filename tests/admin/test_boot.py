"""noexcuses.init and the manual's systemd units, and --stop."""

import re
from pathlib import Path

import pytest

from helpers.sandbox import BIND, HOLD, NX, REPO, lines, minute_ago, schedule, until

INIT = ("dash", REPO / "noexcuses.init")

pytestmark = pytest.mark.needs("dash")


@pytest.fixture
def calls(box, host):
    """Run the script with some defaults, and give the calls that it makes."""
    recorder = box.script("recorder", f'echo "$*" >>{box.dir}/calls; test "$1" != -f')

    box.mount(box.folder("sbin"), "/usr/local/sbin", flags=BIND)

    def run(action, defaults="", status=0, name="noexcuses", system="running", **env):
        systemctl = Path("/usr/local/sbin/systemctl")
        systemctl.write_text(f"#!/bin/sh\necho {system}\n")
        systemctl.chmod(0o755)
        Path("/etc/default", name).write_bytes(f"\ufeffnoexcuses={recorder}\r\n{defaults}".encode())
        (box.dir / "calls").unlink(missing_ok=True)
        host.run(*INIT, action, status=status, env=env)
        return lines(box.dir / "calls")

    return run


def test_each_variable(calls):
    assert calls("start") == []
    assert calls("start", "cancel=YES") == ["-k all"]
    assert calls("restart", "restart=y\r\n") == ["-x all"]
    assert calls("start", "recover=True") == ["-R 1h"]
    assert calls("start", "recover=1\nperiod=2d\nrestart=no") == ["-R 2d"]
    assert calls("start", "restart=yse", status=1) == []


def test_the_steps_go_in_order_and_a_failure_stops_none(calls):
    everything = "recover=on\nrestart=on\ncancel=on\nrelocated=on"
    assert calls("start", everything, status=1) == ["-f", "-k all", "-x all", "-R 1h"]
    assert calls("recover", everything) == ["-R 1h"]
    assert calls("status", everything) == ["-l"]
    assert calls("reload", everything, status=2) == []


def test_stop_acts_only_at_a_shutdown(calls):
    assert calls("stop") == calls("stop", RUNLEVEL="2") == []
    assert calls("stop", system="stopping") == calls("stop", RUNLEVEL="6") == ["--stop"]


@pytest.mark.needs("root")
def test_stop_ends_everything_and_loses_nothing(box, host, job):
    busy, following = box.job("busy", HOLD, allowed=True), box.job("next", HOLD, allowed=True)
    host.fail(job, user="dba")
    host.start("sh", "-c", f"noexcuses {busy}; noexcuses {following}")
    busy.started()
    host.nx("--stop")
    host.quiet()
    assert [run["state"] for run in host.jobs()] == ["stopped"] * 3
    job.allow(), busy.release(), following.release()
    host.nx("-x", "all")
    host.settle()
    assert [len(each.successes) for each in (job, busy, following)] == [1, 1, 1]


@pytest.mark.slow
def test_stop_kills_a_job_that_ignores_term(box, host):
    job = box.job(body=f"trap '' TERM; {HOLD}")
    host.start(NX, job)
    job.started()
    host.nx("--stop")
    host.quiet()
    assert len(host.states()) == 1


def test_the_init_defaults_file_wins(calls):
    calls("start", "restart=yes")
    assert calls("start", "cancel=yes", name="noexcuses.init") == ["-k all"]


def test_a_boot_finishes_an_outstanding_and_a_missed_job_once(box, host):
    job = box.job(body=f'test "$1$NOEXCUSES_ATTEMPT" = outstanding1 || {{ {HOLD}; }}')
    host.crontab(
        *(f"{schedule(minute_ago(5))} noexcuses {job} {n}" for n in ("outstanding", "missed"))
    )
    host.fail(job, "outstanding")
    host.reboot()
    job.allow()
    (box.folder("sbin") / "noexcuses").symlink_to(NX)
    box.mount(box.dir / "sbin", "/usr/local/sbin", flags=BIND)
    Path("/etc/default/noexcuses").write_text("restart=yes\nrecover=yes\n")
    host.run(*INIT, "start")  # it returns while both jobs are held
    until(lambda: len(job.starts) == 3)
    job.release()
    host.settle()
    host.run(*INIT, "start")
    host.settle()
    assert sorted(line.split()[-1] for line in job.successes) == ["missed", "outstanding"]


@pytest.mark.needs("systemd-analyze")
def test_the_readme_installs_valid_units(box, host):
    loop = re.search(r"(?ms)^for unit in .*?^done$", (REPO / "README.md").read_text())[0]
    folder = box.folder("units")
    host.sh(loop.replace("/etc/systemd/system", str(folder)).replace("/usr/local/bin/", ""))
    (box.folder("sbin") / "noexcuses.init").symlink_to(INIT[1])
    box.mount(box.dir / "sbin", "/usr/local/sbin", flags=BIND)
    units = sorted(folder.iterdir())
    assert "noexcuses" not in host.run("systemd-analyze", "verify", *units).err
    assert ["KillMode=process" in unit.read_text() for unit in units] == [True, False, True]
