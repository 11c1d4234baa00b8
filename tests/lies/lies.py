"""Every small way in which a folder's files can disagree with each other, or with themselves."""

import io
import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load, save

# The same shapes can fit another value of these, which is then another model and no lie.
FREE_KEYS = re.compile(
    r"(max_position_embeddings|sliding_window|_token_id|num_experts_per_tok|top_k_experts|query_pre_attn_scalar"
    r"|lora_alpha|trainable_token_indices\.\d+|mrope_section\.\d+|n_head|num_attention_heads|num_heads"
    r"|weight_block_size\.\d|block_structure\.\d)$"
)
# These leave a whole model too: a matrix with one scale, or an adapter that keeps one more of the base's modules.
STILL_WHOLE = re.compile(r"weight_scale as one number$|^adapter_model.*(lm_head|norm)\.weight missing$")


class Lie(NamedTuple):
    name: str
    files: Callable[[], dict[str, bytes | None]]  # what it changes; None removes a file
    may_change_results: bool = False


def lies_about(folder, *, of_files):
    """Those `of_files` are about headers, indexes and pickles, which are read alike for every family and format."""
    for path in sorted(folder.rglob("*.safetensors")):
        file, tensors = str(path.relative_to(folder)), load(path.read_bytes())
        yield from _about_tensors(file, tensors)
        if of_files:
            yield from _about_header(file, path.read_bytes())
        if of_files and file == "model.safetensors":
            yield from _about_index(tensors)
            yield from _about_pickle(tensors)
    for path in sorted(folder.rglob("*config.json")):
        if not path.name.startswith(("tokenizer", "generation", "preprocessor")):
            yield from _about_integers(str(path.relative_to(folder)), json.loads(path.read_bytes()))


def _about_tensors(file, tensors):
    def with_tensor(name, tensor):
        return {file: save({key: each for key, each in (tensors | {name: tensor}).items() if each is not None})}

    for name in {re.sub(r"\d+\.", "", name): name for name in sorted(tensors)}.values():  # one of each layer's twins
        for how, tensor in _other_tensors(name, tensors[name]).items():
            tensor = None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
            lie = f"{file}: {name} {how}"
            yield Lie(lie, partial(with_tensor, name, tensor), bool(STILL_WHOLE.search(lie)))


def _other_tensors(name, tensor):
    rows = torch.atleast_1d(tensor)
    others = {
        "with a row more": torch.cat([rows, rows[:1]]),
        "with a column less": rows[..., 1:],
        "with no rows": rows[:0],
        "flat": rows.flatten(),
        "with an axis more": tensor[None],
        "as one number": rows.flatten()[0],
        "transposed": rows.transpose(0, -1),
    }
    others = {how: other for how, other in others.items() if other.shape != tensor.shape}
    if tensor.is_floating_point():
        dtypes = (torch.int32, torch.uint8, torch.bool, torch.float8_e5m2)
    else:
        dtypes = {torch.float32, torch.int16, torch.int64, torch.int8, torch.uint8} - {tensor.dtype}
    others |= {f"as {dtype}": tensor.float().to(dtype) for dtype in sorted(dtypes, key=str)}
    if name.endswith(("g_idx", "weight_shape")):
        for value in (-2, -(2**31), 0, int(tensor.max()) + 1, 2**31 - 1):
            others[f"holding {value}"] = tensor.index_fill(0, tensor.argmax(), value)
    return others | {"missing": None}


def _about_header(file, content):
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    name = max(header.keys() - {"__metadata__"})
    (start, stop), shape = header[name]["data_offsets"], header[name]["shape"]

    def with_entry(**entry):
        text = json.dumps(header | {name: header[name] | entry}).encode()
        return len(text).to_bytes(8, "little") + text + content[end:]

    contents = {
        "empty": b"",
        "cut in the header": content[: end // 2],
        "cut in the last tensor": content[:-1],
        "a header longer than the file": (2**62).to_bytes(8, "little") + content[8:],
        "a header of no length": bytes(8) + content[8:],
        "offsets past the end": with_entry(data_offsets=[start + 2**40, stop + 2**40]),
        "offsets that overlap": with_entry(data_offsets=[start - 4, stop - 4]),
        "offsets backwards": with_entry(data_offsets=[stop, start]),
        "a shape beyond its bytes": with_entry(shape=[2**20, *shape]),
        "a shape that overflows": with_entry(shape=[2**32, 2**32, *shape]),
        "a negative shape": with_entry(shape=[-1]),
        "a wider dtype": with_entry(dtype="F64"),
        "an unknown dtype": with_entry(dtype="F33"),
    }
    for how, changed in contents.items():
        yield Lie(f"{file}: {how}", partial(dict, {file: changed}))


def _about_index(tensors):
    first, *rest = sorted(tensors)
    honest = {first: "a.safetensors"} | dict.fromkeys(rest, "b.safetensors")

    def sharded(weight_map):
        return {
            "model.safetensors": None,
            "a.safetensors": save({first: tensors[first]}),
            "b.safetensors": save({name: tensors[name] for name in rest}),
            "model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode(),
        }

    shards = ["b.safetensors", "c.safetensors", "../a.safetensors", "config.json", "", ".", "a\0", "\ud800", None, [1]]
    for shard in shards:
        yield Lie(f"index: {first} is in {shard!r}", partial(sharded, honest | {first: shard}))
    for weight_map in ({}, [], None, {first: "a.safetensors"}):
        yield Lie(f"index: only {weight_map}", partial(sharded, weight_map))


def _about_pickle(tensors):
    """Unlike safetensors, torch.save also stores strides and layouts."""
    name = max((name for name in tensors if tensors[name].ndim == 2), key=lambda name: tensors[name].nbytes)

    def pickled(change):
        torch.save(tensors | {name: change(tensors[name])}, stream := io.BytesIO())
        return {"model.safetensors": None, "pytorch_model.bin": stream.getvalue()}

    changes = {
        "sparse": lambda tensor: tensor.float().to_sparse(),
        "on the meta device": lambda tensor: tensor.to("meta"),
        "a view of 2^40 rows": lambda tensor: tensor[:1].expand(2**40, -1),
        "stored by columns": lambda tensor: tensor.T.contiguous().T,
        "a list": lambda tensor: [tensor],
    }
    for how, change in changes.items():
        yield Lie(f"pytorch_model.bin: {name} {how}", partial(pickled, change))


def _about_integers(file, values):
    for path, value in _integers(values):
        key = ".".join(map(str, path))
        for other in sorted({0, -1, value - 1, value + 1, 2 * value, 2**20, 2**31 - 1, 2**64} - {value}):
            content = json.dumps(_replaced(values, path, other)).encode()
            yield Lie(f"{file}: {key} = {other}", partial(dict, {file: content}), bool(FREE_KEYS.search(key)))


def _integers(value, path=()):
    if type(value) is int:
        yield path, value
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _integers(child, (*path, key))


def _replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = _replaced(value[path[0]], path[1:], new)
    return copy
