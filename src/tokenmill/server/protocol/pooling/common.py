"""What the pooling routes share: fields, the way into the queue, and usage."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from msgspec import Struct

from tokenmill import checks
from tokenmill.api.intake import Request
from tokenmill.api.pooling.requests import as_requests
from tokenmill.api.pooling.results import shape_of
from tokenmill.api.prompts import Tokenization
from tokenmill.errors import ValidationError
from tokenmill.plan import Job
from tokenmill.pooled import PoolingParams
from tokenmill.server import limits
from tokenmill.server.protocol.common import Usage, labelled
from tokenmill.server.service import Service
from tokenmill.text.messages import not_text, read_conversation, refuse_media, with_string_content


class PoolingFields(Struct, kw_only=True):
    model: str | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # this and the next two are its older names
    activation: bool | None = None
    softmax: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None  # by default, except for messages
    chat_template_kwargs: dict[str, Any] | None = None
    priority: int | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    # These are declared so that they can be refused.
    padding: Literal["do_not_pad"] | None = None
    multi_modal_data: Any = None
    images: Any = None

    def params(self, task: str | None = None) -> PoolingParams:
        return PoolingParams(task=task, **{name: getattr(self, name) for name in _PARAMS})

    def tokenization(self, *, is_templated: bool = False) -> Tokenization:
        adds = not is_templated if self.add_special_tokens is None else self.add_special_tokens
        return Tokenization(adds, truncation_side=self.truncation_side)


_PARAMS = (
    "use_activation",
    "normalize",
    "activation",
    "softmax",
    "dimensions",
    "prompt_name",
    "truncate_prompt_tokens",
)


class Listing(Struct, kw_only=True):
    """What stands around a reply's `data`."""

    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    usage: Usage


def listing_fields(service: Service, request_id: str, requests: Sequence[Request]) -> dict[str, Any]:
    count = count_tokens(requests)
    usage = Usage(prompt_tokens=count, completion_tokens=0, total_tokens=count)
    return {"id": request_id, "created": int(time.time()), "model": service.model_names[0], "usage": usage}


def count_tokens(requests: Sequence[Request]) -> int:
    return sum(len(request.jobs[0].prompt_token_ids) for request in requests)


def check_request(service: Service, body: PoolingFields, field: str, count: int) -> None:
    """Before anything is tokenized. `field` holds `count` inputs."""
    service.check_model(body.model)
    service.engine.pooling.require_pooling()
    for name in ("multi_modal_data", "images"):
        if getattr(body, name):
            raise not_text(name, name)
    if not 0 < count <= limits.MAX_PROMPTS:
        raise checks.refusal(field, f"1 to {limits.MAX_PROMPTS} inputs", count)
    service.check_room(count)


def text_of(given: object, field: str) -> str:
    """Of a string, of {text} as Jina and Cohere have it, or of vLLM's {content}."""
    if not isinstance(given, dict):
        return checks.text(field, given)
    refuse_media(given, field)
    if given.get("content") is None:
        if "text" not in given:
            raise checks.refusal(field, "a string, or an object with text or content", given)
        return checks.text(field, given["text"])
    (message,) = read_conversation([{"role": "user", "content": given["content"]}])
    return checks.text(field, with_string_content(message)["content"])


def admit(
    body: PoolingFields, headers: Mapping[str, str], batches: Iterable[list[Job]], request_id: str
) -> list[Request]:
    if body.cache_salt:
        salt = checks.text("cache_salt", body.cache_salt).encode()
        batches = ([replace(job, cache_salt=salt) for job in batch] for batch in batches)
    requests = as_requests(batches)
    if (size := sum(math.prod(shape_of(request.jobs[0])) for request in requests)) > limits.MAX_POOLED_NUMBERS:
        raise ValidationError(
            f"The results would hold {size} numbers, and the limit is {limits.MAX_POOLED_NUMBERS}. "
            "Send fewer inputs, or shorter ones.",
            parameter="prompt",
        )
    return labelled(requests, request_id, headers)
