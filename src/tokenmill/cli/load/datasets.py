"""The prompts to send, and how many tokens to ask for with each."""

import argparse
import functools
import io
import itertools
import json
import math
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.cli.load.flags import OWN_LENGTH
from tokenmill.config.files import locate
from tokenmill.config.text_files import read_text
from tokenmill.config.tokenizer_folder import fetch_tokenizer, vocabulary_files
from tokenmill.errors import ModelError, ValidationError
from tokenmill.logs import logger
from tokenmill.text.chat import ChatOptions, model_templates, render_chat
from tokenmill.text.tokenizer import Tokenizer

ORDINARY_TOKEN_IDS = range(100, 30000)  # in any common vocabulary
_WORD = re.compile(rb" [A-Za-z]+")
# vLLM's rule for which conversations count, so that both tools measure the same mix of lengths.
_SHAREGPT_MIN_TOKENS, _SHAREGPT_MAX_PROMPT_TOKENS, _SHAREGPT_MAX_TOKENS = 4, 1024, 2048


class Sample(NamedTuple):
    prompt: str | list[int]
    output_tokens: int
    input_tokens: int  # for a server that reports no usage; 0 if unknown


def draw_samples(flags: argparse.Namespace, tokenizer_name: str) -> list[Sample]:
    rng = random.Random(flags.seed)
    tokenizer = functools.cache(lambda: _load_tokenizer(tokenizer_name))  # not every dataset needs one
    if flags.dataset_name == "random":
        return list(_random(flags, rng, None if flags.skip_tokenizer_init else tokenizer()))

    records = _read_records(flags.dataset_path)
    if not flags.disable_shuffle:
        rng.shuffle(records)
    usable = (_sharegpt if flags.dataset_name == "sharegpt" else _custom)(flags, records, tokenizer)
    samples = list(itertools.islice(usable, flags.num_prompts))
    if not samples:
        raise ValidationError(
            f"{flags.dataset_path} has no usable prompt. Check that it is in the format of {flags.dataset_name}."
        )
    if len(samples) < flags.num_prompts:
        consequence = "only those are sent" if flags.no_oversample else "they repeat, which a prefix cache will favour"
        logger.warning("%s has %d usable prompts, so %s.", flags.dataset_path, len(samples), consequence)
    return samples if flags.no_oversample else list(itertools.islice(itertools.cycle(samples), flags.num_prompts))


def _random(flags: argparse.Namespace, rng: random.Random, tokenizer: Tokenizer | None) -> Iterator[Sample]:
    def vary(length: int) -> int:
        ratio = flags.random_range_ratio
        return max(1, rng.randint(math.floor(length * (1 - ratio)), math.ceil(length * (1 + ratio))))

    pieces: Any = ORDINARY_TOKEN_IDS if tokenizer is None else _one_token_words(tokenizer)
    added_by_server = 0 if tokenizer is None else len(tokenizer.encode("", add_special_tokens=True))
    prefix = rng.choices(pieces, k=flags.random_prefix_len)
    for _ in range(flags.num_prompts):
        prompt = prefix + rng.choices(pieces, k=vary(flags.random_input_len - added_by_server))
        output_tokens = vary(flags.random_output_len)
        yield Sample(prompt if tokenizer is None else "".join(prompt), output_tokens, len(prompt) + added_by_server)


def _one_token_words(tokenizer: Tokenizer) -> list[str]:
    """Each begins with a space, so it merges with no neighbour, and n of them are n tokens for the server too."""
    spellings = map(tokenizer.token_bytes, range(tokenizer.pipeline.get_vocab_size()))
    words = [spelling.decode() for spelling in spellings if _WORD.fullmatch(spelling)]
    lead, *encoded = tokenizer.encode_all(["a", *(f"a{word}" for word in words)], add_special_tokens=False)
    words = [word for word, token_ids in zip(words, encoded, strict=True) if len(token_ids) == len(lead) + 1]
    if not words:
        raise ModelError("The tokenizer has no whole words to make random text of. Pass --skip-tokenizer-init.")
    return words


