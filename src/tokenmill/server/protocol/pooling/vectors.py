"""A result's numbers as a reply has them: a list, or base64 of a chosen type."""

import base64
import sys
from typing import Any, Literal, NamedTuple

from msgspec import Raw

from tokenmill.errors import ValidationError
from tokenmill.outputs import PoolingOutput
from tokenmill.server.bodies import encode

EmbedDtype = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness = Literal["native", "big", "little"]


class _Format(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    largest: int  # the code of its largest finite number


_NARROW_FORMATS = {
    "float16": _Format(5, 10, 0x7BFF),
    "bfloat16": _Format(8, 7, 0x7F7F),
    "fp8_e4m3": _Format(4, 3, 0x7E),
    "fp8_e5m2": _Format(5, 2, 0x7B),
}


def as_floats(output: PoolingOutput) -> Any:
    """Encoded now, a row at a time: one call of the encoder for a whole reply would keep the event loop waiting."""
    numbers, width = memoryview(output.raw).cast("f"), output.shape[-1]
    rows = [Raw(encode(numbers[start : start + width].tolist())) for start in range(0, len(numbers), width)]
    return rows if len(output.shape) > 1 else rows[0]


def as_base64(output: PoolingOutput, dtype: EmbedDtype, endianness: Endianness) -> str:
    """Row after row."""
    packed, is_swapped = output.raw, endianness not in ("native", sys.byteorder)
    if dtype != "float32" or is_swapped:
        import numpy as np  # only here, to spare the start of every server

        numbers = np.frombuffer(packed, np.float32)
        codes = numbers if dtype == "float32" else _narrowed(numbers, dtype)
        packed = (codes.byteswap() if is_swapped else codes).tobytes()
    return base64.b64encode(packed).decode()


def _narrowed(numbers: Any, dtype: EmbedDtype) -> Any:
    """The bits of the nearest number in that type, with ties to even. numpy knows only one of the types."""
    import numpy as np

    exponent_bits, fraction_bits, largest = _NARROW_FORMATS[dtype]
    lowest, sizes = 2 - 2 ** (exponent_bits - 1), np.abs(numbers)  # the exponent of the subnormal numbers too
    exponents = np.frexp(np.maximum(sizes, np.float32(2.0**lowest)))[1] - 1
    # A normal number's leading one adds to the exponent's field, and so does a fraction that rounds up to 2.
    steps = np.rint(np.ldexp(sizes, fraction_bits - exponents)).astype(np.int32)
    codes = ((exponents - lowest) << fraction_bits) + steps
    if codes.max() > largest:
        raise ValidationError(
            f"A result holds a number of size {sizes.max():g}, which {dtype} cannot. Choose a wider embed_dtype.",
            parameter="embed_dtype",
        )
    sign_bit = exponent_bits + fraction_bits
    return (codes | np.signbit(numbers).astype(np.int32) << sign_bit).astype(f"u{(sign_bit + 1) // 8}")
