"""Measure the installed program. Run it in tests/: ../.venv/bin/python -m benchmark

It prints each figure beside its target, and exits 1 if one is missed. Arguments name the parts to
run, which are the keys of PARTS; by default it runs them all.
"""

import itertools
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time

import psutil

from benchmark import growth, operating, scheduler, years
from benchmark.measuring import median_seconds, missed, private_memory, report
from helpers import fleets, released, sandbox, stores, waits
from helpers.sandbox import HOLD, NX, kill, until

LEASE = 6
WINDOW = 30  # seconds for which the waiters are watched


def measure(host, *commands, rounds, stderr=None):
    """Run the commands in turn, round after round. Give each one's median time and peak memory."""
    # A small process of the host's does the starting, so that neither counts this one's size.
    timer = """if True:
        import ast, os, sys, time
        for _ in range(int(sys.argv[1])):
            for command in ast.literal_eval(sys.argv[2]):
                quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
                command = [word.replace("UNIQUE", str(time.time())) for word in command]
                began = time.perf_counter()
                pid = os.posix_spawn(command[0], command, os.environ, file_actions=quiet)
                _, status, usage = os.wait4(pid, 0)
                assert status == 0
                print(time.perf_counter() - began, usage.ru_maxrss / 1024)
    """
    process = host.start(sys.executable, "-c", timer, rounds, repr(commands), stderr=stderr)
    rows = [tuple(map(float, line.split())) for line in process.stdout]
    assert process.wait() == 0
    each = (rows[at :: len(commands)] for at in range(len(commands)))
    return [(statistics.median(t for t, _ in own), max(m for _, m in own)) for own in each]


def start_and_daemon(box):
    host = box.host("start")
    bare, ours = measure(host, [sys.executable, "-c", "pass"], [NX, "true"], rounds=500)
    report("python -c pass", bare[0] * 1000, " ms")
    report("noexcuses true, against that", ours[0] / bare[0], "x", 1.9)
    bare, ours = measure(
        host, [sys.executable, "-c", "pass"], [NX, "true"], rounds=500, stderr=subprocess.PIPE
    )
    report("  with stderr on a pipe, as under cron", ours[0] / bare[0], "x", 1.9)
    daemon = psutil.Process(host.fail("false"))
    report("private memory of a waiting daemon", private_memory(daemon.pid), " MiB", 6)
    before = sum(daemon.num_ctx_switches())
    time.sleep(5)
    report("times that it woke in 5 s", sum(daemon.num_ctx_switches()) - before, "", 0)
    host.reboot()
    host.nx("-x", "all")
    until(lambda: host.events()[-2:] == ["failed"] * 2)
    report(
        "private memory of a daemon that -x started",
        private_memory(host.jobs()[0]["pid"]),
        " MiB",
        6,
    )
    host.crash()


