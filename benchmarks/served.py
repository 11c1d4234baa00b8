"""A server in a process of its own, on loopback, and `tokenmill bench serve` aimed at it."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import workloads
from worker import NO_TELEMETRY

TOKENMILL = (sys.executable, "-m", "tokenmill")
NAME = "timed"
START_SECONDS, STOP_SECONDS = 900, 15


def as_flags(options):
    flags = []
    for name, value in options.items():
        flags += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    return flags


class Served:
    """`options` are those of `LLM`. `launcher` is the command that `serve` follows."""

    def __init__(self, options, *, launcher=TOKENMILL, environment=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._model = options["model"]
        flags = ["--host", "127.0.0.1", "--port", self._port, "--served-model-name", NAME]
        flags += as_flags({name: value for name, value in options.items() if name != "model"})
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [str(word) for word in (*launcher, "serve", self._model, *flags)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | NO_TELEMETRY | (environment or {}),
            start_new_session=True,
        )

    def __enter__(self):
        deadline = time.monotonic() + START_SECONDS
        try:
            while not self._is_healthy():
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the server did not start; its last words are above")
                time.sleep(0.1)
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error_type, *_):
        self._process.terminate()  # the front waits for its engine, so a GPU's memory is free afterwards
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._log:
            if error_type:
                self._log.seek(0)
                sys.stderr.writelines(self._log.readlines()[-40:])

    def _is_healthy(self):
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    @property
    def pids(self):
        """Of Tokenmill's two processes."""
        front = self._process.pid
        children = [pid for path in Path(f"/proc/{front}/task").glob("*/children") for pid in path.read_text().split()]
        return {"front": front, "engine": int(children[0])}

    def bench(self, *flags):
        """The result of one run, in which every request must succeed."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "result.json")
            command = [*TOKENMILL, "bench", "serve", "--port", self._port, "--model", self._model]
            command += ["--served-model-name", NAME, "--temperature", 0, "--disable-tqdm", "--result-filename", path]
            environment = os.environ | {"TOKENMILL_LOGGING_LEVEL": "WARNING", "OPENAI_API_KEY": ""}
            subprocess.run(
                [str(word) for word in (*command, *flags)], check=True, stdout=subprocess.DEVNULL, env=environment
            )
            result = json.loads(path.read_text())
        if result["failed"]:
            raise RuntimeError(f"requests failed: {result['failure_causes']}")
        return result

    def replay(self, requests):
        """Sends a workload's requests all at once, in their order."""
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            for request in requests:
                line = {"prompt": request["prompt_token_ids"], "output_tokens": request["max_tokens"]}
                print(json.dumps(line), file=file, flush=True)
            result = self.bench(
                *("--dataset-name", "custom", "--dataset-path", file.name, "--custom-output-len", -1),
                *("--num-prompts", len(requests), "--disable-shuffle", "--ignore-eos", "--skip-tokenizer-init"),
            )
        if result["total_output_tokens"] != workloads.new_tokens(requests):
            raise RuntimeError("the server did not generate the requested number of tokens")
        return result


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = map(int, fields[11:13])
    return (user + system) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def pin(pid, core):
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), {core})
