"""Power loss, judged from a trace, and a spool that fails."""

import os
import re

import pytest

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

TRACED = "trace=/^(openat|write|pwrite64|ftruncate|f.*sync|rename.*|unlink.*|execve)$"


def unsynced_at_each_step(trace, job, out):
    """List each step of a trace that depends on earlier writes, with what is not yet synced."""
    dirty, steps = set(), []
    for line in trace:
        found = re.match(r'\d+ +(\w+)\((?:\d+<(.*?)>|(?:AT_FDCWD<.*?>, )?"(.*?)")', line)
        if not found or re.search(r"= -1 E", line):
            continue
        name, path = found[1], found[2] or found[3]
        ours = path == out or ("/noexcuses.cron1." in path and ".lock." not in path)
        if name.endswith("sync"):
            dirty.discard(path)
        elif name == "execve" and path == job:
            steps.append(("attempt", set(dirty)))
        elif name.startswith("rename") and ours:
            steps.append(("name", dirty & {path}))
            dirty.add(os.path.dirname(path))
        elif name.startswith("unlink") and ours:
            dirty.discard(path)
            if ".state." in path or ".output." in path:
                steps.append(("remove", set(dirty)))
        elif name == "openat" and ours and "O_EXCL" in line:
            dirty.add(os.path.dirname(path))
        elif ours and name in ("write", "pwrite64", "ftruncate"):
            if name == "pwrite64" and "outcome=succeeded" in line:
                steps.append(("outcome", set(dirty)))
            dirty.add(path)
    return steps


@pytest.mark.needs("strace")
@pytest.mark.parametrize("how", ["cron", "-R"])
def test_everything_is_synced_before_anything_depends_on_it(box, host, how):
    job = box.script("job", "test $NOEXCUSES_ATTEMPT = 2 && while read x; do echo $x; done")
    line = f"echo input | noexcuses -d0 {job} >out"
    host.crontab(f"{schedule(minute_ago(5))} {line}")
    trace = ("strace", "-fy", "-s", "999", "-o", "trace", "-e", TRACED)
    host.run(*trace, "sh", "-c", line if how == "cron" else "noexcuses -R 1h", status=None)
    trace = lines(box.home() / "trace")
    if how == "-R":  # from its daemon on, the run goes on beside the claim
        trace = trace[: next(n for n, row in enumerate(trace) if f'execve("{job}"' in row) + 1]
    steps = unsynced_at_each_step(trace, job, str(box.home() / "out"))
    assert lines(box.home() / "out") == ["input"]
    assert [step for step in steps if step[1]] == []
    expected = {"name", "attempt"} | ({"outcome", "remove"} if how == "cron" else set())
    assert {name for name, _ in steps} >= expected
    without_syncs = [row for row in trace if "sync(" not in row]
    assert all(
        dirty for name, dirty in unsynced_at_each_step(without_syncs, job, "") if name == "attempt"
    )


class Disk:
    """A small tmpfs that holds both the spool and /var/tmp."""

    def __init__(self, box, host):
        box.mount("small", host.var, "tmpfs", options="size=256k,nr_inodes=40")
        self.root = host.var
        for folder in (host.spool, host.tmp):
            folder.mkdir()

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
