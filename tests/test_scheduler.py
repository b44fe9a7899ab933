"""--cron: starting lines, their output, and stopping."""

import pytest
from containers import Container
from sandbox import until

pytestmark = pytest.mark.needs("root", "nsenter", "setpriv")


@pytest.fixture
def app(box):
    return Container(box)


def test_it_runs_plain_and_guarded_lines_on_a_read_only_root(app):
    app.write("@reboot touch /etc/x /x /var/tmp/x || echo plain", "@reboot noexcuses id -u")
    app.start()
    until(lambda: sorted(app.output()) == ["61099", "plain"])
    until(lambda: len(app.events("succeeded")) == 2)
    assert app.err.read_text().count("Read-only") == 3 and app.notices("spool") == []
    assert "ok" in app.nx("--status").out
    assert app.stop() == 0
