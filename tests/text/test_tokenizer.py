"""Our ids are transformers' ids."""

import json

import pytest

from tests.text import vocabularies
from tests.text.vocabularies import CORPUS, HARD_TEXTS
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ModelError, ValidationError
from tokenmill.text.public_tokenizer import BasicTokenizer, public_tokenizer
from tokenmill.text.tokenizer import Tokenizer


def assert_alike(ours, theirs):
    assert ours.eos_token_id == theirs.eos_token_id
    assert ours.named_tokens == theirs.special_tokens_map
    for special in (True, False):
        expected = [theirs.encode(text, add_special_tokens=special) for text in HARD_TEXTS]
        assert ours.encode_all(HARD_TEXTS, add_special_tokens=special) == expected
        for ids in expected:
            decoded = theirs.decode(ids, skip_special_tokens=special, clean_up_tokenization_spaces=False)
            assert ours.decode(ids, skip_special_tokens=special) == decoded
    for first, second in zip(HARD_TEXTS, filter(None, reversed(HARD_TEXTS)), strict=False):
        pair, expected = ours.pipeline.encode(first, second), theirs(first, second, return_token_type_ids=True)
        assert (pair.ids, pair.type_ids) == (expected.input_ids, expected.token_type_ids)


def test_each_layout_matches_transformers(folder, oracle):
    assert_alike(Tokenizer(folder), oracle(folder))


@pytest.mark.parametrize("model", ["smollm2", "gpt2"])
def test_real_tokenizers_match_transformers(model, request, oracle):
    name = request.getfixturevalue(model)
    assert_alike(Tokenizer(resolve(EngineArgs(name)).tokenizer_folder), oracle(name))


def test_qwen3_5_has_its_own_rules_though_it_declares_qwen2s(tmp_path):
    def ids(tokenizer_class, family):
        vocabularies.qwen3_5(tmp_path, tokenizer_class)
        vocabularies.write_json(tmp_path / "config.json", model_type=family)
        return Tokenizer(tmp_path).encode_all(HARD_TEXTS, add_special_tokens=False)

    assert ids("Qwen3_5Tokenizer", "qwen3_5") == ids("Qwen2Tokenizer", "qwen3_5_moe") != ids("Qwen2Tokenizer", "qwen3")


def test_fix_mistral_regex_replaces_the_pattern_of_a_large_vocabulary(tmp_path, oracle):
    vocabularies.phi4(tmp_path)
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    stored["model"]["vocab"] |= {f"filler{index}": index for index in range(len(stored["model"]["vocab"]), 100_001)}
    stored["pre_tokenizer"]["pretokenizers"][0] = {"type": "Whitespace"}
    vocabularies.write_json(tmp_path / "tokenizer.json", **stored)
    vocabularies.write_json(tmp_path / "tokenizer_config.json", fix_mistral_regex=True)
    vocabularies.write_json(tmp_path / "config.json", model_type="mistral")
    tokenizer = Tokenizer(tmp_path)
    assert_alike(tokenizer, oracle(tmp_path))
    assert tokenizer.decode(tokenizer.encode("a b", add_special_tokens=False)) == "a b"


def test_a_sentencepiece_model_alone_goes_through_transformers(tmp_path, oracle, monkeypatch):
    sentencepiece = pytest.importorskip("sentencepiece")
    pytest.importorskip("google.protobuf")
    with (tmp_path / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 340, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=file, **options)
    vocabularies.write_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    vocabularies.write_json(tmp_path / "config.json", model_type="llama")
    tokenizer = Tokenizer(tmp_path)
    assert_alike(tokenizer, oracle(tmp_path))
    assert tokenizer.encode("Hello", add_special_tokens=True)[0] == 1
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ModelError, match=r"no tokenizer\.json.*pip install tokenmill\[transformers\]"):
        Tokenizer(tmp_path)


