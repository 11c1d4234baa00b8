"""Checked access to the entries of config.json and generation_config.json."""

import reprlib
from collections.abc import Mapping
from typing import Any

from tokenmill.config import kinds
from tokenmill.errors import ModelError


class Entries:
    """An absent or null entry takes the default. One of the wrong kind is an error that names it."""

    def __init__(self, values: Mapping[str, Any], origin: str, remedy: str) -> None:
        self.values = values
        self.origin = origin
        self.remedy = remedy
        self.keys_read: set[str] = set()

    def with_values(self, values: Mapping[str, Any]) -> "Entries":
        """The same file, respelt. What is read there counts as read here."""
        respelt = Entries(values, self.origin, self.remedy)
        respelt.keys_read = self.keys_read
        return respelt

    def get(self, key: str, kind: kinds.Kind | None = None, default: Any = None) -> Any:
        self.keys_read.add(key)
        value = self.values.get(key)
        if value is None:
            return default
        try:
            return value if kind is None else kind.normalise(value)
        except (TypeError, ValueError):
            raise self.error(f"{key} must be {kind and kind.description}, not {reprlib.repr(value)}") from None

    def count(self, key: str, default: int) -> int:
        return int(self.get(key, kinds.POSITIVE, default))

    def number(self, key: str, default: float) -> float:
        return float(self.get(key, kinds.POSITIVE_NUMBER, default))

    def switch(self, key: str, default: bool) -> bool:
        return bool(self.get(key, kinds.SWITCH, default))

    def require_neutral(self, key: str, *neutral: Any) -> None:
        """Refuse a setting that would change results and that the engine does not implement."""
        value = self.get(key)
        if value is not None and value not in neutral:
            raise self.error(f"{repr(key)[1:-1]}={reprlib.repr(value)} is not supported")

    def error(self, problem: str) -> ModelError:
        return ModelError(f"In {self.origin}, {problem}; {self.remedy}.")
