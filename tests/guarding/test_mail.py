"""What a retry mails: what was meant for people, and not too often."""

import email
import re

import pytest

from helpers import backlogs
from helpers.sandbox import minute_ago, until
from helpers.stepping import Clock

DATA = "rows of the database"


@pytest.fixture
def dump(box):
    return box.job("dump", f"echo {DATA}; echo a warning >&2")


def listed_files(host, mail):
    return [host.spool / name for name in re.findall(r"/var/noexcuses/(\S*\w)", mail)]


def kept_texts(host, mail):
    return [path.read_text() for path in listed_files(host, mail)]


@pytest.mark.parametrize(
    ("line", "meanwhile", "reason"),
    [
        ("noexcuses dump > f", "echo newer > f", "has changed"),
        ("noexcuses dump > f && true", "echo newer > f", "has changed"),
        ("mkdir sub; noexcuses dump >> sub/f", "rm -r sub", "could not be opened"),
        ("(noexcuses dump; true) | gzip > f", "", "a pipe"),
        ("echo 'noexcuses dump | gzip > f' > script; sh script", "", "a pipe"),
        ("noexcuses dump | gzip > f && false", "", "a pipe"),
    ],
)
def test_output_that_was_meant_for_a_file_or_a_pipe_is_only_named(
    box, host, dump, retry, line, meanwhile, reason
):
    host.sh(line, status=None)
    host.sh(meanwhile)
    dump.allow()
    retry()
    (mail,) = box.mails()
    assert DATA not in mail and reason in mail and "a warning" in mail
    assert kept_texts(host, mail) == [f"{DATA}\n"]


@pytest.mark.needs("faketime")
def test_nor_is_it_mailed_for_a_run_that_expires(box, host, dump):
    clock = Clock(minute_ago(0))
    host.sh("noexcuses --expire 1h dump > f", env=clock.env, status=75)
    host.nx("-x", "all")
    until(lambda: host.events().count("failed") == 2)
    clock.set(minute_ago(-120))
    host.nx("-x", "all")
    host.settle()
    (mail,) = box.mails()
    assert "gave up" in mail and DATA not in mail


def test_a_backlog_that_drains_sends_a_few_mails_and_a_summary(box, host):
    job = backlogs.named_job(box, 'echo "report $RUN"')
    backlogs.fail_runs(host, range(14), job)
    host.reboot()
    job.allow()
    host.nx("-x", "all")
    host.settle()
    (summary,) = (mail for mail in box.mails() if "more run(s)" in mail)
    reports = [mail.partition("\n\n")[2] for mail in box.mails() if mail != summary]
    assert len(reports) <= backlogs.OWN_DAEMONS + 3
    reports += kept_texts(host, summary)
    assert sorted(reports) == sorted(f"report {number}\n" for number in range(14))


def test_so_does_a_recovery_of_many_runs(box, host):
    minutes = sorted(minute_ago(ago) // 60 % 60 for ago in range(2, 8))
    host.crontab(f"{','.join(map(str, minutes))} * * * * noexcuses echo report")
    host.nx("-R", "30m")
    host.settle()
    (summary,) = (mail for mail in box.mails() if "3 more run(s)" in mail)
    assert len(box.mails()) == 4 and len(listed_files(host, summary)) == 3


def test_variables_in_an_address_are_expanded(box, host):
    env = {"MAILTO": "$LOGNAME@example.org", "MAILFROM": "cron-${TEAM}$UNSET", "TEAM": "db"}
    host.nx("-d0", "echo report; test $NOEXCUSES_ATTEMPT = 2", env=env, status=75)
    host.settle()
    (mail,) = map(email.message_from_string, box.mails())
    assert (mail["To"], mail["From"]) == ("root@example.org", "cron-db")
