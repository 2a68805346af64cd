"""Runs parts of the benchmark, saves their tables, and rewrites the pages that show them.

Each part has a process of its own, so one that fails costs only its own tables.
"""

import argparse
import importlib
import multiprocessing
import pkgutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import parts
from harness import pages, results
from harness.llama import Llama
from harness.setting import Setting

PARTS = [module.name for module in pkgutil.iter_modules(parts.__path__)]
_PEERS = Path.home() / ".cache" / "kapitsa-peers"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART[:CASE,...]", help=f"by default all: {' '.join(PARTS)}")
    add("--smoke", action="store_true", help="tiny sizes on a small model; saves nothing")
    add("--no-save", action="store_true", help="only print the tables")
    add("--pages", action="store_true", help="only rewrite the pages from the results file")
    add("--model", help="a hub id, in place of each part's own models")
    add("--prompts", help="in Spec-Bench's format; by default those of `kapitsa bench`")
    add("--threads", type=int, default=2)
    add("--llama-cpp", type=Path, default=_PEERS / "llama.cpp", help="its tree, built in build/")
    add("--openvino", type=Path, help="a Python that has openvino-genai")
    add("--release", type=Path, help="the Python of another installation of Kapitsa")
    return parser


def _unwind_on_termination() -> None:
    """So that the servers which a part has started end with it."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))


def _measure(part: str, setting: Setting, save: bool) -> None:
    _unwind_on_termination()
    sys.path.append(str(results.ROOT / "tests"))  # whose `support` helps to build models
    origin = results.origin(setting.threads)
    for table in importlib.import_module(f"parts.{part}").measure(setting):
        entry = table.entry() | origin
        if save:
            results.save(part, table.name, entry)
        print(pages.table(entry, results.load()), end="\n\n", flush=True)


def _succeeds(part: str, setting: Setting, save: bool) -> bool:
    context = multiprocessing.get_context("spawn")
    child = context.Process(None, _measure, part, (part, setting, save))
    started = time.monotonic()
    child.start()
    try:
        child.join()
    finally:
        child.terminate()
    outcome = "failed after" if child.exitcode else "took"
    print(f"{part} {outcome} {time.monotonic() - started:.0f} s", flush=True)
    return not child.exitcode


def main() -> None:
    parser = _parser()
    flags = parser.parse_args()
    if flags.pages:
        return pages.write()
    wanted = [word.partition(":") for word in flags.parts or PARTS]
    if unknown := [part for part, _, _ in wanted if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(PARTS)}")
    names = ("smoke", "threads", "model", "prompts", "openvino", "release")
    setting = Setting(Llama(flags.llama_cpp, flags.threads), *(getattr(flags, n) for n in names))
    save = not (flags.smoke or flags.no_save)
    _unwind_on_termination()
    failed = []
    for part, _, cases in wanted:
        if not _succeeds(part, replace(setting, only=cases.split(",") if cases else ()), save):
            failed.append(part)
        if save:
            pages.write()
    sys.exit(f"failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
