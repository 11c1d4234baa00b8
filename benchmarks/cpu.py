"""Times Tokenmill, llama.cpp and vLLM in turn on two cores. Prints a line of JSON for each engine, and then a table.

    start      SmolLM2-135M: from the start of the process to its first token
    single     the same model: one request, 128 tokens in and 128 out
    batch      the same model: 64 requests
    long       the same model: one request with a long context
    1b         Llama-3.2-1B's shapes on random weights: one request, 128 tokens in and 32 out
    1b-long    the same model with a long context; only if it is asked for
    fp8-cache  SmolLM2-135M decoding several long contexts: an FP8 cache against Tokenmill's own 16-bit one

A peer runs at several settings, and its best counts. A setting that is far behind another in one round leaves the race.
"""

import argparse
import json
import os
import statistics
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

import workloads
from cpu_limits import Costs, measure_limits
from llama_cpp import LlamaCpp, gguf_file
from worker import Worker

MODEL = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
RANDOM_WEIGHTS = {"load_format": "dummy", "skip_tokenizer_init": True}
MODELS = {  # by the names of their GGUF files
    "smol": MODEL,
    "llama3.2-1b": {"model": str(Path(__file__).parent / "cpu_models/llama3.2-1b")} | RANDOM_WEIGHTS,
}
CORES = sorted(os.sched_getaffinity(0))[:2]
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
SINGLE = (128, 128)
SINGLE_1B = (128, 32)
NEW_AFTER_LONG = 64
BATCH = workloads.batch(64, (32, 256), (32, 128))
FAR_BEHIND = 0.75


class Row(NamedTuple):
    model: str | None  # None: it starts engines of its own
    is_long: bool
    targets: dict[str, float]  # the least ratio to the best peer


ROWS = {
    "start": Row(None, False, {}),
    "single": Row("smol", False, {"prefill_tok_s": 1.25, "decode_tok_s": 1.2}),
    "batch": Row("smol", False, {"batch_tok_s": 1.3}),
    "long": Row("smol", True, {"prefill_tok_s": 1.1, "decode_tok_s": 1.1}),
    "1b": Row("llama3.2-1b", False, {"prefill_tok_s": 1.1, "decode_tok_s": 1.1}),
    "1b-long": Row("llama3.2-1b", True, {"prefill_tok_s": 1.1, "decode_tok_s": 1.1}),
    "fp8-cache": Row(None, True, {"decode_tok_s": 1.2}),
}


def vllm_settings(peers):
    """Its best dtype and environment."""
    # On a processor with no BF16 arithmetic, vLLM is several times faster in float32.
    dtype = "bfloat16" if HAS_BF16 else "float32"
    environment = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "LD_PRELOAD": str(peers / "vllm/lib/libiomp5.so"),
    }
    return dtype, environment


def start_vllm(peers, options):
    dtype, environment = vllm_settings(peers)
    return Worker("vllm", options | {"dtype": dtype}, python=peers / "vllm/bin/python", environment=environment)


def cached_decode_rate(worker, requests):
    """From their first tokens on. Their prompts are in the prefix cache, so a long prefill's noise stays out."""
    first, _ = worker.generate([request | {"max_tokens": 1} for request in requests], keep_prefix_cache=True)
    whole, _ = worker.generate(requests, keep_prefix_cache=True)
    return (workloads.new_tokens(requests) - len(requests)) / (whole - first)


def long_context_rates(engine, prompt_tokens, new_tokens):
    if isinstance(engine, LlamaCpp):
        return engine.long_context_rates(prompt_tokens, new_tokens)
    prefill = prompt_tokens / engine.seconds(workloads.single(prompt_tokens, 1))
    return prefill, cached_decode_rate(engine, workloads.single(prompt_tokens, new_tokens))


def start_engines(args, stack, model):
    """By name: Tokenmill, and each peer at each of its settings."""
    options = MODELS[model]
    engines = {"tokenmill": stack.enter_context(Worker("tokenmill", options))}
    if args.peers:
        # vLLM warms up on its largest step, which takes the 1B model minutes. A short request never fills a step.
        budget = {} if model == "smol" or "1b-long" in args.rows else {"max_num_batched_tokens": 512}
        for mode in ("compiled", "eager") if args.every_setting else ("compiled",):
            settings = options | budget | {"enforce_eager": mode == "eager"}
            engines[f"vllm {mode}"] = stack.enter_context(start_vllm(args.peers, settings))
    for worker in engines.values():
        worker.seconds(workloads.warm_up(BATCH[:4]))
    if args.peers:
        for weights, flash in product(("F16", "BF16") if HAS_BF16 or args.every_setting else ("F16",), (True, False)):
            gguf = gguf_file(args.peers, model, weights, options["model"])
            engine = LlamaCpp(args.peers / "llama/bin", gguf, len(CORES), flash_attention=flash)
            engines[f"llama.cpp {weights}{'' if flash else ' -fa 0'}"] = engine
    return engines


def take_turns(engines, measure, rounds):
    """For each engine and each figure that `measure` gives it, the values of all its rounds."""
    runs, racing = defaultdict(lambda: defaultdict(list)), list(engines)
    for _ in range(rounds):
        for name in racing:
            for figure, value in measure(engines[name]).items():
                runs[name][figure].append(value)
        racing = [name for name in racing if not is_outrun(name, runs)]
    return runs


