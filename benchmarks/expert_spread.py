"""Counts the distinct experts that a layer uses in a decoding step of Qwen3-30B-A3B on random weights.

Run it once for each engine, with the Python that has it: expert_spread.py tokenmill|vllm
"""

import json
import os
import statistics
import sys
from importlib import import_module

from gpu_engines import OPTIONS
from gpu_rows import MODELS, QWEN_EXPERTS, THROUGHPUT
from vllm_experts import EXTENSION, distinct_experts
from worker import NO_TELEMETRY, timed_generate

REQUESTS = [request | {"max_tokens": 96} for request in THROUGHPUT[:128]]  # the caches hold them all at once
SETTINGS = OPTIONS | {"model": str(MODELS / QWEN_EXPERTS.name), "enforce_eager": True, "enable_prefix_caching": False}


def report(engine, weights, counts):
    used = [experts for tokens, experts in counts if tokens == len(REQUESTS)]
    figures = {"mean": round(statistics.mean(used), 1), "least": min(used), "most": max(used)}
    print(json.dumps({"engine": engine, "weights": weights, "tokens": len(REQUESTS)} | figures), flush=True)


def count_tokenmill(engine):
    grouped, choices = import_module("tokenmill.kernels.triton.experts.grouped"), []
    group = grouped.group
    grouped.group = lambda card, chosen, count: choices.append(chosen) or group(card, chosen, count)
    timed_generate(engine, engine.LLM(**SETTINGS), REQUESTS)
    report("tokenmill", "dummy", distinct_experts(choices))


def count_vllm(engine):
    llm = engine.LLM(**SETTINGS, worker_extension_cls=EXTENSION)
    for weights in "dummy", "redrawn":
        llm.collective_rpc("watch_experts")
        timed_generate(engine, llm, REQUESTS)
        report("vllm", weights, llm.collective_rpc("count_experts")[0])
        llm.collective_rpc("redraw_weights")


if __name__ == "__main__":
    os.environ.update(NO_TELEMETRY)
    {"tokenmill": count_tokenmill, "vllm": count_vllm}[sys.argv[1]](import_module(sys.argv[1]))
