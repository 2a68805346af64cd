"""Argument types, checked at the public boundary. Ranges are checked by the C++ that uses them."""

import numbers
import operator
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kapitsa._base.errors import KapitsaError

INT32 = range(-(2**31), 2**31)


def _shown(value: object) -> str:
    try:
        return " ".join(reprlib.repr(value).split())
    except ValueError:  # Python refuses to print thousands of digits
        return "a number too long to show"


def wrong_type(name: str, expected: str, value: object) -> KapitsaError:
    return KapitsaError(f"{name} must be {expected}, not {_shown(value)}")


def integer(name: str, value: Any, allowed: range = INT32) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(name, "a whole number", value) from None
    if isinstance(value, bool):
        raise wrong_type(name, "a whole number", value)
    if number not in allowed:
        if allowed is INT32:
            raise KapitsaError(f"{name} is out of range: {_shown(number)}")
        raise wrong_type(name, f"from {allowed[0]} to {allowed[-1]}", number)
    return number


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise wrong_type(name, "a number that fits a float", value) from None


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise wrong_type(name, "True or False", value)
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise KapitsaError(f"{name} is not valid Unicode at character {error.start}") from None
    return value


def location(name: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path:
        raise wrong_type(name, "a hub id or a path", value)
    if isinstance(value, os.PathLike) and not path.startswith(("/", "~", ".")):
        path = f"./{path}"  # never a hub id or a keyword
    return text(name, path)


def is_list(values: object, any_order: bool = False) -> bool:
    """Text and bytes can be iterated too, and so can a set, but not in its writer's order."""
    if isinstance(values, str | bytes | bytearray | Mapping):
        return False
    return isinstance(values, Iterable) and (any_order or not isinstance(values, set | frozenset))


def items(name: str, values: Any, any_order: bool = False) -> list[Any]:
    if not is_list(values, any_order):
        raise wrong_type(name, "a list", values)
    try:
        iterator = iter(values)
    except TypeError:  # an array without dimensions
        raise wrong_type(name, "a list", values) from None
    return list(iterator)


def integers(name: str, values: object, any_order: bool = False) -> list[int]:
    return [integer(f"each item of {name}", value) for value in items(name, values, any_order)]


def reals(name: str, values: object) -> list[float]:
    return [real(f"each item of {name}", value) for value in items(name, values)]


def choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise wrong_type(name, "one of " + ", ".join(map(repr, choices)), value)
    return value
