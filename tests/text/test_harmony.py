"""gpt-oss's channels: reading replies, holding them to grammars, and writing conversations."""

import random

import jsonschema
import pytest

from tests.text import vocabularies
from tests.text.test_call_grammars import ANSWER, SCHEMAS, Model
from tests.text.test_parsing import TOOLS, parse, parts_of
from tokenmill.errors import ValidationError
from tokenmill.text.chat import ChatOptions, model_templates, render_chat
from tokenmill.text.harmony import MARKERS
from tokenmill.text.parsing.events import Text, Thinking
from tokenmill.text.parsing.parser import ReplyParser
from tokenmill.text.thinking import Channels
from tokenmill.text.tokenizer import Tokenizer

NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
NAME = next(iter(TOOLS))
CALL_HEADERS = [
    "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.{}<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.{}<|message|>",
    " to=functions.{}<|channel|>commentary json<|message|>",
    " to=functions.{}<|channel|>commentary <|constrain|>json<|message|>",
]
ODD_HEADERS = ["<|channel|>analysis to=functions.{} code<|message|>", "<|channel|>commentary to={}<|message|> "]
CALL = CALL_HEADERS[0].format(NAME)
HM = Thinking("Hm.")

REPLIES = [
    (f"{THOUGHT}{FINAL} a <| b <\n<|return|>", [HM, " a <| b <\n"], False),
    (f"{FINAL}to=x<|end|>", ["to=x"], False),
    ("<|channel|>final <|constrain|>json<|message|>{}", ["{}"], False),
    (f"{THOUGHT}{THOUGHT}{FINAL}A{NEXT}{FINAL}B", [Thinking("Hm.\nHm."), "A\nB"], False),
    (f"{ANALYSIS}Hm.{FINAL}A", [HM, "A"], False),
    (" No header.", [" No header."], False),
    *((f'{THOUGHT}{each.format(NAME)}{{"a": 1}}<|call|>', [HM, (NAME, {"a": 1})], False) for each in CALL_HEADERS),
    *((f"{each.format(NAME)}{{}}", [(NAME, {})], False) for each in ODD_HEADERS),
    (f"{COMMENTARY}Wait.{NEXT}{THOUGHT}{CALL}{{}}\n{NEXT}{CALL}{{}}", ["Wait.", HM, (NAME, {}), (NAME, {})], False),
    (f"{CALL_HEADERS[0].format('unoffered')}{{}}<|call|>", ["{}"], False),
    ("<|channel|>analysis to=python code<|message|>1 + 1<|call|>", [Thinking("1 + 1")], False),
    (f"{CALL}no JSON", ["no JSON"], False),
    (f'{CALL}{{"a": <|call|>', [], True),
    (CALL, [], True),
    (f"{THOUGHT}<|channel|>final The marker is missing.<|return|>", [HM], True),
]


def read(pieces, **options):
    return parse("openai", pieces, thinking="openai_gptoss", **options)


@pytest.mark.parametrize(("text", "expected", "is_cut"), REPLIES)
def test_a_reply_is_read_alike_wherever_it_is_split(text, expected, is_cut):
    whole = read([text])
    assert (parts_of(whole[0]), whole[1]) == (expected, is_cut)
    assert read(text) == whole and all(read([text[:at], text[at:]]) == whole for at in range(len(text)))


@pytest.mark.parametrize("header", CALL_HEADERS)
def test_nothing_of_a_header_shows_wherever_a_reply_ends(header):
    call = f"{header.format(NAME)}{{}}<|call|>"
    for text in (call, f"{THOUGHT}{COMMENTARY}OK{NEXT}{call}", f"{THOUGHT}{FINAL}OK<|return|>"):
        for end in range(len(text)):
            for event in read([text[:end]])[0]:
                if isinstance(event, Text | Thinking):  # a lone "<" may be the text's own
                    assert ("OK<" if isinstance(event, Text) else "Hm.<").startswith(event.text), text[:end]


def test_no_marker_shows_in_any_jumble():
    chance = random.Random(0)
    words = [*MARKERS, *MARKERS, "analysis", "final", "assistant", f" to=functions.{NAME}", "{}", " ", "x", CALL]
    for _ in range(1500):
        pieces = chance.choices(words, k=chance.randrange(12))
        events, is_cut = read(pieces)
        assert (events, is_cut) == read(["".join(pieces)]) == read("".join(pieces))
        assert not any("<|" in each.text for each in events if isinstance(each, Text | Thinking)), pieces


