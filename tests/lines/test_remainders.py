"""A line with several wrappers that is cut off between them goes on where it stopped."""

import json
import os
import shutil
import signal

import pytest

from helpers.nights import (
    DAY,
    assert_nothing_missed,
    daily,
    last_nights,
    minutes_of,
    recover,
    run_at,
    run_by_cron,
    started_by_cron,
)
from helpers.sandbox import HOLD, alive, iso, kill, lines, minute_ago, schedule, stamp, until

pytestmark = [pytest.mark.sampled, pytest.mark.needs("faketime")]
UNSURE = "can't tell whether 1 run(s)"
WHERE = 'echo "$OLDPWD ${WORD:-}" >>places'


class Line:
    """A daily line of the jobs a, b and c. `a` and `step` hold until they are released."""

    def __init__(self, box, host):
        self.box, self.host, self.night = box, host, last_nights()[0]
        self.a, self.step = (box.job(name, HOLD, allowed=True) for name in ("a", "step"))
        self.b, self.c = (box.job(name, WHERE, allowed=True) for name in "bc")
        self.text, self.shell = "", "/bin/sh"
        (box.home() / "sub").mkdir()
        (box.home() / "settings").write_text("export WORD=sourced\n")
        host.use_system_crontabs()

    def install(self, text, shell="/bin/sh", **options):
        self.text, self.shell = text.replace("NX", "noexcuses"), shell
        self.host.crontab(f"SHELL={shell}", f"{daily(self.night)} {self.text}", **options)

    def started(self):
        return started_by_cron(self.host, self.text, self.night, self.shell)

    def run(self):
        self.release()
        run_by_cron(self.host, self.text, self.night, shell=self.shell)

    def run_a_night_earlier(self):
        """Give the log a whole start of the line, of which the jobs keep no record."""
        self.release()
        run_by_cron(self.host, self.text, self.night - DAY, shell=self.shell)
        for job in (self.a, self.step, self.b, self.c):
            for name in ("starts", "successes", "places", "released"):
                (job.dir / name).unlink(missing_ok=True)

    def release(self):
        self.a.release()
        self.step.release()

    def crash_in(self, job):
        """Have the machine die while the line is in a job, and let that job pass from then on."""
        if job is self.step:
            self.run_a_night_earlier()
            self.a.release()
        with self.started():
            job.started()
            self.host.reboot()
        self.release()

    def boot(self):
        """Run the line for boot, and give its warnings."""
        self.host.nx("-x", "all")
        return recover(self.host)

    def successes(self):
        return [len(job.successes) for job in (self.a, self.b, self.c)]


@pytest.fixture
def line(box, host):
    return Line(box, host)


@pytest.mark.parametrize("shell", ["/bin/dash", "/bin/bash"])
def test_a_crash_in_the_first_job_loses_no_later_one(host, line, shell):
    line.install("NX a; NX b; NX c", shell)
    line.crash_in(line.a)
    assert [row.partition(" cmd ")[2] for row in host.missed("1d")] == [
        "noexcuses a",
        "noexcuses b; noexcuses c",
    ]
    assert line.boot() == "" and line.successes() == [1, 1, 1]
    assert minutes_of(line.b) == minutes_of(line.c) == [iso(line.night)]
    assert_nothing_missed(host)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "folder", "word"),
    [
        ("cd sub; NX a; NX b", "sub", ""),
        ("cd sub && NX a; NX b", "sub", ""),
        ("test -d sub && cd sub && NX a; NX b", "sub", ""),
        ("cd sub || exit; NX a; NX b", "sub", ""),
        ("NX a; cd sub && NX b", "sub", ""),
        ("WORD=set; export WORD; NX a; NX b", "", "set"),
        ("set -a; . ./settings; set +a; NX a; NX b", "", "sourced"),
        ("WORD=only NX a; NX b", "", ""),
        ("test ! -e ~/../a.d/starts || exit; NX a; NX b", "", ""),
        ("NX a; nice NX b >/dev/null 2>&1", "", ""),
        ("NX a | cat; NX b # and a comment", "", ""),
        ("NX a exit; NX b", "", ""),
    ],
)
def test_a_later_job_gets_the_shell_that_it_would_have_had(box, host, line, text, folder, word):
    line.install(text)
    line.crash_in(line.a)
    assert line.boot() == "" and line.successes() == [1, 1, 0]
    assert lines(line.b.dir / "places") == [f"{box.home() / folder} {word}"]
    assert_nothing_missed(host)


