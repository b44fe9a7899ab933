"""Root and other users in one shared spool."""

import grp
import os
import shutil
import time

import pytest

from helpers.sandbox import (
    EXTRA_GROUP,
    HOLD,
    NX,
    USERS,
    alive,
    iso,
    lines,
    minute_ago,
    schedule,
    until,
)

pytestmark = pytest.mark.needs("root")

WHO = 'test -e ~/fixed && { grep -E "^(Uid|Gid|Groups)" /proc/self/status; env; } >~/who'
ROOTS = {"ROOT_SECRET": "hunter2"}


def assert_ran_as_dba(box, host):
    text, uid = (box.home("dba") / "who").read_text(), USERS["dba"]
    ids = [[int(word) for word in line.split()[1:]] for line in text.splitlines()[:3]]
    assert ids == [[uid] * 4, [uid] * 4, [uid, EXTRA_GROUP]]
    assert "hunter2" not in text and f"HOME={box.home('dba')}\n" in text
    assert {path.stat().st_uid for path in host.spool.glob("*dba*")} == {uid}
    assert host.nx("true", user="dba").err == ""


@pytest.mark.parametrize("how", ["-x alive", "-x dead", "-R", "-A", "-U -x"])
def test_root_runs_a_job_wholly_as_its_owner(box, host, how):
    job = box.script("who", WHO)
    if how == "-R":
        host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}", user="dba")
    else:
        host.configure(mirror=box.folder("mirror", 0o1777))
        host.fail(job, user="dba")
    (box.home("dba") / "fixed").touch()
    if how != "-x alive":
        host.reboot()
    if how == "-A":
        host = box.host("cron2")
        host.configure(mirror=box.dir / "mirror")
        host.nx("-A", "cron1", env=ROOTS)
        assert [path.stat().st_uid for path in host.states()] == [USERS["dba"]]
    args = {"-R": ["-R", "1h"], "-U -x": ["-U", "dba", "-x", "all"]}.get(how, ["-x", "all"])
    host.nx(*args, env=ROOTS)
    host.settle()
    assert_ran_as_dba(box, host)
    assert not host.log_path().exists()


def test_u_runs_a_job_as_that_user_and_m_accounts_for_it(box, host):
    job = box.script("who", WHO)
    host.crontab(f"{schedule(minute_ago(5))} noexcuses -U dba -d0 {job}")
    (box.home("dba") / "fixed").touch()
    assert len(host.missed()) == 1
    host.nx("-R", "1h")
    host.settle()
    assert host.unaccounted() == [] and host.events("dba") == ["succeeded"]
    assert_ran_as_dba(box, host)
    assert not host.log_path().exists()


def test_a_retry_under_u_has_its_input_and_a_folder(box, host):
    host.sh(
        "echo x >input; noexcuses -U dba -d0 'test $NOEXCUSES_ATTEMPT = 2 && cat >got' <input",
        status=75,
    )
    host.settle()
    assert lines(box.home("dba") / "got") == ["x"]


def test_u_is_for_root_or_ones_own_name(host):
    assert "only root" in host.nx("-U", "dba", "-l", user="eve", status=1).err
    assert "no such user" in host.nx("-U", "nobody-at-all", "true", status=1).err
    host.nx("-U", "eve", "true", user="eve")


@pytest.mark.slow
def test_root_serves_a_private_spool_and_repeats_nothing(box, host, job):
    host.sh("mkdir -m 700 spool; echo 'spool = ~/spool' >.noexcusesrc", user="dba")
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}", user="dba")
    host.nx(job, user="dba", status=75)
    pid = host.await_daemon()
    host.reboot()
    assert host.nx("-l").out == f"dba@cron1 pid {pid}: noexcuses {job}\n" and not host.states()
    job.allow()
    for args in (("-R", "1h"), ("-x", "all"), ("-R", "1h")):
        host.nx(*args)
        host.settle()
    assert len(job.starts) == 2 and len(job.successes) == 1


def test_a_user_sees_and_touches_only_their_own(box, host, job):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses never", user="dba")
    host.sh(f"echo secret | noexcuses 'echo secret; {job}'", user="dba", status=75)
    host.nx("-x", "all", user="dba")
    until(lambda: len(host.events("dba")) == 2)
    (listed,) = host.jobs()
    for args in (["-l", "-v"], ["-p"], ["-k", "all"], ["-x", "all"], ["--history", "1h"]):
        assert str(job) not in host.nx(*args, user="eve").out
    for flag in ("-k", "-x", "--output"):
        host.nx(flag, listed["id"], user="eve", status=1)
    assert host.sh("cat /var/noexcuses/*", user="eve", status=1).out == ""
    assert alive(listed["pid"]) and len(job.starts) == 2
    assert len(host.spooled()) == 4