def test_a_rare_class_has_its_rules_from_transformers_or_else_a_warning(tmp_path, oracle, monkeypatch, log_lines):
    vocabularies.bert(tmp_path, tokenizer_class="MPNetTokenizer")
    assert_alike(Tokenizer(tmp_path), oracle(tmp_path))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert not log_lines and Tokenizer(tmp_path).encode("Hello", add_special_tokens=True)
    assert "MPNetTokenizer" in log_lines[0] and "tokenmill[transformers]" in log_lines[0]


def test_the_listed_families_do_not_ask_transformers(folder, monkeypatch):
    monkeypatch.setattr("tokenmill.text.rare_tokenizers.is_installed", lambda: pytest.fail("it was asked for"))
    assert Tokenizer(folder).encode("Hello", add_special_tokens=False)


def llama3_with(folder, settings):
    vocabularies.llama3(folder)
    path = folder / "tokenizer_config.json"
    vocabularies.write_json(path, **json.loads(path.read_text()) | settings)
    return Tokenizer(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"eot_token": "<tool_call>", "add_bos_token": True},
        {"extra_special_tokens": {"eot_token": "<pad>"}, "additional_special_tokens": ["<tool_call>"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_rarer_settings_match_transformers(tmp_path, oracle, settings):
    assert_alike(llama3_with(tmp_path, settings), oracle(tmp_path))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("eos_token", 2),
        ("eos_token", ["</s>", "<|im_end|>"]),
        ("additional_special_tokens", "<x>"),
        ("added_tokens_decoder", []),
        ("added_tokens_decoder", {"<x>": 7}),
        ("tokenizer_class", ["A", "B"]),
    ],
)
def test_a_setting_of_the_wrong_kind_is_named(tmp_path, key, value):
    with pytest.raises(ModelError, match=f"{key} must be.*mend the entry"):
        llama3_with(tmp_path, {key: value})


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_broken_link_does_not_pass_for_an_absent_file(tmp_path, name):
    vocabularies.llama3(tmp_path)
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to(tmp_path / "gone")
    with pytest.raises(ValueError, match=name):
        BasicTokenizer(Tokenizer(tmp_path))


def test_opt_puts_its_end_token_first(tmp_path):
    vocabularies.opt(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("Hello", add_special_tokens=True)[0] == tokenizer.eos_token_id == 2


def test_a_truncated_file_is_named(tmp_path):
    vocabularies.qwen(tmp_path)
    path = tmp_path / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ModelError, match=r"cannot be read.*Download it again.*git lfs pull"):
        Tokenizer(tmp_path)


def test_the_basic_tokenizer_answers_as_transformers_does(tmp_path, oracle):
    vocabularies.llama3(tmp_path)
    ours, theirs = BasicTokenizer(Tokenizer(tmp_path)), oracle(tmp_path)
    chat = [{"role": "user", "content": "Hello"}]
    uses = [
        len,
        lambda t: (t.vocab_size, t.bos_token, t.eos_token_id, t.pad_token_id, t.chat_template, t.get_vocab()),
        lambda t: (t.encode("Hello é"), t.tokenize("Hello é"), t.decode(70), t.decode([0, 70], True)),
        lambda t: (t("Hello").input_ids, t(["a", "b c"], add_special_tokens=False)["attention_mask"]),
        lambda t: t.batch_decode([[0, 70], [71, 1]], skip_special_tokens=True),
        lambda t: (t.convert_tokens_to_ids(["</s>", "a"]), t.convert_ids_to_tokens(1)),
        lambda t: t.apply_chat_template([chat, chat], tokenize=False, add_generation_prompt=True),
        lambda t: t.apply_chat_template(chat, return_dict=False),
    ]
    assert [use(ours) for use in uses] == [use(theirs) for use in uses]
    with pytest.raises(ValidationError, match=r"return_tensors.*pip install transformers"):
        ours("Hello", return_tensors="pt")


def test_the_public_tokenizer_is_transformers_own_where_installed(tmp_path, oracle, monkeypatch):
    vocabularies.opt(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert type(public_tokenizer(tokenizer)) is type(oracle(tmp_path))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert isinstance(public_tokenizer(tokenizer), BasicTokenizer)
