"""The check that a T4 makes on its first start."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tokenmill.config.engine import resolve
from tokenmill.config.model import ExpertsConfig, RecurrentConfig
from tokenmill.config.options import EngineArgs
from tokenmill.kernels.operands import CacheKind

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"


@pytest.mark.gpu
def test_it_passes_right_kernels_and_names_a_wrong_one(kernels, monkeypatch):
    if getattr(getattr(kernels, "card", None), "capability", None) != 75:
        pytest.skip("only a T4 makes the check")
    from tokenmill.kernels.triton import matmul
    from tokenmill.kernels.triton.trial import first_wrong_operation

    model = resolve(EngineArgs(str(MODELS / "llama3-8b-int4"), skip_tokenizer_init=True)).model
    model = replace(model, quantise_to="int8", experts=ExpertsConfig(8, 2, 64, (0,)), windows=(128,))
    model = replace(model, recurrent=RecurrentConfig((0,), 1, 1, 128, 128, 4))
    assert first_wrong_operation(kernels, model, CacheKind(64, torch.float8_e4m3fn)) is None
    monkeypatch.setattr(matmul, "multiply", lambda *arguments: arguments[-1].zero_())
    assert first_wrong_operation(kernels, model, CacheKind(64, kernels.dtype)) == "int4 weights"
