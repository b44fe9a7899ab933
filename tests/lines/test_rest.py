"""After a retry's success, the rest of its pipeline and && chain runs once."""

import gzip
import signal

import psutil
import pytest

from helpers.nights import run_by_cron
from helpers.sandbox import HOLD, NX, USERS, iso, kill, lines, minute_ago, schedule, stamp, until

LINE = "noexcuses dump | gzip > f && upload"
DUMP = "".join(f"{n}\n" for n in range(1, 100_001))
WHOLE = "the whole dump"
WAIT = "until test -e ~/go; do sleep 0.1; done"
shells = pytest.mark.parametrize("shell", ["sh", "bash"])


@pytest.fixture(autouse=True)
def dump(box):
    """A job that writes half a dump and fails, until it is allowed to write a whole one."""
    box.script("upload", "cp f ~/uploaded.$$")
    return box.job("dump", "if test -e allowed; then seq 100000; else echo half; fi")


def brief(text):
    """Stand for a dump in a few words, as pytest is slow to compare long texts."""
    return text.replace(DUMP, WHOLE)[:200]


def unzip(path):
    return brief(gzip.decompress(path.read_bytes()).decode())


def uploads(box, user="root"):
    return [unzip(path) for path in box.home(user).glob("uploaded.*")]


def unzipped(box, user="root"):
    return unzip(box.home(user) / "f")


def fail(host, line, **options):
    """Run a line whose job fails, and give the id of the run."""
    host.sh(line, status=None, **options)
    (run,) = host.jobs()
    return run["id"]


def succeed(host, dump):
    dump.allow()
    host.nx("-x", "all")
    host.settle()


@shells
def test_the_retry_leaves_a_good_file_and_one_upload(box, host, dump, retry, shell):
    first = host.sh(LINE, shell=shell, status=None)
    assert first.returncode and first.err == "" and uploads(box) == []
    dump.allow()
    retry()
    assert unzipped(box) == WHOLE and uploads(box) == [WHOLE]
    assert host.events() == ["failed", "succeeded"]
    assert box.mails() == [] and host.spooled() == [host.log_path()]


def test_the_rest_runs_inside_a_shell_that_the_line_starts(box, host, dump):
    fail(host, f"cd . && nice sh -c '{LINE}' >/dev/null")
    assert uploads(box) == []
    succeed(host, dump)
    assert uploads(box) == [WHOLE]


@pytest.mark.slow
@pytest.mark.needs("root", "cron", "faketime")
@shells
def test_so_it_does_under_cron(box, host, dump, retry, shell):
    due = minute_ago(5)
    host.crontab(f"SHELL=/bin/{shell}", f"{schedule(due)} {LINE}", user="dba")
    cron = host.cron(due)
    until(lambda: host.events("dba") == ["failed"])
    until(lambda: not psutil.Process(cron.pid).children())
    kill(cron.pid)
    assert uploads(box, "dba") == []
    dump.allow()
    retry()
    assert unzipped(box, "dba") == WHOLE and uploads(box, "dba") == [WHOLE]
    assert [path.stat().st_uid for path in box.home("dba").glob("uploaded.*")] == [USERS["dba"]]
    assert box.mails() == []


@shells
def test_a_first_success_leaves_the_rest_to_its_shell(box, host, dump, shell):
    dump.allow()
    host.sh(LINE, shell=shell)
    host.settle()
    assert uploads(box) == [WHOLE]


def test_neither_a_failed_retry_nor_a_cancelled_run_gets_to_the_rest(box, host):
    fail(host, LINE)
    host.nx("-x", "all")
    until(lambda: host.events() == ["failed"] * 2)
    host.nx("-k", "all")
    host.settle()
    assert uploads(box) == []


@shells
@pytest.mark.parametrize(
    "line",
    [
        "noexcuses dump | cat | gzip > f && upload",
        "noexcuses dump 2>&1 | gzip > f && upload",
        "noexcuses dump 2>/dev/null | gzip > f && test -s f && upload",
        "noexcuses dump > plain && gzip < plain > f && upload",
        "noexcuses --silent dump | gzip > f && upload",
        "noexcuses --lock db --timeout 60 dump | gzip > f && upload",
        "noexcuses dump | (gzip > f) && { upload; }",
        "if false; then exec true; fi; noexcuses dump | gzip > f && upload",
        "true && A=1 noexcuses dump | gzip > 'f' && upload # nightly",
        "export NAME=f; noexcuses dump | gzip > $NAME && upload",
        "echo input | noexcuses dump | gzip > f && upload",
        "noexcuses dump | gzip > f && noexcuses upload",
    ],
)
@pytest.mark.crossed
def test_other_shapes_of_the_line(box, host, dump, line, shell):
    fail(host, line, shell=shell)
    assert uploads(box) == []
    succeed(host, dump)
    assert uploads(box) == [WHOLE] and box.mails() == []


