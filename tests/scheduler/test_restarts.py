"""--cron: no run is lost or repeated when the container is stopped, killed or replaced."""

import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from helpers.containers import UID, Container, instant, is_unbroken, successes
from helpers.pausing import tracer_of
from helpers.sandbox import (
    DEADLINE,
    HOLD,
    IS_WHOLE,
    NX,
    SEED,
    fake_clock,
    lines,
    minute_ago,
    schedule,
    until,
)

pytestmark = pytest.mark.needs("root", "nsenter", "setpriv")
HOUR, DAY = 3600, 86400
either_signal = pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"]
)

# It fails until the attempt named in $2. Once it ignores TERM, only KILL can repeat its success.
FLAKY = """attempt="$1 $NOEXCUSES_SCHEDULED $NOEXCUSES_ATTEMPT $(uname -n)"
echo "out $attempt"; echo "err $attempt" >&2
echo "$attempt" >>{folder}/attempts
sleep 0.2
test "$NOEXCUSES_ATTEMPT" -ge "$2" || exit 3
trap '' TERM
echo "$attempt" >>{folder}/successes
"""


@pytest.fixture
def app(box):
    return Container(box)


def ran_last(app, seconds_ago):
    """Have the scheduler read its file that long ago, and be down since."""
    app.start(env=fake_clock(f"-{seconds_ago}"))
    assert app.stop() == 0


def record_of(app):
    (lock,) = app.host.spool.glob(".noexcuses.--cron.*/*.lock")
    return lock.with_suffix("")


def pass_seconds(seconds):
    """Wait until so many runs of an `@every 1s` line have come due."""
    end = int(time.time()) + seconds
    until(lambda: time.time() > end)


@pytest.mark.slow
def test_stops_and_kills_lose_no_run_and_no_output(box, app):
    def succeeded():
        return [row.split() for row in lines(folder / "successes")]

    def lacking():
        return due - {(name, instant(scheduled)) for name, scheduled, _, _ in succeeded()}

    def ended_attempts():
        endings = app.events("failed", "succeeded")
        return {(names[each["line"] - 1], each["scheduled"], each["attempt"]) for each in endings}

    chance, folder = random.Random(SEED), box.folder("records")
    flaky = box.script("flaky", FLAKY.format(folder=folder))
    app.write(
        f"@every 1s noexcuses -d 1s {flaky} second 2",
        f"@every 2s noexcuses -d 1s {flaky} third 3",
        f"@every 3s sleep 0.4 && noexcuses {flaky} slow 1",
    )
    periods = {"second": 1, "third": 2, "slow": 3}
    names = list(periods)
    killed = {}  # by a killed container's name, the attempts whose ends had been told by then
    app.start()
    first = int(time.time()) + 1
    stops = [signal.SIGTERM, signal.SIGKILL] * (10 if IS_WHOLE else 3)
    for number in chance.sample(stops, len(stops)):
        time.sleep(chance.choice((0.3, 2)) * chance.random())  # often in the midst of making up
        status = app.stop(number)
        if number == signal.SIGKILL:
            killed[app.name] = ended_attempts()
        else:
            assert status == 0
        time.sleep(chance.choice((0, 1.5)) * chance.random())
        app.start()
    last = int(time.time())
    due = {(name, t) for name in periods for t in range(first, last + 1) if t % periods[name] == 0}
    until(lambda: not lacking(), "every run to succeed")
    assert app.stop() == 0

    told = {}
    for event in app.events("succeeded"):  # after a kill, the same success may be told again
        run = (names[event["line"] - 1], event["scheduled"])
        assert told.setdefault(run, event["attempt"]) == event["attempt"]
    left = Counter((name, scheduled) for name, scheduled, _, _ in succeeded())
    for name, scheduled, attempt, host_name in succeeded():
        left[name, scheduled] -= 1
        if left[name, scheduled]:  # it succeeded again, so this one must have been cut short
            assert host_name in killed and told.get((name, scheduled)) != int(attempt)
    attempts = lines(folder / "attempts")
    assert len({tuple(row.split()[:3]) for row in attempts}) == len(attempts)
    assert {f"out {row}" for row in attempts} <= set(app.output())
    errors = app.err.read_text()
    for row in attempts:  # stderr passes through the wrapper, so a kill can catch it on its way
        name, scheduled, attempt, host_name = row.split()
        is_cut_off = (
            host_name in killed and (name, scheduled, int(attempt)) not in killed[host_name]
        )
        assert f"err {row}" in errors or is_cut_off


