"""--cron: lines that file their runs under another host name, user or spool."""

import json
import os
import shutil
import signal

import pytest

from helpers.containers import UID, successes
from helpers.sandbox import HOLD, NX, USERS, minute_ago, schedule, until
from helpers.stepping import SteppedContainer

pytestmark = [
    pytest.mark.sampled,
    pytest.mark.slow,
    pytest.mark.needs("root", "nsenter", "setpriv", "faketime"),
]
DUE = minute_ago(30)


@pytest.fixture
def app(box):
    return SteppedContainer(box, DUE - 600)


@pytest.fixture
def other(box):
    """A folder that is a spool, and has the settings that name it."""
    folder = box.folder("other")
    os.chown(folder, UID, UID)
    for name in ("conf", ".noexcusesrc"):
        (folder / name).write_text(f"spool = {folder}\n")
    return folder


@pytest.fixture(
    params=[
        "noexcuses -H other",
        "noexcuses -C OTHER/conf",
        "NOEXCUSES_CONFIG=OTHER/conf noexcuses",
    ]
)
def wrapper(request, other):
    return request.param.replace("OTHER", str(other))


def start(app, clock=None):
    """Start the container. Like Docker, give it a variable with a new name each time."""
    if clock:
        app.clock.set(clock)
    app.start(env={"NAME": os.urandom(6).hex()})


def miss_a_run(app, command):
    app.write(f"{schedule(DUE)} {command}")
    start(app)
    app.stop()
    start(app, DUE + 600)


def states(app, status=0):
    return [row["state"] for row in json.loads(app.nx("--status", "--json", status=status).out)]


def await_retry(app):
    """Wait until the claim has gone, and a run that has failed has its daemon."""

    def is_waiting():
        runs = json.loads(app.nx("-l", "--json").out)
        return [(run["state"], run["attempts"]) for run in runs] == [("waiting", 1)]

    until(lambda: is_waiting() and "recovering" not in app.nx("-l", "-v").out)


def come_to_rest(app, other):
    app.settle(DUE)
    until(lambda: not list(other.glob("*.state.*")), "the other spool's runs to end")


def test_a_run_from_a_downtime_is_made_up(box, app, other, wrapper):
    job = box.job(allowed=True)
    miss_a_run(app, f"{wrapper} {job}")
    until(lambda: job.successes)
    come_to_rest(app, other)
    assert successes(job) == [DUE] and states(app) == ["ok"] and not app.notices("is held")


@pytest.mark.parametrize("is_late", [False, True], ids=["punctual", "late"])
@pytest.mark.crossed
def test_a_run_that_is_killed_is_restarted_and_not_made_up_too(box, app, other, wrapper, is_late):
    job = box.job(body=HOLD, allowed=True)
    if is_late:
        miss_a_run(app, f"{wrapper} {job}")
    else:
        app.write(f"{schedule(DUE)} {wrapper} {job}")
        start(app)
        app.step(DUE)
    job.started()
    app.stop(signal.SIGKILL)
    job.release()
    start(app, DUE + 1200)
    until(lambda: job.successes)
    come_to_rest(app, other)
    assert successes(job) == [DUE] and len(job.starts) == 2


def test_a_failing_run_is_in_reach_of_the_actions(app, job, other, wrapper):
    miss_a_run(app, f"{wrapper} {job}")
    (event,) = app.await_events("failed")
    await_retry(app)
    assert states(app, status=1) == ["failing"]
    job.allow()
    app.nx("-x", event["id"])
    until(lambda: job.successes)
    come_to_rest(app, other)
    assert successes(job) == [DUE]


def test_a_run_in_another_spool_outlives_its_line(app, job, other):
    miss_a_run(app, f"noexcuses -C {other}/conf {job}")
    app.await_events("failed")
    app.stop()
    app.write("@yearly true")
    job.allow()
    start(app)
    until(lambda: job.successes)


