"""Starts engines on the card one after another, each with the kernel caches and the files that its row calls for."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import random_weights
from gpu_rows import MODELS
from worker import Worker

OPTIONS = {"dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 4096}
CACHES = (
    *("TOKENMILL_CACHE_ROOT", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"),
    *("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME"),
)


def ask_card(what):
    """Of the card that the engines will take."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = ["nvidia-smi", f"--id={card}", f"--query-gpu={what}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()


@contextmanager
def memory_returned(seconds=30, slack_mib=256):
    """A killed process gives the card's memory back a moment later, and the next engine sizes its cache by that."""
    before = int(ask_card("memory.used"))
    try:
        yield
    finally:
        deadline = time.monotonic() + seconds
        while (held := int(ask_card("memory.used")) - before) > slack_mib and time.monotonic() < deadline:
            time.sleep(0.1)
        if held > slack_mib:
            sys.exit(f"{held} MiB of the card are still taken {seconds} s after the engine ended; see nvidia-smi.")


@contextmanager
def model_folder(model, work):
    """One path serves every start of a model, in every call: vLLM's compiled code is kept by the model's path."""
    folder = work / "models" / model.name
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(MODELS / model.name / "config.json", folder / "config.json")
    random_weights.remove(folder)
    try:
        yield folder
    finally:
        random_weights.remove(folder)


class Launcher:
    """For one engine and one model. Its kernel caches are those that its last cold start left, or else the user's."""

    def __init__(self, engine, model, folder, *, python, work, timeout):
        self._engine, self._model, self._folder = engine, model, folder
        self._python, self._timeout = python, timeout
        self._caches = work / "caches" / engine / model.name

    def empty_caches(self):
        shutil.rmtree(self._caches, ignore_errors=True)
        self._caches.mkdir(parents=True)

    @contextmanager
    def started(self, options, environment):
        options = OPTIONS | {"model": str(self._folder), "max_model_len": self._model.max_model_len} | options
        options |= self._model.options | (self._model.vllm_options if self._engine == "vllm" else {})
        if options["load_format"] != "dummy" and not (self._folder / random_weights.INDEX).exists():
            random_weights.write(self._folder)
        environment = {"HF_HUB_OFFLINE": "1"} | environment
        if self._caches.exists():
            environment |= {name: str(self._caches / name.lower()) for name in CACHES}
        with (
            memory_returned(),
            Worker(
                self._engine, options, python=self._python, environment=environment, timeout=self._timeout
            ) as worker,
        ):
            yield worker
