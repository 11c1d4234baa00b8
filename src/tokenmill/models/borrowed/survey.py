"""Runs a model once on a few tokens, to learn what each layer asks of attention and where its head begins."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from tokenmill.config.borrowed import refusal
from tokenmill.config.model import MAX_HEAD_SIZE, ModelConfig
from tokenmill.kernels.operands import AttentionSpec
from tokenmill.models.borrowed.step import MASKED, UNMASKED, AttentionCall, attention, stepping, use_attention
from tokenmill.models.loader import Weights
from tokenmill.weights.quantised.cache_scales import read_cache_scales

NUM_TOKENS = 7
_APPLIED = ("scaling", "softcap", "s_aux", "sliding_window", "is_causal")
_IDLE = ("dropout", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep")

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # whether a query sees a key, by batch, head and positions


class Survey(NamedTuple):
    body: Any  # the module that ends in the last hidden states
    body_result: Any  # the class of what it returns
    specs: list[AttentionSpec]  # of each call of attention, in order


def survey(model: Any, weights: Weights) -> Survey:
    config, specs = weights.config, []
    names = {module: name for name, module in model.named_modules()}
    results: list[tuple[Any, Any]] = []

    def attend(call: AttentionCall) -> Tensor:
        specs.append(_spec(call, weights / names.get(call.module, "")))
        return alone(call)

    def check_rows(module: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].shape[:-1].numel() != NUM_TOKENS:
            raise refusal(
                config.family, f"adapters need each linear layer to take each token once, unlike {names[module]}"
            )

    transformers.AttentionInterface.register(UNMASKED, attention)
    transformers.AttentionInterface.register(MASKED, attention)
    transformers.AttentionMaskInterface.register(MASKED, _marked_mask)
    hooks = [
        module.register_forward_hook(lambda module, _, result: results.append((module, result)))
        for module in model.modules()
        if isinstance(module, transformers.PreTrainedModel)
    ]
    if weights.bank is not None:
        linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        hooks += [module.register_forward_pre_hook(check_rows) for module in linears]
    use_attention(model, MASKED)
    positions = torch.arange(NUM_TOKENS, device=weights.kernels.device)[None]
    with stepping(attend):
        logits = model(input_ids=positions % config.vocab_size, position_ids=positions, use_cache=False).logits
    use_attention(model, UNMASKED)
    for hook in hooks:
        hook.remove()

    if not specs:
        raise refusal(config.family, "its layers do not use transformers' AttentionInterface")
    bodies = [(module, result) for module, result in results if hasattr(result, "last_hidden_state")]
    if not bodies or bodies[-1][1].last_hidden_state.shape != (1, NUM_TOKENS, config.hidden_size):
        raise refusal(config.family, "its layers do not end in one state of hidden_size for each token")
    if logits.shape != (1, NUM_TOKENS, config.vocab_size):
        raise refusal(config.family, "its head does not give vocab_size logits for each token")
    return Survey(bodies[-1][0], type(bodies[-1][1]), specs)


def alone(call: AttentionCall) -> Tensor:
    """In the place of attention: something of each token's own query, key and value, and of no other token's."""
    group = call.query.shape[1] // call.key.shape[1]
    score = F.cosine_similarity(call.query.float(), call.key.float().repeat_interleave(group, 1), dim=3)
    result = call.value.repeat_interleave(group, 1) * (1 + score[..., None])
    return result.to(call.value.dtype).transpose(1, 2).contiguous()


def _marked_mask(*, mask_function: Rule, q_length: int, kv_length: int, device: torch.device, **_: Any) -> Tensor:
    """A mask that bears its rule. Whatever a layer computes from it does not."""
    mask = torch.zeros(1, 1, q_length, kv_length, device=device)
    mask.rule = mask_function  # type: ignore[attr-defined]
    return mask


def _spec(call: AttentionCall, weights: Weights) -> AttentionSpec:
    config, options = weights.config, call.options
    (batch, heads, tokens, size), (_, kv_heads, keys, _) = call.query.shape, call.key.shape
    if (batch, tokens, keys) != (1, NUM_TOKENS, NUM_TOKENS) or call.value.shape[:3] != call.key.shape[:3]:
        raise refusal(config.family, "its attention does not have one query, key and value for each token")
    for name, value in options.items():
        if name not in (*_APPLIED, *_IDLE) and value is not None and value is not False:
            raise refusal(config.family, f"its attention takes {name!r}, which ours does not")
    head_size = max(size, call.value.shape[3])  # the smaller is padded with zeros, as under latent attention
    if head_size > MAX_HEAD_SIZE:
        raise refusal(config.family, f"its heads have {head_size} channels, and ours at most {MAX_HEAD_SIZE}")
    scale, sinks = options.get("scaling"), options.get("s_aux")
    key_scale, value_scale = read_cache_scales(weights.checkpoint, weights.prefix, kv_heads, keys_normed=True)
    return AttentionSpec(
        heads,
        kv_heads,
        head_size + head_size % 2,
        scale=size**-0.5 if scale is None else float(scale),
        window=_window(call, config),
        soft_cap=options.get("softcap") or None,
        sinks=None if sinks is None else _sinks(sinks, call.module, weights).view(heads),
        key_scale=key_scale,
        value_scale=value_scale,
    )


def _sinks(sinks: Tensor, module: Any, weights: Weights) -> Tensor:
    """In float32. They are read again, so that they follow the parameter when it is replaced."""
    name = next((name for name, parameter in module.named_parameters() if parameter is sinks), None)
    if name is None:
        raise refusal(weights.config.family, "its attention's sinks are not one of its parameters")
    return weights.floats(name, *sinks.shape, then=lambda values: values.to(sinks.dtype).float())


def _window(call: AttentionCall, config: ModelConfig) -> int | None:
    """The mask decides, as in transformers' eager attention. Its rule is tried along the whole context."""
    if call.mask is None:
        if call.options.get("is_causal") is False or not getattr(call.module, "is_causal", True):
            raise refusal(config.family, "its attention is not causal")
        return call.options.get("sliding_window") or None
    rule: Rule | None = getattr(call.mask, "rule", None)
    if rule is None or _holds_tensors(rule):
        raise refusal(config.family, "its attention has a mask or a bias of its own, such as ALiBi or chunks")
    length, zero = config.context_length, torch.tensor(0, device="cpu")
    keys = torch.arange(length, device="cpu")
    queries = torch.tensor([[0], [length // 3], [length // 2], [length - 2], [length - 1]], device="cpu")
    seen = rule(zero, zero, queries, keys).expand(len(queries), length)
    window = int(seen[-1].sum())
    if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
        raise refusal(config.family, "its attention is neither causal nor a causal sliding window")
    return window if window < length else None


def _holds_tensors(value: Any) -> bool:
    """A rule that does is made for the tokens at hand, and says nothing of others."""
    if isinstance(value, tuple | list):
        return any(map(_holds_tensors, value))
    cells = getattr(value, "__closure__", None) or ()
    return isinstance(value, Tensor) or any(_holds_tensors(cell.cell_contents) for cell in cells)
