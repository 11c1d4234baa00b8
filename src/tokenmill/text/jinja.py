"""The sandbox in which chat templates run, with the extras that transformers gives them."""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.checks import one_line
from tokenmill.errors import ValidationError


class Verbatim(str):
    """Text that a template's `tojson` leaves as it is."""


def render(source: str, variables: dict[str, Any]) -> str:
    template = _compile(source)
    try:
        return template.render(variables)
    except Exception as error:  # a template is a program, and can fail as any program does
        raise ValidationError(
            f"The chat template failed on these messages ({one_line(error)}). Change them, or pass another template.",
            parameter="messages",
        ) from None


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationBlock]
    )
    environment.filters["tojson"] = _to_json
    try:
        return environment.from_string(source, {"raise_exception": _raise_exception, "strftime_now": _strftime_now})
    except jinja2.TemplateSyntaxError as error:
        raise ValidationError(
            f"The chat template is not valid Jinja ({one_line(error.message)}). Mend its line {error.lineno}.",
            parameter="chat_template",
        ) from None


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    if isinstance(value, Verbatim):
        return value
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
