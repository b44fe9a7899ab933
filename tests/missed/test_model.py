"""Months of a host's life, from a seed: each verdict is held against what really happened."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest

import noexcuses as nx
from helpers.host_model import DAY, FIRST_DAY, HOUR, MINUTE, Job, ModelHost, Times, run_of

LIVES = int(os.environ.get("TEST_MODEL_LIVES", "30"))
LIFE = 90 * DAY
HOURS = [(), (3,), (3,), (3,), (22,), (3, 15), (0, 6, 12, 18), (9, 10, 11, 12)]
WEEKDAYS = [(), (), (), (), (1, 2, 3, 4, 5), (0,)]


@pytest.fixture(autouse=True)
def keep_zone():
    zone = os.environ.get("TZ")
    yield
    nx.set_zone(zone)


class Life:
    """Chooses what happens to a host, and checks each recovery."""

    def __init__(self, seed):
        self.seed, self.rng, self.host = seed, random.Random(seed), ModelHost()
        self.names = (f"job{number}" for number in range(1000))  # a removed line never returns
        self.former = set()  # nor does a line's former schedule
        self.counts = Counter()
        self.fates = {}  # of the runs that outages took: the last verdict on each

    def play(self):
        host, rng = self.host, self.rng
        for _ in range(3):
            self.add_line()
        events = {
            self.outage: 8,
            self.cron_outage: 2,
            self.recover: 3,
            self.edit: 4,
            host.rotate: 3,
            self.lose_log: 0.7,
            self.change_zone: 0.4,
        }
        while host.now < FIRST_DAY + LIFE:
            host.stay_up(self.some_time())
            rng.choices(list(events), list(events.values()))[0]()

    def some_time(self):
        longest = self.rng.choice([HOUR, 12 * HOUR, 2 * DAY, 5 * DAY])
        return self.rng.randrange(MINUTE, longest, MINUTE)

    def some_times(self):
        rng = self.rng
        return Times((rng.choice([0, 0, 1, 30]),), rng.choice(HOURS), rng.choice(WEEKDAYS))

    def outage(self):
        self.host.go_down(self.some_time())
        at_boot = [self.host.write_crontab, self.edit, self.change_zone, self.lose_log]
        for event, chance in zip(at_boot, [0.2, 0.2, 0.02, 0.03], strict=True):
            if self.rng.random() < chance:
                event()
        self.recover()

    def cron_outage(self):
        self.host.stop_cron(self.some_time(), self.rng.choice([self.add_line, lambda: None]))
        self.recover()

    def edit(self):
        host, rng = self.host, self.rng
        name = rng.choice(list(host.jobs))
        action = rng.choice(["add or remove", "reschedule", "touch"])
        if not host.jobs[name].guarded:
            host.write_crontab(**{name: Job(host.jobs[name].times)})
        elif action == "reschedule":
            self.reschedule(name)
        elif action == "touch":
            host.write_crontab()
        elif len(host.jobs) > rng.randint(1, 4):
            host.write_crontab(**{name: None})
        else:
            self.add_line()

    def add_line(self):
        job = Job(self.some_times(), guarded=self.rng.random() < 0.7)
        self.host.write_crontab(**{next(self.names): job})

    def reschedule(self, name):
        """Move or widen a schedule, unless the log would be the same had it always been so."""
        old, new = self.host.jobs[name].times, self.some_times()
        wider = [replace(old, weekdays=()), replace(old, hours=())]
        times = self.rng.choice([new, new, *wider])
        self.former.add((name, old))
        if (name, times) not in self.former and not self.host.could_have_had(name, times):
            self.host.write_crontab(**{name: Job(times)})

    def lose_log(self):
        if self.rng.random() < 0.2:
            self.host.wipe_spool()
        else:
            self.host.lose_file(self.rng.randrange(len(self.host.files)))

    def change_zone(self):
        zones = [zone for zone in (-8, -5, 0, 1, 9) if zone != self.host.zone]
        self.host.set_zone(self.rng.choice(zones))

    def recover(self):
        host = self.host
        days = self.rng.choice([1, 3, 7])
        host.tell(f"-R {days}d")
        start = int(host.now) - days * DAY
        verdicts = {run_of(verdict): verdict for verdict in host.verdicts(start)}
        missed = [run for run, verdict in verdicts.items() if verdict.kind == nx.Verdict.MISSED]
        for run in missed:
            assert run not in host.ran, self.report("missed, but it ran", run)
            assert run in host.owed, self.report("missed, but not owed", run)
        for run in sorted(host.owed - host.ran):
            if run[1] >= start:
                self.check_true_miss(run, verdicts.get(run))
        for run in missed:
            host.launch(verdicts[run])
        self.counts.update(recoveries=1, verdicts=len(verdicts))

    def check_true_miss(self, run, verdict):
        is_missed = verdict and verdict.kind == nx.Verdict.MISSED
        if self.is_provable(*run):
            self.counts["provable"] += 1
            assert is_missed, self.report(f"not recovered ({verdict and verdict.reason})", run)
        if is_missed and self.host.changed > run[1]:
            self.counts["missed after a rewrite"] += 1
        if verdict:
            self.fates[run] = verdict

    def is_provable(self, name, instant):
        """Tell whether a run's line has a logged past, with crontab, log and zone intact since."""
        host = self.host
        if host.changed > instant:
            return False
        if instant < host.rezoned + DAY:  # further west, its local minute may have had its run
            return False
        starts = [row.instant for row in host.rows_of(name) if row.by_cron]
        return any(host.disturbed < start < instant for start in starts)

    def report(self, fault, run):
        name, instant = run
        title = f"seed {self.seed}: {name} at {nx.iso_time(instant)}: {fault}"
        return "\n".join([title, *self.host.story[-30:]])


