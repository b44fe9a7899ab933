"""A long outage: beyond its first few runs, a job's runs are queued, and none is lost."""

import os
import re
import time

import pytest

from helpers import fleets, released
from helpers.backlogs import (
    MOST_PROCESSES,
    OWN_DAEMONS,
    fail_runs,
    has_processes,
    most_processes_until,
    named_job,
    queued,
    slow_retries,
    succeeded,
    tried,
)
from helpers.pausing import LOCK, UNLINK, Stepped
from helpers.sandbox import (
    DEADLINE,
    HOLD,
    IS_WHOLE,
    NX,
    alive,
    fake_clock,
    iso,
    lines,
    minute_ago,
    until,
)
from helpers.stopping import Stopped

pytestmark = pytest.mark.slow


@pytest.fixture
def job(box):
    return named_job(box)


def test_each_run_is_tried_at_once_and_only_the_first_few_keep_a_process(host, job):
    for number in range(12):
        fail_runs(host, [number], job)
        assert tried(job) == list(range(number + 1))
    has_processes(host, OWN_DAEMONS + 1)
    runs = host.jobs()
    assert [run["state"] for run in runs] == ["waiting"] * 6 + ["queued"] * 6
    assert all(run["outstanding"] and run["attempts"] == 1 for run in runs)
    assert {run["pid"] for run in runs} == {None, *(daemon.pid for daemon in host.processes())}
    listed = host.nx("-l").out.splitlines()
    assert listed[6:] == [f"queued {name}: noexcuses {job}" for name in queued(host)]


def test_three_failing_runs_are_handled_as_the_released_program_does(box):
    def transcript(name, program):
        host = box.host(name)
        (job.dir / "allowed").unlink(missing_ok=True)
        (job.dir / "tried").unlink(missing_ok=True)
        host.configure(psfp="ps -o pid= -o args= -ww -p")
        pids, said = [], []
        for number in range(3):
            host.run(program, "-d", "2h", job, env={"RUN": str(number)}, status=75)
            pids.append(host.jobs()[-1]["pid"])

        def ask(*args):
            done = host.run(program, *args, status=None)
            text = f"{done.returncode}\n{done.out}--\n{done.err}"
            text = re.sub(r"\S+python\S* \S+/noexcuses", "noexcuses", text)  # ps shows titles now
            for number, pid in enumerate(pids):
                text = re.sub(rf" *\b{pid}\b", f" PID{number}", text)
            said.append(text)

        def look(daemons):
            has_processes(host, daemons)
            ask("-l")
            ask("-p")
            said.append((list(map(alive, pids)), tried(job), host.events()))

        look(3)
        ask("-x", pids[1])
        until(lambda: len(host.events()) == 4, "the second run's retry")
        look(3)
        ask("-k", pids[0])
        look(2)
        ask("-k", pids[0])
        job.allow()
        ask("-x", pids[2])
        look(1)
        return said

    job = named_job(box)
    now = transcript("new", NX)
    assert now == transcript("old", released.program(box))
    assert all(f"PID{number}" in text for number in range(3) for text in now[:2])
    assert now[-1][:2] == ([False, True, False], [0, 1, 2, 1, 2])


@pytest.mark.needs("faketime")
def test_many_runs_survive_a_reboot_and_each_succeeds_once(host, job):
    runs, counts = 1000 if IS_WHOLE else 60, []
    for number in range(runs):
        clock = fake_clock(f"-{50 - number}h") if number < 50 else {}
        host.nx(job, env={"RUN": str(number), **clock}, status=75)
        counts.append(len(host.processes()))
    assert tried(job) == list(range(runs))
    scheduled = [line.split()[1] for line in job.starts]
    assert len(set(scheduled)) > 50
    host.reboot()
    job.allow()
    restart = host.start(NX, "-q", "-x", "all")
    counts.append(most_processes_until(host, lambda: not host.processes(), timeout=10 * DEADLINE))
    assert restart.communicate() == ("", "") and restart.returncode == 0
    assert job.successes == [f"{scheduled[number]} cron1 {number}" for number in range(runs)]
    assert host.events().count("succeeded") == runs and not host.states()
    assert max(counts) <= MOST_PROCESSES and not job.overlaps


