"""--once: which starts count as one run, whatever their folder, minute and name."""

import hashlib
import shutil
import time
import zlib

import pytest

from helpers import fleets
from helpers.fleets import NAMES, where
from helpers.sandbox import DATA, HOLD, fake_clock, iso, lines, schedule, until

under_cron = pytest.mark.needs("root", "cron")


DONE = "noexcuses 1 state=done holder=elsewhere:abc"


def deploy(host, release):
    """Point the host's /var/current at a release."""
    (host.var / release).mkdir()
    (host.var / "current").unlink(missing_ok=True)
    (host.var / "current").symlink_to(release)


def digest(*words):
    return hashlib.sha256("\0".join(words).encode()).hexdigest()[:32]


@pytest.mark.slow
def test_a_folder_goes_by_the_shells_name_for_it(box, fleet):
    job = box.job(allowed=True)
    for host in fleet.add(2, lease=60):
        deploy(host, f"release-{host.name}")
        host.sh(f"cd /var/current && noexcuses --once {job}", env=fleet.clock())
    assert where(job) == ["h0"] and len(fleet.records()) == 1


def test_different_folders_stay_apart_under_a_stale_pwd(box, fleet):
    job = box.job(allowed=True)
    for host in fleet.add(2, lease=60):
        fleet.run(host, job, cwd=box.folder(host.name), env={"PWD": str(box.dir)}, status=0)
    assert where(job) == ["h0", "h1"]


@pytest.mark.slow
def test_a_run_in_another_release_is_not_missed(box, fleet):
    job = box.job(allowed=True)
    line = f"cd /var/current && noexcuses --once {job}"
    first, second = fleet.add(2, lease=60)
    for host in fleet.hosts:
        deploy(host, f"release-{host.name}")
        host.crontab(f"{schedule(fleet.minute)} {line}")
    assert len(second.missed()) == 1
    first.sh(line, env=fleet.clock())
    assert second.unaccounted() == []
    second.nx("-R", "1h")
    second.settle()
    assert where(job) == ["h0"]


def test_a_recovered_run_has_the_key_that_crons_would_have(box, fleet):
    job = box.job(allowed=True)
    line = f"cd /var/current && noexcuses --once {job}"
    first, second = fleet.add(2, lease=60)
    for host in fleet.hosts:
        deploy(host, f"release-{host.name}")
    first.crontab(f"{schedule(fleet.minute)} {line}")
    first.nx("-R", "1h")
    first.settle()
    second.sh(line, env=fleet.clock())
    assert where(job) == ["h0"]


def test_a_run_that_is_recorded_under_the_real_folder_is_not_missed(box, fleet):
    job = box.job(allowed=True)
    (host,) = fleet.add(1, lease=60)
    deploy(host, "release")
    host.crontab(f"{schedule(fleet.minute)} cd /var/current && noexcuses --once {job}")
    fleet.server.put(fleet.key(digest("/var/release", job.path)), DONE)
    assert host.unaccounted() == []
    host.nx("-R", "1h")
    host.settle()
    assert not job.starts


def test_a_run_that_was_saved_without_the_shells_name_keeps_its_key(fleet):
    (host,) = fleet.add(1, lease=60)
    host.name = "cron1"
    (host.var / "current").symlink_to("tmp")
    for path in (DATA / "format-1").glob("*.UKzv6f*"):
        shutil.copyfile(path, host.spool / path.name)
    (state,) = host.states()
    *head, _ = lines(state)
    recipe = "delay=300 once=True started=1798596001.004 cwd=/var/tmp args=true"
    recipe += " env=PATH=/usr/bin:/bin env=PWD=/var/current umask=23 stdout=null"
    rows = (*head, f"{zlib.crc32(recipe.encode()):08x} {recipe}")
    state.write_text("".join(f"{row}\n" for row in rows))
    fleet.minute = 1798596000
    fleet.server.put(fleet.key(digest("/var/tmp", "true")), DONE)
    host.nx("-x", "all", env=fleet.clock(at=1800))
    host.settle()
    assert host.events() == ["elsewhere"]


def gate(name):
    """Give shell text that waits for a file, and then takes the clock that the test has set."""
    return f"touch began; until test -e {name}; do sleep 0.1; done; . ./clock"


