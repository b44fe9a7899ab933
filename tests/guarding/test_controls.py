"""The opt-in controls, each in the four ways in which a run can make an attempt."""

import calendar
import json
import os
import signal
import time
from collections import Counter
from contextlib import suppress

import pytest

from helpers.sandbox import (
    HOLD,
    IS_WHOLE,
    NX,
    alive,
    fake_clock,
    iso,
    kill,
    lines,
    minute_ago,
    schedule,
    stamp,
    until,
)

RECORD = 'env | grep ^NOEXCUSES_ | paste -sd "|" >>told'  # one write, as two may run at once


class Way:
    """Gets a job to an attempt: a first one, a retry, one after a restart, or a recovered one."""

    def __init__(self, box, host, name):
        self.box, self.host, self.name = box, host, name
        self.before = ["failed"] if name in ("retry", "restart") else []

    def job(self, body):
        return self.box.job(
            body=f"test $NOEXCUSES_ATTEMPT -gt {len(self.before)} || exit 3\n{body}"
        )

    def start(self, options, job, between=lambda: None):
        """Start the attempt, with between() called just before it, and don't wait for it."""
        line = f"noexcuses {options} {job}"
        if self.name == "recovered":
            self.host.crontab(f"{schedule(minute_ago(1))} {line}")
        elif self.before:
            self.host.sh(line, status=75)
            if self.name == "restart":
                self.host.reboot()
        between()
        action = {"first": line, "recovered": "noexcuses -R 1h"}.get(self.name, "noexcuses -x all")
        return self.host.start("sh", "-c", action)

    def events(self):
        return self.host.events()[len(self.before) :]


@pytest.fixture(params=["first", "retry", "restart", "recovered"])
def way(request, box, host):
    return Way(box, host, request.param)


def told(box):
    rows = (line.split("|") for line in lines(box.home() / "told"))
    return [dict(item.removeprefix("NOEXCUSES_").split("=", 1) for item in row) for row in rows]


def next_wait(host):
    """Give the seconds from the last failure to the next attempt, once that has been set."""

    def waits():
        dues = [job["next_attempt"] for job in host.jobs() if job["next_attempt"]]
        failed = [line for line in lines(host.log_path()) if line.endswith("=failed")]
        if not failed:
            return []
        written = float(failed[-1].split(" written=")[1].split()[0])
        instants = (calendar.timegm(time.strptime(due[:19], "%Y-%m-%dT%H:%M:%S")) for due in dues)
        return [instant - written for instant in instants if instant > written]

    return until(waits)[0]


def test_timeout(host, way):
    job = way.job("trap 'exit 0' TERM; (setsid sleep 600 & echo $! >pid); sleep 600")
    way.start("--timeout 1s", job)
    until(lambda: way.events()[:1] == ["failed"])  # a claim adds an entry of its own
    assert not alive(int((job.dir / "pid").read_text()))
    assert "timed out after 1s" in [listed["last_result"] for listed in host.jobs()]


@pytest.mark.slow
def test_timeout_kills_a_descendant_that_ignores_term(box, host):
    job = box.job(body="(trap '' TERM; exec setsid sleep 600) & echo $! >pid; sleep 600")
    began = time.monotonic()
    host.nx("--timeout", "1s", job, status=75)
    assert time.monotonic() - began >= 11 and not alive(int((job.dir / "pid").read_text()))


@pytest.mark.slow
def test_timeout_holds_for_an_attempt_that_outlived_its_daemon(box, host):
    job = box.job(body="test $NOEXCUSES_ATTEMPT = 2 || sleep 600", allowed=True)
    wrapper = host.start(NX, "--timeout", "2s", job)
    job.started()
    kill(wrapper.pid)
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1 and not job.overlaps


def test_backoff(host, way):
    way.start("-d 1h --backoff 5h", way.job("exit 1"))
    for count, hours in enumerate([1, 2, 4, 5, 5][len(way.before) :], 1):
        until(lambda: len(way.events()) == count)  # noqa: B023
        assert round(next_wait(host) / 3600) == hours
        host.nx("-x", "all")


def test_ok(host, way):
    starter = way.start("--ok 23,24", way.job("exit 24"))
    assert starter.wait(30) == 0
    host.settle()
    assert way.events() == ["succeeded"]


def test_ok_is_not_for_signals(host):
    host.nx("--ok", "9", "kill -9 $$", status=75)
    assert host.events() == ["failed"]