def test_the_attempts_after_each_delay_do_not_grow_with_the_backlog(host, job):
    fail_runs(host, range(20), "-d", "1s", job)
    began, before = time.monotonic(), len(job.starts)
    job.started(before + 25)
    attempts, delays = len(job.starts) - before, time.monotonic() - began + 1
    assert attempts <= (OWN_DAEMONS + 3) * (delays + 1)


def test_a_new_success_drains_the_backlog_oldest_first_without_its_delay(host, job):
    fail_runs(host, range(12), job)
    job.allow()
    host.nx(job, env={"RUN": "12"})
    host.settle()
    assert succeeded(job) == [12, *range(12)] and not job.overlaps


def test_a_successful_retry_drains_the_backlog_without_its_delay(host, job):
    fail_runs(host, range(12), job)
    job.allow()
    host.nx("-x", host.jobs()[0]["id"])
    host.settle()
    assert succeeded(job) == list(range(12))


def test_runs_that_always_fail_block_no_other(box, host):
    job = named_job(box, 'test "$RUN" -ge 10 || exit 3')
    fail_runs(host, range(13), "-d", "1s", job)
    job.allow()
    until(lambda: len(host.states()) == 10, "the good runs to succeed")
    assert sorted(succeeded(job)) == [10, 11, 12]


def test_a_backlog_does_not_delay_the_retry_of_another_job(box, host):
    job = named_job(box, f'test "$RUN$NOEXCUSES_ATTEMPT" != 02 || {{ {HOLD}; }}')
    fail_runs(host, range(12), job)
    host.nx("-x", "all")
    job.started(13)
    other = box.job("other", 'test "$NOEXCUSES_ATTEMPT" != 1 || exit 3', allowed=True)
    host.nx("-d0", other, status=75)
    until(lambda: other.successes, "the other job's retry")
    assert len(job.starts) == 13


def test_a_backlog_does_not_delay_the_same_program_with_other_arguments(box, host):
    job = box.job(body='test "$1$NOEXCUSES_ATTEMPT" != mail2 || exit 0')
    fail_runs(host, range(14), job, "tables")
    host.nx("-d0", job, "mail", status=75)
    until(lambda: "succeeded" in host.events(), "the other job's retry")


@pytest.mark.sampled
def test_the_bound_holds_when_the_arguments_differ_in_their_numbers(box, host):
    job = box.job()
    words = [f"day-{number:02}" for number in range(30)]
    for word in words:
        host.nx(job, word, status=75)
    assert len(host.processes()) <= MOST_PROCESSES
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert sorted(line.split()[2] for line in job.successes) == words


@pytest.mark.parametrize("reboots", [False, True], ids=["live", "restarted"])
@pytest.mark.sampled
def test_x_all_gives_each_run_one_attempt_in_turn(host, job, reboots):
    fail_runs(host, range(24), job)
    if reboots:
        host.reboot()
    host.nx("-x", "all")
    most = most_processes_until(host, lambda: len(host.events()) >= 48)
    until(lambda: all(run["state"] != "running" for run in host.jobs()), "the end of the pass")
    assert tried(job) == list(range(24)) * 2
    assert most <= MOST_PROCESSES and not job.overlaps


def test_the_bound_holds_for_the_runs_that_recovery_starts(box, host):
    job, first = box.job(), minute_ago(40)
    host.crontab(f"* * * * * noexcuses {job}")
    host.nx("-R", "40m")
    most = most_processes_until(host, lambda: len({line.split()[1] for line in job.starts}) >= 35)
    job.allow()

    def has_ended():
        host.nx("-x", "all")  # again for each run that was launched meanwhile
        return not host.states()

    until(has_ended, "all runs to end")
    minutes = [line.split()[0] for line in job.successes]
    assert len(minutes) == len(set(minutes))
    assert {iso(first + 60 * number) for number in range(3, 35)} <= set(minutes)
    assert most <= MOST_PROCESSES


