"""All that a family from outside the package may rely on. docs/adding-a-model.md explains each."""

from tokenmill.config.entries import Entries
from tokenmill.config.families.common import layer_windows, rotary_decoder
from tokenmill.config.model import ModelConfig
from tokenmill.kernels.operands import Batch, KVCache
from tokenmill.layers.blocks import DecoderLayer
from tokenmill.layers.decoder import Decoder
from tokenmill.models.common import attention_spec, gated_mlp, self_attention
from tokenmill.models.loader import Weights

__all__ = [
    "Batch",
    "Decoder",
    "DecoderLayer",
    "Entries",
    "KVCache",
    "ModelConfig",
    "Weights",
    "attention_spec",
    "gated_mlp",
    "layer_windows",
    "rotary_decoder",
    "self_attention",
]
