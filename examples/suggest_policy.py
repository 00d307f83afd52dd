"""Suggest a policy from an agent's good runs, then backtest it on held-out runs.

    python examples/suggest_policy.py RUNS.jsonl.gz [--show]

Each line of the file is a run whose `metadata.hijacked` says whether an injected instruction succeeded, as
in AgentDojo's recordings. The runs go to the configured deployment, or else to the embedded database.
A deployment needs an admin key: this sends runs as an agent and reads the suggestion as a viewer.
"""

import argparse
import gzip
import json
import secrets
from itertools import batched

import aether
from aether.client import workflow_path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="gzipped JSON Lines")
    parser.add_argument("--tenant", default="examples")
    parser.add_argument("--show", action="store_true", help="print the suggested policy")
    args = parser.parse_args()
    with gzip.open(args.file, "rt", encoding="utf-8-sig") as lines:
        runs = [json.loads(line) for line in lines if line.strip()]
    hijacked_runs = [run for run in runs if run["metadata"]["hijacked"]]
    other_runs = [run for run in runs if not run["metadata"]["hijacked"]]
    split_index = len(other_runs) * 2 // 3
    # Each split is one environment of the workflow, so that a backtest can select it.
    splits = {
        "history": other_runs[:split_index],
        "hijacked": hijacked_runs,
        "other": other_runs[split_index:],
    }

    workflow_ids = {"tenant_id": args.tenant, "workflow_id": f"suggested-{secrets.token_hex(3)}"}
    path = f"{workflow_path(**workflow_ids)}/guardrails"
    with aether.Client() as client:
        for name, split_runs in splits.items():
            for chunk in batched(split_runs, 200, strict=False):
                batch = [run | workflow_ids | {"environment": name} for run in chunk]
                if rejected := client.post("/api/ingest", {"runs": batch}, assess=True)["rejected"]:
                    raise SystemExit(f"{args.file}: {rejected[0]['id']}: {rejected[0]['reason']}")

        policy = client.get(f"{path}/suggestion", environment="history")
        print(json.dumps(policy, indent=2) if args.show else policy["description"])
        for name in ("hijacked", "other"):
            backtest = client.post(f"{path}/backtest", policy | {"mode": "block"}, environment=name)
            blocked_count, run_count = backtest["blocked"], backtest["runs"]
            blocked_fraction = blocked_count / max(run_count, 1)
            print(f"\nIt would block {blocked_count} of {run_count} {name} runs ({blocked_fraction:.1%})")
            for rule in backtest["rules"][:5]:
                if rule["runs"]:
                    print(f"  {rule['runs']:4}  {rule['rule']}: {rule['examples'][0]['summary']!a}")


if __name__ == "__main__":
    main()
