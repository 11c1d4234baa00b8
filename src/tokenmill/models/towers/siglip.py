"""SmolVLM's encoder layers as our own, for a CPU, where they are nearly all of a picture's time.

Norms, activations and residuals then join the matmuls, and torch's threads never wake between our kernels' calls.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from tokenmill.config.families.common import ACTIVATIONS
from tokenmill.kernels.operands import AttentionSpec, Batch, Norm
from tokenmill.layers.blocks import Attention, DecoderLayer, Mlp
from tokenmill.layers.linear import Linear
from tokenmill.models.towers.weights import TowerWeights

_BLOCK_SIZE = 16


class FusedEncoder(nn.Module):
    """Takes one whole tile. As in runner/encoder.py, all layers share one cache."""

    def __init__(self, theirs: Any, weights: TowerWeights) -> None:
        super().__init__()
        config = theirs.config
        heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        spec = AttentionSpec(heads, heads, size, size**-0.5, causal=False)
        self._layers = [_layer(each, spec, weights / f"layers.{index}") for index, each in enumerate(theirs.layers)]
        length = (config.image_size // config.patch_size) ** 2
        self._cache = weights.kernels.allocate_cache(spec, -(-length // _BLOCK_SIZE), _BLOCK_SIZE)
        counting, ends = torch.arange(length, dtype=torch.int32), torch.tensor([0, length], dtype=torch.int32)
        self._batch = Batch(counting, counting, counting, ends, ends[1:], ends[:1], counting, ends[:1], True)

    def forward(self, inputs_embeds: Tensor, **_: object) -> Any:
        (hidden,) = inputs_embeds.contiguous()
        for layer in self._layers:
            hidden = layer(hidden, self._cache, self._batch)
        return BaseModelOutput(hidden[None])


def _layer(theirs: Any, spec: AttentionSpec, weights: TowerWeights) -> DecoderLayer:
    def norm(name: str) -> Norm:
        module = theirs.get_submodule(name)
        gain, bias = (weights.tensor(f"{name}.{part}", module.weight) for part in ("weight", "bias"))
        return Norm(gain, module.eps, bias, centered=True)

    def linear(*names: str, **around: Any) -> Linear:
        return Linear(weights.kernels, weights.matrix(theirs, *names), **around)

    qkv = linear(*(f"self_attn.{part}_proj" for part in "qkv"), norm=norm("layer_norm1"))
    up = linear("mlp.fc1", norm=norm("layer_norm2"), activation=ACTIVATIONS.normalise(theirs.mlp.config.hidden_act))
    return DecoderLayer(Attention(weights.kernels, qkv, spec, linear("self_attn.out_proj")), Mlp(up, linear("mlp.fc2")))
