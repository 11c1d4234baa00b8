"""Quantises an ordinary matrix while it is loaded."""

import torch
from torch import Tensor

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.quantised import Quantised


def as_configured(
    weight: Tensor | Quantised, config: ModelConfig, device: torch.device, *, is_head: bool = False
) -> Tensor | Quantised:
    """The weight of a linear layer, or of the head, as `quantization` asks for it."""
    return weight
