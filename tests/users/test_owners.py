"""Whose job it is: who can be cron, who owns a run, what others see, and whose mounts may hang."""

import os
import subprocess
import zlib
from pathlib import Path

import pytest

from helpers.sandbox import DATA, HOLD, NX, USERS, minute_ago, schedule, until

pytestmark = pytest.mark.needs("root")

SECRET = "hunter2"


@pytest.mark.parametrize("name", ["cron", "crond"])
def test_a_users_program_named_cron_does_not_set_the_zone(box, host, job, name):
    host.crontab(f"{schedule(minute_ago(5) + 9 * 3600)} noexcuses {job}")
    program = box.script(name, "echo; read line")
    namesake = host.start(program, user="eve", env={"TZ": "Asia/Tokyo"}, stdin=subprocess.PIPE)
    namesake.stdout.readline()
    assert host.unaccounted() == [] and host.nx("-v", "-R", "1h").out == ""
    namesake.communicate("\n")
    host.settle()
    assert not job.starts


@pytest.mark.parametrize("user", ["root", "eve"])
def test_only_roots_cron_dates_a_run(box, host, user):
    host.run(box.script("cron", "setsid sh -c 'noexcuses true'; true"), user=user)
    assert (" fired=" in host.log_path(user).read_text()) == (user == "root")


def restore_with_cp(host):
    host.sh("cp -r /var/noexcuses backup && rm /var/noexcuses/* && cp -r backup/* /var/noexcuses")


def reuse_the_uid(host):
    passwd = Path("/etc/passwd")
    passwd.write_text(passwd.read_text().replace("dba", "newcomer"))


def give_to_eve(host):
    os.chown(host.states()[0], USERS["eve"], -1)


@pytest.mark.slow
@pytest.mark.parametrize("mishap", [restore_with_cp, reuse_the_uid, give_to_eve])
def test_a_run_whose_file_has_another_owner_is_reported_and_left_alone(host, job, mishap):
    host.fail(job, user="dba", cwd="/")
    (run,) = host.jobs()
    host.reboot()
    mishap(host)
    (state,) = host.states()
    before = state.read_bytes()
    for action in ("-x all", f"-x {run['id']}", "-k all", "-l", "-p", "-q -x all"):
        said = host.nx(*action.split(), status=1).err
        assert state.name in said and "dba" in said, action
    host.quiet()
    assert len(job.starts) == 1 and state.read_bytes() == before


@pytest.mark.slow
def test_a_run_goes_on_when_its_file_is_given_back(host, job):
    host.fail(job, user="dba")
    host.reboot()
    restore_with_cp(host)
    host.nx("-x", "all", status=1)
    host.sh("chown dba /var/noexcuses/*")
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert host.events("dba") == ["failed", "succeeded"]


@pytest.mark.parametrize("env", [{"LOGNAME": "root"}, {"LOGNAME": "eve", "USER": "eve"}])
def test_a_runs_user_is_not_taken_from_its_variables(host, job, env):
    host.fail(job, user="dba", env=env)
    host.reboot()
    job.allow()
    os.chown(host.states()[0], USERS.get(env["LOGNAME"], 0), -1)
    host.nx("-x", "all", status=1)
    os.chown(host.states()[0], USERS["dba"], -1)
    host.nx("-x", "all")
    host.settle()
    assert host.events("dba") == ["failed", "succeeded"]


def test_a_mirrors_copy_with_another_owner_is_not_adopted(box, host, job):
    mirror, cron2 = box.folder("mirror", 0o1777), box.host("cron2")
    for each in (host, cron2):
        each.configure(mirror=mirror)
    host.fail(job, user="dba")
    host.reboot()
    (copy,) = mirror.glob("*.state.*")
    os.chown(copy, 0, 0)
    assert copy.name in cron2.nx("-A", "cron1", status=1).err
    assert copy.exists() and not cron2.states()


