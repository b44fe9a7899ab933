"""The log rotates itself, and its summary stands for it."""

import json
import lzma
import os

import pytest

from helpers.histories import every, now, sweep, write_log
from helpers.nights import DAY, HOUR

pytestmark = pytest.mark.slow
MINUTES = 30_000  # their log is over 8 MiB


def rotated(folder):
    return sorted(folder.glob("*.log.*"))


def age(path, seconds):
    os.utime(path, (now() - seconds,) * 2)


@pytest.fixture
def host(host):
    """A host with three weeks of a line that ran each minute, until two hours ago."""
    host.use_system_crontabs()
    host.crontab("* * * * * noexcuses poll")
    host.last = now() // 60 * 60 - 2 * HOUR
    write_log(host, every(60, host.last - 60 * MINUTES, host.last + 1, "poll"))
    return host


def test_a_large_log_is_set_aside_then_packed_and_at_last_removed(host):
    original = host.log_path().read_bytes()
    strangers = [host.spool / f"{host.log_path().name}.{suffix}" for suffix in ("1", "old")]
    sweep(host)
    (aside,) = rotated(host.spool)
    assert aside.read_bytes().startswith(original) and not host.log_path().exists()
    age(aside, 4 * HOUR)
    sweep(host)
    (packed,) = rotated(host.spool)
    assert lzma.decompress(packed.read_bytes()).startswith(original)
    assert packed.stat().st_mode & 0o777 == 0o600 and packed.stat().st_size < len(original) / 10
    assert "30003 runs" in host.nx("--history", "30d").out[-40:]
    for path in (packed, *strangers):
        path.touch()
        age(path, 401 * DAY)
    sweep(host)
    assert rotated(host.spool) == strangers


def test_a_setting_turns_that_off(host):
    host.configure(rotate="no")
    sweep(host)
    assert rotated(host.spool) == []


def test_the_mirror_is_rotated_too_and_gets_each_line_once(box, host):
    mirror = box.folder("mirror", 0o1777)
    host.configure(mirror=mirror)
    sweep(host)
    sweep(host)
    assert len(rotated(mirror)) == 1
    rows = [row for path in mirror.glob("*.log*") for row in path.read_text().splitlines()]
    assert len(rows) == len(set(rows)) == MINUTES + 3


def test_the_summary_changes_no_verdict_whether_it_is_there_damaged_or_missing(host):
    def verdicts():
        (row,) = json.loads(host.nx("--json", "--status", status=1).out)
        return row["state"], row["last_success"], host.missed("1h")[5:50]

    host.crontab("* * * * * noexcuses poll", age=0)
    state, success, missed = verdicts()
    assert state == "missed" and len(missed) == 45
    (summary,) = host.spool.glob(".*/summary")
    whole = summary.read_bytes()
    assert len(whole) < 20_000
    for text in (whole, whole[:-100], whole.replace(b"poll", b"pill"), b""):
        summary.write_bytes(text)
        again = verdicts()
        assert again[:2] == (state, success) and set(missed[5:]) <= set(again[2])
        assert summary.read_bytes()[20:] == whole[20:]
