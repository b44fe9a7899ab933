"""--status."""

import fcntl
import json
import os
import re
import struct
import termios
from contextlib import suppress
from datetime import datetime

import pytest

from helpers.nights import DAY, daily, last_nights, run_at
from helpers.sandbox import HOLD, NX, fake_clock, iso, minute_ago, schedule

HEALTHY = ("ok", "running", "new")
COLOUR = re.compile(r"\x1b\[\d*m")


def rare(command):
    """Give a line that has not been due for a month."""
    return f"{schedule(minute_ago(30 * 24 * 60))} noexcuses {command}"


def rows(host, *args, **options):
    """Give the rows as JSON, and check that the exit status agrees with them."""
    result = host.nx("--json", "--status", *args, status=None, **options)
    found = json.loads(result.out)
    is_healthy = all(row["state"] in HEALTHY for row in found)
    assert result.returncode == (0 if is_healthy else 1), result.err
    return found


def only_row(host, *args, **options):
    (row,) = rows(host, *args, **options)
    return row


def follow_remedy(host, row):
    host.sh(row["remedy"])
    host.settle()


def on_terminal(host, columns, **options):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    host.nx("--status", stdout=terminal, status=None, **options)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, suppress(OSError):
        while chunk := file.read(4096):
            shown += chunk
    return shown.decode()


def test_nothing_to_show_is_healthy(host):
    assert rows(host) == []
    result = host.nx("--status")
    assert result.out == "" and "no guarded lines" in result.err


def test_new(host, job):
    host.crontab(rare(job), "@daily true", age=0)
    row = only_row(host)
    assert (row["state"], row["last_success"], row["usual_time"]) == ("new", None, None)
    assert not job.starts


def test_a_cancelled_last_run_is_healthy_but_named(host, job):
    host.crontab(rare(job), age=0)
    host.fail(job)
    host.nx("-k", "all")
    assert only_row(host)["last_success"] is None
    assert "last run was cancelled" in host.nx("--status").out


def test_a_line_with_two_jobs_shows_both(host):
    host.crontab(rare("echo first; noexcuses echo second"), age=0)
    assert "echo first; noexcuses echo second" in host.nx("--status").out


def test_a_line_that_was_added_after_its_last_time_is_new(host, job):
    host.use_system_crontabs()
    host.crontab(f"{daily(last_nights()[0])} noexcuses {job}", age=0)
    assert only_row(host)["state"] == "new"


@pytest.mark.needs("faketime")
def test_ok_with_all_its_facts(host):
    night = last_nights()[0]
    host.crontab(f"{daily(night)} noexcuses sleep 0.1 >>log")
    run_at(host, "noexcuses sleep 0.1 >>log", night)
    row = only_row(host, "1d")
    assert night <= datetime.fromisoformat(row["last_success"]).timestamp() < night + 60
    assert 0.1 <= row["usual_time"] < 60
    expected = {
        "state": "ok",
        "where": "/var/copies/root line 2",
        "user": "root",
        "schedule": daily(night),
        "command": "noexcuses sleep 0.1 >>log",
        "next": iso(night + DAY),
        "outstanding": 0,
        "missed": 0,
        "unsure": 0,
        "error": None,
    }
    assert {name: row[name] for name in expected} == expected


@pytest.mark.needs("faketime")
def test_the_last_success_of_a_rare_line_is_found_before_the_period(host):
    due = minute_ago(30 * 24 * 60)
    host.crontab(f"{schedule(due)} noexcuses true")
    run_at(host, "noexcuses true", due)
    row = only_row(host)
    assert row["state"] == "ok" and row["last_success"][:16] == iso(due)[:16]


def test_running(box, host):
    job = box.job(body=HOLD, allowed=True)
    host.crontab(rare(job))
    host.start(NX, job)
    job.started()
    row = only_row(host)
    assert (row["state"], row["outstanding"]) == ("running", 0)


def test_failing_until_its_remedy_is_followed(box, host):
    job = box.job(body="echo connecting >&2; echo connection refused >&2")
    host.crontab(rare(job), age=0)
    host.fail(job)
    host.fail(job)
    row = only_row(host)
    assert (row["state"], row["outstanding"]) == ("failing", 2)
    assert row["error"] == "exit 3: connection refused"
    _, line, reason, remedy = host.nx("--status", status=1).out.splitlines()
    assert line.split()[:2] == ["failing", "xx"] and line.endswith(job.path)
    assert re.search("2 runs outstanding, next attempt .*connection refused", reason)
    assert remedy.strip() == row["remedy"]
    job.allow()
    follow_remedy(host, row)
    row = only_row(host)
    assert (row["state"], row["error"], row["last_runs"]) == ("ok", None, "..")


