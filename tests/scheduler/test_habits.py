"""--cron: what users of other schedulers and of deploy tools bring along."""

import os
import signal

import pytest

from helpers.containers import Container
from helpers.sandbox import DEADLINE, NX, lines, until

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


@pytest.mark.slow
def test_a_relative_path_behind_a_symlink_survives_a_release(box, app):
    job, current = box.job(), app.file.parent / "current"
    for release in ("r1", "r2"):
        (app.file.parent / release).mkdir()
        (app.file.parent / release / "crontab").write_text(f"@reboot noexcuses {job}\n")
        current.unlink(missing_ok=True)
        current.symlink_to(release)
        app.launch("/bin/sh", "-c", f"cd current && exec {NX} --json --cron crontab")
        until(lambda: len(app.events("failed")) == (1 if release == "r1" else 3))  # noqa: B023
        app.stop()
    assert len(app.events("retrying")) == 1


def test_a_first_start_names_the_record_of_another_path(app):
    app.write("@daily noexcuses true")
    app.start()
    app.stop()
    app.file = app.file.rename(app.file.with_name("other"))
    app.start()
    assert "/crontab" in "".join(app.notices("not taken over"))


@pytest.mark.parametrize(
    ("row", "words"), [("0 0 * * 5#2 job", "day of week"), ("@daily date +%F", "write \\%")]
)
def test_what_would_silently_mean_something_else_is_refused(box, host, row, words):
    (box.home() / "crontab").write_text(f"{row}\n")
    assert words in host.nx("--cron", "crontab", status=1).err


@pytest.mark.slow
def test_a_stalled_reader_of_the_log_holds_up_no_start_and_no_stop(box, app):
    ticks = box.folder("ticks") / "ticks"
    app.write("@reboot exec yes >&2", f"@every 1s echo >>{ticks}")
    source, sink = os.pipe()
    app.launch(NX, "--cron", app.file, stderr=sink)
    until(lambda: len(lines(ticks)) >= 3)
    app.send(signal.SIGTERM)
    assert app.process.wait(DEADLINE) == 0
    os.close(source)
    os.close(sink)


def test_the_history_is_in_the_schedulers_zone(app):
    app.write("@reboot noexcuses true")
    app.start(env={"TZ": "Asia/Tokyo"})
    until(lambda: app.events("succeeded"))
    assert "+09:00" in app.nx("--json", "--history", "1h").out
