"""The CSV export of the runs that match the Runs page's filters."""

import csv
from datetime import UTC
from itertools import islice

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
lazy import pandas as pd

from aether.case_files.csv_format import FORMULA_PREFIXES
from aether.client import TEXT_PAGE_SIZE, ApiError
from aether.typed_client import WorkflowApi, iterate_items
from aether_dashboard.components.filters import parse_run_filters
from aether_dashboard.session_client import SESSION_COOKIE, create_client
from aether_dashboard.time_range import InvalidTimeRangeError, parse_time_range
lazy from aether.run_table import build_run_table

CSV_EXPORT_PATH = "/ui/runs.csv"
MAX_CSV_ROWS = 100_000


def _format_cell(value: object) -> object:
    """Prevent CSV injection: prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    value = ", ".join(value) if isinstance(value, list) else value
    is_formula = isinstance(value, str) and value.lstrip().startswith(tuple(FORMULA_PREFIXES))
    return f"'{value}" if is_formula else value


def encode_csv(table: pd.DataFrame) -> bytes:
    # A frame of objects, because `map` would turn a column of integers and nulls into floats.
    cells = pd.DataFrame(
        [map(_format_cell, row) for row in table.to_numpy()], columns=table.columns, dtype=object
    )
    # Quote all text, so that a semicolon or tab cannot start a cell in a locale where it is the delimiter.
    text = cells.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r\n")
    return text.encode("utf-8-sig")  # Excel requires the byte order mark to detect UTF-8.


def export_runs(request: Request) -> Response:
    """Export with the caller's token. The response is buffered, so an error cannot truncate the file."""
    params = request.query_params
    query = {name: params.getlist(name) for name in params}
    try:
        filters = parse_run_filters(query, parse_time_range(query, UTC))
        with create_client(request.cookies.get(SESSION_COOKIE)) as client:
            workflow_api = WorkflowApi(client, params.get("tenant_id", ""), params.get("workflow_id", ""))
            runs = iterate_items(workflow_api.list_run_texts, limit=TEXT_PAGE_SIZE, **filters)
            content = encode_csv(build_run_table(run.to_json_object() for run in islice(runs, MAX_CSV_ROWS)))
    except InvalidTimeRangeError as error:
        return PlainTextResponse(f"Could not export the runs: {error}", 422)
    except ApiError as error:
        return PlainTextResponse(f"Could not export the runs: {error}", error.status or 503)
    headers = {"Content-Disposition": 'attachment; filename="aether-runs.csv"', "Cache-Control": "no-store"}
    return Response(content, headers=headers, media_type="text/csv")
