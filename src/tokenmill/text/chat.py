"""A conversation to the text of a prompt, through the model's chat template."""

import contextlib
import functools
import itertools
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tokenmill import checks
from tokenmill.config.text_files import read_text
from tokenmill.errors import ValidationError
from tokenmill.logs import logger
from tokenmill.text import gemma, harmony, jinja
from tokenmill.text.messages import (
    IMAGE_PART,
    ImageSink,
    Message,
    as_dict,
    has_image,
    read_conversation,
    text_of,
    with_ids_of_length,
    with_parts_content,
    with_string_content,
)
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tokenizer_settings import read_optional

Templates: TypeAlias = Mapping[str, str]  # by name: "default", and perhaps "tool_use" and others

_CONTENT_FORMATS = ("auto", "string", "openai")
# Text that no conversation holds, to see where a template puts it. The space shows whether the template trims.
_MARK = "TOKENMILL_MARK_5f3a9c "
_MAX_ROLES_CHECKED = 8  # each may cost a rendering
_MAX_IMAGES_CHECKED = 16  # likewise; the intake counts the placeholders of all
_ID_CHECK = re.compile(r"id ?\| ?length != (\d\d?)")  # Mistral's templates refuse the ids of any other server's calls


@dataclass(frozen=True)
class ChatOptions:
    """The arguments of `LLM.chat` that shape the prompt."""

    chat_template: str | None = None  # Jinja source, or the name of one of the model's templates
    content_format: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Any] | None = None
    template_variables: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.content_format not in _CONTENT_FORMATS:
            raise checks.refusal("chat_template_content_format", "'auto', 'string' or 'openai'", self.content_format)
        if self.template_variables is not None and not isinstance(self.template_variables, Mapping):
            raise checks.refusal("chat_template_kwargs", "a dict", self.template_variables)
        self.refuse_variables("messages", "continue_final_message")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValidationError(
                "continue_final_message continues the last message, while add_generation_prompt starts a new one. "
                "Pass add_generation_prompt=False.",
                parameter="continue_final_message",
            )

    def refuse_variables(self, *names: str) -> None:
        """For arguments that would be passed over if they came as variables of the template."""
        for name in names:
            if (self.template_variables or {}).get(name):
                raise ValidationError(
                    f"{name} has no effect inside chat_template_kwargs. Pass it on its own.",
                    parameter="chat_template_kwargs",
                )


def engine_templates(tokenizer: Tokenizer, chat_template: str | None) -> Templates:
    """The model's templates, or in their place the one that the engine's `chat_template` argument gives."""
    templates = model_templates(tokenizer)
    if chat_template is None:
        return _with_processors_template(templates, tokenizer)
    return {"default": choose_template(templates, read_template(chat_template), has_tools=False)}


def model_templates(tokenizer: Tokenizer) -> Templates:
    """The templates that come with a model. Files beat tokenizer_config.json, and a processor's file comes last."""
    files = {path.stem: path for path in (tokenizer.folder / "additional_chat_templates").glob("*.jinja")}
    if os.path.lexists(default := tokenizer.folder / "chat_template.jinja"):
        files["default"] = default
    if files:
        return {name: _read_template_file(path) for name, path in files.items()}
    return as_templates(tokenizer.settings.get("chat_template")) or _processors_templates(tokenizer)


def _processors_templates(tokenizer: Tokenizer) -> Templates:
    return as_templates(read_optional(tokenizer.folder / "chat_template.json").get("chat_template"))


def _with_processors_template(templates: Templates, tokenizer: Tokenizer) -> Templates:
    """As in vLLM, it beats the one in tokenizer_config.json for a conversation with no tools."""
    own, processors = templates.get("default"), _processors_templates(tokenizer).get("default")
    if own is None or processors in (None, own) or (tokenizer.folder / "chat_template.jinja").exists():
        return templates
    return {"tool_use": own, **templates, "default": str(processors)}


def as_templates(stored: object) -> Templates:
    """Reads any of the forms in which transformers keeps `chat_template`."""
    templates = {"default": stored} if isinstance(stored, str) else stored or {}
    if isinstance(templates, list) and all(isinstance(entry, Mapping) for entry in templates):
        templates = {str(entry.get("name")): entry.get("template") for entry in templates}
    if not isinstance(templates, Mapping) or not all(isinstance(source, str) for source in templates.values()):
        raise ValidationError(
            f"The tokenizer's chat_template is {reprlib.repr(stored)}. "
            "Make it Jinja source, or a list of entries with a name and a template.",
            parameter="chat_template",
        )
    return templates


