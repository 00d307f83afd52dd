"""The HTTP API, as an ASGI app."""

import gc
import sys

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware

from aether.wire.error_codes import ErrorCode, get_default_error_code
from aether.wire.fields import format_validation_error
from aether_ingest.api.admission import AdmissionMiddleware, Limiters
from aether_ingest.api.large_responses import LargeResponseMiddleware
from aether_ingest.api.middleware import BodyMiddleware, EncodedPathMiddleware
from aether_ingest.api.unknown_input import reject_unknown_input
from aether_ingest.discovery import import_submodules
from aether_ingest.errors import ApiException
from aether_ingest.extraction import pricing
from aether_ingest.settings import Settings
from aether_ingest.transports import connect_database


async def handle_http_exception(_: Request, error: HTTPException) -> JSONResponse:
    code = error.code if isinstance(error, ApiException) else get_default_error_code(error.status_code)
    return JSONResponse({"detail": error.detail, "code": code}, error.status_code, error.headers)


async def _handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
    detail = format_validation_error(error).removeprefix("body.")
    return JSONResponse({"detail": detail, "code": ErrorCode.INVALID_REQUEST}, 422)


def create_app(settings: Settings, *, is_serverless: bool = True) -> FastAPI:
    """The caller must close the database, `app.state.db`, when the app stops.

    With `is_serverless`, requests and responses stay within the size limits of Lambda and Vercel.
    """
    pricing.load_price_overrides()  # an invalid AETHER_MODEL_PRICES fails at startup, not in a request
    # A batch allocates many short-lived acyclic objects, which the default threshold makes the GC rescan.
    gc.set_threshold(100_000)
    # A check acquires the GIL about 20 times, and by default waits 5 ms each time behind a batch's thread.
    sys.setswitchinterval(0.0005)
    app = FastAPI(
        title="Aether",
        summary="Monitoring for AI agents: runs, drift, guardrails and replay.",
        version="1",
        openapi_url=None,  # routes/system.py serves it behind auth
        dependencies=[Depends(reject_unknown_input)],
        exception_handlers={
            HTTPException: handle_http_exception,
            RequestValidationError: _handle_validation_error,
        },
    )
    app.state.db = connect_database(settings)
    app.state.limiters = Limiters()
    for module in import_submodules("aether_ingest.api.routes"):
        app.include_router(module.router)
    app.add_middleware(BodyMiddleware, is_serverless=is_serverless)
    app.add_middleware(AdmissionMiddleware)
    app.add_middleware(EncodedPathMiddleware)
    app.add_middleware(GZipMiddleware, minimum_size=200_000, compresslevel=1)
    app.add_middleware(LargeResponseMiddleware, is_serverless=is_serverless)
    return app
