"""Decoders that pool, against transformers."""

import pytest
import torch

from tests.checkpoints import FAMILIES
from tests.core.pooling.models import TEXTS, assert_close, logits, prompts, saved, states, unit, write_modules
from tokenmill import PoolingParams
from tokenmill.config import PoolerConfig

PROMPTS = prompts(1, 128, 17, 2, 64, 33)
RAW = PoolingParams(use_activation=False)
WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
CLASSIFYING = [family for family in FAMILIES if family not in ("gemma4_text", "qwen3_5_moe_text")]  # in transformers


@pytest.mark.parametrize(
    ("family", "kind", "overrides"),
    [
        ("qwen2", "", WINDOWS),
        ("llama", "ForCausalLM", {}),
        ("opt", "", {"word_embed_proj_dim": 64}),
        ("gemma4_text", "", {}),
    ],
)
def test_last_tokens_match_in_chunks_and_from_the_cache(make_llm, tmp_path, family, kind, overrides):
    model = saved(tmp_path, family, kind, **overrides)
    llm = make_llm(tmp_path, max_num_batched_tokens=37, max_model_len=128, runner="pooling" if kind else "auto")
    expected = [states(model, each) for each in PROMPTS]
    for num_cached in (0, 112):
        outputs = llm.embed(PROMPTS)
        assert_close(outputs, [unit(each[-1]) for each in expected])
        assert outputs[1].num_cached_tokens == num_cached
    assert_close(llm.encode(PROMPTS * 2, RAW, pooling_task="token_embed"), expected * 2)


def test_rows_survive_a_cramped_cache(make_llm, tmp_path):
    model = saved(tmp_path, "qwen2", **WINDOWS)
    llm = make_llm(tmp_path, max_num_batched_tokens=24, max_model_len=128, num_gpu_blocks_override=8)
    outputs = llm.encode(PROMPTS * 2, RAW, pooling_task="token_embed")
    assert_close(outputs, [states(model, each) for each in PROMPTS] * 2)


@pytest.mark.parametrize(
    "options",
    [
        {"pooler_config": PoolerConfig(pooling_type="MEAN", normalize=False), "runner": "pooling"},
        {"override_pooler_config": '{"seq_pooling_type": "MEAN", "use_activation": false}', "task": "embedding"},
    ],
)
def test_a_mean_takes_in_every_token(make_llm, tmp_path, options):
    model = saved(tmp_path, "gpt2", "ForCausalLM")
    llm = make_llm(tmp_path, max_num_batched_tokens=37, **options)
    assert_close(llm.embed(PROMPTS * 2), [states(model, each).mean(0) for each in PROMPTS] * 2)


def test_qwen3_embedding_is_known_by_its_modules(make_llm, tmp_path):
    model = saved(tmp_path, "qwen3", "ForCausalLM", tie_word_embeddings=True)
    write_modules(tmp_path, "Pooling", "Normalize", pooling_mode_mean_tokens=False, pooling_mode_lasttoken=True)
    llm = make_llm(tmp_path, hf_overrides={"matryoshka_dimensions": [32]}, pooler_config={"dimensions": 32})
    assert_close(llm.embed(PROMPTS), [unit(states(model, each)[-1, :32]) for each in PROMPTS])
    assert make_llm(tmp_path, runner="generate").generate([[5]])[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("family", "kind"), [*((family, "Sequence") for family in CLASSIFYING), ("phi", "Token"), ("gpt2", "Token")]
)
def test_classes_match(make_llm, tmp_path, family, kind):
    model = saved(tmp_path, family, f"For{kind}Classification", num_labels=3)
    given = [*PROMPTS, [7, 1, 8, 1, 1]]  # a sequence's class is read before the padding at its end
    outputs = make_llm(tmp_path, max_num_batched_tokens=37).encode(given)
    assert_close(outputs, [logits(model, each).softmax(-1) for each in given])


def test_rewards_are_raw_and_can_be_calibrated(make_llm, tmp_path):
    model = saved(tmp_path, "llama", "ForSequenceClassification", num_labels=1)
    llm = make_llm(tmp_path, task="reward", pooler_config={"logit_mean": 0.5, "logit_sigma": 2})
    assert_close(llm.reward(PROMPTS), [(model.score(states(model, each)) - 0.5) / 2 for each in PROMPTS])


@pytest.mark.parametrize("tied", [True, False])
def test_qwen3_reranker_scores_yes_against_no(make_llm, tmp_path, tied):
    model = saved(tmp_path, "qwen3", "ForCausalLM", tokenizer=True, tie_word_embeddings=tied)
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    llm = make_llm(tmp_path, runner="pooling", hf_overrides=overrides, skip_tokenizer_init=False)
    tokenizer = llm.get_tokenizer()
    no_and_yes = tokenizer.convert_tokens_to_ids(["no", "yes"])

    def chance_of_yes(text):
        return torch.softmax(logits(model, tokenizer.encode(text))[-1, no_and_yes], 0)[1]

    assert_close(llm.score("Query", TEXTS), [chance_of_yes(f"Query{text}") for text in TEXTS])
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }} {% endfor %}"
    expected = [chance_of_yes(f"query: Q document: {text}") for text in TEXTS]
    assert_close(llm.score("Q", TEXTS, chat_template=template), expected)


def test_shards_give_the_same(make_ranks, tmp_path):
    model = saved(tmp_path, "qwen3")
    llm = make_ranks(tmp_path, shards=2, max_num_batched_tokens=37)
    assert_close(llm.embed(PROMPTS), [unit(states(model, each)[-1]) for each in PROMPTS])
