"""Servers on the stand-in engine, which repeats each prompt. Its tokenizer puts BOS first, and has a chat template."""

from contextlib import ExitStack

import pytest

from tests.api.scripted import model
from tests.server.agents import agent_client, agent_model, agent_server
from tests.server.running import Server
from tests.server.seeing import vision_model, vision_server

__all__ = ["agent_client", "agent_model", "agent_server", "model", "vision_model", "vision_server"]


@pytest.fixture(scope="session")
def server(model):
    """Shared, so leave it as you found it. Its model is called "parrot", and its context is 256 tokens."""
    with Server(model, "--served-model-name", "parrot", "polly") as server:
        yield server


@pytest.fixture
def start_server(model):
    """Starts a server of the test's own, with these flags."""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Server(model, *flags, **options))


@pytest.fixture
def client(server):
    import openai

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client
