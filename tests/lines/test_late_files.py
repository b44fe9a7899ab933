"""A run that is made up, beside a newer one of its line. Both shells open the same `>` file."""

import time

import pytest

from helpers.nights import daily, last_nights, run_at, run_by_cron, started_by_cron
from helpers.sandbox import HOLD, NX, lines, until, until_at_rest

TONIGHT, LAST_NIGHT = last_nights()[:2]


@pytest.fixture
def dump(box):
    """A job that prints a word, and can be kept from ending."""
    box.script("upload", "cat f >>uploads")
    return box.job("dump", f"echo data; {HOLD}", allowed=True)


def claim_missed_run(box, host, line):
    """Have -R claim a line's last run, and put off its launch until -x."""
    host.configure(stagger=3600)
    host.crontab(f"{daily(TONIGHT)} noexcuses true", f"{daily(TONIGHT)} {line}")
    host.nx("-R", "1d")
    until(lambda: len(host.states()) == 1 and host.events() == ["succeeded"], "the first line")


@pytest.mark.parametrize(
    "line",
    [
        "noexcuses --latest dump > f && upload",
        "cd . && noexcuses --latest dump | cat > f && upload",
    ],
)
def test_under_latest_a_line_is_not_started_once_a_newer_run_has_been(box, host, dump, line):
    dump.release()
    claim_missed_run(box, host, line)
    host.sh(line)
    host.nx("-x", "all")
    host.settle()
    assert lines(box.home() / "f") == lines(box.home() / "uploads") == ["data"]
    assert len(dump.starts) == 1 and host.events()[-1] == "superseded"
    assert host.unaccounted("1d") == []


def test_under_latest_a_line_is_started_after_an_older_run(box, host, dump):
    line = "noexcuses --latest dump > f"
    dump.release()
    run_at(host, line, LAST_NIGHT)
    host.crontab(f"{daily(TONIGHT)} {line}")
    host.nx("-R", "1d")
    host.settle()
    assert len(dump.successes) == 2


@pytest.mark.slow
def test_a_line_is_not_started_while_a_newer_run_writes_its_file(box, host, dump):
    line = "noexcuses dump > f"
    claim_missed_run(box, host, line)
    (claim,) = host.jobs()
    newer = host.start("sh", "-c", line)
    dump.started()
    host.nx("-x", claim["id"])
    for _ in range(5):  # which gives a wrong launch the time to show
        assert len(host.jobs()) == 2 and len(dump.starts) == 1
    dump.release()
    assert newer.wait() == 0
    host.settle()
    assert len(dump.successes) == 2 and not dump.overlaps


@pytest.mark.parametrize("rest", ["> f && upload", "| cat > f && upload"])
def test_nothing_is_uploaded_after_a_run_that_was_superseded_unattempted(box, host, dump, rest):
    holder = box.job("holder", HOLD, allowed=True)
    host.start(NX, "--lock", "db", holder)
    holder.started()
    older = host.start("sh", "-c", f"noexcuses --latest --lock db dump {rest}")
    until(lambda: len(host.states()) == 2)
    dump.release()
    host.nx("--latest", "dump")
    assert older.wait() != 0 and not (box.home() / "uploads").exists()


@pytest.fixture
def shrinking(box):
    """A job whose first good dump is long, and ends only when it is released."""
    box.script("upload", "cp f uploaded")
    body = f"test -e allowed && if mkdir long; then {HOLD}; seq 1000; else echo short; fi"
    return box.job("dump", f"{{ {body}; }} 2>/dev/null")


def start_newer_run(host, shrinking, line):
    """Start the line while an older run is at its dump, and let both end."""
    until((shrinking.dir / "long").exists)
    older = {run["id"] for run in host.jobs()}
    newer = host.start("sh", "-c", line)
    (run,) = until(lambda: [run for run in host.jobs() if run["id"] not in older], "the newer run")
    until_at_rest(run["pid"])
    shrinking.release()
    assert newer.wait() == 0
    host.settle()


