"""Estimates Llama-3-70B on several cards from one: it times a model of one shard's shapes, and adds the links' time."""

import argparse
import json
import statistics

import workloads
from gpu_engines import OPTIONS, memory_returned
from gpu_rows import MODELS
from worker import Worker

FOLDER = MODELS / "llama3-70b"
CONFIG = json.loads((FOLDER / "config.json").read_text())
CUT = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
NEW_TOKENS = 65


def seconds(worker, count, prompt_tokens, new_tokens):
    requests = workloads.batch(count, (prompt_tokens, prompt_tokens), (new_tokens, new_tokens))
    return statistics.median([worker.seconds(requests) for _ in range(4)][1:])


def shard_steps(shards):
    """Each workload's tokens and draws in a step, and the seconds that one shard takes for it."""
    overrides = {name: CONFIG[name] // shards for name in CUT} | {"eos_token_id": 2}
    workloads.TOKEN_IDS = range(100, min(overrides["vocab_size"], 30000))
    options = OPTIONS | {"model": str(FOLDER), "max_model_len": 8192, "hf_overrides": overrides}
    with memory_returned(), Worker("tokenmill", options) as worker:

        def decode(count, context):
            whole, first = (seconds(worker, count, context, new) for new in (NEW_TOKENS, 1))
            return count, count, (whole - first) / (NEW_TOKENS - 1)

        return {
            "decode, one request": decode(1, 128),
            "decode, 64 requests": decode(64, 256),
            "prefill of 8,000 tokens": (8000, 1, seconds(worker, 1, 8000, 1)),
        }


def link_seconds(shards, tokens, draws, bytes_per_second, latency):
    """A ring sends each card's share around twice to sum, and once to gather."""
    sums = 2 * CONFIG["num_hidden_layers"] + 1
    sent = sums * 2 * tokens * CONFIG["hidden_size"] * 2 + draws * CONFIG["vocab_size"] * 4
    return (sums + 2) * latency + sent * (shards - 1) / shards / bytes_per_second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", choices=(4, 8), default=(4, 8))
    parser.add_argument("--gb-s", type=float, default=450, help="a card's links, one way; by default an H100 SXM's")
    parser.add_argument("--latency-us", type=float, nargs=2, default=(10, 30), help="of a collective: least and most")
    args = parser.parse_args()
    print(
        "| Cards | Workload | One shard's step, ms, measured | Links, ms | Estimate, tokens/s |\n|---|---|---|---|---|"
    )
    for shards in args.shards:
        for name, (tokens, draws, step) in shard_steps(shards).items():
            least, most = (link_seconds(shards, tokens, draws, args.gb_s * 1e9, us / 1e6) for us in args.latency_us)
            links, rates = f"{least * 1e3:.1f} to {most * 1e3:.1f}", [tokens / (step + each) for each in (most, least)]
            print(
                f"| {shards} | {name} | {step * 1e3:.1f} | {links} | {rates[0]:,.0f} to {rates[1]:,.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