def test_the_bound_holds_behind_a_hung_lock_and_the_waiters_are_listed(box, host, job):
    holder = box.job("holder", HOLD, allowed=True)
    host.start(NX, "--lock", "db", holder)
    holder.started()
    job.allow()
    callers = [host.start(NX, "--lock", "db", job, env={"RUN": str(n)}) for n in range(24)]
    until(lambda: sum(caller.poll() == 75 for caller in callers) >= 19, "the callers to leave")
    assert len(host.processes()) <= MOST_PROCESSES
    assert host.nx("-l").out.count(job.path) >= 19 and not job.starts
    holder.release()
    host.settle()
    assert sorted(succeeded(job)) == list(range(24)) and not job.overlaps


@pytest.mark.needs("openssl", "faketime")
def test_the_bound_holds_for_standbys_and_they_take_over(box, server):
    fleet, job = fleets.Fleet(box, server, settings={"lease": 6, "delay": "1s"}), box.job()
    first, second = fleet.add(2)
    try:
        for minutes in range(9, 0, -1):
            for host in (first, second):
                fleet.run(host, job, at=-60 * minutes, status=75)
        assert len(second.states()) == 9
        until(lambda: len(second.processes()) <= OWN_DAEMONS + 1, "the standbys to be queued")
        first.crash()
        job.allow()
        second.settle()
    finally:
        fleet.close()
    minutes = [iso(fleet.minute - 60 * minutes) for minutes in range(9, 0, -1)]
    assert sorted(line.split()[0] for line in job.successes) == minutes


def test_k_and_x_take_the_id_of_a_queued_run_and_touch_no_other(host, job):
    fail_runs(host, range(9), job)
    cancelled, woken, left = queued(host)
    host.nx("-k", cancelled)
    assert queued(host) == [woken, left] and host.events()[9:] == ["cancelled"]
    host.nx("-x", woken)
    until(lambda: len(host.events()) == 11 and queued(host) == [woken, left], "its return")
    assert tried(job)[9:] == [7]
    has_processes(host, OWN_DAEMONS + 1)
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert succeeded(job) == [0, 1, 2, 3, 4, 5, 7, 8]


def test_cancelling_by_the_pid_of_the_backlogs_daemon_ends_one_run(host, job):
    fail_runs(host, range(8), job)
    host.nx("-k", host.jobs()[OWN_DAEMONS]["pid"])
    until(lambda: len(queued(host)) == 1, "the daemon to take the next run")
    assert len(host.states()) == 7


def test_k_all_ends_a_backlog_without_an_attempt(host, job):
    fail_runs(host, range(10), job)
    host.nx("-k", "all")
    host.settle()
    assert host.events() == ["failed"] * 10 + ["cancelled"] * 10 and len(job.starts) == 10


@pytest.mark.needs("faketime")
def test_queued_runs_expire(host, job):
    half_past = minute_ago(0) + 30
    for number in range(9):  # each has 4 seconds left
        clock = fake_clock(f"{half_past - time.time():+.0f}")
        host.nx("--expire", "34s", job, env={"RUN": str(number), **clock}, status=75)
    host.settle()
    assert host.events().count("expired") == 9 and len(job.starts) == 9


def test_a_queued_run_expires_behind_one_that_does_not(host, job):
    fail_runs(host, range(OWN_DAEMONS + 1), "-d", "1s", job)
    until(lambda: 1 < time.time() % 60 < 55, "a moment at which a new run is past its expiry")
    fail_runs(host, [9], "-d", "1s", "--expire", "1s", job)
    until(lambda: "expired" in host.events(), "the run to expire")
    assert tried(job).count(9) == 1


def test_latest_supersedes_queued_runs(host, job):
    fail_runs(host, range(9), job)
    job.allow()
    host.nx("--latest", job, env={"RUN": "9"})
    host.settle()
    assert succeeded(job) == [9] and host.events().count("superseded") == 9