@pytest.mark.parametrize("options", ["", "--latest"])
def test_a_retry_leaves_no_tail_in_the_file_of_a_run_that_has_waited(box, host, shrinking, options):
    line = f"noexcuses {options} dump | cat > f && upload"
    host.sh(line, status=None)
    shrinking.allow()
    host.nx("-x", "all")
    start_newer_run(host, shrinking, line)
    assert lines(box.home() / "f") == lines(box.home() / "uploaded") == ["short"]


@pytest.mark.parametrize("options", ["", "--latest"])
@pytest.mark.parametrize("rest", ["> f", "| sort > f"])
def test_nor_does_a_run_that_is_made_up(box, host, shrinking, options, rest):
    line = f"noexcuses {options} dump {rest}"
    host.crontab(f"{daily(TONIGHT)} {line}")
    shrinking.allow()
    host.nx("-R", "1d")
    start_newer_run(host, shrinking, line)
    assert lines(box.home() / "f") == ["short"] and not shrinking.overlaps


@pytest.mark.parametrize("rest", ["> f && upload", "| cat > f && upload", "> f || exit 1; upload"])
def test_a_late_run_passes_on_no_file_that_a_punctual_one_has_emptied(box, host, dump, rest):
    line = f"noexcuses dump {rest}"
    host.crontab(f"{daily(TONIGHT)} {line}")
    host.nx("-R", "1d")
    until(lambda: lines(box.home() / "f"), "the late run's output")
    newer = host.start("sh", "-c", line, start_new_session=True)
    until(lambda: len(host.states()) == 3, "the claim and both runs")
    dump.release()
    assert newer.wait() == 0
    host.settle()
    assert lines(box.home() / "uploads") == ["data"] and len(dump.successes) == 2
    (mail,) = box.mails()
    assert "has been touched" in mail and "upload" in mail
    assert "has been touched" in host.nx("--status", "1d", status=1).out


@pytest.mark.needs("faketime")
def test_nor_one_that_a_skipped_run_has_emptied(box, host, dump):
    line = "noexcuses --lock db --skip-if-busy dump > f && upload"
    host.crontab(f"{daily(TONIGHT)} {line}")
    host.nx("-R", "1d")
    until(lambda: lines(box.home() / "f"), "the late run's output")
    run_by_cron(host, line, int(time.time()))
    (box.home() / "uploads").unlink(missing_ok=True)
    dump.release()
    host.settle()
    assert not (box.home() / "uploads").exists() and len(box.mails()) == 1


@pytest.mark.parametrize(
    ("late", "newer"),
    [("> f && upload", "> other"), ("> f && echo sent >>uploads", "> f")],
)
def test_a_late_runs_chain_goes_on_if_it_reads_no_emptied_file(box, host, dump, late, newer):
    host.crontab(f"{daily(TONIGHT)} noexcuses dump {late}")
    host.nx("-R", "1d")
    dump.started()
    with started_by_cron(host, f"noexcuses dump {newer}", int(time.time())):
        until(lambda: len(host.states()) == 3, "the claim and both runs")
    dump.release()
    host.settle()
    assert len(lines(box.home() / "uploads")) == 1 and box.mails() == []


def test_what_a_line_itself_has_appended_to_its_file_stays(box, host):
    host.sh("{ noexcuses echo one >> f; echo two >> f; noexcuses true; } > f")
    assert lines(box.home() / "f") == ["one", "two"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("noexcuses --lock db dump >> f", ["old", "other", "data"]),
        ("noexcuses --lock db dump 1<> f", ["data", "ther"]),
    ],
)
def test_a_run_that_has_waited_cuts_off_nothing_else(box, host, dump, line, expected):
    holder, file = box.job("holder", HOLD, allowed=True), box.home() / "f"
    file.write_text("old\n")
    host.start(NX, "--lock", "db", holder)
    holder.started()
    waiter = host.start("sh", "-c", line)
    until(lambda: sum(bool(path.read_text()) for path in host.spool.glob("*.lock.*")) == 2)
    with file.open("a") as other:
        other.write("other\n")
    dump.release()
    holder.release()
    assert waiter.wait() == 0 and lines(file) == expected
