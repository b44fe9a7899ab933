"""--cron: looking after a scheduler, and keeping it apart from cron on the same host."""

import json
import signal
import time

import pytest

from helpers.containers import UID, Container, is_unbroken, successes
from helpers.sandbox import DEADLINE, HOLD, NX, fake_clock, kill, minute_ago, schedule, until

pytestmark = pytest.mark.needs("root", "nsenter", "setpriv")
HOUR, DAY = 3600, 86400


@pytest.fixture
def app(box):
    return Container(box)


@pytest.fixture(params=["user", "root"])
def nx(request, app):
    """Run noexcuses in the live container, as its user or as root."""

    def as_root(*args, **options):
        enter = ("nsenter", f"--target={app.pid}", "--pid", "--mount", "--uts")
        return app.host.run(*enter, NX, *args, **options)

    return app.nx if request.param == "user" else as_root


@pytest.fixture
def failure(app, job):
    """The event of a failed run, in a live container."""
    app.write("@yearly noexcuses true", f"@reboot noexcuses {job}")
    app.start()
    (event,) = app.await_events("failed")
    until(lambda: "waiting" in app.nx("-l", "-v").out)
    return event


def states(result):
    return [row["state"] for row in json.loads(result.out)]


def outside(app, *args, **options):
    """Run noexcuses in a new container with the same volume."""
    return app.host.run(*app.as_its_user(NX, *args), cwd="/", **options)


def test_status_follows_a_run_from_failure_to_success(app, nx, job, failure):
    rows = json.loads(nx("--status", "--json", status=1).out)
    assert [row["state"] for row in rows] == ["failing", "new"]
    job.allow()
    nx(*rows[0]["remedy"].split()[1:])
    until(lambda: not app.host.states())
    assert sorted(states(nx("--status", "--json"))) == ["new", "ok"]


def test_l_and_p_show_the_run(nx, job, failure):
    assert str(job) in nx("-l").out and str(job) in nx("-p").out
    assert [run["id"] for run in json.loads(nx("-l", "-v", "--json").out)] == [failure["id"]]


def test_k_cancels_for_good(app, nx, job, failure):
    nx("-k", "all")
    assert app.await_events("cancelled")[0]["id"] == failure["id"]
    assert nx("-l").out == "" and not app.host.states()


def test_x_tries_now_and_the_output_goes_to_the_log(box, app, nx):
    job = box.job(body='echo "attempt $NOEXCUSES_ATTEMPT $(id -u)"')
    app.write(f"@reboot noexcuses {job}")
    app.start()
    app.await_events("failed")
    job.allow()
    assert nx("-x", "all").out == ""
    app.await_events("succeeded")
    assert app.output() == [f"attempt 1 {UID}", f"attempt 2 {UID}"]


def test_run_gives_a_line_the_schedulers_user_folder_and_environment(app, nx):
    app.write(
        "B=file",
        "@yearly echo plain $A $B $(id -u) $PWD; exit 4",
        "@yearly noexcuses echo guarded $A $B $(id -u) $PWD",
    )
    app.start(env={"A": "own"})
    facts = f"own file {UID} {app.file.parent}\n"
    assert nx("--run", "plain", status=4).out == f"plain {facts}"
    assert nx("--run", "guarded").out == f"guarded {facts}"
    assert "succeeded" in nx("--history", "1h").out and app.output() == []


def test_metrics(nx, failure):
    rows = nx("--metrics").out.splitlines()
    healthy = [row for row in rows if row.startswith("noexcuses_healthy")]
    assert sorted(('"job"' in row, row[-1]) for row in healthy) == [(False, "1"), (True, "0")]


def test_history_and_check(app, nx, failure):
    assert [run["id"] for run in json.loads(nx("--history", "1h", "--json").out)] == [failure["id"]]
    assert f"{app.file} line 1" in nx("--check").out


def test_roots_actions_leave_the_volume_to_its_user(app, nx, failure):
    for action in (["--status"], ["--metrics"], ["-x", "all"], ["-R", "1d"], ["--run", "true"]):
        nx(*action, status=None)
    app.stop()
    assert {path.lstat().st_uid for path in app.host.spool.rglob("*")} == {UID}


def test_a_job_that_is_guarded_by_hand_in_the_container_outlives_it(app, job):
    app.write("@yearly true")
    app.start()
    app.nx(job, status=75)
    app.stop()
    job.allow()
    app.start()
    until(lambda: job.successes)
    assert len(job.starts) == 2


