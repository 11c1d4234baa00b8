import argparse
import dataclasses
import pickle
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.config.folders import refused
from tokenmill.config.flags import add_engine_flags, engine_args_from
from tokenmill.config.options import EngineArgs
from tokenmill.config.vllm_options import VLLM_OPTIONS
from tools.reference_pages import pages


def test_every_engine_argument_of_vllm_has_exactly_one_answer():
    lines = Path(__file__).with_name("vllm_engine_arguments.txt").read_text().splitlines()
    names = {name for line in lines if not line.startswith("#") for name in line.split()}
    assert names - EngineArgs.options().keys() - VLLM_OPTIONS.keys() == set()
    assert EngineArgs.options().keys() & VLLM_OPTIONS.keys() == set()


def test_the_reference_pages_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


def test_none_and_neutral_values_give_the_defaults_in_silence(log_lines):
    everything = dict.fromkeys([*EngineArgs.options(), *VLLM_OPTIONS]) | {"model": "m"}
    assert EngineArgs.from_keywords(**everything) == EngineArgs("m")
    neutral = {"tensor_parallel_size": 1, "enable_lora": False, "max_lora_rank": 16, "kv_cache_dtype": "auto"}
    neutral |= {"runner": "auto", "convert": "none", "disable_log_stats": True, "cpu_offload_gb": 0.0}
    assert EngineArgs("m", **neutral, disable_custom_all_reduce=False, limit_mm_per_prompt={}) == EngineArgs("m")
    assert log_lines == []


@pytest.mark.parametrize(
    ("name", "given", "stored"),
    [
        ("dtype", "half", "float16"),
        ("dtype", "float", "float32"),
        ("dtype", torch.bfloat16, "bfloat16"),
        ("device", torch.device("cuda", 1), "cuda:1"),
        ("max_model_len", "auto", None),
        ("max_model_len", -1, None),
        ("max_model_len", "32k", 32000),
        ("max_model_len", "32K", 32768),
        ("max_model_len", "4.1k", 4100),
        ("kv_cache_memory_bytes", "8G", 8 * 2**30),
        ("kv_cache_memory_bytes", 2e9, 2_000_000_000),
        ("max_num_seqs", np.int64(4), 4),
        ("gpu_memory_utilization", 1, 1.0),
        ("tokenizer", Path("some/folder"), "some/folder"),
        ("enable_prefix_caching", False, False),
        ("seed", 0, 0),
    ],
)
def test_values_are_normalised(name, given, stored):
    value = getattr(EngineArgs("m", **{name: given}), name)
    assert (value, type(value)) == (stored, type(stored))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int8"),
        ("device", "tpu"),
        ("max_model_len", 0),
        ("max_model_len", 1.5),
        ("max_model_len", "long"),
        ("max_num_seqs", True),
        ("max_num_seqs", 10**30),
        ("gpu_memory_utilization", 90),
        ("gpu_memory_utilization", float("nan")),
        ("enforce_eager", "false"),
        ("load_format", "gguf"),
        ("tokenizer_mode", "mistral"),
        ("hf_overrides", "{}"),
        ("seed", 2**64),
        ("revision", ""),
        ("tensor_parallel_size", 0),
        ("nnodes", 2),
        ("device_ids", [0, -1]),
        ("distributed_executor_backend", "threads"),
        ("max_loras", 0),
        ("lora_target_modules", ["q_proj"]),
        ("qlora_adapter_name_or_path", "a/b"),
        ("quantization_param_path", "scales.json"),
        ("enable_prompt_embeds", True),
        ("logprobs_mode", "processed"),
        ("speculative_config", "ngram"),
    ],
)
def test_a_bad_or_unsupported_value_is_refused_by_name(name, value):
    with refused(f"^{name}"):
        EngineArgs("m", **{name: value})


def test_a_misspelt_name_gets_the_nearest():
    with refused("did you mean 'max_model_len'"):
        EngineArgs("m", max_model_length=8)
    with refused("did you mean 'tensor_parallel_size'"):
        EngineArgs("m", tensor_paralel_size=1)
    with refused("No model"):
        EngineArgs()


def test_ignored_and_rounded_values_get_a_line_each(log_lines):
    assert EngineArgs("m", swap_space=4, block_size=24, compilation_config={"level": 3}).block_size == 32
    assert sorted(line.split()[0] for line in log_lines) == ["block_size=24", "compilation_config", "swap_space"]


def test_assignment_is_checked_like_construction():
    args = EngineArgs("m")
    args.dtype = "half"
    assert args.dtype == "float16"
    with refused("tensor_parallel_size"):
        args.tensor_parallel_size = 0


def test_arguments_survive_copying_and_hide_the_token():
    args = EngineArgs("m", max_model_len="8k", hf_token="hf_secret", hf_overrides={"a": 1})
    assert EngineArgs(**dataclasses.asdict(args)) == pickle.loads(pickle.dumps(args)) == args
    assert dataclasses.replace(args, seed=3).max_model_len == 8000
    assert "hf_secret" not in repr(args)
    with refused("^(?!.*hf_secret)hf_token"):
        EngineArgs("m", hf_token=["hf_secret"])


def parse(line):
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt", nargs="?")
    add_engine_flags(parser)
    return engine_args_from(parser.parse_args(["--model", "m", *shlex.split(line)]))


@pytest.mark.parametrize(
    ("line", "keywords"),
    [
        ("", {}),
        ("--max-model-len 32k --max_num_seqs=4", {"max_model_len": 32000, "max_num_seqs": 4}),
        ("--max-model-len -1 --revision None", {}),
        ("--no-enable-prefix-caching --enforce_eager", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("--no_enable_chunked_prefill", {"enable_chunked_prefill": False}),
        ("""--hf-overrides '{"rope_theta": 5.0}' --dtype half""", {"hf_overrides": {"rope_theta": 5}, "dtype": "half"}),
        ("--revision 123 --hf-token", {"revision": "123", "hf_token": True}),
        ("-tp 1 -O3 --disable-log-stats hello --swap-space 4 --cudagraph-capture-sizes 1 2 4", {}),
    ],
)
def test_flags_give_the_same_arguments_as_keywords(line, keywords):
    assert parse(line) == EngineArgs("m", **keywords)


def test_bad_flags_are_refused_by_name(capsys):
    with refused("decode_context_parallel_size=2"):
        parse("-dcp 2")
    with pytest.raises(SystemExit):
        parse("--hf-overrides {oops")
    assert "--hf-overrides: must be a dict" in capsys.readouterr().err


def test_help_lists_our_flags_only():
    text = EngineArgs.add_cli_args(argparse.ArgumentParser()).format_help()
    assert "--max-model-len" in text
    assert "--max_model_len" not in text
    assert "swap" not in text
