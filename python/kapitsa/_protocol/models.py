"""The operator's models: which one a request means, and which are in memory.

Apart from `start`, all of it runs on the event loop.
"""

import asyncio
import ctypes
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kapitsa import _core
from kapitsa._base.cancellation import in_thread
from kapitsa._base.errors import notice, one_line
from kapitsa._base.turns import Turns
from kapitsa._embedding.encoder import Encoder
from kapitsa._engine.runtime import Runtime
from kapitsa._loading.remote import without_downloads
from kapitsa._protocol.fields import ApiError, shown

Model = Runtime | Encoder

_KINDS = {"generate": "language model", "embed": "embedding model", "rerank": "reranker"}
_WEIGHTS_SHARE = 0.75  # of the memory, for all models together
_FOLDERS = re.compile(r"(?<![\w.:/])(?:~|\.\.?)?/(?:[^\s/]+/)+")


@dataclass(eq=False)
class Listing:
    name: str
    load: Callable[[], Model]
    # These are known once it has been loaded.
    task: str | None = None
    context: int | None = None
    weight_bytes: int = 0


@dataclass(eq=False)
class _Slot:
    """One stay of a model in memory. Its users include those that wait for it to load."""

    model: Model | None = None
    loading: asyncio.Task[None] | None = None
    failure: str = ""
    users: int = 0
    used: float = field(default_factory=time.monotonic)
    left: asyncio.Event = field(default_factory=asyncio.Event)  # set as each user leaves


def free_memory() -> int:
    import psutil  # which only the server needs

    return int(psutil.virtual_memory().available)


