"""/score, and /rerank as Jina's and Cohere's clients ask for it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import UNSET, Meta, Struct, UnsetType

from tokenmill.api.intake import Request, blaming, required
from tokenmill.api.pooling.scoring import Scoring
from tokenmill.errors import ValidationError
from tokenmill.server import limits
from tokenmill.server.pooling import PoolingCall, Results
from tokenmill.server.protocol.common import naming_fields, reply_id
from tokenmill.server.protocol.pooling import common
from tokenmill.server.protocol.pooling.common import Listing, PoolingFields
from tokenmill.server.service import Service

_Text: TypeAlias = str | dict[str, Any]
_Texts: TypeAlias = _Text | list[_Text]
_Count: TypeAlias = Annotated[int, Meta(ge=0)] | None  # 0 is no limit

SPELLINGS = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))


class ScoringFields(PoolingFields, kw_only=True):
    max_tokens_per_query: _Count = None
    max_tokens_per_doc: _Count = None
    instruction: str | None = None  # a variable of the template


class ScoreRequest(ScoringFields, kw_only=True):
    """Has queries with documents or items, text_1 with text_2, or data_1 with data_2."""

    queries: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    text_1: _Texts | None = None
    text_2: _Texts | None = None
    data_1: _Texts | None = None
    data_2: _Texts | None = None


class RerankRequest(ScoringFields, kw_only=True):
    query: _Text
    documents: _Texts
    top_n: _Count = None
    return_documents: bool | None = None  # true unless it is false
    # Cohere's, declared so that any other value is refused.
    rank_fields: list[Literal["text"]] | None = None
    max_chunks_per_doc: Literal[1] | None = None


class Score(Struct):
    index: int
    score: float
    object: Literal["score"] = "score"


class Scores(Listing, kw_only=True):
    data: list[Score]


class RankedText(Struct):
    text: str
    multi_modal: None = None


class Ranked(Struct):
    index: int
    relevance_score: float
    document: RankedText | UnsetType = UNSET


class RankingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Ranking(Struct):
    id: str
    model: str
    usage: RankingUsage
    results: list[Ranked]  # the best first


def score(service: Service, headers: Mapping[str, str], body: ScoreRequest) -> PoolingCall:
    given = {name for names in SPELLINGS for name in names if getattr(body, name) is not None}
    if (names := next((names for names in SPELLINGS if set(names) == given), None)) is None:
        raise ValidationError("Give queries and documents, or text_1 and text_2, and no more.", parameter="queries")
    request_id = reply_id("score", body, headers)
    scoring, requests, _ = _admit(service, headers, body, names, request_id)
    fields = common.listing_fields(service, request_id, requests)

    def write(results: Results) -> Scores:
        data = [Score(index, each.outputs.score) for index, each in enumerate(scoring.outputs(results))]
        return Scores(data=data, **fields)

    return PoolingCall(requests, write)


def rerank(service: Service, headers: Mapping[str, str], body: RerankRequest) -> PoolingCall:
    request_id = reply_id("score", body, headers)
    scoring, requests, documents = _admit(service, headers, body, ("query", "documents"), request_id)

    def write(results: Results) -> Ranking:
        ranked = [
            Ranked(index, each.outputs.score, UNSET if body.return_documents is False else RankedText(documents[index]))
            for index, each in enumerate(scoring.outputs(results))
        ]
        ranked.sort(key=lambda each: -each.relevance_score)
        count = common.count_tokens(requests)
        return Ranking(request_id, service.model_names[0], RankingUsage(count, count), ranked[: body.top_n or None])

    return PoolingCall(requests, write)


def _admit(
    service: Service, headers: Mapping[str, str], body: ScoringFields, fields: tuple[str, str], request_id: str
) -> tuple[Scoring, list[Request], list[str]]:
    """`fields` hold the queries and the documents. Also returns the latter's whole texts."""
    queries, documents = (_texts(service, body, field) for field in fields)
    firsts = _cut(service, queries, body.max_tokens_per_query)
    if len(firsts) == 1 and (size := len(firsts[0]) * len(documents)) > limits.MAX_REPEATED_QUERY_CHARACTERS:
        raise ValidationError(
            f"The query comes to {size} characters over all its documents, and the limit is "
            f"{limits.MAX_REPEATED_QUERY_CHARACTERS}. Shorten it, or send fewer documents.",
            parameter=fields[0],
        )
    instruction = {} if body.instruction is None else {"instruction": body.instruction}
    with naming_fields(prompt=fields[1], documents=fields[1], pooling_task="model"):
        scoring = Scoring(
            *(service.engine.pooling, firsts, _cut(service, documents, body.max_tokens_per_doc)),
            *(body.params(), body.tokenization()),
            template_variables=instruction | (body.chat_template_kwargs or {}),
            priority=body.priority or 0,
        )
        return scoring, common.admit(body, headers, scoring.batches, request_id), documents


def _texts(service: Service, body: ScoringFields, field: str) -> list[str]:
    given, texts = getattr(body, field), []
    listed = given if isinstance(given, list) else [given]
    common.check_request(service, body, field, len(listed))
    with naming_fields(messages=field, content=field):
        for index, each in enumerate(listed):
            with blaming("text", index, len(listed)):
                texts.append(common.text_of(each, field))
    return texts


def _cut(service: Service, texts: list[str], num_tokens: int | None) -> list[str]:
    """Each text as far as its first `num_tokens` tokens reach."""
    if not num_tokens:
        return texts
    pipeline, kept = required(service.engine.tokenizer, "A score").pipeline, []
    for text in texts:
        (encoding,) = pipeline.encode_batch([text], add_special_tokens=False)  # `encode` would hold the interpreter
        last = encoding.token_to_chars(num_tokens - 1) if len(encoding) > num_tokens else None
        kept.append(text[: last[1]] if last else text)
    return kept
