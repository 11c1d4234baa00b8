"""Builds a tower with no weights, and fills it from the model's checkpoint."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokenmill import checks
from tokenmill.config.adapter_names import is_for_images
from tokenmill.config.engine import EngineConfig
from tokenmill.config.vision import VisionConfig
from tokenmill.errors import ModelError
from tokenmill.kernels.interface import Kernels
from tokenmill.models.borrowed.packed import parameters_on_meta
from tokenmill.models.towers.families import BUILDERS, Parts
from tokenmill.models.towers.siglip import FusedEncoder
from tokenmill.models.towers.weights import TowerWeights
from tokenmill.plan import Image
from tokenmill.weights.checkpoint import Checkpoint, open_checkpoint
from tokenmill.weights.ledger import Ledger, NotedCheckpoint

# Not cuDNN's, which makes a plan for each new size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_COMPUTED = (".position_ids", ".inv_freq")  # buffers that older versions of transformers saved


@dataclass(frozen=True)
class Tower:
    parts: Parts
    kernels: Kernels
    bytes_per_token: int  # an upper estimate of what encoding needs

    def __call__(self, image: Image) -> Tensor:
        """[tokens, hidden size]. Images go one at a time, so that none depends on its neighbours."""
        device = self.kernels.device
        stored = torch.tensor(np.frombuffer(image.pixels, np.uint8), device=device)
        gains, offsets = torch.tensor([image.gains, image.offsets], dtype=torch.float32, device=device)[..., None]
        pixels = torch.addcmul(offsets, stored.view(image.num_runs, 3, -1), gains)
        with sdpa_kernel(_ATTENTION):
            return self.parts.encode(pixels, image.rows, image.columns).to(self.kernels.activation_dtype)


def empty_tower(vision: VisionConfig) -> tuple[Parts, int]:
    """Its modules with no weights, and its `bytes_per_token`."""
    values = json.loads(vision.config_json)
    values.pop("quantization_config", None)
    try:
        theirs = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
        with parameters_on_meta():
            parts = BUILDERS[vision.family](theirs)
    except Exception as error:  # an entry that transformers does not expect can make it raise almost anything
        raise ModelError(
            f"transformers cannot build a vision tower from config.json ({checks.one_line(error)[:300]}); "
            "correct it with hf_overrides, or pass language_model_only=True."
        ) from error
    return parts, parts.patches_per_token * _bytes_per_patch(theirs.vision_config)


def load_tower(config: EngineConfig, kernels: Kernels, ledger: Ledger) -> Tower:
    assert config.vision is not None
    parts, bytes_per_token = empty_tower(config.vision)
    with (
        open_checkpoint(config, torch.device("cpu"), quiet=True) as stored,
        NotedCheckpoint(stored, ledger) as checkpoint,
    ):
        for name, module in parts.modules.items():
            weights = TowerWeights(checkpoint, kernels, _prefix_of(name, checkpoint, config.files.source))
            if name == "vision_model" and kernels.device.type == "cpu":
                module.add_module("encoder", FusedEncoder(module.encoder, weights / "encoder"))
            weights.fill(module.eval())
            _check_all_used(checkpoint, weights.prefix, config.files.source)
        checkpoint.note_unused(partial(_is_spare, tuple(parts.modules), frozenset(checkpoint.unread())))
    return Tower(parts, kernels, bytes_per_token)


def _check_all_used(checkpoint: Checkpoint, prefix: str, source: str) -> None:
    if left_over := [name for name in checkpoint.unread() if name.startswith(prefix) and not name.endswith(_COMPUTED)]:
        raise ModelError(
            f"The vision tower that the config.json of {source!r} describes has no place for {left_over[0]!r}; "
            "check that the config and the weights belong together, or pass language_model_only=True."
        )


def _is_spare(modules: tuple[str, ...], unread: frozenset[str], name: str) -> bool:
    """Such as the tensors of an audio tower."""
    return is_for_images(name) and (name in unread or set(modules).isdisjoint(name.split(".")))


def _prefix_of(module: str, checkpoint: Checkpoint, source: str) -> str:
    """Checkpoints differ in what they put before a module's name."""
    if not checkpoint.names:  # dummy weights have every name
        return f"{module}."
    for name in sorted(checkpoint.names):
        before, found, _ = f".{name}".partition(f".{module}.")
        if found:
            return f"{before}{found}"[1:]
    raise ModelError(
        f"The weights of {source!r} lack {module!r}, which config.json implies; pass language_model_only=True."
    )


def _bytes_per_patch(config: Any) -> int:
    """The pixels, and the larger of attention's and the MLP's tensors. Rotation is in float32 whatever the dtype."""
    pixels = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    return int(4 * (2 * pixels + max(12 * config.hidden_size, 3 * config.intermediate_size)))
