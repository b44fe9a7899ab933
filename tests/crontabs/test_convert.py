"""--convert: what it writes, what it leaves alone, and what a converted line does on failure."""

import random
from pathlib import Path

import pytest

import noexcuses
from helpers.sandbox import NX, lines

DAILY = "0 2 * * * "


def convert(host, text, **options):
    return host.nx("--convert", "-", input=text, **options)


def converted(host, command):
    """Give a command as --convert writes it."""
    result = convert(host, f"{DAILY}{command}\n")
    assert all("a retry begins at its first step" in row for row in result.err.splitlines())
    return result.out.splitlines()[0].removeprefix(DAILY)


def boot_lines(text):
    return [row for row in text.splitlines() if row.startswith("@reboot")]


def finish(host):
    host.nx("-x", "all")
    host.settle()


@pytest.mark.needs("root", "crontab")
def test_it_prints_the_users_crontab_and_installs_nothing(host):
    host.use_system_crontabs()
    path = host.crontab(f"{DAILY}/opt/dump")
    before = path.read_bytes()
    assert f"{DAILY}{NX} /opt/dump" in host.nx("--convert").out.splitlines()
    assert path.read_bytes() == before


def test_a_file_converts_like_stdin_and_is_not_touched(box, host):
    text, path = f"{DAILY}/opt/dump\n", box.home() / "old"
    path.write_text(text)
    assert host.nx("--convert", "old").out == convert(host, text).out != text
    assert path.read_text() == text


def test_the_wrapper_has_its_full_path_however_it_was_called(box, host):
    result = host.sh("../bin/noexcuses --convert -", input=f"{DAILY}/opt/dump\n")
    wrapper = Path(result.out.split()[5])
    assert wrapper.is_absolute() and wrapper.samefile(NX)


def test_nothing_but_the_commands_changes(host):
    rows = [
        "# caf\udce9: 0 2 * * * /opt/old",
        "",
        'MAILTO = "ops"  ',
        " \t",
        "  0\t2  * *   mon\t@/opt/dump   --all  # it's nightly",
        "15 3 * * * @/opt/send 100\\% 'a\\\\b'%it's % input | too\\%",
    ]
    text = "\n".join(rows) + "\n"
    output = convert(host, text.replace("@", "")).out
    assert output.startswith(text.replace("@", f"{NX} "))
    assert len(output.splitlines()) == len(rows) + 1


def test_a_second_conversion_changes_nothing(host):
    commands = ["dump", "cd a && dump 'x' | gzip > f", "flock -n l dump", "a; b", "a | grep -v x"]
    once = convert(host, "".join(f"{DAILY}{command}\n" for command in commands)).out
    assert all(NX in row for row in once.splitlines())
    assert convert(host, once).out == once


def test_a_system_crontab_keeps_its_users_whether_or_not_they_exist(host):
    Path("/etc/cron.d/app").write_text(f"{DAILY}root /opt/a\n{DAILY}stranger\t/opt/b\n")
    first, second, boot = host.nx("--convert", "/etc/cron.d/app").out.splitlines()
    assert first == f"{DAILY}root {NX} /opt/a"
    assert second == f"{DAILY}stranger\t{NX} /opt/b"
    assert boot.startswith(f"@reboot root {NX} ")


def test_a_converted_line_still_runs_in_the_crontabs_shell(host):
    text = f"SHELL=/bin/bash\n{DAILY}cd / && echo {{a,b}} | cat\n"
    command = convert(host, text).out.splitlines()[1].removeprefix(DAILY)
    assert command.startswith(NX)
    assert host.sh(command, shell="bash", env={"SHELL": "/bin/bash"}).out == "a b\n"


