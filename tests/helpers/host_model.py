"""A host in table form: its cron, crontab and log, and a record of what was owed and what ran.

Cron's side has its own arithmetic, so that the truth owes nothing to the program.
"""

import itertools
from dataclasses import dataclass, field

import noexcuses as nx

MINUTE, HOUR, DAY = 60, 3600, 86400
FIRST_DAY = 1767225600  # 1 January 2026
NAME, USER, HOME = "cron1", "dba", "/home/dba"
LOG = f"/var/noexcuses/noexcuses.{NAME}.{USER}.log"
KEPT_FILES = 5


@dataclass(frozen=True)
class Times:
    """A schedule. No hours means each hour, and no weekdays each day."""

    minutes: tuple
    hours: tuple = ()
    weekdays: tuple = ()

    def __str__(self):
        minutes, hours, weekdays = (
            ",".join(map(str, values)) or "*"
            for values in (self.minutes, self.hours, self.weekdays)
        )
        return f"{minutes} {hours} * * {weekdays}"

    def between(self, start, end, zone):
        """List the starts after start and up to end, in a zone that is some hours east."""
        found = []
        for day in range(start // DAY - 1, end // DAY + 2):
            weekday = (day + 4) % 7
            if not self.weekdays or weekday in self.weekdays:
                for hour, minute in itertools.product(self.hours or range(24), self.minutes):
                    found.append(day * DAY + (hour - zone) * HOUR + minute * MINUTE)
        return [instant for instant in found if start < instant <= end]


@dataclass
class Job:
    times: Times
    guarded: bool = True
    has_test: bool = False  # which says no during maintenance


@dataclass
class Row:
    """A log line, and what it really stands for."""

    text: bytes
    written: float
    job: str
    instant: int
    by_cron: bool
    boot: str


@dataclass
class LogFile:
    rows: list = field(default_factory=list)

    def lines_of(self, _path, since):
        """Read as Log.lines_of does, but never more than it promises."""
        return [row.text for row in reversed(self.rows) if row.written >= since - 2 * HOUR]


class ModelHost:
    """The clock rests in the middle of a minute, and each action takes a moment."""

    def __init__(self):
        self.now = FIRST_DAY + 20
        self.story = []
        self.jobs = {}
        self.changed = self.now  # the crontab
        self.files = [LogFile()]  # the current one first
        self.note = 0.0  # of the last entry
        self.serial = itertools.count()
        self.owed, self.ran = set(), set()  # of pairs: a job's name and an instant
        self.in_maintenance = False
        self.refused = set()  # the runs whose test has said no
        self.disturbed = 0  # when a log was last lost, or the zone changed
        self.set_zone(0)
        self.boot()

    def tell(self, text):
        self.now += 0.25
        self.story.append(f"{nx.iso_time(self.now)} {text}")

    # Time and cron

    def pass_time(self, seconds):
        """Move the clock on by whole minutes, and list the runs that fall due."""
        start = int(self.now)
        end = start - start % MINUTE + seconds + 20
        due = [
            (name, instant)
            for name, job in self.jobs.items()
            for instant in job.times.between(start, end, self.zone)
        ]
        self.now = end
        self.owed.update(due)
        return sorted(due, key=lambda run: run[1])

    def stay_up(self, seconds):
        for order, (name, instant) in enumerate(self.pass_time(seconds)):
            if self.in_maintenance and self.jobs[name].has_test:
                self.owed.remove((name, instant))
                self.refused.add((name, instant))
                continue
            self.ran.add((name, instant))
            if self.jobs[name].guarded:
                self.log_run(name, instant, instant + 1 + order / 1000)

    def go_down(self, seconds):
        self.tell("shut down")
        self.pass_time(seconds)
        self.boot()

    def stop_cron(self, seconds, meanwhile):
        self.tell("stop cron")
        self.pass_time(seconds)
        meanwhile()
        self.tell("start cron")
        self.cron_since = self.now

    def boot(self):
        self.tell("boot")
        self.boot_name, self.boot_time = f"{next(self.serial):08x}", self.now
        self.cron_since = self.now + 0.125

    def set_zone(self, hours_east):
        """Change the zone, and restart cron so that it follows."""
        self.zone = hours_east
        nx.set_zone(f"XXX{-hours_east:+d}")
        self.tell(f"the zone is UTC{hours_east:+d}")
        self.disturbed = self.rezoned = self.cron_since = self.now

    # The crontab

    def write_crontab(self, **changes):
        """Put in some jobs. None removes one."""
        self.jobs = {name: job for name, job in (self.jobs | changes).items() if job}
        self.tell(f"crontab: {'; '.join(self.crontab_rows())}")
        self.changed = self.now

    def crontab_rows(self):
        for name, job in self.jobs.items():
            wrapper = "noexcuses " if job.guarded else ""
            yield f"{job.times} {self.test_of(name)}{wrapper}{name}"

    def test_of(self, name):
        return "test ! -e /etc/maint && " if self.jobs[name].has_test else ""

    def guarded_lines(self):
        crontab = nx.Crontab("crontab", USER, self.changed, dialect=nx.DEBIAN)
        text = "".join(f"{row}\n" for row in self.crontab_rows())
        crontab.parse(text.encode(), lambda _user: {"HOME": HOME, "SHELL": "/bin/sh"})
        assert not crontab.problems
        return crontab.lines

    # The log

    def log_run(self, name, instant, started, line=None):
        """Log a success: of cron's start, or of a recovery's launch of a line."""
        run_id = f"{next(self.serial):06x}"
        entry = nx.Entry(id=run_id, host=NAME, machine=NAME, user=USER, args=(name,), cwd=HOME)
        entry.config, entry.delay, entry.boot = "/etc/noexcuses.conf", "1m", self.boot_name
        entry.event, entry.attempt, entry.scheduled = "succeeded", 1, instant
        entry.started = entry.written = round(started, 3)
        if line:
            entry.launch, entry.line = f"{run_id}-0", line.key
        else:
            entry.cron_started = instant + 0.5
            entry.line = nx.digest(f"{self.test_of(name)}noexcuses {name}")
        rows = self.files[0].rows
        if not rows:
            entry.previous = self.note or nx.UNKNOWN_TIME
        text = nx.encode_entry(entry).removesuffix(b"\n")
        rows.append(Row(text, entry.written, name, instant, not line, self.boot_name))
        self.note = entry.written

    def rotate(self):
        self.tell("rotate the log")
        if len(self.files) == KEPT_FILES:
            self.files.pop()
        self.files.insert(0, LogFile())

    def lose_file(self, number):
        self.tell(f"lose file {number} of the log")
        self.files[number] = LogFile()
        self.disturbed = self.now

    def wipe_spool(self):
        self.tell("wipe the spool")
        self.files, self.note, self.disturbed = [LogFile()], 0.0, self.now

    def rows_of(self, name):
        """List the runs of a job that the log still holds, oldest first."""
        rows = [row for file in self.files for row in file.rows if row.job == name]
        return sorted(rows, key=lambda row: row.instant)

    def could_have_had(self, name, times):
        """Tell whether a job's last logged runs fit other times, with none left out while up."""
        rows = self.rows_of(name)
        if not rows:
            return False
        last = rows[-1].instant
        due = times.between(last - 7 * DAY, last, self.zone)
        week = [row for row in rows if row.instant > last - 7 * DAY]
        if last not in due:
            return False
        if any(row.instant not in due for row in week[-3:]):
            return False
        for earlier, later in itertools.pairwise(row for row in week if row.by_cron):
            skipped = any(earlier.instant < instant < later.instant for instant in due)
            if skipped and earlier.boot == later.boot:
                return False
        return True

    # Recovery

    def verdicts(self, start):
        """Judge the runs since start, as Audit.verdicts does. Those with an entry are left out."""
        lines = self.guarded_lines()
        matcher = nx.RunMatcher(lines, start, int(self.now) - nx.CRON_SLACK + 1, {HOME: HOME})
        evidence = nx.LogsAndStates(None, start)  # with no console, a torn line is an error
        for number, file in enumerate(self.files):
            evidence.add_log(f"{LOG}.{number}", file.lines_of(LOG, start))
        entries = [known.last for known in nx.one_for_each_launch(evidence.history())]
        matcher.assign_entries(entries)
        lacking = {line for line in lines if matcher.unaccounted(line)}
        if not lacking:
            return []
        everything = (nx.decode_entry(row.text) for file in self.files for row in file.rows)
        older = [entry for entry in nx.summarize(everything) if entry.written < start]
        timeline = self.timeline(evidence, older)
        found = []
        for line in (line for line in lines if line in lacking):
            past = [entry for entry in (*entries, *older) if line in matcher.lines_of(entry)]
            case = nx.LineEvidence(line, matcher, timeline, past)
            for instant in matcher.unaccounted(line):
                kind, reason = nx.judge(case, instant)
                found.append(nx.Verdict(line=line, instant=instant, kind=kind, reason=reason))
        return sorted(found, key=lambda verdict: verdict.instant)

    def timeline(self, evidence, older):
        """Do as LogsAndStates.timeline does."""
        host = nx.Host(name=NAME, now=self.now, boot_names=[self.boot_name])
        host.boot_time, host.cron_since = self.boot_time, self.cron_since
        note = self.note or nx.UNKNOWN_TIME
        note = 0 if 0 < note < evidence.since else note
        return nx.Timeline(host, [*evidence.logs.values(), *([entry] for entry in older)], note)

    def launch(self, verdict):
        self.now += 0.01
        self.ran.add(run_of(verdict))
        self.log_run(*run_of(verdict), self.now, verdict.line)


def run_of(verdict):
    return verdict.line.calls[0].args[0], verdict.instant
