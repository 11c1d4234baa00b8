import copy
import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.checkpoints import MULTIMODAL
from tests.config.folders import TINY_LLAMA, refused
from tokenmill.config.families import FAMILIES
from tokenmill.config.model_json import config_entries, model_config
from tokenmill.errors import ModelError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 2.0, "high_freq_factor": 3.0}


def read(values, overrides=None):
    return model_config(config_entries(values, overrides, "tiny"))


def bare(family):
    return {"model_type": family} | ({"text_config": {"vocab_size": 1000}} if family in MULTIMODAL else {})


def transformers_config(values):
    if values["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers is older than the family")
    return transformers.AutoConfig.for_model(**copy.deepcopy(values))


@pytest.mark.parametrize(
    "values",
    [
        *map(bare, FAMILIES),
        TINY_LLAMA | {"num_key_value_heads": 2, "head_dim": 32, "rope_theta": 5e5, "torch_dtype": "bfloat16"},
        TINY_LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}, "attention_bias": True},
        TINY_LLAMA | {"rope_scaling": LLAMA3, "rope_theta": 5e5},
        TINY_LLAMA | {"rope_scaling": YARN | {"beta_fast": 16.0}, "tie_word_embeddings": True},
        {"model_type": "qwen2", "num_attention_heads": 64, "num_key_value_heads": None},
        {"model_type": "qwen3", "hidden_size": 1024, "use_sliding_window": True, "max_window_layers": 30},
        {"model_type": "phi", "hidden_size": 2560, "partial_rotary_factor": 0.4, "qk_layernorm": True},
        {"model_type": "opt", "word_embed_proj_dim": 512, "do_layer_norm_before": False, "enable_bias": False},
        {"model_type": "gpt2", "n_inner": 100, "num_hidden_layers": 3, "scale_attn_by_inverse_layer_idx": True},
    ],
)
def test_a_config_reads_as_it_does_once_transformers_has_filled_it_in(values):
    ours, theirs = read(values), transformers_config(values)
    assert ours == read(json.loads(theirs.to_json_string(use_diff=False)))
    theirs = theirs.get_text_config()
    assert (ours.vocab_size, ours.hidden_size, ours.num_layers, ours.num_heads, ours.tie_word_embeddings) == (
        theirs.vocab_size,
        theirs.hidden_size,
        theirs.num_hidden_layers,
        theirs.num_attention_heads,
        theirs.tie_word_embeddings,
    )
    assert ours.num_kv_heads == theirs.to_dict().get("num_key_value_heads", ours.num_heads)


@pytest.mark.parametrize(
    "extra", [{}, {"attention_factor": 1.5}, {"mscale": 0.7, "mscale_all_dim": 1.3}, {"mscale": 0.7}, {"factor": 1.0}]
)
def test_yarn_attention_factor_is_that_of_transformers(extra):
    values = TINY_LLAMA | {"max_position_embeddings": int(128 * (YARN | extra)["factor"]), "rope_scaling": YARN | extra}
    _, expected = ROPE_INIT_FUNCTIONS["yarn"](transformers_config(values), "cpu")
    assert read(values).rotary.attention_factor == pytest.approx(expected)


def test_yarn_takes_the_multiplier_of_its_authors():
    scaling = YARN | {"attn_factor": 0.8782488562869419}
    assert read(TINY_LLAMA | {"rope_scaling": scaling}).rotary.attention_factor == pytest.approx(1)


@pytest.mark.parametrize(
    ("scaling", "context_length", "trained_length"),
    [
        (None, 128, 0),
        ({"type": "linear", "factor": 2}, 256, 0),
        ({"type": "dynamic", "factor": 4, "original_max_position_embeddings": 64}, 512, 128),
        (LLAMA3, 128, 32),
        (YARN | {"original_max_position_embeddings": 100}, 400, 100),
        ({"rope_type": "yarn", "factor": 2}, 256, 128),
    ],
)
def test_scaling_sets_the_context(scaling, context_length, trained_length):
    model = read(TINY_LLAMA | {"rope_scaling": scaling})
    assert (model.context_length, model.rotary.trained_length) == (context_length, trained_length)


