"""The names and shapes in a file of weights, read without torch."""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import Any

from safetensors import safe_open


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Empty for a file that cannot be read: the reader of its tensors says what is wrong with it."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="numpy") as file:
                return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        with zipfile.ZipFile(path) as archive:
            (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            shapes = _ShapeUnpickler(archive.open(index)).load()
        return {str(name): tuple(map(int, shape)) for name, shape in shapes.items()}
    except Exception:  # a damaged file can make either reader raise almost anything
        return {}


class _ShapeUnpickler(pickle.Unpickler):
    """Loads what torch.save wrote with a shape in the place of each tensor. It imports nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "OrderedDict":
            return collections.OrderedDict
        if name.startswith("_rebuild_tensor"):
            return lambda storage, offset, shape, *_: shape
        return lambda first, *_: first  # a parameter around a tensor; a storage's class is named but never called

    def persistent_load(self, storage: Any) -> None:
        """Values are not read."""
