"""What quantising costs: KL from the unquantised model, and bytes, beside llama.cpp's files.

Kapitsa runs every side, with 16-bit keys and values, so only the weights differ. The tests hold its
unquantised logits to those of transformers. Calibration has seen none of the text.
"""

import inspect
import shlex
import statistics
import tempfile
import textwrap
import tomllib
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np

from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.check.differences import log_softmax
from kapitsa._cli.check.quality import Divergence, Sample, logits_of, with_reply
from kapitsa._cli.table import format_table
from kapitsa._engine.load import load_runtime
from kapitsa._engine.runtime import Runtime
from kapitsa._loading.calibration_text import encoded
from parts import peer
from parts.flags import MODEL, parser

_OURS = ("q8", "q4")
_QUESTIONS, _LONGEST_QUESTION, _REPLY_TOKENS = 8, 400, 80
_CODE_TOKENS = 350
_CALL = "<tool_call>"
_TEXTS = tomllib.loads(Path(peer.__file__).with_name("quality_texts.toml").read_text("utf-8"))


def _samples(runtime: Runtime, prompts: str | None) -> list[tuple[str, Sample]]:
    """By kind of text. Chat is the given model's replies to short questions."""
    questions = [p.text for p in read_prompt_set(prompts) if len(p.text) < _LONGEST_QUESTION]
    found = [("chat", with_reply(runtime, text, _REPLY_TOKENS)) for text in questions[:_QUESTIONS]]
    for module in (textwrap, shlex):
        ids = runtime.tokenize(inspect.getsource(module)[3000:9000], {})
        found.append(("code", Sample(ids[:_CODE_TOKENS])))
    for kind, conversations in _TEXTS.items():
        found += [(kind, Sample(encoded(runtime.tokenizer, each))) for each in conversations]
    return found


def _chance_of_a_call(runtime: Runtime) -> str:
    """Of its opening tag as a reply's first token, for each question that a call should answer."""
    if (call := runtime.tokenizer.added_tokens().get(_CALL)) is None:
        return ""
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
    return f"{statistics.mean(chances):.3f}"


def _row(runtime: Runtime, samples: list[tuple[str, Sample]], references: Path) -> list[str]:
    found: dict[str, Divergence] = defaultdict(Divergence)
    with references.open("rb") as stream:
        for kind, sample in samples:
            for logits in logits_of(runtime, sample):
                found[kind].add(np.load(stream), logits)
    kls = [f"{each.kl:.4f}" for each in found.values()]
    megabytes = f"{runtime.model.weight_bytes / 1e6:.0f}"
    return [*kls, f"{found['chat'].agreement:.1%}", _chance_of_a_call(runtime), megabytes]


def main() -> None:
    flags = parser(__doc__, MODEL, peer=True, prompts=True)
    flags.add_argument("--kinds", nargs="*", default=["Q4_K_M", "Q4_0", peer.FASTEST])
    arguments = flags.parse_args()
    llama = peer.Peer(arguments.llama_cpp, arguments.threads)

    def load(side: str) -> Runtime:
        ours = side in (*_OURS, "none")
        model = arguments.model if ours else llama.gguf(arguments.model, side)
        quantize = side if ours else "auto"
        return load_runtime(model, "context", quantize, "cpu", arguments.threads, kv="f16")

    samples = _samples(load(_OURS[0]), arguments.prompts)
    rows = [["", *dict(samples), "same choice in chat", f"chance of {_CALL}", "weights, MB"]]
    with tempfile.TemporaryDirectory() as folder:
        references, exact = Path(folder, "logits"), load("none")
        with references.open("wb") as stream:
            for _, sample in samples:
                for logits in logits_of(exact, sample):
                    np.save(stream, logits)
        exact.close()
        rows += [
            [side, *_row(load(side), samples, references)] for side in (*_OURS, *arguments.kinds)
        ]
    print(format_table(rows))
    for kind in arguments.kinds:
        print(
            f"The {kind} file has {llama.gguf(arguments.model, kind).stat().st_size / 1e6:.0f} MB."
        )


if __name__ == "__main__":
    main()
