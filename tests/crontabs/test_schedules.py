"""When cron starts a line: the cases recorded from three crons, through -M."""

import json
import re
from collections import Counter, defaultdict
from datetime import datetime

import psutil
import pytest

from helpers.sandbox import DATA, fake_clock, lines, minute_ago, schedule, stamp, until

pytestmark = pytest.mark.needs("faketime")


def read_windows(name):
    """Group a file's cases by their zone and period."""
    windows = defaultdict(list)
    for case in map(json.loads, lines(DATA / name)):
        windows[case["tz"], case["from"], case["to"]].append(case)
    return windows


WINDOWS = read_windows("schedules.jsonl")


def missed_between(box, host, zone, start, end, schedules):
    """Give the starts of each schedule in [start, end), and the warnings."""
    host.crontab(*(f"{text} noexcuses job {n}" for n, text in enumerate(schedules)))
    found, warnings = missed_by_number(box, host, zone, start, end)
    return [found[n] for n in range(len(schedules))], warnings


def missed_by_number(box, host, zone, start, end):
    """Give the starts in [start, end) by the number that ends each line, and the warnings."""
    start, end = (int(datetime.fromisoformat(text).timestamp()) for text in (start, end))
    box.set_zone(zone)
    env = fake_clock(str(end - 30)) | {"FAKETIME_FMT": "%s", "TZ": "Pacific/Auckland"}
    result = host.nx("-M", end - 30 - start, "--json", env=env)
    found = defaultdict(list)
    for row in json.loads(result.out):
        found[int(row["command"].split()[-1])].append(row["scheduled"])
    return found, result.err


@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: WINDOWS[window][0]["id"])
def test_recorded_cases(box, host, window):
    cases = WINDOWS[window]
    found, warnings = missed_between(box, host, *window, [case["schedule"] for case in cases])
    for number, (case, starts) in enumerate(zip(cases, found, strict=True), 2):
        assert starts == case["fires"], case["id"]
        assert (f" line {number}: " in warnings) == case["rejected"], case["id"]


def judge(box, host, window, cases):
    """Yield each case with the starts that -M gives it, and the warning about its line."""
    rows, numbered = [], {}
    for case in sorted(cases, key=lambda case: "cron_tz" in case):  # CRON_TZ can't be unset
        if "cron_tz" in case:
            rows.append(f"CRON_TZ={case['cron_tz']}")
        number = len(rows) + 2  # the crontab begins with PATH
        rows.append(f"{case['schedule']} noexcuses job {number}")
        numbered[number] = case
    host.crontab(*rows)
    found, warnings = missed_by_number(box, host, *window)
    for number, case in numbered.items():
        warning = re.search(rf" line {number}: (.+)", warnings)
        yield case, found[number], warning[1] if warning else ""


@pytest.mark.parametrize("cron", ["cronie", "busybox"])
def test_recorded_cases_of_other_crons_are_exact_or_left_out(box, host, cron, record_property):
    host.configure(cron=cron)
    exact, left_out, wrong = [], [], []
    for window, cases in read_windows(f"{cron}.jsonl").items():
        for case, starts, warning in judge(box, host, window, cases):
            is_dropped = "until this is corrected" in warning
            if starts == case["fires"] and (is_dropped or not warning):
                exact.append(case["id"])
            elif warning and not starts and "cron_tz" not in case and "; write " in warning:
                left_out.append(case["id"])
            else:
                wrong.append((case, starts, warning))
    assert wrong == []
    assert len(exact) >= 3 * len(left_out) and exact
    record_property(f"schedules of {cron}", f"{len(exact)} exact, {len(left_out)} left out")


def test_a_change_of_the_clocks_at_midnight(box, host):
    window = ("America/Santiago", "2027-09-04T22:00:00-04:00", "2027-09-05T03:00:00-03:00")
    found, _ = missed_between(box, host, *window, ["0,30 0 5 * *", "*/30 0 * * *", "@daily"])
    gap_end = "2027-09-05T01:00:00-03:00"
    assert found == [[gap_end] * 2, [], [gap_end]]


def test_the_whole_400_days(box, host):
    window = ("Europe/Berlin", "2027-01-01T00:00:00+01:00", "2028-02-05T00:00:00+01:00")
    (hourly, nightly), _ = missed_between(box, host, *window, ["@hourly", "30 2 * * *"])
    assert len(set(hourly)) == 400 * 24
    assert Counter(start[11:16] for start in nightly) == {"02:30": 399, "03:00": 1}


def test_each_pass_of_the_repeated_hour_needs_its_own_run(box, host):
    box.set_zone("Europe/Berlin")
    host.crontab("30 * * * * noexcuses true")
    first_pass = int(datetime.fromisoformat("2027-10-31T02:30:01+02:00").timestamp())

    def at(instant):
        return {"env": fake_clock(str(instant)) | {"FAKETIME_FMT": "%s"}}

    host.nx("true", **at(first_pass))
    rows = json.loads(host.nx("-M", "80m", "--json", **at(first_pass + 4200)).out)
    assert [row["scheduled"] for row in rows] == ["2027-10-31T02:30:00+01:00"]


@pytest.mark.needs("root", "cron")
def test_a_cron_that_was_started_with_tz_follows_it(host):
    due = minute_ago(5)
    host.crontab(f"{schedule(due + 9 * 3600)} noexcuses true")
    assert host.unaccounted() == []
    cron = host.cron(due - 86400, TZ="Asia/Tokyo")
    until(lambda: psutil.Process(cron.pid).name() == "cron")
    assert [row[:19] for row in host.unaccounted()] == [stamp(due + 9 * 3600)]
    host.nx("true")
    assert host.unaccounted() == []
