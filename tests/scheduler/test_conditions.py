"""--cron: a step that fails in front of a wrapper is not taken for a condition that has said no."""

import fcntl
import json
import signal
import subprocess
import time

import psutil
import pytest

from helpers.containers import Container, instant, successes
from helpers.sandbox import HOLD, alive, lines, minute_ago, schedule, until
from helpers.stepping import SteppedContainer

pytestmark = [pytest.mark.sampled, pytest.mark.needs("root", "nsenter", "setpriv")]
either_shell = pytest.mark.parametrize("shell", ["/bin/dash", "/bin/bash"])
DUE = minute_ago(30)


@pytest.fixture
def app(box):
    return Container(box)


@pytest.fixture
def stepped(box):
    return SteppedContainer(box, DUE - 600)


def write(app, *rows, shell="/bin/sh"):
    """In the rows, NX is the wrapper and DIR a folder that is missing until make_folder()."""
    variables = (f"SHELL={shell}", f"PATH={app.box.path}", f"FOLDER={app.box.dir}/later")
    rows = (row.replace("NX", "noexcuses").replace("DIR", f"{app.box.dir}/later") for row in rows)
    app.write(*variables, *rows)


def make_folder(box):
    (box.folder("draft") / "settings").touch()
    (box.dir / "draft").rename(box.dir / "later")


def start_at_its_time(app, command):
    write(app, f"{schedule(DUE)} {command}")
    app.start()
    app.step(DUE)


def start_after_downtime(app, command):
    write(app, f"{schedule(DUE)} {command}")
    app.start()
    app.stop()
    app.clock.set(DUE + 30)
    app.start()


either_start = pytest.mark.parametrize("start", [start_at_its_time, start_after_downtime])

FAILING = (
    "cd DIR && NX job",
    "cd DIR && NX job; true",
    "umask 077; cd DIR || exit 1; NX job",
    "cd DIR || { echo no >&2; exit 1; }; test -d / || exit 1; NX job",
    "cd DIR && test -d / && NX job",
    "cd DIR && test -d / && NX job; true",
    "cd DIR && test -d / && NX job &",
    "cd DIR && date && NX job",
    "cd DIR && flock -n settings NX job",
    "test -d / && NX job >DIR/out",
    "test -d / && nice NX job >DIR/out; true",
    ". DIR/settings && NX job",
    ". DIR/settings && test -d / && NX job &",
    "SIZE=$(wc -c DIR/settings) && test -d / && NX job",
    "mkdir -p DIR/../later/sub 2>/dev/null >DIR/out && NX job",
)
# In other forms, a failure can't be told from a no.
UNSURE = (
    "flock -s / NX true >>DIR/out 2>&1",
    "if test -d /; then cd DIR && NX true; fi; true",
    "(cd / && NX true) >>DIR/out 2>&1",
    "for each in 1; do cd DIR && NX true; done",
    "bash -c 'pushd DIR >/dev/null && NX true'",
    "sh -c 'test -d / && NX true' >DIR/out",
    'sh -c "cd $FOLDER && NX true"',
    "cd DIR && test $? = 0 && NX true",
)


def test_a_line_of_another_form_is_warned_of_and_held_if_it_makes_no_run(app):
    write(app, *(f"@reboot {command}" for command in UNSURE))
    app.start()
    assert len(app.notices("can't be told from a test")) == len(UNSURE)
    until(lambda: len(app.notices("is held, as")) == len(UNSURE), "a held run for each line")
    app.nx("--status", status=1)


@either_shell
@pytest.mark.parametrize("when", ["@reboot", "@every 1s"])
@pytest.mark.crossed
def test_a_line_that_fails_in_front_of_its_job_is_tried_again(box, app, shell, when):
    job = box.job(body="trap '' TERM", allowed=True)
    rows = (f"{when} {command.replace('job', f'job {n}')}" for n, command in enumerate(FAILING))
    write(app, *rows, shell=shell)
    app.start()

    def first_starts():
        events = reversed(app.events("unreached", "failed"))
        found = {event["line"]: event["scheduled"] for event in events}
        return len(found) == len(FAILING) and found

    def claimed_lines():
        """A line gets a second claim if more of its runs fail before the first claim has."""
        return {tuple(claim["command"]) for claim in json.loads(app.nx("-l", "--json").out)}

    firsts = sorted(until(first_starts).items())
    until(lambda: len(claimed_lines()) == len(FAILING), "a claim for each line")
    until(lambda: app.nx("--status", status=None).returncode == 1, "an unhealthy status")
    app.write("@yearly true")
    app.reload()
    make_folder(box)
    app.nx("-x", "all")
    owed = {(scheduled, str(n)) for n, (_, scheduled) in enumerate(firsts)}
    until(lambda: owed <= {tuple(row.split()[::2]) for row in job.successes}, "the first runs")
    assert app.stop() == 0 and app.notices("is held, as") == []
    assert len(set(job.successes)) == len(job.successes)


