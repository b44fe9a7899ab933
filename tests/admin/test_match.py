"""--match, and several pids or ids for -k and -x."""

import pytest

from helpers.sandbox import minute_ago, schedule, until


@pytest.fixture
def jobs(box, host):
    """Two jobs that have a line and an outstanding run each."""
    jobs = box.job("dump"), box.job("poll")
    host.crontab(*(f"@reboot noexcuses {job} main db" for job in jobs))
    for job in jobs:
        host.fail(job, "main", "db")
    return jobs


@pytest.fixture
def three_runs(box, host):
    """Three outstanding jobs that would now succeed, and their rows of -l."""
    jobs = [box.job(name) for name in "abc"]
    for job in jobs:
        host.fail(job)
        job.allow()
    return jobs, host.jobs()


@pytest.mark.parametrize("action", ["-l", "-l -v", "-p", "--history 1h", "--status", "--metrics"])
def test_a_listing_is_limited(host, jobs, action):
    shown = host.nx("--match", "dump main", *action.split(), status=None).out
    assert "dump" in shown and "poll" not in shown


def test_k_all_is_limited(host, jobs):
    host.nx("-k", "all", "--match", "dump")
    (left,) = host.jobs()
    assert jobs[1].path in left["command"]


def test_x_all_is_limited(host, jobs):
    dump, poll = jobs
    dump.allow()
    host.reboot()
    host.nx("--match", "dump", "-x", "all")
    host.quiet()
    assert len(dump.successes) == len(poll.starts) == 1


def test_missed_runs_are_listed_and_recovered_for_one_line(box, host):
    dump, poll = box.job("dump", allowed=True), box.job("poll", allowed=True)
    host.crontab(*(f"{schedule(minute_ago(5))} noexcuses {job}" for job in (dump, poll)))
    (missed,) = host.missed("1h", "--match", "dump")
    assert missed.endswith(dump.path)
    host.nx("--match", "dump", "-R", "1h")
    host.settle()
    assert len(dump.successes) == 1 and not poll.starts
    (missed,) = host.unaccounted()
    assert missed.endswith(poll.path)


def test_the_exit_status_of_status_is_that_of_the_matching_rows(host, job):
    host.crontab("@reboot noexcuses true healthy")
    host.fail(job)
    assert "healthy" in host.nx("--status", "--match", "healthy").out


def test_a_line_that_has_nothing_outstanding_is_no_error(host):
    host.crontab("@daily noexcuses true healthy")
    assert host.nx("-l", "--match", "healthy").out == ""


@pytest.mark.slow
@pytest.mark.parametrize("text", ["DUMP", "d.mp"])
def test_text_that_matches_nothing_is_an_error_and_changes_nothing(host, jobs, text):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {jobs[0]} missed")
    before = host.events()
    actions = ("-l", "-p", "-k all", "-x all", "-M 1h", "-R 1h", "--history 1h", "--status")
    for action in (*actions, "--metrics"):
        result = host.nx("--match", text, *action.split(), status=1)
        assert f"contains {text}" in result.err and not result.out.count("dump")
    assert host.events() == before and len(host.states()) == 2


def test_empty_text_does_not_cancel_everything(host, jobs):
    assert host.nx("--match", "", "-k", "all", status=None).returncode
    assert len(host.states()) == 2


@pytest.mark.parametrize("args", [["touch", "ran"], ["--check"], ["-k", "123"]], ids=" ".join)
def test_match_is_refused_where_it_means_nothing(box, host, args):
    result = host.nx("--match", "touch", *args, status=None)
    assert result.returncode and "--match" in result.err
    assert not list(box.home().iterdir())


@pytest.mark.slow
def test_k_takes_pids_and_ids_and_the_same_run_twice(host, three_runs):
    _, (first, second, third) = three_runs
    host.nx("-k", first["pid"], third["id"], first["id"])
    assert [run["id"] for run in host.jobs()] == [second["id"]]
    assert host.events().count("cancelled") == 2


def test_x_takes_pids_and_ids(host, three_runs):
    jobs, (first, _, third) = three_runs
    host.nx("-x", first["id"], third["pid"])
    until(lambda: len(host.states()) == 1)
    assert [len(job.successes) for job in jobs] == [1, 0, 1]


@pytest.mark.parametrize("action", ["-k", "-x"])
def test_one_unknown_id_spares_the_others(host, job, action):
    pid = host.fail(job)
    assert "nosuch" in host.nx(action, pid, "nosuch", status=1).err
    assert len(host.jobs()) == 1 and host.events() == ["failed"]
