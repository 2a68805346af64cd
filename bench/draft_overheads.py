"""What drafting costs where it cannot pay, and what a prediction is worth.

Each measure has a new engine, and its two sides take turns. Nothing else should be running.
"""

import statistics
from collections.abc import Callable, Sequence

from kapitsa import Reply
from kapitsa._cli.bench.comparison import warmed_up
from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.prompts import as_prompt
from kapitsa._engine.load import load_runtime
from kapitsa._engine.request import Options
from kapitsa._engine.runtime import Runtime
from parts.flags import parser

_PLAIN: Options = {"speculate": False}
_CHINESE = ("请用中文解释为什么一年有四季。", "请用中文写一段话，介绍怎样泡一壶好茶。")  # noqa: RUF001
_ENGLISH = ("Why does ice float on water?", "Describe how to mend a flat bicycle tyre.")
_UNRELATED = "The committee will meet again in March to review the harbour's dredging contract. "


def take_turns(
    runtime: Runtime, texts: Sequence[str], common: Options, sides: Sequence[Options]
) -> list[list[Reply]]:
    engines = [warmed_up(runtime, common | {"speculate": side.get("speculate")}) for side in sides]
    replies: list[list[Reply]] = [[] for _ in sides]
    for turn, text in enumerate(texts):
        for at in sorted(range(len(sides)), reverse=turn % 2 == 1):
            replies[at].append(engines[at].generate(as_prompt(runtime, text), common | sides[at]))
    return replies


def speed(replies: Sequence[Reply]) -> float:
    return sum(len(r.tokens) - 1 for r in replies) / sum(r.stats.decode_s for r in replies)


def over_plain(runtime: Runtime, texts: Sequence[str], options: Options) -> str:
    plain, default = take_turns(runtime, texts, options, [_PLAIN, {}])
    return f"{speed(default) / speed(plain):.3f}x the speed of plain decoding"


def first_token(runtime: Runtime, options: Options, length: int) -> str:
    text = "\n\n".join(prompt.text for prompt in read_prompt_set(None))
    text = runtime.detokenize(runtime.tokenize(text * 4, {})[1:length])
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for speculate in (False, True, True, False):
        once = options | {"max_tokens": 1, "speculate": speculate}
        stats = runtime.fresh().generate(as_prompt(runtime, text), once).stats
        seconds[speculate].append(stats.ttft_s)
    ratio = statistics.mean(seconds[True]) / statistics.mean(seconds[False])
    return f"{ratio:.3f}x the time of plain decoding, after {stats.prompt_tokens} tokens"


def useless_prediction(runtime: Runtime, options: Options) -> str:
    without, wrong = take_turns(
        runtime, _ENGLISH * 2, options, [{}, {"prediction": _UNRELATED * 8}]
    )
    return f"{speed(wrong) / speed(without):.3f}x the speed without it"


def edited_prediction(runtime: Runtime, options: Options) -> str:
    prompt = as_prompt(runtime, _ENGLISH[1])
    first = runtime.fresh().generate(prompt, options)
    words, edits = first.text.split(" "), max(1, round(len(first.tokens) / 50))
    for number in range(1, edits + 1):
        words[number * len(words) // (edits + 1)] = "zebra"
    reply = warmed_up(runtime, options).generate(prompt, options | {"prediction": " ".join(words)})
    per_round = (len(reply.tokens) - 1) / reply.stats.rounds
    return f"{per_round:.2f} tokens a round, with {edits} words wrong in {len(reply.tokens)} tokens"


def main() -> None:
    flags = parser(__doc__, "HuggingFaceTB/SmolLM3-3B")
    flags.add_argument("--experts-model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    flags.add_argument("--max-tokens", type=int, default=100)
    flags.add_argument("--prompt-tokens", type=int, default=2000)
    names = ["first-token", "chinese", "experts", "useless-prediction", "edited-prediction"]
    flags.add_argument("--parts", nargs="+", choices=names, default=names)
    arguments = flags.parse_args()
    options: Options = {
        "temperature": 0,
        "enable_thinking": False,
        "max_tokens": arguments.max_tokens,
    }
    measures: dict[str, Callable[[Runtime], str]] = {
        "first-token": lambda runtime: first_token(runtime, options, arguments.prompt_tokens),
        "chinese": lambda runtime: over_plain(runtime, _CHINESE, options),
        "experts": lambda runtime: over_plain(runtime, _CHINESE + _ENGLISH, options),
        "useless-prediction": lambda runtime: useless_prediction(runtime, options),
        "edited-prediction": lambda runtime: edited_prediction(runtime, options),
    }
    for name in arguments.parts:
        model = arguments.experts_model if name == "experts" else arguments.model
        runtime = load_runtime(model, "auto", "q4", "cpu", arguments.threads)
        print(
            f"{name}, with {' and '.join(runtime.drafters)}: {measures[name](runtime)}", flush=True
        )
        runtime.close()


if __name__ == "__main__":
    main()
