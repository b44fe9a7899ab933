"""Seeded lines, each cut off in one of its steps, against what a real shell does with them."""

import os
import random

import pytest
from nights import DAY, daily, last_nights, recover, run_by_cron, started_by_cron
from sandbox import lines, until

pytestmark = [pytest.mark.slow, pytest.mark.needs("faketime")]
LINES = int(os.environ.get("TEST_CUT_LINES", "12"))

GUARDED = (*["noexcuses {}"] * 6, "nice noexcuses {}", "(noexcuses {})", "noexcuses {} | cat")
OTHERS = (
    *("{}", "cd ~/sub", "export WORD=one", "WORD=two; export WORD"),
    *("test -d /", "test -d /nothing"),
)
JOINTS = ("; ", "; ", "; ", " && ", " && ", " || ")

# It holds if ~/cut names it. It records its name, folder and variable, as guarded or as plain.
STEP = """test "$(cat ~/cut)" != "$1" || { touch ~/reached; sleep 600; }
echo "$1 $PWD ${WORD:-}" >>~/"${NOEXCUSES_ATTEMPT:+guarded}done"
"""


def random_line(chance):
    forms = chance.choices(GUARDED, k=chance.randint(2, 4))
    forms += chance.choices(OTHERS, k=chance.randint(0, 3))
    chance.shuffle(forms)
    steps = [form.format(f"step {number}") for number, form in enumerate(forms)]
    return "".join(step + chance.choice(JOINTS) for step in steps[:-1]) + steps[-1]


@pytest.mark.parametrize("seed", range(LINES))
def test_each_job_runs_once_as_it_would_have_or_we_are_told(box, host, seed):
    chance, home, night = random.Random(seed), box.home(), last_nights()[0]
    box.script("step", STEP)
    (home / "sub").mkdir()
    (home / "cut").touch()
    host.use_system_crontabs()
    while not (expected := lines(home / "guardeddone")):
        host.log_path().unlink(missing_ok=True)
        line, shell = random_line(chance), chance.choice(("/bin/dash", "/bin/bash"))
        run_by_cron(host, line, night - DAY, shell=shell)
    host.crontab(f"SHELL={shell}", f"{daily(night)} {line}")
    (home / "cut").write_text(chance.choice(expected).split()[0])
    (home / "guardeddone").unlink()

    with started_by_cron(host, line, night, shell):
        until((home / "reached").exists)
        host.reboot()
    (home / "cut").write_text("")
    host.nx("-x", "all")
    warnings = recover(host) + recover(host)

    done = lines(home / "guardeddone")
    assert len(set(done)) == len(done) and set(done) <= set(expected), line
    is_told = "can't tell" in warnings or "undelivered" in host.events()
    assert sorted(done) == sorted(expected) or is_told, line
