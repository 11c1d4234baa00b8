"""Environment variables, each under our prefix and under vLLM's."""

import math
import os
from contextlib import suppress
from pathlib import Path

from tokenmill.errors import ValidationError

_OFF, _ON = ("0", "false", "f", "no", "n", "off"), ("true", "t", "yes", "y", "on")


def setting(name: str) -> str | None:
    """TOKENMILL_<name>, else VLLM_<name>. An empty variable counts as unset."""
    return os.environ.get(f"TOKENMILL_{name}") or os.environ.get(f"VLLM_{name}") or None


def switch(name: str, *, default: bool = False) -> bool:
    value = setting(name)
    return default if value is None else value.strip().lower() not in _OFF


def has_unknown_word(name: str) -> bool:
    """Of a switch, which such a word turns on."""
    word = (setting(name) or "0").strip().lower()
    return not (word.isdecimal() or word in _OFF + _ON)


def cache_root() -> Path:
    """It may begin with `~`."""
    return Path(setting("CACHE_ROOT") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenmill"))


def seconds_setting(name: str) -> float | None:
    if (value := setting(name)) is None:
        return None
    with suppress(ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise ValidationError(f"TOKENMILL_{name} (or VLLM_) must be a positive number of seconds, not {value!r}.")