def test_failing_when_the_last_run_has_expired(box, host):
    job = box.job(body="echo disk full >&2")
    host.crontab(rare(f"--expire 1s {job}"))
    host.nx("--expire", "1s", job, status=None)
    host.settle()
    row = only_row(host)
    assert (row["state"], row["outstanding"]) == ("failing", 0)
    assert "expired" in row["reason"] and "disk full" in row["error"]
    assert "disk full" in host.sh(row["remedy"]).out


def test_a_recovery_in_progress_is_shown_in_its_lines_row(box, host):
    job = box.job(body=HOLD, allowed=True)
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}")
    host.nx("-R", "1h")
    job.started()
    assert only_row(host)["state"] == "running"


def test_failing_when_the_rest_of_the_line_has_failed(host, job):
    host.crontab(rare(f"{job} && false"))
    host.sh(f"noexcuses {job} && false", status=75)
    job.allow()
    host.nx("-x", "all")
    host.settle()
    row = only_row(host)
    assert row["state"] == "failing" and "the rest of its line" in row["reason"]


@pytest.mark.needs("faketime")
def test_slow_takes_an_earlier_success_and_over_a_minute(box, host):
    job, first = box.job(body=HOLD, allowed=True), box.job("first", body=HOLD)
    host.crontab(rare(job), rare(first))
    job.release()
    host.nx(job)
    (job.dir / "released").unlink()
    host.start(NX, job)
    host.start(NX, first)
    job.started(2)
    first.started()
    assert [row["state"] for row in rows(host, env=fake_clock("+20"))] == ["running"] * 2
    slow, other = rows(host, env=fake_clock("+300"))
    assert (slow["state"], other["state"]) == ("slow", "running") and job.path in slow["command"]


def test_stopped(host, job):
    host.crontab(rare(job))
    host.fail(job)
    host.reboot()
    row = only_row(host)
    assert (row["state"], row["outstanding"]) == ("stopped", 1)
    assert len(job.starts) == 1 and not host.processes()
    job.allow()
    follow_remedy(host, row)
    assert only_row(host)["state"] == "ok"


def test_held(box, host):
    job = box.job(body="cat >/dev/null")
    host.crontab(rare(job))
    reader, writer = os.pipe()
    os.write(writer, b"a beginning")
    host.start(NX, job, stdin=reader)
    os.close(reader)
    job.started()
    host.reboot()
    os.close(writer)
    row = only_row(host)
    assert row["state"] == "held" and "input" in row["reason"]
    job.allow()
    follow_remedy(host, row)
    assert len(job.successes) == 1


@pytest.mark.needs("faketime")
def test_missed(box, host):
    job, nights = box.job(allowed=True), last_nights()
    host.use_system_crontabs()
    host.crontab(f"{daily(nights[0])} noexcuses {job}")
    run_at(host, f"noexcuses {job}", nights[1])
    host.reboot()
    row = only_row(host, "2d")
    assert (row["state"], row["missed"], row["last_runs"]) == ("missed", 1, ".m")
    follow_remedy(host, row)
    assert only_row(host, "2d")["state"] == "ok" and len(job.successes) == 2


def test_unsure(box, host):
    job = box.job(allowed=True)
    host.use_system_crontabs()
    host.crontab(f"{schedule(minute_ago(30))} noexcuses {job}", age=DAY)
    row = only_row(host)
    assert (row["state"], row["missed"], row["unsure"]) == ("unsure", 0, 1)
    assert host.sh(row["remedy"]).out.endswith(f"{job}\n") and not job.starts
    host.sh(row["remedy"].replace(" -M ", " -R "))
    host.settle()
    assert only_row(host)["state"] == "ok" and len(job.successes) == 1


@pytest.mark.needs("faketime")
def test_an_older_miss_is_counted_within_the_period_and_is_healthy(host):
    nights = last_nights()
    host.crontab(f"{daily(nights[0])} noexcuses true")
    run_at(host, "noexcuses true", nights[2], nights[0])
    row = only_row(host, "3d")
    assert (row["state"], row["missed"], row["last_runs"]) == ("ok", 1, ".m.")
    assert only_row(host, "1d")["missed"] == 0


def test_a_crontab_that_cron_ignores_for_a_bad_line_is_unhealthy(host):
    host.crontab("0 0 * * monday true", rare("true"))
    result = host.nx("--status", status=1)
    assert "monday" in result.out + result.err


def test_a_remedy_can_be_pasted_from_a_narrow_terminal(host):
    host.crontab(f"{schedule(minute_ago(30))} noexcuses true {'--long-option ' * 6}")
    remedy = on_terminal(host, 80).splitlines()[-1].strip()
    assert remedy.startswith("noexcuses ") and " -R " in remedy


