"""Builds, from a model's files, the pipeline that transformers 5 would build, without importing transformers.

tokenizer.json is not the whole truth. Its settings file adds tokens, and the class that it names may replace the rules
for splitting text.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from tokenmill.checks import one_line
from tokenmill.config.json_file import read_json
from tokenmill.errors import ModelError

_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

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
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The pipeline, and the settings: tokenizer_config.json with the older files that it replaced folded in."""
    pipeline, settings = _read_pipeline(folder), _read_settings(folder)
    pipeline.no_truncation()
    pipeline.no_padding()
    if not (folder / "tokenizer.json").is_file():
        _split_as_gpt2(pipeline, settings)
    match settings["tokenizer_class"]:
        case "GPT2Tokenizer" | "CodeGenTokenizer":
            _split_as_gpt2(pipeline, settings)
        case "Qwen2Tokenizer":
            _split_as_qwen2(pipeline, settings)
        case "LlamaTokenizer" if isinstance(pipeline.decoder, decoders.ByteLevel):
            settings["tokenizer_class"] = ""  # wrongly declared, as by DeepSeek's distilled models
        case "LlamaTokenizer":
            _split_as_llama(pipeline, settings)
    _add_tokens(pipeline, settings)
    if not (folder / "tokenizer.json").is_file():
        _frame_prompts(pipeline, settings)
    return pipeline, settings


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The special tokens that have a role, such as {"eos_token": "</s>"}."""
    tokens = _DEFAULT_TOKENS.get(settings["tokenizer_class"], {}) | dict(settings)
    return {role: _content(tokens[role]) for role in _TOKEN_ROLES if tokens.get(role)}


def _read_pipeline(folder: Path) -> tokenizers.Tokenizer:
    try:
        if (folder / "tokenizer.json").is_file():
            return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        return tokenizers.Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    except Exception as error:  # tokenizers raises nothing narrower
        raise ModelError(
            f"The tokenizer in {folder} cannot be read ({one_line(error)}). Download it again, or upgrade tokenizers."
        ) from None


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = _read_optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= _read_optional(folder / "special_tokens_map.json")
        settings["added_tokens_decoder"] = {
            token_id: {"content": content} for content, token_id in _read_optional(folder / "added_tokens.json").items()
        }
    model = _read_optional(folder / "config.json")
    family = model.get("model_type", "")
    declared = settings.get("tokenizer_class") or model.get("tokenizer_class")
    if not declared or family == "qwen2":  # Qwen2's descendants often declare another family's class
        declared = _CLASS_OF_FAMILY.get(family, "")
    settings["tokenizer_class"] = declared.removesuffix("Fast")
    return settings


def _split_as_gpt2(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    pipeline.normalizer = normalizers.Sequence([])
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    pipeline.decoder = decoders.ByteLevel()


def _split_as_qwen2(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    pipeline.normalizer = normalizers.NFC()
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    pipeline.decoder = decoders.ByteLevel()


def _split_as_llama(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if settings.get("legacy") else "first"  # "always" also puts a space after special tokens
        steps.append(decoders.Strip(content=" ", left=1))
    pipeline.normalizer = normalizers.Sequence([])
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(replacement="▁", prepend_scheme=scheme, split=False)
    pipeline.decoder = decoders.Sequence(steps)


def _add_tokens(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    extras = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    extras = extras.values() if isinstance(extras, Mapping) else extras
    special = [*named_tokens(settings).values(), *map(_content, extras)]

    # A new token takes the next free id, so the order matters.
    tokens = {token.content: token for _, token in sorted(pipeline.get_added_tokens_decoder().items())}
    for _, entry in sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
        flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        if flags or entry["content"] not in tokens:
            flags.setdefault("special", entry["content"] in special)
            tokens[entry["content"]] = AddedToken(entry["content"], **flags)
    for content in special:
        tokens.setdefault(content, AddedToken(content, special=True))
    pipeline.add_tokens(list(tokens.values()))


def _frame_prompts(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Puts BOS and EOS around a prompt as the settings ask. tokenizer.json, where there is one, says this itself."""
    named = named_tokens(settings)
    before, after = (
        [named[role]] if settings.get(f"add_{role}") and role in named else [] for role in ("bos_token", "eos_token")
    )
    pipeline.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(token, pipeline.token_to_id(token)) for token in {*before, *after}],
    )


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
