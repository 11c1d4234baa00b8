"""Writes a Llama's checkpoint as it is published, in bfloat16 shards with an index, but with random weights.

The safetensors package wants each shard in memory first. Repeating one block of noise straight into the files takes
seconds for 16 GB.
"""

import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from roofline import matrix_shapes

SHARD_BYTES = 5 * 10**9
PERIOD = 1_000_003  # prime, so that no two rows of a matrix come out the same
INDEX = "model.safetensors.index.json"


def write(folder, shard_bytes=SHARD_BYTES):
    """Beside the folder's config.json. The files stay in the page cache, if it has room."""
    shapes = _tensor_shapes(json.loads((folder / "config.json").read_text()))
    groups = _sharded(shapes, shard_bytes)
    shards = {f"model-{number:05}-of-{len(groups):05}.safetensors": each for number, each in enumerate(groups, 1)}
    noise = _bfloat16(np.random.default_rng(0).normal(0, 0.02, PERIOD))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: _write_shard(folder / name, shards[name], noise), shards))
    homes = {tensor: name for name, shard in shards.items() for tensor in shard}
    total = sum(map(_num_bytes, shapes.values()))
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}))


def remove(folder):
    for path in [folder / INDEX, *folder.glob("model-*.safetensors")]:
        path.unlink(missing_ok=True)


def _tensor_shapes(config):
    table, norm = (config["vocab_size"], config["hidden_size"]), (config["hidden_size"],)
    layer = matrix_shapes(config) | {"input_layernorm": norm, "post_attention_layernorm": norm}
    shapes = {"model.embed_tokens.weight": table}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{module}.weight": shape for module, shape in layer.items()}
    return shapes | {"model.norm.weight": norm, "lm_head.weight": table}


def _sharded(shapes, shard_bytes):
    shards, room = [], 0
    for name, shape in shapes.items():
        if _num_bytes(shape) > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = shape
        room -= _num_bytes(shape)
    return shards


def _write_shard(path, shapes, noise):
    names, header, end = sorted(shapes), {"__metadata__": {"format": "pt"}}, 0
    for name in names:
        start, end = end, end + _num_bytes(shapes[name])
        header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            size, is_norm = math.prod(shapes[name]), len(shapes[name]) == 1
            block = _bfloat16(np.ones(size)) if is_norm else np.roll(noise, zlib.crc32(name.encode()))
            for written in range(0, size, len(block)):
                file.write(block[: size - written])


def _bfloat16(values):
    return (values.astype(np.float32).view(np.uint32) >> 16).astype("<u2")


def _num_bytes(shape):
    return 2 * math.prod(shape)
