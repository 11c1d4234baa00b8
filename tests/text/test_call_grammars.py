"""The grammars of calls: they allow what the models write, and whatever they allow is read as valid calls."""

import json
import random

import jsonschema
import numpy as np
import pytest

from tests.text import vocabularies
from tokenmill.server.tools import read_tool_use
from tokenmill.structured import StructuredOutputsParams
from tokenmill.text.grammar.schema import JsonStyle
from tokenmill.text.grammar.vocabulary import Vocabulary, fault_of
from tokenmill.text.grammar.writing import reply_grammar
from tokenmill.text.parsing.events import Arguments, CallBegun, Text
from tokenmill.text.parsing.formats import FALLBACK, FORMATS
from tokenmill.text.parsing.parser import ReplyParser
from tokenmill.text.thinking import THINKING_FORMATS
from tokenmill.text.tokenizer import Tokenizer

TAGS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|python_start|>", "<|python_end|>"]
QUOTE = '<|"|>'
TAGS += ["<|tool_call>", "<tool_call|>", QUOTE]
SCHEMAS = {
    "add": {
        "properties": {"a": {"type": "integer"}, "up": {"type": "boolean"}, "s": {"type": "string"}},
        "required": ["a"],
    },
    "add_all": {
        "properties": {
            "unit": {"$ref": "#/$defs/unit"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "rows": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        },
        "$defs": {"unit": {"enum": ["1", "°C"], "type": "string"}},
    },
    "code": {"properties": {"the code": {"type": "string", "pattern": "^[0-9]{3}$"}}, "required": ["the code"]},
    "now": {},
}
TOOLS = [{"function": {"name": name, "parameters": each, "strict": True}} for name, each in SCHEMAS.items()]
ANSWER = {
    "properties": {"name": {"type": "string"}},
    "required": ["name"],
    "additionalProperties": False,
    "type": "object",
}
ARGUMENTS = '{"a": 1, "up": true, "s": "x"}'
PARAMETERS = "<parameter=a>\n1\n</parameter>\n<parameter=up>\nTrue\n</parameter>\n<parameter=s>\nx\n</parameter>\n"
NATIVE = {
    "hermes": f'<tool_call>\n{{"name": "add", "arguments": {ARGUMENTS}}}\n</tool_call>',
    "qwen3_coder": f"<tool_call>\n<function=add>\n{PARAMETERS}</function>\n</tool_call>",
    "gemma4": f"<|tool_call>call:add{{a:1,s:{QUOTE}x{QUOTE},up:true}}<tool_call|>",
    "llama3_json": f'{{"name": "add", "parameters": {ARGUMENTS}}}',
    "mistral": f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}",
    "pythonic": '[add(a=1, up=True, s="x")]',
    None: f'{{"name": "add", "arguments": {ARGUMENTS}}}',
}
OLD_MISTRAL = f'[TOOL_CALLS] [{{"name": "add", "arguments": {ARGUMENTS}, "id": "abcdefghi"}}]'


class Model:
    def __init__(self, folder, tags):
        vocabularies.byte_level(["</s>", *tags]).save(str(folder / "tokenizer.json"))
        vocabularies.write_json(folder / "tokenizer_config.json", eos_token="</s>")
        self.tokenizer = Tokenizer(folder)
        self.vocabulary = Vocabulary(self.tokenizer, self.tokenizer.pipeline.get_vocab_size(), [0])

    def constrain(self, name, choice, *, answer=None, parallel=True, tools=TOOLS, thinking=None):
        use, answer = read_tool_use(tools, choice, parallel=parallel), answer and StructuredOutputsParams(json=answer)
        self.calling, constraint = use.reading(FORMATS.get(name, FALLBACK), answer, self.tokenizer, JsonStyle())
        self.matcher = self.vocabulary.compiled(
            reply_grammar(constraint.grammar, self.tokenizer, thinking, "either"), 0
        )
        assert fault_of(self.matcher) is None

    def allows(self, text):
        matcher = self.matcher.deep_copy()
        return matcher.consume_tokens(self.tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()

    def ramble(self, chance):
        """Any reply that the grammar allows. It leans to the characters that close things."""
        matcher, token_ids = self.matcher.deep_copy(), []
        closers = self.tokenizer.encode('"}]),', add_special_tokens=False)
        is_gemma = self.calling.format is FORMATS["gemma4"]
        way_out = self.tokenizer.encode(QUOTE if is_gemma else "\n</parameter>\n", add_special_tokens=False)
        while True:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            likely = [each for each in (0, *closers) if each in allowed]
            drawn = [chance.choice(likely if likely and chance.random() < 0.4 else allowed)]
            if chance.random() < 0.2 and matcher.validate_tokens(way_out) == len(way_out):
                drawn = way_out
            if drawn == [0]:
                return self.tokenizer.decode(token_ids)
            assert matcher.consume_tokens(drawn)
            token_ids += drawn


@pytest.fixture(scope="module", params=[TAGS, []], ids=["tags-are-tokens", "tags-are-spelt"])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("calls"), request.param)


