"""A retry's input and output, on a live daemon and after a restart."""

import os
import subprocess
import tempfile
import time

import psutil
import pytest

from helpers.sandbox import HOLD, NX, kill, lines, minute_ago, schedule, until

SECOND = 'test "$NOEXCUSES_ATTEMPT" -gt 1'


@pytest.fixture
def reader(box):
    """A job that fails without reading, and then copies its input to got.NAME."""
    return box.script("reader", f'{SECOND} && cat >"got.$1"')


@pytest.fixture
def writer(box):
    """A job that writes much and fails, and then writes a little."""
    failing = 'seq 1000; echo "error $NOEXCUSES_ATTEMPT" >&2; exit 1'
    return box.script("writer", f"test -e fixed || {{ {failing}; }}; echo good; echo note >&2")


def got(box, name=""):
    return (box.home() / f"got.{name}").read_bytes()


def fix(box):
    (box.home() / "fixed").touch()


def kept(host):
    paths = [word[7:] for word in lines(host.log_path())[-1].split() if word.startswith("output=")]
    return [(host.spool / os.path.basename(path)).read_text() for path in paths]


def numbers(count):
    return "".join(f"{n}\n" for n in range(1, count + 1)).encode()


def test_a_file_is_read_again_from_the_same_offset(box, host, retry):
    (box.home() / "input").write_text("header\nbody\n")
    host.sh(f"{{ read -r x; noexcuses 'cat >got.; {SECOND}'; }} <input", status=75)
    (box.home() / "got.").unlink()
    retry()
    assert got(box) == b"body\n"


def test_a_file_without_a_name_is_copied(box, host, reader, retry):
    with tempfile.TemporaryFile() as file:
        file.write(b"skipped" + numbers(50_000))
        file.seek(7)
        host.fail(reader, stdin=file)
    retry()
    assert got(box) == numbers(50_000)


@pytest.mark.parametrize("through", ["", "flock lock", "timeout 60", "flock lock timeout 60"])
@pytest.mark.parametrize("count", [3, 300_000])
@pytest.mark.crossed
def test_a_pipe_is_saved_whole_though_the_job_read_none(box, host, reader, retry, through, count):
    host.sh(f"seq {count} | {through} noexcuses {reader}", status=75)
    retry()
    assert got(box) == numbers(count)
    assert host.spooled() == [host.log_path()]


def test_a_pipe_is_saved_whole_though_the_job_read_some(box, host, retry):
    job = f"if {SECOND}; then cat >got.; else head -c 100000 >got.first; false; fi"
    host.sh(f"seq 300000 | noexcuses '{job}'", shell="bash", status=75)
    retry()
    assert got(box) == numbers(300_000) and got(box, "first") == numbers(300_000)[:100_000]


def test_a_first_attempt_gets_its_input_as_it_comes(box, host):
    producer = "echo one; until test -e seen; do sleep 0.1; done; seq 100000"
    assert host.sh(f"({producer}) | noexcuses 'read x; touch seen; wc -l'").out == "100000\n"
    assert host.sh("yes | noexcuses head -1").out == "y\n"
    host.settle()


def test_a_producer_that_begins_after_the_failure_is_not_lost(box, host, reader):
    producer = "until test -e begin; do sleep 0.1; done; seq 300000"
    shell = host.start("sh", "-c", f"({producer}) | {{ exec noexcuses {reader}; }}")
    until(lambda: [job for job in host.jobs() if job["next_attempt"]])
    (box.home() / "begin").touch()
    assert shell.wait(30) == 75
    host.nx("-x", "all")
    host.settle()
    assert got(box) == numbers(300_000)


def test_a_loop_keeps_the_pipe_that_it_shares(box, host, reader, retry):
    host.sh(f"printf 'a\\nb\\nc\\n' | while read f; do noexcuses {reader} $f; done", status=75)
    retry()
    assert [got(box, name) for name in "abc"] == [b"b\nc\n", b"c\n", b""]


def test_a_shared_pipe_is_saved_though_the_job_consumed_it(box, host, retry):
    host.sh(f"echo text | {{ noexcuses 'cat >got.$NOEXCUSES_ATTEMPT; {SECOND}'; true; }}")
    retry()
    assert got(box, "1") == got(box, "2") == b"text\n"


