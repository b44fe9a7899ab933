"""-R: each missed run is started once, as cron would have started it."""

import pytest

from helpers.sandbox import (
    HOLD,
    NX,
    fake_clock,
    is_idle,
    iso,
    kill,
    lines,
    minute_ago,
    schedule,
    stamp,
    until,
)

# Each line leaves a record of its arguments, environment, folder, umask and input.
LINES = r"""
noexcuses rec plain
noexcuses rec redirected >>log 2>&1
noexcuses rec truncating >out 2>/dev/null </dev/null
noexcuses   rec   blanks	tab   # and a comment
noexcuses rec quotes 'two words' "it's" a\ b ''
noexcuses rec piped | cat >/dev/null
echo from a producer | noexcuses rec fed
cd sub && noexcuses rec moved
cd sub; cd ..; noexcuses rec back
noexcuses rec dated db-$(date +\%F).sql `echo x y`
noexcuses rec input%first line%second \% line\\%%
noexcuses rec escapes '100\%' 'back\\slash'
sleep 1; noexcuses rec late
sh -c 'noexcuses rec nested "$HOME" x'
flock lock noexcuses rec locked
flock lock2 -c "noexcuses rec locked-c"
nice -n 5 noexcuses rec nice
env A=1 noexcuses rec env
B=2 noexcuses rec assigned
noexcuses rec home $HOME/x ~ ~/y "${HOME}z"
noexcuses rec glob sub/*.txt sub/{a,b}.txt
noexcuses -q -d 5m -C /dev/null -- rec options
(noexcuses rec subshell) >/dev/null
test -d sub && noexcuses rec condition || true
noexcuses 'rec lone $((1 + 2)); true'
noexcuses rec São Paulo 東京
noexcuses rec twin
noexcuses rec twin
noexcuses rec same >one
noexcuses rec same >two
noexcuses rec background &
TZ=Asia/Tokyo
 SPACED  =  "  a $HOME b "
LOGNAME=nobody
noexcuses rec zoned $SPACED
"""
RECORDER = r"""{ printf '[%s]' "$@"; tr '\0' '\n' </proc/$$/environ | sort
pwd; umask; nice; id; cat; } | grep -v ^NOEXCUSES_[SE] >"$(mktemp ~/records/XXXXXX)" """


@pytest.fixture
def due():
    return minute_ago(5)


def under(cron, shell, recoverer):
    marks = () if cron == "debian" else pytest.mark.needs("crons")
    return pytest.param(cron, shell, recoverer, marks=marks)


@pytest.mark.slow
@pytest.mark.needs("root", "cron", "faketime")
@pytest.mark.parametrize(
    ("daemon", "shell", "recoverer"),
    [
        under("debian", "/bin/dash", "root"),
        under("debian", "/bin/bash", "root"),
        under("cronie", "/bin/bash", "root"),
        under("cronie -P", "/bin/dash", "dba"),
        under("busybox", "/bin/dash", "root"),
        under("busybox -c /etc/crontabs", "/bin/bash", "dba"),
    ],
)
@pytest.mark.sampled
def test_a_crontab_as_people_write_it(box, host, due, daemon, shell, recoverer):
    def take_records():
        records = sorted(path.read_text() for path in (home / "records").iterdir())
        host.sh("rm records/*", user="dba")
        return records

    home, rows = box.home("dba"), LINES.strip().split("\n")
    guarded = [row for row in rows if "noexcuses" in row]
    host.install_cron(daemon)
    box.script("rec", RECORDER)
    (box.dir / "default/locale").write_text('LANG="C.UTF-8"\n')
    host.sh("mkdir records sub; touch sub/a.txt sub/b.txt", user="dba")
    rows = [f"{schedule(due)} {row}" if row in guarded else row for row in rows]
    host.crontab(f"SHELL={shell}", *rows, user="dba")
    cron = host.cron(due, LANG="C.UTF-8", OF_THE_DAEMON="a b")
    until(lambda: len(host.events("dba")) == len(guarded) and is_idle(cron))
    kill(cron.pid)
    host.settle()
    by_cron = take_records()
    assert len(by_cron) == len(guarded) >= 25
    result = host.nx("-M", "1h")
    assert result.out + result.err == ""

    host.log_path("dba").unlink()
    if host.cron_name == "busybox":
        guarded = [row.partition("#")[0].rstrip() for row in guarded]
    expected = [f"{stamp(due)} host cron1 user dba cmd {row}" for row in guarded]
    assert host.unaccounted() == expected
    host.nx("--unsure", "-R", "1h", user=recoverer, env={"SECRET": "x"}, cwd="/", umask=0o077)
    host.settle()
    assert take_records() == by_cron
    assert host.unaccounted() == [] and box.mails() == []


