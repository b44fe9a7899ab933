"""Power loss, judged from a trace."""

import os
import re

import pytest

from helpers.sandbox import (
    lines,
    minute_ago,
    schedule,
)

TRACED = "trace=/^(openat|write|pwrite64|ftruncate|f.*sync|rename.*|unlink.*|execve)$"


def unsynced_at_each_step(trace, job, out):
    """List each step of a trace that depends on earlier writes, with what is not yet synced."""
    dirty, steps = set(), []
    for line in trace:
        found = re.match(r'\d+ +(\w+)\((?:\d+<(.*?)>|(?:AT_FDCWD<.*?>, )?"(.*?)")', line)
        if not found or re.search(r"= -1 E", line):
            continue
        name, path = found[1], found[2] or found[3]
        ours = path == out or ("/noexcuses.cron1." in path and ".lock." not in path)
        if name.endswith("sync"):
            dirty.discard(path)
        elif name == "execve" and path == job:
            steps.append(("attempt", set(dirty)))
        elif name.startswith("rename") and ours:
            steps.append(("name", dirty & {path}))
            dirty.add(os.path.dirname(path))
        elif name.startswith("unlink") and ours:
            dirty.discard(path)
            if ".state." in path or ".output." in path:
                steps.append(("remove", set(dirty)))
        elif name == "openat" and ours and "O_EXCL" in line:
            dirty.add(os.path.dirname(path))
        elif ours and name in ("write", "pwrite64", "ftruncate"):
            if name == "pwrite64" and "outcome=succeeded" in line:
                steps.append(("outcome", set(dirty)))
            dirty.add(path)
    return steps


@pytest.mark.needs("strace")
@pytest.mark.parametrize("how", ["cron", "-R"])
def test_everything_is_synced_before_anything_depends_on_it(box, host, how):
    job = box.script("job", "test $NOEXCUSES_ATTEMPT = 2 && while read x; do echo $x; done")
    line = f"echo input | noexcuses -d0 {job} >out"
    host.crontab(f"{schedule(minute_ago(5))} {line}")
    trace = ("strace", "-fy", "-s", "999", "-o", "trace", "-e", TRACED)
    host.run(*trace, "sh", "-c", line if how == "cron" else "noexcuses -R 1h", status=None)
    trace = lines(box.home() / "trace")
    if how == "-R":  # from its daemon on, the run goes on beside the claim
        trace = trace[: next(n for n, row in enumerate(trace) if f'execve("{job}"' in row) + 1]
    steps = unsynced_at_each_step(trace, job, str(box.home() / "out"))
    assert lines(box.home() / "out") == ["input"]
    assert [step for step in steps if step[1]] == []
    expected = {"name", "attempt"} | ({"outcome", "remove"} if how == "cron" else set())
    assert {name for name, _ in steps} >= expected
    without_syncs = [row for row in trace if "sync(" not in row]
    assert all(
        dirty for name, dirty in unsynced_at_each_step(without_syncs, job, "") if name == "attempt"
    )


def syncs_before_the_ending(box, host, line):
    """List what is synced between the start of the last attempt and the log's entry for it."""
    traced = "trace=/^(execve|write|f?sync.*)$"
    host.run("strace", "-fy", "-s999", "-o", "trace", "-e", traced, "sh", "-c", line, status=None)
    trace = (box.home() / "trace").read_text().partition("event=succeeded")[0]
    trace = trace.rpartition(f'execve("{box.bin}/job"')[2]
    found = re.findall(r"(fsync|syncfs|sync)\((?:\d+<(.*?)>)?", trace)
    return {f"{call} {path.replace(str(box.home()), '~')}".strip() for call, path in found}


@pytest.mark.needs("strace")
@pytest.mark.parametrize(
    ("line", "synced"),
    [
        ("noexcuses job > f", {"fsync ~/f", "fsync ~"}),
        ("noexcuses job >> f", {"fsync ~/f", "fsync ~"}),
        ("noexcuses job 2>> f", set()),
        ("noexcuses 'cd sub && job | gzip > f'", {"fsync ~/sub/f", "fsync ~/sub"}),
        ("noexcuses 'job >> $HOME/sub/f 2>&1'", {"fsync ~/sub/f", "fsync ~/sub"}),
        ("noexcuses sh -c 'job > f'", {"fsync ~/f", "fsync ~"}),
        ("noexcuses 'job > sub/new && mv sub/new sub/f'", {"syncfs ~/sub"}),
        ("noexcuses 'job > sub/$(date +%F)'", {"syncfs ~/sub"}),
        ("noexcuses 'job > $(echo sub)/f'", {"sync"}),
        ("noexcuses -d0 job 2 >> f", {"fsync ~/f", "fsync ~"}),
        ("noexcuses -d0 job 2 > f", {"fsync ~/f", "fsync ~"}),
        ("noexcuses -d0 job 2 | gzip > sub/f", {"fsync ~/sub/f", "fsync ~/sub"}),
        ("noexcuses job > /dev/null", set()),
        ("noexcuses 'job > /dev/stderr'", set()),
    ],
)
def test_a_jobs_files_are_synced_before_its_success(box, host, line, synced):
    box.script("job", 'echo rows; test "$NOEXCUSES_ATTEMPT" = "${1:-1}"')
    (box.home() / "sub").mkdir()
    calls = syncs_before_the_ending(box, host, line)
    assert {call for call in calls if " /var/" not in call} == synced
