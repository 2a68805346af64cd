"""Whether facts that are buried in a long text are still found with 8-bit keys and values.

The text is Python's manual, with 40 codes at evenly spread places. Each type reads
it once, and is then asked for every code.
"""

import random
from pydoc_data.topics import topics

import kapitsa
from kapitsa._cli.table import format_table
from parts.flags import parser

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


def main() -> None:
    flags = parser(__doc__, model="HuggingFaceTB/SmolLM3-3B")
    flags.add_argument("--tokens", type=int, default=16_000)
    flags.add_argument("--quantize", default="q4")
    arguments = flags.parse_args()
    facts = make_facts(random.Random(0))
    rows = [["kv", "found", "facts", "missed, by place"]]
    for kv in ("q8", "f16"):
        with kapitsa.load(
            arguments.model,
            "none",
            arguments.quantize,
            threads=arguments.threads,
            cache_mb=8192,
            kv=kv,
        ) as llm:
            text = bury(llm, facts, arguments.tokens)
            missed = [
                str(place)
                for place, (name, code) in enumerate(facts.items())
                if code not in answer(llm, text, name)
            ]
        rows.append([kv, str(len(facts) - len(missed)), str(len(facts)), " ".join(missed)])
    print(format_table(rows))


if __name__ == "__main__":
    main()
