"""The mirror, -A, -f and -H."""

import shutil
from contextlib import contextmanager

import pytest

from helpers.sandbox import (
    BIND,
    HOLD,
    NX,
    READ_ONLY,
    alive,
    fake_clock,
    iso,
    lines,
    minute_ago,
    schedule,
    stamp,
    until,
)


@pytest.fixture
def mirror(box, host):
    """A mount point, with the storage mounted on it."""
    point = box.folder("mirror")
    box.mount(box.folder("storage", 0o1777), point, flags=BIND)
    host.configure(mirror=point)
    return point


@pytest.fixture
def cron2(box, mirror):
    host = box.host("cron2")
    host.configure(mirror=mirror)
    return host


def roles(folder):
    files = (path for path in folder.iterdir() if not path.is_dir())
    return sorted(".".join(path.name.split(".")[1:3]) for path in files)


def test_the_mirror_follows_the_spool(host, mirror, job):
    host.sh(f"seq 400000 | noexcuses {job}", status=75)
    until(lambda: [path.stat().st_size for path in mirror.glob("*.stdin.*")] == [2688895])
    assert roles(mirror) == roles(host.spool) == ["cron1.root", "cron1.state", "cron1.stdin"]
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert roles(mirror) == ["cron1.root"]
    assert lines(mirror / host.log_path().name) == lines(host.log_path())


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["as written", "without -f", "daemons alive", "two adopters"])
@pytest.mark.sampled
def test_a_takeover_gives_one_success_for_each_run(box, host, cron2, variant):
    job, due = box.job(body='cat >"input.$1"'), minute_ago(5)
    slow = box.job("slow", HOLD, allowed=True)
    rows = [f"{schedule(due)} noexcuses {job} {name}" for name in ("a", "b", "missed")]
    adopters = [cron2]
    if variant == "two adopters":
        adopters.append(box.host("cron3"))
        adopters[1].configure(mirror=box.dir / "mirror")
    for each in (host, *adopters):
        each.crontab(*rows, f"{schedule(due)} noexcuses {slow}")
    for name in "ab":
        host.sh(f"echo {name} | noexcuses {job} {name}", status=75)
    if variant == "daemons alive":
        slow.release()
        host.nx(slow)
    else:
        host.start(NX, slow)
        slow.started()
        host.reboot()
        slow.release()
    job.allow()

    adoptions = [each.start(NX, "-v", "-A", "cron1") for each in adopters]
    said = sorted(line for process in adoptions for line in process.communicate()[0].splitlines())
    assert said[:2] == [f"Adopting: {job} a", f"Adopting: {job} b"] and len(set(said)) == len(said)
    for each in adopters:
        each.nx("-x", "all")
        each.settle()
    cron2.nx("-H", "cron1", "-R", "1h")
    cron2.settle()

    if variant in ("as written", "two adopters"):
        assert host.nx("-v", "-f").out.count("Forgetting: ") == 3 and not host.states()
    host.nx("-x", "all")
    host.nx("-R", "1h")
    host.settle()
    assert sorted(line.split()[-1] for line in job.successes) == ["a", "b", "missed"]
    assert len(slow.successes) == 1 and "cron1" not in "".join(job.successes)
    assert lines(job.dir / "input.b") == ["b"]
    assert not list((box.dir / "mirror").glob("*.st*"))


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_the_stand_ins_own_cron_counts_until_the_host_is_back(box, host, cron2):
    def at(minutes):
        return {"env": fake_clock("@" + stamp(now - minutes * 60 + 20))}

    now = minute_ago(0)
    host.crontab("* * * * * noexcuses true")
    host.nx("true", **at(7))
    cron2.nx("true", **at(6))
    cron2.nx("-A", "cron1", **at(5))
    for minutes in (4, 3, 1):
        cron2.nx("true", **at(minutes))
    host.nx("true", **at(2))
    missed = [row[:19] for row in host.missed("7m", **at(0))]
    assert missed == [stamp(now - minutes * 60) for minutes in (6, 5, 1, 0)]


def test_a_run_can_be_adopted_back(host, cron2, job):
    host.fail(job)
    host.reboot()
    cron2.nx("-A", "cron1")
    cron2.nx("-x", "all")
    until(lambda: cron2.events() == ["failed"])
    cron2.reboot()
    host.nx("-A", "cron2")
    job.allow()
    for each in (host, cron2):
        each.nx("-x", "all")
        each.settle()
    assert [line.split()[1] for line in job.successes] == ["cron1"]


def test_an_adopted_job_makes_its_output_file_on_the_new_host(box, host, cron2):
    host.sh("noexcuses 'test $NOEXCUSES_ATTEMPT = 2 && echo rows' >/var/db.sql", status=75)
    host.reboot()
    cron2.nx("-A", "cron1")
    cron2.nx("-x", "all")
    cron2.settle()
    assert lines(cron2.var / "db.sql") == ["rows"]


def test_f_keeps_a_job_in_mid_attempt_and_its_success_counts(box, host, cron2):
    job = box.job(body=HOLD, allowed=True)
    wrapper = host.start(NX, job)
    job.started()
    cron2.nx("-A", "cron1")
    assert "is kept" in host.nx("-f").err and len(host.states()) == 1
    job.release()
    assert wrapper.wait(30) == 0
    cron2.nx("-x", "all")
    cron2.settle()
    assert len(job.starts) == 1


