"""Runs of one job whose shell text, or whose line's rest, opens the same `>` file."""

import pytest

from helpers.sandbox import HOLD, lines, until

QUOTED = [
    "noexcuses 'dump | cat > f'",
    "noexcuses 'cd ~ && { dump; } >\"$(echo f)\" 2>&1'",
    "noexcuses 'if true; then dump > f; fi'",
    "noexcuses 'dump > f && chmod 600 f'",
    "noexcuses bash -c 'dump &> f'",
    "noexcuses 'dump > f' && chmod 600 f",
    "noexcuses 'dump > f' | cat",
]
PINGED = "noexcuses 'dump > f && curl -fsS -m 10 http://localhost/ping'"
REST = "noexcuses dump | cat > f"
shells = pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])


@pytest.fixture(autouse=True)
def dump(box):
    """A job that prints its day, and succeeds if a file of that name exists."""
    box.script("curl", "echo $DAY >>pings")
    return box.script("dump", "test -e $DAY.ok && echo $DAY || { echo half; exit 3; }")


def overtake(box, host, line, shell="/bin/sh"):
    """Let Monday's run fail and Tuesday's succeed, and give the id of Monday's."""
    host.sh(line, shell=shell, env={"DAY": "monday", "SHELL": shell}, status=None)
    (run,) = host.jobs()
    (box.home() / "tuesday.ok").touch()
    host.sh(line, shell=shell, env={"DAY": "tuesday", "SHELL": shell})
    return run["id"]


def fail_again(host):
    failures = host.events().count("failed")
    host.nx("-x", "all")
    until(lambda: host.events().count("failed") > failures)


@shells
@pytest.mark.parametrize("line", [*QUOTED, PINGED, REST])
@pytest.mark.crossed
def test_the_newer_file_stays_and_the_older_output_is_kept(box, host, retry, line, shell):
    run = overtake(box, host, line, shell)
    fail_again(host)
    assert lines(box.home() / "f") == ["tuesday"]
    (box.home() / "monday.ok").touch()
    retry()
    assert lines(box.home() / "f") == ["tuesday"]
    assert host.nx("--output", run).out == "monday\n"
    assert lines(box.home() / "pings") == ["tuesday", "monday"] * (line == PINGED)


@pytest.mark.parametrize("line", ["noexcuses 'dump > $DAY'", "noexcuses dump | cat > $DAY"])
def test_a_file_of_the_runs_own_is_written(box, host, retry, line):
    overtake(box, host, line)
    fail_again(host)
    fail_again(host)
    (box.home() / "monday.ok").touch()
    retry()
    assert [lines(box.home() / day) for day in ("monday", "tuesday")] == [["monday"], ["tuesday"]]
    assert box.mails() == [] and host.spooled() == [host.log_path()]


@pytest.mark.parametrize("send", ["cat f >>sent", "curl -T f http://localhost/ && cat f >>sent"])
def test_a_file_that_a_later_step_reads_is_written_by_each_run(box, host, send):
    overtake(box, host, f"noexcuses 'dump > f && {send}'")
    (box.home() / "monday.ok").touch()
    host.nx("-x", "all")
    host.settle()
    assert lines(box.home() / "sent") == ["tuesday", "monday"]


@pytest.mark.parametrize(
    "line",
    [
        "noexcuses 'dump > f' && upload",
        "noexcuses 'dump > f' || exit 1; upload",
        "noexcuses 'dump > f' && cat f > copy && upload",
        "noexcuses dump | cat > f && upload",
    ],
)
def test_a_tail_that_needs_the_file_of_a_newer_run_is_reported(box, host, line):
    box.script("upload", "cat f >>sent")
    overtake(box, host, line)
    (box.home() / "monday.ok").touch()
    host.nx("-x", "all")
    host.settle()
    assert lines(box.home() / "sent") == lines(box.home() / "f") == ["tuesday"]
    (mail,) = box.mails()
    assert "was not run" in mail and "upload" in mail
    assert "monday\n" in [path.read_text() for path in host.spooled()]


def test_files_that_belong_together_stay_together(box, host):
    overtake(box, host, "noexcuses 'dump > f && cat f > copy'")
    (box.home() / "monday.ok").touch()
    host.nx("-x", "all")
    host.settle()
    assert lines(box.home() / "f") == lines(box.home() / "copy") == ["monday"]


@pytest.mark.parametrize("line", ["noexcuses 'job > f'", "noexcuses job | cat > f"])
@pytest.mark.parametrize("second", ["a retry", "a first attempt"])
def test_a_retry_runs_beside_no_other_attempt(box, host, line, second):
    job = box.job(body=f"if test -e allowed; then {HOLD}; fi")
    failures = 2 if second == "a retry" else 1
    for _ in range(failures):
        host.sh(line, status=None)
    host.reboot()
    job.allow()
    host.nx("-x", "all")
    job.started(failures + 1)
    if second == "a first attempt":
        host.start("sh", "-c", line)
    until(lambda: len(list(host.spool.glob("*.lock.*"))) == 2, "the second to wait for its turn")
    job.release()
    host.settle()
    assert len(job.successes) == 2 and job.overlaps == []


def test_punctual_runs_overlap_as_under_cron(box, host):
    job = box.job(body=HOLD, allowed=True)
    for count in (1, 2):
        host.start("sh", "-c", "noexcuses 'job > f'")
        job.started(count)
    job.release()
    host.settle()
    assert len(job.successes) == 2
