"""-l, -p, -k and -x."""

import json
import os
import re
import signal
import time

import pytest

from helpers.sandbox import HOLD, NX, alive, kill, lines, until

STUBBORN = """(trap '' TERM; exec sleep 600) & echo $! >>pids
(setsid sleep 600 & echo $! >>pids)
setsid sleep 600 & echo $! >>pids
wait"""


def test_the_list_is_sorted_and_quoted(box, host):
    (other := box.dir / "other.conf").touch()
    last = host.fail("-d", "5m", "test", "two words", "=", "it's")
    first = host.fail("-C", other, "false", "a\nb\x1b", b"\xff", "")
    assert host.nx("-l").out.splitlines() == [
        rf"pid {first}: noexcuses -C {other} false $'a\nb\x1b' $'\xff' ''",
        rf"pid {last}: noexcuses -d 5m test 'two words' = 'it'\''s'",
    ]
    assert host.nx("-C", other, "-d", "300", "-l").out.splitlines() == [
        rf"pid {first}: noexcuses -d 1h false $'a\nb\x1b' $'\xff' ''",
        rf"pid {last}: noexcuses -C /etc/noexcuses.conf test 'two words' = 'it'\''s'",
    ]


@pytest.mark.slow
def test_a_healthy_first_attempt_is_not_outstanding(box, host):
    job = box.job(body=HOLD, allowed=True)
    wrapper = host.start(NX, job)
    job.started()
    assert host.nx("-l").out == host.nx("-p").out == ""
    for flag in ("-k", "-x"):
        assert host.nx(flag, "ALL").err == "noexcuses: no outstanding jobs\n"
    assert "first attempt" in host.nx("-x", wrapper.pid).err
    header, row = host.nx("-l", "-v").out.splitlines()
    assert (
        " ".join(header.split())
        == "ID PID USER STATE AGE ATTEMPTS LAST RESULT NEXT ATTEMPT COMMAND"
    )
    assert re.fullmatch(rf"\w{{6}} +{wrapper.pid} +root +running +\d+s +1 +- +- +{job}", row)
    job.release()
    assert wrapper.wait(30) == 0


@pytest.mark.slow
def test_a_run_is_listed_when_its_wrapper_dies_and_x_waits_for_the_orphan(box, host):
    job = box.job(body=HOLD)
    wrapper = host.start(NX, job)
    job.started()
    kill(wrapper.pid)
    assert host.nx("-l").out == f"pid {wrapper.pid}: noexcuses {job}\n"
    host.nx("-x", wrapper.pid)
    host.nx("-x", "all")
    assert len(job.starts) == 1
    job.release()
    job.started(2)
    assert not job.overlaps


@pytest.mark.slow
def test_p_runs_ps_once_on_the_live_daemons(box, host, job):
    pids = [host.fail(job, n) for n in range(3)]
    kill(pids[0])  # it stays a zombie, since nobody reaps it
    header, *rows = host.nx("-p").out.splitlines()
    assert "PID" in header and [int(row.split()[1]) for row in rows] == pids[1:]
    assert host.nx("-C", box.script("conf", "psfull = echo"), "-p").out == f"{pids[1]},{pids[2]}\n"
    host.crash()
    assert [line.split() for line in host.nx("-p").out.splitlines()] == [header.split()]


@pytest.mark.slow
def test_p_shows_the_job_also_after_a_restart(host, job):
    first = host.fail(job, "two words")
    assert host.nx("-p").out.endswith(f" noexcuses {job} 'two words'\n")
    kill(first)
    assert host.nx("-v", "-x", "all").out == f"Executing: {job} 'two words'\n"
    assert host.nx("-p").out.endswith(f" noexcuses {job} 'two words'\n")


