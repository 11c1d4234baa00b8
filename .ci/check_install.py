"""Checks a Tokenmill that was installed without its extras. Run it outside the checkout; it needs no network."""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tokenizers.pre_tokenizers import ByteLevel

import tokenmill
from tokenmill.kernels.cpu import library
from tokenmill.kernels.cpu.variants import variants_for

MAX_PACKAGES = 40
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


def check_generation(*, compiled: bool) -> None:
    config = {"model_type": "gpt2", "vocab_size": 256, "n_embd": 64, "n_head": 2, "n_layer": 2, "n_positions": 64}
    vocabulary = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "vocab.json").write_text(json.dumps(vocabulary))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        command = [Path(sys.executable).with_name("tokenmill"), "generate", folder, "Hello"]
        flags = ["--load-format", "dummy", "--device", "cpu", "--max-tokens", "8", "--temperature", "0"]
        result = subprocess.run([*command, *flags], capture_output=True, text=True)
    print(result.stderr, end="")
    assert result.returncode == 0
    assert result.stdout.startswith("Hello") and len(result.stdout) > len("Hello\n"), result.stdout
    assert (NO_KERNELS_NOTICE in result.stderr) != compiled


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-compiler", action="store_true", help="expect no C kernels, and a notice of that")
    compiled = not parser.parse_args().without_compiler
    check_packages()
    check_files(compiled=compiled)
    check_generation(compiled=compiled)
