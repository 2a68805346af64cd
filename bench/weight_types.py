"""Plain decoding from GGUF files of other types, beside llama.cpp, and their size in memory.

The sides take turns, and llama.cpp has flash attention on or off, whichever is faster.
"""

import statistics
import subprocess
from pathlib import Path

from kapitsa._cli.table import format_table
from kapitsa._engine.load import load_runtime
from parts import peer
from parts.flags import MODEL, parser
from parts.speed.passes import token_ms

_CONTEXT, _TOKENS, _TURNS = 100, 16, 7
# On top of Q4_K_M: the types that the "dynamic" files of its size are reported to mix in.
_MIXTURE = (
    r"blk\.[0-3]\.ffn_up=q3_k",
    r"blk\.[4-7]\.ffn_up=iq3_s",
    "ffn_gate=iq4_xs",
    "attn_q=iq4_nl",
    "attn_k=q5_k",
    "attn_output=q5_k",
)


def _mixture(llama: peer.Peer, model: str) -> Path:
    source = llama.gguf(model, "bf16")
    path = source.with_name(source.name.replace("bf16", "mixture"))
    if not path.exists():
        choices = [word for choice in _MIXTURE for word in ("--tensor-type", choice)]
        program, partial = llama.tree / "build/bin/llama-quantize", path.with_suffix(".partial")
        subprocess.run(
            [program, *choices, source, partial, "Q4_K_M"], check=True, capture_output=True
        )
        partial.replace(path)
    return path


def _measure(llama: peer.Peer, path: Path) -> list[float]:
    runtime = load_runtime(path, "none", "auto", "cpu", llama.threads)
    with llama.followers(path, 1024, _CONTEXT) as sides:
        turns = [
            [token_ms(runtime, _CONTEXT), *(side.pass_ms(_CONTEXT, 1, _TOKENS) for side in sides)]
            for _ in range(_TURNS)
        ]
    ours, *theirs = map(statistics.median, zip(*turns, strict=True))
    return [ours, min(theirs), min(theirs) / ours, runtime.model.weight_bytes / path.stat().st_size]


def main() -> None:
    flags = parser(__doc__, MODEL, peer=True)
    flags.add_argument("--kinds", nargs="+", default=["IQ4_XS", "mixture"], help="llama-quantize's")
    arguments = flags.parse_args()
    llama, model = peer.Peer(arguments.llama_cpp, arguments.threads), arguments.model
    rows = [["File", "ms a token", "llama.cpp's", "Speed-up", "Memory over file size"]]
    for kind in arguments.kinds:
        path = _mixture(llama, model) if kind == "mixture" else llama.gguf(model, kind)
        rows.append([kind, *(f"{figure:.2f}" for figure in _measure(llama, path))])
    print(format_table(rows))


if __name__ == "__main__":
    main()
