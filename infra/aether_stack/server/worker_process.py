"""A worker process of `serve`: another instance of the app, at a lower CPU priority, for ingest and jobs."""

import asyncio
import logging
import os
import socket
from contextlib import closing, suppress
from importlib import import_module

from fastapi import FastAPI
from starlette.types import Message

from aether_ingest.app import create_app
from aether_stack.server import child_process
from aether_stack.server import worker_protocol as protocol


class Worker:
    _app: FastAPI

    async def serve_forever(self, listener: socket.socket) -> None:
        await (await asyncio.start_unix_server(self._handle_connection, sock=listener)).serve_forever()

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(EOFError, ConnectionError):
            reply = protocol.WorkerReply([])
            match await protocol.read_message(reader):
                case protocol.SetupRequest(settings, is_database_embedded):
                    self._app = create_app(settings, is_serverless=False)
                    child_process.lower_process_priority(os.getpid())  # before any thread that inherits it
                    if is_database_embedded:
                        self._app.state.db.on_connect = child_process.lower_process_priority
                case protocol.HttpRequest() as request:
                    reply.asgi_messages = await self._call_app(request, reader)
                case protocol.JobRequest(module_name):
                    process_batch = import_module(module_name).process_batch
                    try:
                        reply.remaining_count = await asyncio.to_thread(process_batch, self._app.state.db)
                    except Exception as error:
                        reply.job_error = str(error)
            reply.disk_full_time = max(self._app.state.db.disk_full_times.copy().values(), default=None)
            protocol.write_message(writer, reply)

    async def _call_app(self, request: protocol.HttpRequest, reader: asyncio.StreamReader) -> list[Message]:
        unread_messages: list[Message] = [{"type": "http.request", "body": request.encoded_body}]
        sent_messages: list[Message] = []

        async def receive_message() -> Message:
            if unread_messages:
                return unread_messages.pop()
            with suppress(ConnectionError):
                await reader.read()
            return {"type": "http.disconnect"}

        async def capture_message(message: Message) -> None:
            sent_messages.append(message)

        try:
            await self._app(request.scope, receive_message, capture_message)
        except Exception:  # Starlette has sent its 500, and raises so that the server logs the error.
            logging.getLogger("aether.stack").exception("POST %s failed", request.scope["path"])
        return sent_messages


if __name__ == "__main__":
    inherited_listener = child_process.inherit_listener(on_parent_exit=lambda: os._exit(0))
    asyncio.run(Worker().serve_forever(inherited_listener))
