"""Engines that answer conversations side by side, each in a process that has warmed up."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from harness.llama import GREEDY
from harness.processes import Child, started
from harness.setting import Setting
from kapitsa._base.home import digest, home
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._cli.bench.comparison import WARM_UP_PROMPTS, WARM_UP_TOKENS

KAPITSA_SIDE = Path(__file__).with_name("kapitsa_side.py")
TEMPLATE = {"enable_thinking": False}

Messages = list[dict[str, str]]
Conversation = tuple[Messages, Sequence[str]]  # what precedes the questions, and those


class Turn(NamedTuple):
    text: str
    prompt_tokens: int  # that were computed
    prompt_s: float  # all of the wait but decoding
    tokens: int  # after the first
    decode_s: float


@dataclass(frozen=True)
class Side:
    child: Child
    answer: Callable[..., Turn]  # given messages, the most tokens and, for Kapitsa, more options
    learns: bool = False  # if so, it needs more than a few tokens to warm up


@contextmanager
def kapitsa(
    setting: Setting,
    model: str | Path,
    options: Mapping[str, Any] | None = None,
    release: bool = False,
    variables: Mapping[str, str] | None = None,
    **loading: Any,
) -> Iterator[Side]:
    """With converted models at hand, and a budget that has learned nothing."""
    kept, python = home(), Path(sys.executable)
    if release:  # releases keep their converted models apart
        python = setting.release or sys.exit("this needs --release")
        kept = setting.llama.models / f"home-{digest(str(python))}"
    loading = {"model": str(model), **setting.loading(model), **loading}
    common = {"temperature": 0, **TEMPLATE, **(options or {})}
    with tempfile.TemporaryDirectory() as new_home:
        for name in ("models", "kv", "revisions"):
            (kept / name).mkdir(parents=True, exist_ok=True)
            Path(new_home, name).symlink_to(kept / name)
        env = {**os.environ, "KAPITSA_HOME": new_home, **(variables or {})}
        with started(python, "-I", KAPITSA_SIDE, json.dumps(loading), env=env) as child:

            def answer(messages: Messages, max_tokens: int, **more: Any) -> Turn:
                more["max_tokens"] = max_tokens
                return Turn(*child.call("reply", messages, common | more))

            yield Side(child, answer, learns=loading.get("draft") != "none")


@contextmanager
def llama_cpp(setting: Setting, gguf: Path, tokenizer: Tokenizer, *flags: object) -> Iterator[Side]:
    with setting.llama.serve(gguf, *flags) as server:

        def answer(messages: Messages, max_tokens: int) -> Turn:
            ids, start = tokenizer.encode_chat(messages, TEMPLATE).ids, time.perf_counter()
            reply = server.call("/completion", GREEDY | {"prompt": ids, "n_predict": max_tokens})
            took, decode_s = reply["timings"], reply["timings"]["predicted_ms"] / 1000
            waited = time.perf_counter() - start - decode_s
            return Turn(
                reply["content"], took["prompt_n"], waited, took["predicted_n"] - 1, decode_s
            )

        yield Side(server.child, answer)


@contextmanager
def openvino(setting: Setting, tokenizer: Tokenizer, mode: str, *files: Path) -> Iterator[Side]:
    python = setting.openvino or sys.exit("this needs --openvino")
    script = Path(__file__).with_name("openvino_side.py")
    with started(python, "-I", script, setting.threads, mode, *files) as child:
        yield Side(child, lambda m, n: Turn(*child.call(tokenizer.encode_chat(m, TEMPLATE).ids, n)))


@contextmanager
def warmed_up(
    setting: Setting, wanted: Mapping[str, AbstractContextManager[Side]]
) -> Iterator[dict[str, Side]]:
    with ExitStack() as stack:
        sides = {}
        for name, starting in wanted.items():
            sides[name] = side = stack.enter_context(starting)
            tokens = setting.size(WARM_UP_TOKENS if side.learns else 8, 2)
            for text in WARM_UP_PROMPTS[: setting.size(None, 1)]:
                side.answer([{"role": "user", "content": text}], tokens)
        yield sides


def short_talks(setting: Setting) -> list[Conversation]:
    return [([], [prompt.text]) for prompt in setting.prompts()]


def converse(
    sides: Mapping[str, Side], talks: Sequence[Conversation], max_tokens: int
) -> dict[str, list[Turn]]:
    """The sides alternate turn by turn, and each goes on from its own replies."""
    turns: dict[str, list[Turn]] = {name: [] for name in sides}
    order = list(sides)
    for opening, questions in talks:
        histories = {name: list(opening) for name in sides}
        for question in questions:
            for name in order:
                histories[name].append({"role": "user", "content": question})
                turns[name].append(turn := sides[name].answer(histories[name], max_tokens))
                histories[name].append({"role": "assistant", "content": turn.text})
                note = "{}: read {} in {:.1f} s, and wrote {} more in {:.1f} s"
                print(note.format(name, *turn[1:]), file=sys.stderr)
            order.reverse()
    return turns


def wait_s(turns: Sequence[Turn]) -> float:
    return sum(turn.prompt_s + turn.decode_s for turn in turns)


def speed(turns: Sequence[Turn]) -> float:
    """Tokens a second in decoding."""
    return sum(turn.tokens for turn in turns) / sum(turn.decode_s for turn in turns)


def mean_speed(turns: Sequence[Turn]) -> float:
    """The same, with equal weight for each reply, however long it is."""
    return geometric_mean(speed([turn]) for turn in turns if turn.tokens > 0)


def require_same_text(*sides: Sequence[Turn]) -> None:
    if len({tuple(turn.text for turn in turns) for turns in sides}) > 1:
        sys.exit("speculation has changed a reply")
