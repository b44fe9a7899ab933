"""When cron starts a line: the cases recorded from Debian's cron, through -M."""

import json
from collections import Counter, defaultdict
from datetime import datetime

import psutil
import pytest
from sandbox import DATA, fake_clock, lines, minute_ago, schedule, stamp, until

WINDOWS = defaultdict(list)
for case in map(json.loads, lines(DATA / "schedules.jsonl")):
    WINDOWS[case["tz"], case["from"], case["to"]].append(case)

pytestmark = pytest.mark.needs("faketime")


def missed_between(box, host, zone, start, end, schedules):
    """Give the starts of each schedule in [start, end), and the warnings."""
    start, end = (int(datetime.fromisoformat(text).timestamp()) for text in (start, end))
    box.set_zone(zone)
    host.crontab(*(f"{text} noexcuses job {n}" for n, text in enumerate(schedules)))
    env = fake_clock(str(end - 30)) | {"FAKETIME_FMT": "%s", "TZ": "Pacific/Auckland"}
    result = host.nx("-M", end - 30 - start, "--json", env=env)
    found = defaultdict(list)
    for row in json.loads(result.out):
        found[int(row["command"].split()[-1])].append(row["scheduled"])
    return [found[n] for n in range(len(schedules))], result.err


@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: WINDOWS[window][0]["id"])
def test_recorded_cases(box, host, window):
    cases = WINDOWS[window]
    found, warnings = missed_between(box, host, *window, [case["schedule"] for case in cases])
    for number, (case, starts) in enumerate(zip(cases, found, strict=True), 2):
        assert starts == case["fires"], case["id"]
        assert (f" line {number}: " in warnings) == case["rejected"], case["id"]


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
