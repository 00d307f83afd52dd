"""Entry points for serverless hosts: `handler` for AWS Lambda, `app` for ASGI hosts such as Vercel."""

from typing import Any

from mangum import Mangum

from aether.settings import ConfigurationError
from aether_ingest import jobs
from aether_ingest.app import create_app
from aether_ingest.settings import Settings

SCHEDULED_JOBS_BUDGET_SECONDS = 15

_settings = Settings.from_env()
if _settings.archive_url and not _settings.archive_url.startswith("s3://"):
    raise ConfigurationError("AETHER_ARCHIVE_URL must be s3://bucket/prefix: a function's disk does not last")
app = create_app(_settings)
_handle_http_event = Mangum(app, lifespan="off")  # Mangum would run the lifespan on every invocation


def handler(event: dict[str, Any], context: Any) -> dict[str, Any]:
    # Only the schedule can send this event: an HTTP request's body is nested inside its own event.
    if event == {"run": "jobs"}:
        return {"remaining": jobs.run_jobs(app.state.db, SCHEDULED_JOBS_BUDGET_SECONDS)}
    return _handle_http_event(event, context)