@either_signal
def test_a_failed_run_goes_on_under_a_new_host_name(app, job, number):
    app.write(f"@reboot noexcuses {job}")
    app.start()
    (failure,) = app.await_events("failed")
    app.stop(number)
    app.write("@yearly true")
    job.allow()
    app.start()
    (success,) = app.await_events("succeeded")
    assert (success["id"], success["attempt"]) == (failure["id"], 2)
    assert len({row.split()[2] for row in job.starts}) == 2


@pytest.mark.slow
@either_signal
@pytest.mark.sampled
def test_no_run_is_held_for_ending_with_the_container(box, app, number):
    job = box.job(body=HOLD, allowed=True)
    app.write(f"@reboot noexcuses {job}")
    for attempt in range(1, 6):
        app.start()
        job.started(attempt)
        app.stop(number)
        app.write("@yearly true")
    job.release()
    app.start()
    until(lambda: job.successes)
    assert len(job.starts) == 6


@pytest.mark.needs("faketime")
def test_a_lines_very_first_run_is_made_up(box, app):
    guarded, plain = box.job("guarded", allowed=True), box.job("plain", allowed=True)
    due = minute_ago(30)
    app.write(f"{schedule(due)} {plain}", f"{schedule(due)} noexcuses {guarded}")
    ran_last(app, HOUR)
    app.start()
    app.await_events("succeeded")
    app.stop()
    assert successes(guarded) == [due] and not plain.starts


@pytest.mark.needs("faketime")
def test_runs_from_before_it_first_read_the_line_are_not_owed(box, app):
    job = box.job(allowed=True)
    app.write(*(f"{schedule(minute_ago(age))} noexcuses {job}" for age in (90, 30)))
    os.utime(app.file, (time.time() - 30 * DAY,) * 2)
    ran_last(app, HOUR)
    app.start()
    app.await_events("succeeded")
    assert app.nx("--unsure", "-M", "1d").out == ""
    assert len(job.starts) == 1 and app.events("succeeded")[0]["line"] == 2


@pytest.mark.needs("faketime")
def test_the_output_of_a_made_up_run_and_of_its_retry_is_in_the_log(box, app):
    script = box.script(
        "try", 'echo "out $NOEXCUSES_ATTEMPT"; echo err >&2; [ $NOEXCUSES_ATTEMPT = 2 ]'
    )
    app.write(f"{schedule(minute_ago(30))} noexcuses -d 0 {script}")
    ran_last(app, HOUR)
    app.start()
    app.await_events("succeeded")
    assert app.output() == ["out 1", "out 2"] and lines(app.err).count("err") == 2


@pytest.mark.slow
@pytest.mark.needs("faketime")
@pytest.mark.parametrize(
    ("options", "days", "warns"),
    [((), 7, True), (("-R", "2d"), 2, True), (("-R", "30d"), 10, False)],
)
@pytest.mark.sampled
def test_how_far_it_looks_back(box, app, options, days, warns):
    job, latest = box.job(allowed=True), minute_ago(12 * 60)
    minute, hour, *_ = schedule(latest).split()
    app.write(f"{minute} {hour} * * * noexcuses {job}")
    ran_last(app, 10 * DAY)
    app.start(*options)
    app.await_events("succeeded", days)
    app.stop()
    in_order_of_success = [instant(row.split()[0]) for row in job.successes]
    assert in_order_of_success == [latest - age * DAY for age in reversed(range(days))]
    assert len(app.notices("too old")) == warns


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_it_makes_up_no_more_than_100000_runs(box, app):
    job = box.job(body=HOLD)
    app.write(f"@every 1s noexcuses {job}")
    app.start(env=fake_clock(f"-{3 * DAY}"))
    app.stop()
    app.start()
    (notice,) = until(lambda: app.notices("making up"))
    count = int(notice.split()[-2].replace(",", ""))
    assert 99_000 < count <= 100_001 and app.notices("too old")


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_runs_come_due_beside_those_that_are_made_up(box, app):
    old, fresh = box.job("old", body=HOLD, allowed=True), box.job("fresh", allowed=True)
    made_up = f"{schedule(minute_ago(30))} noexcuses {old}"
    app.write(made_up)
    ran_last(app, HOUR)
    app.write(made_up, f"@every 1s noexcuses {fresh}")
    app.start()
    old.started()
    app.catch_up(fresh)
    assert not old.successes


