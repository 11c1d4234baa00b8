"""Prompts are the ones that `apply_chat_template` writes."""

import copy

import pytest

from tests.text import vocabularies
from tokenmill.errors import ValidationError
from tokenmill.text.chat import ChatOptions, as_templates, engine_templates, model_templates, render_chat
from tokenmill.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "wetter", "description": "<für> 'Städte'", "parameters": {}}}]
EVERY_FEATURE = """{{ bos_token }}{{ strftime_now('%Y') }}
{% if tools %}
    {{ tools | tojson(indent=2) }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'skipped' %}{% continue %}{% endif %}
    {% generation %}[{{ message.role }}] {{ message.content | trim }}{% endgeneration %}
    {% if 'tool_calls' in message %}{{ message.tool_calls[0].function.arguments | tojson }}{% endif %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{{ '' if enable_thinking else '<think></think>' }}{% endif %}"""
PARTS_ONLY = "{% for m in messages %}{% for part in m.content %}{{ part.text }}|{% endfor %}{% endfor %}"
EITHER = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text }}|{% endfor %}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    vocabularies.llama3(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def render(tokenizer):
    return lambda messages, **options: render_chat(
        messages, ChatOptions(**options), model_templates(tokenizer), tokenizer
    )


def call(arguments):
    return {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def parts(*texts):
    return [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]


def test_tools_past_calls_and_variables_reach_the_template(render, tokenizer, oracle):
    after = [{"role": "skipped", "content": "x"}, {"role": "tool", "content": "20°", "tool_calls": None}]
    given = [*HELLO, call('{"z": "Köln", "a": 1}'), *after]
    untouched = copy.deepcopy(given)
    plain = [*HELLO, call({"z": "Köln", "a": 1}) | {"content": ""}, after[0], {"role": "tool", "content": "20°"}]
    expected = oracle(tokenizer.folder).apply_chat_template(
        plain, TOOLS, chat_template=EVERY_FEATURE, add_generation_prompt=True, tokenize=False, enable_thinking=True
    )
    variables = {"enable_thinking": True}
    assert render(given, chat_template=EVERY_FEATURE, tools=TOOLS, template_variables=variables) == expected
    assert given == untouched


@pytest.mark.parametrize("template", [None, EVERY_FEATURE])
@pytest.mark.parametrize("start", ["The answer is", "The answer is ", "", "Hello"])
def test_a_final_message_is_continued(render, tokenizer, oracle, template, start):
    messages = [*HELLO, {"role": "assistant", "content": start}]
    options = {"chat_template": template, "add_generation_prompt": False, "continue_final_message": True}
    expected = oracle(tokenizer.folder).apply_chat_template(messages, tokenize=False, **options)
    assert render(messages, **options) == expected


@pytest.mark.parametrize(
    "arguments",
    ["", None, "{broken", "[1]", '{"a": NaN}', '{"\\ud83d": 1}', "[" * 100_000],
    ids=lambda value: str(value)[:9],
)
def test_broken_past_arguments_become_an_empty_object(render, arguments):
    assert render([call(arguments)], chat_template="{{ messages[0].tool_calls[0].function.arguments }}") == "{}"


def test_content_takes_the_form_that_the_template_reads(render):
    joined = [{"role": "user", "content": "a\nb"}]
    for template in (None, EVERY_FEATURE, "{{ messages[0].content | tojson }}", "{{ '>' + messages[0].content }}"):
        assert render(parts("a", "b"), chat_template=template) == render(joined, chat_template=template)
    assert render(HELLO, chat_template=PARTS_ONLY) == "Hello|"
    assert render(HELLO + parts("a", "b"), chat_template=EITHER) == "Helloa|b|"
    assert render(parts("a", "b"), chat_template=EITHER, content_format="string") == "a\nb"
    assert render(HELLO, chat_template=EITHER, content_format="openai") == "Hello|"


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "empty"),
        (["Hello"], {}, "each a dict"),
        ([{"content": "Hello"}], {}, "no role"),
        ([{"role": "user", "content": 3}], {}, "content must be"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], {}, "'image_url' is not supported"),
        ([{"role": "user", "content": [{"input_audio": {}}]}], {}, "'input_audio' is not supported"),
        (HELLO, {"continue_final_message": True}, "add_generation_prompt=False"),
        ([{"role": "user", "parts": [{"text": "Hello"}]}], {}, "'parts' but no 'content'"),
        (HELLO, {"template_variables": {"continue_final_message": True}}, "Pass it on its own"),
        (HELLO, {"chat_template": "{{ prompt }}"}, "made no text"),
        (HELLO, {"content_format": "parts"}, "chat_template_content_format"),
        (HELLO, {"chat_template": "missing.jinja"}, "a file that exists"),
        (HELLO, {"chat_template": "{% if %}"}, "not valid Jinja"),
        (HELLO, {"chat_template": "{{ raise_exception('roles must\\nalternate') }}"}, "roles must alternate"),
        (HELLO, {"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        (HELLO, {"chat_template": "{{ messages.append(1) }}"}, "unsafe"),
    ],
)
def test_bad_conversations_and_templates_are_refused(render, messages, options, cause):
    with pytest.raises(ValidationError, match=cause):
        render(messages, **options)


