"""What an admin does round a recovery: unsure runs, host names, stopping it, rotating logs."""

import re
import textwrap
import time

import pytest

from helpers.nights import assert_nothing_missed, daily, last_nights, minutes_of, recover, run_at
from helpers.sandbox import HOLD, USERS, iso, stamp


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


class TestUnsure:
    @pytest.fixture(autouse=True)
    def lost_log(self, host, job, nights):
        """In the last two days, the first line was due twice and the second once."""
        weekly = daily(nights[0]).removesuffix("*") + time.strftime("%w", time.gmtime(nights[0]))
        host.crontab(f"{daily(nights[0])} noexcuses {job} a", f"{weekly} noexcuses {job} b")

    @pytest.mark.parametrize("action", ["-M", "-R"])
    def test_each_line_gets_one_warning(self, host, job, action):
        result = host.nx(action, "2d")
        host.settle()
        assert result.out == "" and job.starts == []
        first, second = result.err.splitlines()
        assert "line 2" in first and "2 run(s)" in first
        assert "line 3" in second and "1 run(s)" in second
        for warning in (first, second):
            assert "reach back" in warning and warning.endswith("' -M 2d")
        assert host.nx("-q", action, "2d").err == ""

    @pytest.mark.parametrize("options", [(), ("-H", "cron7")])
    def test_the_command_in_the_warning_starts_them_once(self, host, job, nights, options):
        command = host.nx(*options, "-M", "2d").err.splitlines()[0].rpartition(": ")[2]
        for _ in range(2):
            assert host.sh(command.replace(" -M ", " -R ")).err == ""
            host.settle()
        assert sorted(minutes_of(job)) == [iso(nights[1]), iso(nights[0])]
        assert_nothing_missed(host, *options, "--match", f"{job} a", period="2d")

    def test_m_includes_them_on_request(self, host, job, nights):
        result = host.nx("--unsure", "-M", "2d")
        assert [(row[:19], row[-1]) for row in result.out.splitlines()] == [
            (stamp(nights[1]), "a"),
            (stamp(nights[0]), "a"),
            (stamp(nights[0]), "b"),
        ]
        assert result.err == "" and job.starts == []

    @pytest.mark.parametrize("action", ["-M", "-R"])
    def test_debug_shows_each_with_its_reason(self, host, action):
        evidence = host.nx("-D", action, "2d").out
        rows = evidence.split("Unsure:\n")[1].split("\n\n")[0].splitlines()
        assert [row.split(" # ")[0] for row in rows] == host.missed("2d", "--unsure")
        assert len(rows) == 3 and all("reach back" in row for row in rows)


class TestRenamedHost:
    @pytest.mark.needs("faketime")
    def test_the_host_setting_keeps_its_past(self, host, job, nights):
        host.configure(host="nightly")
        host.crontab(f"{daily(nights[0])} noexcuses {job}")
        run_at(host, f"noexcuses {job}", nights[1])
        host.reboot()
        host.name = "cron9"
        assert host.missed("1d") == [
            f"{stamp(nights[0])} host nightly user root cmd noexcuses {job}"
        ]
        assert recover(host) == "" and minutes_of(job) == [iso(nights[1]), iso(nights[0])]
        assert [log.name for log in host.spool.glob("*.log")] == ["noexcuses.nightly.root.log"]

    @pytest.fixture
    def stopped(self, box, host):
        """A job that failed under the host's former name, and would now succeed."""
        job = box.job()
        host.fail(job)
        host.reboot()
        host.name = "cron9"
        job.allow()
        return job

    def test_the_host_setting_restarts_the_runs_of_that_name(self, host, stopped):
        host.configure(host="cron1")
        assert host.nx("-x", "all").err == ""
        host.settle()
        assert len(stopped.successes) == 1

    def test_x_all_names_the_command_that_restarts_them(self, host, stopped):
        hint = host.nx("-x", "all").err
        host.quiet()
        assert len(stopped.starts) == 1
        host.sh(re.search(r"noexcuses -H cron1 -x all", hint)[0])
        host.settle()
        assert len(stopped.successes) == 1 and "cron1" not in host.nx("-x", "all").err


@pytest.mark.needs("faketime")
def test_l_shows_a_recovery_and_k_all_stops_it(box, host, nights):
    job = box.job(body=f'test "$NOEXCUSES_SCHEDULED" = {iso(nights[3])} || {HOLD}', allowed=True)
    host.crontab(f"{daily(nights[0])} noexcuses {job}")
    run_at(host, f"noexcuses {job}", nights[3])
    host.reboot()
    host.nx("-R", "3d")
    job.started(2)
    (listed,) = host.nx("-l").out.splitlines()
    assert str(job) in listed and "recover" in listed.split("#")[1]
    host.nx("-k", "all")
    host.settle()
    assert len(job.starts) == 2 and len(job.successes) == 1 and host.nx("-l").out == ""
    assert_nothing_missed(host, period="3d")


@pytest.mark.slow
@pytest.mark.needs("root", "faketime", "logrotate")
def test_the_manuals_logrotate_stanza_keeps_every_users_proof(box, host, nights):
    stanza = re.search(r"(?ms)^ +/var/noexcuses/\S+ \{$.*?\}$", host.nx("-m").out)[0]
    settings = box.dir / "logrotate.conf"
    settings.write_text(textwrap.dedent(stanza) + "\n")
    jobs = {user: box.job(f"job-{user}", allowed=True) for user in ("root", *USERS)}
    for user, job in jobs.items():
        host.crontab(f"{daily(nights[0])} noexcuses {job}", user=user)
    for night in nights[3:0:-1]:
        for user, job in jobs.items():
            run_at(host, f"noexcuses {job}", night, user=user)
        result = host.run("/usr/sbin/logrotate", "--force", "--state", "/var/rotated", settings)
        assert result.out + result.err == ""
    for user in jobs:
        logs = sorted(host.spool.glob(f"{host.log_path(user).name}*"))
        assert [log.name.split(".log")[1] for log in logs] == [".1", ".2.gz", ".3.gz"]
        assert {(log.owner(), log.stat().st_mode & 0o777) for log in logs} == {(user, 0o600)}

    host.reboot()
    for _ in range(2):
        assert recover(host, period="4d") == ""
    for job in jobs.values():
        assert minutes_of(job) == list(map(iso, nights[3::-1]))
