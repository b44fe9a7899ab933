"""Telling people: the notify command, mail, and messages that can be read."""

import email
import re

import pytest

from helpers.sandbox import HOLD, NX, lines, minute_ago, schedule, until

RECORD = 'echo "$NOEXCUSES_EVENT $NOEXCUSES_STATUS" >>~/told'
SECOND_TIME = "test $NOEXCUSES_ATTEMPT = 2"


def told(box, event):
    """Wait for the notification of an event, and give its status."""

    def statuses():
        rows = (line.split(" ") for line in lines(box.home() / "told"))
        return [status for name, status in rows if name == event]

    return until(statuses, f"word of {event}")[-1]


@pytest.mark.parametrize(
    ("args", "event", "status"),
    [
        (["true"], "succeeded", "0"),
        (["--ok", "24", "exit 24"], "succeeded", "0"),
        (["exit 255"], "failed", "255"),
        (["kill -9 $$"], "failed", "137"),
        (["no-such-program"], "failed", "127"),
        (["--timeout", "2s", "trap 'exit 0' TERM; sleep 600 & wait"], "failed", "1"),
    ],
)
def test_the_status_after_an_attempt(box, host, args, event, status):
    host.nx("--notify", RECORD, *args, status=None)
    assert told(box, event) == status


@pytest.mark.slow
def test_a_timed_out_job_that_exits_with_an_ok_status_has_not_succeeded(box, host):
    text = "trap 'exit 24' TERM; sleep 600 & wait"
    host.fail("--notify", RECORD, "--ok", "24", "--timeout", "2s", text)
    assert 1 <= int(told(box, "failed")) <= 255


@pytest.mark.parametrize("event", ["skipped", "expired", "cancelled", "superseded"])
def test_the_status_of_a_run_that_ends_without_an_attempt(box, host, job, event):
    holder = box.job("holder", HOLD)
    host.start(NX, "--lock", "db", holder)
    holder.started()
    args = ["--lock", "db", "--notify", RECORD]
    if event == "skipped":
        host.nx(*args, "--skip-if-busy", job)
    elif event == "expired":
        host.start(NX, *args, "--expire", "1s", job)
    else:
        wrapper = host.start(NX, *args, "--latest", job)
        until(lambda: len(host.states()) == 2)
        if event == "cancelled":
            host.nx("-k", wrapper.pid)
        else:
            host.start(NX, "--latest", job)
    assert told(box, event) == "1"


@pytest.mark.parametrize("event", ["cancelled", "superseded"])
def test_the_status_of_a_run_that_ends_after_a_failure(box, host, job, event):
    host.fail("--notify", RECORD, job)
    job.allow()
    host.nx(*(["-k", "all"] if event == "cancelled" else ["--latest", job]))
    assert 1 <= int(told(box, event)) <= 255


def test_a_cancelled_job_that_exits_0_is_reported_as_what_it_is_logged_as(box, host):
    job = box.job(body=f"trap 'exit 0' TERM; touch ready; {HOLD}")
    wrapper = host.start(NX, "--notify", RECORD, job)
    until((job.dir / "ready").exists)
    host.nx("-k", wrapper.pid)
    host.settle()
    (event,) = host.events()
    assert (told(box, event) == "0") == (event == "succeeded")


@pytest.mark.parametrize("notify", ["noexcuses ping", "alert", "cd / && nice noexcuses ping &"])
def test_a_guarded_notify_command_is_not_itself_reported(box, host, notify):
    box.script("ping", "echo ping >>~/pings")
    box.script("alert", "noexcuses ping")
    host.configure(notify=notify)
    host.nx("true")
    host.settle()
    assert lines(box.home() / "pings") == ["ping"]


def test_nor_are_the_retries_of_a_guarded_notify_command(box, host, job, retry):
    host.configure(notify=f"noexcuses {job}")
    host.nx("true")
    until(lambda: "failed" in host.events() and len(host.processes()) == 1)
    job.allow()
    retry()
    assert len(job.starts) == 2 and len(job.successes) == 1


def test_a_job_that_calls_noexcuses_is_reported_with_its_inner_job(box, host):
    host.configure(notify=RECORD)
    host.nx("noexcuses", "true")
    host.settle()
    assert lines(box.home() / "told") == ["succeeded 0"] * 2


def undelivered(host):
    """Give the reasons why word didn't get out."""
    entries = (line for line in lines(host.log_path()) if line.endswith(" event=undelivered"))
    return [entry.split(" reason=")[1].split()[0] for entry in entries]


@pytest.mark.parametrize(
    ("notify", "sign"),
    [("curll x", "127"), ("exit 7", "7"), ("exit 7 | cat", "7"), ("sleep 2; exit 7", "7")],
)
def test_a_notify_command_that_fails_is_logged(host, notify, sign):
    host.nx("--notify", notify, "true")
    host.settle()
    (reason,) = undelivered(host)
    assert "notify" in reason and sign in reason


