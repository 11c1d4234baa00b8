"""Gemma 4: <|tool_call>call:NAME{KEY:<|"|>STRING<|"|>,KEY:[1,true]}<tool_call|>

Keys are bare and sorted, and strings have no escapes. Where that cannot carry a schema exactly, the grammar has the
model write the value as JSON.
"""

import re
from collections.abc import Sequence
from typing import Any

from tokenmill.text import gemma
from tokenmill.text.gemma import CALL, CALL_END, QUOTE, RESULT
from tokenmill.text.grammar.lark import quoted
from tokenmill.text.parsing.calls import Calls
from tokenmill.text.parsing.format import TaggedFormat
from tokenmill.text.parsing.grammar import CallRules
from tokenmill.text.parsing.scanner import BLANKS, MismatchError, Reading
from tokenmill.text.parsing.tool import NAME_RUN, Tool, keywords_of
from tokenmill.text.parsing.values import JSON_WORD, PYTHON_WORDS, Values, escaped

_KEY_RUN, _WORD_RUN = re.compile(r"[^:,{}\[\]<]*"), re.compile(r"[^,{}\[\]<]*")
_PLAIN_KEY = r"[A-Za-z0-9_$@.-]+"
_MAX_DEPTH, _MAX_COUNT = 16, 1000  # of nesting, and of a bound on items or characters; past them, values are JSON


class Gemma4(TaggedFormat):
    triggers = (CALL,)
    other_tags = (CALL_END, QUOTE)
    reply_ends = (RESULT,)

    def is_taught_by(self, template: str) -> bool:
        return gemma.is_taught_by(template)

    def read(self, calls: Calls) -> Reading[None]:
        scanner = calls.scanner
        yield from scanner.expect(CALL)
        yield from scanner.expect_after_blanks("call:", ":")
        name = yield from scanner.run(NAME_RUN)
        yield from scanner.expect_after_blanks("{")
        calls.begin(calls.tool(name))
        yield from _Values(scanner, calls.write, python=True).members()
        calls.end()
        yield from scanner.closing(CALL_END)

    def after_triggers(self, rules: CallRules, tools: Sequence[Tool], parallel: bool) -> list[str]:
        spelling = _Spelling(rules)
        calls = [f"{quoted(f'call:{tool.name}')} {spelling.arguments(tool)}" for tool in tools]
        return [f"{rules.either(calls)} {rules.literal(CALL_END)}"]


