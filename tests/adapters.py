"""Adapters that PEFT wrote, with every trained tensor far from where it started."""

import warnings
from pathlib import Path

import pytest
import torch
import transformers


def trained_model(base, *, seed=0, vocab_size=None, **settings):
    """A float32 PEFT model on the checkpoint in the folder `base`. `settings` are LoraConfig's."""
    peft = pytest.importorskip("peft")
    generator = torch.Generator().manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(str(base)).float()
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")  # about tied embeddings and fan_in_fan_out
        torch.manual_seed(seed)
        if vocab_size is not None:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def write_adapter(base, folder, *, safe_serialization=True, **settings):
    """Saves a `trained_model` in `folder`, and returns it: its unmerged forward pass is the oracle."""
    model = trained_model(base, **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about saving the embeddings
        model.save_pretrained(str(Path(folder)), safe_serialization=safe_serialization)
    return model