@pytest.mark.slow
def test_a_run_is_missed_only_if_it_was_lost_and_always_if_that_can_be_proved(record_property):
    counts, fates = Counter(), []
    for seed in range(LIVES):
        life = Life(seed)
        life.play()
        counts.update(life.counts)
        fates += life.fates.values()
    assert counts["provable"] > 20 * LIVES
    assert counts["missed after a rewrite"] > LIVES
    outcomes = Counter(verdict.kind for verdict in fates)
    doubts = Counter(verdict.reason for verdict in fates if verdict.kind == nx.Verdict.UNSURE)
    record_property("model", f"{LIVES} lives: {dict(counts)}")
    record_property("true misses", str(dict(outcomes)))
    record_property("true misses that are unsure", str(dict(doubts)))


def without_doubt(reason):
    """Return a find_doubt that never gives one of its reasons."""
    find_doubt = nx.find_doubt

    def weakened(case, instant):
        doubt = find_doubt(case, instant)
        return "" if reason in doubt else doubt

    return weakened


@pytest.mark.parametrize("reason", ["crontab has changed", "log is lost", "zone has changed"])
def test_the_model_catches_a_weakened_rule(monkeypatch, reason):
    monkeypatch.setattr(nx, "find_doubt", without_doubt(reason))
    with pytest.raises(AssertionError, match="missed, but"):
        for seed in range(LIVES):
            Life(seed).play()


def test_the_model_catches_a_rule_that_doubts_everything(monkeypatch):
    monkeypatch.setattr(nx, "find_doubt", lambda _case, _instant: "who knows")
    with pytest.raises(AssertionError, match="not recovered"):
        Life(0).play()


def host_with(times):
    host = ModelHost()
    host.write_crontab(job=Job(times))
    return host


def kinds(host, days):
    return {verdict.kind for verdict in host.verdicts(int(host.now) - days * DAY)}


def test_a_run_is_unsure_once_the_entry_of_its_recovery_is_lost():
    host = host_with(Times((0,), (3,)))
    host.stay_up(5 * DAY)
    host.go_down(12 * HOUR)
    host.stay_up(DAY)
    host.rotate()
    (verdict,) = host.verdicts(int(host.now) - 3 * DAY)
    assert verdict.kind == nx.Verdict.MISSED
    host.launch(verdict)
    host.lose_file(0)
    assert kinds(host, 3) == {nx.Verdict.UNSURE}


def test_a_weekend_is_unsure_if_the_line_got_it_only_at_boot():
    host = host_with(Times((0,), (3,), (1, 2, 3, 4, 5)))
    host.stay_up(15 * DAY + 12 * HOUR)  # until noon on a Friday
    host.go_down(2 * DAY)
    host.write_crontab(job=Job(Times((0,), (3,))))
    assert kinds(host, 2) == {nx.Verdict.UNSURE}


def test_a_run_is_not_missed_for_a_zone_that_has_been_changed_and_changed_back():
    host = host_with(Times((0,), (9, 10, 11, 12)))
    host.stay_up(5 * DAY + 4 * HOUR)
    host.set_zone(9)
    host.stay_up(2 * DAY)
    host.set_zone(0)
    host.stay_up(HOUR)
    assert kinds(host, 3) - {nx.Verdict.RAN} == {nx.Verdict.UNSURE}


def test_a_line_that_has_just_been_guarded_has_no_past():
    host = ModelHost()
    host.write_crontab(job=Job(Times((0,)), guarded=False))
    host.stay_up(2 * DAY)
    host.write_crontab(job=Job(Times((0,))))
    host.stay_up(3 * HOUR)
    host.go_down(MINUTE)
    assert kinds(host, 1) == {nx.Verdict.BEFORE_LINE}


def test_runs_are_missed_while_cron_is_stopped_though_another_line_is_edited():
    host = host_with(Times((0, 30)))
    host.stay_up(9 * DAY)
    host.stop_cron(HOUR, lambda: host.write_crontab(other=Job(Times((0,), (3,)), guarded=False)))
    assert [verdict.kind for verdict in host.verdicts(int(host.now) - DAY)] == ["missed"] * 2


def test_a_run_that_its_test_has_refused_is_not_owed_but_one_from_an_outage_is():
    host = ModelHost()
    host.write_crontab(job=Job(Times((0,)), has_test=True), other=Job(Times((1,))))
    host.stay_up(DAY)
    host.in_maintenance = True
    host.stay_up(3 * HOUR + 5 * MINUTE)
    host.go_down(HOUR)
    verdicts = {run_of(verdict): verdict.kind for verdict in host.verdicts(int(host.now) - DAY)}
    assert [verdicts.pop(run) for run in host.refused] == [nx.Verdict.NOT_OWED] * 3
    assert list(verdicts.values()) == [nx.Verdict.MISSED] * 2
