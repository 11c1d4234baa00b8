"""Times a batch whose requests use several adapters against the same batch on the base model, as a line of JSON."""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import cpu
import gpu
import torch
import workloads
from safetensors.torch import save_file
from worker import Worker

from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs

SETUPS = {
    "cpu": (cpu.MODEL | {"device": "cpu"}, cpu.BATCH),
    "gpu": (gpu.OPTIONS | {"model": str(gpu.MODELS / "llama3-8b")}, gpu.THROUGHPUT),
}


def linear_shapes(model):
    """(outputs, inputs) of each linear module in a layer of a Llama."""
    hidden, inner = model.hidden_size, model.intermediate_size
    queries, keys = model.num_heads * model.head_size, model.num_kv_heads * model.head_size
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def write_adapter(folder, model, rank, seed):
    """In PEFT's format. Each layer has the same random factors, which take the same time as different ones."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for module, (outputs, inputs) in linear_shapes(model).items():
        for name, shape in ("lora_A", (rank, inputs)), ("lora_B", (outputs, rank)):
            factor = (0.01 * torch.randn(shape, generator=generator)).bfloat16()
            for layer in range(model.num_layers):
                tensors[f"base_model.model.model.layers.{layer}.{module}.{name}.weight"] = factor.clone()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [module.partition(".")[2] for module in linear_shapes(model)]
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def measure(options, batches, repeat):
    """The batches take turns in one engine, so that a drift in the machine's speed touches each alike."""
    rates = {name: [] for name in batches}
    with Worker("tokenmill", options) as worker:
        for requests in batches.values():
            worker.seconds([each | short for each, short in zip(requests, workloads.warm_up(requests), strict=True)])
        for _ in range(repeat):
            for name, requests in batches.items():
                rates[name].append(worker.batch_rate(requests))
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=SETUPS)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeat", type=int, default=3, help="timed runs of each batch; the median is reported")
    parser.add_argument("--requests", type=int, help="use only this many of the workload's requests")
    args = parser.parse_args()
    if args.device == "cpu":
        os.sched_setaffinity(0, cpu.CORES)
    options, workload = SETUPS[args.device]
    model, base = resolve(EngineArgs(**options)).model, workload[: args.requests]

    with tempfile.TemporaryDirectory() as root:
        adapters = [(f"adapter-{n}", n, str(Path(root, str(n)))) for n in range(1, args.adapters + 1)]
        for _, number, folder in adapters:
            write_adapter(Path(folder), model, args.rank, seed=number)
        adapted = [request | {"adapter": adapters[index % len(adapters)]} for index, request in enumerate(base)]
        lora = {"enable_lora": True, "max_loras": args.adapters, "max_lora_rank": args.rank}
        rates = measure(options | lora, {"base": base, "adapters": adapted}, args.repeat)

    medians = {name: statistics.median(values) for name, values in rates.items()}
    line = {"device": args.device, "model": Path(options["model"]).name, "adapters": args.adapters, "rank": args.rank}
    line |= {f"{name}_tok_s": round(rate, 1) for name, rate in medians.items()}
    line["ratio"] = round(medians["adapters"] / medians["base"], 3)
    print(json.dumps(line | {"runs": {name: [round(rate, 1) for rate in values] for name, values in rates.items()}}))


if __name__ == "__main__":
    main()
