"""The pooling routes on the real engine and small random models, against transformers."""

import base64
import json
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.core.pooling.conftest import cross_encoder, embedder
from tests.core.pooling.models import TEXTS, saved, states, unit
from tests.server.running import Server, eventually
from tests.server.test_real_engine import COMMAND
from tokenmill.errors import ValidationError
from tokenmill.outputs import PoolingOutput
from tokenmill.server.protocol.pooling.vectors import as_base64

__all__ = ["cross_encoder", "embedder"]

KEY = {"Authorization": "Bearer secret"}
FLAGS = ("--device", "cpu", "--dtype", "float32", "--api-key", "secret", "--served-model-name", "small")
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
PATHS = (EMBED, "/classify", "/pooling", "/score", "/v1/score", "/rerank", RERANK, "/v2/rerank", "/invocations")
ANY_BODY = {"input": "a", "query": "a", "queries": "a", "documents": ["b"]}
QUERY, DOCUMENTS = "yes or no", ["a", "The quick brown fox", "Hello World", "no no"]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@pytest.fixture(scope="module")
def servers(embedder, cross_encoder):
    """They start side by side."""
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
    flags = ("--chat-template", template, "--hf-overrides", '{"is_matryoshka": true}', "--max-num-batched-tokens", 130)
    logs = ("--enable-log-requests", "--enable-log-outputs", "--max-log-len", 20)
    with (
        Server(embedder[0], *FLAGS, *flags, *logs, launcher=COMMAND) as first,
        Server(cross_encoder[0], *FLAGS, "--max-num-queued-reqs", 20, launcher=COMMAND) as second,
    ):
        yield first, second
        assert "Traceback" not in first.log + second.log


@pytest.fixture
def vectors(servers):
    return servers[0]


@pytest.fixture
def ranker(servers):
    return servers[1]


@pytest.fixture(scope="module")
def tokenizer(embedder):
    return transformers.AutoTokenizer.from_pretrained(embedder[0])


@pytest.fixture
def expected(embedder, tokenizer):
    def vector(text, width=None, **how):
        return unit(states(embedder[1], tokenizer(text, **how).input_ids).mean(0)[:width]).tolist()

    return vector


@pytest.fixture
def expected_score(cross_encoder, tokenizer):
    return lambda *texts: cross_encoder[1](**tokenizer(*texts, return_tensors="pt")).logits.sigmoid().item()


def post(server, path, **body):
    answer = server.ask(path, body, KEY)
    assert answer.status == 200, answer.body
    return answer.json()


def column(reply, name):
    assert [each["index"] for each in reply["data"]] == list(range(len(reply["data"])))
    return [each[name] for each in reply["data"]]


def assert_near(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_the_openai_client_gets_embeddings_of_every_form_of_input(vectors, expected, tokenizer):
    import openai

    ids, wanted = tokenizer(TEXTS).input_ids, list(map(expected, TEXTS))
    with openai.OpenAI(base_url=f"{vectors.url}/v1", api_key="secret", max_retries=0) as client:

        def embed(given, **how):
            return [each.embedding for each in client.embeddings.create(model="small", input=given, **how).data]

        for given in (TEXTS, ids):
            assert_near(embed(given), wanted)
            assert_near(embed(given[2]), wanted[2:3])
        assert embed(TEXTS[2], encoding_format="float") == embed(TEXTS[2])
        assert_near(embed(TEXTS[2], dimensions=7), [expected(TEXTS[2], 7)])
        cut = embed(TEXTS[2], extra_body={"truncate_prompt_tokens": 9})
        assert_near(cut, [expected(TEXTS[2], truncation=True, max_length=9)])
        reply = client.embeddings.create(model="small", input=TEXTS, extra_headers={"X-Request-Id": "mine"})
    assert (reply.id, reply.object, reply.model, reply.data[0].object) == ("embd-mine", "list", "small", "embedding")
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))


def test_conversations_go_through_the_template(vectors, expected):
    chat = [{"role": "user", "content": [{"type": "text", "text": "yes"}]}]
    wanted = expected("user: yes", add_special_tokens=False)
    for field in ("messages", "input"):
        assert_near(column(post(vectors, EMBED, **{field: chat}), "embedding"), [wanted])
        assert_near(column(post(vectors, EMBED, **{field: [chat, chat]}), "embedding"), [wanted] * 2)


def test_pooling_gives_a_row_for_each_token(vectors, embedder, tokenizer):
    wanted = states(embedder[1], tokenizer("Hello").input_ids)
    body = {"input": "Hello", "task": "token_embed", "use_activation": False}
    assert_near(column(post(vectors, "/pooling", **body), "data"), wanted[None])
    packing = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    (packed,) = column(post(vectors, "/pooling", **body, **packing), "data")
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(packed), ">f2"), wanted.flatten(), atol=1e-2)


