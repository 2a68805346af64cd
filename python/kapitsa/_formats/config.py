"""Checked access to the values in a config.json, or in the metadata that stands for one."""

from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError

_LEAST, _MOST = 1e-30, 1e30  # well inside what the decoder's single precision holds


class Config:
    """A null counts as missing, and a missing value is an error unless there is a default."""

    def __init__(self, values: dict[str, Any], source: str = "config.json") -> None:
        self.source = source
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()  # for the rare key where they differ

    def merged(self, values: dict[str, Any]) -> "Config":
        """With these values laid over its own."""
        nulls = dict.fromkeys([*self.nulls, *values])
        return Config(nulls | self.values | Config(values).values, self.source)

    def with_defaults(self, values: dict[str, Any]) -> "Config":
        return Config(dict.fromkeys(self.nulls) | values | self.values, self.source)

    def get(self, key: str, default: object = None) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise KapitsaError(f"{self.source} has no {key}")
        return value

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def size(self, key: str, default: int | None = None, allowed: range = range(1, 2**31)) -> int:
        return checks.integer(f"{key} in {self.source}", self.get(key, default), allowed)

    def positive(self, key: str, default: float | None = None) -> float:
        value = checks.real(f"{key} in {self.source}", self.get(key, default))
        if not _LEAST <= value <= _MOST:
            raise KapitsaError(
                f"{key} in {self.source} must be from {_LEAST} to {_MOST}, not {value}"
            )
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return checks.flag(f"{key} in {self.source}", self.get(key, default))

    def flags(self, key: str, count: int) -> list[bool]:
        """One for each layer, as booleans or as 0 and 1."""
        items = checks.items(name := f"{key} in {self.source}", self.get(key))
        if len(items) < count or any(item not in (0, 1) for item in items):
            raise checks.wrong_type(name, f"a 0 or a 1 for each of {count} layers", items)
        return [bool(item) for item in items[:count]]

    def refuse(self, key: str) -> None:
        """For a setting that changes the maths, and that is not implemented."""
        if key in self:
            raise KapitsaError(f"{key} in {self.source} is not supported for this family")

    def texts(self, key: str) -> list[str]:
        items = checks.items(f"{key} in {self.source}", self.get(key))
        return [checks.text(f"each of {key} in {self.source}", item) for item in items]

    def layer_types(self, layers: int, *supported: str) -> list[str]:
        kinds = self.texts("layer_types")
        if len(kinds) != layers:
            raise KapitsaError(f"layer_types lists {len(kinds)} layers, but there are {layers}")
        for kind in kinds:
            if kind not in supported:
                only = " and ".join(supported)
                raise KapitsaError(f"layers of type {kind} are not supported: only {only}")
        return kinds

    def architecture(self) -> str:
        """Its class in transformers, or an empty string."""
        listed = self.values.get("architectures")
        return str(listed[0]) if isinstance(listed, list) and listed else ""

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise checks.wrong_type(f"{key} in {self.source}", "an object", value)
        return value
