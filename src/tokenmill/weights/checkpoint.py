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
from tokenmill.logs import logger, progress_bar
from tokenmill.weights.formats import map_tensors
from tokenmill.weights.pages import MappedPages
from tokenmill.weights.quantised import readers, stacks
from tokenmill.weights.quantised.dummy import dummy_matrix
from tokenmill.weights.quantised.stored import Shape, StoredModule
from tokenmill.weights.selection import select_weight_files
from tokenmill.weights.upload import Uploader
from tokenmill.weights.window import Part, StackShape, Window, leading, part_of

_FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")


class Checkpoint(ABC):
    """A context manager. A tensor that was read stays valid after it closes; on the CPU it keeps its file mapped.

    Reading a part checks the whole tensor's name, dtype and shape, and counts it as read. An empty part does only that.
    """

    device: torch.device  # where all that is read comes; on a GPU, in the order of the current stream
    names: frozenset[str]  # empty for dummy weights
    num_parameters: int | None  # the elements of all tensors; None for dummy weights

    @abstractmethod
    def read(self, name: str, shape: Sequence[int], rows: range | None = None) -> torch.Tensor:
        """The tensor, which must have this shape, or only `rows` of its first dimension.

        Treat it as read-only; it need not be contiguous or aligned.
        """

    @abstractmethod
    def read_matrix(
        self, module: str, outputs: int, inputs: int, *, transposed: bool = False, window: Window | None = None
    ) -> torch.Tensor | Quantised:
        """A linear module's weight as [outputs, inputs], or only a window of that.

        With `transposed`, its plain form is stored the other way. A quantised one's columns are as `Quantised` counts
        them, and must pass `check_cut`.
        """

    @abstractmethod
    def read_stack(
        self, name: str, shape: StackShape, experts: range, *, transposed: bool = False
    ) -> torch.Tensor | Quantised:
        """Of a tensor that holds a matrix for each expert, the rows of these experts, one after another.

        With `transposed`, its plain form is stored as [experts, inputs, outputs].
        """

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


def open_checkpoint(config: EngineConfig, device: torch.device, *, quiet: bool = False) -> Checkpoint:
    """Downloads the weights if need be. With `quiet` it shows no progress bar, whatever the arguments say."""
    if config.args.load_format == "dummy":
        return _DummyCheckpoint(config.model, device)
    (tensors, homes), quantisation = _gather(config), config.model.quantisation
    if quantisation and quantisation.method == "bitsandbytes":
        then = f"quantised to {config.model.quantise_to}"
        logger.info(
            "The bitsandbytes NF4 weights of %s are dequantised while they load, and %s.",
            config.files.source,
            then
            if config.model.quantise_to
            else 'take the memory of unquantised ones; quantization="int8" halves that',
        )
    uploader = Uploader(homes, device) if _needs_upload(device) else None
    pages = MappedPages(set(homes.values()), tensors.values())
    return _StoredCheckpoint(config, tensors, pages, device, uploader, config.args.use_tqdm_on_load and not quiet)


def map_checkpoint(config: EngineConfig) -> dict[str, torch.Tensor]:
    """The tensors as they are stored, unchecked."""
    return _gather(config)[0]


def _needs_upload(device: torch.device) -> bool:
    """A CPU's kernels pack straight from the mapped files."""
    return device.type != "cpu"


def _gather(config: EngineConfig) -> tuple[dict[str, torch.Tensor], dict[str, Path]]:
    """The tensors, and the file of each."""
    tensors: dict[str, torch.Tensor] = {}
    homes: dict[str, Path] = {}
    selected = select_weight_files(config.files, config.args.load_format)
    for path in config.files.fetch(selected.names):
        for name, tensor in map_tensors(path).items():
            if name in selected.index and Path(selected.index[name]).name != path.name:
                continue
            if name in homes:
                raise ModelError(f"The tensor {name!r} is in both {homes[name]} and {path}; move the stale file away.")
            tensors[name], homes[name] = tensor, path
    return tensors, homes


def _read_plain(
    read: Callable[[str, Shape, Part], torch.Tensor], module: str, shape: Shape, window: Window, *, transposed: bool
) -> torch.Tensor:
    name = f"{module}.weight"
    return read(name, shape[::-1], window.transposed()).T if transposed else read(name, shape, window)


