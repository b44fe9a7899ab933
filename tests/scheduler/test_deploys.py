"""--cron through what real deploys do: new variables, options and zones, stops, and volumes."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from helpers import released
from helpers.containers import UID, Container, instant, is_unbroken, successes
from helpers.sandbox import DEADLINE, HOLD, NX, minute_ago, schedule, until
from helpers.stepping import SteppedContainer

pytestmark = pytest.mark.needs("root", "nsenter", "setpriv", "faketime")
DUE, DAY = minute_ago(30), 86400


@pytest.fixture
def app(box):
    return SteppedContainer(box, DUE - 600)


def start_punctually(app, *rows, **options):
    app.write(*rows)
    app.start(**options)
    app.step(DUE)


def as_root(app, *args, **options):
    """Run noexcuses in the live container, as `docker exec -u 0` would."""
    enter = ("nsenter", f"--target={app.pid}", "--pid", "--mount", "--uts", "--wd")
    return app.host.run(*enter, "env", *map("=".join, app.clock.env.items()), NX, *args, **options)


def states(result):
    return [row["state"] for row in json.loads(result.out)]


class TestTheEnvironment:
    @pytest.fixture
    def job(self, box):
        return box.job(body='echo "$SECRET $FILE $OWN ${GONE-unset}" >>seen')

    def seen(self, job):
        return (job.dir / "seen").read_text().splitlines()

    @pytest.mark.parametrize(
        ("options", "file"), [("", "two"), ("-d 2h", "two"), ("env OTHER=job", "one")]
    )
    def test_a_retry_gets_the_present_one(self, app, job, options, file):
        line = f"{schedule(DUE)} unset GONE; OWN=own noexcuses {{}} {job}"
        start_punctually(app, "FILE=one", line.format(""), env={"SECRET": "hunter2", "GONE": "x"})
        app.await_events("failed")
        app.stop()
        files = (path for path in app.host.spool.rglob("*") if path.is_file())
        assert not any(b"hunter2" in path.read_bytes() for path in files)
        job.allow()
        app.write("FILE=two", line.format(options))
        app.start(env={"SECRET": "new", "GONE": "x", "OWN": "other"})
        until(lambda: job.successes)
        assert self.seen(job) == ["hunter2 one own unset", f"new {file} own unset"]

    def test_a_made_up_run_stores_none_of_it(self, app, job):
        app.write(f"{schedule(DUE)} cd missing && noexcuses {job}")
        app.start()
        app.stop()
        app.clock.set(DUE + 600)
        app.start(env={"SECRET": "hunter2"})
        (state,) = until(app.host.states)
        assert b"hunter2" not in state.read_bytes()

    def test_x_leaves_a_run_alone_while_its_scheduler_is_down(self, app, job):
        start_punctually(app, f"{schedule(DUE)} noexcuses {job}")
        app.await_events("failed")
        app.stop()
        result = app.host.nx("--cron", app.file, "-x", "all", status=1)
        assert "needs its scheduler's variables" in result.err and len(job.starts) == 1


def test_new_options_do_not_make_a_new_line(box, app):
    job = box.job(allowed=True)
    app.write(f"{schedule(DUE)} noexcuses {job}")
    app.start()
    app.stop()
    app.write(f"{schedule(DUE)} noexcuses --timeout 5m {job}")
    app.clock.set(DUE + 600)
    app.start()
    app.settle(DUE)
    assert successes(job) == [DUE] and not app.notices("not made up")


@pytest.mark.parametrize(("days", "made_up"), [(0, []), (1, ["2026-06-02T13:00:00+00:00"])])
def test_a_run_that_only_a_new_zone_owes_is_held(box, days, made_up):
    nine = instant("2026-06-01T09:00:00+00:00")
    app, job = SteppedContainer(box, nine - 60), box.job(allowed=True)
    app.write(f"0 9 * * * noexcuses {job}")
    app.start(env={"TZ": "UTC"})
    app.step(nine)
    app.settle(nine)
    app.stop()
    app.clock.set(nine + days * DAY + 7 * 3600)
    app.start(env={"TZ": "America/New_York"})
    (notice,) = until(lambda: app.notices("is held"))
    until(lambda: len(job.successes) > days and len(app.host.states()) == 1)
    assert "2026-06-01T09:00:00-04:00" in notice and "zone has changed" in notice
    assert successes(job) == [nine, *map(instant, made_up)]


@pytest.mark.parametrize("options", [(), ("-R", "7d")])
def test_the_newest_missed_run_is_made_up_however_old_unless_r_limits_that(box, app, options):
    job = box.job(allowed=True)
    app.write(f"{schedule(DUE)} noexcuses {job}", "0 0 * * * noexcuses true")
    app.start()
    app.stop()
    app.clock.set(DUE + 10 * DAY)
    app.start(*options)
    app.settle(DUE + 9 * DAY)
    assert successes(job) == ([] if options else [DUE])
    assert len(app.notices("too old")) == (2 if options else 1)


@pytest.mark.parametrize("number", [signal.SIGQUIT, signal.SIGWINCH])
def test_other_signals_that_stop_it(app, number):
    app.write("@daily true")
    app.start()
    assert app.stop(number) == 0 and app.notices("stopping")


def test_a_job_can_finish_in_the_grace(box, app):
    plain, guarded = (box.job(name, HOLD, allowed=True) for name in ("plain", "guarded"))
    app.write(f"@reboot {plain}", f"@reboot noexcuses {guarded} && echo done")
    app.start("--grace", "1m")
    plain.started(), guarded.started()
    app.send(signal.SIGTERM)
    until(lambda: app.notices("stopping"))
    plain.release(), guarded.release()
    assert app.process.wait(DEADLINE) == 0
    assert plain.successes and guarded.successes and app.output() == ["done"]


def test_after_the_grace_a_job_gets_term(box, app):
    job = box.job(body=HOLD)
    app.write(f"@reboot noexcuses {job}")
    app.start("--grace", "1s")
    job.started()
    assert app.stop() == 0 and len(app.host.states()) == 1


class GroupContainer(SteppedContainer):
    """Its scheduler is not pid 1, and reaches its volume only through an extra group."""

    def as_its_user(self, *command, env=()):
        user = ("setpriv", f"--reuid={UID}", f"--regid={UID}", "--groups=61500")
        init = ("sh", "-c", '"$@"; exit', "init") if self.has_init else ()
        return (*init, *user, "env", "-i", *map("=".join, dict(env).items()), *command)


@pytest.mark.parametrize("has_init", [False, True])
def test_root_sees_what_the_schedulers_user_sees(box, job, has_init):
    app = GroupContainer(box, DUE - 600)
    app.has_init = has_init
    os.chown(app.host.spool, 0, 61500)
    app.host.spool.chmod(0o2770)
    app.write(f"@reboot noexcuses {job}")
    app.start()
    app.await_events("failed")
    until(lambda: states(as_root(app, "--json", "--status", status=None)) == ["failing"])
    assert states(as_root(app, "--cron", app.file, "--json", "--status", status=1)) == ["failing"]


def test_a_second_scheduler_waits_whatever_its_uid(box, app):
    job = box.job(allowed=True)
    app.write(f"@reboot noexcuses {job}")
    app.start()
    until(lambda: job.successes)
    second = app.host.start(NX, "--cron", app.file)
    assert "waiting for the other scheduler" in second.stderr.readline() and len(job.starts) == 1


def test_with_no_usable_volume_the_health_check_fails(app):
    app.host.spool.chmod(0o755)
    app.write("@reboot noexcuses --lock db true")
    app.start()
    assert app.await_events("failed")[0]["duration"] is None
    assert "no run can be saved" in app.nx("--status", status=1).out


@contextmanager
def forcing(box, host, *options):
    """Put a volume at the spool that forces an owner or a mode."""
    options = (
        "-f",
        "--chmod-ignore",
        "--chown-ignore",
        "--enable-lock-forwarding",
        "--multithreaded",
        *options,
    )
    server = subprocess.Popen(["bindfs", *options, box.folder("volume"), host.spool])
    until(host.spool.is_mount, "bindfs")
    try:
        yield
    finally:
        host.crash()
        subprocess.run(["umount", "--lazy", host.spool], check=True)
        server.kill()


@pytest.mark.needs("bindfs")
@pytest.mark.parametrize("options", [["--perms=a+rwx", "--force-user=0"], ["--perms=a+rwx"]])
def test_a_volume_that_forces_an_owner_or_a_mode_needs_trust(box, app, job, options):
    with forcing(box, app.host, *options):
        app.write(f"{schedule(DUE)} noexcuses --lock db {job}")
        app.start(wait=False)
        assert app.process.wait(DEADLINE) == 1 and app.notices("--trust-spool")
        app.start("--trust-spool")
        app.step(DUE)
        app.await_events("failed")
        until(lambda: states(app.nx("--json", "--status", status=None)) == ["failing"])
        app.stop()
        job.allow()
        app.start("--trust-spool")
        app.settle(DUE)
        assert successes(job) == [DUE] and states(app.nx("--json", "--status")) == ["ok"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("0 4 * * mon,fri-sun job", "low to high"),
        ("0 22-2 * * * job", "low to high"),
        ("0 0 31 2 * job", "never fires"),
        ("@daily noexcuses curl http://h/r?q=a%20b", "write \\%"),
        ("0 0 12 * * 5#2 * noexcuses job", "five time fields"),
        ("0 4 * * * root job", "column for the user"),
    ],
)
def test_a_line_that_would_change_its_meaning_is_an_error(box, row, words):
    app = Container(box)
    app.write(row)
    assert words in app.host.nx("--cron", app.file, "--check", status=1).err
    app.start(wait=False)
    assert app.process.wait(DEADLINE) == 1 and app.notices(words)


def test_lines_that_supercronic_reads_otherwise_get_a_warning(app):
    app.write("0 2 * * * true", "CRON_TZ=UTC", "0 2 */2 * mon true", "0 2 */2 * * true")
    app.start()
    assert [notice[:6] for notice in app.notices("line ")] == ["line 1", "line 3"]


def test_check_says_that_a_login_shell_loses_our_path(app):
    app.write("@daily bash -l -c 'noexcuses true'")
    assert NX in app.host.nx("--cron", app.file, "--check", status=1).err


@pytest.mark.parametrize("is_pipe", [False, True])
def test_an_unfinished_line_of_a_job_spoils_no_object(box, is_pipe):
    app = Container(box)
    app.write("@reboot printf half >&2", "@reboot noexcuses sh -c 'printf half >&2'")
    script = '"$@" 2>&1 | cat >&2' if is_pipe else 'exec "$@"'
    app.launch("/bin/sh", "-c", script, "sh", NX, "--json", "--cron", app.file)
    app.await_events("succeeded", 2)


@pytest.mark.slow
def test_a_volume_of_the_released_scheduler_is_taken_over(box):
    app, old = Container(box), released.program(box, "771ba22")
    tick = box.job("tick", "trap '' TERM", allowed=True)
    failing = box.job("failing", 'echo "$SECRET" >>seen')
    app.write(f"@every 1s noexcuses -d 2h {tick}", f"@reboot noexcuses {failing}")
    app.launch(old, "--json", "--cron", app.file, env={"SECRET": "old"})
    app.await_events("failed")
    app.catch_up(tick)
    app.stop()
    app.write(f"@every 1s noexcuses -d 2h {tick}")
    failing.allow()
    app.start(env={"SECRET": "new"})
    until(lambda: failing.successes)
    app.catch_up(tick)
    app.stop()
    assert is_unbroken(successes(tick)) and (failing.dir / "seen").read_text() == "old\nold\n"


def test_a_pause_outlasts_a_deploy(box, app):
    job = box.job(allowed=True)
    app.write(f"{schedule(DUE)} noexcuses {job}")
    app.start()
    app.nx("--pause")
    app.step(DUE)
    until(lambda: app.notices("the run is queued"))
    app.stop()
    app.start()
    until(lambda: states(app.nx("--json", "--status", status=None)) == ["paused"])
    assert job.starts == []
    app.nx("--resume")
    app.settle(DUE)
    assert successes(job) == [DUE]