def test_a_copied_state_file_is_never_run_as_the_user_that_it_names(box, host):
    pid = host.fail(f"test $NOEXCUSES_ATTEMPT = 2 && id -un >{box.folder('out')}/who", cwd="/")
    forged = host.spool / "noexcuses.cron1.state.Forged"
    shutil.copy(host.states()[0], forged)
    os.chown(forged, USERS["eve"], -1)
    for flag in ("-k", "-x"):
        assert "belongs to eve" in host.nx(flag, "Forged", status=1).err
    assert alive(pid) and host.events() == ["failed"] and not (box.dir / "out/who").exists()


def test_a_forged_log_counts_only_for_its_owner(host):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses true", user="dba")
    host.nx("true", user="eve")
    forged = host.log_path("eve").read_text().replace("eve", "dba")
    for name in ("noexcuses/noexcuses.cron1.dba.log.1", "tmp/noexcuses.cron1.dba.log"):
        host.sh(f"cat >/var/{name}", input=forged, user="eve")
    result = host.nx("-M", "1h")
    assert len(result.out.splitlines()) == 1 and result.err.count("belongs to another user") == 2


def plant(host, box, kind, path):
    """Put something that isn't a plain file of root's at path. Give the file it must not harm."""
    victim = host.var / "victim"
    victim.write_text("precious")
    if kind == "symlink":
        path.symlink_to("/var/victim")
    elif kind == "hard link":
        path.hardlink_to(victim)
    elif kind == "fifo":
        os.mkfifo(path)
    elif kind == "folder":
        path.mkdir()
    else:
        path.touch(0o600)
        os.truncate(path, 2**36 if kind == "oversized" else 0)
    if kind not in ("hard link", "oversized"):
        os.chown(path, USERS["eve"], -1, follow_symlinks=False)
    return victim


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["symlink", "hard link", "fifo", "folder", "foreign"])
def test_something_planted_under_the_logs_name(box, host, kind):
    job = box.job(allowed=True)
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}")
    victim = plant(host, box, kind, host.log_path())
    assert "refused" in host.nx(job).err
    for flag in ("-M", "-R"):
        result = host.nx(flag, "1h", status=1)
        assert "refused" in result.err and result.out == ""
    (os.rmdir if kind == "folder" else os.unlink)(host.log_path())
    assert host.unaccounted() == [] and len(job.starts) == 1 and victim.read_text() == "precious"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["symlink", "hard link", "fifo", "folder", "oversized", "foreign"])
def test_something_planted_under_a_states_name(box, host, job, kind):
    host.fail(job, user="dba")
    host.reboot()
    planted = host.spool / "noexcuses.cron1.state.AAAAAA"
    victim = plant(host, box, kind, planted)
    job.allow()
    assert planted.name in host.nx("-x", "all", status=1).err
    until(lambda: job.successes)
    host.nx("-k", "all", status=1)
    assert os.path.lexists(planted) and victim.read_text() == "precious"


def test_root_writes_no_file_that_the_owner_could_not(box, host):
    host.sh("noexcuses 'echo x; test $NOEXCUSES_ATTEMPT = 2' >out 2>>log", user="eve", status=75)
    host.reboot()
    (victim := box.dir / "victim").write_text("precious")
    host.sh(f"ln -sf {victim} out; ln -sf {victim} log", user="eve")
    host.nx("-x", "all")
    host.settle()
    assert victim.read_text() == "precious" and host.events("eve")[-1] == "succeeded"


def test_another_users_lock_of_the_same_name_holds_nobody_up(box, host):
    job = box.job(body=HOLD)
    host.start(NX, "--lock", "x", job, user="eve")
    job.started()
    host.nx("--lock", "x", "true", user="dba")
    assert host.events("dba") == ["succeeded"]


@pytest.mark.slow
def test_a_user_who_holds_their_recovery_lock_does_not_hold_up_others(box, host):
    job, due = box.job(allowed=True), minute_ago(5)
    host.crontab(f"{schedule(due)} noexcuses true", user="dba")
    host.crontab(f"{schedule(due)} noexcuses {job}", user="eve")
    import noexcuses

    ticket = f"/var/noexcuses/noexcuses.cron1.lock.{noexcuses.digest('recover', 'cron1')}.AAAAAA"
    holder = host.start(
        "sh", "-c", f"echo 1 >{ticket}; flock {ticket} sh -c 'echo; cat'", user="dba", stdin=-1
    )
    holder.stdout.readline()
    recovery = host.start(NX, "-R", "1h")
    until(lambda: job.successes)
    assert host.events("dba") == []
    holder.stdin.close()
    assert recovery.wait(30) == 0
    host.settle()
    assert "succeeded" in host.events("dba")


