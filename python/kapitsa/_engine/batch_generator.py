"""Generation as a step of a pipeline over columns, such as Ray Data's `map_batches`."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._base.home import digest
from kapitsa._chat.tools import as_json
from kapitsa._engine.drafting import Location
from kapitsa._engine.job import Job
from kapitsa._engine.load import load_runtime
from kapitsa._engine.request import Options

_REPLY_COLUMNS = ("text", "reasoning", "finish_reason")


def seed_from(row_id: str, job_seed: int | None) -> int:
    """So that a row gives one text, wherever and however often it is run."""
    return int(digest(row_id, job_seed or 0)[:15], 16)


class BatchGenerator:
    """Loads a model once, and adds a reply to each row of the batches that it is called with.

    Args:
        model: As for `kapitsa.load`.
        options: Those of `LLM.generate`, for every row.
        **loading: The other arguments of `kapitsa.load`.
    """

    def __init__(self, model: Location, options: Options | None = None, **loading: Any) -> None:
        if not isinstance(options, Mapping | None):
            raise checks.wrong_type("options", "a dict", options)
        self._runtime = load_runtime(model, **loading)
        self._request = self._runtime.preparer.checked(options or {})
        self._columns = [*_REPLY_COLUMNS, *["tool_calls"] * bool(self._request.tools.tools)]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Reads the column `prompt` or `messages`, and adds `text`, `reasoning`, `finish_reason`
        and `error`. A bad row has only the last, and the others have it empty. With tools, it adds
        `tool_calls` as JSON."""
        if ("prompt" in batch) == ("messages" in batch):
            raise KapitsaError("a batch must have one of the columns prompt and messages")
        for name in (*self._columns, "error"):
            if name in batch:
                raise KapitsaError(f"the batch has a column {name}, which the reply would replace")
        prompts = _column(batch, "prompt" if "prompt" in batch else "messages")
        ids = _column(batch, "custom_id") if "custom_id" in batch else prompts
        if len(ids) != len(prompts):
            raise KapitsaError(f"the column custom_id has {len(ids)} rows, not {len(prompts)}")
        jobs: dict[int, Job] = {}
        added = {name: [""] * len(prompts) for name in (*self._columns, "error")}
        for at, (prompt, row_id) in enumerate(zip(prompts, ids, strict=True)):
            seed = seed_from(str(row_id), self._request.seed)
            try:
                request = replace(self._request, prompt=prompt, seed=seed)
                jobs[at] = self._runtime.preparer.prepare(request)
            except KapitsaError as error:
                added["error"][at] = str(error)
        for at, reply in zip(jobs, self._runtime.run(list(jobs.values())), strict=True):
            for name in _REPLY_COLUMNS:
                added[name][at] = getattr(reply, name)
            if "tool_calls" in added:
                added["tool_calls"][at] = as_json(list(map(asdict, reply.tool_calls)))
        return dict(batch) | {name: np.array(values, object) for name, values in added.items()}


def _column(batch: Mapping[str, Any], name: str) -> list[Any]:
    """Ray's `map` would pass one row, whose prompt must not be answered letter by letter."""
    return list(map(_plain, checks.items(f"the column {name}", batch[name])))


def _plain(value: Any) -> Any:
    """Without NumPy's types, or the nulls that a table gives to other rows' fields."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return list(map(_plain, value)) if isinstance(value, list) else value
