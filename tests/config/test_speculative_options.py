"""speculative_config in all its spellings, and the draft model that it names."""

import pytest

from tests.config.folders import refused, write_model
from tokenmill import link
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.config.speculative_options import SpeculativeArgs, speculative_args
from tokenmill.errors import ModelError

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
VLLM_KEYS = """enforce_eager num_speculative_tokens model method draft_tensor_parallel_size tensor_parallel_size
    quantization moe_backend attention_backend kv_cache_dtype max_model_len revision code_revision
    index_share_for_mtp_iteration disable_padded_drafter_batch disable_eagle_block_drop use_local_argmax_reduction
    use_heterogeneous_vocab prompt_lookup_max prompt_lookup_min parallel_drafting num_speculative_tokens_per_batch_size
    suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
    suffix_decoding_min_token_prob draft_load_config rejection_sample_method synthetic_acceptance_rates
    synthetic_acceptance_length enable_adaptive_verification draft_sample_method dspark_draft_topk
    disable_by_batch_size"""


def settings(**keywords):
    return speculative_args(EngineArgs("m", **keywords))


def test_every_key_of_vllm_has_an_answer():
    assert set(VLLM_KEYS.split()) <= SpeculativeArgs.names()


@pytest.mark.parametrize(
    "keywords",
    [
        {"speculative_config": NGRAM | {"prompt_lookup_max": 4, "draft_tensor_parallel_size": 1}},
        {"speculative_config": '{"model": "ngram", "num-speculative-tokens": 3, "prompt_lookup_min": 4}'},
        {"speculative_model": "[ngram]", "num_speculative_tokens": 3, "ngram_prompt_lookup_max": 4},
        {"speculative_config": {"model": ["ngram"], "num_speculative_tokens": 3, "prompt_lookup_min": 4}},
        {"spec_method": "ngram_gpu", "spec_tokens": 3, "speculative_config": {"prompt_lookup_max": 4}},
    ],
)
def test_every_spelling_means_the_same(keywords, log_lines):
    found = settings(**keywords)
    assert (found.method, found.num_speculative_tokens, found.ngram_sizes, log_lines) == ("ngram", 3, (4, 4), [])


def test_what_asks_for_nothing_gets_at_most_a_notice(log_lines):
    assert settings(speculative_config={}, num_speculative_tokens=0, spec_tokens=0, ngram_prompt_lookup_min=0) is None
    assert log_lines == []
    assert settings(ngram_prompt_lookup_max=4, speculative_max_model_len="8k") is None
    assert settings(speculative_config=NGRAM | {"revision": "a", "attention_backend": "b"}).ngram_sizes == (5, 5)
    noticed = ["ngram_prompt_lookup_max", "speculative_max_model_len", "attention_backend", "revision"]
    assert [line.split()[0] for line in log_lines] == noticed


def test_batch_sizes_lower_the_number_of_drafts():
    config = NGRAM | {"num_speculative_tokens_per_batch_size": [(9, 20, 1), (1, 4, 5), (30, 40, 2)]}
    assert settings(speculative_config=config, speculative_disable_by_batch_size=16).lengths[1:] == (
        (1, 3),
        (9, 1),
        (16, 0),
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_speculative_tokens": None}, "num_speculative_tokens is missing"),
        ({"num_speculative_tokens": 0}, "num_speculative_tokens must be"),
        ({"method": None}, "nothing makes the drafts"),
        ({"method": "draft_model"}, "nothing makes the drafts"),
        ({"method": "eagle3", "model": "a/b"}, "'eagle3' is not supported"),
        ({"method": "medusa"}, "'medusa' is not supported"),
        ({"method": "mtp", "model": "a/other"}, "uses the model's own head, not 'a/other'"),
        ({"method": None, "model": "a/EAGLE-b"}, "'eagle' is not supported"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 2}, "prompt_lookup_min=4 is above"),
        ({"prompt_lookup_maximum": 4}, "did you mean 'prompt_lookup_max'"),
        ({"rejection_sample_method": "synthetic"}, "rejection_sample_method='synthetic' is not supported"),
        ({"num_speculative_tokens_per_batch_size": [(1, 4, 2), (4, 8, 1)]}, "do not overlap"),
        ({"method": None, "model": "a/b", "kv_cache_dtype": "fp8"}, "kv_cache_dtype must be the engine's"),
    ],
)
def test_a_bad_key_is_refused_by_name(keys, message):
    with refused(f"^speculative_config: .*{message}"):
        settings(speculative_config=NGRAM | keys)


def test_half_of_the_older_arguments_is_answered_in_their_names():
    with refused("^num_speculative_tokens is set, but .* set speculative_model"):
        settings(num_speculative_tokens=3)
    with refused("num_speculative_tokens is missing or 0"):
        settings(speculative_model="[ngram]", num_speculative_tokens=0)


def test_an_error_says_that_it_is_about_the_draft_model(tmp_path):
    target, draft = write_model(tmp_path / "target"), write_model(tmp_path / "draft", model_type="medusa")
    with pytest.raises(ModelError, match=r"^The draft model .* 'medusa'"):
        resolve(EngineArgs(target, spec_model=draft, spec_tokens=2))


def test_two_values_for_one_key_are_refused():
    with refused("spec_tokens=2 disagrees with num_speculative_tokens=3"):
        settings(speculative_config=NGRAM, spec_tokens=2)


def test_a_draft_model_has_its_own_arguments_and_crosses_to_the_engines_process(tmp_path, log_lines):
    target, draft = write_model(tmp_path / "target"), write_model(tmp_path / "draft", num_hidden_layers=1)
    options = {"spec_model": draft, "spec_tokens": 2, "speculative_model_quantization": "int8"}
    config = resolve(EngineArgs(target, hf_overrides={"num_hidden_layers": 3}, **options))
    inbox = link.Inbox(link.Command)
    inbox.feed(link.frame(link.Start.of(config)))
    (crossed,) = (start.config() for start in inbox)
    assert (crossed.speculation, crossed.draft, log_lines) == (config.speculation, config.draft, [])
    assert (crossed.model.num_layers, crossed.model.quantise_to) == (3, None)
    assert (crossed.draft.model.num_layers, crossed.draft.model.quantise_to) == (1, "int8")


def test_a_draft_model_must_have_the_targets_vocabulary(tmp_path, log_lines):
    def with_draft(vocabulary, **config):
        write_model(tmp_path / "draft", {"tokenizer.json": {"model": {"vocab": vocabulary}}}, **config)
        resolve(EngineArgs(target, spec_model=tmp_path / "draft", spec_tokens=2))

    target = write_model(tmp_path / "target", {"tokenizer.json": {"model": {"vocab": {"a": 0, "b": 1}}}})
    with_draft({"b": 1, "a": 0})
    assert log_lines == []
    with_draft({"a": 1, "b": 0})
    assert "few drafts will be accepted" in log_lines[0]
    with refused("a vocabulary of 128 tokens, and .* one of 100"):
        with_draft({}, vocab_size=128)
