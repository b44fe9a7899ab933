"""Rights that a line has taken from its job, as with setpriv, stay away after a restart."""

from pathlib import Path

import pytest

from helpers.sandbox import EXTRA_GROUP, HOLD, NX, USERS, lines, until

pytestmark = pytest.mark.needs("root", "setpriv")

DBA = USERS["dba"]
AS_DBA = f"--reuid={DBA} --regid={DBA}"
RECORD_RIGHTS = 'echo $(id -G; grep -E "^(Uid|Gid|CapEff|CapBnd|NoNew)" /proc/self/status) >>rights'
RESTRICTIONS = [
    f"{AS_DBA} --clear-groups",
    f"{AS_DBA} --groups={DBA}",
    f"--reuid={DBA} --regid={EXTRA_GROUP} --clear-groups",
    f"{AS_DBA} --init-groups --no-new-privs",
    f"{AS_DBA} --init-groups --bounding-set=-all",
    "--bounding-set=-net_raw,-sys_time",
    "--no-new-privs",
    "--securebits +noroot,+noroot_locked",
]


def rights(job):
    return lines(job.dir / "rights")


def restart(host, job):
    host.reboot()
    job.release()
    job.allow()
    host.nx("-x", "all")
    host.settle()


@pytest.mark.parametrize("restriction", RESTRICTIONS)
@pytest.mark.parametrize("ending", ["failed", "cut short"])
@pytest.mark.crossed
def test_a_restarted_job_has_the_rights_of_its_first_attempt(box, host, restriction, ending):
    job = box.job(body=f"{RECORD_RIGHTS}; {HOLD}")
    wrapper = host.start("setpriv", *restriction.split(), NX, job, cwd="/", env={"HOME": "/"})
    until(lambda: rights(job))
    if ending == "failed":
        job.release()
        assert wrapper.wait() == 75
    restart(host, job)
    first, second = rights(job)
    assert second == first


@pytest.mark.parametrize("restriction", RESTRICTIONS)
def test_so_has_its_notify_command(box, host, job, restriction):
    notify = box.job("notify", RECORD_RIGHTS, allowed=True)
    host.run("setpriv", *restriction.split(), NX, "--notify", notify, job, cwd="/", status=75)
    until(lambda: rights(notify))
    restart(host, job)
    first, second = rights(notify)
    assert second == first


def test_a_group_that_the_account_has_gained_since_reaches_the_restarted_job(box, host):
    job = box.job(body="id -G >>rights")
    host.run("setpriv", *f"{AS_DBA} --clear-groups".split(), NX, job, cwd="/", status=75)
    with Path("/etc/group").open("a") as file:
        file.write("late:x:61011:dba\n")
    restart(host, job)
    assert rights(job) == [f"{DBA}", f"{DBA} 61011"]


def test_a_group_that_only_the_first_attempt_had_is_not_taken_on_the_files_word(box, host):
    job = box.job(body="id -G >>rights")
    host.run("setpriv", f"--reuid={DBA}", "--regid=0", "--groups=4", NX, job, cwd="/", status=75)
    restart(host, job)
    assert rights(job) == ["0 4", f"{DBA}"]


def test_what_a_whole_container_lacked_is_there_once_a_deploy_allows_it(box, host):
    job = box.job(body=RECORD_RIGHTS)
    container = ("unshare", "--pid", "--fork", "--mount-proc")
    limits = ("setpriv", "--no-new-privs", "--bounding-set=-net_raw")
    host.run(*container, *limits, "sh", "-c", f"noexcuses {job}; exit", status=75)
    restart(host, job)
    host.run(job)
    limited, restarted, plain = rights(job)
    assert limited != restarted == plain
