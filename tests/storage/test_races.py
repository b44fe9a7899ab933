"""Races on state files, logs and the mirror, each forced by a stop at one system call."""

import fcntl
import os
import re
from itertools import pairwise

import pytest

from helpers.pausing import LOCK, NAME, OPEN, STAT, UNLINK, WRITE, Stepped
from helpers.sandbox import HOLD, NX, lines, minute_ago, schedule, until

pytestmark = pytest.mark.needs("strace")

STATE = r"\.state\."
LOG = r"\.root\.log"


def stopped_run(host, *command):
    """Leave a failed run without an owner, and give its state file."""
    before = set(host.states())
    host.fail(*command)
    host.reboot()
    (state,) = set(host.states()) - before
    return state


def as_the_host_sees(host, path):
    return f"/var/{path.relative_to(host.var)}"


# Writing a state file


def progress(host):
    (listed,) = host.jobs()
    return listed["pid"], listed["attempts"], listed["last_result"]


def test_a_write_of_progress_that_is_torn_leaves_the_progress_before_it(host, job):
    state = stopped_run(host, "-d1s", job)
    versions = [state.read_bytes()]
    restart = Stepped(host, [WRITE], NX, "-x", "all", paths=[as_the_host_sees(host, state)])
    for _ in range(4):
        restart.run_to(STATE)
        versions.append(state.read_bytes())
    restart.lose_power()
    for old, new in pairwise(versions):
        changed = [at for at in range(len(old)) if old[at] != new[at]]
        cut = changed[-1]
        state.write_bytes(old)
        before = progress(host)
        state.write_bytes(new[:cut] + old[cut:])
        assert progress(host) == before


@pytest.mark.parametrize("fault", ["error=ENOSPC", "retval=100"])
def test_the_write_after_a_failed_one_spares_the_good_progress(host, job, fault):
    path = as_the_host_sees(host, stopped_run(host, job))
    restart = Stepped(host, [WRITE], NX, "-x", "all", fault=fault, paths=[path])
    writes = [restart.watch_for(r'", \d+, \d+') for _ in range(2)]
    restart.lose_power()
    offsets = {re.search(r'", \d+, (\d+)', write)[1] for write in writes}
    assert len(offsets) == 1


def test_a_state_file_is_whole_and_owned_as_soon_as_it_has_its_name(box, host):
    job = box.job(allowed=True)
    wrapper = Stepped(host, [OPEN, NAME], NX, job)
    wrapper.run_to(STATE)
    assert host.states()
    listing = host.nx("-l")
    assert (listing.out, listing.err) == ("", "")
    assert wrapper.finish() == ("", "")
    assert host.events() == ["succeeded"]


# Looking at a run, and taking it


def test_a_run_that_ends_while_it_is_listed_does_not_pass_for_dead(box, host):
    job = box.job(body=HOLD, allowed=True)
    wrapper = host.start(NX, job)
    job.started()
    lister = Stepped(host, [OPEN], NX, "-l")
    lister.run_to(STATE)
    job.release()
    wrapper.communicate()
    assert lister.finish() == ("", "")


def test_a_run_that_ends_between_the_open_and_the_lock_is_not_taken(host, job):
    stopped_run(host, job)
    late = Stepped(host, [OPEN], NX, "-v", "-x", "all")
    late.run_to(STATE + ".*O_RDWR")
    job.allow()
    host.nx("-x", "all")
    until(lambda: not host.states())
    assert "Executing" not in late.finish()[0]
    host.settle()
    assert host.events() == ["failed", "succeeded"]


def test_a_listers_shared_lock_does_not_pass_for_an_owner(host, job):
    state = stopped_run(host, job)
    job.allow()
    with state.open() as lister:
        fcntl.flock(lister, fcntl.LOCK_SH)
        restart = Stepped(host, [LOCK], NX, "-x", "all")
        for _ in range(2):
            restart.run_to(STATE + ".*LOCK_EX.*EAGAIN")
    restart.finish()
    host.settle()
    assert len(job.successes) == 1


# A swap between the check of a name and its opening


def stop_before_opening(host, name, *command):
    """Stop a command after its last check of a file before the open. A rehearsal counts those."""
    rehearsal, checks = Stepped(host, [STAT, OPEN], *command), 0
    while not rehearsal.run_to(name).startswith("open"):
        checks += 1
    rehearsal.finish()
    assert checks
    stepped = Stepped(host, [STAT], *command)
    for _ in range(checks):
        stepped.run_to(name)
    return stepped


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_swapped_in_for_the_checked_log_is_not_written_through(host, link):
    other = host.var / "other"
    other.write_text("precious\n")
    host.nx("true")
    wrapper = stop_before_opening(host, LOG, NX, "true")
    host.log_path().unlink()
    link(other, host.log_path())
    wrapper.finish()
    assert lines(other) == ["precious"]


