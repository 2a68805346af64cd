"""Whether facts that are buried in a long text are still found with 8-bit keys and values.

The text is Python's manual, with 40 codes at evenly spread places. Each type reads
it once, and is then asked for every code.
"""

import random
from collections.abc import Iterator
from pydoc_data.topics import topics

import kapitsa
from harness.results import Cell, Table
from harness.setting import LONG, Setting, label

_OWNERS = ("baker", "pilot", "judge", "tailor", "nurse", "farmer", "painter", "sailor")
_THINGS = ("locker", "bicycle", "safe", "cellar", "garage")


def make_facts(dice: random.Random) -> dict[str, str]:
    """Each shares its owner or its thing with several others, so one word does not find it."""
    names = [f"the {owner}'s {thing}" for owner in _OWNERS for thing in _THINGS]
    dice.shuffle(names)
    return {name: str(dice.randrange(10_000, 100_000)) for name in names}


def bury(llm: kapitsa.LLM, facts: dict[str, str], tokens: int) -> str:
    sentences = [f"\n\nThe code of {name} is {code}.\n\n" for name, code in facts.items()]
    manual = llm.tokenize("\n".join(topics[name] for name in sorted(topics)))
    step = (tokens - len(llm.tokenize("".join(sentences)))) // len(facts)
    return "".join(
        sentence + llm.detokenize(manual[at * step : (at + 1) * step])
        for at, sentence in enumerate(sentences)
    )


def answer(llm: kapitsa.LLM, text: str, name: str) -> str:
    """The reply is begun for the model, so that a few tokens decide."""
    prompt = f"{text}\n\nQuestion: What is the code of {name}?\nAnswer: The code of {name} is"
    return llm.generate(prompt, max_tokens=7, temperature=0).text


def measure(setting: Setting) -> Iterator[Table]:
    model, tokens = setting.model(LONG), setting.size(16_000, 100)
    facts = dict(list(make_facts(random.Random(0)).items())[: setting.size(None, 2)])
    rows: list[list[Cell]] = []
    for kv in ("q8", "f16"):
        with kapitsa.LLM(setting.load(model, cache_mb=8192, kv=kv)) as llm:
            text = bury(llm, facts, tokens)
            rows.append([kv, sum(code in answer(llm, text, name) for name, code in facts.items())])
    caption = f"{label(model)} is asked for {len(facts)} similar facts in {tokens:,} tokens:"
    yield Table("facts", caption, ["Keys and values", "Facts found"], rows)
