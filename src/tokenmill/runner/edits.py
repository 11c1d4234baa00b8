"""Allowed ids, biases, minimum lengths, penalties and bad words, applied to logits in vLLM's order.

Each edit touches a short list of *cells*, `row * vocabulary + token id`, worked out afresh from the plan. A job's
last tokens may still be pending, so whatever depends on their values is decided on the device. Long lists of
allowed ids and biases are instead made into a row of offsets, once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.plan import Chunk, Ints, LogitEdits
from tokenmill.runner.bad_words import BadWords
from tokenmill.runner.transfer import upload

LONG_LIST = 256  # ids


class _Row(NamedTuple):
    number: int
    edits: LogitEdits
    history: Ints  # the prompt, then the output so far
    num_prompt: int


class LogitEditor:
    def __init__(self, kernels: Kernels, vocab_size: int, drawn: Tensor) -> None:
        self._kernels = kernels
        self._device = kernels.device
        self._vocab_size = vocab_size
        self._drawn = drawn  # the previous step's draws, until this step's sampler overwrites them
        self._offsets: dict[int, tuple[LogitEdits, Tensor]] = {}  # by the identity of the last step's long edits
        self._bad_words: dict[int, BadWords] = {}  # by the identity of the last step's words, which each keeps alive

    def apply(self, logits: Tensor, drawing: Sequence[Chunk]) -> None:
        rows = [
            _Row(number, chunk.job.sampling.edits, chunk.history, len(chunk.job.prompt_token_ids))
            for number, chunk in enumerate(drawing)
            if chunk.job.sampling.edits is not None and chunk.history is not None
        ]
        self._add_offsets(logits, [row for row in rows if _is_long(row.edits)])
        short = [row for row in rows if not _is_long(row.edits)]
        self._allow(logits, short)
        self._bias(logits, short)
        for edit in (self._hold_back_ending, self._penalize, self._ban_bad_words):
            edit(logits, rows)

    def _add_offsets(self, logits: Tensor, rows: list[_Row]) -> None:
        known, self._offsets = self._offsets, {}
        for row in rows:
            key = id(row.edits)
            known[key] = self._offsets[key] = known.get(key) or (row.edits, self._offsets_of(row.edits))
            logits[row.number] += known[key][1]

    def _offsets_of(self, edits: LogitEdits) -> Tensor:
        offsets = np.full(self._vocab_size, 0 if edits.allowed_token_ids is None else -np.inf, np.float32)
        offsets[list(edits.allowed_token_ids or ())] = 0
        offsets[list(edits.logit_bias)] += np.array(list(edits.logit_bias.values()), np.float32)
        return upload(offsets, np.float32, self._device)

    def _allow(self, logits: Tensor, rows: list[_Row]) -> None:
        if allowed := {row.number: ids for row in rows if (ids := row.edits.allowed_token_ids) is not None}:
            cells = self._cells(list(allowed), list(allowed.values()))
            kept = logits.take(cells)
            logits.index_fill_(0, upload(list(allowed), np.int64, self._device), -torch.inf)
            logits.view(-1)[cells] = kept

    def _bias(self, logits: Tensor, rows: list[_Row]) -> None:
        if rows := [row for row in rows if row.edits.logit_bias]:
            cells = self._cells([row.number for row in rows], [list(row.edits.logit_bias) for row in rows])
            biases = [bias for row in rows for bias in row.edits.logit_bias.values()]
            logits.view(-1).index_add_(0, cells, upload(biases, np.float32, self._device))

    def _hold_back_ending(self, logits: Tensor, rows: list[_Row]) -> None:
        if rows := [row for row in rows if len(row.history) - row.num_prompt < row.edits.min_tokens]:
            cells = self._cells([row.number for row in rows], [row.edits.ending_token_ids for row in rows])
            logits.view(-1).index_fill_(0, cells, -torch.inf)

    def _penalize(self, logits: Tensor, rows: list[_Row]) -> None:
        # A token that occurs twice gives the same cell twice. Assignment then writes one value twice, so it counts
        # once; index_add_ counts every occurrence.
        flat = logits.view(-1)
        if repeating := [row for row in rows if row.edits.repetition_penalty != 1]:
            histories = [row.history for row in repeating]
            cells = self._cells([row.number for row in repeating], histories)
            penalty = self._spread([row.edits.repetition_penalty for row in repeating], np.float32, histories)
            seen = flat[cells]
            flat[cells] = torch.where(seen > 0, seen / penalty, seen * penalty).clamp(max=torch.finfo(flat.dtype).max)
        if rows := [row for row in rows if row.edits.frequency_penalty or row.edits.presence_penalty]:
            outputs = [row.history[row.num_prompt :] for row in rows]
            cells = self._cells([row.number for row in rows], outputs)
            flat.index_add_(0, cells, self._spread([-row.edits.frequency_penalty for row in rows], np.float32, outputs))
            flat[cells] -= self._spread([row.edits.presence_penalty for row in rows], np.float32, outputs)

    def _ban_bad_words(self, logits: Tensor, rows: list[_Row]) -> None:
        cells: list[int] = []
        conditions = []  # (a ban's place among the cells, a token, what that must be for the ban to hold)
        known, self._bad_words = self._bad_words, {}
        for row in (row for row in rows if row.edits.bad_words):
            key = id(row.edits.bad_words)
            known[key] = self._bad_words[key] = known.get(key) or BadWords(row.edits.bad_words)
            for *lead, last in known[key].candidates(row.history):
                start = len(row.history) - len(lead)
                if start < row.num_prompt:
                    continue
                unequal = [pair for pair in zip(row.history[start:], lead, strict=True) if pair[0] != pair[1]]
                if not unequal or unequal[0][0] < 0:  # the device decides from the first pending token on
                    conditions += [(len(cells), *pair) for pair in unequal]
                    cells.append(row.number * self._vocab_size + last)
        if not cells:
            return
        num_unmet = torch.zeros(len(cells), dtype=torch.int32, device=self._device)
        if conditions:
            bans, actual, needed = zip(*conditions, strict=True)
            unmet = self._resolved(actual) != upload(needed, np.int32, self._device)
            num_unmet.index_add_(0, upload(bans, np.int64, self._device), unmet.int())
        penalty = torch.where(num_unmet == 0, -torch.inf, 0.0).to(logits.dtype)
        logits.view(-1).index_add_(0, upload(cells, np.int64, self._device), penalty)

    def _cells(self, numbers: list[int], token_lists: Sequence[Sequence[int]]) -> Tensor:
        token_ids = np.concatenate([np.asarray(tokens, np.int32) for tokens in token_lists])
        return self._spread(numbers, np.int64, token_lists) * self._vocab_size + self._resolved(token_ids)

    def _spread(self, values: Sequence[float], dtype: type, token_lists: Sequence[Sequence[int]]) -> Tensor:
        """Each value, once for every token of its list."""
        lengths = [len(tokens) for tokens in token_lists]
        repeats = upload(lengths, np.int64, self._device)
        return upload(values, dtype, self._device).repeat_interleave(repeats, output_size=sum(lengths))

    def _resolved(self, token_ids: "Sequence[int] | np.typing.NDArray[np.int32]") -> Tensor:
        resolved = upload(token_ids, np.int32, self._device)
        if len(resolved):
            self._kernels.fill_pending(resolved, self._drawn)
        return resolved


def _is_long(edits: LogitEdits) -> bool:
    return len(edits.allowed_token_ids or ()) + len(edits.logit_bias) > LONG_LIST
