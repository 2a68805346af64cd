"""How Kapitsa tells its user that something is wrong, or worth knowing."""

import logging
import sys
from collections.abc import Iterator

from kapitsa._base.terminal import harmless


class KapitsaError(Exception):
    """Bad input, or a resource that ran out. The message is one line and names the cause."""

    def __init__(self, *args: object) -> None:
        # Names that it quotes from files may hold line breaks.
        super().__init__(*(" ".join(a.splitlines()) if isinstance(a, str) else a for a in args))


class DamagedError(KapitsaError):
    """A native file is not as it was written, so writing it again may help."""


class UnfitError(KapitsaError):
    """The GPU lacks the memory or the kernels for a model that the CPU may run."""


class MisfitError(KapitsaError):
    """A drafter that is sound in itself, but not for this target."""


class UnknownModelError(KapitsaError):
    """A name is no path here, and the hub does not have it or cannot be asked."""


class PromptTooLongError(KapitsaError):
    """It leaves no place for a reply. If counting stopped early, `tokens` is a lower bound, and
    the sum of `counts`, which goes on with it slice by slice, is about the whole."""

    def __init__(self, tokens: int, context: int, counts: Iterator[int] | None = None) -> None:
        count = f"its {tokens} tokens" if counts is None else f"its {tokens} or more tokens"
        super().__init__(
            f"the prompt is too long: {count} leave no room for a reply in a context of {context}"
        )
        self.exact = counts is None
        self.tokens, self.counts = tokens, counts or iter([tokens])

    def __reduce__(self) -> tuple[type[KapitsaError], tuple[object, ...]]:
        return KapitsaError, self.args


class SchemaError(KapitsaError):
    """The caller's schema is at fault, even if that shows only in the middle of a reply."""


def one_line(error: BaseException) -> str:
    """Another library's message, fit to be quoted in ours."""
    return " ".join(str(error).split()) or type(error).__name__


def notice(message: str, level: int = logging.WARNING) -> None:
    """Goes to stderr, unless the program has set up logging."""
    logging.getLogger("kapitsa").log(level, "kapitsa: %s", harmless(message, sys.stderr))
