"""Small tokenizers, trained on the spot and laid out as the real ones are on the Hub."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    "Hello, my name is Ada. The future of AI is bright, isn't it?",
    "The quick brown fox jumps over the lazy dog 1234567890 times.\n\n1. one\n2. two",
    "def add(a, b):\n    return a + b  # café, naïve",
]
HARD_TEXTS = [
    *CORPUS,
    "",
    " ",
    "  two spaces,\ttab and trailing  ",
    "日本語 🙂👍🏽 é vs e\u0301",
    "नमस्ते สวัสดี",
    "I'LL pay 12345 or  6\r\n\r\n7",
    "<s>after</s> between <s> spaced</s>",
    "<|endoftext|>x<|im_start|>user\nhi<|im_end|>\n<tool_call> <pad>",
    "A Café [MASK] or <mask> <bos>x<|end|><|channel>a<|video|>\u00a0\u200b",
]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# It has the limits of gpt-oss's: instructions only first, one call to a message, and a result as a JSON string.
HARMONY = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort | default("medium") }}<|end|>
{%- set state = namespace(called=none) %}
{%- for tool in tools or () %}{{ "// " + tool.function.description }}type {{ tool.function.name }};{% endfor %}
{%- for m in messages %}
  {%- if m.role in ("system", "developer") and loop.first %}<|start|>developer<|message|>{{ "" + m.content }}<|end|>
  {%- elif m.role == "user" %}<|start|>user<|message|>{{ "" + m.content }}<|end|>
  {%- elif m.role == "tool" %}<|start|>functions.{{ state.called }} to=assistant<|channel|>commentary<|message|>
    {{- m.content | tojson }}<|end|>
  {%- elif m.tool_calls %}
    {%- if m.content and m.thinking %}{{ raise_exception("not both") }}{% endif %}
    {%- set answers = messages[loop.index:] | selectattr("role", "eq", "assistant") | rejectattr("tool_calls") | list %}
    {%- if m.thinking and not answers %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
    {%- endif %}
    {%- set state.called = m.tool_calls[0].function.name %}<|start|>assistant to=functions.{{ state.called -}}
    <|channel|>commentary json<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>
  {%- elif m.role == "assistant" %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""


def write_json(path: Path, **content: Any) -> None:
    path.write_text(json.dumps(content), encoding="utf-8")


def added_token(content: str, *, special: bool = True, normalized: bool = False) -> dict[str, Any]:
    flags = {"lstrip": False, "rstrip": False, "single_word": False}
    return {"content": content, "special": special, "normalized": normalized, **flags}


def byte_level(special_tokens: list[str], vocab_size: int = 330) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def opt(folder: Path) -> None:
    """As facebook/opt-125m: vocab.json with merges.txt, no class named, and </s> put before every prompt."""
    byte_level(["<s>", "<pad>", "</s>", "<unk>"]).model.save(str(folder))
    roles = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    tokens = {role: added_token(content, normalized=True) for role, content in roles.items()}
    for token in tokens.values():
        del token["special"]
    typed = {role: token | {"__type": "AddedToken"} for role, token in tokens.items()}
    write_json(folder / "tokenizer_config.json", errors="replace", add_prefix_space=False, add_bos_token=True, **typed)
    write_json(folder / "special_tokens_map.json", **tokens)
    write_json(folder / "config.json", model_type="opt")


def phi(folder: Path) -> None:
    """As phi-2, whose added tokens are runs of white space, here listed in the older added_tokens.json."""
    tokenizer = byte_level(["<|endoftext|>"])
    tokenizer.model.save(str(folder))
    size = tokenizer.get_vocab_size()
    write_json(folder / "added_tokens.json", **{"    ": size, "  ": size + 1})
    write_json(folder / "tokenizer_config.json", tokenizer_class="CodeGenTokenizer")
    write_json(folder / "config.json", model_type="phi")


def qwen(folder: Path) -> None:
    """tokenizer.json stores padding and truncation, and lacks both Qwen's splitting rules and a token."""
    tokenizer = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))
    added = {token_id: added_token(token.content) for token_id, token in tokenizer.get_added_tokens_decoder().items()}
    added[tokenizer.get_vocab_size()] = added_token("<tool_call>", special=False)
    write_json(
        folder / "tokenizer_config.json",
        tokenizer_class="Qwen2Tokenizer",
        added_tokens_decoder=added,
        bos_token=None,
        eos_token="<|im_end|>",
        chat_template=CHATML,
    )
    write_json(folder / "config.json", model_type="qwen3")


def qwen3_5(folder: Path, tokenizer_class: str = "Qwen3_5Tokenizer") -> None:
    """One merge joins a letter to a combining mark, which Qwen2's rules would keep apart."""
    qwen(folder)
    stored, settings = (json.loads((folder / f"tokenizer{name}.json").read_text()) for name in ("", "_config"))
    ((letter, _),), ((mark, _),) = map(pre_tokenizers.ByteLevel(False).pre_tokenize_str, "ว\u0e31")
    *_, pair = stored["model"]["merges"]
    stored["model"]["merges"][-1] = [letter[-1], mark[0]]
    stored["model"]["vocab"][letter[-1] + mark[0]] = stored["model"]["vocab"].pop("".join(pair))
    write_json(folder / "tokenizer.json", **stored)
    write_json(folder / "tokenizer_config.json", **settings | {"tokenizer_class": tokenizer_class})
    write_json(folder / "config.json", model_type="qwen3_5")


