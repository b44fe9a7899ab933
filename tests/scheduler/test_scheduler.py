"""--cron: starting lines, their output, and stopping."""

import json
import os
import re
import signal
import socket
import subprocess
import time

import psutil
import pytest

from helpers.containers import UID, Container, instant, successes
from helpers.sandbox import BIND, DEADLINE, HOLD, NX, alive, kill, lines, until
from helpers.stepping import SteppedContainer

pytestmark = pytest.mark.needs("root", "nsenter", "setpriv")


@pytest.fixture
def app(box):
    return Container(box)


def each_kind(command):
    """Give a plain and a guarded line that start a command at once."""
    return f"@reboot {command}", f"@reboot noexcuses {command}"


def inside(app):
    """List the container's processes, zombies too, apart from pid 1."""
    return psutil.Process(app.pid).children(recursive=True)


def received(source):
    """Read a pipe or a socket until its last writer has gone."""
    with open(source, "rb") as file:
        return file.read().decode().splitlines()


@pytest.fixture
def second_time(box):
    """A script that writes to both streams, and succeeds at its second attempt."""
    body = 'echo "out $NOEXCUSES_ATTEMPT"; echo "err $NOEXCUSES_ATTEMPT" >&2'
    return box.script("second_time", f'{body}; test "$NOEXCUSES_ATTEMPT" = 2')


def errors(app):
    """List what the jobs have written to stderr."""
    return [row for row in lines(app.err) if not row.startswith('{"time"')]


def test_it_runs_plain_and_guarded_lines_on_a_read_only_root(app):
    app.write("@reboot touch /etc/x /x /var/tmp/x || echo plain", "@reboot noexcuses id -u")
    app.start()
    until(lambda: sorted(app.output()) == ["61099", "plain"])
    until(lambda: len(app.events("succeeded")) == 2)
    assert app.err.read_text().count("Read-only") == 3 and app.notices("spool") == []
    assert "ok" in app.nx("--status").out
    assert app.stop() == 0


def test_lines_run_in_its_folder(box, app):
    app.write(*each_kind("pwd -P"))
    folder = box.folder("elsewhere")
    app.launch(NX, "--json", "--cron", app.file, cwd=folder, env={"HOME": str(box.dir)})
    app.await_events("succeeded", 2)
    assert app.output() == [str(folder)] * 2


def test_jobs_inherit_its_environment_with_the_files_variables_on_top(app):
    app.write("B=file", "C=file", *each_kind("printenv A B C"), "C=too late")
    app.start(env={"A": "own", "B": "own"})
    app.await_events("succeeded", 2)
    assert sorted(app.output()) == ["file"] * 4 + ["own"] * 2


def test_the_shell_is_sh_or_the_files_and_never_its_own(app):
    app.write("@reboot echo 1 $0", "SHELL=/bin/bash", "@reboot echo 2 $0")
    app.start(env={"SHELL": "/usr/sbin/nologin"})
    app.await_events("succeeded", 2)
    assert sorted(app.output()) == ["1 /bin/sh", "2 /bin/bash"]


def test_a_shell_that_cannot_start_is_reported(app):
    app.write("SHELL=/nowhere/sh", "@reboot true", "SHELL=/bin/sh", "@reboot echo up")
    app.start()
    (failure,) = app.await_events("failed")
    assert failure["line"] == 2 and "No such file" in failure["message"]
    until(lambda: app.output() == ["up"])


@pytest.mark.parametrize(
    ("rows", "env"),
    [((), {}), ((), {"PATH": "/nowhere"}), (("PATH=/nowhere",), {}), (("PATH=",), {})],
    ids=["unset", "own", "file", "empty"],
)
def test_the_bare_word_needs_no_path(app, rows, env):
    app.write(*rows, "@reboot noexcuses /bin/echo a", "@reboot cd / && noexcuses /bin/echo b")
    app.start(env=env)
    app.await_events("succeeded", 2)
    assert sorted(app.output()) == ["a", "b"]


def test_jobs_do_not_read_its_stdin(app):
    app.write(*each_kind("wc -c"))
    app.launch(NX, "--json", "--cron", app.file, stdin=subprocess.PIPE)
    app.await_events("succeeded", 2)
    assert app.output() == ["0", "0"]


