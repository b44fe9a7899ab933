"""Converted lines through failures and missed runs: dates, reports, and other wrappers."""

import fcntl
import gzip
import shutil
import time
from contextlib import contextmanager

import psutil
import pytest

from helpers.nights import DAY, assert_nothing_missed, daily, last_nights, recover, run_by_cron
from helpers.sandbox import HOLD, NX, until

pytestmark = pytest.mark.needs("faketime")


@pytest.fixture
def nights():
    """Four nights, oldest first."""
    return last_nights()[3::-1]


def install(host, command, nights):
    """Convert and install a nightly line, and give the command that cron's shell would get."""
    when = daily(nights[0])
    output = host.nx("--convert", "-", input=f"{when} {command}\n").out
    assert host.nx("--convert", "-", input=output).out == output
    row = output.splitlines()[0]
    assert NX in row
    host.crontab(row)
    return row.removeprefix(when).strip().replace("\\%", "%")


def fail_then_miss(host, command, nights, job):
    """Have the first half of the nights fail and the others be missed, and then make all good."""
    for night in nights[: len(nights) // 2]:
        run_by_cron(host, command, night)
    assert len(job.starts) == len(nights) // 2
    host.reboot()
    job.allow()
    host.nx("-x", "all")
    recover(host, period=f"{len(nights)}d")
    assert len(job.successes) == len(nights)
    assert_nothing_missed(host, period=f"{len(nights)}d")


def day_of(instant):
    return time.strftime("%Y-%m-%d", time.gmtime(instant))


@pytest.mark.parametrize(
    ("shape", "days_back", "program"),
    [
        (r"job | gzip > db-$(date +\%F).gz", 0, "date"),
        (r"job | gzip > db-`date -u -d yesterday +\%F`.gz", 1, "date"),
        (r"""job | gzip > "db-$(date -d '2 days ago' +\%F).gz" """, 2, "busybox"),
        (r"cd . && export D=$(date -I); job | gzip > db-$D.gz", 0, "date"),
    ],
)
def test_each_night_writes_its_own_file(box, host, nights, shape, days_back, program):
    if program == "busybox":
        box.script("date", f'exec {shutil.which("busybox")} date "$@"')
    job = box.job(body='test -e allowed && echo "$NOEXCUSES_SCHEDULED"')
    fail_then_miss(host, install(host, shape, nights), nights, job)
    files = {path.name: gzip.decompress(path.read_bytes()) for path in box.home().glob("db-*")}
    assert {name: data[:10].decode() for name, data in files.items()} == {
        f"db-{day_of(night - days_back * DAY)}.gz": day_of(night) for night in nights
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "2024-03-15T02:00"),
        ("-u --date=tomorrow", "2024-03-16T02:00"),
        ("--date '-3 hours'", "2024-03-14T23:00"),
        ("-d 'last week'", "2024-03-08T02:00"),
        ("-d '1 month ago'", "2024-02-15T02:00"),
        ("-d 'next year'", "2025-03-15T02:00"),
    ],
)
def test_a_relative_date_counts_from_the_runs_time(box, host, options, expected):
    job, night = box.job(allowed=True), 1710468000
    command = install(host, rf"job $(date {options} +\%FT\%R)", [night])
    run_by_cron(host, command, night)
    assert job.successes[0].endswith(f" {expected}")
    assert "NOEXCUSES_" in command


