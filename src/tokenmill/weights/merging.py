"""A checkpoint with an adapter merged into it, in float32 and one tensor at a time, as they are read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenmill.config.adapter import Base
from tokenmill.config.adapter_names import HEAD, bare, is_in_mixture, is_token_table, is_vocabulary
from tokenmill.errors import ModelError
from tokenmill.kernels.quantised import Quantised
from tokenmill.logs import logger
from tokenmill.weights.adapter import Adapter, Change
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.unwrapping import unwrapped
from tokenmill.weights.window import EMPTY, StackShape, Window, leading, part_of


class MergedCheckpoint(Checkpoint):
    """Load the model from it, then call `check_used`, and apply what is left in `unmerged` at run time."""

    def __init__(self, checkpoint: Checkpoint, adapter: Adapter) -> None:
        base = adapter.base or Base("its base", is_tied=False, is_beside_adapter=False)
        self._base = unwrapped(checkpoint, base.source, has_adapter=base.is_beside_adapter)
        self._base_source, self._is_tied = base.source, base.is_tied
        self._adapter = adapter
        self.device = checkpoint.device
        self.names = self._base.names
        self.num_parameters = checkpoint.num_parameters
        # The adapter's names of modules and tensors, by their bare forms.
        self._spellings = {bare(name): name for name in (*adapter.changes, *adapter.replacements, *adapter.token_rows)}
        self._used: set[tuple[str, str]] = set()  # what was applied, as (kind, the adapter's name)
        self._superseded: list[str] = []  # the beginnings of the base's names that need not be read
        self._left_out: dict[str, Change] = {}

    @property
    def unmerged(self) -> Adapter | None:
        """The whole changes to quantised matrices, by the checkpoint's names. Rounding a sum again would lose them."""
        if not self._left_out:
            return None
        return Adapter(self._adapter.source, self._adapter.digest, dict(self._left_out), {})

    def read(self, name: str, shape: Sequence[int], rows: range | None = None) -> Tensor:
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and len(shape) == 2:
            return self._read_table(module, shape[0], shape[1], range(shape[0]) if rows is None else rows)
        tensor = self._read_or_replace(name, shape, rows)
        change = self._adapter.changes.get(self._spelling(module))
        if leaf == "bias" and change is not None and change.bias is not None:
            self._adapter.check_fit(self._spelling(module), shape[0], change.shape[1])
            self._used.add(("bias", self._spelling(module)))
            return tensor.float() + part_of(change.bias, leading(rows)).to(tensor.device)
        return tensor

    def read_matrix(
        self, module: str, outputs: int, inputs: int, *, transposed: bool = False, window: Window | None = None
    ) -> Tensor | Quantised:
        weight: Tensor | Quantised
        wanted = window or Window.whole(outputs, inputs)
        read_base = partial(self._base.read_matrix, self._home(module), outputs, inputs, transposed=transposed)
        replacement = self._replacement(f"{module}.weight", (inputs, outputs) if transposed else (outputs, inputs))
        window = self._needed_to_merge(module, wanted, inputs)
        if replacement is not None:
            weight = part_of(replacement.T if transposed else replacement, window).to(self.device)
        elif window != wanted and isinstance(read_base(window=EMPTY), Quantised):  # which is not merged into
            weight = read_base(window=wanted)
        else:
            weight = read_base(window=window)
        change = self._change(module, outputs, inputs)
        if isinstance(weight, Quantised):
            if change is not None:
                if is_in_mixture(module):
                    raise self._adapter.unmatched(change.tensor_name(module))
                self._left_out[module] = replace(change, bias=None)
            return weight
        weight = self._with_token_rows(module, weight, (outputs, inputs), window)
        return weight if change is None else part_of(_merged(weight, change, window), wanted.within(window))

    def read_stack(
        self, name: str, shape: StackShape, experts: range, *, transposed: bool = False
    ) -> Tensor | Quantised:
        return self._base.read_stack(name, shape, experts, transposed=transposed)

    def has_matrix(self, module: str) -> bool:
        return self._base.has_matrix(module) or self._spelling(f"{module}.weight") in self._adapter.replacements

    def unread(self) -> list[str]:
        return [name for name in self._base.unread() if not name.startswith(tuple(self._superseded))]

    def close(self, *, complete: bool = False) -> None:
        self._base.close(complete=complete)

    def check_used(self) -> None:
        """Refuses an adapter of which anything is left over, and otherwise logs what was done with it."""
        adapter = self._adapter
        for module, change in adapter.changes.items():
            if ("change", module) not in self._used:
                raise adapter.unmatched(change.tensor_name(module))
            if change.bias is not None and ("bias", module) not in self._used:
                raise ModelError(
                    f"The adapter {adapter.source!r} sets lora_bias, and {module!r} has no bias to merge that into; "
                    "train it without lora_bias."
                )
        for kind, names in (("replacement", adapter.replacements), ("rows", adapter.token_rows)):
            if left_over := [name for name in names if (kind, name) not in self._used]:
                raise adapter.unmatched(left_over[0])
        self._report()

    def _report(self) -> None:
        adapter, base = self._adapter, self._base_source
        size = f"{len(adapter.changes)} modules, rank {adapter.max_rank}"
        size += f", {len(adapter.replacements)} tensors replaced" if adapter.replacements else ""
        if self._left_out:
            logger.info("Applying the adapter %s (%s) unmerged to %s, which is quantised.", adapter.source, size, base)
        else:
            logger.info("Merged the adapter %s (%s) into %s.", adapter.source, size, base)

    def _read_table(self, module: str, tokens: int, width: int, rows: range) -> Tensor:
        """To a change, a table's rows are the inputs."""
        wanted = Window(range(width), rows)
        window = self._needed_to_merge(module, wanted, tokens)
        table = self._read_or_replace(f"{module}.weight", (tokens, width), window.columns)
        table = self._with_token_rows(module, table, (tokens, width), window.transposed())
        change = self._change(module, width, tokens)
        return table if change is None else part_of(_merged(table.T, change, window), wanted.within(window)).T

    def _read_or_replace(self, name: str, shape: Sequence[int], rows: range | None) -> Tensor:
        if (replacement := self._replacement(name, shape)) is not None:
            return part_of(replacement, leading(rows)).to(self.device)
        module, _, leaf = name.rpartition(".")
        return self._base.read(f"{self._home(module)}.{leaf}", shape, rows)

    def _needed_to_merge(self, module: str, window: Window, inputs: int) -> Window:
        """DoRA takes the norms of whole rows."""
        change = self._adapter.changes.get(self._spelling(module))
        return window if change is None or change.magnitudes is None else window.with_whole_rows(inputs)

    def _spelling(self, name: str) -> str:
        return self._spellings.get(bare(name), name)

    def _home(self, module: str) -> str:
        """The base's module with these weights. Of two that are tied, a checkpoint may hold either."""
        if not (self._is_tied and is_vocabulary(module)) or self._base.has_matrix(module):
            return module
        stored = (name.removesuffix(".weight") for name in self._base.names if name.endswith(".weight"))
        return next(filter(is_vocabulary, stored), module)

    def _replacement(self, name: str, shape: Sequence[int]) -> Tensor | None:
        adapter, own = self._adapter, self._spelling(name)
        module, _, leaf = name.rpartition(".")
        if own not in adapter.replacements and self._is_tied and is_vocabulary(module) and leaf == "weight":
            # PEFT loads a saved embedding into the tensor that both modules share, unless it trained a copy.
            saved = (each.removesuffix(".weight") for each in adapter.replacements if each.endswith(".weight"))
            shared = (each for each in saved if is_vocabulary(each) and each not in adapter.copied_modules)
            own = f"{next(shared, module)}.weight"
        if own not in adapter.replacements:
            return None
        tensor = adapter.replacements[own]
        if tensor.shape != tuple(shape):
            raise adapter.misshapen(own, tensor.shape, tuple(shape))
        self._used.add(("replacement", own))
        self._superseded.append(name)
        if leaf == "weight":  # a quantised matrix goes by other names
            self._superseded += [
                each for each in self.names if each.startswith(f"{module}.") and not each.endswith(".bias")
            ]
        return tensor

    def _change(self, module: str, outputs: int, inputs: int) -> Change | None:
        own = self._spelling(module)
        if own not in self._adapter.changes:
            return None
        self._adapter.check_fit(own, outputs, inputs)
        self._used.add(("change", own))
        return self._adapter.changes[own]

    def _with_token_rows(self, module: str, weight: Tensor, shape: tuple[int, int], window: Window) -> Tensor:
        """`weight` is that window of a matrix of that shape."""
        adapter, own = self._adapter, self._spelling(module)
        if module == HEAD and self._is_tied and HEAD not in map(bare, (*adapter.token_rows, *adapter.copied_modules)):
            own = next(filter(is_token_table, adapter.token_rows), own)
        if own not in adapter.token_rows:
            return weight
        token_ids, rows = adapter.token_rows[own]
        if (largest := int(token_ids.max())) >= shape[0]:
            raise ModelError(
                f"The trainable_token_indices of the adapter {adapter.source!r} reach {largest}, and the model has "
                f"{shape[0]} tokens; save the adapter again with save_embedding_layers=True."
            )
        if rows.shape[1] != shape[1]:
            raise adapter.misshapen(own, rows.shape, (len(rows), shape[1]))
        self._used.add(("rows", own))
        inside = (token_ids >= window.rows.start) & (token_ids < window.rows.stop)
        places, rows = token_ids[inside] - window.rows.start, rows[inside, window.columns.start : window.columns.stop]
        merged = weight.to(torch.float32, copy=True)
        return merged.index_copy_(0, places.to(merged.device), rows.to(merged))


def _merged(weight: Tensor, change: Change, window: Window) -> Tensor:
    """A new float32 tensor, laid out like `weight`, which is that window of the matrix."""
    merged = weight.to(torch.float32, copy=True)
    up, down = part_of(change.up, (window.rows,)), part_of(change.down, (range(change.rank), window.columns))
    merged.addmm_(up.to(merged), down.to(merged))
    if change.magnitudes is not None:
        norms = merged.norm(dim=1).clamp(min=1e-20)  # a row of zeros stays one
        merged *= (part_of(change.magnitudes, (window.rows,)).to(merged) / norms)[:, None]
    return merged
