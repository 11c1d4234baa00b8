"""A request's constraint, under any of the spellings that vLLM has had."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from tokenmill.errors import ValidationError
from tokenmill.structured import KINDS, StructuredOutputsParams, as_structured


class JsonSchemaFormat(Struct):
    """Every schema is enforced, `strict` or not."""

    schema: dict[str, Any] | bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"] | UnsetType = UNSET
    json_schema: JsonSchemaFormat | None = None
    schema: dict[str, Any] | None = None  # llama.cpp's place for it
    structures: list[Any] | None = None
    triggers: list[Any] | None = None
    format: dict[str, Any] | None = None


class ConstraintFields(Struct, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = None


def constraint_field(body: ConstraintFields) -> str | None:
    """The first field that asks for a constraint."""
    return next(iter(_asked(body)), None)


def structured_outputs_of(body: ConstraintFields) -> StructuredOutputsParams | None:
    asked = _asked(body)
    if len(asked) > 1:
        first, second, *_ = asked
        raise ValidationError(f"{first} and {second} each constrain the reply. Remove one.", parameter=second)
    if not asked:
        return None
    ((name, fields),) = asked.items()
    old = {"whitespace_pattern": body.guided_whitespace_pattern, "backend": body.guided_decoding_backend}
    settings = {key: value for key, value in (old | (body.structured_outputs or {})).items() if value is not None}
    try:
        return as_structured(name, settings | fields)
    except ValidationError as error:
        raise ValidationError(str(error), parameter=name) from None


def _asked(body: ConstraintFields) -> dict[str, dict[str, Any]]:
    """By field. `structured_outputs` may hold only settings, for a constraint in another field."""
    asked = {"response_format": _of_format(body.response_format)} if body.response_format else {}
    own = body.structured_outputs or {}
    asked["structured_outputs"] = {kind: own[kind] for kind in KINDS if own.get(kind) not in (None, False)}
    if own and not asked["structured_outputs"] and not own.keys() <= vars(StructuredOutputsParams).keys():
        asked["structured_outputs"] = own  # a misspelling, which is then refused by name
    for kind in ("json", "regex", "choice", "grammar"):
        if (value := getattr(body, f"guided_{kind}")) not in (None, "", []):  # some clients send those for none
            asked[f"guided_{kind}"] = {kind: value}
    if body.structural_tag:
        asked["structural_tag"] = {"structural_tag": body.structural_tag}
    return {name: fields for name, fields in asked.items() if fields}


def _of_format(given: ResponseFormat) -> dict[str, Any]:
    schema = given.schema if given.json_schema is None else given.json_schema.schema
    if given.type is UNSET and given != ResponseFormat():
        raise ValidationError(
            "response_format has no type. Set it to 'json_schema' or 'structural_tag'.", parameter="response_format"
        )
    if given.type == "json_schema" and schema is None:
        raise ValidationError(
            "response_format of type 'json_schema' needs json_schema.schema. Add it, or use the type 'json_object'.",
            parameter="response_format",
        )
    if given.type == "structural_tag":
        parts = {"structures": given.structures, "triggers": given.triggers, "format": given.format}
        return {"structural_tag": {"type": given.type} | {key: part for key, part in parts.items() if part is not None}}
    if given.type in ("text", UNSET):
        return {}
    return {"json_object": True} if schema is None else {"json": schema}
