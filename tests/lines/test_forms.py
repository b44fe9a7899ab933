"""The forms of line that we understand, through each kind of trouble, under cron and --cron."""

import os
import re
import signal
import time
from contextlib import ExitStack

import pytest

from helpers.nights import recover, started_by_cron
from helpers.sandbox import DEADLINE, NX, lines, minute_ago, schedule, until
from helpers.stepping import SteppedContainer

pytestmark = pytest.mark.needs("root", "nsenter", "setpriv", "faketime")
DUE = minute_ago(30)

# Each line, and the steps that must succeed. `a` has the trouble, and its output must end up in f.
FORMS = [
    ("W a >> f 2>&1", "a"),
    ("W 'cd sub && a | cat > ../f'", "a"),
    ("test -d sub && cd sub && W a > ../f", "a"),
    (". ./settings; test -d sub || exit; W a > $NAME", "a"),
    ("W a | cat > f && b", "a b"),
    ("W a > f || exit 1; b", "a b"),
    ("set -e; W a > f; W b", "a b"),
    ("cd sub; W a > ../f; W b", "a b"),
    ("W a > f && W b", "a b"),
    ("test -d sub && W a > f && ping; W b", "a b ping"),
    ("W sync; W a > f; W sync", "a sync sync"),
    ("W a $(date +\\%s) > f; W b", "a b"),
    ("env -i W a > f", "a"),
]
STEP = """cd "$(dirname "$0")"; name=$(basename "$0")
if test $name = a; then
    touch started
    test ! -e ../hold || exec sleep 600
    test ! -e ../fail || exit 3
fi
echo $name >>successes; echo $name
"""


class Lines:
    """One crontab with all the forms. Each line has a folder with its own steps."""

    def __init__(self, box):
        self.root, self.folders, self.texts = box.folder("lines"), [], []
        for number, (form, _) in enumerate(FORMS):
            folder = box.folder(f"lines/line{chr(ord('a') + number)}")
            (folder / "sub").mkdir()
            (folder / "settings").write_text("NAME=f\n")
            words = {"W": NX}
            for name in ("a", "b", "ping", "sync"):
                words[name] = str(folder / name)
                (folder / name).write_text(f"#!/bin/sh\n{STEP}")
                (folder / name).chmod(0o755)
            text = re.sub(r"\b\w+\b", lambda word: words.get(word[0], word[0]), form)  # noqa: B023
            self.texts.append(f"cd {folder}; {text}")
            self.folders.append(folder)
        self.rows = [f"{schedule(DUE)} {text}" for text in self.texts]

    def set_trouble(self, trouble):
        for name in ("hold", "fail"):
            (self.root / name).unlink(missing_ok=True)
        if trouble:
            (self.root / trouble).touch()

    def await_starts(self):
        until(lambda: all((folder / "started").exists() for folder in self.folders), "all lines")

    def backdate_files(self):
        """A fake clock doesn't reach the kernel, so the files would seem to have been touched."""
        for path in self.root.glob("*/f"):
            os.utime(path, (DUE, DUE))

    def faults(self):
        """List the forms whose steps or file are not as they must be."""
        found = []
        for (form, steps), folder in zip(FORMS, self.folders, strict=True):
            outcome = sorted(lines(folder / "successes")), lines(folder / "f")
            if outcome != (steps.split(), ["a"]):
                found.append((form, *outcome))
        return found


@pytest.mark.parametrize("trouble", ["fail", "hold", "downtime"])
def test_under_cron(box, host, trouble):
    forms = Lines(box)
    host.crontab(*forms.rows)
    if trouble != "downtime":
        forms.set_trouble(trouble)
        with ExitStack() as stack:
            starts = (started_by_cron(host, text.replace("\\%", "%"), DUE) for text in forms.texts)
            crons = list(map(stack.enter_context, starts))
            forms.await_starts()
            for cron in crons if trouble == "fail" else ():
                cron.wait(DEADLINE)
            host.reboot()
        forms.set_trouble(None)
    if trouble == "hold":
        forms.backdate_files()
    host.nx("-x", "all")
    assert recover(host) == recover(host) == ""
    assert forms.faults() == []


@pytest.mark.parametrize("trouble", ["fail", "hold", "downtime"])
def test_under_the_scheduler(box, trouble):
    app = SteppedContainer(box, DUE - 600)
    forms = Lines(box)
    app.write(*forms.rows)
    app.start()
    if trouble != "downtime":
        forms.set_trouble(trouble)
        app.step(DUE)
        forms.await_starts()
    if trouble == "fail":
        until(lambda: app.nx("-l", "-v").out.count("waiting") == len(FORMS), "the failures")
    app.stop(signal.SIGKILL if trouble == "hold" else signal.SIGTERM)
    forms.set_trouble(None)
    if trouble == "hold":
        forms.backdate_files()
    app.clock.set(time.time())
    app.start()
    app.settle(DUE)
    assert forms.faults() == [] and app.notices("held") == []
