"""What quantising costs: KL from the unquantised model, and bytes, beside llama.cpp's files.

Kapitsa runs every side, with 16-bit keys and values, so only the weights differ. The tests hold its
unquantised logits to those of transformers. Calibration has seen none of the text.
"""

import inspect
import os
import pickle
import shlex
import statistics
import tempfile
import textwrap
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np

from harness.llama import FASTEST
from harness.results import Cell, Reference, Table
from harness.setting import LONG, USUAL, Setting, label
from kapitsa._base.home import digest
from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.check.differences import log_softmax
from kapitsa._cli.check.quality import Divergence, Sample, logits_of, with_reply
from kapitsa._engine.runtime import Runtime
from kapitsa._loading.calibration_text import encoded

_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
_FILES = ("Q4_K_M", "Q4_0", FASTEST)
_COLUMNS = ["Weights", "MB", "Chat", "Code", "Tool turns", "Italian"]
_COLUMNS += ["Same first choice in chat, %", "Chance of a call"]
_QUESTIONS, _LONGEST_QUESTION, _REPLY_TOKENS = 8, 400, 80
_CODE_TOKENS = 350
_CALL = "<tool_call>"
_TEXTS = tomllib.loads(Path(__file__).with_name("quality_texts.toml").read_text("utf-8"))


def kl(model: str, weights: str) -> Reference:
    """For other parts' tables."""
    name = f"{label(model)}, {weights}"
    return Reference("quality", name, name, "Chat")


def _samples(setting: Setting, runtime: Runtime) -> list[tuple[str, Sample]]:
    """By kind of text. Chat is the given model's replies to short questions."""
    texts = [
        p.text for p in read_prompt_set(setting.prompt_file) if len(p.text) < _LONGEST_QUESTION
    ]
    count, tokens = setting.size((_QUESTIONS, _REPLY_TOKENS), (1, 4))
    found = [("chat", with_reply(runtime, text, tokens)) for text in texts[:count]]
    for module in (textwrap, shlex):
        ids = runtime.tokenize(inspect.getsource(module)[3000:9000], {})
        found.append(("code", Sample(ids[:_CODE_TOKENS])))
    for kind, conversations in _TEXTS.items():
        found += [(kind, Sample(encoded(runtime.tokenizer, each))) for each in conversations]
    return [
        (kind, Sample(s.ids[: s.first + 4], s.first) if setting.smoke else s) for kind, s in found
    ]


def _chance_of_a_call(runtime: Runtime) -> float | None:
    """Of its opening tag as a reply's first token, for each question that a call should answer."""
    if (call := runtime.tokenizer.added_tokens().get(_CALL)) is None:
        return None
    chances = []
    for conversation in _TEXTS["tools"]:
        system = f"{conversation.get('system', '')} /no_think".strip()
        for question, answer in pairwise(conversation["turns"]):
            if isinstance(answer, dict):
                ids = encoded(
                    runtime.tokenizer, conversation | {"system": system, "turns": [question]}
                )
                [logits] = logits_of(runtime, Sample(ids, len(ids) - 1))
                chances.append(np.exp(log_softmax(logits)[0, call]))
    return float(statistics.mean(chances))


def _load(setting: Setting, model: str, weights: str) -> Runtime:
    """Only q4 is slow to convert. The other files are large, so they stay out of the cache."""
    source = setting.gguf(model, weights) if weights in _FILES else model
    quantize = {"quantize": weights} if weights in ("none", "q8") else {}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        if weights != "q4":
            os.environ["KAPITSA_HOME"] = folder
        return setting.load(source, "context", kv="f16", **quantize)


def _references(setting: Setting, model: str) -> Path:
    """A file of the samples and then their unquantised logprobs, which later runs reuse."""
    key = digest(model, setting.smoke, _TEXTS, repr(read_prompt_set(setting.prompt_file)))
    if not (path := setting.llama.models / f"reference-{label(model)}-{key}").exists():
        samples = _samples(setting, _load(setting, model, "q8"))
        exact = _load(setting, model, "none")
        with (partial := Path(f"{path}.partial")).open("wb") as stream:
            pickle.dump(samples, stream)
            for _, sample in samples:
                for logits in logits_of(exact, sample):
                    pickle.dump(log_softmax(logits).astype(np.float16), stream)
        partial.replace(path)
    return path


def _figures(runtime: Runtime, references: Path) -> list[Cell]:
    found: dict[str, Divergence] = defaultdict(Divergence)
    with references.open("rb") as stream:
        for kind, sample in pickle.load(stream):
            for logits in logits_of(runtime, sample):
                found[kind].add(pickle.load(stream).astype(np.float32), logits)
    kls = [float(each.kl) for each in found.values()]
    return [*kls, 100 * found["chat"].agreement, _chance_of_a_call(runtime)]


def measure(setting: Setting) -> Iterator[Table]:
    for model in setting.models(USUAL, LONG, _EXPERTS):
        references = _references(setting, model)
        for weights in setting.cases(["q8", "q4", *_FILES]):
            runtime, name = _load(setting, model, weights), kl(model, weights).row
            size = runtime.model.weight_bytes
            if weights in _FILES:
                size = setting.gguf(model, weights).stat().st_size
            row = [name, size / 1e6, *_figures(runtime, references)]
            runtime.close()
            yield Table(name, "The KL on each kind of text:", _COLUMNS, [row])
