"""Trains a tiny target and five drafters on a synthetic language, and measures their acceptance.

It fails unless each drafter gives at least 2 tokens a round, its chain is within 5% of its authors'
code's, and its tree beats its chain. The figures say nothing of real text.
"""

import os
import random
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

from harness import training
from harness.results import Table
from harness.setting import Setting
from harness.synthetic import Language
from kapitsa._engine.load import load_runtime
from kapitsa._engine.request import Options
from support import authors

_TEXTS, _PROMPTS, _PROMPT_LENGTH, _REPLY_LENGTH = 4096, 100, 8, 32
_REFERENCE = "Authors' chain"


def _reference_chain(drafter: authors.Reference, target: Any, texts: torch.Tensor) -> float:
    """A greedy chain is accepted for as long as its best guess after the true parent is right."""
    features = drafter.features(training.hidden_states(target, texts))
    last, depth = _PROMPT_LENGTH + _REPLY_LENGTH - 1, training.BLOCK - 1
    anchors, rounds = torch.full((len(texts),), _PROMPT_LENGTH), 0
    while (anchor := int(anchors.min())) < last:
        here = anchors == anchor
        guesses = drafter.guess(features[here, :anchor], texts[here, : anchor + depth])
        right = guesses.scores.argmax(-1) == texts[here, anchor + 1 : anchor + depth + 1]
        anchors[here] += 1 + right.cumprod(1).sum(1)
        rounds += int(here.sum())
    return len(texts) * (_REPLY_LENGTH - 1) / rounds


def _rates(
    target: Path, draft: Path | str, prompts: list[list[int]], options: Options
) -> dict[str, float]:
    """Tokens a round for each shape, with a budget that is new."""
    loaded, rates = load_runtime(target, draft, "none", threads=1), {}
    for rows, shape in product((8, 16), ("Chain", "Tree")):
        runtime = loaded.fresh(loaded.cache_bytes)
        own = {**options, "rows": rows, "chain": shape == "Chain"}
        own |= {"max_tokens": _REPLY_LENGTH, "ignore_eos": True}
        stats = [runtime.generate(p, own | {"seed": n}).stats for n, p in enumerate(prompts)]
        accepted, rounds = sum(s.accepted for s in stats), sum(s.rounds for s in stats)
        rates[f"{shape} of {rows}"] = 1 + accepted / rounds
    return rates


def _as_promised(rates: dict[str, float]) -> bool:
    chain = rates["Chain of 8"]
    trees_gain = all(rates[f"Tree of {rows}"] > rates[f"Chain of {rows}"] for rows in (8, 16))
    return trees_gain and chain >= 2 and abs(chain / rates.get(_REFERENCE, chain) - 1) <= 0.05


def measure(setting: Setting) -> Iterator[Table]:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    language, dice = Language(), random.Random(1)
    texts = torch.tensor(
        [language.text(training.LENGTH, dice) for _ in range(setting.size(_TEXTS, 8))]
    )
    prompts = [language.text(_PROMPT_LENGTH, dice) for _ in range(setting.size(_PROMPTS, 1))]
    model = training.train_target(texts, setting.size(700, 2))
    states = training.hidden_states(model, texts)
    replies = model.generate(torch.tensor(prompts), max_new_tokens=_REPLY_LENGTH + training.BLOCK)
    greedy: dict[str, dict[str, float]] = {}
    sampled: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KAPITSA_HOME"] = str(Path(folder, "home"))
        model.save_pretrained(target := Path(folder, "target"))
        for name in training.DRAFTERS:
            drafter = training.new_drafter(name, model)
            training.train_drafter(name, drafter, texts, states, setting.size(500, 2))
            draft = training.save_drafter(name, drafter, target)
            greedy[name] = {_REFERENCE: _reference_chain(drafter, model, replies)}
            greedy[name] |= _rates(target, draft, prompts, {})
            sampled[name] = _rates(target, draft, prompts, {"temperature": 1})
    for title, found in (("in greedy decoding", greedy), ("at temperature 1", sampled)):
        rows: list[list[Any]] = [[name, *rates.values()] for name, rates in found.items()]
        yield Table(title, f"Tokens a round {title}:", ["Drafter", *found[training.MTP]], rows)
    failed = [name for name in greedy if not all(map(_as_promised, (greedy[name], sampled[name])))]
    if failed and not setting.smoke:
        sys.exit(f"these drafters fall short: {', '.join(failed)}")