def test_a_recovered_run_is_logged_under_its_minute_and_retried_by_its_wrapper(host, job, due):
    line = f"noexcuses {job} >>log"
    host.crontab(f"{schedule(due)} {line}")
    assert host.nx("-v", "-R", "1h").out == f"Recovering: {line}\n"
    until(lambda: host.events() == ["failed"] and len(host.states()) == len(host.processes()) == 1)
    assert host.nx("-l").out.endswith(f": noexcuses {job}\n")
    assert host.unaccounted() == [] and lines(host.log_path())[0].startswith(stamp(due))
    job.allow()
    host.nx("-x", "all")
    host.settle()
    assert job.successes == [f"{iso(due)} cron1 "]


def test_eight_at_once_and_twice_in_a_row_start_each_run_once(box, host, due):
    job = box.job(allowed=True)
    host.crontab(*(f"{schedule(due - 60 * (n % 2))} noexcuses {job} {n // 2}" for n in range(6)))
    processes = [host.start(NX, "-v", "-R", "1h") for _ in range(8)]
    assert sum(len(process.communicate()[0].splitlines()) for process in processes) == 6
    assert host.nx("-v", "-R", "1h").out == ""
    host.settle()
    assert host.nx("-v", "-R", "1h").out == ""
    assert len(job.starts) == len(set(job.successes)) == 6


@pytest.mark.parametrize("line", ["noexcuses {job}", "{job}; noexcuses true"])
def test_a_slow_line_is_not_started_again(box, host, due, line):
    job = box.job(body=HOLD, allowed=True)
    host.crontab(f"{schedule(due)} {line.format(job=job)}")
    host.nx("-R", "1h")
    job.started()
    assert host.nx("-v", "-R", "1h").out == "" and host.unaccounted() == []
    (listed,) = host.nx("-l").out.splitlines()
    assert "# recovering 1 " in listed
    job.release()
    host.settle()
    assert len(job.starts) == 1


def test_r_racing_x_takes_a_cut_short_run_once(box, host, due):
    job = box.job(body=HOLD, allowed=True)
    host.crontab(f"{schedule(due)} touch afresh; noexcuses {job}")
    host.start(NX, job)
    job.started()
    host.reboot()
    job.release()
    for process in [host.start(NX, *args) for args in (("-R", "1h"), ("-x", "all")) * 3]:
        assert process.wait(30) == 0
    host.settle()
    assert len(job.successes) == 1 and not (box.home() / "afresh").exists()


def test_three_nights_run_oldest_first_one_after_another(box, host, due):
    job = box.job(body="sleep 0.2", allowed=True)
    host.crontab(" ".join(schedule(due).split()[:2]) + f" * * * noexcuses {job}")
    host.nx("-R", "3d")
    host.settle()
    assert [line.split()[0] for line in job.successes] == [iso(due - n * 86400) for n in (2, 1, 0)]
    assert not job.overlaps


@pytest.mark.slow
@pytest.mark.parametrize("restart", [("-R", "3d"), ("-x", "all")])
def test_a_reboot_in_the_middle_of_a_recovery_keeps_the_nights_in_order(box, host, due, restart):
    job = box.job(
        body=f'test "$NOEXCUSES_SCHEDULED" != {iso(due - 86400)} || {{ {HOLD}; }}', allowed=True
    )
    host.crontab(" ".join(schedule(due).split()[:2]) + f" * * * noexcuses {job}")
    host.nx("-R", "3d")
    job.started(2)
    host.reboot()
    assert [row[:19] for row in host.missed("3d")] == [stamp(due - 86400), stamp(due)]
    host.nx(*restart)
    job.started(3)
    until(lambda: job.successes[1:] or iso(due) in [run["scheduled"] for run in host.jobs()])
    assert host.unaccounted("3d") == [] and len(job.starts) == 3
    job.release()
    host.settle()
    assert [line.split()[0] for line in job.successes] == [iso(due - n * 86400) for n in (2, 1, 0)]


@pytest.mark.slow
def test_lines_start_stagger_apart_in_the_background(box, host, due):
    job = box.job(allowed=True)
    host.configure(stagger="1h")
    host.crontab(*(f"{schedule(due)} noexcuses {job} {name}" for name in "ab"))
    host.nx("-R", "1h")
    until(lambda: job.successes and len(host.states()) == 1)
    (waiting,) = host.jobs()
    assert host.unaccounted() == [] and len(job.starts) == 1
    host.nx("-k", waiting["id"])
    assert host.unaccounted() == [] and not host.states()


@pytest.mark.slow
def test_cancelling_a_recovery_cancels_the_run_that_it_is_launching(box, host, due):
    job = box.job(body=HOLD)
    host.crontab(" ".join(schedule(due).split()[:2]) + f" * * * noexcuses {job}")
    host.nx("-R", "3d")
    job.started()
    host.nx("-k", next(listed["id"] for listed in host.jobs() if "-c" in listed["command"]))
    host.settle()
    assert len(job.starts) == 1 and host.unaccounted("3d") == []


