"""Gives a runner its sight, and says how much memory that needs."""

import time

from tokenmill.config.engine import EngineConfig
from tokenmill.kernels.interface import Kernels
from tokenmill.logs import logger
from tokenmill.parallel import Peers
from tokenmill.plan import Limits
from tokenmill.runner.images import KEPT_BYTES, Sight
from tokenmill.weights.ledger import Ledger

_MOST_TOKENS_FOR_A_CPU = 2048  # in one image; the tower's attention grows with their square


def load_sight(
    config: EngineConfig, kernels: Kernels, limits: Limits, peers: Peers, ledger: Ledger
) -> tuple[Sight | None, int]:
    """Also returns the bytes to be kept free for its work. The tower's weights are then in memory already."""
    if (vision := config.vision) is None:
        return None, 0
    tower, num_bytes = None, work_bytes(config, kernels, limits)
    if peers.everyone.is_first:
        began = time.perf_counter()
        from tokenmill.models.towers.tower import load_tower  # imports transformers

        tower = load_tower(config, kernels, ledger)
        num_bytes = work_bytes(config, kernels, limits, tower.bytes_per_token)
        logger.info(
            "Loaded the vision tower in %.1f s, and kept %s MiB free for its work; language_model_only saves both.",
            *(time.perf_counter() - began, f"{num_bytes >> 20:,}"),
        )
        if kernels.device.type == "cpu" and vision.max_tokens > _MOST_TOKENS_FOR_A_CPU:
            logger.warning(
                "An image may have %d tokens, for which a CPU can take longer than a step is allowed; "
                "lower max_pixels in mm_processor_kwargs.",
                vision.max_tokens,
            )
    return Sight(tower, config.model, vision.stand_in, kernels, peers), num_bytes


def work_bytes(config: EngineConfig, kernels: Kernels, limits: Limits, tower_token_bytes: int | None = None) -> int:
    """For a step's embeddings and, on the rank whose tower takes so much for a token, for making and keeping them."""
    assert config.vision is not None
    token_bytes = config.model.hidden_size * kernels.activation_dtype.itemsize
    step = limits.max_num_batched_tokens * token_bytes
    if tower_token_bytes is None:
        return step
    return step + KEPT_BYTES + min(config.vision.max_tokens, limits.max_model_len) * (tower_token_bytes + token_bytes)