def install_old_run(host, variables, owner):
    """Put a run that records no user into the spool, with further variables."""
    for source in (DATA / "format-1").glob("*.st*"):
        data = source.read_bytes()
        if ".state." in source.name:
            *head, fixed = data.splitlines(keepends=True)
            fields = fixed[9:-1] + "".join(f" env={item}" for item in variables.split()).encode()
            data = b"".join(head) + b"%08x %s\n" % (zlib.crc32(fields), fields)
        path = host.spool / source.name
        path.write_bytes(data)
        path.chmod(0o600)
        os.chown(path, USERS.get(owner, 0), -1)


@pytest.mark.parametrize(
    ("variables", "owner"),
    [("LOGNAME=dba", "root"), ("USER=dba", "root"), ("LOGNAME=dba USER=dba", "eve")],
)
def test_an_old_file_that_names_another_user_is_left_alone(host, variables, owner):
    install_old_run(host, variables, owner)
    assert "dba" in host.nx("-x", "all", status=1).err
    host.quiet()
    assert len(host.states()) == 1 and not (host.tmp / "result").exists()


@pytest.mark.parametrize(
    ("variables", "owner"),
    [
        ("LOGNAME=dba", "dba"),
        ("LOGNAME=eve USER=dba", "dba"),
        ("LOGNAME=eve HOME={home}", "dba"),
        ("LOGNAME=root", "dba"),
        ("", "dba"),
    ],
)
def test_an_old_file_that_fits_its_owner_runs(box, host, variables, owner):
    install_old_run(host, variables.format(home=box.home(owner)), owner)
    host.nx("-x", "all")
    host.settle()
    assert (host.tmp / "result").stat().st_uid == USERS[owner]


@pytest.fixture(params=["--create-for-user=nobody", "--force-user=nobody"])
def squashed(request, box, host):
    """A mirror on which new files belong to nobody, as on NFS with root_squash or all_squash."""
    point = box.folder("mirror")
    server = subprocess.Popen(["bindfs", "-f", request.param, box.folder("export", 0o1777), point])
    until(point.is_mount, "bindfs")
    box.mounts.append(point)
    host.configure(mirror=point)
    yield point
    server.kill()
    server.wait()


@pytest.mark.slow
@pytest.mark.needs("bindfs")
def test_a_mirror_that_changes_the_owner_is_out_of_order(host, squashed):
    for _ in range(2):
        warning = host.nx("true").err
        assert warning.count("\n") == 1 and f"mirror {squashed}" in warning
    assert "root_squash" in host.nx("--check", status=1).err


@pytest.mark.needs("bindfs")
@pytest.mark.parametrize("finished", [True, False])
def test_nothing_is_adopted_from_a_mirror_that_changes_the_owner(
    box, host, job, squashed, finished
):
    host.fail(job, cwd="/")
    job.allow()
    if finished:
        host.nx("-x", "all")
        host.settle()
    host.reboot()
    cron2 = box.host("cron2")
    cron2.configure(mirror=squashed)
    assert cron2.nx("-A", "cron1", status=1).err
    cron2.nx("-x", "all", status=None)
    cron2.quiet()
    assert not cron2.states() and "cron2" not in "".join(job.starts)


def seen_by_eve(host):
    pids = ",".join(str(process.pid) for process in host.processes())
    return host.run("ps", "-ww", "-o", "args=", "-p", pids, user="eve").out


