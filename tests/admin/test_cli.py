"""The command line, the configuration files and the manual."""

import html.parser
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.sandbox import NX, REPO, lines

USAGE = "usage: noexcuses [options] [--] cmd args...\n"


def delay_of(host, *args, **options):
    """Run a job, and give the delay that it logged and the warnings."""
    result = host.nx(*args, "true", **options)
    return re.search(r" delay=(\S+)", lines(host.log_path())[-1])[1], result.err


def test_options_end_at_the_command(host):
    assert host.nx("echo", "-l", "--help").out == "-l --help\n"
    assert host.nx("-q", "--", "echo", "--", "x").out == "-- x\n"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "no command"),
        (["-z"], "unknown option -z"),
        (["--time", "1s", "true"], "unknown option --time"),
        (["-q-latest", "true"], "unknown option"),
        (["-d"], "-d needs a value"),
        (["-l", "-p"], "exclude one another"),
        (["-k", "1", "-k", "2"], "only once"),
        (["-l", "true"], "takes no command"),
        (["-D"], "-D needs"),
        (["-D", "-l"], "-D needs"),
        (["--json", "true"], "--json needs"),
        (["-M", "1x"], "bad period 1x"),
        (["-R", "401d"], "400 days"),
        (["-M", "9" * 5000], "bad period"),
        (["--history", "-1"], "bad period"),
        (["-H", "a/b", "-l"], "bad host"),
        (["-A", "cron1"], "another host"),
        (["--timeout", "soon", "true"], "--timeout: bad period"),
        (["--timeout", "0", "true"], "at least 1s"),
        (["--backoff", "1m1h", "true"], "--backoff: bad period"),
        (["--expire=x", "true"], "--expire: bad period"),
        (["--jitter", "1.5", "true"], "--jitter: bad period"),
        (["--ok", "256", "true"], "--ok: bad exit statuses"),
        (["--lock", " ", "true"], "--lock: the value is empty"),
        (["--notify", "", "true"], "--notify: the value is empty"),
        (["--once=", "true"], "needs a value"),
        (["--silent=yes", "true"], "takes no value"),
        (["--skip-if-busy", "true"], "needs --lock"),
        (["--latest", "-l"], "is for a job"),
    ],
)
def test_a_usage_error_names_its_cause(host, args, cause):
    result = host.nx(*args, status=2)
    assert result.err.startswith("noexcuses: ") and result.err.endswith(USAGE)
    assert cause in result.err
    assert not host.log_path().exists()


@pytest.mark.parametrize(
    ("args", "delay"),
    [(["-d5m"], "5m"), (["-qd", "90"], "1m30s"), (["-vd1D2H3M4S"], "1d2h3m4s"), ([], "1h")],
)
def test_periods(host, args, delay):
    assert delay_of(host, *args) == (delay, "")


@pytest.mark.parametrize("period", ["5x", "1m1h", "m", "-1", "1h30", "٣s"])
def test_a_bad_delay_warns_and_the_job_runs(host, period):
    delay, warning = delay_of(host, "-d", period, env={"LANG": "C.UTF-8"})
    assert delay == "1h" and "bad period" in warning and period in warning
    assert delay_of(host, "-q", "-d", period) == ("1h", "")


def test_later_settings_win(box, host):
    host.configure(delay="1m")
    assert delay_of(host)[0] == "1m"
    other = box.dir / "other.conf"
    other.write_text("delay = 2m\n")
    assert delay_of(host, "-C", other)[0] == "2m"
    (box.home() / ".noexcusesrc").write_text("delay = 3m\n")
    assert delay_of(host, "-C", other)[0] == "3m"
    assert delay_of(host, "-d", "4m")[0] == "4m"


def test_usr_local_etc_stands_in_for_etc(box, host):
    if not os.path.isdir("/usr/local/etc"):
        box.overlay("/usr/local")
        os.mkdir("/usr/local/etc")
    Path("/usr/local/etc/noexcuses.conf").write_text("delay = 7m\n")
    assert delay_of(host)[0] == "1h"
    host.sh("umount /etc/noexcuses.conf; rm /etc/noexcuses.conf; noexcuses true")
    assert " config=/usr/local/etc/noexcuses.conf delay=7m " in lines(host.log_path())[-1]


@pytest.mark.parametrize(
    "text",
    [
        b"DELAY=5M",
        b"\xef\xbb\xbfdelay = 5m\r\n\r\n",
        b"# a comment\r\t delay\t=\t'5m'  # it's short\r",
        b'delay = "5 m"\npslong = ps -lp\nPSFULL = ps -fp\n# caf\xe9\n',
    ],
)
def test_a_file_as_people_save_it(host, text):
    host.conf.write_bytes(text)
    assert delay_of(host) == ("5m", "")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("delay 5m", "expected `name = value`"),
        ("dleay = 5m", "unknown setting dleay"),
        ("delay = soon", "bad period soon"),
        ("spool = relative", "absolute path"),
        ("timeout = 0", "timeout: bad period"),
        ("ok = many", "ok: bad exit statuses"),
        ("silent = perhaps", "write yes or no"),
        ("fleet = http://:hunter2@db", "must begin with redis://"),
        ("fleet redis://:hunter2@db?a=b", "expected `name = value`"),
    ],
)
def test_a_bad_line_warns_and_the_rest_counts(host, line, cause):
    host.conf.write_text(f"\n{line}\ndelay = 9m\n")
    delay, warning = delay_of(host)
    assert delay == "9m" and "/etc/noexcuses.conf line 2: " in warning and cause in warning
    assert "hunter2" not in warning


