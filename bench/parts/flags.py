"""The flags that benchmarks have in common."""

import argparse
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(
    description: str | None, model: str | None = None, peer: bool = False, prompts: bool = False
) -> argparse.ArgumentParser:
    """`--threads`, and on request `--model` with this default, `--llama-cpp` and `--prompts`."""
    flags = argparse.ArgumentParser(description=description)
    if peer:
        flags.add_argument(
            "--llama-cpp", type=Path, required=True, help="its tree, built in build/"
        )
    if model is not None:
        flags.add_argument("--model", default=model, help="a hub id")
    if prompts:
        flags.add_argument("--prompts", help="default: the set that `kapitsa bench` uses")
    flags.add_argument("--threads", type=int, default=2)
    return flags
