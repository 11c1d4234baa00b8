"""Engines on each device that this machine has."""

from dataclasses import replace

import pytest
import torch

from tests.checkpoints import tiny_checkpoint
from tokenmill import LLM


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def make_llm(device):
    """A float32 engine that takes token ids, with a cache small enough for many to share a card."""

    def make(folder, **options):
        defaults = {"dtype": "float32", "skip_tokenizer_init": True, "device": device, "block_size": 16}
        return LLM(str(folder), **defaults | {"max_num_seqs": 16} | options)

    return make


@pytest.fixture
def pose_as(monkeypatch, tmp_path):
    from tokenmill.kernels.triton.card import Card

    def pose(**fields):
        card = replace(Card.of(torch.device("cuda")), **fields)
        monkeypatch.setattr(Card, "of", lambda _, **options: replace(card, **options))
        monkeypatch.setattr("tokenmill.kernels.choice._has_bfloat16", lambda _: card.capability >= 80)

    monkeypatch.setenv("TOKENMILL_CACHE_ROOT", str(tmp_path))
    return pose
