"""--pause and --resume."""

import json

import pytest

from helpers.backlogs import fail_runs, has_processes, named_job, queued, succeeded
from helpers.nights import DAY
from helpers.sandbox import HOLD, NX, fake_clock, lines, minute_ago, schedule, until


@pytest.fixture
def job(box):
    return box.job(allowed=True)


def resume(host, *options, **more):
    host.nx("--resume", *options, **more)
    host.settle()


def status(host, expected=0, **options):
    (row,) = json.loads(host.nx("--status", "--json", status=expected, **options).out)
    return row


def test_runs_are_queued_in_silence_and_go_on_oldest_first(box, host):
    job = named_job(box)
    job.allow()
    host.nx("--pause")
    result = host.nx(job, env={"RUN": "0"}, status=75)
    fail_runs(host, range(1, 8), job)
    has_processes(host, 1)
    assert result.out == result.err == "" and job.starts == []
    assert {run["last_result"] for run in host.jobs()} == {"paused"}
    resume(host)
    assert succeeded(job) == list(range(8)) and not box.mails()
    assert host.events() == ["paused", "resumed", *["succeeded"] * 8]
    assert "8 runs: 8 succeeded" in host.nx("--history", "1h").out


def test_each_run_gets_an_attempt_when_the_period_ends(box, host):
    job = named_job(box)
    host.nx("--pause", "1h")
    fail_runs(host, range(6), job)
    host.crash()
    host.nx("--pause", "2s")
    host.nx("-x", "all")
    until(lambda: len(job.starts) == 6, "an attempt for each")


def test_a_retry_that_comes_due_waits(box, host):
    job = box.job()
    host.fail(job)
    job.allow()
    host.nx("--pause")
    assert "paused by root" in host.nx("-x", "all").err
    until(lambda: list(host.spool.rglob("queue.*")), "the run to be queued")
    assert len(job.starts) == 1
    resume(host)
    assert len(job.successes) == 1


def test_a_run_that_waits_for_a_lock_does_not_start(box, host, job):
    holder = box.job("holder", HOLD, allowed=True)
    first = host.start(NX, "--lock", "db", holder)
    holder.started()
    second = host.start(NX, "--lock", "db", job)
    until(lambda: len(host.states()) == 2)
    (told,) = host.nx("--pause").out.splitlines()
    assert told.startswith("Still running: ") and str(holder) in told
    holder.release()
    assert (first.wait(), second.wait()) == (0, 75) and job.starts == []
    resume(host)
    assert len(job.successes) == 1


@pytest.mark.parametrize("which", [0, 1])
def test_x_with_an_id_tries_just_that_run(box, host, which):
    job = named_job(box)
    job.allow()
    host.nx("--pause")
    fail_runs(host, range(3), job)
    until(lambda: len(queued(host)) == 2)
    host.nx("-x", host.jobs()[which]["id"])
    until(lambda: len(host.states()) == 2 and len(queued(host)) == 1)
    assert succeeded(job) == [which]
    resume(host)
    assert sorted(succeeded(job)) == [0, 1, 2]


def test_a_paused_line_keeps_its_redirection_and_its_tail(box, host):
    job, upload = box.job(body="echo data", allowed=True), box.script("upload", "zcat f >>sent")
    host.nx("--pause")
    host.sh(f"noexcuses {job} | gzip > f && {upload}", status=None)
    assert not (box.home() / "sent").exists()
    resume(host)
    assert lines(box.home() / "sent") == ["data"]


def test_skip_logs_the_run_and_stops_its_chain(box, host, job):
    chained = f"noexcuses {job} a && noexcuses {job} b"
    host.crontab(f"{schedule(minute_ago(0))} {chained}")
    host.nx("--pause", "--skip")
    host.sh(chained, status=75)
    host.nx(job)
    resume(host)
    assert job.starts == [] and host.events() == ["paused", "skipped", "skipped", "resumed"]
    assert host.missed(env=fake_clock("+2m")) == []


@pytest.mark.parametrize("options", [[], ["--skip"]])
def test_a_made_up_run_waits_and_its_line_is_not_started(box, host, job, options):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job} > out")
    host.nx("--pause", *options)
    host.nx("-R", "1h")
    assert status(host)["state"] == "paused" and not (box.home() / "out").exists()
    resume(host)
    assert len(job.successes) == 1 and host.unaccounted() == []


def test_skip_names_the_lines_whose_file_it_cannot_spare(host, job):
    host.crontab(f"@daily noexcuses '{job} > quoted'", f"@daily noexcuses {job} > bare")
    (warning,) = host.nx("--pause", "--skip").err.splitlines()
    assert "line 3: its shell will empty" in warning


def test_a_match_pauses_and_resumes_only_its_jobs(host, job):
    host.crontab(*(f"@yearly noexcuses {job} {name}" for name in ("mail", "dump", "other")))
    for name in ("mail", "dump"):
        host.nx("--pause", "--match", name)
        host.nx(job, name, status=75)
    host.nx(job, "other")
    assert "dump" in host.nx("--resume", "--match", "mail").err
    until(lambda: len(host.states()) == 1)
    assert len(job.successes) == 2
    resume(host)
    assert len(job.successes) == 3


def test_a_pause_outlasts_a_reboot(host, job):
    host.nx("--pause", "1h")
    host.nx(job, status=75)
    host.reboot()
    host.nx("-x", "all")
    host.nx(job, status=75)
    assert job.starts == []
    resume(host)
    assert len(job.successes) == 2


@pytest.mark.needs("root")
def test_a_user_pauses_only_their_own_jobs(host, job):
    host.nx("--pause", user="eve")
    host.sh(f"cp {host.spool}/.noexcuses-pause.* {host.spool}/.noexcuses-pause.0", user="eve")
    host.nx(job, user="dba"), host.nx(job)
    host.nx(job, user="eve", status=75)
    resume(host, "-U", "eve")
    assert len(job.successes) == 3


@pytest.mark.needs("root")
def test_root_pauses_everyone_whatever_their_spool(box, host, job):
    host.sh("mkdir own; echo 'spool = ~/own' > .noexcusesrc", user="dba")
    host.nx("--pause")
    for user in ("dba", "eve"):
        host.nx(job, user=user, status=75)
    assert "paused by root" in host.nx("--resume", user="dba", status=1).err
    assert job.starts == []
    resume(host)
    assert len(job.successes) == 2


@pytest.mark.needs("faketime")
@pytest.mark.parametrize(("period", "later"), [([], 1), (["3d"], 0)])
def test_status_is_healthy_unless_a_pause_is_forgotten(host, job, period, later):
    host.crontab(f"0 0 29 2 * noexcuses {job}")
    host.nx("--pause", *period)
    host.nx(job, status=75)
    until(lambda: not queued(host))
    row = status(host)
    assert row["state"] == "paused" and ("until" in row["reason"]) == bool(period)
    assert status(host, later, env=fake_clock(f"+{DAY + 60}"))["state"] == "paused"
    (gauge,) = (each for each in host.nx("--metrics").out.splitlines() if "_paused{" in each)
    assert gauge.endswith(" 1")
    host.sh(row["remedy"])
    host.settle()
    assert status(host)["state"] == "ok"


@pytest.mark.parametrize(
    ("options", "words", "expected"),
    [(["soon"], "bad period", 2), (["0"], "at least", 2), (["--match", "typo"], "typo", 1)],
)
def test_a_bad_pause_changes_nothing(host, job, options, words, expected):
    assert words in host.nx("--pause", *options, status=expected).err
    host.nx(job)
    assert host.events() == ["succeeded"]
