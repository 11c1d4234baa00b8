"""Tokenmill or vLLM in a process of its own, driven through the same public calls."""

import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module

import workloads

NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}


class Worker:
    """`start_seconds` runs from the start of the process to its first token."""

    def __init__(self, package, options, *, python=sys.executable, environment=None):
        began = time.perf_counter()
        self._process = subprocess.Popen(
            [python, __file__, package, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | NO_TELEMETRY | (environment or {}),
            start_new_session=True,
        )
        self.seconds(workloads.single(128, 1, seed=2))
        self.start_seconds = time.perf_counter() - began

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # the engine's own children too
        self._process.wait()

    def seconds(self, requests):
        print(json.dumps(requests), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError("the engine ended; its last words are above")
        reply = json.loads(line)
        self.version, self.peak_bytes = reply["version"], reply["peak_bytes"]
        return reply["seconds"]

    def prefill_and_decode_rates(self, prompt_tokens, new_tokens):
        """Tokens a second for one request: up to its first token, and from there on."""
        first = statistics.median(self.seconds(workloads.single(prompt_tokens, 1)) for _ in range(3))
        whole = self.seconds(workloads.single(prompt_tokens, new_tokens))
        return prompt_tokens / first, (new_tokens - 1) / (whole - first)

    def batch_rate(self, requests):
        return workloads.new_tokens(requests) / self.seconds(requests)


def serve(package, options):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines log to both
    engine = import_module(package)
    llm = engine.LLM(**options)
    for line in sys.stdin:
        requests = json.loads(line)
        prompts = [{"prompt_token_ids": request["prompt_token_ids"]} for request in requests]
        lengths = [request["max_tokens"] for request in requests]
        params = [engine.SamplingParams(temperature=0, ignore_eos=True, max_tokens=length) for length in lengths]
        lora = {}
        if any("adapter" in request for request in requests):  # each is the arguments of a LoRARequest
            make = import_module(f"{package}.lora.request").LoRARequest
            lora["lora_request"] = [make(*request["adapter"]) for request in requests]
        if not llm.reset_prefix_cache():
            time.sleep(0.5)  # vLLM frees the last requests' blocks a step late
            if not llm.reset_prefix_cache():
                raise RuntimeError("the prefix cache could not be emptied")
        began = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False, **lora)
        seconds = time.perf_counter() - began
        if [len(output.outputs[0].token_ids) for output in outputs] != lengths:
            raise RuntimeError("the engine did not generate the requested number of tokens")
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"seconds": seconds, "version": engine.__version__, "peak_bytes": peak_bytes}), file=replies)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
