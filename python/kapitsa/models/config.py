"""Checked access to the values in a config.json."""

from typing import Any

from kapitsa import _checks
from kapitsa._errors import KapitsaError

_LEAST, _MOST = 1e-30, 1e30  # well inside what the decoder's single precision holds


class Config:
    """A null counts as missing, and a missing value is an error unless there is a default."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def get(self, key: str, default: object = None) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise KapitsaError(f"config.json has no {key}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        return _checks.integer(f"{key} in config.json", self.get(key, default), range(1, 2**31))

    def positive(self, key: str, default: float | None = None) -> float:
        value = _checks.real(f"{key} in config.json", self.get(key, default))
        if not _LEAST <= value <= _MOST:
            raise KapitsaError(
                f"{key} in config.json must be from {_LEAST} to {_MOST}, not {value}"
            )
        return value

    def flag(self, key: str) -> bool:
        return _checks.flag(f"{key} in config.json", self.get(key, False))

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise _checks.wrong_type(f"{key} in config.json", "an object", value)
        return value
