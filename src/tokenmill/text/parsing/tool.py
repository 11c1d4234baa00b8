"""A function that the model may call, and what a format needs to know of its schema."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

NAME_CHARACTERS = r"[\w.:/-]"
NAME_RUN = re.compile(f"{NAME_CHARACTERS}*")

ANY_TYPE = frozenset(("string", "number", "boolean", "null", "array", "object"))  # an integer is a number here
_TYPE_OF_VALUE = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_LISTING_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
_MAX_BRANCHES = 256  # visited in one parameter's schema, whose references may form a loop


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # a JSON Schema, which nothing has checked
    strict: bool = False

    @property
    def schema(self) -> dict[str, Any]:
        """What a grammar holds the arguments to: an object, with no parameter but those listed."""
        closed = {"additionalProperties": False} if self._lists_all() else {}
        return closed | self.parameters | {"type": "object"}

    def loosened(self) -> "Tool":
        """With only its parameters' names and types, which any grammar can enforce."""
        if not self._lists_all():
            return Tool(self.name, {"type": "object"})
        types = {key: self.types_of(key) or ANY_TYPE for key in self.parameters.get("properties", {})}
        properties = {key: {"type": sorted(each)} for key, each in types.items()}
        return Tool(self.name, {"properties": properties, "required": self.parameters.get("required", [])})

    def listed(self) -> dict[str, Any] | None:
        """Each parameter's schema, able to stand alone. None unless those and `required` say all that there is."""
        if not self._lists_all():
            return None
        inside = tuple(f"#/{key}/" for key in _DEFINITIONS if key in self.parameters)
        if not all(reference.startswith(inside) for reference in _references(self.parameters)):
            return None
        return {key: self.standing_alone(each) for key, each in self.parameters.get("properties", {}).items()}

    def standing_alone(self, part: Any) -> Any:
        """A part of the schema, with the definitions if it refers to any."""
        definitions = {key: self.parameters[key] for key in _DEFINITIONS if key in self.parameters}
        return part | definitions if isinstance(part, dict) and _references(part) else part

    def types_of(self, key: str) -> frozenset[str]:
        """The JSON types that a parameter may have. One that the schema does not list is taken for a string."""
        branches = self._branches(key)
        return frozenset().union(*map(_types, branches)) if branches else frozenset(["string"])

    def strings_of(self, key: str) -> list[str] | bool:
        """For a parameter that is a string or null: its choices. True for any string, among any plain types."""
        choices: list[str] = []
        is_free, branches = False, self._branches(key)
        for branch in branches:
            keywords, types = branch.keys() - _ANNOTATIONS - {"type"}, _types(branch)
            if keywords and (keywords not in ({"enum"}, {"const"}) or not types <= {"string", "null"}):
                return False
            is_free |= not keywords and "string" in types
            choices += [each for each in _choices(branch) or () if isinstance(each, str) and "string" in types]
        if self.types_of(key) <= {"string", "null"}:
            return is_free or choices or False
        # Bare text such as 1.5 is read as a number where an integer is allowed, and would then be neither.
        return is_free and not any("integer" in str(each.get("type")) for each in branches)

    def surely_takes(self, key: str, value: bool | None) -> bool:
        """Whether a parameter takes the value by its type alone."""
        kind = _TYPE_OF_VALUE.get(type(value), "null")
        return any(each.keys() - _ANNOTATIONS <= {"type"} and kind in _types(each) for each in self._branches(key))

    def _lists_all(self) -> bool:
        schema = self.parameters
        properties, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", bool(schema) and "properties" not in schema)
        return (
            schema.keys() <= _LISTING_KEYWORDS
            and others is False
            and isinstance(properties, dict)
            and all(isinstance(each, dict) for each in properties.values())
            and isinstance(required, list)
            and all(isinstance(key, str) and key in properties for key in required)
        )

    def _branches(self, key: str) -> list[dict[str, Any]]:
        """A parameter's alternatives. Keywords that stand beside a reference or a union are kept in each."""
        properties = self.parameters.get("properties")
        pending = [properties[key]] if isinstance(properties, dict) and key in properties else []
        branches: list[dict[str, Any]] = []
        for _ in range(_MAX_BRANCHES):
            if not pending:
                return branches
            schema = each if isinstance(each := pending.pop(), dict) else {}
            keyword = next((each for each in ("$ref", "anyOf", "oneOf", "allOf") if each in schema), None)
            if keyword is None:
                branches.append(schema)
                continue
            parts = [self.follow(schema[keyword])] if keyword == "$ref" else schema[keyword]
            rest = {name: value for name, value in schema.items() if name != keyword}
            if keyword in ("oneOf", "allOf") or rest.keys() - _ANNOTATIONS:
                rest["intersected"] = True  # no real keyword: the branch alone no longer tells what is valid
            pending += [rest | part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else [{}]
        return [{}]

    def follow(self, reference: object) -> Any:
        target: Any = self.parameters
        for step in unquote(str(reference)).split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~"), {}) if isinstance(target, dict) else {}
        return target


def keywords_of(schema: dict[str, Any]) -> set[str]:
    """Those that restrict a value."""
    return schema.keys() - _ANNOTATIONS - set(_DEFINITIONS)


def _choices(schema: dict[str, Any]) -> list[Any] | None:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else None


def _types(schema: dict[str, Any]) -> frozenset[str]:
    named = schema.get("type", [])
    names = {"number" if each == "integer" else str(each) for each in (named if isinstance(named, list) else [named])}
    types = ANY_TYPE & names or ANY_TYPE
    choices = _choices(schema)
    return types if choices is None else types & {_TYPE_OF_VALUE.get(type(each), "null") for each in choices}


def _references(schema: object) -> list[str]:
    if isinstance(schema, dict):
        own = [schema["$ref"]] if isinstance(schema.get("$ref"), str) else []
        return own + _references(list(schema.values()))
    return [reference for each in schema for reference in _references(each)] if isinstance(schema, list) else []
