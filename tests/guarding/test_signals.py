"""Whom a signal reaches, and attempts that end with the machine."""

import os
import re
import signal

import psutil
import pytest

from helpers.sandbox import HOLD, NX, alive, kill, minute_ago, schedule, until

PASSED_ON = ["SIGUSR1", "SIGUSR2", "SIGQUIT"]
SLOW = "sleep 0.3"  # long enough to be hit by a signal that is passed on at the start
FIRST = 'test "$NOEXCUSES_ATTEMPT" = 1'


def insist(host, job):
    """Ask for the next attempt again and again, until there has been a success."""
    until(lambda: host.nx("-x", "all", status=None) and job.successes, "a success")
    host.settle()


@pytest.mark.parametrize("name", PASSED_ON)
def test_a_signal_to_a_waiting_daemon_spares_the_next_attempt(box, host, name):
    job = box.job(body=f"{FIRST} || {SLOW}")
    os.kill(host.fail(job), signal.Signals[name])
    job.allow()
    host.nx("-x", "all")
    until(lambda: len(host.events()) == 2)
    assert host.events() == ["failed", "succeeded"]


@pytest.mark.parametrize("name", ["SIGHUP", *PASSED_ON])
def test_a_signal_to_a_wrapper_in_a_locks_queue_spares_its_attempt(box, host, name):
    holder, job = box.job("holder", HOLD, allowed=True), box.job(body=SLOW, allowed=True)
    host.start(NX, "--lock", "db", holder)
    holder.started()
    wrapper = host.start(NX, "--lock", "db", job)
    until(lambda: len(list(host.spool.glob("*.lock.*"))) == 2)
    wrapper.send_signal(signal.Signals[name])
    holder.release()
    until(lambda: len(host.events()) == 2)
    assert host.events() == ["succeeded", "succeeded"]


def test_a_signal_reaches_only_the_attempt_during_which_it_came(box, host):
    job = box.job(body=f"if {FIRST}; then {HOLD}; else {SLOW}; fi", allowed=True)
    wrapper = host.start(NX, "-d0", job)
    job.started()
    wrapper.send_signal(signal.SIGUSR1)
    host.settle()
    assert host.events() == ["failed", "succeeded"]


@pytest.mark.parametrize(
    "text",
    [
        "JOB; true",
        "JOB | cat",
        "JOB & wait",
        "sh -c 'JOB; true'; true",
        "setsid JOB; true",
        "(JOB &) | cat",
    ],
)
def test_term_reaches_the_jobs_descendants(box, host, text):
    job = box.job(body=f"{FIRST} && {HOLD}", allowed=True)
    wrapper = host.start(NX, text.replace("JOB", job.path))
    descendant = job.started()
    kill(wrapper.pid, signal.SIGTERM)
    assert not alive(descendant)
    insist(host, job)
    assert len(job.starts) == 2 and not job.overlaps


def test_term_to_a_daemon_reaches_the_descendants_of_a_retry(box, host):
    job = box.job(body=f"{FIRST} || {HOLD}")
    daemon = host.fail(f"{job}; exit $?")
    host.nx("-x", "all")
    descendant = job.started(2)
    kill(daemon, signal.SIGTERM)
    assert not alive(descendant) and len(host.states()) == 1


def test_term_does_not_let_the_shell_go_on_to_its_next_command(box, host):
    job = box.job(body=HOLD)
    wrapper = host.start(NX, f"{job}; touch went-on")
    job.started()
    kill(wrapper.pid, signal.SIGTERM)
    host.quiet()
    assert not (box.home() / "went-on").exists() and len(host.states()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("wrapper_killed", [False, True])
def test_the_next_attempt_waits_for_a_descendant_that_tidies_up(box, host, wrapper_killed):
    trap = "trap 'touch tidying; sleep 2; exit 1' TERM"
    job = box.job(body=f"{FIRST} && {trap} && touch ready && {HOLD}", allowed=True)
    wrapper = host.start(NX, f"{job}; true")
    until((job.dir / "ready").exists)
    wrapper.terminate()
    until((job.dir / "tidying").exists)
    if wrapper_killed:
        (state,) = host.states()
        until(lambda: f" job={job.started()} " in state.read_text(), "the survivor's record")
        kill(wrapper.pid)
    insist(host, job)
    assert len(job.starts) == 2 and not job.overlaps


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1"])
def test_the_next_attempt_waits_when_a_signal_has_killed_only_the_shell(box, host, name):
    job = box.job(body=f"{FIRST} && {HOLD} && sleep 1 && exit 1", allowed=True)
    wrapper = host.start(NX, "-d0", f"{job}; true")
    shell = psutil.Process(job.started()).ppid()
    wrapper.send_signal(signal.Signals[name])
    until(lambda: not alive(shell))
    job.release()
    insist(host, job)
    assert len(job.starts) == 2 and not job.overlaps


def lose_power(host):
    host.reboot()


def shut_down(host):
    kill(host.jobs()[0]["pid"], signal.SIGTERM)
    host.reboot()


@pytest.mark.slow
@pytest.mark.parametrize(
    "endings",
    [[lose_power] * 3, [shut_down] * 3, [shut_down, lose_power, shut_down]],
    ids=["power", "shutdown", "both"],
)
def test_a_run_that_ends_with_the_machine_three_times_is_held(box, host, endings):
    job = box.job(body=HOLD, allowed=True)
    host.start(NX, job)
    for attempt, end in enumerate(endings, 1):
        job.started(attempt)
        end(host)
        said = host.nx("-q", "-x", "all", status=None).err
    assert re.search("machine|boot", said)
    host.quiet()
    host.reboot()
    assert re.search("machine|boot", host.nx("-x", "all", status=None).err)
    host.quiet()
    (run,) = host.jobs()
    assert len(job.starts) == 3 and run["outstanding"]
    job.release()
    host.nx("-x", run["id"])
    host.settle()
    assert len(job.successes) == 1


@pytest.mark.slow
def test_recovery_at_boot_does_not_start_a_held_run_either(box, host):
    job = box.job(body=HOLD)
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}")
    for attempt in (1, 2, 3, None):
        host.nx("-x", "all", status=None)
        host.nx("-R", "1h", status=None)
        if attempt:
            job.started(attempt)
            host.reboot()
    host.quiet()
    assert len(job.starts) == 3 and len(host.states()) == 1