def test_an_action_in_a_line_is_for_its_scheduler(box, app, job):
    gate = box.job("gate", body=HOLD, allowed=True)
    app.write(f"@reboot noexcuses {job}", f"@reboot {gate}; noexcuses -l")
    app.start()
    app.await_events("failed")
    gate.release()
    (row,) = until(app.output)
    assert str(job) in row and "@" not in row


@pytest.mark.slow
def test_m_and_r_beside_a_live_scheduler_find_nothing_to_do(box, app, nx):
    job = box.job(allowed=True)
    app.write(f"@every 1s noexcuses {job}")
    app.start()
    while len(job.successes) < 2:
        assert nx("--unsure", "-M", "1h").out == ""
        nx("--unsure", "-R", "1h")
    until(lambda: is_unbroken(successes(job)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_status_is_unhealthy_when_the_scheduler_is_gone(app, number):
    app.write("@yearly true")
    app.start()
    assert states(outside(app, "--status", "--json")) == []
    app.stop(number)
    assert "not running" in outside(app, "--status", status=1).out
    healthy = [row for row in outside(app, "--metrics").out.splitlines() if "healthy{" in row]
    assert [row[-1] for row in healthy] == ["0"]
    app.start()
    app.nx("--status")


def test_status_is_unhealthy_while_the_file_is_bad(app):
    app.write("@yearly noexcuses true")
    app.start()
    app.write("61 * * * * noexcuses true")
    assert "line 1" in app.nx("--status", status=1).out


def test_a_line_that_is_refused_has_no_row_and_no_runs(app):
    app.write("@yearly noexcuses true")
    app.start()
    app.write("@yearly noexcuses true", "* * * * * noexcuses echo $(date +%F)")
    rows = json.loads(app.nx("--status", "--json", status=1).out)
    assert [row["command"] for row in rows] == [str(app.file), "noexcuses true"]
    assert app.nx("--unsure", "-M", "1h", status=None).out == ""


@pytest.mark.needs("faketime")
def test_m_lists_the_downtime_and_what_r_has_made_up_is_not_repeated(box, app):
    job, due = box.job(allowed=True), minute_ago(30)
    app.write(f"{schedule(due)} noexcuses {job}", f"{schedule(due - 60)} noexcuses echo later")
    app.start(env=fake_clock(f"-{HOUR}"))
    app.stop()
    assert len(outside(app, "-M", "1d").out.splitlines()) == 2
    outside(app, "--match", job, "-R", "1d")
    app.host.settle()
    app.start()
    until(lambda: app.output() == ["later"] and not app.host.states())
    assert successes(job) == [due]


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_status_looks_back_ten_runs_unless_it_is_given_a_period(app):
    def missed(*period):
        rows = json.loads(outside(app, "--json", "--status", *period, status=1).out)
        return sum(row["missed"] for row in rows)

    minute = (time.gmtime().tm_min + 30) % 60  # so that no run is made, or is about to be
    app.write(f"{minute} * * * * noexcuses true")
    app.start(env=fake_clock(f"-{DAY}"))
    app.stop()
    assert missed() == 10 and missed("2d") == 24


def test_with_several_schedulers_cron_file_chooses(box, host):
    files = [box.dir / "first", box.dir / "second"]
    for file in files:
        file.write_text(f"@reboot noexcuses false {file.name}\n")
        host.start(NX, "--cron", file)
    for file in files:
        until(lambda file=file: "failing" in host.nx("--status", "--cron", file, status=None).out)
        (row,) = json.loads(host.nx("--status", "--json", "--cron", file, status=1).out)
        assert row["command"].endswith(file.name)
    assert "--cron" in host.nx("--status", status=None).err
    host.nx("-k", "all", "--cron", files[0])
    (left,) = host.states()
    assert "second" in left.read_text()


@pytest.fixture(params=["alive", "gone"])
def scheduler(request, box, host):
    """A scheduler of root's on an ordinary host, or the record that one has left there."""
    file, log = box.dir / "crontab", box.dir / "log"
    file.write_text("@yearly noexcuses true\n")
    with log.open("w") as sink:
        process = host.start(NX, "--cron", file, stdout=sink, stderr=sink)
    until(lambda: "guarded" in log.read_text())
    if request.param == "gone":
        process.terminate()
        assert process.wait(DEADLINE) == 0
    return log


def test_a_scheduler_does_not_divert_other_wrappers(host, job, scheduler):
    host.nx(job, status=75)
    (state,) = host.states()
    assert state.name.startswith(f"noexcuses.{host.name}.")
    assert host.events() == ["failed"] and "failed" not in scheduler.read_text()


def test_a_scheduler_does_not_divert_x_all(host, job, scheduler):
    host.nx(job, status=75)
    job.allow()
    host.nx("-x", "all")
    until(lambda: job.successes)


@pytest.mark.slow
@pytest.mark.needs("cron", "faketime")
def test_a_scheduler_does_not_divert_crons_own_jobs(box, host, job, scheduler):
    due = minute_ago(0)
    host.crontab(f"* * * * * noexcuses {job}")
    host.cron(due)
    until(lambda: host.events() == ["failed"])
    assert str(job) in host.nx("--status", status=1).out
    assert "@yearly" in host.nx("--status", "--cron", box.dir / "crontab", status=None).out
    job.allow()
    host.nx("-x", "all")
    until(lambda: job.successes)
    assert "failed" not in scheduler.read_text()


def test_a_scheduler_does_not_divert_roots_x_all_from_a_users_run(box, host, job, scheduler):
    host.crontab(f"@yearly noexcuses {job}", user="dba")
    kill(host.fail(job, user="dba"))
    job.allow()
    host.nx("-x", "all")
    until(lambda: job.successes)


def test_a_scheduler_does_not_divert_r_while_cron_is_stopped(box, host, scheduler):
    job, due = box.job(allowed=True), minute_ago(30)
    host.crontab(f"{schedule(due)} noexcuses {job}")
    assert len(host.missed()) == 1
    host.nx("-R", "1h")
    until(lambda: successes(job) == [due])


def test_a_scheduler_does_not_divert_roots_r_from_a_users_crontab(box, host, scheduler):
    job, due = box.job(allowed=True), minute_ago(30)
    host.crontab(f"{schedule(due)} noexcuses {job}", user="dba")
    host.nx("true", user="dba")
    host.nx("-R", "1h")
    until(lambda: successes(job) == [due])


DATED = "[ $(date +\\%Y) != 0 ] && noexcuses"


def test_a_line_whose_condition_uses_a_commands_output_is_healthy(box, app):
    app.write(f"@every 1s {DATED} true")
    app.start()
    app.await_events("succeeded")
    assert states(app.nx("--status", "--json"))[0] in ("ok", "running")
    assert "will be held" in app.nx("--check").err


@pytest.mark.needs("faketime")
@pytest.mark.parametrize("wrapper", [DATED, "noexcuses --once env DAY=$(date +\\%F)"])
def test_a_late_run_of_a_line_whose_meaning_changes_is_held(box, app, wrapper):
    job = box.job(allowed=True)
    app.write(f"{schedule(minute_ago(30))} {wrapper} {job} secret")
    app.start(env=fake_clock(f"-{HOUR}"))
    app.stop()
    for _ in range(2):
        told = len(app.notices("is held"))
        app.start()
        until(lambda told=told: len(app.notices("is held")) > told)
        assert states(app.nx("--status", "--json", status=1)) == ["held"]
        app.stop()
    assert len(app.host.states()) == 1 and not job.starts and not app.notices("secret")


@pytest.mark.needs("faketime")
@pytest.mark.parametrize(("action", "runs"), [("-x", 1), ("-k", 0)])
def test_such_a_run_is_started_or_dropped_on_request(box, app, action, runs):
    job, due = box.job(allowed=True), minute_ago(30)
    app.write(f"{schedule(due)} {DATED} {job}")
    app.start(env=fake_clock(f"-{HOUR}"))
    app.stop()
    app.start()
    (notice,) = until(lambda: app.notices("is held"))
    app.nx(action, notice.split()[-1])
    until(lambda: not app.host.states())
    app.nx("--status")
    assert successes(job) == [due] * runs


@pytest.mark.slow
def test_a_short_restart_holds_no_run_of_such_a_line(box, app):
    job = box.job(body="trap '' TERM", allowed=True)
    app.write(f"@every 1s {DATED} {job}")
    app.start()
    app.catch_up(job)
    app.stop()
    until(lambda: time.time() > successes(job)[-1] + 3)
    app.start()
    app.catch_up(job)
    assert app.notices("is held") == []


def test_the_actions_follow_the_schedulers_configuration_file(box, app, job):
    config = box.dir / "app.conf"
    config.write_text("delay = 7m\n")
    app.write(f"@yearly noexcuses {job}")
    app.start("-C", config)
    app.nx("--run", "job", status=75)
    (run,) = json.loads(app.nx("-l", "--json").out)
    assert (run["delay"], run["config"]) == (420, str(config))
