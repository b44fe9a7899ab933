"""Jobs that the real cronie and BusyBox's crond start."""

import psutil
import pytest

from helpers.sandbox import (
    HOLD,
    fake_clock,
    is_idle,
    kill,
    lines,
    minute_ago,
    schedule,
    stamp,
    until,
)

pytestmark = [pytest.mark.slow, pytest.mark.needs("root", "crons", "faketime")]
TALK = "echo attempt $NOEXCUSES_ATTEMPT $LANG"


@pytest.fixture
def due():
    return minute_ago(5)


def fail_and_reboot(host, job, due, user="root", **options):
    """Have cron start a job that fails. Then lose the machine, and mend the job."""
    host.cron(due, LANG="C.UTF-8", **options)
    until(lambda: host.events(user) == ["failed"] and host.jobs(), "the first attempt")
    host.reboot()
    job.allow()


def with_clock_from(offset):
    """Give a prefix that has a wrapper read its clock's offset from a file, at every look."""
    clock = fake_clock("") | {"FAKETIME_TIMESTAMP_FILE": offset, "FAKETIME_NO_CACHE": 1}
    settings = " ".join(f"{name}={value}" for name, value in clock.items() if value)
    return f"env -u FAKETIME {settings}"


def recover(host):
    host.nx("-x", "all")
    host.nx("-R", "1h")
    host.settle()


@pytest.mark.parametrize(
    "daemon", ["cronie", "cronie -P", "cronie-debian", "busybox", "busybox -c /etc/crontabs"]
)
def test_a_failure_a_reboot_and_a_retry(box, host, due, daemon):
    job = box.job(body=TALK)
    host.install_cron(daemon)
    host.crontab(f"{schedule(due)} noexcuses {job} >>log", user="dba")
    fail_and_reboot(host, job, due, "dba")
    recover(host)
    assert lines(box.home("dba") / "log") == ["attempt 1 C.UTF-8", "attempt 2 C.UTF-8"]
    assert len(job.starts) == 2 and len(job.successes) == 1
    assert host.unaccounted() == [] and host.unaccounted(user="dba") == []


@pytest.mark.parametrize(
    ("daemon", "prefix"), [("cronie", ""), ("busybox", "MAILTO=ops@example.org")]
)
def test_a_retrys_output_is_mailed(box, host, due, daemon, prefix):
    job = box.job(body=TALK)
    host.install_cron(daemon)
    host.crontab("MAILTO=ops@example.org", f"{schedule(due)} {prefix} noexcuses {job}")
    fail_and_reboot(host, job, due)
    recover(host)
    (mail,) = (mail for mail in box.mails() if "attempt 2" in mail)
    assert "To: ops@example.org\n" in mail
    left = [path.read_text() for path in host.var.glob("spool/cron/cron.root.*")]
    assert len(left) == (daemon == "busybox") and "attempt 2" not in "".join(left)


def test_a_retry_adds_to_the_file_that_is_busyboxs_own_output(box, host, due):
    job, log = box.job(body=TALK), box.dir / "crond.out"
    host.install_cron("busybox")
    host.crontab(f"{schedule(due)} noexcuses {job}")
    with log.open("w") as output:
        fail_and_reboot(host, job, due, output=output)
        print("another job's output", file=output)
    before = lines(log)
    recover(host)
    assert "attempt 1 C.UTF-8" in before and lines(log) == [*before, "attempt 2 C.UTF-8"]


@pytest.mark.parametrize("daemon", ["cronie -P", "busybox"])
def test_a_run_is_unsure_while_the_daemons_variables_are_not_known(box, host, due, daemon):
    job = box.job(allowed=True)
    host.install_cron(daemon)
    row = f"{due // 60 % 60} * * * * noexcuses {job}"
    host.crontab(row, user="dba")
    cron = host.cron(due - 3600)
    until(lambda: host.events("dba") and is_idle(cron), "the run before")
    # That run was logged an hour late, so it passes for this hour's. The next one is then owed.
    later = {"env": fake_clock("@" + stamp(due + 3900))}
    assert len(host.missed("30m", user="dba", **later)) == 1

    for note in host.spool.glob(".noexcuses.*.dba/cron.*"):
        note.unlink()
    assert len(host.missed("30m", **later)) == 1  # root can look into the daemon
    assert host.missed("30m", user="dba", **later) == []
    assert len(host.unaccounted("30m", user="dba", **later)) == 1

    kill(cron.pid)
    (box.dir / "default/cron").write_text(f"EXTRA_OPTS='{''.join(host.cron_options)}'\n")
    assert host.missed("30m", **later) == [] and len(host.unaccounted("30m", **later)) == 1


