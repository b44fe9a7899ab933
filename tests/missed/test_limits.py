"""The stated limits of a period and of a crontab: up to them it works, and beyond it refuses."""

import pytest

from helpers.sandbox import lines, minute_ago, schedule

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("action", ["-M", "-R"])
def test_a_period_with_over_200_000_runs_is_refused(host, job, action):
    host.crontab(f"* * * * * noexcuses {job}")
    refusal = host.nx(action, "139d", status=1)  # 200,160 minutes
    assert "200,000" in refusal.err and "shorter" in refusal.err
    host.quiet()
    assert not (refusal.out or job.starts or host.states())


def test_a_period_with_fewer_runs_is_judged(host, job):
    host.crontab(f"* * * * * noexcuses {job}")
    assert 138 * 1440 - 5 <= len(host.missed("138d")) <= 138 * 1440 + 1


def test_a_history_of_over_200_000_entries_is_refused(host):
    host.nx("true")
    (entry,) = lines(host.log_path())
    host.log_path().write_text(f"{entry}\n" * 200_001)
    assert "200,000" in host.nx("--history", "1d", status=1).err


def guarded_lines(job, count):
    return [f"{schedule(minute_ago(5))} noexcuses {job} {number}" for number in range(count)]


def test_a_crontab_may_have_5000_guarded_lines_besides_others(host, job):
    host.crontab(*guarded_lines(job, 5000), *["0 0 * * * true"] * 10)
    assert len(host.missed()) == 5000


@pytest.mark.parametrize("action", [["-M", "1h"], ["--check"]], ids=["-M", "--check"])
def test_a_crontab_with_more_guarded_lines_is_refused(host, job, action):
    host.crontab(*guarded_lines(job, 5001))
    refusal = host.nx(*action, status=1)
    assert "5000 guarded lines" in refusal.out + refusal.err
