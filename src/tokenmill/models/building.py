"""Has a family build its model, and checks that it used the whole checkpoint."""

from importlib import import_module

from tokenmill.config.model import ModelConfig
from tokenmill.errors import ModelError
from tokenmill.kernels.interface import Kernels
from tokenmill.layers.adapters import AdapterBank
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.rotary import Rotary
from tokenmill.models.loader import Weights
from tokenmill.parallel import Peers
from tokenmill.weights.checkpoint import Checkpoint

# Modules after the layers. A model that pools reads those that its Pooler names, and has no use for the others.
_HEADS = frozenset(("lm_head", "cls", "pooler", "score", "classifier"))


def load_model(
    config: ModelConfig,
    checkpoint: Checkpoint,
    kernels: Kernels,
    rotary: Rotary | None,
    bank: AdapterBank | None,
    peers: Peers,
) -> Decoder:
    family = import_module(f"tokenmill.models.{'bert' if config.pooler and config.pooler.encoder else config.family}")
    model: Decoder = family.build(config, Weights(config, checkpoint, kernels, rotary, bank, peers))
    left_over = [name for name in checkpoint.unread() if not name.endswith(family.UNUSED)]
    if config.pooler is not None:
        left_over = [name for name in left_over if _HEADS.isdisjoint(name.split("."))]
    if left_over:
        raise ModelError(
            f"The checkpoint holds {len(left_over)} tensors that a {config.family} model with this config.json has no "
            f"place for, such as {left_over[0]!r}; check that the config and the weights belong together."
        )
    return model
