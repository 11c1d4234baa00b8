"""What each of transformers 5's tokenizer classes imposes on a vocabulary, whatever tokenizer.json says."""

import base64
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Pipeline

Settings: TypeAlias = Mapping[str, Any]

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 keeps combining marks, such as Hindi's and Thai's vowels, within their words.
_QWEN3_5_WORDS = _QWEN2_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_MARK, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"{_MARK}{_UPPER}*{_LOWER}+|{_MARK}{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerClass(NamedTuple):
    model: type  # a vocabulary of another kind shows that the class was wrongly declared
    split: Callable[[Pipeline, Settings], None]
    default_tokens: Mapping[str, str]  # by role
    # What goes around one text and around a pair, as the tokenizers library spells it, with roles for tokens.
    frames: tuple[str, str] | None = None


def split_as_tekken(pipeline: Pipeline) -> None:
    """Some of Mistral's tokenizer.json files have another model's pattern, which `fix_mistral_regex` replaces."""
    pipeline.pre_tokenizer = _words_as_bytes(_TEKKEN_WORDS, add_prefix_space=False)


def _split_as_gpt2(pipeline: Pipeline, settings: Settings) -> None:
    pipeline.normalizer = normalizers.Sequence([])
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    pipeline.decoder = decoders.ByteLevel()


def _split_as_qwen(words: str, pipeline: Pipeline, settings: Settings) -> None:
    pipeline.normalizer = normalizers.NFC()
    pipeline.pre_tokenizer = _words_as_bytes(words, add_prefix_space=bool(settings.get("add_prefix_space")))
    pipeline.decoder = decoders.ByteLevel()


def _split_as_llama(pipeline: Pipeline, settings: Settings) -> None:
    steps = _pieces_to_text()
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if settings.get("legacy") else "first"  # "always" also puts a space after special tokens
        steps.append(decoders.Strip(content=" ", left=1))
    pipeline.normalizer = normalizers.Sequence([])
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(replacement="▁", prepend_scheme=scheme, split=False)
    pipeline.decoder = decoders.Sequence(steps)


def _split_as_gemma(pipeline: Pipeline, settings: Settings) -> None:
    pipeline.normalizer = normalizers.Replace(" ", "▁")
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([])
    pipeline.decoder = decoders.Sequence(_pieces_to_text())


def _split_as_bert(pipeline: Pipeline, settings: Settings) -> None:
    strips_accents = settings.get("strip_accents")  # None follows do_lower_case
    pipeline.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        strip_accents=None if strips_accents is None else bool(strips_accents),
        lowercase=bool(settings.get("do_lower_case", True)),
    )
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()


def _split_as_xlm_roberta(pipeline: Pipeline, settings: Settings) -> None:
    """Of the stored normalizers only SentencePiece's own table is kept, and runs of white space count as one."""
    stored = json.loads(pipeline.normalizer.__getstate__()) if pipeline.normalizer else {}
    tables = [step["precompiled_charsmap"] for step in stored.get("normalizers", [stored]) if _is_table(step)]
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    pipeline.normalizer = normalizers.Sequence([normalizers.Precompiled(base64.b64decode(each)) for each in tables[:1]])
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    pipeline.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _is_table(normalizer: Settings) -> bool:
    return bool(normalizer.get("precompiled_charsmap"))


def _words_as_bytes(words: str, *, add_prefix_space: bool) -> pre_tokenizers.PreTokenizer:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), behavior="isolated"), to_bytes])


def _pieces_to_text() -> list[decoders.Decoder]:
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_END = "<|endoftext|>"
_GPT2 = TokenizerClass(models.BPE, _split_as_gpt2, _roles(bos=_END, eos=_END, unk=_END))
_BERT = TokenizerClass(
    models.WordPiece,
    _split_as_bert,
    _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]"),
    ("cls_token $A sep_token", "cls_token $A sep_token $B:1 sep_token:1"),
)
_QWEN_TOKENS = _roles(eos=_END, unk=_END, pad=_END)
_ROBERTA_TOKENS = _roles(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")

CLASSES = {
    "GPT2Tokenizer": _GPT2,
    "CodeGenTokenizer": _GPT2,
    "Qwen2Tokenizer": TokenizerClass(models.BPE, functools.partial(_split_as_qwen, _QWEN2_WORDS), _QWEN_TOKENS),
    "Qwen3_5Tokenizer": TokenizerClass(models.BPE, functools.partial(_split_as_qwen, _QWEN3_5_WORDS), _QWEN_TOKENS),
    "LlamaTokenizer": TokenizerClass(models.BPE, _split_as_llama, _roles(bos="<s>", eos="</s>", unk="<unk>")),
    "GemmaTokenizer": TokenizerClass(
        models.BPE, _split_as_gemma, _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
    ),
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "RobertaTokenizer": TokenizerClass(
        models.BPE,
        _split_as_gpt2,
        _ROBERTA_TOKENS,
        ("cls_token $A sep_token", "cls_token $A sep_token sep_token $B sep_token"),
    ),
    "XLMRobertaTokenizer": TokenizerClass(
        models.Unigram,
        _split_as_xlm_roberta,
        _ROBERTA_TOKENS,
        ("bos_token $A eos_token", "bos_token $A eos_token eos_token $B eos_token"),
    ),
}
