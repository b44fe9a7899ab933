"""The stated limits of a period and of a crontab: up to them it works, and beyond it refuses."""

import pytest
from sandbox import lines, minute_ago, schedule

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("action", ["-M", "-R"])
def test_a_period_with_over_250_000_runs_is_refused(host, job, action):
    host.crontab(f"* * * * * noexcuses {job}")
    refusal = host.nx(action, "174d", status=1)  # 250,560 minutes
    assert "250,000" in refusal.err and "shorter" in refusal.err
    host.quiet()
    assert not (refusal.out or job.starts or host.states())


def test_a_period_with_fewer_runs_is_judged(host, job):
    host.crontab(f"* * * * * noexcuses {job}")
    assert 173 * 1440 - 5 <= len(host.missed("173d")) <= 173 * 1440 + 1


def test_a_history_of_over_250_000_entries_is_refused(host):
    host.nx("true")
    (entry,) = lines(host.log_path())
    host.log_path().write_text(f"{entry}\n" * 250_001)
    assert "250,000" in host.nx("--history", "1d", status=1).err


def guarded_lines(job, count):
    return [f"{schedule(minute_ago(5))} noexcuses {job} {number}" for number in range(count)]


def test_a_crontab_may_have_5000_guarded_lines_besides_others(host, job):
    host.crontab(*guarded_lines(job, 5000), *["0 0 * * * true"] * 10)
    assert len(host.missed()) == 5000


@pytest.mark.parametrize("count", [5002])
@pytest.mark.parametrize("action", [["-M", "1h"], ["--check"]], ids=["-M", "--check"])
def test_a_crontab_with_more_guarded_lines_is_refused(host, job, action, count):
    host.crontab(*guarded_lines(job, count))
    refusal = host.nx(*action, status=1)
    assert "5000 guarded lines" in refusal.out + refusal.err
