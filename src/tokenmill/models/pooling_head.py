"""Reads the layers that follow the pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenmill.config.files import ModelFiles
from tokenmill.config.model import ModelConfig
from tokenmill.config.pooler import Dense
from tokenmill.errors import ModelError
from tokenmill.layers.pooling import PoolingHead
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.formats import map_tensors
from tokenmill.weights.ledger import NotedCheckpoint

_TOKEN_TABLES = ("embed_tokens.weight", "wte.weight")


def read_pooling_head(
    model: ModelConfig, checkpoint: NotedCheckpoint, files: ModelFiles, label_token_ids: Sequence[int]
) -> PoolingHead:
    pooler = model.pooler
    assert pooler is not None

    def read(dense: Dense, part: str, *shape: int) -> Tensor:
        name = f"{dense.module}.{part}"
        if dense.file is not None:
            return _read_file(files, dense.file, name, shape).to(checkpoint.device, torch.float32, copy=True)
        name = _full_name(checkpoint, name, name.replace("score.", "classifier."))  # in some that classify tokens
        return checkpoint.derive(lambda: checkpoint.read(name, shape).to(checkpoint.device, torch.float32, copy=True))

    def label_rows() -> Tensor:
        rows = _token_rows(model, checkpoint, label_token_ids)
        return rows[1:] - rows[:1] if pooler.subtracts_tokens else rows

    if label_token_ids:
        return PoolingHead(pooler, [(checkpoint.derive(label_rows), None)])
    weights = [
        (read(each, "weight", each.outputs, each.inputs), read(each, "bias", each.outputs) if each.bias else None)
        for each in pooler.dense
    ]
    return PoolingHead(pooler, weights)


def _full_name(checkpoint: Checkpoint, *endings: str) -> str:
    """The shortest name that ends in the first of these that any does."""
    for ending in endings:
        if found := [name for name in checkpoint.names if f".{name}".endswith(f".{ending}")]:
            return min(found, key=len)
    if checkpoint.names:
        raise ModelError(
            f"The checkpoint lacks {endings[0]!r}, so it cannot give these classes; "
            "use one that was trained to classify, or pass convert='embed'."
        )
    return endings[0]  # of dummy weights


def _token_rows(model: ModelConfig, checkpoint: Checkpoint, token_ids: Sequence[int]) -> Tensor:
    name = _full_name(checkpoint, "lm_head.weight", *(_TOKEN_TABLES if model.tie_word_embeddings else ()))
    if name.removesuffix("weight") + "bias" in checkpoint.names:
        raise ModelError("classifier_from_token is not supported where lm_head has a bias; use another model.")
    shape = (model.vocab_size, model.embedding_size or model.hidden_size)
    return torch.cat([checkpoint.read(name, shape, range(token, token + 1)).float() for token in token_ids])


def _read_file(files: ModelFiles, file: str, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = map_tensors(files.fetch([file])[0]).get(name)
    is_plain = tensor is not None and tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.is_meta
    if tensor is None or not is_plain or tensor.shape != shape:
        raise ModelError(
            f"The {file} of {files.source!r} has no unquantised tensor {name!r} of the shape {list(shape)}; "
            "check that the config.json beside it belongs to it."
        )
    return tensor
