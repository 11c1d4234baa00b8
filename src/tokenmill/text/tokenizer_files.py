"""Builds, from a model's files, the pipeline that transformers 5 would build, without importing transformers.

tokenizer.json is not the whole truth. Its settings file adds tokens, and the class that it names may replace the rules
for splitting text.
"""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, decoders, models, processors
from tokenizers import Tokenizer as Pipeline

from tokenmill.checks import one_line
from tokenmill.errors import ModelError
from tokenmill.text import rare_tokenizers
from tokenmill.text.tokenizer_classes import CLASSES, Settings, split_as_tekken
from tokenmill.text.tokenizer_settings import AS_STORED, is_rare, named_tokens, read_settings, special_tokens

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "CodeGenTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer", "RobertaTokenizer")
_WORDPIECE_CLASSES = ("BertTokenizer", "DistilBertTokenizer")
_TEKKEN_FAMILIES = ("mistral", "mistral3", "ministral")
_LARGEST_BEFORE_TEKKEN = 100_000  # tokens


def load(folder: Path) -> tuple[Pipeline, dict[str, Any]]:
    """The pipeline, and the settings that shaped it."""
    settings = read_settings(folder)
    if (folder / "tokenizer.json").is_file():
        theirs = rare_tokenizers.load_if_possible(folder, settings) if is_rare(settings) else None
        pipeline, settings = theirs or (_built(folder, settings, is_stored=True), settings)
    elif kind := _class_of_bare_vocabulary(folder, settings):
        settings["tokenizer_class"] = kind
        pipeline = _built(folder, settings, is_stored=False)
    else:
        pipeline, settings = rare_tokenizers.load(folder, settings)
    if pipeline.truncation:
        settings.setdefault("truncation_side", pipeline.truncation["direction"])
    pipeline.no_truncation()
    pipeline.no_padding()
    return pipeline, settings


def _class_of_bare_vocabulary(folder: Path, settings: Settings) -> str | None:
    """Files older than tokenizer.json hold no rules at all, so they can be read only as a class that we know."""
    declared: str = settings["tokenizer_class"]
    if (folder / "vocab.json").is_file():
        return "GPT2Tokenizer" if declared == AS_STORED else declared if declared in _BYTE_LEVEL_CLASSES else None
    return declared if (folder / "vocab.txt").is_file() and declared in _WORDPIECE_CLASSES else None


def _built(folder: Path, settings: dict[str, Any], *, is_stored: bool) -> Pipeline:
    pipeline, kind = _read_pipeline(folder, settings), CLASSES.get(settings["tokenizer_class"])
    # DeepSeek's distilled models, for one, declare Llama's class over a byte-level vocabulary.
    is_byte_level_llama = kind is CLASSES["LlamaTokenizer"] and isinstance(pipeline.decoder, decoders.ByteLevel)
    if kind and (is_byte_level_llama or not isinstance(pipeline.model, kind.model)):
        kind, settings["tokenizer_class"] = None, AS_STORED
    if kind:
        kind.split(pipeline, settings)
    _add_tokens(pipeline, settings)
    pipeline.encode_special_tokens = bool(settings.get("split_special_tokens"))
    if kind and kind.frames:
        _frame(pipeline, settings, *kind.frames)
    elif not is_stored:  # tokenizer.json says this itself
        bos, eos = (role if settings.get(f"add_{role}") else "" for role in ("bos_token", "eos_token"))
        _frame(pipeline, settings, f"{bos} $A {eos}", f"{bos} $A {eos} {bos and f'{bos}:1'} $B:1 {eos and f'{eos}:1'}")
    is_tekken = settings["model_type"] in _TEKKEN_FAMILIES and settings.get("fix_mistral_regex")
    if is_tekken and pipeline.get_vocab_size() > _LARGEST_BEFORE_TEKKEN:
        split_as_tekken(pipeline)
    return pipeline


def _read_pipeline(folder: Path, settings: Settings) -> Pipeline:
    try:
        if (folder / "tokenizer.json").is_file():
            return Pipeline.from_file(str(folder / "tokenizer.json"))
        if (folder / "vocab.json").is_file():
            return Pipeline(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
        unknown = named_tokens(settings)["unk_token"]
        return Pipeline(models.WordPiece.from_file(str(folder / "vocab.txt"), unk_token=unknown))
    except Exception as error:  # tokenizers raises nothing narrower
        raise ModelError(
            f"The tokenizer in {folder} cannot be read ({one_line(error)}). "
            "Download it again (in a Git clone, with `git lfs pull`), or upgrade tokenizers. "
            "If you have edited it, save it as UTF-8."
        ) from None


def _add_tokens(pipeline: Pipeline, settings: Settings) -> None:
    special = special_tokens(settings)

    # A new token takes the next free id, so the order matters.
    tokens = {token.content: token for _, token in sorted(pipeline.get_added_tokens_decoder().items())}
    for _, entry in sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
        if (flags := _flags(entry)) or entry["content"] not in tokens:
            tokens[entry["content"]] = AddedToken(entry["content"], **{"special": entry["content"] in special} | flags)
    for content, entry in special.items():
        tokens.setdefault(content, AddedToken(content, **_flags(entry) | {"special": True}))
    pipeline.add_tokens(list(tokens.values()))


def _flags(entry: Settings) -> dict[str, Any]:
    return {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}


def _frame(pipeline: Pipeline, settings: Settings, single: str, pair: str) -> None:
    """Puts special tokens around a text, and around a pair. A role that has no token is left out."""
    named = named_tokens(settings)

    def pieces(frame: str) -> list[str]:
        return [piece for piece in frame.split() if piece[0] == "$" or piece.partition(":")[0] in named]

    roles = named.keys() & set(re.findall(r"\w+", pair))
    tokens = [{"id": role, "ids": [pipeline.token_to_id(named[role])], "tokens": [named[role]]} for role in roles]
    pipeline.post_processor = processors.TemplateProcessing(pieces(single), pieces(pair), tokens)
