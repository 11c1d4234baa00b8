"""Pooling as a caller meets it: the order of results, truncation, refusals, and engines in other processes."""

import asyncio
import shutil

import pytest

from tests.core.pooling.models import TEXTS, assert_close, prompts, saved, states, unit, write_json, write_modules
from tokenmill import LLM, AsyncEngineArgs, AsyncLLMEngine, EmbeddingRequestOutput, EngineArgs, PoolingParams
from tokenmill.api.pooling.scoring import Scoring
from tokenmill.config.engine import resolve
from tokenmill.errors import TokenmillError, ValidationError

ON_CPU = {"device": "cpu", "max_num_seqs": 16}


@pytest.fixture(scope="module")
def llm(embedder):
    return LLM(embedder[0], **ON_CPU)


def expected_of(model, outputs):
    return [unit(states(model, output.prompt_token_ids).mean(0)) for output in outputs]


def test_many_batches_come_back_in_order_and_a_late_fault_leaves_no_trace(llm, embedder):
    with pytest.raises(ValidationError, match=r"has 131 tokens.*truncate_prompt_tokens.*index 500"):
        llm.embed(["a"] * 500 + ["a" * 90 + " b" * 39])
    given = [TEXTS[0], {"prompt": TEXTS[4]}, [5, 6, 7], {"prompt_token_ids": [9]}, ""]
    outputs = llm.embed(given * 100)
    assert [output.prompt_token_ids for output in outputs[2:5]] == [[5, 6, 7], [9], [0, 2]]
    assert_close(outputs, expected_of(embedder[1], outputs[:5]) * 100)
    assert len({output.request_id for output in outputs}) == 500
    assert llm.embed([]) == []


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_the_special_tokens_as_transformers_does(llm, side):
    tokenizer = llm.get_tokenizer()
    tokenizer.truncation_side = side
    outputs = llm.embed(TEXTS, tokenization_kwargs={"truncate_prompt_tokens": 9, "truncation_side": side})
    assert [each.prompt_token_ids for each in outputs] == tokenizer(TEXTS, truncation=True, max_length=9).input_ids


def test_an_embedding_models_scores_are_cosines(llm, embedder):
    vectors = expected_of(embedder[1], llm.embed(TEXTS))
    raw = PoolingParams(use_activation=False)
    assert_close(llm.score(TEXTS[0], TEXTS, pooling_params=raw), [vectors[0] @ each for each in vectors])
    assert_close(llm.score(TEXTS[:2], TEXTS[3:]), [vectors[0] @ vectors[3], vectors[1] @ vectors[4]])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.generate("a"), "pooling model, which generates no text"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "pooling model, which generates no text"),
        (lambda llm: llm.classify("a"), "offers embed and token_embed, but not classify"),
        (lambda llm: llm.encode("a", pooling_task="plugin"), "pooling_task must be one of"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(task="classify")), "in a call for 'embed'"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions=8)), "needs a Matryoshka model"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(softmax=True)), "does not apply to embeddings"),
        (lambda llm: llm.encode("a", PoolingParams(normalize=True, use_activation=False)), "disagree"),
        (lambda llm: llm.encode("a", PoolingParams(prompt_name="query")), "it has none"),
        (lambda llm: llm.encode("a", PoolingParams(dimension=8)), "Did you mean 'dimensions'"),
        (lambda llm: llm.encode(["a", "b"], [PoolingParams()]), "1 entries for 2 prompts"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=2), "from 3 to 130"),
        (lambda llm: llm.embed("a", lora_request=object()), "takes no adapters"),
        (lambda llm: llm.embed("a" * 10**6), "1000000 characters"),
        (lambda llm: llm.embed(["a", "\ud800"]), "lone surrogate.*index 1"),
        (lambda llm: llm.embed([[5], []]), "empty.*index 1"),
        (lambda llm: llm.embed([5, 331]), "vocabulary ends at 330"),
        (lambda llm: llm.embed({"prompt_token_ids": [5, 6], "token_type_ids": [1, 0]}), "zeros and then ones"),
        (lambda llm: llm.score(["a", "b"], ["a", "b", "c"]), "2 queries for 3 documents"),
    ],
)
def test_a_bad_call_is_refused(llm, call, words):
    with pytest.raises(ValidationError, match=words):
        call(llm)


