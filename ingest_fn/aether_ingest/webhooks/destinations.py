"""HTTP requests to user-supplied URLs, with protection against server-side request forgery."""

import asyncio
import ipaddress
import socket

lazy import httpx  # Few requests need it, and importing it would slow every cold start.

TIMEOUT_SECONDS = 15
"""For a whole attempt, as Standard Webhooks advises. Less than the first retry delay, so none overlap."""
_NAT64_NETWORK = ipaddress.ip_network("64:ff9b::/96")


class DestinationError(Exception):
    """The message never includes the URL's path, which for Slack is the secret."""


def resolve_host(host: str) -> list[str]:
    return [
        str(address_info[4][0]) for address_info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ]


def _is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        nat64_address = (
            ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64_NETWORK else None
        )
        address = address.ipv4_mapped or address.sixtofour or nat64_address or address
    return address.is_global and not address.is_multicast


def resolve_allowed_addresses(host: str, allow_private: bool) -> list[str]:
    """Resolve `host`. Unless `allow_private` is true, raise if any of its addresses is not public."""
    try:
        addresses = resolve_host(host)
    except (OSError, UnicodeError) as error:
        raise DestinationError(f"DNS lookup of {host} failed: {error}") from None
    if not allow_private and not all(map(_is_public, addresses)):
        message = f"{host} is not a public address, and AETHER_ALLOW_PRIVATE_WEBHOOKS is not set"
        raise DestinationError(message)
    return addresses


async def _post_json_async(url: str, body: bytes, headers: dict[str, str], allow_private: bool) -> int:
    try:
        parsed_url = httpx.URL(url)
    except httpx.InvalidURL:
        raise DestinationError("the URL is not valid") from None
    host = parsed_url.raw_host.decode()
    headers = headers | {"host": parsed_url.netloc.decode(), "content-type": "application/json"}
    last_error: Exception | None = None
    deadline = asyncio.get_running_loop().time() + TIMEOUT_SECONDS
    async with httpx.AsyncClient(timeout=None, transport=httpx.AsyncHTTPTransport()) as client:
        for address in resolve_allowed_addresses(host, allow_private)[:2]:
            pinned_url, extensions = parsed_url.copy_with(host=address), {"sni_hostname": host}
            request = client.stream("POST", pinned_url, content=body, headers=headers, extensions=extensions)
            try:
                # httpx's read timeout resets on every byte, so it does not bound a slow response.
                async with asyncio.timeout_at(deadline), request as response:
                    return response.status_code
            except (httpx.HTTPError, OSError) as error:
                last_error = error
                if not isinstance(error, httpx.ConnectError):
                    break
    raise DestinationError(f"POST to {host} failed: {type(last_error).__name__}")


def post_json(url: str, body: bytes, headers: dict[str, str], allow_private: bool) -> int:
    """POST to a validated IP address and return the status code. Follows no redirect and reads no body."""
    return asyncio.run(_post_json_async(url, body, headers, allow_private))
