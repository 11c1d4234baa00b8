"""The NF4 of bitsandbytes. Its values come from a table that no kernel here has, so it is dequantised."""

import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.weights.quantised.stored import SCALE_DTYPES, StoredModule

_STATE = "weight.quant_state.bitsandbytes__nf4"
_STORAGE_DTYPES = ("uint8", "float16", "bfloat16", "float32")  # bnb_4bit_quant_storage only relabels the bytes


def read(module: StoredModule) -> Tensor:
    """float32 [outputs, inputs]. Blocks run through the flattened matrix, across the ends of rows."""
    state, size = _state(module), module.outputs * module.inputs
    octets = module.take("weight", _STORAGE_DTYPES).reshape(-1).view(torch.uint8)
    if len(octets) != -(-size // 2):
        raise module.error(f"has {len(octets)} bytes for {size} weights")
    table = module.take("weight.quant_map", SCALE_DTYPES, (16,)).float()
    pairs = torch.cartesian_prod(table, table)  # [256, 2]: a byte's first code is its high nibble
    values = pairs.view(torch.int64).flatten().index_select(0, octets.int()).view(torch.float32)[:size]
    scales = _block_scales(module, state, -(-size // state["blocksize"]))
    return _scaled(values, scales, state["blocksize"]).view(module.outputs, module.inputs)


def _state(module: StoredModule) -> dict[str, Any]:
    """It is JSON, stored as a tensor of bytes."""
    text = bytes(module.take(_STATE, ["uint8"]).flatten().tolist())
    try:
        state = dict(json.loads(text))
        sizes = [state["blocksize"], state.get("nested_blocksize", 1)]
        state["nested_offset"] = float(state["nested_offset"]) if "nested_blocksize" in state else None
    except (ValueError, TypeError, KeyError):
        raise module.error("has an unreadable quant_state") from None
    if not all(isinstance(size, int) and 0 < size <= 1 << 16 for size in sizes):
        raise module.error(f"has the block sizes {sizes}")
    if state.get("shape") != [module.outputs, module.inputs]:
        raise module.error(
            f"has the shape {state.get('shape')} where config.json has {[module.outputs, module.inputs]}"
        )
    return state


def _block_scales(module: StoredModule, state: dict[str, Any], num_blocks: int) -> Tensor:
    if "nested_blocksize" not in state:
        return module.take("weight.absmax", ["float32", "float16", "bfloat16"], (num_blocks,)).float()
    codes = module.take("weight.absmax", ["uint8"], (num_blocks,))
    table = module.take("weight.nested_quant_map", SCALE_DTYPES, (256,)).float()
    scales = module.take("weight.nested_absmax", SCALE_DTYPES, (-(-num_blocks // state["nested_blocksize"]),))
    return _scaled(table[codes.int()], scales.float(), state["nested_blocksize"]).add_(state["nested_offset"])


def _scaled(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    """May overwrite `values`."""
    padded = F.pad(values, (0, -len(values) % block_size)) if len(values) % block_size else values
    return padded.view(-1, block_size).mul_(scales[:, None]).flatten()[: len(values)]
