"""Tokenmill or vLLM in a process of its own, driven through the same public calls."""

import json
import logging
import os
import re
import resource
import select
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module

import workloads

NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
GREEDY = {"temperature": 0}


class EngineFailed(RuntimeError):
    """The engine ended or hung, and is of no more use."""


class Worker:
    """`start_seconds` runs from the start of the process to its first token. `timeout` bounds each wait for a reply."""

    def __init__(self, package, options, *, python=sys.executable, environment=None, timeout=None):
        began = time.perf_counter()
        self._timeout = timeout
        self._process = subprocess.Popen(
            [python, __file__, package, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | NO_TELEMETRY | (environment or {}),
            start_new_session=True,
        )
        try:
            self.seconds(workloads.single(128, 1, seed=2))
        except BaseException:
            self.__exit__()
            raise
        self.start_seconds = time.perf_counter() - began

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # the engine's own children too
        self._process.wait()

    def generate(self, requests, *, keep_prefix_cache=False):
        """The seconds that one call of `LLM.generate` took, and each request's new tokens."""
        with suppress(BrokenPipeError):  # reading then finds the end
            print(json.dumps([requests, keep_prefix_cache]), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], self._timeout)[0]:
            raise EngineFailed(f"the engine gave no reply in {self._timeout} s")
        line = self._process.stdout.readline()
        if not line:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            raise EngineFailed(f"the engine ended with status {self._process.returncode}; its last words are above")
        reply = json.loads(line)
        self.version, self.peak_bytes, self.cache_tokens = reply["version"], reply["peak_bytes"], reply["cache_tokens"]
        return reply["seconds"], reply["token_ids"]

    def seconds(self, requests):
        return self.generate(requests)[0]

    def prefill_and_decode_rates(self, prompt_tokens, new_tokens, sampling=None):
        """Tokens a second for one request: up to its first token, and from there on."""

        def seconds(length):
            return self.seconds(workloads.sampled(workloads.single(prompt_tokens, length), sampling))

        first = statistics.median(seconds(1) for _ in range(3))
        return prompt_tokens / first, (new_tokens - 1) / (seconds(new_tokens) - first)

    def batch_rate(self, requests):
        return workloads.new_tokens(requests) / self.seconds(requests)


class CacheSizeListener(logging.Handler):
    """Hears from Tokenmill's start-up lines how many tokens its KV cache holds."""

    tokens = None

    def emit(self, record):
        if match := re.search(r"cache holds ([\d,]+) tokens", record.getMessage()):
            self.tokens = int(match[1].replace(",", ""))


def empty_prefix_cache(llm):
    if not llm.reset_prefix_cache():
        time.sleep(0.5)  # vLLM frees the last requests' blocks a step late
        if not llm.reset_prefix_cache():
            raise RuntimeError("the prefix cache could not be emptied")


def timed_generate(engine, llm, requests):
    prompts = [{"prompt_token_ids": request["prompt_token_ids"]} for request in requests]
    params = [
        engine.SamplingParams(ignore_eos=True, max_tokens=request["max_tokens"], **request.get("sampling", GREEDY))
        for request in requests
    ]
    lora = {}
    if any("adapter" in request for request in requests):  # each is the arguments of a LoRARequest
        make = import_module(f"{engine.__name__}.lora.request").LoRARequest
        lora["lora_request"] = [make(*request["adapter"]) for request in requests]
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False, **lora)
    seconds = time.perf_counter() - began
    token_ids = [list(output.outputs[0].token_ids) for output in outputs]
    if [len(each) for each in token_ids] != [request["max_tokens"] for request in requests]:
        raise RuntimeError("the engine did not generate the requested number of tokens")
    return {"seconds": seconds, "token_ids": token_ids}


def serve(package, options):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines log to both
    engine = import_module(package)
    make_llm, cache_size = engine.LLM, CacheSizeListener()  # in this order, since the import sets up the logger
    logging.getLogger("tokenmill").addHandler(cache_size)
    llm = make_llm(**options)
    for line in sys.stdin:
        requests, keep_prefix_cache = json.loads(line)
        if not keep_prefix_cache:
            empty_prefix_cache(llm)
        reply = timed_generate(engine, llm, requests)
        reply["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        reply |= {"version": engine.__version__, "cache_tokens": cache_size.tokens}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
