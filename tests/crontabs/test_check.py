"""--check."""

import gzip
import json
import re

import pytest

from helpers.sandbox import NX, fake_clock, until


@pytest.mark.needs("faketime")
def test_each_guarded_line_is_shown_with_its_next_three_runs(host):
    host.use_system_crontabs()
    host.crontab("0 0 29 2 * noexcuses true", "@reboot noexcuses 'true | cat'", "* * * * * true")
    env = fake_clock("@2027-01-01 00:00:00")
    assert host.nx("--check", env=env).out.splitlines() == [
        "cron: debian; read: /var/spool/cron/crontabs /etc/crontab /etc/cron.d",
        "/var/spool/cron/crontabs/root line 2: noexcuses true",
        *(f"    next: {year}-02-29 00:00:00" for year in (2028, 2032, 2036)),
        "/var/spool/cron/crontabs/root line 3: noexcuses 'true | cat'",
    ]
    leap, *_ = json.loads(host.nx("--check", "--json", env=env).out)
    assert leap["next"][0] == "2028-02-29T00:00:00+00:00" and leap["problems"] == []


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("0 0 * * monday {nx} true\n", "bad day of week monday"),
        ("@daily {nx} true", "final newline is missing; add one"),
        ("@daily {nx} true\r\n", "Unix line ends"),
        ("@daily {nx} echo '100%'\n", r"write \%"),
        ("@daily {nx} echo $(date +%F)\n", r"write \%"),
        ("0 0 31 2 * {nx} true\n", "never fires"),
        ("0 0 * * sat-sun {nx} true\n", "never fires"),
        ("@daily noexcuses true\n", "noexcuses is not on this crontab's PATH"),
        ("@daily {nx} nosuchjob\n", "nosuchjob is not on this"),
        ("@daily cd /gone && {nx} ./job\n", "/gone, which doesn't exist"),
        ("@daily {nx} 'cd /gone && true'\n", "/gone, which doesn't exist"),
        ("@daily (cd /; {nx} true; true) 2>&1 | cat\n", "won't run after a retry"),
        ("@daily {{ {nx} true; }} | cat\n", "won't run after a retry"),
        ("@daily sh -c '{nx} true; true' | cat\n", "won't run after a retry"),
        ("@daily (cd / && {nx} true) && true\n", "won't run after a retry"),
        ("@daily [ $(id -u) = 0 ] && {nx} true\n", "its missed runs can't be found"),
        ("@daily {nx} -C $(echo x) true\n", "its missed runs can't be found"),
        ("@daily {nx} --timeout soon true\n", "its job never runs"),
        ("PYTHONHOME=/x\n@daily {nx} true\n", "noexcuses env PYTHONHOME="),
        ("@daily {nx} --once true $(date)\n", "--once=NAME"),
        ("@daily {nx} --once true\n", "needs the `fleet` setting"),
    ],
)
def test_what_will_go_wrong_is_named_with_its_line(box, host, text, remedy):
    (box.home() / "tab").write_bytes(text.format(nx=NX).encode())
    problems = host.nx("--check", "tab", status=1).err
    assert re.search(rf"(?m)^noexcuses: tab line \d: .*{re.escape(remedy)}", problems)


@pytest.mark.parametrize(
    "line", ["{nx} true; (true) | cat", "({nx} true; true) && true", "{{ {nx} true; }}; true | cat"]
)
def test_a_pipe_or_a_condition_of_another_command_is_no_problem(host, line):
    host.crontab("@daily " + line.format(nx=NX))
    assert host.nx("-q", "--check").err == ""


@pytest.mark.parametrize("setting", ["spool", "mirror"])
def test_a_folder_that_cannot_be_written(host, setting):
    host.configure(**{setting: "/var/gone"})
    assert f"the {setting} /var/gone can't be written" in host.nx("--check", status=1).err
    (row,) = json.loads(host.nx("--check", "--json", status=1).out)
    assert row["where"] is None and "/var/gone" in row["problems"][0]


def test_a_named_file(box, host):
    (box.dir / "cron.d/x").write_text(f"@daily root {NX} true\n")
    assert host.nx("--check", "/etc/cron.d/x").out.splitlines()[:2] == [
        "cron: debian; read: /etc/cron.d/x",
        f"/etc/cron.d/x line 1: {NX} true",
    ]
    for args in (("/etc/cron.d/x", "--json"), ("--json", "/etc/cron.d/x")):
        assert len(json.loads(host.nx("--check", *args).out)) == 1
    assert "gone: No such file" in host.nx("--check", "gone", status=1).err


