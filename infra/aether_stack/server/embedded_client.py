"""The client side of the SDK's no-server mode, which runs the API and embedded database in a child process.

A separate process keeps the server's imports, threads and connections out of the application. It can
also be started during interpreter shutdown, and it serves the application's forks.
"""

import os
import ssl
import subprocess
import threading

import httpx

from aether import settings
from aether_stack.errors import StackError
from aether_stack.server.admin_password import ADMIN_PASSWORD_VARIABLE, get_admin_password
from aether_stack.server.child_process import ChildServer, remove_socket_directory, start_child_server


class _ServerRegistry:
    """The API processes that this process started, by data directory."""

    def __init__(self) -> None:
        # Each reference keeps the child's stdin pipe open, which keeps the child running.
        self.servers: dict[str, ChildServer] = {}
        self.reset_lock()

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def ensure_server(self, environment: dict[str, str], failed_socket_path: str | None = None) -> str:
        """Return the server's socket path. Start a server if there is none, or it is the one that failed."""
        data_directory = environment[settings.DATA_DIR_VARIABLE]
        if failed_socket_path:
            remove_socket_directory(failed_socket_path)
        with self._lock:
            server = self.servers.get(data_directory)
            if server is None or server.socket_path == failed_socket_path:
                server = self.servers[data_directory] = _start_api_process(environment)
            return server.socket_path


_registry = _ServerRegistry()
os.register_at_fork(after_in_child=_registry.reset_lock)


def connect() -> tuple[httpx.BaseTransport, tuple[str, str]]:
    """Return a transport to the embedded API, and its credentials. `aether.client` imports this by name."""
    password = get_admin_password()
    return _EmbeddedTransport(password), ("admin", password)


class _EmbeddedTransport(httpx.BaseTransport):
    """Opens a connection for each request, so that threads and forks share only the socket path."""

    def __init__(self, password: str) -> None:
        self._environment = {
            **os.environ,
            ADMIN_PASSWORD_VARIABLE: password,
            settings.DATA_DIR_VARIABLE: str(settings.get_data_directory()),
        }
        # Never used for TLS. Without a context, httpx loads the CA certificates for each transport.
        self._ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._socket_path = _registry.ensure_server(self._environment)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        socket_path = self._socket_path
        try:
            return self._send_request(request, socket_path)
        except httpx.ConnectError:
            try:
                self._socket_path = _registry.ensure_server(self._environment, failed_socket_path=socket_path)
            except StackError as error:
                raise httpx.ConnectError(str(error), request=request) from error
            return self._send_request(request, self._socket_path)

    def _send_request(self, request: httpx.Request, socket_path: str) -> httpx.Response:
        limits = httpx.Limits(max_keepalive_connections=0)
        return httpx.HTTPTransport(self._ssl_context, uds=socket_path, limits=limits).handle_request(request)


def _start_api_process(environment: dict[str, str]) -> ChildServer:
    server = start_child_server("aether_stack.server.embedded_process", environment, stdout=subprocess.PIPE)
    process = server.process
    assert process.stdout
    with process.stdout:
        output = process.stdout.readline()
        if output == b"ready\n":
            return server
        output += process.communicate()[0]
    remove_socket_directory(server.socket_path)
    message = output.decode(errors="replace").strip()
    raise StackError(message or f"the API process exited with status {process.returncode}")
