"""Files that a released version wrote must open in every later one. Never regenerate them."""

import json
import os
import shutil
import time

import pytest

from helpers import stores
from helpers.sandbox import DATA, NX, fake_clock, lines, until

FORMAT_1 = DATA / "format-1"
MINUTE = "2026-12-31T18:38:00+00:00"  # of the runs in its subfolders
JOB = 'test $NOEXCUSES_ATTEMPT = 2 && echo "$0 $REGION $(pwd) $(umask) $(cat)" >>/var/tmp/result'


def restore(folder, spool):
    spool.mkdir(exist_ok=True)
    for path in folder.glob("noexcuses.*"):
        shutil.copyfile(path, spool / path.name)


@pytest.mark.needs("faketime")
def test_format_1(host):
    restore(FORMAT_1, host.spool)
    host.crontab("0 2 * * * noexcuses echo 'a >> b'", "0 2 * * * noexcuses echo never")
    env = fake_clock("@2026-12-30 02:30:00")
    assert [row.split()[-1] for row in host.missed(env=env)] == ["never"]
    (listed,) = host.jobs()
    assert listed["command"] == ["sh", "-c", JOB, "São\nPaulo"]
    assert (listed["delay"], listed["options"]) == (300, ["--timeout", "1h"])
    assert listed["scheduled"] == "2026-12-30T02:00:00+00:00"
    host.nx("-x", "all")
    host.settle()
    assert lines(host.tmp / "result") == ["São", "Paulo eu west /var/tmp 0027 input"]
    assert host.events() == ["succeeded", "failed", "succeeded"]


def test_a_claim_in_progress(host):
    """Of four nights, the first was done and the second in mid-attempt when the machine died."""
    restore(FORMAT_1 / "claim", host.spool)
    (host.tmp / "noexcuses").symlink_to(NX)
    nights = [f"2026-12-{day}T02:00:00+00:00" for day in (29, 30, 31)]
    (host.tmp / "starts").write_text("first\nsecond\n")  # only the second start hangs
    listed = {job["id"]: (job["state"], job["scheduled"]) for job in host.jobs()}
    assert listed == dict.fromkeys(("U84m1p", "bgydZ3"), ("stopped", nights[0]))
    host.nx("-x", "all")
    host.settle()
    assert lines(host.tmp / "result") == nights
    assert host.events() == ["succeeded"] * 4


@pytest.mark.parametrize("spool", ["cut-list", "cut-other"])
def test_a_claim_for_the_rest_of_a_line_goes_on_or_is_held(host, spool):
    """Each goes on behind its first job. The second line has a test between its jobs."""
    restore(FORMAT_1 / spool, host.spool)
    (host.tmp / "noexcuses").symlink_to(NX)
    (host.tmp / "step").symlink_to("/bin/true")
    host.nx("-x", "all")
    host.quiet()
    if spool == "cut-other":
        (held,) = host.jobs()
        assert "cut off between its jobs" in held["last_result"] and not lines(host.tmp / "result")
    else:
        assert lines(host.tmp / "result") == ["second"] and not host.states()


def test_a_held_run(host):
    restore(FORMAT_1 / "held", host.spool)
    (listed,) = host.jobs()
    assert listed["outstanding"] and listed["last_result"].startswith("held: ")
    assert "still being written" in host.nx("-x", "all").err
    host.quiet()
    assert host.events() == ["failed"]
    host.nx("-x", "Zv9t30")
    host.settle()
    assert host.events() == ["failed", "succeeded"]


@pytest.fixture
def redis(servers, tmp_path):
    server = stores.Redis(tmp_path, servers)
    yield server
    server.stop()


@pytest.mark.needs("redis-server", "openssl")
@pytest.mark.parametrize("done_elsewhere", [False, True])
def test_a_fleet_run_from_a_symlinked_folder(redis, host, done_elsewhere):
    restore(FORMAT_1 / "fleet", host.spool)
    (host.tmp / "real").mkdir()
    (host.tmp / "link").symlink_to("real")
    host.configure(fleet=redis.url())
    ((key, record),) = json.loads((FORMAT_1 / "fleet/redis.json").read_text()).items()
    if done_elsewhere:
        record = record.replace("state=waiting holder=cron1", "state=done holder=cron2")
    redis.put(key, record)
    (listed,) = host.jobs()
    assert (listed["options"], listed["attempts"], listed["scheduled"]) == (["--once"], 1, MINUTE)
    host.nx("-x", "all")
    host.settle()
    assert lines(host.tmp / "real/result") == ([] if done_elsewhere else [MINUTE])
    assert host.events() == ["failed", "elsewhere" if done_elsewhere else "succeeded"]
    records = redis.records("noexcuses/")
    assert list(records) == [key] and "state=done" in records[key]


