"""The fixtures and marks that all tests share."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from helpers import combinations, fleets, sandbox, stores
from helpers.skipping import lacking, require

try:
    sandbox.enter_user_namespace()
    PROBLEM = ""
except OSError as error:
    PROBLEM = str(error)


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


def pytest_collection_modifyitems(config, items):
    if not sandbox.IS_WHOLE:
        left_out = combinations.left_out(items)
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    require(*(name for mark in item.iter_markers("needs") for name in mark.args))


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
    """Keep a `heavy` test at its full size apart from the fleets, or it starves their leases."""
    with open(__file__) as lock:
        if request.node.get_closest_marker("heavy") and sandbox.IS_WHOLE:
            fcntl.flock(lock, fcntl.LOCK_EX)
        elif "server" in request.fixturenames:
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield


@pytest.fixture(scope="session")
def shared_redis(servers, tmp_path_factory):
    require("redis-server", "openssl")
    server = stores.Redis(tmp_path_factory.mktemp("redis"), servers)
    yield server
    server.stop()


@pytest.fixture(scope="session")
def shared_consul(servers, tmp_path_factory):
    require("consul", "openssl")
    server = stores.Consul(tmp_path_factory.mktemp("consul"), servers)
    yield server
    server.stop()


@pytest.fixture
def server(request):
    """A store that outlives the test: Redis, unless the test has the mark `either_store`."""
    return request.getfixturevalue(f"shared_{getattr(request, 'param', 'redis')}")


@pytest.fixture
def fleet(server, box):
    require("faketime")
    fleet = fleets.Fleet(box, server)
    yield fleet
    fleet.close()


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