@pytest.mark.slow
def test_f_ends_the_daemon_of_a_job_whose_copy_is_gone(host, mirror, job):
    moved, stays = host.fail(job, "moved"), host.fail(job, "stays")
    next(mirror.glob(f"*.state.{host.jobs()[0]['id']}")).unlink()
    assert host.nx("-v", "-F").out == f"Forgetting: {job} moved\n"
    until(lambda: not alive(moved))
    assert [listed["pid"] for listed in host.jobs()] == [stays]


@pytest.mark.slow
def test_without_a_mounted_mirror_a_and_f_change_nothing(box, host, job):
    host.fail(job)
    for args in (["-f"], ["-A", "cron2"]):
        assert "no mirror is set" in host.nx(*args, status=1).err
    host.configure(mirror=box.folder("bare"))
    for args in (["-f"], ["-A", "cron2"]):
        assert "is it mounted?" in host.nx(*args, status=1).err
    assert len(host.states()) == 1 and not list((box.dir / "bare").iterdir())


@contextmanager
def out_of_order(box, mirror, fault):
    if fault == "unmounted":
        box.mount(box.folder("bare"), mirror, flags=BIND)
    else:
        box.mount("x", mirror, "tmpfs", READ_ONLY * (fault == "read-only"), "size=4k")
    if fault == "full":
        (mirror / "filler").write_bytes(bytes(4096))
    yield
    box.unmount(mirror)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    ["unmounted", "read-only", "full", pytest.param("hanging", marks=pytest.mark.needs("root"))],
)
def test_a_mirror_out_of_order_delays_little_and_is_caught_up(box, host, mirror, fault):
    ending, failing = box.job("ending"), box.job("failing")
    host.fail(ending)
    host.reboot()
    ending.allow()
    with box.hanging(mirror) if fault == "hanging" else out_of_order(box, mirror, fault):
        warning = host.nx(failing, status=75).err
        assert warning.count("\n") == 1 and f"mirror {mirror}" in warning
        assert fault != "hanging" or "no answer within 4 s" in warning
        host.nx("-x", "all")
        until(lambda: ending.successes and len(host.states()) == 1)
        assert host.nx("-v", "-f", status=None).out == ""
        host.reboot()
    assert host.nx("-v", "-f").out == "" and len(host.states()) == 1
    assert host.nx("true").err == ""
    assert [path.name for path in mirror.glob("*.state.*")] == [host.states()[0].name]
    assert sorted(lines(mirror / host.log_path().name)) == sorted(lines(host.log_path()))


@pytest.mark.slow
@pytest.mark.needs("root", "strace", "faketime")
@pytest.mark.parametrize("cut_short", [False, True])
def test_a_recovered_run_waits_for_a_hanging_mirror_only_once(box, host, mirror, cut_short):
    job = box.job(body=HOLD, allowed=True)
    if cut_short:
        host.start(NX, job, env=fake_clock("@" + stamp(minute_ago(5))))
        job.started()
        host.reboot()
    job.release()
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}")
    with box.hanging(mirror):
        host.sh("strace -f -s 99 -o trace -e trace=execve,kill noexcuses -R 30d")
    trace = lines(box.home() / "trace")
    before = trace[: next(n for n, row in enumerate(trace) if f'execve("{job}"' in row)]
    # Each wait ends with a killed helper. That of -R's own process comes after the launches.
    killers = [row.split()[0] for row in before if " kill(" in row and "SIGKILL" in row]
    assert sum(pid != trace[0].split()[0] for pid in killers) == 1 and len(job.successes) == 1


@pytest.mark.slow
def test_catching_up_never_restores_an_adopted_run(host, mirror, cron2, job):
    host.fail(job)
    cron2.nx("-A", "cron1")
    host.nx("true")
    assert roles(mirror) == ["cron1.root", "cron2.root", "cron2.state"]


def test_h_runs_a_copied_spools_jobs_here_and_signals_nothing(box, host, job):
    pid, other = host.fail(job), box.host("Cron_2.example.org")
    shutil.copy(host.states()[0], other.spool)
    assert other.nx("-l").out == f"root@cron1 pid {pid}: noexcuses {job}\n"
    assert "no outstanding" in other.nx("-k", "all").err
    assert "add -H cron1" in other.nx("-x", pid, status=1).err
    job.allow()
    other.nx("-H", "cron1", "-x", "all")
    other.settle()
    assert alive(pid) and [line.split()[1] for line in job.successes] == [other.name]
    other.nx("true")
    assert roles(other.spool) == ["Cron_2.root", "cron1.root"]


def test_on_a_shared_spool_another_machines_daemon_is_left_alone(box, host, job):
    other = box.host("cron2")
    for each in (host, other):
        each.configure(spool=box.folder("shared"))
    host.nx(job, status=75)
    pid = host.await_daemon()
    assert "alive on cron1" in other.nx("-H", "cron1", "-x", "all", status=1).err
    assert "daemon is on cron1" in other.nx("-H", "cron1", "-k", pid, status=1).err
    assert alive(pid)
    host.nx("-x", "all")
    host.quiet()
    assert len(job.starts) == 1 and host.jobs() == []


@pytest.mark.slow
def test_a_run_recovered_for_another_host_survives_this_hosts_reboot(box, job):
    host, due = box.host("cron2"), minute_ago(5)
    host.crontab(f"{schedule(due)} noexcuses {job}")
    host.nx("-H", "cron1", "-R", "1h")
    until(lambda: job.starts and [j["state"] for j in host.jobs()] == ["waiting"])
    host.reboot()
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert job.successes == [f"{iso(due)} cron2 "]
