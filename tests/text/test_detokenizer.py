"""The text that tokens add, one at a time, is the text that the tokenizer decodes from all of them."""

import random

from tokenizers import Tokenizer as Pipeline
from tokenizers import models

from tests.text import vocabularies
from tests.text.vocabularies import HARD_TEXTS
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.tokenizer import Tokenizer


def detokenize(tokenizer, prompt, output, **options):
    detokenizer = Detokenizer(tokenizer, prompt, **options)
    return "".join(map(detokenizer.add, output)) + detokenizer.finish()


def test_the_output_continues_the_prompt_at_every_cut(folder):
    tokenizer = Tokenizer(folder)
    for text in HARD_TEXTS:
        ids = tokenizer.encode(text, add_special_tokens=True)
        for skip in (True, False):
            whole = tokenizer.decode(ids, skip_special_tokens=skip)
            for cut in range(len(ids)):
                prompt_text = tokenizer.decode(ids[:cut], skip_special_tokens=skip)
                output = detokenize(tokenizer, ids[:cut], ids[cut:], skip_special_tokens=skip)
                if "\ufffd" in prompt_text:  # the prompt ends inside a character, which the output gives whole
                    assert whole.endswith(output)
                    assert "\ufffd" not in output
                else:
                    assert prompt_text + output == whole


def test_a_character_that_the_prompt_leaves_unfinished_stays_out_of_other_text(tmp_path):
    vocabularies.qwen(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    prompt = tokenizer.encode("a \U00010348", add_special_tokens=False)[:-1]
    assert tokenizer.decode(prompt).endswith("\ufffd")
    for text in ('{"a": 1}', "é", ""):
        assert detokenize(tokenizer, prompt, tokenizer.encode(text, add_special_tokens=False)) == text


def test_random_ids_decode_alike_even_where_they_are_not_text(tmp_path):
    vocabularies.qwen(tmp_path)
    tokenizer, rng = Tokenizer(tmp_path), random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(tokenizer.pipeline.get_vocab_size() + 10), k=30)  # some lie beyond the tokenizer
        assert detokenize(tokenizer, [70], ids) == tokenizer.decode(ids, skip_special_tokens=True)


def test_spaces_between_special_tokens_can_be_left_out(tmp_path):
    pipeline = Pipeline(models.WordLevel({"word": 0, "<a>": 1, "<b>": 2}, unk_token="<a>"))
    pipeline.add_special_tokens(["<a>", "<b>"])
    pipeline.save(str(tmp_path / "tokenizer.json"))
    tokenizer, ids = Tokenizer(tmp_path), [1, 2, 0]
    assert detokenize(tokenizer, [0], ids, skip_special_tokens=False) == " <a> <b> word"
    unspaced = detokenize(tokenizer, [0], ids, skip_special_tokens=False, spaces_between_special_tokens=False)
    assert unspaced == " <a><b> word"
