"""Log-probabilities of drawn tokens and of prompt tokens, in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.plan import Chunk, Job, TokenScore
from tokenmill.runner.transfer import Download, upload

MAX_LOGITS = 1 << 24  # scored at once: 64 MiB of float32, however long the prompt or large the batch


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
            for start in scored[:: self._rows_at_once]:
                stop = min(start + self._rows_at_once, scored.stop)
                logits = logits_of(job, hidden[first_token + start - chunk.start :][: stop - start])
                following = upload(job.prompt_token_ids[start + 1 : stop + 1], np.int64, hidden.device)
                self._add([job.id] * (stop - start), logits, following, job.sampling.prompt_logprobs or 0)
            first_token += len(chunk.token_ids)

    def add_draws(self, drawing: Sequence[Chunk], logits: Tensor, drawn: Tensor) -> None:
        rows_by_count = defaultdict(list)  # so that one job's wish for the whole vocabulary costs the others nothing
        for row, chunk in enumerate(drawing):
            if chunk.job.sampling.logprobs is not None:
                rows_by_count[chunk.job.sampling.logprobs].append(row)
        for count, all_rows in rows_by_count.items():
            for first in range(0, len(all_rows), self._rows_at_once):
                rows = all_rows[first : first + self._rows_at_once]
                index = upload(rows, np.int64, logits.device)
                token_ids = drawn[index].long().clamp(min=0)  # a row with NO_TOKEN fails, and nobody reads its score
                self._add([drawing[row].job.id for row in rows], logits[index], token_ids, count)

    def wait(self) -> dict[int, list[TokenScore]]:
        by_job = defaultdict(list)
        for job_ids, download in self._parts:
            for job_id, *fields in zip(job_ids, *download.wait(), strict=True):
                by_job[job_id].append(TokenScore(*fields))
        return by_job

    def _add(self, job_ids: Sequence[int], logits: Tensor, token_ids: Tensor, count: int) -> None:
        logprobs = self._kernels.log_softmax(logits)
        chosen = logprobs.gather(1, token_ids[:, None])
        ranks = (logprobs > chosen).sum(dim=1) + 1
        top = logprobs.topk(min(count, logprobs.shape[1]))
        self._parts.append((job_ids, Download([chosen[:, 0], ranks, top.indices, top.values])))
