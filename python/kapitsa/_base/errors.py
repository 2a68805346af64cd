"""How Kapitsa tells its user that something is wrong, or worth knowing."""

import logging


class KapitsaError(Exception):
    """Bad input, or a resource that ran out. The message is one line and names the cause."""

    def __init__(self, *args: object) -> None:
        # Names that it quotes from files may hold line breaks.
        super().__init__(*(" ".join(a.splitlines()) if isinstance(a, str) else a for a in args))


class UnfitError(KapitsaError):
    """The GPU lacks the memory or the kernels for a model that the CPU may run."""


def one_line(error: BaseException) -> str:
    """Another library's message, fit to be quoted in ours."""
    return " ".join(str(error).split()) or type(error).__name__


def notice(message: str) -> None:
    """Goes to stderr, unless the program has set up logging."""
    logging.getLogger("kapitsa").warning("kapitsa: %s", message)