def test_jobs_start_with_no_signal_ignored_and_no_stray_descriptor(app):
    app.write(*each_kind("grep -E '^Sig(Ign|Blk)' /proc/self/status"), *each_kind("ls /dev/fd"))
    app.start()
    app.await_events("succeeded", 4)
    masks = [int(row.split()[1], 16) for row in app.output() if row.startswith("Sig")]
    assert [mask & 0x7FFFFFFF for mask in masks] == [0] * 4
    assert sorted(filter(str.isdigit, app.output())) == sorted("0123" * 2)


@pytest.mark.slow
def test_every_runs_at_the_multiples_of_its_period(box, app):
    plain, guarded = box.job("plain", allowed=True), box.job("guarded", allowed=True)
    app.write(f"@every 2s {plain}", f"@every 2s noexcuses {guarded}")
    app.start()
    for job in (plain, guarded):
        until(lambda job=job: len(job.successes) >= 2)
        first, second, *_ = successes(job)
        assert first % 2 == 0 and second == first + 2 <= time.time()


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_five_fields_start_the_lines_that_are_due_and_no_others(box):
    noon = instant("2030-06-01T12:00:00+00:00")
    app = SteppedContainer(box, noon - 600)
    app.write("0 12 1 6 * echo a", "0 12 * * sat noexcuses echo b", "1 12 * * * echo c")
    app.start()
    app.step(noon)
    app.await_events("succeeded", 2)
    app.stop()
    assert sorted(app.output()) == ["a", "b"]
    assert {each["scheduled"] for each in app.events("started")} == {"2030-06-01T12:00:00+00:00"}


@pytest.mark.slow
def test_a_line_that_is_still_running_is_started_again_as_by_cron(box, app):
    job = box.job(body=HOLD)
    app.write(f"@every 1s {job}")
    app.start()
    job.started(2)
    assert job.overlaps


def test_a_plain_line_is_not_retried_or_saved(app, job):
    app.write(f"@reboot {job}")
    app.start()
    (failure,) = app.await_events("failed")
    assert app.stop() == 0 and failure["status"] == 3
    assert len(job.starts) == 1 and not app.host.states()


def test_reboot_lines_run_at_each_start(app):
    app.write(*each_kind("echo up"))
    for count in (2, 4):
        app.start()
        app.await_events("succeeded", count)
        app.stop()
    assert app.output() == ["up"] * 4


@pytest.mark.slow
def test_a_jobs_controls_work(box, app):
    slow, failing = box.job("slow", body=HOLD), box.job("failing")
    app.write(f"@reboot noexcuses --timeout 1s {slow}", f"@every 1s noexcuses --latest {failing}")
    app.start()
    app.await_events("superseded")
    until(lambda: any(event["line"] == 1 for event in app.events("failed")))
    assert not alive(slow.started())


def test_c_reaches_the_jobs(box, app):
    spool, config = box.folder("other-spool"), box.dir / "other.conf"
    config.write_text(f"spool = {spool}\n")
    app.write("@reboot noexcuses false")
    app.start("-C", config)
    app.await_events("failed")
    assert len(list(spool.glob("*.state.*"))) == 1 and not app.host.states()


def test_the_output_of_each_attempt_goes_to_its_streams(app, second_time):
    app.write(f"@reboot noexcuses -d 0 {second_time}")
    app.start()
    app.await_events("succeeded")
    assert (app.output(), errors(app)) == (["out 1", "out 2"], ["err 1", "err 2"])


@pytest.mark.parametrize("kind", ["pipe", "socket"])
@pytest.mark.parametrize("restarts", [False, True], ids=["live", "restarted"])
def test_its_streams_can_be_pipes_or_sockets(app, second_time, kind, restarts):
    def channel():
        return os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]

    def serve(condition):
        (out, out_end), (err, err_end) = channel(), channel()
        app.launch(NX, "--cron", app.file, stdout=out_end, stderr=err_end)
        os.close(out_end)
        os.close(err_end)
        until(condition)
        assert app.stop() == 0
        return received(out), [row for row in received(err) if row.startswith(("out", "err"))]

    def logged(event):
        return lambda: any(f"event={event}" in log.read_text() for log in spool.glob("*.log"))

    spool = app.host.spool
    app.write(f"@reboot noexcuses -d {'1h' if restarts else 0} {second_time}")
    if restarts:
        assert serve(logged("failed")) == (["out 1"], ["err 1"])
        app.write("@yearly true")
        assert serve(logged("succeeded")) == (["out 2"], ["err 2"])
    else:
        assert serve(logged("succeeded")) == (["out 1", "out 2"], ["err 1", "err 2"])


