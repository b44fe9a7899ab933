"""A spool that is full, read-only or deleted."""

import json
import os
import shutil
import signal

import psutil
import pytest

from helpers import backlogs
from helpers.containers import successes
from helpers.nights import run_at
from helpers.sandbox import (
    BIND,
    HOLD,
    NX,
    READ_ONLY,
    REMOUNT,
    call,
    lines,
    minute_ago,
    schedule,
    until,
)
from helpers.stepping import SteppedContainer


class Disk:
    """A small tmpfs that holds both the spool and /var/tmp."""

    def __init__(self, box, host):
        box.mount("small", host.var, "tmpfs", options="size=256k,nr_inodes=40")
        self.root, self.host = host.var, host
        for folder in (host.spool, host.tmp):
            folder.mkdir()
            folder.chmod(0o1777)

    def crontab(self, *rows):
        self.host.system_crontabs.mkdir(parents=True)
        self.host.crontabs = self.host.system_crontabs
        self.host.crontab(*rows)

    def fail(self, fault):
        with pytest.raises(OSError, match="No space"):
            if fault == "full":
                (self.root / "filler").write_bytes(bytes(2**20))
            for number in range(99):
                (self.root / f"filler{number}").touch()

    def mend(self):
        for path in self.root.glob("filler*"):
            path.unlink()


@pytest.fixture
def disk(box, host):
    return Disk(box, host)


def set_fault(disk, fault, on):
    if fault == "read-only":
        call("mount", None, disk.root, None, REMOUNT | READ_ONLY * on, None)
        # Each process has a copy of the mount. Only the file system itself may be read-only.
        call("mount", None, disk.root, None, REMOUNT | BIND, None)
    elif on:
        disk.fail(fault)
    else:
        disk.mend()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full", "no inodes", "read-only"])
def test_with_no_room_the_job_runs_is_retried_and_is_saved_later(box, host, disk, fault):
    job = box.job(body="cat >input; echo rows")
    set_fault(disk, fault, True)
    assert host.nx("-q", "echo", "ran").out == "ran\n"
    result = host.sh(f"echo data | noexcuses -q -d1s {job} >out", status=75)
    assert "would not survive a reboot" in result.err and not host.states()
    job.started(2)
    set_fault(disk, fault, False)
    until(lambda: host.states() and lines(host.log_path()))
    host.reboot()
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1
    assert lines(job.dir / "input") == ["data"] and lines(box.home() / "out") == ["rows"]


@pytest.mark.parametrize("fault", ["full", "no inodes", "read-only"])
def test_a_run_that_was_never_saved_still_delivers_its_output(box, host, disk, fault):
    set_fault(disk, fault, True)
    host.sh(
        "echo data | noexcuses -d0 'cat; test $NOEXCUSES_ATTEMPT = 2 && echo good' >out", status=75
    )
    host.settle()
    assert lines(box.home() / "out") == ["data", "good"]


@pytest.mark.parametrize("fault", ["full", "no inodes"])
def test_a_success_on_a_disk_that_has_filled_up_is_not_repeated(box, host, disk, fault):
    job = box.job(body=HOLD, allowed=True)
    wrapper = host.start(NX, job)
    job.started()
    disk.fail(fault)
    job.release()
    assert wrapper.wait(30) == 0 and "cannot write the log" in wrapper.stderr.read()
    host.reboot()
    disk.mend()
    host.nx("-x", "all")
    host.settle()
    assert len(job.starts) == 1 and host.events() == ["succeeded"]


def leave_room_in_log(host, is_wanted):
    """Pad the log, so that its last page has room for some entries or for none."""
    with host.log_path().open("a") as log:
        log.write("\n" * (-log.tell() % os.statvfs(host.spool).f_bsize + is_wanted))


def status_of(host):
    (row,) = json.loads(host.nx("--status", "--json", status=None).out)
    return row["state"]


@pytest.mark.needs("faketime")
@pytest.mark.parametrize("runs_again_first", [False, True])
def test_successes_that_could_not_be_logged_are_not_made_up(box, host, disk, runs_again_first):
    job, minutes = box.job(allowed=True), [minute_ago(ago) for ago in (30, 20, 10, 5)]
    disk.crontab(*(f"{schedule(minute)} noexcuses {job}" for minute in minutes[:3]))
    run_at(host, f"noexcuses {job}", minutes[0])
    leave_room_in_log(host, False)
    disk.fail("full")
    run_at(host, f"noexcuses {job}", *minutes[1:3])
    host.reboot()
    disk.mend()
    if runs_again_first:
        run_at(host, "noexcuses true", minutes[3])
    assert "could not be written" in host.nx("-R", "1h").err
    host.settle()
    assert len(job.starts) == 3


