"""If a job's failure has ended its line's shell, the rest of the line follows a retry's success."""

import pytest

from helpers.nights import (
    DAY,
    assert_nothing_missed,
    daily,
    last_nights,
    minutes_of,
    recover,
    run_by_cron,
)
from helpers.sandbox import HOLD, iso, kill, lines, until

shells = pytest.mark.parametrize("shell", ["dash", "bash"])


@pytest.fixture
def first(box):
    box.script("say", 'echo "$@" >>~/said')
    return box.job("first")


def said(box):
    return lines(box.home() / "said")


def let_pass(host, job):
    job.allow()
    host.nx("-x", "all")
    until(lambda: job.successes)


@shells
@pytest.mark.parametrize(
    ("line", "at_failure", "after_retry"),
    [
        ("NX first || exit; say a; say b", "", "a b"),
        ("NX first || exit $?; NX say a", "", "a"),
        ("NX first || { echo | say bad; exit 1; }; say a", "bad", "a"),
        ("NX first && say a || exit 1; say b", "", "a b"),
        ("NX first && false || exit 0; say b", "", ""),
        ("cd / && echo in | NX first >/dev/null || exit; say $PWD", "", "/"),
        ("set -e; NX first; say a; NX say b", "", "a b"),
        ("set -eu; say a; NX first; say b", "a", "b"),
        ("set -o errexit; export W=a; true && NX first; say $W", "", "a"),
        ("set -f; NX first || exit; say /de*", "", "/de*"),
        ("set -e; NX first; say a &", "", "a"),
        # These shells go on, so nothing is left for the retry.
        ("set -e; set +e; NX first; say a", "a", ""),
        ("set +o errexit; NX first; say a", "a", ""),
        ("set -e; NX first || true; say a", "a", ""),
        ("set -e; NX first && true; say a", "a", ""),
        ("set -eu; NX first && say a; say b", "b", "a"),
        (". /dev/null; NX first || exit; say a || exit; say b", "", "a b"),
        ("NX first || exit; test -e nothing && NX say a", "", ""),
    ],
)
@pytest.mark.crossed
def test_each_step_runs_just_once(box, host, first, shell, line, at_failure, after_retry):
    host.sh(line.replace("NX", "noexcuses"), shell=shell, status=None)
    assert said(box) == at_failure.split()
    let_pass(host, first)
    host.settle()
    assert said(box) == at_failure.split() + after_retry.split()
    assert "undelivered" not in host.events()


@pytest.mark.parametrize(
    ("line", "at_failure", "after_retry"),
    [
        ("false && set -e; NX first; say a", "a", ""),
        ("(set -e); NX first; say a", "a", ""),
        ("set -e | cat; NX first; say a", "a", ""),
        ("set -- -e; NX first; say a", "a", ""),
        ("set -e; NX first | cat; say a", "a", ""),
        ("set -e; ! NX first; say a", "a", ""),
        ("set -e; ! true | NX first; say a", "a", ""),
        ("set -e; echo set +e >env; . ./env; NX first; say a", "a", ""),
        ("NX first || (exit 1); say a", "a", ""),
        ("NX first || { false && exit; }; say a", "a", ""),
        ("NX first || { exit; } | cat; say a", "a", ""),
        ("NX first | cat || exit; say a", "a", ""),
        ("NX first || exit & wait; say a", "a", ""),
        ("echo set -e >env; . ./env; NX first || exit; false; say a", "", ""),
        ("W=b; NX first && say a || exit; say $W", "", "a"),
    ],
)
@pytest.mark.sampled
def test_another_form_repeats_no_step_and_is_reported(
    box, host, first, line, at_failure, after_retry
):
    host.sh(line.replace("NX", "noexcuses"), status=None)
    let_pass(host, first)
    host.settle()
    assert said(box) == at_failure.split() + after_retry.split()
    assert "undelivered" in host.events()


@shells
def test_set_e_holds_for_the_rest_too(box, host, first, shell):
    host.sh("set -e; noexcuses first; say a; false; say b", shell=shell, status=75)
    let_pass(host, first)
    host.settle()
    assert said(box) == ["a"] and "undelivered" in host.events()


@pytest.mark.needs("faketime")
@pytest.mark.parametrize(
    "text",
    ["set -e; NX first; NX second; NX third", "NX first || exit 1; NX second || exit 1; NX third"],
)
def test_each_job_of_a_line_needs_a_retry(box, host, first, text):
    jobs, night = [first, box.job("second"), box.job("third")], last_nights()[0]
    line = text.replace("NX", "noexcuses")
    host.crontab(f"{daily(night)} {line}")
    run_by_cron(host, line, night)
    for count, job in enumerate(jobs):
        job.started()
        until(lambda: [run["state"] for run in host.jobs()] == ["waiting"])
        assert not any(later.starts for later in jobs[count + 1 :])
        assert_nothing_missed(host)
        let_pass(host, job)
    host.settle()
    assert [len(job.successes) for job in jobs] == [1, 1, 1]
    assert set(minutes_of(jobs[2])) == {iso(night)} and "undelivered" not in host.events()
    assert_nothing_missed(host)


@pytest.mark.needs("faketime")
def test_a_crash_in_the_rest_repeats_no_job(box, host, first):
    second, third = box.job("second", HOLD, allowed=True), box.job("third", allowed=True)
    run_by_cron(
        host, "set -e; noexcuses first; noexcuses second; noexcuses third", last_nights()[0]
    )
    let_pass(host, first)
    second.started()
    host.reboot()
    second.release()
    host.nx("-x", "all")
    host.settle()
    assert [len(job.successes) for job in (first, second, third)] == [1, 1, 1]


def test_a_crash_that_drops_the_unguarded_end_of_the_rest_is_reported(box, host, first):
    second = box.job("second", HOLD, allowed=True)
    host.sh("noexcuses first || exit 1; noexcuses second; say a", status=1)
    let_pass(host, first)
    second.started()
    host.reboot()
    second.release()
    host.nx("-x", "all")
    host.settle()
    assert len(second.successes) == 1 and said(box) == [] and "undelivered" in host.events()


def test_a_rest_that_outlives_its_daemon_repeats_no_job(box, host, first):
    step, last = box.job("step", HOLD, allowed=True), box.job("last", allowed=True)
    host.sh("set -e; noexcuses first; step; noexcuses last", status=75)
    (run,) = host.jobs()
    let_pass(host, first)
    step.started()
    kill(run["pid"])
    host.nx("-x", "all")
    step.release()
    host.settle()
    assert len(last.starts) == 1


@pytest.mark.needs("faketime")
def test_r_starts_no_job_that_a_sourced_set_e_has_skipped(box, host, first):
    line, night = ". ./strict; noexcuses first; noexcuses say a", last_nights()[0]
    (box.home() / "strict").write_text("set -e\n")
    host.crontab(f"{daily(night)} {line}")
    first.allow()
    run_by_cron(host, line, night - DAY)
    (first.dir / "allowed").unlink()
    run_by_cron(host, line, night)
    let_pass(host, first)
    assert "a sourced file may have" in recover(host) and said(box) == ["a"]
