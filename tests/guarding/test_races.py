"""Races around a process: its birth, its pid, its ids and its memory."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from helpers.sandbox import DEADLINE, USERS, kill, lines
from helpers.stopping import STATE, TICKET, Stopped


@pytest.mark.needs("strace")
def test_a_signal_to_a_newborn_child_does_not_reach_its_parents_handler(box, host):
    job = box.job(allowed=True)
    # This is the C library's first call in a new process.
    wrapper = Stopped(host, "set_robust_list", job, children=True)
    wrapper.run_to("set_robust_list", when=lambda: wrapper.stopped != wrapper.pid)
    os.kill(wrapper.stopped, signal.SIGTERM)
    assert wrapper.resume().wait(DEADLINE) == 75
    assert not job.starts and host.events() == ["failed"]


@pytest.mark.needs("strace")
@pytest.mark.parametrize("record", [STATE, TICKET], ids=["state", "ticket"])
def test_an_attempt_whose_pid_was_never_recorded_does_not_start(box, host, record):
    job = box.job(allowed=True)
    wrapper = Stopped(host, "pwrite64", "--lock", "db", job, before=True)
    wrapper.run_to(record, when=wrapper.children)
    kill(wrapper.pid)
    host.quiet()
    assert not job.starts
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1


def test_a_pid_that_is_reused_while_its_job_is_being_ended_is_spared(box, host):
    # The job's child outlives TERM, so the search for its family goes on after its own death.
    stubborn = box.script("stubborn", "trap '' TERM; echo $$ >child; exec sleep 600")
    job = box.job(body=f"{stubborn} & wait")
    script = f"""
    noexcuses {job} & wrapper=$!
    until test -s {job.dir}/child; do sleep 0.1; done
    attempt=$(cut -d' ' -f4 {job.dir}/starts)
    noexcuses -k $wrapper & canceller=$!
    while test -e /proc/$attempt; do sleep 0.1; done
    echo $((attempt - 1)) >/proc/sys/kernel/ns_last_pid
    setsid sleep 600 & test $! = $attempt || exit 9
    until test "$(ps -o comm= -p $attempt)" = sleep; do :; done
    kill -9 $(cat {job.dir}/child)
    wait $wrapper $canceller
    ps -o comm= -o state= -p $attempt
    """
    result = host.run("unshare", "-pf", "--mount-proc", "sh", "-c", script, status=None)
    assert result.out.split() == ["sleep", "S"]
    assert host.events() == ["cancelled"]


@pytest.mark.needs("root", "strace")
@pytest.mark.parametrize("action", ["-x", "-k"])
def test_a_user_cannot_signal_root_while_it_serves_them(host, job, action):
    host.fail(job, user="dba")
    host.reboot()
    root = Stopped(host, "setresuid,setreuid,setuid", action, "all")
    root.run_to("uid", when=lambda: psutil.Process(root.pid).uids().effective == USERS["dba"])
    assert "not permitted" in host.sh(f"kill -0 {root.pid}", user="dba", status=1).err
    assert root.resume().wait(DEADLINE) == 0


@pytest.mark.needs("root")
def test_what_root_runs_while_it_serves_a_user_is_wholly_that_user(box, host, job):
    notify = 'test $NOEXCUSES_EVENT = cancelled && grep -E "^[UG]id" /proc/self/status >ids'
    host.fail("--notify", notify, job, user="dba")
    host.reboot()
    host.nx("-k", "all")
    host.settle()
    ids = [line.split()[1:] for line in lines(box.home("dba") / "ids")]
    assert ids == [[str(USERS["dba"])] * 4] * 2


def writable_memory(pid):
    pieces = []
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for span, rights, *_ in map(str.split, lines(Path(f"/proc/{pid}/maps"))):
            start, end = (int(address, 16) for address in span.split("-"))
            if rights.startswith("rw"):
                pieces.append(os.pread(memory.fileno(), end - start, start))
    return b"".join(pieces)


@pytest.mark.needs("root")
def test_a_users_daemon_holds_nothing_of_the_memory_of_root_who_started_it(box, host):
    job = box.job(body="sleep 600")
    host.fail("false", "eves-secret", user="eve")
    host.start("noexcuses", job, "dbas-own-word", user="dba")
    job.started()
    host.reboot()
    host.nx("-x", "all", env={"PASSWORD": "roots-secret"})
    memory = writable_memory(psutil.Process(job.started(2)).ppid())
    words = (b"dbas-own-word", b"roots-secret", b"eves-secret")
    assert [word for word in words if word in memory] == [b"dbas-own-word"]


@pytest.mark.needs("strace")
def test_a_run_shows_as_waiting_only_once_its_daemon_has_it(host, job):
    wrapper = Stopped(host, "setsid", job, children=True)
    wrapper.run_to("setsid", when=host.events)  # as python-daemon calls it
    (run,) = host.jobs()
    assert (run["state"], run["outstanding"], run["next_attempt"]) == ("running", True, None)
    assert wrapper.resume().wait(DEADLINE) == 75
    assert psutil.Process(host.await_daemon()).cwd() == "/"
