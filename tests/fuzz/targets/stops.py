"""Stop strings and the detokenizer: the text is the tokenizer's own, up to where a plain search finds a stop string."""

from tests.fuzz.oracles import as_text, in_pieces
from tests.text.test_stops import by_brute_force
from tests.text.vocabularies import HARD_TEXTS, LAYOUTS
from tokenmill.api.choice import Choice
from tokenmill.params import SamplingParams
from tokenmill.plan import Job, Update
from tokenmill.text.tokenizer import Tokenizer

READERS = ["tokenmill.text.tokenizer"]
SEEDS = dict.fromkeys(("qwen", "llama3", "llama2", "gemma4", "gpt-oss"), HARD_TEXTS)


def prepare(folder):
    tokenizers = {}
    for layout in SEEDS:
        (folder / layout).mkdir()
        LAYOUTS[layout](folder / layout)
        tokenizers[layout] = Tokenizer(folder / layout)
    return lambda layout, text, chance: check(tokenizers[layout], as_text(text)[:300], chance)


def check(tokenizer, text, chance):
    prompt = tokenizer.encode("a", add_special_tokens=False)
    token_ids, skips = tokenizer.encode(text, add_special_tokens=False), chance.random() < 0.5
    if not token_ids:
        return
    whole = tokenizer.decode(prompt + token_ids, skip_special_tokens=skips)[len(tokenizer.decode(prompt)) :]
    starts = chance.choices(range(len(whole) + 1), k=chance.randint(1, 4))
    stops = [whole[at : at + chance.randint(1, 9)] + chance.choice(("", "", "a")) or "\n" for at in starts]
    params = SamplingParams(stop=stops, include_stop_str_in_output=chance.random() < 0.5, skip_special_tokens=skips)

    def streamed(token_ids, params):
        choice, texts = Choice(0, Job(0, prompt, len(token_ids)), params, tokenizer), []
        for update in [*(Update(0, piece) for piece in in_pieces(token_ids, chance)), Update(0, [], "length")]:
            if choice.finish_reason is None:
                choice.record(update)
                texts.append(choice.take(delta=True).text)
        return "".join(texts), choice.take(delta=True).stop_reason

    assert streamed(token_ids, params) == by_brute_force(whole, stops, params.include_stop_str_in_output, 1)
    # Out of order, the tokens' bytes need not be text.
    chance.shuffle(token_ids)
    expected = b"".join(map(tokenizer.token_bytes, token_ids)).decode(errors="replace")
    assert streamed(token_ids, SamplingParams(skip_special_tokens=False)) == (expected, None)
