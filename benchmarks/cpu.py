"""Times Tokenmill, llama.cpp and vLLM in turn on two cores, and prints a line of JSON for each engine."""

import argparse
import json
import os
import statistics
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import workloads
from llama_cpp import LlamaCpp
from worker import Worker

MODEL = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CORES = sorted(os.sched_getaffinity(0))[:2]
SINGLE = (128, 128)
BATCH = workloads.batch(64, (32, 256), (32, 128))


def vllm_settings(peers):
    """Its best dtype and environment."""
    # On a processor with no BF16 arithmetic, vLLM is several times faster in float32.
    dtype = "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "float32"
    environment = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "LD_PRELOAD": str(peers / "vllm/lib/libiomp5.so"),
    }
    return dtype, environment


def start_vllm(peers, **options):
    dtype, environment = vllm_settings(peers)
    return Worker("vllm", MODEL | {"dtype": dtype} | options, python=peers / "vllm/bin/python", environment=environment)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "peers", type=Path, nargs="?", help="where peers/install_cpu.sh installed; without it, Tokenmill alone"
    )
    parser.add_argument(
        "--rounds", type=int, default=5, help="of the single request and the start; medians are reported"
    )
    parser.add_argument("--batch-rounds", type=int, default=3)
    args = parser.parse_args()
    os.sched_setaffinity(0, CORES)

    starters = {"tokenmill": lambda: Worker("tokenmill", MODEL)}
    if args.peers:
        starters["vllm eager"] = lambda: start_vllm(args.peers, enforce_eager=True)
    runs = defaultdict(lambda: defaultdict(list))
    for _ in range(args.rounds):
        for name, start in starters.items():
            with start() as worker:
                runs[name]["start_s"].append(worker.start_seconds)

    if args.peers:
        starters["vllm compiled"] = lambda: start_vllm(args.peers)
    with ExitStack() as stack:
        workers = {name: stack.enter_context(start()) for name, start in starters.items()}
        for worker in workers.values():
            worker.seconds(workloads.warm_up(BATCH[:16]))
        engines = dict(workers)
        for kind in ("F16", "BF16") if args.peers else ():
            engines[f"llama.cpp {kind}"] = LlamaCpp(
                args.peers / "llama/bin", args.peers / f"smol-{kind}.gguf", len(CORES)
            )
        for _ in range(args.rounds):
            for name, engine in engines.items():
                prefill, decode = engine.prefill_and_decode_rates(*SINGLE)
                runs[name]["prefill_tok_s"].append(prefill)
                runs[name]["decode_tok_s"].append(decode)
        for _ in range(args.batch_rounds):
            for name, engine in engines.items():
                runs[name]["batch_tok_s"].append(engine.batch_rate(BATCH))
        for name, worker in workers.items():
            runs[name]["peak_gb"].append(worker.peak_bytes / 1e9)

    for name, figures in runs.items():
        medians = {figure: round(statistics.median(values), 2) for figure, values in figures.items()}
        each = {figure: [round(value, 1) for value in values] for figure, values in figures.items()}
        print(json.dumps({"engine": name} | medians | {"runs": each}))


if __name__ == "__main__":
    main()