@pytest.mark.parametrize("options", ["-H $NAME", "-H $(uname -n)", "-C $(echo OTHER)/conf"])
def test_a_place_that_only_running_the_line_shows_has_its_missed_run_held(app, job, other, options):
    miss_a_run(app, f"noexcuses {options.replace('OTHER', str(other))} {job}")
    (notice,) = until(lambda: app.notices("is held"))
    assert "write the value out" in notice and not job.starts
    assert states(app, status=1) == ["held"]


def test_a_torn_list_of_places_does_no_harm(box, app, other):
    job = box.job(allowed=True)
    app.write(f"{schedule(DUE)} noexcuses -H other {job}")
    start(app)
    app.stop()
    (lock,) = app.host.spool.glob(".*--cron*/*.lock")
    lock.with_suffix(".places").write_text("0123abcd half a ro")
    os.chown(lock.with_suffix(".places"), UID, UID)
    start(app, DUE + 600)
    until(lambda: job.successes)
    come_to_rest(app, other)
    assert successes(job) == [DUE]


class TestALogThatCannotBeRead:
    @pytest.fixture
    def line(self, box):
        """A line that calls noexcuses as root, through a stand-in for sudo."""
        return f"{box.script('sudo', 'exec env -u NOEXCUSES_CLAIM $@')} noexcuses"

    def held_run(self, app, count=1):
        until(lambda: len(app.notices("is held")) >= count and len(app.host.states()) == 1)
        return app.notices("is held")[-1].split()[-1]

    def test_the_run_is_held_once_and_x_starts_it_once(self, box, app, line):
        job = box.job(allowed=True)
        miss_a_run(app, f"{line} {job}")
        run = self.held_run(app)
        assert "hides the scheduler" in app.notices("is held")[0] and states(app, status=1) == [
            "held"
        ]
        app.stop(signal.SIGKILL)
        start(app)
        assert self.held_run(app, count=2) == run and not job.starts
        app.nx("-x", run)
        until(lambda: job.successes)
        app.settle(DUE)
        assert len(job.starts) == 1

    def test_a_launch_that_does_not_get_to_its_job_is_held_again(self, box, app):
        job = box.job(allowed=True)
        miss_a_run(app, f"noexcuses -U $(echo nobody-at-all) {job}")
        first = self.held_run(app)
        app.nx("-x", first)
        assert self.held_run(app, count=2) != first and not job.starts

    def test_a_launch_that_is_cut_off_is_held_again(self, box, app, line):
        job = box.job(body=HOLD, allowed=True)
        miss_a_run(app, f"{line} {job}")
        app.nx("-x", self.held_run(app))
        job.started()
        app.stop(signal.SIGKILL)
        job.release()
        start(app)
        until(lambda: job.successes)
        self.held_run(app, count=2)
        assert len(job.successes) == 1


def test_the_reports_have_its_runs(box, app, other, wrapper):
    job = box.job(allowed=True)
    miss_a_run(app, f"{wrapper} {job}")
    (event,) = app.await_events("succeeded")
    come_to_rest(app, other)
    assert [row["id"] for row in json.loads(app.nx("--json", "--history", "1d").out)] == [
        event["id"]
    ]
    assert "no output is kept" in app.nx("--output", event["id"]).err


class RootContainer(SteppedContainer):
    """A container whose scheduler is root."""

    def as_its_user(self, *command, env=()):
        # libfaketime would leave semaphores there, on which another user with the same pid fails.
        close_shm = ("sh", "-c", 'mount -t tmpfs -o ro shm /dev/shm && exec "$@"', "sh")
        return (*close_shm, "env", "-i", *map("=".join, dict(env).items()), *command)


def test_behind_sudo_a_killed_run_is_reported_and_not_repeated(box):
    app, job = RootContainer(box, DUE - 600), box.job(body=HOLD, allowed=True)
    clock = " ".join(map("=".join, app.clock.env.items()))
    user = f"--reuid={USERS['dba']} --regid={USERS['dba']} --clear-groups"
    sudo = box.script("sudo", f'shift 2; exec setpriv {user} env -i {clock} "$@"')
    app.write(f"{schedule(DUE)} {sudo} -u dba {NX} {job}")
    start(app)
    assert app.notices("put noexcuses first")
    app.step(DUE)
    job.started()
    app.stop(signal.SIGKILL)
    start(app, DUE + 600)
    until(lambda: app.notices("is held") and app.notices("belong to"))
    assert len(job.starts) == 1 and "held" in states(app, status=1)


