"""--attempts."""

import pytest

from helpers.backlogs import fail_runs, named_job, tried


def test_a_run_is_given_up_and_mailed_after_so_many_failures(box, host, job):
    host.nx("-d0", "--attempts", "3", job, status=75)
    host.settle()
    assert host.events() == ["failed"] * 3 + ["expired"] and len(job.starts) == 3
    (mail,) = box.mails()
    assert "because of --attempts 3" in mail


def test_the_last_attempt_may_succeed(box, host):
    job = box.job(body="test $NOEXCUSES_ATTEMPT = 2 && touch allowed")
    host.nx("-d0", "--attempts", "2", job, status=75)
    host.settle()
    assert host.events() == ["failed", "succeeded"]


def test_the_count_is_a_setting_and_outlasts_a_reboot(host, job):
    host.configure(attempts="2")
    host.fail(job)
    assert host.jobs()[0]["options"] == ["--attempts", "2"]
    host.reboot()
    host.nx("-x", "all")
    host.settle()
    assert host.events() == ["failed", "failed", "expired"]


def test_queued_runs_are_given_up_too(box, host):
    job = named_job(box)
    fail_runs(host, range(8), "--attempts", "2", job)
    host.nx("-x", "all")
    host.settle()
    assert sorted(tried(job)) == sorted([*range(8)] * 2)


def test_a_run_that_is_given_up_at_once_lets_nothing_be_uploaded(box, host, job):
    host.nx("--attempts", "1", job, status=1)
    host.sh(f"noexcuses --attempts 1 {job} | gzip > f && touch sent", status=None)
    assert not (box.home() / "sent").exists() and host.states() == []


@pytest.mark.parametrize("number", ["0", "-1", "two", "1.5", "9" * 20])
def test_a_bad_number_is_refused(host, job, number):
    assert "--attempts: bad number" in host.nx("--attempts", number, job, status=2).err
    assert job.starts == []
