"""The benchmark's part on an operator's actions, each on a small and a large input."""

import time

from benchmark.measuring import cost, report, seconds_so_far
from helpers.histories import every, write_log
from helpers.sandbox import NX, stamp, until

LINES = (
    r"cd /srv/{0} && ./dump | gzip > /backup/{0}-$(date +\%F).gz",
    "flock -n /run/{0}.lock /opt/{0} >> /var/log/{0} 2>&1 && curl -fsS https://ping.invalid/{0}",
    "/opt/jobs/{0} --all",
)


def timed(host, *command, status=0):
    """Give the seconds on the clock that a command takes."""
    began = time.monotonic()
    host.run(*command, status=status)
    return time.monotonic() - began


def pause(box, runs):
    host = box.host(f"paused{runs}")
    host.nx("--pause")
    for _ in range(runs):
        host.nx("true", status=75)
    report(f"{runs} paused runs: one more", timed(host, NX, "true", status=75), " s")
    report("  --pause", timed(host, NX, "--pause", "1h"), " s")
    report("  --status", timed(host, NX, "--status"), " s")
    before = seconds_so_far(host)
    report("  --resume", timed(host, NX, "--resume"), " s")
    until(lambda: not host.processes(), timeout=600)
    report("  CPU time for each run after it", (seconds_so_far(host) - before) / runs * 1000, " ms")


def stop(box, daemons):
    host = box.host(f"stopped{daemons}")
    for number in range(daemons):
        host.nx("false", "x" * number, status=75)
    report(f"--stop with {daemons} daemons", timed(host, NX, "--stop"), " s")


def backfill(box, lines):
    host, night = box.host(f"backfill{lines}"), int(time.time()) // 3600 * 3600 - 3600
    host.crontab(*(f"0 * * * * noexcuses true job{number}." for number in range(lines)))
    write_log(host, every(60, night - lines * 6000, night, "true", "other"))
    seconds = timed(host, NX, "--run", "job0.", "--at", stamp(night))
    report(f"--run --at, {lines} lines, {lines * 100} log lines", seconds, " s")


def convert(box, lines):
    host, path = box.host(f"convert{lines}"), box.dir / f"crontab{lines}"
    rows = (LINES[number % len(LINES)].format(f"job{number}") for number in range(lines))
    path.write_text("".join(f"0 2 * * * {row}\n" for row in rows))
    report(f"--convert, {lines} lines", cost(host, NX, "--convert", path).seconds, " s")


def operating(box):
    for measure, sizes in (
        (pause, (10, 1000)),
        (stop, (3, 200)),
        (backfill, (10, 1000)),
        (convert, (20, 2000)),
    ):
        for size in sizes:
            measure(box, size)
