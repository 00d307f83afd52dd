"""Measure the false detections and delays of the sequential test, on independent random observations.

    python benchmarks/run_lengths.py [--observations 200000] [--trials 50]

The observations go straight to `aether.advance_cusum` in a temporary database, 360 a day. The figures do not
depend on hardware.
"""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psycopg
from report import report_metric

from aether_stack.database.migrator import apply_migrations
from aether_stack.database.postgres import run_embedded_postgres

OBSERVATIONS_PER_MONTH = 10_800
REFERENCE_COUNT = 1_000
STABLE_RATES = (0.01, 0.03, 0.1, 0.3)
RATE_CHANGES = ((0.01, 0.3), (0.01, 0.13), (0.1, 0.6))
DETECTION_QUERY = """
select event, (last_observation).position, ((state).excursion).hit_count
from aether.advance_cusum(
    (select k from aether.degradation_kinds as k where kind = 'tool_empty'), false,
    array(
        select row(
            '', '', '', n, n, timestamptz '2026-01-01Z' + n * interval '4 minutes', null,
            (random() < case when n > %(onset)s then %(after)s else %(before)s end)::integer
        )::aether.observation
        from generate_series(1, %(count)s::integer) as n
    ),
    aether.create_cusum_state()
)
"""


def count_false_detections(db, rate, observation_count):
    """Each stream is a new workflow's first month, and ends at its first detection."""
    detection_count = 0
    while observation_count > 0:
        parameters = {"onset": 0, "before": rate, "after": rate, "count": OBSERVATIONS_PER_MONTH}
        event, position, _ = db.execute(DETECTION_QUERY, parameters).fetchone()
        detection_count += event is not None
        observation_count -= position
    return detection_count


def measure_delay_in_hits(db, before, after):
    parameters = {"onset": REFERENCE_COUNT, "before": before, "after": after, "count": 2 * REFERENCE_COUNT}
    event, _, hit_count = db.execute(DETECTION_QUERY, parameters).fetchone()
    return hit_count if event else float("inf")


def run_benchmark():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--observations", type=int, default=200_000, help="for each unchanged rate")
    parser.add_argument("--trials", type=int, default=50, help="for each change")
    options = parser.parse_args()
    with TemporaryDirectory() as directory, run_embedded_postgres(Path(directory)) as database_url:
        apply_migrations(database_url)
        with psycopg.connect(database_url, autocommit=True) as db:
            db.execute("select setseed(0)")
            month_count = options.observations / OBSERVATIONS_PER_MONTH
            for rate in STABLE_RATES:
                detection_count = count_false_detections(db, rate, options.observations)
                report_metric(f"Steady at {rate:.0%}: false", detection_count, f"in {month_count:.0f} months")
            for before, after in RATE_CHANGES:
                delays = [measure_delay_in_hits(db, before, after) for _ in range(options.trials)]
                report_metric(
                    f"{before:.0%} to {after:.0%}: median delay", median(delays), "hits", at_most=15
                )


if __name__ == "__main__":
    run_benchmark()
