"""The crash sweep: kill the program at every state-changing system call, and restart it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from sandbox import NX, REPO, lines, minute_ago, schedule

SCENARIOS = ["success", "retry", "-x", "-k", "-R", "-A"]
# Plain runs lose one process and leave its job alive. The others lose the whole machine.
VARIANTS = {"process": "", "machine": "--lock db --latest"}


class Trial:
    """One scenario, from a clean spool to the end of the run."""

    def __init__(self, box, scenario, variant, program):
        self.box, self.scenario, self.variant, self.program = box, scenario, variant, program
        self.cron1 = self.host = box.host("cron1")
        if scenario == "-A":
            self.host = box.host("cron2")
        self.job = box.job(body="test -e allowed || { touch allowed; exit 3; }; echo good")
        self.line = f"{program} {VARIANTS[variant]} {'-d0' * (scenario == 'retry')} {self.job} >out"
        self.mirror = box.folder("mirror")
        for host in box.hosts.values():
            host.crontab(f"{schedule(minute_ago(5))} {self.line}")
            host.configure(**{"mirror": self.mirror} if scenario == "-A" else {})

    def prepare(self):
        """Set the scene, and give the command that is to be killed."""
        for folder in (
            self.job.dir,
            self.mirror,
            self.box.home(),
            self.host.spool,
            self.cron1.spool,
        ):
            for path in folder.iterdir():
                path.unlink()
        if self.scenario in ("success", "-R"):
            self.job.allow()
        elif self.scenario != "retry":
            self.cron1.sh(self.line, status=75)
            if (self.scenario, self.variant) != ("-k", "process"):
                self.cron1.reboot()
        admin = {"-x": "-x all", "-k": "-k all", "-R": "-R 1h", "-A": "-A cron1"}.get(self.scenario)
        return f"{self.program} {admin}" if admin else self.line

    def crash(self, point):
        with suppress(ChildProcessError):  # the daemons of earlier trials
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        tracer = (sys.executable, "-S", REPO / "tests/tracer.py", point, self.variant)
        process = self.host.start(*tracer, "sh", "-c", self.prepare(), stderr=subprocess.DEVNULL)
        result = json.loads(process.stdout.readline())
        process.stdout.close()
        process.wait(30)
        for survivor in self.host.processes():  # a new child stops itself for its tracer
            with suppress(psutil.Error):
                survivor.send_signal(signal.SIGCONT)
        if self.variant == "machine":
            self.host.reboot()
        return result

    def restart(self, *args):
        self.host.run(self.program, *args)
        self.host.quiet()

    def verdict(self, in_gap):
        """Do what an admin does after a crash, and judge the outcome."""
        job = self.job
        if self.scenario == "-A" and list(self.mirror.glob("*.cron1.state.*")):
            self.restart("-A", "cron1")  # it was killed before it had taken the job
        self.restart("-x", "all")
        cancelled = "cancelled" in self.host.events()
        if job.starts and not job.successes and not cancelled:
            return "lost"  # -R would hide this, but only for a job that is in a crontab
        self.restart(*["-H", "cron1"] * (self.scenario == "-A"), "-R", "1h")
        if self.scenario == "-A":
            self.cron1.nx("-x", "all")
            self.cron1.settle()
        if job.overlaps:
            return "overlapped"
        if self.host.states() or len(job.successes) < (not cancelled):
            return "lost"
        if len(job.successes) > (not cancelled):
            return "repeated in the gap" if in_gap and len(job.successes) == 2 else "repeated"
        outputs = [*self.host.spool.glob("*.output.*"), self.box.home() / "out"]
        delivered = lines(outputs[-1]) == ["good"] or (self.scenario == "-A" and outputs[:-1])
        return "once" if cancelled or delivered else "lost its output"


def sweep(box, scenario, variant, program=NX):
    """Give each point at which the program was killed, with its call, and the verdict."""
    trial = Trial(box, scenario, variant, program)
    for _ in range(2):  # these kill nothing. In the first, Python may write its bytecode.
        points = trial.crash("none")["reached"]
        assert trial.verdict(in_gap=False) == "once"
    for point in points:
        result = trial.crash(point)
        verdict = trial.verdict(result["gap"])
        if point in result["reached"]:
            yield (point, result["reached"][point]), verdict
        else:  # it was in a loop that has gone round less often this time
            assert verdict == "once"


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_crash_loses_or_overlaps_a_run(box, scenario, variant, record_property):
    verdicts = dict(sweep(box, scenario, variant))
    counts = ", ".join(f"{n} {verdict}" for verdict, n in Counter(verdicts.values()).items())
    record_property(f"crash sweep, {scenario}, {variant}", f"{len(verdicts)} points: {counts}")
    assert {k: v for k, v in verdicts.items() if v not in ("once", "repeated in the gap")} == {}
    assert {"pwrite", "fsync", "fork", "exit"} <= {call for _, call in verdicts}


def test_the_sweep_catches_a_program_that_saves_its_state_after_the_first_attempt(box):
    source = (REPO / "noexcuses.py").read_text()
    early = "        self.own()\n        self.secure()\n"
    late = "        run.status, run.job = status, 0\n"
    assert source.count(early) == source.count(late) == 1
    source = source.replace(early, "        self.own()\n").replace(
        late, late + "        self.secure()\n"
    )
    folder = box.folder("mutant")
    (folder / "noexcuses.py").write_text(source)
    program = shutil.copy(NX, folder)
    assert any(verdict == "lost" for _, verdict in sweep(box, "retry", "machine", program))
