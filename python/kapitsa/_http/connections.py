"""Disconnects peers that neither send nor read, and keeps sockets from running out."""

import asyncio
import contextlib
import resource
import socket
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from uvicorn.protocols.http.h11_impl import H11Protocol as AutoHTTPProtocol
else:
    from uvicorn.protocols.http.auto import AutoHTTPProtocol

STALL_SECONDS: float = 55
MOST_CONNECTIONS = 8192
ACCEPTED_AT_ONCE = 8
_SPARE_FILES = 96  # for the cache's files, pipes, and sockets that are accepted but not counted yet
_UNSENT_BYTES = 16 << 10


def _most_connections() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return MOST_CONNECTIONS
    return min(MOST_CONNECTIONS, max(files - _SPARE_FILES, files // 4))


class Connection(AutoHTTPProtocol):
    """The peer has STALL_SECONDS to send a request's head, as long for its body, and as long to
    take more of a reply. The time that the server itself needs does not count."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Without these, megabytes of buffers would hide for minutes that nobody reads.
        transport.set_write_buffer_limits(0)
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES
            )
        self._progress: object = (None, 0)
        self._waiting_since = time.monotonic()
        if len(self.connections) > _most_connections():
            peers = [peer for peer in self.connections if isinstance(peer, Connection)]
            max(peers, key=lambda peer: (peer.waited(), peer is self)).drop()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._waiting_since = time.monotonic()

    def waited(self) -> float:
        """The seconds since the peer last did its part, or 0 if it is the server's turn."""
        unsent, request = self.transport.get_write_buffer_size(), self.cycle
        answering = request is not None and not request.more_body and not request.response_complete
        if (answering and not unsent) or self._progress != (request, unsent):
            self._progress, self._waiting_since = (request, unsent), time.monotonic()
            return 0
        return time.monotonic() - self._waiting_since

    def drop_if_stalled(self) -> None:
        if self.waited() > STALL_SECONDS:
            self.drop()

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()