@pytest.mark.parametrize(
    "command",
    [
        "cd nas && echo data > copy",
        "echo data > nas/copy",
        "cat nas/source | gzip > packed && gunzip < packed > nas/copy",
        ". nas/settings && echo $WORD > nas/copy",
    ],
)
def test_a_failure_of_any_part_of_the_work_is_retried(box, host, command):
    host.sh(converted(host, command), status=75)
    host.sh("mkdir nas; echo data > nas/source; echo WORD=data > nas/settings")
    finish(host)
    assert lines(box.home() / "nas/copy") == ["data"]


@pytest.mark.parametrize(
    "condition", ["test -e absent &&", "[ -e absent ] &&", "command -v absent &&", "[ -d / ] ||"]
)
def test_a_condition_that_says_not_now_is_not_retried(host, job, condition):
    command = converted(host, f"{condition} {job}")
    assert command == f"{condition} {NX} {job}"
    host.sh(command, status=None)
    assert job.starts == [] and host.states() == []


@pytest.mark.parametrize(
    "shape",
    ["{} | grep -v x", "cd / && {} | grep -v x | cat > ~/kept", "{} && grep x /dev/null | wc -l"],
)
def test_a_filter_that_finds_nothing_is_no_failure(box, host, shape):
    job = box.job(allowed=True)
    host.sh(converted(host, shape.format(job)), status=None)
    assert len(job.successes) == 1 and host.events() == ["succeeded"]


def test_a_failure_in_front_of_a_filter_is_retried(box, host):
    job = box.job(body="echo noise; test -e allowed && echo news")
    host.sh(converted(host, f"{job} | grep -v noise >> {box.home()}/kept"), status=None)
    job.allow()
    finish(host)
    assert len(job.successes) == 1 and lines(box.home() / "kept") == ["news"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("@reboot /opt/server", "boot"),
        (f"{DAILY}/opt/dump &> log", "&>"),
        (f"{DAILY}/opt/dump | head -1 > first", "head"),
        (f"{DAILY}grep ERROR log", "grep"),
        (f"{DAILY}/opt/dump 'open", "not closed"),
        (f"{DAILY}/opt/dump {'x' * 985}", "longer"),
        (f"{DAILY}./build && cd app || rm -r cache", "directory"),
        (f"{DAILY}. ./env; test -e x && /opt/a || /opt/b", "a test"),
        (f"{DAILY}nice flock -n lock /opt/dump", "busy lock"),
        (f"{DAILY}cd app && flock -n lock /opt/dump", "busy lock"),
        (f"{DAILY}/opt/upgrade && reboot", "shutdown"),
        (f"{DAILY}service app stop && /opt/dump; service app start", "stop"),
        (f"{DAILY}pgrep server || /opt/server &", "daemon"),
        (f"{DAILY}pgrep server || /opt/server", "daemon"),
        (f"{DAILY}cd app && nohup ./server > log & disown", "daemon"),
        (f"{DAILY}. ./env; /opt/a & /opt/b", "background"),
        (f"{DAILY}nc -z db 5432 || service db restart", "probes"),
        (f"{DAILY}rm data.db", "removes"),
        (f"{DAILY}cd app && sudo rm -r cache; echo gone", "removes"),
        (f"{DAILY}killall worker", "kills"),
        (f"{DAILY}cd app && /opt/dump; echo $?", "directory"),
        (f"{DAILY}/opt/dump $(date -d 'last friday')", "date"),
        (f"{DAILY}ssh far '/opt/dump > $(date -I)'", "another shell"),
        (f"{DAILY}D=$(date -I) && /opt/dump $D || echo $D", "date"),
        (f"{DAILY}/opt/dump && touch /var/done-$(date -I)", "date"),
        (f"{DAILY}/opt/dump > $(date -I) || rm $(date -I)", "date"),
        (f"{DAILY}/opt/dump > $($DATE +\\%F)", "date"),
        (f"{DAILY}/opt/dump > $(env TZ=UTC date -I)", "date"),
        (f"{DAILY}/opt/report | mail me && rm -f queue", "mail"),
        (f"{DAILY}/opt/report | mail -s $(date -I) me", "mail"),
        (f"{DAILY}/opt/dump | curl --data-binary @- http://far/", "curl"),
        (f"{DAILY}/opt/dump && wget -q http://far/", "wget"),
        (f"{DAILY}/opt/dump && rm old", "rm -f"),
        (f"{DAILY}rm -f b/* && /opt/dump", "repeat its rm"),
        (f"{DAILY}mv log log.1 && /opt/restart", "repeat its mv"),
        (f"{DAILY}m=$(/opt/dump); curl -d $m http://far/$?", "hide"),
        (f"{DAILY}run-one /opt/dump && curl http://far/", "busy lock"),
        (f"{DAILY}flock -n lock /opt/dump || /opt/alert", "busy lock"),
        (f"{DAILY}curl -f http://far/ || /opt/restart", "probes"),
        (f"{DAILY}root /opt/dump", "--system"),
        (f"{DAILY}nice cronic /opt/dump", "cronic"),
        (f"{DAILY}touch $(date +%F)", "write \\%"),
        (f"{DAILY}/opt/dump > part.$$; /opt/report $$", "$$"),
        (f"{DAILY}/opt/a & /opt/b & wait", "background"),
        (f"SHELL=/bin/tcsh\n{DAILY}/opt/dump", "tcsh"),
    ],
    ids=lambda text: text[-20:],
)
def test_an_unsafe_line_stays_with_its_reason(host, row, reason):
    result = convert(host, f"{DAILY}/opt/fine\n{row}\n")
    assert result.out.startswith(f"{DAILY}{NX} /opt/fine\n{row}\n")
    (warning,) = result.err.splitlines()
    assert f"line {len(row.splitlines()) + 1}:" in warning and reason in warning