@pytest.mark.needs("root", "nsenter", "setpriv", "faketime")
def test_nor_by_a_scheduler_that_restarts(box):
    first = minute_ago(30)
    app, job = SteppedContainer(box, first - 30), box.job(allowed=True)
    disk = Disk(box, app.host)
    app.write(f"* * * * * noexcuses {job}")
    app.start()
    app.step(first)
    app.settle(first)
    with next(app.host.spool.glob("*.log")).open("a") as log:
        log.write("\n" * (-log.tell() % os.statvfs(disk.root).f_bsize))
    disk.fail("full")
    app.step(first + 60)
    app.await_events("succeeded", 2)
    app.stop()
    disk.mend()
    app.clock.set(first + 150)
    app.start()
    until(lambda: app.notices("could not be written") and len(job.successes) >= 3)
    assert app.stop() == 0 and successes(job) == [first, first + 60, first + 120]


def fail_unsaved(host, disk, job):
    """Have a line's first run fail, with room for its log entry but not for its state."""
    disk.crontab(f"{schedule(minute_ago(5))} noexcuses {job}")
    host.nx("true")
    leave_room_in_log(host, True)
    disk.fail("full")
    host.nx(job, status=75)
    assert not host.states() and "event=failed" in host.log_path().read_text()
    job.allow()


def test_a_failed_run_that_was_never_saved_is_missed_after_a_reboot(host, disk, job):
    fail_unsaved(host, disk, job)
    host.reboot()
    disk.mend()
    host.nx("-x", "all")
    assert status_of(host) == "missed"
    for _ in range(2):
        host.nx("-R", "1d")
        host.settle()
    assert len(job.successes) == 1 and status_of(host) == "ok"


def test_it_is_not_missed_while_its_daemon_lives_which_saves_it_soon(host, disk, job):
    fail_unsaved(host, disk, job)
    assert host.unaccounted() == [] and status_of(host) == "failing"
    disk.mend()
    until(host.states, "the daemon to save its run")
    assert len(job.starts) == 1


@pytest.mark.parametrize("deletes", ["the files", "the folder"])
def test_a_spool_that_is_deleted_under_a_backlog(box, host, deletes):
    job = backlogs.named_job(box)
    backlogs.fail_runs(host, range(12), job)
    backlogs.has_processes(host, backlogs.OWN_DAEMONS + 1)
    daemons = host.processes()
    until(lambda: all(daemon.status() == psutil.STATUS_SLEEPING for daemon in daemons))
    if deletes == "the folder":
        shutil.rmtree(host.spool)
    for path in host.spool.glob("noexcuses.*"):
        path.unlink()
    for daemon in daemons:
        daemon.send_signal(signal.SIGCONT)  # or they look within a minute
    until(lambda: len(host.states()) == len(daemons) and box.mails())
    job.allow()
    host.nx("-x", "all")
    host.settle()
    (mail,) = box.mails()
    assert sorted(backlogs.succeeded(job)) == list(range(6))
    assert "6 queued run(s) have vanished" in mail


def test_input_that_does_not_fit_holds_the_run(box, host, disk):
    result = host.sh("seq 200000 | noexcuses 'wc -l; false'", status=75)
    assert result.out == "200000\n" and "No space left" in result.err
    assert host.jobs()[0]["last_result"].startswith("held: ")


def test_a_full_spool_falls_back_on_var_tmp(box, host, job, retry):
    box.mount("small", host.spool, "tmpfs", options="size=4k")
    (host.spool / "filler").write_bytes(bytes(4096))
    assert "using /var/tmp" in host.nx(job, status=75).err
    job.allow()
    retry()
    assert len(job.successes) == 1


def test_a_spool_that_vanishes_between_attempts_and_comes_back(box, host):
    job = box.job(body="cat >input")
    host.sh(f"echo data | noexcuses {job}", status=75)
    pid = host.jobs()[0]["pid"]
    host.spool.rename(host.var / "away")
    os.kill(pid, 1)
    until(lambda: list(host.tmp.glob("*.log")))
    host.reboot()
    job.allow()
    host.nx("-x", "all")
    host.settle()
    (host.var / "away").rename(host.spool)
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1 and lines(job.dir / "input") == ["data"]


def test_output_that_cannot_be_copied_is_kept(box, host):
    box.mount("small", box.folder("small"), "tmpfs", options="size=8k")
    host.sh(
        f"noexcuses -d0 'test $NOEXCUSES_ATTEMPT = 2 && seq 9999' >{box.dir}/small/out", status=75
    )
    host.settle()
    assert len(lines(next(host.spool.glob("*.output.*")))) == 9999 and len(box.mails()) == 1
