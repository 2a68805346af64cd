"""Answer a file of requests or a table's rows. Run again, it does only what is missing."""

import argparse
import importlib.util
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn

from kapitsa import KapitsaError
from kapitsa._base.errors import notice
from kapitsa._base.progress import progress_bar, status
from kapitsa._batch.input_file import open_file
from kapitsa._batch.output import Output, Result, open_output
from kapitsa._batch.rows import Input, alike_together
from kapitsa._batch.table.input import TableInput
from kapitsa._batch.table.output import journal_of, open_table_output
from kapitsa._batch.table.prompt import RowPrompt
from kapitsa._cli import flags
from kapitsa._cli.any_model import Loader, add_pooling_flag
from kapitsa._cli.prompts import argument_text
from kapitsa._cli.serve import name_of
from kapitsa._embedding.encoder import Encoder
from kapitsa._engine.runtime import Runtime

if TYPE_CHECKING:
    from kapitsa._batch.answerer import Answerer
    from kapitsa._batch.cluster import Cluster

_TABLES = (".csv", ".tsv")
_WORKBOOKS = (".numbers", ".ods", ".xls", ".xlsx")
_GRAMMAR_WORDS = ('"tools": [', '"json_schema"', '"json_object"')
_ESTIMATE_SECONDS = 600  # rows end in bursts, so the time left needs a long average


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add = parser.add_argument
    add(
        "input",
        metavar="IN",
        type=Path,
        help="JSON lines (OpenAI's batch format, or prompt or messages), or a CSV table",
    )
    add("output", metavar="OUT", type=Path, help="gets each row's reply")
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
    add_pooling_flag(parser)
    flags.add_schema_flags(parser)
    add = parser.add_argument_group("a table").add_argument
    add("--prompt", metavar="TEXT", help='for each row, with columns in braces: "Where is {city}?"')
    add("--system", metavar="TEXT", help="a system message")
    add("--encoding", metavar="NAME", help="such as cp1252, if it is not UTF-8 or UTF-16")
    flags.add_sampling_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.accept == "ratio":
        raise KapitsaError("--accept ratio gives another text on each run, so a job cannot use it")
    if arguments.ray is not None and not importlib.util.find_spec("ray"):
        raise KapitsaError("--ray needs Ray Data: install kapitsa[ray]")
    _check_files(arguments)
    with (
        _open_job(arguments) as (source, output),
        _workers(arguments, source, output.started) as workers,
    ):
        output.begin(workers.job, name_of(arguments.model), arguments.allow_mixed)
        is_new = output.done == 0
        with _reporting(output, source.count) as deliver:
            rows = alike_together(filter(output.lacks, source.rows()))
            workers.answer(rows, source.count - output.done, deliver)
        if is_new and output.failed == source.count:
            output.discard()
            raise KapitsaError(f"no row of {arguments.input} got a reply; {output.first_error}")
    if output.failed:
        raise KapitsaError(
            f"{output.failed} of {source.count} rows failed, and have their errors in "
            f"{arguments.output}; one is {output.first_error}"
        )
    arguments.spent = workers
    return 0


def _check_files(arguments: argparse.Namespace) -> None:
    source, suffix = arguments.input, arguments.input.suffix.lower()
    if suffix in _WORKBOOKS:
        raise KapitsaError(f'{source} is a workbook: save its sheet as "CSV UTF-8"')
    if arguments.prompt is None:
        if suffix in _TABLES:
            raise KapitsaError(
                f'{source} is a table: add a prompt, as in --prompt "Is {{city}} big?"'
            )
        if arguments.system is not None or arguments.encoding is not None:
            raise KapitsaError("--system and --encoding are for a table, which needs --prompt")
    elif suffix in (".json", ".jsonl"):
        raise KapitsaError(f"--prompt is for a table, and the rows of {source} have their own")
    for out in (arguments.output, journal_of(arguments.output)):
        with suppress(OSError):
            if source.samefile(out):
                raise KapitsaError(f"{out} is the input itself: give another OUT")


@contextmanager
def _open_job(arguments: argparse.Namespace) -> Iterator[tuple[Input | TableInput, Output]]:
    with open_file(arguments.input) as file:
        if arguments.prompt is None:
            lines = Input(file)
            with open_output(arguments.output, lines.count, lines.digest) as output:
                yield lines, output
            return
        system = arguments.system and argument_text(arguments.system)
        prompt = RowPrompt(argument_text(arguments.prompt))
        table = TableInput(file, prompt, system, arguments.encoding)
        if (line := table.reader.header_line) > 1:
            notice(f"the header of {file.path} is at line {line}, and what is above it is left out")
        with open_table_output(arguments.output, table, arguments.json_schema) as output:
            yield table, output


def _workers(
    arguments: argparse.Namespace, source: Input | TableInput, started: str
) -> "AbstractContextManager[Answerer | Cluster]":
    from kapitsa._batch.answerer import Answerer, JobSpec

    first = next(source.rows()).body  # a job's rows are usually alike
    spec = JobSpec(
        load=partial(_load, arguments, any(word in first for word in _GRAMMAR_WORDS)),
        threads=arguments.threads,
        max_context=arguments.max_context,
        name=name_of(arguments.model),
        options=flags.options(arguments),
        strict=arguments.strict,
        input=source.digest,
        started=started,
    )
    if arguments.ray is None:
        return closing(Answerer(spec))
    from kapitsa._batch.cluster import open_cluster

    return open_cluster(arguments.ray, spec)


def _load(
    arguments: argparse.Namespace, needs_grammars: bool, threads: int | None
) -> Runtime | Encoder:
    own = argparse.Namespace(**vars(arguments) | {"threads": threads})
    return Loader(own, arguments.model).load(needs_grammars)


@contextmanager
def _reporting(output: Output, total: int) -> Iterator[Callable[[Result], None]]:
    """Gives the function that writes a result. It shows a bar, and a line of totals at the end."""
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("rows, {task.fields[speed]} tok/s,"))
    left = (TimeRemainingColumn(), TextColumn("left"))
    progress = progress_bar(*columns, *left, estimate_seconds=_ESTIMATE_SECONDS)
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
        status(f"[{' | '.join(parts)}]")
