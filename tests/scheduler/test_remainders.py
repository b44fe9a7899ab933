"""--cron: a line that is cut off between its wrappers loses none of their runs."""

import json
import signal
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from helpers.containers import Container, instant, successes
from helpers.sandbox import HOLD, minute_ago, schedule, until
from helpers.stepping import SteppedContainer

pytestmark = [
    pytest.mark.sampled,
    pytest.mark.slow,
    pytest.mark.needs("root", "nsenter", "setpriv", "faketime"),
]
either_signal = pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"]
)
DUE = minute_ago(30)


@pytest.fixture
def app(box):
    return SteppedContainer(box, DUE - 600)


@pytest.fixture
def jobs(box):
    """Two jobs that hold until they are released, and one that doesn't."""
    return [box.job(name, HOLD * (name != "b"), allowed=True) for name in ("a", "step", "b")]


def write(app, command, when=None, *others):
    command = command.replace("NX", "noexcuses")
    app.write(f"PATH={app.box.path}", f"{when or schedule(DUE)} {command}", *others)


def start_punctually(app, command):
    """Have the scheduler start a line at its time."""
    write(app, command)
    app.start()
    app.step(DUE)


def start_late(app, command):
    """Have the scheduler make up a line's run."""
    write(app, command)
    app.start()
    app.stop()
    app.clock.set(DUE + 600)
    app.start()


either_start = pytest.mark.parametrize("start", [start_punctually, start_late])


def restart(app, jobs, number):
    app.stop(number)
    for job in jobs:
        job.release()
    app.clock.set(DUE + 1200)
    app.start()


def process_of(app, name):
    """Give a job's own process. For a moment, one that it forks has the same name."""
    named = []
    for process in app.host.processes():
        with suppress(psutil.Error):
            named += [process] * (process.name() == name)
    return min(named, key=lambda process: (process.create_time(), process.pid))


def assert_at_rest(app):
    until(lambda: not app.host.states(), "all runs to end")
    until(lambda: app.nx("--status", status=None).returncode == 0, "health")
    assert app.stop() == 0 and not app.host.states()


@either_start
@either_signal
@pytest.mark.parametrize(
    "command",
    [
        *("NX a; NX b", "NX a; cd . && NX b", "NX a && NX b", "set -e; NX a; NX b"),
    ],
)
@pytest.mark.crossed
def test_a_stop_in_the_first_job(app, jobs, start, number, command):
    a, _, b = jobs
    start(app, command)
    a.started()
    restart(app, jobs, number)
    until(lambda: a.successes and b.successes)
    assert_at_rest(app)
    assert successes(a) == successes(b) == [DUE]


@either_start
@either_signal
@pytest.mark.parametrize("command", ["NX a; step; NX b", "NX a; step; cd . && NX b"])
@pytest.mark.crossed
def test_a_stop_between_two_jobs(app, jobs, start, number, command):
    a, step, b = jobs
    a.release()
    start(app, command)
    step.started()
    restart(app, jobs, number)
    until(lambda: b.successes)
    assert_at_rest(app)
    assert len(a.starts) == 1 and successes(b) == [DUE]


@either_start
def test_a_shell_that_is_killed_in_a_live_container(app, jobs, start):
    a, step, b = jobs
    a.release()
    start(app, "NX a; step; NX b")
    step.started()
    process_of(app, "step").parent().kill()
    step.release()
    until(lambda: b.successes)
    assert len(a.starts) == 1 and successes(b) == [DUE]


@either_start
@pytest.mark.parametrize(
    "command", ["(NX a; NX b)", "NX a; test -d . && NX b", "for job in a b; do NX $job; done"]
)
@pytest.mark.crossed
def test_a_line_that_cannot_go_on_is_held(app, jobs, start, command):
    a, _, b = jobs
    start(app, command)
    a.started()
    restart(app, jobs, signal.SIGKILL)
    (notice,) = until(lambda: app.notices("held"))
    until(lambda: len(app.host.states()) == 1, "the first job to end")
    assert app.nx("-l").out.startswith(f"held {notice.split()[-1]}: ")
    assert "cut off" in notice and "noexcuses $job" not in notice and not b.starts
    (row,) = json.loads(app.nx("--status", "--json", status=1).out)
    assert row["state"] == "held" and notice.endswith(row["remedy"])
    app.nx(*row["remedy"].split()[1:])
    until(lambda: b.successes)
    assert_at_rest(app)
    assert successes(b) == [DUE]


@either_start
@pytest.mark.parametrize(
    "command", ["NX a; b", "NX a || NX b", "NX a; NX b", "(NX a; b); NX b", "nice NX a | cat; NX b"]
)
@pytest.mark.crossed
def test_a_stop_starts_nothing_more_of_a_line(app, jobs, start, command):
    a, _, b = jobs
    start(app, command)
    a.started()
    assert app.stop() == 0 and not b.starts
    assert len(app.events("started")) == 1


@either_start
@either_signal
@pytest.mark.crossed
def test_the_jobs_of_a_line_keep_their_order_through_two_restarts(box, app, jobs, start, number):
    a, step, b = jobs
    start(app, "NX a && NX step; NX b")
    a.started()
    restart(app, [a], number)
    step.started()
    restart(app, [], number)
    step.started(2)
    until(lambda: app.nx("-l", "-v").out.count("stopped") == 0)
    watcher = box.job("watcher", allowed=True)
    write(app, "NX a && NX step; NX b", None, f"@every 1s noexcuses {watcher}")
    app.reload()
    watcher.started(3)  # a claim looks once a second
    assert not b.starts
    step.release()
    until(lambda: b.successes)
    assert successes(a) == successes(step) == successes(b) == [DUE]


