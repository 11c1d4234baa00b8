"""/v1/load_lora_adapter and /v1/unload_lora_adapter"""

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tokenmill.config.lora_modules import LoraModule
from tokenmill.errors import ModelError
from tokenmill.server.bodies import handle_body
from tokenmill.server.errors import ApiError
from tokenmill.server.service import Service


class LoadAdapterRequest(Struct):
    lora_name: str
    lora_path: str
    load_inplace: bool | None = None


class UnloadAdapterRequest(Struct):
    lora_name: str


async def load(service: Service, request: Request) -> Response:
    body = await handle_body(request, LoadAdapterRequest, lambda body: body)
    try:
        await service.adapters.load(LoraModule(body.lora_name, body.lora_path), replace=bool(body.load_inplace))
    except ModelError as error:
        raise ApiError(400, str(error), parameter="lora_path") from None
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def unload(service: Service, request: Request) -> Response:
    body = await handle_body(request, UnloadAdapterRequest, lambda body: body)
    service.adapters.unload(body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
