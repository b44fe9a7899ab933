"""Races for a turn: in the queue for a lock, and for a fleet's lease."""

import psutil
import pytest

from helpers.fleets import where
from helpers.sandbox import DEADLINE, HOLD, alive, kill, lines, until
from helpers.stopping import LOG, STATE, TICKET, Stopped

pytestmark = pytest.mark.needs("strace")


LOCK = ("--lock", "db")
SLEEPS = "clock_nanosleep,pselect6,ppoll,?select,?poll"
HELPERS_END = r"wait4\(\d+,.* = [1-9]"
HOLD_ON_H0 = f'test "$(uname -n)" != h0 || {HOLD}'


# The queue for a lock


def test_a_new_ticket_that_is_reaped_as_dead_is_replaced(box, host):
    job = box.job(body=HOLD, allowed=True)
    newcomer = Stopped(host, "flock", *LOCK, job, before=True)
    newcomer.run_to(TICKET)
    (ticket,) = host.spool.rglob("*.lock.*")
    host.nx(*LOCK, "true")
    assert not ticket.exists()
    newcomer.resume()
    job.started()
    host.nx(*LOCK, "--skip-if-busy", "true")
    assert host.events() == ["succeeded", "skipped"]


def test_nobody_overtakes_a_waiter_that_is_choosing_its_number(box, host):
    job = box.job(allowed=True)
    chooser = Stopped(host, "pwrite64", *LOCK, job, "chooser", before=True)
    chooser.run_to(TICKET)
    host.nx(*LOCK, "--skip-if-busy", job, "latecomer")
    assert not job.starts
    assert chooser.resume().wait(DEADLINE) == 0
    assert host.events() == ["skipped", "succeeded"]


def test_a_newcomer_that_is_choosing_its_number_does_not_make_the_first_skip(box, host):
    job = box.job(allowed=True)
    first = Stopped(host, f"pwrite64,{SLEEPS}", *LOCK, "--skip-if-busy", job, "first")
    first.run_to(TICKET)
    newcomer = Stopped(host, "pwrite64", *LOCK, job, "newcomer", before=True)
    newcomer.run_to(TICKET)
    first.run_to("sleep|select|poll")
    newcomer.resume()
    until(lambda: all(ticket.read_text() for ticket in host.spool.rglob("*.lock.*")))
    first.resume()
    host.settle()
    assert [line.split()[-1] for line in job.successes] == ["first", "newcomer"]


# Leases


def holder(fleet, host, calls, job, **options):
    return Stopped(host, calls, "--once", job, env=fleet.clock(), **options)


def let_it_look(host, times):
    """Wait until a host has looked at the record so many times more. A standby takes 0.5 s each."""
    enough = host.relay.connections + times
    until(lambda: host.relay.connections >= enough, "looks at the record")


@pytest.mark.slow
def test_a_claim_whose_answer_comes_after_the_lease_starts_nothing(box, fleet):
    job = box.job(allowed=True)
    first, second = fleet.add(2)
    wrapper = holder(fleet, first, "wait4", job)
    wrapper.run_to(HELPERS_END, when=fleet.records)
    fleet.run(second, job, status=75)
    second.settle()
    assert wrapper.resume().wait(DEADLINE) == 0
    fleet.settle()
    assert len(job.starts) == 1 and where(job) == ["h1"] and first.events() == ["elsewhere"]


@pytest.mark.slow
def test_a_renewal_whose_answer_is_slow_counts_from_the_question(box, fleet):
    job = box.job(body=f"trap '' TERM; {HOLD_ON_H0}", allowed=True)
    first, second = fleet.add(2, lease=6)
    wrapper = holder(fleet, first, "wait4", job)
    wrapper.run_to(HELPERS_END, when=lambda: job.starts)
    first.relay.mode = "closed"
    fleet.start(second, job)
    let_it_look(second, 7)
    wrapper.resume()
    until(lambda: job.successes)
    assert where(job) == ["h1"] and not job.overlaps


@pytest.mark.slow
def test_a_holder_that_cannot_renew_ends_its_job_before_the_watchdog_must(box, fleet):
    job = box.job(body=f"trap 'echo TERM >told; exit 1' TERM; touch ready; {HOLD}")
    (host,) = fleet.add(1, lease=6)
    fleet.start(host, job)
    until((job.dir / "ready").exists)
    host.relay.mode = "closed"
    until(host.events)
    assert "lease" in lines(host.log_path())[0] and lines(job.dir / "told") == ["TERM"]


