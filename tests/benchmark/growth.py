"""The benchmark's parts on long outages, crowded folders and long periods. All times are CPU time.

Thousands of outstanding runs are made from a few real ones: a queued run's state file and log
entries are cloned through the program's own codec, and a sweep then indexes the clones.
"""

import copy
import os
import signal
import statistics
import time
from pathlib import Path

import psutil

import noexcuses
from benchmark.measuring import MIB, cost, median_seconds, private_memory, report, seconds_so_far
from helpers import sandbox
from helpers.sandbox import NX, lines, until

DAY = 24 * 60  # runs of an every-minute line
WEEK = 7 * DAY
REAL_RUNS = 8
ROUNDS = 15


def sweep(host):
    """Have a healthy job leave a sweep behind, and give the cost of both."""
    for stamp in host.spool.glob(".noexcuses.*/swept"):
        stamp.unlink()
    return cost(host, NX, "true")


def wait_until_idle(host):
    """Wait until only sleeping daemons are left, and the log has stopped growing."""
    sizes = []

    def is_idle():
        try:
            asleep = all(
                process.status() == psutil.STATUS_SLEEPING and not process.children()
                for process in host.processes()
            )
        except psutil.NoSuchProcess:
            asleep = False
        sizes.append(host.log_path().stat().st_size if asleep else None)
        return asleep and sizes[-5:] == sizes[-1:] * 5

    until(is_idle, "the daemons to rest")


def earlier(record, run_id, seconds):
    """Copy a run or a log entry, with another id and with its times moved back."""
    clone = copy.copy(record)
    clone.id = run_id
    for name in ("started", "scheduled", "written", "previous"):
        if getattr(clone, name, 0) > 0:
            setattr(clone, name, getattr(clone, name) - seconds)
    return clone


def host_in_outage(box, name, runs, mirror=None):
    """Make a host where `false` has failed once a minute, under the default settings."""
    host = box.host(name)
    host.conf.write_text(f"mirror = {mirror}\n" if mirror else "")
    for _ in range(REAL_RUNS):
        host.nx("false", status=75)
    wait_until_idle(host)
    real = [noexcuses.decode_run(path.read_bytes()) for path in host.states()]
    model = max(real, key=lambda run: run.started)
    assert model.queue
    logged = map(noexcuses.decode_entry, host.log_path().read_bytes().splitlines())
    entries = [entry for entry in logged if entry.id == model.id]
    folders, older_lines = [host.spool, *([mirror] if mirror else [])], []
    for age in range(runs - REAL_RUNS, 0, -1):
        run = earlier(model, f"c{age:05d}", age * 60)
        for folder in folders:
            path = folder / f"noexcuses.{name}.state.{run.id}"
            path.touch(0o600)
            path.write_bytes(noexcuses.encode_run(run))
        older_lines += [noexcuses.encode_entry(earlier(e, run.id, age * 60)) for e in entries]
    for folder in folders:
        log = folder / host.log_path().name
        log.write_bytes(b"".join(older_lines) + log.read_bytes())
    sweep(host)
    assert len(host.nx("-l").out.splitlines()) == runs
    return host


def compare_starts(name, host, empty, *args, target=None):
    crowded, plain = median_seconds((host, NX, *args), (empty, NX, *args), rounds=ROUNDS)
    report(name, crowded / plain, "x", target)


def log_growth(host, action):
    """Give the bytes that an action adds to the log, as the mean of three."""
    before = host.log_path().stat().st_size
    for _ in range(3):
        action()
        wait_until_idle(host)
    return (host.log_path().stat().st_size - before) / 3


def end_the_delay(host):
    """Wake each daemon in turn, as the end of its hour would."""
    for daemon in host.processes():
        if daemon.is_running():
            daemon.send_signal(signal.SIGHUP)
            wait_until_idle(host)


def outage(box):
    host, empty = host_in_outage(box, "outage", WEEK), box.host("calm")
    daemons = host.processes()  # before a pass, which also queues the first few runs
    report("processes for 10,080 outstanding runs", len(daemons), "", 20)
    report("  their private memory", sum(private_memory(d.pid) for d in daemons), " MiB", 100)
    compare_starts("a healthy start beside them", host, empty, "true", target=1.5)
    compare_starts("  with --latest", host, empty, "--latest", "true", target=3)
    compare_starts("  of the same program", host, empty, "--ok=1", "false", "other")
    compare_starts("  with both", host, empty, "--latest", "--ok=1", "false", "other")
    swept = sweep(host)
    report("  a sweep, at most once a minute", swept.seconds, " s")
    report("  its peak memory", swept.memory, " MiB")
    report("  one more failing run", cost(host, NX, "false", status=75).seconds, " s")
    each_run = log_growth(host, lambda: host.nx("false", status=75))
    each_hour = log_growth(host, lambda: end_the_delay(host))
    assert each_hour
    week = each_run * WEEK + each_hour * 7 * 24
    report("the log of that week, scaled from 3 runs and 3 passes", week / 1e6, " MB", 10)
    host.crash()


def mirrored(box):
    host = host_in_outage(box, "mirrored", 3 * DAY, box.folder("full-mirror", 0o1777))
    empty = box.host("mirrored-calm")
    empty.configure(mirror=box.folder("empty-mirror", 0o1777))
    compare_starts("a healthy start with a mirror and 4,320 runs", host, empty, "true", target=5)
    host.crash()


def cancelling(box):
    times = []
    for number in range(3):
        host = host_in_outage(box, f"cancel{number}", 400)
        before = seconds_so_far(host)
        host.nx("-k", "all")
        host.settle()
        times.append(seconds_so_far(host) - before)
    report("-k all, 400 runs, with their daemons", statistics.median(times), " s", 1)


