"""/tokenize and /detokenize"""

from typing import Any

from msgspec import Struct

from tokenmill import checks
from tokenmill.api.intake import required
from tokenmill.errors import ValidationError
from tokenmill.server.protocol import conversation
from tokenmill.server.service import Service


class TokenizeRequest(Struct):
    """Has a prompt or messages."""

    model: str | None = None
    prompt: str | None = None
    messages: conversation.Messages | None = None
    add_special_tokens: bool | None = None  # by default for a prompt, and not for messages
    return_token_strs: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None


class Tokens(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Struct):
    tokens: list[int]
    model: str | None = None


class Text(Struct):
    prompt: str


def tokenize(service: Service, body: TokenizeRequest) -> Tokens:
    service.check_model(body.model)
    tokenizer = required(service.engine.tokenizer, "/tokenize")
    if (body.prompt is None) == (body.messages is None):
        raise ValidationError("Give exactly one of prompt and messages.", parameter="prompt")
    adds = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
    if body.prompt is None:
        prompt = conversation.render(service, body, body.tools)
        token_ids = conversation.token_ids_of(service, prompt, body.mm_processor_kwargs, add_special_tokens=adds)
    else:
        token_ids = tokenizer.encode(checks.text("prompt", body.prompt), add_special_tokens=adds)
    spellings = [str(tokenizer.pipeline.id_to_token(each)) for each in token_ids] if body.return_token_strs else None
    return Tokens(len(token_ids), service.engine.max_model_len, token_ids, spellings)


def detokenize(service: Service, body: DetokenizeRequest) -> Text:
    service.check_model(body.model)
    tokenizer = required(service.engine.tokenizer, "/detokenize")
    vocab_size = max(service.engine.config.model.vocab_size, tokenizer.pipeline.get_vocab_size())
    return Text(tokenizer.decode(checks.token_ids("tokens", body.tokens, vocab_size)))
