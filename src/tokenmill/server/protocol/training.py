"""/sleep, /wake_up, /is_sleeping and /collective_rpc"""

import asyncio
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from tokenmill import upkeep
from tokenmill.api.upkeep import orders
from tokenmill.config.parallel import num_ranks
from tokenmill.errors import CapacityError, ModelError
from tokenmill.server.bodies import handle_body, json_response
from tokenmill.server.errors import ApiError
from tokenmill.server.service import Service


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
    level, mode = request.query_params.get("level", "1"), request.query_params.get("mode", "abort")
    await _obey(service, orders.to_sleep({"1": 1, "2": 2}.get(level, level), mode), abort=mode == "abort")
    return Response()


async def wake_up(service: Service, request: Request) -> Response:
    waking = orders.to_wake(request.query_params.getlist("tags"))
    if await service.engine.upkeep.is_sleeping():
        await _obey(service, waking)
    return Response()


async def is_sleeping(service: Service, request: Request) -> Response:
    return json_response(Sleeping(await service.engine.upkeep.is_sleeping()))


async def collective_rpc(service: Service, request: Request) -> Response:
    body, config = await handle_body(request, RpcRequest, lambda body: body), service.engine.config
    source = orders.reloaded_source(body.method, body.timeout, body.args or (), body.kwargs, config)
    try:
        await _obey(service, await asyncio.to_thread(orders.to_load, source, config))
    except ModelError as error:
        raise ApiError(400, str(error), parameter="weights_path") from None
    return json_response(RpcResults([None] * num_ranks(config.args)))


async def _obey(service: Service, all_orders: Iterable[upkeep.Order], *, abort: bool = False) -> None:
    try:
        await service.engine.upkeep.obey(all_orders, abort=abort)
    except CapacityError as error:
        raise ApiError(503, str(error)) from None
