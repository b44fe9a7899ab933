"""Hosts that share a store, and the marks of the tests of --once."""

import os
import time

import pytest

from helpers import stores
from helpers.sandbox import HOLD, NX, fake_clock, minute_ago, until

LEASE = 6  # a renewal has a third of this, which a busy machine must not use up
QUICK = {"lease": LEASE, "delay": "1s"}
HOLD_FIRST = (
    f'test "$NOEXCUSES_ATTEMPT$(uname -n)" != 1h0 || {{ sleep 600 & echo $! >child; {HOLD}; }}'
)
NAMES = (
    *("a", "a/", "a/b", "a//b", "b/../a", "a%2Fb", "/opt/jobs/x"),
    *(r"a/\x", "..", "São a?b#c", os.fsdecode(b"\xff")),
)

# One worker takes all the tests of Consul, which is slow to start.
CONSUL_GROUP = pytest.mark.xdist_group("consul")
CONSUL = pytest.param("consul", marks=[pytest.mark.needs("consul"), pytest.mark.slow, CONSUL_GROUP])
either_store = pytest.mark.parametrize("server", ["redis", CONSUL], indirect=True)


class Fleet:
    """Hosts that share a store, each through a relay of its own. No settings means defaults."""

    def __init__(self, box, server, name="h", settings=QUICK):
        self.box, self.server, self.hosts = box, server, []
        self.name, self.settings = name, settings
        self.prefix, self.minute = f"{box.dir.name}{name}/", minute_ago(2)

    def add(self, count, **settings):
        for _ in range(count):
            host = self.box.host(f"{self.name}{len(self.hosts)}")
            if not self.settings:
                host.conf.write_text("")
            host.relay = stores.Relay(self.server.port)
            host.configure(fleet=self.server.url(host.relay.port), fleetprefix=self.prefix)
            host.configure(**self.settings | settings)
            self.hosts.append(host)
        return self.hosts[-count:]

    def clock(self, at=0):
        """Give the variables under which it is now so many seconds into the fleet's minute."""
        return fake_clock(f"{self.minute + at + 1 - time.time():+.0f}")

    def start(self, host, *args, at=0, env=(), **options):
        """Start a wrapper as cron would have."""
        return host.start(NX, "--once", *args, env=self.clock(at) | dict(env), **options)

    def run(self, host, *args, status, at=0, env=(), **options):
        env = self.clock(at) | dict(env)
        process = host.nx("--once", *args, status=status, env=env, **options)
        return process.out + process.err

    def key(self, name):
        """Give the key of a job's run in the fleet's minute."""
        minute = time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(self.minute))
        return f"{self.prefix}root/{name}/{minute}"

    def records(self):
        return self.server.records(self.prefix)

    def settle(self):
        for host in self.hosts:
            host.settle()

    def holder_and_standby(self, job):
        first, second = self.add(2)
        wrapper = self.start(first, job)
        until((job.dir / "child").exists)
        assert self.run(second, job, status=75) == ""
        return wrapper, first, second

    def close(self):
        for host in self.hosts:
            host.relay.mode = "stopped"
        for host in self.hosts:
            host.relay.join()


def where(job):
    return [line.split()[1] for line in job.successes]
