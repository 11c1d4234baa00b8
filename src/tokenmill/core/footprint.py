"""Estimates of the memory that a model's weights and its largest step take."""

from typing import NamedTuple

import torch

from tokenmill.config.model import ModelConfig
from tokenmill.config.quantisation_scheme import HEAD, Scheme, on_load_scheme
from tokenmill.kernels.interface import Kernels
from tokenmill.plan import Limits
from tokenmill.runner.scores import MAX_LOGITS

LIBRARY_BYTES = 2**28  # on a GPU: cuBLAS's workspace, loaded kernels and graphs


class WeightParts(NamedTuple):
    """Lower estimates in bytes. They leave out zero points and routers, and take a mix of schemes for its smallest."""

    tables: int  # other than one that is also the head
    stacks: int  # of experts
    layers: int  # their other matrices
    head: int


def weight_parts(model: ModelConfig, dtype: torch.dtype) -> WeightParts:
    rows, size = model.layer_inputs or (0, 0)
    tables = (0 if model.tie_word_embeddings else model.vocab_size * model.hidden_size) + rows * size * model.num_layers
    experts = model.experts
    expert_rows = len(experts.layers) * experts.count * 3 * experts.intermediate_size if experts else 0
    dense_rows = sum(map(sum, _layer_widths(model))) + 3 * _inputs_width(model)
    return WeightParts(
        tables * dtype.itemsize,
        _matrix_bytes(model, dtype, expert_rows, layer_scheme(model)),
        _matrix_bytes(model, dtype, dense_rows, _dense_scheme(model)),
        _matrix_bytes(model, dtype, model.vocab_size, _head_scheme(model)),
    )


def weight_bytes(model: ModelConfig, dtype: torch.dtype) -> int:
    return sum(weight_parts(model, dtype))


def read_bytes(model: ModelConfig, dtype: torch.dtype, num_tokens: int = 1) -> int:
    """Of the weights, in a step whose tokens choose their experts at random."""
    unchosen = (1 - model.experts.num_chosen / model.experts.count) ** num_tokens if model.experts else 0
    parts = weight_parts(model, dtype)
    return int(parts.stacks * (1 - unchosen)) + parts.layers + parts.head


def largest_layer_bytes(model: ModelConfig, dtype: torch.dtype) -> int:
    """Of a layer's matrices, other than experts."""
    return _matrix_bytes(model, dtype, _most_layer_rows(model), _dense_scheme(model))


def _matrix_bytes(model: ModelConfig, dtype: torch.dtype, rows: int, scheme: Scheme | None) -> int:
    weights = rows * model.hidden_size
    if scheme is None:
        return weights * dtype.itemsize
    return weights * scheme.bits // 8 + 2 * weights // (scheme.group_size or model.hidden_size)


class _Widths(NamedTuple):
    """Of a token within one layer. Each is also the side of a matrix whose other side is the hidden size."""

    projected: int  # on its way into attention, or into the recurrence
    attended: int  # on its way out
    raised: int  # out of the first matrix of the MLP, or of the shared expert
    inner: int  # into the second


def _layer_widths(model: ModelConfig) -> list[_Widths]:
    return [_widths(model.of_layer(layer), layer) for layer in range(model.num_layers)]


def _widths(model: ModelConfig, layer: int) -> _Widths:
    experts, recurrent, inner = model.experts, model.recurrent, model.intermediate_size
    if experts and layer in experts.layers and not experts.beside_mlp:
        inner = experts.shared_size
    if recurrent and layer in recurrent.layers:
        attended = recurrent.num_value_heads * recurrent.value_size
        projected = 2 * (recurrent.num_key_heads * recurrent.key_size + attended + recurrent.num_value_heads)
    else:
        attended, keys = model.num_heads * model.head_size, model.num_kv_heads * model.head_size
        projected = (1 + model.gated_attention) * attended + (len(model.projections_of(layer)) - 1) * keys
    return _Widths(projected, attended, (1 + model.gated_mlp) * inner, inner)


def _inputs_width(model: ModelConfig) -> int:
    """Of a token's inputs for all layers."""
    return model.num_layers * model.layer_inputs[1] if model.layer_inputs else 0


def _most_layer_rows(model: ModelConfig) -> int:
    return max(_inputs_width(model), *map(max, _layer_widths(model)))


def _dense_scheme(model: ModelConfig) -> Scheme | None:
    """Of the layers' matrices other than experts."""
    return None if model.quantisation and model.quantisation.method == "mxfp4" else layer_scheme(model)


def layer_scheme(model: ModelConfig) -> Scheme | None:
    """In memory, where NF4 is dequantised."""
    if model.quantise_to:
        return on_load_scheme(model.quantise_to, is_head=False)
    schemes = model.quantisation.schemes if model.quantisation else []
    return min((scheme for scheme in schemes if scheme.code != "nf4"), key=lambda scheme: scheme.bits, default=None)


def _head_scheme(model: ModelConfig) -> Scheme | None:
    if model.quantise_to:
        return on_load_scheme(model.quantise_to, is_head=True)
    return model.quantisation.scheme_of(HEAD) if model.quantisation else None


def step_bytes(model: ModelConfig, limits: Limits, kernels: Kernels, num_shards: int = 1) -> int:
    """An upper estimate of what the largest step needs beside the weights and the cache."""
    copies = 2 if model.recurrent else 1  # a scan keeps its convolved inputs too
    attention = copies * max(each.projected + each.attended for each in _layer_widths(model))
    streams = 3 + 2 * (limits.num_stages > 1) + 3 * num_shards * (num_shards > 1)  # with the seams and gathered terms
    each_token = streams * model.hidden_size + attention // num_shards + _mlp_activations(model, num_shards)
    each_token += _inputs_width(model) * (2 + num_shards * (num_shards > 1))
    rows = min(limits.max_draws, limits.max_num_batched_tokens)
    # Logits: the recorded head's, the unrecorded one's and their edited copy; then those being scored, thrice over.
    # Shards also hold them as they were gathered.
    logits = (
        4
        * (3 if num_shards == 1 else 5)
        * (rows * model.vocab_size + min(MAX_LOGITS, limits.max_num_batched_tokens * model.vocab_size))
    )
    # The allocator cannot always reuse what a step of another size left, and recorded steps have memory of their own.
    activations = limits.max_num_batched_tokens * each_token * kernels.activation_dtype.itemsize * 3 // 2
    on_gpu = LIBRARY_BYTES + _largest_quantised_matrix(model) * kernels.dtype.itemsize // num_shards
    return activations + logits + (on_gpu if kernels.device.type == "cuda" else 0)


def _mlp_activations(model: ModelConfig, num_shards: int) -> int:
    """The numbers that a token has within an MLP, or within its experts and their router."""
    dense, experts = 3 * max(each.inner for each in _layer_widths(model)) // num_shards, model.experts
    if experts is None:
        return dense
    chosen = experts.num_chosen * (experts.intermediate_size // num_shards + model.hidden_size)
    routed = chosen + 2 * experts.count
    return dense + routed if experts.shared_size or experts.beside_mlp else max(dense, routed)


def _largest_quantised_matrix(model: ModelConfig) -> int:
    """In weights. A long step unpacks one matrix at a time for cuBLAS."""
    layer_rows = _most_layer_rows(model) if _dense_scheme(model) else 0
    return model.hidden_size * max(layer_rows, model.vocab_size if _head_scheme(model) else 0)
