"""TRL's GRPO trainer, with the engine in its process."""

import json

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.core.oracle import load_oracle, oracle_logits
from tests.text import vocabularies


@pytest.mark.parametrize("switches", [(), ("sleep",)], ids=["awake", "sleeping"])
def test_the_engine_follows_the_trainers_weights(python, tmp_path, switches):
    model, output = tmp_path / "model", tmp_path / "output"
    model.mkdir()
    vocabularies.llama3(model)
    tiny_checkpoint("llama", model, tie_word_embeddings=bool(switches))
    python("-m", "tokenmill", "as-vllm", "grpo.py", model, output, *switches)

    # At each step TRL compares the engine's logprob of every token with that of its own model, temperature and all.
    history = json.loads((output / "history.json").read_text())
    gaps = [step["sampling/sampling_logp_difference/max"] for step in history if "loss" in step]
    assert len(gaps) == 2 and max(gaps) < 1e-3
    # An engine that had kept its first weights would be this far off at the second.
    before, after = (
        oracle_logits(load_oracle(folder), list(range(5, 25))).log_softmax(-1)
        for folder in (model, output / "checkpoint-1")
    )
    assert (before - after).abs().mean() > 0.1
