"""--once: what follows the job in its line happens once, on whichever host."""

import pytest

from helpers.fleets import where
from helpers.nights import run_by_cron, started_by_cron
from helpers.sandbox import HOLD, lines, until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "rest", ["&& after", "| cat && after", "&& noexcuses --once ls && after", "|| exit; after"]
)
def test_a_host_that_comes_late_does_not_repeat_the_chain(box, fleet, rest):
    job, after = (box.job(name, allowed=True) for name in ("job", "after"))
    for host in fleet.add(2):
        run_by_cron(host, f"noexcuses --once job {rest}", fleet.minute)
    fleet.settle()
    assert where(job) == ["h0"] and len(after.starts) == 1


@pytest.mark.parametrize("joint", [" && ", " || exit 1; "])
@pytest.mark.sampled
def test_the_later_jobs_of_a_chain_are_taken_over(box, fleet, joint):
    first = box.job("first", HOLD, allowed=True)
    second = box.job("second", f'test "$(uname -n)" != h0 || {HOLD}', allowed=True)
    third, after = (box.job(name, allowed=True) for name in ("third", "after"))
    line = joint.join((*(f"noexcuses --once {job}" for job in (first, second, third)), "after"))
    holder, standby = fleet.add(2)
    with started_by_cron(holder, line, fleet.minute):
        first.started()
        with started_by_cron(standby, line, fleet.minute) as cron:
            cron.wait()
            standby.relay.mode = "closed"  # so that the holder is first at the second job too
            first.release()
            second.started()
            holder.crash()
    standby.relay.mode = "open"
    until(lambda: after.starts)
    standby.settle()
    assert (where(first), where(second), where(third)) == (["h0"], ["h1"], ["h1"])
    assert len(after.starts) == 1 and len(fleet.records()) == 3
    assert not any("undelivered" in row for row in lines(standby.log_path()))


def test_check_says_that_jobs_behind_a_semicolon_overlap(fleet):
    (host,) = fleet.add(1)
    host.crontab("@daily noexcuses --once true; noexcuses --once ls")
    assert "for order, write &&" in host.nx("--check", status=None).err
