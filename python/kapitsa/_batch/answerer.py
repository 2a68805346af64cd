"""Answers rows with one engine, through the server's request code."""

import asyncio
import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from kapitsa import _core
from kapitsa._base.home import digest
from kapitsa._batch.output import Result
from kapitsa._batch.rows import Row
from kapitsa._batch.stamp import stamp_of, this_build
from kapitsa._engine.batch_generator import seed_from
from kapitsa._engine.runtime import Runtime
from kapitsa._protocol.models import Model, Models
from kapitsa._protocol.service import Service, as_api_error

_IN_FLIGHT = 2 * _core.MOST_RUNNING  # so that a free place is filled at once
# Rows come sorted, so only the latest snapshots serve. The memory of the others is better reused.
_SNAPSHOTS = 16
_SPEED_OPTIONS = ("rows", "chain", "accept")  # these change no result


@dataclass(frozen=True)
class JobSpec:
    """What a worker is told. It can be pickled."""

    load: Callable[[int | None], Model]  # given the threads
    threads: int | None
    max_context: int | None
    name: str  # of the model, in replies
    options: Mapping[str, Any]  # for rows that do not give their own
    strict: bool
    input: str
    started: str


class Answerer:
    def __init__(self, spec: JobSpec) -> None:
        with ThreadPoolExecutor(1) as meanwhile:
            meanwhile.submit(this_build)  # which is kept
            model = self._model = spec.load(spec.threads)
        if isinstance(model, Runtime):
            model.worker.call(model.worker.engine.set_cache_entries, _SNAPSHOTS)
            if template := model.tokenizer.template:
                template.now = datetime.fromisoformat(spec.started).replace(tzinfo=None)
        self._seed = spec.options.get("seed")
        self._service = Service(Models.of(spec.name, model, spec.options), _IN_FLIGHT, spec.strict)
        options = sorted(item for item in spec.options.items() if item[0] not in _SPEED_OPTIONS)
        options_digest = digest(options, spec.max_context, spec.strict)[:16]
        self.job = stamp_of(model, spec.started, spec.input, options_digest)

    def close(self) -> None:
        self._service.close()
        self._model.close()

    def answer(self, rows: Iterator[Row], count: int, deliver: Callable[[Result], None]) -> None:
        """Takes each of the `count` rows only when there is a place for it."""

        async def work() -> None:
            for row in rows:
                deliver(await self._result(row))

        async def work_together() -> None:
            await asyncio.gather(*(work() for _ in range(min(count, _IN_FLIGHT))))

        asyncio.run(work_together())

    async def _result(self, row: Row) -> Result:
        if row.fault is not None:
            return Result.failure(self.job, row, "invalid_row", row.fault)
        seed = seed_from(str(row.custom_id), self._seed)
        try:
            body = await self._service.answer(row.url, row.body.encode(), seed)
        except Exception as raised:  # whatever one row does, the others go on
            error = as_api_error(raised)
            usual = "server_error" if error.status >= 500 else "invalid_request"
            return Result.failure(self.job, row, error.code or usual, str(error))
        return Result(self.job, row.number, row.custom_id, json.loads(body))
