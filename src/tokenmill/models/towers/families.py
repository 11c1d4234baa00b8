"""Which of transformers' modules make each family's tower, and how they are called."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from tokenmill.config.image_settings import VisionFamily


class Parts(NamedTuple):
    modules: dict[str, nn.Module]  # by their names in the checkpoint
    encode: Callable[[Tensor, int, int], Tensor]  # pixels, and the rows and columns of tokens, to [tokens, hidden size]
    patches_per_token: int


def _backbone(config: Any) -> Any:
    return transformers.AutoModel.from_config(config.vision_config, attn_implementation="sdpa", dtype=torch.float32)


def _smolvlm(config: Any) -> Parts:
    from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

    backbone, connector, side = _backbone(config), Idefics3Connector(config), config.vision_config.image_size

    def encode(pixels: Tensor, rows: int, columns: int) -> Tensor:
        states = backbone(pixels.view(1, 3, side, side).to(backbone.post_layernorm.weight.dtype)).last_hidden_state
        return torch.squeeze(connector(states), 0)

    return Parts({"vision_model": backbone, "connector": connector}, encode, config.scale_factor**2)


def _qwen3_5(config: Any) -> Parts:
    backbone, merge = _backbone(config), config.vision_config.spatial_merge_size

    def encode(pixels: Tensor, rows: int, columns: int) -> Tensor:
        grid = torch.tensor([[1, rows * merge, columns * merge]], device=pixels.device)
        embeddings: Tensor = backbone(pixels.flatten(1), grid_thw=grid).pooler_output
        return embeddings

    return Parts({"visual": backbone}, encode, merge**2)


def _gemma4(config: Any) -> Parts:
    from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

    backbone, pool = _backbone(config), config.vision_config.pooling_kernel_size
    embedder = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)

    def encode(pixels: Tensor, rows: int, columns: int) -> Tensor:
        places = torch.cartesian_prod(*(torch.arange(count * pool, device=pixels.device) for count in (rows, columns)))
        states = backbone(pixels.view(1, len(places), -1), pixel_position_ids=places.flip(1)[None]).last_hidden_state
        embeddings: Tensor = embedder(states)
        return embeddings

    return Parts({"vision_tower": backbone, "embed_vision": embedder}, encode, pool**2)


BUILDERS: dict[VisionFamily, Callable[[Any], Parts]] = {"smolvlm": _smolvlm, "qwen3_5": _qwen3_5, "gemma4": _gemma4}
