"""/invocations, SageMaker's one route. The model and the body's keys say which of the others is meant."""

from collections.abc import Mapping
from typing import Any

from tokenmill.server.bodies import as_schema
from tokenmill.server.generation import Generation
from tokenmill.server.pooling import PoolingCall
from tokenmill.server.protocol import chat, completions
from tokenmill.server.protocol.pooling import inputs, scores
from tokenmill.server.service import Service


def prepare(service: Service, headers: Mapping[str, str], body: dict[str, Any]) -> Generation | PoolingCall:
    pooler = service.engine.config.model.pooler
    if "query" in body:
        return scores.rerank(service, headers, as_schema(body, scores.RerankRequest))
    if any(name in body for name, _ in scores.SPELLINGS):
        return scores.score(service, headers, as_schema(body, scores.ScoreRequest))
    if "input" not in body and (pooler is None or "prompt" in body):
        if "messages" in body:
            return chat.prepare(service, headers, as_schema(body, chat.ChatRequest))
        return completions.prepare(service, headers, as_schema(body, completions.CompletionRequest))
    task = body.get("task") or service.engine.pooling.pooler.tasks[0]
    handle = inputs.embed if task == "embed" else inputs.classify if task == "classify" else inputs.pool
    return handle(service, headers, as_schema(body, inputs.InputRequest))