@pytest.mark.parametrize("name", TYPES)
def test_narrow_types_have_the_bits_of_torch(name):
    every = torch.arange(2**19, dtype=torch.int64).mul(2**13).to(torch.int32)  # with the ties of all but float16
    numbers = torch.cat([every, every + 2**12, every + 1]).view(torch.float32)
    numbers = numbers[numbers.abs() <= torch.finfo(TYPES[name]).max]
    output, wanted = PoolingOutput(numbers.numpy().tobytes(), numbers.shape), numbers.to(TYPES[name])
    by_byte = wanted.view(torch.uint8).view(len(numbers), -1)
    for endianness, ordered in (("little", by_byte), ("big", by_byte.flip(1))):
        assert np.array_equal(
            np.frombuffer(base64.b64decode(as_base64(output, name, endianness)), "u1"), ordered.flatten()
        )
    if name != "float32":
        with pytest.raises(ValidationError, match="wider embed_dtype"):
            as_base64(PoolingOutput(np.float32(-3.4e38).tobytes(), (1,)), name, "native")


def test_scores_under_every_spelling(ranker, vectors, expected_score, expected):
    wanted = [expected_score(QUERY, each) for each in DOCUMENTS]
    for first, second in (("text_1", "text_2"), ("queries", "documents"), ("queries", "items"), ("data_1", "data_2")):
        for path in ("/score", "/v1/score", "/invocations"):
            assert_near(column(post(ranker, path, **{first: QUERY, second: DOCUMENTS}), "score"), wanted)
    paired = post(ranker, "/score", text_1=[QUERY, "a"], text_2=["a", {"content": [{"type": "text", "text": "b"}]}])
    assert_near(column(paired, "score"), [wanted[0], expected_score("a", "b")])
    cut = post(ranker, "/score", text_1=QUERY, text_2="Hello World", max_tokens_per_query=1, max_tokens_per_doc=7)
    assert_near(column(cut, "score"), [expected_score("yes", "Hello Wo")])
    cosines = column(post(vectors, "/score", text_1=QUERY, text_2=DOCUMENTS), "score")
    assert_near(cosines, np.array(list(map(expected, DOCUMENTS))) @ expected(QUERY))


def test_a_ranking_is_best_first(ranker, expected_score, tokenizer):
    wanted = [expected_score(QUERY, each) for each in DOCUMENTS]
    order = np.argsort(wanted)[::-1].tolist()
    for path in ("/rerank", RERANK, "/v2/rerank", "/invocations"):
        reply = post(ranker, path, query=QUERY, documents=DOCUMENTS)
        assert [(each["index"], each["document"]["text"]) for each in reply["results"]] == [
            (index, DOCUMENTS[index]) for index in order
        ]
        assert_near([each["relevance_score"] for each in reply["results"]], sorted(wanted, reverse=True))
    assert reply["usage"]["total_tokens"] == sum(len(tokenizer(QUERY, each).input_ids) for each in DOCUMENTS)
    objects = [{"id": 1, "text": each} for each in DOCUMENTS]
    best = post(ranker, RERANK, query=QUERY, documents=objects, top_n=2, return_documents=False)["results"]
    assert [(each["index"], "document" in each) for each in best] == [(index, False) for index in order[:2]]


def test_classes_have_labels_and_spans_no_sampling_values(tmp_path):
    traces = pytest.importorskip("tests.server.test_traces")
    labels = dict(enumerate(["bad", "fair", "good"]))
    model = saved(tmp_path, "bert", "ForSequenceClassification", tokenizer=True, id2label=labels)
    wanted = model(torch.tensor([[0, 9, 2]])).logits.softmax(-1)
    with traces.http_receiver() as (endpoint, batches):
        flags, environment = (*FLAGS, "--otlp-traces-endpoint", endpoint), traces.HTTP | traces.AT_ONCE
        with Server(tmp_path, *flags, launcher=COMMAND, environment=environment) as server:
            context = {"traceparent": f"00-{traces.TRACE_ID}-{traces.PARENT_ID}-01"}
            reply = server.ask("/classify", {"input": [0, 9, 2]}, KEY | context).json()
            (span,) = eventually(lambda: traces.spans(batches))
            assert post(server, "/invocations", input=[0, 9, 2])["data"] == reply["data"]
    assert_near(column(reply, "probs"), wanted)
    assert (column(reply, "label"), column(reply, "num_classes")) == ([labels[wanted.argmax().item()]], [3])
    found = traces.attributes(span)
    assert (span.trace_id.hex(), found["request.id"], found["usage.prompt_tokens"]) == (traces.TRACE_ID, reply["id"], 3)
    assert [name for name in found if name.startswith("request.")] == ["request.id"]