@pytest.mark.slow
def test_an_ordinary_failure_begins_the_count_afresh(box, host):
    job = box.job(body=f"test $NOEXCUSES_ATTEMPT = 3 && exit 1; {HOLD}")
    host.start(NX, "-d0", job)
    for attempt in (1, 2, 4, 5):
        job.started(attempt)
        host.reboot()
        assert host.nx("-x", "all").err == ""
    job.started(6)


@pytest.mark.slow
def test_attempts_that_are_killed_without_a_reboot_are_not_counted(box, host):
    job = box.job(body=HOLD)
    host.start(NX, job)
    for attempt in (1, 2, 3, 4):
        job.started(attempt)
        host.crash()
        assert host.nx("-x", "all").err == ""
    job.started(5)


@pytest.mark.slow
def test_reboots_between_attempts_are_not_counted(host, job):
    host.fail(job)
    for attempts in (2, 3, 4, 5):
        host.reboot()
        assert host.nx("-x", "all").err == ""
        until(lambda attempts=attempts: len(host.events()) == attempts)


@pytest.mark.parametrize(
    "text",
    [
        "cd . && graceful",
        "graceful >>log 2>&1",
        ". ./env; graceful",
        "mkdir -p out && graceful >out/f",
        "date >f && touch g && graceful >>log",
        "flock lock graceful",
    ],
)
def test_shell_text_whose_job_finishes_on_term_has_succeeded(box, host, text):
    (box.home() / "env").touch()
    box.script("graceful", "trap 'exit 0' TERM; touch begun; while :; do sleep 0.1; done")
    wrapper = host.start(NX, text)
    until((box.home() / "begun").exists)
    wrapper.terminate()
    host.settle()
    assert host.events() == ["succeeded"]


@pytest.mark.parametrize("text", ["graceful && touch next", "graceful 1 && graceful 2 >next"])
def test_shell_text_goes_on_to_no_other_command_after_term(box, host, text):
    box.script("graceful", "trap 'exit 0' TERM; touch begun; while :; do sleep 0.1; done")
    wrapper = host.start(NX, text)
    until((box.home() / "begun").exists)
    wrapper.terminate()
    wrapper.wait(30)
    assert host.events() == ["failed"] and not (box.home() / "next").exists()


# Sends TERM to a daemon as the last of its three forks returns, before Python has had a say.
TERM_AT_BIRTH = """
#include <pthread.h>
#include <signal.h>

static int forks;

static void in_child(void) {
    if (++forks == 3)
        raise(SIGTERM);
}

__attribute__((constructor)) static void set_up(void) {
    pthread_atfork(0, 0, in_child);
}
"""


@pytest.mark.needs("gcc")
@pytest.mark.parametrize("is_paused", [False, True], ids=["retry", "backlog"])
def test_a_daemon_obeys_a_term_that_comes_at_its_birth(box, host, job, is_paused):
    host.nx("true")
    host.put_off_sweep()
    if is_paused:
        host.nx("--pause")
    host.nx(job, status=75, env=box.preload(TERM_AT_BIRTH))
    host.quiet()
    job.allow()
    host.nx("--resume" if is_paused else "-xall")
    host.settle()
    assert len(job.successes) == 1


def test_a_backlog_stops_at_a_term_though_its_job_then_succeeds(box, host):
    job = box.job(body=f"trap 'exit 0' TERM; touch ready; {HOLD}", allowed=True)
    host.nx("--pause")
    for _ in range(2):
        host.nx(job, status=75)
    host.nx("--resume")
    until((job.dir / "ready").exists)
    (daemon,) = (run["pid"] for run in host.jobs() if run["pid"])
    os.kill(daemon, signal.SIGTERM)
    host.quiet()
    assert (len(job.starts), len(host.states())) == (1, 1)
    assert host.events().count("succeeded") == 1
