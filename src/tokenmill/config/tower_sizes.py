"""Limits on the sizes of a vision tower. transformers builds whatever config.json says, before a weight is read."""

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.model import MAX_HEAD_SIZE, ModelConfig

# Far above those of any published tower.
_LARGEST = {
    **dict.fromkeys(("num_hidden_layers", "depth", "num_attention_heads", "num_key_value_heads", "num_heads"), 256),
    **dict.fromkeys(("patch_size", "temporal_patch_size", "spatial_merge_size", "pooling_kernel_size"), 256),
    **dict.fromkeys(("hidden_size", "image_size"), 2**14),
    **dict.fromkeys(("intermediate_size", "num_position_embeddings", "position_embedding_size"), 2**17),
    "head_dim": MAX_HEAD_SIZE,
}


def check_tower_sizes(config: Entries, model: ModelConfig) -> None:
    remedy = "correct it with hf_overrides, or pass language_model_only=True"
    tower = Entries(config.get("vision_config", kinds.MAPPING), f"the vision_config of {config.origin}", remedy)
    sizes = {key: tower.get(key, kinds.integer(1, largest)) for key, largest in _LARGEST.items()}
    for key in ("num_channels", "in_channels"):
        tower.require_neutral(key, 3)
    if (width := tower.count("out_hidden_size", model.hidden_size)) != model.hidden_size:
        raise tower.error(f"out_hidden_size is {width}, and the text model's hidden_size {model.hidden_size}")

    hidden, heads = sizes["hidden_size"], sizes["num_attention_heads"] or sizes["num_heads"]
    if hidden and heads and not sizes["head_dim"] and (hidden % heads or hidden // heads > MAX_HEAD_SIZE):
        raise tower.error(f"hidden_size ({hidden}) does not make {heads} equal heads of at most {MAX_HEAD_SIZE}")
    if heads and heads % (sizes["num_key_value_heads"] or 1):
        raise tower.error(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads")
    if sizes["image_size"] and sizes["patch_size"]:
        side, factor = sizes["image_size"] // sizes["patch_size"], config.count("scale_factor", 1)
        if not side or side % factor:
            raise tower.error(f"image_size has {side} patches a side, which scale_factor ({factor}) must divide")
