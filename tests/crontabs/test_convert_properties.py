"""Seeded random crontab lines: when nothing fails, a converted line does what it did before."""

import random
import re

import pytest

from helpers.sandbox import NX

DAILY = "0 2 * * * "
# Each call leaves a file of its own, so that jobs in the background have no order to keep.
RECORDER = r"""{ printf '[%s]' "$@" "$WORD" "${PWD##*/}"; cat; } >"$(mktemp "$HOME/calls/XXXXXX")"
echo "news $1"; echo noise; echo "warning $1" >&2"""
ARGUMENTS = ["plain", "'a  b'", '"it\'s"', "'say \"hi\"'", '"$WORD"', "'$WORD'", "$(echo x y)"]
ARGUMENTS += [r"100\%", r"'a\\b'", r"a\\\\b", r"\;", "''", "'a | b && c'", "a#b", "*.txt", "é"]
ARGUMENTS += ["`echo z`", r"$(printf \%s 'q')", "${UNSET:-none}", "-l", "~/x"]
PREFIXES = ["", "", "", "WORD=set ", "WORD='a b' ", "WORD=$(echo run) ", "nice ", "flock -n lock# "]
ENDINGS = ["", "", " >/dev/null 2>&1", " 2>/dev/null", " > out#", " >>out# 2>&1", " 2>&1 >out#"]
ENDINGS += [" | gzip -n > out#", " | grep -v noise", " 2>&1 | logger", " | grep -v n", " | sort"]
ENDINGS += [" | grep -v n | sort > out#", " < ~/a.txt", " | tee out# | grep -v noise"]
OPENINGS = ["", "", "cd ~/app && ", ". ~/settings && ", "export WORD=exported && ", "test -d / && "]
OPENINGS += ["[ -e absent ] && ", "[ -e absent ] || ", "command -v rec >/dev/null && "]
OPENINGS += ["cd ~/app; ", ". ~/settings; ", "WORD=plain; ", "cd ~/app && test -e absent && "]
GROUPS = ["@", "@", "@", "@", "( @ )", "{ @; }", "(@) > out#", "if [ -d / ]; then @; fi"]
TAILS = ["", "", "", " # it's a comment; rec no", "%one%it's 'two'", r"%50\% | x", " &", ";", "  "]


def some_job(rng):
    arguments = " ".join(rng.sample(ARGUMENTS, rng.randint(0, 2)))
    job = f"{rng.choice(PREFIXES)}rec {arguments}{rng.choice(ENDINGS)}"
    return rng.choice(GROUPS).replace("@", rng.choice(OPENINGS) + job)


def some_command(rng):
    command = some_job(rng)
    if rng.random() < 0.5:
        command += rng.choice([" && ", " || ", "; ", " & "]) + some_job(rng)
    # No two jobs share a file.
    command = re.sub("(out|lock)#", lambda found: f"{found[1]}{found.start()}", command)
    return command + rng.choice(TAILS)


def as_cron_reads(written):
    """Split a command from its input, and undo cron's escapes."""
    command, text = re.fullmatch(r"((?:\\.|[^%])*)%?(.*)", written).groups()
    text = re.sub(r"(?<!\\)%", "\n", text).replace("\\%", "%")
    return re.sub(r"\\([%\\])", r"\1", command), text and text + "\n"


def effects(box, host, shell, written):
    """Run a command in a fresh home, and give all that can be seen of it."""
    home = box.folder("home")
    fresh = "rm -rf ./*; mkdir app calls; echo a >a.txt; echo export WORD=sourced >settings"
    host.sh(fresh, cwd=home)
    command, text = as_cron_reads(written)
    env = {"HOME": str(home), "SHELL": shell}
    result = host.sh(command, shell=shell, input=text, cwd=home, env=env, status=None)
    assert host.states() == [] or " &" in written, f"a run is outstanding: {written}"
    host.settle()
    calls = sorted(path.read_bytes() for path in home.glob("calls/*"))
    files = {str(path.relative_to(home)): path.read_bytes() for path in home.rglob("out*")}
    return calls, files, sorted(result.out.splitlines()), sorted(result.err.splitlines())


def convert(host, shell, commands):
    text = f"SHELL={shell}\n" + "".join(f"{DAILY}{command}\n" for command in commands)
    return host.nx("--convert", "-", input=text).out


@pytest.mark.slow
@pytest.mark.parametrize(("shell", "seed"), [("/bin/dash", 0), ("/bin/bash", 1)])
@pytest.mark.sampled
def test_a_converted_line_has_the_same_effects(box, host, shell, seed):
    box.script("rec", RECORDER)
    box.script("logger", 'cat >"$(mktemp "$HOME/calls/XXXXXX")"')
    rng = random.Random(seed)
    commands = [some_command(rng) for _ in range(30)]
    rows = convert(host, shell, commands).splitlines()[1:-1]
    guarded = [(old, row) for old, row in zip(commands, rows, strict=True) if NX in row]
    assert len(guarded) >= len(commands) / 3
    for old, row in guarded:
        new = row.removeprefix(DAILY)
        assert effects(box, host, shell, new) == effects(box, host, shell, old), f"{old}\n{new}"


@pytest.mark.slow
@pytest.mark.parametrize(("shell", "seed"), [("/bin/dash", 2), ("/bin/bash", 3)])
def test_converting_twice_changes_nothing(host, shell, seed):
    rng = random.Random(seed)
    once = convert(host, shell, [some_command(rng) for _ in range(50)])
    assert once.count(NX) >= 25
    assert host.nx("--convert", "-", input=once).out.splitlines() == once.splitlines()
