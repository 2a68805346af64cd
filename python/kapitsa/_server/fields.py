"""Reading a request's JSON, so that nothing in it is ignored by accident."""

import json
import reprlib
from typing import Any, NoReturn, TypeVar, cast

from kapitsa._base.errors import PromptTooLongError

MOST_NESTING = 64
MOST_CONTAINERS = 100_000  # objects and lists, each of which takes time and memory to read

T = TypeVar("T")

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

    def __init__(self, values: object, name: str = "") -> None:
        given = checked(name or "the body", values, dict)
        self._left = {key: value for key, value in given.items() if value is not None}
        self.name = name

    def path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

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
        return Fields({} if value is None else value, self.path(key))

    def children(self, key: str) -> list["Fields"]:
        items = enumerate(self.get(key, list) or [])
        return [Fields(item, f"{self.path(key)}[{at}]") for at, item in items]

    def parts(self, key: str) -> list["Fields"]:
        """Content is a list of parts, or a string that stands for one text part."""
        if isinstance(self._left.get(key), str):
            self._left[key] = [{"type": "text", "text": self._left[key]}]
        return self.children(key)

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def ignore(self, *keys: str) -> None:
        """For fields that ask nothing of the reply."""
        for key in keys:
            self.take(key)

    def only(self, key: str, *neutral: object) -> None:
        """For a feature that we lack, which clients often send switched off."""
        if (value := self.take(key)) is not None and value not in neutral:
            hint = f": it can only be {json.dumps(neutral[0])}" if neutral else ""
            refuse(self.path(key), f"is not supported{hint}")

    def finish(self) -> None:
        for key in self._left:
            refuse(self.path(key[:80]), "is not supported")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def parse_body(body: bytes) -> Fields:
    too_deep = ApiError(f"the body nests deeper than {MOST_NESTING} levels")
    try:
        value = json.loads(body, parse_constant=_no_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    fields, level, containers = Fields(value), [value], 0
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
        raise too_deep
    return fields
