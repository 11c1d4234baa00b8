"""A model's tensors by name, whatever files they are in."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from tokenmill.config.engine import EngineConfig
from tokenmill.config.model import ModelConfig
from tokenmill.config.quantisation_scheme import HEAD
from tokenmill.errors import ModelError
from tokenmill.kernels.quantised import Quantised
from tokenmill.logs import progress_bar
from tokenmill.weights.formats import map_tensors
from tokenmill.weights.quantised.dummy import dummy_matrix
from tokenmill.weights.selection import select_weight_files

_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Checkpoint(ABC):
    """A context manager. A tensor that was read stays valid after it closes, and keeps its whole file mapped."""

    names: frozenset[str]  # empty for dummy weights
    num_parameters: int | None  # the elements of all tensors; None for dummy weights

    @abstractmethod
    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """The tensor, which must have this shape. Treat it as read-only; it need not be contiguous or aligned."""

    def read_matrix(
        self, module: str, outputs: int, inputs: int, *, transposed: bool = False
    ) -> torch.Tensor | Quantised:
        """A linear module's weight as [outputs, inputs]. With `transposed`, its plain form is stored the other way."""
        name = f"{module}.weight"
        return self.read(name, (inputs, outputs)).T if transposed else self.read(name, (outputs, inputs))

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self.names

    @abstractmethod
    def unread(self) -> list[str]:
        """The names that `read` was never asked for."""

    @abstractmethod
    def close(self, *, complete: bool = False) -> None: ...

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(complete=error_type is None)


def open_checkpoint(config: EngineConfig, device: torch.device) -> Checkpoint:
    """Download the weights if need be. Stored tensors come on the CPU; dummy ones are made on `device`."""
    if config.args.load_format == "dummy":
        return _DummyCheckpoint(config.model, device)
    selected = select_weight_files(config.files, config.args.load_format)
    tensors = _gather(config.files.fetch(selected.names), selected.index)
    return _StoredCheckpoint(config.files.source, tensors, show_progress=config.args.use_tqdm_on_load)


def _gather(paths: list[Path], index: dict[str, str]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    homes: dict[str, Path] = {}
    for path in paths:
        for name, tensor in map_tensors(path).items():
            if name in index and Path(index[name]).name != path.name:
                continue
            if name in homes:
                raise ModelError(f"The tensor {name!r} is in both {homes[name]} and {path}; move the stale file away.")
            tensors[name], homes[name] = tensor, path
    return tensors


class _StoredCheckpoint(Checkpoint):
    def __init__(self, source: str, tensors: dict[str, torch.Tensor], *, show_progress: bool) -> None:
        self.names = frozenset(tensors)
        self.num_parameters = sum(tensor.numel() for tensor in tensors.values())
        self._source = source
        self._tensors = tensors
        self._unread = set(tensors)
        total_bytes = sum(tensor.nbytes for tensor in tensors.values())
        self._progress = progress_bar(total=total_bytes, description="Loading weights", unit="B", enabled=show_progress)

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        if name not in self.names:
            if wrapped := min((each for each in self.names if each.endswith(f".{name}")), default=None):
                raise ModelError(
                    f"The weights of {self._source!r} lack the tensor {name!r}, but have {wrapped!r}; save the model "
                    "itself, and not a wrapper such as torch.compile's, DistributedDataParallel or PEFT's."
                )
            raise ModelError(
                f"The weights of {self._source!r} lack the tensor {name!r}; "
                "check that every shard is there and that config.json belongs to them."
            )
        tensor = self._tensors[name]
        if tensor.dtype not in _FLOAT_DTYPES:
            raise ModelError(
                f"The tensor {name!r} of {self._source!r} is {tensor.dtype}, and quantised weights are not supported; "
                "use the model's 16-bit checkpoint."
            )
        if tensor.is_meta:
            raise ModelError(
                f"The tensor {name!r} of {self._source!r} was saved from the meta device, and has no values; "
                "load the whole model into memory and save it again."
            )
        if tensor.shape != tuple(shape):
            raise ModelError(
                f"The tensor {name!r} of {self._source!r} has the shape {list(tensor.shape)}, but config.json implies "
                f"{list(shape)}; check that config.json and hf_overrides fit these weights."
            )
        if name in self._unread:
            self._unread.remove(name)
            self._progress.update(tensor.nbytes)
        return tensor

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def close(self, *, complete: bool = False) -> None:
        if complete:  # tied and unused tensors are never read
            self._progress.update(sum(tensor.nbytes for name, tensor in self._tensors.items() if name in self._unread))
        self._progress.close()
        self._tensors = {}


class _DummyCheckpoint(Checkpoint):
    """Random weights that depend only on each tensor's name and shape, and on the kind of device."""

    # Drawing billions of numbers would take a CPU minutes, so a large tensor repeats this many.
    # The count is prime, so that no two rows come out the same.
    _PERIOD = 1_000_003

    def __init__(self, model: ModelConfig, device: torch.device) -> None:
        self.names = frozenset()
        self.num_parameters = None
        self._quantisation = model.quantisation
        self._root = "transformer." if model.family == "gpt2" else "model."
        self._generator = torch.Generator(device)

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        mean = 1.0 if len(shape) == 1 and name.endswith("weight") else 0.0  # a norm's scale
        return self._draw(name, shape, lambda noise: (mean + 0.02 * noise).to(torch.bfloat16))

    def read_matrix(
        self, module: str, outputs: int, inputs: int, *, transposed: bool = False
    ) -> torch.Tensor | Quantised:
        # With no names to go by, the loader leaves out the root that config.json's rules spell.
        full_name = module if module == HEAD else self._root + module.removeprefix(self._root)
        scheme = self._quantisation.scheme_of(full_name) if self._quantisation else None
        if scheme is None or scheme.code == "nf4":
            return super().read_matrix(module, outputs, inputs, transposed=transposed)
        return dummy_matrix(scheme, outputs, inputs, partial(self._draw, module))

    def _draw(self, name: str, shape: Sequence[int], convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        size = math.prod(shape)
        self._generator.manual_seed(zlib.crc32(name.encode()))
        noise = torch.empty(min(size, self._PERIOD), device=self._generator.device, dtype=torch.float32)
        values = convert(noise.normal_(generator=self._generator))
        return values.repeat(math.ceil(size / self._PERIOD))[:size].view(tuple(shape))

    def unread(self) -> list[str]:
        return []

    def close(self, *, complete: bool = False) -> None:
        """Nothing is mapped."""
