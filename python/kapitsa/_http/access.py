"""Who may use the server, and how much they may send it.

Any web page can make its visitor's browser send requests to a loopback port. Without a key, three
checks keep it out: a browser names the page in Origin, names the page's own domain in Host even if
that resolves to loopback, and sends JSON's content type only after CORS has allowed it.
"""

import asyncio
import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Request
from starlette.requests import ClientDisconnect

from kapitsa._protocol.fields import ApiError, shown

MOST_BODY_BYTES = 8 << 20
BODY_SECONDS = 50  # so that the answer comes before the connection is dropped as stalled
MOST_BYTES_IN_UPLOADS = 256 << 20
SMALL_BODY_BYTES = 256 << 10  # which is taken whatever other uploads hold


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: tuple[str, ...] = ()  # web pages that may call it, or "*"
    loopback: bool = True  # the address that it listens on

    def check(self, headers: Mapping[str, str], needs_key: bool) -> None:
        if self.api_key is None:
            self._check_browser(headers)
        elif needs_key and not self._has_key(headers, self.api_key):
            raise ApiError("the API key is missing or wrong", 401, code="invalid_api_key")

    def check_origin(self, headers: Mapping[str, str]) -> None:
        origin = headers.get("origin")
        if origin is not None and not {origin, "*"} & set(self.origins):
            raise ApiError(f"the origin {shown(origin)} is not allowed: see --allow-origin", 403)

    def _check_browser(self, headers: Mapping[str, str]) -> None:
        host = headers.get("host", "localhost")
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        # Another site can make its own domain lead here, but it cannot be served from our address.
        if not (headers.get("origin") == f"http://{host}" and _is_address(name)):
            self.check_origin(headers)
        if self.loopback and not is_loopback(name):
            raise ApiError(f"the host {shown(host)} is not loopback, so it needs --api-key", 403)

    @staticmethod
    def _has_key(headers: Mapping[str, str], key: str) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [
            headers.get("x-api-key", ""),
            token.strip() if scheme.lower() == "bearer" else "",
        ]
        return any(hmac.compare_digest(text.encode("latin-1"), key.encode()) for text in offered)


class Uploads:
    """A body that is still arriving holds only its bytes, and no place among the requests."""

    def __init__(self) -> None:
        self._bytes = 0

    async def read(self, request: Request) -> bytes:
        kind = request.headers.get("content-type", "").partition(";")[0]
        if kind.strip().lower() != "application/json":
            raise ApiError("the Content-Type must be application/json", 415)
        too_large = ApiError(f"the body is larger than {MOST_BODY_BYTES >> 20} MiB", 413)
        if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    self._bytes += len(piece)
                    if len(body) > MOST_BODY_BYTES:
                        raise too_large
                    if len(body) > SMALL_BODY_BYTES and self._bytes > MOST_BYTES_IN_UPLOADS:
                        raise ApiError("too many large bodies are arriving at once", 429)
        except (TimeoutError, ClientDisconnect):
            raise ApiError(f"the whole body did not come within {BODY_SECONDS} s", 408) from None
        finally:
            self._bytes -= len(body)
        return bytes(body)
