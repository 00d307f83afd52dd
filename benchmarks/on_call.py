"""Plant incidents in weeks of support traffic, and score the notifications of a temporary deployment.

    python benchmarks/on_call.py CONVERSATIONS ARRIVALS [--seeds 0 1] [--incidents cost slow] [--verbose]

CONVERSATIONS has the directories retail/ and airline/ of chat logs, and ARRIVALS a .csv.gz of requests per
minute. Each seed is one workflow: unchanged traffic, then the incidents, a day or more apart. A notification
catches an incident if it comes between the first and the last record that shows the fault, or within an
hour after. One that comes later, before the next incident, counts as raised by the recovery.
The exit status is 1 if a target is missed.
"""

import argparse
import math
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from statistics import median

from detection import start_temporary_deployment
from on_call_incidents import INCIDENTS
from on_call_traffic import TENANT, TrafficSource
from report import missed_targets, report_metric

from aether.client import workflow_path

BATCH_SIZE = 100
FAULTS_PER_BATCH = 2  # until the incident is caught; the resolution of a delay that no detected_run_id gives
MAX_POLLED_FAULTS = 40
GRACE_PERIOD = timedelta(hours=1)
RUN_ALERT_LIFETIME = timedelta(days=1)


@dataclass
class Outcome:
    """What one incident caused in one stream."""

    delay: float = math.inf  # records that showed the fault, up to the first notification
    alert_ids: list[int] = field(default_factory=list)
    is_resolved: bool = False
    recovery_alert_count: int = 0


def is_notification(alert):
    """Whether a webhook with default settings receives it. Silence is not simulated."""
    return alert["severity"] in ("high", "critical") if alert["type"] == "run" else alert["type"] != "silence"


class StreamScorer:
    """Sends one stream, and attributes each notification to an incident or to unchanged traffic."""

    def __init__(self, client, records, verbose):
        self.client, self.records, self.verbose = client, records, verbose
        self.workflow_id = records[0].body["workflow_id"]
        self.alerts_path = f"{workflow_path(TENANT, self.workflow_id)}/alerts"
        self.faults = defaultdict(list)
        for record in filter(lambda record: record.fault, records):
            self.faults[record.fault].append(record.sent_at)
        self.outcomes = {name: Outcome() for name in self.faults}
        self.notified_ids, self.false_count = set(), 0

    def send_stream(self):
        batch = []
        for record in self.records:
            if record.fault and record.sent_at == self.faults[record.fault][0]:
                self._send_batch(batch)
            batch.append(record)
            if len(batch) == BATCH_SIZE or self._is_poll_due(record):
                self._send_batch(batch)
        self._send_batch(batch)

    def _is_poll_due(self, record):
        if not record.fault or self.outcomes[record.fault].alert_ids:
            return False
        fault_count = self._count_faults(record.fault, record.sent_at)
        is_last = fault_count == len(self.faults[record.fault])
        return is_last or (fault_count % FAULTS_PER_BATCH == 0 and fault_count <= MAX_POLLED_FAULTS)

    def _count_faults(self, name, until):
        return sum(sent_at <= until for sent_at in self.faults[name])

    def _find_latest_incident(self, until):
        started = [name for name, times in self.faults.items() if times[0] <= until]
        return started[-1] if started else None

    def _send_batch(self, batch):
        if not batch:
            return
        body = {name: [r.body for r in batch if r.list_name == name] for name in ("runs", "scores")}
        if rejected := self.client.post("/api/ingest", body, assess=True)["rejected"]:
            sys.exit(f"error: a record was rejected: {rejected[0]}")
        if body["scores"]:
            self.client.post("/jobs/run", None)  # a job assesses the scores that arrive after their run
        now = batch[-1].sent_at
        run_times = {record.body["run_id"]: record.sent_at for record in batch if record.list_name == "runs"}
        alerts = {alert["id"]: alert for alert in self.client.pages(self.alerts_path)}
        for alert in reversed(alerts.values()):
            if is_notification(alert) and alert["id"] not in self.notified_ids:
                self._attribute_alert(alert, run_times.get(alert["detected_run_id"], now))
            self._expire_run_alert(alert, now)
        if name := self._find_latest_incident(now):
            outcome = self.outcomes[name]
            states = {alerts[alert_id]["state"] for alert_id in outcome.alert_ids}
            outcome.is_resolved = states == {"resolved"}
        batch.clear()

    def _expire_run_alert(self, alert, now):
        """The job that does this follows the wall clock, which does not advance with the stream."""
        is_expired = datetime.fromisoformat(alert["last_seen_at"]) + RUN_ALERT_LIFETIME <= now
        if alert["type"] == "run" and alert["state"] == "open" and is_expired:
            alert.update(self.client.post(f"{self.alerts_path}/{alert['id']}/resolve", {}))

    def _attribute_alert(self, alert, raised_at):
        self.notified_ids.add(alert["id"])
        if not (name := self._find_latest_incident(raised_at)):
            self.false_count += 1
            label = "FALSE"
        elif raised_at <= self.faults[name][-1] + GRACE_PERIOD:
            outcome, fault_count = self.outcomes[name], self._count_faults(name, raised_at)
            outcome.delay = min(outcome.delay, fault_count)
            outcome.alert_ids.append(alert["id"])
            label = f"{name} after {fault_count} of {len(self.faults[name])}"
        else:
            self.outcomes[name].recovery_alert_count += 1
            label = f"RECOVERY from {name}"
        if self.verbose:
            heading = f"{self.workflow_id} {raised_at:%a %H:%M} {label}: {alert['severity']} {alert['type']}"
            print(f"{heading}: {alert['summary'][:200]}", file=sys.stderr)


