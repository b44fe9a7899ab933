"""-R starts a run on proof that cron owed it and that it didn't run, and on nothing less."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from helpers.nights import (
    DAY,
    HOUR,
    assert_nothing_missed,
    clock_at,
    daily,
    last_nights,
    minutes_of,
    recover,
    run_at,
)
from helpers.pausing import OPEN, Stepped
from helpers.sandbox import HOLD, NX, REPO, fake_clock, iso, kill, lines, minute_ago, stamp, until

pytestmark = pytest.mark.needs("faketime")
UNSURE = "can't tell whether"


@pytest.fixture
def host(host):
    host.use_system_crontabs()
    return host


@pytest.fixture
def job(box):
    return box.job(allowed=True)


@pytest.fixture
def nights():
    return last_nights()


@pytest.fixture
def row(host, job, nights):
    """A daily line that has run each night but the last, when its host was down."""
    row = f"{daily(nights[0])} noexcuses {job}"
    host.crontab(row)
    run_at(host, f"noexcuses {job}", *nights[1:3])
    host.reboot()
    return row


def assert_recovers(host, job, instants, *options, period="1d"):
    """Check that -M prints just these runs, and that -R starts each once, with no warning."""
    before = len(job.starts)
    result = host.nx(*options, "-M", period)
    assert [line[:19] for line in result.out.splitlines()] == list(map(stamp, instants)), result.err
    assert result.err + recover(host, *options, period=period) == ""
    assert minutes_of(job)[before:] == list(map(iso, instants))
    assert_nothing_missed(host, *options, period=period)


def assert_starts_nothing(host, job, period="1d"):
    """Check that -M prints nothing and that -R starts nothing, and give the warnings."""
    before = job.starts
    assert host.missed(period) == []
    warnings = recover(host, period=period)
    assert job.starts == before
    return warnings


class TestMissed:
    def test_an_outage(self, host, job, nights, row):
        assert_recovers(host, job, [nights[0]])

    @pytest.mark.slow
    def test_an_outage_of_several_nights(self, host, job, nights):
        host.crontab(f"{daily(nights[0])} noexcuses {job}")
        run_at(host, f"noexcuses {job}", nights[3])
        host.reboot()
        assert_recovers(host, job, nights[2::-1], period="3d")

    def test_cron_was_down_while_the_host_was_up(self, host, job, nights):
        host.crontab(f"{daily(nights[0])} noexcuses {job}")
        run_at(host, f"noexcuses {job}", nights[1])
        host.nx("true")
        assert_recovers(host, job, [nights[0]])

    def test_a_start_that_the_log_has_rounded_up_is_no_change_of_zone(self, host, job, nights, row):
        def round_up(found):
            return f" started={int(found[1]) + 1}.000"

        log = host.log_path()
        log.write_text(re.sub(r" started=(\d+)\.\d+", round_up, log.read_text()))
        assert_recovers(host, job, [nights[0]])

    def test_the_crontab_is_rewritten_at_boot(self, host, job, nights, row):
        host.nx("true")
        host.crontab("# Managed by a configuration tool", "MAILTO=ops", row, age=0)
        assert_recovers(host, job, [nights[0]])

    @pytest.mark.slow
    def test_a_standby_has_just_been_given_the_crontab(self, box, host, job, nights):
        standby, mirror = box.host("cron2"), box.folder("mirror", 0o1777)
        standby.use_system_crontabs()
        for each in (host, standby):
            each.configure(mirror=mirror)
        row = f"{daily(nights[0])} noexcuses {job}"
        host.crontab(row)
        run_at(host, f"noexcuses {job}", *nights[1:3])
        host.crash()

        standby.crontab(row, age=0)
        standby.sh("noexcuses -A cron1; noexcuses -x all")
        assert_recovers(standby, job, [nights[0]], "-H", "cron1")
        assert job.successes[-1].split()[1] == "cron2"

        host.reboot()
        host.sh("noexcuses -f; noexcuses -x all")
        assert assert_starts_nothing(host, job) == ""

    def test_the_first_night_of_a_new_line_falls_into_an_outage(self, host, job, nights):
        run_at(host, "noexcuses true", nights[1])
        host.crontab(f"{daily(nights[0])} noexcuses {job}", age=12 * HOUR)
        host.reboot()
        assert_recovers(host, job, [nights[0]])


class TestFailedBeforeTheWrapper:
    @pytest.fixture
    def row(self, box, host, job, nights):
        """A daily line whose folder was away last night, and is back."""
        folder = box.folder("nas")
        command = f"cd {folder} && noexcuses {job}"
        row = f"{daily(nights[0])} {command}"
        host.crontab(row)
        run_at(host, command, *nights[1:3])
        folder.rmdir()
        run_at(host, command, nights[0], status=2)
        folder.mkdir()
        return row

    def test_it_is_missed(self, host, job, nights, row):
        run_at(host, "noexcuses true", nights[0] + HOUR)
        host.reboot()
        assert_recovers(host, job, [nights[0]])

    def test_it_is_unsure_after_an_edit(self, host, job, nights, row):
        run_at(host, "noexcuses true", nights[0] + HOUR)
        host.crontab("# A comment", row, age=0)
        host.reboot()
        assert "crontab has changed" in assert_starts_nothing(host, job)

    @pytest.mark.needs("unshare")
    def test_it_is_unsure_if_only_the_time_of_the_boot_shows_that_the_edit_came_first(
        self, host, row
    ):
        host.crontab("# A comment", row, age=60)
        host.reboot()
        result = host.run("unshare", "--pid", "--fork", "--mount-proc", NX, "-M", "1d")
        assert result.out == "" and "crontab has changed" in result.err


@pytest.mark.slow
@pytest.mark.needs("root", "cron")
class TestUnderCron:
    """Cron runs the lines, and after the reboot it runs the README's @reboot line."""

    def run_night(self, host, job, instant, command):
        """Let cron run a daily line, with a clock that its job shares."""
        count = len(job.starts)
        clock = map("=".join, clock_at(instant).items())
        host.crontab(*clock, f"{daily(instant)} {command}")
        cron = host.cron(instant)
        until(lambda: job.starts[count:] and not psutil.Process(cron.pid).children(), "the job")
        kill(cron.pid)
        host.settle()

    def boot(self, host, row, age):
        """Install a line and the README's, reboot, and give what the latter has printed."""
        home = host.box.home()
        (at_boot,) = re.findall(r"(?m)^@reboot (.*)", (REPO / "README.md").read_text())
        program = Path(at_boot.split()[0].replace("$HOME", str(home)))
        program.parent.mkdir(parents=True)
        program.symlink_to(NX)
        host.crontab(row, f"@reboot exec >printed 2>&1; {at_boot}; echo $? >status", age=age)
        host.reboot()
        cron = host.cron(minute_ago(0) // HOUR * HOUR + 310)  # when no line is due
        assert until(lambda: lines(home / "status"), "the @reboot line") == ["0"]
        kill(cron.pid)
        host.settle()
        return (home / "printed").read_text()

    def test_an_outage_is_made_up(self, host, job, nights):
        self.run_night(host, job, nights[1], f"noexcuses {job}")
        assert self.boot(host, f"{daily(nights[0])} noexcuses {job}", age=9 * DAY) == ""
        assert minutes_of(job) == [iso(nights[1]), iso(nights[0])]

    def test_the_word_is_put_in_front_of_a_line_that_has_run(self, host, job, nights):
        run_at(host, "noexcuses true", nights[1])
        self.run_night(host, job, nights[0], job)
        assert self.boot(host, f"{daily(nights[0])} noexcuses {job}", age=0) == ""
        assert len(job.starts) == 1

    def test_a_crontab_is_installed_for_the_first_time(self, host, job, nights):
        hours = ",".join(str(time.gmtime(nights[0] - n * HOUR).tm_hour) for n in range(6))
        assert self.boot(host, f"0 {hours} * * * noexcuses {job}", age=0) == ""
        assert job.starts == [] and len(host.unaccounted("1d")) == 6

    @pytest.mark.parametrize("fields", ["1 {hour} * * *", "*/30 * * * *"])
    def test_the_time_of_a_line_that_has_run_is_moved(self, host, job, nights, fields):
        self.run_night(host, job, nights[0], f"noexcuses {job}")
        fields = fields.format(hour=time.gmtime(nights[0]).tm_hour)
        edited = iso(time.time())
        assert UNSURE in self.boot(host, f"{fields} noexcuses {job}", age=0)
        assert [minute for minute in minutes_of(job) if minute < edited] == [iso(nights[0])]

    def test_what_cron_makes_up_after_a_step_of_the_clock_runs_once(self, box, host, job):
        due, clock = minute_ago(30), box.dir / "clock"
        host.crontab(f"{daily(due)} noexcuses {job}")
        run_at(host, f"noexcuses {job}", due - DAY)
        host.reboot()
        clock.write_text(clock_at(minute_ago(60))["FAKETIME"])
        env = fake_clock("") | {"FAKETIME_TIMESTAMP_FILE": clock, "FAKETIME_NO_CACHE": "1"}
        words = [f"{name}={value}" for name, value in env.items() if value]
        (host.var / "run").rmdir()
        (host.var / "run").symlink_to("/run")  # as on a real system
        script = 'mount -t tmpfs none /run; exec env "$@" /usr/sbin/cron -f'
        cron = host.start("sh", "-c", script, "sh", *words, stderr=subprocess.DEVNULL)
        until(lambda: "nanosleep" in Path(f"/proc/{cron.pid}/wchan").read_text(), "cron's sleep")

        clock.write_text("+0")
        os.utime(f"/proc/{cron.pid}/root/run/crond.pid", (time.time() - HOUR,) * 2)
        result = host.nx("-v", "-R", "1h")
        assert result.out + result.err == ""
        cron.send_signal(signal.SIGHUP)  # ends its sleep
        until(lambda: len(job.successes) == 2, "cron to make the run up")
        kill(cron.pid)
        host.settle()
        assert assert_starts_nothing(host, job, "1h") == "" and len(job.starts) == 2


class TestNoProof:
    @pytest.mark.parametrize("loss", ["deleted", "moved away", "wiped"])
    def test_the_log_is_lost(self, box, host, job, nights, loss):
        host.crontab(f"{daily(nights[0])} noexcuses {job}")
        run_at(host, f"noexcuses {job}", nights[1])
        host.log_path().rename(f"{host.log_path()}.1")  # so the line is known to have run before
        run_at(host, f"noexcuses {job}", nights[0])
        if loss == "deleted":
            host.log_path().unlink()
        elif loss == "moved away":
            host.log_path().rename(box.dir / "archive")
            host.nx("true")
        else:
            shutil.rmtree(host.spool)
            host.spool.mkdir()
            host.spool.chmod(0o1777)
        host.reboot()
        warning = assert_starts_nothing(host, job)
        assert UNSURE in warning and " log " in warning

    def test_the_host_is_renamed(self, host, job, nights, row):
        run_at(host, f"noexcuses {job}", nights[0])
        host.reboot()
        host.name = "cron9"
        assert UNSURE in assert_starts_nothing(host, job)

    @pytest.mark.needs("root")
    def test_the_user_is_renamed(self, host, job, nights):
        crontab = host.crontab(f"{daily(nights[0])} noexcuses {job}", user="dba")
        run_at(host, f"noexcuses {job}", *nights[:2], user="dba")
        for path in (Path("/etc/passwd"), Path("/etc/shadow")):
            path.write_text(path.read_text().replace("\ndba:", "\noracle:"))
        crontab.rename(crontab.with_name("oracle"))
        host.reboot()
        assert UNSURE in assert_starts_nothing(host, job)

    @pytest.mark.slow
    @pytest.mark.needs("unshare")
    def test_the_line_logs_where_we_cannot_see(self, host, job, nights):
        private = f"mount -t tmpfs none /var/noexcuses; noexcuses {job}"
        command = f"unshare --mount sh -c '{private}'"
        host.crontab(f"{daily(nights[0])} noexcuses {job}")
        for night in nights[1::-1]:
            run_at(host, command, night)
            run_at(host, "noexcuses true", night + HOUR)
        host.reboot()
        for _ in range(2):
            assert "the host was up" in assert_starts_nothing(host, job)
        assert len(job.successes) == 2


@pytest.mark.slow
class TestTheyRan:
    @pytest.fixture
    def hours(self, host, job):
        """The last four runs of an hourly line, oldest first."""
        newest = minute_ago(20)
        host.crontab(f"{time.gmtime(newest).tm_min} * * * * noexcuses {job}")
        return [newest - n * HOUR for n in (3, 2, 1, 0)]

    @pytest.mark.parametrize("zone", ["Europe/Moscow", "Asia/Tokyo"])
    def test_the_zone_has_moved_east(self, box, host, job, nights, zone):
        runs = [nights[0] - HOUR, nights[0]]  # in the new zone, both were due before either ran
        hours = ",".join(str(time.gmtime(instant).tm_hour) for instant in runs)
        host.crontab(f"0 {hours} * * * noexcuses {job}")
        run_at(host, f"noexcuses {job}", nights[1], *runs)
        box.set_zone(zone)
        host.reboot()
        assert "the time zone has changed" in assert_starts_nothing(host, job)

    @pytest.mark.parametrize("clock", ["1970", "a year ahead"])
    def test_the_clock_was_wrong_for_some_hours(self, host, job, hours, clock):
        error = DAY - hours[0] // DAY * DAY if clock == "1970" else 365 * DAY
        for instant in (hours[0], hours[1] + error, hours[2] + error, hours[3]):
            run_at(host, f"noexcuses {job}", instant)
        host.reboot()
        assert "the clock was wrong" in assert_starts_nothing(host, job, "4h")

    def test_two_runs_have_one_id(self, host, job, hours):
        run_at(host, f"noexcuses {job}", *hours)
        log = host.log_path().read_text()
        ids = re.findall(r" id=(\w+)", log)
        host.log_path().write_text(log.replace(f" id={ids[2]}", f" id={ids[1]}"))
        host.reboot()
        assert assert_starts_nothing(host, job, "4h") == ""
        history = host.nx("--history", "4h").out
        assert history.count(ids[1]) == 2 and "4 runs: 4 succeeded" in history


@pytest.mark.slow
@pytest.mark.needs("root", "chage")
@pytest.mark.parametrize(("fault", "word"), [("account", "expired"), ("mode", "600")])
def test_what_cron_refuses_to_run_is_not_owed(host, job, nights, fault, word):
    crontab = host.crontab(f"{daily(nights[0])} noexcuses {job}", user="dba")
    run_at(host, f"noexcuses {job}", nights[1], user="dba")
    host.reboot()
    assert len(host.missed("1d")) == 1
    if fault == "account":
        host.run("chage", "--expiredate", nights[0] // DAY, "dba")
    else:
        crontab.chmod(0o644)
    assert UNSURE not in assert_starts_nothing(host, job)
    assert host.missed("1d", "--unsure") == []
    result = host.nx("--check", status=1)
    assert word in result.out + result.err


class TestLaunches:
    @pytest.mark.slow
    @pytest.mark.needs("root", "prlimit")
    def test_one_that_cannot_fork_is_tried_again(self, box, host, nights):
        job = box.job(body=HOLD, allowed=True)
        host.crontab(f"{daily(nights[0])} noexcuses {job}", user="dba")
        job.release()
        run_at(host, f"noexcuses {job}", nights[2], user="dba")
        (job.dir / "released").unlink()
        host.reboot()
        host.nx("-R", "2d")
        job.started(2)
        (pid,) = re.findall(r"pid (\d+):", host.nx("-l").out)
        usual, _ = psutil.Process().rlimit(psutil.RLIMIT_NPROC)
        host.run("prlimit", f"--pid={pid}", "--nproc=0:", user="dba")
        job.release()
        until(lambda: "cannot start" in host.nx("-l").out, "the fork to fail")
        assert len(job.starts) == 2 and "recovered" not in host.events("dba")
        host.run("prlimit", f"--pid={pid}", f"--nproc={usual}:", user="dba")
        host.settle()
        assert minutes_of(job) == list(map(iso, nights[2::-1]))

    @pytest.mark.slow
    @pytest.mark.parametrize("command", ["noexcuses {job} &", "(gate; noexcuses {job}) &"])
    def test_two_recoveries_start_a_background_line_once(self, box, host, job, nights, command):
        gate = box.job("gate", body=HOLD, allowed=True)
        host.crontab(f"{daily(nights[0])} {command.format(job=job)}")
        run_at(host, f"noexcuses {job}", nights[1])
        host.reboot()
        for process in [host.start(NX, "-R", "1d") for _ in range(2)]:
            assert process.wait(30) == 0
        until(lambda: gate.starts or job.starts[1:], "the line to start")
        host.nx("-R", "1d")
        gate.release()
        host.settle()
        assert minutes_of(job) == [iso(nights[1]), iso(nights[0])]

    @pytest.mark.slow
    @pytest.mark.needs("strace")
    def test_a_background_line_reaches_its_wrapper_while_a_second_recovery_reads(
        self, box, host, nights
    ):
        gate, job = (box.job(name, body=HOLD, allowed=True) for name in ("gate", "job"))
        host.crontab(f"{daily(nights[0])} (gate; noexcuses {job}) &")
        job.release()
        run_at(host, f"noexcuses {job}", nights[1])
        (job.dir / "released").unlink()
        host.reboot()
        host.nx("-R", "1d")
        gate.started()
        (claim,) = host.states()
        second = Stepped(host, [OPEN], NX, "-v", "-R", "1d")
        second.run_to(re.escape(claim.name))
        gate.release()
        until(lambda: job.starts[1:] and not claim.exists(), "the wrapper to take over")
        assert second.finish() == ("", "")
        job.release()
        host.settle()
        assert minutes_of(job) == [iso(nights[1]), iso(nights[0])]


def test_the_lost_end_of_a_log_stays_unsure_after_the_next_job(host, job, nights):
    host.crontab(f"{daily(nights[0])} noexcuses {job}")
    run_at(host, f"noexcuses {job}", *nights[:2])
    host.log_path().write_text(lines(host.log_path())[0] + "\n")
    host.nx("true")
    assert "log is lost" in assert_starts_nothing(host, job)


def test_a_standby_recovers_a_line_behind_env_i_once_and_leaves_the_rest(box, host, job, nights):
    standby, mirror = box.host("cron2"), box.folder("mirror", 0o1777)
    standby.use_system_crontabs()
    for each in (host, standby):
        each.configure(mirror=mirror)
        each.crontab(f"{daily(nights[0])} env -i {NX} {job}")
    run_at(host, f"noexcuses {job}", nights[2])
    host.reboot()
    for _ in range(2):
        assert recover(standby, "-H", "cron1") == ""
    assert len(job.starts) == 2
    standby.nx("-H", "cron1", "true")
    assert [row[:19] for row in host.missed("2d")] == [stamp(nights[1])]


def test_a_log_with_only_a_run_from_the_future_leaves_a_run_unsure(host, job, nights):
    host.crontab(f"{daily(nights[0])} noexcuses {job}")
    run_at(host, f"noexcuses {job}", nights[0] + 3 * DAY)
    assert UNSURE in assert_starts_nothing(host, job)


@pytest.mark.needs("root")
def test_cancelling_a_recovery_cancels_its_run_of_another_user(box, host, nights):
    job = box.job("slow", HOLD)
    host.crontab(f"{daily(nights[0])} noexcuses -U dba {job}")
    host.nx("--unsure", "-R", "1d")
    job.started()
    host.nx("-k", next(run["id"] for run in host.jobs() if run["user"] == "root"))
    host.settle()
    assert host.events("dba")[-1] == "cancelled"
