"""The tensors of one quantised module, and the steps that several formats take to decode them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenmill.config.quantisation_scheme import Scheme
from tokenmill.errors import ModelError
from tokenmill.kernels.quantised import MIDPOINT, Code, Quantised

Shape = tuple[int, ...]
SCALE_DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu")  # by name: older torch lacks one


@dataclass(frozen=True)
class StoredModule:
    name: str
    outputs: int
    inputs: int
    scheme: Scheme
    device: torch.device
    source: str
    names: frozenset[str]  # of all the checkpoint's tensors
    read: Callable[[str, Sequence[str], Sequence[Shape]], Tensor]  # by name, allowed dtypes and allowed shapes

    @property
    def code(self) -> Code:
        assert self.scheme.code != "nf4"
        return self.scheme.code

    @property
    def group_size(self) -> int:
        return self.scheme.group_size or self.inputs

    @property
    def num_groups(self) -> int:
        return -(-self.inputs // self.group_size)

    def num_words(self, num_codes: int) -> int:
        return -(-num_codes * self.scheme.bits // 32)

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.names

    def take(self, part: str, dtypes: Sequence[str], *shapes: Shape) -> Tensor:
        """On the device, and read-only. With no shapes, it may have any."""
        return self.read(f"{self.name}.{part}", dtypes, shapes).to(self.device)

    def scalar(self, part: str) -> Tensor:
        return self.take(part, SCALE_DTYPES, (), (1,), (1, 1)).float().reshape(())

    def per_group(self, part: str, dtypes: Sequence[str] = SCALE_DTYPES) -> Tensor:
        """float32 [outputs, groups], from values for the whole matrix, for each row, or for each block."""
        rows = self.scheme.block_rows
        shapes: list[Shape] = [(-(-self.outputs // rows), self.num_groups)]
        if self.scheme.group_size is None:
            shapes += [(self.outputs,), (), (1,), (1, 1)]
        values = self.take(part, dtypes, *shapes).float().reshape(-1, self.num_groups)
        return values[torch.arange(self.outputs, device=self.device) // (rows if len(values) > 1 else self.outputs)]

    def matrix(self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Quantised:
        if zeros is not None and (zeros == MIDPOINT[self.code]).all():
            zeros = None  # the kernels then have less to read
        return Quantised(self.code, codes, scales.float(), self.group_size, zeros, fp8_inputs=self.scheme.fp8_inputs)

    def in_activation_order(self, matrix: Quantised, part: str) -> Quantised:
        """Brings each group's inputs together. `part` gives the group of each input."""
        if not self.has(part) and not self.scheme.reordered:
            return matrix
        groups = self.take(part, ("int32", "int64"), (self.inputs,))
        in_order = torch.arange(self.inputs, device=self.device) // self.group_size
        if (groups == in_order).all() or (groups == -1).all():  # compressed-tensors starts it at -1
            return matrix
        sorted_groups, order = groups.sort(stable=True)
        if (sorted_groups != in_order).any():
            raise self.error(f"has a {part} whose groups are not of {self.group_size} inputs each")
        return replace(matrix, codes=matrix.codes.gather(1, order.expand(matrix.shape)), order=order.int())

    def error(self, problem: str) -> ModelError:
        return ModelError(
            f"The module {self.name!r} of {self.source!r} {problem}, which is not supported; "
            "use another quantisation of the model, or its 16-bit checkpoint."
        )


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [rows, count], from rows of bytes or words whose first code is in the lowest bits."""
    octets = packed.reshape(-1).view(torch.uint8).view(len(packed), -1)
    if bits == 4:
        wide = octets.to(torch.int16)  # each byte becomes two, with no strided write
        octets = (wide << 4).bitwise_or_(wide).bitwise_and_(0x0F0F).view(torch.uint8)
    return octets[:, :count]
