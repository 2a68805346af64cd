"""What a part is given."""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from harness.llama import Llama
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._cli.bench.prompt_set import BenchPrompt, read_prompt_set
from kapitsa._engine.drafting import Draft
from kapitsa._engine.load import load_runtime
from kapitsa._engine.runtime import Runtime

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LONG = "HuggingFaceTB/SmolLM3-3B"  # the others stop at 8,192 tokens

_Value = TypeVar("_Value")


def label(model: str) -> str:
    return Path(model).name.removesuffix("-Instruct").removesuffix("-instruct")


@dataclass(frozen=True)
class Setting:
    llama: Llama
    smoke: bool
    threads: int
    chosen_model: str | None
    prompt_file: str | None
    openvino: Path | None  # a Python that has it
    release: Path | None  # likewise
    only: Sequence[str] = ()  # the cases that were named after the part

    def size(self, full: _Value, smoke: _Value) -> _Value:
        return smoke if self.smoke else full

    def model(self, usual: str = USUAL) -> str:
        return self.chosen_model or self.size(usual, SMALL)

    def models(self, *usual: str) -> list[str]:
        return list(dict.fromkeys(map(self.model, usual)))

    @property
    def quantize(self) -> str:
        return self.size("q4", "q8")  # q4 is slow to calibrate

    def cases(self, usual: Sequence[str], others: Sequence[str] = ()) -> list[str]:
        """Those that were named, or else the usual ones."""
        known = [*usual, *others]
        if unknown := [name for name in self.only if name not in known]:
            sys.exit(f"there is no case {unknown[0]}; the cases are {', '.join(known)}")
        return [name for name in known if name in (self.only or usual)]

    def loading(self, model: str | Path) -> dict[str, Any]:
        """The usual arguments of `load`. A file keeps its own precision."""
        quantize = "auto" if isinstance(model, Path) else self.quantize
        return {"quantize": quantize, "device": "cpu", "threads": self.threads}

    def load(self, model: str | Path, draft: Draft = "none", **options: Any) -> Runtime:
        return load_runtime(model, draft, **(self.loading(model) | options))

    def tokenizer(self, model: str) -> Tokenizer:
        with closing(self.load(model)) as runtime:
            return runtime.tokenizer

    def gguf(self, model: str, kind: str) -> Path:
        return self.llama.gguf(model, self.size(kind, "Q8_0"))

    def prompts(self) -> list[BenchPrompt]:
        """The first of each category."""
        firsts: dict[str, BenchPrompt] = {}
        for prompt in read_prompt_set(self.prompt_file):
            firsts.setdefault(prompt.category, prompt)
        return list(firsts.values())[: self.size(None, 2)]
