"""Lines that cron has started, but that have yet to reach their wrapper."""

import signal
from contextlib import suppress

import psutil
import pytest

from helpers.pausing import OPEN, Stepped
from helpers.sandbox import (
    IS_WHOLE,
    NX,
    alive,
    fake_clock,
    kill,
    lines,
    minute_ago,
    schedule,
    stamp,
    until,
)

pytestmark = [pytest.mark.slow, pytest.mark.needs("root", "cron", "faketime")]

WAIT = "flock -s gate true"
FORMS = (
    f"{WAIT}; CALL",
    "flock -s gate CALL",
    f"sh -c '{WAIT}; CALL'",
    f"nice bash -c '{WAIT}; CALL $(true) $NOTHING'",
    f"sh -c '{WAIT}; CALL \"$HOME\" ~/x g*e x$PWD'",
    "flock -s gate CALL &",
    "flock -s gate sh -c 'CALL' >/dev/null 2>&1 &",
    f"({WAIT}; CALL) &",
    "setsid flock -s gate CALL",
    "cd /; flock -s ~/gate CALL &",
    f"nohup sh -c '{WAIT}; CALL' &",
)


@pytest.fixture
def due():
    return minute_ago(5)


@pytest.fixture
def gate(host):
    """Hold the lock on ~/gate until this process's input is closed."""
    holder = host.start("flock", "gate", "sh", "-c", "echo; cat", stdin=-1)
    holder.stdout.readline()
    return holder.stdin


def waiting(host):
    """List the processes that wait at the gate."""
    found = []
    for process in host.processes():
        with suppress(psutil.Error):
            found += [process] * (process.cmdline()[:2] == ["flock", "-s"])
    return found


@pytest.mark.parametrize("shell", ["/bin/dash", "/bin/bash"])
def test_a_line_that_is_still_on_its_way_is_not_missed(box, host, due, gate, shell):
    job = box.job(allowed=True)
    forms = [form.replace("CALL", f"noexcuses {job} {n}") for n, form in enumerate(FORMS)]
    host.crontab(f"SHELL={shell}", *(f"{schedule(due)} {form}" for form in forms))
    cron = host.cron(due)
    until(lambda: len(waiting(host)) == len(FORMS))
    assert host.unaccounted() == [] and host.nx("-v", "--unsure", "-R", "1h").out == ""
    gate.close()
    until(lambda: len(job.successes) == len(FORMS))
    kill(cron.pid)
    host.settle()
    assert host.unaccounted() == [] and len(job.starts) == len(FORMS)


@pytest.mark.needs("strace")
def test_a_line_that_dies_on_its_way_just_as_it_is_seen_is_missed(box, host, due, gate):
    command = f"flock -s gate noexcuses {box.job()}"
    host.crontab(f"{schedule(due)} {command}")
    host.start("sh", "-c", f"exec {command}", start_new_session=True)
    (process,) = until(lambda: waiting(host))
    audit = Stepped(host, [OPEN], NX, "-M", "1h", paths=[f"/proc/{process.pid}/environ"])
    audit.run_to("environ")
    kill(process.pid)
    assert command in audit.finish()[0]


def test_a_line_that_is_caught_in_an_exec_is_not_missed(box, host, due):
    again = 'exec bash -c "$BASH_EXECUTION_STRING"'
    host.crontab("SHELL=/bin/bash", f"{schedule(due)} test -e go || >began {again}; noexcuses true")
    host.cron(due)
    until((box.home() / "began").exists)
    assert [row for _ in range(25 if IS_WHOLE else 8) for row in host.unaccounted()] == []
    (box.home() / "go").touch()
    until(lambda: "succeeded" in host.events())


@pytest.mark.needs("strace")
def test_a_line_that_goes_into_the_background_during_the_search_is_not_missed(box, host, due, gate):
    second = box.script("second", "exec 9>second; flock 9; echo; cat")
    holder = host.start(second, stdin=-1)
    holder.stdout.readline()
    host.crontab(f"{schedule(due)} {WAIT}; flock -s second noexcuses true &")
    host.cron(due)
    shell = until(lambda: waiting(host))[0].ppid()
    stop = ("strace", "-o", "trace", "-P", "/proc/1/environ", "-e", "inject=openat:signal=STOP")
    tracer = host.start(*stop, NX, "--unsure", "-M", "1h")
    until(lambda: "--- stopped by SIGSTOP ---" in lines(box.home() / "trace"))
    gate.close()
    until(lambda: not alive(shell))
    kill(psutil.Process(tracer.pid).children()[0].pid, signal.SIGCONT)
    assert tracer.communicate() == ("", "")


@pytest.mark.parametrize("restarted", [False, True])
def test_a_waiting_daemon_is_not_taken_for_a_line_on_its_way(host, due, restarted):
    host.fail("false", env=fake_clock("-20m"))
    if restarted:
        host.reboot()
        host.nx("-x", "all")
    host.crontab(f"{schedule(due)} noexcuses false")
    assert [row[:19] for row in host.missed()] == [stamp(due)]


def test_a_line_on_its_way_does_not_hide_its_twin(box, host, due, gate):
    earlier, twins = due - 600, [f"{WAIT}; cd {folder} && noexcuses true" for folder in "ab"]
    host.crontab(f"{schedule(due)} {twins[0]}", f"{schedule(earlier)} {twins[1]}")
    host.cron(due)
    until(lambda: waiting(host))
    assert [row[:19] for row in host.unaccounted()] == [stamp(earlier)]
