"""Trains a tiny target and five drafters on a synthetic language, and measures their acceptance.

It fails unless each drafter gives at least 2 tokens a round, its chain is within 5% of its authors'
code's, and its tree beats its chain. The figures say nothing of real text. Needs `make oracles`.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from kapitsa._cli.table import format_table
from kapitsa._engine.request import Options
from parts import authors, training
from parts.acceptance import converted, fresh_model, temporary_folder, tokens_per_round
from parts.synthetic import Language

_TEXTS, _PROMPTS, _PROMPT_LENGTH, _REPLY_LENGTH = 4096, 100, 8, 32
_REFERENCE = "authors' chain"
_SHAPES: dict[str, Options] = {
    "chain 8": {"rows": 8, "chain": True},
    "tree 8": {"rows": 8},
    "chain 16": {"rows": 16, "chain": True},
    "tree 16": {"rows": 16},
}


def _greedy_texts(target: Any, prompts: list[list[int]]) -> torch.Tensor:
    texts = unread = torch.tensor(prompts)
    cache = transformers.DynamicCache(config=target.config)
    for _ in range(_REPLY_LENGTH + training.BLOCK):
        unread = target(unread, cache=cache, use_cache=True).logits[:, -1:].argmax(-1)
        texts = torch.cat([texts, unread], 1)
    return texts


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


def _measure(
    target: Path, draft: Path | str, prompts: list[list[int]], options: Options, quantize: str
) -> float:
    options = options | {"max_tokens": _REPLY_LENGTH, "ignore_eos": True}
    home = target.with_name("home")
    with fresh_model(target, home, draft=draft, quantize=quantize, threads=1) as runtime:
        replies = [runtime.generate(p, options | {"seed": n}) for n, p in enumerate(prompts)]
    return tokens_per_round(replies)


def _failures(name: str, rates: dict[str, float]) -> Iterator[str]:
    if min(rates.values()) < 2:
        yield f"{name} gives fewer than 2 tokens a round"
    if _REFERENCE in rates and abs(rates["chain 8"] / rates[_REFERENCE] - 1) > 0.05:
        yield f"{name}'s chain is not within 5% of its authors'"
    for rows in (8, 16):
        if rates[f"tree {rows}"] <= rates[f"chain {rows}"]:
            yield f"{name}'s tree of {rows} rows does not beat its chain"


def _print(title: str, results: dict[str, dict[str, float]]) -> None:
    table = [[title, *next(iter(results.values()))]]
    table += [[name, *(f"{x:.2f}" for x in rates.values())] for name, rates in results.items()]
    print(format_table(table), end="\n\n")


def _run(folder: Path, target_steps: int, drafter_steps: int) -> list[str]:
    language, dice = Language(), random.Random(1)
    texts = torch.tensor([language.text(training.LENGTH, dice) for _ in range(_TEXTS)])
    prompts = [language.text(_PROMPT_LENGTH, dice) for _ in range(_PROMPTS)]
    model, target = training.train_target(texts, target_steps), folder / "target"
    model.save_pretrained(target)
    states, replies = training.hidden_states(model, texts), _greedy_texts(model, prompts)

    greedy, sampled, rounded = {}, {}, {}
    for name in training.DRAFTERS:
        drafter = training.new_drafter(name, model)
        training.train_drafter(name, drafter, texts, states, drafter_steps)
        draft = training.save_drafter(name, drafter, target)
        greedy[name] = {_REFERENCE: _reference_chain(drafter, model, replies)}
        greedy[name] |= {k: _measure(target, draft, prompts, v, "none") for k, v in _SHAPES.items()}
        sampled[name] = {
            label: _measure(target, draft, prompts, shape | {"temperature": 1.0}, "none")
            for label, shape in _SHAPES.items()
        }
        rounded[name] = {"none": greedy[name]["tree 8"]}
        for precision in ("q8", "q4"):
            tree = _SHAPES["tree 8"]
            if isinstance(draft, Path):
                file = converted(draft, folder / "home", precision)
                rounded[name][precision] = _measure(target, file, prompts, tree, "none")
            else:  # the head has its target's precision
                rounded[name][precision] = _measure(target, draft, prompts, tree, precision)
    _print("greedy", greedy)
    _print("temperature 1", sampled)
    _print("greedy, tree 8", rounded)
    return [text for runs in (greedy, sampled) for run in runs.items() for text in _failures(*run)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the checkpoints here")
    parser.add_argument("--target-steps", type=int, default=700)
    parser.add_argument("--drafter-steps", type=int, default=500)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with temporary_folder() as folder:
        failures = _run(arguments.folder or folder, arguments.target_steps, arguments.drafter_steps)
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
