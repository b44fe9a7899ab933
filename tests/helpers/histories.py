"""Long logs, written as the program would have written them."""

import random
import string
import time

from helpers.sandbox import stamp


def log_lines(host, runs, boot="0123abcd", seed=1):
    """Yield a success for each pair of an instant and a command's arguments."""
    rng, folder = random.Random(seed), host.box.home()
    pid = rng.randrange(1000, 100_000)
    for instant, args in runs:
        fired = instant + 1
        started = fired + 0.02 + rng.random() / 5
        written = started + rng.random()
        name = "".join(rng.choices(string.ascii_letters, k=6))
        command = " ".join(f"<<{word}>>" for word in args)
        pid += rng.randrange(3, 9)
        yield (
            f"{stamp(started)} host={host.name} user=root config=/etc/noexcuses.conf delay=1h"
            f" cmd={command} rc=0 logtime={stamp(written)} # id={name} started={started:.3f}"
            f" fired={fired:.3f} cwd={folder} attempt=1 scheduled={instant} written={written:.3f}"
            f" machine={host.name} boot={boot} pid={pid} event=succeeded\n"
        )


def write_log(host, runs, **options):
    with host.log_path().open("a") as log:
        log.writelines(log_lines(host, runs, **options))
    host.log_path().chmod(0o600)


def every(seconds, start, end, *args):
    """List the runs of a job at the multiples of a period."""
    return [(instant, args) for instant in range(start + -start % seconds, int(end), seconds)]


def sweep(host):
    """Have a sweep tend the log, as if an hour had passed."""
    host.make_sweep_due()
    host.nx("true")
    host.quiet()


def now():
    return int(time.time())
