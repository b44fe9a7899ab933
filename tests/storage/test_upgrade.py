"""An upgrade leaves the daemons of the released program alive, beside the new one."""

import pytest

from helpers import released
from helpers.sandbox import HOLD, NX, alive, lines, until

pytestmark = [pytest.mark.slow, pytest.mark.crossed]

OPTIONS = {"plain": [], "lock": ["--lock", "db"], "timeout": ["--timeout", "1h"]}
HOLD_SECOND = f'test "$NOEXCUSES_ATTEMPT" != 2 || {{ {HOLD}; }}'


@pytest.fixture(params=released.COMMITS)
def old(request, box):
    return released.program(box, request.param)


def daemon(host, old, *args):
    """Have the released program fail at a job, and give the pid of its daemon."""
    host.run(old, *args, status=75)
    return host.jobs()[-1]["pid"]


@pytest.mark.parametrize("kind", OPTIONS)
def test_an_old_daemon_is_listed_and_woken(host, job, old, kind):
    pid = daemon(host, old, *OPTIONS[kind], job)
    (listed,) = host.jobs()
    assert (listed["state"], listed["options"]) == ("waiting", OPTIONS[kind])
    assert job.path in host.nx("-l").out
    (row,) = host.nx("-p").out.splitlines()[1:]
    assert str(pid) in row.split() and job.path in row
    host.nx("-x", pid)
    until(lambda: host.events() == ["failed", "failed"], "the second failure")
    assert [listed["pid"] for listed in host.jobs()] == [pid]
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert host.events() == ["failed", "failed", "succeeded"]
    assert len(job.starts) == 3 and not job.overlaps


@pytest.mark.parametrize("kind", OPTIONS)
def test_an_old_daemon_is_cancelled(host, job, old, kind):
    pid = daemon(host, old, *OPTIONS[kind], job)
    host.nx("-k", pid)
    host.settle()
    assert host.events() == ["failed", "cancelled"] and len(job.starts) == 1


@pytest.fixture
def busy(box, host, old):
    """A job in its second attempt, under an old daemon."""
    job = box.job(body=HOLD_SECOND)
    pid = daemon(host, old, "--lock", "db", job)
    host.run(old, "-x", "all")
    job.started(2)
    (listed,) = host.jobs()
    assert (listed["state"], listed["pid"]) == ("running", pid)
    assert str(pid) in host.nx("-p").out.split()
    return job


def test_an_old_daemon_in_mid_attempt_is_not_doubled(host, busy):
    host.nx("-x", "all")
    busy.allow()
    busy.release()
    host.settle()
    assert host.events() == ["failed", "succeeded"]
    assert len(busy.starts) == 2 and not busy.overlaps


def test_an_old_daemon_in_mid_attempt_is_cancelled(host, busy):
    host.nx("-k", "all")
    assert not alive(busy.started(2))
    host.settle()
    assert host.events() == ["failed", "cancelled"]


@pytest.mark.parametrize("holder", ["old", "new"])
def test_an_old_and_a_new_wrapper_share_a_lock(box, host, old, holder):
    first, second = (old, NX) if holder == "old" else (NX, old)
    job = box.job(body=HOLD, allowed=True)
    wrappers = [host.start(first, "--lock", "db", job, "0")]
    job.started()
    host.run(second, "--lock", "db", "--skip-if-busy", job, "skipped")
    for program in (second, first, second):
        wrappers.append(host.start(program, "--lock", "db", job, len(wrappers)))
        until(lambda: places(host) == len(wrappers), "a place in the queue")
    job.release()
    assert [wrapper.wait(60) for wrapper in wrappers] == [0] * 4
    assert [start.split()[-1] for start in job.starts] == ["0", "1", "2", "3"]
    assert host.events() == ["skipped"] + ["succeeded"] * 4 and not job.overlaps


def places(host):
    """Count the wrappers that have their number in a lock's queue."""
    return sum(bool(lines(path)) for path in host.spool.glob("*.lock.*"))
