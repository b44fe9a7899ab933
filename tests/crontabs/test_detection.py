"""Which cron serves a host, and from which folder: with the real programs."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from helpers.sandbox import CRONS, NX, until

LINE = f"0 2 29 2 * {NX} true"
SPOOL, DEBIAN_SPOOL = "/var/spool/cron", "/var/spool/cron/crontabs"
SETUPS = [
    ("debian", "debian", DEBIAN_SPOOL),
    ("cronie", "cronie", SPOOL),
    ("cronie-debian", "cronie", DEBIAN_SPOOL),
    ("busybox", "busybox", DEBIAN_SPOOL),
    ("busybox -c /etc/crontabs", "busybox", "/etc/crontabs"),
]

pytestmark = pytest.mark.needs("root", "cron", "crons")


def start(host, program, *options):
    """Start a cron with a /run of its own, and wait until it has its name."""
    script = 'mount -t tmpfs none /run; exec "$@"'
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    daemon = host.start("sh", "-c", script, "sh", program, "-f", *options, **quiet)
    until(lambda: psutil.Process(daemon.pid).name() == Path(program).name, "cron to start")


def start_installed(host):
    program = "/usr/sbin/cron" if host.cron_name == "debian" else "/usr/sbin/crond"
    start(host, program, *host.cron_options)


def detected(host, **options):
    """Give the cron and the users' folder that --check names, and its count of guarded lines."""
    heading, *rows = host.nx("--check", **options).out.splitlines()
    _, name, _, folder, *_ = heading.split()
    return name.rstrip(";"), folder, sum(row.endswith(f"{NX} true") for row in rows)


def resolved(host, folder):
    return host.run("realpath", folder).out.strip()


@pytest.mark.parametrize(("command", "name", "folder"), SETUPS, ids=[row[0] for row in SETUPS])
def test_a_cron_is_found_before_and_after_its_start(host, command, name, folder):
    host.install_cron(command)
    host.crontab(LINE)
    early_name, early_folder, count = detected(host)
    assert (early_name, resolved(host, early_folder), count) == (name, folder, 1)
    start_installed(host)
    assert detected(host) == (name, folder, 1)


@pytest.mark.parametrize("command", [row[0] for row in SETUPS])
@pytest.mark.parametrize("is_running", [False, True], ids=["installed", "running"])
def test_a_user_finds_the_cron_and_their_own_crontab(host, command, is_running):
    host.install_cron(command)
    host.crontab(LINE, user="dba")
    if command == "debian":
        shutil.chown(host.crontabs, group="crontab")  # as crontab(1) needs it
    if is_running:
        start_installed(host)
    name, _, count = detected(host, user="dba")
    assert command.startswith(name) and count == 1


@pytest.mark.parametrize("is_running", [False, True], ids=["installed", "running"])
@pytest.mark.parametrize(("command", "name", "folder"), SETUPS, ids=[row[0] for row in SETUPS])
def test_empty_folders_of_other_crons_hide_nothing(host, command, name, folder, is_running):
    host.install_cron(command)
    host.crontab(LINE)
    debian_spool = host.var / "spool/cron/crontabs"
    if debian_spool.is_symlink():
        debian_spool.unlink()
    host.run("mkdir", "-p", DEBIAN_SPOOL, f"{SPOOL}/tabs", "/var/cron/tabs", "/etc/crontabs")
    if is_running:
        start_installed(host)
    assert detected(host) == (name, folder, 1)


@pytest.mark.parametrize(("build", "name"), [("cronie-debian", "cronie"), ("busybox", "busybox")])
def test_the_running_cron_beats_the_installed_one(host, build, name):
    host.install_cron("debian")
    host.crontab(LINE)
    assert detected(host) == ("debian", DEBIAN_SPOOL, 1)
    start(host, CRONS / build / "crond")
    assert detected(host) == (name, DEBIAN_SPOOL, 1)


def test_the_setting_beats_the_running_cron_and_the_installed_one(host):
    host.install_cron("debian")
    host.crontab(LINE)
    start(host, CRONS / "busybox/crond")
    host.configure(cron="cronie")
    assert detected(host) == ("cronie", DEBIAN_SPOOL, 1)


@pytest.mark.parametrize("options", [("-c", "/var/tabs"), ("-c/var/tabs/",), ("-Sc", "/var/tabs")])
def test_any_folder_that_busybox_is_given_is_read(host, options):
    host.install_cron("busybox")
    (host.var / "tabs").mkdir()
    os.rename(host.crontab(LINE), host.var / "tabs/root")
    start(host, "/usr/sbin/crond", *options)
    assert detected(host) == ("busybox", "/var/tabs", 1)


def test_it_is_a_problem_if_cron_runs_from_a_folder_that_is_not_read(host):
    host.install_cron("busybox -c /etc/crontabs")
    host.crontab(LINE)
    start_installed(host)
    host.configure(cronpath="/var/copies")
    assert "cron runs from /etc/crontabs" in host.nx("--check", status=1).err