def test_the_status_says_why_such_a_line_is_failing(box, app):
    app.host.configure(mindelay="1h", delay="2h")
    write(app, "@reboot cd DIR && NX true; true")
    app.start()
    until(lambda: "its line ended before its job" in app.nx("--status", status=None).out)
    (claim,) = json.loads(app.nx("-l", "--json").out)
    assert instant(claim["next_attempt"]) > time.time() + 3000 and claim["delay"] == 7200


@pytest.mark.slow
def test_the_runs_that_wait_behind_it_are_missed_meanwhile(box, app):
    write(app, "@every 1s cd DIR && NX true")
    app.start()
    until(lambda: len(app.nx("-M", "1h").out.splitlines()) > 1, "missed runs")
    (row,) = json.loads(app.nx("--status", "--json", status=1).out)
    assert row["state"] == "failing" and row["missed"] > 1
    make_folder(box)
    until(lambda: app.nx("--status", status=None).returncode == 0)


@pytest.mark.slow
def test_the_pauses_between_its_tries_grow(app):
    write(app, r"@reboot cd DIR && NX true || date +\%s")
    app.start()
    until(lambda: len(app.output()) >= 6)
    times = list(map(int, app.output()))
    assert times[5] - times[4] >= 3


REFUSING = (
    "test -e gone && NX true",
    "test -e gone && NX true || exit 3",
    "test -e gone && cd gone && NX true >gone/out",
    "cd / && test -e gone && NX true; true",
    "cd /; [ -e gone ] || exit 3; NX true",
    "cd / && ls gone && NX true",
    "cd gone || exit 0; NX true",
    "cd gone || cd /; test -e gone && NX true",
    "cd gone && true; test -e gone && NX true",
    "! cd / && NX true",
    "mkdir / && NX true",
    "command -v gone >/dev/null && NX true",
    "type gone >/dev/null && NX true",
    ". ./ends-with-a-test; test -e gone && NX true",
    "if test -e gone; then cd / && NX true >log; fi",
    "flock lock flock -n lock NX true",
    "sh -c 'test -e gone && NX true'",
)


@either_shell
def test_a_line_that_says_no_is_not_tried_again(app, shell):
    (app.file.parent / "ends-with-a-test").write_text("test -e gone && echo found\n")
    write(
        app,
        *(f"{when} {each}" for when in ("@reboot", "@every 1s") for each in REFUSING),
        shell=shell,
    )
    app.start()
    app.await_events("unreached", 4 * len(REFUSING))
    assert not app.host.states() and not app.notices("making up") and not app.events("started")


@pytest.mark.slow
def test_nor_is_it_after_a_restart(box, app):
    condition, job = box.job("condition"), box.job(allowed=True)
    write(app, "@every 1s condition && NX job")
    app.start()
    refused = app.await_events("unreached", 2)
    app.stop()
    condition.allow()
    app.start()
    until(lambda: len(job.successes) >= 2)
    assert not {instant(each["scheduled"]) for each in refused} & set(successes(job))


@pytest.mark.needs("faketime")
def test_nor_if_a_stop_cuts_off_its_later_job(box, stepped):
    a, rest = box.job("a", allowed=True), box.job("rest", HOLD, allowed=True)
    start_at_its_time(stepped, "cd . && test -e on && NX a; NX rest")
    rest.started()
    stepped.stop()
    (stepped.file.parent / "on").touch()
    rest.release()
    stepped.clock.set(DUE + 600)
    stepped.start()
    stepped.settle(DUE + 600)
    assert not a.starts and stepped.notices("is held, as") == stepped.notices("making up") == []


@pytest.mark.slow
@pytest.mark.needs("faketime")
@either_start
@pytest.mark.parametrize("rest", ["cd DIR && NX job", "NX job >DIR/out; true"])
@pytest.mark.crossed
def test_work_in_front_of_the_failure_is_not_repeated(box, stepped, start, rest):
    work, job = box.job("work", allowed=True), box.job(allowed=True)
    start(stepped, f"work && {rest}")
    (notice,) = until(lambda: stepped.notices("is held, as"))
    assert "would repeat earlier work" in notice and len(work.starts) == 1
    make_folder(box)
    until(lambda: len(stepped.host.states()) == 1)
    stepped.nx("-x", notice.split()[-1])
    until(lambda: job.successes and not stepped.host.states())
    assert successes(job) == [DUE] and len(work.starts) == 2


