"""What each interface adds to the engine's own time, for each feature, and where that goes."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pydoc_data.topics import topics
from typing import Any

from harness import clients
from harness.clients import Options
from harness.processes import run
from harness.results import Cell, Table
from harness.setting import USUAL, Setting, label
from harness.timing import median_ms
from kapitsa._engine.runtime import Runtime

_QUICK = "HuggingFaceTB/SmolLM2-360M-Instruct"  # beside whose passes all else weighs more
_INTERFACES = ["Python", "run", "batch", *clients.ROUTES, *["C"] * (sys.platform == "linux")]
# Each request has a subject of its own. A repeated one would be drafted from the earlier reply, and
# take the engine a fraction of its usual time.
_QUESTION = "Write a long story about a {}."
_SUBJECTS = {
    "small": ["ferry", "beekeeper", "volcano", "chess match", "lost dog", "robot", "wedding"],
    "large": ["desert", "violin", "submarine", "bank robbery", "garden", "glacier", "circus"],
}
_PREDICTION = topics["lambda"]


def _schema(count: int, name: str) -> Options:
    kinds = ({"type": "string"}, {"type": "integer"}, {"enum": ["north", "south"]})
    fields = {f"{name}_{at}": kinds[at % 3] for at in range(count)}
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def _features(fields: int, tools: int) -> dict[str, Options]:
    offered = [{"name": f"tool_{at}", "parameters": _schema(2, "key")} for at in range(tools)]
    return {
        "Greedy": {},
        "Streamed": {"stream": True},
        "Sampled": {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 1},
        "Logprobs": {"logprobs": 5},
        "Prediction": {"prediction": _PREDICTION},
        "Schema": {"json_schema": _schema(fields, "detail")},
        "Tools": {"tools": offered},
    }


def _steps_ms(runtime: Runtime, text: str, features: dict[str, Options]) -> list[float]:
    messages, schema = [{"role": "user", "content": text}], features["Schema"]["json_schema"]
    tokenize = median_ms(partial(runtime.tokenizer.encode, text), 5)
    chat = median_ms(partial(runtime.tokenize, messages, features["Tools"]), 5)
    start = time.perf_counter()
    constraint = runtime.prepare([1], {"json_schema": schema}).constraint
    assert constraint is not None
    constraint.mask()
    first = 1000 * (time.perf_counter() - start)
    tokens = iter(runtime.generate([1], {"json_schema": schema, "max_tokens": 21}).tokens)

    def step() -> None:
        constraint.advance(next(tokens))
        constraint.mask()

    return [tokenize, chat, first, median_ms(step, 20)]


def _tables(setting: Setting, model: str) -> Iterator[Table]:
    tokens = setting.size(128, 2)
    manual = "".join(topics[name] for name in ("types", "compound"))[: setting.size(8000, 50)]
    sizes = {"small": ("", _features(12, 3))}
    sizes["large"] = (f"{manual}\n\n", _features(*setting.size((100, 20), (13, 1))))
    common = {"max_tokens": tokens, "temperature": 0}
    with closing(setting.load(model, quantize="q8")) as runtime:
        runtime.generate([1], {"json_schema": {}, "max_tokens": 1})
        steps = [_steps_ms(runtime, lead + _QUESTION, wanted) for lead, wanted in sizes.values()]
        length = len(runtime.tokenizer.encode(manual))

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    run(sys.executable, "-c", "import kapitsa._cli.main, kapitsa._http.app, uvicorn")
    shares: dict[str, list[Cell]] = {}
    starts: list[list[Cell]] = []
    for name in (names := setting.cases(_INTERFACES)):
        with ExitStack() as stack:
            client = clients.opened(stack, name, setting, model, _PREDICTION)
            firsts: list[Any] = [{}, {"json_schema": _schema(1, "first")}, {"prediction": "."}]
            firsts = [client.send("Hello.", {"max_tokens": 2} | first) for first in firsts]
            starts.append(
                [name, 1000 * client.start_s, *(t and 1000 * (t[0] - t[1]) for t in firsts)]
            )
            for size, (lead, features) in list(sizes.items())[: setting.size(None, 1)]:
                for at, (feature, options) in enumerate(features.items()):
                    text = lead + _QUESTION.format(_SUBJECTS[size][at])
                    endless = {} if feature == "Schema" else {"ignore_eos": True}
                    times = client.send(text, common | endless | options)
                    share = times and 100 * (times[0] / times[1] - 1)
                    shares.setdefault(f"{feature}, {size}", []).append(share and f"{share:.1f}")
                    print(name, feature, size, times, file=sys.stderr)

    caption = f"Percent added to the engine's time, for up to {tokens} tokens of {label(model)} "
    caption += f"at q8. A large prompt has {length:,} tokens:"
    yield Table(label(model), caption, ["Request", *names], [[k, *v] for k, v in shares.items()])
    columns = [
        "Interface",
        "Start-up",
        "Added to the first reply",
        "With the first schema",
        "With the first prediction",
    ]
    yield Table("start-up", "Milliseconds that a process pays once:", columns, starts)
    rows = ["Tokenizing", "The same with the template and tools", "A new grammar's first token"]
    cells: list[Any] = list(zip([*rows, "Each constrained token"], *steps, strict=True))
    yield Table("steps", "Milliseconds for single steps:", ["Step", "Small", "Large"], cells)


def measure(setting: Setting) -> Iterator[Table]:
    for at, model in enumerate(setting.models(USUAL, _QUICK)):
        yield from islice(_tables(setting, model), 1 if at else None)
