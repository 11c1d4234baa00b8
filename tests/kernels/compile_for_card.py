"""Compiles, with no GPU, every kernel that a card would launch: python -m tests.kernels.compile_for_card [CARD ...]

It is a program of its own because a process has either Triton's compiler or its interpreter.
"""

import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tests.kernels.batches import ints, make_batch, make_draws, make_shared
from tests.kernels.cards import CARDS, KIB
from tests.kernels.quantised import make_routing, random_quantised
from tokenmill.kernels.cuda import batch_matmul, dense_matmul, matmul, prefill
from tokenmill.kernels.cuda.codes import Codes
from tokenmill.kernels.cuda.sources import Finish
from tokenmill.kernels.operands import Adapters, AttentionSpec, DeltaSpec, Experts, Norm, StateSlots
from tokenmill.kernels.triton import TritonKernels
from tokenmill.kernels.triton.card import Card


class CompilingCard(Card):
    def launch(self, kernel, grid, *args, **options):
        tuning = {name: options.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in options}
        values = dict(zip(kernel.arg_names, args, strict=False)) | options
        signature, constants, hints = {}, {}, {}
        for index, parameter in enumerate(kernel.params):
            value = values[parameter.name]
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = mangle_type(value)
                is_round = isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize
                if isinstance(value, torch.Tensor) or is_round:
                    hints[index,] = [["tt.divisibility", 16]]
        source = ASTSource(kernel, signature, constants, hints)
        shared = triton.compile(source, GPUTarget("cuda", self.capability, 32), tuning).metadata.shared
        print(f"{self.name}: {kernel.__name__} {options.get('PADDED', '')} takes {shared} bytes of shared memory")
        assert shared <= self.shared_bytes, f"{kernel.__name__} with {options} needs {shared} bytes"


def compile_attention(kernels, size, group, *, few_sequences, cache_dtype=None, **traits):
    norm = Norm(torch.ones(size, dtype=kernels.dtype), 1e-5)
    spec = AttentionSpec(8 * group, 8, size, 1.0, torch.zeros(8, size), norm, norm, **traits)
    cache = kernels.allocate_cache(spec, 1, 64, cache_dtype)
    for runs in [[range(2)], [range(1)] * 64] if few_sequences else [[range(2)] * 64]:
        batch = make_batch(runs, [[0]] * len(runs), 64, "cpu", num_decoding=len(runs) * (len(runs[0]) == 1))
        if len(runs) > 1:
            batch = replace(batch, shared=make_shared([([0, 1], 64)], batch))
        batch = replace(batch, ahead=batch.slots)
        qkv = torch.zeros(len(batch.slots), sum(spec.widths), dtype=kernels.dtype)
        for _layer in range(2):
            kernels.attend(qkv, spec, cache, batch)


def compile_small_kernels(kernels):
    x, gain = torch.zeros(2, 4096, dtype=kernels.dtype), torch.ones(4096, dtype=kernels.dtype)
    kernels.fill_pending(ints([0]), ints([0]))
    kernels.take_rows(x, ints([0]), x)
    kernels.normalize(x, Norm(gain, 1e-5, gain, centered=True))
    kernels.linear(x, kernels.pack(x, gain[:2], gated=True), activation="gelu")
    kernels.add_normalized(x, x, Norm(gain, 1e-5))
    kernels.scale(x, 2.0, soft_cap=30.0)
    kernels.multiply(x, x, range(1), sigmoid=True)
    kernels.mask(torch.zeros(1, 151_936), torch.zeros(1, 4748, dtype=torch.int32), ints([0]))
    kernels.log_softmax(torch.zeros(1, 151_936))
    kernels.sample(torch.zeros(1, 151_936), make_draws([{}], "cpu"), ints([0]))


def compile_quantised_and_adapted(kernels):
    cases = [(3, "int4", 128, {"zeros": True}), (600, "fp4", 16, {}), (100, "int8", 32, {})]
    if kernels.card.multiplies_fp8(kernels.dtype):
        cases.append((600, "fp8", 128, {"fp8_inputs": True}))
    for tokens, code, group_size, options in cases:
        matrix = kernels.pack(random_quantised(256, 256, code, group_size, **options), gated=True)
        slots = kernels.allocate_adapters(matrix, [128, 128], 1, 16)
        adapters = Adapters(slots, make_routing([0] * tokens, 1, "cpu")) if code in ("int4", "fp4") else None
        kernels.linear(torch.zeros(tokens, 256, dtype=kernels.dtype), matrix, activation="silu", adapters=adapters)


def compile_experts(kernels):
    kernels.logits = lambda x, router, norm: torch.zeros(len(x), router.outputs)  # cuBLAS's, which needs a card

    def stack(outputs, inputs, code, **options):
        shape = (8 * outputs, inputs)
        weight = random_quantised(*shape, *code, fp8_inputs=code[0] == "fp8") if code else torch.zeros(shape)
        return kernels.pack_stack(weight, torch.zeros(8 * outputs), 8, **options)

    for code in None, ("fp4", 32), ("fp8", 128):
        up, down = stack(512, 256, code, gated=True), stack(256, 256, code)
        experts = Experts(kernels.pack(torch.zeros(8, 256)), up, down, "clamped_swiglu", 2, renormalised=True)
        for tokens in (70, 150, 600):
            batch = make_batch([range(tokens)], [[0] * 10], 64, "cpu")
            kernels.mix_experts(torch.zeros(tokens, 256, dtype=kernels.dtype), experts, batch)


