"""--status, --metrics and -R on a busy host, and long after the event."""

import json
import time
from pathlib import Path

import pytest

from helpers.histories import every, now, write_log
from helpers.nights import DAY, HOUR, daily, last_nights, recover, run_at
from helpers.sandbox import HOLD, NX, fake_clock, kill, minute_ago, until

pytestmark = pytest.mark.needs("faketime")


@pytest.fixture
def host(host):
    host.use_system_crontabs()
    return host


def rows(host, **options):
    return json.loads(host.nx("--json", "--status", status=None, **options).out)


def hourly():
    """Give the fields of a line that was last due half an hour ago, and that time."""
    last = minute_ago(30)
    return f"{time.gmtime(last).tm_min} * * * *", last


def test_thirty_lines_that_run_each_minute_are_healthy(host):
    jobs = [("job", str(number)) for number in range(30)]
    host.crontab(*(f"* * * * * noexcuses {' '.join(job)}" for job in jobs))
    last = minute_ago(0)
    runs = [run for job in jobs for run in every(60, last - HOUR, last + 1, *job)]
    write_log(host, sorted(runs))
    found = rows(host, env=fake_clock(f"{last + 30 - now():+d}"))
    assert [(row["state"], row["last_runs"]) for row in found] == [("ok", "." * 10)] * 30


def test_a_missed_monthly_run_is_unhealthy_until_the_line_has_run(box, host):
    job, due = box.job(allowed=True), minute_ago(20 * 24 * 60)
    t = time.gmtime(due)
    host.crontab(f"{t.tm_min} {t.tm_hour} {t.tm_mday} {t.tm_mon} * noexcuses {job}")
    write_log(host, [(due - 365 * DAY - HOUR * 30, (str(job),))])
    (row,) = rows(host)
    assert row["state"] == "missed"
    host.nx(job)
    assert rows(host)[0]["state"] == "ok"


def test_the_remedy_covers_the_whole_series_and_no_other_line(box, host):
    job, (fields, last) = box.job(allowed=True), hourly()
    host.crontab(f"{fields} noexcuses {job}", f"{fields} noexcuses {job} other")
    jobs = ((str(job),), (str(job), "other"))
    write_log(host, [(last - hours * HOUR, args) for hours in (16, 15) for args in jobs])
    row, _ = rows(host)
    assert (row["state"], row["missed"]) == ("missed", 15)
    host.sh(row["remedy"])
    host.settle()
    assert len(job.successes) == 15 and [row["missed"] for row in rows(host)] == [15, 0]


def test_a_stopped_row_names_its_missed_runs_too(host, job):
    fields, last = hourly()
    host.crontab(f"{fields} noexcuses {job}")
    run_at(host, f"noexcuses {job}", last - 2 * HOUR, status=75)
    host.reboot()
    (row,) = rows(host)
    assert row["state"] == "stopped" and "2 missed runs" in row["reason"]
    job.allow()
    host.sh(row["remedy"])
    host.settle()
    assert len(job.successes) == 3


def test_an_attempt_that_has_outlasted_three_later_starts_is_slow(box, host):
    job = box.job(body=HOLD)
    host.crontab(f"* * * * * noexcuses {job}", age=0)
    host.start(NX, job)
    job.started()
    assert rows(host)[0]["state"] == "running"
    assert rows(host, env=fake_clock("+200"))[0]["state"] == "slow"


def test_a_failing_run_without_a_line_can_be_given_up(host, job):
    host.fail(job)
    (row,) = rows(host)
    host.sh(row["reason"].rpartition(": ")[2])
    assert host.events() == ["failed", "cancelled"]


@pytest.mark.parametrize("is_same_machine", [True, False])
def test_stopped_runs_under_a_former_name_are_unhealthy(host, job, is_same_machine):
    Path("/etc/machine-id").unlink(missing_ok=True)
    Path("/etc/machine-id").write_text("1" * 32)
    host.fail(job)
    host.reboot()
    host.name = "cron9"
    Path("/etc/machine-id").write_text("1" * 32 if is_same_machine else "2" * 32)
    assert ["-H cron1" in row["remedy"] for row in rows(host)] == [True] * is_same_machine


def test_metrics_count_what_cannot_be_read_and_exit_0(host):
    assert "noexcuses_errors 0" in host.nx("--metrics").out
    (host.spool / "noexcuses.cron1.state.abcdef").write_text("garbage")
    result = host.nx("--metrics")
    assert "noexcuses_errors 1" in result.out and "damaged" in result.err


