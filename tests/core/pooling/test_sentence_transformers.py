"""From strings, against sentence-transformers: on random models that need no network, and on real ones."""

import json
import shutil

import pytest
import tokenizers
import torch

from tests.conftest import downloaded
from tests.core.pooling.models import TEXTS, assert_close, saved, write_json, write_modules
from tokenmill import PoolingParams

st = pytest.importorskip("sentence_transformers")

LONG = "Every token sees every other, and the first ones are kept. " * 60
SENTENCES = ["How many people live in Berlin?", "Berlin has 3.7 million inhabitants.", "", "Ça va? 世界 [SEP] 🙂", LONG]


@pytest.fixture
def from_text(make_llm):
    return lambda folder, **options: make_llm(folder, skip_tokenizer_init=False, **options)


def test_every_mode_of_the_older_files(from_text, tmp_path):
    saved(tmp_path, "bert", tokenizer=True)
    modes = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
    write_modules(tmp_path, "Pooling", **{f"pooling_mode_{mode}": True for mode in reversed(modes)})
    write_json(tmp_path, "sentence_bert_config.json", {"max_seq_length": 40, "do_lower_case": True})
    expected = st.SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert_close(from_text(tmp_path).embed(TEXTS, truncate_prompt_tokens=-1), expected, 3e-4)


def test_dense_layers_and_prompts_as_it_saves_them(from_text, tmp_path):
    saved(tmp_path / "bare", "bert", tokenizer=True)
    write_modules(tmp_path / "bare", "Pooling", "Normalize", pooling_mode_mean_tokens=True, include_prompt=False)
    prompts = {"query": "query: ", "document": "passage of text: "}
    model = st.SentenceTransformer(str(tmp_path / "bare"), device="cpu", prompts=prompts, default_prompt_name="query")
    dense = (st.sentence_transformer.modules if hasattr(st, "sentence_transformer") else st.models).Dense
    torch.manual_seed(0)
    model.append(dense(96, 50))
    model.append(dense(50, 24, bias=False, activation_function=torch.nn.Identity()))
    model.max_seq_length = 40
    model.save(str(tmp_path / "whole"), create_model_card=False)
    llm = from_text(tmp_path / "whole")
    for name in (None, "document"):
        params = PoolingParams(prompt_name=name, truncate_prompt_tokens=-1)
        assert_close(llm.embed(TEXTS, pooling_params=params), model.encode(TEXTS, prompt_name=name))


def test_pairs_are_typed_cut_and_activated_alike(from_text, cross_encoder, tmp_path):
    folder, _ = cross_encoder
    pairs = [(first, second) for first in TEXTS for second in TEXTS if second]
    if tokenizers.__version__ in ("0.23.0", "0.23.1", "0.23.2"):
        # Where each text alone is too long, 0.23.2 may give the odd token to the shorter. 0.22 and 0.23.3 never do.
        pairs = [pair for pair in pairs if set(pair) != set(TEXTS[2:4])]
    queries, documents = zip(*pairs, strict=True)
    llm = from_text(folder)
    for length in (20, 21, 128):
        model = st.CrossEncoder(str(folder), device="cpu", max_length=length)
        expected = model.predict(pairs)
        assert_close(llm.score(queries, documents, truncate_prompt_tokens=length), expected)
    model = st.CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Tanh())
    model.save(str(tmp_path))
    assert_close(from_text(tmp_path).score("a b", "c"), model.predict([("a b", "c")]))


def test_a_bare_cross_encoder_cuts_as_its_tokenizer_says(from_text, cross_encoder, tmp_path):
    shutil.copytree(cross_encoder[0], tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    write_json(tmp_path, "tokenizer_config.json", settings | {"truncation_side": "left", "model_max_length": 24})
    llm, document = from_text(tmp_path), " ".join(TEXTS)
    expected = st.CrossEncoder(str(tmp_path), device="cpu").predict([("a b", document)])
    assert_close(llm.score("a b", document, tokenization_kwargs={"truncation": True}), expected)
    assert llm.supported_tasks == ("classify",) and llm.model_config.max_model_len == 24


def test_modules_that_no_embedder_has_are_refused(from_text, tmp_path):
    saved(tmp_path, "qwen3")
    write_modules(tmp_path, "LogitScore")
    with pytest.raises(ValueError, match=r"LogitScore.*classifier_from_token"):
        from_text(tmp_path, runner="pooling")


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
@pytest.mark.slow
def test_real_embeddings_and_their_cosines(from_text, name):
    llm = from_text(downloaded(name))
    expected = st.SentenceTransformer(name, device="cpu").encode(SENTENCES)
    assert_close(llm.embed(SENTENCES, truncate_prompt_tokens=-1), expected)
    assert_close(llm.score(SENTENCES[0], SENTENCES[1:4]), expected[1:4] @ expected[0])


@pytest.mark.slow
def test_a_real_cross_encoder(from_text):
    name = downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")
    expected = st.CrossEncoder(name, device="cpu").predict([(SENTENCES[0], each) for each in SENTENCES])
    assert_close(from_text(name).score(SENTENCES[0], SENTENCES, truncate_prompt_tokens=-1), expected)
