"""How each cron reads a crontab, as far as that shows without a daemon."""

import json
import os
from pathlib import Path

import pytest

from helpers.sandbox import NX, fake_clock, minute_ago, schedule

CRONS = ("debian", "cronie", "busybox")
DAILY = "0 2 * * * "


def install(host, cron, text):
    """Give root a crontab of exactly this text, in the folder of that cron."""
    host.configure(cron=cron)
    host.use_system_crontabs()
    path = host.crontab()
    path.write_text(text)
    return path


def check(host, **options):
    """Give the commands of the guarded lines that --check finds, and all its problems."""
    rows = json.loads(host.nx("--check", "--json", status=None, **options).out)
    problems = [problem for row in rows for problem in row["problems"]]
    return [row["command"] for row in rows if row["where"]], "\n".join(problems)


def variables(host, cron, *rows):
    """Give the variables of a line that follows some rows."""
    install(host, cron, "".join(f"{row}\n" for row in (*rows, f"{DAILY}/usr/bin/env")))
    shown = host.nx("--run", "/usr/bin/env").out
    return dict(row.split("=", 1) for row in shown.splitlines())


def convert(host, text):
    return host.nx("--convert", "-", input=text)


def test_a_bad_name_of_a_cron_is_refused(host):
    host.configure(cron="fcron")
    assert "write debian, cronie or busybox" in host.nx("--check", status=None).err


@pytest.mark.parametrize(
    ("cron", "mode", "is_read"),
    [
        ("debian", 0o644, False),
        ("cronie", 0o644, True),
        ("cronie", 0o700, False),
        ("busybox", 0o777, True),
    ],
)
def test_the_mode_of_a_crontab(host, cron, mode, is_read):
    install(host, cron, f"{DAILY}{NX} true\n").chmod(mode)
    commands, problems = check(host)
    assert bool(commands) == is_read
    assert ("cron skips it" in problems) != is_read


@pytest.mark.needs("root")
def test_busybox_skips_a_crontab_that_is_not_roots(host):
    install(host, "busybox", "")
    path = host.crontab(f"{DAILY}{NX} true", user="dba")
    assert check(host) == (
        [],
        "/var/spool/cron/crontabs/dba: cron skips it; it must belong to root",
    )
    os.chown(path, 0, 0)
    assert check(host) == ([f"{NX} true"], "")


@pytest.mark.parametrize(
    ("cron", "names"),
    [("debian", ["plain"]), ("cronie", ["app.cron", "plain"]), ("busybox", [])],
)
def test_which_names_in_cron_d_are_read(box, host, cron, names):
    install(host, cron, "")
    for name in ("plain", "app.cron", ".hidden", "old~", "app.rpmsave", "app.rpmnew"):
        (box.dir / "cron.d" / name).write_text(f"{DAILY}root {NX} echo {name}\n")
    assert [command.split()[-1] for command in check(host)[0]] == names


def test_busybox_has_no_system_crontabs(host):
    install(host, "busybox", "")
    Path("/etc/crontab").write_text(f"{DAILY}root {NX} true\n")
    assert host.nx("--check").out == "cron: busybox; read: /var/spool/cron/crontabs\n"
    for action in ("--check", "--convert"):
        assert "reads no system crontabs" in host.nx(action, "/etc/crontab", status=1).err


@pytest.mark.parametrize(
    ("cron", "effect"),
    [("debian", "whole file"), ("cronie", "drops this line"), ("busybox", "keeps the line")],
)
def test_a_bad_line(host, cron, effect):
    install(host, cron, f"0 25 * * * {NX} echo bad\n{DAILY}{NX} echo good\n")
    commands, problems = check(host)
    assert "bad hour" in problems
    assert effect in problems and f"{NX} echo good" in commands
    assert (f"{NX} echo bad" in commands) == (cron == "busybox")


@pytest.mark.parametrize(("cron", "count"), [("cronie", 1), ("busybox", 2)])
def test_no_final_newline(host, cron, count):
    install(host, cron, f"{DAILY}{NX} echo one\n{DAILY}{NX} echo two")
    commands, problems = check(host)
    assert len(commands) == count
    assert ("final newline" in problems) == (cron == "cronie")


