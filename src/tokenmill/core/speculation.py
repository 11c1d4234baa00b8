"""What speculation may do on a device, and what it is reckoned to cost there."""

import torch

from tokenmill.config.engine import EngineConfig
from tokenmill.config.model import ModelConfig
from tokenmill.core.footprint import weight_bytes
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
        ngram_sizes=None if draft else settings.ngram_sizes,
        draft_context=min(settings.max_model_len or limits.max_model_len, draft.model.context_length) if draft else 0,
    )


def _step_costs(config: EngineConfig, on_gpu: bool, dtype: torch.dtype) -> StepCosts:
    def step_bytes(model: ModelConfig) -> float:
        return weight_bytes(model, dtype) + (model.num_layers * LAYER_BYTES if on_gpu else 0)

    step = step_bytes(config.model)
    draft_step = min(step_bytes(config.draft.model) / step, MAX_DRAFT_STEP) if config.draft else 0.0
    delay = (PLANNING_BYTES + config.model.num_layers * LAYER_VERIFYING_BYTES) / step if on_gpu else 0.01
    verifying = min(delay, MAX_FIRST_DRAFT - draft_step)
    return (GPU_COSTS if on_gpu else CPU_COSTS)._replace(verifying=verifying, draft_step=draft_step)
