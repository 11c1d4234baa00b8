"""Turns a layer's experts into two stacks, whether a checkpoint has a module for each or tensors that hold them all.

A shard holds the same part of every expert's inner size.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.config.model import ExpertActivation, ExpertsConfig
from tokenmill.kernels.operands import Experts, Matrix, Norm
from tokenmill.kernels.quantised import Quantised
from tokenmill.layers.axis import Axis
from tokenmill.layers.blocks import Mixture, SharedExpert
from tokenmill.layers.sharded import SummedMixture
from tokenmill.models.loader import NOT_HELD, Weights
from tokenmill.weights.quantised.on_load import as_configured
from tokenmill.weights.quantised.stacking import dense, stack, without_order
from tokenmill.weights.window import StackShape


@dataclass(frozen=True)
class ExpertsLayout:
    """How a family's checkpoints spell a mixture."""

    router: str = "gate"
    # One expert's modules. The tensors that hold all are gate_up_proj and down_proj in every family.
    halves: tuple[str, str] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    bias: bool = False  # in the router and in every expert
    interleaved: bool = False  # gate_up_proj alternates gates and values
    transposed: bool = False  # those tensors are [experts, inputs, outputs], unless they are quantised


def mixture(
    weights: Weights,
    norm: Norm,
    layout: ExpertsLayout,
    activation: ExpertActivation,
    *,
    shared: SharedExpert | None = None,
    router_norm: Norm | None = None,
    scales: Tensor | None = None,
) -> Mixture:
    """`weights` are those of the module that holds the router and the experts."""
    config, kernels, shards = weights.config.experts, weights.kernels, weights.peers.shards
    assert config is not None
    reader = _Reader(weights / "experts", config, layout)

    def router() -> Matrix:
        (weight,) = weights.read_matrix(layout.router, weights.held(config.count), Axis.of(weights.config.hidden_size))
        bias = weights.read(f"{layout.router}.bias", config.count) if layout.bias else None
        return kernels.pack(dense(weight), bias) if weights.is_held else NOT_HELD

    scores, up, down = (weights.checkpoint.derive(make) for make in (router, reader.up, reader.down))
    for each in up, down:
        weights.offload.offer(each, "stack")
    experts = Experts(scores, up, down, activation, config.num_chosen, config.renormalised, router_norm, scales)
    if shards.size == 1:
        return Mixture(kernels, experts, norm, shared)
    return SummedMixture(kernels, experts, norm, shared, shards=shards)


class _Reader:
    def __init__(self, weights: Weights, config: ExpertsConfig, layout: ExpertsLayout) -> None:
        self._weights, self._layout, self._count = weights, layout, config.count
        self._hidden = Axis.of(weights.config.hidden_size)
        self._inner = Axis.shared_out(config.intermediate_size, weights.peers.shards)
        self._has_modules = weights.checkpoint.has_matrix(f"{weights.prefix}0.{layout.down}")

    def up(self) -> Matrix:
        if self._has_modules:
            weight, bias = self._from_modules(self._layout.halves, self._inner, self._hidden)
        else:
            weight, bias = self._from_tensor("gate_up_proj", 2 * self._inner.size, self._hidden.size)
            if self._weights.is_held and (self._layout.interleaved or not self._inner.is_whole):
                rows = self._gates_then_values()
                weight = weight.take_rows(rows) if isinstance(weight, Quantised) else weight[rows]
                bias = None if bias is None else bias[rows]
        return self._pack(weight, bias, range(self._hidden.size), gated=True)

    def down(self) -> Matrix:
        """Rows are read whole, since an activation order or a scale made on load may span the shards."""
        if self._has_modules:
            weight, bias = self._from_modules((self._layout.down,), self._hidden, Axis.of(self._inner.size))
        else:
            weight, bias = self._from_tensor("down_proj", self._hidden.size, self._inner.size)
        return self._pack(weight, bias if self._weights.peers.shards.is_first else None, self._inner.held[0])

    def _from_modules(
        self, names: tuple[str, ...], rows: Axis, columns: Axis
    ) -> tuple[Tensor | Quantised, Tensor | None]:
        weights, modules = self._weights, [f"{expert}.{name}" for expert in range(self._count) for name in names]
        parts = [part for module in modules for part in weights.read_matrix(module, weights.held(rows), columns)]
        bias = torch.cat([weights.read(f"{module}.bias", rows) for module in modules]) if self._layout.bias else None
        return stack(parts if weights.is_held else parts[:1], weights.kernels.device), bias

    def _from_tensor(self, name: str, outputs: int, inputs: int) -> tuple[Tensor | Quantised, Tensor | None]:
        weights, shape = self._weights, StackShape(self._count, outputs, inputs)
        (experts,) = weights.held(self._count).held
        weight = weights.checkpoint.read_stack(
            weights.prefix + name, shape, experts, transposed=self._layout.transposed
        )
        return weight, weights.read(f"{name}_bias", self._count, outputs).flatten() if self._layout.bias else None

    def _gates_then_values(self) -> Tensor:
        """This shard's rows of gate_up_proj, in the order of a stack."""
        (run,), size = self._inner.held, self._inner.size
        rows = torch.arange(self._count * 2 * size, device=self._weights.checkpoint.device)
        by_half = rows.view(-1, size, 2).mT if self._layout.interleaved else rows.view(-1, 2, size)
        return by_half[..., run.start : run.stop].flatten()

    def _pack(self, weight: Tensor | Quantised, bias: Tensor | None, columns: range, *, gated: bool = False) -> Matrix:
        if not self._weights.is_held:
            return NOT_HELD
        kernels = self._weights.kernels
        weight = as_configured(without_order(weight), self._weights.config, kernels.device)
        if isinstance(weight, Quantised):
            weight = weight.cropped(range(weight.shape[0]), columns)
        else:
            weight = weight[:, columns.start : columns.stop]
        return kernels.pack_stack(weight, bias, self._count, gated=gated)
