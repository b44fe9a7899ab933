"""--metrics."""

import re
import textwrap
import time

import pytest

from helpers.sandbox import minute_ago, schedule

SAMPLE = re.compile(r"(?m)^noexcuses_(\w+)\{(.*)\} (\S+)$")


@pytest.fixture
def rare():
    """A schedule that has not been due for a month."""
    return schedule(minute_ago(30 * 24 * 60))


def samples(host, *args):
    return SAMPLE.findall(host.nx(*args, "--metrics").out)


def values(host, program):
    return {
        name: float(value)
        for name, labels, value in samples(host)
        if f'program="{program}"' in labels
    }


def label_sets(host, *args):
    return {labels for _, labels, _ in samples(host, *args)}


def manual_block(host, word):
    (block,) = (block for block in host.nx("-m").out.split("\n\n") if word in block)
    return textwrap.dedent(block) + "\n"


def test_a_healthy_line(host, rare):
    host.crontab(f"{rare} noexcuses sleep 0.1")
    began = time.time()
    host.nx("sleep", "0.1")
    found = values(host, "sleep")
    assert began <= found.pop("last_success_timestamp_seconds") <= time.time()
    assert 0.1 <= found.pop("last_duration_seconds") <= time.time() - began
    assert schedule(found.pop("next_run_timestamp_seconds")) == rare
    assert found == {
        "healthy": 1,
        "paused": 0,
        "outstanding_runs": 0,
        "missed_runs": 0,
        "unsure_runs": 0,
    }


def test_a_failing_line_is_unhealthy_but_no_error(host, job, rare):
    host.crontab(f"{rare} noexcuses {job}")
    host.fail(job)
    found = values(host, "job")
    assert (found["healthy"], found["outstanding_runs"]) == (0, 1)
    assert "last_success_timestamp_seconds" not in found


def test_missed_and_unsure_runs_are_counted(host, job):
    host.crontab(f"{schedule(minute_ago(30))} noexcuses {job}", age=86400)
    names = ("healthy", "missed_runs", "unsure_runs")
    assert list(map(values(host, "job").get, names)) == [0, 1, 0]
    host.use_system_crontabs()
    assert list(map(values(host, "job").get, names)) == [0, 0, 1]


def test_labels_stay_when_other_lines_are_edited(host, rare):
    line = f"{rare} noexcuses true kept"
    host.crontab(line, f"{rare} noexcuses true other")
    before = label_sets(host, "--match", "kept")
    host.crontab("# new", "MODE=x", f"{rare} noexcuses true new", "@daily noexcuses true", line)
    assert len(before) == 1 and before < label_sets(host)


def test_labels_hold_no_argument(host, job, rare):
    commands = [
        f"noexcuses {job} --password s3cret",
        f"noexcuses '{job} s3cret | cat'",
        f"noexcuses TOKEN=s3cret {job}",
        f"noexcuses 'TOKEN=s3cret {job}'",
        f"noexcuses 'TOKEN=a/s3cret {job}'",
        f"noexcuses 'TOKEN=\"a s3cret\" {job}'",
        f"noexcuses env TOKEN=s3cret {job}",
        "noexcuses 'true http://localhost/s3cret'",
        "noexcuses sh -c 'true /s3cret'",
        "noexcuses 'cat</s3cret'",
        f"TOKEN=s3cret noexcuses --lock s3cret {job}%s3cret",
    ]
    host.crontab(*(f"{rare} {command}" for command in commands))
    host.fail("false", "s3cret")
    labels = label_sets(host)
    assert len(labels) == len(commands) + 1
    assert [each for each in labels if "s3cret" in each] == []


@pytest.mark.slow
@pytest.mark.needs("promtool")
def test_promtool_accepts_odd_names_and_duplicate_lines(box, host, job, rare):
    odd = box.script('a"b\\c\udcff\N{BANANA}', "exit 1")
    host.crontab(
        *[f"{rare} noexcuses true"] * 2, "@reboot noexcuses true", f"{rare} noexcuses {job}"
    )
    host.nx("true")
    host.fail(job)
    host.fail(odd)
    text = host.nx("--metrics").out
    series = [(name, labels) for name, labels, _ in SAMPLE.findall(text)]
    assert len(series) == len(set(series)) and len(label_sets(host)) == 5
    host.run("promtool", "check", "metrics", input=text)


@pytest.mark.needs("promtool")
def test_the_manuals_crontab_line_writes_the_collectors_file(host):
    folder = host.var / "lib/prometheus/node-exporter"
    folder.mkdir(parents=True)
    block = manual_block(host, "PROM=").replace("/usr/local/bin/", f"{host.box.bin}/")
    host.crontab(*block.splitlines(), "@daily noexcuses true")
    assert host.nx("--run", "$PROM").err == ""
    (written,) = folder.iterdir()
    assert written.suffix == ".prom" and written.read_text().count("noexcuses_healthy{") == 1
    host.run("promtool", "check", "metrics", input=written.read_text())


@pytest.mark.needs("promtool")
def test_the_manuals_alert_rule_is_valid_and_uses_a_real_metric(box, host):
    rule = manual_block(host, "- alert:")
    (box.home() / "rules.yml").write_text(rule)
    assert "1 rules found" in host.run("promtool", "check", "rules", "rules.yml").out
    metric = re.search(r"expr: (\w+)", rule)[1]
    assert f"# TYPE {metric} gauge" in host.nx("--metrics").out