@pytest.mark.slow
@pytest.mark.needs("ps")
@pytest.mark.parametrize(
    "words",
    [
        f"job -p{SECRET} db",
        f"'job -p{SECRET} db > db.sql'",
        f"PASSWORD={SECRET} job",
        f"'PASSWORD={SECRET} job'",
        f"--notify 'true {SECRET}' job {SECRET}",
    ],
)
@pytest.mark.parametrize("way", ["first", "restarted", "recovered"])
@pytest.mark.crossed
def test_a_daemon_shows_others_only_the_programs_name_and_the_id(host, job, words, way):
    if way == "recovered":
        host.crontab(f"{schedule(minute_ago(5))} noexcuses {words}", user="dba")
        host.nx("-R", "1h")
    else:
        host.sh(f"noexcuses {words}", user="dba", status=75)
    if way == "restarted":
        host.reboot()
        host.nx("-x", "all")
    until(lambda: host.events("dba").count("failed") == 1 + (way == "restarted"))
    until(lambda: len(host.processes()) == len(host.states()) == 1)
    (run,) = host.jobs()
    program = "sh" if words.startswith("'") else "job"
    assert seen_by_eve(host).strip() == f"noexcuses: {program} ({run['id']})"
    assert SECRET in host.nx("-p", user="dba").out and SECRET in host.nx("-p").out


@pytest.mark.needs("ps")
def test_a_wrapper_does_not_show_what_its_job_hides(box, host):
    job = box.job(body=HOLD)
    program = box.script("mysqldump", f"exec {job}")
    host.start(NX, "--timeout", "1h", program, f"-p{SECRET}", user="dba", stdin=subprocess.PIPE)
    job.started()
    seen = seen_by_eve(host)
    assert "mysqldump" in seen and SECRET not in seen


@pytest.mark.needs("ps")
def test_a_queued_recovery_does_not_show_its_line(host):
    host.configure(stagger="1h")
    host.crontab(*(f"{schedule(minute_ago(5))} noexcuses true {n} {SECRET}" for n in (1, 2)))
    host.nx("-R", "1h")
    until(lambda: "succeeded" in host.events() and len(host.processes()) == 1)
    (run,) = host.jobs()
    assert seen_by_eve(host).strip() == f"noexcuses: -R ({run['id']})"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "action"),
    [
        ("folder", "-M"),
        ("folder", "-R"),
        ("spool", "-M"),
        ("spool", "-x"),
        ("-C file", "-M"),
        ("-C file", "--check"),
        ("program", "--check"),
        ("home", "-R"),
        ("home", "-l"),
        ("home", "-x"),
    ],
)
@pytest.mark.sampled
def test_a_users_dead_mount_does_not_hang_root(box, host, job, place, action):
    dead, due = box.home("dba") if place == "home" else box.folder("remote"), minute_ago(5)
    line = {
        "folder": f"cd {dead}/app && noexcuses true",
        "-C file": f"noexcuses -C {dead}/conf true",
        "program": f"noexcuses {dead}/task",
    }.get(place, "noexcuses true")
    if place == "spool":
        host.sh(f"echo 'spool = {dead}/spool' >.noexcusesrc", user="dba")
    host.crontab(f"{schedule(due)} {line}", user="dba")
    host.crontab(f"{schedule(due)} noexcuses {job} missed", user="eve")
    host.fail(job, "outstanding", user="eve")
    host.reboot()
    job.allow()
    argument = {"-M": ["1h"], "-R": ["1h"], "-x": ["all"]}.get(action, [])
    with box.hanging(dead):
        result = host.nx("-v", action, *argument, status=None)
        assert job.path in result.out
        assert "dba" in result.err or place == "folder"  # its name is enough to judge the line
        if action in ("-R", "-x"):
            until(lambda: job.successes)


@pytest.mark.needs("root")
def test_saved_input_with_another_owner_is_named_and_the_run_waits_for_it(box, host):
    host.sh("echo rows | noexcuses 'test $NOEXCUSES_ATTEMPT = 2 && cat >got'", status=75)
    host.reboot()
    (saved,) = host.spool.glob("*.stdin.*")
    os.chown(saved, USERS["eve"], -1)
    assert saved.name in host.nx("-x", host.jobs()[0]["id"], status=1).err
    os.chown(saved, 0, -1)
    host.nx("-x", "all")
    host.settle()
    assert (box.home() / "got").read_text() == "rows\n"
