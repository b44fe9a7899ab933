"""Taking over the files and daemons of the Perl tool."""

import calendar
import shutil

import pytest

from helpers.sandbox import BIND, DATA, alive, fake_clock, lines, until

UPLOAD = "/opt/jobs/upload /srv/db.sql 'São Paulo'"


@pytest.fixture(params=["0.2", "1.0"])
def spool(request, box, host):
    """The Perl tool's spool, and its job, which records how it is run."""
    for path in (DATA / "perl-spool" / request.param).iterdir():
        shutil.copyfile(path, host.spool / path.name)
        (host.spool / path.name).chmod(0o600)
    box.overlay("/opt").joinpath("jobs").mkdir(exist_ok=True)
    box.mount(box.bin, "/opt/jobs", flags=BIND)
    box.script(
        "upload", f'echo "$1|$2|$REGION|$(pwd -P)" >>{box.dir}/ran; test ! -e {box.dir}/fail'
    )
    return host.spool


def test_its_job_is_listed_and_run(box, host, spool):
    assert host.nx("-l").out == f"pid 14: noexcuses -d 30m {UPLOAD}\n"
    assert host.nx("-v", "-x", "14").out == f"Executing: {UPLOAD}\n"
    host.quiet()
    assert lines(box.dir / "ran") == [f"/srv/db.sql|São Paulo|eu west|{box.home()}"]
    assert host.spooled() == [host.log_path()]


def test_its_job_is_retried_like_ours(box, host, spool):
    (box.dir / "fail").touch()
    host.nx("-x", "all")
    until(lambda: "event=failed" in host.log_path().read_text(errors="replace"))
    host.reboot()
    (box.dir / "fail").unlink()
    host.nx("-x", "all")
    host.quiet()
    assert len(lines(box.dir / "ran")) == 2 and host.jobs() == []


def test_its_job_is_cancelled(box, host, spool):
    assert host.nx("-v", "-k", "14").out == "Cancelling: 14\n"
    assert host.spooled() == [host.log_path()] and not lines(box.dir / "ran")


def test_its_job_is_adopted(box, host, spool):
    cron2 = box.host("cron2")
    shutil.copytree(spool, box.dir / "mirror")
    for each in (host, cron2):
        each.configure(mirror=box.dir / "mirror")
    assert cron2.nx("-v", "-A", "cron1").out == f"Adopting: {UPLOAD}\n"
    cron2.nx("-x", "all")
    cron2.settle()
    assert host.nx("-v", "-f").out == f"Forgetting: {UPLOAD}\n"
    assert len(lines(box.dir / "ran")) == 1 and host.jobs() == []


@pytest.mark.needs("faketime")
def test_its_log_counts(host, spool):
    host.crontab(
        r"29 9 * * * noexcuses /opt/jobs/report daily 'two words' 'back\slash' ''",
        f"29 9 * * * noexcuses -d 30m {UPLOAD}",
        "24 9 * * * /opt/bin/noexcuses /opt/jobs/report weekly",
        "29 9 * * * noexcuses /opt/jobs/report monthly",
    )
    env = fake_clock("@2026-12-31 09:40:00")
    result = host.nx("-M", "1h", env=env)
    assert result.out.split()[-1] == "monthly" and result.out.count("\n") == 1 and not result.err
    kept = [line for line in host.log_path().read_bytes().splitlines(True) if b" # " in line]
    host.log_path().write_bytes(b"".join(kept))
    assert not any("weekly" in row for row in host.unaccounted(env=env))


@pytest.mark.needs("faketime")
def test_its_local_times_are_read_in_the_lines_zone_and_in_both_passes(box, host):
    def entry(when, job):
        return f"{when} host=cron1 user=root config=/c delay=1h cmd=<<{job}>> rc=0 logtime={when}\n"

    box.set_zone("Europe/Berlin")
    host.crontab("30 * * * * noexcuses hourly", "TZ=America/New_York", "15 3 * * * noexcuses zoned")
    host.log_path().write_text(
        entry("2027-10-31 02:30:01", "hourly") * 2 + entry("2027-10-30 22:15:01", "zoned")
    )
    now = calendar.timegm((2027, 10, 31, 2, 20, 0))
    assert host.unaccounted("2h", env=fake_clock(str(now)) | {"FAKETIME_FMT": "%s"}) == []


@pytest.mark.needs("perl")
@pytest.mark.parametrize("stranger", [False, True])
def test_its_live_daemon_is_signalled_and_a_stranger_is_not(box, host, spool, stranger):
    script = box.folder("old") / ("other" if stranger else "noexcuses")
    script.write_text('$| = 1; $SIG{HUP} = sub { print "hup\\n" }; print "up\\n"; sleep while 1;')
    daemon = host.start("perl", script, "/opt/jobs/upload", "/srv/db.sql", "São Paulo")
    daemon.stdout.readline()
    (state,) = (path for path in host.spooled() if path != host.log_path())
    state.write_text(state.read_text().replace("pid 14", f"pid {daemon.pid}"))
    (box.dir / "fail").touch()
    assert host.jobs()[0]["state"] == ("stopped" if stranger else "waiting")
    host.nx("-x", "all")
    if stranger:
        until(lambda: lines(box.dir / "ran"))
    else:
        assert daemon.stdout.readline() == "hup\n" and len(host.processes()) == 1
    host.nx("-k", "all")
    assert alive(daemon.pid) == stranger and not state.exists()


@pytest.mark.needs("faketime")
@pytest.mark.parametrize("ending", ["-x", "-k"])
def test_its_files_in_var_run_are_found_and_its_job_moves_to_our_spool(box, host, spool, ending):
    theirs = spool.rename(host.var / "run/noexcuses")
    spool.mkdir()
    (box.dir / "fail").touch()
    assert host.nx("-l").out == f"pid 14: noexcuses -d 30m {UPLOAD}\n"
    assert (
        "/opt/jobs/report" in host.nx("--history", "1d", env=fake_clock("@2026-12-31 09:40:00")).out
    )
    host.nx("-x", "all")
    until(lambda: host.events() == ["failed"])
    assert [path.suffix for path in theirs.iterdir()] == [".log"]
    host.reboot()
    shutil.rmtree(theirs)
    (box.dir / "fail").unlink()
    host.nx(ending, "all")
    host.settle()
    assert host.events() == ["failed", {"-x": "succeeded", "-k": "cancelled"}[ending]]
