"""Tells one lie, and judges what the engine makes of it."""

import math
from contextlib import contextmanager

import pytest

from tokenmill.errors import EngineDeadError, TokenmillError


@contextmanager
def told(lie, folder):
    files = lie.files()
    before = {name: (folder / name).read_bytes() if (folder / name).exists() else None for name in files}
    try:
        _write(folder, files)
        yield
    finally:
        _write(folder, before)


def _write(folder, files):
    for name, content in files.items():
        (folder / name).unlink(missing_ok=True)  # an engine may still have it mapped
        if content is not None:
            (folder / name).write_bytes(content)


def judge(lie, use, folder, truth):
    """It is refused in one line, or it is about something that goes unused, and the results are the honest ones."""
    try:
        results = use(folder)
    except TokenmillError as error:
        assert not isinstance(error, EngineDeadError) and "ran out of memory" not in str(error), error
        assert len(str(error).splitlines()) == 1 and len(str(error)) < 1000, error
    else:
        assert all(map(math.isfinite, results)), "it loaded, and gave NaN"
        assert lie.may_change_results or results == pytest.approx(truth, abs=1e-5), "it loaded, and gave other results"
