"""Joins the matrices of modules that share their input, such as queries, keys and values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from tokenmill.kernels.quantised import MIDPOINT, Quantised
from tokenmill.logs import logger


def dense(weight: Tensor | Quantised) -> Tensor:
    return weight.dequantised() if isinstance(weight, Quantised) else weight


def stack(parts: Sequence[Tensor | Quantised], device: torch.device) -> Tensor | Quantised:
    """Parts that no one encoding holds are dequantised."""
    if len(parts) == 1:
        return parts[0]
    alike = [part for part in parts if isinstance(part, Quantised) and _share_an_encoding(part, parts[0])]
    if len(alike) < len(parts):
        if any(isinstance(part, Quantised) for part in parts):
            warn_of_dequantising()
        return torch.cat([dense(part).to(device) for part in parts])
    inputs = alike[0].shape[1]
    group_size = math.gcd(*(part.group_size for part in alike if part.group_size < inputs)) or max(inputs, 1)
    alike = [part.regrouped(group_size) for part in alike]
    zeros = None
    if any(part.zeros is not None for part in alike):
        zeros = torch.cat([_zeros(part) for part in alike])
    codes, scales = torch.cat([part.codes for part in alike]), torch.cat([part.scales for part in alike])
    return replace(alike[0], codes=codes, scales=scales, zeros=zeros, fp8_inputs=all(p.fp8_inputs for p in alike))


def without_order(weight: Tensor | Quantised) -> Tensor | Quantised:
    """For a stack of experts, whose kernels take no activation order."""
    if not isinstance(weight, Quantised) or weight.order is None:
        return weight
    warn_of_dequantising()
    return weight.dequantised()


@cache
def warn_of_dequantising() -> None:
    """Once, and not for every layer."""
    logger.warning(
        "Some projections that run as one matrix (query, key and value; gate and up; a layer's experts) differ in "
        "their bits or activation order, so they are dequantised, and take the memory and time of unquantised ones."
    )


def _share_an_encoding(part: Quantised, first: Tensor | Quantised) -> bool:
    if not isinstance(first, Quantised) or part.code != first.code:
        return False
    if part.order is None or first.order is None:
        return part.order is first.order
    return torch.equal(part.order, first.order)


def _zeros(part: Quantised) -> Tensor:
    return torch.full_like(part.scales, MIDPOINT[part.code], dtype=torch.uint8) if part.zeros is None else part.zeros
