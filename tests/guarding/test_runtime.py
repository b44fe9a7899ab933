"""Trouble beneath the program: a venv that moves, another C library, and errors nobody foresaw."""

import os
import signal
import sys
import sysconfig
import venv

import pytest

from helpers.sandbox import HOLD, NX, alive, lines, until

LAUNCH = "import sys\nfrom noexcuses import main\nsys.exit(main())\n"
HANG_SECOND = "test $NOEXCUSES_ATTEMPT = 2 && { (setsid sleep 600 &); sleep 600; }"


def launcher(folder, python, preamble=""):
    path = folder / "noexcuses"
    path.write_text(f"#!{python}\n{preamble}\n{LAUNCH}")
    path.chmod(0o755)
    return path


class Installation:
    """A venv that has our packages, and that can be taken away from its daemons."""

    def __init__(self, box, host):
        self.host, self.dir = host, box.dir / "venv"
        venv.create(self.dir, symlinks=True)
        packages = next(self.dir.glob("lib/*/site-packages"))
        packages.rmdir()
        packages.symlink_to(sysconfig.get_path("purelib"))
        self.program = launcher(self.dir / "bin", self.dir / "bin/python")

    def fail(self, *args):
        self.host.run(self.program, *args, status=75)
        return self.host.jobs()[-1]["pid"]

    def move(self):
        self.dir.rename(self.dir.with_name("moved"))


@pytest.fixture
def installation(box, host):
    return Installation(box, host)


@pytest.mark.slow
def test_a_daemon_without_its_venv_keeps_the_timeout(box, host, installation):
    job = box.job(body=HANG_SECOND)
    daemon = installation.fail("--timeout", "2s", job)
    installation.move()
    os.kill(daemon, signal.SIGHUP)
    until(lambda: host.events() == ["failed", "failed"])
    job.allow()
    os.kill(daemon, signal.SIGHUP)
    host.settle()
    assert len(job.successes) == 1 and not job.overlaps


@pytest.mark.slow
def test_a_wrapper_without_its_venv_keeps_the_timeout(box, host, installation):
    job = box.job(body=HOLD)
    wrapper = host.start(installation.program, "--timeout", "2s", job)
    attempt = job.started()
    installation.move()
    until(lambda: host.events() == ["failed"])
    assert not alive(attempt) and wrapper.poll() is None


def test_a_wrapper_without_its_venv_retries_in_the_foreground(box, host, installation):
    job = box.job(body=f"{HOLD}; test $NOEXCUSES_ATTEMPT = 2 || exit 1", allowed=True)
    wrapper = host.start(installation.program, "-d0", job)
    job.started()
    installation.move()
    job.release()
    assert "retrying in the foreground" in wrapper.communicate()[1] and wrapper.returncode == 0
    host.settle()
    assert host.events() == ["failed", "succeeded"]


def test_a_daemon_without_its_venv_waits_for_its_lock(box, host, installation, job):
    holder = box.job("holder", HOLD, allowed=True)
    daemon = installation.fail("--lock", "db", job)
    host.start(NX, "--lock", "db", holder)
    holder.started()
    installation.move()
    job.allow()
    os.kill(daemon, signal.SIGHUP)
    until(lambda: len(list(host.spool.glob("*.lock.*"))) == 2)
    holder.release()
    host.settle()
    assert host.events() == ["failed", "succeeded", "succeeded"]


@pytest.mark.parametrize("options", [[], ["--latest"], ["--silent"], ["--backoff", "1d"]])
def test_a_daemon_without_its_venv_notifies_and_mails(box, host, installation, options):
    job = box.job(body="echo rows")
    notify = "echo $NOEXCUSES_EVENT >>told"
    daemon = installation.fail(*options, "--notify", notify, job)
    installation.move()
    job.allow()
    os.kill(daemon, signal.SIGHUP)
    host.settle()
    assert sorted(lines(box.home() / "told")) == ["failed", "succeeded"]
    assert len(box.mails()) == ("--silent" not in options)


