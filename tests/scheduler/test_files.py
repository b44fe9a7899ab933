"""--cron: reading the crontab, and following its changes."""

import os
import signal
import time

import pytest

from helpers.containers import Container, clock_at, is_unbroken, successes
from helpers.sandbox import DEADLINE, HOLD, NX, fake_clock, minute_ago, schedule, until
from helpers.stepping import SteppedContainer, recorded_instants

pytestmark = pytest.mark.needs("root", "nsenter", "setpriv")
HOUR = 3600

# The content, if any, and the words that its message must have.
BAD_FILES = {
    "missing": (None, ["No such file"]),
    "empty": (b"", ["empty"]),
    "blank": (b"\xef\xbb\xbf\r\n \n", ["empty"]),
    "binary": (b"\x7fELF\x02\x01\x01\0\0\0\xff\n", ["text"]),
    "minute": (b"@reboot echo new\n61 * * * * true\n", ["line 2", "61"]),
    "short": (b"@reboot echo new\n* * * *\n", ["line 2"]),
    "nickname": (b"@reboot echo new\n@often true\n", ["line 2", "@often"]),
    "sixth": (b"@reboot echo new\n*/5 * * * * * true\n", ["line 2", "five", "@every"]),
    "period": (b"@reboot echo new\n@every soon true\n", ["line 2", "soon"]),
    "zero": (b"@reboot echo new\n@every 0s true\n", ["line 2"]),
    "no command": (b"@reboot echo new\n@every 5s\n", ["line 2", "command"]),
    "quote": (b"@reboot echo new\n@daily date '+%F'\n", ["line 2", "\\%"]),
    "substitution": (b"@reboot echo new\n@daily echo $(date +%F)\n", ["line 2", "\\%"]),
    "zone": (b"CRON_TZ=Europe/Atlantis\n@daily true\n", ["line 2", "Europe/Atlantis"]),
}
each_bad_file = pytest.mark.parametrize(("data", "words"), BAD_FILES.values(), ids=BAD_FILES)


@pytest.fixture
def app(box):
    return Container(box)


def put(app, data):
    if data is None:
        app.file.unlink(missing_ok=True)
    else:
        app.file.with_name("draft").write_bytes(data)
        app.file.with_name("draft").rename(app.file)


def steady(box, name):
    """Give a job that always succeeds, and that TERM can't cut off once it has begun."""
    return box.job(name, body="trap '' TERM", allowed=True)


def each_second(job):
    return f"@every 1s noexcuses {job}"


def ran_an_hour_ago(app):
    app.start(env=fake_clock(f"-{HOUR}"))
    assert app.stop() == 0


@each_bad_file
def test_a_bad_file_at_the_start_is_an_error_that_names_the_cause(app, data, words):
    put(app, data)
    app.start(wait=False)
    assert app.process.wait(DEADLINE) == 1
    (message,) = app.notices()
    assert all(word in message for word in (str(app.file), *words)), message
    assert app.output() == []


@each_bad_file
def test_check_finds_a_bad_file(app, data, words):
    put(app, data)
    result = app.host.nx("--cron", app.file, "--check", status=1)
    assert all(word in result.err for word in words), result.err


@each_bad_file
@pytest.mark.sampled
def test_a_bad_file_on_a_reload_is_reported_and_the_old_lines_stay(app, data, words):
    app.write("@yearly echo old")
    app.start()
    put(app, data)
    app.send(signal.SIGHUP)
    (message, *_) = until(lambda: app.notices("stay in force"))
    assert all(word in message for word in (str(app.file), *words)), message
    assert app.stop() == 0 and len(app.notices(" guarded")) == 1


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_folder_or_a_fifo_is_refused(app, make):
    make(app.file)
    app.start(wait=False)
    assert app.process.wait(DEADLINE) == 1 and app.notices("not a regular file")


def test_an_unreadable_file_is_refused(app):
    app.write("@reboot echo up")
    app.file.chmod(0o600)
    app.start(wait=False)
    assert app.process.wait(DEADLINE) == 1 and app.notices("Permission denied")


def test_an_unknown_zone_in_the_environment_is_refused(app):
    app.write("@daily true")
    app.start(env={"TZ": "Europe/Atlantis"}, wait=False)
    assert app.process.wait(DEADLINE) == 1 and app.notices("Europe/Atlantis")


def test_check_passes_a_good_file_and_runs_nothing(app, job):
    app.write(f"@reboot {job}", f"@every 1h noexcuses {job}", "@daily date +\\%F")
    result = app.host.nx("--cron", app.file, "--check")
    assert "line 2" in result.out and "next:" in result.out
    assert not job.starts and not app.host.processes()


