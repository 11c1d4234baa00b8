"""A row as a call of the server's own route, so that its body is whatever that route would send."""

import asyncio
import json
import reprlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Scope

from tokenmill import checks
from tokenmill.batch.rows import MAX_ROW_CHARACTERS, UNDECODABLE, Row
from tokenmill.errors import ValidationError
from tokenmill.server.errors import ApiError
from tokenmill.server.limits import MAX_NESTING
from tokenmill.server.routes import all_routes
from tokenmill.server.service import Service

PATHS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/classify", "/pooling"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)
_KEYS = "custom_id, method, url and body"
_HANDLERS = {route.path: route.handler for route in all_routes() if route.path in PATHS}
_dump = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Call:
    def __init__(self, service: Service, row: Row) -> None:
        self.custom_id: str | None = None  # as soon as it is known, so that an error row has it too
        self._service = service
        self._row = row

    async def prepare(self) -> Callable[[], Awaitable[bytes]]:
        """Checks and tokenizes. What it returns gives the work to the engine, and returns the reply's body."""
        path, body = self._read()
        scope: Scope = {"type": "http", "method": "POST", "path": path, "headers": []}

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        response = await _HANDLERS[path](self._service, Request(scope, receive))
        if response.media_type == "text/event-stream":
            raise ValidationError("A batch has no streams. Remove stream.", parameter="stream")
        return partial(_body_of, response, scope)

    def _read(self) -> tuple[str, bytes]:
        if (text := self._row.text) is None:
            raise ApiError(413, f"The row is over the limit of {MAX_ROW_CHARACTERS >> 20} MiB. Send less in one row.")
        try:
            fields = json.loads(text) if text.startswith("{") else None
            if fields is None:
                raise ValidationError(f"The row is not a JSON object. Put one on each line, with {_KEYS}.")
            if "custom_id" not in fields:
                raise ValidationError(f"The row has no custom_id. Give each row {_KEYS}.", parameter="custom_id")
            self.custom_id = checks.text("custom_id", fields["custom_id"])
            return _path_of(fields), _dump(fields["body"]).encode(errors="surrogatepass")
        except RecursionError:
            raise ValidationError(f"The row nests deeper than the limit of {MAX_NESTING}. Flatten it.") from None
        except ValidationError:
            raise
        except ValueError as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "a huge number"
            raise ValidationError(f"The row is not valid JSON ({cause}). Put one whole object on each line.") from None
        finally:
            if UNDECODABLE in text:  # the cause of any other fault
                raise ValidationError("The row has bytes that are not text. Save the file as UTF-8.")


def _path_of(fields: dict[str, Any]) -> str:
    if (method := fields.get("method", "POST")) not in ("POST", "post"):
        raise checks.refusal("method", "'POST'", method)
    if (path := fields.get("url")) not in PATHS:
        message = f"The url {reprlib.repr(path)} is not supported. Use one of {', '.join(PATHS)}."
        raise ValidationError(message, parameter="url")
    if not isinstance(fields.get("body"), dict):
        raise checks.refusal("body", "a JSON object", fields.get("body"))
    return str(path)


async def _body_of(response: Response, scope: Scope) -> bytes:
    pieces: list[bytes] = []

    async def send(message: Message) -> None:
        pieces.append(message.get("body", b""))

    await response(scope, asyncio.get_running_loop().create_future, send)  # its client never leaves
    return b"".join(pieces)