@pytest.mark.parametrize("swap", ["fifo", "writable copy"])
def test_something_swapped_in_for_a_checked_state_is_refused(host, job, swap):
    state = stopped_run(host, job)
    content = state.read_bytes()
    lister = stop_before_opening(host, STATE, NX, "-l")
    state.unlink()
    if swap == "fifo":
        os.mkfifo(state)
    else:
        state.write_bytes(content)
        state.chmod(0o666)
    out, err = lister.finish()
    assert out == "" and state.name in err and "refused" in err


# The end of a run: output, outcome, log, unlink

ENDING_STEPS = {
    "output": r"^\w+\(\d+<[^>]*/out>",
    "log": LOG + ".*event=succeeded",
    "unlink": "^unlink.*" + STATE,
}


@pytest.mark.parametrize("step", ENDING_STEPS)
def test_a_power_cut_while_a_success_is_booked_loses_and_repeats_nothing(box, host, step):
    job = box.job(body="test -e allowed && echo rows")
    host.sh(f"noexcuses {job} >out", status=75)
    host.reboot()
    job.allow()
    paths = [as_the_host_sees(host, path) for path in (*host.states(), host.log_path())]
    restart = Stepped(host, [WRITE, UNLINK], NX, "-x", "all", paths=[*paths, box.home() / "out"])
    restart.run_to(ENDING_STEPS[step])
    restart.lose_power()
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1 and lines(box.home() / "out") == ["rows"]
    assert host.events() == ["failed", "succeeded"]


def test_an_owner_stays_while_neither_state_nor_log_takes_its_success(host, job):
    host.configure(lease="10s")
    state = stopped_run(host, job)
    job.allow()
    spare_log = host.tmp / host.log_path().name
    paths = [as_the_host_sees(host, path) for path in (state, host.log_path(), spare_log)]
    restart = Stepped(host, [WRITE], NX, "-x", "all", fault="error=EIO", paths=paths)
    restart.watch_for("/var/tmp/.*event=succeeded")
    restart.watch_for(STATE)
    restart.finish()
    host.settle()
    assert len(job.successes) == 1 and host.events() == ["failed", "succeeded"]


# -M reads the states, then the logs


@pytest.mark.parametrize("log", ["empty", "absent"])
def test_a_run_that_ends_between_the_reads_of_states_and_logs_is_not_missed(host, job, log):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses {job}")
    stopped_run(host, job)
    host.log_path().write_text("")  # the state is all the evidence
    if log == "absent":
        host.log_path().unlink()
    audit = Stepped(host, [STAT, OPEN], NX, "-M", "1h")
    audit.run_to(STATE)
    job.allow()
    host.nx("-x", "all")
    until(lambda: not host.states())
    assert audit.finish() == ("", "")


@pytest.mark.parametrize("new_log", [False, True])
def test_a_log_that_rotates_between_the_listing_and_the_read_still_counts(host, new_log):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses true")
    host.nx("true")
    audit = Stepped(host, [STAT, OPEN], NX, "-M", "1h")
    audit.run_to(LOG)
    host.log_path().rename(f"{host.log_path()}.1")
    if new_log:
        host.log_path().touch(0o600)
    assert audit.finish() == ("", "")


# The mirror

MIRRORED_LOG = "/mirror/[^>]*" + LOG


@pytest.fixture
def mirror(box):
    return box.folder("mirror", 0o1777)


def assert_nothing_is_forgotten(host):
    states = host.states()
    assert host.nx("-v", "-f").out == ""
    assert host.states() == states


def test_a_state_reaches_the_mirror_before_its_log_lines(host, mirror, job):
    stopped_run(host, job)
    host.configure(mirror=mirror)
    wrapper = Stepped(host, [WRITE], NX, "true", paths=[mirror / host.log_path().name])
    wrapper.run_to(MIRRORED_LOG + ".*event=failed")
    wrapper.lose_power()
    assert_nothing_is_forgotten(host)


def test_a_state_leaves_the_mirror_after_its_ending_has_arrived(host, mirror, job):
    host.configure(mirror=mirror)
    job.allow()
    wrapper = Stepped(host, [UNLINK], NX, job)
    wrapper.run_to("/mirror.*" + STATE)
    wrapper.lose_power()
    assert "event=succeeded" in (mirror / host.log_path().name).read_text()


