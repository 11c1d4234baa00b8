"""A pooling job's last update as an output."""

from array import array

from tokenmill.errors import DeviceError
from tokenmill.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
)
from tokenmill.plan import Job, Update
from tokenmill.pooled import TOKEN_TASKS


def shape_of(job: Job) -> tuple[int, ...]:
    """Of its result."""
    assert job.pooling is not None
    width = job.pooling.width
    return (len(job.prompt_token_ids), width) if job.pooling.task in TOKEN_TASKS else (width,)


def as_pooled(job: Job, update: Update) -> PoolingRequestOutput[PoolingOutput]:
    """That of an aborted job is empty."""
    raw = _raw(update)
    output = PoolingOutput(raw, shape_of(job) if raw else (0,))
    return PoolingRequestOutput(str(job.id), output, job.prompt_token_ids, update.num_cached_tokens)


def as_embedding(job: Job, update: Update) -> EmbeddingRequestOutput:
    output = EmbeddingOutput(floats_of(update))
    return EmbeddingRequestOutput(str(job.id), output, job.prompt_token_ids, update.num_cached_tokens)


def as_classes(job: Job, update: Update) -> ClassificationRequestOutput:
    output = ClassificationOutput(floats_of(update))
    return ClassificationRequestOutput(str(job.id), output, job.prompt_token_ids, update.num_cached_tokens)


def floats_of(update: Update) -> list[float]:
    return array("f", _raw(update)).tolist()


def _raw(update: Update) -> bytes:
    if update.error is not None:
        raise DeviceError(update.error)
    return update.pooled or b""
