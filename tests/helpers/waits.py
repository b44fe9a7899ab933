"""Every kind of waiting. Each function brings one about, and gives the pid of the waiter.

The tests and the benchmark both watch these. No job here wakes of itself.
"""

import signal
from collections import namedtuple

import psutil

from helpers.sandbox import HOLD, NX, alive, kill, until

Usage = namedtuple("Usage", "wakeups own_seconds all_seconds")


def usage(pid):
    """Count how often a process has slept, and its CPU time without and with its children."""
    process = psutil.Process(pid)
    times = process.cpu_times()
    own = times.user + times.system
    reaped = times.children_user + times.children_system
    return Usage(process.num_ctx_switches().voluntary, own, own + reaped)


def usage_since(pid, before):
    return Usage(*(now - then for now, then in zip(usage(pid), before, strict=True)))


def endless_job(host):
    return host.box.job(f"{host.name}-job", "sleep 600")


def owner(host):
    (listed,) = host.jobs()
    return listed["pid"]


def once_listed(host, wrapper):
    until(lambda: wrapper.pid in [listed["pid"] for listed in host.jobs()], "the run to be saved")
    return wrapper.pid


# On one host


def retry(host):
    return host.fail("--notify", "true", "false")


def local_lock(host):
    job = endless_job(host)
    host.start(NX, "--lock", "db", job)
    job.started()
    return once_listed(host, host.start(NX, "--lock", "db", "true"))


def older_run_under_latest(host):
    job = endless_job(host)
    host.start(NX, "--latest", job)
    job.started()
    return once_listed(host, host.start(NX, "--latest", job))


def attempt_that_outlived_its_wrapper(host):
    job = endless_job(host)
    wrapper = host.start(NX, job)
    job.started()
    kill(wrapper.pid)
    host.nx("-x", "all")
    return owner(host)


def descendant_that_ignores_term(host):
    job = host.box.job(f"{host.name}-job", "trap '' TERM; touch deaf; sleep 600")
    wrapper = host.start(NX, "sh", "-c", f"{job}; true")
    until((job.dir / "deaf").exists)
    shell = psutil.Process(job.started()).ppid()
    wrapper.send_signal(signal.SIGTERM)
    until(lambda: not alive(shell))
    return wrapper.pid


LOCAL = (
    retry,
    local_lock,
    older_run_under_latest,
    attempt_that_outlived_its_wrapper,
    descendant_that_ignores_term,
)


# In a fleet. The waiter is on the host that was added last.


def holder(fleet, *options):
    (host,) = fleet.add(1)
    job = endless_job(host)
    wrapper = fleet.start(host, *options, job)
    job.started()
    return wrapper.pid


def standby(fleet):
    holder(fleet, "--once=report")
    (host,) = fleet.add(1)
    fleet.run(host, "--once=report", "true", status=75)
    return owner(host)


def failed_run(fleet):
    (host,) = fleet.add(1)
    fleet.run(host, "false", status=75)
    return owner(host)


def store_down_at_the_start(fleet):
    (host,) = fleet.add(1)
    host.relay.mode = "closed"
    fleet.run(host, "true", status=75)
    return owner(host)


def store_down_at_the_finish(fleet):
    (host,) = fleet.add(1)
    job = fleet.box.job(f"{host.name}-job", HOLD, allowed=True)
    wrapper = fleet.start(host, job)
    job.started()
    host.relay.mode = "closed"
    job.release()
    assert "reported later" in wrapper.communicate(timeout=60)[1]

    def only_daemon():  # once the sweep has gone
        found = daemons(host)
        return len(found) == 1 and found[0]

    return until(only_daemon)


def daemons(host):
    """List the processes of a host that are no children of others there."""
    parents = {process.pid: process.info for process in psutil.process_iter(["ppid"])}
    pids = {process.pid for process in host.processes()} & set(parents)
    return [pid for pid in pids if parents[pid]["ppid"] not in pids]


def fleet_lock(fleet):
    holder(fleet, "--lock", "db")
    (host,) = fleet.add(1)
    wrapper = fleet.start(host, "--lock", "db", "true")
    until(lambda: host.relay.connections >= 2, "a look at the lock")
    return wrapper.pid


def garbled_lock(fleet):
    (host,) = fleet.add(1)
    fleet.server.put(f"{fleet.prefix}root/.lock/db", "rubbish")
    fleet.run(host, "--lock", "db", "true", status=75)
    return owner(host)


IN_A_FLEET = (
    fleet_lock,
    garbled_lock,
    holder,
    standby,
    failed_run,
    store_down_at_the_start,
    store_down_at_the_finish,
)