def check(host, *commands, status, when="@daily", first=()):
    """Give what --check says on stderr of some lines, in a crontab that restarts jobs at boot."""
    host.crontab(
        *first, *(f"{when} {command}" for command in commands), "@reboot noexcuses -q -x all"
    )
    return host.nx("--check", status=status).err


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("touch $(date +%F); noexcuses true", r"write \%"),
        ("root noexcuses true", "remove root"),
        ("noexcuses echo 'open", "quote"),
        ("noexcuses sh -c 'true | cat'", "hides a failure"),
        ("noexcuses true &>log", "> file 2>&1"),
        ("noexcuses 'true &>log'", "> file 2>&1"),
        ("flock -n lock noexcuses true", "don't hold flock's lock"),
        ("noexcuses --once ls >dump", "empties"),
        ("noexcuses true >/var/gone/log", "/var/gone"),
        ("noexcuses true 2>>gone/log", "gone, which doesn't exist"),
        ("noexcuses 'cd /var && true >gone/log'", "/var/gone"),
        ("noexcuses -d soon true", "soon"),
        ("OUT=x; noexcuses true | tee $OUT", "won't run after a retry"),
        ("sh -c 'noexcuses true && date' && true", "won't run after a retry"),
        ("sh -c 'noexcuses true && date' | cat", "won't run after a retry"),
        ("(sh -c 'noexcuses true && date') && true", "won't run after a retry"),
        ("sh -c 'nice noexcuses true && date'", "won't run after a retry"),
    ],
)
def test_a_fault_in_a_line(host, command, words):
    problems = check(host, command, status=1)
    assert re.search(rf"line 2: (?!advice).*{re.escape(words)}", problems)


@pytest.mark.parametrize(
    "command",
    [
        "noexcuses true | cat",
        "noexcuses true && true",
        "sh -c 'noexcuses true && date'",
        "cd / && nice bash -c 'noexcuses true | cat' >/dev/null",
        "noexcuses true | gzip >out.gz && true",
        "noexcuses true | grep -v noise",
        "noexcuses bash -o pipefail -c 'true | cat'",
        "noexcuses --flock lock --skip-if-busy true",
        "cronic noexcuses true",
        "mkdir -p new && noexcuses true >new/log",
        ". ./settings && noexcuses unknown",
        "noexcuses '. ./settings && unknown'",
        "test -x /opt/unknown && noexcuses /opt/unknown",
        "[ -x /opt/unknown ] && noexcuses /opt/unknown",
        "echo noexcuses is installed",
    ],
)
def test_a_sound_line(host, command):
    assert check(host, command, status=0) == ""


def test_bash_knows_its_own_redirect(host):
    assert check(host, "noexcuses true &>log", first=["SHELL=/bin/bash"], status=0) == ""


@pytest.mark.parametrize(
    ("when", "command", "words"),
    [
        ("@daily", "true | noexcuses cat", "before the pipe"),
        ("@daily", "noexcuses true; echo", "after the ;"),
        ("@daily", "noexcuses -U dba true >/var/tmp/f", "a retry does so as dba"),
        ("@daily", "cd / && noexcuses -U dba true 2>>/var/tmp/f", "a retry does so as dba"),
        ("@daily", "noexcuses true || echo", "after the ||"),
        ("*/5 * * * *", "noexcuses true", "--latest"),
        ("@daily", "noexcuses true && test -e x && noexcuses ls", "if it is cut off"),
        ("@daily", "set -e; nice noexcuses true; noexcuses ls", "may skip later steps"),
        ("@daily", "if noexcuses true; then noexcuses ls; fi", "may skip later steps"),
        ("@daily", "if noexcuses true; then ls; fi", "may skip later steps"),
        ("@daily", "for n in 1 2; do noexcuses echo $n; done", "inside a group or a loop"),
        ("@daily", "mkdir -p x && cd x; noexcuses true; noexcuses ls", "its mkdir prepares"),
    ],
)
def test_what_may_be_meant_gets_advice_which_q_hides(host, when, command, words):
    (advice,) = check(host, command, when=when, status=0).splitlines()
    assert "line 2: advice: " in advice and words in advice
    assert host.nx("-q", "--check").err == ""


@pytest.mark.parametrize(("when", "option"), [("*/5", "--latest"), ("*/6", "")])
def test_a_line_that_has_latest_or_is_rarer_gets_no_advice(host, when, option):
    assert check(host, f"noexcuses {option} true", when=f"{when} * * * *", status=0) == ""


def test_the_line_that_is_advised_for_boot_ends_that_advice(host):
    line = "@daily noexcuses true"
    host.crontab(line)
    advice, boot_line = host.nx("--check").err.strip().split("add: ")
    assert "advice" in advice and "-x all" in boot_line
    host.crontab(line, boot_line)
    assert host.nx("--check").err == ""


def test_that_line_restarts_the_runs_of_the_configuration_that_was_checked(box, host, job):
    config = box.home() / "other.conf"
    config.write_text(f"spool = {box.folder('other', 0o1777)}\n")
    host.use_system_crontabs()
    host.crontab(f"@daily noexcuses -C {config} {job}")
    advice = host.nx("-C", config.name, "--check", cwd=box.home()).err
    host.nx("-C", config, job, status=75)
    host.reboot()
    job.allow()
    host.sh(advice.split("add: @reboot ")[1], cwd="/")
    until(lambda: job.successes, "the retry")


