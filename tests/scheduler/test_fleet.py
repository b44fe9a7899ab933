"""--cron with --once: three schedulers, against a real Redis and a real Consul."""

import signal

import pytest

from helpers.containers import Container
from helpers.sandbox import lines, until
from helpers.stepping import instant_of, recorded_instants

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("root", "setpriv", "openssl"),
]

PERIOD = 3


class Replicas:
    """Three containers of one image, each with its own volume. An attempt hangs on request."""

    def __init__(self, box, fleet):
        self.records, file = box.folder("records"), box.folder("image") / "crontab"
        self.apps = {host.name: Container(box, host.name, file) for host in fleet.add(3)}
        job = box.script(
            "job",
            f"""cd {self.records}; run=$NOEXCUSES_SCHEDULED
exec 9>>lock.$run; flock -n 9 || echo $run >>overlaps
if rm hang 2>/dev/null; then echo $run $REPLICA >>hanging; exec sleep 600; fi
trap '' TERM; echo $run $REPLICA >>successes""",
        )
        self.write(f"@every {PERIOD}s noexcuses --once {job}")

    def write(self, row):
        self.apps["h0"].write(row)

    def start(self, *names):
        for name in names or self.apps:
            self.apps[name].start(env={"REPLICA": name})

    def read(self, name):
        """List a file's runs, each with its replica."""
        rows = map(str.split, lines(self.records / name))
        return [(instant_of(run), replica) for run, replica in rows]

    def succeeded(self):
        return sorted(run for run, _ in self.read("successes"))

    def await_runs(self, count):
        """Wait until a run has succeeded that is so many periods after the latest so far."""
        target = until(self.succeeded, "a first run")[-1] + count * PERIOD
        until(lambda: self.succeeded()[-1] >= target, "more runs")
        return target

    def finish(self):
        """Take the line out, let the outstanding runs end, and check that each succeeded once."""
        last = self.await_runs(1)
        for app in self.apps.values():
            until(lambda app=app: recorded_instants(app.host)[0] >= last, "all to be made up")
        self.write("@reboot true")
        for app in self.apps.values():
            until(lambda app=app: app.notices(" 0 guarded"), "the reload")
        for app in self.apps.values():
            until(lambda app=app: len(app.host.processes()) == 2, "unshare and pid 1 to be alone")
            assert app.stop() == 0 and not app.host.states()
        runs = self.succeeded()
        assert runs == list(range(runs[0], runs[-1] + 1, PERIOD)) and runs[0] % PERIOD == 0
        assert not lines(self.records / "overlaps")


@pytest.fixture
def replicas(box, fleet):
    return Replicas(box, fleet)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.sampled
def test_a_run_whose_holder_goes_and_comes_back_succeeds_once(replicas, number):
    replicas.start()
    replicas.await_runs(1)
    (replicas.records / "hang").touch()
    ((run, holder),) = until(lambda: replicas.read("hanging"), "an attempt to hang")
    replicas.apps[holder].stop(number)
    until(lambda: run in replicas.succeeded(), "another replica to take over")
    assert dict(replicas.read("successes"))[run] != holder
    replicas.await_runs(1)  # the holder will find that one in its downtime
    replicas.start(holder)
    replicas.finish()
    conceded = replicas.apps[holder].events("elsewhere")
    assert run in [instant_of(event["scheduled"]) for event in conceded]


def test_the_runs_that_all_replicas_have_missed_are_made_up_once(box, replicas):
    replicas.start()
    replicas.await_runs(1)
    for app in replicas.apps.values():
        until(lambda app=app: not app.host.states(), "its runs to end")
        assert app.stop() == 0
    witness = Container(box, "witness")
    witness.write(f"@every {PERIOD}s echo due")
    witness.start()
    until(lambda: len(witness.output()) >= 2, "two runs to be missed")
    replicas.start()
    replicas.finish()
    assert any(app.notices("making up") for app in replicas.apps.values())
