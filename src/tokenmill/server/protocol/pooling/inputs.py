"""/v1/embeddings, /classify and /pooling: a result for each input."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from tokenmill.api.intake import Request, blaming
from tokenmill.api.pooling.results import as_pooled, floats_of
from tokenmill.api.prompts import split_prompts
from tokenmill.errors import ValidationError
from tokenmill.plan import Job, Update
from tokenmill.server.pooling import PoolingCall, Results
from tokenmill.server.protocol import conversation
from tokenmill.server.protocol.common import naming_fields, reply_id
from tokenmill.server.protocol.pooling import common, vectors
from tokenmill.server.protocol.pooling.common import Listing, PoolingFields
from tokenmill.server.service import Service


class InputRequest(PoolingFields, kw_only=True):
    """Has input or messages."""

    input: Annotated[str | list[Any] | None, Meta(description="Text, token ids, messages, or a list of any.")] = None
    messages: Annotated[list[Any] | None, Meta(description="A conversation, or a list of them.")] = None
    task: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: vectors.EmbedDtype = "float32"
    endianness: vectors.Endianness = "native"
    chat_template: str | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False


class Embedding(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class Embeddings(Listing, kw_only=True):
    data: list[Embedding]


class Classification(Struct):
    index: int
    label: str | None  # of the likeliest class
    probs: list[float]
    num_classes: int


class Classifications(Listing, kw_only=True):
    data: list[Classification]


class Pooled(Struct):
    index: int
    data: list[float | list[float]] | str
    object: Literal["pooling"] = "pooling"


class PooledList(Listing, kw_only=True):
    data: list[Pooled]


def embed(service: Service, headers: Mapping[str, str], body: InputRequest) -> PoolingCall:
    requests, fields = _admit(service, headers, body, "embd", "embed")

    def write(results: Results) -> Embeddings:
        data = [Embedding(index, _numbers(body, *result)) for index, result in enumerate(results)]
        return Embeddings(data=data, **fields)

    return PoolingCall(requests, write)


def classify(service: Service, headers: Mapping[str, str], body: InputRequest) -> PoolingCall:
    if body.encoding_format == "base64":
        raise ValidationError("Classes come as floats. For base64, use /pooling.", parameter="encoding_format")
    requests, fields = _admit(service, headers, body, "classify", "classify")
    label_of = dict(enumerate(service.engine.pooling.pooler.labels))

    def write(results: Results) -> Classifications:
        data = [
            Classification(index, label_of.get(probs.index(max(probs))), probs, len(probs))
            for index, probs in enumerate(floats_of(update) for _, update in results)
        ]
        return Classifications(data=data, **fields)

    return PoolingCall(requests, write)


def pool(service: Service, headers: Mapping[str, str], body: InputRequest) -> PoolingCall:
    requests, fields = _admit(service, headers, body, "pooling", None)

    def write(results: Results) -> PooledList:
        data = [Pooled(index, _numbers(body, *result)) for index, result in enumerate(results)]
        return PooledList(data=data, **fields)

    return PoolingCall(requests, write)


def _admit(
    service: Service, headers: Mapping[str, str], body: InputRequest, prefix: str, task: str | None
) -> tuple[list[Request], dict[str, Any]]:
    """Also the fields of the reply's Listing."""
    field, listed, are_conversations = _listed(body)
    common.check_request(service, body, field, len(listed))
    if body.encoding_format != "base64" and (body.embed_dtype, body.endianness) != ("float32", "native"):
        raise ValidationError(
            "embed_dtype and endianness apply to base64. Remove them, or set encoding_format to 'base64'.",
            parameter="encoding_format",
        )
    request_id, prompts = reply_id(prefix, body, headers), []
    with naming_fields(prompt=field, prompt_token_ids=field, messages=field, pooling_task="task"):
        for index, each in enumerate(listed):
            with blaming("prompt", index, len(listed)):
                if are_conversations:
                    each = conversation.render(service, structs.replace(body, messages=each), None).text
                prompts.append(common.text_of(each, field) if isinstance(each, dict) else each)
        params, tokenization = (
            [body.params(body.task)] * len(prompts),
            body.tokenization(is_templated=are_conversations),
        )
        batches = service.engine.pooling.admit(prompts, params, task, tokenization, body.priority or 0)
        requests = common.admit(body, headers, batches, request_id)
    texts = (each if isinstance(each, str) else None for each in prompts)
    requests = [replace(request, prompt=text) for request, text in zip(requests, texts, strict=True)]
    return requests, common.listing_fields(service, request_id, requests)


def _listed(body: InputRequest) -> tuple[str, list[Any], bool]:
    """The field that has the inputs, a list of them, and whether they are conversations."""
    if (body.input is None) == (body.messages is None):
        raise ValidationError("Give exactly one of input and messages.", parameter="input")
    field, given = ("messages", body.messages) if body.input is None else ("input", body.input)
    match given:
        case [[dict(), *_], *_]:
            return field, list(given), True
        case [{"role": _}, *_]:
            return field, [given], True
    return (field, [given], True) if body.input is None else (field, split_prompts(given), False)


def _numbers(body: InputRequest, job: Job, update: Update) -> Any:
    output = as_pooled(job, update).outputs
    if body.encoding_format == "base64":
        return vectors.as_base64(output, body.embed_dtype, body.endianness)
    return vectors.as_floats(output)
