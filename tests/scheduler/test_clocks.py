"""--cron and the clock: daylight saving time, zones, pauses and steps."""

import json
import signal
from collections import defaultdict

import pytest

import noexcuses as nx
from helpers.containers import Container
from helpers.sandbox import DATA, IS_WHOLE, iso, lines, until
from helpers.stepping import SteppedContainer, instant_of, recorded_instants

pytestmark = [pytest.mark.slow, pytest.mark.needs("root", "setpriv", "faketime")]

MINUTE, HOUR, DAY = 60, 3600, 86400
NOON = instant_of("2027-01-04T12:00:00+00:00")


def read_changes():
    """Group the cases recorded from Debian's cron by the change of the clocks that they cover."""
    changes = defaultdict(list)
    for case in map(json.loads, lines(DATA / "schedules.jsonl")):
        if "fall" in case["id"] or "spring" in case["id"]:
            changes[case["id"].rpartition("-")[0]].append(case)
    return changes


CHANGES = read_changes()
PLAYED = list(CHANGES) if IS_WHOLE else list(CHANGES)[:2]  # one zone's spring and fall


def plain(when, name="plain"):
    return f"{when} echo {name} $NOEXCUSES_SCHEDULED"


def guarded(when, name="guarded", options=""):
    """The job reads the variable, so it shows what the wrapper has made of it."""
    return f"{when} noexcuses {options} sh -c 'echo {name} $NOEXCUSES_SCHEDULED'"


def runs(app, name="guarded"):
    return [row.split()[1] for row in app.output() if row.split()[0] == name]


def hours(*numbers):
    return [iso(NOON + number * HOUR) for number in numbers]


def set_zone(variable, zone):
    """Give the crontab's first rows and the scheduler's environment. CRON_TZ must beat TZ."""
    if variable == "TZ":
        return [], {"TZ": zone}
    return [f"CRON_TZ={zone}"], {"TZ": "Pacific/Auckland"}


@pytest.fixture
def app(box):
    return SteppedContainer(box, NOON - 30 * MINUTE)


def pass_hour(app, number):
    """Step to a full hour, and wait for the end of its runs."""
    app.step(NOON + number * HOUR)
    app.settle(NOON + number * HOUR)


