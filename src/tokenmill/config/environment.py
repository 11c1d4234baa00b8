"""Environment variables, each under our prefix and under vLLM's."""

import os


def setting(name: str) -> str | None:
    """TOKENMILL_<name>, else VLLM_<name>. An empty variable counts as unset."""
    return os.environ.get(f"TOKENMILL_{name}") or os.environ.get(f"VLLM_{name}") or None


def switch(name: str, *, default: bool = False) -> bool:
    value = setting(name)
    return default if value is None else value.strip().lower() not in ("0", "false", "no", "off")
