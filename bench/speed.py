"""The speed table of docs/performance.md: Kapitsa beside llama.cpp, in one run.

The sides alternate, since the speed of a shared machine drifts. Nothing else should be running.
"""

import argparse
from pathlib import Path

from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.table import format_table
from parts import peer
from parts.flags import MODEL, SMALL_MODEL, parser
from parts.speed import budget, growth, passes, replies
from parts.speed.setting import Result, Setting

_PARTS = {
    "replies": replies.measure,
    "budget": budget.measure,
    "passes": passes.measure,
    "growth": growth.measure,
}


def main() -> None:
    flags = parser(__doc__, MODEL, peer=True, prompts=True)
    flags.add_argument("--small-model", default=SMALL_MODEL)
    flags.add_argument("--max-tokens", type=int, default=128)
    flags.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    flags.add_argument("--peer-modes", nargs="+", choices=replies.MODES, default=replies.MODES)
    flags.add_argument("--chart", type=Path, help="where to draw cost against rows, as SVG")
    flags.add_argument("--enable-thinking", action=argparse.BooleanOptionalAction)
    arguments = flags.parse_args()
    setting = Setting(
        llama=peer.Peer(arguments.llama_cpp, arguments.threads),
        model=arguments.model,
        small_model=arguments.small_model,
        prompts=read_prompt_set(arguments.prompts),
        max_tokens=arguments.max_tokens,
        peer_modes=arguments.peer_modes,
        chart=arguments.chart,
        template={"enable_thinking": arguments.enable_thinking},
    )
    results: list[Result] = []
    for name in arguments.parts:
        results += _PARTS[name](setting)
    print(format_table([["Measure", "Ratio", "Lowest", "Highest"], *(r.cells() for r in results)]))


if __name__ == "__main__":
    main()