def test_the_caller_is_warned_of_a_notify_command_that_fails(host):
    # The warning needs an answer within a second, which a busy machine may not give every time.
    until(lambda: "notify" in host.nx("--notify", "curll x", "true").err)


def test_a_notify_command_that_fails_in_a_daemon_is_logged(host, job, retry):
    host.fail("--notify", "test $NOEXCUSES_EVENT = failed", job)
    job.allow()
    retry()
    assert len(undelivered(host)) == 1 and len(job.successes) == 1


def test_a_sendmail_that_fails_is_logged(box, host):
    box.script("sendmail", "cat >/dev/null; exit 69")
    host.nx("-d0", f"echo rows; {SECOND_TIME}", status=75)
    host.settle()
    (reason,) = undelivered(host)
    assert "mail" in reason and "69" in reason


def test_an_undelivered_notification_is_no_run_and_no_outcome(host):
    line = "noexcuses --notify false true"
    host.crontab(*[f"{schedule(minute_ago(5))} {line}"] * 2)
    host.sh(line)
    host.settle()
    assert undelivered(host) and len(host.missed()) == 1
    history = host.nx("--history", "1h").out
    assert "succeeded" in history and "undelivered" not in history


@pytest.mark.parametrize(
    ("env", "content_type", "encoding"),
    [
        ({}, "text/plain; charset=UTF-8", "8bit"),
        ({"CONTENT_TYPE": "text/html; charset=UTF-8"}, "text/html; charset=UTF-8", "8bit"),
        ({"CONTENT_TRANSFER_ENCODING": "binary"}, "text/plain; charset=UTF-8", "binary"),
        ({"CONTENT_TYPE": ""}, "text/plain; charset=UTF-8", "8bit"),
    ],
)
def test_mail_has_the_headers_that_cron_sends(box, host, env, content_type, encoding):
    host.nx("-d0", f"echo São Paulo; {SECOND_TIME}", env=env, status=75)
    host.settle()
    (mail,) = map(email.message_from_string, box.mails())
    assert mail.get_all("MIME-Version") == ["1.0"]
    assert mail.get_all("Content-Type") == [content_type]
    assert mail.get_all("Content-Transfer-Encoding") == [encoding]
    assert box.mails()[0].endswith("\n\nSão Paulo\n")


def test_a_content_type_of_two_lines_stays_one_header(box, host):
    env = {"CONTENT_TYPE": "text/html;\ncharset: UTF-8"}
    host.nx("-d0", f"echo rows; {SECOND_TIME}", env=env, status=75)
    host.settle()
    (mail,) = map(email.message_from_string, box.mails())
    assert mail.get_content_type() == "text/html" and "charset" not in mail


@pytest.mark.parametrize("action", ["-f", "-F", "-A cron2"])
def test_q_is_silent_about_an_empty_mirror(box, host, action):
    host.configure(mirror=box.folder("mirror"))
    result = host.nx("-q", *action.split(), status=1)
    assert result.out + result.err == ""
    assert "mounted" in host.nx(*action.split(), status=1).err


def assert_a_few_and_a_count(text, total):
    *named, summary = text.splitlines()
    assert 1 <= len(named) <= 50
    assert str(total - len(named)) in re.findall(r"\d+", summary.replace(",", ""))


@pytest.mark.slow
@pytest.mark.parametrize("row", ["nonsense {}", "colour{} = red", "delay = soon{}"])
@pytest.mark.sampled
def test_a_config_file_full_of_bad_lines(box, host, row):
    rows = [row.format(number) for number in range(100_000)]
    (box.home() / ".noexcusesrc").write_text("\n".join([*rows, "delay = 2h"]))
    assert_a_few_and_a_count(host.nx("false", status=75).err, len(rows))
    assert host.jobs()[0]["delay"] == 7200


def test_a_crontab_full_of_bad_lines(host):
    rows = [f"61 * * * * noexcuses true {number}" for number in range(2000)]
    host.crontab(*rows, f"{schedule(minute_ago(5))} noexcuses true")
    result = host.nx("-M", "1h")
    assert_a_few_and_a_count(result.err, len(rows))
    assert len(result.out.splitlines()) == 1


@pytest.mark.needs("root")
@pytest.mark.parametrize("between", [r"\n", r"\r\n", r"\n\n\t"])
def test_what_crontab_l_says_is_shown_as_plain_text(box, host, between):
    box.script("crontab", f"printf 'You are not allowed{between}See crontab(1)\\n' >&2; exit 1")
    said = host.nx("-M", "1h", user="dba", status=1).err
    assert "You are not allowed" in said and "See crontab(1)" in said and "\\x" not in said
