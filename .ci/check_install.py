"""Checks a Tokenmill that was installed without its extras. Run it outside the checkout; it needs no network."""

import argparse
import json
import platform
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tokenizers.pre_tokenizers import ByteLevel

import tokenmill
from tokenmill.kernels.cpu import library
from tokenmill.kernels.cpu.variants import variants_for

MAX_PACKAGES = 40
PATIENCE_SECONDS = 120
TOKENMILL = Path(sys.executable).with_name("tokenmill")
DUMMY_FLAGS = ["--load-format", "dummy", "--device", "cpu"]
NO_KERNELS_NOTICE = "The C kernels were not built"


def with_dependencies(name: str, extras: set[str]) -> set[str]:
    names = {str(canonicalize_name(name))}
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            names |= with_dependencies(requirement.name, requirement.extras)
    return names


def check_packages() -> None:
    installed = {str(canonicalize_name(package.name)) for package in metadata.distributions()}
    added = sorted(installed - with_dependencies("torch", set()) - {"pip", "setuptools"})
    print(f"{len(added)} packages beside torch's own: {', '.join(added)}")
    assert len(added) <= MAX_PACKAGES
    assert "transformers" not in added


def check_files(*, compiled: bool) -> None:
    package = Path(tokenmill.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
    for pattern in ("py.typed", "*.cu"):
        assert any(package.rglob(pattern)), f"{pattern} was not installed"
    built = {path.stem for path in library.FOLDER.glob("*.so")}
    expected = {variant.name for variant in variants_for(platform.machine())} if compiled else set()
    assert built == expected, f"built {built}, not {expected}"
    assert bool(library.runnable_variants()) == compiled, "the C kernels did not load"


def write_model(folder: str) -> None:
    config = {"model_type": "gpt2", "vocab_size": 256, "n_embd": 64, "n_head": 2, "n_layer": 2, "n_positions": 64}
    vocabulary = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    Path(folder, "config.json").write_text(json.dumps(config))
    Path(folder, "vocab.json").write_text(json.dumps(vocabulary))
    Path(folder, "merges.txt").write_text("#version: 0.2\n")


def check_generation(model: str, *, compiled: bool) -> None:
    command = [TOKENMILL, "generate", model, "Hello", *DUMMY_FLAGS, "--max-tokens", "8", "--temperature", "0"]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stderr, end="")
    assert result.returncode == 0
    assert result.stdout.startswith("Hello") and len(result.stdout) > len("Hello\n"), result.stdout
    assert (NO_KERNELS_NOTICE in result.stderr) != compiled


def check_server(*launch: str | Path) -> None:
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        server = subprocess.Popen([*launch, *DUMMY_FLAGS, "--host", "127.0.0.1", "--port", "0"], stderr=output)
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (address := re.search(r"Serving .* at (\S+)\.\n", log.read_text())):
                assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.1)
            check_routes(address[1])
            server.terminate()
            assert server.wait(PATIENCE_SECONDS) == 0
        finally:
            server.kill()
            server.wait()
            print(log.read_text(), end="")


def check_routes(url: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(path: str, body: object = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{url}/{path}", data, {"Content-Type": "application/json"})
        with direct.open(request, timeout=PATIENCE_SECONDS) as response:
            return response.read()

    request = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
    assert json.loads(fetch("v1/completions", request))["usage"]["completion_tokens"] == 8
    assert fetch("v1/completions", request | {"stream": True}).endswith(b"data: [DONE]\n\n")
    assert b"vllm:" in fetch("metrics")
    page = fetch("").decode()
    assert "<html" in page
    for asset in re.findall(r'(?:src|href)="([^":#]+)"', page):
        assert fetch(asset), asset


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-compiler", action="store_true", help="expect no C kernels, and a notice of that")
    compiled = not parser.parse_args().without_compiler
    check_packages()
    check_files(compiled=compiled)
    with tempfile.TemporaryDirectory() as model:
        write_model(model)
        check_generation(model, compiled=compiled)
        check_server(TOKENMILL, "serve", model)
        check_server(sys.executable, "-m", "tokenmill.entrypoints.openai.api_server", "--model", model)