def test_jitter(host, way):
    job = way.job("exit 1")
    if way.before:  # its first attempt is asked for by -x, too
        wrapper = host.start(NX, "-d0", "--jitter", "30000d", job)
        until(host.states)
        kill(wrapper.pid)
        host.nx("-x", "all")
        job.started()
        assert next_wait(host) > 10
        host.reboot() if way.name == "restart" else None
        host.nx("-x", "all")
        job.started(2)
    else:
        way.start("--jitter 30000d", job)
        until(lambda: [j for j in host.jobs() if j["options"] and j["state"] == "waiting"])
        listed = ["# recovering" in row for row in host.nx("-l").out.splitlines()]
        assert not job.starts and listed == [True] * (way.name == "recovered")


def test_a_short_jitter_only_delays(host):
    assert host.nx("--jitter", "1s", "echo", "ran").out == "ran\n"


def test_silent(box, host, way):
    starter = way.start("--silent", way.job("echo noise; echo more >&2; exit 0"))
    assert starter.communicate() == ("", "")
    host.settle()
    assert way.events() == ["succeeded"] and not box.mails()
    assert host.spooled() == [host.log_path()]


def test_silent_shows_a_failure_and_never_swallows_a_file(box, host):
    result = host.nx("--silent", "echo out; echo err >&2; false", status=75)
    assert (result.out, result.err) == ("out\n", "err\n")
    assert host.sh("noexcuses --silent 'echo data; echo noise >&2' >dump").err == ""
    assert lines(box.home() / "dump") == ["data"]


@pytest.mark.slow
@pytest.mark.needs("faketime")
@pytest.mark.parametrize("restarted", [False, True])
def test_expire_gives_the_run_up_and_mails_its_owner(box, host, job, restarted):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses --expire 3s {job}")
    env = fake_clock("@" + stamp(minute_ago(5)))
    host.nx("--expire", "3s", "--notify", RECORD, job, env=env, status=75)
    if restarted:
        host.reboot()
        host.nx("-x", "all")
    host.settle()
    assert host.events() == ["failed", "expired"] and len(job.starts) == 1
    (mail,) = box.mails()
    assert f"expired: {job}\n" in mail and told(box)[-1]["EVENT"] == "expired"


def test_expire_leaves_old_runs_out_of_a_recovery_but_never_a_prompt_first_attempt(box, host):
    job = box.job(allowed=True)
    host.crontab(*(f"{schedule(minute_ago(n))} noexcuses --expire 10m {job} {n}" for n in (20, 5)))
    assert len(host.missed()) == 1
    host.nx("-R", "1h")
    host.settle()
    host.nx("--expire", "1s", job, "now")
    assert [line.split()[-1] for line in job.successes] == ["5", "now"]


@pytest.mark.needs("faketime")
def test_in_a_recovered_line_expire_counts_from_the_missed_minute(box, host, job):
    later = map("=".join, fake_clock("+6m").items())  # for the line's wrapper only
    host.crontab(*later, f"{schedule(minute_ago(5))} noexcuses --expire 10m {job}")
    host.nx("-R", "1h")
    host.settle()
    assert host.events() == ["expired"] and not job.starts
    assert len(box.mails()) == 1 and host.unaccounted() == []


def hold_lock(box, host, *options):
    holder = box.job("holder", HOLD, allowed=True)
    host.start(NX, "--lock", "db", *options, holder)
    holder.started()
    return holder


def tickets(host, count):
    """Wait until so many runs have their number in the queue for one lock."""

    def queues():
        with suppress(FileNotFoundError):
            paths = [path for path in host.spool.glob("*.lock.*") if path.stat().st_size]
            return Counter(path.name.split(".")[3] for path in paths).values()
        return ()

    until(lambda: count in queues())


def test_lock(box, host, way):
    job, holders = way.job("test -e ../holder.d/successes; exit"), []
    way.start("--lock db", job, lambda: holders.append(hold_lock(box, host)))
    tickets(host, 2)
    holders[0].release()
    host.settle()
    assert way.events() == ["succeeded"] * 2


def test_skip_if_busy_skips_only_a_punctual_first_attempt(box, host, way):
    job, holders = way.job("exit 0"), []
    starter = way.start(
        "--lock db --skip-if-busy", job, lambda: holders.append(hold_lock(box, host))
    )
    assert starter.wait(30) == 0
    must_wait = way.name != "first"
    tickets(host, 2) if must_wait else until(lambda: way.events() == ["skipped"])
    holders[0].release()
    host.settle()
    assert len(job.starts) == len(way.before) + must_wait and host.unaccounted() == []


