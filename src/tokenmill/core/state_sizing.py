"""How much of the cache's memory recurrent layers get for their state slots, and in what type.

The split is fixed at start. A slot is as large as the pages of a thousand tokens or two, so with half for each the
cache serves a crowd of short requests, and still holds a few very long ones.
"""

from dataclasses import replace

import torch

from tokenmill.config.engine import EngineConfig
from tokenmill.errors import ValidationError
from tokenmill.plan import Limits
from tokenmill.scheduler.states import SLOTS_PER_REQUEST

RUNNING_PER_SPARE = 7  # however many run, there is a slot for snapshots and drafts for this many of them
LEAST_SHARE = 1 / 8  # of the memory, which a context that the user did not choose cannot take from the states


def with_states(limits: Limits, config: EngineConfig, device: torch.device, dtype: str, deterministic: bool) -> Limits:
    """With as many slots as its requests could use."""
    if config.model.recurrent is None:
        return limits
    wanted = config.args.mamba_ssm_cache_dtype
    allowed = ["float32"] if device.type != "cuda" or deterministic else ["float32", dtype]
    if wanted == "auto":
        wanted = config.model.recurrent.state_dtype or dtype  # type: ignore[assignment]
    elif wanted not in allowed:
        where = "on a CPU" if device.type != "cuda" else "with deterministic=True" if deterministic else f"with {dtype}"
        raise ValidationError(
            f"mamba_ssm_cache_dtype={wanted!r} cannot be used {where}; remove it, or pass 'float32'.",
            parameter="mamba_ssm_cache_dtype",
        )
    per_request = SLOTS_PER_REQUEST + 1 if limits.prefix_caching else 1  # one more for a request that has ended
    count = limits.max_num_seqs * per_request + limits.max_drafts
    return replace(limits, num_state_slots=count, state_dtype=wanted if wanted in allowed else "float32")


def slots_for(limits: Limits, num_running: int) -> int:
    """The fewest with which so many requests may run."""
    has_spares = limits.prefix_caching or limits.speculation is not None
    return num_running + -(-num_running // RUNNING_PER_SPARE) * has_spares


def states_share(total: int, all_pages: int, one_context: int, *, is_context_chosen: bool) -> int:
    """The most that the slots may take of `total` bytes, given what the pages could use and what they need."""
    least = 0 if is_context_chosen else int(total * LEAST_SHARE)
    return min(max(total // 2, total - all_pages), max(total - one_context, least))
