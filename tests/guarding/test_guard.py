"""The first attempt, the daemon, and retries that are the same run again."""

import fcntl
import json
import os
import re
import resource
import signal
import socket
import sys
import time

import psutil
import pytest

from helpers.sandbox import (
    HOLD,
    NX,
    alive,
    fake_clock,
    iso,
    kill,
    lines,
    minute_ago,
    reserve_port,
    schedule,
    until,
)

PROBE = r"""{ tr '\0' '\n' </proc/$$/environ | grep -v ^NOEXCUSES_ | sort; pwd -P; umask; nice
grep -E '^Sig(Ign|Blk)' /proc/$$/status; ls /proc/$$/fd; grep -E 'core|open' /proc/$$/limits
printf '[%s]' "$@"; } | cat >"$1.$NOEXCUSES_ATTEMPT"; test "$NOEXCUSES_ATTEMPT" != 1"""


def unusual_process():
    os.umask(0o027)
    os.nice(3)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, 400))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 4096))


def test_a_success_leaves_only_a_log_line(host):
    result = host.nx("echo", "two words", "")
    assert (result.out, result.err) == ("two words \n", "")
    assert host.spooled() == [host.log_path()]
    assert host.log_path().stat().st_mode & 0o777 == 0o600
    when = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert re.fullmatch(
        rf"{when} host=cron1 user=root config=/etc/noexcuses.conf delay=1h"
        rf" cmd=<<echo>> <<two words>> <<>> rc=0 logtime={when} # id=\w{{6}} .*event=succeeded\n",
        host.log_path().read_text(),
    )


def test_the_first_attempt_and_a_retry_get_what_the_bare_job_gets(box, host, retry):
    probe, out, folder = box.script("probe", PROBE), box.dir / "seen", box.folder("a folder")
    args = [probe, out, "", "a\nb", b"\xff\\x41", " ", "-d"]
    env = {"EMPTY": "", "LINES_OF": "x\ny=z", "BYTES": "\udcfe", "TZ": "Asia/Tokyo"}
    options = {"env": env, "cwd": folder, "before": unusual_process}
    host.run(*args, **options)
    host.nx(*args, status=75, **options)
    retry(env={"ADMIN_SECRET": "x"}, before=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    bare, first, second = ((box.dir / f"seen.{n}").read_bytes() for n in ("", 1, 2))
    # The shell's own descriptors come and go while it builds the pipeline.
    bare, first, second = (re.sub(rb"(?m)^([3-9]|1\d)\n", b"", x) for x in (bare, first, second))
    assert b"LC_CTYPE" not in bare and b"0027" in bare
    assert first == bare
    assert second == bare


def test_descriptors_reach_the_first_attempt_and_no_others_do(host):
    assert host.sh("noexcuses sh -c 'echo x >&7' 7>&1").out == "x\n"
    listing = "ls /proc/self/fd"
    assert host.sh(f"noexcuses {listing}").out == host.sh(listing).out


def test_a_retry_has_just_its_three_descriptors(box, host, retry):
    host.sh("noexcuses 'test $NOEXCUSES_ATTEMPT = 2 && exec ls /proc/self/fd' >>fds", status=75)
    retry()
    assert lines(box.home() / "fds") == ["0", "1", "2", "3"]  # 3 is the folder that ls reads


def test_closed_descriptors_stay_closed_and_harm_no_file(box, host, job, retry):
    host.sh("noexcuses sh -c 'test ! -e /proc/$$/fd/1 -a ! -e /proc/$$/fd/0' <&- >&-")
    host.sh(f"noexcuses -v sh -c 'echo noise; echo more >&2; {job}' <&- >&- 2>&-", status=75)
    job.allow()
    retry()
    assert host.events() == ["succeeded", "failed", "succeeded"]


def test_a_blocked_signal_stays_blocked_for_the_job_only(host):
    def block():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGUSR2])

    command = ("grep", "SigBlk", "/proc/self/status")
    assert host.nx(*command, before=block).out == host.run(*command, before=block).out


