"""Files that a released version wrote must open in every later one. Never regenerate them."""

import shutil

import pytest
from sandbox import DATA, fake_clock, lines

JOB = 'test $NOEXCUSES_ATTEMPT = 2 && echo "$0 $REGION $(pwd) $(umask) $(cat)" >>/var/tmp/result'


@pytest.mark.needs("faketime")
def test_format_1(host):
    for path in (DATA / "format-1").iterdir():
        shutil.copyfile(path, host.spool / path.name)
    host.crontab("0 2 * * * noexcuses echo 'a >> b'", "0 2 * * * noexcuses echo never")
    env = fake_clock("@2026-12-30 02:30:00")
    assert [row.split()[-1] for row in host.missed(env=env)] == ["never"]
    (listed,) = host.jobs()
    assert listed["command"] == ["sh", "-c", JOB, "São\nPaulo"]
    assert (listed["delay"], listed["options"]) == (300, ["--timeout", "1h"])
    assert listed["scheduled"] == "2026-12-30T02:00:00+00:00"
    host.nx("-x", "all")
    host.settle()
    assert lines(host.tmp / "result") == ["São", "Paulo eu west /var/tmp 0027 input"]
    assert host.events() == ["succeeded", "failed", "succeeded"]