def test_it_is_counted_logged_and_described_with_no_torch_in_the_front(vectors, ranker):
    names = ("request_success_total", "prompt_tokens_total", "generation_tokens_total")
    before = [vectors.metric(f"vllm:{name}") for name in names]
    post(vectors, "/invocations", input=["yes", "no no"], request_id="seen")
    assert [vectors.metric(f"vllm:{name}") - then for name, then in zip(names, before, strict=True)] == [2, 7, 0]
    assert "embd-seen-1: prompt: 'no no', params: PoolingParams(task='embed', use_activation=True" in vectors.log
    assert "Pooled response embd-seen-1: shape: (96,), finish_reason: stop." in vectors.log
    assert "SamplingParams" not in vectors.log
    assert vectors.ask("/openapi.json", None, KEY).json()["paths"].keys() >= set(PATHS)
    assert vectors.ask("/v1/models", None, KEY).json()["data"][0]["pooling_tasks"] == ["embed", "token_embed"]
    assert {vectors.ask(path, ANY_BODY).status for path in PATHS} == {401}
    for server in (vectors, ranker):
        path, _, example = server.log.partition("POST to ")[2].partition("\n")[0].partition(": ")
        post(server, path, **json.loads(example))
        if (mapped := Path(f"/proc/{server.process.pid}/maps")).exists():
            assert "libtorch" not in mapped.read_text()


def test_a_client_that_leaves_ends_its_work(vectors):
    body = json.dumps({"input": [[5] * 128] * 2048}).encode()
    head = f"POST {EMBED} HTTP/1.1\r\nAuthorization: Bearer secret\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", vectors.port)) as connection:
        connection.sendall(head.encode() + body)
        eventually(lambda: vectors.metric("vllm:num_requests_waiting"))
    eventually(lambda: vectors.metric("vllm:request_success_total", finished_reason="abort"))
    eventually(lambda: vectors.ask("/load", None, KEY).json() == {"server_load": 0})
    post(vectors, EMBED, input="a")


@pytest.mark.parametrize(
    ("path", "body", "field", "words"),
    [
        (EMBED, {}, "input", "exactly one"),
        (EMBED, {"input": []}, "input", "1 to 2048"),
        (EMBED, {"input": ["a"] * 2049}, "input", "1 to 2048"),
        (EMBED, {"input": ["a", "a " * 200]}, "input", "index 1"),
        (EMBED, {"input": ["a", None]}, "input", "index 1"),
        (EMBED, {"input": [[]]}, "input", "empty"),
        (EMBED, {"input": [10**6]}, "input", "vocabulary"),
        (EMBED, {"input": [1, -1]}, "input", "-1"),
        (EMBED, {"input": "\ud800"}, "input", ""),
        (EMBED, {"input": [IMAGE]}, "input", "Send text"),
        (EMBED, {"input": [{"image": "AAAA"}]}, "input", "Send text"),
        (EMBED, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages", "text alone"),
        (EMBED, {"input": "a", "dimensions": 97}, "dimensions", "96"),
        (EMBED, {"input": "a", "encoding_format": "bytes"}, "encoding_format", "bytes"),
        (EMBED, {"input": "a", "embed_dtype": "float16"}, "encoding_format", "base64"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 1000}, "truncate_prompt_tokens", "130"),
        ("/classify", {"input": "a"}, "task", "offers embed"),
        ("/pooling", {"input": "a", "task": "plugin"}, "task", "one of"),
        ("/score", {"text_1": "a", "documents": "b"}, "queries", "text_2"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a"] * 3}, "text_2", "2 queries for 3"),
        (RERANK, {"query": "a", "documents": []}, "documents", "1 to 2048"),
        (RERANK, {"query": "a", "documents": [{"content": [IMAGE]}]}, "documents", "Send text"),
        (RERANK, {"query": "a", "documents": [{"title": "b"}]}, "documents", "text or content"),
        (RERANK, {"query": "a", "documents": "b", "top_n": -1}, "top_n", ">= 0"),
        (RERANK, {"query": "a", "documents": "b", "instruction": "c"}, "chat_template_kwargs", "change nothing"),
        (RERANK, {"query": "a" * 9000, "documents": ["b"] * 2000}, "query", "over all its documents"),
    ],
)
def test_bad_input_names_its_field(vectors, path, body, field, words):
    answer = vectors.ask(path, body, KEY)
    assert (answer.status, answer.json()["error"]["param"]) == (400, field)
    assert words in answer.json()["error"]["message"]


def test_the_queue_and_the_name_are_checked(ranker):
    answer = ranker.ask(RERANK, {"query": "a", "documents": ["b"] * 21}, KEY)
    assert answer.status == 400 and b"--max-num-queued-reqs). Send fewer inputs." in answer.body
    assert ranker.ask(RERANK, ANY_BODY | {"model": "other"}, KEY).status == 404


def test_each_kind_of_model_refuses_the_others_routes(ranker, server):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    generating = {"/v1/completions": {"prompt": "a"}, "/v1/responses": {"input": "a"}, "/invocations": {"prompt": "a"}}
    generating |= dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"), chat)
    for path, body in generating.items():
        answer = ranker.ask(path, body | {"model": "small"}, KEY)
        assert answer.status == 400 and b"generates no text" in answer.body, path
    for path in PATHS:
        answer = server.ask(path, ANY_BODY)
        assert answer.status == 400 and b"--runner pooling" in answer.body, path
    assert server.ask("/invocations", chat).json()["object"] == "chat.completion"
    assert server.ask("/invocations", {"prompt": "a", "stream": True}).events()[0]["object"] == "text_completion"
