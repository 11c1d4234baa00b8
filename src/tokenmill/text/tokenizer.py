"""A model's tokenizer: text to ids, and each id to the bytes that it stands for."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import tokenizers
from tokenizers import decoders

from tokenmill.text import tokenizer_files, tokenizer_settings

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)).difference(_PRINTABLE_BYTES)))
}
# SentencePiece vocabularies have a token for each byte, to spell the characters that they lack.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pipeline, self.settings = tokenizer_files.load(folder)
        self.named_tokens = tokenizer_settings.named_tokens(self.settings)
        self.eos_token_id = self.id_of_role("eos_token")

        added = self.pipeline.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

        # A token's bytes in the middle of a text. They are found on first use, which keeps them out of start-up.
        self.uncached_token_bytes = functools.partial(_token_bytes, self.pipeline)
        self.token_bytes: Callable[[int], bytes] = functools.cache(self.uncached_token_bytes)
        # SentencePiece puts a space before a text, and drops it again in decoding. WordPiece has one before each word.
        decoder = self.pipeline.decoder
        self.drops_first_space = decoder is None or "a a" in (decoder.decode([a, a]) for a in ("▁a", "a"))

    def id_of_role(self, role: str) -> int | None:
        token_id: int | None = self.pipeline.token_to_id(self.named_tokens[role]) if role in self.named_tokens else None
        return token_id

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.encode_all([text], add_special_tokens=add_special_tokens)[0]

    def encode_all(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        encodings = self.pipeline.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self.pipeline.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return text

    def token_text(self, token_id: int) -> str:
        """One token as text, with U+FFFD for any part of a character."""
        return self.token_bytes(token_id).decode(errors="replace")


def _token_bytes(pipeline: tokenizers.Tokenizer, token_id: int) -> bytes:
    token: str | None = pipeline.id_to_token(token_id)
    decoder = pipeline.decoder
    if token is None:  # a model's vocabulary is often padded beyond its tokenizer's
        return b""
    if decoder is None:
        return f" {token}".encode()
    if isinstance(decoder, decoders.ByteLevel):
        if all(character in _BYTE_OF_CHARACTER for character in token):
            return bytes(_BYTE_OF_CHARACTER[character] for character in token)
        return token.encode()  # an added token
    if byte := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    after_a_word: str = decoder.decode(["a", token])  # decoders treat a text's first token differently
    return after_a_word.removeprefix("a").encode()
