"""One file of weights, as tensors that are mapped from it: no page is read until a tensor is used."""

import json
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import safe_open

from tokenmill.errors import CapacityError, ModelError

_LFS_POINTER = b"version https://git-lfs"


def map_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise unreadable(path, error) from None
    if start == _LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer and not the weights; run `git lfs pull` in its folder.")
    try:
        return _map_safetensors(path) if path.suffix == ".safetensors" else _map_pickle(path)
    except ModelError:
        raise
    except Exception as error:  # a damaged file can make either reader raise almost anything
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise CapacityError(
                f"There is too little memory to open {path}; free some, or use smaller shards."
            ) from None
        raise damaged(path) from error


def safetensors_spans(file: BinaryIO) -> dict[str, range]:
    """Where each tensor's bytes lie in a file that `map_tensors` has accepted, which the package does not tell."""
    header_bytes = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    return {name: range(*(8 + header_bytes + at for at in each["data_offsets"])) for name, each in header.items()}


def unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"Cannot read {path} ({error.strerror}); restore the file or its permissions.")


def damaged(path: Path) -> ModelError:
    # In the Hub's cache the name is a link, and deleting only the link would bring the same bytes back.
    stored = f"delete {path.resolve()}" if path.is_symlink() else "delete it"
    return ModelError(f"{path} is truncated or corrupt; {stored} and download or copy it again.")


def _map_safetensors(path: Path) -> dict[str, torch.Tensor]:
    with safe_open(path, framework="pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)


def _map_pickle(path: Path) -> dict[str, torch.Tensor]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols and old storage classes
            # Files from before torch 1.6 are not zip archives, and cannot be mapped.
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if code := re.search(r"GLOBAL (\S+)", str(error)):
            raise ModelError(
                f"{path} asks to run code ({code[1]}), and only plain tensors are read; use a safetensors checkpoint."
            ) from None
        raise
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in content.items()
    ):
        raise ModelError(f"{path} holds something other than named tensors; save the model with save_pretrained().")
    for name, tensor in content.items():
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ModelError(f"The tensor {name!r} in {path} is sparse or nested; save it as an ordinary tensor.")
    return {name: tensor.detach() for name, tensor in content.items()}
