"""Writing grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from tokenmill.text.grammar.schema import JsonStyle, read_schema
from tokenmill.text.grammar.vocabulary import tag_tokens
from tokenmill.text.tokenizer import Tokenizer

_USUAL_STYLE = JsonStyle()


class Tag(NamedTuple):
    trigger: str  # which `begin` begins with
    begin: str
    body: str  # an expression
    end: str


def json_of(schema: Any, parameter: str, style: JsonStyle = _USUAL_STYLE) -> str:
    return f"%json {json.dumps(read_schema(schema, parameter, style), ensure_ascii=False)}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def pattern(regex: str) -> str:
    r"""\d is 0 to 9 only, as nearly everyone who writes it means."""
    return f"/{regex_to_lark(regex, 'd')}/" if regex else '""'


def literal(text: str, tokenizer: Tokenizer) -> str:
    """Spells the text as the model would: a tag that has a token of its own, as that token."""
    tags = {tag: token_id for tag, token_id in tag_tokens(tokenizer).items() if tag in text}
    longest_first = sorted(tags, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if tags else [text]
    return " ".join(f"<[{tags[part]}]>" if part in tags else quoted(part) for part in parts if part) or '""'


class Rules:
    """A grammar in the making. Its methods return expressions."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lines = ["ANY_TEXT: /(?s:.*)/"]

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def named(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self.define(name + attributes, body)
        return name

    def define(self, name: str, body: str) -> None:
        """For a rule that refers to itself."""
        self._lines.append(f"{name}: {body}")

    def literal(self, text: str) -> str:
        return literal(text, self._tokenizer)

    def text_up_to(self, marker: str) -> str:
        """Free text, and the marker where it first comes: as its own tokens, or spelt out."""
        spelt = self.named(f"ANY_TEXT {quoted(marker)}", "[lazy]")
        own = self.literal(marker)
        return self.named(f"{spelt} | ANY_TEXT {own}") if "<[" in own and own != quoted(marker) else spelt

    def text_with(self, tags: Sequence[Tag], *, at_least_one: bool = False, only_one: bool = False) -> str:
        """With `at_least_one`, no text comes before the first tag; with `only_one`, none after it."""
        rests: dict[str, list[str]] = {}
        for tag in tags:
            rest = f"{self.literal(tag.begin.removeprefix(tag.trigger))} {self.named(tag.body)} {self.literal(tag.end)}"
            rests.setdefault(tag.trigger, []).append(rest)
        after = {trigger: self.named(" | ".join(each)) for trigger, each in rests.items()}
        later = self.named(" | ".join(f"{self.text_up_to(trigger)} {rest}" for trigger, rest in after.items()))
        if not at_least_one:
            return self.named(f"{later} | ANY_TEXT" if only_one else f"{later}* ANY_TEXT")
        first = self.named(" | ".join(f"{self.literal(trigger)} {rest}" for trigger, rest in after.items()))
        return first if only_one else self.named(f"{first} {later}* ANY_TEXT")
