"""PEFT's patterns for the names of modules. A stranger may have written them."""

import math
import time
from collections.abc import Iterable

import regex

from kapitsa._base.errors import KapitsaError, one_line

_LONGEST, _MOST_EXPRESSIONS, _MOST_REPEATS = 512, 256, 100
_SECONDS = 1  # of processor time, for all matches together


class ModulePatterns:
    """Each is the end of a name, from a dot on, or a regular expression for that."""

    def __init__(self, patterns: Iterable[str], source: str) -> None:
        self._source, self._seconds_left = source, float(_SECONDS)
        self._places = {pattern: place for place, pattern in enumerate(patterns)}
        expressions = [each for each in self._places if not regex.fullmatch(r"\^?[\w.]+", each)]
        if len(expressions) > _MOST_EXPRESSIONS:
            raise KapitsaError(f"{source} has over {_MOST_EXPRESSIONS} regular expressions")
        self._expressions = {each: self._compiled(each) for each in expressions}

    def _compiled(self, pattern: str) -> "regex.Pattern[str]":
        """Compiling unrolls counted repeats, and cannot be given a time limit. It makes a copy for
        each repeat that is required, and one for those that are not."""
        counts = regex.findall(r"\{([0-9]+)(,?)", pattern[:_LONGEST])
        copies = (max(1, int(least) + bool(more)) for least, more in counts)
        repeats = math.prod(copies) * 2 ** pattern.count(")+")
        if len(pattern) > _LONGEST or repeats > _MOST_REPEATS or "(?" in pattern.replace("(?:", ""):
            raise KapitsaError(
                f"{self._source} has {pattern[:40]!r}, which is not supported: a pattern has at "
                f"most {_LONGEST} characters, {_MOST_REPEATS} counted repeats, and no (? but (?:"
            )
        try:
            return regex.compile(rf"(.*\.)?({pattern})")
        except (regex.error, RecursionError) as error:
            raise KapitsaError(f"{self._source} is damaged: {one_line(error)}") from None

    def first_for(self, module: str) -> str | None:
        parts = module.split(".")
        endings = [f"^{module}", *(".".join(parts[at:]) for at in range(len(parts)))]
        found = [each for each in endings if each in self._places]
        found += [each for each in self._expressions if self._matches(each, module)]
        return min(found, key=self._places.__getitem__, default=None)

    def _matches(self, pattern: str, module: str) -> bool:
        started = time.thread_time()
        try:
            if self._seconds_left > 0:
                return bool(self._expressions[pattern].fullmatch(module, timeout=_SECONDS))
        except TimeoutError:
            pass
        finally:
            self._seconds_left -= time.thread_time() - started
        raise KapitsaError(f"{self._source} takes over {_SECONDS} s to match, at {pattern[:40]!r}")