@pytest.mark.slow
@pytest.mark.needs("faketime")
@either_start
@pytest.mark.parametrize("later", ["cd DIR && NX b", "cd DIR || exit; NX b; true"])
@pytest.mark.crossed
def test_a_later_job_is_tried_again_by_itself(box, stepped, start, later):
    a, b = (box.job(name, allowed=True) for name in "ab")
    start(stepped, f"NX a; {later}")
    until(lambda: "its line ended" in stepped.nx("--status", "1d", status=None).out)
    make_folder(box)
    until(lambda: b.successes and not stepped.host.states())
    assert successes(a) == successes(b) == [DUE] and stepped.notices("is held, as") == []


@pytest.mark.slow
@pytest.mark.needs("faketime")
@either_start
@pytest.mark.parametrize(
    "command",
    [
        "cd DIR && NX a; NX b",
        "cd DIR && test -d / && NX a; NX b",
        "cd DIR && NX a & NX b; wait",
        "NX b; test -d / && NX a >DIR/out",
    ],
)
@pytest.mark.crossed
def test_a_job_that_its_line_has_passed_over_is_held(box, stepped, start, command):
    a, b = (box.job(name, allowed=True) for name in "ab")
    start(stepped, command)
    until(lambda: stepped.notices("is held, as") and len(stepped.host.states()) == 1)
    stepped.nx("--status", "1d", status=1)
    assert not a.starts and len(b.starts) == 1


@pytest.mark.slow
@pytest.mark.needs("faketime")
@either_start
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize(
    "command",
    [
        "(cd DIR && NX a); NX b",
        "test -d / && NX a >DIR/out; NX b",
        "sleep 999 && NX a & NX b; wait",
    ],
)
@pytest.mark.crossed
def test_also_if_that_line_is_cut_off_in_its_later_job(box, stepped, start, number, command):
    a, b = box.job("a", allowed=True), box.job("b", HOLD, allowed=True)
    start(stepped, command)
    b.started()
    stepped.stop(number)
    b.release()
    stepped.start()
    until(lambda: stepped.notices("is held, as") and len(stepped.host.states()) == 1)
    assert not a.starts and len(b.successes) == 1


@pytest.mark.slow
@pytest.mark.needs("faketime")
@either_start
def test_a_job_that_is_still_on_its_way_in_the_background_is_not_held(box, stepped, start):
    a, b = (box.job(name, allowed=True) for name in "ab")
    gate = box.job("gate", HOLD, allowed=True)
    start(stepped, "echo $(gate) && NX a & NX b")
    until(lambda: b.successes and gate.starts)
    gate.release()
    until(lambda: a.successes and not stepped.host.states())
    assert stepped.notices("is held, as") == []


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_a_job_that_the_tail_fails_to_reach_after_a_retry_is_reported(box, stepped):
    a, b = box.job("a"), box.job("b", allowed=True)
    start_at_its_time(stepped, "NX --timeout 1h a && cd DIR && NX b")
    stepped.await_events("failed")
    a.allow()
    stepped.nx("-x", "all")
    stepped.await_events("undelivered")
    until(lambda: not stepped.host.states())
    assert "the rest of its line failed" in stepped.nx("--status", "1d", status=1).out
    assert successes(a) == [DUE] and not b.starts


def test_a_later_job_that_a_reboot_line_fails_to_reach_is_held(box, app):
    write(app, "@reboot NX true; cd DIR && NX true")
    app.start()
    until(lambda: app.notices("is held, as"))
    assert len(app.events("started")) == 1


@pytest.mark.slow
def test_runs_whose_condition_said_yes_are_held_when_it_says_no_at_a_retry(box, app):
    job, flag = box.job(allowed=True), app.file.parent / "paused"
    write(app, "@every 1s test ! -e paused && cd DIR && NX job")
    app.start()
    app.await_events("unreached", 4)
    flag.touch()
    until(lambda: app.notices("now says no"))
    failed = [event for event in app.events("unreached") if event["status"] == 2]
    until(lambda: "held " in app.nx("-l").out)
    app.nx("--status", status=1)
    make_folder(box)
    flag.unlink()

    def start_held_runs():
        for run in json.loads(app.nx("-l", "--json").out):
            if (run["last_result"] or "").startswith("held"):
                app.nx("-x", run["id"])
        return {instant(event["scheduled"]) for event in failed} <= set(successes(job))

    until(start_held_runs)
    assert len(set(successes(job))) == len(job.successes)


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_a_run_whose_condition_is_first_asked_at_a_retry_is_not(box, stepped):
    start_at_its_time(stepped, "cd DIR && test -e gone && NX true")
    until(lambda: "its line ended" in stepped.nx("--status", "1d", status=None).out)
    make_folder(box)
    stepped.settle(DUE)
    assert stepped.notices("is held, as") == []


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_a_question_about_the_time_is_not_asked_long_after_it(box, stepped):
    """The claim is saved in time. Its daemon retries by the real clock, half an hour later."""
    job = box.job(allowed=True)
    start_at_its_time(stepped, rf"cd DIR && [ $(date +\%s) -lt {DUE + 200} ] && NX job")
    (notice,) = until(lambda: stepped.notices("is held, as"))
    assert "may give another answer later" in notice and not job.starts
    until(lambda: stepped.notices("making up 1 run"))
    until(lambda: len(stepped.host.states()) == 1, "the first claim to end")
    (row,) = json.loads(stepped.nx("--status", "1d", "--json", status=1).out)
    assert row["state"] == "held" and "." not in row["last_runs"]