class _Values(Values):
    """It takes JSON too, and a string that the model has left bare."""

    def value(self, depth: int = 0) -> Reading[None]:
        yield from self._scanner.blanks()
        yield from self._string() if (yield from self._scanner.sees(QUOTE)) else super().value(depth)

    def _key(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.blanks()
        if (yield from scanner.sees(QUOTE, *self._quotes)):
            yield from self._string()
        elif key := (yield from scanner.run(_KEY_RUN)).rstrip(BLANKS):
            self._write(f'"{escaped(key)}"')
        else:
            raise MismatchError
        yield from scanner.expect_after_blanks(":")
        self._write(": ")

    def _word(self) -> Reading[str]:
        if not (word := (yield from self._scanner.run(_WORD_RUN)).rstrip(BLANKS)):
            raise MismatchError
        return word if JSON_WORD.fullmatch(word) else PYTHON_WORDS.get(word) or f'"{escaped(word)}"'

    def _string(self) -> Reading[None]:
        if not (yield from self._scanner.take(QUOTE)):
            return (yield from super()._string())
        self._write('"')
        yield from self._scanner.until((QUOTE,), lambda text: self._write(escaped(text)))
        yield from self._scanner.expect(QUOTE)
        self._write('"')


class _Spelling:
    """Writes the expressions for values."""

    def __init__(self, rules: CallRules) -> None:
        self._rules = rules
        self._tool = Tool("", {})
        self._referred: dict[str, str] = {}  # within the tool
        self._any: tuple[str, str] | None = None

    def arguments(self, tool: Tool) -> str:
        self._tool, self._referred = tool, {}
        as_json = self._rules.json(tool.schema)  # which also checks the schema
        return self._object(tool.schema, 0) or as_json

    def _value(self, schema: Any, depth: int) -> str:
        own = self._own(schema, depth + 1) if isinstance(schema, dict) and depth < _MAX_DEPTH else None
        return own or self._json(schema)

    def _json(self, schema: Any) -> str:
        return self._rules.json(self._tool.standing_alone(schema))

    def _own(self, schema: dict[str, Any], depth: int) -> str | None:
        rules, keywords, kind = self._rules, keywords_of(schema), schema.get("type")
        if not keywords:
            return self._any_value_and_object()[0]
        if keywords == {"$ref"} and isinstance(reference := schema["$ref"], str):
            if reference not in self._referred:
                self._referred[reference] = self._json(schema)  # for a definition that refers to itself
                if (target := self._tool.follow(reference)) != {}:
                    self._referred[reference] = self._value(target, depth)
            return self._referred[reference]
        if keywords == {"anyOf"} and isinstance(options := schema["anyOf"], list) and options and False not in options:
            return rules.either([self._value(each, depth) for each in options])
        if keywords == {"type"} and isinstance(kind, list) and kind:
            return rules.either([self._value({"type": each}, depth) for each in kind])
        if keywords - {"type"} in ({"enum"}, {"const"}) and kind in (None, "string"):
            return self._choice(schema.get("enum", [schema.get("const")]))
        if kind == "string" and keywords <= {"type", "minLength", "maxLength"}:
            bounds = _bounds(schema, "minLength", "maxLength")
            return bounds and self._string(f"/(?s:.{{{bounds[0]},{bounds[1] or ''}}})/")
        items = schema.get("items", {})
        if kind == "array" and keywords <= {"type", "items", "minItems", "maxItems"} and isinstance(items, dict):
            bounds = _bounds(schema, "minItems", "maxItems")
            return bounds and self._list("[", self._value(items, depth), "]", *bounds)
        return self._object(schema, depth) if kind == "object" else None

    def _object(self, schema: dict[str, Any], depth: int) -> str | None:
        if keywords_of(schema) <= {"type", "additionalProperties"} and schema.get("additionalProperties", True) is True:
            return self._any_value_and_object()[1]

        def member(key: str, schema: Any) -> str | None:
            return f"{quoted(f'{key}:')} {self._value(schema, depth)}" if re.fullmatch(_PLAIN_KEY, key) else None

        if isinstance(properties := schema.get("properties"), dict):  # in the order of the template's dictsort
            schema = schema | {"properties": dict(sorted(properties.items(), key=lambda item: item[0].lower()))}
        members = self._rules.parameters(Tool("", self._tool.standing_alone(schema)), member, ",")
        return members and self._rules.named(f'"{{" {members} "}}"')

    def _choice(self, choices: object) -> str | None:
        if not isinstance(choices, list) or not choices:
            return None
        is_plain = all(isinstance(each, str) and QUOTE not in each for each in choices)
        return self._string(f"({' | '.join(map(quoted, choices))})") if is_plain else None

    def _string(self, text: str) -> str:
        """`text` is the body of a terminal."""
        rules, quote = self._rules, quoted(QUOTE)
        text = f"({text} & ~(ANY_TEXT {quote} ANY_TEXT))"
        if QUOTE not in rules.tag_tokens:
            return rules.terminal(f"{quote} {text} {quote}")
        return rules.named(f"{rules.literal(QUOTE)} {rules.terminal(text)} {rules.literal(QUOTE)}")

    def _list(self, opener: str, item: str, closer: str, least: int = 0, most: int | None = None) -> str:
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
        return self._rules.named(f"{quoted(opener)} ({item} {more}){'' if least else '?'} {quoted(closer)}")

    def _any_value_and_object(self) -> tuple[str, str]:
        if self._any is None:
            rules = self._rules
            key = rules.either([rules.terminal(f"/{_PLAIN_KEY}/"), text := self._string("ANY_TEXT")])
            whole = self._list("{", f'{key} ":" any_value', "}")
            scalar = rules.json({"type": ["number", "boolean", "null"]})
            rules.define("any_value", f"{text} | {scalar} | {whole} | {self._list('[', 'any_value', ']')}")
            self._any = "any_value", whole
        return self._any


def _bounds(schema: dict[str, Any], low: str, high: str) -> tuple[int, int | None] | None:
    least, most = schema.get(low, 0), schema.get(high, _MAX_COUNT)
    if type(least) is not int or type(most) is not int or not 0 <= least <= most <= _MAX_COUNT or not most:
        return None
    return least, schema.get(high)
