"""An engine in each of a launcher's processes."""

import pytest
import torch

from tests.config.folders import refused
from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import seat_of
from tokenmill.core import seating

LAUNCHED = {"distributed_executor_backend": "external_launcher"}


@pytest.mark.parametrize(
    ("options", "num_cards", "card"),
    [(LAUNCHED, 8, 3), (LAUNCHED, 1, 0), (LAUNCHED | {"device": "cuda:5"}, 8, 5), ({}, 8, None)],
)
def test_local_rank_names_the_card(monkeypatch, options, num_cards, card):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_cards)
    monkeypatch.setattr(seating, "choose_device", lambda wanted, seat: seat.card)
    args = EngineArgs("m", **options)
    assert seating.take_seat(args, seat_of(args, 0)) == card


def test_it_generates_alone_whatever_the_size_of_the_world(make_llm, tiny_llama, monkeypatch):
    for name, value in {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    engines = [make_llm(tiny_llama, **options) for options in ({}, LAUNCHED | {"enable_extensible_kv_cache": False})]
    plain, launched = (each.generate({"prompt_token_ids": [5, 6]}, use_tqdm=False)[0].outputs for each in engines)
    assert plain == launched and not torch.distributed.is_initialized()
    monkeypatch.setenv("LOCAL_RANK", "first")
    with refused("LOCAL_RANK must be a number"):
        make_llm(tiny_llama, **LAUNCHED)


@pytest.mark.parametrize("name", ["tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"])
def test_several_ranks_are_refused_by_name(make_llm, tiny_llama, name):
    with refused(f"^{name}=2 is not supported with distributed_executor_backend='external_launcher'"):
        make_llm(tiny_llama, **LAUNCHED, **{name: 2})