def test_a_run_that_busybox_skips_is_not_missed(box, host):
    job, now, offset = box.job(body=HOLD, allowed=True), minute_ago(0), box.dir / "offset"

    def reported(minutes):
        clock = fake_clock("@" + stamp(now + minutes * 60 + 30))
        return [row[:19] for row in host.unaccounted(f"{minutes - 1}m", env=clock)]

    offset.write_text("+0\n")
    host.install_cron("busybox -d 0")
    host.crontab(f"* * * * * {with_clock_from(offset)} noexcuses {job}")
    with (box.dir / "crond.out").open("w") as output:
        cron = host.cron(now, speed=60, output=output)
    job.started()
    until(lambda: "already running" in (box.dir / "crond.out").read_text(), "a skipped run")
    assert len(job.starts) == 1 and reported(4) == []

    psutil.Process(cron.pid).suspend()
    offset.write_text("+300\n")
    job.release()
    until(lambda: is_idle(cron), "the end of the run")
    kill(cron.pid)
    host.settle()
    missed = reported(10)
    assert missed[0] > stamp(now + 300) and missed[-1] == stamp(now + 600)


@pytest.mark.parametrize("body", [HOLD, "test $NOEXCUSES_ATTEMPT != 1 || exit 3"])
def test_a_run_that_is_restarted_at_boot_hides_no_outage(box, host, body):
    job, now, offset = box.job(body=body, allowed=True), minute_ago(0), box.dir / "offset"
    offset.write_text("-600\n")
    host.install_cron("busybox")
    host.crontab(f"* * * * * {with_clock_from(offset)} noexcuses {job} | cat")
    host.cron(now)
    job.started()
    until(lambda: body == HOLD or host.events() == ["failed"], "the first attempt")
    host.reboot()
    offset.write_text("+0\n")
    host.nx("-x", "all")
    job.started(2)
    events = ["failed", "undelivered", "succeeded"]  # behind env, no retry can run the `| cat`
    until(lambda: body == HOLD or host.events() == events, "the retry")
    missed = {row[:19] for row in host.missed("9m")}
    assert missed >= {stamp(now - 60 * minutes) for minutes in range(1, 6)}


def test_a_healthy_job_leaves_no_zombie_to_a_crond_that_is_pid_1(box, host, due):
    job = box.job(body="echo warning >&2", allowed=True)
    host.install_cron("busybox")
    host.crontab(f"{schedule(due)} noexcuses {job}; touch ended")
    clock = [f"{name}={value}" for name, value in fake_clock("@" + stamp(due - 2)).items()]
    namespace = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    starter = host.start(*namespace, "env", *clock, "/usr/sbin/crond", "-f")
    until((box.home() / "ended").exists, "the line's end")
    (crond,) = psutil.Process(starter.pid).children()
    assert host.events() == ["succeeded"]
    assert {child.name() for child in crond.children()} <= {"sh"}


def test_a_run_that_cronie_delays_is_left_to_it(box, host):
    job, due = box.job(allowed=True), minute_ago(2)
    host.install_cron("cronie")
    host.crontab("RANDOM_DELAY=6", f"{schedule(due)} noexcuses {job}")
    later = fake_clock("@" + stamp(due + 1800))
    assert len(host.unaccounted(env=later)) == 1
    assert "RANDOM_DELAY" in host.nx("--unsure", "-R", "1h", status=None).err
    host.settle()
    assert job.starts == []

    cron = host.cron(due, speed=120)
    until(lambda: job.successes and is_idle(cron), "the delayed run")
    kill(cron.pid)
    host.settle()
    assert host.unaccounted(env=later) == [] and len(job.starts) == 1


@pytest.mark.parametrize(("daemon", "is_read"), [("cronie", False), ("cronie -p", True)])
def test_cronie_takes_any_mode_with_p(host, due, daemon, is_read):
    host.install_cron(daemon)
    host.crontab(f"{schedule(due)} noexcuses true").chmod(0o666)
    host.crontab(f"{schedule(due)} noexcuses true", user="dba")
    cron = host.cron(due)
    until(lambda: host.events("dba") and is_idle(cron))
    assert bool(host.events()) == is_read
    assert ("cron skips it" in host.nx("--check", status=None).err) != is_read
