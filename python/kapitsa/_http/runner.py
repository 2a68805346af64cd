"""The listening socket, its connections, and the server's start and end."""

import asyncio
import contextlib
import math
import resource
import socket
import time
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from kapitsa import KapitsaError
from kapitsa._base.errors import one_line
from kapitsa._http.access import Access
from kapitsa._http.app import make_app
from kapitsa._protocol.service import Service

if TYPE_CHECKING:
    from uvicorn.protocols.http.h11_impl import H11Protocol as AutoHTTPProtocol
else:
    from uvicorn.protocols.http.auto import AutoHTTPProtocol

STALL_SECONDS: float = 55
MOST_CONNECTIONS = 8192
ACCEPTED_AT_ONCE = 8
_SPARE_FILES = 96  # for the cache's files, pipes, and sockets that are accepted but not counted yet
_UNSENT_BYTES = 16 << 10
_CLOSING_SECONDS = 3  # for clients that do not read their last event
_BACKLOG = 2048
_TICKS_PER_SWEEP = 5  # uvicorn ticks ten times a second


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise KapitsaError(f"cannot listen on {host} port {port}: {one_line(error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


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


class Server(uvicorn.Server):
    """SIGTERM and SIGINT end the replies in progress, and `run` then returns."""

    def __init__(self, service: Service, access: Access) -> None:
        config = uvicorn.Config(
            make_app(service, access),
            interface="asgi3",
            loop="asyncio",
            ws="none",
            lifespan="off",
            http=Connection,
            backlog=ACCEPTED_AT_ONCE,
            log_level="error",  # it warns of each malformed request
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=math.ceil(STALL_SECONDS),
            timeout_graceful_shutdown=2 * _CLOSING_SECONDS,
        )
        super().__init__(config)
        self._service = service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio has one number for this and for each accept

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            for connection in list(self.server_state.connections):
                assert isinstance(connection, Connection)
                connection.drop_if_stalled()
            self._service.models.unload_idle()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.should_exit
        self.should_exit = True

    async def _drop_connections_later(self) -> None:
        await asyncio.sleep(_CLOSING_SECONDS)
        self._drop_connections()

    def _drop_connections(self) -> None:
        """Their requests then end by themselves. uvicorn would cancel them, with a traceback."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.stop()
        closing = asyncio.ensure_future(self._drop_connections_later())
        await super().shutdown(sockets)
        closing.cancel()
        self._drop_connections()  # after a second signal, uvicorn has not waited for them
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_CLOSING_SECONDS)
        self._service.close()
