"""Check that speculation changes nothing on this machine, and what quantising costs a model."""

import argparse
import random
from collections.abc import Iterator

import numpy as np

from kapitsa import KapitsaError, _core
from kapitsa._base.terminal import say
from kapitsa._cli import flags
from kapitsa._cli.check import quality
from kapitsa._cli.check.differences import Finding, Logits, compare_logits, compare_tokens
from kapitsa._cli.prompts import argument_text, as_prompt
from kapitsa._engine.device import metal_faults
from kapitsa._engine.load import load_runtime
from kapitsa._engine.request import Options
from kapitsa._engine.runtime import Runtime

_PROMPT = "List the days of the week, and give each one a short sentence about the weather."
_TREE_SIZES = (2, 5, 8, 16, 33, _core.MOST_TREE_ROWS)
_PINNED_ROWS = (4, 16)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="default: a built-in one")
    parser.add_argument("--max-tokens", type=int, default=48, metavar="N", help="default: 48")
    parser.add_argument(
        "--file",
        metavar="FILE",
        help="text to measure --quantize on, of which up to 24,000 characters are used; - is stdin",
    )


def main(arguments: argparse.Namespace) -> int:
    text = quality.own_text(arguments)
    runtime = flags.load(arguments)
    if arguments.prompt is not None and not arguments.prompt.strip():
        raise KapitsaError("the prompt is empty")
    prompt = runtime.tokenize(as_prompt(runtime, argument_text(arguments.prompt or _PROMPT)), {})
    faults = 0
    for label, finding in _findings(runtime, prompt, arguments):
        say(f"{finding.verdict:<9} {label}: {finding.detail}")
        faults += finding.verdict == "FAULT"
    if faults:
        raise KapitsaError(f"{faults} of the checks found a fault")
    verdict = "speculation changes nothing here"
    if arguments.quantize in quality.MEASURED:
        finding, advice = quality.measure(runtime, arguments, text)
        say(f"{finding.verdict:<9} {arguments.quantize} against the original: {finding.detail}")
        verdict += f", and {advice}"
    say(f"Verdict: {verdict}.")
    return 0


def _findings(
    runtime: Runtime, prompt: list[int], arguments: argparse.Namespace
) -> Iterator[tuple[str, Finding]]:
    model, backend = runtime.model, runtime.backend
    on_metal = backend.name.startswith("metal")
    if on_metal or (arguments.device == "auto" and _core.metal_present()):
        yield "Metal's kernels against the CPU's", _kernels()

    greedy: Options = {
        "max_tokens": arguments.max_tokens,
        "temperature": 0,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "ignore_eos": True,
    }
    cold = runtime.fresh()
    reply = cold.generate(prompt, greedy | {"speculate": False}).tokens
    plain = _in_chains(_core.Scorer(model, backend, len(prompt)), prompt, reply, one_by_one=True)
    yield "plain decoding", compare_tokens(plain.argmax(-1).tolist(), reply, plain)

    for rows in (None, *_PINNED_ROWS) if runtime.drafters else ():
        other = cold.generate(prompt, greedy | {"rows": rows})
        size = "the budget's trees" if rows is None else f"trees of {rows} rows"
        label = f"speculation, {size}, {other.stats.accepted} drafts accepted"
        yield label, compare_tokens(reply, other.tokens, plain)

    if runtime.cache_bytes:
        runtime.generate(prompt, greedy | {"max_tokens": 1})
        other = runtime.generate(prompt, greedy)
        label = f"the prefix cache, {other.stats.cached_tokens} tokens reused"
        yield label, compare_tokens(reply, other.tokens, plain)

    trees = _in_trees(_core.Scorer(model, backend, len(prompt)), prompt, reply, model.vocabulary)
    yield f"random trees of 2 to {_TREE_SIZES[-1]} rows", compare_logits(plain, trees, exact=True)
    chains = _in_chains(_core.Scorer(model, backend, len(prompt)), prompt, reply)
    yield "the reply read as a prompt", compare_logits(plain, chains, exact=True)

    if on_metal:
        # Each kind of backend has its own layout for weights, so the CPU loads them again.
        cpu = load_runtime(
            arguments.model,
            "none",
            arguments.quantize,
            "cpu",
            arguments.threads,
            adapter=arguments.adapter,
            kv=runtime.builder.kv,
        )
        logits = _in_chains(_core.Scorer(cpu.model, cpu.backend, len(prompt)), prompt, reply)
        yield f"{cpu.backend.name} against {backend.name}", compare_logits(plain, logits, False)
        return

    _, own_isa, own_threads = backend.name.split("-")
    threads = int(own_threads.removesuffix("t"))
    others = [(threads + 1, own_isa)] + [
        (threads, isa) for isa in _core.cpu_isas() if isa != own_isa
    ]
    for count, isa in others:
        peer = _core.cpu_backend(count, isa)
        logits = _in_chains(_core.Scorer(model, peer, len(prompt)), prompt, reply)
        yield f"{peer.name} against {backend.name}", compare_logits(plain, logits, isa == own_isa)


def _kernels() -> Finding:
    try:
        fault = metal_faults()
    except KapitsaError as error:
        fault = str(error)
    return Finding("close", "all within rounding") if fault is None else Finding("FAULT", fault)


def _read(scorer: _core.Scorer, tokens: list[int]) -> None:
    while piece := tokens[: scorer.chunk_size()]:
        scorer.read(piece, 0)
        tokens = tokens[len(piece) :]


def _in_chains(
    scorer: _core.Scorer, prompt: list[int], reply: list[int], one_by_one: bool = False
) -> Logits:
    """The logits for each token of the reply."""
    _read(scorer, prompt[:-1])
    unread, rows = prompt[-1:] + reply[:-1], []
    while piece := unread[: 1 if one_by_one else scorer.chunk_size()]:
        rows.append(scorer.read(piece, len(piece)))
        unread = unread[len(piece) :]
    return np.concatenate(rows)


def _in_trees(scorer: _core.Scorer, prompt: list[int], reply: list[int], vocabulary: int) -> Logits:
    """The same, with the reply hidden among wrong branches and committed path by path."""
    _read(scorer, prompt[:-1])
    dice = random.Random(0)
    unread = prompt[-1:] + reply[:-1]
    rows: list[Logits] = []
    while unread:
        size = _TREE_SIZES[len(rows) % len(_TREE_SIZES)]
        path = [0, *sorted(dice.sample(range(1, size), min(size // 2, 8, len(unread) - 1)))]
        tokens = [dice.randrange(vocabulary) for _ in range(size)]
        parents = [-1] + [dice.randrange(row) for row in range(1, size)]
        for row, parent, token in zip(path, [-1, *path], unread, strict=False):
            tokens[row], parents[row] = token, parent
        rows.append(scorer.branch(_core.Tree(tokens, parents))[path])
        scorer.commit(path[-1])
        unread = unread[len(path) :]
    return np.concatenate(rows)
