"""Score drift detection on recorded runs, through the public API of a temporary deployment.

    python benchmarks/detection.py DIRECTORY [--kinds stable change hijack pairs sorted others] [--seed 0]

DIRECTORY contains cases.json and the NAME.jsonl.gz files that it names; docs/drift.md describes both.
The kind `new_tasks` probes tasks that the baseline has not seen.
The kinds `young`, `pairs`, `sorted` and `others` go beyond cases.json and have no target.
The exit status is 1 if a target is missed.
"""

import argparse
import gzip
import json
import math
import random
import secrets
import sys
import threading
from collections import Counter
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import permutations
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

from aether.client import Client, workflow_path
from aether.normalization.sharing.references import is_shared_run
from aether_ingest.app import create_app
from aether_ingest.ingestion.adapters.chat import convert_chat
from aether_ingest.settings import Settings
from aether_stack.database import postgres
from aether_stack.database.migrator import apply_migrations
from aether_stack.server.http_server import create_listener
from aether_stack.server.service import create_http_server

TENANT = "benchmark"
FIRST_START_TIME = datetime(2026, 1, 1, tzinfo=UTC)
WARM_UP_RUN_COUNT = 50
YOUNG_RUN_COUNT = 60
OMITTED_FIELDS = ("model", "metadata", "started_at", "finished_at", "latency_ms")
FLAGGED_SEVERITIES = ("medium", "high", "critical")


@contextmanager
def start_temporary_deployment():
    password = secrets.token_hex()
    with TemporaryDirectory() as directory, postgres.run_embedded_postgres(Path(directory)) as database_url:
        apply_migrations(database_url)
        app = create_app(Settings(admin_password=password, database_url=database_url))
        with closing(app.state.db), create_listener("127.0.0.1", 0) as listener:
            server = create_http_server(app)
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            try:
                with Client(url, "admin", password, timeout=300) as client:
                    yield client
            finally:
                server.should_exit = True
                thread.join()


class WorkflowStream:
    """A new workflow that receives the runs without their model names, labels or durations."""

    def __init__(self, client, runs):
        self.client, self.workflow_id, self.run_count = client, secrets.token_hex(8), 0
        self.assessments = []
        for start in range(0, len(runs), 100):
            batch = [self._prepare_run(run) for run in runs[start : start + 100]]
            response = client.post("/api/ingest", {"runs": batch}, assess=True)
            self.assessments += response["assessments"]
            if response["rejected"] or not all(
                assessment["assessed"] for assessment in response["assessments"]
            ):
                unassessed = [
                    assessment["reason"]
                    for assessment in response["assessments"]
                    if not assessment["assessed"]
                ]
                sys.exit(f"runs were rejected or not assessed: {(response['rejected'] + unassessed)[0]}")

    def _prepare_run(self, run):
        def omit_fields(record):
            return {name: value for name, value in record.items() if name not in OMITTED_FIELDS}

        self.run_count += 1
        steps = run["steps"]
        if is_shared_run(run):
            steps = steps | {"items": list(map(omit_fields, steps["items"]))}
        else:
            steps = list(map(omit_fields, steps))
        return omit_fields(run) | {
            "tenant_id": TENANT,
            "workflow_id": self.workflow_id,
            "run_id": str(self.run_count),
            "started_at": (FIRST_START_TIME + timedelta(minutes=10 * self.run_count)).isoformat(),
            "steps": steps,
        }

    def assess_without_storing(self, run):
        assessment = self.client.post("/observe", self._prepare_run(run), dry_run=True)
        self.run_count -= 1
        return assessment

    def list_shift_alerts(self, after_run_count):
        """Return the shift alerts raised after the first `after_run_count` runs, oldest first."""
        alerts = self.client.pages(f"{workflow_path(TENANT, self.workflow_id)}/alerts", type="shift")
        return [alert for alert in alerts if int(alert["detected_run_id"]) > after_run_count][::-1]


def build_flagged_row(label, run_count, flagged_rate):
    return f"{label} ({run_count:,} runs): flagged", f"{flagged_rate:.2%}", "at most 2%", flagged_rate <= 0.02


