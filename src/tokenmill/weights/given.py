"""Tensors that a caller hands over, in any of transformers' spellings, as a checkpoint in a model's own.

A *key* is what all spellings of a name have in common. A tensor that holds all experts has a key for each of their
matrices, since a model in memory fuses those that its files keep apart.
"""

import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tokenmill.config.adapter_names import bare, parse_name
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.window import Part, StackShape, Window, leading, part_of

Shape = tuple[int, ...]

_RESPELLINGS = {
    r"^(bert|roberta)\.": "",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def key_of(name: str) -> str:
    """An adapter's own tensors keep their names, so that they match nothing."""
    parsed = parse_name(name)
    key = bare(parsed.plain) if parsed.role == "base" else name
    for pattern, usual in _RESPELLINGS.items():
        key = re.sub(pattern, usual, key)
    return key


def pieces_of(key: str, shape: Shape) -> dict[str, Shape]:
    """The keys of a tensor's pieces, which lie one after another, and their shapes. Most tensors are one piece."""
    module, _, leaf = key.rpartition(".")
    if not (module.endswith(".experts") and leaf in _FUSED and len(shape) == 3) or shape[1] % len(_FUSED[leaf]):
        return {key: shape}
    piece = (shape[1] // len(_FUSED[leaf]), shape[2])
    return {f"{module}.{expert}.{name}.weight": piece for expert in range(shape[0]) for name in _FUSED[leaf]}


def cut(key: str, tensor: Tensor) -> dict[str, Tensor]:
    """Views, by the keys of `pieces_of`."""
    pieces = pieces_of(key, tuple(tensor.shape))
    if key in pieces:
        return {key: tensor}
    halves = [half for expert in tensor for half in expert.chunk(len(pieces) // len(tensor))]
    return dict(zip(pieces, halves, strict=True))


class GivenCheckpoint(Checkpoint):
    """Its pieces have been checked. One that it lacks reads as NaN."""

    def __init__(self, pieces: Mapping[str, Tensor], key_of: Callable[[str], str], device: torch.device) -> None:
        self.device, self.names, self.num_parameters = device, frozenset(pieces), None
        self._pieces, self._key_of = pieces, key_of

    def read(self, name: str, shape: Sequence[int], rows: range | None = None) -> Tensor:
        return self._read(name, tuple(shape), leading(rows))

    def read_matrix(
        self, module: str, outputs: int, inputs: int, *, transposed: bool = False, window: Window | None = None
    ) -> Tensor:
        name, window = f"{module}.weight", window or Window.whole(outputs, inputs)
        if transposed:
            return self._read(name, (inputs, outputs), window.transposed()).T
        return self._read(name, (outputs, inputs), window)

    def read_stack(self, name: str, shape: StackShape, experts: range, *, transposed: bool = False) -> Tensor:
        if transposed:
            return self._read(name, (shape.num_experts, shape.inputs, shape.outputs), (experts,)).mT.flatten(0, 1)
        return self._read(name, tuple(shape), (experts,)).flatten(0, 1)

    def unread(self) -> list[str]:
        return []

    def close(self, *, complete: bool = False) -> None:
        """The tensors are the caller's."""

    def _read(self, name: str, shape: Shape, part: Part) -> Tensor:
        pieces = [self._piece(key, size) for key, size in pieces_of(self._key_of(name), shape).items()]
        whole = pieces[0] if len(pieces) == 1 else torch.cat([each.to(self.device) for each in pieces])
        return part_of(whole.view(shape), part).to(self.device)

    def _piece(self, key: str, shape: Shape) -> Tensor:
        if key in self._pieces:
            return self._pieces[key]
        return torch.full((), torch.nan, dtype=torch.bfloat16, device=self.device).expand(shape)