@pytest.mark.slow
def test_a_success_during_a_renewal_that_loses_the_lease_counts(box, fleet):
    job = box.job(body=HOLD, allowed=True)
    (host,) = fleet.add(1, lease=6)
    wrapper = holder(fleet, host, "wait4", job)
    wrapper.run_to(HELPERS_END, when=lambda: job.starts)
    job.release()
    # The watchdog is the last to go, when the lease has run out.
    until(lambda: not any(alive(child.pid) for child in wrapper.children()))
    host.relay.mode = "closed"
    wrapper.resume()
    assert until(host.events) == ["succeeded"]


@pytest.mark.slow
def test_no_renewal_comes_between_a_success_and_the_record_of_it(box, fleet):
    job = box.job(body=HOLD, allowed=True)
    first, second = fleet.add(2, lease=6)
    wrapper = holder(fleet, first, "wait4,pwrite64,ppoll,?poll", job, before=True)
    # It has just woken, and has yet to look for children that have ended.
    wrapper.run_to(r"wait4\(-1", when=lambda: job.starts and "poll" in wrapper.previous_call)
    job.release()
    until(lambda: not alive(job.started()))
    fleet.start(second, job)
    let_it_look(second, 4)  # now a renewal is due
    questions = first.relay.connections
    wrapper.run_to(STATE)
    assert first.relay.connections == questions


@pytest.mark.slow
def test_a_success_that_could_not_be_reported_never_invites_another_host(box, fleet):
    job = box.job(allowed=True)
    (host,) = fleet.add(1, lease=12)
    with fleet.server.client.monitor() as monitor:
        wrapper = holder(fleet, host, "fsync,fdatasync", job)
        wrapper.run_to(STATE, when=lambda: job.successes)
        host.relay.mode = "closed"
        wrapper.run_to(LOG)
        host.relay.mode = "open"
        assert "reported later" in wrapper.resume().communicate(timeout=DEADLINE)[1]
        host.settle()
        (record,) = fleet.records().values()
        assert "state=done" in record
        while "state=done" not in (command := monitor.next_command()["command"]):
            assert "state=waiting" not in command


@pytest.mark.slow
def test_an_attempt_does_not_start_before_its_watchdog(box, fleet):
    job = box.job(allowed=True)
    (host,) = fleet.add(1, lease=60)
    wrapper = holder(fleet, host, "pwrite64,pipe2", job)
    wrapper.run_to(STATE, when=wrapper.children)
    wrapper.run_to("pipe2")
    kill(wrapper.pid)
    host.quiet()
    assert not job.starts


@pytest.mark.slow
def test_the_watchdog_kills_a_descendant_that_lost_its_last_tie_to_the_job(box, fleet):
    parent = box.script("parent", "setsid sleep 600 & echo $$ $! >pids; wait")
    job = box.job(body=f"{parent} & sleep 600")
    (host,) = fleet.add(1, lease=6)
    wrapper = psutil.Process(fleet.start(host, job).pid)
    tie, descendant = map(int, until(lambda: lines(job.dir / "pids"))[0].split())
    let_it_look(host, 2)  # the watchdog looks around after each renewal
    wrapper.suspend()
    until(lambda: wrapper.status() == psutil.STATUS_STOPPED)
    at_rest = (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE)
    until(lambda: all(child.status() in at_rest for child in wrapper.children()))
    kill(tie)
    kill(wrapper.pid)
    until(lambda: not alive(descendant), "the descendant's end")


@pytest.mark.slow
def test_a_black_hole_is_given_up_though_the_client_would_wait(fleet, job):
    (host,) = fleet.add(1)
    host.configure(fleet=fleet.server.url(host.relay.port) + "?socket_timeout=3600")
    host.relay.mode = "black hole"
    assert "no answer" in host.nx("--once", job, status=75).err
    assert not job.starts


@pytest.mark.slow
def test_the_watchdog_kills_an_orphan_that_the_wrapper_has_adopted(box, fleet):
    job = box.job(body="(setsid sleep 600 & echo $! >new; mv new pid); sleep 600")
    (host,) = fleet.add(1, lease=6)
    wrapper = fleet.start(host, job)
    orphan = int(until(lambda: lines(job.dir / "pid"))[0])
    let_it_look(host, 3)
    kill(wrapper.pid)
    until(lambda: not alive(orphan), "the orphan's end")
