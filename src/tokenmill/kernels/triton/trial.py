"""Holds the Triton kernels against the reference at a model's own sizes, for cards that Triton has dropped."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tokenmill.config.model import ModelConfig
from tokenmill.config.quantisation_scheme import Scheme, on_load_scheme
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import (
    Adapters,
    AttentionSpec,
    Batch,
    CacheKind,
    DeltaSpec,
    Draws,
    Experts,
    Factors,
    Norm,
    StateSlots,
)
from tokenmill.kernels.quantised import BITS, Code, Quantised
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.kernels.routing import RoutingLayout

TOLERANCE = 0.03  # of a result's norm: well above 16-bit rounding, far below a miscompiled kernel
CONTEXT = 150  # several tiles, and several parts for decode


def first_wrong_operation(kernels: Kernels, model: ModelConfig, kind: CacheKind) -> str | None:
    reference = ReferenceKernels(kernels.device, kernels.dtype)
    with kernels.active():
        pairs = zip(_results(kernels, model, kind), _results(reference, model, kind), strict=True)
        for (name, actual), (_, expected) in pairs:
            tolerance = TOLERANCE if actual.is_floating_point() else 0
            if not (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm():
                return name
    return None


def _results(kernels: Kernels, model: ModelConfig, kind: CacheKind) -> Iterator[tuple[str, Tensor]]:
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

    slots, layout = kernels.allocate_adapters(gated, [32, 32], 1, 16), RoutingLayout(len(x), 1)
    kernels.fill_slot(slots, 0, [Factors(normal(4, size).cpu() * size**-0.5, normal(32, 4).cpu()), None])
    layout.write(words := np.empty(layout.num_words, np.int32), np.array([0, -1, 0]))
    adapters = Adapters(slots, layout.view(ints(*words)))
    yield "adapters", kernels.linear(x, gated, activation=model.activation, adapters=adapters)
    for scheme in _schemes(model):
        matrix = kernels.pack(_random_matrix(scheme, size, generator), gated=True)
        for tokens in (3, 200):  # on the codes, and unpacked
            yield f"{scheme.code} weights", kernels.linear(normal(tokens, size), matrix, activation=model.activation)

    yield "the norm after a block", kernels.add_normalized(x.clone(), x, Norm(normal(size), 1e-5))
    yield "the soft cap", kernels.scale(x.clone(), 2.0, soft_cap=3.0)
    if model.experts:
        plain = normal(64, size) * size**-0.5
        for up in plain, *(_random_matrix(scheme, size, generator) for scheme in _schemes(model)):
            stacks = kernels.pack_stack(up, None, 2, gated=True), kernels.pack_stack(normal(2 * size, 16), None, 2)
            experts = Experts(
                kernels.pack(normal(2, size) * size**-0.5), *stacks, model.activation, 2, renormalised=True
            )
            yield "experts", kernels.mix_experts(x, experts, tokens_at(range(len(x)), decoding=False))

    prompt, last = tokens_at(range(CONTEXT), decoding=False), tokens_at(range(CONTEXT, CONTEXT + 1), decoding=True)
    kinds = dict.fromkeys((window, *model.heads_of(layer)) for layer, window in enumerate(model.windows))
    for window, kv_heads, head_size in kinds:
        rotated = min(model.rotary.size, head_size) if model.rotary else 0
        rotary = normal(CONTEXT + 1, rotated, dtype=torch.float32).cos() if rotated else None
        spec = AttentionSpec(model.num_heads, kv_heads, head_size, head_size**-0.5, rotary, soft_cap=model.score_cap)
        if window is not None:
            spec = replace(spec, window=CONTEXT // 2, sinks=normal(model.num_heads, dtype=torch.float32))
        cache = kernels.allocate_cache(spec, CONTEXT // kind.block_size + 1, *kind)
        qkv = normal(CONTEXT + 1, sum(spec.widths))
        yield "prefill", kernels.attend(qkv[:CONTEXT], spec, cache, prompt)
        yield "decode", kernels.attend(qkv[CONTEXT:], spec, cache, last)

    if model.recurrent:
        key, value = model.recurrent.key_size, model.recurrent.value_size
        taps = normal(model.recurrent.convolution_width, 2 * key + value, dtype=torch.float32)
        rate, bias = normal(2, 4, dtype=torch.float32).abs()[:, :1]
        delta = DeltaSpec(1, 1, key, value, taps, rate, bias, Norm(normal(value), 1e-5))
        states = kernels.allocate_states(delta, 1, torch.float32)
        for read in (-1, 0):
            batch = replace(tokens_at(range(3), decoding=False), states=StateSlots(ints(read), ints(-1, -1, 0)))
            yield "Gated DeltaNet", kernels.recur(normal(3, 2 * (key + value)), normal(3, 2), delta, states, batch)

    settings = [[0, 0.8, 1, 1], [1, 0.9, 1, 0.8], [0, 0, 0.1, 0]]  # temperature, top_p and min_p of four rows
    temperature, top_p, min_p = torch.tensor(settings, dtype=torch.float32, device=kernels.device)
    draws, drawn = Draws(temperature, top_p, min_p, ints(0, 0, 0, 20), *[ints(1, 2, 3, 4)] * 3), ints(0, 0, 0, 0)
    kernels.sample(3 * normal(4, model.vocab_size, dtype=torch.float32), draws, drawn)
    yield "the sampler", drawn


def _schemes(model: ModelConfig) -> list[Scheme]:
    stored = model.quantisation.schemes if model.quantisation else []
    made = [on_load_scheme(model.quantise_to, is_head=each) for each in (False, True) if model.quantise_to]
    return [scheme for scheme in dict.fromkeys([*stored, *made]) if scheme and scheme.code in BITS]


def _random_matrix(scheme: Scheme, inputs: int, generator: torch.Generator) -> Quantised:
    def integers(*shape: int) -> Tensor:  # the largest of 7 bits is NaN in FP8
        return torch.randint(min(2**scheme.bits, 127), shape, generator=generator, dtype=torch.uint8, device="cpu")

    group_size = scheme.group_size or inputs
    shape = (64, -(-inputs // group_size))
    scales = (integers(*shape) + 1) * 4.0**-scheme.bits * inputs**-0.5
    zeros = None if scheme.symmetric else integers(*shape)
    return Quantised(cast(Code, scheme.code), integers(64, inputs), scales.float(), group_size, zeros)
