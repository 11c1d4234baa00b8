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
from tokenmill.errors import ModelError
from tokenmill.text.tokenizer_settings import named_tokens, read_settings, special_tokens

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The pipeline, and the settings that shaped it."""
    pipeline, settings = _read_pipeline(folder), read_settings(folder)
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
    pipeline.encode_special_tokens = bool(settings.get("split_special_tokens"))
    if not (folder / "tokenizer.json").is_file():
        _frame_prompts(pipeline, settings)
    return pipeline, settings


def _read_pipeline(folder: Path) -> tokenizers.Tokenizer:
    try:
        if (folder / "tokenizer.json").is_file():
            return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        return tokenizers.Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    except Exception as error:  # tokenizers raises nothing narrower
        raise ModelError(
            f"The tokenizer in {folder} cannot be read ({one_line(error)}). "
            "Download it again (in a Git clone, with `git lfs pull`), or upgrade tokenizers."
        ) from None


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
    special = special_tokens(settings)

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