@pytest.mark.parametrize("kind", ["terminal", "idle pipe", "idle shared pipe", "idle producer"])
def test_input_that_carried_nothing_becomes_dev_null(box, host, retry, kind):
    stdin = {"terminal": os.openpty()[1]}.get(kind) or os.pipe()[0]
    if kind == "idle producer":
        stdin = box.host("other").start("sleep", "600").stdout
    job = f"noexcuses '{SECOND} && readlink /proc/self/fd/0 >got.'"
    host.sh(f"{job}; exit" if "shared" in kind else f"exec {job}", stdin=stdin, status=75)
    retry()
    assert got(box) == b"/dev/null\n"


@pytest.mark.parametrize(
    "script",
    [
        "yes | {{ noexcuses {reader}; exit; }}",
        # The data comes after the start and is all consumed, so no trace of it is left in the pipe.
        "(until test -e on; do sleep 0.1; done; echo x) | "
        "{{ noexcuses 'touch on; cat; {reader}'; exit; }}",
    ],
)
def test_a_shared_pipe_that_is_still_written_holds_the_run(box, host, reader, script):
    assert "still being written" in host.sh(script.format(reader=reader), status=75).err
    (listed,) = host.jobs()
    assert listed["outstanding"] and listed["last_result"].startswith("held: ")
    assert f"noexcuses -x {listed['id']}" in host.nx("-x", "all").err
    assert not host.processes() and host.events() == ["failed"]
    host.nx("-x", listed["pid"])
    host.settle()
    assert host.events() == ["failed", "succeeded"]


@pytest.mark.slow
def test_input_past_the_limit_reaches_the_job_and_holds_the_run(box, host):
    size = 2**30 + 1
    result = host.sh(f"head -c {size} /dev/zero | noexcuses 'wc -c; false'", status=75)
    assert result.out == f"{size}\n" and "limit of 1 GiB" in result.err
    assert "limit of 1 GiB" in host.nx("-x", "all").err
    host.nx("-k", "all")
    assert host.spooled() == [host.log_path()]


def test_a_producer_that_a_crash_cut_off_holds_the_run(box, host):
    job = box.job(body=HOLD, allowed=True)
    host.start("sh", "-c", f"sleep 600 | noexcuses {job}")
    job.started()
    host.reboot()
    assert "only part of its input" in host.nx("-x", "all").err
    assert len(job.starts) == 1 and not host.processes()


def test_appending_follows_the_path_after_rotation(box, host, writer, retry):
    host.sh(f"umask 027; noexcuses {writer} >>log 2>&1", status=75)
    (box.home() / "log").rename(box.home() / "log.1")
    fix(box)
    retry()
    assert (
        lines(box.home() / "log") == ["good", "note"] and len(lines(box.home() / "log.1")) == 1001
    )
    assert (box.home() / "log").stat().st_mode & 0o777 == 0o640
    assert not kept(host) and not box.mails()


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("noexcuses {} >out 2>&1", {"out": "good\nnote\n"}),
        ("noexcuses -v {} >out 2>&1", {"out": "good\nnote\n"}),
        ("noexcuses {} >out 2>err", {"out": "good\n", "err": "note\n"}),
        ("noexcuses {} 2>err >/dev/null", {"err": "note\n"}),
        ("{{ echo header; noexcuses {}; }} >out 2>/dev/null", {"out": "header\ngood\n"}),
    ],
)
@pytest.mark.crossed
def test_a_file_ends_with_just_the_good_output(box, host, writer, retry, script, files):
    host.sh(script.format(writer), status=75)
    host.nx("-x", "all")
    until(lambda: host.events() == ["failed"] * 2)
    assert not any("error 2" in (box.home() / name).read_text() for name in files)
    fix(box)
    retry()
    assert {name: (box.home() / name).read_text() for name in files} == files
    assert host.spooled() == [host.log_path()] and not box.mails()


def test_a_file_that_was_touched_is_left_alone(box, host, writer, retry):
    host.sh(f"noexcuses {writer} >out 2>/dev/null", status=75)
    (box.home() / "out").write_text("the next night")
    fix(box)
    retry()
    assert (box.home() / "out").read_text() == "the next night"
    assert kept(host) == ["good\n"] and "good" not in box.mails()[0]


