"""A guarded job that a failure has skipped, and that no retry can start, is reported."""

import json

import pytest

from helpers.nights import daily, last_nights, run_by_cron
from helpers.sandbox import HOLD, until

pytestmark = pytest.mark.sampled


@pytest.fixture
def jobs(box):
    (box.home() / "strict").write_text("set -e; die() { exit 1; }\n")
    return box.job("first"), box.job("second", allowed=True)


def fail_and_succeed(host, first, text):
    host.sh(text.replace("NX", "noexcuses"), status=None)
    first.allow()
    host.nx("-x", "all")
    host.settle()


@pytest.mark.parametrize(
    "text",
    [
        "if NX first; then NX second; fi",
        "nice NX first && NX second",
        "timeout 60 NX first && true && NX second",
        "(NX first && NX second) >>log",
        "(NX first) && NX second",
        "die() { exit 1; }; NX first || die; NX second",
        ". ./strict; NX first; NX second",
        ". ./strict; NX first || die; test -d . && NX second",
        "if ! NX first; then exit 1; fi; NX second",
        "set -e; NX first || { echo bad; false; }; NX second",
        "NX first || exec true; NX second",
        "sh -ec 'NX first; NX second'",
        "bash -c 'set -euo pipefail; NX first 2>&1 | tee log; NX second'",
        "bash -c 'set -o pipefail; NX first | cat || exit 1; NX second'",
        "NX first || { NX true; exit 1; }; NX second $?",
        "NX first || test -e nothing && NX second",
        "NX first; [ $? -eq 0 ] && NX second",
        "NX first; [ $? -ne 0 ] && exit 1; NX second",
        "NX first; rc=$?; if test $rc = 0; then NX second; fi",
        "(NX first) || exit 1; NX second",
        "{ NX first; } || exit 1; NX second",
        "sh -c 'NX first' && NX second",
        "{ cd .; NX first; } >>log && NX second",
        "JOB=second; NX first && NX $JOB",
        "JOB=second; NX first || exit; NX $JOB",
        "exec >>log; NX first || { echo bad; exit 1; }; NX second",
        "(set -e; NX first; NX second)",
        "set -e; . /dev/null; NX first; NX second",
        "for job in first second; do NX $job || break; done",
        "set -e; for job in first second; do NX $job; done",
    ],
)
def test_it_is_logged_and_mailed(box, host, jobs, text):
    first, second = jobs
    fail_and_succeed(host, first, text)
    assert host.events()[-2:] == ["undelivered", "succeeded"] and not second.starts
    (mail,) = box.mails()
    wrapper, job, *_ = mail.partition("no run is logged:")[2].split()
    assert wrapper == "noexcuses" and job in ("second", "$job", "$JOB")


@pytest.mark.parametrize(
    "text",
    [
        "NX first && NX second",
        "nice NX first; NX second",
        "nice NX first || NX second",
        "nice NX first && true; NX second",
        "nice NX first && true || NX second",
        "nice NX first || true && NX second",
        "nice NX first && exit; NX second",
        "nice NX first | cat || exit; NX second",
        "nice NX first || { NX second; exit 1; }",
        "(NX first && true; NX second)",
        "NX first || echo bad | cat || exit 1; NX second",
        "NX first || { test -e nothing && exit 1; }; NX second",
        "NX first || true; NX second || NX ls",
        "NX first || echo bad; NX second; test -e nothing && NX ls",
        "NX first; NX second; test -e nothing || exit; NX ls",
        ". /dev/null; NX first; NX second; test -e nothing && NX ls",
        "NX first; echo $? >>log; NX second",
        "NX first; [ $? -ne 0 ] && NX second",
        "NX first; [ $? = 0 ] || NX second",
        "{ NX first; true; } && NX second",
        "if ! NX first; then NX second; fi",
        "if NX first; then true; else NX second; fi",
        "if NX first; then true; fi; NX second",
        "set -e; NX first | cat; NX second",
        "set -e; nice NX first || true; NX second",
        "set -e; NX second; nice NX first",
        "for job in first second; do NX $job; done",
        "for job in first second; do NX $job; true || break; done",
    ],
)
def test_nothing_is_said_if_the_job_has_run(box, host, jobs, text):
    first, second = jobs
    fail_and_succeed(host, first, text)
    assert len(second.starts) == 1 and "undelivered" not in host.events() and not box.mails()


def test_nothing_is_said_while_the_shell_may_yet_get_to_the_job(box, host, jobs):
    (first, second), step = jobs, box.job("step", HOLD, allowed=True)
    host.start("sh", "-c", ". /dev/null; noexcuses first; step; noexcuses second")
    step.started()
    first.allow()
    host.nx("-x", "all")
    until(lambda: "succeeded" in host.events())
    step.release()
    host.settle()
    assert len(second.starts) == 1 and not box.mails()


def test_a_cancelled_run_owes_nothing(box, host, jobs):
    host.sh("nice noexcuses first && noexcuses second", status=75)
    host.nx("-k", "all")
    host.settle()
    assert host.events() == ["failed", "cancelled"] and not box.mails()


@pytest.mark.needs("faketime")
def test_status_fails_until_the_next_run(host, jobs):
    (first, second), night = jobs, last_nights()[0]
    line = "if noexcuses first; then noexcuses second; fi"
    host.use_system_crontabs()
    host.crontab(f"{daily(night)} {line}")
    run_by_cron(host, line, night)
    host.reboot()
    first.allow()
    host.put_off_sweep()
    host.sh(line)  # a newer run, which comes before the retry
    host.nx("-x", "all")
    host.settle()
    (row,) = json.loads(host.nx("--status", "--json", status=1).out)
    assert (row["state"], row["remedy"]) == ("failing", "noexcuses --check")
    assert "not reached" in row["reason"]
    host.sh(line)
    host.nx("--status")
    assert len(second.starts) == 2