@pytest.mark.slow
@pytest.mark.needs("faketime")
@either_signal
def test_a_restart_in_the_midst_of_making_up_loses_and_repeats_nothing(box, app, number):
    job = box.job(body=f'test "$(wc -l <starts)" != 3 || {HOLD}', allowed=True)
    latest = minute_ago(30)
    app.write(f"{schedule(latest).split()[0]} * * * * noexcuses {job}")
    ran_last(app, 6 * HOUR)
    app.start()
    job.started(3)
    app.stop(number)
    app.start()
    until(lambda: len(job.successes) >= 6 and not app.host.states())
    assert successes(job) == list(range(latest - 5 * HOUR, latest + 1, HOUR))


@pytest.mark.slow
@either_signal
def test_a_line_that_is_cut_off_before_its_wrapper_is_made_up(box, app, number):
    gate, job = box.job("gate", body=HOLD, allowed=True), box.job(allowed=True)
    app.write(f"@every 1s {gate} && noexcuses {job}")
    app.start()
    gate.started(2)
    app.stop(number)
    gate.release()
    app.start()
    first = instant(gate.starts[0].split()[1])
    until(lambda: first in successes(job), "the first run")
    app.catch_up(job)
    until(lambda: is_unbroken(successes(job)))


@pytest.mark.slow
def test_twin_lines_and_lines_that_share_a_job_each_get_their_runs(box, app):
    job = box.job(body="trap '' TERM", allowed=True)
    app.write(*[f"@every 1s noexcuses {job}"] * 2, f"@every 2s noexcuses {job}")
    app.start()
    first = int(time.time()) + 1
    app.await_events("succeeded", 2)
    app.stop()
    pass_seconds(3)
    app.start()
    last = int(time.time())
    expected = Counter({t: 3 - t % 2 for t in range(first, last + 1)})
    until(lambda: Counter(successes(job)) >= expected and successes(job)[-1] > last + 1)
    assert Counter(t for t in successes(job) if first <= t <= last) == expected


@either_signal
def test_the_rest_of_a_line_outlives_a_restart(box, app, number):
    job = box.job(body=HOLD, allowed=True)
    app.write(f"@reboot noexcuses {job} && echo rest")
    app.start()
    job.started()
    app.stop(number)
    app.write("@yearly true")
    job.release()
    app.start()
    until(lambda: app.output() and not app.host.states())
    assert app.output() == ["rest"]


@pytest.mark.slow
@either_signal
def test_a_second_scheduler_waits_and_doubles_nothing(box, app, number):
    guarded = box.job("guarded", body="trap '' TERM", allowed=True)
    plain, successor = box.job("plain", allowed=True), Container(box)
    app.write(f"@every 1s noexcuses {guarded}", f"@every 1s {plain}", "@reboot echo up")
    app.start()
    successor.start(wait=False)
    until(lambda: successor.notices("waiting"))
    app.catch_up(guarded, plain)
    assert successor.events("started") == successor.output() == []
    app.stop(number)
    until(lambda: successor.output() == ["up"])
    successor.catch_up(guarded)
    assert len(successor.notices("waiting")) == 1
    assert len(set(successes(plain))) == len(plain.successes)
    told = [each["scheduled"] for each in app.events("succeeded") if each["line"] == 1]
    assert not set(told) & {
        each["scheduled"] for each in successor.events("started") if each["line"] == 1
    }
    if number == signal.SIGTERM:
        until(lambda: is_unbroken(successes(guarded)))


def test_a_waiting_scheduler_ends_on_term_and_leaves_the_first_alone(box, app):
    app.write("@reboot echo up")
    app.start()
    successor = Container(box)
    successor.start(wait=False)
    until(lambda: successor.notices("waiting"))
    assert successor.stop() == 0 and successor.output() == []
    app.nx("--status")


def test_a_second_scheduler_waits_until_the_jobs_of_the_first_have_ended(box, app):
    job, successor = box.job(body=f"trap '' TERM; {HOLD}", allowed=True), Container(box)
    app.write(f"@reboot noexcuses {job}")
    app.start()
    job.started()
    app.write("@reboot echo up")
    app.send(signal.SIGTERM)
    until(lambda: app.notices("stopping"))
    successor.start(wait=False)
    until(lambda: successor.notices("waiting"))
    job.release()
    assert app.process.wait(DEADLINE) == 0
    until(lambda: successor.output() == ["up"])
    assert len(job.starts) == len(job.successes) == 1 and not app.host.states()


def test_schedulers_of_different_files_share_a_volume(box, app, job):
    app.write(f"@reboot noexcuses {job}")
    app.start()
    app.await_events("failed")
    app.stop()
    other = Container(box, file=app.file.with_name("other"))
    other.write("@reboot echo other")
    other.start()
    app.write("@yearly true")
    job.allow()
    app.start()
    app.await_events("succeeded")
    assert [event["program"] for event in other.await_events("started")] == ["echo"]