def _sharegpt(
    flags: argparse.Namespace, records: list[tuple[str, Any]], tokenizer: Callable[[], Tokenizer]
) -> Iterator[Sample]:
    for place, record in records:
        match record:
            case {"conversations": [{"value": str(prompt)}, {"value": str(answer)}, *_]}:
                if not (_is_text(prompt) and _is_text(answer)):
                    continue
                input_tokens, recorded = map(len, tokenizer().encode_all([prompt, answer], add_special_tokens=True))
                output_tokens = flags.sharegpt_output_len or recorded
                if (
                    _SHAREGPT_MIN_TOKENS <= input_tokens <= _SHAREGPT_MAX_PROMPT_TOKENS
                    and (flags.sharegpt_output_len or recorded >= _SHAREGPT_MIN_TOKENS)
                    and input_tokens + output_tokens <= _SHAREGPT_MAX_TOKENS
                ):
                    yield Sample(prompt, output_tokens, input_tokens)
            case {"conversations": list()}:
                pass  # the published file has many with fewer than two turns
            case _:
                raise ValidationError(f'{place} has no list of "conversations". Name a file in ShareGPT\'s format.')


def _custom(
    flags: argparse.Namespace, records: list[tuple[str, Any]], tokenizer: Callable[[], Tokenizer]
) -> Iterator[Sample]:
    templates = functools.cache(lambda: model_templates(tokenizer()))
    for place, record in records:
        prompt: Any = record.get("prompt") if isinstance(record, dict) else None
        is_ids = isinstance(prompt, list) and all(type(each) is int for each in prompt) and not flags.is_chat
        if not prompt or not (is_ids or _is_text(prompt)):
            wanted = "text" if flags.is_chat else "text or a list of token ids"
            raise ValidationError(f'{place} has no usable "prompt". Give it one that is {wanted}.')
        length = flags.custom_output_len if flags.custom_output_len != OWN_LENGTH else record.get("output_tokens")
        if type(length) is not int or length < 1:
            raise ValidationError(f'{place} has no "output_tokens" above 0. Add it, or set --custom-output-len.')
        if not (is_ids or flags.is_chat or flags.skip_chat_template):
            if flags.skip_tokenizer_init or not templates():
                raise ValidationError("There is no chat template to put the prompts in. Pass --skip-chat-template.")
            prompt = render_chat([{"role": "user", "content": prompt}], ChatOptions(), templates(), tokenizer())
        yield Sample(prompt, length, len(prompt) if is_ids else 0)


def _is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which is not."""
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def _read_records(path: str) -> list[tuple[str, Any]]:
    """The items of a JSON array or of JSON lines, each with the words that say where it is."""
    try:
        text = read_text(Path(path).expanduser())
    except OSError as error:
        raise ValidationError(f"Cannot read {path} ({error.strerror}). Check --dataset-path.") from None
    except UnicodeDecodeError:
        raise ValidationError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None

    def parse(source: str, first_line: int) -> Any:
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise ValidationError(f"Line {line} of {path} is not JSON ({error.msg}). Correct it.") from None

    if re.match(r"\s*\[", text):
        return [(f"Item {number} of {path}", item) for number, item in enumerate(parse(text, 1), 1)]
    lines = enumerate(io.StringIO(text, newline=None), 1)  # splitlines() would also split at U+2028 inside a prompt
    return [(f"Line {number} of {path}", parse(line.strip(), number)) for number, line in lines if line.strip()]


def _load_tokenizer(name: str) -> Tokenizer:
    try:
        files = locate(name, revision=None, download_dir=None, token=None)
        if not vocabulary_files(files):
            raise ModelError(f"{name!r} has no tokenizer.json.")
        return Tokenizer(fetch_tokenizer(files, files))
    except ModelError as error:
        raise ModelError(
            f"No tokenizer for the prompts: {error} Name one with --tokenizer, "
            "or send random token ids with --skip-tokenizer-init."
        ) from None
