"""The end of a failed attempt's stderr is kept, and its reader notices nothing."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from helpers.sandbox import DEADLINE, HOLD, NX, alive, lines, minute_ago, schedule, until

KEPT = 4096
SECOND = 'test "$NOEXCUSES_ATTEMPT" -gt 1'
REDIRECTS = [
    "",
    "2>&1",
    "2>/dev/null",
    ">/dev/null 2>&1",
    "2>log",
    "2>>log",
    ">log 2>&1",
    ">>log 2>&1",
    "2>&1 | cat",
]
# Every byte value, in lines that go to stdout and stderr in turn.
CHATTER = """import os, sys
for n in range(int(sys.argv[1])):
    os.write(1 + n % 2, b"%d " % n + bytes(range(256)))
sys.exit(int(sys.argv[2]))
"""


@pytest.fixture
def complainer(box):
    """A job that gives the number of its attempt as its reason, until it is fixed."""
    return box.script(
        "complainer",
        'test -e fixed && { echo "a warning" >&2; exit; }\n'
        'echo "connecting" >&2; echo "refused $NOEXCUSES_ATTEMPT" >&2; exit 3',
    )


def chatter(count, status):
    return sys.executable, "-S", "-c", CHATTER, count, status


def chatter_lines(count):
    return [b"%d " % n + bytes(range(256)) for n in range(count)]


def failed_run(host, failures=1):
    """Wait until the one run has recorded so many failures, and give its id."""
    until(lambda: host.events().count("failed") >= failures, f"failure {failures}")
    (run,) = host.jobs()
    return run["id"]


def output(host, run):
    return host.nx("--output", run).out


def kept_anywhere(host, text):
    paths = (path for path in host.var.rglob("*") if path.is_file())
    return [path for path in paths if text.encode() in path.read_bytes()]


def connection(kind):
    """Give the reading and the writing descriptor of a pipe or a socket."""
    if kind == "pipe":
        return os.pipe()
    return tuple(end.detach() for end in socket.socketpair())


def start_into(host, kind, *command, is_joined=False):
    """Start a command whose stderr is a pipe or a socket, and give it with the other end."""
    source, sink = connection(kind)
    process = host.start(*command, stderr=sink, stdout=sink if is_joined else subprocess.DEVNULL)
    os.close(sink)
    return process, os.fdopen(source, "rb", buffering=0)


@pytest.mark.parametrize("redirect", REDIRECTS)
def test_each_failed_attempt_leaves_its_reason(host, complainer, redirect):
    host.sh(f"noexcuses {complainer} {redirect}", status=None)
    run = failed_run(host)
    assert output(host, run) == "connecting\nrefused 1\n"
    host.nx("-x", "all")
    failed_run(host, failures=2)
    assert output(host, run) == "connecting\nrefused 2\n"


@pytest.mark.parametrize("redirect", [">/dev/null 2>&1", "2>>log"])
def test_the_reason_outlasts_a_reboot_and_the_next_takes_its_place(host, complainer, redirect):
    host.sh(f"noexcuses {complainer} {redirect}", status=75)
    run = failed_run(host)
    host.reboot()
    assert output(host, run) == "connecting\nrefused 1\n"
    host.nx("-x", "all")
    until(lambda: output(host, run) == "connecting\nrefused 2\n", "the reason of the retry")


def test_silent_keeps_the_reason_too(host, complainer):
    assert host.nx("--silent", complainer, status=75).err == "connecting\nrefused 1\n"
    assert output(host, failed_run(host)) == "connecting\nrefused 1\n"


@pytest.mark.parametrize("redirect", ["2>/dev/null", "2>>log"])
def test_a_silent_failure_is_not_given_an_older_reason(box, host, redirect):
    (box.home() / "log").write_text("yesterday\n")
    job = box.script("job", f"{SECOND} || echo refused >&2; exit 3")
    host.sh(f"noexcuses {job} {redirect}", status=75)
    run = failed_run(host)
    assert output(host, run) == "refused\n"
    host.nx("-x", "all")
    until(lambda: output(host, run) == "", "the old reason to go")


@pytest.mark.parametrize("redirect", ["", "2>/dev/null", "2>log"])
def test_only_the_last_4_kib_are_kept(host, redirect):
    host.sh(f"noexcuses 'seq 50000 >&2; false' {redirect}", status=75)
    written = "".join(f"{n}\n" for n in range(1, 50001))
    assert output(host, failed_run(host)) == written[-KEPT:]


def test_a_terminal_stays_the_jobs_own_and_nothing_is_kept(box, host):
    master, terminal = os.openpty()
    job = box.script("job", "test -t 2 && echo a terminal >&2; exit 3")
    host.fail(job, stderr=terminal)
    assert os.read(master, 1000).startswith(b"a terminal")
    assert "no output is kept" in host.nx("--output", failed_run(host)).err
    os.close(master)
    os.close(terminal)


def test_status_shows_the_last_line(host, complainer):
    host.sh(f"noexcuses {complainer} >/dev/null 2>&1", status=75)
    shown = host.nx("--status", status=1).out
    assert "refused 1" in shown and "connecting" not in shown
    (row,) = json.loads(host.nx("--status", "--json", status=1).out)
    assert row["error"].endswith("refused 1")


@pytest.mark.parametrize("redirect", ["", ">/dev/null 2>&1", "2>log"])
def test_the_notify_command_is_told_the_reason(box, host, complainer, redirect):
    record = 'printf %s "$NOEXCUSES_ERROR" >~/told.$NOEXCUSES_EVENT.$NOEXCUSES_ATTEMPT'
    host.configure(notify=box.script("record", record))
    host.sh(f"noexcuses {complainer} {redirect}", status=75)
    host.nx("-x", "all")
    until((box.home() / "told.failed.2").exists)
    (box.home() / "fixed").touch()
    host.nx("-x", "all")
    host.settle()
    assert {path.name: path.read_text() for path in box.home().glob("told.*")} == {
        "told.failed.1": "connecting\nrefused 1\n",
        "told.failed.2": "connecting\nrefused 2\n",
        "told.succeeded.3": "",
    }


def test_a_reason_that_is_no_text_still_reaches_the_notify_command(box, host):
    host.configure(notify=box.script("record", 'printf %s "$NOEXCUSES_ERROR" >~/new; mv new told'))
    host.fail(box.script("job", r"printf 'a\0b\377$(c)' >&2; exit 3"))
    until((box.home() / "told").exists)
    assert (box.home() / "told").read_bytes() == b"ab\xff$(c)"


@pytest.mark.parametrize("redirect", ["", "2>/dev/null", "2>log"])
def test_nothing_is_kept_for_a_success(box, host, complainer, redirect):
    (box.home() / "fixed").touch()
    host.sh(f"noexcuses {complainer} {redirect}")
    host.settle()
    assert kept_anywhere(host, "a warning") == []


def test_a_retrys_success_takes_the_reason_away(box, host, complainer, retry):
    host.sh(f"noexcuses {complainer} 2>/dev/null", status=75)
    assert kept_anywhere(host, "refused 1")
    (box.home() / "fixed").touch()
    retry()
    assert kept_anywhere(host, "refused 1") == kept_anywhere(host, "a warning") == []


def test_other_users_cannot_read_the_reason(host, complainer):
    host.fail(complainer)
    (path,) = kept_anywhere(host, "refused 1")
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize("kind", ["pipe", "socket"])
@pytest.mark.parametrize(("status", "expected"), [(0, 0), (3, 75)])
@pytest.mark.crossed
def test_megabytes_arrive_unchanged_and_in_order(host, kind, is_joined, status, expected):
    command = (NX, *chatter(16_000, status))
    process, reader = start_into(host, kind, *command, is_joined=is_joined)
    with reader:
        received = reader.readall()
    written = b"".join(chatter_lines(16_000) if is_joined else chatter_lines(16_000)[1::2])
    assert process.wait(DEADLINE) == expected
    assert len(received) == len(written) and received == written
    if status:
        shown = host.start(NX, "--output", failed_run(host), encoding=None, errors=None)
        assert shown.communicate(timeout=DEADLINE)[0] == written[-KEPT:]


def test_a_file_gets_both_streams_in_order(box, host):
    with (box.home() / "log").open("wb") as log:
        host.fail(*chatter(1000, 3), stdout=log, stderr=log)
    assert (box.home() / "log").read_bytes() == b"".join(chatter_lines(1000))


def test_separate_streams_stay_separate(host):
    done = host.nx("echo out; echo error >&2; false", status=75)
    assert (done.out, done.err) == ("out\n", "error\n")
    assert output(host, failed_run(host)) == "error\n"


@pytest.mark.parametrize("kind", ["pipe", "socket"])
@pytest.mark.parametrize("ending", ["true", "false"])
def test_a_slow_reader_gets_all_before_what_the_caller_writes_next(host, kind, ending):
    line = f"noexcuses 'seq 60000 >&2; {ending}'; echo next >&2"
    process, reader = start_into(host, kind, "sh", "-c", line)
    with reader:
        received = b"".join(iter(lambda: reader.read(7), b""))
    assert received.decode().split() == [*map(str, range(1, 60001)), "next"]
    assert process.wait(DEADLINE) == 0


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_job_feels_that_its_reader_has_gone(box, host, kind):
    job = box.script("job", "yes >&2; echo $? >status")
    process, reader = start_into(host, kind, NX, job)
    with reader:
        assert reader.read(2) == b"y\n"
    assert process.wait(DEADLINE) == 0
    assert lines(box.home() / "status") == [str(128 + signal.SIGPIPE)]
    host.settle()


def test_the_reason_is_kept_though_nobody_reads_it(box, host):
    job = box.script("job", "until test -e go; do sleep 0.1; done; echo refused >&2; exit 3")
    process, reader = start_into(host, "pipe", NX, job)
    reader.close()
    (box.home() / "go").touch()
    assert process.wait(DEADLINE) == 75
    assert output(host, failed_run(host)) == "refused\n"


@pytest.mark.parametrize("first_words", ["", "echo early >&2"])
@pytest.mark.parametrize(("status", "expected"), [(0, 0), (3, 75)])
def test_a_child_left_behind_writes_on_and_delays_nothing(box, host, first_words, status, expected):
    child = "until test -e go; do sleep 0.1; done; echo late >&2"
    job = box.script("job", f"{first_words}\n({child}) &\nexit {status}")
    process, reader = start_into(host, "pipe", NX, job)
    assert process.wait(DEADLINE) == expected
    (box.home() / "go").touch()
    with reader:
        assert reader.readall() == (b"early\nlate\n" if first_words else b"late\n")


def test_a_child_that_writes_to_dev_null_holds_no_pipe_and_no_lock(box, host):
    child = "until test -e go; do sleep 0.1; done; seq 100000 >&2 && touch written"
    job = box.script("job", f"echo early >&2; ({child}) >/dev/null &")
    host.sh(f"noexcuses --lock db {job} 2>/dev/null | cat")
    host.nx("--lock", "db", "--skip-if-busy", "touch", "ran")
    assert (box.home() / "ran").exists() and host.states() == []
    (box.home() / "go").touch()
    host.settle()
    assert (box.home() / "written").exists()


def test_a_child_that_never_stops_writing_delays_nothing(box, host):
    job = box.script("job", "yes >&2 & echo $! >pid; exit 3")
    host.sh(f"noexcuses {job} >/dev/null 2>&1", status=75)
    child = int((box.home() / "pid").read_text())
    assert alive(child)
    os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("has_written", [False, True])
def test_a_job_writes_on_after_its_wrapper_is_killed(box, host, has_written):
    wait = "touch waiting; until test -e go; do sleep 0.1; done"
    job = box.script("job", f"{'echo early >&2' * has_written}\n{wait}; echo late >&2")
    process, reader = start_into(host, "pipe", NX, job)
    until((box.home() / "waiting").exists)
    until(lambda: len(psutil.Process(process.pid).children()) == 2, "the child that passes it on")
    with reader:
        if has_written:
            assert reader.read(6) == b"early\n"
        process.kill()
        process.wait(DEADLINE)
        (box.home() / "go").touch()
        assert reader.readall() == b"late\n"


@pytest.mark.slow
@pytest.mark.parametrize("redirect", ["", "2>&1", "2>/dev/null"])
def test_a_job_that_times_out_leaves_its_reason(box, host, redirect):
    job = box.script("job", "echo stuck >&2; exec sleep 600")
    host.sh(f"noexcuses --timeout 1 {job} {redirect}", status=75)
    assert output(host, failed_run(host)) == "stuck\n"
    assert "timed out" in host.nx("-l", "-v").out


@pytest.mark.slow
def test_a_job_can_still_write_to_stderr_after_a_sigterm_to_all_processes(box, host):
    job = box.job(body=f"trap '' TERM; echo before >&2; {HOLD}; echo after >&2", allowed=True)
    process, reader = start_into(host, "pipe", NX, job)
    with reader:
        assert reader.read(7) == b"before\n"
        for each in host.processes():
            with suppress(psutil.NoSuchProcess):
                each.terminate()
        job.release()
        assert reader.readall() == b"after\n"
    process.wait(DEADLINE)
    assert len(job.successes) == 1


def test_a_reader_that_has_stalled_does_not_hold_up_the_timeout(box, host):
    job = box.script("job", "echo $$ >new; mv new pid; exec yes >&2")
    process, reader = start_into(host, "pipe", NX, "--timeout", "1", job)
    (pid,) = until(lambda: lines(box.home() / "pid"))
    until(lambda: not Path("/proc", pid).exists(), "the job to be ended")
    with reader:
        assert set(reader.readall().split()) == {b"y"}
    assert process.wait(DEADLINE) == 75


@pytest.mark.slow
@pytest.mark.needs("root", "cron", "faketime")
def test_the_reason_is_kept_under_cron(host, complainer):
    due = minute_ago(5)
    host.crontab(f"{schedule(due)} noexcuses {complainer}", user="dba")
    host.cron(due)
    (run,) = until(host.jobs)
    until(lambda: output(host, run["id"]) == "connecting\nrefused 1\n", "the reason")


@pytest.mark.needs("root")
def test_a_file_that_the_user_could_not_open_is_read_back(host, complainer):
    """Debian's cron collects a job's mail in such a file."""
    with tempfile.TemporaryFile() as mail:
        host.fail(complainer, user="dba", stdout=mail, stderr=mail)
        assert os.pread(mail.fileno(), 100, 0) == b"connecting\nrefused 1\n"
    assert output(host, host.jobs()[0]["id"]) == "connecting\nrefused 1\n"


@pytest.mark.parametrize("redirect", [">> log 2>&1", "2>> log", "> log 2>&1"])
@pytest.mark.parametrize("words", ["", "no route"])
def test_only_what_this_attempt_wrote_to_its_texts_log_is_shown(box, host, redirect, words):
    (box.home() / "log").write_text("Backup OK\n")
    job = box.script("job", f"printf '{words}' >&2; exit 3")
    host.fail("--notify", 'printf %s "$NOEXCUSES_ERROR" >new; mv new told', f"{job} {redirect}")
    until((box.home() / "told").exists)
    assert (box.home() / "told").read_text() == host.nx("--output", failed_run(host)).out == words
