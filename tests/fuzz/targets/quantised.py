"""Each format's settings, and the dtypes and shapes in its header: refused in one line, or multiplied as read."""

import json
import math

import torch
from safetensors.torch import load_file, save_file

from tests.fuzz.oracles import may_be_refused, write_files
from tests.weights.quantised_checkpoints import FIXTURES, NAMES, SHAPES, matrices_of
from tokenmill.kernels.cpu import CpuKernels
from tokenmill.kernels.quantised import Quantised

READERS = ["tokenmill.config.quantisation", "tokenmill.weights.quantised"]
DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "int64", "int32", "int8", "uint8"]
STATE = "quant_state.bitsandbytes__nf4"  # JSON in a tensor of bytes
MAX_NUMBERS = 1 << 16
FILES = {name: {each.name: json.loads(each.read_text()) for each in (FIXTURES / name).glob("*.json")} for name in NAMES}
TENSORS = {name: load_file(FIXTURES / name / "model.safetensors") for name in NAMES}
MODULE = "model.layers.0.mlp.down_proj."  # whose tensors are fuzzed


def _described(name, tensor):
    if name.endswith(STATE):
        return json.loads(bytes(tensor.tolist()))
    return [str(tensor.dtype).removeprefix("torch."), *tensor.shape]


def _seed(fixture):
    """A file's settings by its name, and a tensor's dtype and shape by its last words."""
    files = {name: values.get("quantization_config", values) for name, values in FILES[fixture].items()}
    own = {name: tensor for name, tensor in TENSORS[fixture].items() if name.startswith(MODULE)}
    settings = {name: values for name, values in files.items() if "model_type" not in values}
    return settings | {name.removeprefix(MODULE): _described(name, tensor) for name, tensor in own.items()}


def _tensor(name, description, original):
    """The original's bytes, repeated or cut to fit. None if it describes no small tensor."""
    if name.endswith(STATE):
        return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
    match description:
        case [str(dtype), *shape] if dtype in DTYPES and all(type(n) is int and 0 <= n <= MAX_NUMBERS for n in shape):
            if len(shape) <= 4 and (count := math.prod(shape)) <= MAX_NUMBERS:
                dtype, data = getattr(torch, dtype), original.flatten().view(torch.uint8)
                return data[torch.arange(count * dtype.itemsize) % len(data)].view(dtype).view(shape)
    return None


SEEDS = {fixture: [_seed(fixture)] for fixture in NAMES}


def prepare(folder):
    kernels = CpuKernels(torch.float32, 1)

    def check(fixture, value, chance):
        files = {name: value.get(name) for name in FILES[fixture]}
        files["config.json"] = FILES[fixture]["config.json"] | {"quantization_config": files["config.json"]}
        write_files(folder, {f"{fixture}/{name}": content for name, content in files.items()})
        tensors = {name: tensor for name, tensor in TENSORS[fixture].items() if not name.startswith(MODULE)}
        for name in value.keys() - files.keys():
            original = TENSORS[fixture].get(MODULE + name, torch.ones(1))
            if name.isascii() and (tensor := _tensor(name, value[name], original)) is not None:
                tensors[MODULE + name] = tensor
        (path := folder / fixture / "model.safetensors").unlink(missing_ok=True)
        save_file(tensors, path)
        with may_be_refused():
            for module, matrix in matrices_of(folder / fixture).items():
                assert matrix.shape == SHAPES[module]
                if isinstance(matrix, Quantised):
                    _check_product(kernels, matrix)

    return check


def _check_product(kernels, matrix):
    weight, product = matrix.dequantised(), kernels.linear(torch.eye(matrix.shape[1]), kernels.pack(matrix)).T
    if 1e-20 < (largest := weight.abs().max()) < 1e20:
        assert (product - weight).abs().max() <= 2e-3 * largest
