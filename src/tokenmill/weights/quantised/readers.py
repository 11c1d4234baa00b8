"""Which reader takes a module, and which tensors of a quantised checkpoint go unused."""

from collections.abc import Callable

from torch import Tensor

from tokenmill.config.quantisation_scheme import Layout
from tokenmill.kernels.quantised import Quantised
from tokenmill.weights.quantised import awq, bitsandbytes, gptq, nvfp4, one_byte, packed_integers
from tokenmill.weights.quantised.stored import StoredModule

_READERS: dict[Layout, Callable[[StoredModule], Tensor | Quantised]] = {
    "awq": awq.read,
    "gptq": gptq.read,
    "gptq_v2": gptq.read,
    "packed_integers": packed_integers.read,
    "bytes": one_byte.read,
    "packed_fp4": nvfp4.read_compressed_tensors,
    "modelopt_fp4": nvfp4.read_modelopt,
    "bitsandbytes": bitsandbytes.read,
}
# These store GPT-2's Conv1D as they do any linear layer.
TRANSPOSING: tuple[Layout, ...] = ("awq", "gptq", "gptq_v2", "bitsandbytes")
# Only a quantised module has one of these.
SIGNS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv", "weight.absmax")
# Activations get a scale for each token or stay in 16 bits. cache_scales.py still reads the cache's scales.
UNUSED = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point")),
    *(".input_global_scale", ".input_scale_ub", ".activation_scale", ".act_scale", ".kv_scale", ".prob_scale"),
)


def read_module(module: StoredModule) -> Tensor | Quantised:
    if module.has("pre_quant_scale"):
        raise module.error("has a pre_quant_scale for its inputs")
    if module.scheme.layout == "mxfp4":
        raise module.error("is MXFP4 outside the _blocks and _scales of a layer's experts")
    return _READERS[module.scheme.layout](module)