def test_the_spellings_of_both_versions_have_an_order():
    both = {"rope_theta": 10.0, "rope_parameters": {"rope_type": "default", "rope_theta": 20.0}, "rope_scaling": YARN}
    model = read(TINY_LLAMA | both | {"torch_dtype": "float16", "dtype": "bfloat16"})
    assert (model.rotary.scaling, model.rotary.theta, model.checkpoint_dtype) == ("yarn", 20.0, "bfloat16")


def test_an_override_in_one_spelling_replaces_an_entry_in_the_other():
    newer = TINY_LLAMA | {"rope_parameters": YARN | {"rope_theta": 20.0}, "dtype": "bfloat16"}
    model = read(newer, {"rope_theta": 30.0, "torch_dtype": "float16"})
    assert (model.rotary.scaling, model.rotary.theta, model.checkpoint_dtype) == ("yarn", 30.0, "float16")
    assert (read(newer, {"rope_scaling": None}).rotary.scaling, read(newer, {"rope_scaling": LLAMA3}).rotary.theta) == (
        "default",
        20.0,
    )
    older = TINY_LLAMA | {"rope_scaling": LLAMA3, "rope_theta": 20.0}
    assert read(older, {"rope_parameters": YARN}).rotary == read(newer).rotary


def test_a_function_can_override():
    def halve(config):
        config.num_hidden_layers //= 2
        config.update({"vocab_size": 50})
        return config

    model = read(TINY_LLAMA, halve)
    assert (model.num_layers, model.vocab_size) == (1, 50)
    with refused("must return the config"):
        read(TINY_LLAMA, lambda config: 3)