class _StoredCheckpoint(Checkpoint):
    def __init__(
        self,
        config: EngineConfig,
        tensors: dict[str, torch.Tensor],
        pages: MappedPages,
        device: torch.device,
        uploader: Uploader | None,
        shows_progress: bool,
    ) -> None:
        self.device = device
        self.names = frozenset(tensors)
        self.num_parameters = sum(tensor.numel() for tensor in tensors.values())
        self._source = config.files.source
        self._quantisation = config.model.quantisation
        self._pages = pages
        self._uploader = uploader
        self._tensors = tensors
        self._unread = {name for name in tensors if not (self._quantisation and name.endswith(readers.UNUSED))}
        total_bytes = sum(tensors[name].nbytes for name in self._unread)
        self._progress = progress_bar(
            total=total_bytes, description="Loading weights", unit="B", enabled=shows_progress
        )

    def read(self, name: str, shape: Sequence[int], rows: range | None = None) -> torch.Tensor:
        if name.endswith(".weight") and self._is_quantised(name.removesuffix(".weight")):
            raise ModelError(
                f"The tensor {name!r} of {self._source!r} is quantised, which only a linear layer's may be; "
                "use a checkpoint that keeps it in 16 bits."
            )
        return self._read_floats(name, tuple(shape), leading(rows))

    def read_matrix(
        self, module: str, outputs: int, inputs: int, *, transposed: bool = False, window: Window | None = None
    ) -> torch.Tensor | Quantised:
        self._pages.release()
        window = window or Window.whole(outputs, inputs)
        # The tensors say whether a module is quantised, since each writer reads its list of exceptions its own way.
        if not self._is_quantised(module):
            return _read_plain(self._read_floats, module, (outputs, inputs), window, transposed=transposed)
        if self._quantisation is None or not self._quantisation.schemes:
            raise ModelError(
                f"The module {module!r} of {self._source!r} is quantised, but no quantization_config says how; "
                "restore the config.json that was saved with these weights."
            )
        scheme = self._quantisation.scheme_of(module) or self._quantisation.schemes[-1]
        stored = StoredModule(
            module, outputs, inputs, window, scheme, self.device, self._source, self.names, self._checked, self._fetch
        )
        if transposed and scheme.layout not in readers.TRANSPOSING:
            raise stored.error(f"is a Conv1D quantised with {self._quantisation.method}")
        # AutoGPTQ gives every module a bias, of zeros where the architecture has none.
        if (bias := self._tensors.get(f"{module}.bias")) is not None and not bias.is_meta and not bias.any():
            self._count_as_read(f"{module}.bias")
        return readers.read_module(stored)

    def read_stack(
        self, name: str, shape: StackShape, experts: range, *, transposed: bool = False
    ) -> torch.Tensor | Quantised:
        self._pages.release()

        def take(suffix: str, dtypes: Sequence[str], *sizes: int) -> torch.Tensor:
            self._checked(name + suffix, dtypes, [(shape.num_experts, *sizes)])
            return self._fetch(name + suffix, (experts,))

        if f"{name}_blocks" in self.names:
            return stacks.read_mxfp4(take, shape)
        if f"{name}_scale_inv" in self.names and self._quantisation and self._quantisation.schemes:
            return stacks.read_fp8(take, shape, self._quantisation.scheme_of(name) or self._quantisation.schemes[-1])
        if transposed:
            return take("", _FLOAT_DTYPES, shape.inputs, shape.outputs).mT.flatten(0, 1)
        return take("", _FLOAT_DTYPES, shape.outputs, shape.inputs).flatten(0, 1)

    def has_matrix(self, module: str) -> bool:
        return super().has_matrix(module) or self._is_quantised(module)

    def _is_quantised(self, module: str) -> bool:
        return any(f"{module}.{part}" in self.names for part in readers.SIGNS)

    def _read_floats(self, name: str, shape: Shape, part: Part) -> torch.Tensor:
        self._checked(name, _FLOAT_DTYPES, [shape])
        return self._fetch(name, part)

    def _checked(self, name: str, dtypes: Sequence[str], shapes: Sequence[Shape]) -> torch.Tensor:
        """The mapped tensor. With no shapes, it may have any."""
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
        if str(tensor.dtype).removeprefix("torch.") not in dtypes:
            raise ModelError(
                f"The tensor {name!r} of {self._source!r} is {tensor.dtype}, but config.json implies {dtypes[0]}; "
                "check that its quantization_config fits these weights, or use the model's 16-bit checkpoint."
            )
        if tensor.is_meta:
            raise ModelError(
                f"The tensor {name!r} of {self._source!r} was saved from the meta device, and has no values; "
                "load the whole model into memory and save it again."
            )
        if shapes and tensor.shape not in shapes:
            raise ModelError(
                f"The tensor {name!r} of {self._source!r} has the shape {list(tensor.shape)}, but config.json implies "
                f"{list(shapes[0])}; check that config.json and hf_overrides fit these weights."
            )
        return tensor

    def _fetch(self, name: str, part: Part) -> torch.Tensor:
        mapped = self._tensors[name]
        tensor = part_of(mapped, part) if self._uploader is None else self._uploader.upload(name, mapped, part)
        self._count_as_read(name)
        return tensor

    def _count_as_read(self, name: str) -> None:
        if name in self._unread:
            self._unread.remove(name)
            self._progress.update(self._tensors[name].nbytes)

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def close(self, *, complete: bool = False) -> None:
        if complete:  # tied and unused tensors are never read
            self._progress.update(sum(tensor.nbytes for name, tensor in self._tensors.items() if name in self._unread))
        self._progress.close()
        if self._uploader is not None:
            self._uploader.close()
        self._pages.close()
        self._tensors = {}


