"""Checked access to the settings that several formats spell alike."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, Literal

from tokenmill.checks import INT32_MAX
from tokenmill.config.entries import Entries
from tokenmill.config.quantisation_scheme import HEAD, Rule

GROUP_MULTIPLE = 16  # the kernels' smallest group
_GROUP_SIZES = range(GROUP_MULTIPLE, INT32_MAX, GROUP_MULTIPLE)
PLAIN_HEAD = Rule(f"{HEAD}$", None)


def section(parent: Entries, name: str, values: Any) -> Entries:
    if not isinstance(values, dict):
        raise parent.error(f"{name} must be a JSON object, not {reprlib.repr(values)}")
    return Entries(values, parent.origin, parent.remedy)


def sections(parent: Entries, key: str) -> dict[str, Entries]:
    values = section(parent, key, parent.get(key, default={})).values
    return {name: section(parent, f"{key}[{name!r}]", each) for name, each in values.items()}


def respelt(settings: Entries, spellings: Mapping[str, str]) -> Entries:
    """`spellings` leads from a key's other name to the one that is read, which wins where both are there."""
    others = {key: settings.values[other] for other, key in spellings.items() if other in settings.values}
    return Entries(others | dict(settings.values), settings.origin, settings.remedy)


def one_of(settings: Entries, key: str, default: str | None, *allowed: str) -> str:
    value = settings.get(key, default=default)
    if value is None:
        raise settings.error(f"{key} is missing, so the quantised weights cannot be read")
    if str(value).lower() not in allowed:
        raise settings.error(f"{key}={reprlib.repr(value)} is not supported (only {', '.join(allowed)})")
    return str(value).lower()


def integer_code(settings: Entries, key: str) -> Literal["int4", "int8"]:
    return "int4" if one_of(settings, key, None, "4", "8") == "4" else "int8"


def group_size(settings: Entries, default: int) -> int | None:
    size = settings.get("group_size", default=default)
    if size == -1:
        return None
    if not isinstance(size, int) or size not in _GROUP_SIZES:
        raise settings.error(f"group_size={reprlib.repr(size)} is not supported (only -1 and multiples of 16)")
    return size


def block_shape(settings: Entries, key: str) -> tuple[int, int]:
    """(outputs, inputs)"""
    match settings.get(key):
        case [int(rows), int(columns)] if 0 < rows <= INT32_MAX and columns in _GROUP_SIZES:
            return rows, columns
        case other:
            raise settings.error(f"{key}={reprlib.repr(other)} is not supported (only [rows, a multiple of 16])")


def names(settings: Entries, key: str) -> list[str]:
    values = settings.get(key, default=[])
    if not isinstance(values, list) or not all(isinstance(each, str) for each in values):
        raise settings.error(f"{key} must be a list of names, not {reprlib.repr(values)}")
    return values


def pattern(settings: Entries, text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise settings.error(f"{reprlib.repr(text)} is not a regular expression ({error})") from None
    return text


def exclusions(settings: Entries, *keys: str) -> list[Rule]:
    """Modules left in 16 bits, each named by whole parts of its path, perhaps with wildcards."""
    parts = [re.escape(name).replace(r"\*", ".*") for key in keys for name in names(settings, key)]
    return [Rule(rf"(.*\.)?{part}(\.|$)", None) for part in parts]
