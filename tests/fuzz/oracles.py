"""What several targets ask of the code."""

import json
from contextlib import contextmanager
from decimal import Decimal
from itertools import pairwise

from tokenmill.errors import EngineDeadError, TokenmillError


@contextmanager
def may_be_refused():
    """Only with an error of ours, in one line."""
    try:
        yield
    except TokenmillError as error:
        assert not isinstance(error, EngineDeadError) and "\n" not in str(error), error


def in_pieces(sequence, chance):
    cuts = sorted(chance.choices(range(len(sequence) + 1), k=chance.choice((1, 3, len(sequence)))))
    return [sequence[start:end] for start, end in pairwise([0, *cuts, len(sequence)])]


def as_text(text):
    """As a detokenizer could give it: with no lone surrogate."""
    return text.encode(errors="replace").decode()


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse, parse_int=lambda digits: int(Decimal(digits)))  # of any length


def write_files(folder, files):
    """The names are the target's own, and never fuzzed."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
