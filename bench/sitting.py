"""The user's whole wait in a long sitting: code in the system prompt, and three turns.

Every side is a process of its own that goes on from its own replies, as it would for a user. The
sides alternate turn by turn, so all are in memory at once. Nothing else should be running.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import environ
from pathlib import Path
from typing import NamedTuple

from kapitsa._base.home import digest, home
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._cli.bench.comparison import WARM_UP_PROMPTS, WARM_UP_TOKENS
from kapitsa._cli.table import figure, format_table
from kapitsa._engine.load import load_runtime
from parts import long_work, peer
from parts.flags import parser

_MODEL = "HuggingFaceTB/SmolLM3-3B"
_OURS = ("default", "plain")
_OTHERS = ("other:default", "other:plain")
_PEERS = ("llama.cpp", "llama.cpp:kv8")
_TEMPLATE = {"enable_thinking": False}
_LATER_TOKENS = 2048  # of context, for all that follows the code

Messages = list[dict[str, str]]


class Turn(NamedTuple):
    text: str
    prompt_tokens: int  # that were computed
    prompt_s: float  # all of the wait but decoding
    tokens: int  # after the first
    decode_s: float
    rounds: int | None = None


Side = Callable[[Messages, int], Turn]


@contextmanager
def _kapitsa(arguments: argparse.Namespace, name: str, gguf: Path | None) -> Iterator[Side]:
    """With a budget that has learned nothing. Releases keep their converted models apart."""
    python, models = sys.executable, home() / "models"
    if name in _OTHERS:
        python = str(arguments.other or sys.exit(f"{name} needs --other"))
        models = Path(__file__).resolve().parents[1] / "build" / "sitting" / digest(python)
    loading = {"model": str(gguf or arguments.model), "quantize": "auto" if gguf else "q4"}
    loading |= {"threads": arguments.threads, "device": "cpu"}
    loading["draft"] = "none" if name.endswith("plain") else "auto"
    settings = json.dumps([loading, {"temperature": 0, **_TEMPLATE}])
    command = [python, "-I", str(Path(long_work.__file__).with_name("kapitsa_side.py")), settings]
    models.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as new_home:
        Path(new_home, "models").symlink_to(models)
        pipe, variables = subprocess.PIPE, environ | {"KAPITSA_HOME": new_home}
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables) as child:

            def side(messages: Messages, max_tokens: int) -> Turn:
                print(json.dumps([messages, max_tokens]), file=child.stdin, flush=True)
                line = next(iter(child.stdout or ()), "") or sys.exit(f"{name} has stopped")
                return Turn(*json.loads(line))

            yield side


@contextmanager
def _llama_cpp(
    arguments: argparse.Namespace, name: str, gguf: Path, tokenizer: Tokenizer
) -> Iterator[Side]:
    options = ["-c", str(arguments.context + _LATER_TOKENS), "--spec-type", "ngram-simple"]
    if name.endswith("kv8"):
        options += ["-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0"]
    else:
        options += ["-fa", arguments.flash_attention]
    with peer.Peer(arguments.llama_cpp, arguments.threads).serve(gguf, *options) as server:

        def side(messages: Messages, max_tokens: int) -> Turn:
            ids, started = tokenizer.encode_chat(messages, _TEMPLATE).ids, time.perf_counter()
            text, took = server.complete(ids, max_tokens, keep_prompt=True)
            waited = time.perf_counter() - started - took.decode_s
            return Turn(text, took.prompt_tokens, waited, took.tokens, took.decode_s)

        yield side


def _sit(sides: dict[str, Side], sitting: long_work.Sitting, limit: int) -> dict[str, list[Turn]]:
    names, turns = list(sides), defaultdict(list)
    histories = {name: [{"role": "system", "content": sitting.system}] for name in names}
    for index, question in enumerate(sitting.questions):
        for name in names[::-1] if index % 2 else names:
            histories[name].append({"role": "user", "content": question})
            turns[name].append(turn := sides[name](histories[name], limit))
            histories[name].append({"role": "assistant", "content": turn.text})
            print(
                f"turn {index + 1}, {name}: read {turn.prompt_tokens} in {turn.prompt_s:.1f} s, "
                f"wrote {turn.tokens + 1} in {turn.decode_s:.1f} s",
                file=sys.stderr,
            )
    return turns


def _measures(turns: Sequence[Turn]) -> tuple[float, float, float]:
    """Times: of the whole wait, of the prompts, and of a decoded token."""
    prompts, decoding = sum(t.prompt_s for t in turns), sum(t.decode_s for t in turns)
    return prompts + decoding, prompts, decoding / max(1, sum(t.tokens for t in turns))


def _report(turns: dict[str, list[Turn]]) -> None:
    rows = [
        ["", "whole wait, s", "prompts, s", "tok/s", "in each turn", "tokens a round", "tokens"]
    ]
    for name, done in turns.items():
        whole, prompts, token = _measures(done)
        speeds = (t.tokens / t.decode_s if t.decode_s else None for t in done)
        gains = (t.tokens / t.rounds if t.rounds else None for t in done)
        rows.append([name, *(figure(x, 1) for x in (whole, prompts, 1 / token if token else None))])
        rows[-1] += [" ".join(figure(x, 1) for x in speeds), " ".join(figure(x, 2) for x in gains)]
        rows[-1].append(str(sum(t.tokens + 1 for t in done)))
    print(format_table(rows))
    first, *others = turns
    rows = [[f"The speed of {first} over", "whole wait", "prompts", "decoding"]]
    for name in others:
        pairs = zip(_measures(turns[name]), _measures(turns[first]), strict=True)
        rows.append([name, *(figure(a / b if b else None, 2) for a, b in pairs)])
    print(format_table(rows))
    if all(name in turns for name in _OURS):
        changed = sum(a.text != b.text for a, b in zip(*map(turns.__getitem__, _OURS), strict=True))
        print(f"Speculation changed {changed} replies.")


def main() -> None:
    flags = parser(__doc__, _MODEL, peer=True)
    add = flags.add_argument
    add("--context", type=int, default=8000, help="tokens of code; default: 8000")
    add("--max-tokens", type=int, default=128)
    add(
        "--subjects", nargs="+", choices=long_work.SUBJECTS, default=["mail"], help="a sitting each"
    )
    add("--sides", nargs="+", choices=_OURS + _OTHERS + _PEERS, help="default: all at hand")
    add("--other", type=Path, help="the Python of another installation of Kapitsa")
    add("--kind", help="of a GGUF file for all sides to read, such as Q4_K_M")
    add(
        "--gguf", type=Path, help="or such a file of the model; default: our q4 against a pure Q4_0"
    )
    add("--flash-attention", choices=peer.FLASH_ATTENTION, default="on", help="with 16-bit KV")
    arguments = flags.parse_args()
    names = arguments.sides or [*_OURS, *(_OTHERS[:1] if arguments.other else ()), *_PEERS]
    llama, gguf = peer.Peer(arguments.llama_cpp, arguments.threads), arguments.gguf
    if arguments.kind is not None:
        gguf = llama.gguf(arguments.model, arguments.kind)
    gguf = gguf and gguf.resolve()
    runtime = load_runtime(gguf or arguments.model, "none", "auto" if gguf else "q4", "cpu")
    tokenizer = runtime.tokenizer
    runtime.close()

    turns: dict[str, list[Turn]] = defaultdict(list)
    with ExitStack() as stack:
        sides = {}
        for name in names:
            sides[name] = side = stack.enter_context(
                _llama_cpp(
                    arguments, name, gguf or llama.gguf(arguments.model, peer.FASTEST), tokenizer
                )
                if name in _PEERS
                else _kapitsa(arguments, name, gguf)
            )
            for text in WARM_UP_PROMPTS:
                side([{"role": "user", "content": text}], WARM_UP_TOKENS)
        for subject in arguments.subjects:
            sitting = long_work.sitting(
                subject, arguments.context, lambda t: len(tokenizer.encode(t))
            )
            for name, done in _sit(sides, sitting, arguments.max_tokens).items():
                turns[name] += done
    _report(turns)


if __name__ == "__main__":
    main()