def test_what_follows_the_chain_is_not_repeated(box, host, dump):
    fail(host, f"echo before >>said; {LINE} || echo instead >>said; echo after >>said")
    succeed(host, dump)
    assert lines(box.home() / "said") == ["before", "instead", "after"]
    assert uploads(box) == [WHOLE]


def test_the_rest_has_the_lines_shell_folder_and_environment(box, host, dump, retry):
    work = box.folder("work")
    rest = 'echo "${BASH_VERSION:+bash} $(umask) $KEPT $CHANGED $(printenv OWN)" > seen'
    line = f"umask 027; cd {work} && OWN=job CHANGED=job noexcuses dump >/dev/null && {rest}"
    fail(host, line, shell="bash", env={"KEPT": "kept", "CHANGED": "shell"})
    dump.allow()
    retry(env={"KEPT": "admin"})
    assert lines(work / "seen") == ["bash 0027 kept shell "]


def test_stderr_stays_out_of_the_pipe_and_is_mailed(box, host, retry):
    box.script("noisy", "echo a warning >&2; exec dump")
    fail(host, "noexcuses noisy | gzip > f && upload")
    (box.dir / "dump.d/allowed").touch()
    retry()
    (mail,) = box.mails()
    assert uploads(box) == [WHOLE] and mail.partition("\n\n")[2] == "a warning\n"


def test_what_the_rest_prints_is_mailed(box, host, dump):
    fail(host, "noexcuses dump | wc -l")
    succeed(host, dump)
    (mail,) = box.mails()
    assert mail.partition("\n\n")[2] == "100000\n"


def test_a_filter_that_finds_nothing_has_not_failed(box, host, dump):
    fail(host, "noexcuses dump | grep error")
    succeed(host, dump)
    assert host.events() == ["failed", "succeeded"] and box.mails() == []


@pytest.mark.parametrize(
    ("line", "is_reported"),
    [
        ("noexcuses dump | grep -v noise > f && false", True),
        ("noexcuses dump | grep noise > f && false", False),
        ("noexcuses dump | grep 1 | sh -c 'exit 1'", True),
        ("noexcuses dump > f && sh -c 'exit 75' >> noexcuses-up.log", True),
    ],
)
def test_only_a_filters_or_a_wrappers_own_status_is_excused(host, dump, line, is_reported):
    fail(host, line)
    succeed(host, dump)
    assert ("undelivered" in host.events()) == is_reported


def test_a_rest_that_fails_is_reported_and_the_job_is_not_repeated(box, host, dump, retry):
    box.script("upload", "echo try >>tries; echo no route >&2; exit 7")
    run = fail(host, LINE)
    dump.allow()
    retry()
    assert len(dump.successes) == 1 and lines(box.home() / "tries") == ["try"]
    assert host.events() == ["failed", "undelivered", "succeeded"]
    (mail,) = box.mails()
    assert "gzip > f && upload" in mail and "no route" in mail and f"--output {run}" in mail
    assert WHOLE in brief(host.nx("--output", run).out)


def test_a_file_that_was_touched_meanwhile_is_not_uploaded(box, host, dump):
    run = fail(host, "noexcuses dump > f && upload")
    (box.home() / "f").write_text("another's")
    succeed(host, dump)
    assert uploads(box) == [] and "undelivered" in host.events()
    assert brief(host.nx("--output", run).out) == WHOLE


def test_a_run_that_waits_for_a_lock_finishes_its_line(box, host, dump):
    holder = box.job("holder", WAIT, allowed=True)
    host.start(NX, "--lock", "db", holder)
    holder.started()
    dump.allow()
    shell = host.start("sh", "-c", "noexcuses --lock db dump | gzip > f && upload")
    until(lambda: len(host.jobs()) == 2)
    (box.home() / "go").touch()
    shell.communicate()
    host.settle()
    assert uploads(box) == [WHOLE]


