"""The crash sweep: kill the program at each system call, or make the call fail, and restart it."""

import gzip
import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from itertools import dropwhile

import psutil
import pytest

from helpers import stores, sweeps
from helpers.backlogs import slow_retries
from helpers.sandbox import CRASHED, NX, fake_clock, iso, lines, minute_ago, schedule, until
from helpers.sweeps import TRACER, clear

pytestmark = pytest.mark.slow

SCENARIOS = ["success", "retry", "-x", "-k", "-R", "-A"]
# Plain runs lose one process and leave its job alive, or lose the result of one call. The others
# lose the whole machine.
VARIANTS = {"process": "", "machine": "--lock db --latest", "failure": ""}
OPTIONS = {"retry": "-d0", "--once": "--once"}
ACTIONS = {"-x": "-x all", "-k": "-k all", "-R": "-R 1h", "-A": "-A cron1"}
ACCEPTED = ("once", "repeated in the gap", "repeated for its output")
# What can't be helped in the rest of a line.
BY_THE_SHELL, TWICE, NO_UPLOAD = "also uploaded by the shell", "uploaded twice", "not uploaded"
KILLED = "reported as killed"
ACCEPTED += (BY_THE_SHELL, TWICE, NO_UPLOAD, KILLED)


def trace(host, point, variant, line):
    """Run a line up to a point, and give what the tracer has seen. Its stderr goes to a file."""
    with suppress(ChildProcessError):  # the daemons of earlier trials
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    errors = host.box.dir / "errors"
    errors.write_text("")
    with errors.open("a") as stderr:
        process = host.start(*TRACER, point, variant, "sh", "-c", line, stderr=stderr)
    answer = process.stdout.readline()
    process.stdout.close()
    assert process.wait(30) == 0, errors.read_text()
    for survivor in host.processes():  # a new child stops itself for its tracer
        with suppress(psutil.Error):
            survivor.send_signal(signal.SIGCONT)
    return json.loads(answer)


def files(host, pattern):
    """List files in the spool, and in /var/tmp, which stands in for it after a failed call."""
    return [*host.spool.glob(pattern), *host.tmp.glob(pattern)]


def log(host):
    return [line for path in files(host, "*.log") for line in lines(path)]


def has_crashed(host):
    errors = (host.box.dir / "errors").read_text()
    return "Traceback" in errors or any(map(CRASHED.search, log(host)))


class Trial:
    """One scenario, from a clean spool to the end of the run."""

    def __init__(self, box, scenario, variant, program=NX, store=None):
        self.box, self.scenario, self.variant, self.program = box, scenario, variant, program
        self.cron1 = self.host = box.host("cron1")
        if scenario == "-A":
            self.host = box.host("cron2")
        self.job = box.job(body="test -e allowed || { touch allowed; exit 3; }; echo good")
        # One scenario is enough for the calls that the locks can fail in.
        controls = VARIANTS["machine" if (scenario, variant) == ("success", "failure") else variant]
        self.line = f"{program} {controls} {OPTIONS.get(scenario, '')} {self.job} >out"
        self.mirror, self.store = box.folder("mirror"), store
        for host in box.hosts.values():
            host.crontab(f"{schedule(minute_ago(5))} {self.line}")
            host.configure(**{"mirror": self.mirror} if scenario == "-A" else {})
            host.configure(**{"fleet": store.url()} if store else {})

    def prepare(self):
        """Set the scene, and give the command that is to be traced."""
        clear(self.job.dir, self.mirror, self.box.home())
        for host in self.box.hosts.values():
            clear(host.spool, host.tmp)
        if self.store:
            self.store.client.flushdb()
        if self.scenario in ("success", "-R", "--once"):
            self.job.allow()
        elif self.scenario != "retry":
            self.cron1.sh(self.line, status=75)
            if self.scenario != "-k" or self.variant == "machine":
                self.cron1.reboot()
        action = ACTIONS.get(self.scenario)
        return f"{self.program} {action}" if action else self.line

    def crash(self, point):
        result = trace(self.host, point, self.variant, self.prepare())
        if self.variant == "machine":
            self.host.reboot()
        return result

    def points(self, reached):
        """Leave out the store's traffic, which depends on its library."""
        return [point for point, (call, _) in reached.items() if call != "send"]

    def may_sit_out_delay(self):
        return self.store or self.variant == "failure"

    def wait(self):
        """Wait until nothing runs. After a fault a daemon may sit out its delay, so wake it."""
        wake_at = time.monotonic() + 0.5

        def is_quiet():
            nonlocal wake_at
            if not self.host.processes():
                return True
            if time.monotonic() > wake_at and self.may_sit_out_delay():
                self.host.run(self.program, "-x", "all")
                wake_at = time.monotonic() + 0.5
            return False

        until(is_quiet, "all processes to end")

    def restart(self, *args):
        self.host.run(self.program, *args)
        self.wait()

    def is_done_in_store(self):
        return any("state=done" in record for record in self.store.records("noexcuses/").values())

    def verdict(self, excuse=""):
        """Do what an admin does after a crash, and judge the outcome."""
        job = self.job
        if self.variant == "failure":
            self.wait()
            if self.scenario not in ACTIONS and not job.successes:
                return "abandoned"
        if self.scenario == "-A" and list(self.mirror.glob("*.cron1.state.*")):
            self.restart("-A", "cron1")  # it was killed before it had taken the job
        if self.variant != "failure" or self.host.states() or not job.successes:
            self.restart("-x", "all")
        events = [line.rpartition(" event=")[2] for line in log(self.host)]
        cancelled = "cancelled" in events
        if job.starts and not job.successes and not cancelled:
            return "lost"  # -R would hide this, but only for a job that is in a crontab
        if self.store and job.successes and not self.is_done_in_store():
            return "unreported"  # so another host would repeat it
        # To save time, the longer sweeps take a logged success to be enough for -R.
        if "succeeded" not in events or not (self.store or self.variant == "failure"):
            self.restart(*["-H", "cron1"] * (self.scenario == "-A"), "-R", "1h")
        if self.scenario == "-A":
            self.cron1.nx("-x", "all")
            self.cron1.settle()
        if has_crashed(self.host):
            return "crashed"
        if job.overlaps:
            return "overlapped"
        if self.host.states() or len(job.successes) < (not cancelled):
            return "lost"
        if len(job.successes) > (not cancelled):
            return f"repeated {excuse}" if excuse and len(job.successes) == 2 else "repeated"
        return "once" if cancelled or self.has_output() else "lost its output"

    def has_output(self):
        """Output that can't be put in its place is kept."""
        places = [self.box.home() / "out"]
        if self.scenario == "-A" or self.variant == "failure":
            places += files(self.host, "*.output.*")
        return ["good"] in map(lines, places)