def test_a_program_with_the_name_of_a_builtin_is_a_job(host):
    assert converted(host, "bin/export orders") == f"{NX} bin/export orders"


@pytest.mark.parametrize("tail", ["&2>/dev/null", "& disown"])
def test_what_only_tidies_after_a_background_job_is_no_job(host, tail):
    assert converted(host, f"cd app && ./build {tail}") == f"{NX} 'cd app && ./build' {tail}"


def test_a_fallback_keeps_its_folder(host):
    assert (
        converted(host, "cd app && ./build || rm -r tmp") == f"cd app && {NX} ./build || rm -r tmp"
    )


def test_the_line_for_boot_restarts_jobs(host, job):
    (row,) = boot_lines(convert(host, f"{DAILY}{job}\n").out)
    host.fail(job)
    host.reboot()
    job.allow()
    host.sh(row.removeprefix("@reboot"), status=None)
    host.settle()
    assert len(job.successes) == 1


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/etc/cron.d/restart", "@reboot root noexcuses -x all\n"),
        ("/etc/default/noexcuses", "RESTART=yes\n"),
    ],
)
def test_no_line_for_boot_is_added_if_the_system_restarts_jobs(host, path, text):
    Path(path).write_text(text)
    assert convert(host, f"{DAILY}/opt/dump\n").out == f"{DAILY}{NX} /opt/dump\n"


def test_no_line_for_boot_is_added_without_a_job(host):
    assert convert(host, "# nothing yet\n").out == "# nothing yet\n"


def test_frequent_lines_are_named_once(host):
    schedules = ["* * * * *", "@hourly", "0,30 * * * *"]
    result = convert(host, "".join(f"{schedule} /opt/poll\n" for schedule in schedules))
    (warning,) = result.err.splitlines()
    assert "line 1, 3:" in warning and "--latest" in warning
    assert "--latest" not in result.out


def test_a_line_with_several_steps_is_named(host):
    result = convert(host, f"{DAILY}cd a && /opt/dump\n{DAILY}/opt/bill && /opt/send\n")
    (warning,) = result.err.splitlines()
    assert "line 2: a retry begins at its first step" in warning


SYSTEM_FILES = [
    f"{DAILY}root /opt/a\n",
    f"{DAILY}stranger /opt/a\n{DAILY}www-stranger cd /srv && ./b\n",
    f"SHELL=/bin/sh\n{DAILY}stranger php /srv/a.php\n",
]