def test_a_command_is_shown_with_the_quotes_that_its_words_need(host):
    host.crontab(rare("sh -c 'a 1; b'"), rare("'a 2; b'"), age=0)
    _, first, second = host.nx("--status").out.splitlines()
    assert first.endswith("  sh -c 'a 1; b'") and second.endswith("  a 2; b")


def test_a_bad_period_is_refused(host):
    result = host.nx("--status", "soon", status=None)
    assert result.returncode and "soon" in result.err and result.out == ""


def test_an_outstanding_job_without_a_line_has_one_row(host, job):
    host.nx("true")
    host.fail(job)
    host.fail(job)
    row = only_row(host)
    assert (row["state"], row["command"], row["outstanding"]) == ("failing", job.path, 2)
    assert row["where"] is row["schedule"] is row["next"] is None


def test_unhealthy_rows_come_first_and_the_others_keep_their_order(host, job):
    host.crontab(rare("true b"), rare(job), rare("true a"), age=0)
    host.nx("true", "a")
    host.fail(job)
    assert [row["state"] for row in rows(host)] == ["failing", "new", "ok"]
    table = host.nx("--status", status=1).out
    assert re.findall(r"(?m)^\w+", table) == ["STATE", "failing", "new", "ok"]


class TestTerminal:
    ARGUMENT = "a" * 70

    @pytest.fixture(autouse=True)
    def long_lines(self, box, host):
        job = box.job(body=rf"printf 'no \033[2Jroute {'to host ' * 30}\n' >&2")
        host.crontab(rare(f"{job} {self.ARGUMENT}"), rare("true"))
        host.fail(job, self.ARGUMENT)

    @pytest.mark.parametrize("columns", [80, 200])
    def test_the_table_fits(self, host, columns):
        shown = COLOUR.sub("", on_terminal(host, columns))
        assert max(map(len, shown.splitlines())) <= columns
        assert "/bin/job" in shown and "noexcuses -x" in shown
        assert (self.ARGUMENT in shown) == (columns == 200)

    def test_colour_is_for_a_terminal_without_no_color(self, host):
        assert COLOUR.search(on_terminal(host, 80))
        assert "\x1b" not in on_terminal(host, 80, env={"NO_COLOR": "1"})

    def test_a_pipe_gets_whole_lines_and_no_escapes(self, host):
        shown = host.nx("--status", status=1).out
        assert self.ARGUMENT in shown and "\x1b" not in shown


@pytest.mark.needs("root")
def test_root_sees_every_users_rows_and_a_user_only_their_own(box, host):
    job = box.job(body="echo no tablespace >&2")
    host.crontab(rare("true"))
    host.crontab(rare(job), user="dba")
    host.crontab(rare("true"), user="eve")
    host.fail(job, user="dba")
    failing, *others = rows(host)
    assert failing["user"] == "dba" and "no tablespace" in failing["error"]
    assert sorted(row["user"] for row in others) == ["eve", "root"]
    assert f"(dba) {job}" in host.nx("--status", status=1).out
    assert only_row(host, user="eve")["user"] == "eve"
    job.allow()
    follow_remedy(host, failing)
    assert len(job.successes) == 1


def test_the_remedy_for_unsure_runs_shows_no_older_one(host):
    minutes = ",".join(schedule(minute_ago(age)).split()[0] for age in (26, 23, 20))
    host.use_system_crontabs()
    host.crontab(f"{minutes} * * * * noexcuses true", age=25 * 60)
    assert len(host.sh(only_row(host)["remedy"]).out.splitlines()) == 2


@pytest.mark.needs("root")
@pytest.mark.parametrize("fate", ["untouched", "in a closed folder", "rewritten", "removed"])
def test_a_retry_that_cannot_write_its_file_fails_unless_the_file_has_moved_on(box, host, fate):
    job = box.job(body="echo data")
    file = box.folder("dumps", 0o700 if fate == "in a closed folder" else 0o755) / "dump"
    host.crontab(rare(f"-U dba {job} >{file}"))
    host.sh(f"noexcuses -U dba {job} >{file}", status=75)
    if fate == "rewritten":
        file.write_text("newer\n")
    elif fate == "removed":
        file.unlink()
    job.allow()
    host.nx("-x", "all")
    host.settle()
    (row,) = rows(host)
    if fate in ("rewritten", "removed"):
        assert row["state"] == "ok"
    else:
        assert row["state"] == "failing" and f"{file}: Permission denied" in row["reason"]
        assert host.sh(row["remedy"]).out == "data\n"
