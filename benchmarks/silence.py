"""Score silence detection on recorded arrival counts, with the database's own rules and simulated time.

    python benchmarks/silence.py DIRECTORY [--verbose]

DIRECTORY contains a .csv.gz with the column `minute`, counted from midnight, and one column of request counts
for each series. Only the series named `*_conversation` have targets. The exit status is 1 if one is missed.
"""

import argparse
import csv
import gzip
import sys
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import psycopg
from psycopg.types.multirange import Multirange
from psycopg.types.range import Range
from report import missed_targets, report_metric

from aether_stack.database import postgres
from aether_stack.database.migrator import apply_migrations

START_TIME = datetime(2026, 1, 7, tzinfo=UTC)  # a Wednesday, so that the data's quiet days are weekends
SLOTS_PER_HOUR = 12
SLOTS_PER_DAY = 24 * SLOTS_PER_HOUR
FIRST_CHECK_SLOTS = 3
WARM_UP_DAYS = 7
OUTAGE_HOURS = (12, 15, 18, 21)
FIRST_ALERT_SQL = """
select check_time, reason
from (
    select %(active)s::tstzmultirange
        * multirange(tstzrange(%(idle_since)s - interval '15 days', %(idle_since)s))
    offset 0
) as history (active_ranges),
    generate_series(%(first_check)s, %(last_check)s, interval '5 minutes') as check_time,
    aether.get_silence_reason(active_ranges, check_time, %(outages)s::timestamptz[]) as reason
where reason is not null limit 1
"""


def load_active_slots(directory):
    """Return, for each series, the sorted indexes of the 5-minute slots that had a request."""
    with gzip.open(next(directory.glob("*.csv.gz")), "rt") as lines:
        rows = list(csv.DictReader(lines))
    names = [name for name in rows[0] if name != "minute"]
    return {name: sorted({int(row["minute"]) // 5 for row in rows if int(row[name])}) for name in names}


def get_slot_time(slot):
    return START_TIME + timedelta(minutes=5 * slot)


class SeriesScorer:
    """Makes the checks that the job `detect_silence` would make on one series."""

    def __init__(self, connection, slots):
        self.connection, self.slots = connection, slots
        self.pauses = [(last + 1, resumed) for last, resumed in pairwise(slots) if resumed > last + 1]
        bounds = [slots[0], *(bound for pause in self.pauses for bound in pause), slots[-1] + 1]
        times = list(map(get_slot_time, bounds))
        self.active_ranges = list(map(Range, times[::2], times[1::2], strict=True))
        self.false_alerts = []

    def find_first_alert(self, idle_slot, last_check_slot):
        """Return (time, reason) of the alert if no run arrives from `idle_slot` on, or None."""
        idle_since = get_slot_time(idle_slot)
        oldest = idle_since - timedelta(days=15)
        parameters = {
            "active": Multirange(r for r in self.active_ranges if r.upper > oldest and r.lower < idle_since),
            "idle_since": idle_since,
            "first_check": get_slot_time(idle_slot + FIRST_CHECK_SLOTS),
            "last_check": get_slot_time(last_check_slot),
            "outages": [time for time, _ in self.false_alerts],
        }
        return self.connection.execute(FIRST_ALERT_SQL, parameters).fetchone()

    def collect_false_alerts(self):
        for idle_slot, resumed_slot in self.pauses:
            is_checked = resumed_slot >= idle_slot + FIRST_CHECK_SLOTS
            if is_checked and (alert := self.find_first_alert(idle_slot, resumed_slot)):
                self.false_alerts.append(alert)

    def list_outage_results(self):
        """Return, for each planted outage, whether an alert comes less than an hour after its start."""
        results = []
        for day in range(WARM_UP_DAYS, self.slots[-1] // SLOTS_PER_DAY):
            for hour in OUTAGE_HOURS:
                start_slot = day * SLOTS_PER_DAY + hour * SLOTS_PER_HOUR
                idle_slot = self.slots[bisect_left(self.slots, start_slot) - 1] + 1
                results.append(self.find_first_alert(idle_slot, start_slot + SLOTS_PER_HOUR - 1) is not None)
        return results


def report_series(connection, name, slots, verbose):
    scorer, has_target = SeriesScorer(connection, slots), name.endswith("_conversation")
    scorer.collect_false_alerts()
    for time, reason in scorer.false_alerts if verbose else ():
        print(f"{name}: false alert on {time:%a %d %b %H:%M}: {reason}", file=sys.stderr)
    monthly_rate = len(scorer.false_alerts) * 30 * SLOTS_PER_DAY / slots[-1]
    report_metric(f"{name}: false alerts", monthly_rate, "a month", at_most=1 if has_target else None)
    if has_target:
        caught_percent = 100 * mean(scorer.list_outage_results())
        report_metric(f"{name}: daytime outages caught within an hour", caught_percent, "%", at_least=99)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--verbose", action="store_true", help="show each false alert")
    args = parser.parse_args()
    if not any(args.directory.glob("*.csv.gz")):
        parser.error(f"{args.directory} has no .csv.gz file")
    with TemporaryDirectory() as directory, postgres.run_embedded_postgres(Path(directory)) as database_url:
        apply_migrations(database_url)
        with psycopg.connect(database_url, autocommit=True) as connection:
            for name, slots in load_active_slots(args.directory).items():
                report_series(connection, name, slots, args.verbose)
    return 1 if missed_targets else 0


if __name__ == "__main__":
    sys.exit(main())
