"""A request's tools and its choice among them, checked, and turned into what the parser and the grammar need."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.server import limits
from tokenmill.server.service import Service
from tokenmill.structured import StructuredOutputsParams
from tokenmill.text.grammar.lark import json_of
from tokenmill.text.grammar.schema import JsonStyle
from tokenmill.text.grammar.writing import style_of
from tokenmill.text.parsing.format import BareFormat, CallFormat
from tokenmill.text.parsing.formats import FALLBACK
from tokenmill.text.parsing.grammar import CallRules
from tokenmill.text.parsing.parser import Calling
from tokenmill.text.parsing.tool import NAME_CHARACTERS, Tool
from tokenmill.text.tokenizer import Tokenizer

_NAME = re.compile(f"{NAME_CHARACTERS}{{1,{limits.MAX_TOOL_NAME_CHARACTERS}}}")


@dataclass(frozen=True)
class ToolUse:
    mode: Literal["auto", "required", "named"]
    tools: dict[str, Tool]  # those that may be called, by name
    parallel: bool

    @property
    def is_forced(self) -> bool:
        return self.mode != "auto"

    def format_for(self, service: Service, template: str, prompt: str) -> CallFormat:
        found = service.call_format(template)
        if self.is_forced:
            return found or FALLBACK
        if service.args.enable_auto_tool_choice is False:
            cause, remedy = "this server has --no-enable-auto-tool-choice", "remove that flag"
        elif "tools" not in template or not any(name in prompt for name in self.tools):
            cause, remedy = "the chat template ignores tools", "serve with a --chat-template that shows them"
        elif found is None:
            cause, remedy = "the chat template has no known format of calls", "serve with --tool-call-parser"
        else:
            return found
        raise ValidationError(
            f'The model cannot choose tools: {cause}. Set tool_choice to "required", "none" or a tool, or {remedy}.',
            parameter="tool_choice",
        )

    def reading(
        self, form: CallFormat, answer: StructuredOutputsParams | None, tokenizer: Tokenizer, style: JsonStyle
    ) -> tuple[Calling, StructuredOutputsParams | None]:
        """How calls are parsed, and the constraint on the whole reply. `answer` constrains a reply with no call."""
        is_strict = any(tool.strict for tool in self.tools.values())
        if not (self.is_forced or is_strict or answer):
            return Calling(form, self.tools, self.parallel), None
        style = style_of(answer, style) if answer else style
        rules = CallRules(tokenizer, style)
        answer_rule = answer and rules.named(_json_answer(answer, style))
        tools = [self._held(tool) for tool in self.tools.values()]
        if self.is_forced:
            start = form.only_calls(rules, tools, self.parallel)
        elif answer_rule:
            start = f"{form.answer(rules, answer_rule)} | {rules.named(form.only_calls(rules, tools, self.parallel))}"
        else:
            start = form.text_or_calls(rules, tools, self.parallel)
        calling = Calling(form, self.tools, self.parallel, only_at_start=bool(answer) or isinstance(form, BareFormat))
        return calling, StructuredOutputsParams(grammar=rules.grammar(start))

    def _held(self, tool: Tool) -> Tool:
        if not (self.is_forced or tool.strict):
            return tool.loosened()
        if tool.parameters.get("type", "object") != "object":
            raise checks.refusal(
                "tools", f"functions whose parameters have the type 'object' ({tool.name})", tool.parameters
            )
        return tool


def read_tool_use(
    tools: list[dict[str, Any]] | None, choice: str | dict[str, Any] | None, *, parallel: bool
) -> ToolUse | None:
    """None if the reply is to hold no calls."""
    if choice == "none" or (choice in (None, "auto") and not tools):
        return None
    function = choice.get("function") if isinstance(choice, dict) and choice.get("type") in (None, "function") else None
    name = function.get("name") if isinstance(function, dict) else None
    if choice not in (None, "auto", "required") and not isinstance(name, str):
        forms = '"auto", "none", "required" or {"type": "function", "function": {"name": NAME}}'
        raise checks.refusal("tool_choice", forms, choice)
    if not tools:
        raise ValidationError("tool_choice asks for a call, and there are no tools. Add them.", parameter="tool_choice")
    offered = _read_tools(tools)
    if name is None:
        return ToolUse("required" if choice == "required" else "auto", offered, parallel)
    if name not in offered:
        raise checks.refusal("tool_choice", "the name of one of the tools", name)
    return ToolUse("named", {name: offered[name]}, parallel=False)


def _read_tools(tools: list[dict[str, Any]]) -> dict[str, Tool]:
    if len(tools) > limits.MAX_TOOLS:
        raise checks.refusal("tools", f"at most {limits.MAX_TOOLS} functions", len(tools))
    offered: dict[str, Tool] = {}
    for given in tools:
        function = given.get("function")
        if given.get("type", "function") != "function" or not isinstance(function, dict):
            raise checks.refusal("tools", 'a list of {"type": "function", "function": {...}}', given)
        name, parameters, strict = map(function.get, ("name", "parameters", "strict"))
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            rule = f"named with 1 to {limits.MAX_TOOL_NAME_CHARACTERS} letters, digits or any of _-.:/"
            raise checks.refusal("tools", rule, name)
        if name in offered:
            raise ValidationError(f"Two tools are named {name!r}. Rename or remove one.", parameter="tools")
        if not isinstance(parameters, dict | None):
            raise checks.refusal("tools", "functions whose parameters are a JSON Schema", parameters)
        if not isinstance(strict, bool | None):
            raise checks.refusal("tools", "functions whose strict is true or false", strict)
        offered[name] = Tool(name, parameters or {}, bool(strict))
    return offered


def _json_answer(answer: StructuredOutputsParams, style: JsonStyle) -> str:
    if answer.kind not in ("json", "json_object"):
        raise ValidationError(
            f'A {answer.kind} constraint cannot stand beside tools. Use JSON, or set tool_choice to "none".',
            parameter="tool_choice",
        )
    return json_of({"type": "object"} if answer.json_object else answer.json, "response_format", style)