@pytest.mark.slow
@pytest.mark.needs("crontab")
def test_a_user_reads_their_crontab_through_the_command(box, host):
    due = minute_ago(5)
    host.use_system_crontabs()
    os.chown(host.crontabs, 0, grp.getgrnam("crontab").gr_gid)
    assert host.unaccounted(user="dba") == []
    host.sh("crontab -", input=f"{schedule(due)} {NX} true own\n", user="dba")
    rows = [f"{schedule(due)} {user} {NX} true system\n" for user in ("dba", "root")]
    (box.dir / "cron.d/x").write_text("".join(rows))
    assert [row.split()[-1] for row in host.unaccounted(user="dba")] == ["own", "system"]
    host.nx("--unsure", "-R", "1h", user="dba")
    host.settle()
    assert host.events("dba").count("succeeded") == 2 and len(host.unaccounted()) == 1


def test_a_crontab_that_is_unreadable_or_someone_elses(box, host):
    path = host.crontab(f"{schedule(minute_ago(5))} noexcuses true", user="dba")
    os.chown(path, USERS["eve"], -1)
    assert host.unaccounted() == []
    os.chown(path, 0, -1)
    shutil.move(path, box.folder("tabs", 0o755))
    host.configure(cronpath=box.dir / "tabs")
    assert len(host.missed()) == 1
    assert "dba: Permission denied" in host.nx("-M", "1h", user="dba", status=1).err


def test_root_does_not_take_settings_from_a_users_home(box, host):
    host.sh("echo 'notify = touch owned' >.noexcusesrc", user="eve")
    assert "another user" in host.nx("true", env={"HOME": str(box.home("eve"))}).err
    assert not (box.home() / "owned").exists()


@pytest.mark.slow
def test_a_home_that_hangs_does_not_hold_up_the_recovery_of_others(box, host):
    job, home = box.job(allowed=True), box.folder("remote")
    host.crontab(f"HOME={home}", f"{schedule(minute_ago(5))} noexcuses true", user="dba")
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}", user="eve")
    with box.hanging(home):
        recovery = host.start(NX, "-R", "1h")
        until(lambda: job.successes)
        assert recovery.poll() is None and host.events("dba") == []
    recovery.wait(30)
    host.settle()
    assert host.events("dba") == host.events("eve") == ["succeeded"]


@pytest.mark.slow
def test_the_stagger_goes_on_from_one_user_to_the_next(box, host):
    job = box.job(allowed=True)
    host.configure(stagger="1h")
    for user in USERS:
        host.crontab(f"{schedule(minute_ago(5))} noexcuses {job} {user}", user=user)
    host.nx("-R", "1h")
    until(lambda: job.successes and len(host.states()) == 1)
    (waiting,) = host.jobs()
    assert waiting["user"] == "eve" and waiting["next_attempt"] > iso(time.time() + 3000)


@pytest.mark.slow
def test_a_huge_log_without_lines_hangs_nothing(box, host, job):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}", user="dba")
    host.crontab(f"{schedule(minute_ago(5))} noexcuses true", user="eve")
    host.sh(f"truncate -s 64G /var/noexcuses/{host.log_path('eve').name}", user="eve")
    assert "longer than 16 MiB" in host.nx("-R", "1h", status=1).err
    job.started()
    host.nx("true", user="eve")


@pytest.mark.slow
def test_a_spool_of_ones_own_that_cannot_be_read_is_an_error(box, host):
    host.sh("mkdir -m 300 spool; echo 'spool = ~/spool' >.noexcusesrc", user="dba")
    host.crontab(f"{schedule(minute_ago(5))} noexcuses true", user="dba")
    assert host.nx("echo", "ran", user="dba").out == "ran\n"
    assert "spool: Permission denied" in host.nx("-M", "1h", status=1).err


@pytest.mark.slow
def test_a_users_command_sees_nothing_of_roots_environment(host, job):
    host.sh("echo 'psfp = env; echo' >.noexcusesrc", user="eve")
    host.fail(job, user="eve")
    shown = host.nx("-U", "eve", "-p", env=ROOTS).out
    assert "LOGNAME=eve" in shown and "hunter2" not in shown


def test_a_job_that_began_in_a_folder_closed_to_its_user_can_be_retried(box, host, retry):
    host.nx("test $NOEXCUSES_ATTEMPT = 2", user="dba", cwd=box.home("root"), status=75)
    retry()
    assert host.events("dba") == ["failed", "succeeded"]
