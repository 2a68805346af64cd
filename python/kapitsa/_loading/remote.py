"""One repository on the hub. Every request has a time limit, and a busy hub is asked again."""

import contextlib
import io
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from kapitsa._loading.hub_names import HubName

T = TypeVar("T")

_PAUSES = (1, 2, 4)  # seconds
_HEADER_PIECE = 2 << 20
_OUTAGES: ContextVar[list[Exception]] = ContextVar("outages")


class NoRangesError(Exception):
    """The server sends only whole files, as some mirrors do."""


class RemoteReadError(Exception):
    """Its cause is the hub's error. That is an OSError, which readers would blame on the disk."""


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RemoteReadError from error


@contextlib.contextmanager
def waiting_once() -> Iterator[None]:
    """Within this, a hub that was given up is not asked again, for any repository."""
    token = _OUTAGES.set([*_OUTAGES.get([])])
    try:
        yield
    finally:
        _OUTAGES.reset(token)


@contextlib.contextmanager
def without_downloads() -> Iterator[None]:
    """Within this, the hub is not asked at all."""
    with waiting_once():
        _OUTAGES.get().append(OSError("the server downloads only as it starts"))
        yield


def _is_busy(error: HfHubHTTPError) -> bool:
    return error.response.status_code == 429 or error.response.status_code >= 500


def _ask(request: Callable[..., T]) -> T:
    if outages := _OUTAGES.get([]):
        raise outages[0]
    try:
        return _retried(request)
    except NoRangesError:
        raise
    except Exception as error:  # the hub's client passes on those of its HTTP library, too
        if not isinstance(error, HfHubHTTPError) or _is_busy(error):
            outages.append(error)
        raise


def _retried(request: Callable[..., T]) -> T:
    """Gives up within twice the hub library's limit for metadata, which is 10 s by default.

    The library's own retries would wait for minutes, on a silent hub too.
    """
    limit = constants.HF_HUB_ETAG_TIMEOUT
    deadline = time.monotonic() + limit
    for pause in _PAUSES:
        try:
            return request(timeout=limit)
        except HfHubHTTPError as error:
            if not _is_busy(error) or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
    return request(timeout=limit)


class Repository:
    def __init__(self, name: HubName) -> None:
        self.name = name
        info = _ask(partial(HfApi().model_info, name.repo, revision=name.revision))
        self.files = [file.rfilename for file in info.siblings or []]
        self._revision = name.revision
        self._sizes: dict[str, int] = {}

    def _url(self, file: str) -> str:
        return hf_hub_url(self.name.repo, file, revision=self._revision)

    def size(self, file: str) -> int:
        """0 if the server does not say."""
        if file not in self._sizes:
            self._sizes[file] = _ask(partial(get_hf_file_metadata, self._url(file))).size or 0
        return self._sizes[file]

    def download(self, file: str) -> Path:
        """Later files come from the first one's commit, whatever is pushed meanwhile."""
        if file in self.files:
            self.size(file)  # so that it is this request that finds a silent hub
        path = Path(hf_hub_download(self.name.repo, file, revision=self._revision))
        self._revision = path.parents[file.count("/")].name
        return path

    def path(self, file: str) -> Path:
        """For `open`, and for messages."""
        return Path(self.name.repo, file)

    @_reading()
    def open(self, path: Path) -> io.BufferedReader:
        """Fetches only the pieces that are read."""
        file = path.relative_to(self.name.repo).as_posix()
        if not self.size(file):
            raise NoRangesError
        return io.BufferedReader(_RemoteFile(self._url(file), self.size(file)), _HEADER_PIECE)


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._at = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    @_reading()
    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._at)
        data = _ask(partial(self._piece, count))[:count] if count > 0 else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def _piece(self, count: int, timeout: float) -> bytes:
        wanted = {
            "Range": f"bytes={self._at}-{self._at + count - 1}",
            "Accept-Encoding": "identity",
        }
        headers = build_hf_headers() | wanted
        with get_session().stream("GET", self._url, headers=headers, timeout=timeout) as response:
            if response.status_code == 200:
                raise NoRangesError
            data: bytes = response.read()
            hf_raise_for_status(response)
        return data