@pytest.mark.slow
def test_each_queued_run_finishes_its_own_line(box, host, dump):
    for day in range(7):
        host.sh(
            "noexcuses dump | wc -l > $DAY && echo $DAY >>days", status=None, env={"DAY": f"d{day}"}
        )
    succeed(host, dump)
    days = sorted(lines(box.home() / "days"))
    assert days == [f"d{day}" for day in range(7)]
    assert [lines(box.home() / day) for day in days] == [["100000"]] * 7


@pytest.mark.parametrize("lost", ["machine", "daemon"])
def test_a_rest_that_is_cut_short_runs_again_without_the_job(box, host, dump, lost):
    box.script("slowly", f"exec 9>lock; flock -n 9 || touch overlap; touch begun; {WAIT}; upload")
    fail(host, "noexcuses dump | gzip > f && slowly")
    (run,) = host.jobs()
    dump.allow()
    host.nx("-x", "all")
    until((box.home() / "begun").exists)
    if lost == "machine":
        host.reboot()
    else:
        kill(run["pid"])
    host.nx("-x", "all")
    (box.home() / "go").touch()
    host.settle()
    assert len(dump.successes) == 1 and not (box.home() / "overlap").exists()
    assert unzipped(box) == WHOLE and set(uploads(box)) == {WHOLE}


def test_a_wrapper_that_is_stopped_lets_nothing_be_uploaded(box, host):
    slow = box.job("slow", f"echo half; {WAIT}")
    shell = host.start("sh", "-c", "noexcuses slow | gzip > f && upload")
    slow.started()
    kill(host.jobs()[0]["pid"], signal.SIGTERM)
    shell.communicate()
    assert uploads(box) == [] and len(host.states()) == 1


@pytest.mark.parametrize("ending", ["-k all", "--latest dump"])
def test_a_rest_that_is_still_owed_when_its_run_is_ended_is_reported(box, host, dump, ending):
    box.script("slowly", f"touch begun; {WAIT}; upload")
    fail(host, "noexcuses --latest dump | gzip > f && slowly")
    dump.allow()
    host.nx("-x", "all")
    until((box.home() / "begun").exists)
    host.reboot()
    host.nx(*ending.split())
    host.settle()
    (mail,) = box.mails()
    assert "the rest of its line was not finished" in mail and "slowly" in mail
    assert "undelivered" in host.events() and uploads(box) == []


def test_a_shutdown_during_the_rest_leaves_it_owed(box, host, dump):
    box.script("slowly", f"touch begun; {WAIT}; upload")
    fail(host, "noexcuses dump | gzip > f && slowly")
    (run,) = host.jobs()
    dump.allow()
    host.nx("-x", "all")
    until((box.home() / "begun").exists)
    kill(run["pid"], signal.SIGTERM)
    host.reboot()
    (box.home() / "go").touch()
    succeed(host, dump)
    assert len(dump.successes) == 1 and uploads(box) == [WHOLE]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("NAME=f; noexcuses dump | cat > $NAME", "$NAME"),
        (". ./settings; noexcuses dump | cat > $NAME", "$NAME"),
        ("{ noexcuses dump; } | cat > f", "group"),
        ("(noexcuses dump; true) | cat > f", "group"),
        ("timeout 60 noexcuses dump | cat > f", "another program"),
        ("set -u; noexcuses dump | cat > f", "changes its shell"),
    ],
)
def test_a_rest_that_cannot_be_reproduced_is_left_and_check_says_so(box, host, dump, line, reason):
    (box.home() / "settings").write_text("NAME=f\n")
    run = fail(host, line)
    succeed(host, dump)
    assert lines(box.home() / "f") == ["half"]
    assert brief(host.nx("--output", run).out) == WHOLE
    host.use_system_crontabs()
    host.crontab(f"@daily {line}")
    problems = host.nx("--check", status=1).err
    assert "steps after the job" in problems and reason in problems


def test_check_accepts_a_rest_that_can_be_reproduced(host):
    host.use_system_crontabs()
    host.crontab(f"@daily {LINE}")
    assert "rest of the line" not in host.nx("--check").err


def test_a_script_keeps_its_own_pipeline(box, host, dump):
    host.run(box.script("nightly", "noexcuses dump | cat > f && touch finished"))
    (box.home() / "finished").unlink()
    succeed(host, dump)
    assert lines(box.home() / "f") == ["half"] and not (box.home() / "finished").exists()