def test_other_kinds_of_model_refuse_what_they_cannot_give(tiny_llama, cross_encoder, tmp_path):
    with pytest.raises(ValidationError, match="runner='pooling'"):
        LLM(tiny_llama, skip_tokenizer_init=True, **ON_CPU).embed([5])
    with pytest.raises(TokenmillError, match=r"lacks 'score\.weight'"):
        LLM(tiny_llama, skip_tokenizer_init=True, convert="classify", **ON_CPU)
    with pytest.raises(ValidationError, match=r"maximum context length is 130.*pair at index 1"):
        LLM(cross_encoder[0], **ON_CPU).score("a", ["b", "c " * 127])
    saved(tmp_path, "bert", "ForSequenceClassification", tokenizer=True)
    with pytest.raises(ValidationError, match="one label, and this has 2"):
        LLM(tmp_path, **ON_CPU).score("a", "b")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"runner": "generate"}, "an encoder, which cannot generate"),
        ({"runner": "generate", "convert": "embed"}, "disagree"),
        ({"enable_lora": True}, "enable_lora is not supported"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size is not supported"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype is not supported"),
        ({"spec_method": "ngram", "spec_tokens": 2}, "speculative_config is not supported"),
        ({"max_model_len": 131}, "beyond the model's context"),
        ({"pooler_config": {"pooling_type": "STEP"}}, "pooling_type must be one of"),
        ({"pooler_config": {"normalise": True}}, "Did you mean 'normalize'"),
        ({"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing is not supported"),
        ({"pooler_config": {"task": "classify"}}, "offers embed and token_embed"),
        ({"hf_overrides": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        ({"hf_overrides": {"architectures": ["BertForQuestionAnswering"]}}, "BertForQuestionAnswering"),
    ],
)
def test_a_bad_argument_is_refused(embedder, options, words):
    with pytest.raises(TokenmillError, match=words):
        resolve(EngineArgs(embedder[0], **options))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: write_modules(folder, "Pooling", "LayerNorm"), "lists Transformer, Pooling, LayerNorm"),
        (lambda folder: write_modules(folder, "Pooling", pooling_mode="median"), "pooling_mode must be made of"),
        (lambda folder: write_modules(folder, "Pooling", "Dense"), "Cannot read .*2_Dense"),
        (lambda folder: write_json(folder, "modules.json", [{"type": "Pooling"}]), "must list modules"),
        (lambda folder: write_json(folder, "sentence_bert_config.json", {"query_length": 32}), "query_length=32"),
    ],
)
def test_what_is_not_implemented_of_sentence_transformers_is_refused(embedder, tmp_path, spoil, words):
    spoil(shutil.copytree(embedder[0], tmp_path, dirs_exist_ok=True))
    with pytest.raises(TokenmillError, match=words):
        resolve(EngineArgs(tmp_path))


def test_an_engine_in_its_own_process(embedder, device):
    folder, model = embedder
    engine, given = AsyncLLMEngine(AsyncEngineArgs(folder, device=device, dtype="float32")), prompts(3, 130, 40)

    async def encode(request_id, prompt, **params):
        (output,) = [each async for each in engine.encode(prompt, PoolingParams(**params), request_id)]
        assert output.request_id == request_id and output.finished
        return output

    async def calls():
        outputs = await asyncio.gather(*(encode(f"r{at}", prompt) for at, prompt in enumerate([*given, "text"])))
        assert_close(list(map(EmbeddingRequestOutput.from_base, outputs)), expected_of(model, outputs))
        assert_close([await encode("r0", given[2], task="token_embed")], [unit(states(model, given[2]))])
        aborted, _ = await asyncio.gather(encode("r1", given[1]), engine.abort("r1"))
        assert aborted.outputs.tolist() == []

    try:
        asyncio.run(calls())
    finally:
        engine.shutdown()


def test_replicas_share_the_pairs(cross_encoder):
    folder, _ = cross_encoder
    expected = [each.outputs.score for each in LLM(folder, **ON_CPU).score("a b", TEXTS)]
    pair = LLM(folder, data_parallel_size=2, **ON_CPU)
    assert_close(pair.score("a b", TEXTS * 40), expected * 40)
    assert all(replica.load.num_computed_tokens for replica in pair._local._engine.replicas)


def test_an_instruction_reaches_the_template(make_llm, cross_encoder):
    template = "{{ instruction }}: {{ messages[0].content }} {{ messages[1].content }}"
    intake = make_llm(cross_encoder[0], skip_tokenizer_init=False, chat_template=template)._local.pooling
    ((job,),) = Scoring(intake, "a", "b", template_variables={"instruction": "yes"}).batches
    assert job.prompt_token_ids == intake.tokenizer.encode("yes: a b", add_special_tokens=True)
