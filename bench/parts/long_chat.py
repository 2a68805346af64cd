"""The user's whole wait in a long chat: code in the system prompt, and three turns."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

from harness import long_work, sides
from harness.llama import FASTEST
from harness.results import Cell, Table
from harness.setting import LONG, Setting, label
from parts.quality import kl

# The sides of a table alternate, and are compared with its first. Each case has a row's name.
_TABLES = {
    "at q4": {
        "default": "Kapitsa",
        "plain": "Kapitsa, plain",
        "llama.cpp": "llama.cpp, n-grams",
        "llama.cpp-no-fa": "llama.cpp, n-grams, no flash attention",
        "llama.cpp-kv8": "llama.cpp, n-grams, 8-bit KV",
    },
    "with only AVX2": {"avx2": "Kapitsa with AVX2", "avx2-plain": "Kapitsa with AVX2, plain"},
}
_LATER_TOKENS = 2048  # of context, for all that follows the code
_COLUMNS = ["Side", "KL", "Total, s", "Reading prompts, s", "Decoding, tok/s"]
_COLUMNS += ["Our overall speed-up", "Our decoding speed-up"]


def _side(setting: Setting, model: str, case: str) -> AbstractContextManager[sides.Side]:
    if case.startswith("llama.cpp"):
        flags = ["-c", long_work.context(setting) + _LATER_TOKENS, "--spec-type", "ngram-simple"]
        flags += ["-ctk", "q8_0", "-ctv", "q8_0"] if "kv8" in case else []
        gguf, attention = setting.gguf(model, FASTEST), "off" if "no-fa" in case else "on"
        return sides.llama_cpp(setting, gguf, setting.tokenizer(model), *flags, "-fa", attention)
    variables = {"KAPITSA_ISA": "avx2"} if "avx2" in case else {}
    draft = "none" if "plain" in case else "auto"
    return sides.kapitsa(setting, model, variables=variables, draft=draft)


def _rows(setting: Setting, model: str, cases: Mapping[str, str]) -> Iterator[list[Cell]]:
    talk = long_work.chat(setting.tokenizer(model), long_work.context(setting))
    with sides.warmed_up(setting, {case: _side(setting, model, case) for case in cases}) as ready:
        turns = sides.converse(ready, [talk], setting.size(128, 4))
    sides.require_same_text(*(turns[c] for c in turns if "llama" not in c))
    ours = turns[next(iter(cases))]
    for case, done in turns.items():
        loss = kl(model, FASTEST if "llama" in case else "q4")
        wait, speed = sides.wait_s(done), sides.speed(done)
        ratios = [wait / sides.wait_s(ours), sides.speed(ours) / speed]
        yield [cases[case], loss, wait, sum(turn.prompt_s for turn in done), speed, *ratios]


def measure(setting: Setting) -> Iterator[Table]:
    model, known = setting.model(LONG), [case for cases in _TABLES.values() for case in cases]
    others = ["llama.cpp-kv8"]
    chosen = setting.cases([case for case in known if case not in others], others)
    for name, cases in _TABLES.items():
        if {*cases} & {*chosen}:
            wanted = {c: cases[c] for at, c in enumerate(cases) if at == 0 or c in chosen}
            caption = f"{label(model)} on {long_work.context(setting):,} tokens of code, {name}:"
            title = label(model) if "default" in cases else f"{label(model)}, AVX2"
            yield Table(title, caption, _COLUMNS, list(_rows(setting, model, wanted)))
