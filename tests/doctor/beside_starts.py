"""The slower comparisons of the doctor's figures with a start's: `make test-doctor`."""

import re

import pytest

from tests.doctor.test_capacity import BARE, MIB, configured, limits_at_start
from tokenmill.cli.main import main
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.core import sizing
from tokenmill.core.forecast import forecast
from tokenmill.kernels.cpu import CpuKernels, library


@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_the_limits_are_those_of_a_start_with_ranks(tmp_path, size):
    options = {"device": "cpu", size: 2, "kv_cache_memory_bytes": MIB}
    config = resolve(EngineArgs(configured("qwen3_5_text", tmp_path), **BARE | options))
    assert forecast(config).limits == limits_at_start(config)


@pytest.mark.skipif(not library.runnable_variants(), reason="counts what the C kernels pack")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma4_text"])
def test_where_memory_is_short_the_cache_is_nearly_that_of_a_start(tmp_path, monkeypatch, family):
    packed, pack = [], CpuKernels.pack_stack
    monkeypatch.setattr(CpuKernels, "pack_stack", lambda *a, **k: packed.append(pack(*a, **k)) or packed[-1])
    monkeypatch.setattr(sizing, "free_bytes", lambda _: 64 * MIB - sum(each.data.nbytes for each in packed))
    unpadded = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size", "vocab_size_per_layer_input"], 384)
    folder = configured(family, tmp_path, max_position_embeddings=2**17, **unpadded)
    config = resolve(EngineArgs(folder, device="cpu", max_num_seqs=4, max_num_batched_tokens=64, **BARE))
    expected, found = forecast(config), limits_at_start(config)
    assert expected.weight_bytes == pytest.approx(sum(each.data.nbytes for each in packed), rel=0.05)
    assert expected.limits.max_model_len == pytest.approx(found.max_model_len, rel=0.04)
    assert found.max_model_len < 2**17


def test_a_launch_line_gets_the_figures_that_its_start_logs(tmp_path, capsys, log_lines):
    folder = configured("gemma3_text", tmp_path)
    flags = "--device cpu --skip-tokenizer-init --load-format dummy --kv-cache-memory-bytes 200000 --port 9"
    main(["doctor", folder, *flags.split()])
    report = capsys.readouterr().out
    limits_at_start(resolve(EngineArgs(folder, device="cpu", kv_cache_memory_bytes=200000, **BARE)))
    log = "\n".join(log_lines)
    tokens, context = re.search(r"The cache holds (\S+) tokens .* the context is (\d+)", log).groups()
    assert f"A context of {context} and a cache of {tokens} tokens" in report
    assert re.search(r"Running on the CPU, with (.*)\.", log)[1] in report
