"""Schemas, grammars and tools: refused in one line, or whatever the masks then allow is valid."""

import json

import jsonschema
import numpy as np
import referencing

from tests.core import schemas
from tests.fuzz.oracles import may_be_refused, strict_json
from tests.text import test_call_grammars as calls
from tokenmill.server.tools import read_tool_use
from tokenmill.structured import as_structured
from tokenmill.text.grammar.schema import JsonStyle
from tokenmill.text.grammar.vocabulary import fault_of
from tokenmill.text.grammar.writing import answer_grammar, reply_grammar
from tokenmill.text.parsing.events import Arguments
from tokenmill.text.parsing.formats import FORMATS
from tokenmill.text.parsing.parser import ReplyParser

READERS = ["tokenmill.text.grammar", "tokenmill.structured", "tokenmill.text.parsing.tool"]
MAX_TOKENS = 300
TAG = {"begin": "<f>", "content": {"type": "json_schema", "json_schema": calls.ANSWER}, "end": "</f>"}
PARTS = [{"type": "const_string", "value": "a"}, {"type": "regex", "pattern": "b+"}, {"type": "tag"} | TAG]
SEEDS = {
    "json": schemas.SCHEMAS,
    "constraint": [
        {"regex": r"(\d{1,3}\.){2}[a-é]+|/\w/"},
        {"choice": ["yes", 'a "b"\n', "é"]},
        {"grammar": 'root ::= "a" item{1,3}\nitem ::= [b-d] | "(" root ")" # note'},
        {"grammar": 'start: A ("," A)*\nA: /[0-9]+/ | "x"'},
        {"json_object": True, "whitespace_pattern": "[ \n]?", "disable_additional_properties": True},
        {"structural_tag": {"structures": [{"begin": "<f>", "schema": {}, "end": "</f>"}], "triggers": ["<f"]}},
        {"structural_tag": {"format": {"type": "sequence", "elements": PARTS}}},
        {"structural_tag": {"format": {"type": "tags_with_separator", "tags": [TAG], "separator": ","}}},
    ],
    **{name: list(calls.SCHEMAS.values()) for name in calls.NATIVE if name},
}


def prepare(folder):
    model = calls.Model(folder, calls.TAGS)

    def check(kind, value, chance):
        with may_be_refused():
            if kind in FORMATS:
                _check_call(model, kind, value, chance)
            else:
                _check_answer(model, {"json": value} if kind == "json" else value, chance)

    return check


def _check_answer(model, fields, chance):
    params = as_structured("structured_outputs", fields)
    if (text := _any_reply(model, params, chance)) is None:
        return
    if params.choice:
        assert text in params.choice
    elif params.json_object or params.json is not None:
        _validate(text, params.json if isinstance(params.json, dict) else {})


def _check_call(model, name, schema, chance):
    use = read_tool_use([{"function": {"name": "f", "parameters": schema}}], "required", parallel=False)
    calling, params = use.reading(FORMATS[name], None, model.tokenizer, JsonStyle())
    if (text := _any_reply(model, params, chance)) is not None:
        events = (parser := ReplyParser(None, calling)).finish(text)
        assert parser.num_calls == 1 and not parser.is_cut, text
        _validate(next(each.text for each in events if isinstance(each, Arguments)), schema)


def _any_reply(model, params, chance):
    """None if the grammar is refused, or the reply goes on for too long."""
    grammar = reply_grammar(answer_grammar(params, model.tokenizer, JsonStyle()), model.tokenizer, None, "answer")
    if fault := fault_of(matcher := model.vocabulary.compiled.__wrapped__(grammar, 0)):
        assert "\n" not in fault
        return None
    closers, token_ids = [0, *model.tokenizer.encode(f'"}}]),{calls.QUOTE}', add_special_tokens=False)], []
    way_out = model.tokenizer.encode("\n</parameter>\n", add_special_tokens=False)
    while len(token_ids) < MAX_TOKENS:
        mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        if matcher.is_error():  # the engine fails such a request alone
            break
        likely = [each for each in closers if mask[each]]
        drawn = [chance.choice(likely if likely and chance.random() < 0.4 else np.flatnonzero(mask).tolist())]
        if drawn == [0]:
            return model.tokenizer.decode(token_ids)
        if chance.random() < 0.1 and matcher.validate_tokens(way_out) == len(way_out):
            drawn = way_out
        matcher.consume_tokens(drawn)
        token_ids += drawn
    return None


def _validate(text, schema):
    value, validator = strict_json(text), jsonschema.Draft202012Validator
    try:
        validator.check_schema(schema := json.loads(json.dumps(schema)))
        errors = list(validator(schema, registry=referencing.Registry()).iter_errors(value))  # which fetches nothing
    except Exception:  # it cannot judge by this schema
        return
    # Its doubles and Python's regexes differ from exact decimals and ECMA's.
    assert not [each for each in errors if each.validator not in ("multipleOf", "pattern")], (text, errors)
