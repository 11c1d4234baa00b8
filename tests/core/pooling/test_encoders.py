"""BERT and its descendants, against transformers."""

import pytest
import safetensors.torch
import torch

from tests.core.pooling.models import assert_close, logits, prompts, saved, states, unit
from tokenmill import PoolingParams
from tokenmill.errors import DeviceError

PROMPTS = prompts(1, 128, 17, 2, 64, 33, 16, 100, 5)
RAW = PoolingParams(use_activation=False)


@pytest.mark.parametrize(
    ("family", "kind", "overrides"),
    [
        ("bert", "ForPreTraining", {"hidden_act": "relu", "layer_norm_eps": 1e-3}),
        ("roberta", "ForMaskedLM", {}),
        ("xlm-roberta", "", {"hidden_act": "gelu_new", "type_vocab_size": 2}),
    ],
)
def test_hidden_states_match_in_packed_steps(make_llm, tmp_path, family, kind, overrides):
    model = saved(tmp_path, family, kind, **overrides)
    llm = make_llm(tmp_path, max_num_batched_tokens=150, max_num_seqs=4)
    given = [*PROMPTS, [1, 7, 1, 1, 8, 9]]  # RoBERTa does not count its padding token among the positions
    expected = [states(model, each) for each in given]
    for _ in range(3):  # a step is recorded, and then replayed
        assert_close(llm.encode(given, RAW, pooling_task="token_embed"), expected)
    assert_close(llm.embed(given), [unit(each[0]) for each in expected])
    assert llm.llm_engine.model_config.max_model_len == (130 if family == "bert" else 128)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "float16"}, 2e-3),
        ({"dtype": "bfloat16"}, 1.5e-2),
        ({"dtype": "auto", "quantization": "int8"}, 1.5e-2),
    ],
)
def test_narrower_weights_stay_close(make_llm, embedder, options, tolerance):
    folder, model = embedder
    llm = make_llm(folder, block_size=None, max_num_seqs=None, **options)
    expected = [unit(states(model, each).mean(0)) for each in PROMPTS]
    assert_close(llm.embed(PROMPTS * 8), expected * 8, tolerance)


@pytest.mark.parametrize(
    ("family", "kind", "overrides", "activation"),
    [
        ("bert", "Sequence", {"num_labels": 3}, lambda rows: rows.softmax(-1)),
        ("roberta", "Sequence", {"num_labels": 4, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ("xlm-roberta", "Sequence", {"num_labels": 1, "problem_type": "regression"}, lambda rows: rows),
        ("bert", "Token", {"num_labels": 5}, lambda rows: rows.softmax(-1)),
    ],
)
def test_classes_match(make_llm, tmp_path, family, kind, overrides, activation):
    model = saved(tmp_path, family, f"For{kind}Classification", **overrides)
    llm, expected = make_llm(tmp_path), [logits(model, each) for each in PROMPTS]
    assert_close(llm.encode(PROMPTS, RAW), expected)
    assert_close((llm.classify if kind == "Sequence" else llm.encode)(PROMPTS), list(map(activation, expected)))


def test_one_step_holds_different_tasks_and_token_types(make_llm, embedder):
    folder, model = embedder
    llm, (ids,) = make_llm(folder, hf_overrides={"is_matryoshka": True}), prompts(20)
    types = [0] * 8 + [1] * 12
    plain, typed = states(model, ids), states(model, ids, token_type_ids=types)
    cases = [
        (ids, None, unit(plain.mean(0))),
        ({"prompt_token_ids": ids, "token_type_ids": types}, None, unit(typed.mean(0))),
        (ids, PoolingParams(task="token_embed", dimensions=7), unit(plain[:, :7])),
        (ids, PoolingParams(normalize=False), plain.mean(0)),
        (ids, PoolingParams(dimensions=10), unit(plain.mean(0)[:10])),
    ]
    given, params, expected = zip(*cases, strict=True)
    assert_close(llm.encode(given, params), expected)


def rewrite_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    path.unlink()
    safetensors.torch.save_file(change(tensors), path)


def test_tensorflows_names_for_norms_are_read(make_llm, tmp_path):
    def old(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    model = saved(tmp_path, "bert", "ForMaskedLM")
    buffers = {"bert.embeddings.position_ids": torch.arange(130)[None]}
    rewrite_weights(tmp_path, lambda tensors: {old(name): each for name, each in tensors.items()} | buffers)
    assert_close(make_llm(tmp_path).embed(PROMPTS), [unit(states(model, each)[0]) for each in PROMPTS])


def test_a_result_that_is_not_finite_is_an_error_and_harms_no_other(make_llm, tmp_path):
    def spoil(tensors):
        tensors["embeddings.word_embeddings.weight"][2] = torch.nan
        return tensors

    model = saved(tmp_path, "bert")
    rewrite_weights(tmp_path, spoil)
    llm = make_llm(tmp_path)
    with pytest.raises(DeviceError, match="NaN"):
        llm.embed([[5, 6], [2] * 100])
    assert_close(llm.embed(PROMPTS), [unit(states(model, each)[0]) for each in PROMPTS])


def test_shards_give_the_same(make_ranks, tmp_path):
    model = saved(tmp_path, "bert", "ForSequenceClassification", num_attention_heads=6)
    expected = [logits(model, each).softmax(-1) for each in PROMPTS]
    assert_close(make_ranks(tmp_path, shards=2).classify(PROMPTS), expected)
