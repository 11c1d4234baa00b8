"""Times the C kernels part by part on a model's shapes, with random weights and no engine around them.

    python benchmarks/cpu_kernels.py --threads 2 --steps 1x1 16x1 1x128
    python benchmarks/cpu_kernels.py --code int4 --head-code int8 --adapters 8
    python benchmarks/cpu_kernels.py --context 4000 --steps 1x1 8x1 1x512 --cache e4m3
    python benchmarks/cpu_kernels.py --experts 128 --chosen 8 --hidden 2048 --inner 768 --layers 4 --code int4
    python benchmarks/cpu_kernels.py --delta --heads 16 --kv-heads 16 --head-size 128 --layers 18 --steps 1x1 1x128

A step of `SxT` has S sequences of T new tokens, which end their contexts. Each part runs for every layer in turn, so
weights come from memory as they do in a real step. The default shapes are SmolLM2-135M's. Times are the best of the
rounds.
With `--adapters`, every matrix of every layer has them, and the sequences take them in turn.
With `--experts`, each layer has that many MLPs of size `--inner`, with no adapters. Their GB/s count the experts that
tokens would use if they chose at random.
With `--delta`, a Gated DeltaNet takes the place of attention, with `--heads` of values and `--kv-heads` of keys.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.cpu import CpuKernels
from tokenmill.kernels.operands import (
    Adapters,
    AdapterSlots,
    AttentionSpec,
    Batch,
    DeltaSpec,
    Draws,
    Experts,
    Factors,
    KVCache,
    Matrix,
    Norm,
    Routing,
    StateSlots,
)
from tokenmill.kernels.quantised import BITS, Code, Quantised
from tokenmill.kernels.routing import RoutingLayout

BLOCK_SIZE = 16
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class Projection(NamedTuple):
    matrix: Matrix
    slots: AdapterSlots | None


class Mlp(NamedTuple):
    gate_up: Projection
    down: Projection


class Layer(NamedTuple):
    qkv: Projection
    out: Projection
    mlp: Mlp | Experts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", nargs="+", default=["1x1", "2x1", "4x1", "8x1", "16x1", "64x1", "1x128"])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--variant")
    parser.add_argument("--code", choices=BITS, help="quantises the layers")
    parser.add_argument("--head-code", choices=BITS, help="quantises the output layer")
    parser.add_argument("--cache", choices=FP8, help="quantises the KV cache")
    parser.add_argument("--delta", action="store_true", help="makes the layers recurrent")
    parser.add_argument("--context", type=int, help="by default 192 for decode, and for prefill its new tokens")
    options = {"group-size": 32, "adapters": 0, "rank": 16, "experts": 0, "chosen": 8}
    sizes = {"threads": 2, "rounds": 10, "layers": 30, "hidden": 576, "inner": 1536}
    for name, default in {**options, **sizes, "heads": 9, "kv-heads": 3, "head-size": 64, "vocab": 49152}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def make_batch(sequences: int, tokens: int, length: int) -> Batch:
    blocks = -(-length // BLOCK_SIZE)
    table_starts = torch.arange(sequences, dtype=torch.int32) * blocks
    positions = torch.arange(length - tokens, length, dtype=torch.int32)
    return Batch(
        token_ids=torch.zeros(sequences * tokens, dtype=torch.int32),
        positions=positions.repeat(sequences),
        slots=(table_starts[:, None] * BLOCK_SIZE + positions).flatten(),
        query_starts=torch.arange(sequences + 1, dtype=torch.int32) * tokens,
        context_lengths=torch.full((sequences,), length, dtype=torch.int32),
        table_starts=table_starts,
        block_table=torch.arange(sequences * blocks, dtype=torch.int32),
        num_decoding=torch.tensor([sequences if tokens == 1 else 0], dtype=torch.int32),
        has_prefill=tokens > 1,
    )


def make_routing(sequences: int, tokens: int, num_slots: int) -> Routing:
    layout = RoutingLayout(sequences * tokens, num_slots)
    words = np.empty(layout.num_words, np.int32)
    layout.write(words, np.arange(sequences).repeat(tokens) % num_slots)
    return layout.view(torch.from_numpy(words))


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.kernels = CpuKernels(getattr(torch, args.dtype), args.threads, args.variant)
        self.norm = Norm(torch.ones(args.hidden), 1e-5)
        query_size, kv_size = args.heads * args.head_size, args.kv_heads * args.head_size
        qkv_parts = (kv_size, kv_size, query_size, query_size) if args.delta else (query_size, kv_size, kv_size)
        self.qkv_size = sum(qkv_parts)
        mlps = max(args.experts, 1)
        shapes = [(self.qkv_size, args.hidden), (args.hidden, query_size)]
        shapes += [(mlps * 2 * args.inner, args.hidden), (mlps * args.hidden, args.inner)]
        qkv, out, gate_up, down = (self.random_weight(*shape, args.code) for shape in shapes)
        head = self.random_weight(args.vocab, args.hidden, args.head_code)
        start = time.perf_counter()
        self.layers = [
            Layer(
                self.projection(qkv, qkv_parts),
                self.projection(out, (args.hidden,)),
                self.mlp(gate_up, down),
            )
            for _ in range(args.layers)
        ]
        self.head = self.kernels.pack(head)
        print(f"{self.kernels.description}: packed in {time.perf_counter() - start:.2f} s")

    def random_weight(self, outputs: int, inputs: int, code: Code | None) -> Tensor | Quantised:
        if code is None:
            return 0.02 * torch.randn(outputs, inputs, dtype=self.kernels.dtype)
        codes = torch.randint(2 ** BITS[code], (outputs, inputs), dtype=torch.uint8)
        scales = 0.1 / 2 ** BITS[code] * torch.rand(outputs, -(-inputs // self.args.group_size))
        return Quantised(code, codes, scales, self.args.group_size)

    def mlp(self, gate_up: Tensor | Quantised, down: Tensor | Quantised) -> Mlp | Experts:
        args, kernels = self.args, self.kernels
        if not args.experts:
            return Mlp(self.projection(gate_up, (args.inner,) * 2, gated=True), self.projection(down, (args.hidden,)))
        router = kernels.pack(self.random_weight(args.experts, args.hidden, None))
        stacks = (
            kernels.pack_stack(gate_up, None, args.experts, gated=True),
            kernels.pack_stack(down, None, args.experts),
        )
        return Experts(router, *stacks, "silu", args.chosen, renormalised=True)

    def matmul_work(self, rows: int) -> tuple[float, float]:
        """The bytes of weights that a step's layers read, and their floating-point operations."""
        qkv, out, mlp = self.layers[0]
        shares = [(qkv.matrix, 1.0), (out.matrix, 1.0)]  # of each matrix, how much one token uses
        if isinstance(mlp, Experts):
            shares += [(mlp.router, 1.0), *((stack, mlp.num_chosen / mlp.count) for stack in (mlp.up, mlp.down))]
        else:
            shares += [(projection.matrix, 1.0) for projection in mlp]
        read = sum(matrix.data.nbytes * (1 - (1 - share) ** rows) for matrix, share in shares)
        operations = sum(2 * rows * matrix.outputs * matrix.inputs * share for matrix, share in shares)
        return len(self.layers) * read, len(self.layers) * operations

    def projection(self, weight: Tensor | Quantised, parts: tuple[int, ...], *, gated: bool = False) -> Projection:
        matrix, rank = self.kernels.pack(weight, gated=gated), self.args.rank
        if not self.args.adapters:
            return Projection(matrix, None)
        slots = self.kernels.allocate_adapters(matrix, parts, self.args.adapters, rank)
        factors = [Factors(0.02 * torch.randn(rank, matrix.inputs), 0.02 * torch.randn(part, rank)) for part in parts]
        for slot in range(self.args.adapters):
            self.kernels.fill_slot(slots, slot, factors)
        return Projection(matrix, slots)

    def milliseconds(self, rows: int, part: Callable[[], object]) -> float:
        recorder = self.kernels.recorder()
        # One thread's own clock leaves out whatever else the machine is doing.
        clock = time.thread_time if self.args.threads == 1 else time.perf_counter
        times = []
        for _ in range(self.args.rounds + 1):
            start = clock()
            recorder.run("part", rows, part)
            times.append(clock() - start)
        return 1000 * min(times)

    def filled_cache(self, spec: AttentionSpec, batch: Batch) -> KVCache:
        cache = self.kernels.allocate_cache(spec, len(batch.block_table), BLOCK_SIZE, FP8.get(self.args.cache))
        cache.keys[:], cache.values[:] = torch.randn(cache.keys.shape[1:]), torch.randn(cache.values.shape[1:])
        return cache

    def attention(self, qkv: Tensor, batch: Batch) -> Callable[[], object]:
        args = self.args
        angles = torch.rand(int(batch.context_lengths[0]), args.head_size // 2)
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
        spec = AttentionSpec(args.heads, args.kv_heads, args.head_size, args.head_size**-0.5, rotary)
        caches = [self.filled_cache(spec, batch) for _ in self.layers]

        def part() -> None:
            for cache in caches:
                self.kernels.attend(qkv, spec, cache, batch)

        return part

    def recurrence(self, qkvz: Tensor, batch: Batch) -> Callable[[], object]:
        """Each sequence has one slot, which it reads and then overwrites."""
        heads, size = self.args.heads, self.args.head_size
        weights = torch.randn(4, qkvz.shape[1] - heads * size), torch.rand(heads), torch.randn(heads)
        spec = DeltaSpec(self.args.kv_heads, heads, size, size, *weights, Norm(torch.ones(size), 1e-6))
        reads, writes = torch.arange(len(batch.context_lengths), dtype=torch.int32), torch.full_like(batch.slots, -1)
        writes[batch.query_starts[1:] - 1] = reads
        batch, steps = replace(batch, states=StateSlots(reads, writes)), torch.randn(len(qkvz), 2 * heads)
        all_states = [self.kernels.allocate_states(spec, len(reads), torch.float32) for _ in self.layers]
        for states in all_states:
            states.matrices.zero_(), states.tails.zero_()

        def part() -> None:
            for states in all_states:
                self.kernels.recur(qkvz, steps, spec, states, batch)

        return part

    def time_step(self, sequences: int, tokens: int) -> dict[str, float]:
        args, kernels, rows = self.args, self.kernels, sequences * tokens
        length = max(args.context or (192 if tokens == 1 else 0), tokens)
        batch = make_batch(sequences, tokens, length)
        x, qkv = torch.randn(rows, args.hidden), torch.randn(rows, self.qkv_size)
        attended, logits = torch.randn(rows, args.heads * args.head_size), 3 * torch.randn(sequences, args.vocab)
        ones, zeros = torch.ones(sequences), torch.zeros(sequences, dtype=torch.int32)
        draws = Draws(0.8 * ones, 0.95 * ones, 0 * ones, zeros, zeros, zeros, torch.arange(sequences).int())
        drawn = zeros.clone()
        routing = make_routing(sequences, tokens, max(args.adapters, 1))

        def project(x: Tensor, projection: Projection, **options: Any) -> Tensor:
            adapters = None if projection.slots is None else Adapters(projection.slots, routing)
            return kernels.linear(x, projection.matrix, adapters=adapters, **options)

        def matmuls() -> Tensor:
            for layer in self.layers:
                project(x, layer.qkv, norm=self.norm)
                project(attended, layer.out, residual=x)
                if isinstance(layer.mlp, Experts):
                    kernels.mix_experts(x, layer.mlp, batch, norm=self.norm, residual=x)
                else:
                    inner = project(x, layer.mlp.gate_up, norm=self.norm, activation="silu")
                    project(inner, layer.mlp.down, residual=x)
            return x

        def sampling() -> Tensor:
            kernels.sample(logits, draws, drawn)
            return drawn

        mixer = self.recurrence if args.delta else self.attention
        return {
            "matmuls": self.milliseconds(rows, matmuls),
            mixer.__name__: self.milliseconds(rows, mixer(qkv, batch)),
            "logits": self.milliseconds(sequences, lambda: kernels.logits(x, self.head, norm=self.norm)),
            "sampling": self.milliseconds(sequences, sampling),
        }


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(1)
    bench = Bench(args)
    for step in args.steps:
        sequences, tokens = map(int, step.split("x"))
        times = bench.time_step(sequences, tokens)
        rows, nanoseconds = sequences * tokens, 1e6 * times["matmuls"]
        read, operations = bench.matmul_work(rows)
        print(
            f"{step:>6} {1000 * rows / sum(times.values()):6.0f} tokens/s ",
            *(f"{part} {milliseconds:6.2f} ms " for part, milliseconds in times.items()),
            f"(matmuls: {read / nanoseconds:.1f} GB/s, {operations / nanoseconds:.0f} GFLOP/s)",
        )


if __name__ == "__main__":
    main()