@pytest.mark.parametrize(
    ("command", "is_warned"),
    [
        ('sh -c "cd $FOLDER && test -d / && NX true"', True),
        ("cd / && test $? = 0 && NX true", True),
        ("env sh -c 'cd / && NX true'", True),
        ("test $? = 0 && NX true", False),
        ("cd / && test -d / && NX true; echo $?", False),
    ],
)
def test_a_line_whose_failure_could_pass_for_a_no_is_warned_of(app, command, is_warned):
    write(app, f"@daily {command}")
    app.start()
    words = "can't be told from a test"
    assert bool(app.notices(words)) == (words in app.nx("--check", status=None).err) == is_warned


@either_shell
@pytest.mark.parametrize(
    "command",
    [
        "mkdir -p sub && cd $_ ; test -d / && NX pwd",
        "false; cd / && echo $? && NX echo $?",
        "set -e; test -e gone || cd /; NX pwd; cd gone; NX echo unreached",
        ". ./strict; test -d / && NX echo unreached",
        "set -u; set -- x y; . ./counts && test -d / && NX echo $# {a,b} ~ '*' \"$1\" # comment",
        "case cd in x|cd) cd /;; esac; test -d / && NX sh -c 'pwd; echo $0'",
        "set -e; test -e gone && NX echo a || echo $?; ! NX true; echo $?",
        "test -d / && sh -c 'echo \"it'\\''s $0\" && NX echo $1' zero one",
    ],
)
@pytest.mark.crossed
def test_a_line_means_what_it_does_to_a_plain_shell(box, app, shell, command):
    folder = app.file.parent
    (folder / "strict").write_text("set -e; echo before; false; echo after\n")
    (folder / "counts").write_text("echo $#\n")
    (folder / "sub").mkdir()
    (box.bin / "stand-in").symlink_to("/usr/bin/env")

    plain = command.replace("NX", "stand-in")
    env = {"PATH": box.path, "HOME": "/nowhere"}
    expected = subprocess.run([shell, "-c", plain], env=env, cwd=folder, capture_output=True)
    write(app, "HOME=/nowhere", f"@reboot {command}", shell=shell)
    app.start()
    rows = expected.stdout.decode().splitlines()
    until(lambda: len(app.output()) >= len(rows))
    assert lines(app.out)[: len(rows)] == rows


def test_its_job_gets_no_descriptor_or_variable_for_that(app):
    job = "'ls /proc/$$/fd; env | grep -c TRAIL; echo end'"
    write(app, f"@reboot test -d / && NX {job}")
    app.start()
    until(lambda: "end" in app.output())
    assert app.output() == ["0", "1", "2", "0", "end"]


@pytest.mark.parametrize("command", ["setsid NX job", "setsid -f NX job", "timeout 99 NX job &"])
def test_a_wrapper_that_has_left_its_lines_group_has_not_failed(box, app, command):
    job = box.job(allowed=True)
    write(app, f"@every 1s ls && {command}")
    app.start()
    job.started(4)
    assert app.stop() == 0 and app.notices("is held, as") == []
    assert len(set(job.successes)) == len(job.successes)


@pytest.mark.slow
def test_a_line_that_ends_behind_a_flood_of_events_has_not_failed(box, app):
    work, job = box.job("work", HOLD, allowed=True), box.job(allowed=True)
    with (box.dir / "gate").open("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        flood = [f"@reboot flock -s {gate.name} NX job"] * 70  # with three events each
        write(app, *flood, "@reboot work && NX job")
        app.start()
        work.started()
        app.send(signal.SIGSTOP)
    until(lambda: len(job.successes) == 70 and not app.host.states())
    work.release()
    children = psutil.Process(app.pid).children
    until(lambda: len(job.successes) == 71 and not any(alive(each.pid) for each in children()))
    app.send(signal.SIGCONT)
    app.await_events("succeeded", 71)
    assert app.stop() == 0 and app.events("unreached") == []
