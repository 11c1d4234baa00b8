"""/sleep, /wake_up, /is_sleeping and /collective_rpc"""

from collections.abc import Awaitable, Collection
from typing import Any, Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from tokenmill import checks
from tokenmill.api.upkeep import orders
from tokenmill.config.parallel import num_ranks
from tokenmill.errors import CapacityError, ModelError
from tokenmill.server.bodies import handle_body, json_response
from tokenmill.server.errors import ApiError
from tokenmill.server.service import Service
from tokenmill.upkeep import Tag

SLEEP_QUERY = {"level": Literal[1, 2], "mode": Literal["abort", "wait"]}
WAKE_QUERY = {"tags": list[Tag]}


class RpcRequest(Struct):
    method: str
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None
    timeout: float | None = None


class RpcResults(Struct):
    results: list[None]


class Sleeping(Struct):
    is_sleeping: bool


async def sleep(service: Service, request: Request) -> Response:
    await _refuse_other_settings(request, SLEEP_QUERY, "?level=2&mode=wait")
    level, mode = request.query_params.get("level", "1"), request.query_params.get("mode", "abort")
    await _needing_memory(service.engine.upkeep.sleep({"1": 1, "2": 2}.get(level, level), mode))
    return Response()


async def wake_up(service: Service, request: Request) -> Response:
    await _refuse_other_settings(request, WAKE_QUERY, "?tags=weights")
    await _needing_memory(service.engine.upkeep.wake_up(request.query_params.getlist("tags")))
    return Response()


async def is_sleeping(service: Service, request: Request) -> Response:
    return json_response(Sleeping(await service.engine.upkeep.is_sleeping()))


async def collective_rpc(service: Service, request: Request) -> Response:
    body, config = await handle_body(request, RpcRequest, lambda body: body), service.engine.config
    source = orders.reloaded_source(body.method, body.timeout, body.args or (), body.kwargs, config)
    try:
        await _needing_memory(service.engine.upkeep.load_weights(source))
    except ModelError as error:
        raise ApiError(400, str(error), parameter="weights_path") from None
    return json_response(RpcResults([None] * num_ranks(config.args)))


async def _refuse_other_settings(request: Request, known: Collection[str], example: str) -> None:
    """Each setting has a default, so one that is misspelt or in the body would leave a trainer without its memory."""
    for name in request.query_params:
        if name not in known:
            raise checks.unknown_name(name, "a parameter of this route", known)
    async for piece in request.stream():
        if piece.strip() not in (b"", b"{}"):
            raise ApiError(400, f"This route takes no body. Put its settings in the URL, as in {example}.")


async def _needing_memory(work: Awaitable[None]) -> None:
    try:
        await work
    except CapacityError as error:
        raise ApiError(503, str(error)) from None
