"""Seeded random input for the encodings and the parsers, straight from the installed module."""

import os
import random
import re
import subprocess

import pytest

import noexcuses as nx

AWKWARD = [b" ", b"\n", b"\\", b"\\x", b"\\x0a", b">>", b"<<", b">> <<", b">", b"<", b"=", b"\xff"]
AWKWARD += [b" cmd=<<", b">> rc=0 logtime=", b" # ", b"\xc3\xa9", b"\xc3", b"\xe2\x80\xa8", b"\r"]
SHELL = [*"'\"`\\$(){}[]<>|&;#*?~=% \t,-", "$(", "${", "&&", "2>&1", "..", "\udcff", "é", nx.ONE]
SHELL += [
    f" {word} " for word in ("noexcuses", "sh -c", "cd", "flock", "-C", "-U", "if", "su", "x")
]
SHELL += [" --once ", " sudo -u ", " env ", " HOME="]
FIELDS = [*"0123456789*/-, \t@#=~'\"", "mon", "JAN", "* ", "* ", "@daily ", "\n", "\r", "٣"]

pytestmark = pytest.mark.parametrize("seed", range(4))


def some_bytes(rng):
    pieces = (
        rng.choice([*AWKWARD, bytes([rng.randint(1, 255)])]) for _ in range(rng.randint(0, 6))
    )
    return b"".join(pieces)


def some_words(rng):
    return tuple(os.fsdecode(some_bytes(rng)) for _ in range(rng.randint(1, 5)))


def some_run(rng):
    (cwd, *_), (config, *_) = some_words(rng), some_words(rng)
    fields = {"args": some_words(rng), "env": some_words(rng), "cwd": cwd, "config": config}
    return nx.Run(**fields, id="abcdef", host="h", started=1.8e9, scheduled=1_800_000_000)


def test_a_run_survives_the_state_file(seed):
    rng = random.Random(seed)
    for _ in range(500):
        run = some_run(rng)
        data = nx.encode_run(run)
        back = nx.decode_run(data)
        assert all(getattr(back, name) == value for name, value in vars(run).items())
        assert not data.startswith(b"host ")


def test_a_command_survives_the_log_on_one_line(seed):
    rng = random.Random(seed)
    for _ in range(500):
        run = some_run(rng)
        line = nx.encode_entry(nx.entry_for(run, "dba", "failed"))
        assert len(os.fsdecode(line).splitlines()) == 1
        back = nx.decode_entry(line[:-1])
        assert (back.args, back.cwd, back.user) == (run.args, run.cwd, "dba")


def test_a_state_file_cut_at_any_byte_is_damaged(seed):
    data = nx.encode_run(some_run(random.Random(seed)))
    for size in range(len(data)):
        with pytest.raises(nx.Failure, match="damaged"):
            nx.decode_run(data[:size])


def test_progress_torn_at_any_byte_is_the_old_or_the_new(seed):
    run = some_run(random.Random(seed))
    run.attempts = 1
    old = nx.encode_run(run)
    run.attempts, run.serial, run.outcome = 2, 1, "succeeded"
    slot, at = nx.encode_progress(run), nx.SLOTS_AT + nx.SLOT_SIZE
    for size in range(len(slot) + 1):
        back = nx.decode_run(old[:at] + slot[:size] + old[at + size :])
        assert (back.args, back.attempts, back.outcome) in [
            (run.args, 1, ""),
            (run.args, 2, "succeeded"),
        ]
    assert back.attempts == 2


def test_a_log_line_cut_at_any_byte_costs_only_itself(seed, tmp_path):
    rng = random.Random(seed)
    entries = [nx.entry_for(some_run(rng), "root", "failed") for _ in range(3)]
    before, cut, after = map(nx.encode_entry, entries)
    spool = nx.Spool([str(tmp_path)], "h", "root", nx.Console())
    path = tmp_path / spool.log.name
    for size in range(len(cut)):
        for glued in (False, True):
            path.write_bytes(before + cut[:size] + after * glued)
            assert glued or spool.log.append(entries[2])
            found = [entry for entry in spool.log.entries(0) if entry.id]
            assert [found[-1].args, found[0].args] == [entries[0].args, entries[2].args]
            assert [entry.args for entry in found[1:-1]] in ([], [entries[1].args])


