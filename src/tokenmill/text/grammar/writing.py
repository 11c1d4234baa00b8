"""From a request's constraint to the text that llguidance compiles."""

import json
import re
from typing import Literal, TypeAlias

from llguidance.gbnf_to_lark import gbnf_to_lark

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.structured import StructuredOutputsParams
from tokenmill.text import harmony
from tokenmill.text.grammar import lark
from tokenmill.text.grammar.schema import JsonStyle, check_size
from tokenmill.text.grammar.structural import structural_grammar
from tokenmill.text.grammar.vocabulary import is_satisfiable
from tokenmill.text.thinking import Channels, ThinkingFormat
from tokenmill.text.tokenizer import Tokenizer

# What a prompt leaves to the reply: to end the thinking, to think or not, or only to answer.
Opening: TypeAlias = Literal["thinking", "either", "answer"]

MAX_DEFINITIONS = 1000  # a chain of them takes the square of its length to compile
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_LARK_TERMINAL = re.compile(r"^[ \t]*_?[A-Z][\w.-]*[ \t]*:", re.MULTILINE)
# Forcing would hold fixed text to the tokenizer's own spelling, by calling back into Python from the masks' threads.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


def style_of(params: StructuredOutputsParams, usual: JsonStyle) -> JsonStyle:
    """`usual` is the engine's."""
    if params.whitespace_pattern:
        _check_whitespace(check_size(params.whitespace_pattern, "whitespace_pattern"))
    whitespace = params.whitespace_pattern or (None if params.disable_any_whitespace else usual.whitespace)
    return JsonStyle(whitespace, params.disable_additional_properties or usual.closes_objects)


def answer_grammar(params: StructuredOutputsParams, tokenizer: Tokenizer, usual: JsonStyle) -> str:
    """In Lark."""
    style = style_of(params, usual)
    if params.regex is not None:
        return f"start: {lark.pattern(check_size(params.regex, 'regex'))}"
    if params.choice is not None:
        # One terminal: as alternatives of a rule, thousands of choices would pass the parser's limits.
        return check_size(f"start: CHOICE\nCHOICE: {' | '.join(map(lark.quoted, params.choice))}", "choice")
    if params.grammar is not None:
        return _as_lark(check_size(params.grammar, "grammar"))
    if params.structural_tag is not None:
        return structural_grammar(params.structural_tag, tokenizer, style)
    return f"start: {lark.json_of({'type': 'object'} if params.json_object else params.json, 'json', style)}"


def reply_grammar(answer: str, tokenizer: Tokenizer, thinking: ThinkingFormat | None, opening: Opening) -> str:
    """Thinking is free, but the reply cannot end within it."""
    rules, start = lark.Rules(tokenizer), "@answer"
    if thinking is not None and opening != "answer":
        between = r"/\n{1,2}/?"
        if isinstance(thinking, Channels):
            between = rules.literal(harmony.ASSISTANT)
            start = f"{final_header(rules)} {start}" if thinking.is_answer_final else start
        rest = f"{rules.text_up_to(thinking.end)} {between}"
        start = f"{rest} {start}" if opening == "thinking" else f"({rules.literal(thinking.start)} {rest})? {start}"
    grammars = [{"lark_grammar": _OPTIONS + rules.grammar(start)}, {"name": "answer", "lark_grammar": answer}]
    return json.dumps({"grammars": grammars}, ensure_ascii=False)


def final_header(rules: lark.Rules) -> str:
    """What comes before an answer in harmony."""
    return f"{rules.literal(f'{harmony.CHANNEL}final')} {json_label(rules)} {rules.literal(harmony.MESSAGE)}"


def json_label(rules: lark.Rules) -> str:
    """The ways in which a header of harmony may end by announcing JSON."""
    return f'(" "? {rules.literal(harmony.CONSTRAIN)} "json" | " json")?'


def _check_whitespace(regex: str) -> None:
    other = r"/(?s:.*)[^\x20\x0A\x0D\x09](?s:.*)/"
    if is_satisfiable(f"start: OTHER\nOTHER: {lark.pattern(regex)} & {other}"):
        raise checks.refusal("whitespace_pattern", "a regex that matches only spaces, tabs and line breaks", regex)


def _as_lark(text: str) -> str:
    is_gbnf = bool(_GBNF_RULE.search(text))
    if (count := len((_GBNF_RULE if is_gbnf else _LARK_TERMINAL).findall(text))) > MAX_DEFINITIONS:
        raise checks.refusal("grammar", f"of at most {MAX_DEFINITIONS} {'rules' if is_gbnf else 'terminals'}", count)
    if not is_gbnf:
        return text
    try:
        return str(gbnf_to_lark(text))
    except Exception as error:  # its parser raises plain Exceptions, and recurses
        raise ValidationError(
            f"The grammar is not valid GBNF ({checks.one_line(error)[:300]}). Correct it.", parameter="grammar"
        ) from None