def score_seeds(options, seeds):
    """Return the outcomes by incident, and the number of false notifications, of each seed."""
    source, results = TrafficSource(options.conversations, options.arrivals), []
    with start_temporary_deployment() as client:
        for seed in seeds:
            records = source.generate_records(seed, options.unchanged_days, options.incidents)
            scorer = StreamScorer(client, records, options.verbose)
            scorer.send_stream()
            results.append((scorer.outcomes, scorer.false_count))
    return results


def report_results(options, results):
    for name in options.incidents:
        incident, outcomes = INCIDENTS[name], [by_name.get(name, Outcome()) for by_name, _ in results]
        min_caught, max_delay = (math.ceil(0.9 * len(results)), 15) if incident.has_target else (None, None)
        caught_count = sum(bool(outcome.alert_ids) for outcome in outcomes)
        report_metric(f"{incident.label}: caught", caught_count, f"of {len(results)}", at_least=min_caught)
        report_metric("  median delay", median(o.delay for o in outcomes), "runs", at_most=max_delay)
        report_metric("  resolved before the next incident", sum(o.is_resolved for o in outcomes), "seeds")
        report_metric("  raised by the recovery", sum(o.recovery_alert_count for o in outcomes), "alerts")
    month_count = len(results) * options.unchanged_days / 30
    false_rate = sum(false_count for _, false_count in results) / month_count
    report_metric(
        f"False notifications, in {month_count:.1f} workflow-months", false_rate, "a month", at_most=1
    )


def run_benchmark():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("conversations")
    parser.add_argument("arrivals")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10)))
    parser.add_argument("--incidents", nargs="*", choices=INCIDENTS, default=list(INCIDENTS))
    parser.add_argument("--unchanged-days", type=int, default=7, help="before the first incident; at least 1")
    parser.add_argument("--workers", type=int, default=2, help="deployments that run in parallel")
    parser.add_argument("--verbose", action="store_true", help="print each notification")
    options = parser.parse_args()
    if min(options.unchanged_days, options.workers) < 1:
        parser.error("--unchanged-days and --workers must be at least 1")
    worker_count = min(options.workers, len(options.seeds))
    seed_groups = [options.seeds[index::worker_count] for index in range(worker_count)]
    with ProcessPoolExecutor(worker_count) as pool:
        groups = pool.map(partial(score_seeds, options), seed_groups)
        report_results(options, [result for group in groups for result in group])
    return bool(missed_targets)


if __name__ == "__main__":
    sys.exit(run_benchmark())
