"""What the parts share: the models, the prompts, and timing replies side by side."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kapitsa._cli.bench.prompt_set import BenchPrompt
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import figure, format_table
from kapitsa._engine.drafting import Draft
from kapitsa._engine.load import load_runtime
from kapitsa._engine.request import Options, Prompt
from kapitsa._engine.runtime import Runtime
from parts import peer

Side = Callable[[Sequence[int], int], peer.Timing]  # given a prompt's ids, and the most tokens
Speeds = dict[str, dict[str, float]]  # tok/s by side, then category

GREEDY: Options = {"temperature": 0}
_LONG_PROMPT = 256  # tokens; only these count for the speed of reading


@dataclass(frozen=True)
class Result:
    measure: str
    ratio: float
    spread: Sequence[float] = ()  # over categories, or over turns

    @classmethod
    def mean(cls, measure: str, ratios: Iterable[float]) -> "Result":
        values = list(ratios)
        return cls(measure, statistics.geometric_mean(values), values)

    def cells(self) -> list[str]:
        ends = [f"{end(self.spread):.2f}" if self.spread else "" for end in (min, max)]
        return [self.measure, f"{self.ratio:.2f}", *ends]


@dataclass(frozen=True)
class Setting:
    llama: peer.Peer
    ik_server: Path | None
    openvino: Path | None  # a Python that has it
    model: str
    kind: str | None  # of a GGUF file that all sides read; None for our q4 against `peer_kinds`
    context: int  # tokens of one document before every prompt
    extras: Sequence[str]
    small_model: str
    prompts: list[BenchPrompt]
    max_tokens: int
    peer_modes: Sequence[str]
    peer_kinds: Sequence[str]  # of the files that they read
    chart: Path | None
    template: Options  # the chat template's options

    def load(
        self, draft: Draft = "none", model: str | Path | None = None, quantize: str = "q4"
    ) -> Runtime:
        return load_runtime(model or self.model, draft, quantize, "cpu", self.llama.threads)

    @property
    def gguf(self) -> Path:
        return self.llama.gguf(self.model, self.kind or peer.FASTEST)

    def load_compared(self, draft: Draft) -> Runtime:
        return self.load(draft) if self.kind is None else self.load(draft, self.gguf, "auto")


@dataclass
class Sides:
    """Takes turns prompt by prompt, and lets replies end by themselves."""

    max_tokens: int
    template: Options = field(default_factory=Options)
    sides: dict[str, Side] = field(default_factory=dict)
    prompt_speeds: dict[str, float] = field(default_factory=dict)  # if a prompt was long
    _prompts: dict[tuple[int, ...], Prompt] = field(default_factory=dict)
    _texts: dict[object, set[tuple[int, ...]]] = field(default_factory=lambda: defaultdict(set))

    def add(self, name: str, runtime: Runtime, options: Options, same_text: bool = True) -> None:
        """`same_text` is false for other weights than the other sides have."""

        def side(ids: Sequence[int], max_tokens: int) -> peer.Timing:
            # As the user gave it, so that a draft model can apply its own template.
            limited = options | self.template | {"max_tokens": max_tokens}
            reply = runtime.generate(self._prompts[tuple(ids)], limited)
            if same_text:
                self._texts[tuple(ids), options["temperature"]].add(tuple(reply.tokens))
            stats = reply.stats
            computed = stats.prompt_tokens - stats.cached_tokens
            return peer.Timing(len(reply.tokens) - 1, stats.decode_s, computed, stats.ttft_s)

        self.sides[name] = side

    def run(self, runtime: Runtime, prompts: Sequence[BenchPrompt]) -> Speeds:
        names = list(self.sides)
        runs: dict[str, dict[str, list[peer.Timing]]] = {n: defaultdict(list) for n in names}
        long: dict[str, list[peer.Timing]] = defaultdict(list)
        for index, prompt in enumerate(prompts):
            given = as_prompt(runtime, prompt.text)
            ids = runtime.tokenize(given, self.template)
            self._prompts[tuple(ids)] = given
            # The second term keeps a category that recurs at a fixed interval from one fixed order.
            turn = (index + index // 8) % len(names)
            for name in names[turn:] + names[:turn]:
                runs[name][prompt.category].append(timing := self.sides[name](ids, self.max_tokens))
                if len(ids) >= _LONG_PROMPT:
                    long[name].append(timing)
            print(f"prompt {index + 1} of {len(prompts)}", file=sys.stderr)
        speeds = {name: {c: _speed(done) for c, done in runs[name].items()} for name in names}
        for name, done in long.items():
            self.prompt_speeds[name] = sum(t.prompt_tokens for t in done) / sum(
                t.prompt_s for t in done
            )

        rows = [["tok/s", *speeds[names[0]], "mean", "long prompts"]]
        for name, by in speeds.items():
            figures = (*by.values(), mean_speed(by), self.prompt_speeds.get(name))
            rows.append([name, *(figure(each, 1) for each in figures)])
        print(format_table(rows))
        changed = sum(len(variants) > 1 for variants in self._texts.values())
        device, count = runtime.backend.name, len(self._texts)
        print(f"On {device}, speculation changed {changed} of {count} replies.\n", flush=True)
        return speeds


def _speed(runs: Sequence[peer.Timing]) -> float:
    return sum(run.tokens for run in runs) / sum(run.decode_s for run in runs)


def mean_speed(by_category: dict[str, float]) -> float:
    return statistics.geometric_mean(by_category.values())


def ratio(measure: str, speeds: Speeds, top: str, bottom: str) -> Result:
    return Result.mean(measure, (speeds[top][c] / speeds[bottom][c] for c in speeds[top]))


def fastest(speeds: Speeds, names: Iterable[str]) -> str:
    return max(names, key=lambda name: mean_speed(speeds[name]))