def test_ten_runs_go_in_order_of_arrival(box, host, job):
    host.fail("--lock", "db", job)  # it waits to retry, and holds nobody up
    turn, wrappers = box.job("turn", HOLD, allowed=True), []
    for letter in "qrstuvwxyz":  # numbers would make them one job, whose ninth run may be queued
        wrappers.append(host.start(NX, "--lock", "db", turn, letter))
        tickets(host, len(wrappers))
    kill(wrappers[3].pid)
    wrappers[6].send_signal(signal.SIGSTOP)
    turn.release()
    until(lambda: len(turn.successes) == 5)
    host.nx("--lock", "db", "--skip-if-busy", turn, "late")
    wrappers[6].send_signal(signal.SIGCONT)
    until(lambda: len(host.states()) == 2)
    host.nx("-x", wrappers[3].pid)
    until(lambda: len(host.states()) == 1)
    assert "".join(line[-1] for line in turn.successes) == "qrsuvwxyzt" and not turn.overlaps


def test_the_turn_lasts_as_long_as_a_dead_holders_job(box, host):
    host.put_off_sweep()
    job = box.job(body=HOLD, allowed=True)
    wrapper = host.start(NX, "--lock", "db", job)
    orphan = job.started()
    kill(wrapper.pid)
    host.nx("--lock", "db", "--skip-if-busy", "false")
    kill(orphan)
    host.nx("--lock", "db", "--skip-if-busy", "true")
    assert host.events() == ["skipped", "succeeded"]


def test_a_waiter_survives_a_reboot(box, host):
    holder = hold_lock(box, host)
    job = box.job(allowed=True)
    host.start(NX, "--lock", "db", job)
    tickets(host, 2)
    host.reboot()
    holder.release()
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1


def test_a_job_may_call_noexcuses_under_its_own_lock(host):
    host.configure(lock="all")
    assert host.nx("noexcuses", "echo", "inner").out == "inner\n"


@pytest.mark.slow
def test_latest_leaves_one_daemon_of_many(box, host, job):
    runs = 100 if IS_WHOLE else 20
    host.fail("--latest", job, cwd="/")
    for _ in range(runs):
        host.nx("--latest", job, status=75)
    until(lambda: len(host.states()) == len(host.processes()) == 2)
    assert host.events().count("superseded") == runs - 1


def test_latest_waits_for_an_older_attempt(box, host, way):
    job = way.job(f'test "$WHO" = newer && exit 0; touch older; {HOLD}; exit 1')
    way.start("--latest", job)
    until((job.dir / "older").exists)
    newer = host.start("sh", "-c", f"noexcuses -d0 --latest {job}", env={"WHO": "newer"})
    tickets(host, 2)
    job.release()
    newer.wait(30)
    host.settle()
    assert not job.overlaps and way.events()[0] == "failed"
    assert sorted(way.events()[1:]) == [*way.before, "succeeded", "superseded"]
    assert host.unaccounted() == []


@pytest.mark.slow
def test_latest_replaces_a_stopped_run_and_one_that_never_asked_for_it(host, job):
    kill(host.fail("--latest", job))
    host.fail(job)
    job.allow()
    host.nx("--latest", job)
    host.settle()
    assert len(job.successes) == 1 and host.events().count("superseded") == 2


def test_latest_never_finishes_an_older_run_after_a_newer(host, job):
    kill(host.fail("--latest", job))
    job.allow()
    host.nx(job)
    host.nx("-x", "all")
    host.settle()
    assert host.events() == ["failed", "succeeded", "superseded"]


@pytest.mark.slow
def test_latest_recovers_only_the_last_run_and_none_after_a_later_one(box, host):
    job, due = box.job(allowed=True), minute_ago(5)
    host.crontab(" ".join(schedule(due).split()[:2]) + f" * * * noexcuses --latest {job}")
    for _ in range(2):
        host.nx("-R", "3d")
        host.settle()
    assert job.successes == [f"{iso(due)} cron1 "] and host.unaccounted("3d") == []


def test_notify(box, host, way):
    job = way.job("exit 0")
    way.start(f"--notify '{RECORD}'", job).wait(30)
    host.settle()
    assert [(n["EVENT"], n["STATUS"]) for n in told(box)] == [("failed", "3")] * len(way.before) + [
        ("succeeded", "0")
    ]
    last = told(box)[-1]
    assert [last["ATTEMPT"], last["SCHEDULED"]] == job.starts[-1].split()[:2]
    assert last["COMMAND"] == job.path and f" id={last['ID']} " in host.log_path().read_text()


@pytest.mark.slow
def test_notify_hears_of_every_other_ending(box, host, job):
    host.configure(notify=RECORD)
    host.fail(job)
    host.fail("--latest", job)
    until(lambda: len(host.states()) == 1)
    host.nx("-k", "all")
    holder = hold_lock(box, host)
    host.nx("--lock", "db", "--skip-if-busy", job)
    holder.release()
    host.settle()
    events = sorted(row["EVENT"] for row in told(box))
    assert events == ["cancelled", "failed", "failed", "skipped", "succeeded", "superseded"]


