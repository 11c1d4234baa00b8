"""Measures the server through `tokenmill bench serve`, and prints lines of JSON."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cpu
import gpu
import workloads
from served import Served, cpu_seconds, pin, resident_bytes
from worker import Worker

ROOT = Path(__file__).resolve().parent.parent
SMOLLM2 = cpu.MODEL["model"]
TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "vocab_size": 49152,  # SmolLM2's, so that its tokenizer fits
    "max_position_embeddings": 4096,
}
SETTLE_SECONDS = 2  # an engine's threads spin for a while after their last step


def report(figures):
    print(json.dumps(figures), flush=True)


def rates(runs):
    return {"output_tok_s": round(statistics.median(runs), 1), "runs": [round(rate, 1) for rate in runs]}


def ratio(runs, other_runs):
    """The median over rounds, each of which ran the same requests on both."""
    return round(statistics.median(ours / theirs for ours, theirs in zip(runs, other_runs, strict=True)), 3)


def latencies(results):
    names = ("median_ttft_ms", "p99_ttft_ms", "median_itl_ms", "p99_itl_ms")
    return {name: round(statistics.median(result[name] for result in results), 1) for name in names}


def throughputs(results):
    return [result["output_throughput"] for result in results]


@contextmanager
def tiny_model():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(TINY_CONFIG))
        yield folder


def measure_cpu(args):
    """SmolLM2 on two cores, which the client shares: our server, our offline engine and vLLM's server in turn."""
    os.sched_setaffinity(0, cpu.CORES)
    batch = cpu.BATCH[: args.streams]
    with ExitStack() as stack:
        offline = stack.enter_context(Worker("tokenmill", cpu.MODEL))
        servers = {"tokenmill server": stack.enter_context(Served(cpu.MODEL))}
        for mode in args.vllm_modes if args.peers else ():
            dtype, environment = cpu.vllm_settings(args.peers)
            options = cpu.MODEL | {"dtype": dtype} | ({"enforce_eager": True} if mode == "eager" else {})
            launcher = (args.peers / "vllm/bin/python", "-m", "vllm.entrypoints.cli.main")
            server = Served(options, launcher=launcher, environment=environment)
            servers[f"vllm server {mode}"] = stack.enter_context(server)

        offline.seconds(workloads.warm_up(batch[:16]))
        for server in servers.values():
            server.replay(workloads.warm_up(batch[:16]))
        offline_runs, results = [], defaultdict(list)
        for number in range(args.rounds):
            requests = workloads.with_other_tokens(batch, number)
            time.sleep(SETTLE_SECONDS)
            offline_runs.append(offline.batch_rate(requests))
            for name, server in servers.items():
                time.sleep(SETTLE_SECONDS)
                results[name].append(server.replay(requests))

    runs = {"tokenmill offline": offline_runs} | {name: throughputs(each) for name, each in results.items()}
    for name, own_runs in runs.items():
        figures = {"engine": name, "streams": len(batch)} | rates(own_runs)
        figures |= latencies(results[name]) if name in servers else {}
        if name == "tokenmill server":
            figures["ratio_to"] = {other: ratio(own_runs, runs[other]) for other in runs if other != name}
        report(figures)


def measure_front(args):
    """The front on a core of its own; a stand-in engine and the client share another."""
    if len(cpu.CORES) < 2:
        raise SystemExit("This needs two cores.")
    front_core, other_core = cpu.CORES
    os.sched_setaffinity(0, {other_core})
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = cpu.MODEL | {"max_num_seqs": args.streams, "max_model_len": args.output_len + 128}
    # A front that falls behind merges tokens into fewer chunks, so several paces show where that begins.
    for step_ms in args.step_ms:
        environment = {"STAND_IN_STEP_SECONDS": str(step_ms / 1000), "PYTHONPATH": search_path}
        launcher = (sys.executable, "-m", "tests.server.stand_in")
        with Served(options, launcher=launcher, environment=environment) as server:
            front = server.pids["front"]
            pin(front, front_core)
            for backend in args.backends:
                flags = ("--backend", backend, "--num-prompts", args.streams, "--random-input-len", 32)
                server.bench(*flags, "--random-output-len", 8, "--seed", 1)
                before = cpu_seconds(front)
                result = server.bench(*flags, "--random-output-len", args.output_len)
                busy, seconds = cpu_seconds(front) - before, result["duration"]
                tokens, chunks = result["total_output_tokens"], result["total_output_chunks"]
                report(
                    {
                        "backend": backend,
                        "streams": args.streams,
                        "step_ms": step_ms,
                        "tok_s": round(tokens / seconds),
                        "chunks_s": round(chunks / seconds),
                        "tokens_per_chunk": round(tokens / chunks, 2),
                        "front_share_of_core": round(busy / seconds, 2),
                        "tok_per_front_cpu_s": round(tokens / busy),
                        "chunks_per_front_cpu_s": round(chunks / busy),
                    }
                )