@pytest.mark.needs("faketime")
def test_a_later_wrapper_in_the_rest_is_not_taken_for_a_newer_run(box, host, dump):
    upload, due, missed = box.job("send", allowed=True), minute_ago(20), minute_ago(10)
    minutes = ",".join(schedule(instant).split()[0] for instant in (due, missed))
    line = f"noexcuses dump && noexcuses {upload}"
    host.crontab(f"{minutes} * * * * {line}")
    run_by_cron(host, line, due)
    succeed(host, dump)
    assert [row[:19] for row in host.missed("30m")] == [stamp(missed)]
    assert [start.split()[1] for start in upload.starts] == [iso(due)]


def test_a_wrapper_in_the_rest_keeps_its_input_for_its_own_retry(box, host, dump):
    send = box.job("send", "wc -l >>counts")
    host.sh(f"noexcuses dump | noexcuses {send}", status=75)
    until(lambda: len(host.jobs()) == 2)
    host.nx("--match", "send", "-k", "all")
    dump.allow()
    host.nx("-x", "all")
    until(lambda: "succeeded" in host.events() and len(host.states()) == 1)
    host.reboot()
    succeed(host, send)
    assert lines(send.dir / "counts") == ["1", "100000", "100000"]


@pytest.mark.needs("faketime")
@pytest.mark.parametrize(
    ("rest", "counts", "is_reported"),
    [
        ("noexcuses hold && noexcuses last", (0, 1), False),
        ("noexcuses first && hold && noexcuses last", (1, 0), True),
        ("noexcuses first && hold", (1, 0), True),
        ("noexcuses -H other first && hold && noexcuses last", (1, 0), True),
        ("env -i PATH=$PATH noexcuses first && hold && noexcuses last", (1, 0), True),
    ],
)
def test_a_rest_that_a_crash_cuts_short_repeats_no_guarded_job(
    box, host, dump, rest, counts, is_reported
):
    first, last = (box.job(name, allowed=True) for name in ("first", "last"))
    hold = box.job("hold", HOLD, allowed=True)
    run_by_cron(host, f"noexcuses dump && {rest}", minute_ago(5))
    dump.allow()
    host.nx("-x", "all")
    hold.started()
    host.reboot()
    hold.release()
    succeed(host, dump)
    assert (len(first.starts), len(last.starts)) == counts
    assert len(hold.successes) == (not is_reported)
    assert ("undelivered" in host.events()) == is_reported


@pytest.mark.needs("faketime")
def test_a_wrapper_in_the_rest_does_not_take_the_first_ones_host_name(host, dump):
    run_by_cron(host, "noexcuses -H other dump && noexcuses true", minute_ago(5))
    dump.allow()
    host.nx("-H", "other", "-x", "all")
    host.settle()
    assert host.events() == ["succeeded"]


def test_a_last_stage_that_writes_to_dev_null_is_ended_too(box, host, dump):
    fail(host, "noexcuses dump | cat >/dev/null && echo done >>trail")
    assert lines(box.home() / "trail") == [] and host.jobs()[0]["state"] == "waiting"
    succeed(host, dump)
    assert lines(box.home() / "trail") == ["done"]


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("noexcuses dump >/dev/null && cat >left", ["one", "two"]),
        ("noexcuses 'read word; dump >/dev/null' && noexcuses cat >left", ["two"]),
        ("noexcuses 'cat; dump' >/dev/null || exit; cat >left", []),
        ("echo own | noexcuses dump >/dev/null && cat >left", []),
    ],
)
@pytest.mark.crossed
def test_the_rest_gets_what_the_job_has_left_of_the_lines_input(box, host, dump, retry, line, left):
    fail(host, line, input="one\ntwo\n")
    dump.allow()
    retry()
    assert (box.home() / "left").read_text().split() == left


@pytest.mark.needs("root")
@pytest.mark.parametrize(("option", "starts"), [("", 0), ("-U nobody", 0), ("-U dba", 1)])
def test_a_later_job_is_not_run_as_the_wrong_user(box, host, dump, option, starts):
    send = box.job("send", allowed=True)
    line = f"noexcuses -U dba dump >/dev/null && noexcuses {option} {send}"
    fail(host, line)
    succeed(host, dump)
    assert len(send.starts) == starts and ("undelivered" in host.events("dba")) == (not starts)
    host.use_system_crontabs()
    host.crontab(f"@daily {line}")
    problems = host.nx("--check", status=None).err
    assert ("first one's -U" in problems) == (not starts) and "write:" not in problems
