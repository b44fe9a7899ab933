"""-M and -D: which lines are guarded, and whether they ran."""

import gzip
import os

import pytest

from helpers.sandbox import HOLD, NX, fake_clock, lines, minute_ago, schedule, stamp


@pytest.fixture
def due():
    return minute_ago(5)


def commands(rows):
    return [row.split(" cmd ", 1)[1] for row in rows]


def at(instant):
    return {"env": fake_clock("@" + stamp(instant))}


def test_missed_runs_are_printed_oldest_first_as_the_crontab_has_them(host, due):
    host.crontab(
        f"{schedule(due)}   noexcuses  b >>log 2>&1 # nightly",
        f"{schedule(due - 60)}\tnoexcuses a",
        f"{schedule(due - 7200)} noexcuses too early",
        "@reboot noexcuses c",
    )
    assert host.missed() == [
        f"{stamp(due - 60)} host cron1 user root cmd noexcuses a",
        f"{stamp(due)} host cron1 user root cmd noexcuses  b >>log 2>&1 # nightly",
    ]


def test_debug_shows_the_evidence(host, due):
    host.crontab(f"{schedule(due)} noexcuses true", f"{schedule(due)} noexcuses false")
    host.nx("true")
    row, logged = f"{stamp(due)} host cron1 user root cmd noexcuses", lines(host.log_path())[0]
    when = logged.split("logtime=")[1][:19]
    assert host.missed("1h", "-D") == [
        *("Cronned:", f"{row} true", f"{row} false", ""),
        "Logged /var/noexcuses/noexcuses.cron1.root.log:",
        f"{logged[:19]} host cron1 user root config /etc/noexcuses.conf delay 1h cmd true rc 0"
        f" logtime {when}",
        *("", "Missing:", f"{row} false"),
    ]


@pytest.mark.parametrize(("wanted", "other"), [("true", "false"), ("false", "true")])
def test_debug_shows_only_the_jobs_that_match(host, due, wanted, other):
    host.crontab(f"{schedule(due)} noexcuses true", f"{schedule(due)} noexcuses false")
    host.nx("true")
    rows = host.missed("1h", "-D", "--match", wanted)
    assert len([row for row in rows if wanted in row]) == 2
    assert not any(other in row for row in rows)


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_the_window_begins_at_a_minute_and_ends_ten_seconds_ago(host, due):
    host.crontab("* * * * * noexcuses true")
    assert [row[:19] for row in host.missed("1m", **at(due + 2))] == [stamp(due - 60)]
    assert [row[:19] for row in host.missed("30s", **at(due + 11))] == [stamp(due - 60), stamp(due)]


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_a_run_that_has_just_started_does_not_hide_the_one_before(host, due):
    host.crontab("* * * * * noexcuses true")
    host.nx("true", **at(due + 1))
    host.nx("true", **at(due + 86400))  # nor does one from a clock that was far ahead
    assert [row[:19] for row in host.missed("1m", **at(due + 3))] == [stamp(due - 60)]


GUARDED = [
    "/opt/bin/noexcuses -q -d 5m -- job",
    "cd /tmp && A=1 nice -n 5 ionice -c3 env -u X B=2 noexcuses job",
    "flock -w 5 /run/lock/noexcuses timeout -s KILL 1h noexcuses job",
    "flock /run/lock/x -c 'noexcuses job'",
    "if test -f x; then noexcuses job; fi",
    "true | (noexcuses job) | cat",
    "bash -euo pipefail -c \"sh -c 'noexcuses job'\"",
    "test -f x && { noexcuses job; }",
    "out=$(noexcuses job)",
    "mkdir -p $(date +\\%F) && sleep $((RANDOM \\% 60)) && noexcuses job",
    "$NX $OPTIONS job",
    "sudo -u root noexcuses job",
    "/usr/bin/python3.12 -s /opt/noexcuses.py job",
]
UNGUARDED = [
    "noexcuses -l",
    "noexcuses -qR 1h",
    "noexcuses --check /etc/crontab",
    "noexcuses",
    "tail /var/noexcuses/x.log",
    "nice grep noexcuses /var/log/syslog",
    "flock /run/lock/noexcuses job now",
    "echo 'x; noexcuses job' # noexcuses job",
    "job > noexcuses arg",
    "cat %noexcuses job",
    "sh noexcuses.sh job",
]


