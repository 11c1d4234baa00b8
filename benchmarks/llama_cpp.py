"""llama.cpp, timed by its own tools: llama-bench for one request, and llama-server for a batch."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import workloads


def gguf_file(peers, name, kind, config_folder):
    """The model's file of that kind. One that is missing is written, with random weights, and kept."""
    path, unfinished = peers / f"{name}-{kind}.gguf", peers / "unfinished.gguf"
    if path.exists():
        return path
    if kind == "BF16":
        command = [peers / "tools/bin/python", Path(__file__).parent / "peers/to_gguf.py", config_folder, unfinished]
    else:
        source = gguf_file(peers, name, "BF16", config_folder)
        command = [peers / "llama/bin/llama-quantize", source, unfinished, kind]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return unfinished.rename(path)


class LlamaCpp:
    def __init__(self, programs, model, threads, *, flash_attention=True):
        self._programs = programs
        self._arguments = ["-m", str(model), "-t", str(threads), "-fa", str(int(flash_attention))]

    def prefill_and_decode_rates(self, prompt_tokens, new_tokens):
        sizes = ["-p", str(prompt_tokens), "-n", str(new_tokens), "-r", "2", "-o", "json"]
        report = subprocess.check_output(
            [self._programs / "llama-bench", *self._arguments, *sizes], stderr=subprocess.DEVNULL
        )
        prefill, decode = json.loads(report)
        return prefill["avg_ts"], decode["avg_ts"]

    def long_context_rates(self, prompt_tokens, new_tokens):
        """Prefill, and decode after it. llama-bench fills the context untimed, so its progress lines time that."""
        sizes = ["-d", str(prompt_tokens), "-p", "0", "-n", str(new_tokens), "-r", "1", "-o", "json", "--progress"]
        command = [self._programs / "llama-bench", *self._arguments, *sizes]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as bench:
            began = {line.rpartition(": ")[2].strip(): time.perf_counter() for line in bench.stderr}
            (decode,) = json.load(bench.stdout)
        return prompt_tokens / (began["generation run 1/1"] - began["depth run 1/1"]), decode["avg_ts"]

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
