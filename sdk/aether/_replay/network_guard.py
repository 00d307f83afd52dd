"""Reports each outbound connection or subprocess that the user has not allowed, before it is made.

An audit hook sees every thread and every library that uses Python's sockets. `libraries` covers some that
do not.
"""

import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from aether._integrations.patching import install_patch, uninstall_patch
from aether._integrations.session import bind_context_variable
from aether._integrations.thread_pool import is_pickling_executor
from aether.exceptions import ReplayError
from aether.settings import load_settings

COMMAND_PREFIX = "command:"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_ADDRESS_EVENTS = frozenset(("socket.connect", "socket.sendto", "socket.sendmsg"))
_PROCESS_EVENTS = frozenset(
    ("subprocess.Popen", "_posixsubprocess.fork_exec", "os.system", "os.exec", "os.posix_spawn")
)
_FORK_EVENTS = frozenset(("os.fork", "os.forkpty"))
_GUARDED_EVENTS = _ADDRESS_EVENTS | _PROCESS_EVENTS | _FORK_EVENTS
_SYSTEM_QUERY_MODULES = ("platform", "ctypes.util", "uuid")
"""These run `uname`, `ldconfig` and `ifconfig`, for example when a model client builds its user agent."""

is_exempt_variable: ContextVar[bool] = ContextVar("aether_network_exemption", default=False)
"""Set while a request that was already checked is sent, since it may go through a proxy."""


class NetworkGuard:
    def __init__(self, allowed_hosts: Iterable[str]) -> None:
        """Raises ReplayError for an invalid entry. The Aether deployment is always allowed."""
        entries = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
        entries += filter(None, [load_settings().api_url])
        commands = [entry for entry in entries if entry.startswith(COMMAND_PREFIX)]
        self._command_names = {Path(entry.removeprefix(COMMAND_PREFIX)).name for entry in commands}
        self._addresses = [_parse_address(entry) for entry in entries if entry not in commands]
        self._resolved_addresses: set[tuple[str, int | None]] = set()
        self._on_violation: Callable[[str], NoReturn] | None = None

    @contextmanager
    def activate_checks(self, on_violation: Callable[[str], NoReturn]) -> Iterator[None]:
        """An audit hook cannot be removed, so after the block it only returns."""
        self._on_violation = on_violation
        sys.addaudithook(self._handle_event)
        install_patch(socket, "getaddrinfo", self._wrap_getaddrinfo)
        install_patch(ThreadPoolExecutor, "submit", _wrap_pool_submit)
        try:
            yield
        finally:
            self._on_violation = None
            uninstall_patch(_wrap_pool_submit)
            uninstall_patch(self._wrap_getaddrinfo)

    def check_address(self, host: str, port: int | None) -> None:
        is_allowed = any(
            (host, allowed_port) in self._resolved_addresses for allowed_port in (port, None)
        ) or self._list_allowed_ports(host) & {port, None}
        if not is_allowed and self._on_violation and not is_exempt_variable.get():
            address = host if port is None else f"{host}:{port}"
            self._on_violation(f"a connection to {address} is not allowed; add it to the allowed hosts")

    def _list_allowed_ports(self, host: str) -> set[int | None]:
        host = host.lower().rstrip(".")
        return {port for pattern, port in self._addresses if fnmatchcase(host, pattern)}

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _GUARDED_EVENTS or self._on_violation is None or is_exempt_variable.get():
            return
        if event in _ADDRESS_EVENTS:
            match arguments[1]:
                case (host, int(port), *_):
                    self.check_address(os.fsdecode(host), port)
                case str(path) | bytes(path):
                    self.check_address(os.fsdecode(path), None)
        elif event in _FORK_EVENTS:
            self._on_violation("a fork is not allowed, because its tool calls could not be recorded")
        elif not _is_system_query():
            program = arguments[0][0] if isinstance(arguments[0], list | tuple) else arguments[0]
            name = "sh" if event == "os.system" else Path(os.fsdecode(program)).name
            if name not in self._command_names:
                hint = f"add {COMMAND_PREFIX}{name} to the allowed hosts"
                self._on_violation(f"the subprocess {name} is not allowed; {hint}")

    def _wrap_getaddrinfo(self, getaddrinfo: Callable[..., Any]) -> Callable[..., Any]:
        """A connection has only an IP address, so a name is checked when it is resolved."""

        @wraps(getaddrinfo)
        def resolve_allowed_host(host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
            name = os.fsdecode(host or "")
            allowed_ports = self._list_allowed_ports(name)
            if not allowed_ports and _needs_name_server(name):
                self.check_address(name, port if isinstance(port, int) else None)
            results = getaddrinfo(host, port, *args, **kwargs)
            self._resolved_addresses |= {(result[4][0], port) for result in results for port in allowed_ports}
            return results

        return resolve_allowed_host


def get_url_port(scheme: str, port: int | None) -> int | None:
    return port or _DEFAULT_PORTS.get(scheme)


def _parse_address(entry: str) -> tuple[str, int | None]:
    """Return the host pattern, and the port or None for any. `entry` may be a URL or a Unix socket's path."""
    if entry.startswith("/"):
        return entry.lower(), None
    with suppress(ValueError):
        return str(ipaddress.ip_address(entry)), None
    with suppress(ValueError):
        parts = urlsplit(entry if "://" in entry else f"//{entry}")
        if parts.hostname and len(entry.split()) == 1 and "," not in entry:
            return parts.hostname, get_url_port(parts.scheme, parts.port)
    raise ReplayError(f"allowed_hosts: expected HOST, HOST:PORT or {COMMAND_PREFIX}NAME, not {entry!r}")


def _needs_name_server(name: str) -> bool:
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return False
    return name not in ("", "localhost", socket.gethostname())


def _is_system_query() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _SYSTEM_QUERY_MODULES:
        frame = frame.f_back
    return frame is not None


def _wrap_pool_submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    """An event loop resolves a name in a pool thread, which does not get the caller's context."""

    @wraps(submit)
    def submit_with_exemption(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_exempt_variable.get() or is_pickling_executor(pool):
            return submit(pool, function, *args, **kwargs)

        def call_exempt() -> Any:
            with bind_context_variable(is_exempt_variable, True):
                return function(*args, **kwargs)

        # A new thread can inherit the context, and must not keep the exemption for later jobs.
        with bind_context_variable(is_exempt_variable, False):
            return submit(pool, call_exempt)

    return submit_with_exemption
