"""The speed table of docs/performance.md: Kapitsa beside other engines, in one run.

The sides alternate, since the speed of a shared machine drifts. Nothing else should be running.
"""

import argparse
from pathlib import Path

from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.table import format_table
from parts import peer
from parts.flags import MODEL, SMALL_MODEL, parser
from parts.speed import budget, growth, passes, peers, replies, rows
from parts.speed.setting import Result, Setting

_PARTS = {
    "replies": replies.measure,
    "budget": budget.measure,
    "passes": passes.measure,
    "rows": rows.measure,
    "growth": growth.measure,
}


def main() -> None:
    flags = parser(__doc__, MODEL, peer=True, prompts=True)
    flags.add_argument("--small-model", default=SMALL_MODEL)
    flags.add_argument("--max-tokens", type=int, default=128)
    flags.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    flags.add_argument("--ik-server", type=Path, help="a finished llama-server of ik_llama.cpp")
    flags.add_argument("--openvino", type=Path, help="a Python that has openvino-genai")
    flags.add_argument("--peer-modes", nargs="*", choices=peers.MODES, help="default: all at hand")
    flags.add_argument(
        "--peer-kinds", nargs="+", default=[peer.FASTEST, "Q4_K_M"], help="their files"
    )
    flags.add_argument("--extras", nargs="*", choices=replies.EXTRAS, default=replies.EXTRAS)
    flags.add_argument("--kind", help="of a GGUF file for all sides to read, such as Q4_K_M")
    flags.add_argument("--context", type=int, default=0, help="tokens to put before each prompt")
    flags.add_argument("--chart", type=Path, help="where to draw cost against rows, as SVG")
    flags.add_argument("--enable-thinking", action=argparse.BooleanOptionalAction)
    arguments = flags.parse_args()
    at_hand = {"llama.cpp": True, "ik": arguments.ik_server, "openvino": arguments.openvino}
    if arguments.peer_modes is None:
        arguments.peer_modes = [mode for mode in peers.MODES if at_hand[mode.split(":")[0]]]
    setting = Setting(
        llama=peer.Peer(arguments.llama_cpp, arguments.threads),
        ik_server=arguments.ik_server,
        openvino=arguments.openvino,
        model=arguments.model,
        kind=arguments.kind,
        context=arguments.context,
        extras=arguments.extras,
        small_model=arguments.small_model,
        prompts=read_prompt_set(arguments.prompts),
        max_tokens=arguments.max_tokens,
        peer_modes=arguments.peer_modes,
        peer_kinds=[arguments.kind] if arguments.kind else arguments.peer_kinds,
        chart=arguments.chart,
        template={"enable_thinking": arguments.enable_thinking},
    )
    results: list[Result] = []
    for name in arguments.parts:
        results += _PARTS[name](setting)
    print(format_table([["Measure", "Ratio", "Lowest", "Highest"], *(r.cells() for r in results)]))


if __name__ == "__main__":
    main()
