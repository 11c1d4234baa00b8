"""What speculation may do on a device, and what it is reckoned to cost there."""

import torch

from tokenmill.config.engine import EngineConfig
from tokenmill.config.model import ModelConfig
from tokenmill.config.multi_token import head_shape
from tokenmill.core.footprint import read_bytes
from tokenmill.plan import Limits, Speculation, StepCosts

# Up to `cheap_tokens` a step mostly waits for the weights to be read. Beyond, it waits for the arithmetic.
CPU_COSTS = StepCosts(cheap_tokens=6, cheap_token=0.07, dear_token=0.2)
GPU_COSTS = StepCosts(cheap_tokens=128, cheap_token=0.002, dear_token=0.005)
# A GPU's delays, as the bytes that it could have read meanwhile. They are fitted to an H100.
LAYER_BYTES = 75e6  # between the kernels of a layer
LAYER_VERIFYING_BYTES = 30e6  # for attending to several tokens at once
PLANNING_BYTES = 1.3e9  # while the host plans, which it cannot do ahead of a step with drafts
# However badly the models and the device suit speculation, drafts that are always accepted are to be made.
MAX_FIRST_DRAFT, MAX_DRAFT_STEP = 0.75, 0.5


def plan_speculation(
    config: EngineConfig, limits: Limits, device: torch.device, dtype: torch.dtype
) -> Speculation | None:
    settings, draft = config.speculation, config.draft
    if settings is None:
        return None
    costs, longest = _step_costs(config, device.type == "cuda", dtype), settings.num_speculative_tokens
    return Speculation(
        lengths=settings.lengths,
        max_length=longest,
        max_step_drafts=min(limits.max_num_seqs * longest, max(longest, 2 * costs.cheap_tokens)),
        costs=costs,
        ngram_sizes=settings.ngram_sizes if settings.method == "ngram" else None,
        draft_context=min(settings.max_model_len or limits.max_model_len, draft.model.context_length) if draft else 0,
        by_head=config.drafts_by_head,
    )


def _step_costs(config: EngineConfig, on_gpu: bool, dtype: torch.dtype) -> StepCosts:
    def step_bytes(model: ModelConfig) -> float:
        return read_bytes(model, dtype) + (model.num_layers * LAYER_BYTES if on_gpu else 0)

    step = step_bytes(config.model)
    drafting = head_shape(config.model) if config.drafts_by_head else config.draft and config.draft.model
    draft_step = min(step_bytes(drafting) / step, MAX_DRAFT_STEP) if drafting else 0.0
    delay = (PLANNING_BYTES + config.model.num_layers * LAYER_VERIFYING_BYTES) / step if on_gpu else 0.01
    costs = GPU_COSTS if on_gpu else CPU_COSTS
    spread, first, later = _reading_more_experts(config.model, dtype) or (costs.cheap_tokens, 0.0, 0.0)
    for_experts = min(first / step, MAX_FIRST_DRAFT - draft_step)
    return StepCosts(
        cheap_tokens=spread,
        cheap_token=costs.cheap_token + for_experts,
        dear_token=costs.dear_token + later / step,
        verifying=min(delay, MAX_FIRST_DRAFT - draft_step - for_experts),
        draft_step=draft_step,
    )


def _reading_more_experts(model: ModelConfig, dtype: torch.dtype) -> tuple[int, float, float] | None:
    """The tokens that could choose every expert once; the bytes that each of them adds; and those of each later one."""
    if model.experts is None or (spread := model.experts.count // model.experts.num_chosen) < 2:
        return None
    one, some, many = (read_bytes(model, dtype, num_tokens) for num_tokens in (1, spread, 4 * spread))
    return spread, (some - one) / (spread - 1), (many - some) / (3 * spread)