@pytest.mark.parametrize(
    ("cron", "command", "output"),
    [
        ("debian", r"shown 'a\%b' 'c\\d'%in%put", "a%b\nc\\d\nin\nput\n"),
        ("cronie", r"shown 'a\%b' 'c\\d'%in%put", "a%b\nc\\\\d\nin\nput\n"),
        ("busybox", r"shown 'a\%b' 'c\\d'%in%put", "a\\%b\nc\\\\d%in%put\n"),
        ("debian", "shown a#b", "a#b\n"),
        ("cronie", "shown a#b", "a#b\n"),
        ("busybox", "shown a#b", "a\n"),
        ("busybox", "shown a \\\nb", "a\nb\n"),
        ("cronie", "-n shown a", "a\n"),
    ],
)
def test_the_arguments_and_input_of_a_command(box, host, cron, command, output):
    program = box.script("shown", r'printf "%s\n" "$@"; cat')
    install(host, cron, f"{DAILY}{command.replace('shown', program)}\n")
    assert host.nx("--run", "shown").out == output


def test_busybox_cuts_a_word_at_a_hash_which_is_a_problem_unlike_a_comment(host):
    install(host, "busybox", f"{DAILY}{NX} echo a # why\n{DAILY}{NX} echo b#c\n")
    commands, problems = check(host)
    assert commands == [f"{NX} echo a", f"{NX} echo b"]
    assert "line 2: BusyBox's crond cuts it" in problems and "line 1" not in problems


@pytest.mark.needs("root")
def test_under_cronie_only_root_may_begin_a_line_with_a_dash(host):
    install(host, "cronie", f"-{DAILY}{NX} echo root\n")
    host.crontab(f"-{DAILY}{NX} echo dba", user="dba")
    commands, problems = check(host)
    assert commands == [f"{NX} echo root"]
    assert "dba line 2: only root" in problems


def test_cronies_variables(host):
    env = variables(host, "cronie", "COLOUR = 'dark red'", "EMPTY=", "USER=eve", "LOGNAME=eve")
    assert (env["COLOUR"], env["EMPTY"]) == ("dark red", "")
    assert env["USER"] == env["LOGNAME"] == "root"
    assert "/usr/sbin" in env["PATH"].split(":")
    assert check(host) == ([], "")


def test_debians_cron_lets_a_crontab_set_user_but_not_logname(host):
    env = variables(host, "debian", "USER=eve", "LOGNAME=eve")
    assert (env["USER"], env["LOGNAME"], env["PATH"]) == ("eve", "root", "/usr/bin:/bin")