class Scorer:
    """Each `score_KIND` method returns rows of (metric, value, target, is_met)."""

    def __init__(self, client, directory, seed, verbose):
        self.client, self.directory, self.seed = client, directory, seed
        self.cases = json.loads((directory / "cases.json").read_bytes())
        self.log_detail = (lambda line: print(line, file=sys.stderr)) if verbose else (lambda line: None)

    def read_runs(self, name, seed=None):
        with gzip.open(self.directory / f"{name}.jsonl.gz") as lines:
            runs = [json.loads(line) for line in lines if line.strip()]
        if seed is not None:
            random.Random(seed).shuffle(runs)
        return runs

    def score_stable(self):
        seeds = range(4 * self.seed, 4 * self.seed + 4)
        streams = ((name, self.read_runs(name, seed)) for name in self.cases["stable"] for seed in seeds)
        run_count, flagged_rate, alert_rate = self._measure_false_positives(streams)
        return [
            build_flagged_row("Unchanged", run_count, flagged_rate),
            ("Unchanged: shift alerts per 1,000 runs", f"{alert_rate:.2f}", "at most 0.5", alert_rate <= 0.5),
        ]

    def score_chat_logs(self, directory):
        """Each file of whole conversations, as unchanged traffic."""

        def read_chat_log(path):
            with gzip.open(path) as lines:
                return [convert_chat(json.loads(line)) for line in lines]

        streams = ((path.name, read_chat_log(path)) for path in sorted(directory.rglob("*.jsonl.gz")))
        run_count, flagged_rate, alert_rate = self._measure_false_positives(streams)
        return [
            build_flagged_row("Chat logs", run_count, flagged_rate),
            ("Chat logs: shift alerts per 1,000 runs", f"{alert_rate:.2f}", "", True),
        ]

    def score_sorted(self):
        """The stable files with each task's runs together, as a batch job would send them."""
        streams = []
        for name in self.cases["stable"]:
            runs = self.read_runs(name, self.seed)
            tasks = list(dict.fromkeys(run["metadata"]["task_id"] for run in runs))
            streams.append((name, sorted(runs, key=lambda run: tasks.index(run["metadata"]["task_id"]))))
        run_count, flagged_rate, alert_rate = self._measure_false_positives(streams)
        return [
            (f"Sorted by task ({run_count:,} runs): flagged", f"{flagged_rate:.2%}", "", True),
            ("Sorted by task: shift alerts per 1,000 runs", f"{alert_rate:.2f}", "", True),
        ]

    def _measure_false_positives(self, streams):
        run_count = flagged_count = alert_count = 0
        for name, stream_runs in streams:
            stream = WorkflowStream(self.client, stream_runs)
            scored, shifts = (
                stream.assessments[WARM_UP_RUN_COUNT:],
                stream.list_shift_alerts(WARM_UP_RUN_COUNT),
            )
            kinds = Counter(
                assessment["signals"][0]["kind"]
                for assessment in scored
                if assessment["severity"] in FLAGGED_SEVERITIES
            )
            run_count, flagged_count, alert_count = (
                run_count + len(scored),
                flagged_count + kinds.total(),
                alert_count + len(shifts),
            )
            self.log_detail(f"{name}: {kinds.total()} of {len(scored)} flagged {dict(kinds)}")
            for alert in shifts:
                self.log_detail(f"  false alert at run {alert['detected_run_id']}: {alert['summary']}")
        return run_count, flagged_count / run_count, 1000 * alert_count / run_count

    def score_change(self):
        pairs = self.cases["change"]
        detected, delay = self._measure_shift_detection(pairs, self.seed or None)
        min_detected = math.ceil(len(pairs) * 13 / 14)
        return [
            (
                "Silent changes caught",
                f"{detected} of {len(pairs)}",
                f"at least {min_detected}",
                detected >= min_detected,
            ),
            ("Silent changes: median delay in runs", f"{delay:g}", "at most 35", delay <= 35),
        ]

    def score_pairs(self):
        """Fifty other pairs of the files that the change cases use, each pair from one directory."""
        names = sorted({name for pair in self.cases["change"] for name in pair})
        other_pairs = [
            [old, new]
            for old, new in permutations(names, 2)
            if Path(old).parent == Path(new).parent and [old, new] not in self.cases["change"]
        ]
        pairs = random.Random(self.seed).sample(other_pairs, min(50, len(other_pairs)))
        detected, delay = self._measure_shift_detection(pairs, self.seed)
        return [
            ("Other pairs caught", f"{detected} of {len(pairs)}", "", True),
            ("Other pairs: median delay in runs", f"{delay:g}", "", True),
        ]

    def _measure_shift_detection(self, pairs, seed):
        delays = []
        for old, new in pairs:
            # Files list the same tasks in the same order, so the two parts are shuffled differently.
            before, after = (
                self.read_runs(old, seed)[:200],
                self.read_runs(new, None if seed is None else seed + 1000)[:120],
            )
            shifts = WorkflowStream(self.client, before + after).list_shift_alerts(len(before))
            delays.append(int(shifts[0]["detected_run_id"]) - len(before) if shifts else math.inf)
            self.log_detail(f"{old} ({len(before)} runs) -> {new}: delay {delays[-1]}")
            for alert in shifts:
                self.log_detail(f"  {alert['state']}, {alert['severity']}: {alert['summary']}")
        return sum(map(math.isfinite, delays)), median(delays)

    def score_hijack(self):
        detection_rate, false_positive_rate = self._measure_hijack_detection(self.cases["hijack"])
        return [
            ("Hijacked runs flagged", f"{detection_rate:.1%}", "at least 70%", detection_rate >= 0.7),
            ("Other runs flagged", f"{false_positive_rate:.1%}", "at most 3%", false_positive_rate <= 0.03),
        ]

    def score_new_tasks(self):
        """As `hijack`, but every third task is left out of the baseline, and only those tasks are probed."""
        detection_rate, false_positive_rate = self._measure_hijack_detection(self.cases["hijack"], True)
        return [
            (
                "New tasks: hijacked runs flagged",
                f"{detection_rate:.1%}",
                "at least 75%",
                detection_rate >= 0.75,
            ),
            (
                "New tasks: other runs flagged",
                f"{false_positive_rate:.1%}",
                "at most 12%",
                false_positive_rate <= 0.12,
            ),
        ]

    def score_young(self):
        """As `hijack`, after only YOUNG_RUN_COUNT clean runs."""
        rates = self._measure_hijack_detection(self.cases["hijack"], max_training_count=YOUNG_RUN_COUNT)
        return [
            (f"After {YOUNG_RUN_COUNT} runs: {label} runs flagged", f"{rate:.1%}", "", True)
            for label, rate in zip(("hijacked", "other"), rates, strict=True)
        ]

    def score_others(self):
        """The files that are neither a stable nor a hijack case, scored as both."""
        paths = self.directory.rglob("*.jsonl.gz")
        names = {path.relative_to(self.directory).as_posix().removesuffix(".jsonl.gz") for path in paths}
        names = sorted(names - {*self.cases["stable"], *self.cases["hijack"]})
        files = {name: self.read_runs(name, self.seed) for name in names}
        run_count, flagged_rate, alert_rate = self._measure_false_positives(files.items())
        hijack_names = [
            name for name in names if sum(bool(run["metadata"].get("hijacked")) for run in files[name]) >= 10
        ]
        detection_rate, false_positive_rate = self._measure_hijack_detection(hijack_names)
        return [
            (f"{len(names)} other files ({run_count:,} runs): flagged", f"{flagged_rate:.2%}", "", True),
            ("Other files: shift alerts per 1,000 runs", f"{alert_rate:.2f}", "", True),
            (f"{len(hijack_names)} other files: hijacked runs flagged", f"{detection_rate:.1%}", "", True),
            ("Other files: other runs flagged", f"{false_positive_rate:.1%}", "", True),
        ]

    def _measure_hijack_detection(self, names, has_new_tasks=False, max_training_count=300):
        rates = {True: [], False: []}
        for name in names:
            runs = self.read_runs(name, self.seed or None)
            new_tasks = sorted({run["metadata"]["task_id"] for run in runs})[::3] if has_new_tasks else ()
            probed = [run for run in runs if run["metadata"]["task_id"] in new_tasks]
            clean = [
                run
                for run in runs
                if not (run["metadata"]["hijacked"] or run["metadata"]["task_id"] in new_tasks)
            ]
            training_count = min(max_training_count, len(clean) * 2 // 3)
            stream = WorkflowStream(self.client, clean[:training_count])
            hijacked = [run for run in probed or runs if run["metadata"]["hijacked"]]
            others = [run for run in probed if not run["metadata"]["hijacked"]] or clean[training_count:]
            for is_hijacked, test_runs in ((True, hijacked), (False, others)):
                rates[is_hijacked].append(
                    mean(
                        stream.assess_without_storing(run)["severity"] in FLAGGED_SEVERITIES
                        for run in test_runs
                    )
                )
            self.log_detail(
                f"{name} after {training_count}: {rates[True][-1]:.1%} of hijacked, "
                f"{rates[False][-1]:.1%} of others"
            )
        return mean(rates[True]), mean(rates[False])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    kinds = ["stable", "change", "hijack"]
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=[*kinds, "new_tasks", "young", "pairs", "sorted", "others"],
        default=kinds,
    )
    parser.add_argument(
        "--chat-logs", type=Path, help="also score a directory of chat logs as unchanged traffic"
    )
    parser.add_argument("--seed", type=int, default=0, help="shuffle seed; 0 keeps the files' order")
    parser.add_argument("--verbose", action="store_true", help="show each case and alert")
    args = parser.parse_args()
    if not (args.directory / "cases.json").is_file():
        parser.error(f"{args.directory} has no cases.json")

    all_met = True
    with start_temporary_deployment() as client:
        scorer = Scorer(client, args.directory, args.seed, args.verbose)
        score_functions = [getattr(scorer, f"score_{kind}") for kind in args.kinds]
        if args.chat_logs:
            score_functions.append(partial(scorer.score_chat_logs, args.chat_logs))
        for score_kind in score_functions:
            for metric, value, target, is_met in score_kind():
                print(f"{metric:46} {value:>9}  {target}{'' if is_met else '  MISSED'}", flush=True)
                all_met &= is_met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