def test_which_lines_are_guarded(host, due):
    rows = [f"{schedule(due)} {command}" for command in GUARDED + UNGUARDED]
    comment = f"  \t# {schedule(due)} noexcuses job"
    host.crontab("NX=/opt/noexcuses", "OPTIONS = '-q -d 5m'", comment, *rows)
    assert commands(host.missed()) == GUARDED


def test_nothing_unguarded_is_run_and_m_runs_nothing(box, host, due):
    host.crontab(
        f"{schedule(due)} touch a; noexcuses -l",
        f"{schedule(due)} touch b /var/noexcuses",
        f" #{schedule(due)} noexcuses touch c",
    )
    host.crontab(f"{schedule(due)} noexcuses touch d", user="dba.bak")
    assert host.nx("-v", "-R", "1h").out == ""
    host.settle()
    host.crontab(f"{schedule(due)} touch e; noexcuses touch $(touch f) `touch g` >h")
    assert len(host.missed()) == 1
    host.nx("--check")
    assert not list(box.home().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ran", "other"),
    [
        ("cd a && noexcuses ./run", "cd b && noexcuses ./run"),
        ("cd ~/a; noexcuses ./run", "noexcuses ./run"),
        ("noexcuses ./run", "cd $HOME/b && noexcuses ./run"),
        ("cd link && noexcuses ./run", "cd b && noexcuses ./run"),
        ("(cd a); noexcuses ./run", "(cd a; noexcuses ./run)"),
        ("noexcuses true $HOME/a", "noexcuses true $HOME/b"),
        ("noexcuses true $HOME/x/a", "noexcuses true $HOME/a"),
        ("noexcuses true a", "noexcuses true a b"),
        ("noexcuses true a b", "noexcuses true a"),
        ("noexcuses true a b", "noexcuses true 'a b'"),
        ("noexcuses true a", "noexcuses true $(echo a)"),
        ("noexcuses true $(echo a b)", 'noexcuses true "$(echo a b)"'),
        ("noexcuses true $NONE x", "noexcuses true $NONE ax"),
        ("noexcuses true */run z", "noexcuses true */run y"),
        ("noexcuses -C conf true", "noexcuses true"),
    ],
)
def test_of_two_similar_lines_the_one_that_did_not_run_is_reported(box, host, due, ran, other):
    for folder in (box.home(), box.home() / "a", box.home() / "b"):
        folder.mkdir(exist_ok=True)
        (folder / "run").symlink_to("/bin/true")
    (box.home() / "link").symlink_to("a")
    (box.home() / "conf").touch()
    host.sh(ran)
    for order in ((ran, other), (other, ran)):
        host.crontab(*(f"{schedule(due)} {command}" for command in order))
        result = host.nx("-M", "1h")
        assert (commands(result.out.splitlines()), result.err) == ([other], "")


@pytest.mark.slow
def test_duplicate_lines_need_an_entry_each_and_retries_count_once(host, due):
    job = "noexcuses -d0 'test $NOEXCUSES_ATTEMPT = 3'"
    host.crontab(*[f"{schedule(due)} {job}"] * 2)
    for left in (1, 0):
        host.sh(job, status=75)
        host.settle()
        assert len(host.missed()) == left


@pytest.mark.slow
def test_when_it_cannot_be_told_which_line_ran_neither_is_started(host, due):
    host.crontab(f"{schedule(due)} noexcuses true >a", f"{schedule(due)} noexcuses true >b")
    host.nx("true")
    for flag in ("-M", "-R"):
        result = host.nx("-v", flag, "1h")
        assert result.out == "" and "can't tell whether" in result.err
    host.nx("true")
    assert host.nx("-M", "1h").err == ""


