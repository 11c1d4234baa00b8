"""The OpenAPI description, from the table of routes and the schemas that check their bodies."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from tokenmill import __version__
from tokenmill.config.server_options import ServerArgs
from tokenmill.server.protocol.messages.reply import MessagesError
from tokenmill.server.routes import Route

_JSON = "application/json"
_KEYS = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe_api(routes: Sequence[Route], args: ServerArgs) -> dict[str, Any]:
    types = list(dict.fromkeys(each for r in routes for each in (r.error, r.body, r.reply, r.chunk) if each))
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    reference_of = dict(zip(types, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation = _operation(route, reference_of)
        if args.api_key and not route.is_open:
            operation["security"] = [{"key": []}]
            if route.error is MessagesError:
                operation["security"].append({"x-api-key": []})
            operation["responses"]["401"] = {"description": "The key is missing or wrong."}
        paths.setdefault(route.path.replace(":path", ""), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenmill", "version": __version__},
        "servers": [{"url": args.root_path or "/"}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
    }


def _operation(route: Route, reference_of: dict[Any, Any]) -> dict[str, Any]:
    success: dict[str, Any] = {"description": route.summary}
    operation: dict[str, Any] = {"summary": route.summary, "responses": {"200": success}}
    if route.reply:
        success["content"] = {_JSON: {"schema": reference_of[route.reply]}}
    if route.reply or route.body or route.query:
        failure = {_JSON: {"schema": reference_of[route.error]}}
        operation["responses"]["default"] = {"description": "The cause and the remedy.", "content": failure}
    if route.chunk:
        if route.ends_with_done:
            event = f"With `stream`: frames of `data: ` and a {route.chunk.__name__}, then `data: [DONE]`."
        else:
            event = "With `stream`: frames of `event: ` and a type, then `data: ` and an event of that type."
        success["content"]["text/event-stream"] = {"schema": {"description": event} | reference_of[route.chunk]}
    if route.body:
        operation["requestBody"] = {"required": True, "content": {_JSON: {"schema": reference_of[route.body]}}}
    if parameters := list(_parameters(route)):
        operation["parameters"] = parameters
    return operation


def _parameters(route: Route) -> Iterator[dict[str, Any]]:
    for name in re.findall(r"{(\w+)", route.path):
        yield {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
    for name, kind in (route.query or {}).items():
        yield {"name": name, "in": "query", "schema": msgspec.json.schema(kind)}
