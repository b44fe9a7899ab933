"""The command means what the user typed: shell text, assignments, builtins, folders and periods."""

import shutil

import pytest

from helpers.sandbox import iso, lines, minute_ago, schedule, until


def shell_is(shell):
    return {"SHELL": shell} if shell else {}


@pytest.mark.parametrize("shell", ["", "/bin/sh", "/bin/dash", "/bin/bash", "/bin/false"])
def test_a_failure_before_a_pipe_is_a_failure(host, shell):
    host.fail("false | gzip > db.gz", env=shell_is(shell))


@pytest.mark.parametrize(
    "text",
    [
        "false|cat",
        "true | false | cat",
        "cd / && (false | cat)",
        "true\nfalse |\ncat",
        "rows=$(false | cat)",
        "false | gzip > head",
        "false | gzip > grep.gz",
        "false | cat || grep -q x /dev/null",
    ],
)
def test_every_form_of_pipeline_can_fail(host, text):
    host.fail(text)


def test_a_pipeline_is_retried_until_all_of_it_succeeds(box, host, job, retry):
    host.fail(f"{job} | cat")
    host.nx("-x", "all")
    until(lambda: host.events() == ["failed", "failed"])
    job.allow()
    retry()
    assert len(job.successes) == 1 and host.events()[-1] == "succeeded"


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
@pytest.mark.parametrize(
    "text",
    [
        "seq 999999 | head -1",
        "seq 999999|/usr/bin/head -1",
        "seq 999999 | grep -q 1",
        "echo a | grep b | cat",
        "echo a | egrep b | cat",
        "echo a | fgrep b | cat",
        "yes | true",
    ],
)
def test_an_early_exit_or_no_match_is_no_failure(host, text, shell):
    host.nx(text, env=shell_is(shell))


@pytest.mark.parametrize("shell", ["/bin/dash", "/bin/bash"])
def test_a_pipeline_prints_what_its_shell_would(host, shell):
    text = r"echo 'a\tb' | cat"
    assert host.nx(text, env=shell_is(shell)).out == host.sh(text, shell).out


@pytest.mark.parametrize(
    ("text", "status"),
    [("false &>> log", 75), ("false &> log", 75), ("[[ a < b ]]", 0), ("cat <(true)", 0)],
)
def test_text_runs_under_the_users_shell(host, text, status):
    host.nx(text, env=shell_is("/bin/bash"), status=status)


def test_a_retry_runs_under_the_users_shell_and_not_the_admins(box, host, job, retry):
    host.fail(f"{job} && echo {{a,b}} >words", env=shell_is("/bin/bash"))
    job.allow()
    retry(env=shell_is("/bin/dash"))
    assert lines(box.home() / "words") == ["a b"]


@pytest.mark.parametrize("name", ["csh", "tcsh", "fish", "nologin", "gone/bash"])
def test_any_other_shell_gives_way_to_sh(box, host, name):
    shell = f"/{name}" if "/" in name else box.script(name, "exit 9")
    assert host.nx("a=1; echo $a", env=shell_is(shell)).out == "1\n"


@pytest.mark.parametrize(
    "words",
    [
        ["MODE=prod"],
        ["MODE="],
        ["MODE=two words; $HOME"],
        ["MODE=a=b"],
        ["MODE=/opt/prod"],
        ["OTHER=1", "MODE=first", "MODE=last"],
    ],
)
def test_leading_assignments_work_as_with_env(host, words):
    command, env = (*words, "printenv", "MODE"), {"MODE": "inherited"}
    assert host.nx(*command, env=env).out == host.run("env", *command, env=env).out


def test_an_assignment_after_the_program_is_an_argument(host):
    assert host.nx("A=1", "echo", "B=2").out == "B=2\n"


def test_an_assigned_path_finds_the_program(box, host):
    shutil.move(box.script("tool", "echo found"), box.folder("tools"))
    assert host.nx(f"PATH={box.dir}/tools", "tool").out == "found\n"


def test_an_assignment_reaches_every_attempt(box, host, retry):
    job = box.job(body='echo "$MODE" >>modes')
    host.fail("MODE=prod", job)
    job.allow()
    retry()
    assert lines(job.dir / "modes") == ["prod", "prod"]


@pytest.mark.slow
def test_a_line_with_an_assignment_is_checked_missed_and_recovered(box, host):
    job, due = box.job(body='echo "$MODE" >>modes', allowed=True), minute_ago(5)
    host.crontab(*(f"{schedule(due)} noexcuses MODE={mode} {job}" for mode in ("prod", "test")))
    assert host.nx("-q", "--check").err == ""
    host.nx("MODE=prod", job)
    assert [row.split()[-2] for row in host.missed()] == ["MODE=test"]
    host.nx("-R", "1h")
    host.settle()
    assert lines(job.dir / "modes") == ["prod", "test"] and host.unaccounted() == []
    assert job.successes[-1].startswith(iso(due))


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    "text", ["cd /srv && job", ". ./profile && job", "export MODE=prod && job", "umask 077 && job"]
)
def test_a_builtin_is_refused_with_the_line_as_it_should_be(host, job, text, shell):
    assert f"noexcuses '{text}'" in host.sh(f"noexcuses {text}", shell, status=2).err
    assert not job.starts and not host.states() and not host.processes()


@pytest.mark.parametrize(
    "words",
    [
        "cd /srv",
        ". ./profile",
        "source ./profile",
        "exec true",
        "export A=1",
        "if true",
        "for a in b",
        "while true",
        "set -e",
        "ulimit -n 99",
        "eval true",
        "A=1 cd /srv",
    ],
)
def test_a_builtin_or_a_keyword_leaves_no_daemon(host, words):
    assert "noexcuses '" in host.nx(*words.split(), status=2).err
    assert not host.states() and not host.processes()


