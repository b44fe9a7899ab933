"""--cron: what users of other schedulers and of deploy tools bring along."""

import os
import signal

import pytest
from containers import Container
from sandbox import DEADLINE, NX, lines, until

pytestmark = pytest.mark.needs("root", "nsenter", "setpriv")


@pytest.fixture
def app(box):
    return Container(box)


@pytest.mark.slow
def test_a_restart_tries_a_failed_run_no_more_than_twice(app):
    app.host.configure(stagger="1s", mindelay="1m")
    app.write("@every 1s noexcuses false")
    app.start()
    until(lambda: len(app.events("failed")) >= 5)
    app.stop()
    app.start()
    until(lambda: len({event["id"] for event in app.events("failed")}) >= 13)
    assert max(event["attempt"] for event in app.events("failed")) <= 3


def test_the_lines_are_checked_under_the_schedulers_own_configuration(box, host):
    (box.home() / "conf").write_text("lock = db\n")
    (box.home() / "crontab").write_text("@daily noexcuses --skip-if-busy true\n")
    assert "refuse" not in host.nx("-C", "conf", "--cron", "crontab", "--check").err
    assert "refuse" in host.nx("--cron", "crontab", "--check", status=1).err
