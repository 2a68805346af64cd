"""Runs llama.cpp from a tree outside the project."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kapitsa._cli.check.differences import Logits
from kapitsa._loading import hub
from parts.servers import Server

FLASH_ATTENTION = ("on", "off")  # which is faster depends on the processor
GREEDY = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "cache_prompt": False}

PURE = "-pure"
FASTEST = f"Q4_0{PURE}"  # of the 4-bit files, and the least accurate

_START_SECONDS = 120


def _run_quietly(*command: object) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout.decode(errors="replace")


class Timing(NamedTuple):
    tokens: int  # after the first
    decode_s: float
    prompt_tokens: int  # that were computed
    prompt_s: float


class LlamaServer(Server):
    def decode(self, ids: Sequence[int], max_tokens: int, keep_prompt: bool = False) -> Timing:
        return self.complete(ids, max_tokens, keep_prompt)[1]

    def complete(
        self, ids: Sequence[int], max_tokens: int, keep_prompt: bool
    ) -> tuple[str, Timing]:
        body = GREEDY | {"prompt": ids, "n_predict": max_tokens, "cache_prompt": keep_prompt}
        reply = self.call("/completion", body)
        took = reply["timings"]
        decode_s, prompt_s = took["predicted_ms"] / 1000, took["prompt_ms"] / 1000
        timing = Timing(took["predicted_n"] - 1, decode_s, took["prompt_n"], prompt_s)
        return reply["content"], timing


@dataclass(frozen=True)
class Follower:
    """A loaded model with a text of random tokens."""

    child: subprocess.Popen[str]

    def pass_ms(self, keep: int, rows: int, count: int = 1, all_logits: bool = True) -> float:
        """Cuts the text to `keep` tokens, and gives the median time of passes that add to it."""
        assert self.child.stdin is not None
        assert self.child.stdout is not None
        print(keep, rows, count, int(all_logits), file=self.child.stdin, flush=True)
        return float(self.child.stdout.readline() or sys.exit("llama.cpp has stopped"))


def faster_follower(sides: Sequence[Follower], context: int) -> int:
    """The index of the one that decodes faster after so many tokens."""
    turns = [[side.pass_ms(context, 1, 8) for side in sides] for _ in range(4)]
    totals = [sum(times) for times in zip(*turns, strict=True)]
    return totals.index(min(totals))


@dataclass(frozen=True)
class Peer:
    tree: Path
    threads: int

    @property
    def _bin(self) -> Path:
        return self.tree.resolve() / "build" / "bin"

    @property
    def models(self) -> Path:
        (folder := self._bin.parent / "models").mkdir(exist_ok=True)
        return folder

    def gguf(self, model: str, kind: str) -> Path:
        """The model as the peer's own tools convert it for people to download. With PURE after the
        kind, every matrix has that type, the head too."""
        path = self.models / f"{model.replace('/', '--')}-{kind}.gguf"
        if not path.exists():
            partial = path.with_suffix(".partial")
            if kind == "bf16":
                script = self.tree / "convert_hf_to_gguf.py"
                folder = hub.fetch(model)
                _run_quietly(
                    sys.executable, script, folder, "--outtype", kind, "--outfile", partial
                )
            else:
                source = self.gguf(model, "bf16")
                pure = ["--pure"] if kind.endswith(PURE) else []
                _run_quietly(
                    self._bin / "llama-quantize", *pure, source, partial, kind.removesuffix(PURE)
                )
            partial.replace(path)
        return path

    def load_seconds(self, gguf: Path) -> float:
        return float(self._probe(gguf, "load"))

    def pass_ms(self, gguf: Path, rows: int, context: int, count: int) -> float:
        return float(self._probe(gguf, "pass", rows, context, count))

    def logits(self, gguf: Path, ids: Sequence[int]) -> Logits:
        with tempfile.TemporaryDirectory() as folder:
            ids_file, logits_file = Path(folder, "ids"), Path(folder, "logits")
            np.array(ids, np.int32).tofile(ids_file)
            self._probe(gguf, "logits", ids_file, logits_file)
            return np.fromfile(logits_file, np.float32).reshape(len(ids), -1)

    def _probe(self, gguf: Path, *words: object) -> str:
        return _run_quietly(self._probe_program(), gguf, self.threads, *words)

    def _probe_program(self) -> Path:
        includes = [f"-I{self.tree / 'include'}", f"-I{self.tree / 'ggml' / 'include'}"]
        libraries = [f"-L{self._bin}", f"-Wl,-rpath,{self._bin}", "-lllama"]
        return self._compiled("peer_probe", *includes, *libraries)

    def _compiled(self, name: str, *flags: str) -> Path:
        source, program = Path(__file__).with_name(f"{name}.cpp"), self._bin / f"kapitsa-{name}"
        if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
            compiler = os.environ.get("CXX", "c++")
            _run_quietly(compiler, "-std=c++20", "-O3", source, *flags, "-o", program)
        return program

    def read_bandwidth(self) -> float:
        """This machine's, in bytes a second."""
        program = self._compiled("bandwidth", "-march=native", "-pthread")
        return float(_run_quietly(program, self.threads))

    @contextmanager
    def followers(self, gguf: Path, size: int, tokens: int) -> Iterator[list[Follower]]:
        """One for each of FLASH_ATTENTION, which has read `tokens` into a context of `size`."""
        with ExitStack() as stack:
            sides = [stack.enter_context(self._follow(gguf, fa, size)) for fa in FLASH_ATTENTION]
            for side in sides:
                side.pass_ms(0, tokens, all_logits=False)
            yield sides

    @contextmanager
    def _follow(self, gguf: Path, flash_attention: str, size: int) -> Iterator[Follower]:
        words = (self._probe_program(), gguf, self.threads, "follow", flash_attention, size)
        pipe = subprocess.PIPE
        with subprocess.Popen(
            list(map(str, words)), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
        ) as child:
            yield Follower(child)

    @contextmanager
    def serve(
        self, gguf: Path, *options: str, program: Path | None = None
    ) -> Iterator[LlamaServer]:
        """`program` is another llama-server than this tree's."""
        program = (program or self._bin / "llama-server").resolve()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            server = LlamaServer(probe.getsockname()[1])
        command = [str(program), "-m", str(gguf), "-t", str(self.threads)]
        command += ["--host", "127.0.0.1", "--port", str(server.port), "-c", "2048", "-np", "1"]
        command += ["--cache-ram", "0", *options]
        with subprocess.Popen(
            command,
            cwd=self._bin,  # since some leave a log
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as child:
            try:
                _wait_until_ready(server, child)
                yield server
            finally:
                child.terminate()


def _wait_until_ready(server: Server, child: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while child.poll() is None and time.monotonic() < deadline:
        try:
            server.call("/health")
        except (urllib.error.URLError, ConnectionError):
            time.sleep(0.2)
        else:
            return
    sys.exit(f"llama-server did not start: {child.args!r}")
