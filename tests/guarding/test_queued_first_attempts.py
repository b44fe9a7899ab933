"""A run that is queued behind a lock gets its first attempt as soon as the lock is free."""

import pytest

from helpers.sandbox import HOLD, NX, until


@pytest.mark.slow
def test_failures_hold_up_no_first_attempt(box, host):
    holder, job = box.job("holder", HOLD, allowed=True), box.job()
    host.start(NX, "--lock", "db", holder)
    holder.started()
    waiters = [host.start(NX, "--lock", "db", job) for _ in range(14)]
    until(lambda: sum(waiter.poll() == 75 for waiter in waiters) >= 7)
    holder.release()
    until(lambda: sum(start.startswith("1 ") for start in job.starts) == 14)
    assert not job.overlaps
