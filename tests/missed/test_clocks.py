"""A wrong clock, since corrected: what it wrote decides nothing about other runs."""

import pytest

from helpers.sandbox import fake_clock, iso, lines, minute_ago, schedule, stamp, until

pytestmark = [pytest.mark.slow, pytest.mark.needs("faketime")]


@pytest.fixture(params=["+2h", "+3650d", "@1970-01-01 00:10:00"])
def wrong(request):
    """The variables under which a program sees a wrong clock."""
    return fake_clock(request.param)


@pytest.fixture
def mirror(box, host):
    host.configure(mirror=box.folder("mirror"))
    return box.dir / "mirror"


@pytest.fixture
def cron2(box, mirror):
    host = box.host("cron2")
    host.configure(mirror=mirror)
    return host


def test_latest_is_not_superseded_by_a_logged_run(host, job, wrong):
    job.allow()
    host.nx("--latest", job, env=wrong)
    host.nx("--latest", job)
    assert host.events() == ["succeeded", "succeeded"]


@pytest.mark.parametrize("rebooted", [False, True])
def test_latest_is_not_superseded_by_an_outstanding_run(host, job, wrong, rebooted):
    host.fail("--latest", job, env=wrong)
    if rebooted:
        host.reboot()
    job.allow()
    host.nx("--latest", job)
    assert len(job.successes) == 1


def test_latest_runs_under_a_wrong_clock_too(host, job, wrong):
    job.allow()
    host.nx("--latest", job)
    host.nx("--latest", job, env=wrong)
    assert host.events() == ["succeeded", "succeeded"]


def test_latest_still_gives_way_to_a_newer_run(host, job, wrong):
    host.fail("--latest", job)
    host.reboot()
    job.allow()
    host.nx(job)
    host.nx("true", env=wrong)
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1 and host.events()[-1] == "superseded"


def test_latest_recovers_a_missed_run_in_spite_of_one_from_the_future(host, job):
    due = minute_ago(5)
    daily = " ".join(schedule(due).split()[:2]) + " * * *"
    host.crontab(f"{daily} noexcuses --latest {job}")
    job.allow()
    host.nx("--latest", job, env=fake_clock("-1d"))
    host.nx("--latest", job, env=fake_clock("+3d"))
    host.nx("true", "corrected before the run was due", env=fake_clock("-20m"))
    host.nx("-R", "1h")
    host.settle()
    assert job.successes[2:] == [f"{iso(due)} cron1 "]


@pytest.mark.parametrize("copies", [1, 5000])
def test_wrong_entries_hide_no_run_from_m_or_the_history(host, job, wrong, copies):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}")
    job.allow()
    host.nx(job)
    host.nx("true", env=wrong)
    right, other = host.log_path().read_text().splitlines(keepends=True)
    host.log_path().write_text(right + other * copies)
    assert host.unaccounted() == [] and job.path in host.nx("--history", "1h").out


@pytest.mark.parametrize("boot", ["last", "this"])
def test_a_wrong_entry_does_not_show_that_the_host_was_up(host, wrong, boot):
    due = minute_ago(5)
    host.nx("true", "before the outage", env=fake_clock("-20m"))
    if boot == "this":
        host.reboot()
    host.nx("true", "at a wrong time", env=wrong)
    if boot == "last":
        host.reboot()
    host.crontab(f"{schedule(due)} noexcuses echo missed", age=600)
    assert [row[:19] for row in host.missed()] == [stamp(due)]


def test_the_mirrors_log_stays_complete(host, mirror, wrong):
    for number, env in enumerate(({}, wrong, {}, wrong, {}, {})):
        host.nx("true", number, env=env)
    host.settle()
    assert sorted(lines(mirror / host.log_path().name)) == sorted(lines(host.log_path()))


def test_a_takeover_repeats_no_success(host, cron2, job, wrong):
    cron2.crontab(f"{schedule(minute_ago(5))} noexcuses {job}")
    job.allow()
    host.nx("true", env=wrong)
    host.nx(job)
    host.settle()
    for args in (["-A", "cron1"], ["-x", "all"], ["-H", "cron1", "-R", "1h"]):
        cron2.nx(*args)
        cron2.settle()
    assert len(job.successes) == 1


def test_a_run_from_a_wrong_time_leaves_the_mirror_when_it_ends(host, mirror, job, wrong):
    host.fail(job, env=wrong)
    host.reboot()
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert not list(mirror.glob("*.state.*"))
    assert sorted(lines(mirror / host.log_path().name)) == sorted(lines(host.log_path()))


@pytest.mark.parametrize("mistaken", ["the run", "the adopter"])
@pytest.mark.crossed
def test_an_adopted_run_is_not_repeated_at_home(host, cron2, job, wrong, mistaken):
    host.fail(job, env=wrong if mistaken == "the run" else {})
    host.reboot()
    job.allow()
    cron2.nx("-A", "cron1", env=wrong if mistaken == "the adopter" else {})
    cron2.nx("-x", "all")
    until(lambda: job.successes)
    cron2.settle()
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1
