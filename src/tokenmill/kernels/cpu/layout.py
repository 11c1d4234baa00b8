"""How much memory the layouts of native/panel.h, native/codes.h and native/product.h take."""

from dataclasses import dataclass

from tokenmill.kernels.cpu.variants import STRIP, Variant
from tokenmill.kernels.operands import Encoding, Matrix
from tokenmill.kernels.quantised import BITS


@dataclass(frozen=True)
class PanelEncoding(Encoding):
    """Scales and zero points lie among the codes, so they have no tensors of their own."""

    has_zeros: bool = False


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def dense_numbers(variant: Variant, outputs: int, inputs: int) -> int:
    return _columns(variant, outputs) * round_up(inputs, variant.lanes)


def quantised_bytes(variant: Variant, outputs: int, inputs: int, encoding: PanelEncoding) -> int:
    group_bytes = (4 if encoding.has_zeros else 2) + encoding.group_size * BITS[encoding.code] // 8
    return _columns(variant, outputs) * (_groups(inputs, encoding) * group_bytes + 4)


def band_row_floats(variant: Variant, matrix: Matrix) -> int:
    """Room for one row of the matrix's input."""
    if matrix.encoding is None:
        return round_up(matrix.inputs, variant.lanes)
    operands_per_float = 1 if matrix.encoding.code == "fp8" else 2
    return _groups(matrix.inputs, matrix.encoding) * (2 + matrix.encoding.group_size // operands_per_float)


def _columns(variant: Variant, outputs: int) -> int:
    return round_up(outputs, STRIP * 2 * variant.lanes)


def _groups(inputs: int, encoding: Encoding) -> int:
    return -(-inputs // encoding.group_size)