def test_any_command_and_environment_survive_a_restart(seed, box, host):
    rng = random.Random(seed)
    job = box.script("job", "test -e ready && cat /proc/$$/cmdline /proc/$$/environ >got")
    args = [some_bytes(rng) for _ in range(40)]
    env = {b"V" + some_bytes(rng).replace(b"=", b""): some_bytes(rng) for _ in range(40)}
    host.nx(job, *args, env=env, status=75)
    host.reboot()
    (box.home() / "ready").touch()
    host.nx("-x", "all")
    host.settle()
    got = (box.home() / "got").read_bytes().split(b"\0")
    assert got[2:42] == args and set(got[42:]) >= set(map(b"=".join, env.items()))
    assert host.events() == ["failed", "succeeded"]


def test_the_log_parser_takes_any_bytes(seed):
    rng = random.Random(seed)
    perl = b"2026-12-31 09:29:08 host=h user=u delay=1h cmd=<<a>> rc=0 logtime=2026-12-31 09:29:08"
    refused = 0
    for _ in range(3000):
        line = bytearray(
            rng.choice([perl, nx.encode_entry(nx.entry_for(some_run(rng), "u", "failed"))[:-1]])
        )
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(line))
            line[at : at + rng.randint(0, 4)] = rng.choice(
                [some_bytes(rng), b"9" * 30, b"nan", b"-"]
            )
        try:
            entry = nx.decode_entry(bytes(line))
        except ValueError:
            refused += 1
        else:
            assert nx.iso_time(entry.started) and nx.iso_time(entry.scheduled)
    assert 0 < refused < 3000


@pytest.mark.slow
@pytest.mark.sampled
def test_the_crontab_and_shell_parsers_take_any_text(seed):
    rng = random.Random(seed)

    def text(pieces, most):
        return "".join(rng.choices(pieces, k=rng.randint(0, most)))

    guarded = 0
    for _ in range(600):
        rows = [text(FIELDS, 12) + text(SHELL, 5), "* * * * * " + text(SHELL, 25)]
        rows.append("@daily " + rng.choice(SHELL) * rng.randint(1, 300) + " noexcuses x")
        dialect = rng.choice([nx.DEBIAN, nx.CRONIE, nx.BUSYBOX])
        kind = nx.BusyBoxCrontab if dialect is nx.BUSYBOX else nx.Crontab
        crontab = kind("tab", "root", 0, dialect)
        crontab.parse(os.fsencode("\n".join(rows) + "\n"), lambda _: {"HOME": "/"})
        for line in crontab.lines:
            guarded += 1
            assert all(
                isinstance(problem, str)
                for call in line.calls
                for problem in nx.call_problems(call)
            )
            form = line.form
            assert nx.Marks(form).text.endswith(line.command)
            for index in range(len(line.calls)):
                assert isinstance(form.why_steps_may_be_lost(index), str)
        assert all(re.match(r"tab line \d+: ", problem) for problem in crontab.problems)
    assert guarded > 40


@pytest.mark.parametrize("shell", ["dash", "bash"])
def test_whatever_a_real_shell_makes_of_some_words_fits_our_pattern(seed, shell, tmp_path):
    pieces = ["a", "b/", " ", " ", "'x  y'", '"$V"', "$V", "${V}", "$NONE", '"$NONE"', "''", "\\ "]
    pieces += [
        "*",
        "?",
        "[ab]",
        "~",
        "~/",
        "$(echo p q)",
        '"$(echo "p )")"',
        "`echo r`",
        "=",
        "\\$",
    ]
    pieces += ["{a,b}", "$((1+2))", '"\\a\\""', "${NONE:-d e}", " 2>/dev/null ", "#", ":"]
    rng = random.Random(seed)
    for name in "ab":
        (tmp_path / name).touch()
    env = {"V": "v  w", "HOME": "/h", "PATH": os.defpath}
    commands = [
        "noexcuses job " + "".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(300)
    ]
    script = "noexcuses() { printf '%s\\0' \"$@\"; echo; }\n" + "\n".join(commands)
    run = subprocess.run(
        [shell, "-c", script], env=env, cwd=tmp_path, capture_output=True, text=True, check=True
    )
    for command, row in zip(commands, run.stdout.splitlines(), strict=True):
        (call,) = nx.Form(command, env).calls
        assert nx.fits(call.pattern, row.split("\0")[:-1]), command
