"""A dict given key by key: --hf-overrides.rope_scaling.factor 4."""

from typing import Any

from tokenmill.config.flags import json_or_text


def with_entry(mapping: Any, path: str, value: Any) -> dict[str, Any]:
    """A copy with `value` at the dotted `path`. A path that ends in + adds to a list, from words between commas."""
    entries = dict(mapping) if isinstance(mapping, dict) else {}
    key, dot, rest = path.partition(".")
    if dot:
        entries[key] = with_entry(entries.get(key), rest, value)
    elif key.endswith("+"):
        added = [json_or_text(word) for word in value.split(",")] if isinstance(value, str) else value
        entries[key[:-1]] = _listed(entries.get(key[:-1], [])) + _listed(added)
    else:
        entries[key] = value
    return entries


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
