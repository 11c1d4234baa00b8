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
    "I'LL pay 12345 or  6\r\n\r\n7",
    "<s>after</s> between <s> spaced</s>",
    "<|endoftext|>x<|im_start|>user\nhi<|im_end|>\n<tool_call> <pad>",
]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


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


def llama3(folder: Path, tokenizer_class: str = "PreTrainedTokenizerFast") -> None:
    """Byte-level, with BOS put first by tokenizer.json and by the chat template alike."""
    tokenizer = byte_level(["<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", tokenizer_class=tokenizer_class, bos_token="<s>", eos_token="</s>")
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" + CHATML)
    write_json(folder / "config.json", model_type="llama")


def llama2(folder: Path, *, normalized: bool = False, **settings: Any) -> None:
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
    write_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True, **settings)
    write_json(folder / "config.json", model_type="llama")


LAYOUTS = {
    "opt": opt,
    "phi": phi,
    "qwen": qwen,
    "llama3": llama3,
    "llama3-wrongly-declared": lambda folder: llama3(folder, "LlamaTokenizerFast"),
    "llama2": llama2,
    "llama2-legacy": lambda folder: llama2(folder, legacy=True),
    "llama2-normalized-specials": lambda folder: llama2(folder, normalized=True),
    "llama2-no-prefix": lambda folder: llama2(folder, add_prefix_space=False),
}