def test_schedulers_with_their_own_names_share_a_file_and_a_volume(box, app):
    app.write("@reboot noexcuses true")
    for container, name in ((app, "one"), (Container(box), "two")):
        container.start("-H", name)
        container.await_events("succeeded")
        assert (app.host.spool / f"noexcuses.{name}.{UID}.log").exists()


def test_the_host_setting_names_the_runs(app):
    app.host.configure(host="billing")
    app.write("@reboot noexcuses true")
    app.start()
    app.await_events("succeeded")
    assert (app.host.spool / f"noexcuses.billing.{UID}.log").exists()


@pytest.mark.slow
def test_a_volume_that_kubernetes_has_opened_to_the_group(box, app):
    failing, frequent = box.job("failing"), box.job("frequent", "trap '' TERM", allowed=True)
    line = f"@every 1s noexcuses {frequent}"
    app.write(f"@reboot noexcuses {failing}", line)
    app.start()
    app.await_events("failed")
    app.catch_up(frequent)
    app.stop()
    app.host.sh(  # what fsGroup does at each mount
        "cd /var/noexcuses; chgrp -R 2000 .; chmod -R ug+rw .;"
        " find . -type d -exec chmod ug+x,g+s {} +"
    )
    app.write(line)
    failing.allow()
    pass_seconds(2)
    app.start()
    until(lambda: failing.successes, "the outstanding run")
    app.catch_up(frequent)
    until(lambda: app.nx("--status", status=None).returncode == 0, "health")
    until(lambda: is_unbroken(successes(frequent)))
    assert app.notices("spool") == app.notices("cannot") == []


def test_a_damaged_record_is_reported_and_the_lines_still_run(app):
    app.write("@reboot noexcuses echo up")
    app.start()
    app.await_events("succeeded")
    app.stop()
    record_of(app).write_text("rubbish\n")
    app.start()
    app.await_events("succeeded", 2)
    assert app.notices("damaged") and app.output() == ["up", "up"]


def test_a_record_that_is_deleted_is_made_again(app):
    app.write("@yearly true")
    app.start()
    record = record_of(app)
    scheduler = psutil.Process(app.pid)

    def is_asleep():
        return scheduler.status() == psutil.STATUS_SLEEPING

    # It writes the record again after its first recovery, and would report a write that we break.
    until(lambda: is_asleep() and not scheduler.children() and is_asleep(), "it to be idle")
    record.parent.rename(app.host.var / "removed")
    app.write("@yearly noexcuses true")
    app.reload()
    until(record.exists)
    assert app.stop() == 0 and app.notices("cannot") == []
    app.host.run(*app.as_its_user(NX, "--status"), cwd="/", status=1)


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_a_damaged_state_file_is_reported_once_and_holds_nothing_back(box, app):
    job, due = box.job(allowed=True), minute_ago(30)
    line = f"{schedule(due)} noexcuses {job}"
    app.write(line, "@reboot noexcuses false")
    app.start(env=fake_clock(f"-{HOUR}"))
    app.await_events("failed")
    app.stop()
    (state,) = app.host.states()
    state.write_text("rubbish\n")
    app.write(line)
    app.start()
    until(lambda: job.successes)
    pass_seconds(4)  # a recovery that has failed is repeated after a second or two
    app.stop()
    assert len(app.notices(state.name)) == 1 and successes(job) == [due]
    for log in app.host.spool.glob("*.log"):
        log.unlink()  # now only the scheduler's record knows of that run
    assert app.host.run(*app.as_its_user(NX, "-M", "1d"), cwd="/", status=None).out == ""


def test_a_scheduler_that_waits_for_its_name_says_whose_file_has_it(box, app):
    app.host.configure(host="web")
    other = Container(box, file=app.file.with_name("other"))
    for container in (app, other):
        container.write("@yearly true")
    app.start()
    other.start(wait=False)
    (notice,) = until(lambda: other.notices("waiting"))
    assert str(app.file) in notice


def test_a_job_whose_piped_input_is_cut_off_is_held(box, app):
    producer, job = box.job("producer", body=f"echo part; {HOLD}"), box.job(body="cat >input")
    app.write(f"@reboot {producer} | noexcuses {job}")
    app.start()
    until(lambda: lines(job.dir / "input"))
    app.stop(signal.SIGKILL)
    app.write("@yearly true")
    app.start()
    until(lambda: app.notices("held"))
    assert len(job.starts) == 1


