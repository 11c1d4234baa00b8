"""What a step gives for the requests that were added one by one."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

from tokenmill.api.failures import Failures
from tokenmill.api.intake import Request
from tokenmill.api.pooling.requests import result_of
from tokenmill.api.pooling.results import as_pooled
from tokenmill.api.reply import Reply
from tokenmill.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from tokenmill.params import RequestOutputKind

StepOutput: TypeAlias = RequestOutput | PoolingRequestOutput[PoolingOutput]


def is_incremental(request: Request) -> bool:
    """Whether it has outputs before its last."""
    return request.params.output_kind is not RequestOutputKind.FINAL_ONLY


def take_outputs(replies: Iterable[Reply]) -> list[StepOutput]:
    outputs: list[StepOutput] = []
    failures = Failures()
    for reply in replies:
        request = reply.request
        if request.jobs[0].pooling is None:
            outputs.append(reply.take(delta=request.params.output_kind is RequestOutputKind.DELTA))
            failures.note(reply)
        else:
            outputs.append(replace(as_pooled(*result_of(reply)), request_id=request.id))
    failures.warn(len(outputs))
    return outputs
