"""Gives a runner its sight, and says how much memory that needs."""

import time

from tokenmill.config.engine import EngineConfig
from tokenmill.kernels.interface import Kernels
from tokenmill.logs import logger
from tokenmill.parallel import Peers
from tokenmill.plan import Limits
from tokenmill.runner.images import KEPT_BYTES, Sight

_MOST_TOKENS_FOR_A_CPU = 2048  # in one image; the tower's attention grows with their square


def load_sight(config: EngineConfig, kernels: Kernels, limits: Limits, peers: Peers) -> tuple[Sight | None, int]:
    """Also returns the bytes to be kept free for its work. The tower's weights are then in memory already."""
    if (vision := config.vision) is None:
        return None, 0
    token_bytes = config.model.hidden_size * kernels.activation_dtype.itemsize
    tower, num_bytes = None, limits.max_num_batched_tokens * token_bytes
    if peers.everyone.is_first:
        began = time.perf_counter()
        from tokenmill.models.towers.tower import load_tower  # imports transformers

        tower = load_tower(config, kernels)
        num_bytes += KEPT_BYTES + min(vision.max_tokens, limits.max_model_len) * (tower.bytes_per_token + token_bytes)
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
