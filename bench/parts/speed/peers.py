"""The other engines, each in the modes that are its best for some kind of text."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

from parts import peer
from parts.speed.setting import Setting, Side

_DRAFT = "draft:n_max=3,p_min=0.5"
_SUFFIX = "suffix:n_max=7"
# For each engine and mode, the values of --spec-type.
_SERVERS = {
    "llama.cpp": {"plain": [], "ngram": ["ngram-simple"], "draft": ["ngram-simple,draft-simple"]},
    "ik": {"plain": [], "suffix": [_SUFFIX], "draft": [_DRAFT], "both": [_SUFFIX, _DRAFT]},
}
MODES = (
    *(f"{engine}:{mode}" for engine, modes in _SERVERS.items() for mode in modes),
    *(f"openvino:{mode}" for mode in ("plain", "lookup", "draft")),
)
_SHALLOW, _DEEP = 300, 1000  # tokens of context, at which flash attention is tried on and off


@cache
def _faster_attention(llama: peer.Peer, gguf: Path, depth: int) -> str:
    with llama.followers(gguf, depth + 200, depth) as sides:
        return peer.FLASH_ATTENTION[peer.faster_follower(sides, depth)]


@contextmanager
def _server(setting: Setting, engine: str, mode: str) -> Iterator[Side]:
    kinds = _SERVERS[engine][mode]
    options = ["-c", str(setting.context + 2048)]
    options += [word for kind in kinds for word in ("--spec-type", kind)]
    if any("draft" in kind for kind in kinds):
        options += ["-md", str(setting.llama.gguf(setting.small_model, "Q8_0"))]
    if engine == "ik":
        program = setting.ik_server or sys.exit(f"ik:{mode} needs --ik-server")
        options.append("-rtr")
    else:
        program = None
        depth = _DEEP if setting.context > _SHALLOW else _SHALLOW
        options += ["-fa", _faster_attention(setting.llama, setting.gguf, depth)]
    with setting.llama.serve(setting.gguf, *options, program=program) as server:
        yield partial(server.decode, keep_prompt=setting.context > 0)


@contextmanager
def _openvino(setting: Setting, mode: str) -> Iterator[Side]:
    python = setting.openvino or sys.exit(f"openvino:{mode} needs --openvino")
    script = Path(peer.__file__).with_name("openvino_side.py")
    command = [python, "-I", script, str(setting.llama.threads), mode, setting.gguf]
    if mode == "draft":
        command.append(setting.llama.gguf(setting.small_model, "Q8_0"))
    pipe = subprocess.PIPE
    with subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, text=True) as child:

        def side(ids: Sequence[int], max_tokens: int) -> peer.Timing:
            print(json.dumps([ids, max_tokens]), file=child.stdin, flush=True)
            # It reports its progress in converting a model on the same stream.
            lines = (line for line in child.stdout or () if line[1:2].isdigit())
            return peer.Timing(*json.loads(next(lines, "") or sys.exit("OpenVINO has stopped")))

        yield side


@contextmanager
def started(setting: Setting) -> Iterator[dict[str, Side]]:
    with ExitStack() as stack:
        sides = {}
        for kind, name in product(setting.peer_kinds, setting.peer_modes):
            (engine, mode), own = name.split(":"), replace(setting, kind=kind)
            sides[f"{name}, {kind}"] = stack.enter_context(
                _openvino(own, mode) if engine == "openvino" else _server(own, engine, mode)
            )
        yield sides