def test_output_is_unchanged(box, app):
    data = bytes(range(256)) * 4000 + b"no newline"
    (box.dir / "data").write_bytes(data)
    script = box.script("binary", f'cat {box.dir}/data; test "$NOEXCUSES_ATTEMPT" = 2')
    app.write(f"@reboot noexcuses -d 0 {script}")
    app.start()
    app.await_events("succeeded")
    assert app.out.read_bytes() == data * 2


def test_a_retrys_output_shows_while_it_runs(box, app):
    job = box.job(body=f'test "$NOEXCUSES_ATTEMPT" = 1 || {{ echo working; {HOLD}; }}')
    app.write(f"@reboot noexcuses -d 0 {job}")
    app.start()
    until(lambda: app.output() == ["working"])
    assert len(app.events("failed")) == 1


def test_it_runs_on_when_nobody_reads_its_streams(box, app):
    job = box.job(allowed=True)
    app.write(f"@reboot noexcuses {job}")
    source, sink = os.pipe()
    os.close(source)
    app.launch(NX, "--cron", app.file, stdout=sink, stderr=sink)
    os.close(sink)
    until(lambda: job.successes)
    assert app.stop() == 0


@pytest.mark.parametrize(
    ("redirect", "out", "err", "kept"),
    [
        ("> file", [], ["err 1", "err 2"], ["out 2"]),
        (">> file 2>&1", [], [], ["out 1", "err 1", "out 2", "err 2"]),
        ("2> /dev/null", ["out 1", "out 2"], [], []),
        ("2>&1", ["out 1", "err 1", "out 2", "err 2"], [], []),
        (">&2", [], ["out 1", "err 1", "out 2", "err 2"], []),
    ],
)
def test_a_lines_redirects_hold_for_its_retries(app, second_time, redirect, out, err, kept):
    app.write(f"@reboot noexcuses -d 0 {second_time} {redirect}")
    app.start()
    app.await_events("succeeded")
    until(lambda: not app.host.states())
    assert (app.output(), errors(app), lines(app.file.with_name("file"))) == (out, err, kept)


def test_silent_shows_only_the_attempts_that_fail(box, app):
    third_time = box.script("third", 'echo "out $NOEXCUSES_ATTEMPT"; [ $NOEXCUSES_ATTEMPT = 3 ]')
    app.write(f"@reboot noexcuses --silent -d 0 {third_time}", "@reboot noexcuses --silent id")
    app.start()
    app.await_events("succeeded", 2)
    app.stop()
    assert app.output() == ["out 1", "out 2"]


def test_the_rest_of_a_line_writes_to_its_streams_after_a_retry(app, second_time):
    app.write(f"@reboot noexcuses -d 0 {second_time} && echo rest && echo more >&2")
    app.start()
    until(lambda: "more" in errors(app))
    assert app.output() == ["out 1", "out 2", "rest"]


def test_a_retry_feeds_the_lines_pipe(app, second_time):
    app.write(f"@reboot noexcuses -d 0 {second_time} | tr a-z A-Z")
    app.start()
    until(lambda: sorted(app.output()) == ["OUT 1", "OUT 2"])


def test_nothing_is_mailed(box, app, second_time):
    app.write("MAILTO=root", "@reboot echo up", f"@reboot noexcuses -d 0 {second_time}")
    app.start(env={"PATH": box.path})
    app.await_events("succeeded", 2)
    until(lambda: not inside(app))
    assert box.mails() == [] and sorted(app.output()) == ["out 1", "out 2", "up"]


def test_its_own_lines_as_json(app, second_time):
    app.write("# a comment", f"@reboot noexcuses -d 0 {second_time}")
    app.start()
    app.await_events("succeeded")
    events = [event for event in app.events() if event["event"] != "notice"]
    assert [(each["event"], each["attempt"], each["status"]) for each in events] == [
        ("started", 1, None),
        ("failed", 1, 1),
        ("retrying", 2, None),
        ("succeeded", 2, 0),
    ]
    (run,) = json.loads(app.nx("--json", "--history", "1h").out)
    for event in events:
        assert (event["line"], event["program"], event["id"]) == (2, "second_time", run["id"])
        assert instant(event["scheduled"]) <= instant(event["time"]) <= time.time()
        assert (event["duration"] is None) == (event["status"] is None)


