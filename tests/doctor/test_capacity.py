"""What the doctor foretells, beside what a start then finds."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.checkpoints import FAMILIES, TOKENS
from tests.config.folders import refused, write_model
from tests.core.conftest import device
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.core import sizing
from tokenmill.core.engine import Engine
from tokenmill.core.forecast import forecast
from tokenmill.doctor import capacity, kernels
from tokenmill.kernels import choice
from tokenmill.kernels.cpu import library
from tokenmill.kernels.reference import ReferenceKernels

__all__ = ["device"]

MIB = 2**20
BARE = {"skip_tokenizer_init": True, "load_format": "dummy", "use_tqdm_on_load": False}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
# Llama-3-8B
LARGE = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072, "dtype": "bfloat16"}


def configured(family, folder, **overrides):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    entries = {"model_type": family} | TOKENS | FAMILIES[family] | overrides
    (folder / "config.json").write_text(json.dumps(entries))
    return str(folder)


def limits_at_start(config):
    engine = Engine(config, None)
    limits = engine.scheduler.limits
    engine.close()
    return replace(limits, num_adapter_slots=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3_5_text", MTP),
        ("llama", {"kv_cache_dtype": "fp8", "quantization": "int8", "enable_lora": True}),
        ("gemma3_text", {"speculative_config": "itself"}),
        ("qwen3", {"runner": "pooling", "max_num_seqs": 2}),
    ],
)
def test_the_limits_are_those_of_a_start(tmp_path, device, family, options):
    folder = configured(family, tmp_path, **{"n_positions" if family == "gpt2" else "max_position_embeddings": 4096})
    if options.get("speculative_config") == "itself":
        options = {"speculative_config": {"model": folder, "num_speculative_tokens": 2}}
    config = resolve(EngineArgs(folder, device=device, kv_cache_memory_bytes=MIB, **BARE | options))
    expected = forecast(config)
    assert expected.limits == limits_at_start(config)
    assert expected.limits.num_blocks < expected.wanted.num_blocks


@pytest.mark.gpu
def test_on_a_card_the_cache_is_nearly_that_of_a_start(tmp_path):
    folder = str(write_model(tmp_path, **LARGE | {"num_hidden_layers": 4}))
    share = 16 * 2**30 / torch.cuda.get_device_properties(0).total_memory
    args = EngineArgs(folder, device="cuda", gpu_memory_utilization=min(share, 0.9), max_num_seqs=64, **BARE)
    assert "Triton" in kernels.check(args, True)[0].text
    expected = forecast(resolve(args)).limits
    assert expected.num_blocks == pytest.approx(limits_at_start(resolve(args)).num_blocks, rel=0.05)


def test_each_remedy_for_too_little_memory_gives_the_context_that_it_promises(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "free_bytes", lambda _: 12 * 2**30)
    options = {"device": "cpu", "max_num_seqs": 8} | BARE
    fault, *remedies = capacity.check(EngineArgs(folder := str(write_model(tmp_path, **LARGE)), **options))
    assert fault.level == "problem" and "take about 15.0 GiB" in fault.text
    (promised,) = (re.fullmatch(r"With --quantization int8, .* context of (.*)\.", each.text)[1] for each in remedies)
    _, expected, cut, *remedies = capacity.check(EngineArgs(folder, quantization="int8", **options))
    assert expected.text.startswith(f"A context of {promised} ") and cut.level == "warning"
    assert [each.text.partition(",")[0] for each in remedies] == [
        "With --kv-cache-dtype fp8",
        "With --quantization int4",
    ]
    fault, remedy, *_ = capacity.check(EngineArgs(folder, quantization="int8", max_model_len=131072, **options))
    assert "max_model_len=131072 does not fit" in fault.text
    assert remedy.text == f"Without --max-model-len, it fits with a context of {promised}."


def test_cards_are_suggested_where_there_are_more_and_the_fullest_one_decides(tmp_path, monkeypatch):
    free = [12 * 2**30, 11 * 2**30, 12 * 2**30]
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: len(free),
        "current_device": lambda: 0,
        "empty_cache": lambda: None,
        "get_device_capability": lambda _: (8, 9),
        "get_device_properties": lambda _: SimpleNamespace(total_memory=12 * 2**30),
        "mem_get_info": lambda card: (free[card.index], 12 * 2**30),
    }
    for name, answer in cuda.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    monkeypatch.setattr(choice, "_gpu_kernels", lambda card, dtype, *_: ReferenceKernels(card, dtype))
    folder, options = str(write_model(tmp_path, **LARGE)), {"max_model_len": 4096, "max_num_seqs": 8} | BARE
    remedies = [each.text for each in capacity.check(EngineArgs(folder, **options))[1:]]
    assert "With --tensor-parallel-size 2, it fits with a context of 4,096." in remedies
    memory, _ = capacity.check(EngineArgs(folder, tensor_parallel_size=2, **options | {"max_num_seqs": 64}))
    assert memory.text.endswith("7.5 GiB with dtype bfloat16, of the 11.0 GiB that cuda:1 has for it")
    with refused("The 4 ranks need the card cuda:3"):
        capacity.check(EngineArgs(folder, tensor_parallel_size=4, **options))


def test_a_quantised_checkpoint_counts_at_its_stored_size(tmp_path):
    write_model(tmp_path, quantization_config={"quant_method": "awq", "modules_to_not_convert": ["self_attn"]})
    (tmp_path / "model.safetensors").write_bytes(bytes(3 * MIB))
    memory, _ = capacity.check(EngineArgs(str(tmp_path), device="cpu", skip_tokenizer_init=True))
    assert "about 3.0 MiB" in memory.text


def test_c_kernels_that_were_not_built(monkeypatch):
    monkeypatch.setattr(library, "runnable_variants", list)
    (found,) = kernels.check(EngineArgs("none", device="cpu"), False)
    assert found.level == "problem" and "install a C compiler" in found.text
