"""LangChain's OpenAI classes against the server."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tests.server.agents import call, write_agent_model
from tests.server.running import Server
from tests.server.stand_in import say

QUESTION = "What is the capital of France?"
TEXTS = ["A cat sleeps on the sofa.", "The central bank raised its rates.", "Zoë drinks a café crème ☕"]


class Capital(BaseModel):
    """Records a country's capital."""

    city: Literal["Paris", "Rome"]
    millions_of_people: int = Field(ge=0, le=99)


@pytest.fixture(scope="module")
def chat(chat_server):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="smol", base_url=f"{chat_server.url}/v1", api_key="none", temperature=0, max_tokens=60)


def test_chat_whole_and_streamed(chat):
    whole = chat.invoke(QUESTION)
    assert "Paris" in whole.content and whole.response_metadata["finish_reason"] == "stop"
    first, *others = chat.stream(QUESTION, stream_usage=True)
    streamed = sum(others, first)
    assert len(others) > 2 and streamed.content == whole.content == asyncio.run(chat.ainvoke(QUESTION)).content
    assert streamed.usage_metadata["output_tokens"] == whole.usage_metadata["output_tokens"] > 0


def test_chat_over_the_responses_api(chat):
    responding = chat.model_copy(update={"use_responses_api": True})
    streamed = "".join(chunk.text for chunk in responding.stream(QUESTION))
    assert responding.invoke(QUESTION).text == streamed == chat.invoke(QUESTION).content


@pytest.mark.parametrize("choice", ["any", "Capital"])
def test_a_forced_call(chat, choice):
    calling = chat.bind_tools([Capital], tool_choice=choice, parallel_tool_calls=False)
    (made,) = calling.invoke(QUESTION).tool_calls
    assert made["name"] == "Capital" and Capital(**made["args"])
    first, *others = calling.stream(QUESTION)
    assert [each["args"] for each in sum(others, first).tool_calls] == [made["args"]]


def test_calls_that_the_model_chooses_and_their_results(tmp_path):
    """No model this small chooses tools, so the server's engine speaks a script."""
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    with Server(write_agent_model(tmp_path), "--served-model-name", "agent") as server:
        chat = ChatOpenAI(model="agent", base_url=f"{server.url}/v1", api_key="none").bind_tools([add])
        history = [HumanMessage(say(f"{call('add', a=1, b=2)}\n{call('add', a=3, b=4)}"))]
        first, *others = chat.stream(history)
        for reply in (chat.invoke(history), sum(others, first)):
            results = [add.invoke(each) for each in reply.tool_calls]
            assert [result.content for result in results] == ["3", "7"]
            last = ToolMessage(say("They are 3 and 7."), tool_call_id=results[1].tool_call_id)
            assert chat.invoke([*history, reply, results[0], last]).content == "They are 3 and 7."


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(chat, method):
    structured = chat.with_structured_output(Capital, method=method)
    whole = structured.invoke(QUESTION)
    assert isinstance(whole, Capital) and list(structured.stream(QUESTION))[-1] == whole


def test_embeddings(serve, folders):
    import torch
    from langchain_openai import OpenAIEmbeddings
    from sentence_transformers import SentenceTransformer

    with serve(folders["embedder"]) as server:
        expected = SentenceTransformer(folders["embedder"], device="cpu").encode(TEXTS, convert_to_tensor=True)
        # Without either switch, LangChain downloads OpenAI's vocabulary and sends its ids.
        for switch in ("check_embedding_ctx_length", "tiktoken_enabled"):
            where = {"model": folders["embedder"], "base_url": f"{server.url}/v1", "api_key": "none"}
            embedder = OpenAIEmbeddings(**where, **{switch: False})
            torch.testing.assert_close(torch.tensor(embedder.embed_documents(TEXTS)), expected, atol=1e-4, rtol=0)
            torch.testing.assert_close(torch.tensor(embedder.embed_query(TEXTS[0])), expected[0], atol=1e-4, rtol=0)
