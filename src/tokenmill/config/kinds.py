"""The kinds of value that an option takes: how each is described, checked and read from a command line."""

import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal

from tokenmill import checks

# What follows a flag: nothing, one word, a word or none, several words, or one word each time that it is repeated.
Form = Literal["switch", "value", "optional", "list", "repeated"]


@dataclass(frozen=True)
class Kind:
    description: str  # completes "<option> must be ..."
    normalise: Callable[[Any], Any]  # raises ValueError or TypeError for a value of another kind
    parse: Callable[[str], Any] = str  # a flag's text, into what `normalise` takes
    form: Form = "value"
    unset: tuple[str, ...] = ("None",)  # a flag's texts that stand for the default


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def integer(minimum: int, maximum: int = checks.INT32_MAX) -> Kind:
    return Kind(
        f"an integer from {minimum} to {maximum}", lambda value: checks.integer("", value, minimum, maximum), int
    )


def choice(*names: str, **aliases: str) -> Kind:
    spellings = {name: name for name in names} | aliases

    def normalise(value: Any) -> str:
        spelling = str(value).lower().removeprefix("torch.")  # a torch.dtype prints as its name
        _require(spelling in spellings)
        return spellings[spelling]

    return Kind(f"one of {', '.join(spellings)}", normalise)


def nullable(kind: Kind) -> Kind:
    """Its flag also takes what a template writes for an unset value."""
    return replace(kind, unset=(*kind.unset, "", "null"))


def _size(value: Any) -> int:
    """vLLM's suffixes: k, m, g and t are powers of 1000, and their capitals are powers of 1024."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", value.strip())
        if match:
            base = 1024 if match[2].isupper() else 1000
            value = Decimal(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1)
        value = int(value)
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return checks.integer("", value, 1, 2**63 - 1)


def _length(value: Any) -> int | None:
    return None if value in ("auto", "-1", -1) else _size(value)


def _number(value: Any) -> float:
    return checks.number("", value, -sys.float_info.max, sys.float_info.max)


def _positive_number(value: Any) -> float:
    _require(_number(value) > 0)
    return float(value)


def _fraction(value: Any) -> float:
    _require(_positive_number(value) <= 1)
    return float(value)


def _text(value: Any) -> str:
    text = checks.text("", os.fspath(value))
    _require(text and "\0" not in text)
    return text


def _texts(value: Any) -> list[str]:
    return [_text(each) for each in ([value] if isinstance(value, str) else checks.items("", value, "strings"))]


def _keys(value: Any) -> list[str]:
    keys = [key.strip() for key in _texts(value)]  # a secret from a file often ends in a line break; a header cannot
    _require(all(key and key.isprintable() for key in keys))
    return keys


def _json_or_commas(text: str) -> Any:
    if text.lstrip().startswith("["):
        return json.loads(text)
    return [word.strip() for word in text.split(",") if word.strip()]


def _token(value: Any) -> str | bool:
    return value if isinstance(value, bool) else _text(value)


def _device(value: Any) -> str:
    name = str(value).lower()  # a torch.device prints as its name
    _require(re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name))
    return name


def _cards(value: Any) -> list[int] | None:
    listed = [value] if isinstance(value, int) else checks.items("", value, "numbers")
    return [checks.integer("", int(each) if isinstance(each, str) else each, 0, 99) for each in listed] or None


def _mapping(value: Any) -> dict[str, Any]:
    _require(isinstance(value, Mapping) and all(isinstance(key, str) for key in value))
    return dict(value)


def json_or_counts(text: str) -> Any:
    """Older vLLM takes image=4,video=0."""
    if text.lstrip().startswith("{"):
        return json.loads(text)
    return {name.strip(): int(count) for name, count in (pair.split("=") for pair in text.split(","))}


def _media_counts(value: Any) -> dict[str, int] | None:
    """vLLM also takes a count within a dict, beside sizes for its trial run."""
    counts = {}
    for medium, limit in _mapping(json_or_counts(value) if isinstance(value, str) else value).items():
        _require(medium in ("image", "video", "audio"))
        count = limit.get("count") if isinstance(limit, Mapping) else limit
        if count is not None:
            counts[medium] = checks.integer("", count, 0, checks.INT32_MAX)
    return counts or None


SWITCH = Kind("true or false", lambda value: checks.switch("", value), form="switch")
POSITIVE = Kind("a positive integer", integer(1).normalise, int)
NUMBER = Kind("a number", _number, float)
AMOUNT = Kind("a number, 0 or more", lambda value: checks.number("", value, 0, 2**32), float)
POSITIVE_NUMBER = Kind("a positive number", _positive_number, float)
FRACTION = Kind("a number above 0 and at most 1", _fraction, float)
SIZE = Kind("a positive integer (8k is 8000, 8K is 8192)", _size)
LENGTH = Kind("auto or a positive integer (32k is 32000, 32K is 32768)", _length)
TEXT = Kind("a non-empty string", _text)
DRAFTER = Kind(  # to YAML, vLLM's [ngram] without quotes is a list
    TEXT.description, lambda value: "[ngram]" if value == ["ngram"] else _text(value)
)
TOKEN = Kind("a string, true or false", _token, form="optional")
TEXT_OR_EMPTY = Kind("a string", lambda value: None if value == "" else _text(value))
SECONDS = Kind("a number of seconds from 0 to 1000000", lambda value: checks.number("", value, 0, 1e6), float)
NAMES = Kind("one or more non-empty names", _texts, form="list")
KEYS = Kind("one or more keys, each printable and not empty", _keys, form="list")
IMPORT_PATHS = Kind("a name such as module.name", _texts, form="repeated")
STRINGS = Kind("a list of strings, in JSON or separated by commas", _texts, _json_or_commas)
DEVICE = Kind("auto, cpu, cuda or cuda:N", _device)
CARDS = Kind("a list of card numbers, such as 2,3", _cards, _json_or_commas)
MAPPING = Kind("a dict", _mapping, json.loads)
MAPPING_OR_JSON = Kind(
    "a dict", lambda value: _mapping(json.loads(value) if isinstance(value, str) else value), json.loads
)
MEDIA_COUNTS = Kind('a dict of counts, such as {"image": 4}', _media_counts, json_or_counts)
MAPPING_OR_FUNCTION = Kind(
    "a dict or a function", lambda value: value if callable(value) else _mapping(value), json.loads
)