@pytest.mark.parametrize(
    "data",
    [
        b"WORD=up\r\n@reboot echo $WORD\r\n@reboot noexcuses echo $WORD\r\n",
        b"\xef\xbb\xbfWORD=up\n@reboot echo $WORD\n@reboot noexcuses echo $WORD\n",
        b"WORD=up\n@reboot echo $WORD\n@reboot noexcuses echo $WORD",
        b"# caf\xe9\n\n WORD = 'up'\n\t@reboot\techo $WORD\n@reboot noexcuses echo $WORD # why\n",
    ],
    ids=["crlf", "bom", "no newline", "untidy"],
)
def test_how_the_file_was_saved_does_no_harm(app, data):
    put(app, data)
    app.start()
    app.await_events("succeeded", 2)
    assert app.out.read_bytes() == b"up\nup\n"


def test_a_file_of_comments_can_get_its_lines_later(app):
    app.write("# nothing yet")
    app.start()
    app.write("@yearly noexcuses true")
    app.reload()
    assert app.notices("1 line, 1 guarded")


@pytest.mark.parametrize(
    ("rows", "zone", "hours"),
    [((), "Asia/Tokyo", 9), (("CRON_TZ=Asia/Dubai",), "Asia/Tokyo", 4)],
    ids=["TZ", "CRON_TZ"],
)
@pytest.mark.needs("faketime")
def test_the_zone(box, app, rows, zone, hours):
    job, due = steady(box, "job"), minute_ago(30)
    app.write(*rows, f"{schedule(due + hours * HOUR)} noexcuses {job}")
    app.start(env={"TZ": zone, **fake_clock(f"-{HOUR}")})
    app.stop()
    app.start(env={"TZ": zone})
    app.await_events("succeeded")
    assert successes(job) == [due] and f"+0{hours}:00" in job.successes[0]


@pytest.mark.slow
def test_hup_reads_the_file_at_once_and_repeats_no_reboot_line(box, app):
    job = steady(box, "job")
    app.write("@reboot echo up")
    app.start()
    app.write("@reboot echo up", "@reboot echo added", each_second(job))
    sent = time.time()
    app.reload()
    app.catch_up(job)
    assert successes(job)[0] < sent + 10 and app.output() == ["up"]


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_the_file_is_read_again_each_minute(app):
    app.write("@yearly true")
    app.start(env=clock_at("2030-06-01T12:00:56+00:00"))
    app.write("* * * * * echo added")
    until(lambda: app.notices(" guarded")[1:], timeout=DEADLINE + 60)
    until(lambda: app.output() == ["added"])


@pytest.mark.slow
def test_lines_that_change_while_it_runs_get_exactly_their_runs(box, app):
    kept, old, new, removed, added = (
        steady(box, name) for name in ("kept", "old", "new", "removed", "added")
    )
    app.write(*map(each_second, (kept, old, removed)))
    app.start()
    app.catch_up(kept, old, removed)
    seen = successes(kept)[-1]
    app.write(*map(each_second, (added, new, kept)))
    changed = time.time()
    app.catch_up(kept, new, added)
    app.catch_up(kept, new, added)
    app.stop()
    app.start()
    app.catch_up(kept, new, added)
    first, turn = successes(kept)[0], successes(new)[0]
    assert seen < turn <= changed + 1
    assert successes(old) == successes(removed) == list(range(first, turn))
    assert successes(added)[0] == turn
    until(lambda: all(is_unbroken(successes(job)) for job in (kept, new, added)))
    assert app.notices("not made up") == []


@pytest.mark.slow
def test_a_line_that_comes_back_is_not_owed_the_time_between(box, app):
    kept, paused = steady(box, "kept"), steady(box, "paused")
    app.write(each_second(kept), each_second(paused))
    app.start()
    app.catch_up(paused)
    app.write(each_second(kept))
    removed = time.time()
    until(lambda: max(successes(kept), default=0) > removed + 1)
    absent = successes(kept)[-1]
    app.stop()
    app.write(each_second(kept), each_second(paused))
    app.start()
    until(lambda: successes(paused)[-1] > absent + 1)
    assert [t for t in successes(paused) if removed < t <= absent] == []


@pytest.mark.needs("faketime")
def test_lines_that_change_while_it_is_down(box, app):
    kept, old, new, moved, removed, added = (
        steady(box, name) for name in ("kept", "old", "new", "moved", "removed", "added")
    )
    due = minute_ago(30)
    app.write(*(f"{schedule(due)} noexcuses {job}" for job in (old, removed, moved, kept)))
    ran_an_hour_ago(app)
    app.write(
        "MODE=new",
        f"{schedule(due + 60)} noexcuses {moved}",
        *(f"{schedule(due)} noexcuses {job}" for job in (added, kept, new)),
    )
    app.start()
    until(lambda: kept.successes and not app.host.states())
    assert app.nx("--unsure", "-M", "1d").out == ""
    assert successes(kept) == [due]
    assert not any(job.starts for job in (old, new, moved, removed, added))
    warnings = app.notices("not made up")
    assert len(warnings) == 3 and not any("line 4" in warning for warning in warnings)


@pytest.mark.needs("faketime")
def test_a_new_date_with_the_same_lines_loses_nothing(box, app):
    job, due = steady(box, "job"), minute_ago(30)
    app.write(f"{schedule(due)} noexcuses {job}")
    ran_an_hour_ago(app)
    app.write(f"{schedule(due)} noexcuses {job}")  # as a new image has it
    app.start()
    app.await_events("succeeded")
    assert successes(job) == [due] and app.notices("not made up") == []