@pytest.mark.parametrize("then", ["nothing", "the next run", "a later edit"])
def test_a_file_whose_first_attempt_was_cut_short(box, host, then):
    job = box.script("dump", "echo $1 $NOEXCUSES_ATTEMPT; test -e fixed || exec sleep 600")
    host.start("sh", "-c", f"noexcuses {job} dump >out")
    out = box.home() / "out"
    until(lambda: lines(out))
    host.reboot()
    fix(box)
    if then == "the next run":
        host.sh(f"noexcuses {job} dump >out")
    elif then == "a later edit":
        os.utime(out, (time.time() + 60,) * 2)
    host.nx("-x", "all")
    host.settle()
    assert (lines(out), kept(host)) == (
        (["dump 2"], []) if then == "nothing" else (["dump 1"], ["dump 2\n"])
    )


def test_dev_null_stays_dev_null(box, host, writer, retry):
    host.sh(f"noexcuses {writer} >/dev/null 2>&1", status=75)
    fix(box)
    retry()
    assert host.spooled() == [host.log_path()] and not box.mails()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pipe", "terminal", "deleted file"])
@pytest.mark.crossed
def test_other_output_is_kept_and_mailed(box, host, writer, retry, kind):
    with tempfile.TemporaryFile() as deleted:
        out = {"pipe": subprocess.PIPE, "terminal": os.openpty()[1], "deleted file": deleted}[kind]
        pid = host.fail(writer, stdout=out, stderr=subprocess.STDOUT)
    for attempt in (2, 3):
        host.nx("-x", "all")
        until(lambda: len(host.events()) == attempt)  # noqa: B023
    assert host.nx("--output", pid).out == numbers(1000).decode() + "error 3\n"
    run_id = host.jobs()[0]["id"]
    fix(box)
    retry()
    assert kept(host) == [host.nx("--output", run_id).out] == ["good\nnote\n"]
    (mail,) = box.mails()
    assert "\nTo: root\n" in mail and mail.endswith("\n\ngood\nnote\n")


@pytest.mark.parametrize(("mailto", "to"), [("ops@example.org", "ops@example.org"), ("", None)])
def test_mail_follows_mailto_and_its_headers_stay_text(box, host, mailto, to):
    job = f"{SECOND} && yes | head -c 3000000"
    host.nx("-d0", "sh", "-c", job, "\nBcc: x@example.org", env={"MAILTO": mailto}, status=75)
    host.settle()
    assert len(kept(host)[0]) == 3_000_000 and len(box.mails()) == bool(to)
    for mail in box.mails():
        head, body = mail.split("\n\n", 1)
        assert f"\nTo: {to}\n" in head and "\nBcc" not in head and len(body) == 2**20


def test_kept_output_goes_after_keep_unless_its_run_is_outstanding(box, host):
    host.nx("-d0", f"echo finished; {SECOND}", status=75)
    host.settle()
    host.fail("echo outstanding; false")
    host.nx("-x", "all")
    until(lambda: len(host.events()) == 4)
    for days, left in ((29, 2), (31, 1)):
        for path in host.spool.glob("*.output.*"):
            os.utime(path, (time.time() - days * 86400,) * 2)
        host.make_sweep_due()
        host.run(NX, "true")
        assert len(list(host.spool.glob("*.output.*"))) == left
    assert next(host.spool.glob("*.output.*")).read_text() == "outstanding\n"


def test_a_file_that_the_next_run_has_emptied_is_left_alone(box, host, writer, retry):
    host.sh(f"noexcuses {writer} >out 2>/dev/null", status=75)
    (box.home() / "out").write_text("")
    fix(box)
    retry()
    assert (box.home() / "out").read_text() == "" and kept(host) == ["good\n"]


@pytest.mark.slow
@pytest.mark.needs("root", "cron", "faketime")
def test_under_cron_a_late_producer_and_percent_input_reach_the_retry(box, host, reader):
    due, producer = minute_ago(5), "(until test -e begin; do sleep 0.1; done; echo late)"
    rows = (f"{producer} | noexcuses {reader} piped", f"noexcuses {reader} percent%one%two")
    host.crontab(*(f"{schedule(due)} {row}" for row in rows))
    cron = host.cron(due)
    until(lambda: host.events() == ["failed"] * 2)
    until(
        lambda: (
            [os.path.realpath(f"/proc/{j['pid']}/fd/2") for j in host.jobs()] == [os.devnull] * 2
        )
    )
    (box.home() / "begin").touch()
    until(lambda: not psutil.Process(cron.pid).children())
    kill(cron.pid)
    host.nx("-x", "all")
    host.settle()
    assert (got(box, "piped"), got(box, "percent")) == (b"late\n", b"one\ntwo\n")