def read_template(path_or_source: str | os.PathLike[str]) -> str:
    """For a template that the program's owner names. One that a client sends must never be read as a path."""
    if not isinstance(path_or_source, str | os.PathLike):
        raise checks.refusal("chat_template", "a path or Jinja source", path_or_source)
    if isinstance(path_or_source, str) and (_is_jinja(path_or_source) or not os.path.isfile(path_or_source)):  # noqa: PTH113
        return path_or_source
    return _read_template_file(Path(path_or_source))


def render_chat(
    messages: object,
    options: ChatOptions,
    templates: Templates,
    tokenizer: Tokenizer,
    take_image: ImageSink | None = None,
) -> str:
    conversation = read_conversation(messages, take_image)
    tools = [as_dict(tool, "tools", "tools") for tool in checks.items("tools", options.tools or [], of="dicts")]
    template = _BoundTemplate(
        source=choose_template(templates, options.chat_template, has_tools=bool(tools)),
        variables={
            **tokenizer.named_tokens,
            "tools": tools or None,
            "documents": None,
            "add_generation_prompt": options.add_generation_prompt,
            **(options.template_variables or {}),
        },
    )
    has_images = any(map(has_image, conversation))
    if has_images and options.content_format == "string":
        raise checks.refusal("chat_template_content_format", "'auto' or 'openai' where there are images", "string")
    if harmony.is_taught_by(template.source) and not has_images:
        template = _BoundTemplate(template.source, harmony.fit_variables(template.variables))
        conversation = harmony.fit_conversation(conversation)
    if gemma.is_taught_by(template.source):
        conversation = gemma.fit_conversation(conversation, template.render)
    if tools:
        _warn_if_tools_are_unused(template.source)
    if any("tool_calls" in message for message in conversation) and (check := _ID_CHECK.search(template.source)):
        conversation = [with_ids_of_length(message, int(check[1])) for message in conversation]
    conversation = _fit_content(conversation, template, options.content_format)
    if has_images:
        _check_images_are_shown(conversation, template)
    continued = options.continue_final_message
    prompt = _render_unfinished(conversation, template) if continued else template.render(conversation)
    if not prompt:
        raise ValidationError(
            "The chat template made no text of these messages. Check their roles, or pass another chat_template.",
            parameter="chat_template",
        )
    for role in _lost_roles(conversation, template, prompt):
        _warn_of_lost_role(template.source, reprlib.repr(role))
    return prompt


@dataclass(frozen=True)
class _BoundTemplate:
    source: str
    variables: dict[str, Any]

    def render(self, conversation: list[Message]) -> str:
        return jinja.render(self.source, self.variables | {"messages": conversation})

    def shows(self, conversation: list[Message], content: object) -> bool:
        """Whether content of this form reaches the prompt from every message, as text and not as a list's repr."""
        try:
            prompt = self.render([message | {"content": content} for message in conversation])
        except ValidationError:
            return False
        return prompt.count(_MARK.strip()) >= len(conversation) and not any(
            f"{_MARK}{quote}}}" in prompt for quote in "'\""
        )


def choose_template(templates: Templates, wanted: str | None, *, has_tools: bool) -> str:
    if wanted is not None:
        if wanted in templates or _is_jinja(wanted):
            return templates.get(wanted, wanted)
        raise checks.refusal("chat_template", "Jinja source, a file that exists or a template's name", wanted)
    if has_tools and "tool_use" in templates:
        return templates["tool_use"]
    if "default" not in templates:
        raise ValidationError(
            "This model has no chat template. Use an instruction-tuned model, or pass chat_template (--chat-template).",
            parameter="chat_template",
        )
    return templates["default"]


def _fit_content(conversation: list[Message], template: _BoundTemplate, content_format: str) -> list[Message]:
    """Some templates read content as a string, some as a list of parts, and some as either."""
    if content_format == "auto":
        question, parts = [{"role": "user"}], [{"type": "text", "text": _MARK}]
        if not template.shows(question, _MARK) and template.shows(question, parts):
            content_format = "openai"
        elif any(isinstance(message["content"], list) for message in conversation) and template.shows(
            conversation, parts
        ):
            return _with_no_part_lost(conversation, template)
    if content_format == "openai":
        return _with_no_part_lost(list(map(with_parts_content, conversation)), template)
    return list(map(with_string_content, conversation))


