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


def check_switch(name: str) -> None:
    """Apart from `switch`, which an import calls, and an import must not fail."""
    word = (setting(name) or "0").strip().lower()
    if not (word.isdecimal() or word in _OFF + _ON):
        raise ValidationError(f"TOKENMILL_{name} (or VLLM_) is {word!r}; set it to 1 or 0.")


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
