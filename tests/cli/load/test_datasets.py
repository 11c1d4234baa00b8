import json
from pathlib import Path

import pytest

from tokenmill.text.tokenizer import Tokenizer

CUSTOM = ("--dataset-name", "custom", "--dataset-path", "data", "--disable-shuffle")
SHAREGPT = ("--dataset-name", "sharegpt", "--dataset-path", "data", "--disable-shuffle")


@pytest.fixture
def count(model):
    return lambda text: len(Tokenizer(Path(model)).encode(text, add_special_tokens=True))


def write_lines(*records):
    Path("data").write_text("".join(f"{json.dumps(record)}\n" for record in records))


def prompts(mock):
    return [body["prompt"] for body in mock.bodies]


def test_random_text_has_the_very_length_asked_for(bench, mock, count):
    bench("--random-input-len", 50, "--random-prefix-len", 5, "--random-output-len", 9)
    assert [count(prompt) for prompt in prompts(mock)] == [55] * 3
    assert [(body["max_tokens"], body["ignore_eos"]) for body in mock.bodies] == [(9, True)] * 3


def test_random_ids_share_the_prefix_and_vary_within_the_ratio(bench, mock):
    lengths = ("--input-len", 4, "--output-len", 2, "--random-range-ratio", 0.5, "--random-prefix-len", 3)
    bench("--skip-tokenizer-init", "--num-prompts", 60, *lengths)
    assert {len(prompt) - 3 for prompt in prompts(mock)} == {2, 3, 4, 5, 6}
    assert {body["max_tokens"] for body in mock.bodies} == {1, 2, 3}
    assert len({tuple(prompt[:3]) for prompt in prompts(mock)}) == 1
    assert len(set(map(tuple, prompts(mock)))) == 60


def test_the_seed_decides_the_prompts(bench, mock):
    for seed in (1, 1, 2):
        bench("--skip-tokenizer-init", "--num-prompts", 1, "--seed", seed)
    first, same, other = prompts(mock)
    assert first == same != other


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "é\u2028"}\n{"prompt": [1, 2]}',
        '\r\n{"prompt": "é\u2028"}\r\n \r\n{"prompt": [1, 2]}\r\n\r\n',
        '\r\n[{"prompt": "é\u2028"},\r\n{"prompt": [1, 2]}]',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(bench, mock, text, encoding):
    Path("data").write_bytes(text.encode(encoding))
    assert "they repeat" in bench(*CUSTOM, "--skip-chat-template").err
    assert prompts(mock) == ["é\u2028", [1, 2], "é\u2028"]
    assert mock.bodies[0]["max_tokens"] == 256 and "ignore_eos" not in mock.bodies[0]


def test_custom_prompts_get_the_template_once(bench, mock):
    write_lines({"prompt": "hello", "output_tokens": 3})
    for backend in ("openai", "openai-chat"):
        bench(*CUSTOM, "--backend", backend, "--custom-output-len", -1, "--no-oversample")
    completion, chat = mock.bodies
    assert "hello" in completion["prompt"] and "assistant" in completion["prompt"]
    assert chat["messages"] == [{"role": "user", "content": "hello"}]
    assert completion["max_tokens"] == chat["max_completion_tokens"] == 3


def test_a_file_is_shuffled(bench, mock):
    write_lines(*({"prompt": [number]} for number in range(10)))
    bench(*CUSTOM[:-1], "--num-prompts", 10)
    assert prompts(mock) != sorted(prompts(mock)) == [[number] for number in range(10)]


def test_sharegpt_keeps_the_conversations_of_usual_length(bench, mock, count):
    usual, long = "1 2 3 4 5", "7 " * 3000
    turns = [[], [usual], ["", usual], [usual + "!", ""], [long, usual], [usual, long], [usual, usual + " 6", "more"]]
    Path("data").write_text(json.dumps([{"conversations": [{"value": text} for text in each]} for each in turns]))
    bench(*SHAREGPT, "--no-oversample")
    bench(*SHAREGPT, "--num-prompts", 1, "--sharegpt-output-len", 2)
    sent = [(body["prompt"], body["max_tokens"]) for body in mock.bodies]
    assert sent == [(usual, count(usual + " 6")), (usual + "!", 2)]


@pytest.mark.parametrize(
    ("data", "flags", "words"),
    [
        (None, CUSTOM, "Cannot read data"),
        (b"\n", CUSTOM, "no usable prompt"),
        (b'{"prompt": "caf\xe9"}', CUSTOM, "not UTF-8"),
        (b'{"prompt": "a"}\r\n\r\n{"prompt": \r\n', CUSTOM, "Line 3 of data is not JSON"),
        (b'{"prompt": "a"}\n{"text": "a"}', CUSTOM, 'Line 2 of data has no usable "prompt"'),
        (b'{"prompt": "\\ud83d"}', CUSTOM, 'no usable "prompt"'),
        (b'{"prompt": [1]}', (*CUSTOM, "--backend", "openai-chat"), "one that is text."),
        (b'{"prompt": "a"}', (*CUSTOM, "--custom-output-len", -1), '"output_tokens"'),
        (b'{"prompt": "a"}', (*CUSTOM, "--skip-tokenizer-init"), "--skip-chat-template"),
        (b'[{"prompt": "a"}]', SHAREGPT, 'Item 1 of data has no list of "conversations"'),
    ],
)
def test_a_bad_file_gets_one_line(bench, mock, data, flags, words):
    if data is not None:
        Path("data").write_bytes(data)
    run = bench(*flags)
    assert (run.status, run.err.count("\n"), run.result, mock.seen) == (1, 1, None, [])
    assert words in run.err
