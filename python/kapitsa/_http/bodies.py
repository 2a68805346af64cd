"""Receiving a request's body."""

import asyncio

from fastapi import Request
from starlette.requests import ClientDisconnect

from kapitsa._protocol.fields import ApiError

MOST_BODY_BYTES = 8 << 20
BODY_SECONDS = 50  # so that the answer comes before the connection is dropped as stalled
MOST_BYTES_IN_UPLOADS = 256 << 20
SMALL_BODY_BYTES = 256 << 10  # which is taken whatever other uploads hold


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
