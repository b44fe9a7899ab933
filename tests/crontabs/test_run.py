"""--run."""

import psutil
import pytest

from helpers.nights import daily, last_nights, minutes_of
from helpers.sandbox import iso, kill, minute_ago, schedule, stamp, until

RECORD = """{
id; pwd; umask; printf '<%s>' "$@"; cat
env | grep -v -e FAKE -e LD_PRELOAD -e ^NOEXCUSES_ | sort
} >"$HOME/new.$1"; mv "$HOME/new.$1" "$HOME/record.$1"
"""


def take_records(box):
    records = {}
    for path in box.dir.glob("*/record.*"):
        records[path.name] = path.read_text()
        path.unlink()
    return records


@pytest.mark.slow
@pytest.mark.needs("root", "cron", "faketime")
def test_a_line_gets_what_the_real_cron_gives_it(box, host):
    record, due = box.script("record", RECORD), minute_ago(5)
    when = schedule(due)
    host.crontab(
        f"{when} record plain $0 ~ $LATER",
        'LATER = " two  words "',
        "LITERAL=$HOME/bin",
        rf"{when} record input 100\% %one%two \% three",
        f"{when} noexcuses record guarded%text",
        "SHELL=/bin/bash",
        f"HOME={box.folder('elsewhere')}",
        f"{when} record bash $0 {{a,b}}",
        user="dba",
    )
    (box.dir / "cron.d/app").write_text(f"{when} eve {record} system\n")
    names = ("plain", "input", "guarded", "bash", "system")
    cron = host.cron(due)
    until(lambda: len(list(box.dir.glob("*/record.*"))) == len(names), "cron's runs")
    until(lambda: not psutil.Process(cron.pid).children())
    kill(cron.pid)
    host.settle()
    by_cron = take_records(box)
    for name in names:
        options = {"env": {"CALLERS": "x"}, "cwd": "/", "umask": 0o077, "input": "typed"}
        host.nx("--run", f"record {name}", **options)
    assert take_records(box) == by_cron


def test_the_output_and_the_status_are_the_callers(box, host):
    host.crontab("@daily echo out; echo err >&2; exit 7", "@daily touch other")
    result = host.nx("--run", "echo out", status=7)
    assert (result.out, result.err) == ("out\n", "err\n")
    assert not box.mails() and not list(box.home().iterdir()) and not host.states()


def test_a_program_on_the_callers_path_alone_is_not_found(box, host, job):
    (box.dir / "cron.d/app").write_text("@daily root job\n")
    assert "not found" in host.nx("--run", "job", status=127).err
    assert not job.starts


def test_a_guarded_line_that_fails_is_retried(host, job):
    host.crontab(f"@reboot noexcuses {job}")
    host.nx("--run", job, status=75)
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1


def test_several_matching_lines_are_listed_and_none_is_run(box, host):
    host.crontab("@daily touch one", "@daily noexcuses touch two", "@daily mkdir three")
    said = host.nx("--run", "touch", status=1).err
    assert "line 2: touch one" in said and "line 3: noexcuses touch two" in said
    assert "three" not in said and not list(box.home().iterdir())


@pytest.mark.parametrize("text", ["typo", "retired", "MODE", ""])
def test_text_that_is_in_no_command_runs_nothing(box, host, text):
    host.crontab("MODE=x", "#@daily touch retired", "@daily touch one")
    result = host.nx("--run", text, status=None)
    assert result.returncode and text in result.err and result.err.startswith("noexcuses: ")
    assert not list(box.home().iterdir()) and not host.spooled()


def test_a_shell_that_is_missing_is_named(host):
    host.crontab("SHELL=/bin/gone", "@daily true")
    result = host.nx("--run", "true", status=None)
    assert result.returncode and "/bin/gone" in result.err


@pytest.mark.needs("root")
def test_a_user_runs_only_their_own_lines(box, host):
    host.crontab("@daily id -un", user="dba")
    (box.dir / "cron.d/app").write_text("@daily root id -un\n")
    assert host.nx("--run", "id -un", user="dba").out == "dba\n"
    assert host.nx("-U", "dba", "--run", "id -un").out == "dba\n"
    assert host.nx("--run", "id -un", user="eve", status=1).out == ""


def test_at_runs_a_line_for_a_past_time(box, host):
    job, nights = box.job(allowed=True), last_nights()
    host.crontab(f"{daily(nights[0])} noexcuses {job}")
    host.nx("--run", "job", "--at", stamp(nights[1])[:16])
    assert minutes_of(job) == [iso(nights[1])]
    (missed,) = host.missed("2d")
    assert missed.startswith(stamp(nights[0]))


@pytest.mark.parametrize(
    ("command", "files"),
    [
        (r"job > db-$(date +\%F)", []),
        (r"'job > db-`date +\%F`'", []),
        (r"'job > db-$(date -d @$NOEXCUSES_EPOCH +\%F)'", ["db-2026-03-04"]),
    ],
)
def test_at_never_writes_todays_dated_file(box, host, command, files):
    box.job(allowed=True)
    host.crontab(f"0 6 * * * noexcuses {command}")
    host.nx("--run", "job", "--at", "2026-03-04 06:00", status=int(not files))
    assert [path.name for path in box.home().glob("db-*")] == files


def test_at_does_not_double_an_outstanding_run(host, job):
    night = last_nights()[1]
    host.crontab(f"{daily(night)} noexcuses {job}")
    host.nx("--run", "job", "--at", iso(night), status=75)
    assert "-x " in host.nx("--run", "job", "--at", iso(night), status=1).err
    assert len(job.starts) == 1


@pytest.mark.parametrize(
    ("time", "status", "words"),
    [
        ("2026-03-04 07:00", 1, "at 2026-03-04 06:00:00 and 2026-03-05 06:00:00"),
        ("2999-03-04 06:00", 1, "future"),
        ("0001-01-01", 2, "bad time"),
        ("2026-02-30 06:00", 2, "bad time"),
        ("yesterday", 2, "bad time"),
    ],
)
def test_at_refuses_a_time_at_which_the_line_was_not_due(host, job, time, status, words):
    host.crontab(f"0 6 * * * noexcuses {job}")
    assert words in host.nx("--run", "job", "--at", time, status=status).err
    assert job.starts == []