def gemma4(folder: Path) -> None:
    """Its markers have roles of their own."""
    roles = {"soc_token": "<|channel>", "eoc_token": "<channel|>", "escape_token": '<|"|>'}
    llama2(folder, family="gemma4", tokenizer_class="GemmaTokenizer", extra_special_tokens=["<|video|>"], **roles)


def llama3(folder: Path, tokenizer_class: str = "PreTrainedTokenizerFast") -> None:
    """Byte-level, with BOS put first by tokenizer.json and by the chat template alike."""
    tokenizer = byte_level(["<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", tokenizer_class=tokenizer_class, bos_token="<s>", eos_token="</s>")
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" + CHATML)
    write_json(folder / "config.json", model_type="llama")


def llama2(folder: Path, *, normalized: bool = False, family: str = "llama", **settings: Any) -> None:
    """SentencePiece with byte fallback, in the old form whose normalizer puts a space before every stretch of text."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=380, special_tokens=reserved, show_progress=False)
    )
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.add_special_tokens([AddedToken(token, normalized=normalized) for token in reserved[:3]])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True} | settings
    write_json(folder / "tokenizer_config.json", **settings)
    write_json(folder / "config.json", model_type=family)


def phi3(folder: Path) -> None:
    """Llama 2's vocabulary, with added tokens that swallow the white space after them."""
    llama2(folder, family="phi3", legacy=False, bos_token="<s>", eos_token="<|endoftext|>")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(each, rstrip=True) for each in ("<|endoftext|>", "<|im_end|>")])
    tokenizer.save(str(folder / "tokenizer.json"))


def phi4(folder: Path) -> None:
    """It declares GPT-2's class, whose rules for splitting are not its own."""
    tokenizer = byte_level(["<|endoftext|>"])
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", eos_token="<|endoftext|>")
    write_json(folder / "config.json", model_type="phi3")


def gpt_oss(folder: Path) -> None:
    markers = ["<|return|>", "<|call|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
    byte_level(["<|endoftext|>", *markers]).save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", eos_token="<|return|>")
    (folder / "chat_template.jinja").write_text(HARMONY)
    write_json(folder / "config.json", model_type="gpt_oss")


def bert(folder: Path, *, is_bare: bool = False, **settings: Any) -> None:
    """Any tokenizer.json has other rules than the settings ask for."""
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=200, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([*CORPUS, "日本語"], trainer)
    if is_bare:
        tokenizer.model.save(str(folder))
    else:
        tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", **settings)
    write_json(folder / "config.json", model_type="bert")


def roberta(folder: Path) -> None:
    byte_level(["<s>", "<pad>", "</s>", "<unk>", "<mask>"]).model.save(str(folder))
    write_json(folder / "special_tokens_map.json", mask_token=added_token("<mask>") | {"lstrip": True})
    write_json(folder / "config.json", model_type="roberta")


def xlm_roberta(folder: Path) -> None:
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    trainer = trainers.UnigramTrainer(vocab_size=90, special_tokens=special, unk_token="<unk>", show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.normalizer = normalizers.Lowercase()  # which the class drops
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "config.json", model_type="xlm-roberta")


LAYOUTS = {
    "opt": opt,
    "phi": phi,
    "qwen": qwen,
    "qwen3.5": qwen3_5,
    "llama3": llama3,
    "llama3-wrongly-declared": lambda folder: llama3(folder, "LlamaTokenizerFast"),
    "llama2": llama2,
    "llama2-legacy": lambda folder: llama2(folder, legacy=True),
    "llama2-normalized-specials": lambda folder: llama2(folder, normalized=True),
    "llama2-no-prefix": lambda folder: llama2(folder, add_prefix_space=False),
    "mistral": lambda folder: llama2(folder, family="mistral", legacy=False, bos_token="<s>", eos_token="</s>"),
    "mixtral-legacy": lambda folder: llama2(folder, family="mixtral", legacy=True, eos_token="</s>"),
    "gemma3": lambda folder: llama2(folder, family="gemma3_text", tokenizer_class="GemmaTokenizer"),
    "gemma4": gemma4,
    "phi3": phi3,
    "phi4": phi4,
    "gpt-oss": gpt_oss,
    "bert": bert,
    "bert-bare": lambda folder: bert(folder, is_bare=True),
    "bert-cased": lambda folder: bert(folder, do_lower_case=False, tokenize_chinese_chars=False),
    "bert-with-accents": lambda folder: bert(folder, is_bare=True, strip_accents=False),
    "roberta-bare": roberta,
    "xlm-roberta": xlm_roberta,
}
