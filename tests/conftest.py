"""Fixtures, and the rule that a test skips for what is missing, except in CI."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import sandbox

try:
    sandbox.enter_user_namespace()
    PROBLEM = ""
except OSError as error:
    PROBLEM = str(error)


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs): skip without these, `root` or `crons`")
    installed = Path(sysconfig.get_path("purelib"), "noexcuses.py")
    source = sandbox.REPO / "noexcuses.py"
    if not installed.exists() or installed.read_bytes() != source.read_bytes():
        raise pytest.UsageError("the tests run the installed program: use tests/run")


def pytest_xdist_setupnodes(specs):
    """Give each worker a pid namespace, or -M would take another test's shell for cron's."""
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if shutil.which("unshare") and not subprocess.call([*unshare, "true"]):
        for spec in specs:
            spec.python = shlex.join([*unshare, sys.executable])


def pytest_runtest_setup(item):
    path = os.environ["PATH"] + ":/usr/sbin"
    special = {"root": sandbox.is_real_root(), "crons": sandbox.CRONS.exists()}
    for name in (name for mark in item.iter_markers("needs") for name in mark.args):
        if not (special[name] if name in special else shutil.which(name, path=path)):
            lacking(f"needs {name}")


def pytest_terminal_summary(terminalreporter):
    """Print what tests have counted, such as the points of the crash sweep."""
    for report in terminalreporter.stats.get("passed", ()):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{name}: {value}")


@pytest.fixture(scope="session")
def servers():
    """The pids of servers that outlive one test."""
    try:
        sandbox.enter_mount_namespace()
    except OSError as error:
        lacking(f"needs root or user namespaces: {PROBLEM or error}")
    os.umask(0o022)
    return set()


@pytest.fixture(autouse=True)
def turn(request):
    """Keep a `heavy` test apart from the fleet tests of other workers, or it starves leases."""
    with open(__file__) as lock:
        if request.node.get_closest_marker("heavy"):
            fcntl.flock(lock, fcntl.LOCK_EX)
        elif request.node.get_closest_marker("xdist_group"):
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield


@pytest.fixture
def box(servers):
    """One test's world. An unexpected error in a daemon fails the test, unless `expects_crash`."""
    try:
        box = sandbox.Box(servers)
    except OSError as error:
        lacking(f"needs overlay mounts: {error}")
    yield box
    try:
        crashes = box.crashes()
    finally:
        box.close()
    assert box.expects_crash or not crashes, "\n".join(crashes)


@pytest.fixture
def host(box):
    return box.host("cron1")


@pytest.fixture
def job(box):
    return box.job()


@pytest.fixture(params=["live", "restarted"])
def retry(request, host):
    """Let the outstanding runs finish: through their daemons, or after a reboot."""

    def finish(**options):
        if request.param == "restarted":
            host.reboot()
        host.nx("-x", "all", **options)
        host.settle()

    return finish
