"""The messages between `serve` and its workers: one request and one reply on each connection.

Messages are pickled, because the socket is in a directory that only this OS user can open.
"""

import asyncio
import pickle
from dataclasses import dataclass
from typing import Any

from starlette.types import Message

from aether_ingest.settings import Settings

_LENGTH_BYTES = 8


@dataclass
class SetupRequest:
    """The first request. Its reply shows that the worker is ready."""

    settings: Settings
    is_database_embedded: bool


@dataclass
class HttpRequest:
    """Closing the connection's write side reports that the caller has disconnected."""

    scope: dict[str, Any]
    """The ASGI scope, with the authenticated `caller`."""
    encoded_body: bytes


@dataclass
class JobRequest:
    """Runs one batch of a job."""

    module_name: str


type WorkerRequest = SetupRequest | HttpRequest | JobRequest


@dataclass
class WorkerReply:
    asgi_messages: list[Message]
    remaining_count: int = 0
    job_error: str | None = None
    disk_full_time: float | None = None
    """The latest of the worker's `Database.disk_full_times`. The monotonic clock is system-wide."""


def write_message(writer: asyncio.StreamWriter, message: WorkerRequest | WorkerReply) -> None:
    encoded = pickle.dumps(message)
    writer.writelines([len(encoded).to_bytes(_LENGTH_BYTES), encoded])


async def read_message(reader: asyncio.StreamReader) -> Any:
    """Raises EOFError if the connection closes before the message ends."""
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))