def test_a_late_start_accounts_for_the_latest_run_only(host, due):
    host.crontab(*(f"{schedule(instant)} noexcuses true" for instant in (due - 60, due)))
    host.nx("true", cwd="/")
    assert [row[:19] for row in host.missed()] == [stamp(due - 60)]


def test_a_live_or_failed_run_counts_and_one_cut_short_does_not(box, host, due):
    slow, failing = box.job("slow", HOLD), box.job("failing")
    host.crontab(f"{schedule(due)} noexcuses {slow}", f"{schedule(due)} noexcuses {failing}")
    host.fail(failing)
    host.start(NX, slow)
    slow.started()
    host.log_path().unlink()
    assert host.unaccounted() == []
    host.reboot()
    assert commands(host.missed()) == [f"noexcuses {slow}"]
    assert len(host.nx("-l").out.splitlines()) == 2


def test_a_condition_about_the_past_is_left_out(host, due):
    host.crontab(
        f"{schedule(due)} [ $(date +\\%u) = 1 ] && noexcuses a",
        f"{schedule(due)} if test `date +\\%d` = 01; then noexcuses b; fi",
        f'{schedule(due)} D=$(date +\\%u); [ "$D" = 1 ] || exit; noexcuses c',
        f"{schedule(due)} D=$(date +\\%F) && noexcuses d $D",
    )
    result = host.nx("-M", "1h")
    assert commands(result.out.splitlines()) == ["D=$(date +\\%F) && noexcuses d $D"]
    assert result.err.count("may give another answer later") == 3


@pytest.mark.slow
def test_a_line_is_judged_with_its_own_configuration(box, host, due):
    conf = box.script("conf", f"spool = {box.folder('private')}")
    host.crontab(f"{schedule(due)} noexcuses -C {conf} true")
    assert len(host.missed()) == 1
    host.nx("-C", conf, "true")
    assert host.unaccounted() == [] and not host.log_path().exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["{}.1", "{}-20270104", "{}.2.gz", "../tmp/{}"])
def test_rotated_logs_count_once(host, due, name):
    host.crontab(*[f"{schedule(due)} noexcuses true"] * 2)
    host.nx("true")
    data, copy = host.log_path().read_bytes(), host.spool / name.format(host.log_path().name)
    copy.write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    assert len(host.missed()) == 1
    host.log_path().unlink()
    assert len(host.missed()) == 1


@pytest.mark.slow
def test_a_log_that_cannot_be_read_is_an_error_and_nothing_is_started(host, job, due):
    host.crontab(f"{schedule(due)} noexcuses {job}")
    host.log_path().with_suffix(".log.1.gz").write_bytes(b"not gzip")
    for flag in ("-M", "-R"):
        result = host.nx("-v", flag, "1h", status=1)
        assert result.out == "" and ".log.1.gz" in result.err
    host.settle()
    assert not job.starts


@pytest.mark.slow
@pytest.mark.needs("strace", "faketime")
def test_the_old_part_of_a_log_is_not_read(box, host, due):
    host.crontab(f"{schedule(due)} noexcuses true")
    host.nx("true", **at(due - 86400 * 9))
    host.log_path().write_bytes(host.log_path().read_bytes() * 100_000)
    host.nx("true")
    trace = ("strace", "-e", "trace=read,pread64", "-P", "/var/noexcuses/" + host.log_path().name)
    result = host.run(*trace, NX, "-M", "7d")
    reads = [int(line.split()[-1]) for line in result.err.splitlines() if "read" in line]
    assert result.out == "" and 0 < sum(reads) < 500_000


