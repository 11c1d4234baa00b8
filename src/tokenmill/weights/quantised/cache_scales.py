"""The scales that a checkpoint has calibrated for an FP8 cache."""

import math
from contextlib import suppress

from tokenmill.errors import ModelError
from tokenmill.logs import logger
from tokenmill.weights.checkpoint import Checkpoint

# Below a layer's attention module, where {0} is k or v. The first that is there counts.
_SPELLINGS = (
    "{0}_scale",  # compressed-tensors and AutoFP8
    "{0}_proj.{0}_scale",  # ModelOpt
    "attn.{0}_scale",  # vLLM's own modules
    "kv_scale",  # early AutoFP8: one for both
)
_OF_PROJECTION = "{0}_proj.output_scale"  # early compressed-tensors


def read_cache_scales(
    checkpoint: Checkpoint, prefix: str, num_kv_heads: int, *, keys_normed: bool, values_normed: bool = False
) -> list[float]:
    """For keys and for values; 1 where there is none. A bad one is no error, since most caches never use it."""

    def scale_of(part: str, *spellings: str) -> float:
        names = [prefix + spelling.format(part) for spelling in spellings]
        return next((_read_scale(checkpoint, name, num_kv_heads) for name in names if name in checkpoint.names), 1.0)

    # After a norm, the range of a projection says nothing about that of what is stored.
    return [
        scale_of(part, *_SPELLINGS, *(() if is_normed else (_OF_PROJECTION,)))
        for part, is_normed in (("k", keys_normed), ("v", values_normed))
    ]


def _read_scale(checkpoint: Checkpoint, name: str, num_kv_heads: int) -> float:
    """Of one scale for each head it takes the largest, under which no head saturates."""
    for shape in ((), (1,), (num_kv_heads,), (num_kv_heads, 1, 1)):
        with suppress(ModelError):
            if 0 < (scale := float(checkpoint.read(name, shape).float().max())) < math.inf:
                return scale
    logger.warning("The tensor %r is not a positive scale for a layer or its heads, so an FP8 cache uses 1.", name)
    return 1.0
