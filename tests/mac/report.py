"""Tests and times the Metal backend beside mlx-lm, and writes the results as one Markdown file.

Each part runs in a process of its own, so a part that fails is reported and the rest still run.
"""

import argparse
import functools
import importlib.metadata
import json
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import kapitsa
from kapitsa import _core
from kapitsa._engine.device import metal_faults

_ROOT = Path(__file__).resolve().parents[2]
_MODEL = "mlx-community/Qwen3-4B-4bit"
_ROWS = (1, 2, 3, 4, 8, 16, 32)
_LONGEST_S = 1800  # for one part


class _PartError(Exception):
    pass


def _run(*command: object) -> str:
    try:
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=_LONGEST_S, check=False
        )
    except subprocess.TimeoutExpired:
        raise _PartError(f"no result after {_LONGEST_S} seconds") from None
    if result.returncode != 0:
        errors = "\n".join(result.stderr.splitlines()[-20:])
        raise _PartError(f"{result.stdout}{errors}\nexit status {result.returncode}")
    return result.stdout.strip()


def _quoted(text: str) -> str:
    return f"```\n{text}\n```"


def _table(rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(rows[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])


def _tokens(count: int) -> list[int]:
    """Neighbours differ, since equal tokens would choose the same experts."""
    return [3 + 7 * at % 200 for at in range(count)]


def _figures(
    arguments: argparse.Namespace,
    reply: Callable[[list[int]], Iterator[object]],
    passes: Callable[[list[int]], Callable[[list[int]], object]],
) -> dict[str, float]:
    """Medians by one clock for both engines. The first run of each kind is a warm-up."""
    prompt = _tokens(arguments.prompt_tokens)
    runs = []
    for _ in range(1 + arguments.repeats):
        times = [time.perf_counter()]
        times += (time.perf_counter() for _ in reply(prompt))
        runs.append(
            {
                "Prompt, tokens/s": len(prompt) / (times[1] - times[0]),
                "Plain decoding, tokens/s": (len(times) - 2) / (times[-1] - times[1]),
            }
        )
    figures = {name: statistics.median(run[name] for run in runs[1:]) for name in runs[0]}
    read_chain = passes(prompt)
    for rows in _ROWS:
        one_pass = functools.partial(read_chain, _tokens(rows))
        one_pass()
        seconds = timeit.repeat(one_pass, number=1, repeat=arguments.repeats)
        figures[f"{rows}-row pass, ms"] = 1000 * statistics.median(seconds)
    return figures


def _time_kapitsa(arguments: argparse.Namespace) -> dict[str, float]:
    llm = kapitsa.load(arguments.model, "none", device=arguments.device, cache_mb=0)

    def reply(prompt: list[int]) -> Iterator[int]:
        for chunk in llm.stream(
            prompt, max_tokens=arguments.tokens, temperature=0, ignore_eos=True
        ):
            yield from chunk.tokens

    def passes(prompt: list[int]) -> Callable[[list[int]], object]:
        scorer = _core.Scorer(llm._runtime.model, llm._runtime.backend)
        scorer.read(prompt, 0)
        return lambda chain: scorer.branch(_core.Tree(chain, list(range(-1, len(chain) - 1))))

    return _figures(arguments, reply, passes)


def _time_mlx(arguments: argparse.Namespace) -> dict[str, float]:
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.generate import generate_step
    from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

    model = load(arguments.model)[0]

    def reply(prompt: list[int]) -> Iterator[object]:
        yield from generate_step(mx.array(prompt), model, max_tokens=arguments.tokens)

    def passes(prompt: list[int]) -> Callable[[list[int]], object]:
        cache = make_prompt_cache(model)
        mx.eval(model(mx.array([prompt]), cache=cache))

        def read_chain(chain: list[int]) -> None:
            mx.eval(model(mx.array([chain]), cache=cache))
            trim_prompt_cache(cache, len(chain))

        return read_chain

    return _figures(arguments, reply, passes)


def _test_kernels(arguments: argparse.Namespace) -> str:
    if arguments.device != "metal":
        return "Not run: it needs Metal."
    started = time.perf_counter()
    if fault := metal_faults():
        sys.exit(fault)
    return f"Passed, in {time.perf_counter() - started:.1f} s with compiling."


_PARTS = {"self-test": _test_kernels, "kapitsa": _time_kapitsa, "mlx-lm": _time_mlx}


def _apart(part: str) -> str:
    return _run(sys.executable, __file__, *sys.argv[1:], "--part", part).splitlines()[-1]


def _machine() -> str:
    chip = platform.machine()
    if sys.platform == "darwin":
        chip = _run("sysctl", "-n", "machdep.cpu.brand_string")
    packages = (
        f"{name} {importlib.metadata.version(name)}" for name in ("kapitsa", "mlx", "mlx-lm")
    )
    return (
        f"{chip}, {_core.format_size(_core.usable_memory('/'))}, {platform.platform()}. "
        f"{_core.usable_cores('/')} cores, with {', '.join(_core.cpu_isas())}. "
        f"{', '.join(packages)}."
    )


def _command(name: str, arguments: argparse.Namespace, *more: object) -> str:
    words = [name, arguments.model, "--device", arguments.device, *more]
    return _quoted(_run(sys.executable, "-m", "kapitsa", *words))


def _operations(arguments: argparse.Namespace) -> str:
    sources = [_ROOT / "tests/mac/operations.cpp", _ROOT / "csrc/backend/metal/probe.cpp"]
    flags = [f"-I{_ROOT / 'csrc'}", f"-I{_ROOT / 'csrc/include'}", "-std=c++20", "-O1", "-pthread"]
    if sys.platform == "darwin":
        for framework in ("Metal", "Foundation", "CoreGraphics"):
            flags += ["-framework", framework]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "operations"
        _run("c++", *sources, _ROOT / "build/native/csrc/libkapitsa.a", *flags, "-o", program)
        return _run(program, arguments.device, arguments.megabytes)


def _speeds(arguments: argparse.Namespace) -> str:
    figures, errors = {}, []
    for engine in ("kapitsa", "mlx-lm"):
        try:
            figures[engine] = json.loads(_apart(engine))
        except _PartError as error:
            errors.append(f"{engine}: {error}")
    rows = [[f"A prompt of {arguments.prompt_tokens} tokens", *figures]]
    for name in next(iter(figures.values()), ()):
        rows.append([name, *(f"{own[name]:.1f}" for own in figures.values())])
    if errors:
        raise _PartError("\n\n".join([_table(rows), *errors]))
    return _table(rows)


def _arguments() -> argparse.Namespace:
    def at_least_two(text: str) -> int:
        if int(text) < 2:
            raise argparse.ArgumentTypeError("must be at least 2")
        return int(text)

    flags = argparse.ArgumentParser(description=__doc__)
    add = flags.add_argument
    add("--model", default=_MODEL, help=f"MLX weights: a folder or a hub id; default: {_MODEL}")
    add("--device", choices=["metal", "cpu"], default="metal", help="Kapitsa's")
    add("--output", type=Path, default=Path("build/mac-report.md"))
    add("--prompt-tokens", type=at_least_two, default=1000)
    add("--tokens", type=at_least_two, default=128, help="in a reply")
    add("--repeats", type=at_least_two, default=3)
    add("--megabytes", type=at_least_two, default=512, help="that timed operations read in turn")
    add("--part", choices=_PARTS, help=argparse.SUPPRESS)
    return flags.parse_args()


def main() -> int:
    arguments = _arguments()
    if arguments.part:
        print(json.dumps(_PARTS[arguments.part](arguments)))
        return 0

    reply = ("--max-tokens", arguments.tokens)
    sections: dict[str, Callable[[], str]] = {
        "Machine": _machine,
        "Self-test": lambda: json.loads(_apart("self-test")),
        "kapitsa check": functools.partial(_command, "check", arguments),
        "Speed, and cost against rows": functools.partial(_speeds, arguments),
        "kapitsa bench": functools.partial(_command, "bench", arguments, *reply),
        "Operations": functools.partial(_operations, arguments),
    }
    report, failed = [f"# {arguments.model} on {arguments.device}"], []
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    for title, section in sections.items():
        print(title, file=sys.stderr, flush=True)
        try:
            report += [f"## {title}", section()]
        except _PartError as error:
            report += [f"## {title}: FAILED", _quoted(str(error))]
            failed.append(title)
        text = "\n\n".join(report).replace(str(Path.home()), "~")
        arguments.output.write_text(text + "\n", encoding="utf-8")
    print(f"Wrote {arguments.output}." + (f" Failed: {', '.join(failed)}." if failed else ""))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
