import pytest

from tests.api.scripted import model
from tests.server.agents import agent_model
from tests.server.seeing import vision_model

__all__ = ["agent_model", "model", "vision_model"]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"