@pytest.mark.parametrize("variable", ["TZ", "CRON_TZ"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_plan_follows_debians_rules_for_a_change_of_the_clocks(change, variable):
    cases = CHANGES[change]
    rows, env = set_zone(variable, cases[0]["tz"])
    rows += [plain(case["schedule"]) for case in cases]
    crontab = nx.SchedulerCrontab("crontab", "app", nx.SchedulerNote(zone=env["TZ"]))
    crontab.parse("\n".join(rows).encode(), lambda _: {"HOME": "/"})
    for case, line in zip(cases, crontab.lines, strict=True):
        starts = line.schedule.starts(instant_of(case["from"]), instant_of(case["to"]))
        assert starts == list(map(instant_of, case["fires"])), case["id"]


@pytest.mark.crossed
@pytest.mark.parametrize("variable", ["TZ", "CRON_TZ"])
@pytest.mark.parametrize("change", PLAYED)
def test_live_starts_follow_debians_rules_for_a_change_of_the_clocks(box, change, variable):
    def has_told_of_each_start():
        return sum(each["line"] <= len(rows) for each in app.events("started")) == len(app.output())

    cases = CHANGES[change]
    start, end = instant_of(cases[0]["from"]), instant_of(cases[0]["to"])
    app = SteppedContainer(box, start - 4 * MINUTE)
    rows, env = set_zone(variable, cases[0]["tz"])
    for case in cases:
        rows.append(guarded(case["schedule"], case["id"]))
        rows.append(plain(case["schedule"], f"plain-{case['id']}"))
    app.write(*rows, "@every 5m true")  # this line moves the record on at each step
    app.start(env=env)
    for instant in range(start, end, 5 * MINUTE):
        app.step(instant)
        app.settle(instant)
        until(has_told_of_each_start)  # an event is dated when the scheduler hears it
    assert app.stop() == 0
    for case in cases:
        assert runs(app, case["id"]) == case["fires"], case["id"]
        assert runs(app, f"plain-{case['id']}") == case["fires"], case["id"]
    assert app.notices("making up") == []
    for event in app.events("started"):
        assert 0 <= instant_of(event["time"]) - instant_of(event["scheduled"]) < 5 * MINUTE


@pytest.mark.crossed
@pytest.mark.parametrize("variable", ["TZ", "CRON_TZ"])
@pytest.mark.parametrize("change", PLAYED)
def test_made_up_runs_follow_debians_rules_for_a_change_of_the_clocks(box, change, variable):
    cases = CHANGES[change]
    start, end = instant_of(cases[0]["from"]), instant_of(cases[0]["to"])
    app = SteppedContainer(box, start - 4 * MINUTE)
    rows, env = set_zone(variable, cases[0]["tz"])
    app.write(*rows, *(guarded(case["schedule"], case["id"]) for case in cases))
    app.start(env=env)
    assert app.stop() == 0
    app.clock.set(end - 4 * MINUTE)
    app.start(env=env)
    app.settle(end - 4 * MINUTE)
    for case in cases:
        assert runs(app, case["id"]) == case["fires"], case["id"]


def test_a_restart_in_the_repeated_hour_repeats_no_fixed_time(box):
    first, second = "2027-10-31T02:30:00+02:00", "2027-10-31T02:30:00+01:00"
    app = SteppedContainer(box, instant_of(first) - 10 * MINUTE)
    app.write("CRON_TZ=Europe/Berlin", guarded("30 2 * * *", "fixed"), guarded("30 * * * *"))
    app.start()
    app.step(instant_of(first))
    app.settle(instant_of(first))
    app.stop(signal.SIGKILL)
    app.clock.set(instant_of(second) + 10 * MINUTE)
    app.start()
    app.settle(instant_of(second))
    assert (runs(app, "fixed"), runs(app)) == ([first], [first, second])


def test_each_line_has_the_zone_that_is_set_above_it_also_in_a_retry(app):
    job = "sh -c 'echo retried $NOEXCUSES_SCHEDULED; test $NOEXCUSES_ATTEMPT = 2'"
    app.write(
        guarded("0 7 * * *", "west"),
        "CRON_TZ=Asia/Kolkata",
        guarded("30 17 * * *", "east"),
        guarded("@every 1h", "every"),
        f"30 17 * * * noexcuses -d0 {job}",
        "TZ=Asia/Tokyo",  # this is for the job alone
        guarded("30 17 * * *", "tokyo"),
    )
    app.start(env={"TZ": "America/New_York"})
    pass_hour(app, 0)
    in_india = ["2027-01-04T17:30:00+05:30"]
    assert runs(app, "west") == ["2027-01-04T07:00:00-05:00"]
    assert runs(app, "east") == runs(app, "every") == runs(app, "tokyo") == in_india
    assert runs(app, "retried") == in_india * 2


def test_without_tz_the_zone_is_the_systems(box, app):
    box.set_zone("Asia/Tokyo")
    app.write(guarded("0 21 * * *"), plain("0 21 * * *"))
    app.start()
    pass_hour(app, 0)
    assert runs(app) == runs(app, "plain") == ["2027-01-04T21:00:00+09:00"]


def test_a_restart_in_another_zone_repeats_no_run(app):
    app.write(guarded("@hourly"))
    app.start()
    pass_hour(app, 0)
    assert app.stop() == 0
    app.clock.set(NOON + 90 * MINUTE)
    app.start(env={"TZ": "America/New_York"})
    app.settle(NOON + HOUR)
    assert list(map(instant_of, runs(app))) == [NOON, NOON + HOUR]


@pytest.mark.parametrize("paused", [False, True])
def test_a_forward_step_or_a_long_pause_makes_up_each_guarded_run_once(app, paused):
    app.write(guarded("@hourly"), plain("@hourly"))
    app.start()
    pass_hour(app, 0)
    if paused:
        app.send(signal.SIGSTOP)
    app.step(NOON + 3 * HOUR + 30 * MINUTE)
    app.settle(NOON + 3 * HOUR)
    pass_hour(app, 4)
    app.stop(signal.SIGKILL)
    app.clock.set(NOON + 4 * HOUR + 30 * MINUTE)
    app.start()
    app.settle(NOON + 4 * HOUR + 30 * MINUTE)
    assert runs(app) == hours(0, 1, 2, 3, 4)
    assert runs(app, "plain") == hours(0, 4)


@pytest.mark.needs("nsenter")
@pytest.mark.parametrize("when", ["@hourly", "* 13 * * *"])
def test_the_status_notices_a_scheduler_that_is_frozen(app, when):
    app.write(guarded(when), plain("0 12 * * *"))  # the record moves only when a line has ended
    app.start()
    pass_hour(app, 0)
    app.send(signal.SIGSTOP)
    app.clock.set(NOON + HOUR + 5 * MINUTE)
    assert "missed" not in app.nx("--status", "1d", env=app.clock.env).out
    app.clock.set(NOON + HOUR + 7 * MINUTE)
    assert "missed" in app.nx("--status", "1d", env=app.clock.env, status=1).out


@pytest.mark.parametrize("minutes", [2, 7, 12])
@pytest.mark.sampled
def test_a_step_over_some_minutes_gives_each_its_run(app, minutes):
    """The latest runs are started as if on time, and the earlier ones are made up."""
    app.write(guarded("0-12 12 * * *"))
    app.start()
    pass_hour(app, 0)
    app.step(NOON + minutes * MINUTE)
    app.settle(NOON + minutes * MINUTE)
    assert sorted(runs(app)) == [iso(NOON + n * MINUTE) for n in range(minutes + 1)]


def test_a_short_pause_on_the_real_clock_loses_no_run(box):
    app, witness = Container(box), Container(box, "witness")
    app.write(guarded("@every 1s"))
    witness.write(plain("@every 1s"))
    app.start()
    until(lambda: runs(app))
    app.send(signal.SIGSTOP)
    witness.start()
    until(lambda: len(witness.output()) >= 3)
    app.send(signal.SIGCONT)
    first, last = instant_of(min(runs(app))), instant_of(runs(witness, "plain")[-1]) + 1
    expected = [iso(instant) for instant in range(first, last + 1)]
    until(lambda: set(expected) <= set(runs(app)))
    assert app.stop() == 0
    assert sorted(runs(app))[: len(expected)] == expected
    assert len(set(runs(app))) == len(runs(app))


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.sampled
def test_a_step_back_repeats_nothing(app, ending):
    app.write(guarded("@hourly"), plain("@hourly"))
    app.start()
    for number in (0, 1, 2):
        pass_hour(app, number)
    app.step(NOON - 10 * MINUTE)
    until(lambda: app.notices("gone back"))
    if ending:
        app.stop(ending)
        app.start()
    for number in (0, 1, 2):
        told = len(app.notices("gone back"))
        app.step(NOON + number * HOUR)
        if number < 2:
            until(lambda told=told: len(app.notices("gone back")) > told)
    pass_hour(app, 3)
    assert runs(app) == runs(app, "plain") == hours(0, 1, 2, 3)


def test_a_step_back_during_the_downtime_repeats_nothing_and_loses_nothing(app):
    app.write(guarded("@hourly"))
    app.start()
    for number in (0, 1):
        pass_hour(app, number)
    app.stop(signal.SIGKILL)
    app.clock.set(NOON - DAY)
    app.start()
    until(lambda: app.notices("gone back"))
    assert app.stop() == 0
    app.clock.set(NOON + 2 * HOUR + 30 * MINUTE)
    app.start()
    app.settle(NOON + 2 * HOUR)
    assert runs(app) == hours(0, 1, 2)


def test_a_step_back_while_runs_are_made_up_keeps_their_times(box, app):
    job = box.job(body="until test -e released; do sleep 0.1; done", allowed=True)
    app.write(f"@hourly noexcuses {job}")
    app.start()
    app.step(NOON + 2 * HOUR + 30 * MINUTE)
    job.started()
    app.step(NOON - 10 * MINUTE)
    until(lambda: app.notices("gone back"))
    job.release()
    job.started(2)
    pass_hour(app, 3)
    assert sorted(row.split()[0] for row in job.successes) == hours(0, 1, 2, 3)


@pytest.mark.parametrize("options", ["", "--latest"])
def test_a_clock_that_was_a_year_ahead_does_not_stop_the_lines_for_a_year(app, options):
    year = 365 * 24
    app.write(guarded("@hourly", options=options))
    app.clock.set(NOON + year * HOUR - 30 * MINUTE)
    app.start()
    pass_hour(app, year)
    app.step(NOON - 10 * MINUTE)
    until(lambda: max(recorded_instants(app.host)) < NOON)
    pass_hour(app, 0)
    assert app.stop() == 0
    app.clock.set(NOON + 90 * MINUTE)
    app.start()
    app.settle(NOON + HOUR)
    assert runs(app) == hours(year, 0, 1) and app.notices("afresh")


def test_a_restart_with_an_unset_clock_loses_nothing_once_that_is_set(app):
    app.write(guarded("@hourly"))
    app.start()
    pass_hour(app, 0)
    assert app.stop() == 0
    app.clock.set(10 * DAY)
    app.start()
    until(lambda: app.notices("gone back"))
    app.step(NOON + 2 * HOUR + 30 * MINUTE)
    app.settle(NOON + 2 * HOUR)
    assert runs(app) == hours(0, 1, 2)


def test_a_first_start_with_an_unset_clock_owes_nothing_from_before_that_is_set(app):
    app.write(guarded("0 12 * * *"))
    app.clock.set(10 * DAY)
    app.start()
    app.step(NOON - 30 * MINUTE)
    app.settle(NOON - 30 * MINUTE)  # it has seen the time, so noon's run is owed
    pass_hour(app, 0)
    assert runs(app) == hours(0)


def test_of_two_runs_at_the_end_of_the_skipped_hour_the_one_that_is_cut_off_is_made_up(box):
    three = "2027-03-14T03:00:00-04:00"
    app = SteppedContainer(box, instant_of(three) - 10 * MINUTE)
    dies_once = f"mkdir {box.folder('marks')}/first && kill -9 $$;"
    app.write("CRON_TZ=America/New_York", guarded(f"15,45 2 * * * {dies_once}"))
    app.start()
    app.step(instant_of(three))
    app.settle(instant_of(three))
    assert runs(app) == [three, three] and app.events("unreached")


def test_lines_with_the_same_job_each_get_their_own_made_up_runs(app):
    app.write(guarded("@hourly"), guarded("@hourly"), guarded("0 13 * * *"), guarded("@every 2h"))
    app.start()
    pass_hour(app, 0)
    pass_hour(app, 2)
    assert sorted(runs(app)) == hours(0, 0, 0, 1, 1, 1, 2, 2, 2)


def test_runs_that_share_a_minute_are_told_apart_when_they_are_made_up(app):
    app.write(guarded("@every 20s"))
    app.clock.set(NOON - 19)
    app.start()
    for instant in (NOON, NOON + 100, NOON + 420):
        app.step(instant)
        app.settle(instant)
    assert app.stop() == 0
    expected = [iso(instant) for instant in range(NOON, NOON + 421, 20)]
    assert sorted(runs(app))[: len(expected)] == expected


@pytest.mark.parametrize(("period", "seconds"), [("97s", 97), ("7m", 420), ("1h30m", 5400)])
def test_every_runs_at_the_multiples_of_its_period_live_and_made_up(app, period, seconds):
    first = NOON - NOON % seconds
    app.clock.set(first - seconds + 1)
    app.write(guarded(f"@every {period}"))
    app.start(env={"TZ": "Asia/Kathmandu"})
    for instant in (first, first + seconds):
        app.step(instant)
        app.settle(instant)
    assert app.stop() == 0
    app.clock.set(first + 4 * seconds + 1)
    app.start(env={"TZ": "Asia/Kathmandu"})
    app.settle(first + 4 * seconds)
    assert list(map(instant_of, runs(app))) == [first + n * seconds for n in range(5)]
    assert all(run.endswith("+05:45") for run in runs(app))


@pytest.mark.parametrize(
    ("options", "made_up"), [("--latest", [3]), ("--expire 2h", [2, 3]), ("--expire 10m", [])]
)
@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.crossed
def test_latest_and_expire_bear_on_made_up_runs(app, options, made_up, restarted):
    app.write(guarded("@hourly", options=options))
    app.start()
    later = NOON + 3 * HOUR + 30 * MINUTE
    if restarted:
        assert app.stop() == 0
        app.clock.set(later)
        app.start()
    else:
        app.step(later)
    app.settle(later)
    pass_hour(app, 4)
    assert runs(app) == hours(*made_up, 4)


def test_with_latest_a_punctual_run_displaces_those_that_a_step_has_skipped(app):
    app.write(guarded("@hourly", options="--latest"))
    app.start()
    pass_hour(app, 3)
    assert runs(app) == hours(3)


@pytest.mark.parametrize(("options", "days"), [((), 7), (("-R", "2d"), 2), (("-R", "9d"), 9)])
@pytest.mark.sampled
def test_it_looks_back_as_far_as_it_is_told_and_warns_of_older_runs(app, options, days):
    app.write(guarded("0 12 * * *"))
    app.start(*options)
    assert app.stop() == 0
    app.clock.set(NOON + 10 * DAY + HOUR)
    app.start(*options)
    app.settle(NOON + 10 * DAY)
    assert runs(app) == [iso(NOON + day * DAY) for day in range(11 - days, 11)]
    assert len(app.notices("too old")) == 1
