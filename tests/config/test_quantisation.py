"""Detecting a checkpoint's quantisation, and refusing what cannot be read."""

import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.config.folders import TINY_LLAMA, refused, write_model
from tokenmill.config.engine import resolve
from tokenmill.config.files import ModelFiles
from tokenmill.config.model import ModelConfig
from tokenmill.config.model_json import config_entries, model_config
from tokenmill.config.options import EngineArgs
from tokenmill.config.quantisation import describe_quantisation, with_quantisation
from tokenmill.errors import ModelError

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 8, "group_size": -1}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def compressed(stored_as="pack-quantized", targets=None, **weights):
    group = {"targets": targets or ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"group_0": group}}


def model_of(quantization_config, wanted=None):
    config = config_entries(TINY_LLAMA | {"quantization_config": quantization_config}, None, "m")
    return with_quantisation(model_config(config), config, ModelFiles("m", None, frozenset(), None), wanted)


@pytest.mark.parametrize(
    ("stored", "wanted", "description"),
    [
        (None, None, None),
        (None, "int4", "quantised to int4 on load"),
        (AWQ, "awq_marlin", "AWQ int4 in groups of 128"),
        (GPTQ, "GPTQ", "GPTQ int8"),
        (FP8, "fp8", "fp8 in blocks of 128"),
        (NVFP4, "modelopt_fp4", "ModelOpt NVFP4 in groups of 16"),
        (NF4, "bitsandbytes", "dequantised from bitsandbytes NF4"),
        (compressed(), "compressed-tensors", "compressed-tensors int4 in groups of 128"),
        ({"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {}}, None, None),
    ],
)
def test_formats_are_described_and_can_be_sent(stored, wanted, description):
    model = model_of(stored, wanted)
    assert describe_quantisation(model) == description
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(model), type=ModelConfig) == model


@pytest.mark.parametrize(
    ("files", "config", "description"),
    [
        ({"quantize_config.json": {"bits": 4, "group_size": 32}}, {}, "GPTQ int4 in groups of 32"),
        ({"quantize_config.json": {"per_channel": False, "per_model_config": {"weight_type": "QInt8"}}}, {}, None),
        ({"quant_config.json": {"w_bit": 4, "q_group_size": 64}}, {}, "AWQ int4 in groups of 64"),
        ({"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}, {}, "ModelOpt fp8"),
        ({}, {"compression_config": compressed(group_size=None, strategy="channel")}, "compressed-tensors int4"),
    ],
)
def test_settings_are_found_in_their_other_places(tmp_path, files, config, description):
    assert describe_quantisation(resolve(EngineArgs(write_model(tmp_path, files, **config))).model) == description


def test_gptq_settings_that_config_json_lacks_come_from_their_own_file(tmp_path):
    files = {"quantize_config.json": {"bits": 4, "checkpoint_format": "gptq_v2"}}
    (scheme,) = resolve(EngineArgs(write_model(tmp_path, files, quantization_config=GPTQ))).model.quantisation.schemes
    assert (scheme.layout, scheme.code) == ("gptq_v2", "int8")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"quant_method": "quark"}, "quark"),
        ({"bits": 4}, "quant_method=None"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"version": "marlin"}, "marlin"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 3}, "bits=3"),
        (AWQ | {"group_size": 24}, "group_size=24"),
        (GPTQ | {"bits": 2}, "bits=2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 3}}}, "bits=3"),
        (GPTQ | {"dynamic": {"(": {}}}, "regular expression"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_block_size": [8, 8]}, "weight_block_size"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (NF4 | {"bnb_4bit_quant_type": "fp4"}, "fp4"),
        ({"load_in_8bit": True}, "load_in_8bit"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("mxfp4-pack-quantized", type="float"), "mxfp4"),
        (compressed(num_bits=3), "num_bits=3"),
        (compressed(targets=["Embedding"]), "Embedding"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_variants_that_cannot_be_read_are_refused_by_name(stored, message):
    with refused(message, ModelError):
        model_of(stored)


@pytest.mark.parametrize(
    ("stored", "wanted", "message"),
    [
        (AWQ, "gptq_marlin", "quantised with awq"),
        (AWQ, "int8", "quantised with awq"),
        (None, "awq", "not quantised"),
        (None, "bitsandbytes", "not quantised.*int4"),
        (None, "gguf", "'gguf' is not supported"),
    ],
)
def test_the_argument_must_fit_the_checkpoint(stored, wanted, message):
    with refused(message):
        model_of(stored, wanted)


KEYS = """bits group_size dynamic config_groups weights targets ignore format type strategy block_structure quantization
    weight_block_size modules_in_block_to_quantize modules_to_not_convert sparsity_config input_activations"""
KEY = st.sampled_from(KEYS.split())
SCALARS = st.none() | st.booleans() | st.integers(-1, 16) | st.sampled_from(["", "re:(", "block", "float", "\n"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEY, inner), max_leaves=4)


@settings(max_examples=150, deadline=None)
@given(
    stored=st.sampled_from([AWQ, GPTQ, FP8, NVFP4, NF4, compressed()]), changes=st.dictionaries(KEY, VALUES, max_size=2)
)
def test_any_settings_are_read_or_refused(stored, changes):
    for changed in (stored | changes, compressed(**changes)):
        with contextlib.suppress(ModelError):
            describe_quantisation(model_of(changed))
