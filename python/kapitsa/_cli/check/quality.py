"""What quantising costs: how far a model's predictions are from those of its original weights."""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kapitsa import KapitsaError, _core
from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.check.differences import Finding, Logits, mean_kl
from kapitsa._cli.prompts import as_prompt, read_text
from kapitsa._engine.load import load_runtime
from kapitsa._engine.runtime import Runtime
from kapitsa._loading.calibration_text import pieces
from kapitsa._loading.precision import weight_bytes
from kapitsa._loading.source import Source, native_path
from kapitsa._loading.stored import stored_model

MEASURED = ("q4", "q8")

_PROMPTS, _REPLY_TOKENS = 8, 64
_ROWS_AT_ONCE = 64
# The KL below which each holds. Q4_K_M files of 1 to 3 billion weights fall into the second.
_ADVICE = (
    (0.01, "is as good as the original weights"),
    (0.1, "is a little less accurate than the original weights, and fine for most uses"),
    (float("inf"), "is clearly less accurate than the original weights: prefer more bits"),
)


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    first: int = 1  # the logits are compared from those after this token on


@dataclass
class Divergence:
    tokens: int = 0
    total_kl: float = 0
    same_choices: int = 0

    def add(self, reference: Logits, other: Logits) -> None:
        self.tokens += len(reference)
        self.total_kl += len(reference) * mean_kl(reference, other)
        self.same_choices += int((reference.argmax(-1) == other.argmax(-1)).sum())

    @property
    def kl(self) -> float:
        return self.total_kl / self.tokens

    @property
    def agreement(self) -> float:
        return self.same_choices / self.tokens


def logits_of(runtime: Runtime, sample: Sample) -> Iterator[Logits]:
    """A few rows at a time, since a row has a float for each token of the vocabulary."""
    scorer = _core.Scorer(runtime.model, runtime.backend, len(sample.ids))
    for at in range(0, len(sample.ids), _ROWS_AT_ONCE):
        piece = sample.ids[at : at + _ROWS_AT_ONCE]
        wanted = max(0, min(len(piece), at + len(piece) - sample.first))
        rows = scorer.read(piece, wanted)
        if wanted:
            yield rows


def with_reply(runtime: Runtime, question: str, max_tokens: int) -> Sample:
    """Only the reply counts: a chat model was not trained to predict its prompts."""
    prompt = runtime.tokenize(as_prompt(runtime, question), {})[-(runtime.context // 2) :]
    reply = runtime.generate(prompt, {"max_tokens": max_tokens, "temperature": 0}).tokens
    return Sample(prompt + reply, len(prompt) - 1)


def own_text(arguments: argparse.Namespace) -> str | None:
    if arguments.file is None:
        return None
    if arguments.quantize not in MEASURED:
        raise KapitsaError(
            f"--file needs --quantize {' or '.join(MEASURED)}, to say what to measure"
        )
    if not (text := read_text(arguments.file).strip()):
        raise KapitsaError(f"{arguments.file} holds no text to measure on")
    return text


def measure(
    runtime: Runtime, arguments: argparse.Namespace, text: str | None
) -> tuple[Finding, str]:
    """The finding, and what it means for the user."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "original.kap")
        if reason := _write_original(runtime, arguments, path):
            return Finding("skipped", reason), f"what {arguments.quantize} costs is not known"
        original = load_runtime(path, "none", device=arguments.device, threads=arguments.threads)
    found = Divergence()
    for sample in _samples(runtime, text):
        for pair in zip(logits_of(original, sample), logits_of(runtime, sample), strict=True):
            found.add(*pair)
    detail = f"mean KL {found.kl:.2g} over {found.tokens} tokens"
    detail += f", and {found.agreement:.1%} of first choices equal"
    words = next((words for limit, words in _ADVICE if found.kl < limit), _ADVICE[-1][1])
    return Finding("measured", detail), f"{arguments.quantize} {words}"


def _write_original(runtime: Runtime, arguments: argparse.Namespace, path: Path) -> str | None:
    """Returns the reason if it cannot. The file is large, so it stays out of the cache."""
    name = arguments.model
    if runtime.settings.published_bits or native_path(name) or stored_model(name, "auto"):
        return f"{name} is quantised already, and its original weights are not at hand"
    source = Source(name, "none", adapter=arguments.adapter)
    checkpoint, settings = source.read()
    needed = weight_bytes(checkpoint, "none") + runtime.model.weight_bytes
    if needed > _core.usable_memory("/") * 3 // 4:
        return f"both sets of weights take {_core.format_size(needed)}, which memory cannot spare"
    source.write(checkpoint, settings, path)
    return None


def _samples(runtime: Runtime, text: str | None) -> list[Sample]:
    if text is None:
        questions = {prompt.category: prompt.text for prompt in read_prompt_set(None)}
        return [with_reply(runtime, q, _REPLY_TOKENS) for q in list(questions.values())[:_PROMPTS]]
    texts = (runtime.tokenize(piece, {})[: runtime.context] for piece in pieces(text))
    return [Sample(ids, min(1, len(ids) - 1)) for ids in texts]
