"""One call of a C operation, with its arguments laid out as native/operations.h declares them."""

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from torch import Tensor

# A C struct: its fields by name, in the order of the header. None is a null pointer.
Fields: TypeAlias = Mapping[str, "Tensor | int | float | Fields | None"]


class Call(NamedTuple):
    operation: str
    rows: int
    fields: Fields

    def values(self) -> list[Tensor | int | float | None]:
        """One for each 8 bytes of the struct."""
        return list(_flattened(self.fields))

    def tensors(self) -> list[Tensor]:
        return [value for value in self.values() if isinstance(value, Tensor)]

    def arguments(self) -> bytes:
        """Holds bare addresses: whoever runs it keeps the tensors alive."""
        return b"".join(map(_encoded, self.values()))


def _flattened(fields: Fields) -> Iterator[Tensor | int | float | None]:
    for value in fields.values():
        if isinstance(value, Mapping):
            yield from _flattened(value)
        else:
            yield value


def _encoded(value: Tensor | int | float | None) -> bytes:
    if not isinstance(value, Tensor):
        return struct.pack("d" if isinstance(value, float) else "q", value or 0)
    if not (value.is_cpu and value.is_contiguous()):
        raise ValueError("The C kernels take contiguous tensors on the CPU.")
    return struct.pack("Q", value.data_ptr())
