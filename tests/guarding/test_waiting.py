"""Whatever waits, sleeps. The bounds grow with the time that passes, so no load can break them."""

import os
import signal
import time

import pytest

from helpers import fleets, waits
from helpers.sandbox import DEADLINE, NX, alive

pytestmark = pytest.mark.slow


@pytest.fixture
def ticks(box):
    """Start a job that fails once a second, whose attempts mark the ends of a watch."""

    def start():
        job = box.job("tick")
        box.host("clock").start(NX, "-d", "1s", job)
        job.started()
        return job

    return start


@pytest.fixture
def fleet(box, server):
    """A fleet whose hosts look at the store every 2 s."""
    fleet = fleets.Fleet(box, server, settings={"lease": 12})
    yield fleet
    fleet.close()


@pytest.mark.parametrize("wait", waits.LOCAL)
def test_a_wait_on_one_host(host, ticks, wait):
    pid = wait(host)
    clock = ticks()
    began, before = time.monotonic(), waits.usage(pid)
    clock.started(4)
    used, seconds = waits.usage_since(pid, before), time.monotonic() - began
    assert alive(pid)
    assert used.wakeups <= 12 + 3 * seconds
    assert used.own_seconds < seconds / 4  # a loop that never sleeps never wakes


@pytest.mark.needs("openssl", "faketime")
@pytest.mark.parametrize("wait", waits.IN_A_FLEET)
def test_a_wait_in_a_fleet(fleet, ticks, wait):
    pid = wait(fleet)
    relay, clock = fleet.hosts[-1].relay, ticks()
    began, before, earlier = time.monotonic(), waits.usage(pid), relay.connections
    clock.started(4)
    used, looks = waits.usage_since(pid, before), relay.connections - earlier
    seconds = time.monotonic() - began
    assert alive(pid)
    assert looks <= 6 + 2 * seconds
    assert used.wakeups <= 60 + 20 * seconds
    assert used.own_seconds < seconds / 4


SUSPENDED = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_BOOTTIME && !access(FLAG, F_OK))
        now->tv_sec += 3600;
    return result;
}
"""


@pytest.mark.needs("gcc")
def test_the_time_of_a_suspend_counts_towards_a_retry(box, host, job):
    flag = box.dir / "has-slept"
    pid = host.fail(job, env=box.preload(SUSPENDED, f'-DFLAG="{flag}"'))
    job.allow()
    flag.touch()
    os.kill(pid, signal.SIGCONT)  # or it looks within a minute
    host.settle()
    assert len(job.successes) == 1


@pytest.mark.needs("root")
def test_a_file_system_that_hangs_holds_a_success_up_for_a_minute(box, host):
    with box.hanging(box.folder("dead")):
        wrapper = host.start(NX, f"true || echo rows > {box.dir}/dead/f")
        assert wrapper.wait(60 + DEADLINE) == 0
    assert host.events() == ["succeeded"]