@pytest.mark.parametrize(
    ("entries", "windows"),
    [
        ({"sliding_window": 8, "max_window_layers": 0}, (None, None)),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, (None, 8)),
        ({"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0}, (None, None)),
        ({"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}, (4096, None)),
    ],
)
def test_qwen_windows(entries, windows):
    assert read({"model_type": "qwen2", "num_hidden_layers": 2} | entries).windows == windows


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*llama, .*qwen2"),
        ({"model_type": None}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, "EagleLlamaForCausalLM"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_attention_heads": 5}, "not a multiple"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head size"),
        ({"head_dim": 514}, "at most 512"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"torch_dtype": "int8"}, "dtype"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope"}}, "short_factor"),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ({"rope_scaling": {"factor": 2.0}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0.5}}, "factor"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 3.0}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ({"model_type": "mixtral", "architectures": None, "num_experts_per_tok": 9}, "more than the 8 experts"),
        ({"model_type": "mixtral", "architectures": None, "num_local_experts": 513}, "num_local_experts"),
        ({"model_type": "qwen3_moe", "architectures": None, "mlp_only_layers": 1}, "mlp_only_layers"),
        ({"model_type": "gpt_oss", "architectures": None, "swiglu_limit": 5.0}, "swiglu_limit"),
        ({"model_type": "phi3", "architectures": None, "rope_scaling": {"type": "su", "long_mscale": 1.2}}, "mscale"),
        (
            {"model_type": "gemma3_text", "architectures": None, "rope_scaling": {"type": "dynamic", "factor": 2}},
            "dynamic",
        ),
        (
            {"model_type": "gemma3", "architectures": None, "text_config": {"use_bidirectional_attention": True}},
            "bidirec",
        ),
        ({"model_type": "gpt2", "architectures": None, "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "qwen3", "architectures": None, "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        (
            {"model_type": "qwen3", "architectures": None, "layer_types": ["sliding_attention"] * 2},
            "sliding_window that is in use",
        ),
        ({"model_type": "qwen3", "architectures": None, "layer_types": ["full_attention"]}, "each of the 2"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(entries, message):
    with refused(message, ModelError):
        read(TINY_LLAMA | entries)


GEMMA4_26B = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
QWEN3_5 = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 6,
    "full_attention_interval": 3,
    "attn_output_gate": True,
    "mlp_only_layers": [],
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_section": [12, 10, 10], "mrope_interleaved": True},
}


@pytest.mark.parametrize("text", [GEMMA4_26B, GEMMA4_26B | {"attention_k_eq_v": False}, QWEN3_5])
def test_published_spellings_read_as_transformers_saves_them_again(text):
    values = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
    assert read(values) == read(json.loads(transformers_config(values).to_json_string()))


def test_what_images_and_states_need_is_read():
    gemma, qwen = read(GEMMA4_26B | {"num_kv_shared_layers": 3}), read(QWEN3_5)
    assert (gemma.heads_of(4), gemma.heads_of(5), gemma.looks_ahead) == ((8, 256), (2, 512), True)
    assert gemma.cache_owners[8:] == (8, 8, 8, 5)
    assert (qwen.recurrent.layers, qwen.recurrent.state_dtype) == ((0, 1, 3, 4), "float32")
    assert (qwen.rotary.size, qwen.rotary.mrope_section, qwen.rotary.mrope_interleaved) == (64, (12, 10, 10), True)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (GEMMA4_26B | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4_26B | {"global_head_dim": 1024}, "at most 512"),
        (GEMMA4_26B | {"num_kv_shared_layers": 7}, "no keys to read"),
        (GEMMA4_26B | {"per_layer_config": {"05": {"head_dim": 512}}}, "the same heads"),
        (GEMMA4_26B | {"per_layer_config": {"05": {"sliding_window": 3}}}, "may set only"),
        (GEMMA4_26B | {"top_k_experts": None}, "top_k_experts"),
        (GEMMA4_26B | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 9}, "less than vocab_size"),
        (QWEN3_5 | {"attn_output_gate": False}, "attn_output_gate"),
        (QWEN3_5 | {"output_gate_type": "sigmoid"}, "output_gate_type"),
        (QWEN3_5 | {"linear_key_head_dim": 256}, "linear_key_head_dim"),
        (QWEN3_5 | {"full_attention_interval": 7}, "no full_attention"),
        (QWEN3_5 | {"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved"),
        (QWEN3_5 | {"rope_parameters": {"rope_type": "proportional"}}, "rope_type"),
        ({"model_type": "qwen3_5", "text_config": {"per_layer_config": {"3": {"head_dim": 64}}}}, "per_layer_config"),
        ({"model_type": "idefics3", "text_config": {"model_type": "mistral"}}, "mistral"),
        ({"model_type": "smolvlm"}, "text_config is missing"),
    ],
)
def test_what_the_newer_families_cannot_run_is_refused_by_name(values, message):
    with refused(message, ModelError):
        read(values)


KEYS = [*TINY_LLAMA, *YARN, *LLAMA3, "rope_scaling", "rope_parameters", "rope_theta", "layer_types", "head_dim"]
KEYS += ["partial_rotary_factor", "use_sliding_window", "sliding_window", "dtype", "mscale", "quantization_config"]
KEYS += ["text_config", "full_attention", "sliding_attention", "num_experts", "mlp_only_layers", "short_factor"]
KEYS += ["per_layer_config", "mrope_section", "num_kv_shared_layers", "enable_moe_block", "global_head_dim"]
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["yarn", "llama3", "dynamic", "su", "\n"])
)
ENTRIES = st.dictionaries(
    st.sampled_from(KEYS),
    SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.sampled_from(KEYS), SCALARS),
    max_size=3,
)


@settings(max_examples=300, deadline=None)
@given(family=st.sampled_from(list(FAMILIES)), entries=ENTRIES)
def test_any_config_is_consistent_or_refused_in_one_line(family, entries):
    try:
        model = read(bare(family) | entries)
    except ModelError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert len(model.windows) == model.num_layers
        assert model.context_length > 0
        assert model.rotary is None or model.rotary.size <= (model.full_heads or (0, model.head_size))[1]