def fill(folder, names):
    """Make empty files. As hard links, they cost less to make and the same to list."""
    for number, name in enumerate(names):
        if number % 1000:
            os.link(folder / names[number // 1000 * 1000], folder / name)
        else:
            (folder / name).touch(0o600)


def crowded(box):
    littered, keeping, empty = map(box.host, ("littered", "keeping", "tidy"))
    fill(littered.tmp, [f"other{n}" for n in range(100_000)])
    fill(keeping.spool, [f"noexcuses.keeping.output.c{n:05d}.abcdef" for n in range(40_000)])
    for host, name in ((littered, "100,000 other files"), (keeping, "40,000 kept outputs")):
        compare_starts(f"a healthy start with {name}", host, empty, "true", target=1.5)
        report("  a sweep, at most once a minute", sweep(host).seconds, " s")
    if sandbox.is_real_root():
        many_users(box, littered)
    else:
        print("skipped: -M for 50 users needs root")


def many_users(box, host):
    passwd = Path("/etc/passwd")  # the box's own
    before = passwd.read_text()
    users = {f"user{n}": 62000 + n for n in range(50)}
    host.use_system_crontabs()
    with passwd.open("a") as file:
        for user, uid in users.items():
            home = box.folder(user, 0o700)
            file.write(f"{user}:x:{uid}:{uid}::{home}:/bin/sh\n")
            os.chown(home, uid, uid)
            os.chown(host.crontab("0 * * * * noexcuses true", user=user), uid, -1)
    assert len(host.unaccounted("1d")) >= 23 * len(users)
    (seconds,) = median_seconds((host, NX, "-M", "1d"), rounds=3)
    report("-M 1d for 50 users with 100,000 other files", seconds, " s", 2)
    passwd.write_text(before)


class Recovery:
    """A host in the middle of -R, whose job goes on only when it is given a token."""

    def __init__(self, box, period):
        self.host = box.host(f"recover{period}")
        fifo = box.dir / f"tokens{period}"
        os.mkfifo(fifo)
        self.tokens = os.open(fifo, os.O_RDWR)
        self.starts = box.dir / f"starts{period}"
        job = box.script(f"job{period}", f"echo >>{self.starts}; read token <{fifo}")
        self.host.crontab(f"*/3 * * * * noexcuses {job}")
        self.host.nx("-R", period)
        until(lambda: lines(self.starts), "the first launch")

    def seconds_per_launch(self, count=20):
        before, total = seconds_so_far(self.host), len(lines(self.starts)) + count
        os.write(self.tokens, b"\n" * count)
        until(lambda: len(lines(self.starts)) == total, "the launches")
        return (seconds_so_far(self.host) - before) / count

    def close(self):
        self.host.crash()
        os.close(self.tokens)


def launches(box):
    """A line of every third minute is the densest whose 400 days are not refused."""
    long, short = Recovery(box, "400d"), Recovery(box, "4d")
    ratios = [long.seconds_per_launch() / short.seconds_per_launch() for _ in range(3)]
    report("one launch of -R 400d, against one of -R 4d", statistics.median(ratios), "x", 1.5)
    long.close()
    short.close()


def report_peak(name, host, *args):
    result = cost(host, NX, *args, status=None)
    is_refused = "give a shorter one" in result.errors or "larger than" in result.errors
    assert is_refused or not result.status, result
    report(name, result.memory, " MiB", 300)
    report("  refused after" if is_refused else "  answered after", result.seconds, " s")


def host_with_a_year(box):
    """Make a host with the log of an every-minute line that has succeeded for 365 days."""
    host, minute = box.host("year"), int(time.time()) // 60 * 60
    with host.log_path().open("w") as log:
        for number, at in enumerate(range(minute - 365 * DAY * 60, minute, 60)):
            when = sandbox.stamp(at)
            log.write(
                f"{when} host=year user=root config=/etc/noexcuses.conf delay=1h"
                f" cmd=<</opt/jobs/job>> rc=0 logtime={when} # id={number:06x}"
                f" started={at}.500 fired={at}.000 cwd=/root attempt=1 scheduled={at}"
                f" written={at}.900 machine=year boot=0123abcd pid=4242 event=succeeded\n"
            )
    return host


def periods(box):
    host = box.host("periods")
    host.crontab(*(f"* * * * * noexcuses true {n}" for n in range(10)))
    report_peak("-M 400d, 10 every-minute lines", host, "-M", "400d")
    days = noexcuses.MOST_RUNS // (10 * DAY)
    report_peak(f"-M {days}d, near the limit", host, "-M", f"{days}d")
    host = host_with_a_year(box)
    report_peak("--history 365d, one every-minute line", host, "--history", "365d")
    days = noexcuses.MOST_RUNS // DAY - 1  # it reads a little beyond the period
    report_peak(f"--history {days}d, near the limit", host, "--history", f"{days}d")
    host.log_path().unlink()


def checking(box):
    host, size = box.host("checking"), 4 * MIB - 1000
    line = "0 * * * * noexcuses true {:06d}"
    for name, rows in (
        ("short lines", [line.format(n) for n in range(size // (len(line.format(0)) + 1))]),
        ("one line", [line.format(0) + " a" * (size // 2)]),
    ):
        host.crontab(*rows)
        result = cost(host, NX, "--check", status=None)
        assert "MemoryError" not in result.errors
        report(f"--check on a 4 MiB crontab of {name}", result.memory, " MiB", 300)
        report(f"  status {result.status} after", result.seconds, " s")


PARTS = {
    "outage": outage,
    "mirrored": mirrored,
    "cancelling": cancelling,
    "crowded": crowded,
    "launches": launches,
    "periods": periods,
    "checking": checking,
}