def test_a_caller_that_ignores_sigchld_still_sees_the_failure(host):
    def ignore():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    command = ("grep", "SigIgn", "/proc/self/status")
    assert host.nx(*command, before=ignore).out == host.run(*command, before=ignore).out
    host.nx("false", status=75, before=ignore)
    assert " rc=256 " in lines(host.log_path())[-1]


def test_a_script_without_a_first_line_runs_and_a_foreign_binary_does_not(box, host):
    (box.bin / "bare").write_text('echo "bare $1"\n')
    (box.bin / "alien").write_bytes(b"\x7fELF\0\0\0\ntouch ran\n")
    for name in ("bare", "alien"):
        (box.bin / name).chmod(0o755)
    assert host.nx("bare", "x").out == "bare x\n"
    assert "Exec format error" in host.nx("alien", status=75).err


def test_a_lone_argument_goes_to_the_shell_unless_it_names_a_program(box, host):
    assert host.nx("echo a | tr a b").out == "b\n"
    assert host.nx(box.script("my job; exit 1", "echo named")).out == "named\n"
    assert "command not found" in host.nx("echo a", "b", status=75).err


def test_a_jobs_pythonpath_does_not_reach_our_imports(box, host, job, retry):
    folder = box.folder("lib")
    for name in ("daemon", "psutil", "signal", "select", "socket", "ctypes"):
        (folder / f"{name}.py").write_text("raise SystemExit('shadowed')")
    env = {"PYTHONPATH": str(folder)}
    host.fail(job, env=env)
    job.allow()
    retry(env=env)
    assert len(job.successes) == 1


def test_the_job_learns_its_minute_and_attempt(host, job, retry):
    before = int(time.time()) // 60 * 60
    host.fail(job, env={"NOEXCUSES_SCHEDULED": iso(0), "NOEXCUSES_ATTEMPT": "7"})
    job.allow()
    retry()
    (one, first, *_), (two, second, *_) = map(str.split, job.starts)
    assert (one, two) == ("1", "2")
    assert first == second and first in (iso(before), iso(before + 60))


def test_a_guarded_job_that_calls_noexcuses_starts_a_run_of_its_own(host, job):
    host.nx("sh", "-c", f"noexcuses {job}; test $? = 75")
    assert [listed["command"] for listed in host.jobs()] == [[job.path]]
    assert host.events() == ["failed", "succeeded"]


def test_it_retries_until_the_job_succeeds(box, host):
    job = box.job(body='test "$NOEXCUSES_ATTEMPT" -lt 4 || touch allowed')
    result = host.nx("-d", "0", job, status=75)
    host.settle()
    assert (result.out, result.err) == ("", "")
    assert host.events() == ["failed"] * 3 + ["succeeded"]
    assert re.findall(r" rc=(\d+) .* attempt=(\d)", host.log_path().read_text()) == [
        *(("768", str(n)) for n in (1, 2, 3)),
        ("0", "4"),
    ]


@pytest.mark.slow
def test_the_delay_counts_from_the_start_but_mindelay_from_the_end(box, host):
    times = box.dir / "times"
    job = f"date +%s.%N >>{times}; sleep 1; test $NOEXCUSES_ATTEMPT = 2"
    host.configure(mindelay="2s")
    host.nx("-d", "1s", job, status=75)
    host.settle()
    first, second = map(float, lines(times))
    assert second - first >= 3
    host.fail("-d", "1h", "sleep 2; false")
    due = time.strptime(host.jobs()[0]["next_attempt"][:19], "%Y-%m-%dT%H:%M:%S")
    assert __import__("calendar").timegm(due) <= time.time() + 3598


def test_death_by_a_signal_is_a_failure(host):
    host.fail("kill -9 $$")
    assert " rc=9 " in host.log_path().read_text()
    assert host.jobs()[0]["last_result"] == "signal 9"


