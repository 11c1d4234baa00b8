"""Fixtures and markers that every part of the suite shares."""

import logging
import os
import signal
import sys
from collections.abc import Iterator

import pytest

from tokenmill.config.host import nvidia_card_visible

if not nvidia_card_visible():  # before any test module brings Triton in, as sentence-transformers does
    os.environ["TRITON_INTERPRET"] = "1"

# A shell ignores Ctrl-C for what it runs in the background, children included, and many tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    for item in items:
        if {"smollm2", "gpt2"} & set(item.fixturenames):  # real weights
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish() -> None:
    """With a worker on every core, torch's own threads would only spin for each other."""
    if "PYTEST_XDIST_WORKER" in os.environ and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def downloaded(name: str) -> str:
    """The model's name once its files are in the cache. Skips the test if the Hub will not give them."""
    from tokenmill.config.engine import resolve
    from tokenmill.config.hub import HubError
    from tokenmill.config.options import EngineArgs
    from tokenmill.weights.selection import select_weight_files

    try:
        files = resolve(EngineArgs(name)).files
        files.fetch(select_weight_files(files, "auto").names)
    except HubError as error:
        pytest.skip(str(error))
    return name


@pytest.fixture(scope="session")
def smollm2() -> str:
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2() -> str:
    return downloaded("openai-community/gpt2")


@pytest.fixture
def log_lines() -> Iterator[list[str]]:
    """The lines that Tokenmill logs during the test."""
    from tokenmill.logs import logger

    lines: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append(record.getMessage())

    collector, level = Collector(), logger.level
    logger.addHandler(collector)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(collector)
    logger.setLevel(level)
