"""Scores the drafting policy in seconds, by replaying real replies against measured costs.

The replay runs the real engine and drafters' logic on recorded choices of both models, and its
clock follows passes that were timed on this machine. So the same policy always gets the same score.
A first run with these settings records, and needs a quiet machine. Later ones score the last build.
"""

import itertools
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from kapitsa import _core
from kapitsa._cli.bench.comparison import WARM_UP_PROMPTS
from kapitsa._cli.bench.prompt_set import BenchPrompt, read_prompt_set
from kapitsa._cli.main import main as kapitsa_command
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import format_table
from kapitsa._engine.load import load_runtime
from parts.flags import MODEL, SMALL_MODEL, parser

_ROOT = Path(__file__).resolve().parents[1]
_FOLDER = _ROOT / "build" / "replay"
_CORE = _ROOT / "build" / "native"
_PROGRAM, _PROMPTS = _FOLDER / "replay", _FOLDER / "prompts.txt"
_SETTINGS = _FOLDER / "settings.txt"  # of a complete recording
_TARGET, _DRAFT = _FOLDER / "target.kap", _FOLDER / "draft.kap"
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
        "(!drafter || std::ranges::count(steps_, 1, [](auto s) { return s.step.drafter; }) < 3)",
    ),
}


def _run(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def _link(core: Path) -> None:
    _run("c++", _FOLDER / "replay.o", core / "csrc/libkapitsa.a", "-pthread", "-o", _PROGRAM)


def _link_without(learner: str) -> None:
    """From a copy of the sources, in which one line is changed."""
    source, build = _FOLDER / "source", _FOLDER / "build"
    name, line, instead = _SWITCHES[learner]
    text = (path := source / "csrc" / name).read_text()
    assert text.count(line) == 1, f"{name} no longer has one {line!r}"
    path.write_text(text.replace(line, instead))
    _run("cmake", "--build", build)
    path.write_text(text)
    _link(build)


def _copy_sources() -> None:
    source, build = _FOLDER / "source", _FOLDER / "build"
    for name in ("csrc", "cmake"):
        shutil.copytree(_ROOT / name, source / name, copy_function=shutil.copy, dirs_exist_ok=True)
    shutil.copy(_ROOT / "CMakeLists.txt", source)
    _run("cmake", "-S", source, "-B", build, "-G", "Ninja", "-DKAPITSA_METAL=OFF")


def _costs(model: Path, isa: str) -> Path:
    return _FOLDER / f"{model.stem}-{isa}.txt"


def _replay(isa: str, mode: str, max_tokens: int) -> str:
    files = (_TARGET, _DRAFT, _PROMPTS, _FOLDER, _costs(_TARGET, isa), _costs(_DRAFT, isa))
    return _run(_PROGRAM, "run", *files, mode, max_tokens)


def _prepare(model: str, prompts: list[BenchPrompt]) -> None:
    for stale in (*_FOLDER.glob("target*"), *_FOLDER.glob("draft*")):
        stale.unlink()
    kapitsa_command(["convert", model, str(_TARGET), "--quantize", "q4"])
    kapitsa_command(["convert", SMALL_MODEL, str(_DRAFT), "--quantize", "q6"])
    runtime = load_runtime(_TARGET, "none")
    texts = [*WARM_UP_PROMPTS, *(prompt.text for prompt in prompts)]
    lines = [
        runtime.settings.end_tokens,
        *(runtime.tokenize(as_prompt(runtime, text), {}) for text in texts),
    ]
    _PROMPTS.write_text("".join(" ".join(map(str, ids)) + "\n" for ids in lines))


def _speeds(output: str, prompts: list[BenchPrompt]) -> dict[str, float]:
    """Tokens a second in each category, without the replies that warmed the budget up."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for prompt, line in zip(prompts, output.splitlines()[len(WARM_UP_PROMPTS) : -1], strict=True):
        for at, word in enumerate(line.split()):
            totals[prompt.category][at] += float(word)
    return {category: 1000 * tokens / ms for category, (tokens, ms) in totals.items()}


def main() -> None:
    flags = parser(__doc__, MODEL, prompts=True)
    flags.add_argument("--max-tokens", type=int, default=128)
    flags.add_argument("--isas", nargs="+", default=sorted({*_core.cpu_isas()} - {"portable"}))
    flags.add_argument("--rows", nargs="+", default=[], help="also score these fixed sizes")
    flags.add_argument("--learners", action="store_true", help="also switch each of them off")
    arguments = flags.parse_args()
    prompts, max_tokens = read_prompt_set(arguments.prompts), arguments.max_tokens

    _FOLDER.mkdir(exist_ok=True)
    includes = [f"-I{_ROOT / name}" for name in ("csrc", "csrc/include", "tests/cpp")]
    source = _ROOT / "bench/parts/replay.cpp"
    _run("c++", "-std=c++20", "-O2", *includes, "-c", source, "-o", _FOLDER / "replay.o")
    _link(_CORE)
    settings = repr((arguments.model, arguments.threads, max_tokens, prompts))
    if recording := not _SETTINGS.exists() or _SETTINGS.read_text() != settings:
        _SETTINGS.unlink(missing_ok=True)
        _prepare(arguments.model, prompts)
    for isa, model in itertools.product(arguments.isas, (_TARGET, _DRAFT)):
        if not _costs(model, isa).exists():
            _costs(model, isa).write_text(_run(_PROGRAM, "time", model, isa, arguments.threads))
    if recording:
        _replay(arguments.isas[0], "record", max_tokens)
        _SETTINGS.write_text(settings)

    scores = {}
    table = [["tok/s", *dict.fromkeys(p.category for p in prompts), "mean", "rows not recorded"]]
    for mode, isa in itertools.product(("default", "context", *arguments.rows), arguments.isas):
        output = _replay(isa, mode, max_tokens)
        scores[mode, isa] = speeds = _speeds(output, prompts)
        figures = (f"{x:.1f}" for x in (*speeds.values(), geometric_mean(speeds.values())))
        table.append([f"{mode}, {isa}", *figures, f"{float(output.split()[-1]):.0%}"])
    print(format_table(table))
    if not arguments.learners:
        return

    _copy_sources()
    table = [["gain: mean (best category)", *map(", ".join, scores)]]
    for learner in _SWITCHES:
        table.append([learner])
        _link_without(learner)
        for (mode, isa), with_it in scores.items():
            without = _speeds(_replay(isa, mode, max_tokens), prompts)
            gains = [with_it[category] / without[category] for category in without]
            table[-1].append(f"{geometric_mean(gains) - 1:+.1%} ({max(gains) - 1:+.0%})")
    print(format_table(table))


if __name__ == "__main__":
    main()