@pytest.mark.parametrize("joint", [";", "&&"])
def test_unguarded_work_runs_only_if_it_comes_after_the_cut(box, host, line, joint):
    line.install(f"echo one >>trail {joint} NX a; echo two >>trail; NX b; echo three >>trail")
    line.crash_in(line.a)
    assert line.boot() == "" and lines(box.home() / "trail") == ["one", "two", "three"]


def test_a_crash_before_a_job_in_the_background_is_unsure(host, line):
    line.install("step && NX b & NX a; wait")
    line.crash_in(line.a)
    assert UNSURE in line.boot() and line.successes() == [1, 0, 0]


def test_a_crash_between_two_jobs(host, line):
    line.install("NX a; step; NX b")
    line.crash_in(line.step)
    assert line.boot() == "" and line.successes() == [1, 1, 0] and len(line.a.starts) == 1


@pytest.mark.parametrize("text", ["set -e; NX a; NX b; NX c", "NX a || exit; NX b; NX c"])
def test_a_line_that_ends_at_a_failure_is_left_to_the_retry(host, line, text):
    line.install(text)
    line.crash_in(line.a)
    assert line.boot() == "" and line.successes() == [1, 1, 1]
    assert minutes_of(line.c) == [iso(line.night)]
    assert_nothing_missed(host)


def test_a_chain_is_left_to_the_retry_and_what_follows_it_is_made_up(host, line):
    line.install("NX a && NX b; NX c")
    line.crash_in(line.a)
    assert line.boot() == "" and line.successes() == [1, 1, 1]
    assert_nothing_missed(host)


def test_a_job_of_that_chain_is_not_taken_for_a_sign_of_the_first_shell(host, line):
    line.install("NX a && NX step; NX c")
    with line.started():
        line.a.started()
        host.reboot()
    line.a.release()
    host.nx("-x", "all")
    line.step.started()
    assert host.nx("-R", "1d").err == ""
    line.release()
    host.settle()
    assert line.successes() == [1, 0, 1] and len(line.step.starts) == 1


def test_a_crash_just_after_a_first_success_loses_no_wrapper_of_its_chain(box, host, line):
    line.install("NX a && NX b >sub/out")
    line.run_a_night_earlier()
    shutil.rmtree(box.home() / "sub")  # like a crash, this keeps the shell from the wrapper
    line.run()
    (box.home() / "sub").mkdir()
    assert line.boot() == "" and line.successes() == [1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 1, 143])
def test_a_shutdown_in_the_first_job(box, host, line, status):
    first = box.job("first", f"trap 'exit {status}' TERM; test -e released || {HOLD}", allowed=True)
    line.install("NX first; NX b")
    with line.started():
        first.started()
        (run,) = host.jobs()
        kill(next(p for p in host.processes() if p.pid == run["pid"]).ppid(), signal.SIGTERM)
        kill(run["pid"], signal.SIGTERM)
        host.reboot()
    first.release()
    assert line.boot() == "" and minutes_of(line.b) == [iso(line.night)]


def test_the_later_job_waits_for_the_restarted_attempt(host, line):
    line.install("NX a; NX b")
    with line.started():
        line.a.started()
        host.reboot()
    host.nx("-R", "1d")
    line.a.started(2)
    until(lambda: all(run["state"] != "stopped" for run in host.jobs()))
    assert host.missed("1d") == [] and host.nx("-v", "-R", "1d").out == "" and not line.b.starts
    line.release()
    host.settle()
    assert line.successes() == [1, 1, 0]


def test_the_same_job_twice_in_a_line(host, line):
    line.install("NX b; step; NX b")
    line.crash_in(line.step)
    assert line.boot() == "" and len(line.b.successes) == 2
    assert_nothing_missed(host)


def test_one_job_in_two_folders(box, host, line):
    line.install("NX b; step; cd sub; NX b")
    line.crash_in(line.step)
    assert line.boot() == ""
    assert lines(line.b.dir / "places") == [f"{box.home()} ", f"{box.home()}/sub "]


def test_a_recovery_that_is_cut_off_twice_goes_on_where_it_was(box, host, line):
    line.install("NX a; NX b; step; NX c")
    run_at(host, "noexcuses b", last_nights()[1])
    host.reboot()
    host.nx("-R", "1d")
    line.a.started()
    host.reboot()
    line.a.release()
    host.nx("-x", "all")
    line.step.started()
    host.reboot()
    line.release()
    assert line.boot() == "" and line.successes() == [1, 2, 1]
    assert minutes_of(line.c) == [iso(line.night)]
    assert_nothing_missed(host)