def end_the_minute(fleet):
    """Set the clock of a line that has begun to the last seconds of the fleet's minute.

    Give a function that tells whether that minute is over.
    """
    home = fleet.box.home()
    until((home / "began").exists, "the line to begin")
    offset = fleet.minute + 58 - int(time.time())
    clock = fake_clock(f"{offset:+d}")
    (home / "clock").write_text("".join(f"export {name}={clock[name]}\n" for name in clock))
    return lambda: time.time() + offset > fleet.minute + 60.1


@pytest.mark.slow
@under_cron
@pytest.mark.parametrize("form", ["CALL", "nice sh -c 'CALL; true'", "CALL 2>&1 | cat"])
def test_a_line_that_straddles_a_minute_runs_once(box, fleet, form):
    job = box.job(allowed=True)
    slow, prompt = fleet.add(2, lease=60)
    call = form.replace("CALL", f"noexcuses --once {job}")
    slow.crontab(f"{schedule(fleet.minute)} {gate('go')}; {call}")
    slow.cron(fleet.minute)
    until(end_the_minute(fleet))
    (box.home() / "go").touch()
    until(lambda: slow.events() and not slow.states())
    fleet.run(prompt, job, status=0)
    assert [line.split()[:2] for line in job.successes] == [[iso(fleet.minute), "h0"]]


@pytest.mark.slow
@under_cron
@pytest.mark.parametrize("option", ["--once", "--once=report"])
def test_a_loop_in_one_line_runs_in_each_of_its_minutes(box, fleet, option):
    job = box.job(allowed=True)
    (host,) = fleet.add(1, lease=60)
    loop = f"for n in 1 2; do {gate('go$n')}; noexcuses {option} {job}; done"
    host.crontab(f"{schedule(fleet.minute)} {loop}")
    host.cron(fleet.minute)
    is_over = end_the_minute(fleet)
    (box.home() / "go1").touch()
    until(lambda: host.events() and is_over())
    (box.home() / "go2").touch()
    until(lambda: len(host.events()) == 2)
    minutes = [line.split()[0] for line in job.successes]
    assert minutes == [iso(fleet.minute), iso(fleet.minute + 60)]


@pytest.mark.slow
def test_a_shell_that_is_not_crons_does_not_date_a_run(box, fleet):
    job = box.job(allowed=True)
    (host,) = fleet.add(1, lease=60)
    shell = host.start("sh", "-c", f"{gate('go')}; noexcuses --once {job}; true")
    until(end_the_minute(fleet))
    (box.home() / "go").touch()
    shell.communicate(timeout=60)
    assert [line.split()[0] for line in job.successes] == [iso(fleet.minute + 60)]


@pytest.mark.slow
def test_any_name_works_and_no_two_are_confused(box, fleet):
    job = box.job(allowed=True)
    for host in fleet.add(2, lease=60):
        for number, name in enumerate(NAMES):
            assert fleet.run(host, f"--once={name}", job, number, status=0) == "", name
    ran = [line.split()[1:] for line in job.successes]
    assert ran == [["h0", str(number)] for number in range(len(NAMES))]


@pytest.mark.slow
@pytest.mark.parametrize("lock", ["/var/lock/db", "db/", ".."])
@pytest.mark.sampled
def test_a_lock_of_any_name_holds_and_is_given_up(box, fleet, lock):
    job = box.job(body=HOLD, allowed=True)
    first, second = fleet.add(2, lease=60)
    wrapper = fleet.start(first, "--lock", lock, job, "a")
    job.started()
    fleet.run(second, "--lock", lock, "--skip-if-busy", job, "b", status=0)
    job.release()
    assert wrapper.wait(60) == 0
    fleet.run(second, "--lock", lock, "--skip-if-busy", job, "c", status=0)
    assert [line.split()[-1] for line in job.successes] == ["a", "c"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["/{}", "{}/", "{}./x/"])
@fleets.either_store
@pytest.mark.sampled
def test_any_prefix_works(box, fleet, form):
    job = box.job(allowed=True)
    for host in fleet.add(2, lease=60, fleetprefix=form.format(fleet.prefix)):
        fleet.run(host, job, status=0)
    assert where(job) == ["h0"] and len(host.events()) == 1