def test_its_own_lines_as_text(app):
    app.write(*each_kind("sh -c 'sleep 0.1; exit 3'"))
    app.launch(NX, "--cron", app.file)
    until(lambda: app.err.read_text().count("failed") == 2)
    for number in (1, 2):
        facts = rf"line={number} program=sh id=\w{{6}} scheduled=\S+( attempt=1)?"
        head, text = r"(?m)^\d{4}-\S+\+00:00 noexcuses:", app.err.read_text()
        assert re.search(rf"{head} started {facts}$", text)
        result = r"status=3 duration=(?P<took>[\d.]+)" + r": retry due in \w+" * (number == 2)
        failure = re.search(rf"{head} failed {facts} {result}$", text)
        assert float(failure["took"]) >= 0.1
    assert app.output() == []


@pytest.mark.parametrize("options", [(), ("--json",)], ids=["text", "json"])
def test_its_own_lines_show_no_argument_or_variable(app, options):
    app.write(
        "IN_FILE=hunter2",
        *each_kind("false hunter2"),
        *each_kind("IN_LINE=hunter2 false"),
        "@reboot IN_FRONT=hunter2 noexcuses 'false hunter2'",
        "@reboot noexcuses 'IN_TEXT=hunter2 false'",
        "@reboot QUOTED='a hunter2' false",
        "@reboot PASSWORD=/a/hunter2; false",
    )
    app.launch(NX, *options, "--cron", app.file, env={"OWN": "hunter2"})
    until(lambda: app.err.read_text().count("failed") == 8)
    app.stop()
    assert "hunter2" not in app.err.read_text()


def test_a_line_that_ends_before_its_wrapper_or_fails_outside_its_job(app):
    app.write("@reboot false && noexcuses true", "@reboot noexcuses true && exit 4")
    app.start()
    (unreached,), (ended,) = app.await_events("unreached"), app.await_events("ended")
    assert (unreached["line"], unreached["status"]) == (1, 1)
    assert (ended["line"], ended["status"]) == (2, 4)


def test_a_death_by_signal_is_told_as_a_shell_would(app):
    app.write(*each_kind("sh -c 'kill -9 $$'"))
    app.start()
    assert [event["status"] for event in app.await_events("failed", 2)] == [137, 137]


def test_orphans_leave_no_zombies(box, app):
    orphan = box.job("orphan", body=HOLD, allowed=True)
    parent = box.script("parent", f"for n in 1 2 3; do setsid {orphan} & done")
    app.write(*each_kind(parent))
    app.start()
    orphan.started(6)
    app.await_events("succeeded", 2)
    orphan.release()
    until(lambda: len(orphan.successes) == 6 and not inside(app), "the orphans to be reaped")
    assert alive(app.pid)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["term", "int"])
def test_a_stop_passes_term_on_and_waits(box, app, number):
    body = f"trap 'echo $1 >>terms' TERM; echo $1 >>ready; {HOLD}"
    job = box.job(body=body, allowed=True)
    app.write(f"@reboot {job} plain", f"@reboot noexcuses {job} guarded")
    app.start()
    until(lambda: len(lines(job.dir / "ready")) == 2)
    app.send(number)
    until(lambda: len(lines(job.dir / "terms")) >= 2)
    assert alive(app.pid)
    job.release()
    assert app.process.wait(DEADLINE) == 0
    assert sorted(lines(job.dir / "terms")) == ["guarded", "plain"]
    assert len(job.successes) == 2 and not app.host.states()


@pytest.mark.slow
def test_it_starts_nothing_more_while_it_stops(box, app):
    slow = box.job("slow", body=f"trap '' TERM; touch ready; {HOLD}")
    app.write(f"@reboot {slow}", "@every 1s true", "@every 1s noexcuses -d 1s false")
    app.start()
    until((slow.dir / "ready").exists)
    app.await_events("failed")
    app.send(signal.SIGTERM)
    until(lambda: app.notices("stopping"))
    stopped = int(time.time())
    until(lambda: time.time() > stopped + 3)
    slow.release()
    assert app.process.wait(DEADLINE) == 0
    assert all(instant(each["scheduled"]) <= stopped for each in app.events("started"))
    assert all(instant(each["time"]) <= stopped + 1 for each in app.events("retrying"))


def test_a_job_that_a_stop_has_ended_is_promised_no_retry(box, app):
    job = box.job(body=HOLD)
    app.write(f"@reboot noexcuses {job}")
    app.start()
    job.started()
    assert app.stop() == 0
    assert [each["message"] for each in app.events("failed")] == [
        "stopped, and saved for a restart"
    ]