def test_a_prompt_may_have_opened_a_channel():
    assert read([" to"], opening="answer") == ([Text(" to")], False)
    assert read([f"Hm.{NEXT}{FINAL}A"], opening="thinking") == ([HM, Text("A")], False)


@pytest.fixture(scope="module", params=[MARKERS, ()], ids=["markers-are-tokens", "markers-are-spelt"])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("harmony"), request.param)


WITH_CALLS = Channels(is_answer_final=False)
ADD = [each.format("add") + '{"a": 1}' for each in CALL_HEADERS]


def test_whatever_a_forced_grammar_allows_is_one_valid_call(model):
    model.constrain("openai", "required", thinking=WITH_CALLS)
    assert all(model.allows(before + call) for call in ADD for before in ("", THOUGHT))
    assert not any(map(model.allows, [f"{FINAL}A", THOUGHT, ADD[0].replace("1", "1.5"), ADD[0] + NEXT + ADD[0]]))
    model.constrain("openai", "required")
    chance = random.Random(1)
    for text in (model.ramble(chance) for _ in range(20)):
        ((name, arguments),) = parts_of(ReplyParser(WITH_CALLS, model.calling).finish(text))
        jsonschema.validate(arguments, SCHEMAS[name])


def test_a_strict_tool_leaves_preambles_and_answers_free(model):
    model.constrain("openai", "auto", thinking=WITH_CALLS)
    assert all(map(model.allows, [f"{THOUGHT}{FINAL}A <b>", f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{ADD[3]}", *ADD]))
    assert not any(map(model.allows, ["A", ADD[0].replace("1", "1.5")]))


def test_with_a_response_format_a_reply_is_a_call_or_that_final_answer(model):
    model.constrain("openai", "auto", answer=ANSWER, thinking=WITH_CALLS)
    assert model.allows(f'{THOUGHT}{FINAL}{{"name": "Ada"}}') and model.allows(THOUGHT + ADD[0])
    assert not model.allows('{"name": "Ada"}') and not model.allows(f"{FINAL}Ada")


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    vocabularies.gpt_oss(folder := tmp_path_factory.mktemp("gpt-oss"))
    tokenizer = Tokenizer(folder)
    return lambda messages, **options: render_chat(
        messages, ChatOptions(**options), model_templates(tokenizer), tokenizer
    )


def test_no_instruction_call_or_result_is_lost_to_the_template(render):
    calls = [{"id": name, "function": {"name": name, "arguments": '{"a": 1}'}} for name in "fg"]
    messages = [
        {"role": "system", "content": "S"},
        {"role": "developer", "content": [{"type": "text", "text": "D"}]},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "g", "content": '{"is": "G"}'},
        {"role": "tool", "tool_call_id": "f", "content": "F\n"},
        {"role": "system", "content": "Late"},
    ]
    steps = [
        f'<|start|>assistant to=functions.{name}<|channel|>commentary json<|message|>{{"a": 1}}<|call|>'
        f"<|start|>functions.{name} to=assistant{COMMENTARY}{result}<|end|>"
        for name, result in (("f", "F\n"), ("g", '{"is": "G"}'))
    ]
    assert render(messages, tools=[{"function": {"name": "f"}}]).partition("type f;")[2] == (
        "<|start|>developer<|message|>S\n\nD<|end|><|start|>user<|message|>Q<|end|>"
        f"<|start|>assistant{ANALYSIS}Hm.\n\nWait.<|end|>{''.join(steps)}<|start|>user<|message|>Late{NEXT}"
    )
    assert "Hm." not in render([*messages, {"role": "assistant", "content": "A", "reasoning": "Hm."}])


def test_an_effort_becomes_the_nearest_that_the_model_knows(render):
    question = [{"role": "user", "content": "Q"}]
    for asked, known in {None: "medium", "minimal": "low", "high": "high", "max": "high"}.items():
        assert f"Reasoning: {known}<" in render(question, template_variables={"reasoning_effort": asked})
    with pytest.raises(ValidationError, match=r"reasoning_effort.*'low', 'medium' or 'high'"):
        render(question, template_variables={"reasoning_effort": "hard"})