def test_a_restarted_run_gets_the_new_environment_and_keeps_the_name_of_its_program(box, app):
    job = box.job(body='echo "$WORD"')
    app.write(f"@reboot noexcuses {job}")
    app.start(env={"WORD": "old"})
    app.await_events("failed")
    app.stop()
    app.write("@yearly true")
    app.start(env={"WORD": "new"})
    assert app.await_events("failed", 2)[1]["program"] == "job"
    assert app.output() == ["old", "new"]


@pytest.mark.parametrize("slowness", ["", "sleep 0.5;"])
def test_latest_keeps_a_reboot_line_from_adding_a_copy_at_each_restart(box, app, slowness):
    app.write(f"@reboot {slowness} noexcuses --latest {box.job(body=HOLD)}")
    for count in range(3):
        app.start()
        app.await_events("superseded", count)
        app.await_events("started", count + 1)
        app.stop()
    assert len(app.host.states()) == 1


@pytest.mark.slow
def test_runs_that_were_skipped_as_busy_are_not_made_up(box, app):
    holder, job = box.job("holder", body=HOLD, allowed=True), box.job(allowed=True)
    line = f"@every 1s noexcuses --lock db --skip-if-busy {job}"
    app.write(f"@reboot noexcuses --lock db {holder}", line)
    app.start()
    skipped = {instant(event["scheduled"]) for event in app.await_events("skipped", 2)}
    app.stop(signal.SIGKILL)
    holder.release()
    app.write(line)
    app.start()
    until(lambda: len(job.successes) >= 2)
    assert not skipped & set(successes(job)) and app.events("unreached") == []


@pytest.mark.slow
def test_rotating_the_log_repeats_nothing(box, app):
    job = box.job(body="trap '' TERM", allowed=True)
    rotate = 'for log in /var/noexcuses/*.log; do mv "$log" "$log.1"; done'
    app.write(f"@every 1s noexcuses {job}", f"@every 1s {rotate}")
    for _ in range(2):
        app.start()
        app.catch_up(job)
        app.catch_up(job)
        app.stop()
    app.start()
    app.catch_up(job)
    until(lambda: is_unbroken(successes(job)))
    assert list(app.host.spool.glob("*.log.1"))


@pytest.mark.parametrize("name", ["other", "$(uname -n)"])
def test_a_run_under_its_lines_own_host_name_is_restarted(app, job, name):
    app.write(f"@reboot noexcuses -H {name} {job}")
    app.start()
    app.await_events("failed")
    app.stop()
    app.write("@yearly true")
    job.allow()
    app.start()
    assert app.await_events("succeeded")[0]["attempt"] == 2 and app.notices("belong to") == []


def test_a_pid_of_the_last_container_has_no_descendants_in_this_one(host):
    """Under the same host name, a new pid namespace can pass for the last one, whose number it has.

    No test can choose that number, so this one asks the program's own class.
    """
    script = """if True:
        import subprocess, noexcuses as nx
        shell = subprocess.Popen("sleep 600 &", shell=True, start_new_session=True)
        born = nx.Process(shell.pid).born
        shell.wait()
        for birth in (born, nx.Process(1).born - 1):
            family = nx.Family(nx.ProcessId(shell.pid, birth, nx.this_boot()))
            print(len(family.members()))
    """
    result = host.run("unshare", "-pf", "--mount-proc", sys.executable, "-c", script)
    assert result.out.split() == ["1", "0"]


@pytest.mark.slow
@pytest.mark.needs("strace")
def test_no_retry_starts_at_once_if_pid_1_does_not_answer(box, app):
    """A pid 1 that is killed stops answering a moment before the rest of its container dies."""
    job = box.job(body="echo attempt; date +%s >>times")
    app.write(f"@reboot noexcuses {job} 2>&1")
    app.start()
    app.await_events("failed")

    def daemon():
        with suppress(psutil.Error):
            return next((p for p in psutil.Process(app.pid).children() if p.cwd() == "/"), None)

    refusal = ("-o", "/dev/null", "-e", "inject=connect:error=ECONNREFUSED")
    process = until(daemon)
    app.host.start("strace", *refusal, "-p", process.pid)
    until(lambda: tracer_of(process.pid))
    asked = int(time.time())
    app.nx("-x", "all")
    until(lambda: len(lines(job.dir / "times")) == 2, "the retry")
    assert int(lines(job.dir / "times")[1]) >= asked + 4 and app.output() == ["attempt"]
