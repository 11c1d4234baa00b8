"""A step's hidden states into its jobs' results: a few operations for all of them, and one copy to the host."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tokenmill.layers.pooling import PoolingHead, Spans
from tokenmill.plan import Chunk, StepResult
from tokenmill.pooled import TOKEN_TASKS, Task
from tokenmill.runner.transfer import Download, upload


class _Floats(Download):
    def as_array(self) -> np.typing.NDArray[np.float32]:
        if self._done is not None:
            self._done.synchronize()
        return self._copies[0].numpy()


@dataclass(frozen=True)
class PooledStep:
    """In flight. A result that is not finite is left out."""

    drawn: _Floats  # the jobs' results, end to end
    job_ids: list[int]
    sizes: list[int]
    drafts = None

    def finish(self) -> "PooledStep":
        """It has no second half to launch."""
        return self

    def wait(self) -> StepResult:
        numbers = self.drawn.as_array()
        bounds = list(accumulate(self.sizes, initial=0))
        spans = list(zip(self.job_ids, bounds, bounds[1:], strict=False))
        if not (finite := np.isfinite(numbers)).all():
            spans = [(job_id, start, end) for job_id, start, end in spans if finite[start:end].all()]
        view = numbers.data
        return StepResult([], pooled={job_id: view[start:end].tobytes() for job_id, start, end in spans})


def launch_pooling(head: PoolingHead, states: Tensor, chunks: Sequence[Chunk]) -> PooledStep:
    """`states` has a row for each token of the chunks."""
    alike: defaultdict[tuple[Task, bool, int], list[tuple[int, int, int, int]]] = defaultdict(list)
    end = 0
    for chunk in chunks:
        pooling, length = chunk.job.pooling, len(chunk.token_ids)
        assert pooling is not None
        end += length
        if chunk.samples or pooling.task in TOKEN_TASKS:
            skipped = max(pooling.num_skipped - chunk.start, 0)
            alike[pooling[:3]].append((chunk.job.id, end - length + skipped, length - skipped, chunk.start + skipped))

    results = [states.new_empty(0, dtype=torch.float32)]
    all_ids: list[int] = []
    sizes: list[int] = []
    for (task, activated, width), members in alike.items():
        job_ids, firsts, lengths, positions = zip(*members, strict=True)
        spans = _spans(firsts, lengths, positions, states.device)
        by_token = task in TOKEN_TASKS
        rows = states[spans.tokens] if by_token else head.pool(states, spans)
        results.append(head.finish(rows, width, activated=activated).flatten())
        all_ids += job_ids
        sizes += [length * width for length in lengths] if by_token else [width] * len(job_ids)
    return PooledStep(_Floats([torch.cat(results)]), all_ids, sizes)


def _spans(firsts: Sequence[int], lengths: Sequence[int], positions: Sequence[int], device: torch.device) -> Spans:
    counts = np.array(lengths)
    offsets = counts.cumsum() - counts
    within = np.arange(counts.sum()) - offsets.repeat(counts)
    fields = [within + np.repeat(firsts, counts), offsets, counts, within + np.repeat(positions, counts)]
    return Spans(*torch.split(upload(np.concatenate(fields), np.int64, device), list(map(len, fields))))
