import os

import pytest

from tests.api.scripted import engine, model

__all__ = ["engine", "model"]


@pytest.fixture
def bare_environment(monkeypatch):
    """With none of our variables, and restored whatever the test sets."""
    prefixes = ("TOKENMILL_", "VLLM_")
    monkeypatch.setattr(
        os, "environ", {name: text for name, text in os.environ.items() if not name.startswith(prefixes)}
    )
    return os.environ
