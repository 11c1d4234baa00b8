"""tokenizer_config.json, checked, with the older files that it replaced folded in."""

import os
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokenmill.config.json_file import read_json
from tokenmill.errors import ModelError

_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_CLASS_OF_FAMILY = {
    "gpt2": "GPT2Tokenizer",
    "opt": "GPT2Tokenizer",
    "phi": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "CodeGenTokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}


def read_settings(folder: Path) -> dict[str, Any]:
    settings = read_optional(folder / "tokenizer_config.json")
    if settings.get("added_tokens_decoder") is None:
        settings |= read_optional(folder / "special_tokens_map.json")
        settings["added_tokens_decoder"] = {
            str(token_id): {"content": content}
            for content, token_id in read_optional(folder / "added_tokens.json").items()
        }
    model = read_optional(folder / "config.json")
    family = str(model.get("model_type"))
    declared = settings.get("tokenizer_class") or model.get("tokenizer_class")
    if not declared or family == "qwen2":  # Qwen2's descendants often declare another family's class
        declared = _CLASS_OF_FAMILY.get(family, "")
    _check(settings | {"tokenizer_class": declared}, folder)
    return settings | {"tokenizer_class": declared.removesuffix("Fast")}


def read_optional(path: Path) -> dict[str, Any]:
    """A broken link is an error, since the prompts would change if it passed for a file that the model lacks."""
    return read_json(path) if os.path.lexists(path) else {}


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The special tokens that have a role, such as {"eos_token": "</s>"}. A model may make up roles of its own."""
    tokens = _DEFAULT_TOKENS.get(settings["tokenizer_class"], {}) | dict(settings)
    roles = [*_TOKEN_ROLES, *(key for key in tokens if key.endswith("_token") and _is_token(tokens[key]))]
    if isinstance(extras := settings.get("extra_special_tokens"), Mapping):
        tokens, roles = tokens | dict(extras), [*roles, *extras]
    return {role: _content(tokens[role]) for role in roles if tokens.get(role)}


def special_tokens(settings: Mapping[str, Any]) -> list[str]:
    """Those with a role, then the others."""
    lists = (settings.get(key) for key in ("extra_special_tokens", "additional_special_tokens"))
    extras = next((each for each in lists if each and isinstance(each, list)), [])
    return [*named_tokens(settings).values(), *map(_content, extras)]


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _is_token(value: object) -> bool:
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _are_tokens(value: object) -> bool:
    return isinstance(value, list | dict) and all(map(_is_token, value.values() if isinstance(value, dict) else value))


def _are_tokens_by_id(value: object) -> bool:
    return isinstance(value, dict) and all(
        token_id.isdecimal() and isinstance(token, dict) and _is_token(token) for token_id, token in value.items()
    )


def _check(settings: Mapping[str, Any], folder: Path) -> None:
    forms: dict[str, tuple[str, Callable[[object], bool]]] = {
        **dict.fromkeys(_TOKEN_ROLES, ("the text of one token", _is_token)),
        **dict.fromkeys(("extra_special_tokens", "additional_special_tokens"), ("a list of tokens", _are_tokens)),
        "added_tokens_decoder": ("an object from ids to tokens", _are_tokens_by_id),
        "tokenizer_class": ("the name of a class", lambda value: isinstance(value, str)),
    }
    for key, (form, fits) in forms.items():
        if (value := settings.get(key)) is not None and not fits(value):
            raise ModelError(
                f"In the tokenizer's settings in {folder}, {key} must be {form}, not {reprlib.repr(value)}; "
                "mend the entry, or download the tokenizer again."
            )