@pytest.mark.parametrize("command", ["NX b && step", "NX step; b"])
def test_a_stop_tells_of_an_unguarded_rest_that_it_cuts_off(app, jobs, command):
    start_punctually(app, command)
    jobs[1].started()
    app.stop()
    (event,) = app.events("ended")
    assert "not guarded" in event["message"]


@either_start
@pytest.mark.parametrize("status", [1, 127, 255])
@pytest.mark.crossed
def test_a_condition_that_has_said_no_is_not_asked_again(box, app, jobs, start, status):
    a, _, b = jobs
    condition = box.job("condition", f"test -e allowed || exit {status}")
    a.release()
    start(app, f"NX a; {condition} && NX b")
    condition.started()
    app.settle(DUE)
    condition.allow()
    restart(app, jobs, signal.SIGTERM)
    app.settle(DUE + 1200)
    assert len(condition.starts) == 1 and not b.starts


def test_work_in_front_of_a_wrapper_that_cannot_start_is_not_repeated_for_ever(app, jobs):
    for job in jobs:
        job.release()
    start_punctually(app, "NX a; step; NX b >/nowhere/out")
    (notice,) = until(lambda: app.notices("held"))
    assert "could not be started" in notice and len(jobs[1].starts) == 2


def test_kills_at_any_moment_lose_no_later_job(box):
    app = Container(box)
    jobs = [box.job(name, "sleep 0.15", allowed=True) for name in "abc"]
    write(app, "NX a; NX b && NX c", "@every 1s")
    for count in range(1, 11):
        app.start()
        jobs[count % 3].started(len(jobs[count % 3].starts) + 1 + count % 2)
        app.stop(signal.SIGKILL)
    app.start()
    app.catch_up(*jobs)
    assert app.stop() == 0
    assert len({successes(job)[0] for job in jobs}) == 1 and app.notices("held") == []
    # After a kill, the next container may tell of the same success again.
    facts = ("program", "scheduled", "id", "attempt")
    distinct = {tuple(event[name] for name in facts) for event in app.events("succeeded")}
    told = Counter((program, scheduled) for program, scheduled, _, _ in distinct)
    assert set(told.values()) == {1}


def test_a_start_that_has_ended_is_not_reopened_for_a_slow_one_before_it(box, app, jobs):
    command = "first; condition && NX b"
    first = box.job("first", f"test -e slow || {{ touch slow; {HOLD}; }}", allowed=True)
    condition, b = box.job("condition"), jobs[2]
    write(app, command, "* * * * *")
    app.clock.set(DUE - 30)
    app.start()
    app.step(DUE)
    first.started()
    app.step(DUE + 60)
    until(lambda: app.events("ended", "unreached"))
    write(app, command, "* * * * *", "@yearly true")
    app.reload()  # by then it has made its record
    app.stop(signal.SIGKILL)
    condition.allow()
    app.start()
    app.settle(DUE + 60)
    assert successes(b) == [DUE]


@either_start
@pytest.mark.parametrize("joint", [";", "&&"])
@pytest.mark.crossed
def test_a_line_whose_later_job_fails_is_one_failing_row(box, app, start, joint):
    box.job("failing")
    start(app, f"NX true {joint} NX failing")
    app.await_events("failed")
    until(lambda: len(app.host.states()) == 1)
    (row,) = json.loads(app.nx("--status", "1d", "--json", status=1).out)
    assert (row["state"], row["last_runs"], row["schedule"]) == ("failing", ".x", schedule(DUE))


def test_a_remainder_goes_before_the_newer_runs_of_its_line(box, app):
    first = box.job("first", HOLD, allowed=True)
    seconds = [box.job(f"second{number}", allowed=True) for number in range(6)]
    rows = [f"* * * * * noexcuses {first} {n}; noexcuses {job}" for n, job in enumerate(seconds)]
    app.write(*rows)
    app.clock.set(DUE - 30)
    app.start()
    app.step(DUE)
    first.started(6)
    app.stop(signal.SIGKILL)
    first.release()
    app.clock.set(DUE + 70)
    app.start()
    for job in seconds:
        until(lambda job=job: len(job.successes) >= 2)
        assert [instant(row.split()[0]) for row in job.successes[:2]] == [DUE, DUE + 60]
    assert len(app.notices("making up 2 runs")) == 6


def test_a_job_that_has_expired_is_not_hidden_by_the_next_one(app, jobs):
    a, _, b = jobs
    start_punctually(app, "NX --expire 1m a; NX b")
    a.started()
    restart(app, jobs, signal.SIGKILL)
    until(lambda: b.successes and not app.host.states())
    (row,) = json.loads(app.nx("--status", "1d", "--json", status=1).out)
    assert row["state"] == "failing" and "expired" in row["reason"]


def test_a_remainder_waits_for_a_job_of_its_start_that_has_been_stopped(box, app, jobs):
    a, _, b = jobs
    watcher = box.job("watcher", allowed=True)
    start_punctually(app, "NX a; NX b")
    a.started()
    restart(app, [], signal.SIGKILL)
    a.started(2)
    until(lambda: len(app.host.states()) == 2, "the claim")
    process_of(app, "a").parent().terminate()
    write(app, "NX a; NX b", None, f"@every 1s {watcher}")
    app.reload()
    watcher.started(3)  # a claim looks once a second
    assert not b.starts
    a.release()
    app.nx("-x", "all")
    until(lambda: b.successes)
