"""Logprobs as /v1/completions lists them: tokens, scores, and where each token begins in the choice's text."""

from collections.abc import Sequence
from itertools import takewhile

from msgspec import Struct

from tokenmill.api.intake import Request
from tokenmill.outputs import Logprob, PromptLogprobs, SampleLogprobs
from tokenmill.server.protocol.common import by_rank, finite, token_label
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.tokenizer import Tokenizer


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]  # nothing predicts an echoed prompt's first token
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class Scorer:
    """One choice's. Offsets come from decoding as the text was decoded, so a split character moves them once."""

    def __init__(self, tokenizer: Tokenizer | None, request: Request, first_offset: int, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._prompt_token_ids = request.jobs[0].prompt_token_ids
        self._count = request.jobs[0].sampling.logprobs or 0
        self._as_ids = as_ids
        self._offset = first_offset
        self._detokenizer = tokenizer and Detokenizer(
            tokenizer,
            self._prompt_token_ids,
            skip_special_tokens=request.params.skip_special_tokens,
            spaces_between_special_tokens=request.params.spaces_between_special_tokens,
        )

    def add_prompt(self, to: CompletionLogprobs, positions: PromptLogprobs, echoed: str) -> None:
        assert self._tokenizer is not None
        detokenizer, offset = Detokenizer(self._tokenizer, [], skip_special_tokens=False), 0
        num_unwritten = _count_unwritten(self._tokenizer, self._prompt_token_ids, echoed)
        for index, (token_id, entries) in enumerate(zip(self._prompt_token_ids, positions, strict=True)):
            self._add(to, token_id, entries, min(offset, len(echoed)))
            offset += len(detokenizer.add(token_id)) if index >= num_unwritten else 0

    def add_output(self, to: CompletionLogprobs, token_ids: Sequence[int], positions: SampleLogprobs) -> None:
        for token_id, entries in zip(token_ids, positions, strict=True):
            self._add(to, token_id, entries, self._offset)
            self._offset += len(self._detokenizer.add(token_id)) if self._detokenizer else 0

    def _add(self, to: CompletionLogprobs, token_id: int, entries: dict[int, Logprob] | None, offset: int) -> None:
        to.tokens.append(token_label(self._tokenizer, token_id, as_id=self._as_ids))
        to.token_logprobs.append(None if entries is None else finite(entries[token_id].logprob))
        to.top_logprobs.append(None if entries is None else self._top(token_id, entries))
        to.text_offset.append(offset)

    def _top(self, token_id: int, entries: dict[int, Logprob]) -> dict[str, float]:
        """The likeliest, and the token itself. Where parts of characters read alike, the likelier stands."""
        top: dict[str, float] = {}
        for each_id, entry in by_rank(entries):
            if each_id == token_id or (entry.rank or 0) <= self._count:
                top.setdefault(token_label(self._tokenizer, each_id, as_id=self._as_ids), finite(entry.logprob))
        return top


def _count_unwritten(tokenizer: Tokenizer, token_ids: list[int], echoed: str) -> int:
    """How many special tokens, such as BOS, the tokenizer put before the text."""
    leading = [tokenizer.added_tokens[each] for each in takewhile(tokenizer.special_ids.__contains__, token_ids)]
    return next(count for count in range(len(leading) + 1) if echoed.startswith("".join(leading[count:])))
