"""Generated tokens to text, one token at a time."""

import codecs

from tokenmill.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_LONGEST_UNFINISHED_CHARACTER = 3  # in bytes, and so in tokens
_CONTINUING_BYTES = range(0x80, 0xC0)


class Detokenizer:
    """Gives the text that each token adds to the prompt and the tokens before it. Text once given never changes."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: list[int],
        *,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
        kept_special_ids: frozenset[int] = frozenset(),
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped_ids = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._kept_ids = kept_special_ids
        # Some decoders put a space before each added token. These go without one when they follow each other.
        self._unspaced = {} if skip_special_tokens or spaces_between_special_tokens else tokenizer.added_tokens
        self._previous_id = -1
        self._drop_space = tokenizer.drops_first_space and self._skipped_ids.issuperset(prompt_token_ids)

        self._decode = _Utf8Decoder(errors="replace").decode
        # A prompt of token ids may end inside a character. That is the output's only if the output goes on with it.
        prompt = _Utf8Decoder(errors="replace")
        prompt.decode(b"".join(map(self._token_bytes, prompt_token_ids[-_LONGEST_UNFINISHED_CHARACTER:])))
        self._unfinished, _ = prompt.getstate()

    def add(self, token_id: int) -> str:
        if token_id in self._skipped_ids and token_id not in self._kept_ids:
            return ""
        piece = self._token_bytes(token_id)
        if self._unspaced:
            if token_id in self._unspaced and self._previous_id in self._unspaced:
                piece = self._unspaced[token_id].encode()
            self._previous_id = token_id
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        if self._unfinished and piece:
            piece, self._unfinished = self._unfinished + piece if piece[0] in _CONTINUING_BYTES else piece, b""
        return self._decode(piece)

    def finish(self) -> str:
        """U+FFFD if the output ended inside a character, as the tokenizer's own `decode` gives."""
        return self._decode(b"", True)
