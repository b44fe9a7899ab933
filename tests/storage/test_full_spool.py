"""An attempt's output can't fill the spool. A failure's is cut, and a success's never."""

import os
import re

import pytest

from helpers.sandbox import alive, until

KEPT_END = 32 * 1024
NUMBERS = "".join(f"{number}\n" for number in range(1, 100_001))
IN_RETRY = 'test "$NOEXCUSES_ATTEMPT" = 1 && exit 3'


@pytest.fixture
def small_spool(box, host):
    box.mount("small", host.spool, "tmpfs", options="size=16m")


def free_bytes(host):
    space = os.statvfs(host.spool)
    return space.f_bavail * space.f_frsize


def retry_once(host, job):
    """Have a job fail twice, and give what -l shows of it."""
    host.nx("-x", host.fail(job))
    until(lambda: host.events() == ["failed", "failed"], "the retry to fail")
    (run,) = host.jobs()
    return run


@pytest.mark.parametrize("stream", [1, 2])
def test_a_retry_that_prints_for_ever_is_ended_and_the_next_job_is_saved(
    box, host, small_spool, stream
):
    job = box.job(body=f"{IN_RETRY}; trap '' TERM; while :; do yes >&{stream}; done")
    run = retry_once(host, job)
    assert "fill the spool" in run["last_result"] and not alive(job.started(2))
    assert free_bytes(host) > 15 * 2**20
    host.fail(box.job("next"))
    assert [path.parent for path in host.states()] == [host.spool] * 2


@pytest.mark.slow
def test_a_retry_is_ended_before_the_last_free_space_goes(box, host, small_spool):
    body = f"""{IN_RETRY}; head -c 14M /dev/zero
while head -c 8k /dev/zero; do sleep 0.02; done; touch refused"""
    job = box.job(body=body)
    assert "fill the spool" in retry_once(host, job)["last_result"]
    assert not (job.dir / "refused").exists()


def test_a_retry_whose_output_did_not_fit_has_failed_whatever_its_status(box, host, small_spool):
    job = box.job(body=f"{IN_RETRY}; head -c 20M /dev/zero; exit 0")
    assert "fill the spool" in retry_once(host, job)["last_result"]


def test_a_silent_first_attempt_cannot_fill_the_spool(box, host, small_spool):
    host.nx("--silent", box.job(body="while :; do yes; done"), status=75)
    (run,) = host.jobs()
    assert "fill the spool" in run["last_result"] and free_bytes(host) > 15 * 2**20


def test_a_little_output_is_allowed_on_a_disk_that_others_have_nearly_filled(
    box, host, small_spool
):
    job = box.job(body=f"{IN_RETRY}; echo report", allowed=True)
    host.fail(job)
    (run,) = host.jobs()
    (host.spool / "filler").write_bytes(bytes(free_bytes(host) - 100_000))
    host.nx("-x", "all")
    host.settle()
    assert host.nx("--output", run["id"]).out == "report\n"


def test_a_failures_output_is_cut_to_its_beginning_and_its_end(box, host):
    run = retry_once(host, box.job(body=f"{IN_RETRY}; seq 100000"))
    kept = host.nx("--output", run["id"]).out
    beginning, size, end = re.split(r"\n\[noexcuses: (\d+) bytes cut\]\n", kept)
    assert (beginning, end) == (NUMBERS[:KEPT_END], NUMBERS[-KEPT_END:])
    assert int(size) == len(NUMBERS) - 2 * KEPT_END


def test_a_failures_short_output_is_whole(box, host):
    run = retry_once(host, box.job(body=f"{IN_RETRY}; seq 100000 | head -c {2 * KEPT_END}"))
    assert host.nx("--output", run["id"]).out == NUMBERS[: 2 * KEPT_END]


def test_the_output_of_a_success_is_never_cut(box, host, small_spool):
    job = box.job(body=f"{IN_RETRY}; for n in $(seq 20); do seq 100000; done", allowed=True)
    host.sh(f"noexcuses -d0 {job} >out", status=75)
    host.settle()
    assert (box.home() / "out").read_text() == NUMBERS * 20


def test_the_kept_output_of_a_success_is_never_cut(box, host):
    host.fail(box.job(body=f"{IN_RETRY}; seq 100000", allowed=True))
    (run,) = host.jobs()
    host.nx("-x", "all")
    host.settle()
    assert host.nx("--output", run["id"]).out == NUMBERS
