"""JSON in and out, within limits, and with no large body holding up the event loop."""

import asyncio
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tokenmill.server.errors import ApiError, ErrorBody, describe
from tokenmill.server.limits import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, MAX_NESTING

_Schema = TypeVar("_Schema")
_Result = TypeVar("_Result")
_QUICK_BYTES = 8192  # work on this much takes a few milliseconds at most, and a thread would only add to it
_HUGE_BYTES = 2**20  # tokenizing this much takes a second, and over 100 MB
_RETRY_AFTER_SECONDS = "1"

# Huge pieces of work take turns. Together they would fill the threads that ordinary requests need, and the memory.
_huge_work = ThreadPoolExecutor(1, "tokenmill-huge")
# A short constraint can take a second to compile, without the interpreter. Ordinary requests never queue behind one.
_grammar_work = ThreadPoolExecutor(16, "tokenmill-grammar")
_MAY_CONSTRAIN = re.compile(rb'"(?:\w*format|structur\w+|guided_\w+|tools)"\s*:')
# A short body may stand for a long one: it recalls a conversation, or has a query that is read with each document.
_MAY_GROW = re.compile(rb'"(?:previous_response_id|item_reference|query|queries|text_1|data_1)"')
# An image may take seconds to fetch and to decode, however short the body. Requests with none never queue behind it.
_image_work = ThreadPoolExecutor(16, "tokenmill-image")
_IMAGE_KEYS = frozenset(("image", "image_url", "image_pil", "url", "data", "previous_response_id"))

encode = msgspec.json.Encoder().encode


def json_response(body: object) -> Response:
    return Response(encode(body), media_type="application/json")


def error_response(error: Exception, shape: type[ErrorBody]) -> Response:
    info = describe(error)
    headers = {"Retry-After": _RETRY_AFTER_SECONDS} if info.code in (429, 503) else getattr(error, "headers", None)
    return Response(encode(shape.of(info)), info.code, headers, "application/json")


async def compute(num_bytes: int, work: Callable[[], _Result]) -> _Result:
    """Does `work`, whose cost grows with `num_bytes`, in a thread if it is large."""
    if num_bytes <= _QUICK_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_huge_work if num_bytes > _HUGE_BYTES else None, work)


async def handle_body(
    request: Request, schema: type[_Schema], handle: Callable[[_Schema], _Result], *, takes_images: bool = False
) -> _Result:
    """Reads the body, checks it against the schema, and passes it to `handle`, which may run in a thread."""
    body = await _read(request, MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES)

    def work() -> _Result:
        return handle(as_schema(value if takes_images else _parse(body), schema))

    if takes_images:
        value, may_have_images = await compute(len(body), lambda: _parse_with_images(body))
        if may_have_images:
            body.clear()
            return await asyncio.get_running_loop().run_in_executor(_image_work, work)
    if len(body) <= _HUGE_BYTES and _MAY_CONSTRAIN.search(body):
        return await asyncio.get_running_loop().run_in_executor(_grammar_work, work)
    return await compute(len(body) + (_QUICK_BYTES if _MAY_GROW.search(body, 0, _QUICK_BYTES) else 0), work)


async def _read(request: Request, max_bytes: int) -> bytearray:
    # A page on another site can make a browser post text or a form with no CORS preflight, but not JSON.
    if "origin" in request.headers and "json" not in request.headers.get("content-type", "").partition(";")[0]:
        raise ApiError(415, "The body must be JSON. Send the header Content-Type: application/json.")
    too_large = ApiError(413, f"The body is over the limit of {max_bytes >> 20} MiB. Send less in one request.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the body was whole.") from None
    return body


def _parse_with_images(body: bytearray) -> tuple[object, bool]:
    """Also says whether the body may hold images, or recall some."""
    too_large = ApiError(
        413, f"Apart from images, the body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less."
    )
    if len(body) > MAX_BODY_BYTES and _count(body, b",") > MAX_BODY_BYTES // 2:  # parsing so many values takes long
        raise too_large
    value = _parse(body)
    holders = (each for level in _levels(value) for each in level if isinstance(each, dict))
    texts = [text for each in holders for key in _IMAGE_KEYS.intersection(each) if isinstance(text := each[key], str)]
    # Some encoders escape the slashes and pluses of base64, which adds up to a tenth.
    if len(body) - 1.125 * sum(map(len, texts)) > MAX_BODY_BYTES:
        raise too_large
    return value, bool(texts)


def _count(body: bytearray, character: bytes) -> int:
    """Piece by piece, so that other threads get their turns."""
    return sum(body.count(character, start, start + _HUGE_BYTES) for start in range(0, len(body), _HUGE_BYTES))


def _parse(body: bytearray) -> object:
    too_deep = ApiError(400, f"The body nests deeper than the limit of {MAX_NESTING}. Flatten it.")
    try:
        value = json.loads(body)  # unlike msgspec it lets NaN and lone surrogates by, so their field can be named
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(
            400, f"The body is not valid JSON ({error}). Send one JSON object.", kind="Bad Request"
        ) from None
    if _count(body, b"{") + _count(body, b"[") > MAX_NESTING and any(islice(_levels(value), MAX_NESTING, None)):
        raise too_deep
    return value


def as_schema(value: object, schema: type[_Schema]) -> _Schema:
    try:
        return msgspec.convert(value, schema, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        field = re.search(r"at `\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise ApiError(400, f"{error}.".replace("`$.", "`"), parameter=field and field[1], kind="Bad Request") from None


def _levels(value: object) -> Iterator[list[Any]]:
    """The objects and arrays at each depth."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    while level:
        yield level
        inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [each for each in inside if isinstance(each, dict | list)]
