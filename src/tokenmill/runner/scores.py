"""Log-probabilities of drawn tokens and of prompt tokens, in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import Draws
from tokenmill.kernels.reference.sampling import passes_filters
from tokenmill.plan import Chunk, Job, LogprobsMode, Sampling, TokenScore
from tokenmill.runner.transfer import Download, upload

MAX_LOGITS = 1 << 24  # scored at once: 64 MiB of float32, however long the prompt or large the batch
_SORTING_COST = 8  # rows that are filtered take this many times the memory of others, so fewer go at once


class Scores:
    """Scores on their way to the host, each belonging to a job."""

    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        self._kernels = kernels
        self._rows_at_once = max(1, MAX_LOGITS // vocab_size)
        self._parts: list[tuple[Sequence[int], Download]] = []

    def add_prompts(self, chunks: Sequence[Chunk], hidden: Tensor, logits_of: Callable[[Job, Tensor], Tensor]) -> None:
        first_token = 0
        for chunk in chunks:
            job, scored = chunk.job, chunk.scored
            count, mode = job.sampling.prompt_logprobs or 0, job.sampling.logprobs_mode  # nothing processes a prompt
            for start in scored[:: self._rows_at_once]:
                stop = min(start + self._rows_at_once, scored.stop)
                logits = logits_of(job, hidden[first_token + start - chunk.start :][: stop - start])
                following = upload(job.prompt_token_ids[start + 1 : stop + 1], np.int64, hidden.device)
                self._add([job.id] * (stop - start), logits, following, count, mode)
            first_token += len(chunk.token_ids)

    def add_draws(self, drawing: Sequence[Chunk], raw: Tensor, edited: Tensor, draws: Draws, drawn: Tensor) -> None:
        """`raw` and `edited` are the logits before and after the edits."""
        alike_rows = defaultdict(list)  # so that one job's wish for the whole vocabulary costs the others nothing
        for row, chunk in enumerate(drawing):
            if (how := chunk.job.sampling).logprobs is not None:
                alike_rows[how.logprobs, how.logprobs_mode, _reports_filtered(how)].append(row)
        for (count, mode, is_filtered), all_rows in alike_rows.items():
            at_once = max(1, self._rows_at_once // _SORTING_COST) if is_filtered else self._rows_at_once
            for first in range(0, len(all_rows), at_once):
                rows = all_rows[first : first + at_once]
                index = upload(rows, np.int64, raw.device)
                token_ids = drawn[index].long().clamp(min=0)  # a row with NO_TOKEN fails, and nobody reads its score
                if mode.startswith("processed"):
                    logits = _processed(edited[index], Draws(*(each[index] for each in draws)), token_ids, is_filtered)
                else:
                    logits = raw[index]
                self._add([drawing[row].job.id for row in rows], logits, token_ids, count, mode)

    def wait(self) -> dict[int, list[TokenScore]]:
        by_job = defaultdict(list)
        for job_ids, download in self._parts:
            for job_id, *fields in zip(job_ids, *download.wait(), strict=True):
                by_job[job_id].append(TokenScore(*fields))
        return by_job

    def _add(self, job_ids: Sequence[int], logits: Tensor, token_ids: Tensor, count: int, mode: LogprobsMode) -> None:
        logprobs = logits if mode.endswith("logits") else self._kernels.log_softmax(logits)
        chosen = logprobs.gather(1, token_ids[:, None])[:, 0]
        standings = self._kernels.rank(logprobs, chosen, min(count, logprobs.shape[1]))
        self._parts.append((job_ids, Download([chosen, *standings])))


def _reports_filtered(how: Sampling) -> bool:
    return how.logprobs_mode.startswith("processed") and (how.top_k > 0 or how.top_p < 1 or how.min_p > 0)


def _processed(logits: Tensor, draws: Draws, drawn: Tensor, is_filtered: bool) -> Tensor:
    """The logits that the sampler drew from. A greedy draw has no temperature."""
    temperature = draws.temperature.where(draws.temperature > 0, 1.0)[:, None]
    if is_filtered:
        passes = passes_filters((logits - logits.amax(-1, keepdim=True)) / temperature, draws)
        # A tuned sampler may round a filter's edge the other way, and whatever it drew did pass.
        logits = logits.where(passes | (logits >= logits.gather(1, drawn[:, None])), -torch.inf)
    return logits / temperature