def test_an_adopted_run(box):
    host = box.host("cron2")
    mirror = host.tmp / "mirror"
    restore(FORMAT_1 / "adopted", host.spool)
    restore(FORMAT_1 / "adopted/mirror", mirror)
    host.configure(mirror="/var/tmp/mirror")
    (listed,) = host.jobs()
    assert (listed["host"], listed["state"], listed["scheduled"]) == ("cron2", "stopped", MINUTE)
    host.nx("-x", "all")
    host.settle()
    assert lines(host.tmp / "result") == ["cron2 input"]
    assert host.events() == ["succeeded"]
    assert {path.suffix for path in mirror.iterdir()} == {".log"}


@pytest.mark.parametrize("touched", [False, True])
def test_a_run_with_a_redirected_file(box, host, touched):
    restore(FORMAT_1 / "redirected", host.spool)
    # The run knows its file by inode, size and time. The first file of a tmpfs has inode 2.
    box.mount("none", host.tmp, "tmpfs")
    result = host.tmp / "result"
    result.write_text("attempt 1\n")
    assert result.stat().st_ino == 2
    if not touched:
        os.utime(result, ns=(1798742289664972478,) * 2)
    (listed,) = host.jobs()
    assert (listed["id"], listed["last_result"]) == ("unNDjf", "exit 1")
    host.nx("-x", "all")
    host.settle()
    kept = [path.read_text() for path in host.spool.glob("*.output.*")]
    assert result.read_text() == ("attempt 1\n" if touched else "attempt 2\n")
    assert kept == (["attempt 2\n"] if touched else [])


def test_a_run_with_every_control(box, host):
    restore(FORMAT_1 / "controls", host.spool)
    (listed,) = host.jobs()
    assert listed["delay"] == 600
    assert listed["options"] == [
        *("--timeout", "1h", "--backoff", "4h", "--expire", "36500d", "--ok", "24,25"),
        *("--jitter", "1s", "--silent", "--latest", "--lock", "db", "--skip-if-busy"),
        *("--notify", "echo $NOEXCUSES_EVENT $NOEXCUSES_ATTEMPT >>/var/tmp/notified"),
    ]
    assert host.nx("--output", "z1fVAf").out == "chatter\n"
    host.nx("-x", "all")
    until(lambda: lines(host.tmp / "notified"), "the second attempt")
    host.nx("-x", "all")
    host.settle()
    assert lines(host.tmp / "notified") == ["failed 2", "succeeded 3"]
    assert host.events() == ["failed", "failed", "succeeded"] and not box.mails()


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_a_schedulers_record_and_its_saved_run(box, host):
    """It was stopped when the first of a line's three runs had failed."""
    folder, private = FORMAT_1 / "scheduler", host.spool / ".noexcuses.--cron.root"
    restore(folder, host.spool)
    private.mkdir(0o700)
    shutil.copy(folder / "cron-fa8da7cb", private)
    shutil.copy(folder / "crontab", host.tmp)
    (host.tmp / "allowed").touch()
    minutes = [f"2026-12-31T23:{minute}:00+01:00" for minute in (17, 18, 19)]
    env = fake_clock(f"{1798756200 - time.time():+.0f}") | {"REGION": "us"}  # at 23:30
    (listed,) = host.jobs(env=env)
    assert (listed["id"], listed["state"], listed["attempts"]) == ("cIxt69", "stopped", 1)
    assert len(host.missed(env=env)) == 2
    out = box.dir / "out"
    with out.open("a") as file:
        line = "cd /var/tmp; exec noexcuses --cron crontab"
        scheduler = host.start("sh", "-c", line, env=env, stdout=file)
    until(lambda: len(lines(out)) >= 3 and not host.states(), "the retry and the made-up runs")
    scheduler.terminate()
    assert scheduler.wait() == 0
    assert sorted(lines(out)) == [f"{minutes[0]} 2 eu", f"{minutes[1]} 1 us", f"{minutes[2]} 1 us"]
