"""How the benchmark measures a command, and reports a figure."""

import json
import os
import resource
import statistics
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

from helpers.sandbox import until_at_rest

MIB = 2**20
missed = []

# A small process of the host's does the starting, so that no figure counts the benchmark's size.
# It adopts whatever a command leaves behind, and waits for that too.
METER = """
import ctypes, json, os, sys, time
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
pid = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(pid, 0)
usages = [usage]
try:
    while True:
        usages.append(os.wait4(-1, 0)[2])
except ChildProcessError:
    seconds = sum(each.ru_utime + each.ru_stime for each in usages)
    memory = max(each.ru_maxrss for each in usages) / 1024
    print(json.dumps([seconds, memory, os.waitstatus_to_exitcode(status)]))
"""


class Cost(NamedTuple):
    seconds: float  # of CPU time, user and system, with all descendants
    memory: float  # the peak of the largest process, in MiB
    status: int
    errors: str


def report(name, value, unit, target=None):
    verdict = "" if target is None else f"(target: at most {target}{unit})"
    print(f"{name:<58}{value:7.2f}{unit:<5}{verdict}", flush=True)
    if target is not None and value > target:
        missed.append(name)


def cost(host, *command, status=0, env=()):
    """Run a command that leaves no daemon."""
    meter = host.start(sys.executable, "-S", "-c", METER, *command, env=env)
    output, errors = meter.communicate()
    result = Cost(*json.loads(output), errors)
    assert status in (None, result.status), result
    return result


def cpu_and_memory(host, *command, env=()):
    """Give the median CPU time of five runs, and their peak memory."""
    costs = [cost(host, *command, status=None, env=env) for _ in range(5)]
    return statistics.median(each.seconds for each in costs), max(each.memory for each in costs)


def median_seconds(*cases, rounds):
    """Run each host's command in turn, round after round. Give each one's median CPU time."""
    times = [[cost(*case).seconds for case in cases] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def seconds_so_far(host):
    """Give the CPU time of a host's live processes, plus that of all processes that have ended."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    living = sum(sum(process.cpu_times()[:4]) for process in host.processes())
    return ended.ru_utime + ended.ru_stime + living


def private_memory(pid):
    """Give the memory that a process alone has dirtied or mapped, once it is asleep."""
    until_at_rest(pid)
    return psutil.Process(pid).memory_full_info().uss / MIB
