"""What each of the budget's learners is worth: real replies, replayed with one switched off.

The replay runs the real engine and drafters' logic on recorded choices of both models, and its
clock follows passes that were timed on this machine. So a policy is scored in seconds, and the same
policy always gets the same score. A learner is switched off by changing a line in a copy of csrc/.
"""

import shutil
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kapitsa import _core
from kapitsa._cli.bench.comparison import WARM_UP_PROMPTS
from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.main import main as kapitsa_command
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import format_table
from kapitsa._engine.load import load_runtime
from parts.flags import MODEL, SMALL_MODEL, parser

_ROOT = Path(__file__).resolve().parents[1]
_FOLDER = _ROOT / "build" / "learners"
# For each learner: a file, a line of it, and what stands there without the learner.
_SWITCHES = {
    "calibration": (
        "kflash/calibration.cpp",
        "std::lerp(curve[below], curve[below + 1], fraction)",
        "raw",
    ),
    "change detection": ("kflash/acceptance.cpp", "if (favourite < 0) continue;", "continue;"),
    "blend": ("kflash/acceptance.cpp", "= alone ?", "= true ?"),
    "cost model": ("kflash/cost_model.cpp", "  drift();\n", "  return;\n"),
    "step values": (  # three steps of the draft model in every round
        "engine/planner.cpp",
        "budget_.worth_taking(step, rate_)",
        "drafter == 0 || std::ranges::count(steps_, 1, [](auto s) { return s.step.drafter; }) < 3",
    ),
}


def _run(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


@contextmanager
def _program(switch: tuple[str, str, str] | None) -> Iterator[Path]:
    source, build = _FOLDER / "source", _FOLDER / "build"
    path = source / "csrc" / (switch[0] if switch else "CMakeLists.txt")
    text = path.read_text()
    try:
        if switch:
            assert text.count(switch[1]) == 1, f"{switch[0]} no longer has one {switch[1]!r}"
            path.write_text(text.replace(*switch[1:]))
        _run("cmake", "--build", build)
        _run(
            "c++",
            build / "replay.o",
            build / "csrc/libkapitsa.a",
            "-pthread",
            "-o",
            build / "replay",
        )
        yield build / "replay"
    finally:
        if switch:
            path.write_text(text)


def _copy_sources() -> None:
    source, build = _FOLDER / "source", _FOLDER / "build"
    for name in ("csrc", "cmake"):
        shutil.copytree(_ROOT / name, source / name, copy_function=shutil.copy, dirs_exist_ok=True)
    shutil.copy(_ROOT / "CMakeLists.txt", source)
    _run("cmake", "-S", source, "-B", build, "-G", "Ninja", "-DKAPITSA_METAL=OFF")
    includes = [f"-I{_ROOT / name}" for name in ("csrc", "csrc/include", "tests/cpp")]
    program = _ROOT / "bench/parts/replay.cpp"
    _run("c++", "-std=c++20", "-O2", *includes, "-c", program, "-o", build / "replay.o")


def _speeds(output: str, categories: list[str]) -> dict[str, float]:
    """Tokens a millisecond in each category, without the replies that warmed the budget up."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for category, line in zip(
        categories, output.splitlines()[len(WARM_UP_PROMPTS) :], strict=False
    ):
        for at, word in enumerate(line.split()):
            totals[category][at] += float(word)
    return {category: tokens / ms for category, (tokens, ms) in totals.items()}


def main() -> None:
    flags = parser(__doc__, MODEL, prompts=True)
    flags.add_argument("--max-tokens", type=int, default=128)
    flags.add_argument("--reuse", action="store_true", help="keep the last run's times and choices")
    arguments = flags.parse_args()
    prompts = read_prompt_set(arguments.prompts)
    isas = [isa for isa in _core.cpu_isas() if isa != "portable"]
    target, draft = _FOLDER / "target.kap", _FOLDER / "draft.kap"

    def replay(program: Path, isa: str, mode: str) -> str:
        costs = (_FOLDER / f"{model.stem}-{isa}.txt" for model in (target, draft))
        files = (target, draft, _FOLDER / "prompts.txt", _FOLDER)
        return _run(program, "run", *files, *costs, mode, arguments.max_tokens)

    if not arguments.reuse:
        shutil.rmtree(_FOLDER, ignore_errors=True)
    _copy_sources()
    if not arguments.reuse:
        kapitsa_command(["convert", arguments.model, str(target), "--quantize", "q4"])
        kapitsa_command(["convert", SMALL_MODEL, str(draft), "--quantize", "q6"])
        runtime = load_runtime(target, "none")
        texts = [*WARM_UP_PROMPTS, *(prompt.text for prompt in prompts)]
        lines = [
            runtime.settings.end_tokens,
            *(runtime.tokenize(as_prompt(runtime, t), {}) for t in texts),
        ]
        (_FOLDER / "prompts.txt").write_text(
            "".join(" ".join(map(str, ids)) + "\n" for ids in lines)
        )
        with _program(None) as program:
            for isa in isas:
                for model in (target, draft):
                    times = _run(program, "time", model, isa, arguments.threads)
                    (_FOLDER / f"{model.stem}-{isa}.txt").write_text(times)
            replay(program, isas[0], "record")

    setups = [(isa, mode) for mode in ("default", "context") for isa in isas]
    categories = [prompt.category for prompt in prompts]
    with _program(None) as program:
        outputs = [replay(program, *setup) for setup in setups]
    whole = [_speeds(output, categories) for output in outputs]
    table = [["gain: mean (best category)", *(f"{mode}, {isa}" for isa, mode in setups)]]
    table.append(
        ["all on, tok/s", *(f"{1000 * statistics.geometric_mean(s.values()):.1f}" for s in whole)]
    )
    table.append(["rows not recorded", *(f"{float(output.split()[-1]):.0%}" for output in outputs)])
    for name, switch in _SWITCHES.items():
        table.append([name])
        with _program(switch) as program:
            for setup, with_it in zip(setups, whole, strict=True):
                without = _speeds(replay(program, *setup), categories)
                gains = [with_it[category] / without[category] for category in without]
                table[-1].append(
                    f"{statistics.geometric_mean(gains) - 1:+.1%} ({max(gains) - 1:+.0%})"
                )
    print(format_table(table))


if __name__ == "__main__":
    main()