def check(trial, record_property):
    """Sweep a scenario, and give its calls, with their files."""
    calls = sweeps.check(trial, ACCEPTED, record_property)
    expected = {"pwrite", "fsync", "openat" if trial.variant == "failure" else "exit"}
    expected |= set() if trial.scenario in ("joining", "line at once") else {"fork"}
    assert expected <= {call for call, _ in calls}
    return calls


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_crash_loses_or_overlaps_a_run(box, scenario, variant, record_property):
    check(Trial(box, scenario, variant), record_property)


class LineTrial(Trial):
    """`noexcuses job | gzip > f && upload`, whose job succeeds at a retry, or at once."""

    def __init__(self, box, scenario, variant):
        super().__init__(box, scenario, variant)
        upload = box.script("upload", 'echo "$(gzip -dc <f)" >>uploads')
        self.line = f"{NX} {VARIANTS[variant]} -d0 {self.job} | gzip > f && {upload}"
        self.host.crontab(f"{schedule(minute_ago(5))} {self.line}")

    def prepare(self):
        clear(self.job.dir, self.box.home(), self.box.mailbox, self.host.spool, self.host.tmp)
        private = self.host.spool / ".noexcuses.cron1.root"
        private.mkdir(0o700)
        (private / "indexed").touch()  # else a race with the sweep decides which calls are made
        if self.scenario == "line at once":
            self.job.allow()
        return self.line

    def points(self, reached):
        """Leave out what others have: keep the wrapper's leaving, and all from a success on."""

        def points_from(call, name):
            def is_earlier(point):
                return reached[point][0] != call or name not in reached[point][1]

            return list(dropwhile(is_earlier, reached))

        if self.scenario == "line at once":
            return points_from("exec", str(self.job))
        leaving = [point for point in points_from("write", ".log") if point.startswith("1.1:")]
        ending = points_from("fsync", ".output.")
        return ending if self.variant == "machine" else list(dict.fromkeys(leaving + ending))

    def crash(self, point):
        result = super().crash(point)
        self.wait()  # for the line's shell, which may be going on
        self.is_wrapper_hit = point in result["reached"] and point.startswith("1.1:")
        call, _ = result["reached"].get(point, ("", ""))
        self.is_start_killed = self.variant == "process" and call in ("setsid", "exec")
        self.had_succeeded = bool(self.job.successes)
        return result

    def has_output(self):
        return True  # verdict() looks for it

    def verdict(self, excuse=""):
        verdict = super().verdict(excuse)
        if verdict not in ACCEPTED:
            return verdict
        uploads = lines(self.box.home() / "uploads")
        if not uploads and self.is_start_killed and "gzip > f" in "".join(self.box.mails()):
            return KILLED
        if not uploads:
            is_left_to_shell = self.scenario == "line at once" and self.had_succeeded
            return NO_UPLOAD if is_left_to_shell and verdict == "once" else "lost its rest"
        if (
            uploads[-1] != "good"
            or gzip.decompress((self.box.home() / "f").read_bytes()) != b"good\n"
        ):
            return f"left a bad file, and uploaded {uploads}"
        if uploads == ["good"]:
            return verdict
        if uploads == ["", "good"] and self.is_wrapper_hit and self.variant == "process":
            return BY_THE_SHELL
        if uploads == ["good", "good"] and excuse == "in the gap" and verdict == "once":
            return TWICE
        return f"uploaded {uploads}"