def test_problems_come_after_the_lines_and_the_advice(host):
    host.crontab("@daily noexcuses unknown", "* * * * * noexcuses true")
    *_, advice, problem = host.sh("noexcuses --check 2>&1", status=1).out.splitlines()
    assert "advice" in advice and "unknown is not on this" in problem


@pytest.mark.parametrize(
    "command",
    [
        "noexcuses cd /var && ls",
        "noexcuses . /dev/null && true",
        "flock -n lock noexcuses true",
        "flock lock noexcuses -d 5m true >>log 2>&1",
        "(cd /; noexcuses true) 2>&1 | cat",
        "{ noexcuses true; } | cat",
        "(cd / && noexcuses true) && true",
        "OUT=x; noexcuses true | tee $OUT",
        "true | noexcuses cat",
        r"date +\%F | noexcuses cat",
    ],
)
def test_a_remedy_passes_when_it_is_pasted_back(host, command):
    said = check(host, command, status=None)
    (remedy,) = re.findall(r"; write: (.*)", said)
    assert "full path" not in said
    assert check(host, remedy, status=0) == ""


@pytest.mark.parametrize(
    "command",
    [
        "(cd /; noexcuses true; true) 2>&1 | cat",
        "if noexcuses true; then noexcuses ls; fi",
        "for n in 1 2; do noexcuses true && noexcuses ls; done",
        "D=/; noexcuses true && noexcuses ls $D || echo failed",
        "timeout 1h noexcuses true || exit 1; noexcuses ls; noexcuses date",
        "nice noexcuses 'true | cat' && noexcuses ls",
    ],
)
def test_no_line_is_offered_in_which_a_job_would_lose_its_retry(host, command):
    said = check(host, command, status=None)
    assert "fails if any of them does" in said and "write:" not in said


def test_a_remedy_is_the_line_that_convert_writes(host):
    said = check(host, f"{NX} cd /var && true | cat", status=1)
    converted = host.nx("--convert", "-", input="@daily cd /var && true | cat\n").out
    assert converted.splitlines()[0] == "@daily " + said.split("; write: ")[1].strip()


def test_a_remedy_keeps_the_options_and_the_input(host):
    said = check(host, "noexcuses -d 5m cd /var && cat%one%two", status=1)
    assert re.search(r"write: noexcuses -d 5m .*%one%two$", said)


def test_the_remedy_for_a_shared_file_puts_the_redirect_behind_the_wrapper(host):
    (remedy,) = re.findall(r"; write: (.*)", check(host, "noexcuses --once ls >dump", status=1))
    (problem,) = check(host, remedy, status=1).splitlines()
    assert "--once" in remedy and "`fleet` setting" in problem


def test_a_remedy_does_not_repeat_a_job_whose_filter_finds_nothing(box, host):
    job = box.job(allowed=True)
    said = check(host, f"noexcuses cd /var && {job} | grep -v noise", status=1)
    host.sh(said.split("; write: ")[1], status=None)
    assert len(job.successes) == 1 and not host.states()


@pytest.mark.parametrize("args", [(), ("/etc/cron.d/app.cron",)], ids=["found", "named"])
def test_a_file_whose_name_cron_skips(box, host, args):
    (box.dir / "cron.d/app.cron").write_text(f"@daily root {NX} true\n")
    assert "/etc/cron.d/app.cron: cron skips it" in host.nx("--check", *args, status=1).err


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(b"@daily noexcuses true\n", mtime=0),
        "@daily noexcuses true\n".encode("utf-16"),
        b"\xff\xfe\x1b[2J noexcuses ((( '\n* * noexcuses\n",
        b"Dear all,\nthis is no crontab.\n",
    ],
    ids=["gzip", "utf-16", "garbled", "prose"],
)
def test_a_file_that_is_no_crontab_is_named_and_left_alone(box, host, data):
    path = box.home() / "tab"
    path.write_bytes(data)
    result = host.nx("--check", "tab", status=1)
    assert result.out in ("", "cron: debian; read: tab\n")
    assert result.err.startswith("noexcuses: tab")
    assert all(message.isprintable() for message in result.err.splitlines())
    assert path.read_bytes() == data and not host.spooled()


def test_a_program_that_is_missing_at_its_full_path_is_named_as_that(host):
    assert "/usr/bin/nothing is missing or not" in check(
        host, "noexcuses /usr/bin/nothing", status=1
    )


@pytest.mark.parametrize(
    "row",
    ["@daily noexcuses echo 'open", "0 0 31 2 * noexcuses true", "@daily noexcuses --ok x ls"],
)
def test_a_line_whose_job_never_runs_is_broken(host, row):
    host.crontab(row)
    assert host.nx("--status", status=1).out.splitlines()[1].startswith("broken")
