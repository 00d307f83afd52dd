"""The API process of the no-server mode. It prints `ready` or the startup error to standard output."""

import os
import sys

from aether.settings import get_data_directory
from aether_ingest import jobs
from aether_stack.server import child_process
from aether_stack.server.service import create_http_server, open_service

SHUTDOWN_JOB_BUDGET_SECONDS = 30


def main() -> None:
    # These variables are inherited from the application, and refer to its own Supabase project.
    for name in ("SUPABASE_URL", "SUPABASE_SECRET_KEY"):
        os.environ.pop(name, None)
    get_data_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    with open_service() as service, (get_data_directory() / "api.log").open("ab") as log_file:
        server = create_http_server(service)
        listener = child_process.inherit_listener(on_parent_exit=lambda: setattr(server, "should_exit", True))
        print("ready", flush=True)
        # Release the inherited streams, so that a reader of the application's output gets EOF when it exits.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())
        server.run([listener])
        jobs.run_jobs(service.db, SHUTDOWN_JOB_BUDGET_SECONDS)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        print(error)
        sys.exit(1)