def test_a_missing_command_is_reported_and_runs_once_it_is_there(box, host, retry):
    assert host.nx("late", status=75).err == "noexcuses: cannot run late: command not found\n"
    assert " rc=-1 " in host.log_path().read_text()
    job = box.job("late", allowed=True)
    retry()
    assert len(job.successes) == 1


def test_a_retry_never_runs_in_another_folder(box, host, job):
    folder = box.folder("work")
    host.fail(job, cwd=folder)
    folder.rmdir()
    job.allow()
    host.nx("-x", "all")
    until(lambda: host.events() == ["failed", "failed"])
    assert len(job.starts) == 1 and str(folder) in host.jobs()[0]["last_result"]
    folder.mkdir()
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1


def test_the_daemon_keeps_nothing_of_the_callers(box, host, job):
    lock = box.dir / "lock"
    result = host.sh(f'x=$(flock {lock} noexcuses {job} 2>&1); echo "$? $x"', input="")
    assert result.out == "75 \n"
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    daemon = psutil.Process(host.jobs()[0]["pid"])
    assert [os.readlink(f"/proc/{daemon.pid}/fd/{fd}") for fd in range(3)] == ["/dev/null"] * 3
    assert daemon.cwd() == "/" and os.getsid(daemon.pid) != os.getsid(0)


@pytest.mark.needs("strace")
def test_detaching_and_helpers_do_not_try_every_possible_descriptor(box, host):
    job = "test $NOEXCUSES_ATTEMPT = 2"
    tracer = "strace -f -o trace -e trace=close -e status=failed"
    host.sh(f"{tracer} noexcuses -d0 --notify true '{job}'", status=75)
    assert host.events() == ["failed", "succeeded"]
    assert sum("EBADF" in line for line in lines(box.home() / "trace")) < 100


@pytest.mark.slow
def test_a_waiting_daemon_never_wakes(host, job):
    daemon = psutil.Process(host.fail(job))
    until(lambda: "poll" in open(f"/proc/{daemon.pid}/wchan").read())  # noqa: SIM115
    before = daemon.num_ctx_switches()
    host.nx("sleep", "1")
    assert daemon.num_ctx_switches() == before


def test_it_detaches_when_stdin_is_a_socket(host, job):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert alive(host.fail(job, stdin=theirs))


def test_it_detaches_when_its_parent_is_pid_1(host, job):
    script = f"noexcuses {job}; echo $?; noexcuses -l -v --json"
    status, listing = host.run("unshare", "-pf", "--mount-proc", "sh", "-c", script).out.split(
        "\n", 1
    )
    assert status == "75" and json.loads(listing)[0]["state"] == "waiting"


def test_a_terminal_or_v_gets_one_line(host, job):
    message = rf"noexcuses: {job} failed \(exit 3\); pid (\d+) tries again at [-\d]+ [:\d]+\r?\n"
    pid = re.fullmatch(message, host.nx("-v", job, status=75).err)[1]
    assert host.nx("-l").out == f"pid {pid}: noexcuses {job}\n"
    screen, terminal = os.openpty()
    host.nx(job, stderr=terminal, status=75)
    assert re.fullmatch(message, os.read(screen, 999).decode())


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_a_step_of_the_wall_clock_does_not_move_the_wait(box, host, job):
    clock = box.dir / "clock"
    clock.write_text("+0")
    env = fake_clock("") | {"FAKETIME_TIMESTAMP_FILE": str(clock), "FAKETIME_NO_CACHE": "1"}
    del env["FAKETIME"]
    host.nx("-d", "2s", job, env=env, status=75)
    clock.write_text("-30d")
    job.allow()
    host.settle()
    assert len(job.successes) == 1
    assert lines(host.log_path())[-1].split(" logtime=")[1] < lines(host.log_path())[0][:19]


def test_ctrl_c_cancels_the_run(box, host):
    job = box.job(body=HOLD)
    screen, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    wrapper = host.start("setsid", "--ctty", NX, job, **streams)
    job.started()
    os.write(screen, b"\x03")
    assert wrapper.wait(30) == -signal.SIGINT
    host.settle()
    assert host.events() == ["cancelled"]


