"""Thinking, text and calls out of scripted replies, in every format and however the text is cut."""

import json
import random
from dataclasses import replace

import pytest

from tokenmill.config.server_options import TOOL_CALL_PARSERS
from tokenmill.text.parsing.events import Arguments, CallBegun, CallEnded, Text, Thinking
from tokenmill.text.parsing.formats import FORMATS, recognise_format
from tokenmill.text.parsing.parser import Calling, ReplyParser, joined
from tokenmill.text.parsing.tool import Tool
from tokenmill.text.thinking import THINKING_FORMATS

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"$ref": "#/$defs/o"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = {"f": Tool("f", {"properties": PROPERTIES, "$defs": {"o": {"type": "object"}}}), "g": Tool("g", {})}
HARD = {"s": 'é "q" \\ }\n<tool_call> ]', "n": -12, "b": True, "o": {"k": [1.5, None, {}], "e": []}}
JSON = json.dumps(HARD, ensure_ascii=False)
NAMED = f'{{"name": "f", "arguments": {JSON}}}'
F, G = ("f", HARD), ("g", {})
XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in HARD.items())
KEYWORDS = ", ".join(f"{key}={value!r}" for key, value in HARD.items())


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def coder(name, body=""):
    return hermes(f"<function={name}>\n{body}</function>")


def gemma(name, body=""):
    """~ stands for its quotation mark."""
    return f"<|tool_call>call:{name}{{{body}}}<tool_call|>".replace("~", '<|"|>')


CALLS = [
    (
        "gemma4",
        "Sure." + gemma("f", f"b:true,n:-12,o:{{e:[],k:[1.5,null,{{}}]}},s:~{HARD['s']}~") + gemma("g"),
        ["Sure.", F, G],
    ),
    ("gemma4", gemma("f", JSON[1:-1]) + "<|tool_call>:g{ }", [F, G]),
    ("gemma4", gemma("f", "~a:b~: ~~, c d : None, s:New York "), [("f", {"a:b": "", "c d": None, "s": "New York"})]),
    ("hermes", f"Sure.\n\n{hermes(NAMED)}\n" + hermes('{"name": "g"}'), ["Sure.", F, G]),
    ("hermes", hermes(f'{{"arguments": {JSON}, "name": "f"}}') + "\nDone.", [F, "Done."]),
    ("hermes", hermes(json.dumps({"name": "f", "arguments": JSON})), [F]),
    ("hermes", '<tool_call><tool_call>{"name":"f","arguments":{"s":"a\nb"}}', ["<tool_call>", ("f", {"s": "a\nb"})]),
    ("qwen3_coder", f"Sure.\n\n{coder('f', XML)}\n{coder('g')}", ["Sure.", F, G]),
    ("qwen3_coder", "<function=f>\n<parameter=s>\n12\n<parameter=n>\n12\n</function>", [("f", {"s": "12", "n": 12})]),
    ("qwen3_coder", coder("f", "<parameter=maybe>\nNone\n</parameter>\n"), [("f", {"maybe": None})]),
    ("qwen3_coder", coder("f", "<parameter=maybe>\nnull or not\n</parameter>\n"), [("f", {"maybe": "null or not"})]),
    ("qwen3_coder", coder("f", "<parameter=o>\n{'a\n</parameter>\n") + " Hm.", [("f", {"o": "{'a"}), "Hm."]),
    ("qwen3_coder", coder("f", "<parameter=s>\n\n  a\n\n</parameter>\n"), [("f", {"s": "\n  a\n"})]),
    ("qwen3_coder", coder("f", JSON) + hermes('{"name": "g", "arguments": null}'), [F, G]),
    ("llama3_json", f'{{"name": "f", "parameters": {JSON}}}; {{"name": "g", "parameters": {{}}}}', [F, G]),
    ("llama3_json", 'Well <|python_tag|>{"type": "function", "name": "g", "parameters": {}}', ["Well", G]),
    ("mistral", f'[TOOL_CALLS] [{{"name": "f", "arguments": {JSON}, "id": "abcdefghi"}}, {{"name": "g"}}]', [F, G]),
    ("mistral", f"Sure.[TOOL_CALLS]f[ARGS]{JSON}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{{}}", ["Sure.", F, G]),
    ("pythonic", f" [f({KEYWORDS}), g()]", [F, G]),
    ("pythonic", f"<|python_start|>[f({JSON}),]<|python_end|>", [F]),
    ("pythonic", r"[f(s='''a'b\x41\d\101''', o={1: (.5, 1_0,),},)]", [("f", {"s": "a'bA\\dA", "o": {"1": [0.5, 10]}})]),
]
ONLY_TEXT = [
    ("gemma4", "call:f{} and " + gemma("other", "s:~a~")),
    ("hermes", " Use <tool_call> tags, as in <tool_call>\n"),
    ("hermes", hermes('{"name": "other", "arguments": {}}')),
    ("hermes", hermes("{name: f}") + " <tool_"),
    ("hermes", hermes('{"name": "f", "arguments": [1]}')),
    ("qwen3_coder", coder("other", XML)),
    ("llama3_json", '{"name": "Ada", "parameters": {}}'),
    ("llama3_json", '{"name": "f", "description": "A tool", "parameters": {}}'),
    ("llama3_json", '{"example": {"name": "g", "parameters": {}}}'),
    ("mistral", "[TOOL_CALLS]other[ARGS]{}"),
    ("pythonic", "[1, 2] and [g()]"),
    ("pythonic", "[f](link)"),
    ("pythonic", "[f(1, 2)]"),
]
BROKEN = [
    ("gemma4", gemma("f", "s:~never closed")),
    ("gemma4", gemma("f", "s:a, b")),
    ("gemma4", gemma("f", "n:")),
    ("hermes", hermes('{"name": "f", "arguments": {"n": 1,}}') + hermes('{"name": "g"}')),
    ("hermes", hermes('{"name": "f", "arguments": {"n": 1}, "b": true}}')),
    ("hermes", hermes('{"name": "f", "arguments": {"n": NaN}}')),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"o": ' + "[" * 2000),
    ("qwen3_coder", coder("f", "<parameter=n>\n1\n</parameter>\nOops")),
    ("pythonic", "[f(n=1 + 1)]"),
]