@pytest.mark.slow
def test_a_torn_log_line_is_named_and_costs_only_itself(host, due):
    host.crontab(f"{schedule(due)} noexcuses true a", f"{schedule(due)} noexcuses true b")
    host.nx("true", "a")
    host.log_path().write_bytes(host.log_path().read_bytes()[:100])
    host.nx("true", "b")
    result = host.nx("-M", "1h")
    assert commands(result.out.splitlines()) == ["noexcuses true a"]
    assert "root.log: 1 torn" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("*/0 * * * * noexcuses x\n{good}\n", "line 1: bad minute"),
        ("\ufeffA=1\n{good}\n", "line 1: it begins with a byte order mark"),
        ("{good}\n* * * * * noexcuses x", "line 2: the final newline is missing"),
        ("MAILTO=\n{good}\n", 'line 1: an empty value needs quotes: MAILTO=""'),
        ("A=1\r\n{good}\n", "line 1: it has a CR"),
        ("# old Mac\r* * * * * noexcuses x\n{good}\n", "line 1: it has a CR"),
        ("*\xa0* * * * noexcuses x\n{good}\n", "a no-break space is not a blank"),
        ("* * * * * noexcuses " + "x" * 999 + "\n{good}\n", "line 1: the command is longer"),
        ("* * * * * noexcuses --tiemout 1s x\n{good}\n", "line 1: left out, as its job never runs"),
    ],
)
def test_a_bad_line_is_named_and_the_rest_counts(host, due, text, cause):
    host.crontab().write_text(text.format(good=f"{schedule(due)} noexcuses good"))
    result = host.nx("-M", "1h")
    assert commands(result.out.splitlines()) == ["noexcuses good"] and cause in result.err


@pytest.mark.parametrize("kind", ["binary", "huge", "fifo", "no folder"])
def test_a_crontab_that_cannot_be_read_is_an_error(host, kind):
    path = host.crontab()
    if kind == "fifo":
        path.unlink()
        os.mkfifo(path, 0o600)
    elif kind == "no folder":
        host.configure(cronpath="/var/typo")
    else:
        path.write_bytes(b"\x7fELF\0" if kind == "binary" else b"\n" * (4 * 2**20 + 1))
    cause = {"huge": "4 MiB", "fifo": "regular file", "no folder": "/var/typo"}.get(kind, kind)
    assert cause in host.nx("-q", "-M", "1h", status=1).err


@pytest.mark.slow
def test_the_system_crontabs_and_the_files_that_cron_skips(box, host, due):
    folder = box.dir / "cron.d"
    for path in ("/etc/crontab", folder / "a_B-1", folder / "x.dpkg-old", folder / "open"):
        with open(path, "w") as file:
            file.write(f"{schedule(due)} root noexcuses {os.path.basename(path)}\n")
    (folder / "open").chmod(0o664)
    result = host.nx("--unsure", "-M", "1h")
    assert commands(result.out.splitlines()) == ["noexcuses crontab", "noexcuses a_B-1"]
    assert "open: cron skips it" in result.err
    host.configure(syscron=folder / "x.dpkg-old")
    assert commands(host.unaccounted()) == ["noexcuses x.dpkg-old"]


def test_under_cronie_what_cannot_be_foreseen_is_left_out(box, host, due):
    host.configure(cron="cronie")
    host.use_system_crontabs()
    host.crontabs.rmdir()
    host.crontabs = host.crontabs.parent
    rows = [f"-{schedule(due)} -n noexcuses kept", "0 0 * * sat-sun noexcuses x", "~ * * * * true"]
    host.crontab(*rows, "1~9 * * * * noexcuses x", "CRON_TZ=/etc/zone", "* * * * * noexcuses x")
    (box.dir / "cron.d/a.b").write_text(f"{schedule(due)} root noexcuses dotted\n")
    result = host.nx("--unsure", "-M", "1h")
    assert commands(result.out.splitlines()) == ["-n noexcuses kept", "noexcuses dotted"]
    assert [line.split(": ")[1][-6:] for line in result.err.splitlines()] == [
        f"line {n}" for n in (3, 5, 7)
    ]
