"""--check."""

import json
import re

import pytest
from sandbox import NX, fake_clock


@pytest.mark.needs("faketime")
def test_each_guarded_line_is_shown_with_its_next_three_runs(host):
    host.use_system_crontabs()
    host.crontab("0 0 29 2 * noexcuses true", "@reboot noexcuses 'true | cat'", "* * * * * true")
    env = fake_clock("@2027-01-01 00:00:00")
    assert host.nx("--check", env=env).out.splitlines() == [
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
        ("@daily noexcuses true\n", "noexcuses is not a program on this crontab's PATH"),
        ("@daily {nx} nosuchjob\n", "nosuchjob is not a program"),
        ("@daily (cd /; {nx} true; true) 2>&1 | cat\n", "won't run after a retry"),
        ("@daily {{ {nx} true; }} | cat\n", "won't run after a retry"),
        ("@daily sh -c '{nx} true; true' | cat\n", "won't run after a retry"),
        ("@daily (cd / && {nx} true) && true\n", "won't run after a retry"),
        ("@daily [ $(id -u) = 0 ] && {nx} true\n", "-M has to leave it out"),
        ("@daily {nx} -C $(echo x) true\n", "-M has to leave it out"),
        ("@daily {nx} --timeout soon true\n", "noexcuses will refuse it"),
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
    assert host.nx("--check", "/etc/cron.d/x").out.startswith(f"/etc/cron.d/x line 1: {NX} true\n")
    for args in (("/etc/cron.d/x", "--json"), ("--json", "/etc/cron.d/x")):
        assert len(json.loads(host.nx("--check", *args).out)) == 1
    assert "gone: No such file" in host.nx("--check", "gone", status=1).err