def _with_no_part_lost(conversation: list[Message], template: _BoundTemplate) -> list[Message]:
    """Gemma 3's template, for one, reads only the first part of a system message. Such a role's parts become one."""
    split = {each["role"] for each in conversation if isinstance(each["content"], list) and len(each["content"]) > 1}
    second_marked = [{"type": "text", "text": text} for text in ("first", _MARK)]

    def loses_parts(role: str) -> bool:
        marked = [each | {"content": second_marked} if each["role"] == role else each for each in conversation]
        try:
            return _MARK.strip() not in template.render(marked)
        except ValidationError:
            return True

    joined = split if len(split) > _MAX_ROLES_CHECKED else set(filter(loses_parts, split))
    return [with_parts_content(with_string_content(each)) if each["role"] in joined else each for each in conversation]


def _check_images_are_shown(conversation: list[Message], template: _BoundTemplate) -> None:
    """The prompt must change when an image is left out, and marks in the images' places must come in their order."""
    places = [
        (row, column)
        for row, message in enumerate(conversation)
        if has_image(message)
        for column, part in enumerate(message["content"])
        if part == IMAGE_PART
    ]

    def with_texts(texts: Mapping[tuple[int, int], str]) -> str:
        changed = [each | {"content": list(each["content"])} if has_image(each) else each for each in conversation]
        for (row, column), text in texts.items():
            changed[row]["content"][column] = {"type": "text", "text": text}
        return template.render(changed)

    prompt = template.render(conversation)
    marked = with_texts({place: f"{_MARK}{index}." for index, place in enumerate(places)})
    order = [int(index) for index in re.findall(rf"{_MARK}(\d+)\.(?![\"']}})", marked)]
    for index, place in enumerate(places):
        if order[index : index + 1] != [index] or (index < _MAX_IMAGES_CHECKED and with_texts({place: ""}) == prompt):
            role = reprlib.repr(conversation[place[0]]["role"])
            raise ValidationError(
                f"The chat template leaves out or misplaces an image in a message of role {role}. "
                "Put it in a user message, or pass a chat_template that shows it.",
                parameter="messages",
            )


def _render_unfinished(conversation: list[Message], template: _BoundTemplate) -> str:
    """Ends the prompt where the last message's text ends, before whatever the template closes it with."""
    *earlier, last = conversation
    content = last["content"] or ""
    if isinstance(content, str):
        marked: object = content + _MARK
    elif content[-1] == IMAGE_PART:
        marked = [*content, {"type": "text", "text": _MARK}]
    else:
        marked = [*content[:-1], content[-1] | {"text": content[-1]["text"] + _MARK}]
    prompt, found, rest = template.render([*earlier, last | {"content": marked}]).rpartition(_MARK.strip())
    if not found:
        raise ValidationError(
            "The chat template leaves out the last message, so it cannot be continued. Drop continue_final_message.",
            parameter="continue_final_message",
        )
    return prompt if rest.startswith(" ") else prompt.rstrip()


def _lost_roles(conversation: list[Message], template: _BoundTemplate, prompt: str) -> Iterator[str]:
    """Many templates pass over a role that they do not know, such as "developer" or "human"."""
    last_texts = {message["role"]: text_of(message) for message in conversation}
    for role, text in itertools.islice(last_texts.items(), _MAX_ROLES_CHECKED):
        if text.strip() in prompt:
            continue
        # The template may only have escaped or shortened the text.
        marked = [_with_only_the_mark(message) if message["role"] == role else message for message in conversation]
        with contextlib.suppress(ValidationError):
            if _MARK.strip() not in template.render(marked):
                yield role


def _with_only_the_mark(message: Message) -> Message:
    marked = message | {"content": _MARK}
    return marked if isinstance(message["content"], str) else with_parts_content(marked)


@functools.lru_cache(maxsize=16)  # says it once for a template and a role
def _warn_of_lost_role(_source: str, role: str) -> None:
    logger.warning(
        "The chat template leaves out messages of role %s, so the model will not see them. "
        "Use another role, or pass another chat_template.",
        role,
    )


@functools.lru_cache(maxsize=16)  # says it once for a template
def _warn_if_tools_are_unused(source: str) -> None:
    if "tools" not in source:
        logger.warning("The chat template ignores tools, so the model will not see them. Pass another chat_template.")


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_template_file(path: Path) -> str:
    try:
        return read_text(path)
    except (OSError, UnicodeDecodeError) as error:
        raise ValidationError(
            f"The chat template {path} cannot be read ({error}). Check the path, and save the file as UTF-8.",
            parameter="chat_template",
        ) from None
