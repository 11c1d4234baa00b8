"""Times the C kernels part by part on a model's shapes, with random weights and no engine around them.

    python benchmarks/cpu_kernels.py --threads 2 --steps 1x1 16x1 1x128

A step of `SxT` has S sequences of T new tokens. Each part runs for every layer in turn, so weights come from memory as
they do in a real step. The default shapes are SmolLM2-135M's. Times are the best of the rounds.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.cpu import CpuKernels
from tokenmill.kernels.operands import AttentionSpec, Batch, Draws, KVCache, Matrix, Norm

BLOCK_SIZE = 16


class Layer(NamedTuple):
    qkv: Matrix
    out: Matrix
    gate_up: Matrix
    down: Matrix


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", nargs="+", default=["1x1", "2x1", "4x1", "8x1", "16x1", "64x1", "1x128"])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--variant")
    sizes = {"threads": 2, "rounds": 10, "context": 192, "layers": 30, "hidden": 576, "inner": 1536}
    for name, default in {**sizes, "heads": 9, "kv-heads": 3, "head-size": 64, "vocab": 49152}.items():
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


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.kernels = CpuKernels(getattr(torch, args.dtype), args.threads, args.variant)
        self.norm = Norm(torch.ones(args.hidden), 1e-5)
        self.qkv_size = (args.heads + 2 * args.kv_heads) * args.head_size
        shapes = [(self.qkv_size, args.hidden), (args.hidden, args.heads * args.head_size)]
        shapes += [(2 * args.inner, args.hidden), (args.hidden, args.inner), (args.vocab, args.hidden)]
        qkv, out, gate_up, down, head = (0.02 * torch.randn(shape, dtype=self.kernels.dtype) for shape in shapes)
        pack, start = self.kernels.pack, time.perf_counter()
        self.layers = [Layer(pack(qkv), pack(out), pack(gate_up, gated=True), pack(down)) for _ in range(args.layers)]
        self.head = pack(head)
        print(f"{self.kernels.description}: packed in {time.perf_counter() - start:.2f} s")

    def milliseconds(self, rows: int, part: Callable[[], Tensor]) -> float:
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
        cache = self.kernels.allocate_cache(spec, len(batch.block_table), BLOCK_SIZE)
        cache.keys[:], cache.values[:] = torch.randn(cache.keys.shape[1:]), torch.randn(cache.values.shape[1:])
        return cache

    def time_step(self, sequences: int, tokens: int) -> dict[str, float]:
        args, kernels, rows = self.args, self.kernels, sequences * tokens
        length = args.context if tokens == 1 else tokens
        batch = make_batch(sequences, tokens, length)
        angles = torch.rand(length, args.head_size // 2)
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
        spec = AttentionSpec(args.heads, args.kv_heads, args.head_size, args.head_size**-0.5, rotary)
        caches = [self.filled_cache(spec, batch) for _ in self.layers]
        x, qkv = torch.randn(rows, args.hidden), torch.randn(rows, self.qkv_size)
        attended, logits = torch.randn(rows, args.heads * args.head_size), 3 * torch.randn(sequences, args.vocab)
        ones, zeros = torch.ones(sequences), torch.zeros(sequences, dtype=torch.int32)
        draws = Draws(0.8 * ones, 0.95 * ones, 0 * ones, zeros, zeros, zeros, torch.arange(sequences).int())
        drawn = zeros.clone()

        def matmuls() -> Tensor:
            for layer in self.layers:
                kernels.linear(x, layer.qkv, norm=self.norm)
                kernels.linear(attended, layer.out, residual=x)
                inner = kernels.linear(x, layer.gate_up, norm=self.norm, activation="silu")
                kernels.linear(inner, layer.down, residual=x)
            return x

        def attention() -> Tensor:
            for cache in caches:
                kernels.attend(qkv, spec, cache, batch)
            return qkv

        def sampling() -> Tensor:
            kernels.sample(logits, draws, drawn)
            return drawn

        return {
            "matmuls": self.milliseconds(rows, matmuls),
            "attention": self.milliseconds(rows, attention),
            "logits": self.milliseconds(sequences, lambda: kernels.logits(x, self.head, norm=self.norm)),
            "sampling": self.milliseconds(sequences, sampling),
        }


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(1)
    bench = Bench(args)
    weights = sum(matrix.outputs * matrix.inputs for layer in bench.layers for matrix in layer)
    for step in args.steps:
        sequences, tokens = map(int, step.split("x"))
        times = bench.time_step(sequences, tokens)
        rows, per_nanosecond = sequences * tokens, weights / times["matmuls"] / 1e6
        print(
            f"{step:>6} {1000 * rows / sum(times.values()):6.0f} tokens/s ",
            *(f"{part} {milliseconds:6.2f} ms " for part, milliseconds in times.items()),
            f"(matmuls: {bench.kernels.dtype.itemsize * per_nanosecond:.1f} GB/s,",
            f"{2 * rows * per_nanosecond:.0f} GFLOP/s)",
        )


if __name__ == "__main__":
    main()