@pytest.mark.slow
def test_a_line_that_fails_before_its_wrapper_stays_missed_and_harms_no_other(box, host, due):
    job = box.job(allowed=True)
    rows = [f"cd nfs && noexcuses {job} a", f"noexcuses {job} b 'unclosed", f"noexcuses {job} c"]
    host.crontab(*(f"{schedule(due)} {row}" for row in rows))
    host.nx("-R", "1h")
    host.settle()
    assert [line[-1] for line in job.successes] == ["c"] and len(host.missed()) == 2
    assert any("nfs" in mail.split("\n\n")[1] for mail in box.mails())
    (box.home() / "nfs").mkdir()
    host.nx("-R", "1h")
    host.settle()
    assert [line[-1] for line in job.successes] == ["c", "a"]


@pytest.mark.slow
@pytest.mark.parametrize("line", ["env -i {nx} {job}", "(sleep 0.5; {nx} {job}) &"])
def test_a_wrapper_that_is_hard_to_follow_still_runs_once(box, host, due, line):
    job = box.job(allowed=True)
    host.crontab(" ".join(schedule(due).split()[:2]) + " * * * " + line.format(nx=NX, job=job))
    for _ in range(2):
        host.nx("-R", "2d")
        host.settle()
    assert len(job.successes) == 2


def test_output_is_kept_and_mailed(box, host, due):
    host.crontab("MAILTO=ops@example.org", f"{schedule(due)} noexcuses echo report")
    assert host.nx("-R", "1h").out == ""
    host.settle()
    (mail,) = box.mails()
    assert "\nTo: ops@example.org\n" in mail and mail.endswith("\n\nreport\n")
    run_id = host.nx("--history", "1h").out.splitlines()[1].split()[0]
    assert host.nx("--output", run_id).out == "report\n"


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_r_waits_out_the_first_seconds_of_a_minute(box, host, due):
    host.crontab(f"{schedule(due)} noexcuses true")
    assert host.nx("-v", "-R", "1h", env=fake_clock("@" + stamp(due + 8))).out.count("\n") == 1


def test_the_path_settings_stand_in_for_crons(box, host, due):
    host.configure(supath=box.path)
    host.crontab().write_text(f"{schedule(due)} noexcuses printenv PATH >path\n")
    host.nx("-R", "1h")
    host.settle()
    assert lines(box.home() / "path") == [box.path]


def manual_example(host, heading):
    """Give the lines of the first example under a heading of the manual."""
    text = host.nx("-m").out.split(heading)[1]
    return [row.strip() for row in text.split("\n\n")[0].splitlines()[1:]]


class TestRecipes:
    """The manual's own lines, with /opt/jobs filled in."""

    def install(self, host, box, heading):
        rows = manual_example(host, heading)
        host.crontab(*(row.replace("/opt/jobs", str(box.bin)) for row in rows))
        host.nx("--check")

    @pytest.mark.slow
    def test_jobs_that_must_never_run_together(self, box, host):
        job = box.job(body=HOLD, allowed=True)
        for name in ("backup", "reindex", "poll"):
            box.script(name, f"exec {job} {name}")
        self.install(host, box, "A small server whose")
        backup, reindex, poll = (row.split(None, 5)[5] for row in lines(host.crontabs / "root")[1:])
        host.start("sh", "-c", backup)
        job.started()
        host.start("sh", "-c", reindex)
        host.sh(poll)
        job.release()
        host.settle()
        host.sh(poll)
        assert [line.split()[-1] for line in job.successes] == ["backup", "reindex", "poll"]
        assert not job.overlaps and host.events().count("skipped") == 1

    @pytest.mark.slow
    def test_different_commands_on_different_weekdays(self, box, host):
        for name in ("start", "stop", "load"):
            box.script(name, f'echo $(date -d "$NOEXCUSES_SCHEDULED" "+%a %H") {name} $1 >>ran')
        self.install(host, box, "Different commands on different")
        week = 7 * 86400 - 60
        host.nx("-R", week)
        host.settle()
        days = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
        expected = [f"{day} 01 stop" for day in days]
        expected += [f"{day} 12 load {'full' if day == 'Wed' else 'partial'}" for day in days]
        ran = lines(box.home() / "ran")
        assert sorted(line for line in ran if "start" not in line) == sorted(expected)
        assert [line for line in ran if "start" in line] in [
            [],
            *([f"{d} 23 start"] for d in days[:6]),
        ]
        assert host.nx("--history", "7d").out.endswith(f"{len(ran)} runs: {len(ran)} succeeded\n")

    def test_a_dump_named_after_its_night(self, box, host):
        box.script("dump", "echo rows")
        self.install(host, box, "A nightly dump named")
        nights = [f"db-{row[:10]}.sql" for row in host.missed("3d")]
        host.nx("-R", "3d")
        host.settle()
        assert len(nights) >= 3 and all(lines(box.home() / name) == ["rows"] for name in nights)
