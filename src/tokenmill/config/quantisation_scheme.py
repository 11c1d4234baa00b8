"""How a checkpoint's matrices are quantised, in one vocabulary for every format."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

# Which tensors hold a matrix, and so which reader takes it. "bytes" is `weight` at a byte a code, beside its scales.
Layout = Literal[
    "awq", "gptq", "gptq_v2", "packed_integers", "bytes", "packed_fp4", "modelopt_fp4", "mxfp4", "bitsandbytes"
]
OnLoad = Literal["int4", "int8", "fp8"]
HEAD = "lm_head"
MXFP4_GROUP = 32


@dataclass(frozen=True)
class Scheme:
    layout: Layout
    code: Literal["int4", "int8", "fp4", "fp8", "nf4"]
    group_size: int | None = None  # inputs that share a scale; None is all of them
    block_rows: int = 1  # outputs that share a group's scale
    symmetric: bool = True
    reordered: bool = False  # a group's inputs are not neighbours
    fp8_inputs: bool = False  # the format rounds activations to FP8 too

    @property
    def bits(self) -> int:
        return int(self.code[-1])


@dataclass(frozen=True)
class Rule:
    pattern: str  # a regular expression for the start of a module's name
    scheme: Scheme | None  # None leaves the module in 16 bits

    @cached_property
    def expression(self) -> re.Pattern[str]:
        """A model with experts asks hundreds of rules about thousands of modules, which is too many for re's cache."""
        return re.compile(self.pattern)


@dataclass(frozen=True)
class Quantisation:
    method: str  # config.json's quant_method
    rules: tuple[Rule, ...]  # the first that matches a module decides; the most general scheme comes last

    @property
    def schemes(self) -> list[Scheme]:
        """Empty where the format quantises only the KV cache."""
        return [rule.scheme for rule in self.rules if rule.scheme]

    def scheme_of(self, module: str) -> Scheme | None:
        return next((rule.scheme for rule in self.rules if rule.expression.match(module)), None)


def on_load_scheme(target: OnLoad, *, is_head: bool) -> Scheme | None:
    """The head is the matrix that suffers most from few bits, and a tied embedding shares it."""
    if target == "fp8":
        return None if is_head else Scheme("bytes", "fp8", fp8_inputs=True)
    return Scheme("bytes", "int8" if is_head else target, group_size=32)
