"""Thinking and tool calls in every format: a reply in pieces equals the whole, and a call that ends holds JSON."""

from collections import defaultdict

from tests.fuzz.oracles import as_text, in_pieces, strict_json
from tests.text import test_harmony, test_parsing
from tokenmill.text.parsing.events import Arguments, CallBegun, CallEnded, Text
from tokenmill.text.thinking import THINKING_FORMATS

READERS = ["tokenmill.text.parsing", "tokenmill.text.thinking", "tokenmill.text.harmony", "tokenmill.text.gemma"]
THINKING = {"gemma4": "gemma4", "mistral": "mistral", "openai": "openai_gptoss"}
SEEDS = defaultdict(list, openai=[text for text, *_ in test_harmony.REPLIES])
for name, text, *_ in test_parsing.CALLS + test_parsing.ONLY_TEXT + test_parsing.BROKEN:
    tags = THINKING_FORMATS[THINKING.get(name, "qwen3")]
    SEEDS[name] += [text, f"{tags.start}\nHm.\n{tags.end}\n\n{text}"]


def prepare(folder):
    return check


def check(name, text, chance):
    text, opening = as_text(text), chance.choice(("either", "either", "thinking", "answer"))
    options = {"thinking": THINKING.get(name, "qwen3"), "opening": opening, "parallel": chance.random() < 0.8}
    events, is_cut = test_parsing.parse(name, [text], **options)
    assert test_parsing.parse(name, in_pieces(text, chance), **options) == (events, is_cut)

    calls = [each for each in events if isinstance(each, CallBegun)]
    assert [(each.index, each.name in test_parsing.TOOLS) for each in calls] == [(n, True) for n in range(len(calls))]
    assert options["parallel"] or len(calls) <= 1
    for event, following in zip(events, [*events[1:], None], strict=False):
        getattr(event, "text", "").encode()  # or no reply could carry it
        if isinstance(event, Arguments) and following is None:
            assert is_cut
        elif isinstance(event, Arguments):
            assert isinstance(following, CallEnded) and isinstance(strict_json(event.text), dict)
    if opening == "answer" and name != "openai" and not calls:
        assert events == [Text(text)] * bool(text)
