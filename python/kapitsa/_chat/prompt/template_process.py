"""The program that runs chat templates, in a process of its own. `sandbox.py` starts it.

It reads pickled jobs from stdin, and writes an outcome and a value for each to stdout. The system
ends it if a job takes too long. It imports nothing of Kapitsa's, so it starts quickly and is small.
"""

import contextlib
import json
import marshal
import pickle
import resource
import signal
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_CHARACTERS = 1 << 26
MOST_BYTES = 1 << 30
_LONGEST_ERROR = 2000


class _TooLargeError(Exception):
    pass


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Environment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self.seal: Callable[[str], str] = str
        self.filters["tojson"] = _to_json
        # Taking the context keeps Jinja from working it out once, while it compiles.
        self.filters["replace"] = jinja2.pass_context(
            lambda _, text, old, new, count=None: self._replace(
                str(text), str(old), str(new), count
            )
        )
        del self.globals["lipsum"]
        self.globals["raise_exception"] = _raise_exception
        self.compiled = lru_cache(maxsize=16)(self.from_string)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and function.__name__ == "replace":
            return self._replace(text, *arguments)
        return super().call(context, function, *arguments, **options)

    def _replace(self, text: str, old: str, new: str, count: int | None = -1) -> str:
        """Removing a word joins what stood around it, which must not form a token's name."""
        count = -1 if count is None else count
        if old and not new:
            *pieces, last = text.split(old, count)
            return "".join(map(self.seal, pieces)) + last
        return text.replace(old, new, count)

    def variables(self, source: str) -> set[str]:
        return jinja2.meta.find_undeclared_variables(self.parse(source)) - {"strftime_now"}

    def render(
        self, source: str, variables: Mapping[str, object], seal: Callable[[str], str]
    ) -> str:
        self.seal = seal
        pieces, size = [], 0
        for piece in self.compiled(source).generate(variables):
            if (size := size + len(piece)) > MOST_CHARACTERS:
                raise _TooLargeError
            pieces.append(piece)
        return "".join(pieces)


def _limit_memory() -> None:
    """Beyond the address space in use, which is huge under a sanitizer or on macOS. Linux tells its
    size, and macOS refuses a limit below it."""
    step, (_, hard) = MOST_BYTES // 2, resource.getrlimit(resource.RLIMIT_AS)
    used = 0
    with contextlib.suppress(OSError), open("/proc/self/statm") as sizes:  # noqa: PTH123
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    for size in range(used + step, used + (1 << 41), step):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, (size, hard))
            resource.setrlimit(resource.RLIMIT_AS, (size + step, hard))
            return


def _outcome(environment: _Environment, job: bytes) -> tuple[str, Any]:
    try:
        method, *arguments = pickle.loads(job)
        return "done", getattr(environment, method)(*arguments)
    except _TooLargeError:
        return "limit", f"its output is too large: over {MOST_CHARACTERS} characters"
    except MemoryError:
        return "limit", f"its values are too large for {MOST_BYTES >> 20} MiB of memory"
    except Exception as error:
        message = str(error)[:_LONGEST_ERROR] or type(error).__name__
        return "type" if isinstance(error, TypeError) else "error", message


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _limit_memory()
    environment = _Environment()
    environment.variables("{{ a }}")  # which builds Jinja's lexer while the model is still loading
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        seconds, job = marshal.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        outcome = marshal.dumps(_outcome(environment, job))
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(outcome)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
