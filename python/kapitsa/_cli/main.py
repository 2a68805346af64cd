"""Parses the command line, and turns every failure into one line and an exit status."""

import argparse
import atexit
import contextlib
import gc
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import kapitsa
from kapitsa import _core
from kapitsa._base.errors import one_line
from kapitsa._base.progress import quietly
from kapitsa._base.terminal import harmless, say
from kapitsa._cli import batch, bench, cache, chat, check, convert, explain, pull, rm, run, serve
from kapitsa._cli import list as list_models

_COMMANDS = [run, chat, serve, batch, pull, list_models, rm, bench, check, explain, convert, cache]
_USAGE_ERROR = 2
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag shares its start.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(
            _USAGE_ERROR,
            harmless(f"kapitsa: error: {message} (see {self.prog} --help)\n", sys.stderr),
        )


class _PrintCmakeDir(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        # Beside the extension, which an editable install keeps apart from the Python files.
        folder = Path(_core.__file__).parent / "lib" / "cmake" / "kapitsa"
        if not folder.is_dir():
            parser.exit(1, f"kapitsa: error: {folder} is missing: install Kapitsa with pip\n")
        say(str(folder))
        parser.exit()


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="kapitsa", description="Run a language model with tree speculation.")
    parser.add_argument("--version", action="version", version=f"kapitsa {kapitsa.__version__}")
    parser.add_argument(
        "--cmake-dir", action=_PrintCmakeDir, nargs=0, help="print the folder for find_package"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument(
            "-q", "--quiet", action="store_true", help="print only the result, warnings and errors"
        )
        command.set_defaults(command=module.main)
    if arguments and arguments[0] in commands.choices:  # so that flags may precede the prompt
        return commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def main(arguments: Sequence[str]) -> int:
    return _execute(_parse(arguments))


def program() -> NoReturn:
    """The `kapitsa` command. Freeing a model and Python's modules piece by piece takes as long as
    several tokens, so a command that has finished may leave objects in `spent` to the system."""
    atexit.register(gc.freeze)  # or Python would search every imported module for garbage
    status = _execute(parsed := _parse(sys.argv[1:]))
    if status == 0 and "spent" in parsed:
        atexit._run_exitfuncs()  # noqa: SLF001
        os._exit(0)
    sys.exit(status)


def _execute(parsed: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may not fit the terminal's encoding
    try:
        with quietly() if parsed.quiet else contextlib.nullcontext():
            status: int = parsed.command(parsed)
        sys.stdout.flush()
    except KeyboardInterrupt:
        say(file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        _drop_stdout()
        return _PIPE_CLOSED
    except (kapitsa.KapitsaError, OSError) as error:
        if isinstance(error, OSError):
            _drop_stdout()
        say(f"kapitsa: error: {one_line(error)}", file=sys.stderr)
        return 1
    return status


def _drop_stdout() -> None:
    """Python flushes stdout once more as it exits, which would fail again, and at length."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