def _release(model: Model) -> None:
    """glibc would keep much of what ONNX Runtime and the tokenizer have freed."""
    model.close()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Models:
    def __init__(
        self,
        listings: Sequence[Listing],
        defaults: Mapping[str, Any],
        idle_seconds: float | None = None,
        threads: int | None = None,  # of each model
    ) -> None:
        """`defaults` are options of LLM.generate, which a request's own replace."""
        self.listings = {listing.name: listing for listing in listings}
        self.defaults, self.idle_seconds = defaults, idle_seconds
        self.most_weight_bytes = int(_core.usable_memory("/") * _WEIGHTS_SHARE)
        self._turns = Turns(max(1, _core.usable_cores("/") // threads) if threads else 1)
        self._slots: dict[Listing, _Slot] = {}
        self._changing = asyncio.Lock()  # one load or unload at a time, in the order of asking
        self._thread = ThreadPoolExecutor(1, "kapitsa-loader")
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    def of(cls, name: str, model: Model, defaults: Mapping[str, Any]) -> "Models":
        models = cls([Listing(name, lambda: model)], defaults)
        models.start()
        return models

    def start(self) -> None:
        """Loads each model once, which downloads and converts all that it needs, and tells its
        size. Only a lone model stays in memory. It raises if no model can be loaded."""
        if len(self.listings) == 1:
            (listing,) = self.listings.values()
            self._slots[listing] = _Slot(self._open(listing))
            return
        for count, listing in enumerate(self.listings.values(), 1):
            try:
                _release(self._open(listing))
            except Exception as error:
                if count == len(self.listings) and not any(x.task for x in self.listings.values()):
                    raise
                notice(f"{listing.name} cannot be loaded: {one_line(error)}", logging.ERROR)

    def loaded(self) -> dict[Listing, Model]:
        return {listing: slot.model for listing, slot in self._slots.items() if slot.model}

    def named(self, name: str) -> Listing:
        if name not in self.listings:
            message = f"there is no model {shown(name)}: this server has {', '.join(self.listings)}"
            raise ApiError(message, 404, "model", "model_not_found")
        return self.listings[name]

    def choose(self, name: str | None, task: str) -> Listing:
        """Without a name, it is the first that can do the task, or else one that failed to load."""
        if name and len(self.listings) > 1:
            return self.named(name)
        return min(self.listings.values(), key=lambda x: (x.task != task, x.task is not None))

    @asynccontextmanager
    async def use(self, name: str | None, task: str) -> AsyncIterator[tuple[str, Model]]:
        """Gives the model and its own name. It stays in memory until this is left."""
        listing = self.choose(name, task)
        self._check_task(listing, task)
        if (slot := self._slots.get(listing)) is None:
            slot = self._slots[listing] = _Slot()
            slot.loading = self._spawn(self._load(listing, slot))
        slot.users += 1
        try:
            if slot.model is None and slot.loading is not None:
                await asyncio.wait([slot.loading])  # which goes on if this request is cancelled
            if slot.model is None:
                raise ApiError(slot.failure, 500, "model", "model_not_loaded")
            self._check_task(listing, task)
            yield listing.name, slot.model
        finally:
            slot.users, slot.used = slot.users - 1, time.monotonic()
            slot.left.set()

    def unload_idle(self) -> None:
        async def unload(listing: Listing, slot: _Slot) -> None:
            async with self._changing:
                if is_due(slot) and self._slots.get(listing) is slot:
                    await self._unload(listing, "it is idle")

        def is_due(slot: _Slot) -> bool:
            seconds = self.idle_seconds
            return (
                seconds is not None and not slot.users and time.monotonic() - slot.used >= seconds
            )

        for listing in () if self._changing.locked() else self.loaded():
            if is_due(self._slots[listing]):
                self._spawn(unload(listing, self._slots[listing]))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _check_task(self, listing: Listing, task: str) -> None:
        if listing.task not in (task, None):
            able = [other.name for other in self.listings.values() if other.task == task]
            advice = f"use {', '.join(able)}" if able else "start Kapitsa with one"
            raise ApiError(f"{listing.name} is no {_KINDS[task]}: {advice}", field="model")

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _open(self, listing: Listing) -> Model:
        model = listing.load()
        if isinstance(model, Runtime):
            with ExitStack() as on_failure:
                on_failure.callback(model.close)
                if variables := model.preparer.checked(self.defaults).variables:
                    model.tokenize(
                        [{"role": "user", "content": "."}], {"template_options": variables}
                    )
                on_failure.pop_all()
        if len(self.listings) > 1:
            (model.worker if isinstance(model, Runtime) else model).turns = self._turns
        listing.task = "generate" if isinstance(model, Runtime) else model.task
        listing.context, listing.weight_bytes = model.context, model.weight_bytes
        return model

    async def _load(self, listing: Listing, slot: _Slot) -> None:
        async with self._changing:
            try:
                await self._make_room(listing, slot)
                if slot.users:
                    with without_downloads():
                        slot.model = await in_thread(partial(self._open, listing), self._thread)
                    slot.used = time.monotonic()
                    self._share_memory()
                    notice(f"loaded {listing.name}", logging.INFO)
            except Exception as error:
                failure = f"{listing.name} cannot be loaded: {one_line(error)}"
                notice(failure, logging.ERROR)
                # Clients are not told where a file lies, nor the advice on what else is here.
                slot.failure = _FOLDERS.sub("", failure).partition(". ")[0]
            if slot.model is None:
                del self._slots[listing]

    async def _make_room(self, listing: Listing, slot: _Slot) -> None:
        """A busy model goes only if the weights cannot be there together. Other programs' use of
        memory may pass, so it costs only idle ones their place."""
        while slot.users and (loaded := self.loaded()):
            victim = min(loaded, key=lambda x: (self._slots[x].users > 0, self._slots[x].used))
            together = sum(other.weight_bytes for other in (*loaded, listing))
            is_free = listing.weight_bytes <= free_memory() * _WEIGHTS_SHARE
            if together <= self.most_weight_bytes and (is_free or self._slots[victim].users):
                return
            await self._unload(victim, f"{listing.name} needs the memory")

    async def _unload(self, listing: Listing, reason: str) -> None:
        """Its users finish first. New ones wait for its next load, so they cannot put that off."""
        slot = self._slots.pop(listing)
        while slot.users:
            slot.left.clear()
            await slot.left.wait()
        assert slot.model is not None
        await in_thread(partial(_release, slot.model), self._thread)
        slot.model = None
        self._share_memory()
        notice(f"unloaded {listing.name}, because {reason}", logging.INFO)

    def _share_memory(self) -> None:
        loaded = self.loaded().values()
        runtimes = [model for model in loaded if isinstance(model, Runtime)]
        for runtime in runtimes:
            others = sum(model.weight_bytes for model in loaded if model is not runtime)
            runtime.share_memory(others, len(runtimes))