def parse(name, pieces, **options):
    """Its events with runs joined and no ids, and whether it was cut."""
    calling = name and Calling(FORMATS[name], TOOLS, options.pop("parallel", True))
    parser = ReplyParser(THINKING_FORMATS[options.pop("thinking", "qwen3")], calling, **options)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    assert all(getattr(event, "text", True) for event in events)
    return [replace(each, id="") if isinstance(each, CallBegun) else each for each in joined(events)], parser.is_cut


def parts_of(events):
    parts = []
    for event, following in zip(events, [*events[1:], None], strict=False):
        if isinstance(event, CallBegun):
            name = event.name
        elif isinstance(event, Arguments) and isinstance(following, CallEnded):
            parts.append((name, json.loads(event.text)))
        elif isinstance(event, Arguments):
            assert following is None
            with pytest.raises(json.JSONDecodeError):
                json.loads(event.text)
        elif not isinstance(event, CallEnded):
            parts.append(event.text if isinstance(event, Text) else event)
    return parts


@pytest.mark.parametrize(("name", "text", "expected"), CALLS + [(name, text, [text]) for name, text in ONLY_TEXT])
def test_a_reply_is_read_alike_wherever_it_is_cut(name, text, expected):
    whole = events, is_cut = parse(name, [text])
    assert (parts_of(events), is_cut) == (expected, False)
    assert parse(name, text) == whole
    assert all(parse(name, [text[:cut], text[cut:]]) == whole for cut in range(len(text)))


@pytest.mark.parametrize(("name", "text"), BROKEN, ids=range(len(BROKEN)))
def test_a_call_that_goes_wrong_ends_the_reply_unfinished(name, text):
    whole = events, is_cut = parse(name, [text])
    assert is_cut and parts_of(events) == [] and parse(name, text) == whole


@pytest.mark.parametrize(("name", "text", "expected"), CALLS)
def test_a_reply_that_ends_early_never_has_half_a_call_as_whole(name, text, expected):
    calls = [each for each in expected if isinstance(each, tuple)]
    for end in range(len(text)):
        events, is_cut = parse(name, [text[:end]])
        found = [each for each in parts_of(events) if isinstance(each, tuple)]
        assert found == calls[: len(found)]
        assert is_cut or len(found) == sum(isinstance(each, CallBegun) for each in events)


