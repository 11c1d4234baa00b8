from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tests.text.vocabularies import LAYOUTS


@pytest.fixture(scope="session", params=LAYOUTS)
def folder(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A tokenizer's files, in each layout in turn."""
    folder = tmp_path_factory.mktemp(request.param)
    LAYOUTS[request.param](folder)
    return folder


@pytest.fixture(scope="session")
def oracle() -> Callable[[Path | str], Any]:
    """Loads transformers' tokenizer. Version 4 builds other pipelines, and the two differ on odd white space."""
    return pytest.importorskip("transformers", minversion="5").AutoTokenizer.from_pretrained
