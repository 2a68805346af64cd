"""Reading a request's JSON, so that nothing in it is ignored in silence."""

import json
import re
import reprlib
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from kapitsa._base.errors import PromptTooLongError

MOST_NESTING = 64
MOST_CONTAINERS = 100_000  # objects and lists, each of which takes time and memory to read

T = TypeVar("T")
Json = dict[str, Any]
Log = Callable[[str], object]

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]")
_KINDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class ApiError(Exception):
    """Each API gives it its own shape."""

    def __init__(
        self, message: str, status: int = 400, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.field = field
        self.code = code


def refuse(field: str, complaint: str) -> NoReturn:
    raise ApiError(f"{field} {complaint}", field=field)


def too_long(error: PromptTooLongError, context: int, field: str) -> ApiError:
    """Agents know this wording, and shorten their history."""
    message = f"prompt is too long: {error.tokens} tokens > {context - 1} maximum"
    message += "" if error.exact else ", and the rest was not counted"
    return ApiError(message, 400, field, "context_length_exceeded")


def shown(value: object) -> str:
    return reprlib.repr(value)


def checked(name: str, value: Any, kind: type[T]) -> T:
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not kind and not (kind is float and type(value) is int):
        refuse(name, f"must be {_KINDS[kind]}, not {shown(value)}")
    return cast(T, value)


class Fields:
    """A JSON object whose fields are taken one by one. A null is the same as no field."""

    def __init__(self, values: object, name: str = "", log: Log | None = None) -> None:
        """Without a `log` it is strict: what it would warn of, it refuses."""
        given = checked(name or "the body", values, dict)
        self._left = {key: value for key, value in given.items() if value is not None}
        self.name, self._log, self.strict = name, log, log is None

    def warn(self, field: str, complaint: str, outcome: str = "ignored") -> None:
        """Of input that can be mended or done without."""
        if self._log is None:
            refuse(field, complaint)
        place = re.sub(r"\[\d+\]", "[]", field)  # so that one line stands for a whole list
        self._log(f"{place} {complaint}, and is {outcome}")

    def path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def peek(self, key: str) -> Any:
        return self._left.get(key)

    def take(self, key: str) -> Any:
        return self._left.pop(key, None)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.take(key)
        return None if value is None else checked(self.path(key), value, kind)

    def need(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            refuse(self.path(key), "is required")
        return value

    def choice(self, key: str, *choices: str, default: str | None = None) -> str:
        value = self.need(key, str) if default is None else self.get(key, str) or default
        if value not in choices:
            refuse(self.path(key), f"must be one of {', '.join(choices)}, not {shown(value)}")
        return value

    def child(self, key: str) -> "Fields":
        value = self.take(key)
        return Fields({} if value is None else value, self.path(key), self._log)

    def children(self, key: str) -> list["Fields"]:
        items = enumerate(self.get(key, list) or [])
        return [Fields(item, f"{self.path(key)}[{at}]", self._log) for at, item in items]

    def rest(self) -> dict[str, Any]:
        """All that has not been taken."""
        return dict(self._left)

    def setdefault(self, key: str, value: object) -> None:
        if value is not None:
            self._left.setdefault(key, value)

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def ignore(self, *keys: str) -> None:
        """For fields that ask nothing of the reply."""
        for key in keys:
            self.take(key)

    def refuse_unless(self, key: str, *neutral: object) -> None:
        """For a feature that we lack, and without which the reply would mislead. Clients often
        send it switched off."""
        if (value := self.take(key)) is not None and value not in neutral:
            hint = f": it can only be {json.dumps(neutral[0])}" if neutral else ""
            refuse(self.path(key), f"is not supported{hint}")

    def ignore_if(self, key: str, *neutral: object) -> None:
        """For a feature that we lack, and that the reply can do without."""
        if self.peek(key) in neutral:
            self.take(key)

    def finish(self) -> None:
        for key in self._left:
            self.warn(self.path(key[:80]), "is not supported")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def parse_json(data: bytes, mend: bool) -> Any:
    """With `mend`, half of a surrogate pair becomes U+FFFD. JavaScript leaves one wherever it cuts
    a text inside an emoji."""
    try:
        value = json.loads(data, parse_constant=_no_constant)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    _check_size(value)
    if mend and _SURROGATE.search(data):
        units = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        return json.loads(units.decode("utf-16", "replace"))
    return value


def _too_deep() -> ApiError:
    return ApiError(f"the body nests deeper than {MOST_NESTING} levels")


def _check_size(value: object) -> None:
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    containers = 0
    for _ in range(MOST_NESTING):
        level = [
            item
            for parent in level
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if type(item) in (dict, list)
        ]
        if (containers := containers + len(level)) > MOST_CONTAINERS:
            raise ApiError(f"the body has more than {MOST_CONTAINERS} objects and lists")
    if level:
        raise _too_deep()


def parse_body(body: bytes, log: Log | None) -> Fields:
    return Fields(parse_json(body, mend=log is not None), log=log)
