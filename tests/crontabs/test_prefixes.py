"""A line that has run behind a prefix is not missed."""

import re
import socket
import sys
from pathlib import Path

import pytest

from helpers.nights import assert_nothing_missed, daily, recover
from helpers.sandbox import BIND, NX, USERS, minute_ago

# Each begins with the name that the manual has for it. {} is the guarded command.
PREFIXED = [
    "nice -n 5 {}",
    "ionice -c 3 {}",
    "env -u LANG MODE=prod {}",
    "flock -w 5 lock {}",
    "flock lock -c '{}'",
    "timeout -k 5 1h {}",
    "time -o times {}",
    "nohup {}",
    "setsid -w {}",
    "stdbuf -o L {}",
    "taskset ffffffff {}",
    "chrt --batch 0 {}",
    "xargs -n 1 {}",
    "chronic {}",
    "cronic {}",
    "nocache {}",
    "eatmydata {}",
    "systemd-cat -t nightly {}",
    "python -s {}",
    "perl {}",
]
AS_ANOTHER_USER = [
    "sudo -u dba {}",
    "sudo -iu dba {}",
    "sudo --user=dba {}",
    "su -c '{}' dba",
    "su - dba -c '{}'",
    "runuser -l dba -c '{}'",
    "runuser -u dba -- {}",
    "gosu dba:root {}",
    f"setpriv --reuid {USERS['dba']} --regid=0 --clear-groups {{}}",
    f"setpriv --securebits +noroot --reuid {USERS['dba']} --rgid 0 --clear-groups {{}}",
]
NOT_IN_DEBIAN = {"run-one", "su-exec"}


def program_of(form):
    return form.split()[0]


def cases(forms):
    for form in forms:
        programs = {program_of(form)} - {"python"}
        yield pytest.param(form, marks=pytest.mark.needs(*programs))


@pytest.fixture
def host(box, host):
    """A host with its own /run and journal, whose name sudo finds without asking a server."""
    host.use_system_crontabs()
    Path("/etc/hosts").unlink(missing_ok=True)
    Path("/etc/hosts").write_text(f"127.0.0.1 localhost {host.name}\n")
    box.script("python", f'exec {sys.executable} "$@"')
    box.path += ":/usr/sbin:/sbin"
    run = box.folder("run", 0o755)
    (run / "systemd/journal").mkdir(parents=True)
    box.mount(run, "/run", flags=BIND)
    with socket.socket(socket.AF_UNIX) as journal:
        journal.bind(str(run / "systemd/journal/stdout"))
        journal.listen()
        yield host


def run_as_a_line(host, job, form):
    """Check that the line is seen, and that its run is then accounted for."""
    command = form.format(f"{NX} {job}")
    host.crontab(f"{daily(minute_ago(5))} {command}")
    (row,) = host.missed("1d", "--unsure")
    assert row.endswith(f" cmd {command}")
    host.sh(command)
    if "xargs" not in form:  # after a reboot, a loop may have been cut off
        host.reboot()
    assert_nothing_missed(host)
    assert len(job.successes) == 1


def test_every_prefix_of_the_manual_is_tried(host):
    manual = " ".join(host.nx("-m").out.split())
    listed = re.search(r"in sh -c, or through (.*?)\. ", manual)[1]
    tried = set(map(program_of, PREFIXED + AS_ANOTHER_USER))
    assert set(re.split(", | or ", listed)) == tried | NOT_IN_DEBIAN


@pytest.mark.slow
@pytest.mark.parametrize("form", list(cases(PREFIXED)))
@pytest.mark.sampled
def test_a_prefix(box, host, form):
    run_as_a_line(host, box.job(allowed=True), form)


@pytest.mark.slow
@pytest.mark.needs("root")
@pytest.mark.parametrize("form", list(cases(AS_ANOTHER_USER)))
@pytest.mark.sampled
def test_a_prefix_that_changes_the_user(box, host, form):
    job = box.job(allowed=True)
    run_as_a_line(host, job, form)
    assert host.events("dba") == ["succeeded"]
    assert recover(host, "--unsure") == "" and len(job.starts) == 1


@pytest.mark.parametrize("runner", ["uv run --project .", "poetry run", "pipenv run", "pdm run"])
def test_the_run_of_a_package_manager(box, host, runner):
    box.script(program_of(runner), f'shift {len(runner.split()) - 1}; exec "$@"')
    run_as_a_line(host, box.job(allowed=True), runner + " {}")


@pytest.mark.parametrize(
    ("command", "is_named"),
    [
        ("./wait-for db -- noexcuses job", True),
        ("uv add noexcuses requests", False),
        ("grep noexcuses /var/log/syslog", False),
        ("./wait-for db -- noexcuses -x all", False),
    ],
)
def test_check_names_a_program_that_hides_the_wrapper(host, command, is_named):
    host.crontab(f"{daily(minute_ago(5))} {command}")
    assert host.missed("1d", "--unsure") == []
    assert ("started by wait-for" in host.nx("--check").err) == is_named