@pytest.mark.slow
@pytest.mark.parametrize("state", ["waiting", "dead", "paused"])
@pytest.mark.parametrize("name", ["pid", "padded pid", "id", "all"])
@pytest.mark.crossed
def test_cancel(host, job, state, name):
    pid = host.fail(job)
    target = {"pid": pid, "padded pid": f"{pid:020}", "id": host.jobs()[0]["id"]}.get(name, "All")
    if state != "waiting":
        os.kill(pid, signal.SIGKILL if state == "dead" else signal.SIGSTOP)
    assert host.nx("-v", "-c" if name == "id" else "-k", target).out == f"Cancelling: {pid}\n"
    assert not host.states() and host.events() == ["failed", "cancelled"]
    host.quiet()


@pytest.mark.slow
@pytest.mark.parametrize("attempt", ["first", "retry", "orphaned retry"])
def test_cancel_ends_all_descendants(box, host, attempt):
    script = STUBBORN if "orphan" not in attempt else STUBBORN.replace("(setsid", "(")
    job = box.job(body=f"test $NOEXCUSES_ATTEMPT = {1 + ('retry' in attempt)} || exit 1\n{script}")
    wrapper = host.start(NX, "-d0", job)
    until(lambda: len(lines(job.dir / "pids")) == 3)
    owner = host.jobs()[0]["pid"]
    if "orphan" in attempt:
        kill(owner)
    host.nx("-k", owner)
    assert not any(alive(int(pid)) for pid in lines(job.dir / "pids"))
    assert not host.states() and host.events()[-1] == "cancelled"
    assert wrapper.wait(30) == (1 if attempt == "first" else 75)


def test_cancel_spares_the_daemon_of_a_run_that_the_job_started(box, host, job):
    outer = box.job("outer", f"noexcuses {job}; touch ready; {HOLD}")
    wrapper = host.start(NX, outer)
    until((outer.dir / "ready").exists)
    host.nx("-k", wrapper.pid)
    assert [(j["command"], j["state"]) for j in host.jobs()] == [([job.path], "waiting")]


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["-k", "-x", "--output"])
@pytest.mark.parametrize("target", ["1", "0", "-1", "9" * 50, "nosuch"])
@pytest.mark.crossed
def test_an_unknown_pid_is_an_error(host, job, flag, target):
    pid = host.fail(job)
    assert target in host.nx(flag, target, status=1).err
    assert alive(pid) and host.events() == ["failed"]


@pytest.mark.parametrize("flag", ["-k", "-x"])
def test_a_reused_pid_is_never_signalled(box, host, flag):
    job = box.job(body=HOLD, allowed=True)
    script = f"""
    noexcuses {job} & wrapper=$!
    until test -s {job.dir}/starts; do sleep 0.1; done
    attempt=$(cut -d' ' -f4 {job.dir}/starts)
    # Births are known to a clock tick. Only this test can make a pid come round within one.
    born() {{ cut -d' ' -f22 /proc/$1/stat; }}
    until test $(born self) -gt $(born $attempt); do :; done
    kill -9 $wrapper $attempt; wait
    while test -e /proc/$attempt; do sleep 0.1; done
    for pid in $wrapper $attempt; do
        echo $((pid - 1)) >/proc/sys/kernel/ns_last_pid
        setsid tail -f /etc/noexcuses.conf >/dev/null & test $! = $pid || exit 9
    done
    touch {job.dir}/released
    noexcuses -p | wc -l
    noexcuses {flag} $wrapper
    while test -n "$(noexcuses -l -v)"; do sleep 0.1; done
    ps -o comm= -o state= -p $wrapper,$attempt
    """
    result = host.run("unshare", "-pf", "--mount-proc", "sh", "-c", script)
    assert result.out.split() == ["1", "tail", "S", "tail", "S"]
    assert host.events() == ["cancelled" if flag == "-k" else "succeeded"]