def test_a_later_job_stays_missed_while_its_folder_is(box, host, line):
    line.install("NX a; cd sub && NX b")
    line.run_a_night_earlier()
    (box.home() / "sub").rmdir()
    line.run()
    assert recover(host) == "" and len(host.missed("1d")) == 1
    (box.home() / "sub").mkdir()
    assert recover(host) == "" and line.successes() == [1, 1, 0]


def test_status_says_what_is_left(host, line):
    line.install("NX a; step; NX b")
    line.crash_in(line.step)
    (row,) = json.loads(host.nx("--status", "1d", "--json", status=1).out)
    assert row["state"] == "missed" and row["reason"].endswith(": step; noexcuses b")
    (run,) = json.loads(host.nx("-M", "1d", "--json").out)
    assert (run["command"], run["remainder"]) == (line.text, "step; noexcuses b")
    host.sh(row["remedy"])
    host.settle()
    host.nx("--status", "1d")


class TestNothingIsLeft:
    @pytest.mark.slow
    @pytest.mark.parametrize(
        "text",
        [
            "NX a; NX b",
            "NX a; NX a",
            "NX a || NX b",
            "NX a && step || NX b",
            "NX a; test -e nothing && NX b",
            "NX a; test -e nothing || exit; NX b",
            "NX a && exit; NX b",
            "test -e nothing && NX b; NX a",
            "if true; then NX a; else NX b; fi",
            "for n in 1 2; do NX a $n; done",
            "echo 1 2 | xargs -n 1 NX a",
            "NX a; true | xargs -r NX b",
            "NX a; env -i PATH=$PATH NX b",
            "NX 'noexcuses a'; NX b",
            "NX b $(echo day); NX b $(echo day) --verify",
            "NX b one; NX b $(echo one)",
            "NX b; cd su* && NX b",
            "test -e nothing && NX $(echo a); NX $(echo b)",
        ],
    )
    def test_after_a_line_has_run_to_its_end(self, host, line, text):
        line.install(text)
        line.run()
        assert_nothing_missed(host)
        host.reboot()
        assert host.missed("1d") == []

    def test_after_a_first_job_of_a_chain_has_failed(self, box, host, line):
        box.job("failing")
        line.install("NX failing && NX b")
        line.run()
        assert_nothing_missed(host)

    def test_after_a_daemon_has_made_the_first_attempt_and_run_the_chain(self, box, host, line):
        refusing = box.job("refusing")
        line.install("NX --lock db b && refusing && NX c")
        host.start("noexcuses", "--lock", "db", "a")
        line.a.started()
        with line.started():
            until(lambda: len(host.states()) == 2)
            host.reboot()
        line.release()
        host.nx("-x", "all")
        host.settle()
        assert_nothing_missed(host)
        assert len(refusing.starts) == 1

    @pytest.mark.parametrize("job", ["a", "step"])
    def test_while_the_line_is_running(self, host, line, job):
        line.install("NX a; step; NX b")
        line.night = minute_ago(1)
        line.install(line.text)
        if job == "step":
            line.a.release()
        with line.started() as cron:
            getattr(line, job).started()
            assert host.unaccounted("5m") == [] and host.nx("-v", "-R", "5m").out == ""
            line.release()
            cron.wait()
        assert line.successes() == [1, 1, 0]

    def test_when_only_a_wrapper_was_killed(self, host, line):
        line.install("NX a; NX b")
        with line.started() as cron:
            job = line.a.started()
            kill(host.jobs()[0]["pid"])
            cron.wait()
        line.release()
        until(lambda: not alive(job))
        assert line.boot() == "" and len(line.b.starts) == 1

    @pytest.mark.parametrize("before", ["NX a", "NX a; b"])
    def test_when_the_second_wrapper_is_new(self, host, line, before):
        line.install(before)
        line.run()
        host.reboot()
        line.install("NX a; NX b", age=0)
        assert_nothing_missed(host)

    def test_when_the_later_job_has_been_run_by_hand(self, host, line):
        line.install("NX a; step; NX b")
        line.crash_in(line.step)
        host.nx("b")
        assert_nothing_missed(host)