def test_arguments_reach_the_notify_command_as_text(box, host):
    nasty = "$(touch owned); `touch owned` '\"\n"
    host.nx("--notify", 'printf %s "$NOEXCUSES_COMMAND" >command', "true", nasty)
    host.quiet()
    echoed = host.sh(f"printf %s {(box.home() / 'command').read_text()}", shell="bash").out
    assert echoed == "true" + nasty and not (box.home() / "owned").exists()


@pytest.mark.slow
def test_a_notify_command_that_fails_or_hangs_changes_nothing(host):
    for command in ("echo noise; exit 1", "sleep 600 & sleep 600"):
        result = host.nx("--notify", command, "true")
        assert result.out + result.err == "" and not host.states()
    until(lambda: not host.processes(), "its 30 seconds to pass", timeout=90)
    assert host.events() == ["succeeded", "undelivered"] * 2


def test_the_manuals_alert_comes_at_the_third_failure(box, host):
    alert = next(line for line in host.nx("-m").out.splitlines() if "ALERT=" in line)
    alert = alert.split("=", 1)[1].replace("/opt/jobs/page", "echo $NOEXCUSES_ATTEMPT >>paged")
    host.nx("-d0", "--notify", alert, "test $NOEXCUSES_ATTEMPT = 5", status=75)
    host.settle()
    assert lines(box.home() / "paged") == ["3"]


def test_the_manuals_ping_carries_each_status(box, host):
    ping = next(line for line in host.nx("-m").out.splitlines() if "notify = curl" in line)
    recorder = box.script("recorder", 'echo "${2##*/}" >>pinged')
    host.configure(notify=recorder + ping.split("= curl")[1])
    host.nx("-d0", "test $NOEXCUSES_ATTEMPT = 2 || exit 3", status=75)
    host.settle()
    assert lines(box.home() / "pinged") == ["3", "0"]


def test_settings_are_saved_with_the_run_and_listed(host, job):
    settings = {"timeout": "2h", "backoff": "1d", "expire": "9d", "ok": "024 1", "silent": "Yes"}
    host.configure(**settings, lock="my lock", notify="true # not this")
    pid = host.fail("--latest", "--timeout=3h", job)
    host.conf.write_text("")
    assert host.nx("-l").out == (
        f"pid {pid}: noexcuses --timeout 3h --backoff 1d --expire 9d --ok 24,1 --silent --latest"
        f" --lock 'my lock' --notify true {job}\n"
    )


@pytest.mark.slow
def test_history(host, job):
    host.nx("-d0", "sleep 1; test $NOEXCUSES_ATTEMPT = 2", status=75)
    host.settle()
    host.nx("-k", host.fail("false"))
    host.fail(job, "a\nb")
    rows = json.loads(host.nx("--history", "1h", "--json").out)
    assert [(row["outcome"], row["attempts"]) for row in rows] == [
        ("succeeded", 2),
        ("cancelled", 1),
        ("waiting", 1),
    ]
    assert rows[0]["time_to_success"] >= 2 and rows[1]["time_to_success"] is None
    assert rows[2]["command"] == [job.path, "a\nb"] and rows[2]["scheduled"].endswith(":00+00:00")
    header, *table, totals = host.nx("--history", "1h").out.splitlines()
    assert " ".join(header.split()) == "ID SCHEDULED USER OUTCOME ATTEMPTS TIME TO SUCCESS COMMAND"
    assert table[1].split()[3:] == ["root", "cancelled", "1", "-", "false"]
    assert totals == "3 runs: 1 succeeded, 1 cancelled, 1 waiting"


@pytest.mark.needs("faketime")
def test_history_keeps_to_its_period(host):
    host.nx("true", env=fake_clock("-2h"))
    assert host.nx("--history", "1h").out == "0 runs\n"
    assert host.nx("--history", "3h").out.endswith("\n1 run: 1 succeeded\n")


def test_kept_output_is_only_text_on_a_terminal(host):
    pid = host.fail(r"printf 'a\033[2Jb\n'; test $NOEXCUSES_ATTEMPT = 2")
    assert "no output is kept" in host.nx("--output", pid).err
    host.nx("-x", "all")
    host.settle()
    assert host.nx("--output", pid).out == "a\x1b[2Jb\n"
    screen, terminal = os.openpty()
    host.nx("--output", pid, stdout=terminal)
    assert os.read(screen, 99) == b"a\\x1b[2Jb\r\n"


@pytest.mark.parametrize("options", [["--latest"], ["--lock", "db"]])
def test_a_cancel_clears_the_tickets_of_a_killed_owner(box, host, options):
    job = box.job(body=HOLD)
    wrapper = host.start(NX, *options, job)
    job.started()
    wrapper.kill()
    wrapper.wait()
    host.nx("-k", "all")
    assert host.spooled() == [host.log_path()]
