"""The pack-quantized format of compressed-tensors. Codes and zero points are stored with the midpoint added."""

from torch import Tensor

from tokenmill.kernels.quantised import Quantised
from tokenmill.weights.quantised import one_byte
from tokenmill.weights.quantised.stored import StoredModule, unpack


def read(module: StoredModule) -> Quantised:
    shape = [module.outputs, module.inputs]
    words = module.take("weight_packed", ["int32"], (module.outputs, module.num_words(module.inputs)))
    if module.has("weight_shape") and module.take("weight_shape", ["int64", "int32"], (2,)).tolist() != shape:
        raise module.error(f"has a weight_shape other than the {shape} of config.json")
    codes = unpack(words, module.scheme.bits, module.inputs)
    matrix = module.matrix(codes, module.per_group("weight_scale"), _zero_points(module))
    return module.in_activation_order(matrix, "weight_g_idx")


def _zero_points(module: StoredModule) -> Tensor | None:
    if not module.has("weight_zero_point") or module.take("weight_zero_point", ["int32", "int8"]).itemsize == 1:
        return one_byte.zero_points(module)  # early versions did not pack them
    words = module.take("weight_zero_point", ["int32"], (module.num_words(module.outputs), module.num_groups))
    return unpack(words.T, module.scheme.bits, module.outputs).T