def host_with_log(box, name, jobs, entries):
    """Make a host whose hourly lines have all run, for as long as it takes to log that many."""
    host, now = box.host(name), int(time.time()) + 600
    host.use_system_crontabs()
    host.crontab(*(f"{n % 60} * * * * noexcuses /opt/jobs/job {n} >>log 2>&1" for n in range(jobs)))
    hour, folder = now // 3600 * 3600, box.home()
    with host.log_path().open("w") as log:
        for start in range(hour - (entries // jobs - 1) * 3600, hour + 1, 3600):
            for minute in range(60):
                at = start + minute * 60
                when = sandbox.stamp(at + 1)
                log.writelines(
                    f"{when} host={name} user=root config=/etc/noexcuses.conf delay=1h"
                    f" cmd=<</opt/jobs/job>> <<{n}>> rc=0 logtime={when} # id={at:x}{n}"
                    f" started={at + 1}.500 fired={at + 1}.000 cwd={folder} attempt=1"
                    f" scheduled={at} written={at + 1}.900 machine={name} boot=0123abcd pid=4242"
                    " event=succeeded\n"
                    for n in range(minute, jobs, 60)
                )
    assert host.unaccounted("7d") == []
    return host


def missed_runs(box):
    results = {}
    for name, jobs, entries in (
        ("tenth", 100, 10**5),
        ("base", 100, 10**6),
        ("tenfold", 1000, 10**7),
    ):
        host = host_with_log(box, name, jobs, entries)
        (results[name],) = measure(host, [NX, "-M", "7d"], rounds=5)
        host.log_path().unlink()
    seconds, memory = results["base"]
    report("-M 7d, 100 hourly lines, a million log lines", seconds, " s", 2)
    report("  its peak memory", memory, " MiB", 100)
    report("  against a log a tenth as long", seconds / results["tenth"][0], "x", 1.3)
    report(
        "  ten times the lines and the log, against it", results["tenfold"][0] / seconds, "x", 12
    )


def against_release(box):
    """Compare CPU times with those of the released program."""
    old, host = released.program(box), host_with_log(box, "compared", 100, 10**5)
    host.run(old, "-M", "7d")  # which compiles it
    ours, theirs = median_seconds((host, NX, "-M", "7d"), (host, old, "-M", "7d"), rounds=9)
    report("-M 7d, 100 hourly lines, 100,000 log lines", ours, " s")
    report(f"  against {released.COMMITS[0]}", ours / theirs, "x", 1)
    new_host, old_host = box.host("new"), box.host("old")
    bare, ours, theirs = median_seconds(
        (new_host, sys.executable, "-c", "pass"),
        (new_host, NX, "true"),
        (old_host, old, "true"),
        rounds=50,
    )
    report("noexcuses true, against python -c pass", ours / bare, "x", 1.9)
    report(f"  the same for {released.COMMITS[0]}", theirs / bare, "x")


def listing(box):
    host, folder = box.host("listing"), box.folder("programs", 0o755)
    # Runs of one program would be queued, and so would those whose names differ only in digits.
    programs = [folder / "".join(name) for name in itertools.product("abcdefghij", repeat=3)]
    for program in programs:
        program.symlink_to(shutil.which("false"))
    for first in range(0, 1000, 100):
        host.sh("; ".join(f"noexcuses {p}" for p in programs[first : first + 100]), status=75)
    assert len(host.nx("-p").out.splitlines()) == 1001
    jobs, processes = measure(host, [NX, "-l"], [NX, "-p"], rounds=5)
    report("-l with 1,000 waiting daemons", jobs[0], " s", 0.5)
    report("-p with them", processes[0], " s", 1)
    host.crash()


def servers(box, part):
    """Start each store that is installed."""
    for kind, program in ((stores.Redis, "redis-server"), (stores.Consul, "consul")):
        if shutil.which(program):
            yield kind(box.folder(f"{part}-{program}"), set())
        else:
            print(f"skipped: needs {program}")


def fleet(box):
    for server in servers(box, "fleet"):
        start_and_takeover(box, server)
        server.stop()


def start_and_takeover(box, server):
    name = type(server).__name__
    hosts = [box.host(f"{name}{n}") for n in range(2)]
    for host in hosts:
        host.configure(fleet=server.url(), lease=LEASE)
    plain, once = measure(hosts[0], [NX, "true"], [NX, "--once=UNIQUE", "true"], rounds=20)
    report(f"{name}: what --once adds to a start", (once[0] - plain[0]) * 1000, " ms")
    takeovers = []
    for number in range(3):
        job = box.job(
            f"{name}{number}",
            f"test $NOEXCUSES_ATTEMPT$(uname -n) != 1{name}0 || {{ {HOLD}; }}",
            True,
        )
        until(lambda: time.time() % 60 < 55)
        holder = hosts[0].start(NX, "--once", job)
        job.started()
        standby = hosts[1].fail("--once", job)
        memory = private_memory(standby)
        time.sleep(1 + number / 3)  # at different points between two renewals
        kill(holder.pid)
        died = time.monotonic()
        job.started(2)
        takeovers.append(time.monotonic() - died)
        hosts[1].settle()
    report(
        f"{name}: slowest of 3 takeovers, in leases of {LEASE} s", max(takeovers) / LEASE, "", 1.5
    )
    report(f"{name}: private memory of a standby", memory, " MiB")


def waiting(box):
    """Watch every kind of waiting at the same time, under the default settings."""
    waiters, groups, started = {}, [], list(servers(box, "waiting"))
    for number, wait in enumerate(waits.LOCAL):
        host = box.host(f"local{number}")
        host.conf.write_text("")
        waiters[wait.__name__] = wait(host)
    for server in started:
        for wait in waits.IN_A_FLEET:
            groups.append(fleets.Fleet(box, server, f"fleet{len(groups)}-", settings={}))
            waiters[f"{type(server).__name__}: {wait.__name__}"] = wait(groups[-1])
    began, before = time.monotonic(), {pid: waits.usage(pid) for pid in waiters.values()}
    time.sleep(WINDOW)
    used = {name: waits.usage_since(pid, before[pid]) for name, pid in waiters.items()}
    seconds = time.monotonic() - began
    for name, usage in used.items():
        report(
            f"{name.replace('_', ' ')}: share of a core", usage.all_seconds / seconds * 100, "%", 1
        )
        report("  wake-ups a minute", usage.wakeups / seconds * 60, "")
    for host in box.hosts.values():
        host.crash()
    for group in groups:
        group.close()
    for server in started:
        server.stop()


PARTS = {
    "start": start_and_daemon,
    "missed": missed_runs,
    "years": years.years,
    "listing": listing,
    "operating": operating.operating,
    "fleet": fleet,
    "waiting": waiting,
    "release": against_release,
    "scheduler": scheduler.scheduler,
    **growth.PARTS,
}


def main():
    names = sys.argv[1:] or list(PARTS)
    if not set(names) <= set(PARTS):
        sys.exit(f"usage: python -m benchmark [{' | '.join(PARTS)}]...")
    os.environ["PATH"] += f":{sandbox.REPO}/.tools/bin"
    sandbox.enter_user_namespace()
    sandbox.enter_mount_namespace()
    pip = subprocess.check_output([sys.executable, "-m", "pip", "--version"], text=True).split()[1]
    machine = f"{platform.machine()}, {os.cpu_count()} cores"
    print(f"Python {platform.python_version()}, pip {pip}, {machine}")
    box = sandbox.Box()
    try:
        for name in names:
            PARTS[name](box)
    finally:
        box.close()
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
