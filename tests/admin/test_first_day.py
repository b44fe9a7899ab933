"""A first day: a crontab is converted, runs under cron, and meets an outage and a reboot."""

import gzip
import json
import shutil
import sys

import psutil
import pytest

from helpers.sandbox import kill, minute_ago, reserve_port, schedule, until

pytestmark = [pytest.mark.slow, pytest.mark.needs("root", "cron", "faketime", "curl")]

# Each command, with what it complains of when the server and the folder `nas` are away.
REFUSED, GONE = "Failed to connect", "nas/"
COMMANDS = {
    "fetch dump | gzip -n > out/dump.gz": REFUSED,
    "cd app && ./report > ../out/report": REFUSED,
    '. ./settings && fetch "$TABLE" > out/table': REFUSED,
    "test -x bin/sync && bin/sync": GONE,
    "test -x bin/absent && bin/absent": None,
    "TABLE=orders bin/extract": REFUSED,
    "fetch news 2>&1 | logger -t news": REFUSED,
    "fetch events | grep -v noise >> out/events": REFUSED,
    "cat settings | grep -v TABLE": None,
    "flock -n lock fetch locked -o out/locked": REFUSED,
    "fetch quiet -o out/quiet >/dev/null 2>&1": REFUSED,
    "cat > nas/letter%Dear all,%it's done.%": GONE,
    'echo "it\'s $LOGNAME" \'at "$HOME"\' 100\\% > nas/quotes': GONE,
    "cd nas/archive && cp ~/settings copy": GONE,
    "echo alive >> out/heartbeat # needs nothing": None,
}
PAGES = ("dump", "report", "users", "orders", "news", "events", "locked", "quiet")
HOME = """mkdir app bin out nas nas/archive
echo TABLE=users > settings
echo 'fetch report' > app/report
echo 'cp settings nas/synced' > bin/sync
echo 'fetch "$TABLE" -o out/orders' > bin/extract
sed -i '1i#!/bin/sh' app/* bin/*
chmod +x app/* bin/*"""


class Site:
    """The user's home and the server that the jobs fetch from."""

    def __init__(self, box, host):
        self.box, self.host, self.home, self.port = box, host, box.home("dba"), reserve_port()
        self.pages, self.web = box.folder("pages"), box.host("web")
        for name in PAGES:
            (self.pages / name).write_text(f"all the {name}\nnoise\n")
        box.script("fetch", f'page=$1; shift; curl -sSf "$@" http://127.0.0.1:{self.port}/$page')
        box.script("logger", "grep 'all the' >> ~/out/syslog; true")
        self.sh(HOME)
        self.serve()

    def sh(self, script, **options):
        return self.host.sh(script, user="dba", **options)

    def serve(self):
        serve = ("-u", "-m", "http.server", "--bind", "127.0.0.1", self.port)
        self.server = self.web.start(sys.executable, *serve, cwd=self.pages)
        self.server.stdout.readline()

    def install(self, rows):
        self.host.crontab(*rows, user="dba")

    def run_cron(self, due, is_done):
        cron = self.host.cron(due)
        until(lambda: is_done() and not psutil.Process(cron.pid).children(), "cron's jobs")
        kill(cron.pid)

    def take_files(self):
        paths = [*self.home.glob("out/*"), *self.home.glob("nas/**/*")]
        files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        self.sh("find out nas -type f -delete")
        return files

    def status(self, status):
        return json.loads(self.host.nx("--status", "--json", user="dba", status=status).out)


@pytest.fixture
def site(box, host):
    return Site(box, host)


def test_a_converted_crontab_comes_through_an_outage_and_a_reboot(box, host, site):
    good_day, bad_day = minute_ago(4), minute_ago(2)
    site.install(f"{schedule(good_day)} {command}" for command in COMMANDS)
    site.run_cron(good_day, (site.home / "out/heartbeat").exists)
    host.quiet()
    expected = site.take_files()
    assert len(expected) == 13 and gzip.decompress(expected["dump.gz"]).startswith(b"all the dump")

    shutil.chown(host.system_crontabs, group="crontab")  # as crontab(1) needs it
    result = site.sh("noexcuses --convert")
    _, *rows, boot = result.out.splitlines()
    assert result.err == "" and len(rows) == len(COMMANDS)
    site.install([*rows, boot])
    site.sh("noexcuses --check")
    site.install(rows)
    started = len(COMMANDS) - 1
    site.run_cron(good_day, lambda: len(host.events("dba")) >= started)
    host.settle()
    assert site.take_files() == expected
    assert host.events("dba") == ["succeeded"] * started and box.mails() == []

    kill(site.server.pid)
    site.sh("mv nas away")
    site.install(row.replace(schedule(good_day), schedule(bad_day)) for row in rows)
    site.run_cron(bad_day, lambda: len(host.events("dba")) >= 2 * started)
    by_line = {int(row["where"].split()[-1]): row for row in site.status(1)}
    text = site.sh("noexcuses --status", status=1).out
    assert REFUSED in text and "nas/letter" in text
    for number, complaint in enumerate(COMMANDS.values(), 2):
        row = by_line[number]
        if complaint:
            assert row["state"] == "failing" and complaint in row["error"], row
        else:
            assert row["state"] in ("ok", "new"), row

    host.reboot()
    site.serve()
    site.sh("mv away nas")
    site.sh(boot.removeprefix("@reboot"))
    host.settle()
    assert site.take_files() == expected
    assert {row["state"] for row in site.status(0)} <= {"ok", "new"}
