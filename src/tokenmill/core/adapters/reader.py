"""From an adapter's files to factors that a slot can take, or to the reason why it cannot be applied whole."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from tokenmill.config.adapter import WEIGHT_FILES, AdapterFiles
from tokenmill.config.adapter_names import is_vocabulary
from tokenmill.config.engine import EngineConfig
from tokenmill.config.stamp import stamp
from tokenmill.core.adapters.base import BaseWeights
from tokenmill.core.adapters.store import Accepted
from tokenmill.errors import ModelError
from tokenmill.kernels.operands import Factors
from tokenmill.layers.adapters import AdapterBank
from tokenmill.weights.adapter import Adapter, matched, read_adapter
from tokenmill.weights.checkpoint import open_checkpoint
from tokenmill.weights.merging import MergedCheckpoint
from tokenmill.weights.unwrapping import unwrapped

_CPU = torch.device("cpu")


class AdapterReader:
    """It queues no work on the device, so any thread may use it while steps run."""

    def __init__(self, config: EngineConfig, bank: AdapterBank, merged: Adapter | None) -> None:
        """`merged` is the adapter that is part of the base, where the model was one."""
        self._config = config
        self._bank = bank
        self._merged = merged
        names = [name for name in config.files.names if name.endswith((".safetensors", ".bin"))]
        paths = [config.files.folder / name for name in names if not name.endswith(WEIGHT_FILES)]
        self._base_paths = [path for path in paths if path.exists()]
        self._base_stamp = stamp(self._base_paths)
        self._is_base_replaced = False
        self._dependant: str | None = None  # an adapter that was fitted to the base's files

    def leave_base(self, *, only_checks: bool) -> None:
        """Before the model gets other weights than those of its files."""
        if self._dependant is not None:
            raise ModelError(
                f"The adapter {self._dependant!r} was fitted to the present weights (it has DoRA's gains or saved "
                "modules), so they cannot be replaced; start an engine from the new ones."
            )
        self._is_base_replaced |= not only_checks

    def return_to_base(self) -> None:
        self._is_base_replaced = False

    def read(self, files: AdapterFiles) -> tuple[Accepted, dict[str, Factors]]:
        with torch.inference_mode(), _CPU:
            adapter = self._read(files)
            self._refuse_added_tokens(adapter)
            adapter = matched(adapter, self._bank.shapes())
            self._check_changes(adapter)
            gains = {}
            if adapter.replacements or any(change.magnitudes is not None for change in adapter.changes.values()):
                with self._base(adapter) as base:
                    if changed := [name for name, saved in adapter.replacements.items() if not base.holds(name, saved)]:
                        raise _needs_merging(adapter, f"replaces the tensor {changed[0]!r}")
                    gains = dora_gains(adapter, base)
            return Accepted(files, adapter.digest, gains), staged(adapter, gains, self._bank)

    def read_again(self, accepted: Accepted) -> dict[str, Factors] | None:
        """None if the files no longer hold that adapter."""
        with torch.inference_mode(), _CPU:
            try:
                adapter = self._read(accepted.files)
            except (ModelError, OSError):
                return None
            if adapter.digest != accepted.digest:
                return None
            return staged(matched(adapter, self._bank.shapes()), accepted.gains, self._bank)

    def _read(self, files: AdapterFiles) -> Adapter:
        return read_adapter(files).without_idle(self._config.model.cache_owners)

    def _refuse_added_tokens(self, adapter: Adapter) -> None:
        vocab_size = self._config.model.vocab_size
        for name, saved in adapter.replacements.items():
            if is_vocabulary(name.rpartition(".")[0]) and saved.ndim and len(saved) != vocab_size:
                raise _needs_merging(adapter, f"resizes {name!r} from {vocab_size} tokens to {len(saved)}")

    def _check_changes(self, adapter: Adapter) -> None:
        for module, change in adapter.changes.items():
            if change.rank > self._bank.max_rank:
                raise ModelError(
                    f"The adapter {adapter.source!r} has rank {change.rank} in {module!r}, above max_lora_rank="
                    f"{self._bank.max_rank}; start the engine with max_lora_rank={adapter.max_rank}."
                )
            if change.bias is not None and change.bias.any():
                raise _needs_merging(adapter, f"changes the bias of {module!r} (lora_bias)")

    @contextmanager
    def _base(self, adapter: Adapter) -> Iterator[BaseWeights]:
        source = self._config.files.source
        needs = f"The adapter {adapter.source!r} must be checked against the weights of {source!r}"
        if stamp(self._base_paths) != self._base_stamp:
            raise ModelError(f"{needs}, whose files have changed since they were loaded; start the engine again.")
        with open_checkpoint(self._config, _CPU, quiet=True) as stored:
            checkpoint = unwrapped(stored, source) if self._merged is None else MergedCheckpoint(stored, self._merged)
            yield BaseWeights(checkpoint, self._bank, _CPU)
        if self._is_base_replaced:  # asked last, since the step loop's thread may have replaced them meanwhile
            raise ModelError(f"{needs}, which have been replaced; start an engine from the new ones.")
        self._dependant = adapter.source


def dora_gains(adapter: Adapter, base: BaseWeights) -> dict[str, Tensor]:
    changes = adapter.changes.items()
    return {module: base.dora_gains(module, change) for module, change in changes if change.magnitudes is not None}


def staged(adapter: Adapter, gains: Mapping[str, Tensor], bank: AdapterBank) -> dict[str, Factors]:
    """In the slots' dtype, and for a GPU in pinned memory, so that filling a slot is only copies that nobody awaits."""
    dtype, device = bank.kernels.dtype, bank.kernels.device
    own = bank.own_parts({name: Factors(each.down, each.up, gains.get(name)) for name, each in adapter.changes.items()})
    downs = _in_one_buffer({module: each.down for module, each in own.items()}, dtype, device)
    ups = _in_one_buffer({module: each.up for module, each in own.items()}, dtype, device)
    gains = {module: each.gains for module, each in own.items() if each.gains is not None}
    gains = _in_one_buffer(gains, torch.float32, device)
    return {module: Factors(downs[module], ups[module], gains.get(module)) for module in own}


def _in_one_buffer(tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Pinning is slow for each allocation, whatever its size."""
    if not tensors:
        return {}
    sizes, is_cuda = [tensor.numel() for tensor in tensors.values()], device.type == "cuda"
    with torch.cuda.device(device) if is_cuda else nullcontext():  # a new thread starts on card 0
        buffer = torch.empty(sum(sizes), dtype=dtype, device=_CPU, pin_memory=is_cuda)
    places = zip(tensors.items(), buffer.split_with_sizes(sizes), strict=True)
    return {name: place.view(tensor.shape).copy_(tensor) for (name, tensor), place in places}


def _needs_merging(adapter: Adapter, problem: str) -> ModelError:
    return ModelError(f"The adapter {adapter.source!r} {problem}, which only merging can apply; pass it as the model.")
