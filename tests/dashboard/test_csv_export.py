import csv
import io

import httpx

from aether.run_table import build_run_table
from aether_dashboard.csv_export import encode_csv
from support.runs import make_run


def test_csv_export_requires_session_for_requested_tenant(api, tenant, dashboard_url):
    api.ingest_runs([make_run(tenant)])
    url = f"{dashboard_url}/ui/runs.csv?tenant_id={tenant}&workflow_id=support"
    other_tenant_token = api.create_role_client("viewer", "another").post("/sessions").json()["token"]
    assert httpx.get(url, timeout=90).status_code == 401
    assert httpx.get(url, cookies={"aether_session": other_tenant_token}, timeout=90).status_code == 403


def test_formula_prefixes_are_escaped_and_null_cells_are_empty():
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1"]
    fields = {"started_at": "2026-04-01T00:00:00+00:00", "input_tokens": 2**64 + 1, "cost_usd": None}
    runs = [
        fields | {"run_id": text, "tags": [text], "input": text, "scores": {"=tone": text}}
        for text in formulas
    ]
    runs[0] |= {"output_tokens": 5, "scores": {"=tone": formulas[0], "reward": -1.5}}
    content = encode_csv(build_run_table(runs)).decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(content, newline="")))
    text_cells = [[row[name] for name in ("run_id", "tags", "input", "score:=tone")] for row in rows]
    assert text_cells == [[f"'{text}"] * 4 for text in formulas]
    assert [(row["output_tokens"], row["score:reward"]) for row in rows[:2]] == [("5", "-1.5"), ("", "")]
    assert {(row["input_tokens"], row["cost_usd"]) for row in rows} == {("18446744073709551617", "")}
    assert {row["started_at"] for row in rows} == {"2026-04-01T00:00:00+00:00"}
