"""Many failing runs of one job, told apart by the variable RUN."""

from contextlib import contextmanager

from helpers.sandbox import lines, until

OWN_DAEMONS = 5  # the runs of a job that are not queued
MOST_PROCESSES = 20


def named_job(box, body="", name="job"):
    """Make a job that records each attempt's RUN, and gives it as the argument of a success."""
    return box.job(name, f'echo "$RUN" >>tried; set -- "$RUN"\n{body}')


def tried(job):
    return [int(name) for name in lines(job.dir / "tried")]


def succeeded(job):
    return [int(line.split()[2]) for line in job.successes]


def fail_runs(host, numbers, *args, **options):
    for number in numbers:
        host.nx(*args, env={"RUN": str(number)}, status=75, **options)


@contextmanager
def slow_retries(host):
    """Make the runs that begin now wait an hour. Only runs with the same -d share a backlog."""
    settings = host.conf.read_text()
    host.configure(mindelay="1h")
    yield
    host.conf.write_text(settings)


def queued(host):
    """List the ids of the runs that have no process, oldest first."""
    return [run["id"] for run in host.jobs() if run["state"] == "queued"]


def has_processes(host, count):
    """Wait until so many processes are left, as a sweep may still be on its way out."""
    until(lambda: len(host.processes()) == count, f"{count} processes")


def most_processes_until(host, condition, **options):
    """Wait for a condition, and give the largest number of processes seen meanwhile."""
    counts = []

    def look():
        counts.append(len(host.processes()))
        return condition()

    until(look, **options)
    return max(counts)
