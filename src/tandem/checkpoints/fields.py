"""Typed, bounded reads from a config that nobody has vouched for."""

from collections.abc import Mapping
from typing import Any

from tandem.checkpoints.files import brief
from tandem.errors import CheckpointError


class Fields:
    """A null counts as absent. A read without a default requires the field."""

    def __init__(self, values: Mapping[str, Any], source: object) -> None:
        self.values = values
        self.source = source

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: {cause}")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def integer(self, key: str, most: int, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self._invalid(key, value, f"a whole number from {least} to {most:,}")
        return value

    def positive(self, key: str, default: float | None = None, most: float = 1e12) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-20 <= value <= most:
            raise self._invalid(key, value, f"a positive number up to {most:g}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, int) or value not in (0, 1):
            raise self._invalid(key, value, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self._invalid(key, value, "a string")
        return value

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self._invalid(key, value, "an object")
        return value

    def _invalid(self, key: str, value: object, expected: str) -> CheckpointError:
        if value is None:
            return self.error(f"{key} is missing")
        return self.error(f"{key} must be {expected}, not {brief(value)}")
