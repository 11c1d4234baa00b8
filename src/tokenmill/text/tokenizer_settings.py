"""tokenizer_config.json, checked, with the older files that it replaced folded in."""

import os
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokenmill.config.json_file import read_json
from tokenmill.errors import ModelError
from tokenmill.text.tokenizer_classes import CLASSES

_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
AS_STORED = "TokenizersBackend"  # the class that takes tokenizer.json as it is
# For a repository that declares no class.
_CLASS_OF_FAMILY = {
    **dict.fromkeys(("", "llama", "gpt_oss", "gemma4", "gemma4_text"), AS_STORED),
    **dict.fromkeys(("gpt2", "opt", "phi"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("bert", "distilbert"), "BertTokenizer"),
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
# Whatever it declares: these families' repositories often name another family's class.
_IMPOSED_CLASS = {
    **dict.fromkeys(("mistral", "mistral3", "ministral", "mixtral", "phi3", "granite", "olmo2"), AS_STORED),
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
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
    family = str(model.get("model_type") or "")
    declared = settings.get("tokenizer_class") or model.get("tokenizer_class")
    _check(settings | {"tokenizer_class": declared}, folder)
    name = (_IMPOSED_CLASS.get(family) or declared or _CLASS_OF_FAMILY.get(family, "")).removesuffix("Fast")
    return settings | {"tokenizer_class": AS_STORED if name == "PreTrainedTokenizer" else name, "model_type": family}


def is_rare(settings: Mapping[str, Any]) -> bool:
    """Whether transformers may have rules for it that are not known here: its class's, or its family's."""
    name, family = settings["tokenizer_class"], settings["model_type"]
    return name != AS_STORED and (name not in CLASSES or family not in _CLASS_OF_FAMILY | _IMPOSED_CLASS)


def read_optional(path: Path) -> dict[str, Any]:
    """A broken link is an error, since the prompts would change if it passed for a file that the model lacks."""
    return read_json(path) if os.path.lexists(path) else {}


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The special tokens that have a role, such as {"eos_token": "</s>"}. A model may make up roles of its own."""
    return {role: _content(token) for role, token in _tokens_by_role(settings).items()}


def special_tokens(settings: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Those with a role, then the others, each with any flags that the settings give it."""
    lists = (settings.get(key) for key in ("extra_special_tokens", "additional_special_tokens"))
    extras = next((each for each in lists if each and isinstance(each, list)), [])
    return {
        _content(each): {} if isinstance(each, str) else each for each in [*_tokens_by_role(settings).values(), *extras]
    }


def _tokens_by_role(settings: Mapping[str, Any]) -> dict[str, Any]:
    kind = CLASSES.get(settings["tokenizer_class"])
    tokens = {**(kind.default_tokens if kind else {}), **settings}
    roles = [*_TOKEN_ROLES, *(key for key in tokens if key.endswith("_token") and _is_token(tokens[key]))]
    if isinstance(extras := settings.get("extra_special_tokens"), Mapping):
        tokens, roles = tokens | dict(extras), [*roles, *extras]
    return {role: tokens[role] for role in roles if tokens.get(role)}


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