def test_after_a_reboot_two_jobs_can_share_a_pid(box, host, job):
    for name in "ab":
        # With stderr on a pipe, a slow attempt would cost one more pid, for the relay.
        line = f"noexcuses {job} {name} 2>>errors; true"
        host.run("unshare", "-pf", "--mount-proc", "sh", "-c", line)
    first, second = host.jobs()
    assert first["pid"] == second["pid"]
    assert second["id"] in host.nx("-k", first["pid"], status=1).err
    host.nx("-k", first["id"])
    assert [listed["id"] for listed in host.jobs()] == [second["id"]]


def test_a_pid_of_an_earlier_boot_is_not_signalled(host, job):
    pid = host.fail(job)
    host.boot_id.write_text("another boot, in which the same pid began at the same tick")
    assert len(host.nx("-p").out.splitlines()) == 1
    assert alive(pid)


def test_a_daemon_is_still_known_after_the_clock_was_stepped(box, host, job):
    pid = host.fail(job)
    with open("/proc/stat") as real:
        stepped = re.sub(r"btime (\d+)", lambda m: f"btime {int(m[1]) + 3600}", real.read())
    (box.dir / "stat").write_text(stepped)
    job.allow()
    host.sh(f"mount --bind {box.dir}/stat /proc/stat && noexcuses -x {pid}")
    host.settle()
    assert len(job.successes) == 1


def test_many_x_at_once_start_one_daemon(box, host):
    job = box.job(body=f'test "$NOEXCUSES_ATTEMPT" = 1 || {{ {HOLD}; }}')
    kill(host.fail(job))
    job.allow()
    assert [p.wait(30) for p in [host.start(NX, "-x", "all") for _ in range(8)]] == [0] * 8
    job.release()
    host.settle()
    assert len(job.starts) == 2 and not job.overlaps


@pytest.mark.slow
def test_stagger_is_spent_in_the_background(box, host):
    host.configure(stagger="1h")
    job = box.job()
    pids = [host.fail(job, n) for n in range(3)]
    kill(pids[1])
    job.allow()
    host.nx("-x", "all")
    until(lambda: len(host.states()) == 2)
    assert [listed["state"] for listed in host.jobs()] == ["waiting"] * 2
    assert [line.split()[-1] for line in job.successes] == ["0"]


@pytest.mark.slow
def test_woken_daemons_go_stagger_apart(box, host):
    host.configure(stagger="1s")
    for name in "ab":
        host.fail(f"test $NOEXCUSES_ATTEMPT = 2 && date +%s.%N >{name}")
    asked = time.time()
    host.nx("-x", "all")
    host.settle()
    assert float((box.home() / "b").read_text()) >= asked + 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data.replace(b"args=", b"args=x", 1), "damaged"),
        (lambda data: data.replace(b"state 1", b"state 2", 1), "newer"),
    ],
)
def test_a_bad_state_file_is_reported_and_the_others_are_served(host, job, damage, cause):
    host.fail(job)
    host.reboot()
    bad = host.spool / "noexcuses.cron1.state.Broken"
    bad.write_bytes(data := damage(host.states()[0].read_bytes()))
    result = host.nx("-l", status=1)
    assert bad.name in result.err and cause in result.err and len(result.out.splitlines()) == 1
    job.allow()
    host.nx("-x", "all", status=1)
    until(lambda: host.states() == [bad])
    host.nx("-k", "all", status=1)
    assert len(job.successes) == 1 and bad.read_bytes() == data


def test_json_never_shows_the_environment(host, job):
    pid = host.fail("-d", "5m", job, "x", env={"TOKEN": "hunter2"})
    text = host.nx("-l", "--json").out
    (listed,) = json.loads(text)
    expected = {
        "pid": pid,
        "state": "waiting",
        "attempts": 1,
        "last_result": "exit 3",
        "delay": 300,
    }
    assert listed.items() >= expected.items() and listed["command"] == [job.path, "x"]
    assert "hunter2" not in text
    manual = host.nx("-m").out.split("\nJSON\n")[1]
    assert all(name in manual for name in listed)
