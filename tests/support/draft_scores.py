"""Comparing the probabilities in a reply's trees with those of a drafter's authors."""

import math

import torch

from support.authors import NEVER, BlockReference, MtpReference, module_names
from support.checkpoints import IDS
from support.drafters import Scripted
from support.llms import load, path_lengths, path_to, set_clock
from support.reference import TOLERANCE
from support.trained import WINDOW

GREEDY = {"ignore_eos": True, "trace": True}
LONG = [(token + 7 * turn) % 256 for turn in range(7) for token in IDS]


class _HalfKeys(torch.overrides.TorchFunctionMode):
    """Rounds keys and values as our caches do."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            query, key, value, *rest = arguments
            arguments = (query, key.half().float(), value.half().float(), *rest)
        return function(*arguments, **(options or {}))


def block_reference(settings, tensors, target, from_anchor=False):
    """Loading is strict, so this also holds our names and shapes to the authors'."""
    reference = BlockReference(settings, target, from_anchor)
    reference.model.load_state_dict(module_names(tensors))
    reference.model.eval()
    return reference


def mtp_reference(tensors, target):
    reference = MtpReference(target)
    for name, tensor in reference.tensors().items():
        tensor.copy_(tensors[name] if name in tensors else _stacked(tensors, name, len(tensor)))
    return reference


def _stacked(tensors, name, experts):
    """transformers saves each expert on its own, and holds them stacked."""
    at, _, kind = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    each = ([tensors[f"{at}.{n}.{part}.weight"] for part in parts] for n in range(experts))
    return torch.stack([torch.cat(matrices) for matrices in each])


@torch.no_grad()
def rounds_with_guesses(reference, target, prompt, reply):
    """Each round with drafts, and the reference's guesses along the path to each of its rows."""
    text, anchor = [*prompt, *reply.tokens], len(prompt)
    with _HalfKeys():
        states = target.model(torch.tensor([text]), output_hidden_states=True).hidden_states
    by_stream = (each.reshape(1, len(text), -1, states[-1].shape[-1]) for each in states)
    features = reference.features([streams.mean(2) for streams in by_stream])  # Qwen4 has several
    for item in reply.rounds:
        tree = item.tree
        if len(tree) > 1:
            depth = getattr(reference, "slots", max(tree.depths))
            paths = [[tree.tokens[at] for at in path_to(tree, row)] for row in range(len(tree))]
            texts = torch.tensor([text[:anchor] + (path + [0] * depth)[:depth] for path in paths])
            with _HalfKeys():
                guesses = reference.guess(features[:, :anchor].expand(len(tree), -1, -1), texts)
            yield item, guesses
        anchor += len(item.path)


def drafted(target, draft):
    """The trees of a short reply and their probabilities, from an engine that knows nothing."""
    reply = set_clock(load(target, draft)).generate(LONG[:30], rows=8, max_tokens=6, **GREEDY)
    assert reply.stats.drafted > 0
    return [(item.tree.tokens, item.draft_probs) for item in reply.rounds]


def tolerance_of(guesses):
    """For a log probability, which is a difference of two scores.

    The target's cache and the drafter's may each move a score by TOLERANCE of the scores' size.
    """
    scores = guesses.scores[guesses.scores > NEVER]
    return 4 * TOLERANCE * float(max(scores.std(), guesses.logits.std()))


def assert_scores_match(reference, target, prompt, reply, children=0):
    """Checks each row that only the trained drafter offered. Returns their depths.

    A read-out that rescores its best `children` tokens jumps where two of them change places.
    A round with such a near-tie may differ, but few rounds may.
    """
    depths, rounds, tipped = [], 0, 0
    for item, guesses in rounds_with_guesses(reference, target, prompt, reply):
        tree, tolerance, errors = item.tree, tolerance_of(guesses), [0.0]
        log_probs = guesses.scores.log_softmax(-1)
        for row in range(1, len(tree)):
            if "Scripted" in item.proposers[row]:
                continue
            depth, token = tree.depths[row], tree.tokens[row]
            theirs = log_probs[row, depth - 1]
            errors.append(abs(math.log(item.draft_probs[row]) - float(theirs[token])))
            if tree.parents.count(tree.parents[row]) == 1:  # an only child is the best one
                errors.append(float(theirs.max() - theirs[token]))
            depths.append(depth)
        gaps = -guesses.logits[0].topk(children + 1).values.diff()
        rounds += 1
        if max(errors) >= tolerance and (gaps < tolerance).any():
            tipped += 1
        else:
            assert max(errors) < tolerance, f"in round {rounds} with drafts"
    assert tipped <= rounds // 8, f"near-ties in {tipped} of {rounds} rounds with drafts"
    return depths


def assert_drafts_as_reference(folder, draft, reference, target, children=0):
    """In trees accepted deep and off the first branch, after a long prompt, and in a batch."""
    scripted = Scripted()
    llm = load(folder, [draft, scripted])
    prompt, options = IDS[:7], GREEDY | {"max_tokens": 2 * WINDOW + 8}
    plain = llm.generate(prompt, speculate=False, **options)

    scripted.follow([*prompt, *plain.tokens], right=3, decoys=1)
    reply = llm.generate(prompt, rows=28, **options)
    assert reply.tokens == plain.tokens
    off_branch = [item.path for item in reply.rounds if item.path != [*range(len(item.path))]]
    assert sum(len(path) > 2 for path in off_branch) > 3, path_lengths(reply)
    depths = assert_scores_match(reference, target, prompt, reply, children)
    assert len(depths) > 8 * len(reply.rounds)

    scripted.follow([])
    reply = llm.generate(LONG, rows=8, chain=True, **options | {"max_tokens": 9})
    depths = assert_scores_match(reference, target, LONG, reply, children)
    assert max(depths) == getattr(reference, "slots", 7)

    prompts = [IDS[:9], IDS[3:6]]  # which share the drafter's passes
    replies = llm.generate_batch(prompts, rows=8, **options | {"max_tokens": 5})
    for prompt, reply in zip(prompts, replies, strict=True):
        assert assert_scores_match(reference, target, prompt, reply, children)