def is_outrun(name, runs):
    """Whether another setting of the same peer is far ahead at every figure."""
    package = name.split()[0]
    return package != "tokenmill" and any(
        all(max(values) < FAR_BEHIND * max(runs[other][figure]) for figure, values in runs[name].items())
        for other in runs
        if other.split()[0] == package
    )


def time_start(args):
    starters = {"tokenmill": partial(Worker, "tokenmill", MODEL)}
    if args.peers:
        starters["vllm eager"] = partial(start_vllm, args.peers, MODEL | {"enforce_eager": True})

    def measure(start):
        with start() as worker:
            return {"start_s": worker.start_seconds}

    return take_turns(starters, measure, args.rounds)


def time_single(args, engines, row):
    model, is_long, _ = row
    sizes = (args.context, NEW_AFTER_LONG) if is_long else SINGLE if model == "smol" else SINGLE_1B
    costs = Costs(MODELS[model])

    def measure(engine):
        if engine is measure_limits:
            bytes_read, operations = measure_limits()
            prefill = operations / costs.prefill_operations(sizes[0])
            decode = bytes_read / costs.decode_bytes(sizes[0] + sizes[1] / 2)
            limits = {"read_gb_s": bytes_read / 1e9, "gflop_s": operations / 1e9}
            return {"prefill_tok_s": prefill, "decode_tok_s": decode} | limits
        prefill, decode = long_context_rates(engine, *sizes) if is_long else engine.prefill_and_decode_rates(*sizes)
        return {"prefill_tok_s": prefill, "decode_tok_s": decode}

    return take_turns({"limit": measure_limits} | engines, measure, args.rounds)


def time_batch(args, engines):
    # Without flash attention, each token in llama-server's shared cache is scored against every request's keys.
    engines = {name: engine for name, engine in engines.items() if args.every_setting or "-fa 0" not in name}
    requests = BATCH[: args.requests]
    runs = take_turns(engines, lambda engine: {"batch_tok_s": engine.batch_rate(requests)}, args.batch_rounds)
    for name, engine in engines.items():
        if isinstance(engine, Worker):
            runs[name]["peak_gb"].append(engine.peak_bytes / 1e9)
    return runs


def time_fp8_cache(args):
    requests = workloads.batch(args.contexts, (args.context, args.context), (32, 32))
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker("tokenmill", MODEL | {"kv_cache_dtype": dtype}))
            for name, dtype in {"tokenmill": "fp8", "tokenmill 16-bit": "auto"}.items()
        }
        for worker in workers.values():
            worker.seconds(requests)
        return take_turns(workers, lambda worker: {"decode_tok_s": cached_decode_rate(worker, requests)}, args.rounds)


def time_rows(args):
    """Each row's name and runs. Neighbouring rows with one model share their engines."""
    for model, rows in groupby((row for row in ROWS if row in args.rows), key=lambda row: ROWS[row].model):
        with ExitStack() as stack:
            engines = start_engines(args, stack, model) if model else {}
            timers = {
                "start": partial(time_start, args),
                "batch": partial(time_batch, args, engines),
                "fp8-cache": partial(time_fp8_cache, args),
            }
            for row in rows:
                yield row, timers.get(row, partial(time_single, args, engines, ROWS[row]))()


def table_lines(row, medians):
    peers = {name: figures for name, figures in medians.items() if name not in ("tokenmill", "limit")}
    for figure, ours in medians["tokenmill"].items():
        theirs = {name: figures[figure] for name, figures in peers.items() if figure in figures}
        best = (max if figure.endswith("tok_s") else min)(theirs, key=theirs.get, default=None)
        comparison = (f"{theirs[best]:.4g}, {best}", f"{ours / theirs[best]:.2f}") if best else ("", "")
        share = f"{ours / medians['limit'][figure]:.0%}" if "limit" in medians else ""
        yield row, figure, f"{ours:.4g}", *comparison, str(ROWS[row].targets.get(figure, "")), share


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("peers", type=Path, nargs="?", help="where peers/install_cpu.sh installed; without it, Tokenmill alone")
    add("--rows", nargs="+", choices=ROWS, default=[row for row in ROWS if row != "1b-long"])
    add("--rounds", type=int, default=3, help="of every row but the batch; medians are reported")
    add("--batch-rounds", type=int, default=1)
    add(
        "--every-setting",
        action="store_true",
        help="also those that seldom win: eager vLLM, BF16 without its arithmetic",
    )
    add("--requests", type=int, default=len(BATCH), help="of the batch; fewer, for a trial")
    add("--context", type=int, default=4000, help="tokens in a long context")
    add("--contexts", type=int, default=6, help="decoded at once in the fp8-cache row")
    args = parser.parse_args()
    os.sched_setaffinity(0, CORES)

    table = [("Row", "Figure", "Tokenmill", "Best peer", "Ratio", "Target", "Share of the limit"), ("---",) * 7]
    for row, runs in time_rows(args):
        medians = {name: {figure: statistics.median(runs[name][figure]) for figure in runs[name]} for name in runs}
        for name, figures in runs.items():
            each = {figure: [round(value, 2) for value in values] for figure, values in figures.items()}
            print(json.dumps({"row": row, "engine": name} | each), flush=True)
        table += table_lines(row, medians)
    print(*(f"| {' | '.join(cells)} |" for cells in table), sep="\n")


if __name__ == "__main__":
    main()
