"""Health, jobs, API documentation and the redirect to the dashboard."""

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

from aether.wire.error_codes import ErrorCode
from aether.wire.system import Health, JobsResult, Outage
from aether_ingest import jobs
from aether_ingest.api.auth import Admin, AnyCaller, authenticate_request
from aether_ingest.api.dependencies import Db
from aether_ingest.api.docs_page import DOCS_PAGE
from aether_ingest.api.openapi import build_openapi_document
from aether_ingest.api.responses import JsonResponse, create_router
from aether_ingest.cancellation import cancellation_event
from aether_ingest.database import Operation
from aether_ingest.errors import ApiException
from aether_ingest.health import diagnose_health
from aether_ingest.operations import RETRY_FAILED_TRACES, TenantScope

router = create_router("system")

RETRY_FAILED_ASSESSMENTS = Operation[TenantScope, int]("retry_set_aside")


@router.get("/health", responses={503: {"model": Outage}})
def get_health(db: Db) -> JsonResponse[Health]:
    """`ok`; `degraded` with its `problems`; 503 without a writable database. Needs no credentials."""
    try:
        return JsonResponse(diagnose_health(db))
    except ApiException as error:
        outage = Outage(status="down", database="unavailable", detail=error.detail, code=error.code)
        return JsonResponse(outage, 503, error.headers)


@router.post("/jobs/run")
def run_jobs(caller: Admin, db: Db, retry_set_aside: bool = False) -> JobsResult:
    """Process queued work for up to 5 seconds, and return how much remains."""
    if retry_set_aside:
        db.execute(RETRY_FAILED_ASSESSMENTS, {"tenant_id": caller.tenant_id})
        db.execute(RETRY_FAILED_TRACES, {"tenant_id": caller.tenant_id})
    with cancellation_event.set(None):  # A scheduler need not wait for the response.
        return JobsResult(remaining=jobs.run_jobs(db))


@router.get("/", include_in_schema=False)
def redirect_to_dashboard(db: Db, request: Request) -> Response:
    if not db.settings.ui_url:
        message = "this is Aether's API; set AETHER_UI_URL to redirect this path to the dashboard"
        raise ApiException(404, ErrorCode.NOT_FOUND, message)
    return RedirectResponse(f"{db.settings.ui_url.rstrip('/')}/?{request.url.query}".rstrip("?"))


@router.get("/openapi.json", include_in_schema=False)
def get_openapi_document(_: AnyCaller, request: Request) -> Response:
    return JSONResponse(build_openapi_document(request.app))


@router.get("/docs", include_in_schema=False)
async def get_docs_page(request: Request) -> Response:
    """Without credentials, the page is the body of a 401 with no challenge, and asks for them itself."""
    try:
        await authenticate_request(request)
    except ApiException as error:
        if error.status_code != 401:
            raise
        return HTMLResponse(DOCS_PAGE, 401)
    return HTMLResponse(DOCS_PAGE)
