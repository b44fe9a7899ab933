"""What the crash sweeps share: the choice of their points, and the report of their verdicts."""

import math
import os
import random
import shutil
import sys
from collections import Counter

from helpers.sandbox import IS_WHOLE, REPO, SEED

TRACER = (sys.executable, "-S", REPO / "tests/helpers/tracer.py")
MAIN_SCENARIOS = ("success", "retry")


def clear(*folders):
    for path in (path for folder in folders for path in folder.iterdir()):
        (shutil.rmtree if path.is_dir() else os.unlink)(path)


def changes_a_file(call, path):
    is_write = call in ("write", "pwrite") and path.startswith("/") and path != os.devnull
    return is_write or call in ("rename", "fsync", "unlink")


def choose(trial, reached):
    """List the points to hit. By default: a main sweep's changes to files, and a tenth more."""
    points = trial.points(reached)
    if IS_WHOLE:
        return points
    is_main = trial.scenario in MAIN_SCENARIOS
    main = [point for point in points if is_main and changes_a_file(*reached[point])]
    others = [point for point in points if point not in main]
    # Each point draws its own lot, so a call that comes or goes leaves the others' as they are.
    others.sort(key=lambda point: random.Random(f"{SEED} {title(trial)} {point}").random())
    return main + others[: math.ceil(len(others) / 10)]


def title(trial):
    return f"crash sweep, {trial.scenario}, {trial.variant}"


def check(trial, accepted, record_property):
    """Sweep a scenario. Give the calls, with their files, that were hit or were not chosen."""
    reached = rehearse(trial)
    chosen = choose(trial, reached)
    verdicts = dict(hit_each(trial, chosen))
    counts = ", ".join(f"{n} {verdict}" for verdict, n in Counter(verdicts.values()).items())
    record_property(title(trial), f"{len(verdicts)} points: {counts}")
    faults = [f"{hit}: {verdict}" for hit, verdict in verdicts.items() if verdict not in accepted]
    assert verdicts and not faults, "\n".join(faults)
    left_out = {tuple(reached[point]) for point in trial.points(reached) if point not in chosen}
    return left_out | {(call, path) for _, call, path in verdicts}


def rehearse(trial):
    """Play a scenario with no fault, and give its points."""
    reached = trial.crash("none")["reached"]
    assert trial.verdict() == "once"
    return reached


def hit_each(trial, points):
    """Give each point at which the program was hit, with its call and file, and the verdict."""
    for point in points:
        result = trial.crash(point)
        if point not in result["reached"]:  # a loop has gone round less often this time
            assert trial.verdict() == "once"
            continue
        call, path = result["reached"][point]
        excuse = "in the gap" if result["gap"] else ""
        is_output = ".output." in path or path.startswith(str(trial.box.home()))
        if trial.variant == "failure" and call == "fsync" and is_output:
            excuse = "for its output"  # which the disk may have lost, so the attempt has failed
        try:
            verdict = trial.verdict(excuse)
        except AssertionError as error:
            raise AssertionError(f"after {point}, on {path}: {error}") from error
        yield (point, call, path), verdict