class TestUnsure:
    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            ("(NX a; NX b) >>log", "inside a group"),
            ("(cd sub && NX a); NX b", "inside a group"),
            ("sh -c 'NX a; NX b'", "inside a group"),
            ("for job in a b; do NX $job; done", "loop"),
            ("NX a; NX b &", "background"),
            ("NX a; test -d sub && NX b", "between two jobs"),
            ("NX a || NX c; NX b", "between two jobs"),
            ("NX a || true && NX b", "between two jobs"),
            ("set -e; nice NX a; NX b", "depend on the status"),
            ("nice NX a || exit; NX b", "depend on the status"),
            ("F=$(mktemp -u); NX a $F; NX b $F", "can't be repeated"),
            (". ./settings; activate; NX a; NX b", "can't be repeated"),
            ("pushd sub; NX a; NX b", "can't be repeated"),
            ("NX a $$; NX b $$", "values of the first shell"),
            ("nice NX a && NX b", "another program starts it"),
            ("true && NX $(echo a); NX $(echo b)", "which of its jobs"),
        ],
    )
    @pytest.mark.sampled
    def test_a_line_that_cannot_go_on_is_started_anew_on_request(self, host, line, text, cause):
        line.install(text)
        line.crash_in(line.a)
        warning = line.boot()
        assert UNSURE in warning and cause in warning and line.successes() == [1, 0, 0]
        assert recover(host, "--unsure") == "" and line.successes() == [2, 1, 0]
        assert_nothing_missed(host)

    @pytest.mark.parametrize(
        "text",
        ["(NX a; step; NX b) >>log", "NX a | step && NX b", "for j in a b; do NX $j; step; done"],
    )
    def test_a_crash_between_the_jobs_of_such_a_line(self, host, line, text):
        line.install(text)
        line.a.release()
        with line.started():
            line.step.started()
            until(lambda: host.events() and not host.states())
            host.reboot()
        assert UNSURE in line.boot() and line.successes() == [1, 0, 0]

    @pytest.mark.parametrize(
        "text",
        [
            "NX a; test -d sub <pipe && NX b",
            "(NX a; NX b <pipe) >>log",
            "for job in a b; do NX $job; : <pipe; done",
        ],
    )
    def test_a_crash_in_the_instant_between_two_jobs(self, box, host, line, text):
        pipe = box.home() / "pipe"
        os.mkfifo(pipe)  # opening it draws that instant out
        line.install(text)
        line.release()
        with line.started():
            until(lambda: host.events() and not host.states())
            assert host.missed("1d") == []
            host.reboot()
        pipe.unlink()
        pipe.touch()
        assert UNSURE in line.boot() and line.successes() == [1, 0, 0]
        assert recover(host, "--unsure") == "" and len(line.b.successes) == 1
        assert_nothing_missed(host)

    def test_a_later_job_whose_arguments_we_misread(self, host, line):
        line.install("NX a; NX b $[1+2]", "/bin/bash")
        line.run()
        assert "has ever been logged" in line.boot() and line.successes() == [1, 1, 0]

    def test_a_crash_in_a_long_condition(self, host, line):
        line.install("NX a; step && NX b")
        line.crash_in(line.step)
        assert UNSURE in line.boot() and line.successes() == [1, 0, 0]

    def test_a_step_that_may_have_failed_in_front_of_a_later_job(self, host, line):
        line.install("NX a; (cd gone && NX b)")
        line.run()
        assert UNSURE in line.boot() and line.successes() == [1, 0, 0]

    def test_a_long_condition_that_has_said_no_in_this_boot_is_not_unsure(self, box, host, line):
        line.install(f"NX a; {box.job('refusing')} && NX b")
        line.run()
        assert_nothing_missed(host)

    @pytest.mark.parametrize(("job", "reason"), [("a", "only the first"), ("b", "not the one")])
    def test_only_one_job_has_been_run_by_hand(self, host, line, job, reason):
        line.install("NX a; NX b")
        line.release()
        host.nx(job)
        assert reason in line.boot() and sum(line.successes()) == 1

    def test_a_later_job_is_logged_under_a_clock_that_was_put_back(self, host, line):
        line.install("NX a; step; NX b")
        line.crash_in(line.step)
        run_by_cron(host, "noexcuses b", line.night - 120)
        assert stamp(line.night) in line.boot() and len(line.b.starts) == 1


@pytest.mark.slow
@pytest.mark.needs("root", "cron", "crons")
@pytest.mark.parametrize("cron", ["debian", "cronie", "busybox"])
def test_under_a_real_cron(box, host, cron):
    host.install_cron(cron)
    line, due = Line(box, host), minute_ago(5)
    host.crontab(f"{schedule(due)} cd sub; noexcuses a; noexcuses b")
    host.cron(due, PATH=host.box.path)
    line.a.started()
    assert host.unaccounted() == []
    host.reboot()
    line.release()
    assert line.boot() == "" and line.successes() == [1, 1, 0]
    assert_nothing_missed(host)
