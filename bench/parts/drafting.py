"""What drafting gains on particular kinds of work, and what it costs where it cannot pay."""

import inspect
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from harness.results import Table
from harness.setting import Setting, label
from harness.sides import TEMPLATE
from kapitsa._cli.bench.comparison import Pair, summarize, warmed_up
from kapitsa._cli.prompts import as_prompt
from kapitsa._engine.runtime import Runtime

_PROSE = ("Why does ice float on water?", "Describe how to mend a flat bicycle tyre.")
_CHINESE = ("请用中文解释为什么一年有四季。", "请用中文写一段话介绍怎样泡一壶好茶。")
_EDITS = [
    f"Rename this function to `helper`, and change nothing else.\n\n{inspect.getsource(function)}"
    for function in (shlex.quote, textwrap.indent, textwrap.shorten)
]
_RECORDS = (
    "As JSON: Maria Lindqvist of Uppsala bought 4 desk lamps on 3 March, and paid by card.",
    "As JSON: On 9 July, Omar Haddad paid cash in Dublin for 2 garden chairs.",
)
_KEYS = ("customer_full_name", "customer_home_city", "product", "date_of_order", "payment_method")
_SCHEMA = {"properties": {key: {"type": "string"} for key in _KEYS}, "required": _KEYS}
_SCHEMA_OPTIONS = {"json_schema": _SCHEMA | {"type": "object", "additionalProperties": False}}
_UNRELATED = "The committee will meet again in March to review the harbour's dredging contract. "
_BASES = {"none": "Plain decoding", "context": "The context drafter alone", "auto": "No prediction"}
# For each case: the name of its row, its prompts, one of _BASES, and options.
_CASES: dict[str, tuple[str, Sequence[str], str, dict[str, Any]]] = {
    "edits": ("Edits that copy most of the prompt", _EDITS, "context", {}),
    "sampled": ("Prose at temperature 0.7", _PROSE, "none", {"temperature": 0.7, "seed": 1}),
    "chinese": ("Chinese", _CHINESE, "none", {}),
    "json": ("JSON under a schema", _RECORDS, "none", _SCHEMA_OPTIONS),
    "prediction": ("A prediction with a wrong word in 30", _PROSE, "auto", {}),
    "useless": ("A useless prediction", _PROSE, "auto", {"prediction": _UNRELATED * 8}),
}
_COLUMNS = ["Work", "Tokens a round", "Compared with", "Speed-up"]


def _nearly(runtime: Runtime, text: str, options: dict[str, Any]) -> str:
    words = runtime.fresh().generate(as_prompt(runtime, text), options).text.split(" ")
    return " ".join("zebra" if at % 30 == 29 else word for at, word in enumerate(words))


def measure(setting: Setting) -> Iterator[Table]:
    model = setting.model()
    loaded = {draft: setting.load(model, draft) for draft in _BASES}
    common: Any = {"temperature": 0, "max_tokens": setting.size(96, 4), **TEMPLATE}
    caption = f"{label(model)} with its default drafters, on a few prompts of each kind:"
    for name in setting.cases(list(_CASES)):
        work, texts, base, options = _CASES[name]
        default, other = (
            loaded[d].fresh() if setting.smoke or d == "none" else warmed_up(loaded[d], common)
            for d in ("auto", base)
        )
        pairs = []
        for text in texts:
            prompt, own = as_prompt(default, text), common | options
            if name == "prediction":
                own["prediction"] = _nearly(loaded["auto"], text, common)
            ours = default.generate(prompt, own)
            pairs.append(Pair(name, other.generate(prompt, own | {"prediction": None}), ours))
        found = summarize(pairs)["overall"]
        row = [work, found["speculative"]["tokens_per_round"], _BASES[base], found["speedup"]]
        yield Table(name, caption, _COLUMNS, [row])
