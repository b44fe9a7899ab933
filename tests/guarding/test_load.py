"""Many jobs at once, with admin actions at random beside them."""

import random
import re
import subprocess
from collections import Counter

import pytest

from helpers.sandbox import IS_WHOLE, NX, SEED, lines, minute_ago, schedule, until

pytestmark = pytest.mark.slow

AT_ONCE, MISSED, ACTIONS = (200, 20, 40) if IS_WHOLE else (30, 3, 8)
JOBS = AT_ONCE + MISSED
WHOLE = re.compile(r"\d{4}-.* cmd=(<<.*>>) rc=-?\d+ logtime=.{19} # id=\w{6} .* event=(\w+)")


@pytest.mark.heavy
@pytest.mark.parametrize("options", ["", "--lock {lock} --latest"])
@pytest.mark.sampled
def test_every_job_succeeds_once_or_is_cancelled(box, host, options):
    rng, record = random.Random(SEED), box.folder("record")
    job = box.script(
        "job",
        f"""cd {record}; mkdir $2.busy || echo $1 >>overlaps; trap "rmdir $2.busy" EXIT
trap 'exit 1' TERM; test $NOEXCUSES_ATTEMPT -gt $(($1 % 2 * 2)) && echo $1 >>successes""",
    )
    commands = [
        f"noexcuses -d 2s {options.format(lock=n % 7)} {job} {n} {n % 7 if options else n}"
        for n in range(JOBS)
    ]
    host.crontab(*(f"{schedule(minute_ago(5))} {command}" for command in commands[AT_ONCE:]))
    starter = host.start(
        "sh", "-c", " & ".join(commands[:AT_ONCE]) + " & wait", stderr=subprocess.DEVNULL
    )
    admins = []
    for _ in range(ACTIONS):
        ids = [path.suffix[1:] for path in host.states()] or ["nosuch"]
        action = rng.choice([["-l"], ["-x", "all"], ["-R", "1h"], ["-k", rng.choice(ids)]])
        admins.append(host.start(NX, *action))
        until(lambda: sum(admin.poll() is None for admin in admins) < 4, timeout=120)
    assert all("Traceback" not in admin.communicate()[1] for admin in admins)
    starter.wait(120)
    host.nx("-R", "1h")
    until(lambda: not host.processes(), "all jobs to end", timeout=120)
    assert [p for p in host.spooled() if ".output." not in p.name] == [host.log_path()]
    endings = Counter()
    for command, event in (WHOLE.fullmatch(line).groups() for line in lines(host.log_path())):
        if event in ("succeeded", "cancelled"):
            endings[int(command.split()[-2].strip("<>")), event] += 1
    successes = Counter(map(int, lines(record / "successes")))
    for n in range(JOBS):
        assert successes[n] <= 1 and endings[n, "succeeded"] <= successes[n], n
        assert endings[n, "succeeded"] == 1 or endings[n, "cancelled"], n
    assert sum(successes.values()) >= JOBS - ACTIONS and not lines(record / "overlaps")