def test_a_configuration_that_cannot_be_read_does_not_stop_the_job(box, host):
    os.mkfifo(box.dir / "fifo")
    (box.dir / "huge").write_bytes(b"#" * (4 * 2**20 + 1))
    (box.dir / "wide").write_text("delay = 5m\n", encoding="utf-16")
    causes = {"gone": "No such file", "fifo": "regular file", "huge": "4 MiB", "wide": "UTF-16"}
    for name, cause in causes.items():
        delay, warning = delay_of(host, "-C", box.dir / name)
        assert delay == "1h" and name in warning and cause in warning


@pytest.mark.slow
def test_the_example_holds_every_setting_at_its_default(host):
    import noexcuses

    text = re.sub(r"(?m)^#(?=\w)", "", (REPO / "noexcuses.conf.example").read_text())
    names = {name for name, setting in noexcuses.SETTINGS.items() if setting.in_file}
    assert set(re.findall(r"(?m)^(\w+) =", text)) == names
    host.conf.write_text(text)
    assert delay_of(host) == ("1h", "")
    config = noexcuses.system_config(str(host.conf), "/", noexcuses.Console())
    changed = {k for k, v in vars(config).items() if v != getattr(noexcuses.Config, k, v)}
    assert changed == {"config"}
    assert all(name in host.nx("-m").out for name in names)


def test_help_and_version(host):
    text = host.nx("-h").out
    assert text.startswith(USAGE) and text == host.nx("--help").out
    assert text.index("  -d ") < text.index("  -l ") < text.index("  -A ") < text.index("--timeout")
    assert re.fullmatch(r"noexcuses-\d+\.\d+\.\d+\n", host.nx("-V").out)
    manual = host.nx("-m").out
    for flag in re.findall(r"(?<= )--?[A-Za-z][\w-]*", text):
        assert re.search(rf"(?m)^    (-.*, )?{flag}\b", manual), flag


def test_the_man_page_is_fresh_and_installed(host):
    roff = host.nx("-r").out
    assert roff == (REPO / "man/noexcuses.1").read_text(), "run: noexcuses -r >man/noexcuses.1"
    assert roff == Path(sys.prefix, "share/man/man1/noexcuses.1").read_text()


@pytest.mark.needs("mandoc")
def test_the_roff_is_clean(host):
    assert host.sh("noexcuses -r | mandoc -T lint").out == ""


def test_the_html_is_one_page_with_its_text_escaped(host):
    page, texts, tags = host.nx("-w").out, [], set()
    parser = html.parser.HTMLParser()
    parser.handle_data = texts.append
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page)
    assert "cmd=<</opt/jobs/dump>> <<two words>>" in "".join(texts)
    assert "pre" in tags and not tags & {"link", "script", "img"}


def test_the_manual_is_paged_on_a_terminal(box, host):
    _, terminal = os.openpty()
    host.nx("-m", stdout=terminal, env={"PAGER": f"cat >{box.dir}/paged"})
    assert (box.dir / "paged").read_text() == host.nx("-m").out


def test_a_closed_pipe_is_no_error_and_a_full_disk_is(host):
    reader, writer = os.pipe()
    os.close(reader)
    assert host.nx("-m", stdout=writer).err == ""
    assert "No space left" in host.sh("noexcuses -m >/dev/full", status=1).err


def test_a_plain_job_imports_nothing_costly(host):
    result = host.run(sys.executable, "-X", "importtime", NX, "true", stdout=subprocess.DEVNULL)
    imported = {line.split("|")[-1].strip() for line in result.err.splitlines()}
    assert "noexcuses" in imported
    costly = {"psutil", "daemon", "croniter", "redis", "consul", "subprocess", "json", "logging"}
    assert not imported & costly


@pytest.mark.parametrize("words", ["status", "help", "history 7d"])
def test_an_options_name_is_no_command_on_a_terminal(box, host, words):
    screen, terminal = os.openpty()
    name = words.split()[0]
    assert f"noexcuses --{name}" in host.nx(*words.split(), stdin=terminal, status=2).err
    assert not host.states()
    box.script(name, "echo a program")
    assert host.nx(*words.split(), stdin=terminal).out == "a program\n"
    os.close(screen)
    os.close(terminal)


@pytest.mark.needs("busybox")
def test_p_works_with_busyboxs_ps(box, host, job):
    (box.bin / "ps").symlink_to(shutil.which("busybox"))
    pid = host.fail(job)
    result = host.nx("-p")
    header, row = result.out.splitlines()
    assert "PID" in header and row.split()[0] == str(pid) and row.endswith(f"noexcuses {job}")
    assert not result.err
