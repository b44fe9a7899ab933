"""The benchmark's part `scheduler`: --cron beside supercronic, each as pid 1 with 100 lines."""

import shutil
import statistics
import time
from pathlib import Path

import psutil

from benchmark.measuring import MIB, private_memory, report
from helpers.containers import Container
from helpers.sandbox import NX, lines, minute_ago, schedule, until

IDLE = 120  # seconds for which both are watched
PERIOD, STARTS = 3, 21


def start(box, name, program, rows):
    """Start a scheduler with these rows, and as many that are not due as make 100."""
    container = Container(box, name)
    prefix = "noexcuses " if program == NX else ""
    idle = (f"{schedule(minute_ago(60 + n))} {prefix}echo {n}" for n in range(100 - len(rows)))
    container.write(*rows, *idle)
    container.launch(program, *["--cron"] * (program == NX), container.file)
    until(lambda: "crontab" in container.err.read_text(), "the crontab to be read")
    return container


def wake_ups(processes):
    """Count the voluntary context switches of all threads of some processes."""
    count = 0
    for process in processes:
        for path in Path(f"/proc/{process.pid}/task").glob("*/status"):
            count += int(path.read_text().partition("\nvoluntary_ctxt_switches:")[2].split()[0])
    return count


def idle_figures(box, programs):
    """Give each scheduler's private and resident memory, and its wake-ups a minute."""
    containers = [start(box, f"idle{n}", program, []) for n, program in enumerate(programs)]
    time.sleep(5)
    # As pid 1, supercronic is two processes.
    trees = [psutil.Process(each.process.pid).children(recursive=True) for each in containers]
    before = list(map(wake_ups, trees))
    time.sleep(IDLE)
    after = list(map(wake_ups, trees))
    wakes = [(late - early) * 60 / IDLE for early, late in zip(before, after, strict=True)]
    private = [sum(private_memory(process.pid) for process in tree) for tree in trees]
    resident = [max(process.memory_info().rss for process in tree) / MIB for tree in trees]
    for container in containers:
        container.stop()
    return zip(private, resident, wakes, strict=True)


def lateness(box, name, program, prefix="", together=1):
    """Give the median milliseconds from a due time to the job's first step."""
    period = PERIOD if together == 1 else 10
    when = f"@every {period}s" if program == NX else f"*/{period} * * * * * *"
    job = box.script(name, f"date +%s.%N >>{box.folder('starts')}/{name}")
    container = start(box, name, program, [f"{when} {prefix}{job} {n}" for n in range(together)])
    path, count = box.folder("starts") / name, STARTS if together == 1 else 3 * together
    while len(lines(path)) < count:
        assert container.process.poll() is None, container.err.read_text()
        time.sleep(period - time.time() % period + period * 0.8)  # to keep out of the way
    container.stop()
    return statistics.median(float(text) % period for text in lines(path)[:count]) * 1000


def scheduler(box):
    supercronic = shutil.which("supercronic")
    assert supercronic, "this part needs supercronic on PATH"
    supercronic = shutil.copy(supercronic, box.bin)
    theirs, ours = idle_figures(box, (supercronic, NX))
    report("supercronic: idle private memory", theirs[0], " MiB")
    report("--cron: idle private memory", ours[0], " MiB", round(theirs[0], 2))
    report("supercronic: idle resident memory", theirs[1], " MiB")
    report("--cron: idle resident memory", ours[1], " MiB")
    report("supercronic: wake-ups a minute", theirs[2], "")
    report("--cron: wake-ups a minute", ours[2], "", 2)
    late = round(lateness(box, "theirs", supercronic), 2)
    report("supercronic: a start's lateness", late, " ms")
    report("--cron: a plain line's", lateness(box, "plain", NX), " ms", late + 10)
    report("--cron: a guarded line's", lateness(box, "guarded", NX, "noexcuses "), " ms", late + 50)
    for title, *case in (
        ("supercronic", "all-theirs", supercronic, ""),
        ("--cron, plain", "all-plain", NX, ""),
        ("--cron, guarded", "all-guarded", NX, "noexcuses "),
    ):
        report(f"{title}: with all 100 due at once", lateness(box, *case, together=100), " ms")