@pytest.mark.parametrize(
    ("scenario", "variant"),
    [*(("line", variant) for variant in VARIANTS), ("line at once", "machine")],
)
def test_no_crash_loses_the_rest_of_a_retrys_line(box, scenario, variant, record_property):
    check(LineTrial(box, scenario, variant), record_property)


class BacklogTrial:
    """One scenario among many runs of a job. Each run has a name, and fails once.

    The earlier runs are made once, and each trial begins with a copy of their spool.
    """

    def __init__(self, box, scenario, variant):
        self.box, self.scenario, self.variant = box, scenario, variant
        self.host, self.records = box.host("cron1"), box.folder("records")
        self.job = box.script(
            "job",
            f"""cd {self.records}; exec 9>>lock.$RUN; flock -n 9 || echo $RUN >>overlaps
echo $RUN >>starts
test -e allowed -o -e failed.$RUN || {{ : >failed.$RUN; exit 3; }}
echo $RUN >>successes""",
        )
        self.earlier = list("abcde")
        for name in self.earlier:
            self.fail(name)
        if scenario == "draining":
            unqueued, self.earlier = self.host.jobs(), list("fg")
            for name in self.earlier:
                self.fail(name)
            for run in unqueued:
                self.host.nx("-k", run["id"])
        self.host.reboot()
        self.copy = shutil.copytree(self.host.spool, box.dir / "copy")

    def fail(self, name):
        with slow_retries(self.host):
            self.host.nx("-d0", self.job, env={"RUN": name}, status=75)

    def crash(self, point):
        host = self.host
        host.crash()
        clear(self.records, host.spool, host.tmp)
        shutil.copytree(self.copy, host.spool, dirs_exist_ok=True)
        host.put_off_sweep()  # none may come to the rescue
        line = f"RUN=new noexcuses -d0 {self.job}"
        if self.scenario == "draining":
            (self.records / "allowed").touch()
            line = "noexcuses -x all"
        elif self.scenario == "joining":
            self.fail("f")
        self.daemons, self.entries = set(host.processes()), len(log(host))
        result = trace(host, point, self.variant, line)
        if self.variant == "machine":
            host.reboot()
        return result

    def points(self, reached):
        """Leave out a new run's first attempt, up to its entry in the log: others have that."""
        if self.scenario == "draining":
            return list(reached)
        return list(dropwhile(lambda point: not reached[point][1].endswith(".log"), reached))

    def verdict(self, excuse=""):
        """Let the survivors finish, run -x all just once, and judge the outcome."""
        host = self.host

        def is_at_rest():
            # A fault can fail the attempt of an earlier run, whose daemon then waits for an hour.
            has_failed = any(line.endswith("=failed") for line in log(host)[self.entries :])
            is_waiting = self.scenario == "draining" and has_failed
            return is_waiting or set(host.processes()) <= self.daemons

        try:
            until(is_at_rest, "the survivors", timeout=20)
            (self.records / "allowed").touch()
            host.nx("-x", "all")
            until(lambda: not host.processes(), "the runs to end", timeout=20)
        except AssertionError as error:
            return f"stuck: {error}"
        owed = {*self.earlier, *lines(self.records / "starts")}
        successes = lines(self.records / "successes")
        if has_crashed(host):
            return "crashed"
        if lines(self.records / "overlaps"):
            return "overlapped"
        if host.states() or set(successes) != owed:
            return "lost"
        if len(successes) == len(owed) + 1 and excuse:
            return f"repeated {excuse}"
        return "once" if len(successes) == len(owed) else "repeated"


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("scenario", ["founding", "joining", "draining"])
def test_no_crash_loses_or_overlaps_a_queued_run(box, scenario, variant, record_property):
    """A run is the first to be queued; or is left to a backlog's daemon; or -x all starts that."""
    calls = check(BacklogTrial(box, scenario, variant), record_property)
    assert any(call == "flock" and "/queue." in path for call, path in calls)


