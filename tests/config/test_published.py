"""The config.json of published models, less the entries for training, against what transformers builds from it."""

import copy
import json

import pytest
import torch
import transformers

from tests.config.test_model_json import read, transformers_config
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.core.footprint import read_bytes, weight_bytes
from tokenmill.core.speculation import MAX_FIRST_DRAFT, _step_costs
from tokenmill.layers.rotary import Rotary


def sizes(model_type, hidden, inner, layers, heads=None, kv_heads=None, vocab=None, positions=None):
    keys = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    keys += ("num_key_value_heads", "vocab_size", "max_position_embeddings")
    values = (model_type, hidden, inner, layers, heads, kv_heads, vocab, positions)
    return {key: value for key, value in zip(keys, values, strict=True) if value}


def multimodal(text):
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    return {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}


MISTRAL = sizes("mistral", 4096, 14336, 32, 32, 8, 32768, 32768) | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
PHI = {"original_max_position_embeddings": 4096, "attention_bias": False}
# The published factors are 48 numbers each, of about this range.
FACTORS = {"short_factor": [1 + pair / 26 for pair in range(48)], "long_factor": [1.09**pair for pair in range(48)]}
PUBLISHED = {
    "Mistral-7B-v0.3": MISTRAL | {"sliding_window": None},
    "Mixtral-8x7B": MISTRAL | {"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8},
    "Qwen3-30B-A3B": sizes("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, 40960)
    | {"head_dim": 128, "num_experts": 128, "norm_topk_prob": True, "mlp_only_layers": [], "rope_theta": 1000000},
    "Phi-3-mini-4k": sizes("phi3", 3072, 8192, 32, 32, 32, 32064, 4096) | PHI | {"sliding_window": 2047},
    "Phi-3-mini-128k": sizes("phi3", 3072, 8192, 32, 32, 32, 32064, 131072)
    | PHI
    | {"sliding_window": 262144, "rope_scaling": FACTORS | {"type": "su"}},
    "Phi-4-mini": sizes("phi3", 3072, 8192, 32, 24, 8, 200064, 131072)
    | PHI
    | {"sliding_window": 262144, "rope_scaling": FACTORS | {"type": "longrope"}, "partial_rotary_factor": 0.75}
    | {"tie_word_embeddings": True, "full_attn_mod": 1, "lm_head_bias": False, "mlp_bias": False},
    "phi-4": sizes("phi3", 5120, 17920, 40, 40, 10, 100352, 16384)
    | {"original_max_position_embeddings": 16384, "rope_scaling": None, "rope_theta": 250000.0},
    "gemma-3-1b": sizes("gemma3_text", 1152, 6912, 26, 4, 1, 262144, 32768)
    | {"rope_local_base_freq": 10000, "rope_scaling": None, "rope_theta": 1000000}
    | {"sliding_window": 512, "sliding_window_pattern": 6, "attn_logit_softcapping": None},
    "gemma-3-4b": multimodal(sizes("gemma3_text", 2560, 10240, 34)),
    "gemma-3-27b": multimodal(
        sizes("gemma3_text", 5376, 21504, 62, 32, 16) | {"head_dim": 128, "query_pre_attn_scalar": 168}
    ),
    "gpt-oss-20b": sizes("gpt_oss", 2880, 2880, 24, 64, 8, 201088, 131072)
    | {"num_local_experts": 32, "experts_per_token": 4, "swiglu_limit": 7.0, "rope_theta": 150000}
    | {
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        }
    },
}


def resolved(folder, values):
    (folder / "config.json").write_text(json.dumps(values))
    return resolve(EngineArgs(str(folder), skip_tokenizer_init=True))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_means_what_it_does_in_transformers(name):
    if name.startswith("gemma-3"):
        pytest.importorskip("transformers", minversion="5")  # 4.51 has no layer_types
    ours, filled_in = read(PUBLISHED[name]), transformers_config(PUBLISHED[name])
    assert ours == read(json.loads(filled_in.to_json_string(use_diff=False)))
    config = filled_in.get_text_config()
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    assert weight_bytes(ours, torch.bfloat16) == pytest.approx(2 * theirs.num_parameters(), rel=2e-3)
    assert ours.context_length == config.max_position_embeddings
    assert (ours.score_scale or ours.head_size**-0.5) == theirs.model.layers[0].self_attn.scaling

    window = config.sliding_window if (config.sliding_window or 0) < ours.context_length else None
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * ours.num_layers
    assert ours.windows == tuple(window if each == "sliding_attention" else None for each in types)

    rotary, turn = Rotary(ours.rotary, 50, 0, torch.device("cpu")), type(theirs.model.rotary_emb)(config)
    for table, layer_type in ((rotary.table, "full_attention"), (rotary.window_table, "sliding_attention")):
        halves = turn(torch.zeros(1), torch.arange(50)[None], *[layer_type] * ("gemma" in name))
        torch.testing.assert_close(table[:50], torch.cat([each[0, :, : ours.rotary.size // 2] for each in halves], 1))


def test_an_override_of_one_of_gemmas_rotations_leaves_the_rest():
    both = {"full_attention": {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 50.0}}
    rotary = read(
        {"model_type": "gemma3_text", "rope_parameters": both}, {"rope_scaling": {"type": "linear", "factor": 2}}
    ).rotary
    assert (rotary.theta, rotary.factor, rotary.of_window_layers.theta, rotary.of_window_layers.factor) == (
        500,
        2,
        50,
        1,
    )


def test_overrides_reach_into_text_config():
    overrides = {"text_config": {"num_hidden_layers": 6, "rope_theta": 500.0}}
    model = read(PUBLISHED["gemma-3-27b"], overrides)
    assert (model.num_layers, model.rotary.theta, model.hidden_size, model.rotary.factor) == (6, 500, 5376, 8)


def test_mxfp4_counts_for_the_experts_alone(tmp_path):
    model = resolved(tmp_path, PUBLISHED["gpt-oss-20b"] | {"quantization_config": {"quant_method": "mxfp4"}}).model
    experts, others = 24 * 32 * 3 * 2880**2, 2880 * (2 * 201088 + 24 * 144 * 64)
    assert weight_bytes(model, torch.bfloat16) == experts * 4.5 / 8 + others * 2
    assert model.checkpoint_dtype == "bfloat16"


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_draft_is_dearer_where_it_brings_experts_of_its_own(tmp_path, on_gpu):
    dense, sparse = (resolved(tmp_path, PUBLISHED[name]) for name in ("Mistral-7B-v0.3", "Mixtral-8x7B"))
    assert read_bytes(sparse.model, torch.bfloat16) == pytest.approx(2 * 12.9e9, rel=0.02)  # its active parameters
    dense, sparse = (_step_costs(config, on_gpu, torch.bfloat16) for config in (dense, sparse))
    assert dense.of_one_more(1) + 0.3 < sparse.of_one_more(1) < MAX_FIRST_DRAFT - sparse.verifying + 0.1