@pytest.mark.parametrize(
    "job",
    [
        "flock -n /l backup x",
        "timeout 5m nice backup",
        "flock /l -c 'backup x'",
        "'cd / && nice backup'",
    ],
)
def test_the_label_is_the_program_after_flock_and_the_like(host, job):
    host.crontab(f"@yearly noexcuses {job}", age=0)
    assert 'program="backup"' in host.nx("--metrics").out


def test_a_new_line_has_no_past_and_keeps_no_other_from_being_recovered(box, host):
    job, nights = box.job(allowed=True), last_nights()
    write_log(host, [(night, (str(job),)) for night in nights[:0:-1]])
    host.crontab(f"{daily(nights[0])} noexcuses {job}", "*/5 * * * * noexcuses -d1h new", age=0)
    missed = host.nx("-M", "1d", env=fake_clock("-15"))
    assert missed.err == "" and missed.out.count("\n") == 1 and str(job) in missed.out
    assert "?" not in rows(host)[1]["last_runs"]


@pytest.mark.needs("strace")
def test_a_search_that_is_cut_short_says_so_and_keeps_what_it_has_found(box, host):
    nights, mirror = last_nights(), box.folder("mirror", 0o1777)
    write_log(host, [(night, ("true",)) for night in nights[:0:-1]])
    host.crontab(f"{daily(nights[0])} noexcuses true", age=0)
    host.configure(mirror=mirror)
    private = mirror / ".noexcuses.cron1.root"
    private.mkdir(mode=0o700)
    (mirror / host.log_path().name).touch()
    kill_reader = ("-P", private / "summary", "-e", "inject=all:signal=KILL")
    missed = host.run("strace", "-f", "-o", "/dev/null", *kill_reader, NX, "-M", "1d")
    assert f"the search of {mirror} was cut short" in missed.err
    assert missed.out.count("\n") == 1 and missed.out.endswith("noexcuses true\n")


def test_the_advice_for_unsure_runs_names_their_line_and_starts_nothing(box, host):
    jobs, night = [box.job(name, allowed=True) for name in "ab"], last_nights()[0]
    host.crontab(*(f"{daily(night)} noexcuses {job}" for job in jobs))
    command = host.nx("-M", "1d").err.splitlines()[0].rpartition(": ")[2]
    (shown,) = host.sh(command).out.splitlines()
    assert shown.endswith(str(jobs[0])) and not jobs[0].starts


@pytest.mark.needs("root", "cron")
def test_runs_are_missed_while_cron_is_stopped_though_the_crontab_is_edited(host):
    fields, last = hourly()
    run_at(host, "noexcuses true", *(last - hours * HOUR for hours in (4, 3, 2)))
    host.crontab(f"{fields} noexcuses true", "@yearly true", age=0)
    assert len(host.missed("2h")) == 2
    cron = host.cron(last + 600)
    until(lambda: len(host.missed("2h")) == 2)
    kill(cron.pid)


class TestALineWithATest:
    @pytest.fixture
    def night(self, host):
        """The line's last night, through which another line has run."""
        night = last_nights()[0]
        run_at(host, "noexcuses true", night - DAY)
        run_at(host, "noexcuses pwd", night - HOUR, night + HOUR)
        return night

    def test_it_has_been_skipped_if_cron_was_up(self, host, night):
        host.crontab(f"{daily(night)} test ! -e /etc/maint && noexcuses true")
        assert host.unaccounted("1d") == [] and rows(host)[0]["state"] == "ok"

    @pytest.mark.parametrize(
        "rest",
        [
            "cd / && noexcuses true",
            "mkdir -p /srv/out && noexcuses true",
            "touch /srv/begun && noexcuses true",
            "ulimit -n 4096 && noexcuses true",
            "noexcuses true >>/gone/log",
        ],
    )
    def test_it_is_unsure_if_a_step_may_have_failed(self, host, night, rest):
        host.crontab(f"{daily(night)} test ! -e /etc/maint && {rest}")
        assert "may have said no" in host.nx("-M", "1d").err

    def test_check_shows_the_quoted_form(self, host):
        host.crontab("@daily test -e /etc/on && cd / && noexcuses ls")
        assert "write: test -e /etc/on && noexcuses 'cd / && ls'" in host.nx("--check").err

    def test_a_made_up_run_that_it_refuses_is_logged_once(self, host):
        night = last_nights()[0]
        host.crontab(f"{daily(night)} test -e /etc/on && cd / && noexcuses true")
        run_at(host, "cd /; noexcuses true", night - DAY)
        host.reboot()
        assert len(host.missed("1d")) == 1
        assert recover(host) == recover(host) == ""
        assert host.events() == ["succeeded", "skipped"] and host.unaccounted("1d") == []
