"""The process in which `serve` runs the dashboard."""

import os

import uvicorn

from aether_stack.server import child_process

if __name__ == "__main__":
    listener = child_process.inherit_listener(on_parent_exit=lambda: os._exit(0))
    child_process.lower_process_priority(os.getpid())
    config = uvicorn.Config(
        "aether_dashboard.app:app", log_level="warning", ws_per_message_deflate=False, ws_ping_interval=None
    )
    uvicorn.Server(config).run([listener])
