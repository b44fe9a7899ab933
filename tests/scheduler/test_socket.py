"""--cron: any job can write to the scheduler's socket, and none may harm it that way."""

import json
import marshal
import socket
from contextlib import ExitStack

import pytest

import noexcuses
from helpers.containers import Container
from helpers.sandbox import DEADLINE

NOT_MESSAGES = [
    b"",
    b"\xff",
    b"[]",
    b"null",
    b"[" * 10_000,
    b'{"event": 1}',
    b'{"stream": true}',
    b'{"stream": "1"}',
    b'{"duration": NaN}',
    b'{"duration": 1e999}',
    b'{"status": %s}' % (b"9" * 5000),
    b'{"message": "\\ud800"}',
    b'{"message": "two\\nlines"}',
    b'{"task": "x"}',
    marshal.dumps({"stream": 1}),
]


@pytest.mark.parametrize("data", NOT_MESSAGES, ids=range(len(NOT_MESSAGES)))
def test_what_is_no_message(data):
    assert noexcuses.decode_message(data) == {}


class Caller:
    """Talks to a live scheduler with the secret that its jobs inherit."""

    def __init__(self, box):
        self.app = Container(box)
        self.app.write("@every 1s noexcuses true")
        self.app.start()
        (record,) = (p for p in self.app.host.spool.glob(".*--cron*/*") if "." not in p.name)
        words = dict(word.split("=", 1) for word in record.read_text().split() if "=" in word)
        self.address, self.secret = "\0" + words["socket"], words["secret"]

    def connect(self):
        link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        link.settimeout(DEADLINE)
        link.connect(self.address)
        return link

    def send(self, data):
        """Send something, and count the descriptors in the answer."""
        with self.connect() as link:
            link.send(data)
            return len(socket.recv_fds(link, 1, 1)[1])

    def tell(self, **fields):
        return self.send(json.dumps({"secret": self.secret, **fields}).encode())

    def assert_it_goes_on(self):
        self.app.await_events("succeeded", len(self.app.events("succeeded")) + 2)
        assert self.app.stop() == 0


@pytest.fixture
def caller(box):
    return Caller(box)


@pytest.mark.needs("root", "setpriv")
def test_no_message_stops_it(caller):
    for data in (*NOT_MESSAGES, b"x" * 100_000, marshal.dumps({})):
        assert caller.send(caller.secret.encode() + data) == caller.send(data) == 0
    for fields in ({}, {"event": "saved"}, {"event": "failed"}, {"stopped": -1}, {"key": "x"}):
        assert caller.tell(**fields) == 0
    caller.assert_it_goes_on()


@pytest.mark.needs("root", "setpriv")
def test_it_hands_out_only_stdout_and_stderr_and_only_for_its_secret(caller):
    assert [number for number in range(-1, 12) if caller.tell(stream=number)] == [1, 2]
    assert caller.tell(stream=1, secret="guessed") == 0


@pytest.mark.needs("root", "setpriv")
def test_silent_callers_do_not_stall_it(caller):
    with ExitStack() as links:
        for _ in range(500):
            links.enter_context(caller.connect())
        caller.assert_it_goes_on()
