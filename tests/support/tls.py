"""A loopback proxy that terminates TLS, as a load balancer does."""

import asyncio
import ssl
import subprocess
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

from anyio.from_thread import start_blocking_portal


def create_certificate(directory):
    """Returns the paths of a self-signed certificate for `localhost`, and of its key."""
    certificate_path, key_path = directory / "certificate.pem", directory / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    command += ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*command, "-out", certificate_path, "-keyout", key_path], check=True, capture_output=True)
    return certificate_path, key_path


async def _copy_stream(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65_536):
            writer.write(data)
            await writer.drain()
    writer.close()


@contextmanager
def start_https_proxy(upstream_url, certificate_path, key_path):
    """Yields the proxy's URL. It adds no forwarding header, so the upstream sees only plain HTTP."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, key_path)

    async def forward_connection(client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(upstream_url).port)
        await asyncio.gather(_copy_stream(client_reader, writer), _copy_stream(reader, client_writer))

    with start_blocking_portal() as portal:
        server = portal.call(partial(asyncio.start_server, forward_connection, "127.0.0.1", 0, ssl=context))
        try:
            yield f"https://localhost:{server.sockets[0].getsockname()[1]}"
        finally:
            portal.call(server.close)
            portal.call(server.abort_clients)
