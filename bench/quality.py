"""What quantising costs: KL from the unquantised model, and bytes, beside llama.cpp's.

The text is each prompt with the unquantised model's greedy reply. The reference logits are
Kapitsa's unquantised ones, which the tests hold to those of transformers.
"""

from collections import defaultdict
from pathlib import Path

import kapitsa
from kapitsa._base.home import home
from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.check.differences import mean_kl
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import format_table
from parts import peer
from parts.flags import SMALL_MODEL, parser

_KINDS = {"q4": "Q4_0", "q8": "Q8_0"}
_REPLY_TOKENS = 128


def main() -> None:
    arguments = parser(__doc__, SMALL_MODEL, peer=True, prompts=True).parse_args()
    llama = peer.Peer(arguments.llama_cpp, arguments.threads)
    models = {
        kind: kapitsa.load(arguments.model, "context", kind, threads=arguments.threads)
        for kind in ("none", *_KINDS)
    }
    exact = models["none"]

    sums: dict[str, float] = defaultdict(float)
    tokens = 0
    for prompt in read_prompt_set(arguments.prompts):
        ids = exact.tokenize(as_prompt(exact._runtime, prompt.text))
        ids += exact.generate(ids, max_tokens=_REPLY_TOKENS, temperature=0).tokens
        reference = exact.logits(ids)
        tokens += len(ids)
        for ours, theirs in _KINDS.items():
            gguf = llama.gguf(arguments.model, theirs)
            sums[ours] += len(ids) * mean_kl(reference, models[ours].logits(ids))
            sums[theirs] += len(ids) * mean_kl(reference, llama.logits(gguf, ids))

    rows = [[f"{tokens} tokens", "mean KL", "llama.cpp's", "file bytes", "llama.cpp's", "ratio"]]
    for ours, theirs in _KINDS.items():
        files = (home() / "models").glob(f"{Path(arguments.model).name}-{ours}-*.kap")
        size = max(file.stat().st_size for file in files)
        peer_size = llama.gguf(arguments.model, theirs).stat().st_size
        kls = [f"{sums[kind] / tokens:.5f}" for kind in (ours, theirs)]
        sizes = [f"{size:,}", f"{peer_size:,}", f"{size / peer_size:.3f}"]
        rows.append([f"{ours} against {theirs}", *kls, *sizes])
    print(format_table(rows))


if __name__ == "__main__":
    main()
