"""A busy host after a year: 100 lines, of which 20 are due each minute."""

import os
import time

from benchmark.measuring import cost, cpu_and_memory, report
from helpers import histories
from helpers.nights import DAY, HOUR
from helpers.sandbox import NX, fake_clock

LARGEST = 8 << 20  # bytes of one file
PERIODS = [60] * 20 + [HOUR] * 63 + [DAY] * 15
FIELDS = {60: "* * * * *", HOUR: "0 * * * *", DAY: "0 0 * * *"}
RARE = ["0 0 1 * * noexcuses /opt/job monthly", "0 0 1 1 * noexcuses /opt/job yearly"]


def runs_between(start, end):
    jobs = ((period, f"task{number}") for number, period in enumerate(PERIODS))
    return sorted(run for p, job in jobs for run in histories.every(p, start, end, "/opt/job", job))


def size_of_a_year(box, end):
    """Measure the first summary and the packing. Give how many files a year's log takes."""
    host = box.host("packing")
    histories.write_log(host, runs_between(end - 3 * DAY, end))
    count, size = host.log_path().read_bytes().count(b"\n"), host.log_path().stat().st_size
    seconds = cost(host, NX, "true").seconds
    report("the first summary, for each million log lines", seconds * 1e6 / count, " s of CPU")
    (aside,) = host.spool.glob("*.log.*")
    os.truncate(aside, LARGEST)
    os.utime(aside, (end - DAY,) * 2)
    histories.sweep(host)
    (packed,) = host.spool.glob("*.xz")
    files = round(size / 3 * 365 / LARGEST)
    year = files * packed.stat().st_size + 2 * LARGEST
    report("a year of log, going by one packed file", year / 1e6, " MB", 200)
    return files


def years(box):
    """Write ten days in full, and then an outage. The older files are empty, as none is opened."""
    host, end = box.host("years"), int(time.time()) // DAY * DAY - 600
    files = size_of_a_year(box, end)
    rows = [f"{FIELDS[p]} noexcuses /opt/job task{number}" for number, p in enumerate(PERIODS)]
    up, after = (fake_clock(f"{end + seconds - time.time():+.0f}") for seconds in (-30, 1800))
    host.use_system_crontabs()
    host.crontab(*rows)
    histories.write_log(host, runs_between(end - 10 * DAY, end - HOUR))
    host.nx("--status", status=None, env=up)  # it makes the summary
    histories.write_log(host, runs_between(end - HOUR, end), seed=2)
    for times in (1, 10):
        for number in range(len(list(host.spool.glob("*.xz"))), times * files):
            copy = host.log_path().with_name(
                f"{host.log_path().name}.20200101T000000Z-{number:06}.xz"
            )
            copy.write_bytes(b"")
            os.utime(copy, (end - 20 * DAY,) * 2)
        host.crontab(*rows, *RARE)
        for action in ("--status", "--metrics"):
            seconds, memory = cpu_and_memory(host, NX, action, env=up)
            report(f"{action}, 100 lines, {times} year(s)", seconds, " s of CPU", 0.3)
            report("  its peak memory", memory, " MiB", 40)
        host.crontab(*rows, *RARE, "0 0 * * * noexcuses /opt/job new", age=0)
        missed = host.missed("1h", env=after)
        assert sum("task8" in row or "task9" in row for row in missed if "00:00:00" in row) >= 15
        seconds, _ = cpu_and_memory(host, NX, "-M", "1h", env=after)
        report(
            f"-M 1h after an outage, with a new line, {times} year(s)", seconds, " s of CPU", 0.5
        )
