"""Thins out the cases of the tests with the marks `crossed` and `sampled`."""

import math
import random
from collections import defaultdict

from helpers.sandbox import SEED


def values_of(case):
    return {(name, id(value)) for name, value in case.callspec.params.items()}


def beyond_cover(cases):
    """Give the cases that can go, so that each value of each parameter is still in one."""
    cases, untried = list(cases), set().union(*map(values_of, cases))
    while untried:
        best = max(cases, key=lambda case: len(values_of(case) & untried))
        untried -= values_of(best)
        cases.remove(best)
    return cases


def beyond_sample(cases):
    return cases[math.ceil(len(cases) / 3) :]


def left_out(items):
    """Give the cases that only a whole run has."""
    found = set()
    for mark, summarize in (("crossed", beyond_cover), ("sampled", beyond_sample)):
        tests = defaultdict(list)
        for item in items:
            if item.get_closest_marker(mark) and item not in found:
                tests[item.nodeid.partition("[")[0]].append(item)
        for name, cases in tests.items():
            random.Random(f"{SEED} {name}").shuffle(cases)
            found.update(summarize(cases))
    return found
