"""KFlash around someone else's forward pass: Tree, kf_accept and KfBudget with transformers.

    python examples/drive_transformers.py MODEL PROMPT

It needs torch and transformers, and a model whose layers are all full attention. Their kernels
round differently for different numbers of rows, so a near-tie may fall otherwise than in plain
decoding. Kapitsa's own kernels do not.
"""

import argparse
import time
from typing import Any

import torch
import transformers

import kapitsa


def draft(tokens: list[int], branches: int = 3, depth: int = 6) -> tuple[kapitsa.Tree, list[float]]:
    """A branch for each of the last few places where the anchor stood before."""
    rows, parents, probs = [tokens[-1]], [-1], [1.0]
    row_of: dict[tuple[int, int], int] = {}
    places = [at for at, token in enumerate(tokens[:-1]) if token == tokens[-1]]
    for rank, at in enumerate(reversed(places[-branches:])):
        parent = 0
        for token in tokens[at + 1 : at + 1 + depth]:
            if (parent, token) not in row_of:  # equal children merge
                row_of[parent, token] = len(rows)
                rows.append(token)
                parents.append(parent)
                probs.append(0.7 / (rank + 1))
            parent = row_of[parent, token]
    return kapitsa.Tree(rows, parents), probs


def verify(model: Any, cache: Any, tree: kapitsa.Tree) -> list[int]:
    """The model's choice after each row, from one pass."""
    history = cache.get_seq_length()
    sees = torch.tensor(
        [[1] * history + [mask >> row & 1 for row in range(len(tree))] for mask in tree.masks]
    )
    logits = model(
        input_ids=torch.tensor([tree.tokens]),
        position_ids=history + torch.tensor([tree.depths]),
        attention_mask=torch.where(sees.bool(), 0.0, -torch.inf).to(model.dtype)[None, None],
        cache=cache,
    ).logits
    choices: list[int] = logits[0].argmax(-1).tolist()
    return choices


def compact(cache: Any, history: int, path: list[int]) -> None:
    """Keeps the keys and values of the history and of the accepted rows."""
    kept = [*range(history), *(history + row for row in path)]
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]


def generate(model: Any, prompt: list[int], count: int) -> tuple[list[int], int]:
    """`count` greedy tokens, and the number of rounds that they took."""
    budget = kapitsa.KfBudget()
    cache = transformers.DynamicCache(config=model.config)
    first = model(input_ids=torch.tensor([prompt]), cache=cache)
    tokens = [*prompt, int(first.logits[0, -1].argmax())]
    rounds = 0
    while len(tokens) < len(prompt) + count:
        started = time.perf_counter()
        history = len(tokens) - 1
        tree, probs = budget.prune(*draft(tokens), context=history)
        path, anchor = kapitsa.kf_accept(tree, verify(model, cache, tree))
        compact(cache, history, path)
        tokens += [*(tree.tokens[row] for row in path[1:]), anchor]
        budget.observe(tree, probs, path, time.perf_counter() - started, context=history)
        rounds += 1
    return tokens[len(prompt) :][:count], rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompt")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    with torch.inference_mode():
        tokens, rounds = generate(model, tokenizer.encode(arguments.prompt), 48)
    print(tokenizer.decode(tokens))
    print(f"[{len(tokens)} tokens in {rounds} rounds]")


if __name__ == "__main__":
    main()
