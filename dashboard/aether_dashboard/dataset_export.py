"""The download of a dataset's cases."""

from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from aether.case_files import CaseFileFormat, encode_cases
from aether.client import ApiError
from aether.typed_client import DatasetApi
from aether_dashboard.session_client import SESSION_COOKIE, create_client

DATASET_EXPORT_PATH = "/ui/dataset"


def export_dataset(request: Request) -> Response:
    """Export with the caller's token. The response is buffered, so an error cannot truncate the file."""
    tenant_id, workflow_id, name = (
        request.query_params.get(key) or " " for key in ("tenant_id", "workflow_id", "name")
    )
    file_format: CaseFileFormat = "csv" if request.query_params.get("format") == "csv" else "jsonl"
    try:
        with create_client(request.cookies.get(SESSION_COOKIE)) as client:
            cases = DatasetApi(client, tenant_id, workflow_id).iterate_cases(
                name, recordings=file_format == "jsonl"
            )
            content = encode_cases(cases, file_format)
    except ApiError as error:
        return PlainTextResponse(f"Could not export the dataset: {error}", error.status or 503)
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}.{file_format}"
    media_type = "text/csv" if file_format == "csv" else "application/jsonl"
    return Response(
        content,
        headers={"Content-Disposition": disposition, "Cache-Control": "no-store"},
        media_type=media_type,
    )