@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT], ids=["term", "int"])
def test_a_second_signal_kills_the_jobs_and_their_runs_stay_saved(box, app, second):
    job = box.job(body=f"trap '' TERM; echo >>ready; {HOLD}", allowed=True)
    app.write(*each_kind(job))
    app.start()
    until(lambda: len(lines(job.dir / "ready")) == 2)
    app.send(signal.SIGTERM)
    until(lambda: app.notices("stopping"))
    assert app.stop(second) == 0
    assert not job.successes and len(app.host.states()) == 1


@pytest.mark.parametrize("is_stubborn", [False, True], ids=["one signal", "two signals"])
def test_nothing_stays_behind_when_it_is_not_pid_1(box, host, is_stubborn):
    trap = "trap '' TERM; " if is_stubborn else ""
    held, failing = box.job("held", body=f"{trap}echo >>ready; {HOLD}"), box.job("failing")
    stray = box.script("stray", f"setsid {held} >/dev/null 2>&1 &")
    crontab, log = box.dir / "crontab", box.dir / "log"
    rows = (*each_kind(held), *each_kind(stray), f"@reboot noexcuses {failing}")
    crontab.write_text("\n".join(rows))
    with log.open("w") as file:
        scheduler = host.start(NX, "--cron", crontab, stdout=file, stderr=file)
    until(lambda: len(lines(held.dir / "ready")) == 4 and "failed" in log.read_text())
    until(lambda: log.read_text().count("succeeded") == 2)
    scheduler.terminate()
    if is_stubborn:
        until(lambda: "stopping" in log.read_text())
        scheduler.terminate()
    assert scheduler.wait(DEADLINE) == 0
    assert not host.processes() and len(host.states()) == 2


def test_a_daemon_that_x_has_started_does_not_stay_behind(box, host, job):
    crontab = box.dir / "crontab"
    crontab.write_text(f"@reboot noexcuses {job}")
    scheduler = host.start(NX, "--cron", crontab)
    kill(host.await_daemon())
    host.nx("-x", "all")
    job.started(2)
    scheduler.terminate()
    assert scheduler.wait(DEADLINE) == 0
    assert not host.processes() and len(host.states()) == 1


def test_a_spool_in_memory_is_said_not_to_last(box, app):
    box.mount("none", app.host.spool, "tmpfs")
    app.write("@reboot noexcuses true")
    app.start()
    app.await_events("succeeded")
    (notice,) = app.notices("no lasting spool")
    assert "/var/noexcuses" in notice and str(UID) in notice


def test_a_volume_that_it_cannot_write_is_named(box, app):
    app.host.spool.chmod(0o755)
    box.mount(app.host.tmp, app.host.tmp, flags=BIND)
    app.write("@reboot noexcuses true")
    app.start()
    app.await_events("succeeded")
    assert app.notices(f"/var/noexcuses that uid {UID} can write")


def test_with_no_writable_spool_it_says_so_and_still_runs_and_retries(app, second_time):
    app.host.spool.chmod(0o755)
    app.write("@reboot echo plain", f"@reboot noexcuses -d 0 {second_time}")
    app.start()
    app.await_events("succeeded", 2)
    assert sorted(app.output()) == ["out 1", "out 2", "plain"]
    assert app.notices("no lasting spool") and app.stop() == 0


@pytest.mark.parametrize(
    "line",
    [
        "noexcuses {job}; sleep 1000",
        "noexcuses {job} || sleep 1000",
        "noexcuses {job} | sleep 1000",
        "noexcuses {job} & exec sleep 1000",
    ],
)
def test_a_stop_reaches_the_rest_of_a_line_whose_job_has_failed(box, app, line):
    job = box.job(body=HOLD)
    app.write("@reboot " + line.format(job=job))
    app.start()
    job.started()
    assert app.stop() == 0 and len(app.host.states()) == 1


def test_a_stop_ends_a_loop_around_a_wrapper(box, app):
    job = box.job(body=HOLD)
    app.write(f"@reboot while :; do noexcuses {job}; sleep 1; done")
    app.start()
    job.started()
    assert app.stop() == 0


@pytest.mark.slow
def test_the_rest_of_a_line_gets_some_time_when_its_job_succeeds_during_a_stop(box, app):
    job = box.job(body=f"trap 'touch released' TERM; touch ready; {HOLD}", allowed=True)
    app.write(f"@reboot noexcuses {job} && sleep 1 && echo rest && sleep 1000")
    app.start()
    until((job.dir / "ready").exists)
    assert app.stop() == 0 and app.output() == ["rest"]
