"""Counts the distinct experts that a layer uses in a decoding step of Qwen3-30B-A3B on each engine's random weights.

A step's time depends on that number. Run it with the Python that has the engine: expert_spread.py tokenmill|vllm
"""

import json
import os
import statistics
import sys
from importlib import import_module

from gpu_engines import OPTIONS
from gpu_rows import MODELS, QWEN_EXPERTS, THROUGHPUT
from worker import NO_TELEMETRY, timed_generate

REQUESTS = [request | {"max_tokens": 96} for request in THROUGHPUT[:128]]  # the caches hold them all at once
SETTINGS = OPTIONS | {"model": str(MODELS / QWEN_EXPERTS.name), "enforce_eager": True, "enable_prefix_caching": False}


def distinct_experts(choices):
    """From each layer's [tokens, experts], in the steps in which every request decodes."""
    return [len(chosen.unique()) for chosen in choices if len(chosen) == len(REQUESTS)]


class VllmExtension:
    def watch_experts(self):
        self.choices = []
        for module in self.model_runner.get_model().modules():
            if hasattr(router := getattr(module, "router", None), "set_capture_fn"):
                router.set_capture_fn(lambda chosen: self.choices.append(chosen.clone()))

    def count_experts(self):
        return distinct_experts(self.choices)


def count_tokenmill(engine):
    grouped, choices = import_module("tokenmill.kernels.triton.experts.grouped"), []
    group = grouped.group
    grouped.group = lambda card, chosen, count: choices.append(chosen) or group(card, chosen, count)
    timed_generate(engine, engine.LLM(**SETTINGS), REQUESTS)
    return distinct_experts(choices)


def count_vllm(engine):
    llm = engine.LLM(**SETTINGS, worker_extension_cls="expert_spread.VllmExtension")
    llm.collective_rpc("watch_experts")
    timed_generate(engine, llm, REQUESTS)
    return llm.collective_rpc("count_experts")[0]


if __name__ == "__main__":
    os.environ.update(NO_TELEMETRY)
    name = sys.argv[1]
    counts = {"tokenmill": count_tokenmill, "vllm": count_vllm}[name](import_module(name))
    print(json.dumps({"engine": name, "mean": round(statistics.mean(counts), 1), "least": min(counts)}))
