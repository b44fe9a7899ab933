"""A run that is made up, beside a newer one of its line. Both shells open the same `>` file."""

import pytest
from nights import daily, last_nights, run_at
from sandbox import HOLD, NX, lines, until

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
