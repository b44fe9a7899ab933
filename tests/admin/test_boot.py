"""noexcuses.init and the manual's systemd unit."""

from pathlib import Path

import pytest

from helpers.sandbox import BIND, HOLD, NX, REPO, lines, minute_ago, schedule, until

INIT = ("dash", REPO / "noexcuses.init")

pytestmark = pytest.mark.needs("dash")


@pytest.fixture
def calls(box, host):
    """Run the script with some defaults, and give the calls that it makes."""
    recorder = box.script("recorder", f'echo "$*" >>{box.dir}/calls; test "$1" != -f')

    def run(action, defaults="", status=0, name="noexcuses"):
        Path("/etc/default", name).write_bytes(f"\ufeffnoexcuses={recorder}\r\n{defaults}".encode())
        (box.dir / "calls").unlink(missing_ok=True)
        host.run(*INIT, action, status=status)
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
    assert calls("stop", everything) == []
    assert calls("status", everything) == ["-l"]
    assert calls("reload", everything, status=2) == []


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
def test_the_manuals_unit_is_valid(box, host):
    text = host.nx("-m").out
    unit = text[text.index("[Unit]") :].split("\n\n")[0].replace("\n        ", "\n")
    (box.dir / "noexcuses.service").write_text(unit + "\n")
    (box.folder("sbin") / "noexcuses.init").symlink_to(INIT[1])
    box.mount(box.dir / "sbin", "/usr/local/sbin", flags=BIND)
    result = host.run("systemd-analyze", "verify", box.dir / "noexcuses.service")
    assert "noexcuses" not in result.err and "KillMode=process" in unit
