"""An OpenTelemetry span for each request, with vLLM's name and attributes. Importing it needs the otel extra."""

import time
from collections.abc import Sequence

from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenmill.api.intake import Request
from tokenmill.api.observer import JobProgress, Observer
from tokenmill.errors import EngineDeadError
from tokenmill.server.reporting.choices import FinishedChoices

_Attributes = dict[str, str | float | list[str]]


class Traces(Observer):
    """A span is made whole when its request ends, so tracing does no work for a token."""

    def __init__(self, tracer: Tracer, model_name: str) -> None:
        self._tracer = tracer
        self._model_name = model_name
        self._unfinished: dict[int, Request] = {}  # by the id of the first job
        self._finished_choices = FinishedChoices()

    def submitted(self, request: Request) -> None:
        self._unfinished[request.jobs[0].id] = request

    def finished(self, progress: JobProgress, now: float) -> None:
        if choices := self._finished_choices.add(progress):
            request = self._unfinished.pop(progress.request.jobs[0].id)
            has_failed = any(each.choice.finish_reason == "error" for each in choices)
            cause = "No token could be drawn." if progress.job.pooling is None else "The result was not finite."
            self._record(request, now, _outcome(choices, now), cause if has_failed else None)

    def died(self, error: EngineDeadError) -> None:
        for request in self._unfinished.values():
            self._record(request, time.time(), {}, str(error))
        self._unfinished.clear()

    def _record(self, request: Request, now: float, outcome: _Attributes, failure: str | None) -> None:
        params, job = request.params, request.jobs[0]
        attributes: _Attributes = {
            "gen_ai.request.id": request.id,
            "gen_ai.response.model": self._model_name,
            "gen_ai.usage.num_sequences": len(request.jobs),
            "gen_ai.usage.prompt_tokens": len(job.prompt_token_ids),
            "gen_ai.latency.e2e": now - request.arrival_time,
        }
        if job.pooling is None:
            attributes |= {
                "gen_ai.request.n": params.n,
                "gen_ai.request.max_tokens": job.max_tokens,
                "gen_ai.request.temperature": params.temperature,
                "gen_ai.request.top_p": params.top_p,
            }
        span = self._tracer.start_span(
            "llm_request",
            context=TraceContextTextMapPropagator().extract(request.trace_headers or {}),
            kind=SpanKind.SERVER,
            attributes=attributes | outcome,
            start_time=int(request.arrival_time * 1e9),
        )
        if failure is not None:
            span.set_status(StatusCode.ERROR, failure)
        span.end(int(now * 1e9))


def _outcome(choices: Sequence[JobProgress], now: float) -> _Attributes:
    in_order = sorted((each.choice for each in choices), key=lambda choice: choice.index)
    attributes: _Attributes = {
        "gen_ai.usage.completion_tokens": sum(len(choice.token_ids) for choice in in_order),
        "gen_ai.response.finish_reasons": [str(choice.finish_reason) for choice in in_order],
    }
    starts = [(each.first_token_time, each.scheduled_time) for each in choices]
    if started := [(first, scheduled) for first, scheduled in starts if first and scheduled]:
        arrived, (first, scheduled) = choices[0].request.arrival_time, min(started)
        attributes |= {
            "gen_ai.latency.time_in_queue": scheduled - arrived,
            "gen_ai.latency.time_to_first_token": first - arrived,
            "gen_ai.latency.time_in_model_prefill": first - scheduled,
            "gen_ai.latency.time_in_model_decode": now - first,
            "gen_ai.latency.time_in_model_inference": now - scheduled,
        }
    return attributes