@pytest.mark.parametrize("ending", ["-k", "TERM"])
def test_a_daemon_without_its_venv_ends_its_attempt(box, host, installation, ending):
    job = box.job(body=f"test $NOEXCUSES_ATTEMPT = 2 && {HOLD}")
    daemon = installation.fail(f"{job}; exit $?")
    installation.move()
    os.kill(daemon, signal.SIGHUP)
    job.started(2)
    if ending == "-k":
        host.nx("-k", "all")
    else:
        os.kill(daemon, signal.SIGTERM)
    host.quiet()
    assert ("cancelled" in host.events()) == (ending == "-k") == (not host.states())


MUSL_DLOPEN = """
#define _GNU_SOURCE
#include <dlfcn.h>

void *dlopen(const char *name, int flags) {
    void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    return real(name && !*name ? "/no/such/library" : name, flags);
}
"""


@pytest.fixture
def musl(box):
    """The variables under which dlopen("") fails, as it does with musl."""
    return box.preload(MUSL_DLOPEN)


@pytest.mark.needs("gcc")
def test_with_musl_a_shared_pipe_is_saved(box, host, musl):
    job = box.job(body="cat >input.$NOEXCUSES_ATTEMPT; test $NOEXCUSES_ATTEMPT = 2 || exit 1")
    job.allow()
    source, sink = os.pipe()
    os.write(sink, b"rows\n")
    os.close(sink)
    with open(source) as pipe:
        assert host.sh(f"noexcuses -d0 {job}; exit $?", stdin=pipe, env=musl, status=75).err == ""
    host.settle()
    assert lines(job.dir / "input.2") == ["rows"]


@pytest.mark.slow
@pytest.mark.needs("gcc")
def test_with_musl_no_orphan_outlives_the_timeout(box, host, musl):
    job = box.job(body=f"(setsid sleep 600 >/dev/null 2>&1 & echo $! >orphan); {HOLD}")
    host.fail("--timeout", "2s", job, env=musl)
    assert not alive(int((job.dir / "orphan").read_text()))


SABOTAGE = """
import os

def pwrite(*args, real=os.pwrite):
    if os.path.exists(os.environ["HOME"] + "/sabotage"):
        raise ZeroDivisionError("nobody foresaw this")
    return real(*args)

os.pwrite = pwrite
"""


@pytest.mark.parametrize("victim", ["wrapper", "daemon"])
def test_an_unexpected_error_is_logged_and_loses_no_run(box, host, victim):
    box.expects_crash = True
    attempt = 1 if victim == "wrapper" else 2
    job = box.job(body=f"test $NOEXCUSES_ATTEMPT = {attempt} && touch ~/sabotage")
    program = launcher(box.folder("faulty"), sys.executable, SABOTAGE)
    assert host.start(program, "-d0", job).wait(30) != 0
    host.quiet()
    (entry,) = box.crashes()
    (run,) = host.jobs()
    assert f" id={run['id']} " in entry and "ZeroDivisionError" in entry.split(" reason=")[1]
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert len(job.successes) == 1


@pytest.mark.parametrize("letter", ["x", " ", "\N{BANANA}", "\udcff"], ids=ascii)
@pytest.mark.parametrize("names", ["note", "trouble", "held", "note trouble held fleet_host"])
def test_progress_that_is_too_long_stays_in_its_slot(names, letter):
    from noexcuses import Run, decode_run, encode_run

    fields = {"args": ("job",), "id": "aB3xYz", "host": "cron1", "attempts": 7}
    fields["minutes_done"] = 2
    data = encode_run(Run(**fields, **dict.fromkeys(names.split(), letter * 3000)))
    assert len(data) == len(encode_run(Run(**fields)))
    run = decode_run(data)
    assert {name: getattr(run, name) for name in fields} == fields
    assert all(getattr(run, name).startswith(letter) for name in names.split())
