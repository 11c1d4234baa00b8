"""Checks of single values that come from a user. Each returns the value as a plain Python type, or names its fault."""

import difflib
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import is_dataclass
from typing import Any

from tokenmill.errors import ValidationError

INT32_MAX = 2**31 - 1


def refusal(name: str, requirement: str, value: object) -> ValidationError:
    return ValidationError(f"{name} must be {requirement}, not {_shown(value)}.", parameter=name)


def _shown(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number that large"
    if is_dataclass(value) and not isinstance(value, type):  # the two ends of its fields would say less
        return f"an object of class {type(value).__name__}"
    return one_line(reprlib.repr(value))


def unknown_name(name: object, what: str, known: Collection[str]) -> ValidationError:
    nearest = difflib.get_close_matches(str(name), known, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else "Remove it."
    return ValidationError(f"{name!r} is not {what}. {remedy}", parameter=str(name))


def one_line(message: object) -> str:
    return " ".join(str(message).split())


def integer(name: str, value: object, lowest: int, highest: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
        raise refusal(name, f"an integer from {lowest} to {highest}", value)
    return int(value)


def number(name: str, value: Any, lowest: float, highest: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise refusal(name, "a number", value)
    if value < lowest or not value <= highest:  # NaN fails the second comparison
        raise refusal(name, f"a number from {lowest:g} to {highest:g}", value)
    return float(value)


def switch(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Number | bool) and hasattr(value, "tolist"):  # numpy's bool
        value = value.tolist()
    if value not in (True, False):
        raise refusal(name, "True or False", value)
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise refusal(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValidationError(
            f"{name} is not valid Unicode: character {error.start} is a lone surrogate. Remove or replace it.",
            parameter=name,
        ) from None
    return str(value)


def items(name: str, value: object, of: str) -> list[Any]:
    """A new list from a list, a tuple, an array, a tensor or any other iterable that is not text or a mapping."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise refusal(name, f"a list of {of}", value)
    return list(value)


def token_ids(name: str, value: object, vocab_size: int = INT32_MAX) -> list[int]:
    ids = items(name, value, of="token ids")
    if list(map(type, ids)).count(int) < len(ids):  # long prompts are common, so plain integers skip the check of each
        if strays := [each for each in ids if isinstance(each, bool) or not isinstance(each, numbers.Integral)]:
            raise refusal(name, "made of integer token ids", strays[0])
        ids = [int(each) for each in ids]
    if ids and (lowest := min(ids)) < 0:
        raise refusal(name, "made of token ids, which start at 0", lowest)
    if ids and (highest := max(ids)) >= vocab_size:
        bounds = "" if vocab_size == INT32_MAX else f", 0 to {vocab_size - 1}"
        raise refusal(name, f"made of ids in the vocabulary{bounds}", highest)
    return ids
