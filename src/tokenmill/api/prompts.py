"""The forms that a prompt may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.params import checked_truncation


class _Extras(TypedDict, total=False):
    cache_salt: str  # only prompts with the same salt share the prefix cache
    multi_modal_data: Mapping[str, Any]  # {"image": a Pillow image or a list}, one for each placeholder
    mm_processor_kwargs: Mapping[str, Any]  # on top of the engine's


class _Labelled(_Extras, total=False):
    prompt: str  # handed back in RequestOutput.prompt; the model sees only the ids


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Labelled):
    prompt_token_ids: list[int]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt

_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "mm_processor_kwargs")
_UNSUPPORTED_KEYS = (
    "multi_modal_uuids",
    "prompt_embeds",
    "token_type_ids",
    "encoder_prompt",
    "decoder_prompt",
)


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt of any form. It has text, ids or both, and ids win."""

    text: str | None
    token_ids: list[int] | None = None
    cache_salt: bytes = b""
    pictures: Sequence[object] = ()
    processor_changes: object = None


@dataclass(frozen=True)
class Tokenization:
    """How a call turns its prompts into ids."""

    add_special_tokens: bool
    truncate_prompt_tokens: int | None = None  # a prompt's own SamplingParams field beats it
    truncation_side: str | None = None  # the side that is cut off: "left", unless it is "right"

    def changed_by(self, tokenization_kwargs: object) -> "Tokenization":
        if tokenization_kwargs is None:
            return self
        if not isinstance(tokenization_kwargs, Mapping):
            raise checks.refusal("tokenization_kwargs", "a dict", tokenization_kwargs)
        changes = dict(tokenization_kwargs)
        if changes.pop("truncation", None) is True:  # transformers' spelling
            changes["truncate_prompt_tokens"] = changes.pop("max_length", None) or -1
        elif tokenization_kwargs.get("truncation"):
            raise checks.refusal("truncation", "True or False", tokenization_kwargs["truncation"])
        for name in changes:
            if name not in vars(self):
                raise checks.unknown_name(name, "supported in tokenization_kwargs", vars(self))
        merged = vars(self) | changes
        if merged["truncation_side"] not in (None, "left", "right"):
            raise checks.refusal("truncation_side", "'left' or 'right'", merged["truncation_side"])
        return Tokenization(
            checks.switch("add_special_tokens", merged["add_special_tokens"]),
            checked_truncation(merged["truncate_prompt_tokens"]),
            merged["truncation_side"],
        )


PLAIN_TEXT = Tokenization(add_special_tokens=True)
TEMPLATED_TEXT = Tokenization(add_special_tokens=False)  # a chat template writes BOS itself


def split_prompts(prompts: object) -> list[Any]:
    """One prompt or many, as a list. A flat list of integers is one prompt."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = checks.items("prompts", prompts, of="prompts")
    return [listed] if listed and hasattr(listed[0], "__index__") and not hasattr(listed[0], "__len__") else listed


def one_each(name: str, value: Any, num_prompts: int) -> Sequence[object]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise ValidationError(
            f"{name} has {len(value)} entries for {num_prompts} prompts. Pass one for each prompt.", parameter=name
        )
    return value


def read_prompt(given: object, *, may_have_images: bool = False) -> Prompt:
    if isinstance(given, str):
        return Prompt(checks.text("prompt", given))
    if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping) and "role" in given[0]:
        raise ValidationError("This prompt is a conversation. Pass it to chat(), not generate().", parameter="prompt")
    if isinstance(given, list | tuple) or hasattr(given, "tolist"):
        given = {"prompt_token_ids": given}
    if not isinstance(given, Mapping):
        raise checks.refusal("prompt", "a string, a list of token ids or a dict", given)

    if "role" in given:
        raise ValidationError("This prompt is a chat message. Pass it to chat(), not generate().", parameter="prompt")
    for key, value in given.items():
        if key in _UNSUPPORTED_KEYS:
            if value is not None and not (isinstance(value, Mapping) and not value):
                raise ValidationError(f"{key} is not supported. Remove it from the prompt.", parameter=key)
        elif key not in _KEYS:
            raise checks.unknown_name(key, "a key of a prompt", _KEYS)
    text, token_ids, salt, media, processor_changes = map(given.get, _KEYS)
    if text is None and token_ids is None:
        raise ValidationError("The prompt dict is empty. Give it 'prompt' or 'prompt_token_ids'.", parameter="prompt")
    pictures = [] if media is None else _pictures(media)
    if pictures and not may_have_images:
        raise ValidationError(
            "multi_modal_data is not supported. Send text or token ids only.", parameter="multi_modal_data"
        )
    return Prompt(
        text=None if text is None else checks.text("prompt", text),
        token_ids=None if token_ids is None else checks.token_ids("prompt_token_ids", token_ids),
        cache_salt=b"" if salt is None else checks.text("cache_salt", salt).encode(),
        pictures=pictures,
        processor_changes=processor_changes,
    )


def _pictures(media: object) -> list[object]:
    if not isinstance(media, Mapping):
        raise checks.refusal("multi_modal_data", "a dict", media)
    listed = {
        kind: list(given) if isinstance(given, list | tuple) else [given]
        for kind, given in media.items()
        if given is not None
    }
    if other := next((kind for kind in listed if kind != "image" and listed[kind]), None):
        raise ValidationError(
            f"{other!r} in multi_modal_data is not supported. Send only 'image'.", parameter="multi_modal_data"
        )
    return listed.get("image", [])
