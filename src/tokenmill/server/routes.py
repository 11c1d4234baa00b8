"""Every route, in one table that also gives the OpenAPI description and says which need no key."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from tokenmill import __version__
from tokenmill.config.environment import switch
from tokenmill.server import page
from tokenmill.server.bodies import handle_body, json_response
from tokenmill.server.errors import ErrorBody, ErrorResponse
from tokenmill.server.generation import Generation, GenerationResponse
from tokenmill.server.pooling import PoolingCall, PoolingResponse
from tokenmill.server.protocol import adapters, chat, completions, invocations, models, tokenize, training
from tokenmill.server.protocol.messages import handlers as messages
from tokenmill.server.protocol.messages.reply import MessageReply, MessagesError, StreamEvent, TokenCount
from tokenmill.server.protocol.messages.request import CountTokensRequest, MessagesRequest
from tokenmill.server.protocol.pooling import inputs, scores
from tokenmill.server.protocol.responses import create, stored
from tokenmill.server.protocol.responses.request import ResponsesRequest
from tokenmill.server.protocol.responses.shapes import DeletedResponse, ResponseEvent, ResponseObject
from tokenmill.server.service import Service

Handler = Callable[[Service, Request], Awaitable[Response]]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    summary: str
    handler: Handler
    body: Any = None  # the schemas of the request and of the reply, where they are JSON
    reply: Any = None
    chunk: Any = None  # and of an event, where the reply can be streamed
    ends_with_done: bool = False  # the stream does; otherwise its events have names
    is_open: bool = False  # answers with no key, and leaves no line in the access log
    error: type[ErrorBody] = ErrorResponse
    query: Mapping[str, Any] | None = None  # the type of each optional parameter


class Version(Struct):
    version: str


class ServerLoad(Struct):
    server_load: int


class Success(Struct):
    success: bool


def _running(schema: Any, prepare: Callable[[Service, Mapping[str, str], Any], Generation | PoolingCall]) -> Handler:
    async def handler(service: Service, request: Request) -> Response:
        service.check_room()
        handle = partial(prepare, service, request.headers)
        work = await handle_body(request, schema, handle, takes_images=service.takes_images)
        return GenerationResponse(service, work) if isinstance(work, Generation) else PoolingResponse(service, work)

    return handler


def _answering(schema: Any, answer: Callable[[Service, Any], object]) -> Handler:
    async def handler(service: Service, request: Request) -> Response:
        return await handle_body(
            request, schema, lambda body: json_response(answer(service, body)), takes_images=service.takes_images
        )

    return handler


def _stating(state: Callable[[Service, Request], object]) -> Handler:
    async def handler(service: Service, request: Request) -> Response:
        return json_response(state(service, request))

    return handler


async def _health(service: Service, request: Request) -> Response:
    return Response(status_code=200 if service.is_healthy else 503)


async def _metrics(service: Service, request: Request) -> Response:
    body, content_type = request.app.state.metrics.exposition(request.headers.get("accept", ""))
    return Response(body, headers={"Content-Type": content_type})


async def _page(service: Service, request: Request) -> Response:
    return page.file_response(request.scope["path"])


async def _reset_prefix_cache(service: Service, request: Request) -> Response:
    return json_response(Success(await service.engine.reset_prefix_cache()))


def error_shape_at(routes: list[Route], path: str) -> type[ErrorBody]:
    """A path that does not exist has the shape of the route above it."""
    return next((route.error for route in routes if f"{path}/".startswith(f"{route.path}/")), ErrorResponse)


def _pooling_routes() -> list[Route]:
    texts, pairs, ranking = inputs.InputRequest, scores.ScoreRequest, scores.RerankRequest
    table: list[tuple[str, str, Any, Any, Any]] = [
        ("/v1/embeddings", "A vector for each input", inputs.embed, texts, inputs.Embeddings),
        ("/classify", "The classes of each input", inputs.classify, texts, inputs.Classifications),
        ("/pooling", "The result of any of the model's tasks", inputs.pool, texts, inputs.PooledList),
        ("/score /v1/score", "Score queries against documents", scores.score, pairs, scores.Scores),
        ("/rerank /v1/rerank /v2/rerank", "Order documents by score", scores.rerank, ranking, scores.Ranking),
    ]
    return [
        Route("POST", path, summary, _running(body, prepare), body, reply)
        for paths, summary, prepare, body, reply in table
        for path in paths.split()
    ]


def all_routes() -> list[Route]:
    completion, chat_request = completions.CompletionRequest, chat.ChatRequest
    tokens, text = tokenize.TokenizeRequest, tokenize.DetokenizeRequest
    routes = [
        Route(
            *("POST", "/v1/chat/completions", "Answer a conversation", _running(chat_request, chat.prepare)),
            *(chat_request, chat.ChatCompletion, chat.ChatChunk),
            ends_with_done=True,
        ),
        Route(
            *("POST", "/v1/completions", "Continue or score prompts", _running(completion, completions.prepare)),
            *(completion, completions.Completion, completions.Completion),
            ends_with_done=True,
        ),
        Route(
            *("POST", "/v1/responses", "Answer a list of items", _running(ResponsesRequest, create.prepare)),
            *(ResponsesRequest, ResponseObject, ResponseEvent),
            ends_with_done=False,
        ),
        Route("GET", "/v1/responses/{response_id}", "A stored response", stored.retrieve, reply=ResponseObject),
        Route("DELETE", "/v1/responses/{response_id}", "Forget one", stored.delete, reply=DeletedResponse),
        Route("POST", "/v1/responses/{response_id}/cancel", "Always refused", stored.cancel, reply=ResponseObject),
        Route(
            *("POST", "/v1/messages", "Answer a conversation, in the Messages API's shapes"),
            _running(MessagesRequest, messages.create_message),
            *(MessagesRequest, MessageReply, StreamEvent),
            error=MessagesError,
        ),
        Route(
            *("POST", "/v1/messages/count_tokens", "Count the tokens of such a conversation"),
            *(_answering(CountTokensRequest, messages.count_tokens), CountTokensRequest, TokenCount),
            error=MessagesError,
        ),
        *_pooling_routes(),
        Route(
            *("POST", "/invocations", "For SageMaker: whichever route the model and the body's keys suggest"),
            *(_running(dict[str, Any], invocations.prepare), dict[str, Any]),
        ),
        Route("POST", "/tokenize", "Text to token ids", _answering(tokens, tokenize.tokenize), tokens, tokenize.Tokens),
        Route("POST", "/detokenize", "Token ids to text", _answering(text, tokenize.detokenize), text, tokenize.Text),
        Route(
            *("GET", "/v1/models", "The served model's names, and its adapters"),
            _stating(lambda service, _: models.model_list(service)),
            reply=models.ModelList,
        ),
        Route(
            *("GET", "/v1/models/{model:path}", "One of them"),
            _stating(lambda service, request: models.model_card(service, request.path_params["model"] or "?")),
            reply=models.ModelCard,
        ),
        Route(
            *("GET", "/load", "How many requests are running or queued"),
            _stating(lambda service, _: ServerLoad(service.num_generating)),
            reply=ServerLoad,
        ),
        Route("GET", "/version", "The version", _stating(lambda *_: Version(__version__)), reply=Version, is_open=True),
        Route("GET", "/health", "200, or 503 once no replica is left or the server is stopping", _health, is_open=True),
        Route("GET", "/ping", "The same as /health", _health, is_open=True),
        Route("POST", "/ping", "The same as /health", _health, is_open=True),
        Route("GET", "/metrics", "Prometheus metrics", _metrics, is_open=True),
        *(Route("GET", path, "The chat page", _page, is_open=True) for path in page.PATHS),
    ]
    if switch("ALLOW_RUNTIME_LORA_UPDATING"):
        routes += [
            Route("POST", "/v1/load_lora_adapter", "Add an adapter", adapters.load, adapters.LoadAdapterRequest),
            Route("POST", "/v1/unload_lora_adapter", "Remove one", adapters.unload, adapters.UnloadAdapterRequest),
        ]
    if switch("SERVER_DEV_MODE"):
        routes += [
            Route("POST", "/reset_prefix_cache", "Empty the prefix cache", _reset_prefix_cache, reply=Success),
            Route("POST", "/sleep", "Give memory back", training.sleep, query=training.SLEEP_QUERY),
            Route("POST", "/wake_up", "Take it again", training.wake_up, query=training.WAKE_QUERY),
            Route("GET", "/is_sleeping", "Whether any of it is asleep", training.is_sleeping, reply=training.Sleeping),
            Route(
                *("POST", "/collective_rpc", "Replace the weights, by the method reload_weights"),
                *(training.collective_rpc, training.RpcRequest, training.RpcResults),
            ),
        ]
    return routes