class _DummyCheckpoint(Checkpoint):
    """Random weights that depend only on each tensor's name and shape, and on the kind of device."""

    # Drawing billions of numbers would take a CPU minutes, so a large tensor repeats this many.
    # The count is prime, so that no two rows come out the same.
    _PERIOD = 1_000_003

    def __init__(self, model: ModelConfig, device: torch.device) -> None:
        self.device = device
        self.names = frozenset()
        self.num_parameters = None
        self._quantisation = model.quantisation
        self._root = "transformer." if model.family == "gpt2" else "model."
        self._generator = torch.Generator(device)

    def read(self, name: str, shape: Sequence[int], rows: range | None = None) -> torch.Tensor:
        return self._draw_floats(name, tuple(shape), leading(rows))

    def read_matrix(
        self, module: str, outputs: int, inputs: int, *, transposed: bool = False, window: Window | None = None
    ) -> torch.Tensor | Quantised:
        window = window or Window.whole(outputs, inputs)
        # With no names to go by, the loader leaves out the root that config.json's rules spell.
        full_name = module if module == HEAD else self._root + module.removeprefix(self._root)
        scheme = self._quantisation.scheme_of(full_name) if self._quantisation else None
        if scheme is None or scheme.code == "nf4":
            return _read_plain(self._draw_floats, module, (outputs, inputs), window, transposed=transposed)
        return dummy_matrix(scheme, outputs, inputs, window, partial(self._draw, module))

    def read_stack(
        self, name: str, shape: StackShape, experts: range, *, transposed: bool = False
    ) -> torch.Tensor | Quantised:
        rows = range(experts.start * shape.outputs, experts.stop * shape.outputs)
        return self.read_matrix(
            name, shape.num_experts * shape.outputs, shape.inputs, window=Window(rows, range(shape.inputs))
        )

    def _draw_floats(self, name: str, shape: Shape, part: Part) -> torch.Tensor:
        mean = 1.0 if len(shape) == 1 and name.endswith(("weight", "scale", "scalar")) else 0.0  # a gain
        return self._draw(name, shape, part, lambda noise: (mean + 0.02 * noise).to(torch.bfloat16))

    def _draw(
        self, name: str, shape: Shape, part: Part, convert: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """Makes whole rows, and of those only the part's."""
        period, start = min(math.prod(shape), self._PERIOD), 0
        if part:
            rows = part[0]
            start, shape = rows.start * math.prod(shape[1:]), (len(rows), *shape[1:])
            part = (range(len(rows)), *part[1:])
        size = math.prod(shape)
        self._generator.manual_seed(zlib.crc32(name.encode()))
        noise = torch.empty(period if size else 0, device=self._generator.device, dtype=torch.float32)
        values = convert(noise.normal_(generator=self._generator)).roll(-start)
        return part_of(values.repeat(math.ceil(size / self._PERIOD))[:size].view(shape), part)

    def unread(self) -> list[str]:
        return []

    def close(self, *, complete: bool = False) -> None:
        """Nothing is mapped."""
