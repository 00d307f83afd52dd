"""The API and the dashboard on one port."""

import errno
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from aether.settings import get_variable
from aether_stack.errors import StackError
from aether_stack.server.admin_password import (
    ADMIN_PASSWORD_VARIABLE,
    get_admin_password,
    get_admin_password_path,
)
from aether_stack.server.dashboard_proxy import DashboardProxy, is_dashboard_path
from aether_stack.server.service import create_http_server, open_service

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class RunningServer:
    url: str
    data_location: str
    thread: threading.Thread

    def print_connection_details(self, show_password: bool = False) -> None:
        if get_variable(ADMIN_PASSWORD_VARIABLE):
            password_description = f"the value of {ADMIN_PASSWORD_VARIABLE}"
        elif show_password or sys.stdout.isatty():
            password_description = get_admin_password()
        else:  # standard output may be a log file
            password_description = f"in {get_admin_password_path()}"
        print(f"Dashboard  {self.url}")
        print(f"Sign in    user admin, password {password_description}")
        print(f"Data       {self.data_location}", flush=True)

    def wait_until_stopped(self) -> None:
        print("Ready. Press Ctrl-C to stop.", flush=True)
        self.thread.join()
        raise StackError("the server stopped unexpectedly")


@contextmanager
def run_server(host: str, port: int, worker_count: int = 0) -> Iterator[RunningServer]:
    """Serve from a background thread during the block. SIGINT or SIGTERM exits the block without an error.

    A signal that arrives during startup raises KeyboardInterrupt.
    """
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, _handle_stop_signal)
    # The dashboard calls the API on a loopback listener, so that its client address is 127.0.0.1 for every
    # `host`. The API counts failed sign-ins by client address.
    with create_listener(host, port) as listener, create_listener("127.0.0.1", 0) as loopback_listener:
        host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        with (
            DashboardProxy(f"http://127.0.0.1:{loopback_listener.getsockname()[1]}") as dashboard,
            open_service(url, worker_count) as api,
        ):

            async def route_request(scope: Scope, receive: Receive, send: Send) -> None:
                await (dashboard if is_dashboard_path(scope["path"]) else api)(scope, receive, send)

            uvicorn_server = create_http_server(route_request)
            thread = threading.Thread(
                target=uvicorn_server.run, args=([listener, loopback_listener],), daemon=True
            )
            thread.start()
            try:
                with suppress(KeyboardInterrupt):
                    yield RunningServer(url, api.data_location, thread)
            finally:
                uvicorn_server.should_exit = True
                thread.join()


def _handle_stop_signal(*_: object) -> None:
    """Ignore later signals: a terminal signals the whole process group, and a parent may also forward it."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    raise KeyboardInterrupt


def create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StackError(
                f"port {port} on {host} is in use. Stop what is using it, or choose another with --port."
            ) from None
        raise StackError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