@pytest.mark.needs("gosu")
@pytest.mark.parametrize("user", ["dba", f"{USERS['dba']}:0"])
def test_behind_gosu_a_run_is_made_up_and_restarted(box, user):
    app, job = RootContainer(box, DUE - 600), box.job(body=HOLD, allowed=True)
    miss_a_run(app, f"{shutil.which('gosu', path='/usr/sbin')} {user} noexcuses {job}")
    job.started()
    app.stop(signal.SIGKILL)
    job.release()
    start(app)
    until(lambda: job.successes)
    app.settle(DUE)
    assert successes(job) == [DUE] and states(app) == ["ok"]
    assert app.notices("put noexcuses first") and "noexcuses first" in app.nx("--check").err


def test_a_retry_that_cannot_append_to_roots_file_fails_the_status(box):
    app, job = RootContainer(box, DUE - 600), box.job(body="echo data")
    miss_a_run(app, f"noexcuses -U dba {job} >>{box.folder('logs')}/log")
    await_retry(app)
    job.allow()
    app.nx("-x", "all")
    (event,) = app.await_events("undelivered")
    app.settle(DUE)
    assert "logs/log" in event["message"] and states(app, status=1) == ["failing"]


def test_a_program_that_hides_the_wrapper_is_named_at_the_start(app):
    app.write("@daily ./wait-for db -- noexcuses job")
    start(app)
    (notice,) = app.notices("not made up")
    assert notice.startswith("line 1: noexcuses is started by wait-for")


class TestAFirstJobOfAnotherUser:
    @pytest.fixture
    def app(self, box):
        return RootContainer(box, DUE - 600)

    @pytest.mark.needs("runuser")
    def test_a_job_that_its_failure_has_skipped_is_reported(self, box, app, job):
        second, runuser = box.job("second", allowed=True), shutil.which("runuser", path="/sbin")
        miss_a_run(app, f"{runuser} -u dba -- {NX} {job} && noexcuses {second}")
        await_retry(app)
        job.allow()
        app.nx("-x", "all")
        (event,) = app.await_events("undelivered")
        app.settle(DUE)
        assert "may have been skipped" in event["message"] and not second.starts
        assert states(app, status=1) == ["failing"]

    def test_the_second_job_waits_for_its_restart(self, box, app):
        first, second = box.job("first", HOLD, allowed=True), box.job("second", allowed=True)
        miss_a_run(app, f"noexcuses -U dba {first}; noexcuses {second}")
        first.started()
        app.stop(signal.SIGKILL)
        start(app)
        first.started(2)
        until(lambda: app.nx("-l", "-v").out.count("from job 2") and states(app, None))
        assert not second.starts
        first.release()
        until(lambda: second.successes)
        assert len(first.successes) == 1


@pytest.mark.needs("gosu")
def test_a_held_line_is_not_held_again_while_another_run_cannot_be_restarted(box):
    app, gosu = RootContainer(box, DUE - 600), shutil.which("gosu", path="/usr/sbin")
    first, stuck = (box.job(name, HOLD, allowed=True) for name in ("first", "stuck"))
    second = box.job("second", allowed=True)
    app.write(
        f"{schedule(DUE)} nice noexcuses {first} && noexcuses {second}",
        f"{schedule(DUE)} {gosu} 61098:61098 noexcuses {stuck}",
    )
    start(app)
    app.step(DUE)
    first.started()
    stuck.started()
    app.stop()
    first.release()
    start(app, DUE + 600)
    run = until(lambda: app.notices("is held"))[0].split()[-1]
    app.nx("-x", run)
    until(lambda: second.successes and len(app.host.states()) == 1)
    until(lambda: "uid 61098, has no account; make one" in app.err.read_text())
    tries = app.err.read_text().count("no account")
    until(lambda: app.err.read_text().count("no account") >= tries + 2, "further recoveries")
    assert len(app.host.states()) == 1
