"""Fills a tower's modules from the checkpoint."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import Matrix
from tokenmill.kernels.quantised import Quantised
from tokenmill.layers.linear import Linear
from tokenmill.models.borrowed.packed import product
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.ledger import NotedCheckpoint
from tokenmill.weights.quantised.stacking import stack


class KernelLinear(nn.Module):
    """In the place of an nn.Linear."""

    def __init__(self, layer: Linear) -> None:
        super().__init__()
        self._layer = layer
        self.weight = torch.empty(0, dtype=layer.kernels.activation_dtype)  # some modules ask for its dtype

    def forward(self, x: Tensor) -> Tensor:
        return product(self._layer, x, None)


class PatchLinear(nn.Module):
    """In the place of a convolution whose windows tile its input. cuDNN would load slowly, and round float32."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self._bias, self._side = weight.flatten(1), bias, weight.shape[-1]

    def forward(self, x: Tensor) -> Tensor:
        """Takes a picture as [1, channels, height, width], or patches as [patches, channels, time, side, side]."""
        if x.ndim == 4:
            return F.linear(F.unfold(x, self._side, stride=self._side).mT, self.weight, self._bias).mT
        return F.linear(x.flatten(1), self.weight, self._bias)


@dataclass(frozen=True)
class TowerWeights:
    """Below one module. The checkpoint is on the CPU."""

    checkpoint: NotedCheckpoint
    kernels: Kernels
    prefix: str

    def __truediv__(self, name: str) -> "TowerWeights":
        return TowerWeights(self.checkpoint, self.kernels, f"{self.prefix}{name}.")

    def tensor(self, name: str, like: Tensor) -> Tensor:
        read = partial(self.checkpoint.read, self.prefix + name, like.shape)
        return self.checkpoint.derive(lambda: read().to(self.kernels.device, self.kernels.activation_dtype, copy=True))

    def matrix(self, module: nn.Module, *names: str) -> Matrix:
        """Of these linear children, one above the other."""
        children: dict[str, Any] = {name: module.get_submodule(name) for name in names}
        return self.checkpoint.derive(partial(self._pack, children))

    def _pack(self, children: dict[str, Any]) -> Matrix:
        biases = [self.tensor(f"{name}.bias", each.bias) for name, each in children.items() if each.bias is not None]
        weights = [self._weight(self.checkpoint, name, each) for name, each in children.items()]
        return self.kernels.pack(stack(weights, self.checkpoint.device), torch.cat(biases) if biases else None)

    def fill(self, module: nn.Module) -> None:
        """Matrices go to our kernels on a CPU, where those are the faster, and wherever they are quantised."""
        device = self.kernels.device
        for name, child in list(module.named_children()):
            if type(child) is nn.Linear and (device.type == "cpu" or self._is_quantised(name, child)):
                module.add_module(name, KernelLinear(Linear(self.kernels, self.matrix(module, name))))
            elif isinstance(child, nn.Conv2d | nn.Conv3d):
                parts = (self.tensor(f"{name}.{part}", child.get_parameter(part)) for part in ("weight", "bias"))
                module.add_module(name, PatchLinear(*parts))
            else:
                (self / name).fill(child)
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(self.tensor(name, parameter), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            is_computed = name in module._non_persistent_buffers_set
            setattr(module, name, buffer.to(device) if is_computed else self.tensor(name, buffer))

    def _is_quantised(self, name: str, linear: nn.Module) -> bool:
        return isinstance(self._weight(self.checkpoint.source, name, linear), Quantised)

    def _weight(self, checkpoint: Checkpoint, name: str, linear: nn.Module) -> Tensor | Quantised:
        return checkpoint.read_matrix(self.prefix + name, *linear.get_parameter("weight").shape)