@pytest.mark.needs("bash")
def test_busybox_takes_only_the_shell_from_a_crontab(host):
    env = variables(host, "busybox", "COLOUR=red", "MAILTO=dba", "SHELL=/bin/bash", "USER=eve")
    assert not {"COLOUR", "MAILTO"} & env.keys()
    assert (env["SHELL"], env["USER"], env["LOGNAME"]) == ("/bin/bash", "root", "root")
    advice = host.nx("--check").err
    assert [f"line {n}: BusyBox's crond ignores it" in advice for n in (1, 2, 3, 4)] == [
        True,
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(("release", "status"), [("12.5", 1), ("13.0", 0)])
def test_an_empty_value_needs_no_quotes_from_debian_13_on(host, release, status):
    Path("/etc/debian_version").write_text(f"{release}\n")
    install(host, "debian", f"MAILTO=\n{DAILY}{NX} true\n")
    assert ("needs quotes" in host.nx("--check", status=status).err) == bool(status)


@pytest.mark.parametrize(
    ("cron", "service", "is_used"),
    [
        ("debian", "cron", True),
        ("cronie", "crond", True),
        ("cronie", "cronie", True),
        ("cronie", "cron", False),
        ("busybox", "crond", False),
    ],
)
def test_variables_from_pam(box, host, cron, service, is_used):
    for name in ("cron", "crond", "cronie"):
        Path("/etc/pam.d", name).unlink(missing_ok=True)
    Path("/etc/pam.d", service).write_text("session include shared\n")
    Path("/etc/pam.d/shared").write_text("session required pam_env.so\n")
    Path("/etc/environment").write_text("REGION=north\n")
    Path("/etc/security/pam_env.conf").write_text(
        'BASE DEFAULT="/opt/my db"\n'
        "DATA DEFAULT=${BASE}/data\n"
        "CACHE DEFAULT=/none OVERRIDE=@{HOME}/cache\n"
    )
    env = variables(host, cron)
    found = [env.get(name) for name in ("REGION", "BASE", "DATA", "CACHE")]
    wanted = ["north", "/opt/my db", "/opt/my db/data", f"{box.home()}/cache"]
    assert found == (wanted if is_used else [None] * 4)


@pytest.mark.needs("root")
@pytest.mark.parametrize(("cron", "folder"), [("debian", "/"), ("busybox", "/var/spool/cron")])
def test_where_a_job_starts_if_home_is_missing(box, host, cron, folder):
    install(host, cron, "")
    os.chown(host.crontab(f"{DAILY}pwd", user="dba"), 0, 0)
    box.home("dba").rmdir()
    assert host.nx("--run", "pwd").out == f"{folder}\n"


@pytest.mark.parametrize(
    ("cron", "place", "link", "is_read"),
    [
        ("debian", "user", os.link, False),
        ("debian", "user", os.symlink, False),
        ("debian", "system", os.link, False),
        ("debian", "system", os.symlink, True),
        ("cronie", "user", os.link, False),
        ("cronie", "user", os.symlink, True),
        ("cronie", "system", os.link, True),
    ],
)
def test_a_crontab_that_is_a_link(box, host, cron, place, link, is_read):
    user = "root " if place == "system" else ""
    original = install(host, cron, f"{DAILY}{user}{NX} true\n").rename(box.dir / "original")
    link(original, box.dir / "cron.d/job" if user else host.crontabs / "root")
    commands, problems = check(host)
    assert (bool(commands), "as it is a link" in problems) == (is_read, not is_read)


def test_cronie_starts_no_job_if_home_is_missing(box, host):
    install(host, "cronie", "")
    host.crontab(f"{schedule(minute_ago(5))} noexcuses true", user="dba")
    box.home("dba").rmdir()
    assert host.missed() == []
    assert "HOME" in host.nx("-d", "--unsure", "-M", "1h").err
    assert "HOME" in host.nx("--check", status=1).err


@pytest.mark.parametrize("cron", CRONS)
def test_weekday_7_is_a_problem_only_under_busybox(host, cron):
    install(host, cron, f"0 2 * * 7 {NX} true\n")
    result = host.nx("--check", status=int(cron == "busybox"))
    assert ("write Sunday as 0" in result.err) == (cron == "busybox")


@pytest.mark.needs("faketime")
@pytest.mark.parametrize(("now", "count"), [("02:20", 0), ("02:35", 1)])
def test_a_run_is_not_missed_until_its_random_delay_is_over(host, now, count):
    host.configure(cron="cronie")
    host.crontab("RANDOM_DELAY=30", f"{DAILY}noexcuses true")
    os.utime(host.crontabs / "root", (0, 0))
    assert len(host.missed(env=fake_clock(f"@2027-01-05 {now}:00"))) == count


@pytest.mark.parametrize("cron", CRONS)
@pytest.mark.parametrize(
    "command", [r"shown 'a\%b' 'c\\d'", "shown 5%in%put", "shown a | cat # why", "shown a; shown b"]
)
@pytest.mark.crossed
def test_a_converted_line_does_the_same_and_is_not_converted_again(box, host, cron, command):
    program = box.script("shown", r'printf "%s\n" "$@"; cat')
    text = f"{DAILY}{command.replace('shown', program)}\n"
    path = install(host, cron, text)
    before = host.nx("--run", "shown").out
    converted = convert(host, text).out
    assert converted.startswith(f"{DAILY}{NX} ")
    assert convert(host, converted).out == converted
    path.write_text(converted)
    assert host.nx("--run", "shown").out == before
    assert host.events()[-1] == "succeeded"


def test_conversion_keeps_cronies_options_in_front(host):
    host.configure(cron="cronie")
    converted = convert(host, f"-{DAILY}-n /opt/dump\n").out
    assert converted.splitlines()[0] == f"-{DAILY}-n {NX} /opt/dump"
    assert convert(host, converted).out == converted


def test_conversion_leaves_a_continued_line_of_busybox_alone(host):
    host.configure(cron="busybox")
    text = f"{DAILY}/opt/dump \\\n  --all\n"
    result = convert(host, text)
    assert result.out.startswith(text) and "goes on in the next line" in result.err