class PauseTrial(Trial):
    """A run comes due in a pause, which then ends; or one begins or ends around a stopped run."""

    def __init__(self, box, scenario, variant):
        super().__init__(box, scenario, variant)
        pause = self.host.spool / ".noexcuses-pause.0"
        check = f"test ! -e {pause} || echo in a pause >>overlaps"
        body = f"{check}; test -e allowed || {{ touch allowed; exit 3; }}; echo good"
        self.job = box.job(body=body)

    def prepare(self):
        host = self.host
        host.crash()
        clear(self.job.dir, self.box.home(), host.spool, host.tmp)
        if self.scenario != "--pause":
            self.job.allow()
            host.nx("--pause")
        if self.scenario == "paused":
            return f"{self.line}; {NX} --resume"
        host.sh(self.line, status=75)
        host.reboot()
        return f"{NX} {self.scenario}"

    def may_sit_out_delay(self):
        return True  # the kill may have hit the attempt of a daemon

    def verdict(self, excuse=""):
        self.restart("--resume")
        self.restart("-x", "all")
        return super().verdict(excuse)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("scenario", ["--pause", "paused", "--resume"])
@pytest.mark.crossed
def test_no_crash_loses_a_paused_run(box, scenario, variant, record_property):
    sweeps.check(PauseTrial(box, scenario, variant), ACCEPTED, record_property)


@pytest.fixture
def redis(servers, tmp_path):
    server = stores.Redis(tmp_path, servers)
    yield server
    server.stop()


@pytest.mark.needs("redis-server", "openssl")
@pytest.mark.parametrize("variant", ["process", "failure"])
def test_no_crash_loses_or_overlaps_a_fleet_run(redis, box, variant, record_property):
    check(Trial(box, "--once", variant, store=redis), record_property)


def test_no_failed_call_lets_a_run_past_a_held_lock(box, host):
    holder, job = box.job("holder", "exec sleep 600"), box.job(allowed=True)
    wrapper = host.start(NX, "--lock", "db", holder)
    holder.started()
    until(lambda: len(psutil.Process(wrapper.pid).children()) == 2, "its child for stderr")
    holding = set(host.processes())
    line = f"noexcuses -d0 --lock db --skip-if-busy {job}"
    trace(host, "none", "failure", line)
    faults = []
    for point, call in trace(host, "none", "failure", line)["reached"].items():
        trace(host, point, "failure", line)
        until(lambda: set(host.processes()) <= holding, "the wrapper to end")
        if job.starts or has_crashed(host):
            faults.append((point, call, "it ran" if job.starts else "crashed"))
        (job.dir / "starts").unlink(missing_ok=True)
    assert faults == []


@pytest.mark.needs("faketime")
@pytest.mark.parametrize("ran_before", [False, True])
@pytest.mark.parametrize("mindelay", ["0", "1h"])
@pytest.mark.sampled
def test_a_launch_that_cannot_fork_stays_owed_and_is_tried_again(box, host, ran_before, mindelay):
    job, minute = box.job(), minute_ago(5)
    host.crontab(f"{schedule(minute)} noexcuses {job}")
    host.configure(mindelay=mindelay)

    def recover(point):
        host.settle()
        clear(host.spool, job.dir)
        job.allow()
        if ran_before:
            host.nx(job, env=fake_clock("-1d"))
        return trace(host, point, "failure", "noexcuses -R 1h")["reached"]

    recover("none")
    points = recover("none")
    shell = next(point for point, call in points.items() if call == ["exec", "/bin/sh"])
    daemon = shell.rpartition(".")[0]
    forks = (point for point, (call, _) in points.items() if call == "fork")
    launch = next(point for point in forks if point.startswith(f"{daemon}:"))
    assert recover(launch)[launch][0] == "fork"
    if mindelay == "1h":
        until(lambda: "cannot start" in host.nx("-l", "-v").out, "the claim to list its failure")
        assert [claim["scheduled"] for claim in host.jobs()] == [iso(minute)]
        assert host.events() == ["succeeded"] * ran_before
        host.nx("-x", "all")
    host.settle()
    assert host.events() == ["succeeded"] * (ran_before + 1)
    assert job.successes[-1].startswith(iso(minute)) and host.unaccounted() == []


def test_the_sweep_catches_a_program_that_saves_its_state_after_the_first_attempt(box):
    program = box.folder("mutant") / "noexcuses"
    trial = Trial(box, "retry", "machine", program)
    program.write_text(
        f"""#!{sys.executable}
import errno, os, sys
from noexcuses import main

def refuse_early_state(event, args):
    names_state = event in ("os.rename", "os.link") and ".state." in os.fsdecode(args[1])
    if names_state and is_wrapper and not os.path.exists("{trial.job.dir}/starts"):
        raise OSError(errno.EAGAIN, "not yet")

is_wrapper = sys.argv[-1] == "{trial.job}"
sys.addaudithook(refuse_early_state)
main()
"""
    )
    program.chmod(0o755)
    points = sweeps.choose(trial, sweeps.rehearse(trial))
    assert any(verdict == "lost" for _, verdict in sweeps.hit_each(trial, points))