@pytest.mark.parametrize("text", SYSTEM_FILES)
@pytest.mark.parametrize("action", ["--convert", "--check"])
def test_a_user_column_needs_its_flag(host, action, text):
    result = host.nx(action, "-", input=text, status=1)
    assert "--system" in result.err and result.out == ""


def test_a_system_file_that_is_not_installed_is_converted_and_checked(box, host):
    text = f"{DAILY}root sync\n{DAILY}stranger cd /srv && ./b\n"
    output = host.nx("--convert", "-", "--system", input=text).out
    assert output.splitlines()[:2] == [
        f"{DAILY}root {NX} sync",
        f"{DAILY}stranger {NX} 'cd /srv && ./b'",
    ]
    assert boot_lines(output)[0].startswith(f"@reboot root {NX} ")
    (box.home() / "app").write_text(output)
    assert host.nx("--check", "app", "--system").err == ""
    assert host.nx("--system", "--convert", "app").out == output


@pytest.mark.needs("root", "crontab")
def test_the_header_of_an_installed_crontab_is_left_out_as_crontab_does(host):
    host.use_system_crontabs()
    host.run("crontab", "-", input=f"{DAILY}{NX} true\n")
    assert host.nx("--convert").out.startswith(host.run("crontab", "-l").out)
    assert "/root line 1: " in host.nx("--check").out


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"Dear colleague,\nhere is the crontab.\n", "line 1"),
        (b"61 2 * * * /opt/dump\n", "line 1"),
        (b"0 2 * * * /opt/dump\r\n", "Unix line ends"),
        (b"0 2 * * * /opt/dump", "newline"),
        ("0 2 * * * /opt/dump\n".encode("utf-16"), "text"),
        (b"\x7fELF\0" + random.Random(0).randbytes(5000), "text"),
    ],
    ids=["prose", "schedule", "dos", "cut", "utf-16", "binary"],
)
def test_a_garbled_file_gets_a_message_and_no_change(box, host, data, reason):
    path = box.home() / "garbled"
    path.write_bytes(data)
    result = host.nx("--convert", path, status=1)
    assert "garbled" in result.err and reason in result.err
    assert NX not in result.out and path.read_bytes() == data


def test_a_missing_file_is_an_error(host):
    result = host.nx("--convert", "absent", status=1)
    assert "absent" in result.err and result.out == ""


def test_a_job_behind_anothers_or_exit_runs_after_that_ones_retry(box, host):
    first, second = box.job("first"), box.job("second", allowed=True)
    host.sh(converted(host, "first || exit 1; second"), status=75)
    assert not second.starts
    first.allow()
    finish(host)
    assert len(first.successes) == len(second.successes) == 1


@pytest.mark.parametrize(
    "command",
    [
        ". ./settings; false || true; job || { echo failed; exit 1; }; after",
        "set -e; cd .; job; after",
    ],
)
def test_a_semicolon_in_the_quotes_hides_no_failure(box, host, job, command):
    after = box.job("after", allowed=True)
    (box.home() / "settings").write_text("test -e gone && WORD=set\n")
    host.sh(converted(host, command), status=75)
    job.allow()
    finish(host)
    assert len(job.successes) == len(after.starts) == 1


@pytest.mark.parametrize(
    "command",
    [
        "cd . && job; after",
        "job > f; after f; rm -f f",
        ". ./env; job && echo done; after",
        ". ./env; test -e gone || job; after",
        ". ./env; job || alert; after",
        ". ./env; a || b && c",
        "sh -c 'job | gzip > f'",
    ],
)
def test_a_line_that_would_hide_a_failure_is_refused(command):
    converter = noexcuses.Converter(command, {}, "noexcuses")
    with pytest.raises(noexcuses.Failure, match=r"hides? (a|the) failure"):
        converter.plan()