def compile_delta(kernels):
    gain, rates = torch.ones(128, dtype=kernels.dtype), torch.zeros(32)
    spec = DeltaSpec(16, 32, 128, 128, torch.zeros(4, 8192), rates, rates, Norm(gain, 1e-6))
    batch = replace(make_batch([range(40)], [[0]], 64, "cpu"), states=StateSlots(ints([0]), ints([0] * 40)))
    qkvz, steps = torch.zeros(40, 12288, dtype=kernels.dtype), torch.zeros(40, 64, dtype=kernels.dtype)
    kernels.recur(qkvz, steps, spec, kernels.allocate_states(spec, 1, torch.float32), batch)


def compile_cuda_matmuls(card):
    every_kind = [Codes(True), Codes(False), Codes(False, 4, False, 1, True), Codes(True, 8, False, 4, True)]
    for index, codes in enumerate([*every_kind, Codes(True, 4, True, 8), Codes(False, 8, True)]):
        shapes = [
            (28672, 4096, 2, codes.bf16, Finish(codes.bf16, True, "silu", gated=True)),
            (1000, 14344, 1, False, Finish(codes.bf16, False, "gelu", residual=True)),
        ]
        version = matmul.Version(codes, *shapes[index % 2])
        assert matmul.compile_version(card, version, card.capability)
        assert matmul.shared_bytes(version, matmul.choose_tiling(card, version)) <= card.shared_bytes
        finish = Finish(codes.bf16, True, "clamped_swiglu", gated=True) if index % 2 else Finish(codes.bf16)
        version = matmul.Version(codes, 2880, 2880, 1 + index // 3, False, finish, experts=32, chosen=4)
        assert matmul.compile_version(card, version, card.capability)
        assert matmul.shared_bytes(version, matmul.choose_tiling(card, version)) <= card.shared_bytes
        if codes.bits < 16:
            tiling, _ = batch_matmul.choose_tiling(card, codes, 256, 28672, 4096)
            assert tiling.stages >= 2 + tiling.wgmma and batch_matmul.shared_bytes(codes, tiling) <= card.shared_bytes
            assert batch_matmul.compile_version(card, codes, tiling, index % 2 == 0, card.capability)


def compile_for_hopper(card):
    shapes = [(28672, 4096, Finish(True, True, "silu", gated=True)), (4096, 14336, Finish(False, residual=True))]
    for tokens in (20, 128, 256):
        for outputs, inputs, finish in shapes:
            tiling = dense_matmul.choose_tiling(card, tokens, outputs, inputs)
            assert tiling.shared_bytes <= card.shared_bytes
            assert dense_matmul.compile_version(card, finish, tiling, card.capability)
    for version in prefill.Version(True, 8, 4, 128, 32), prefill.Version(False, 1, 7, 64, 48, mantissa=3):
        assert prefill.compile_version(card, version, card.capability)


def compile_deterministic(kernels):
    compile_attention(kernels, 128, 4, few_sequences=False)
    matrix = kernels.pack(torch.zeros(32768, 256), gated=True)
    for tokens in (1, 300):
        kernels.linear(torch.zeros(tokens, 256, dtype=kernels.dtype), matrix, activation="silu")


def main(name):
    card = CompilingCard(name, **CARDS[name], recent_stack=True)
    cpu, capability = torch.device("cpu"), card.capability
    half = TritonKernels(cpu, torch.bfloat16 if capability >= 80 else torch.float16, card)
    compile_small_kernels(half)
    compile_quantised_and_adapted(half)
    for size in (128, 256) if capability >= 80 else (64, 256):  # the largest head of each tiling
        compile_attention(half, size, 4, few_sequences=capability >= 80)
    compile_attention(half, 128, 4, few_sequences=capability >= 80, cache_dtype=torch.float8_e4m3fn)
    traits = {"window": 1024, "soft_cap": 50.0, "sinks": torch.zeros(16)}
    compile_attention(half, 256, 2, few_sequences=capability >= 80, **traits)
    if capability >= 80:
        compile_attention(half, 512, 2, few_sequences=True, projections="qk", normed_values=True, looks_ahead=True)
    compile_attention(half, 64, 2, few_sequences=False, projections="q", gated=True)
    compile_experts(half)
    compile_delta(half)
    compile_deterministic(TritonKernels(cpu, half.dtype, replace(card, deterministic=True)))
    if card.shared_bytes < 100 * KIB:  # float32 has one tiling for every card
        compile_attention(TritonKernels(cpu, torch.float32, card), 256, 4, few_sequences=False)
    if capability >= 80:
        compile_cuda_matmuls(card)
    if capability == 90:
        compile_for_hopper(card)


if __name__ == "__main__":
    for name in sys.argv[1:] or CARDS:
        main(name)