@pytest.mark.needs("faketime")
def test_a_start_with_a_bad_file_forgets_nothing(box, app):
    job, due = steady(box, "job"), minute_ago(30)
    app.write(f"{schedule(due)} noexcuses {job}")
    ran_an_hour_ago(app)
    app.write("nonsense")
    app.start(wait=False)
    assert app.process.wait(DEADLINE) == 1
    app.write(f"{schedule(due)} noexcuses {job}")
    app.start()
    app.await_events("succeeded")
    assert successes(job) == [due]


@pytest.mark.slow
def test_the_outstanding_run_of_a_removed_line_goes_on(app, job):
    app.write(f"@reboot noexcuses -d 1s {job}")
    app.start()
    app.await_events("failed")
    app.write("@yearly true")
    app.reload()
    job.allow()
    assert app.await_events("succeeded")[0]["id"] == app.events("failed")[0]["id"]


@pytest.mark.slow
def test_new_variables_reach_the_next_start(app):
    app.write("WORD=old", "@every 1s noexcuses echo $WORD $NOEXCUSES_SCHEDULED")
    app.start()
    until(app.output)
    app.write("WORD=new", "@every 1s noexcuses echo $WORD $NOEXCUSES_SCHEDULED")
    until(lambda: app.output()[-1].startswith("new"))
    rows = app.output()
    assert len({row.split()[1] for row in rows}) == len(rows)


@pytest.mark.slow
def test_a_swapped_symlink_as_in_a_configmap(box, app):
    def publish(version, job):
        (folder / version).mkdir()
        (folder / version / "crontab").write_text(each_second(job))
        os.utime(folder / version / "crontab", (0, 0))
        (folder / "..draft").symlink_to(version)
        (folder / "..draft").rename(folder / "..data")

    old, new, folder = steady(box, "old"), steady(box, "new"), app.file.parent
    publish("..1", old)
    app.file.symlink_to("..data/crontab")
    app.start()
    app.catch_up(old)
    publish("..2", new)
    app.catch_up(new)
    app.stop()
    stopped = int(time.time())
    until(lambda: time.time() > stopped + 1)
    app.start()  # the link's target has another path now, but it is the same crontab
    app.catch_up(new)
    until(lambda: is_unbroken(successes(old) + successes(new)))


@pytest.mark.slow
def test_the_old_lines_run_on_through_bad_files_until_a_good_one_comes(box, app):
    old, new = steady(box, "old"), steady(box, "new")
    app.write(each_second(old))
    app.start()
    for count, name in enumerate(("missing", "empty", "binary", "minute"), 1):
        put(app, BAD_FILES[name][0])
        until(lambda count=count: len(app.notices("stay in force")) >= count)
    app.catch_up(old)
    app.write(each_second(new))
    app.catch_up(new)
    until(lambda: is_unbroken(successes(old) + successes(new)))
    assert len(app.notices("stay in force")) == 4


def test_a_relative_path_names_the_same_crontab(app, job):
    app.write(f"@reboot noexcuses {job}")
    app.launch(NX, "--json", "--cron", "./crontab")
    app.await_events("failed")
    app.stop()
    app.write("@yearly true")
    job.allow()
    app.start()
    assert app.await_events("succeeded")[0]["attempt"] == 2


@pytest.mark.slow
@pytest.mark.needs("faketime")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
@pytest.mark.parametrize("is_reloaded", [True, False], ids=["running", "down"])
@pytest.mark.parametrize("front", ["{gate} &&", "noexcuses true; {gate};"])
@pytest.mark.crossed
def test_a_line_that_is_removed_on_its_way_to_a_wrapper_gets_that_run(
    box, number, is_reloaded, front
):
    due = minute_ago(30)
    app = SteppedContainer(box, due - 600)
    gate, job = (
        box.job("gate", HOLD, allowed=True),
        box.job(body='echo "$WORD$OTHER"', allowed=True),
    )
    minute = schedule(due).split()[0]
    variables = ("WORD = ' \"old\" '", 'OTHER = it\'s "bare"')
    app.write(*variables, f"{minute} * * * * {front.format(gate=gate)} noexcuses {job}")
    app.start()
    app.step(due)
    gate.started()
    until(lambda: recorded_instants(app.host) == [due - 1], "the record")
    if is_reloaded:
        app.write("WORD=new", "@yearly true")
        app.reload()
        until(lambda: len(recorded_instants(app.host)) == 2, "the record of the new file")
    app.stop(number)
    app.write("WORD=new", "@yearly true")
    gate.release()
    app.clock.set(due + 7300)
    app.start()
    until(lambda: job.successes and len(recorded_instants(app.host)) == 1, "the line to be done")
    until(lambda: not app.host.states())
    assert successes(job) == [due] and app.output() == [' "old" it\'s "bare"']
    assert len(app.notices("not made up")) == (not is_reloaded)