def test_another_host_adopts_a_backlog(box, host, job):
    heir, mirror = box.host("cron2"), box.folder("mirror")
    for each in (host, heir):
        each.configure(mirror=mirror)
    fail_runs(host, range(24), job)
    host.reboot()
    job.allow()
    heir.nx("-A", "cron1")
    heir.nx("-x", "all")
    most = most_processes_until(heir, lambda: not heir.states())
    host.nx("-x", "all")
    host.settle()
    assert sorted(succeeded(job)) == list(range(24)) and most <= MOST_PROCESSES
    assert all(" cron2 " in line for line in job.successes)


def test_the_files_of_queued_runs_do_not_age_out_of_var_tmp(host, job):
    host.spool.rmdir()
    fail_runs(host, range(9), "-d", "1s", job, input="rows\n")
    files = [*host.states(), *host.tmp.glob("*.stdin.*")]
    assert len(files) == 18
    for path in files:
        os.utime(path, (time.time() - 20 * 86400,) * 2)
    host.make_sweep_due()
    yesterday = time.time() - 86400
    until(lambda: all(path.stat().st_mtime > yesterday for path in files), "fresh times")


@pytest.mark.needs("strace")
def test_a_run_that_is_queued_as_the_last_daemon_leaves_is_not_stranded(box, host):
    job = named_job(box, 'test "$NOEXCUSES_ATTEMPT" != 1 || exit 3')
    job.allow()
    with slow_retries(host):
        fail_runs(host, range(OWN_DAEMONS), "-d0", job)
    host.reboot()  # these stay, so that further runs are queued
    leaver = Stepped(host, ["/^getdents", UNLINK], "env", "RUN=5", NX, "-d0", job)
    leaver.run_to(r"unlink.*\.state\.")
    (index,) = (path.parent for path in host.spool.glob(".*/*/queue.*"))
    leaver.run_to(rf"getdents.*{index.name}>.* = 0")  # it has seen that no run is left
    trace = box.dir / "locks"
    strace = ["strace", "-D", "-y", "-o", trace, "-e", f"trace={LOCK}"]
    newcomer = host.start(*strace, NX, "-d0", job, env={"RUN": "6"})

    def is_kept_waiting():
        return any(f"{index.name}>" in call and "EAGAIN" in call for call in lines(trace))

    until(lambda: newcomer.poll() is not None or is_kept_waiting(), "the new run to be queued")
    leaver.finish()
    assert newcomer.wait(DEADLINE) == 75
    host.quiet()
    assert succeeded(job) == [5, 6]


@pytest.mark.needs("strace")
def test_a_new_backlogs_daemon_finds_its_run_though_the_caller_is_slow_to_leave(box, host):
    job = named_job(box, 'test "$NOEXCUSES_ATTEMPT" != 1 || exit 3')
    job.allow()
    with slow_retries(host):
        fail_runs(host, range(OWN_DAEMONS), "-d0", job)
    host.reboot()

    def has_backlog():
        return any(host.spool.glob(".*/*/queue.*"))

    caller = Stopped(host, "wait4", "-d0", job, env={"RUN": "5"})
    caller.run_to(r"wait4\(\d+,", when=lambda: len(host.events()) > OWN_DAEMONS)
    until(lambda: not has_backlog(), "the daemon to leave")
    assert caller.resume().wait(DEADLINE) == 75
    host.quiet()
    assert succeeded(job) == [5]


@pytest.mark.needs("strace")
def test_a_success_drains_a_backlog_whose_daemon_is_only_just_starting(host, job):
    fail_runs(host, range(OWN_DAEMONS), job)
    starter = Stepped(host, ["setsid"], "env", "RUN=5", NX, job)
    while not any(host.spool.glob(".*/*/queue.*")):
        starter.run_to("setsid")
    job.allow()
    host.nx(job, env={"RUN": "6"})
    starter.finish()
    host.settle()
    assert succeeded(job) == [6, *range(6)]