@pytest.mark.parametrize(
    "report",
    ["curl -fsS -m 10 -o /dev/null https://ping.invalid/a", "wget -qO- https://ping.invalid/a"],
)
def test_a_failed_report_does_not_repeat_the_job(box, host, job, nights, report):
    monitor = box.job(report.split()[0])
    command = install(host, f"job && {report}", nights[2:])
    assert command == f"{NX} job && {report}"
    fail_then_miss(host, command, nights[2:], job)
    assert len(monitor.starts) == 2


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("job && touch /var/ok && logger done", "W job && touch /var/ok && logger done"),
        ("cd a && job >> log && echo ok", "W 'cd a && job >> log' && echo ok"),
        ("cd a && job && touch ok", "cd a && W job && touch ok"),
        ("job && curl -T dump ftp://far/", "W 'job && curl -T dump ftp://far/'"),
        ("job && curl -d @dump http://far/", "W 'job && curl -d @dump http://far/'"),
        ("job && wget -O f http://far/", "W 'job && wget -O f http://far/'"),
        (
            "job && wget --output-document=- http://far/",
            "W job && wget --output-document=- http://far/",
        ),
        ("job && curl -so/tmp/f http://far/", "W 'job && curl -so/tmp/f http://far/'"),
        ("job && curl -so- http://far/", "W job && curl -so- http://far/"),
        ("job && timeout 9 curl http://far/", "W job && timeout 9 curl http://far/"),
        ("job | msmtp me", "W job | msmtp me"),
        ("curl -fsS http://far/task", "W curl -fsS http://far/task"),
    ],
)
def test_only_a_report_stays_outside(host, command, expected):
    output = host.nx("--convert", "-", input=f"@daily {command}\n").out
    assert output.splitlines()[0].replace(NX, "W") == f"@daily {expected}"


@pytest.mark.needs("cronic")
def test_a_job_inside_cronic_is_retried_and_made_up(host, job, nights):
    command = install(host, "cronic job", nights[2:])
    assert command == f"cronic {NX} job"
    fail_then_miss(host, command, nights[2:], job)


@pytest.mark.parametrize("locker", ["flock -n lock", "run-one"])
def test_retries_and_made_up_runs_take_turns_at_a_lock(box, host, nights, locker):
    job = box.job(body="sleep 0.2")
    fail_then_miss(host, install(host, f"{locker} job", nights), nights, job)
    assert not job.overlaps and "skipped" not in host.events()


@contextmanager
def locked(path):
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def test_a_busy_flock_skips_the_run_and_its_report(box, host, job, nights):
    command = install(host, f"flock -n lock job && touch {box.home()}/ok", nights[3:])
    with locked(box.home() / "lock"):
        run_by_cron(host, command, nights[3])
    assert job.starts == [] and host.events() == ["skipped"] and not (box.home() / "ok").exists()
    assert_nothing_missed(host)


def test_a_retry_waits_for_flock(box, host, job, nights):
    host.sh(install(host, "flock -n lock job", nights), status=75)
    daemon = psutil.Process(host.await_daemon())
    job.allow()
    with locked(box.home() / "lock"):
        host.nx("-x", "all")
        until(lambda: any(file.path.endswith("/lock") for file in daemon.open_files()))
        assert len(job.starts) == 1
    host.settle()
    assert len(job.successes) == 1


@pytest.mark.parametrize("locker", ["flock -n lock", "run-one"])
def test_a_run_is_skipped_while_another_is_at_work(box, host, nights, locker):
    job = box.job(body=HOLD, allowed=True)
    command = install(host, f"{locker} job", nights)
    first = host.start("sh", "-c", command)
    job.started()
    host.sh(command)
    host.sh("flock -n lock true", status=int(locker.startswith("flock")))
    job.release()
    first.wait()
    assert len(job.starts) == 1 and sorted(host.events()) == ["skipped", "succeeded"]


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("W 'sync && curl -fsS http://far/'", 0, "write: W sync && curl -fsS http://far/"),
        (r"W 'sync > $(date +\%F)'", 0, r"'sync > $(date -d @$NOEXCUSES_EPOCH +\%F)'"),
        (r"W sync $(date +\%F)", 0, r"write: W 'sync $(date -d @$NOEXCUSES_EPOCH +\%F)'"),
        ("W flock -n lock true", 0, "--flock FILE --skip-if-busy"),
        ("W cronic true", 1, "write: cronic W true"),
    ],
)
def test_check_shows_the_rewrite_of_a_guarded_line(host, command, status, words):
    result = host.nx("--check", "-", input=f"@daily {NX}{command[1:]}\n", status=status)
    assert words in result.err.replace(NX, "W")
