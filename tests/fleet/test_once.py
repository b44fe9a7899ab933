"""--once: hosts that share a real Redis, and in the main scenarios a real Consul."""

import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from helpers import fleets, stores
from helpers.fleets import HOLD_FIRST, LEASE, where
from helpers.sandbox import (
    HOLD,
    IS_WHOLE,
    NX,
    SEED,
    alive,
    kill,
    lines,
    minute_ago,
    schedule,
    stamp,
    until,
)


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0.01, 2 * LEASE])
@pytest.mark.sampled
def test_eight_hosts_race(box, fleet, seconds):
    job = box.job(body=f"sleep {seconds}", allowed=True)
    *racers, late = fleet.add(8)
    wrappers = [fleet.start(host, job, at=40 * (host.name == "h3")) for host in racers]
    assert [wrapper.communicate() for wrapper in wrappers] == [("", "")] * 7
    assert {wrapper.returncode for wrapper in wrappers} <= {0, 75}
    fleet.settle()
    assert fleet.run(late, job, at=50, status=0) == ""
    assert len(job.successes) == 1 and not job.overlaps
    events = [host.events()[-1] for host in fleet.hosts]
    assert sorted(events) == ["elsewhere"] * 7 + ["succeeded"]
    ((key, record),) = fleet.records().items()
    assert key.startswith(f"{fleet.prefix}root/") and job.path not in key + record
    assert key.endswith(time.strftime("/%Y-%m-%dT%H:%MZ", time.gmtime(fleet.minute)))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "frozen", "closed", "black hole"])
@pytest.mark.sampled
def test_a_lost_holders_job_is_dead_before_another_starts(box, fleet, how):
    job = box.job(body=HOLD_FIRST, allowed=True)
    wrapper, first, _ = fleet.holder_and_standby(job)
    if how in ("killed", "frozen"):
        wrapper.send_signal(signal.SIGKILL if how == "killed" else signal.SIGSTOP)
    else:
        first.relay.mode = how
    until(lambda: job.successes)
    assert not job.overlaps and not alive(int((job.dir / "child").read_text()))
    wrapper.send_signal(signal.SIGCONT)
    first.relay.mode = "open"
    wrapper.wait(30)
    first.nx("-x", "all")
    fleet.settle()
    assert where(job) == ["h1"] and first.events()[-1] == "elsewhere"


@pytest.mark.slow
@fleets.either_store
def test_a_holder_that_dies_while_waiting_to_retry(box, fleet):
    job = box.job(body='test "$(uname -n)" = h1 || exit 1', allowed=True)
    first, second = fleet.add(2)
    fleet.run(first, "-d", "3s", job, status=75)
    first.crash()
    fleet.run(second, job, status=75)
    assert second.jobs()[0]["outstanding"]
    second.settle()
    assert [line.split()[::2][:2] for line in job.starts] == [["1", "h0"], ["2", "h1"]]


@pytest.mark.slow
@fleets.either_store
def test_a_job_that_fails_on_two_hosts_reaches_the_third(box, fleet):
    job = box.job(body='test "$(uname -n)" = h2 || exit 1', allowed=True)
    for host in fleet.add(3):
        fleet.start(host, job).wait(30)
    fleet.settle()
    assert where(job) == ["h2"] and not job.overlaps


def test_the_next_minute_is_never_suppressed_and_a_name_joins_different_commands(box, fleet):
    job = box.job(allowed=True)
    first, second = fleet.add(2)
    for host, at in ((first, 0), (second, 0), (second, 60), (first, 60)):
        fleet.run(host, "--once=report", job, host.name, at=at, status=0)
    assert where(job) == ["h0", "h1"]


@pytest.mark.slow
def test_the_store_is_down_at_the_start(box, fleet):
    job = box.job(allowed=True)
    for host, mode in zip(fleet.add(2), ("closed", "black hole"), strict=True):
        host.relay.mode = mode
        warning = fleet.run(host, job, status=75)
        assert warning.count("\n") == 1 and "the store" in warning
        assert "--once" in host.nx("-l").out
    assert not job.starts
    for host in fleet.hosts:
        host.relay.mode = "open"
    fleet.settle()
    assert len(job.successes) == 1


@pytest.mark.slow
def test_the_store_is_restarted_midway(box, fleet):
    job = box.job(body=HOLD_FIRST, allowed=True)
    fleet.holder_and_standby(job)
    kill(int((job.dir / "child").read_text()))
    fleet.server.stop()
    fleet.server.start()
    job.release()
    fleet.settle()
    assert len(job.successes) == 1 and not job.overlaps


