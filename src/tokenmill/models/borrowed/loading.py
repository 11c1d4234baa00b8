"""Builds a transformers model with no weights, and fills it from the checkpoint one tensor at a time."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.checks import one_line
from tokenmill.config.borrowed import refusal, transformers_classes
from tokenmill.config.engine import EngineConfig
from tokenmill.config.model import ModelConfig
from tokenmill.errors import TokenmillError
from tokenmill.kernels.interface import Kernels
from tokenmill.logs import logger
from tokenmill.models.borrowed.converted import ConvertedCheckpoint, converted, needs_conversion
from tokenmill.models.borrowed.decoder import BorrowedDecoder, TheirModel
from tokenmill.models.borrowed.packed import Packed, parameters_on_meta
from tokenmill.models.borrowed.survey import survey
from tokenmill.models.building import check_all_used
from tokenmill.models.common import ROTARY_BUFFERS
from tokenmill.models.loader import Weights

_ROUTERS = frozenset(("gate", "router"))  # small, and too delicate to quantise


@contextmanager
def refusing_failures(config: ModelConfig) -> Iterator[None]:
    """Code that was not written for us may fail in any way."""
    try:
        yield
    except (TokenmillError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise refusal(config.family, f"its code raised {type(error).__name__} ({one_line(error)})") from error


def load_borrowed(config: EngineConfig, weights: Weights) -> BorrowedDecoder:
    assert config.model.borrowed is not None
    whose = "its repository's" if config.model.borrowed.remote_code else "transformers' own"
    logger.info(
        "%s runs %s layers on Tokenmill's attention, cache and scheduler, which is slower than a native family.",
        config.args.model,
        whose,
    )
    with refusing_failures(config.model):
        model = _without_weights(config.model, weights.kernels)
        if needs_conversion(model, weights.checkpoint):
            convert = partial(converted, type(model), model.config, weights.kernels.dtype)
            weights.checkpoint.read_converted(ConvertedCheckpoint(convert(config)), convert)
        _fill(model, weights)
        _choose_experts(model, weights)
        decoder = BorrowedDecoder.of(TheirModel(model, survey(model, weights), weights.kernels))
    ignored = [re.compile(each) for each in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()]

    def is_unused(name: str) -> bool:
        return name.endswith(ROTARY_BUFFERS) or any(each.search(name) for each in ignored)

    weights.checkpoint.note_unused(is_unused)
    check_all_used(config.model, [name for name in weights.checkpoint.unread() if not is_unused(name)])
    return decoder


def _without_weights(config: ModelConfig, kernels: Kernels) -> Any:
    assert config.borrowed is not None
    theirs, model_class = transformers_classes(config.borrowed)
    text = theirs.get_text_config()
    if text.vocab_size != config.vocab_size:  # an adapter may change these two
        text.vocab_size = config.vocab_size
    if getattr(text, "tie_word_embeddings", False) and not config.tie_word_embeddings:
        text.tie_word_embeddings = theirs.tie_word_embeddings = False

    with parameters_on_meta():
        return model_class._from_config(theirs, dtype=kernels.activation_dtype, attn_implementation="eager").eval()


def _fill(model: Any, weights: Weights) -> None:
    device, placed = weights.kernels.device, _vocabulary(model, weights)
    in_float32 = [re.compile(each) for each in getattr(model, "_keep_in_fp32_modules_strict", None) or ()]
    names: dict[int, list[str]] = defaultdict(list)  # a tied tensor has several
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        names[id(tensor)].append(name)

    for name, tensor in state.items():
        path, _, leaf = name.rpartition(".")
        module, is_tied = model.get_submodule(path), len(names[id(tensor)]) > 1
        is_delicate = any(each.search(name) for each in in_float32)
        if id(tensor) in placed:
            pass
        elif leaf == "weight" and _is_plain_linear(module, path) and not (is_tied or is_delicate):
            outputs, inputs = tensor.shape
            layer = weights.linear({path: outputs}, inputs, bias=module.bias is not None)
            placed[id(tensor)] = Packed.of(tensor, device, layer)
        else:
            stored = [each for each in names[id(tensor)] if each in weights.checkpoint.names] or [name]
            read = partial(_read, weights, stored, tensor.shape, torch.float32 if is_delicate else tensor.dtype)
            placed[id(tensor)] = weights.checkpoint.derive(read)
            weights.checkpoint.note_tie(*names[id(tensor)])
        (module._parameters if leaf in module._parameters else module._buffers)[leaf] = placed[id(tensor)]
    for module in model.modules():
        module._buffers.update({name: each.to(device) for name, each in module._buffers.items() if each is not None})


def _read(weights: Weights, names: list[str], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    values = [weights.checkpoint.read(name, shape) for name in names]
    if not all(torch.equal(values[0], each) for each in values[1:]):
        raise refusal(weights.config.family, f"it ties {' and '.join(names)}, whose weights differ")
    return values[0].to(weights.kernels.device, dtype, copy=True)


def _is_plain_linear(module: nn.Module, path: str) -> bool:
    return type(module).forward is nn.Linear.forward and _ROUTERS.isdisjoint(path.split("."))


def _vocabulary(model: Any, weights: Weights) -> dict[int, Tensor]:
    """What takes the place of the token table and of lm_head, by the ids of their parameters."""
    table, head, device = model.get_input_embeddings(), getattr(model, "lm_head", None), weights.kernels.device
    if not (isinstance(table, nn.Embedding) and isinstance(head, nn.Linear)) or table.max_norm is not None:
        return {}
    if not table.weight.shape == head.weight.shape == (weights.config.vocab_size, table.embedding_dim):
        return {}
    name = next(name for name, module in model.named_modules() if module is table)
    weights = replace(weights, config=replace(weights.config, tie_word_embeddings=table.weight is head.weight))
    tokens, logits = weights.vocabulary(name, size=table.embedding_dim, head_bias=head.bias is not None)
    return dict.fromkeys([id(table.weight), id(head.weight)], Packed.of(table.weight, device, logits, tokens))


def _choose_experts(model: Any, weights: Weights) -> None:
    """torch's grouped matmul takes only bfloat16 and aligned sizes. Otherwise experts run one by one."""
    kernels, stacks = weights.kernels, [each for each in model.parameters() if each.ndim == 3]
    is_aligned = all(size % 8 == 0 for each in stacks for size in each.shape[1:])
    if stacks and weights.config.quantise_to:
        logger.warning("Only nn.Linear layers are quantised, so the experts keep their size.")
    if stacks and not (kernels.device.type == "cuda" and kernels.dtype == torch.bfloat16 and is_aligned):
        model.set_experts_implementation("eager")
