"""The cost of a pass through recurrent and expert layers, beside llama.cpp on the same GGUF file.

The weights are random, so this measures cost and says nothing of acceptance. Each pass gives logits
for all of its rows. Ours also commits a path, which its next pass applies within the timing.
A long prompt is timed too, against the faster of llama.cpp's two kinds of attention.
"""

import random
import statistics
import time
from pathlib import Path

from kapitsa import _core
from kapitsa._cli.table import format_table
from kapitsa._engine.load import load_runtime
from kapitsa._engine.runtime import Runtime
from parts import peer, random_models
from parts.flags import parser
from parts.memory import MB, in_new_process, resident_bytes

_CONTEXT = 128
_TURNS = 5  # how often the two sides alternate
_PASSES = 8  # of each size in a turn
_TREES = {
    1: [-1],
    8: [-1, 0, 1, 0, 2, 1, 4, 3],  # its path to row 6 has five rows
    32: [-1, *(max(0, row - 3) for row in range(1, 32))],
}


def _tree(dice: random.Random, rows: int) -> _core.Tree:
    return _core.Tree(dice.sample(range(random_models.VOCABULARY), rows), _TREES[rows])


def _after_context(runtime: Runtime, dice: random.Random, piece: int) -> _core.Scorer:
    scorer = _core.Scorer(runtime.model, runtime.backend)
    for _ in range(0, _CONTEXT, piece):
        scorer.read(dice.sample(range(random_models.VOCABULARY), piece), 0)
    return scorer


def our_ms(runtime: Runtime, rows: int) -> float:
    dice = random.Random(0)
    scorer = _after_context(runtime, dice, 64)
    times = []
    for _ in range(_PASSES + 1):
        tree = _tree(dice, rows)
        started = time.perf_counter()
        scorer.branch(tree)
        scorer.commit(max(0, rows - 2))
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times[1:])


def tree_memory(path: Path, threads: int) -> int:
    """What a 32-row tree adds to a process that has only ever run single rows, logits aside."""
    runtime = load_runtime(path, draft="none", threads=threads)
    dice = random.Random(0)
    scorer = _after_context(runtime, dice, 1)
    scorer.branch(_tree(dice, 1))
    before = resident_bytes()
    scorer.branch(_tree(dice, 32))
    scorer.commit(31)
    scorer.branch(_tree(dice, 1))
    return resident_bytes() - before - 31 * 4 * random_models.VOCABULARY


def prompt_speeds(runtime: Runtime, llama: peer.Peer, path: Path, tokens: int) -> list[float]:
    """Ours and theirs, in tokens a second. Ours is the mean of a run before each of theirs."""
    ids = random.Random(0).choices(range(random_models.VOCABULARY), k=tokens)
    ours, theirs = [], []
    with llama.followers(path, tokens, 1) as sides:
        for side in sides:
            reply = runtime.generate(ids, {"max_tokens": 1, "cache_prompt": False})
            ours.append(tokens / reply.stats.prefill_s)
            theirs.append(1000 * tokens / side.pass_ms(0, tokens, all_logits=False))
    return [statistics.mean(ours), max(theirs)]


def main() -> None:
    flags = parser(__doc__, peer=True)
    flags.add_argument("--prompt", type=int, default=8000, help="the long prompt's tokens")
    arguments = flags.parse_args()
    llama = peer.Peer(arguments.llama_cpp, arguments.threads)
    times = [["ms for a pass", "Kapitsa", "llama.cpp", "ratio", "lowest", "highest"]]
    memory = [["MB", "file", "extra for 32 rows", "two recurrent states"]]
    prompts = [[f"tok/s in a prompt of {arguments.prompt}", "Kapitsa", "llama.cpp", "ratio", "kv"]]
    for shape in (random_models.DENSE, random_models.MOE):
        path = llama.models / f"random-{shape.name}.gguf"
        if not path.exists():
            random_models.write(shape, path)
        runtime = load_runtime(path, draft="none", threads=arguments.threads)
        turns: dict[int, list[tuple[float, float]]] = {1: [], 8: []}
        for _ in range(_TURNS):
            for rows, pairs in turns.items():
                pairs.append((our_ms(runtime, rows), llama.pass_ms(path, rows, _CONTEXT, _PASSES)))
        for rows, pairs in turns.items():
            medians = [statistics.median(side) for side in zip(*pairs, strict=True)]
            ratios = [ours / theirs for ours, theirs in pairs]
            spread = [statistics.median(ratios), min(ratios), max(ratios)]
            label = f"{shape.name}, {rows} row{'s' * (rows > 1)}"
            times.append([label, *(f"{x:.1f}" for x in medians), *(f"{x:.2f}" for x in spread)])
        own, other = prompt_speeds(runtime, llama, path, arguments.prompt)
        prompts.append(
            [shape.name, f"{own:.0f}", f"{other:.0f}", f"{own / other:.2f}", runtime.builder.kv]
        )
        extra = in_new_process(tree_memory, path, arguments.threads)
        sizes = (path.stat().st_size, extra, 2 * shape.recurrent_state_bytes)
        memory.append([shape.name, *(f"{size / MB:.0f}" for size in sizes)])
    print(*map(format_table, (times, prompts, memory)), sep="\n\n")


if __name__ == "__main__":
    main()
