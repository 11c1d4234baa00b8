"""Operands as the structs of native/operations.h."""

import torch
from torch import Tensor

from tokenmill.config.model import ExpertActivation
from tokenmill.kernels.cpu.call import Fields
from tokenmill.kernels.cpu.layout import PanelEncoding
from tokenmill.kernels.operands import Adapters, AttentionSpec, Encoding, KVCache, Matrix, Norm
from tokenmill.kernels.quantised import Code

# In the order of the header.
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
CACHE_DTYPES = (*DTYPES, torch.float8_e4m3fn, torch.float8_e5m2)
ACTIVATIONS: tuple[ExpertActivation | None, ...] = (None, "silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu")
CODES: tuple[Code, ...] = ("int4", "int8", "fp4", "fp8")

NO_ADAPTERS: Fields = {
    "token_slots": None,
    "tile_tokens": None,
    "num_places": 0,
    "inputs": 0,
    "outputs": 0,
    "num_parts": 0,
    "part_bounds": None,
    "rank_bounds": None,
    "dtype": 0,
    "down": None,
    "down_bytes": 0,
    "up": None,
    "up_bytes": 0,
    "gains": None,
    "changes": None,
    "change_stride": 0,
    "workspace": None,
    "workspace_bytes": 0,
}


def width(matrix: Matrix, count: int = 1) -> int:
    return matrix.outputs // count // (2 if matrix.gated else 1)


def of_matrix(matrix: Matrix, count: int = 1) -> Fields:
    """Of a stack of `count` matrices, the first."""
    return {
        "data": matrix.data,
        "bias": matrix.bias,
        "dtype": 0 if matrix.encoding else DTYPES.index(matrix.data.dtype),
        "encoding": _of_encoding(matrix.encoding),
        "width": width(matrix, count),
        "inputs": matrix.inputs,
        "gated": matrix.gated,
    }


def _of_encoding(encoding: Encoding | None) -> Fields:
    if encoding is None:
        return {"code": 0, "group_size": 0, "has_zeros": False, "order": None}
    assert isinstance(encoding, PanelEncoding)
    return {
        "code": CODES.index(encoding.code),
        "group_size": encoding.group_size,
        "has_zeros": encoding.has_zeros,
        "order": encoding.order,
    }


def of_adapters(adapters: Adapters, inputs: int, changes: Tensor, workspace: Tensor) -> Fields:
    slots, routing = adapters
    return {
        "token_slots": routing.token_slots,
        "tile_tokens": routing.tile_tokens,
        "num_places": routing.tile_tokens.numel(),
        "inputs": inputs,
        "outputs": sum(slots.parts),
        "num_parts": len(slots.parts),
        "part_bounds": torch.tensor(slots.part_bounds, dtype=torch.int32),
        "rank_bounds": slots.ranks,
        "dtype": DTYPES.index(slots.down.dtype),
        "down": slots.down,
        "down_bytes": slots.down[0].nbytes,
        "up": slots.up,
        "up_bytes": slots.up[0].nbytes,
        "gains": slots.gains,
        "changes": changes,
        "change_stride": changes.shape[1],
        "workspace": workspace,
        "workspace_bytes": workspace[0].nbytes,
    }


def of_norm(norm: Norm | None) -> Fields:
    if norm is None:
        return {"gain": None, "bias": None, "eps": 0.0, "centered": False}
    return {"gain": norm.gain, "bias": norm.bias, "eps": float(norm.eps), "centered": norm.centered}


def of_projections(qkv: Tensor, spec: AttentionSpec) -> Fields:
    return {
        "rows": qkv,
        "width": sum(spec.widths),
        "num_heads": spec.num_heads,
        "gated": spec.gated,
        "has_keys": "k" in spec.projections,
        "has_values": "v" in spec.projections,
    }


def of_value_norm(spec: AttentionSpec) -> Fields:
    if not spec.normed_values or spec.projections == "q":
        return of_norm(None)
    assert spec.key_norm is not None
    return of_norm(Norm(torch.ones_like(spec.key_norm.gain), spec.key_norm.eps))


def of_cache(cache: KVCache, spec: AttentionSpec) -> Fields:
    return {
        "keys": cache.keys,
        "values": cache.values,
        "dtype": CACHE_DTYPES.index(cache.keys.dtype),
        "key_scale": float(spec.key_scale) if cache.is_fp8 else 1.0,
        "value_scale": float(spec.value_scale) if cache.is_fp8 else 1.0,
        "block_size": cache.block_size,
        "num_kv_heads": spec.num_kv_heads,
        "head_size": spec.head_size,
    }
