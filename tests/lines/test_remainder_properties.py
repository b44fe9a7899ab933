"""Seeded lines with a step that is cut off or fails, against what a real shell does with them."""

import os
import random

import pytest

from helpers.nights import DAY, daily, last_nights, recover, run_by_cron, started_by_cron
from helpers.sandbox import lines, until

pytestmark = [pytest.mark.slow, pytest.mark.needs("faketime")]
LINES = int(os.environ.get("TEST_CUT_LINES", "5"))

GUARDED = (*["noexcuses {}"] * 6, "nice noexcuses {}", "(noexcuses {})", "noexcuses {} | cat")
OTHERS = (
    *("{}", "cd ~/sub", "export WORD=one", "WORD=two; export WORD"),
    *("test -d /", "test -d /nothing"),
)
JOINTS = ("; ", "; ", "; ", " && ", " && ", " || ", " || exit 1; ")
STARTS = ("", "", "", "set -e; ")

# It holds if ~/cut names it, and fails if ~/bad does. It records its name, folder and variable, as
# guarded or as plain.
STEP = """test "$(cat ~/cut)" != "$1" || { touch ~/reached; sleep 600; }
test "$(cat ~/bad)" != "$1" || exit 3
echo "$1 $PWD ${WORD:-}" >>~/"${NOEXCUSES_ATTEMPT:+guarded}done"
"""


def random_line(chance):
    forms = chance.choices(GUARDED, k=chance.randint(2, 4))
    forms += chance.choices(OTHERS, k=chance.randint(0, 3))
    chance.shuffle(forms)
    steps = [form.format(f"step {number}") for number, form in enumerate(forms)]
    body = "".join(step + chance.choice(JOINTS) for step in steps[:-1]) + steps[-1]
    return chance.choice(STARTS) + body


class Trial:
    """A seeded line in the crontab, and the guarded jobs that it runs when undisturbed."""

    def __init__(self, box, host, seed):
        self.chance, self.home, self.night = random.Random(seed), box.home(), last_nights()[0]
        box.script("step", STEP)
        (self.home / "sub").mkdir()
        self.heal()
        host.use_system_crontabs()
        while not self.done():
            host.log_path().unlink(missing_ok=True)
            self.line = random_line(self.chance)
            self.shell = self.chance.choice(("/bin/dash", "/bin/bash"))
            run_by_cron(host, self.line, self.night - DAY, shell=self.shell)
        host.crontab(f"SHELL={self.shell}", f"{daily(self.night)} {self.line}")
        self.expected = self.done()
        (self.home / "guardeddone").unlink()

    def done(self):
        return lines(self.home / "guardeddone")

    def disturb(self, kind):
        """Have one of the jobs be `cut` or `bad`."""
        (self.home / kind).write_text(self.chance.choice(self.expected).split()[0])

    def heal(self):
        for kind in ("cut", "bad"):
            (self.home / kind).write_text("")


@pytest.fixture(params=range(LINES))
def trial(request, box, host):
    return Trial(box, host, request.param)


def test_after_a_crash_each_job_runs_once_as_it_would_have_or_we_are_told(host, trial):
    trial.disturb("cut")
    with started_by_cron(host, trial.line, trial.night, trial.shell):
        until((trial.home / "reached").exists)
        host.reboot()
    trial.heal()
    host.nx("-x", "all")
    warnings = recover(host) + recover(host)

    done, expected = trial.done(), trial.expected
    assert len(set(done)) == len(done) and set(done) <= set(expected), trial.line
    is_told = "can't tell" in warnings or "undelivered" in host.events()
    assert sorted(done) == sorted(expected) or is_told, trial.line


def test_after_a_failure_each_job_runs_once_or_we_are_told(host, trial):
    trial.disturb("bad")
    run_by_cron(host, trial.line, trial.night, shell=trial.shell)
    trial.heal()
    host.nx("-x", "all")
    host.settle()
    warnings = recover(host)

    # The failure may have taken the shell through an || as well, and past a cd.
    done, expected = ([row.split()[0] for row in rows] for rows in (trial.done(), trial.expected))
    assert len(set(done)) == len(done), trial.line
    is_told = "can't tell" in warnings or "undelivered" in host.events()
    assert set(expected) <= set(done) or is_told, trial.line