def native(model, name):
    return OLD_MISTRAL if name == "mistral" and "[ARGS]" not in model.tokenizer.added_tokens.values() else NATIVE[name]


@pytest.mark.parametrize("name", NATIVE)
def test_whatever_a_forced_grammar_allows_is_valid_calls(model, name):
    model.constrain(name, "required")
    chance, called = random.Random(1), set()
    for text in [native(model, name), *(model.ramble(chance) for _ in range(30))]:
        parser = ReplyParser(None, model.calling)
        events = parser.finish(text)
        assert model.allows(text) and parser.num_calls and not parser.is_cut, text
        assert not any(isinstance(each, Text) for each in events), text
        names = [each.name for each in events if isinstance(each, CallBegun)]
        for tool, arguments in zip(names, [each.text for each in events if isinstance(each, Arguments)], strict=True):
            jsonschema.validate(json.loads(arguments), SCHEMAS[tool] | {"additionalProperties": False})
        called.update(names)
    assert called == set(SCHEMAS)


TREE = {"type": "object", "properties": {"up": {"$ref": "#/$defs/tree"}, "Id": {"const": "a"}}}


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({}, ["{a:[~b~,1.5,{}],~c d~:null}", "~~"], ["b", "{a:}"]),
        ({"type": "object"}, ["{}", "{b:1,a:~x~}"], ["[]"]),
        ({"type": ["string", "null"]}, ['~a "b"\n~', "null"], ["1", "~a~b~"]),
        ({"type": "string", "minLength": 1, "maxLength": 2}, ["~é~", "~ab~"], ["~~", "~abc~"]),
        ({"type": "string", "pattern": "^a$"}, ['"a"'], ['"b"', "~b~"]),
        ({"enum": ["a", "ab", ""]}, ["~a~", "~ab~", "~~"], ["~b~"]),
        ({"type": "array", "items": {"type": "integer"}, "minItems": 2}, ["[1,2]", "[1,2,3]"], ["[1]", "[1,~2~]"]),
        ({"type": "array", "maxItems": 1}, ["[]", "[~a~]"], ["[1,2]"]),
        ({"$ref": "#/$defs/tree"}, ["{}", '{Id:~a~,up:{"up": {}}}'], ["{Id:~b~}", "{down:1}"]),
    ],
)
def test_gemma_writes_nested_values_in_its_own_way(model, schema, allowed, refused):
    parameters = {"properties": {"v": schema}, "required": ["v"], "$defs": {"tree": TREE}}
    model.constrain("gemma4", "required", tools=[{"function": {"name": "f", "parameters": parameters}}], parallel=False)
    calls = [f"<|tool_call>call:f{{v:{each}}}<tool_call|>".replace("~", QUOTE) for each in (*allowed, *refused)]
    assert list(map(model.allows, calls)) == [True] * len(allowed) + [False] * len(refused)
    chance = random.Random(2)
    for text in [*calls[: len(allowed)], *(model.ramble(chance) for _ in range(5))]:
        _, arguments, _ = ReplyParser(None, model.calling).finish(text)
        jsonschema.validate(json.loads(arguments.text), parameters)


@pytest.mark.parametrize("name", NATIVE)
def test_a_named_call_is_the_only_one_and_may_follow_thinking(model, name):
    model.constrain(name, {"function": {"name": "add"}}, thinking=THINKING_FORMATS["qwen3"])
    call = native(model, name)
    assert model.allows(call) and model.allows(f"<think>Hm.</think>\n\n{call}")
    assert not any(map(model.allows, ["", "Hello", call.replace("add", "now"), f"{call}\n{call}"]))


@pytest.mark.parametrize("name", [each for each in NATIVE if each])
def test_a_strict_tool_leaves_text_free(model, name):
    loose = {"function": {"name": "loose", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}}
    model.constrain(name, "auto", tools=[*TOOLS, loose])
    call = native(model, name)
    assert all(map(model.allows, ["", "Hello <b>", '{"name": "Ada"}', "[add](link)", call, f"\n{call}"]))
    assert not model.allows(call.replace("1", "1.5", 1))


@pytest.mark.parametrize("name", [each for each in NATIVE if each])
def test_with_a_response_format_a_reply_is_calls_or_that_answer(model, name):
    model.constrain(name, "auto", answer=ANSWER)
    answers = ['{"name": "add"}', '{"name":"Ada"}', '{\n  "name": "<tool_call>{\\"name\\": \\"now\\"}"\n}']
    for answer in answers[: 2 if model.tokenizer.added_tokens.keys() - {0} else 3]:
        assert model.allows(answer), answer
        assert ReplyParser(None, model.calling).finish(answer) == [Text(answer)]
    assert model.allows(native(model, name)) and not model.allows("Hello")
    model.constrain(name, "auto", answer={"type": "array"})
    assert all(map(model.allows, ["[]", '[ "add" ]', native(model, name)]))
