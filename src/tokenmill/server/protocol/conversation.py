"""The fields of a request that make a conversation into a prompt, for chat and for /tokenize."""

from typing import Annotated, Any, Protocol, TypeAlias

from msgspec import Meta

from tokenmill import checks
from tokenmill.api.intake import required
from tokenmill.errors import ValidationError
from tokenmill.server.service import Service
from tokenmill.text.chat import ChatOptions, choose_template
from tokenmill.text.images.prompt import ChatPrompt, chat_prompt

# A template may read any key of a message, so they stay dicts, and text/messages.py checks them.
_CONTENT = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "object"}}, {"type": "null"}]}
_MESSAGE = {"required": ["role"], "properties": {"role": {"type": "string"}, "content": _CONTENT}}
Messages: TypeAlias = list[Annotated[dict[str, Any], Meta(extra_json_schema=_MESSAGE)]]


class Conversation(Protocol):
    @property
    def messages(self) -> Messages | None: ...

    chat_template: str | None
    chat_template_kwargs: dict[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool


def render(service: Service, body: Conversation, tools: list[dict[str, Any]] | None, **variables: Any) -> ChatPrompt:
    args, engine = service.args, service.engine
    template = body.chat_template or None
    if template is not None and template not in engine.chat_templates and not args.trust_request_chat_template:
        raise ValidationError(
            "This server does not run a chat_template from a request. "
            "Remove it, or start the server with --trust-request-chat-template.",
            parameter="chat_template",
        )
    options = ChatOptions(
        chat_template=template,
        content_format=args.chat_template_content_format,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        tools=tools,
        template_variables=(args.default_chat_template_kwargs or {}) | variables | (body.chat_template_kwargs or {}),
    )
    options.refuse_variables("chat_template")
    tokenizer = required(engine.tokenizer, "Chat")
    prompt = chat_prompt(body.messages, options, engine.chat_templates, tokenizer, engine.config)
    checks.text("messages", prompt.text)
    return prompt


def token_ids_of(
    service: Service, prompt: ChatPrompt, mm_processor_kwargs: dict[str, Any] | None, *, add_special_tokens: bool
) -> list[int]:
    """With each image's tokens, and however long the prompt is."""
    if not prompt.images:
        return required(service.engine.tokenizer, "Chat").encode(prompt.text, add_special_tokens=add_special_tokens)
    return service.engine.intake.tokenize(prompt.read(mm_processor_kwargs), add_special_tokens=add_special_tokens)


def template_of(service: Service, body: Conversation, *, has_tools: bool) -> str:
    """The source that `render` runs."""
    return choose_template(service.engine.chat_templates, body.chat_template or None, has_tools=has_tools)