def measure_gpu(args):
    """Random weights: the server and then the offline engine, as each takes the whole card, on the same requests."""
    batch = gpu.THROUGHPUT[: args.streams]
    rounds = [workloads.with_other_tokens(batch, number) for number in range(args.rounds)]
    environment = {"HF_HUB_OFFLINE": "1"}
    with tiny_model() as tiny:
        for model in args.models:
            options = gpu.OPTIONS | {"model": tiny if model == "tiny" else str(gpu.MODELS / model)}
            where = {"model": model, "streams": len(batch)}
            with Served(options, environment=environment) as server:
                server.replay(workloads.warm_up(batch))
                results = [server.replay(requests) for requests in rounds]
            report(where | {"engine": "tokenmill server"} | rates(throughputs(results)) | latencies(results))
            with Worker("tokenmill", options, environment=environment) as offline:
                offline.seconds(workloads.warm_up(batch))
                runs = [offline.batch_rate(requests) for requests in rounds]
            share = {"server_to_offline": ratio(throughputs(results), runs)}
            report(where | {"engine": "tokenmill offline"} | rates(runs) | share)


@contextmanager
def tiny_server():
    """Its cache is small: pages become resident when first written, and a large one would grow for the whole run."""
    options = {"tokenizer": SMOLLM2, "load_format": "dummy", "max_model_len": 512, "num_gpu_blocks_override": 1024}
    with tiny_model() as model, Served(options | {"model": model}) as server:
        yield server


def send_mixed(server, count, seed):
    """Half completions and half chats, of varied lengths, with prompts that no other seed gives."""
    for index, backend in enumerate(("openai", "openai-chat")):
        server.bench(
            *("--backend", backend, "--tokenizer", SMOLLM2, "--seed", 2 * seed + index, "--max-concurrency", 64),
            *("--num-prompts", (count + index) // 2, "--input-len", 64, "--output-len", 16),
            *("--random-range-ratio", 0.5),
        )


def measure_memory(args):
    """Resident memory of both processes as requests go by, with the real engine on a tiny model."""
    with tiny_server() as server:
        for sent in range(0, args.requests + 1, args.every):
            if sent:
                send_mixed(server, args.every, seed=sent)
            megabytes = {f"{name}_mb": round(resident_bytes(pid) / 1e6, 1) for name, pid in server.pids.items()}
            report({"requests": sent} | megabytes)


def measure_idle(args):
    """The share of a core that both processes use once the requests have stopped, with the real engine."""
    with tiny_server() as server:
        send_mixed(server, 64, seed=0)
        time.sleep(SETTLE_SECONDS)
        before = {name: cpu_seconds(pid) for name, pid in server.pids.items()}
        time.sleep(args.seconds)
        used = {name: cpu_seconds(pid) - before[name] for name, pid in server.pids.items()}
    used["both"] = sum(used.values())
    shares = {f"{name}_percent_of_core": round(100 * seconds / args.seconds, 2) for name, seconds in used.items()}
    report({"seconds": args.seconds} | shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(measure):
        name = measure.__name__.removeprefix("measure_")
        own = commands.add_parser(name, help=measure.__doc__, description=measure.__doc__)
        own.set_defaults(measure=measure)
        return own.add_argument

    add = command(measure_cpu)
    add("peers", type=Path, nargs="?", help="where peers/install_cpu.sh installed; without it, Tokenmill alone")
    add("--vllm-modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    add("--streams", type=int, default=len(cpu.BATCH), help="fewer, for a trial")
    add("--rounds", type=int, default=3, help="medians are reported")

    add = command(measure_front)
    add("--step-ms", type=float, nargs="+", default=[10, 5, 2], help="the stand-in's pause in each step; a run each")
    add("--backends", nargs="+", choices=["openai", "openai-chat"], default=["openai", "openai-chat"])
    add("--streams", type=int, default=256)
    add("--output-len", type=int, default=1000)

    add = command(measure_gpu)
    models = [*sorted(path.name for path in gpu.MODELS.iterdir()), "tiny"]
    add("--models", nargs="+", choices=models, default=["llama3-8b"], help="tiny is for a trial on a CPU")
    add("--streams", type=int, default=len(gpu.THROUGHPUT), help="fewer, for a trial")
    add("--rounds", type=int, default=1, help="medians are reported")

    add = command(measure_memory)
    add("--requests", type=int, default=10_000)
    add("--every", type=int, default=2_000, help="requests between readings")

    add = command(measure_idle)
    add("--seconds", type=float, default=30)

    args = parser.parse_args()
    args.measure(args)


if __name__ == "__main__":
    main()
