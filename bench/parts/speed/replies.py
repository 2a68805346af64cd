"""Whole replies: Kapitsa's modes, and each of llama.cpp's, on the same token ids."""

from contextlib import ExitStack
from functools import partial

from kapitsa._cli.bench.comparison import WARM_UP_PROMPTS, warmed_up
from kapitsa._cli.prompts import as_prompt
from kapitsa._engine.options import Options
from parts import peer
from parts.speed.setting import GREEDY, Result, Setting, Sides, fastest, ratio

MODES = ("plain", "ngram-simple", "draft-simple")

_SAMPLED: Options = {"temperature": 0.7, "seed": 1}
_USUAL_CONTEXT = 300


def _faster_attention(setting: Setting) -> str:
    gguf = setting.llama.gguf(setting.model, "Q4_0")
    with setting.llama.followers(gguf, 512, _USUAL_CONTEXT) as sides:
        return peer.FLASH_ATTENTION[peer.faster_follower(sides, _USUAL_CONTEXT)]


def _peer_options(setting: Setting, mode: str) -> list[str]:
    if mode == "plain":
        return []
    drafter = ["-md", str(setting.llama.gguf(setting.small_model, "Q8_0"))]
    return ["--spec-type", mode, *(drafter if mode == "draft-simple" else [])]


def measure(setting: Setting) -> list[Result]:
    default = setting.load("auto")
    # Plain decoding learns nothing, so its two sides may share what they have read.
    plain = setting.load("none")
    sides = Sides(setting.max_tokens, setting.template)
    sides.add("plain", plain, GREEDY | {"speculate": False})
    sides.add("default", warmed_up(default, GREEDY), GREEDY)
    sides.add("context alone", warmed_up(setting.load("context"), GREEDY), GREEDY)
    sides.add("plain, sampled", plain, _SAMPLED | {"speculate": False})
    sides.add("default, sampled", warmed_up(default, _SAMPLED), _SAMPLED)

    attention, gguf = _faster_attention(setting), setting.llama.gguf(setting.model, "Q4_0")
    peers = {mode: f"llama.cpp -fa {attention}, {mode}" for mode in setting.peer_modes}
    with ExitStack() as servers:
        for mode, name in peers.items():
            options = ["-fa", attention, *_peer_options(setting, mode)]
            server = servers.enter_context(setting.llama.serve(gguf, *options))
            server.decode(default.tokenize(as_prompt(default, WARM_UP_PROMPTS[0]), {}), 16)
            sides.sides[name] = partial(server.decode, max_tokens=setting.max_tokens)
        speeds = sides.run(default, setting.prompts)

    best = fastest(speeds, peers.values())
    results = [
        ratio(f"Default over {best}, its best mode", speeds, "default", best),
        ratio("Default over plain, greedy", speeds, "default", "plain"),
        ratio("Default over plain, at 0.7", speeds, "default, sampled", "plain, sampled"),
        ratio("Context drafter alone over plain", speeds, "context alone", "plain"),
    ]
    if "edit" in speeds["plain"]:
        on_edits = speeds["default"]["edit"] / speeds["plain"]["edit"]
        results.append(Result("Default over plain, on edits", on_edits))
    if "plain" in peers:
        results.append(ratio("Plain over llama.cpp's plain", speeds, "plain", peers["plain"]))
    return results
