"""Replies to short prompts, beside llama.cpp and OpenVINO GenAI in their fastest modes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from harness import passes, sides
from harness.llama import FASTEST
from harness.results import Cell, Table
from harness.setting import LONG, SMALL, USUAL, Setting, label
from parts.quality import kl

# For each case, the name of its row, its weights, and its way of drafting.
_CASES = {
    "default": ("Kapitsa", "q4", "auto"),
    "plain": ("Kapitsa, plain", "q4", "none"),
    "ngram": ("llama.cpp, n-grams", FASTEST, "ngram-simple"),
    "draft": ("llama.cpp, draft model", FASTEST, "ngram-simple,draft-simple"),
    "Q4_K_M": ("llama.cpp, n-grams, usual file", "Q4_K_M", "ngram-simple"),
    "openvino-lookup": ("OpenVINO, prompt lookup", FASTEST, "lookup"),
    "openvino-draft": ("OpenVINO, draft model", FASTEST, "draft"),
    "openvino-plain": ("OpenVINO, plain", FASTEST, "plain"),
}
_OTHER_CASES = {
    "context": ("Kapitsa, context drafter", "q4", "context"),
    "Q4_0": ("llama.cpp, n-grams, stock file", "Q4_0", "ngram-simple"),
}
_LONG_PROMPT = 200  # tokens; only these count for the speed of reading
_COLUMNS = ["Side", "Weights", "KL", "Decoding, tok/s", "Our decoding speed-up"]
_COLUMNS += ["Reading prompts, tok/s"]


def _table(setting: Setting, model: str, cases: list[tuple[str, str, str]]) -> Table:
    tokenizer, attention = setting.tokenizer(model), None
    wanted: dict[str, AbstractContextManager[sides.Side]] = {}
    for name, weights, draft in cases:
        if name.startswith("Kapitsa"):
            wanted[name] = sides.kapitsa(setting, model, draft=draft)
            continue
        gguf = setting.gguf(model, weights)
        small = [setting.gguf(SMALL, "Q8_0")] if "draft" in draft else []
        if name.startswith("OpenVINO"):
            wanted[name] = sides.openvino(setting, tokenizer, draft, gguf, *small)
        else:
            attention = attention or passes.faster_attention(setting, gguf)
            flags = ["-fa", attention, "--spec-type", draft, *(["-md", *small] if small else [])]
            wanted[name] = sides.llama_cpp(setting, gguf, tokenizer, *flags)
    tokens = setting.size(96, 4)
    with sides.warmed_up(setting, wanted) as ready:
        turns = sides.converse(ready, sides.short_talks(setting), tokens)
    sides.require_same_text(*(turns[name] for name in turns if name.startswith("Kapitsa")))

    rows: list[list[Cell]] = []
    for name, weights, _ in cases:
        done = turns[name]
        long = [turn for turn in done if turn.prompt_tokens >= _LONG_PROMPT]
        reading = (
            sum(t.prompt_tokens for t in long) / sum(t.prompt_s for t in long) if long else None
        )
        gain = sides.mean_speed(turns["Kapitsa"]) / sides.mean_speed(done)
        rows.append([name, weights, kl(model, weights), sides.mean_speed(done), gain, reading])
    prompts = f"{len(setting.prompts())} {'outside' if setting.prompt_file else 'built-in'} prompts"
    caption = f"{label(model)} answers {prompts} with up to {tokens} tokens:"
    return Table(label(model), caption, _COLUMNS, rows)


def measure(setting: Setting) -> Iterator[Table]:
    chosen = dict.fromkeys(["default", *setting.cases(list(_CASES), list(_OTHER_CASES))])
    for model in setting.models(USUAL, LONG):
        reads_it = setting.openvino is not None and model != LONG  # it lacks SmolLM3's GGUF type
        cases = [(_CASES | _OTHER_CASES)[c] for c in chosen if reads_it or "openvino" not in c]
        yield _table(setting, model, cases)