@pytest.mark.parametrize(
    "command", [["test", "a"], ["[", "a", "]"], ["printf", ""], ["pwd"], ["cd / && exec true"]]
)
def test_a_builtin_that_is_a_program_too_or_is_in_shell_text_runs(host, command):
    host.nx(*command)


def test_a_program_with_a_builtins_name_runs_by_its_path(box, host):
    assert host.nx(box.script("export", "echo exported")).out == "exported\n"


def test_check_and_m_say_that_a_builtin_will_be_refused(host, job):
    host.crontab(f"{schedule(minute_ago(5))} noexcuses cd /srv && {job}")
    assert "refuse" in host.nx("--check", status=1).err
    assert "refuse" in host.nx("-M", "1h", status=None).err


class Releases:
    """A broken release, a fixed one, and the symlink ~/current."""

    def __init__(self, box):
        self.home = box.home()
        for name, status in (("broken", 1), ("fixed", 0)):
            (self.home / name / "app").mkdir(parents=True)
            task = box.script("task", f"echo {name} $PWD >>~/ran; exit {status}")
            shutil.copy(task, self.home / name)
            shutil.copy(task, self.home / name / "app")
        self.current = self.home / "current"
        self.current.symlink_to("broken")

    def deploy(self):
        self.current.unlink()
        self.current.symlink_to("fixed")

    def ran(self):
        return [line.split()[0] for line in lines(self.home / "ran")]


@pytest.fixture
def releases(box):
    return Releases(box)


@pytest.mark.slow
@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("folder", ["current", "current/app"])
@pytest.mark.crossed
def test_a_retry_enters_the_folder_by_the_shells_name(box, host, releases, retry, folder, pruned):
    host.sh(f"cd {folder} && noexcuses ./task", status=75)
    releases.deploy()
    if pruned:
        shutil.rmtree(box.home() / "broken")
    retry()
    name = box.home() / folder
    assert lines(box.home() / "ran") == [f"broken {name}", f"fixed {name}"]


def test_the_notify_command_follows_the_symlink_too(host, releases, retry):
    notify = "test $NOEXCUSES_ATTEMPT = 1 || ./task"
    host.sh(f"cd current && noexcuses --notify '{notify}' ./task", status=75)
    releases.deploy()
    retry()
    assert releases.ran() == ["broken", "fixed", "fixed"]


def test_latest_knows_its_job_in_the_next_release(host, releases):
    line = "cd current && noexcuses --latest ./task"
    host.sh(line, status=75)
    releases.deploy()
    host.sh(line)
    host.settle()
    assert releases.ran() == ["broken", "fixed"] and "superseded" in host.events()


def test_a_run_in_the_last_release_is_not_missed(host, releases):
    line = "cd current && noexcuses true"
    host.crontab(f"{schedule(minute_ago(5))} {line}")
    host.sh(line)
    releases.deploy()
    assert host.unaccounted() == []


@pytest.mark.slow
@pytest.mark.parametrize("pwd", ["/", "/gone", ".", ""])
@pytest.mark.crossed
def test_a_pwd_that_is_not_the_folders_name_is_ignored(box, host, job, retry, pwd):
    host.fail(f"{job} && touch done", env={"PWD": pwd}, cwd=box.folder("work"))
    job.allow()
    retry()
    assert (box.dir / "work/done").exists()


@pytest.mark.parametrize(
    ("period", "seconds"),
    [
        ("30sec", 30),
        ("45 seconds", 45),
        ("5min", 300),
        ("5 Mins", 300),
        ("1 minute", 60),
        ("1hr", 3600),
        ("2 hours", 7200),
        ("1 hour 30 minutes", 5400),
        ("1day", 86400),
        ("2days", 2 * 86400),
        ("1w", 7 * 86400),
        ("2 weeks", 14 * 86400),
        ("1w1d", 8 * 86400),
    ],
)
def test_the_usual_unit_words(host, period, seconds):
    assert host.nx("-d", period, "false", status=75).err == ""
    assert host.jobs()[0]["delay"] == seconds


@pytest.mark.parametrize("option", ["--timeout", "--backoff", "--expire"])
def test_unit_words_in_a_control(host, option):
    host.fail(option, "120min", "false")
    assert host.jobs()[0]["options"] == [option, "2h"]


@pytest.mark.slow
def test_unit_words_in_settings_and_actions(host):
    host.configure(delay="2 hours", mindelay="1sec", stagger="0 seconds", keep="4 weeks")
    host.configure(lease="1 minute", timeout="5min", jitter="0sec")
    host.crontab(f"{schedule(minute_ago(5))} noexcuses --timeout 5min true")
    assert host.nx("false", status=75).err == "" and host.jobs()[0]["delay"] == 7200
    assert "false" in host.nx("--history", "1 week").out
    assert host.unaccounted("2min") == [] and len(host.missed("1 hour")) == 1
    host.nx("-R", "1day")
    until(lambda: "succeeded" in host.events())


@pytest.mark.parametrize("period", ["5ms", "1 month", "5mo", "min", "2 hoursx", "1 2"])
def test_another_word_is_not_taken_for_a_unit(host, job, period):
    assert period in host.nx("--timeout", period, job, status=2).err and not job.starts


@pytest.mark.parametrize("reader", ["sed 1q", "sed -n '/1/{p;q}'", "awk '{print; exit}'"])
def test_a_reader_that_quits_early_is_no_failure(host, reader):
    assert host.nx(f"seq 1000000 | {reader}").out == "1\n"