@pytest.mark.slow
@pytest.mark.parametrize("reboot", [False, True])
def test_the_store_is_down_at_the_finish(box, fleet, reboot):
    job = box.job(body=HOLD_FIRST, allowed=True)
    wrapper, first, second = fleet.holder_and_standby(job)
    kill(int((job.dir / "child").read_text()))
    first.relay.mode = second.relay.mode = "closed"
    job.release()
    assert wrapper.wait(30) == 0 and "reported later" in wrapper.stderr.read()
    if reboot:
        first.reboot()
        first.nx("-x", "all")
    first.relay.mode = second.relay.mode = "open"
    fleet.settle()
    assert len(job.starts) == 1 and first.events() == ["succeeded"]


@pytest.mark.slow
def test_a_job_that_succeeds_during_the_last_failing_renewal_has_succeeded(box, fleet):
    # With a lease of 12 s, the last renewal hangs from 6 s to 8 s after the claim.
    (host,) = fleet.add(1)
    host.configure(lease=12)
    job = box.job(body="sleep 7", allowed=True)
    wrapper = fleet.start(host, job)
    job.started()
    host.relay.mode = "black hole"
    until(host.events)
    host.relay.mode = "open"
    wrapper.wait(30)
    host.settle()
    assert len(job.successes) == 1


@pytest.mark.slow
def test_a_standby_is_hidden_and_x_displaces_no_holder(box, fleet):
    job = box.job(body=HOLD_FIRST, allowed=True)
    wrapper, _, second = fleet.holder_and_standby(job)
    assert second.nx("-l").out == "" and "waiting (on h0)" in second.nx("-l", "-v").out
    second.nx("-x", second.jobs()[0]["id"])
    before = fleet.records()
    until(lambda: fleet.records() != before)
    assert len(job.starts) == 1
    second.nx("-k", second.jobs()[0]["id"])
    assert wrapper.wait(30) == 1
    fleet.settle()
    assert [host.events() for host in fleet.hosts] == [["cancelled"]] * 2 and not job.successes


def test_x_skips_the_delay_and_k_all_is_local(fleet, job):
    first, second = fleet.add(2)
    for host in fleet.hosts:
        fleet.run(host, "-d", "1h", job, status=75)
    first.nx("-k", "all")
    job.allow()
    second.nx("-x", "all")
    fleet.settle()
    assert where(job) == ["h1"]


@fleets.either_store
def test_a_lock_holds_across_the_fleet(box, fleet):
    job = box.job(body=HOLD, allowed=True)
    first, second, third = fleet.add(3)
    fleet.start(first, "--lock", "db", job, "a")
    job.started()
    fleet.start(second, "--lock", "db", job, "b")
    fleet.run(third, "--lock", "db", "--skip-if-busy", job, "c", status=0)
    until(lambda: len(fleet.records()) == 4)
    job.release()
    fleet.settle()
    assert [line[-1] for line in job.successes] == ["a", "b"] and not job.overlaps


@pytest.mark.slow
@fleets.either_store
@pytest.mark.sampled
def test_two_hosts_recover_a_run_that_all_missed(box, fleet):
    job = box.job(allowed=True)
    first, second, third = fleet.add(3)
    for host in fleet.hosts:
        rows = (
            f"{schedule(fleet.minute)} noexcuses --once {job} {name}" for name in ("done", "missed")
        )
        host.crontab(*rows, f"{schedule(fleet.minute)} noexcuses --once {job} $(date)")
    fleet.run(third, job, "done", status=0)
    result = first.nx("-M", "1h")
    assert result.out.endswith(" missed\n") and result.out.count("\n") == 1
    assert "--once=NAME" in result.err
    assert [p.wait(30) for p in [host.start(NX, "-R", "1h") for host in (first, second)]] == [0, 0]
    fleet.settle()
    assert [line.split()[-1] for line in job.successes] == ["done", "missed"]
    assert [host.missed() for host in fleet.hosts] == [[]] * 3


@pytest.mark.slow
def test_an_old_run_without_a_record_starts_only_when_named(box, fleet):
    job, old = box.job(allowed=True), minute_ago(8 * 1440)
    (host,) = fleet.add(1)
    host.relay.mode = "closed"
    fleet.run(host, job, "saved", at=old - fleet.minute, status=75)
    host.reboot()
    host.relay.mode = "open"
    host.crontab(f"{schedule(old)} noexcuses --once {job} missed")
    result = host.nx("-M", "9d")
    assert result.out == "" and f"{stamp(old)} is unknown" in result.err
    for args in (("-R", "9d"), ("-x", "all")) * 2:
        host.nx(*args)
        host.quiet()
    held = host.jobs()
    assert len(held) == 2 and all("unknown" in j["last_result"] for j in held) and not job.starts
    for listed in held:
        host.nx("-x", listed["id"])
    host.settle()
    assert sorted(line.split()[-1] for line in job.successes) == ["missed", "saved"]


