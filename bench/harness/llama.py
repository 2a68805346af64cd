"""Runs llama.cpp from a tree outside the project."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL

from harness.processes import Child, Server, run, started
from kapitsa._loading import hub

FLASH_ATTENTION = ("on", "off")  # which is faster depends on the processor and the context
GREEDY = {"temperature": 0, "samplers": ["top_k"], "top_k": 1}
FASTEST = "Q4_0-pure"  # of the 4-bit files, and the least accurate
_START_S = 120


class Probe(Child):
    """A loaded model with a text of random tokens."""

    def pass_ms(self, keep: int, rows: int, count: int = 1, all_logits: bool = True) -> float:
        """Cuts the text to `keep` tokens, and gives the median time of passes that add to it.
        A recurrent model's text can only be cut to nothing, and otherwise grows."""
        return float(self.ask(f"{keep} {rows} {count} {int(all_logits)}")[0])


@dataclass(frozen=True)
class Llama:
    tree: Path
    threads: int

    @property
    def _bin(self) -> Path:
        return self.tree.resolve() / "build" / "bin"

    @property
    def models(self) -> Path:
        """A folder for files that are slow to make."""
        (folder := self._bin.parent / "models").mkdir(parents=True, exist_ok=True)
        return folder

    def gguf(self, model: str, kind: str) -> Path:
        """The model as llama.cpp's own tools convert it for people to download. With "-pure" after
        the kind, every matrix has that type, the head too."""
        path = self.models / f"{model.replace('/', '--')}-{kind}.gguf"
        if path.exists():
            return path
        partial, plain = path.with_suffix(".partial"), kind.removesuffix("-pure")
        if kind == "bf16":
            script = self.tree / "convert_hf_to_gguf.py"
            run(sys.executable, script, hub.fetch(model), "--outtype", kind, "--outfile", partial)
        else:
            pure = ["--pure"] if kind != plain else []
            run(self._bin / "llama-quantize", *pure, self.gguf(model, "bf16"), partial, plain)
        return partial.replace(path)

    @contextmanager
    def probe(self, gguf: Path, flash_attention: str, context: int) -> Iterator[Probe]:
        source, program = Path(__file__).with_name("llama_probe.cpp"), self._bin / "kapitsa-probe"
        if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
            flags = [f"-I{self.tree / 'include'}", f"-I{self.tree / 'ggml' / 'include'}"]
            flags += [f"-L{self._bin}", f"-Wl,-rpath,{self._bin}", "-lllama", "-std=c++20"]
            run(os.environ.get("CXX", "c++"), source, *flags, "-o", program)
        command = (program, gguf, self.threads, flash_attention, context)
        with started(*command, stderr=DEVNULL) as child:
            yield Probe(child.process)

    @contextmanager
    def serve(self, gguf: Path, *options: object) -> Iterator[Server]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [self._bin / "llama-server", "-m", gguf, "-t", self.threads, "--cache-ram", 0]
        command += ["--host", "127.0.0.1", "--port", port, "-c", 2048, "-np", 1, *options]
        with started(*command, cwd=self._bin, stdout=DEVNULL, stderr=DEVNULL) as child:
            server, deadline = Server(port, child), time.monotonic() + _START_S
            while not _is_ready(server):
                if child.process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"llama-server did not start: {command}")
                time.sleep(0.2)
            yield server


def _is_ready(server: Server) -> bool:
    with suppress(ConnectionError):
        return bool(server.call("/health"))
    return False