def test_the_first_attempt_can_read_the_terminal(host):
    screen, terminal = os.openpty()
    os.write(screen, b"typed\n")
    assert (
        host.run("setsid", "--ctty", NX, "head", "-1", "/dev/tty", stdin=terminal).out == "typed\n"
    )


@pytest.mark.parametrize(("code", "events"), [(1, ["failed"]), (0, ["succeeded"])])
def test_sigterm_is_passed_on_and_keeps_the_run_unless_it_succeeds(box, host, code, events):
    job = box.job(body=f"trap 'exit {code}' TERM; touch ready; {HOLD}")
    host.put_off_sweep()
    wrapper = host.start(NX, job)
    until((job.dir / "ready").exists)
    wrapper.terminate()
    assert wrapper.wait(30) == -signal.SIGTERM * code
    assert host.events() == events and not host.processes()
    assert [listed["state"] for listed in host.jobs()] == ["stopped"] * code


def test_sigterm_stops_a_daemon_and_sighup_wakes_it(host, job):
    daemon = host.fail(job)
    os.kill(daemon, signal.SIGHUP)
    until(lambda: host.events() == ["failed", "failed"])
    kill(daemon, signal.SIGTERM)
    assert host.nx("-l").out == f"pid {daemon}: noexcuses {job}\n"


def test_with_no_spool_and_no_configuration_it_works_silently_in_var_tmp(host, job, retry):
    host.spool.rmdir()
    host.conf.write_text("")
    assert host.nx(job, status=75).err == ""
    assert host.states()[0].parent == host.tmp
    job.allow()
    retry()
    assert len(job.successes) == 1


def test_without_proc_it_says_so_and_the_run_can_be_recovered(host, job):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}")
    for args in (job, "-R 1h"):
        problem = host.sh(f"mount -t tmpfs none /proc; noexcuses {args}", status=1).err
        assert problem.startswith("noexcuses: /proc is not mounted")
    assert len(host.missed()) == 1


def test_a_missing_spool_is_reported_and_loses_nothing(host, job, retry):
    host.configure(spool="/var/gone")
    warning = host.nx(job, status=75).err
    assert "/var/gone: No such file" in warning and "using /var/tmp" in warning
    job.allow()
    retry()
    assert len(job.successes) == 1


def test_a_job_without_path_gets_the_setting_when_restarted(box, host):
    host.configure(supath="/sbin:/bin")
    job = "test $NOEXCUSES_ATTEMPT = 2 && /usr/bin/printenv PATH"
    host.sh(f"env -i {NX} '{job}' >>path", status=75)
    host.reboot()
    host.nx("-x", "all")
    host.settle()
    assert lines(box.home() / "path") == ["/sbin:/bin"]


@pytest.mark.needs("root", "cron", "faketime", "curl")
def test_real_cron_downloads_after_the_daemon_was_killed(box, host):
    port, due, site = reserve_port(), minute_ago(2), box.folder("site")
    (site / "db").write_bytes(download := os.urandom(300_000))
    host.crontab(f"{schedule(due)} noexcuses curl -sf http://127.0.0.1:{port}/db > db", user="dba")
    cron = host.cron(due)
    (listed,) = until(lambda: [job for job in host.jobs() if job["next_attempt"]])
    until(lambda: not psutil.Process(cron.pid).children())
    kill(cron.pid)
    kill(host.jobs()[0]["pid"])
    serve = ("-u", "-m", "http.server", "--bind", "127.0.0.1", port)
    server = box.host("web").start(sys.executable, *serve, cwd=site)
    server.stdout.readline()
    host.nx("-x", "all")
    host.settle()
    assert listed["user"] == "dba" and (box.home("dba") / "db").read_bytes() == download
    assert host.events("dba") == ["failed", "succeeded"]
    assert host.nx("-l").out == "" and box.mails() == []