def test_ids_are_shortened_only_for_a_template_that_demands_it(render):
    shown = "{{ messages[0].tool_calls[0].id }} {{ messages[1].tool_call_id }}"
    demanding = "{% if messages[1].tool_call_id|length != 9 %}{{ raise_exception('id') }}{% endif %}" + shown

    def ids(template, given):
        past = {"role": "assistant", "tool_calls": [{"id": given, "function": {"name": "f"}}]}
        return render([past, {"role": "tool", "tool_call_id": given}], chat_template=template).split()

    assert (ids(shown, "call_1"), ids(demanding, "abcdefghi")) == (["call_1"] * 2, ["abcdefghi"] * 2)
    first, second = ids(demanding, "call_1")
    assert first == second and len(first) == 9


def test_a_template_that_ignores_tools_is_reported_once(render, log_lines):
    for _ in range(2):
        assert render(HELLO, chat_template="{{ messages[0].content }}!", tools=TOOLS) == "Hello!"
    assert len(log_lines) == 1
    assert "ignores tools" in log_lines[0]


def test_a_role_that_the_template_passes_over_is_reported_once(render, log_lines):
    template = "{% for m in messages if m.role in ('user', 'tool') %}{{ m.content | tojson }}{% endfor %}"
    others = [{"role": "developer", "content": "Be brief."}, {"role": "tool", "content": 'escaped "text"'}, call("{}")]
    for _ in range(2):
        render(HELLO + others, chat_template=template)
    assert len(log_lines) == 1
    assert "leaves out messages of role 'developer'" in log_lines[0]


@pytest.mark.parametrize("stored", [5, ["{{ a }}"], [{"name": "default"}], {"default": 3}])
def test_a_stored_template_of_the_wrong_kind_is_named(stored):
    with pytest.raises(ValidationError, match="The tokenizer's chat_template is"):
        as_templates(stored)


def test_the_sources_of_a_template_rank_in_order(tmp_path):
    vocabularies.opt(tmp_path)

    def chosen(argument=None, **options):
        tokenizer = Tokenizer(tmp_path)
        return render_chat(HELLO, ChatOptions(**options), engine_templates(tokenizer, argument), tokenizer)

    with pytest.raises(ValidationError, match="no chat template"):
        chosen()
    named = [{"name": "default", "template": "config"}, {"name": "tool_use", "template": "config's tools"}]
    vocabularies.write_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert (chosen(), chosen(tools=TOOLS)) == ("config", "config's tools")

    (tmp_path / "chat_template.jinja").write_text("file")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "rag.jinja").write_text("named file")
    assert (chosen(), chosen(chat_template="rag")) == ("file", "named file")

    (tmp_path / "mine.jinja").write_text("\ufeff{{ 'mine' }}", encoding="utf-8")
    assert (chosen(str(tmp_path / "mine.jinja")), chosen("{{ 'inline' }}")) == ("mine", "inline")
    (tmp_path / "mine.jinja").write_text("{{ 'é' }}\r\n.", encoding="utf-16")
    assert chosen(str(tmp_path / "mine.jinja")) == "é\n."
    (tmp_path / "mine.jinja").write_text("{{ 'é' }}", encoding="cp1252")
    with pytest.raises(ValidationError, match="save the file as UTF-8"):
        chosen(str(tmp_path / "mine.jinja"))


def test_a_processors_template_beats_the_settings_unless_there_are_tools(tmp_path):
    vocabularies.qwen(tmp_path)
    vocabularies.write_json(tmp_path / "chat_template.json", chat_template=PARTS_ONLY)
    tokenizer = Tokenizer(tmp_path)
    templates = engine_templates(tokenizer, None)
    assert render_chat(HELLO, ChatOptions(), templates, tokenizer) == "Hello|"
    assert render_chat(HELLO, ChatOptions(tools=TOOLS), templates, tokenizer).startswith("<|im_start|>user\nHello")


def test_parts_are_joined_for_a_role_of_which_the_template_reads_only_the_first(render):
    as_gemma3 = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}"
        "{% elif m.role == 'system' %}{{ m.content[0].text }}"
        "{% else %}{% for part in m.content %}{{ part.text }}|{% endfor %}{% endif %}{% endfor %}"
    )
    messages = [parts("a", "b")[0] | {"role": "system"}, *parts("c", "d")]
    assert render(messages, chat_template=as_gemma3) == "a\nbc|d|"
