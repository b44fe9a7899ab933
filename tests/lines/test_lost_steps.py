"""Steps that a failure may have skipped, and that no retry can run, are reported."""

import json

import pytest

import noexcuses
from helpers.nights import daily, last_nights, run_by_cron


def why_steps_may_be_lost(text):
    return noexcuses.Form(text.replace("NX", "noexcuses"), {}).why_steps_may_be_lost(0)


@pytest.mark.parametrize(
    "text",
    [
        "nice NX first && upload",
        "(NX first) | gzip > f",
        "if NX first; then NX second; fi",
        "nice NX first && NX second",
        "timeout 60 NX first && true && NX second",
        "(NX first && NX second) >>log",
        "(NX first) && NX second",
        "die() { exit 1; }; NX first || die; NX second",
        ". ./strict; NX first || die; test -d . && NX second",
        "if ! NX first; then exit 1; fi; NX second",
        "set -e; NX first || { echo bad; false; }; NX second",
        "NX first || exec true; NX second",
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
def test_a_line_that_may_lose_a_step(text):
    assert why_steps_may_be_lost(text)


@pytest.mark.parametrize(
    "text",
    [
        "NX first | gzip > f && NX second",
        "NX first || exit 1; upload",
        "NX first || { echo bad; exit 1; }",
        "set -e; NX first; upload",
        "nice NX first; NX second",
        "nice NX first || NX second",
        "NX first || echo bad; NX second; test -e nothing && NX ls",
        "NX first; NX second; test -e nothing || exit; NX ls",
        "NX first; echo $? >>log; NX second",
        "{ NX first; true; } && NX second",
        "(cd /srv && NX first) >>log 2>&1",
        "if test -x first; then NX first; fi",
        "su -c 'NX first && upload' dba",
        "for job in first second; do NX $job; done",
        "\n# nightly\nNX first &&\n  upload\n\necho done\n",
    ],
)
def test_a_line_that_loses_none(text):
    assert why_steps_may_be_lost(text) == ""


@pytest.fixture
def jobs(box):
    return box.job("first"), box.job("second", allowed=True)


@pytest.mark.parametrize(
    ("text", "is_lost"),
    [
        ("nice NX first && second", True),
        ("timeout 60 NX first && NX second", True),
        ("(NX first && NX second) >>log", True),
        ("sh -c 'NX first' && second", True),
        ("sh -ec 'NX first; NX second'", True),
        ("sh -c 'NX first && second'; true", False),
        ("nice NX first; NX second", False),
    ],
)
@pytest.mark.crossed
def test_it_is_logged_and_mailed_after_the_retry(box, host, jobs, retry, text, is_lost):
    first, second = jobs
    host.sh(text.replace("NX", "noexcuses"), status=None)
    first.allow()
    retry()
    assert len(second.starts) == (not is_lost)
    assert host.events().count("undelivered") == len(box.mails()) == is_lost
    assert all("second" in mail for mail in box.mails())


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
    assert "may have been skipped" in row["reason"]
    host.sh(line)
    host.nx("--status")
    assert len(second.starts) == 2
