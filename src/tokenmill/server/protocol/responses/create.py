"""POST /v1/responses, as a turn."""

import json
import time
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from tokenmill.api.intake import Request
from tokenmill.errors import ValidationError
from tokenmill.server.bodies import encode
from tokenmill.server.generation import Generation
from tokenmill.server.late_system import fit_late_system
from tokenmill.server.protocol import common
from tokenmill.server.protocol.responses.functions import Functions
from tokenmill.server.protocol.responses.history import history_of
from tokenmill.server.protocol.responses.items import messages_of
from tokenmill.server.protocol.responses.output import Output, new_id
from tokenmill.server.protocol.responses.request import (
    ReasoningOptions,
    ResponsesRequest,
    TextFormat,
    TextOptions,
    check_supported,
    response_format_of,
)
from tokenmill.server.protocol.responses.shapes import ResponseObject
from tokenmill.server.protocol.responses.store import ResponseStore
from tokenmill.server.protocol.responses.writer import ResponseWriter
from tokenmill.server.service import Service
from tokenmill.server.turn import Turn, admit_turn


def prepare(service: Service, headers: Mapping[str, str], body: ResponsesRequest) -> Generation:
    service.check_model(body.model)
    check_supported(body)
    history = history_of(body, service.responses, takes_images=service.takes_images)
    functions = Functions(body.tools, body.tool_choice)
    reasoning = body.reasoning or ReasoningOptions()
    turn = Turn(
        messages=messages_of(
            body.instructions, map(json.loads, history), keeps_old_thinking=reasoning.context != "current_turn"
        ),
        fields=replace(body, response_format=response_format_of(body)),
        max_tokens=_max_tokens(service, body),
        tools=functions.tools or None,
        tool_choice=functions.choice,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        thinking=service.known_thinking,
        reasoning_effort=reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    format_field = "response_format" if body.response_format else "text"
    with common.naming_fields(messages="input", content="input", response_format=format_field):
        turn = fit_late_system(service, turn)
        admitted = admit_turn(service, headers, turn, new_id("resp"))  # never the client's: the id opens the store
    output = Output(functions, packs_thinking="reasoning.encrypted_content" in (body.include or ()))
    keep = None if body.store is False else partial(_keep, service.responses, history)
    writer = ResponseWriter(admitted, _begun(service, body, turn, admitted.request), output, keep)
    return Generation([admitted.request], writer, bool(body.stream))


def _max_tokens(service: Service, body: ResponsesRequest) -> int | None:
    name = "max_tokens" if body.max_output_tokens is None else "max_output_tokens"
    asked = getattr(body, name)
    return None if asked is None else common.checked_max_tokens(service, name, asked)


def _begun(service: Service, body: ResponsesRequest, turn: Turn, request: Request) -> ResponseObject:
    text_format = (body.text and body.text.format) or TextFormat("text")
    if text_format.type == "json_schema" and text_format.name is None:
        text_format = replace(text_format, name="response")
    response = ResponseObject(
        id=request.id,
        created_at=int(time.time()),
        model=service.model_name_of(request),
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        max_output_tokens=turn.max_tokens,
        temperature=request.params.temperature,
        top_p=request.params.top_p,
        tools=body.tools or [],
        tool_choice=body.tool_choice or "auto",
        parallel_tool_calls=turn.parallel_tool_calls,
        text=TextOptions(text_format, "medium"),
        reasoning=body.reasoning,
        metadata=body.metadata or {},
        prompt_cache_key=body.prompt_cache_key,
    )
    for name in response.__struct_fields__:
        try:
            encode(getattr(response, name))
        except UnicodeError:
            raise ValidationError(f"{name} holds a lone surrogate. Send valid Unicode.", parameter=name) from None
    return response


def _keep(store: ResponseStore, history: list[bytes], response: ResponseObject) -> None:
    store.add(response.id, encode(response), history, {item.id: encode(item) for item in response.output})