def test_a_run_that_fails_during_a_catch_up_does_not_get_only_its_lines_mirrored(host, mirror, job):
    first = stopped_run(host, job, "first")
    first_log = host.log_path().read_bytes()
    second = stopped_run(host, job, "second")
    whole_log = host.log_path().read_bytes()
    # A catch-up has only seconds, so the second run is made now, and its files are put back then.
    hidden = second.rename(host.var / "hidden")
    host.log_path().write_bytes(first_log)
    host.configure(mirror=mirror)
    paths = [mirror / host.log_path().name, as_the_host_sees(host, first)]
    wrapper = Stepped(host, [LOCK, WRITE], NX, "true", paths=paths)
    wrapper.run_to(MIRRORED_LOG + ".*LOCK_EX")
    wrapper.run_to(STATE)
    hidden.rename(second)
    host.log_path().write_bytes(whole_log)
    wrapper.run_to(MIRRORED_LOG + ".*event=failed")
    wrapper.lose_power()
    assert_nothing_is_forgotten(host)


def test_a_run_that_is_mirrored_while_f_reads_is_not_forgotten(host, mirror, job):
    state = stopped_run(host, job)
    (mirror / host.log_path().name).touch(0o600)
    host.configure(mirror=mirror)
    forget = Stepped(host, [OPEN], NX, "-v", "-f")
    forget.run_to(MIRRORED_LOG)
    host.nx("true")
    assert (mirror / state.name).exists()
    assert forget.finish() == ("", "")
    assert host.states() == [state]


ADOPTION_STEPS = {
    "rename": r"^rename.*/mirror.*cron2\.state\.",
    "log": MIRRORED_LOG + ".*event=adopted",
    "save": r"^(rename|link).*/var/.*cron2\.state\.",
    "mark": r"^p?write\w*\(\d+<[^>]*/mirror/[^>]*cron2\.state\.",
    "tidy": r"^unlink.*cron1\.stdin\.",
}


@pytest.mark.parametrize("step", ADOPTION_STEPS)
def test_an_adoption_that_is_cut_short_leaves_the_run_to_the_adopter_alone(box, host, mirror, step):
    job, cron2 = box.job(body="cat >input"), box.host("cron2")
    for each in (host, cron2):
        each.configure(mirror=mirror)
    host.sh(f"echo data | noexcuses {job}", status=75)
    host.reboot()
    (job.dir / "input").unlink()
    job.allow()
    adoption = Stepped(cron2, [NAME, WRITE, UNLINK], NX, "-A", "cron1")
    adoption.run_to(ADOPTION_STEPS[step])
    adoption.lose_power()
    host.nx("-x", "all")
    host.settle()
    cron2.nx("-A", "cron1")
    cron2.nx("-x", "all")
    cron2.settle()
    assert [line.split()[1] for line in job.successes] == ["cron2"]
    assert lines(job.dir / "input") == ["data"]


@pytest.mark.parametrize("command", ["-l", "true"])
def test_a_run_that_ends_during_a_catch_up_keeps_its_copy_until_its_ending_is_mirrored(
    host, mirror, job, command
):
    state = stopped_run(host, job)
    content, first_log = state.read_bytes(), host.log_path().read_bytes()
    job.allow()
    host.nx("-x", "all")
    host.settle()
    whole_log = host.log_path().read_bytes()
    # A catch-up has only seconds, so the run has ended already, and its files are put back.
    copy, mirrored_log = mirror / state.name, mirror / host.log_path().name
    for path in (state, copy):
        path.write_bytes(content)
    for path in (host.log_path(), mirrored_log):
        path.write_bytes(first_log)
    if command == "true":  # a job reads only the runs of which the mirror lacks something
        mirrored_log.write_bytes(b"")
    host.configure(mirror=mirror)
    wrapper = Stepped(host, [LOCK, UNLINK], NX, command)
    wrapper.run_to(MIRRORED_LOG + ".*LOCK_EX")
    wrapper.run_to(re.escape(str(copy)))
    host.log_path().write_bytes(whole_log)
    state.unlink()
    wrapper.run_to("^unlink.*" + re.escape(str(copy)))
    wrapper.lose_power()
    assert "event=succeeded" in mirrored_log.read_text()


# Reading a failure


def test_the_reason_of_a_failure_is_kept_by_the_time_that_it_is_logged(host):
    stopped_run(host, "sh", "-c", "echo reason $NOEXCUSES_ATTEMPT >&2; exit 3")
    (run,) = host.jobs()
    restart = Stepped(
        host, [WRITE], NX, "-x", "all", paths=[as_the_host_sees(host, host.log_path())]
    )
    restart.run_to("event=failed")
    restart.lose_power()
    assert host.nx("--output", run["id"]).out == "reason 2\n"