@pytest.mark.slow
@fleets.either_store
def test_finished_records_last_seven_days(box, fleet):
    (host,) = fleet.add(1)
    for days in (8, 6, 0):
        fleet.run(host, "true", at=-days * 86400, status=0)
    if isinstance(fleet.server, stores.Redis):
        assert [round(fleet.server.client.ttl(key) / 86400) for key in fleet.records()] == [7] * 3
    else:
        assert len(fleet.records()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["password", "certificate", "setting", "garbled record"])
@fleets.either_store
def test_a_fault_is_named_without_the_secret_and_the_run_waits_for_the_remedy(box, fleet, fault):
    job, server, env = box.job(allowed=True), fleet.server, {}
    (host,) = fleet.add(1)
    fleet.minute = minute_ago(-1)  # the certificate was made a moment ago
    key = fleet.key("x")
    if fault == "password":
        host.configure(fleet=server.url(secret="wrong/s3cret"))
    elif fault == "certificate":
        url, env = server.tls(trusted=False)
        host.configure(fleet=url)
    elif fault == "setting":
        host.configure(fleet="")
    else:
        server.put(key, f"touch {box.dir}/owned")
    warning = fleet.run(host, "--once=x", job, env=env, status=75)
    cause = {"password": ("password", "ACL"), "setting": ("`fleet` setting",)}.get(
        fault, [fault[:7]]
    )
    assert any(word in warning for word in cause), warning
    shown = warning + host.nx("-l", "-v").out + host.nx("-p").out + "".join(lines(host.log_path()))
    assert "s3cret" not in shown and not job.starts and len(host.states()) == 1
    host.configure(fleet=server.url())
    server.put(key, "noexcuses 1 state=waiting")
    host.settle()
    assert len(job.successes) == 1


@fleets.either_store
def test_tls(box, fleet):
    (host,) = fleet.add(1)
    url, env = fleet.server.tls(trusted=True)
    host.configure(fleet=url, lease=60)
    assert host.nx("--once", "echo", "ran", env=env).out == "ran\n"


@fleets.either_store
def test_a_missing_extra_is_named(box, fleet):
    (host,) = fleet.add(1)
    package = __import__(fleet.server.scheme).__path__[0]
    hide = f"mount -t tmpfs none {package} && echo 'raise ImportError' >{package}/__init__.py"
    warning = host.sh(f"{hide} && noexcuses true && noexcuses --once true", status=75).err
    assert f"[{fleet.server.scheme}] extra" in warning and len(host.states()) == 1


@fleets.either_store
def test_check_reaches_the_store_and_fails_for_a_redis_that_can_forget(fleet):
    (host,) = fleet.add(1)
    host.crontab("@daily noexcuses --once true")
    assert host.nx("-q", "--check").err == ""
    if isinstance(fleet.server, stores.Redis):
        fleet.server.client.config_set("appendfsync", "everysec")
        problem = host.nx("--check", status=1).err
        fleet.server.client.config_set("appendfsync", "always")
        assert "appendfsync always" in problem
    host.relay.mode = "closed"
    assert "the store" in host.nx("--check", status=1).err


def until_saved(host, wrapper, argument):
    """Wait until a wrapper has saved its run, or is done."""

    def is_saved():
        with suppress(FileNotFoundError):
            return any(b" args=%d " % argument in path.read_bytes() for path in host.states())
        return False

    until(lambda: wrapper.poll() is not None or is_saved())


@pytest.mark.slow
@pytest.mark.heavy
def test_many_hosts_and_runs_with_kills_and_cuts(box, fleet):
    rng, copies = random.Random(SEED), int(os.environ.get("TEST_FLEET_COPIES", "3"))
    host_count, runs = (20, 50) if IS_WHOLE else (6, 10)
    record, hosts = box.folder("record"), fleet.add(host_count)
    job = box.script(
        "job",
        f"cd {record}; exec 9>$1.lock; flock -n 9 || echo $1 >>overlaps; sleep 1; echo $1 >>done",
    )
    for number in range(runs):
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        chosen = rng.sample(hosts, copies)
        wrappers = [fleet.start(host, job, number, **quiet) for host in chosen]
        for host, wrapper in zip(chosen, wrappers, strict=True):
            until_saved(host, wrapper, number)
        victim, fault = rng.choice(chosen), rng.choice(["kill", "closed", "black hole", "none"])
        if fault == "kill":
            victim.reboot()
            victim.nx("-x", "all")
        for host in hosts if rng.random() < 0.3 else ():
            host.relay.mode = "open"
        victim.relay.mode = fault if fault in ("closed", "black hole") else victim.relay.mode
    for host in hosts:
        host.relay.mode = "open"
    until(lambda: not any(host.states() for host in hosts), "all runs to end", timeout=300)
    assert set(map(int, lines(record / "done"))) == set(range(runs))
    assert not lines(record / "overlaps")
