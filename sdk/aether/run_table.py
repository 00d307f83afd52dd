"""Runs as a pandas table, for `Client.get_runs_dataframe` and the dashboard's CSV."""

from collections.abc import Iterable, Mapping
from typing import Any

try:
    import pandas as pd
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "get_runs_dataframe() requires pandas; install it with `pip install pandas`", name="pandas"
    ) from error

SCORE_PREFIX = "score:"
DTYPES_BY_COLUMN = {
    "run_id": "str",
    "started_at": "datetime64[us, UTC]",
    "environment": "str",
    "status": "str",
    "severity": "str",
    "risk_score": "float64",
    "signal_kinds": "object",
    "guardrail_verdict": "str",
    "step_count": "Int64",
    "latency_ms": "float64",
    "input_tokens": "Int64",
    "output_tokens": "Int64",
    "cost_usd": "float64",
    "agent_name": "str",
    "workflow_version": "str",
    "session_id": "str",
    "user_id": "str",
    "tags": "object",
    "simulated": "boolean",
    "guardrail_stopped": "boolean",
    "attempt_id": "str",
    "input": "str",
    "output": "str",
}


def build_run_table(items: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """Build a row of JSON values for each item of `/history/texts`, with a column for each score."""
    rows = [
        {**item, **{SCORE_PREFIX + name: value for name, value in item["scores"].items()}} for item in items
    ]
    score_columns = sorted({name for row in rows for name in row if name.startswith(SCORE_PREFIX)})
    return pd.DataFrame(rows, columns=[*DTYPES_BY_COLUMN, *score_columns], dtype=object)


def convert_dtypes(table: pd.DataFrame) -> pd.DataFrame:
    """A score's column is float64 or str, and stays object if it has both numbers and labels."""
    table = table.assign(started_at=pd.to_datetime(table["started_at"], format="ISO8601", utc=True))
    dtypes = dict(DTYPES_BY_COLUMN)
    for name in table.columns[len(DTYPES_BY_COLUMN) :]:
        is_label = {isinstance(value, str) for value in table[name].dropna()}
        if len(is_label) == 1:
            dtypes[name] = "str" if is_label.pop() else "float64"
    return table.astype(dtypes)
