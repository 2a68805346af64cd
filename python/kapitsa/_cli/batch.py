"""Answer a file of requests. Run again, it does only what is missing."""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from kapitsa import KapitsaError
from kapitsa._base.terminal import say
from kapitsa._batch.output import Output, Result, open_output
from kapitsa._batch.rows import alike_together, open_input
from kapitsa._cli import flags
from kapitsa._cli.serve import name_of
from kapitsa._engine.runtime import Runtime

if TYPE_CHECKING:
    from kapitsa._batch.answerer import Answerer
    from kapitsa._batch.cluster import Cluster

_ESTIMATE_SECONDS = 600  # rows end in bursts, so the time left needs a long average


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add = parser.add_argument
    add(
        "input",
        metavar="IN",
        type=Path,
        help="JSON lines: OpenAI's batch format, or prompt or messages",
    )
    add("output", metavar="OUT", type=Path, help="gets a line for each row, as its reply ends")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster: HOST:PORT or auto")
    add(
        "--allow-mixed",
        action="store_true",
        help="go on with another build, backend or instruction set, whose replies may differ",
    )
    add(
        "--strict",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="default: on, and a row with an unknown field fails",
    )
    flags.add_sampling_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.accept == "ratio":
        raise KapitsaError("--accept ratio gives another text on each run, so a job cannot use it")
    if arguments.ray is not None and not importlib.util.find_spec("ray"):
        raise KapitsaError("--ray needs Ray Data: install kapitsa[ray]")
    with (
        open_input(arguments.input) as source,
        open_output(arguments.output, source.count, source.digest) as output,
        _workers(arguments, source.digest, output.started) as workers,
    ):
        output.begin(workers.job, name_of(arguments.model), arguments.allow_mixed)
        with _reporting(output, source.count) as deliver:
            rows = alike_together(filter(output.lacks, source.rows()))
            workers.answer(rows, source.count - output.done, deliver)
    if output.failed:
        raise KapitsaError(
            f"{output.failed} of {source.count} rows failed, and have error lines in "
            f"{arguments.output}; one is {output.first_error}"
        )
    return 0


def _workers(
    arguments: argparse.Namespace, input_digest: str, started: str
) -> "AbstractContextManager[Answerer | Cluster]":
    from kapitsa._batch.answerer import Answerer, JobSpec

    spec = JobSpec(
        load=partial(_load, arguments),
        threads=arguments.threads,
        max_context=arguments.max_context,
        name=name_of(arguments.model),
        options=flags.options(arguments),
        strict=arguments.strict,
        input=input_digest,
        started=started,
    )
    if arguments.ray is None:
        return closing(Answerer(spec))
    from kapitsa._batch.cluster import open_cluster

    return open_cluster(arguments.ray, spec)


def _load(arguments: argparse.Namespace, threads: int | None) -> Runtime:
    return flags.load(argparse.Namespace(**vars(arguments) | {"threads": threads}))


@contextmanager
def _reporting(output: Output, total: int) -> Iterator[Callable[[Result], None]]:
    """Gives the function that writes a result. It shows a bar, and a line of totals at the end."""
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("rows, {task.fields[speed]} tok/s,"))
    progress = Progress(
        *columns,
        TimeRemainingColumn(),
        TextColumn("left"),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=_ESTIMATE_SECONDS,
    )
    earlier, tokens, start = output.done, 0, time.perf_counter()
    task = progress.add_task("", total=total, completed=earlier, speed="-")

    def deliver(result: Result) -> None:
        nonlocal tokens
        output.write(result)
        tokens += result.tokens
        speed = f"{tokens / (time.perf_counter() - start):.1f}"
        progress.update(task, completed=output.done, speed=speed)

    try:
        with progress:
            yield deliver
    finally:
        parts = [f"{output.done - earlier} rows done", f"{earlier} done before"]
        parts.append(f"{tokens} tokens in {time.perf_counter() - start:.2f} s")
        if output.done < total:
            parts.append(f"{total - output.done} left: run the same command to go on")
        say(f"[{' | '.join(parts)}]", file=sys.stderr)
