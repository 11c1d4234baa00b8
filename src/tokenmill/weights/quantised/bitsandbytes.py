"""The NF4 of bitsandbytes. Its values come from a table that no kernel here has, so it is dequantised."""

import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.weights.quantised.stored import SCALE_DTYPES, Axis, StoredModule
from tokenmill.weights.window import counted_from, part_of, widened

_STATE = "weight.quant_state.bitsandbytes__nf4"
_STORAGE_DTYPES = ("uint8", "float16", "bfloat16", "float32")  # bnb_4bit_quant_storage only relabels the bytes


def read(module: StoredModule) -> Tensor:
    """The window in float32, cropped from its whole rows: blocks run through the flattened matrix, across rows."""
    state, size, (rows, columns) = _state(module), module.outputs * module.inputs, module.window
    wanted = range(rows.start * module.inputs, rows.stop * module.inputs)
    weights = Axis(size, widened(wanted, state["blocksize"], size))
    values = _values(module, weights)
    values = _scaled(values, _block_scales(module, state, weights.per(state["blocksize"])), state["blocksize"])
    whole_rows = part_of(values, (counted_from(wanted, weights.taken.start),)).view(len(rows), module.inputs)
    return whole_rows[:, columns.start : columns.stop]


def _values(module: StoredModule, weights: Axis) -> Tensor:
    """A new float32 [weights], before scaling."""
    stored = module.peek("weight", _STORAGE_DTYPES)
    if stored.nbytes != weights.per(2).size:
        raise module.error(f"has {stored.nbytes} bytes for {weights.size} weights")
    per_entry = 2 * stored.nbytes // len(stored)
    entries = weights.per(per_entry)
    packed = module.take("weight", _STORAGE_DTYPES, entries, *map(Axis.whole, stored.shape[1:]))
    octets = packed.reshape(-1).view(torch.uint8)
    table = module.take_whole("weight.quant_map", SCALE_DTYPES, (16,)).float()
    pairs = torch.cartesian_prod(table, table)  # [256, 2]: a byte's first code is its high nibble
    values = pairs.view(torch.int64).flatten().index_select(0, octets.int()).view(torch.float32)
    return part_of(values, (counted_from(weights.taken, entries.taken.start * per_entry),))


def _state(module: StoredModule) -> dict[str, Any]:
    """It is JSON, stored as a tensor of bytes."""
    text = bytes(module.take_whole(_STATE, ["uint8"]).flatten().tolist())
    try:
        state = dict(json.loads(text))
        sizes = [state["blocksize"], state.get("nested_blocksize", 1)]
        state["nested_offset"] = float(state["nested_offset"]) if "nested_blocksize" in state else None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise module.error("has an unreadable quant_state") from None
    if not all(isinstance(size, int) and 0 < size <= 1 << 16 for size in sizes):
        raise module.error(f"has the block sizes {sizes}")
    if state.get("shape") != [module.outputs, module.inputs]:
        raise module.error(
            f"has the shape {state.get('shape')!r} where config.json has {[module.outputs, module.inputs]}"
        )
    return state


def _block_scales(module: StoredModule, state: dict[str, Any], blocks: Axis) -> Tensor:
    if "nested_blocksize" not in state:
        return module.take("weight.absmax", ["float32", "float16", "bfloat16"], blocks).float()
    block_size = state["nested_blocksize"]
    nested = Axis(blocks.size, widened(blocks.taken, block_size, blocks.size))
    codes = module.take("weight.absmax", ["uint8"], nested)
    table = module.take_whole("weight.nested_quant_map", SCALE_DTYPES, (256,)).float()
    scales = module.take("weight.nested_absmax", SCALE_DTYPES, nested.per(block_size))
    values = _scaled(table[codes.int()], scales.float(), block_size).add_(state["nested_offset"])
    return part_of(values, (counted_from(blocks.taken, nested.taken.start),))


def _scaled(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    """May overwrite `values`."""
    padded = F.pad(values, (0, -len(values) % block_size)) if len(values) % block_size else values
    return padded.view(-1, block_size).mul_(scales[:, None]).flatten()[: len(values)]
