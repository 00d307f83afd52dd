import subprocess
import sys

import pandas as pd

from aether import Client
from support.deployment import ADMIN
from support.runs import START, make_run

QUESTION, ANSWER = "Where is\nmy order? " * 40 + "Thanks", "It ships  today. " * 40 + "Bye"


def test_dataframe_has_full_text_scores_and_dtypes_across_pages(api, tenant, workflow_url):
    step = {"name": "chat", "kind": "llm", "cost_usd": 0.5, "input_tokens": 7, "output_tokens": 1}
    step["input_payload"] = {"messages": [{"role": "user", "content": QUESTION}]}
    step["output_payload"] = {"role": "assistant", "content": ANSWER}
    api.ingest_runs(
        [
            make_run(tenant, 0, steps=[step], scores={"status": "solved", "mixed": 1}),
            make_run(tenant, 1, started_at="2026-04-01T00:10:00.5Z", scores={"mixed": "high"}),
            make_run(tenant, 2, steps=[]),
        ]
    )
    api.put(f"{workflow_url}/runs/run-0/feedback", {"scores": {"thumbs": False}})
    with Client(api.url, *ADMIN) as client:
        frame = client.get_runs_dataframe(tenant, "support", limit=2)
        filtered = client.get_runs_dataframe(tenant, "support", score="thumbs=false", text="order")
        empty = client.get_runs_dataframe(tenant, "support", score="thumbs=true", text="order")
    assert (list(frame["run_id"]), list(filtered["run_id"])) == (["run-2", "run-1", "run-0"], ["run-0"])
    columns = ["input", "output", "cost_usd", "input_tokens", "started_at", "status", "score:status"]
    assert list(frame.loc[2, columns]) == [QUESTION, ANSWER, 0.5, 7, START, "success", "solved"]
    assert list(frame["score:mixed"][1:]) == ["high", 1]
    assert frame["score:thumbs"].mean() == 0 and pd.isna(frame.loc[0, "input"])
    dtypes = frame.dtypes.astype(str)
    assert list(dtypes[["score:thumbs", "score:status", "input_tokens"]]) == ["float64", "str", "Int64"]
    assert empty.empty and dict(empty.dtypes.astype(str)) == dict(dtypes[:-3])


def test_client_works_without_pandas_and_names_it_when_needed():
    script = """
import sys
sys.modules["pandas"] = None
import aether
aether.Client("http://127.0.0.1:1").get_runs_dataframe("acme", "support")
"""
    error_output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert error_output.endswith("requires pandas; install it with `pip install pandas`\n")
