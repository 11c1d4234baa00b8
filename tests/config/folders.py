"""Small model folders, and the check that every error message must pass."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from tokenmill.errors import TokenmillError

TINY_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "eos_token_id": 2,
}


def write_model(folder: Path, files: dict[str, Any] | None = None, **config: Any) -> Path:
    """A tiny Llama without weights. `files` adds JSON files or, with None, leaves one out."""
    folder.mkdir(exist_ok=True)
    for name, content in ({"config.json": TINY_LLAMA | config, "tokenizer.json": {}} | (files or {})).items():
        if content is not None:
            (folder / name).write_text(json.dumps(content))
    return folder


@contextmanager
def refused(match: str, error_type: type[Exception] = ValueError) -> Iterator[None]:
    """Expects an error of ours in one line: the cause, then the remedy."""
    with pytest.raises(error_type, match=match) as caught:
        yield
    assert isinstance(caught.value, TokenmillError)
    assert len(str(caught.value).splitlines()) == 1
