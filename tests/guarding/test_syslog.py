"""The syslog setting."""

import re
import socket
from contextlib import suppress

import pytest

from helpers.sandbox import BIND

RECURSIVE = 0x4000


@pytest.fixture
def dev(box, host):
    """Put a /dev with no log in the place of the real one."""
    folder = box.folder("dev")
    for name in ("null", "urandom"):
        (folder / name).touch()
        box.mount(f"/dev/{name}", folder / name, flags=BIND)
    box.mount(folder, "/dev", flags=BIND | RECURSIVE)
    host.configure(syslog="yes")
    yield
    box.unmount("/dev")


@pytest.fixture
def syslog(dev):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as server:
        server.bind("/dev/log")
        yield server


def messages(server):
    found = []
    with suppress(BlockingIOError):
        while True:
            found.append(server.recv(4096).decode())
    return found


def test_all_but_a_first_success_is_sent_without_arguments(host, job, syslog):
    host.nx("true")
    host.nx("--attempts", "1", job, "secret", status=1)
    host.fail(job, "secret")
    job.allow()
    host.nx("-x", "all")
    host.settle()
    sent = messages(syslog)
    heads = [re.match(r"<(\d+)>noexcuses\[\d+\]: (\w+): job, ", text).groups() for text in sent]
    assert heads == [("76", "failed"), ("75", "expired"), ("76", "failed"), ("77", "succeeded")]
    assert sent[0].endswith("attempt 1: exit 3") and "secret" not in "".join(sent)


def test_nothing_is_sent_by_default(host, job, syslog):
    host.configure(syslog="")
    host.fail(job)
    assert messages(syslog) == []


def test_a_stuck_syslog_holds_up_no_job(host, job, syslog):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other, suppress(BlockingIOError):
        while True:
            other.sendto(b".", socket.MSG_DONTWAIT, "/dev/log")
    assert host.nx(job, status=75).err == ""


def test_a_missing_syslog_is_no_error(host, job, dev):
    assert host.nx(job, status=75).err == ""
