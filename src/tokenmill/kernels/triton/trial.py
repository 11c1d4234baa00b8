"""Holds the Triton kernels against the reference at a model's own sizes, for cards that Triton has dropped."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AttentionSpec, Batch, Draws, Norm
from tokenmill.kernels.reference import ReferenceKernels

TOLERANCE = 0.03  # of a result's norm: well above 16-bit rounding, far below a miscompiled kernel
CONTEXT = 150  # several tiles, and several parts for decode


def first_wrong_operation(kernels: Kernels, model: ModelConfig, block_size: int) -> str | None:
    reference = ReferenceKernels(kernels.device, kernels.dtype)
    with kernels.active():
        pairs = zip(_results(kernels, model, block_size), _results(reference, model, block_size), strict=True)
        for (name, actual), (_, expected) in pairs:
            tolerance = TOLERANCE if actual.is_floating_point() else 0
            if not (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm():
                return name
    return None


def _results(kernels: Kernels, model: ModelConfig, block_size: int) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(kernels.device, dtype)

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=kernels.device)

    def tokens_at(positions: range, *, decoding: bool) -> Batch:
        places, blocks = ints(*positions), ints(*range(CONTEXT))
        starts, length = ints(0, len(positions)), ints(positions.stop)
        return Batch(places, places, places, starts, length, ints(0), blocks, ints(decoding), not decoding)

    x, size = normal(3, model.hidden_size), model.hidden_size
    yield "the embedding", kernels.embed(kernels.pack(x), ints(2, 0))
    yield "RMSNorm", kernels.normalize(x, Norm(normal(size), 1e-5))
    yield "LayerNorm", kernels.normalize(x, Norm(normal(size), 1e-5, normal(size), centered=True))
    gated = kernels.pack(normal(64, size) * size**-0.5, gated=True)
    yield "the activation", kernels.linear(x, gated, activation=model.activation)

    rotary = normal(CONTEXT + 1, model.rotary.size, dtype=torch.float32).cos() if model.rotary else None
    spec = AttentionSpec(model.num_heads, model.num_kv_heads, model.head_size, model.head_size**-0.5, rotary)
    cache = kernels.allocate_cache(spec, CONTEXT // block_size + 1, block_size)
    qkv = normal(CONTEXT + 1, (model.num_heads + 2 * model.num_kv_heads) * model.head_size)
    yield "prefill", kernels.attend(qkv[:CONTEXT], spec, cache, tokens_at(range(CONTEXT), decoding=False))
    yield "decode", kernels.attend(qkv[CONTEXT:], spec, cache, tokens_at(range(CONTEXT, CONTEXT + 1), decoding=True))

    settings = [[0, 0.8, 1, 1], [1, 0.9, 1, 0.8], [0, 0, 0.1, 0]]  # temperature, top_p and min_p of four rows
    temperature, top_p, min_p = torch.tensor(settings, dtype=torch.float32, device=kernels.device)
    draws, drawn = Draws(temperature, top_p, min_p, ints(0, 0, 0, 20), *[ints(1, 2, 3, 4)] * 3), ints(0, 0, 0, 0)
    kernels.sample(3 * normal(4, model.vocab_size, dtype=torch.float32), draws, drawn)
    yield "the sampler", drawn
