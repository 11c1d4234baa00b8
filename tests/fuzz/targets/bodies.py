"""Request bodies, to the real application on a tiny model: no 5xx, only JSON, and a stream that equals the whole."""

import asyncio
import json

from tests.fuzz.oracles import strict_json
from tests.server import agents
from tokenmill.api.remote import RemoteEngine
from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs
from tokenmill.server.app import connect, create_app

READERS = ["tokenmill.server.protocol", "tokenmill.server.tools", "tokenmill.text.messages"]
FUNCTION = {"name": "add", "description": "Adds.", "parameters": agents.NUMBERS}
ASKED = {"role": "user", "content": [{"type": "text", "text": "1 + 2?"}]}
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
SAMPLING = {"max_tokens": 4, "n": 2, "seed": 1, "temperature": 0.8, "top_k": 5, "top_p": 0.9, "stop": ["a"]}
EDITS = {"logit_bias": {"70": 5}, "repetition_penalty": 1.1, "min_tokens": 1, "bad_words": ["b"], "min_p": 0.1}
SCHEMA = {"type": "json_schema", "name": "sum", "schema": agents.NUMBERS}
CHAT = [ASKED, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c", "content": "3"}]
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "1 + 2?"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "3"},
]
BLOCKS = [
    ASKED,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "3"}]},
]
GENERATING = {
    "/v1/completions": [
        {"prompt": ["a", "é"], "echo": True, "logprobs": 2} | SAMPLING,
        {"prompt": [69, 70], "prompt_logprobs": 1, "truncate_prompt_tokens": 1} | EDITS,
        {"prompt": "a", "structured_outputs": {"choice": ["x", "yz"]}},
    ],
    "/v1/chat/completions": [
        {"messages": [ASKED], "logprobs": True, "top_logprobs": 2} | SAMPLING | EDITS,
        {"messages": CHAT, "tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
        {"messages": [ASKED], "response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"messages": [ASKED], "chat_template_kwargs": {"opens_thinking": True}, "thinking_token_budget": 2},
    ],
    "/v1/responses": [
        {"input": "a", "instructions": "b", "text": {"format": SCHEMA}, "metadata": {"a": "b"}, "stream": True},
        {"input": ITEMS, "tools": [{"type": "function"} | FUNCTION], "reasoning": {"effort": "low"}},
    ],
    "/v1/messages": [
        {"model": "m", "max_tokens": 4, "system": "a", "messages": [ASKED], "stop_sequences": ["b"], "stream": True},
        {"model": "m", "max_tokens": 4, "messages": BLOCKS, "tools": [{"name": "add", "input_schema": agents.NUMBERS}]},
    ],
    "/v1/messages/count_tokens": [{"model": "m", "messages": BLOCKS}],
    "/invocations": [{"prompt": "a"}],
    "/tokenize": [{"prompt": "a", "return_token_strs": True}, {"messages": CHAT}],
    "/detokenize": [{"tokens": [69, 70]}],
}
POOLING = {
    "/v1/embeddings": [{"input": ["a", "b"], "encoding_format": "base64"}, {"messages": [ASKED]}],
    "/pooling": [{"input": [[69, 70]], "task": "token_embed", "truncate_prompt_tokens": 1}],
    "/score": [{"text_1": "a", "text_2": ["b", "c"]}],
    "/rerank": [{"query": "a", "documents": ["b", "c"], "top_n": 1}],
}
SEEDS = GENERATING | POOLING
BRIEF = {"override_generation_config": {"max_new_tokens": 8}, "reasoning_parser": "qwen3"}


def prepare(folder):
    model, loop = agents.write_agent_model(folder), asyncio.new_event_loop()
    generating, pooling = application(model), application(model, {"runner": "pooling"})

    def check(path, body, chance):
        def post(body):
            return loop.run_until_complete(_post(pooling if path in POOLING else generating, path, body))

        reply = post(body)
        if path.endswith("completions") and isinstance(reply, dict) and "choices" in reply:
            seeded = body | {"seed": 1}
            if isinstance(chunks := post(seeded | {"stream": True}), list):
                assert _texts(chunks) == _texts([post(seeded)])

    return check


def application(model, options=BRIEF):
    """The model takes no images, so no body can make it fetch anything."""
    args = ServerArgs(served_model_name=["m"], disable_uvicorn_access_log=True)
    engine = RemoteEngine(EngineArgs(model, load_format="dummy", device="cpu", max_model_len=1024, **options))
    connect(made := create_app(args), engine, args)
    return made


async def _post(application, path, body):
    """The reply's JSON, or a list of its events'."""
    requests, sent = asyncio.Queue(), []
    requests.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    await application(scope, requests.get, send)
    status, content = sent[0]["status"], b"".join(each.get("body", b"") for each in sent)
    assert status < 500, content
    if b"text/event-stream" in dict(sent[0]["headers"])[b"content-type"]:
        lines = [line for line in content.split(b"\n") if line.startswith(b"data: {")]
        events = [strict_json(line[6:].decode()) for line in lines]
        assert events and not any(each.get("error") for each in events), content
        return events
    if b"json" not in dict(sent[0]["headers"])[b"content-type"]:  # vectors as bytes
        return None
    reply = strict_json(content.decode())
    assert status == 200 or "\n" not in reply["error"]["message"], reply
    return reply


def _texts(replies):
    texts = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        part = choice.get("message") or choice.get("delta") or choice
        for key in ("text", "content", "reasoning"):
            texts[choice["index"], key] = texts.get((choice["index"], key), "") + (part.get(key) or "")
    return texts
