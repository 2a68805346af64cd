"""Whole replies: Kapitsa's modes, and each peer's, on the same token ids."""

from dataclasses import replace
from pydoc_data.topics import topics

from kapitsa._cli.bench.comparison import WARM_UP_PROMPTS, warmed_up
from kapitsa._cli.bench.prompt_set import BenchPrompt
from kapitsa._cli.prompts import as_prompt
from kapitsa._engine.request import Options
from kapitsa._engine.runtime import Runtime
from parts.speed import peers
from parts.speed.setting import GREEDY, Result, Setting, Sides, mean_speed, ratio

EXTRAS = ("context", "sampled")

_SAMPLED: Options = {"temperature": 0.7, "seed": 1}
_PLAIN: Options = {"speculate": False}


def _prompts(setting: Setting, runtime: Runtime) -> list[BenchPrompt]:
    if setting.context == 0:
        return setting.prompts
    manual = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    start = runtime.detokenize(runtime.tokenize(manual, {})[1 : setting.context])
    return [replace(prompt, text=f"{start}\n\n{prompt.text}") for prompt in setting.prompts]


def _our_sides(setting: Setting, default: Runtime) -> Sides:
    sides = Sides(setting.max_tokens, setting.template)
    kept = default.cache_bytes if setting.context > 0 else 0  # so the document is read only once

    def add(name: str, runtime: Runtime, options: Options) -> None:
        if options.get("speculate", True):
            sides.add(name, warmed_up(runtime, options | setting.template, kept), options)
        else:
            sides.add(name, runtime.fresh(kept), options)

    add("plain", default, GREEDY | _PLAIN)
    add("default", default, GREEDY)
    if setting.kind is not None:
        sides.add("plain, q4", setting.load().fresh(kept), GREEDY, same_text=False)
    if "context" in setting.extras:
        add("context alone", setting.load_compared("context"), GREEDY)
    if "sampled" in setting.extras:
        add("plain, sampled", default, _SAMPLED | _PLAIN)
        add("default, sampled", default, _SAMPLED)
    return sides


def measure(setting: Setting) -> list[Result]:
    default = setting.load_compared("auto")
    sides = _our_sides(setting, default)
    with peers.started(setting) as others:
        for side in others.values():
            side(default.tokenize(as_prompt(default, WARM_UP_PROMPTS[0]), {}), 16)
        sides.sides |= others
        speeds = sides.run(default, _prompts(setting, default))

    pairs = [
        ("default", "plain"),
        ("default, sampled", "plain, sampled"),
        ("context alone", "plain"),
        ("default", "context alone"),
        ("plain", "plain, q4"),
    ]
    best_modes: set[tuple[str, str]] = set()  # of each engine, on each kind of file
    for name in sorted(others, key=lambda name: -mean_speed(speeds[name])):
        engine, kind = name.split(":")[0], name.split(", ")[1]
        if (engine, kind) not in best_modes:
            best_modes.add((engine, kind))
            pairs += [("default", name), ("plain", f"{engine}:plain, {kind}")]
    results = [
        ratio(f"{top} over {bottom}", speeds, top, bottom)
        for top, bottom in pairs
        if top in speeds and bottom in speeds
    ]
    if others and setting.context == 0 and (reading := sides.prompt_speeds):
        best = max(others, key=reading.__getitem__)
        for name in ("plain", "default"):
            results.append(Result(f"prompts: {name} over {best}", reading[name] / reading[best]))
    return results
