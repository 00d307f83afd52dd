"""Measures the performance targets. The exit status is 1 if one is missed.

    python benchmarks/performance.py [--data DIRECTORY] [--conversations DIRECTORY] [--other CHECKOUT]
                                     [--only PART ...] [--rounds 3] [--size 1]

Run it after `make test`, on an idle Linux machine. A part is skipped without the directory of its data.
workloads.py describes the parts that are compared with MLflow. Those that are not default need Chromium
and Node.js, and `scale` needs 30 GB of disk.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import checks
import conversation_features
import features
import latency
import peer_comparison
from report import missed_targets, report_metric, time_calls_ms
from workloads import WORKLOAD_NAMES

from aether_stack.database import postgres

DEFAULT_PARTS = [
    "standard",
    "real",
    "long",
    "documents",
    "retail",
    "airline",
    "checks",
    "conversation-features",
]


def measure_machine_speed():
    """Time a fixed loop, since a shared machine's speed varies and affects every absolute figure."""
    timings = time_calls_ms(lambda _: sum(n * n for n in range(10_000)), 500)
    report_metric("Machine speed: a fixed Python loop", median(timings), "ms")


def make_script_part(name):
    def run_part(cluster_url, directory, args):
        if subprocess.run([sys.executable, Path(__file__).with_name(name)]).returncode:
            missed_targets.append(name)

    return run_part


def measure_conversation_features(cluster_url, directory, args):
    if args.conversations:
        conversation_features.measure_conversation_features(cluster_url, directory, args)


def compare_with_mlflow(cluster_url, directory, args):
    names = [name for name in args.only if name in WORKLOAD_NAMES]
    peer_comparison.compare_with_mlflow(cluster_url, directory, names, args)


PARTS = dict.fromkeys(WORKLOAD_NAMES, compare_with_mlflow) | {
    "checks": lambda cluster_url, directory, args: checks.measure_checks(directory, args),
    "conversation-features": measure_conversation_features,
    "verdicts": lambda cluster_url, directory, _: latency.measure_verdict_latency(cluster_url, directory),
    "cold": lambda cluster_url, directory, _: latency.measure_cold_start(directory),
    "growth": lambda cluster_url, directory, _: latency.measure_complexity(cluster_url),
    "features": lambda cluster_url, directory, _: features.measure_features(cluster_url, directory),
    "guardrails": make_script_part("guardrails.py"),
    "sdk": make_script_part("sdk.py"),
    "scale": make_script_part("scale.py"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts_help = f"of {', '.join(PARTS)}\ndefault: {' '.join(DEFAULT_PARTS)}"
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=DEFAULT_PARTS, metavar="PART", help=parts_help
    )
    parser.add_argument("--data", type=Path, help="a directory of .jsonl.gz files of real runs")
    parser.add_argument(
        "--conversations",
        type=Path,
        help="has the directories retail and airline, of .jsonl.gz files whose lines have OpenAI `messages`",
    )
    parser.add_argument("--other", type=Path, help="for `checks`: a checkout in which `make install` has run")
    parser.add_argument(
        "--rounds", type=int, default=3, help="of the comparison with MLflow, and of `checks`"
    )
    parser.add_argument("--size", type=float, default=1, help="multiplies the default parts' input sizes")
    args = parser.parse_args()
    with (
        TemporaryDirectory() as temporary_directory,
        postgres.run_embedded_postgres(Path(temporary_directory)) as url,
    ):
        for run_part in dict.fromkeys(PARTS[name] for name in args.only):
            print("\n" + " ".join(name for name in args.only if PARTS[name] is run_part))
            start_time = time.perf_counter()
            measure_machine_speed()
            run_part(url, temporary_directory, args)
            report_metric("Duration of this part", time.perf_counter() - start_time, "s")
    sys.exit(bool(missed_targets))
