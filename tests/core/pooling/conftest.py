import pytest

from tests.core.pooling.models import saved, write_modules
from tests.core.ranks.conftest import make_ranks, ranks

__all__ = ["make_ranks", "ranks"]


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A folder, and transformers' model in it: BERT with a tokenizer, mean pooling and normalisation."""
    folder = tmp_path_factory.mktemp("embedder")
    model = saved(folder, "bert", tokenizer=True)
    write_modules(folder, "Pooling", "Normalize", pooling_mode_mean_tokens=True)
    return folder, model


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cross-encoder")
    return folder, saved(folder, "bert", "ForSequenceClassification", tokenizer=True, num_labels=1)
