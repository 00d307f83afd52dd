"""The API on a migrated database, with its job scheduler."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from aether.settings import get_data_directory, get_variable
from aether_ingest.app import create_app
from aether_ingest.database import Database
from aether_ingest.settings import Settings
from aether_stack.database import postgres
from aether_stack.database.migrator import apply_migrations
from aether_stack.server.admin_password import get_admin_password
from aether_stack.server.ingest_forwarding import is_ingest_request, serve_ingest_request
from aether_stack.server.scheduler import JobScheduler
from aether_stack.server.worker_pool import WorkerPool


@dataclass
class Service:
    app: FastAPI
    db: Database
    scheduler: JobScheduler
    pool: WorkerPool
    data_location: str
    """The data directory, or the name of the variable that selects the database. Safe to print."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_ingest_request(scope):
            with self.scheduler.track_ingest_request(scope["path"]):
                await serve_ingest_request(self.app, self.pool, scope, receive, send)
        else:
            await self.app(scope, receive, send)


@contextmanager
def open_service(ui_url: str | None = None, worker_count: int = 0) -> Iterator[Service]:
    """Open the API on the configured database, or else on the embedded one."""
    with ExitStack() as stack:
        url, restart_database = get_variable("AETHER_DATABASE_URL"), None
        if url:
            data_location = "AETHER_DATABASE_URL"
        elif get_variable("SUPABASE_URL") or get_variable("SUPABASE_SECRET_KEY"):
            data_location = "SUPABASE_URL"
        else:
            data_location = str(get_data_directory())
            restart_database = partial(postgres.ensure_running, get_data_directory().resolve())
            url = stack.enter_context(postgres.run_embedded_postgres(get_data_directory()))
        settings = Settings.from_env(database_url=url, admin_password=get_admin_password(), ui_url=ui_url)
        if url:  # Supabase's Data API cannot change a schema
            apply_migrations(url)
        app = create_app(settings, is_serverless=False)
        db = stack.enter_context(closing(app.state.db))
        is_embedded = restart_database is not None
        pool = stack.enter_context(closing(WorkerPool(db, worker_count, is_embedded)))
        scheduler = stack.enter_context(closing(JobScheduler(db, pool, restart_database)))
        yield Service(app, db, scheduler, pool, data_location)


def create_http_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
        timeout_graceful_shutdown=5,
        ws_per_message_deflate=False,  # compressing dashboard messages would use the API process's CPU
    )
    return uvicorn.Server(config)
