"""Guards the libraries that connect from native code, which raises no audit event."""

import asyncio
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from aether._replay.case_playback import CasePlayback

_POSTGRES_PORT = 5432


def install_patches(module: Any, playback: CasePlayback) -> None:
    def check_postgres(parameters: dict[str, Any]) -> None:
        hosts = parameters.get("host") or parameters.get("hostaddr") or os.environ.get("PGHOST", "localhost")
        ports = str(parameters.get("port") or os.environ.get("PGPORT") or _POSTGRES_PORT).split(",")
        for index, host in enumerate(hosts.split(",")):
            playback.guard.check_address(host, int(ports[index % len(ports)] or _POSTGRES_PORT))

    def check_grpc(target: str, *_: Any, **__: Any) -> None:
        host, _separator, port = target.removeprefix("dns:").lstrip("/").rpartition(":")
        playback.guard.check_address(*(host, int(port)) if port.isdigit() else (target, None))

    match module.__name__:
        case "psycopg":
            _add_check(module.connection, "conninfo_attempts", check_postgres)
            _add_check(module.connection_async, "conninfo_attempts_async", check_postgres)
        case "psycopg2":
            _add_check(module, "_connect", lambda dsn, **_: check_postgres(module.extensions.parse_dsn(dsn)))
        case "grpc":
            for owner in (module, module.aio):
                _add_check(owner, "secure_channel", check_grpc)
                _add_check(owner, "insecure_channel", check_grpc)
        case "uvloop":
            module.Loop = asyncio.SelectorEventLoop


def _add_check(owner: Any, name: str, check_arguments: Callable[..., None]) -> None:
    connect = getattr(owner, name)

    @wraps(connect)
    def connect_checked(*args: Any, **kwargs: Any) -> Any:
        check_arguments(*args, **kwargs)
        return connect(*args, **kwargs)

    setattr(owner, name, connect_checked)
