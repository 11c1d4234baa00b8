"""Has a family build its model, and checks that it used the whole checkpoint."""

from dataclasses import replace
from importlib import import_module

from tokenmill.config.model import ModelConfig
from tokenmill.config.parallel import stage_layers
from tokenmill.config.registry import load_plugin
from tokenmill.errors import ModelError
from tokenmill.layers.decoder import Decoder
from tokenmill.models.loader import Weights
from tokenmill.parallel import Peers

# Modules after the layers. A model that pools reads those that its Pooler names, and has no use for the others.
_HEADS = frozenset(("lm_head", "cls", "pooler", "score", "classifier"))


def load_model(weights: Weights) -> Decoder:
    config, checkpoint, kernels, peers = weights.config, weights.checkpoint, weights.kernels, weights.peers
    module = "bert" if config.pooler and config.pooler.encoder else config.family
    family = load_plugin(config.plugin) if config.plugin else import_module(f"tokenmill.models.{module}")
    model: Decoder = family.build(config, weights)

    def is_unused(name: str) -> bool:
        return (
            name.endswith(tuple(getattr(family, "UNUSED", ())))
            or (hasattr(family, "is_unused") and family.is_unused(config, name))
            or (config.pooler is not None and not _HEADS.isdisjoint(name.split(".")))
        )

    checkpoint.note_unused(is_unused)
    check_all_used(config, [name for name in checkpoint.unread() if not is_unused(name)])
    if not config.plugin:
        return model
    if [spec.window for spec in model.attention_specs] != [config.windows[each] for each in _held(config, peers)]:
        raise ModelError(f"The layers that {config.plugin!r} builds must have the windows that its read() gives.")
    # A CPU's recording would leave out every operation of torch's, and say nothing.
    is_recordable = kernels.device.type != "cpu" or getattr(family, "USES_ONLY_KERNELS", False)
    return replace(model, can_be_recorded=model.can_be_recorded and is_recordable)


def _held(config: ModelConfig, peers: Peers) -> range:
    return stage_layers(config.num_layers, peers.stages.size, peers.stages.index)


def check_all_used(config: ModelConfig, left_over: list[str]) -> None:
    if left_over:
        raise ModelError(
            f"The checkpoint holds {len(left_over)} tensors that a {config.family} model with this config.json has no "
            f"place for, such as {left_over[0]!r}; check that the config and the weights belong together."
        )