def test_damaged_replies_are_read_alike_in_random_pieces():
    chance = random.Random(7)
    samples = [(name, text) for name, text, *_ in CALLS + ONLY_TEXT]
    for _ in range(1500):
        name, text = chance.choice(samples)
        text = chance.choice(["", "<think>\na </thin\n</think>\n\n", " <think>"]) + text
        for _ in range(chance.randrange(3)):
            at, other = chance.randrange(len(text) + 1), chance.choice(samples)[1]
            text = (
                text[:at]
                + other[chance.randrange(len(other)) :][: chance.randrange(20)]
                + text[at + chance.randrange(9) :]
            )
        cuts = sorted(chance.choices(range(len(text) + 1), k=chance.randrange(60)))
        whole = parse(name, [text])
        assert parse(name, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == whole, text
        parts_of(whole[0])


@pytest.mark.parametrize(
    ("text", "is_thinking", "expected"),
    [
        ("\n<think>\nA <tool_call>\n</think>\n\nB </think> ", False, [Thinking("A <tool_call>"), "B </think> "]),
        ("A\n</think>B", True, [Thinking("A"), "B"]),
        ("<think>A</th", True, [Thinking("A</th")]),
        ("<think>\n\n</think>\n\nB", False, ["B"]),
        (" B <think>", False, [" B <think>"]),
    ],
)
@pytest.mark.parametrize("name", [None, "hermes"])
def test_thinking_is_split_off_first(name, text, is_thinking, expected):
    opening = "thinking" if is_thinking else "either"
    assert all(parts_of(parse(name, each, opening=opening)[0]) == expected for each in ([text], text))


@pytest.mark.parametrize(
    ("text", "opening", "expected"),
    [
        ("<|channel>thought\nA thought\n<channel|>B", "either", [Thinking("A thought"), "B"]),
        ("<|channel>thought\n<channel|>" + gemma("g"), "either", [G]),
        ("A" + gemma("g"), "thinking", [Thinking("A"), G]),
        ("thought it so", "either", ["thought it so"]),
    ],
)
def test_gemmas_thinking(text, opening, expected):
    for pieces in ([text], text):
        assert parts_of(parse("gemma4", pieces, thinking="gemma4", opening=opening)[0]) == expected


def test_without_parallel_calls_the_reply_ends_with_the_first():
    events, is_cut = parse("pythonic", ["[g(), f(n="], parallel=False)
    assert (parts_of(events), is_cut) == ([G], False)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=maybe>\n"),
        ("llama3_json", '{"name": "f", "parameters": {"s": "'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"s": "'),
        ("pythonic", "[f(s='"),
        ("gemma4", '<|tool_call>call:f{s:<|"|>'),
    ],
)
def test_a_long_string_streams_with_nothing_held_back(name, start):
    parser = ReplyParser(None, Calling(FORMATS[name], TOOLS))
    parser.feed(f"{start}first")
    assert all(parser.feed(" word") == [Arguments(" word", 0)] for _ in range(100))


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ('<tool_call>\\n{"name": "', "hermes"),
        ("<tool_call>\\n<function=' '<parameter='", "qwen3_coder"),
        ("Environment: ipython {{ '\"parameters\": ' }}", "llama3_json"),
        ("ipython <|python_start|> {{ '\"parameters\": ' }}", "llama4_json"),
        ("ipython [func_name1(params_name1=params_value1)]", "pythonic"),
        ("[TOOL_CALLS]", "mistral"),
        ('<|tool_call>call: <|"|>', "gemma4"),
        ("<tool_call>{{ name }}<arg_key>", None),
        ("{{ tools }}", None),
    ],
)
def test_a_format_is_recognised_from_the_template(template, name):
    assert recognise_format(template) is FORMATS.get(name)


def test_names_and_ids():
    assert set(TOOL_CALL_PARSERS) == set(FORMATS)
    assert len(made := FORMATS["mistral"].new_id()) == 9 and made.isalnum()
