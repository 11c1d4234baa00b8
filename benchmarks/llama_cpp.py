"""llama.cpp, timed by its own tools: llama-bench for one request, and llama-server for a batch."""

import json
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import workloads


class LlamaCpp:
    def __init__(self, programs, model, threads):
        self._programs = programs
        self._arguments = ["-m", str(model), "-t", str(threads), "-fa", "1"]

    def prefill_and_decode_rates(self, prompt_tokens, new_tokens):
        sizes = ["-p", str(prompt_tokens), "-n", str(new_tokens), "-r", "2", "-o", "json"]
        report = subprocess.check_output(
            [self._programs / "llama-bench", *self._arguments, *sizes], stderr=subprocess.DEVNULL
        )
        prefill, decode = json.loads(report)
        return prefill["avg_ts"], decode["avg_ts"]

    def batch_rate(self, requests):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        options = ["--host", "127.0.0.1", "--port", str(port), "-np", str(len(requests)), "-c", "16384", "-kvu"]
        command = [self._programs / "llama-server", *self._arguments, *options]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                _wait_until_healthy(url)
                began = time.perf_counter()
                with ThreadPoolExecutor(len(requests)) as pool:
                    generated = sum(pool.map(lambda request: _complete(url, request), requests))
                seconds = time.perf_counter() - began
            finally:
                server.kill()
        if generated != workloads.new_tokens(requests):
            raise RuntimeError("llama-server did not generate the requested number of tokens")
        return generated / seconds


def _wait_until_healthy(url):
    for _ in range(300):
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return
        time.sleep(0.1)
    raise RuntimeError("llama-server did not start")


def _complete(url, request):
    body = {"prompt": request["prompt_token_ids"], "n_predict": request["max_tokens"]}
    body |= {"temperature": 0, "ignore_eos": True, "cache_prompt": False}
    with urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode()) as reply:
        return json.load(reply)["tokens_predicted"]
