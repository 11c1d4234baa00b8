"""The plain model within a checkpoint: the base of a whole PEFT model, or the text model of a multimodal one."""

from collections.abc import Sequence

from torch import Tensor

from tokenmill.config.adapter_names import in_text_model, is_for_images, parse_name
from tokenmill.errors import ModelError
from tokenmill.kernels.quantised import Quantised
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.window import StackShape, Window

_MARKS = ("base_model.model.", ".base_layer.", ".lora_A.", "language_model.", "text_model.")


def unwrapped(checkpoint: Checkpoint, source: str, *, has_adapter: bool = False) -> Checkpoint:
    """The checkpoint under a plain model's names. `has_adapter`: the caller applies the adapter that it may hold."""
    if not any(mark in name for name in checkpoint.names for mark in _MARKS):
        return checkpoint
    stored_names = {}
    for stored_name in sorted(checkpoint.names):
        name = parse_name(stored_name)
        if is_for_images(name.module):
            continue
        if not name.is_adapters_own:
            stored_names[in_text_model(name.plain)] = stored_name
        elif not has_adapter:
            raise ModelError(
                f"The weights of {source!r} hold an unmerged adapter ({stored_name!r}); to apply it, pass them as the "
                "model with its adapter_config.json beside them, or else save them after merge_and_unload()."
            )
    return _UnwrappedCheckpoint(checkpoint, stored_names)


class _UnwrappedCheckpoint(Checkpoint):
    def __init__(self, checkpoint: Checkpoint, stored_names: dict[str, str]) -> None:
        self.device = checkpoint.device
        self.names = frozenset(stored_names)
        self.num_parameters = checkpoint.num_parameters
        self._checkpoint = checkpoint
        self._stored_names = stored_names
        self._stored_modules = {
            name.rpartition(".")[0]: stored.rpartition(".")[0] for name, stored in stored_names.items()
        }

    def read(self, name: str, shape: Sequence[int], rows: range | None = None) -> Tensor:
        return self._checkpoint.read(self._stored_names.get(name, name), shape, rows)

    def read_matrix(
        self, module: str, outputs: int, inputs: int, *, transposed: bool = False, window: Window | None = None
    ) -> Tensor | Quantised:
        stored = self._stored_modules.get(module, module)
        return self._checkpoint.read_matrix(stored, outputs, inputs, transposed=transposed, window=window)

    def read_stack(
        self, name: str, shape: StackShape, experts: range, *, transposed: bool = False
    ) -> Tensor | Quantised:
        module, _, leaf = name.rpartition(".")
        return self._checkpoint.read_stack(
            f"{self._stored_modules.get(module, module)}.{leaf}", shape, experts, transposed=transposed
        )

    def has_matrix(self, module: str) -> bool:
        return self._checkpoint.has_matrix(self._stored_modules.get(module, module))

    def unread(self) -> list[str]:
        unread = set(self._checkpoint.unread())
        return sorted(name for name, stored in self._stored_names.items() if stored in unread)

    def close(self, *, complete: bool = False) -> None:
        self._checkpoint.close(complete=complete)
