import pytest

from tests.api.scripted import ScriptedEngine, engine, model
from tokenmill import LLM

__all__ = ["engine", "model"]


@pytest.fixture
def llm(model: str, engine: ScriptedEngine) -> LLM:
    """An LLM on the scripted engine."""
    return LLM(model)
