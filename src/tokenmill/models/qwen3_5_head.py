"""Qwen3.5's multi-token head: one more layer with attention, between the model's own embedding and lm_head."""

from dataclasses import replace

from tokenmill.config.multi_token import head_shape
from tokenmill.errors import ModelError
from tokenmill.kernels.operands import Matrix, Norm
from tokenmill.layers.blocks import DecoderLayer
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.linear import Head, Linear
from tokenmill.layers.multi_token import MultiTokenHead
from tokenmill.models.building import check_all_used
from tokenmill.models.loader import Weights
from tokenmill.models.qwen3_5_text import NORM_OFFSET, feed_forward, gated_attention
from tokenmill.weights.quantised.stacking import dense


def build_head(model: Decoder, weights: Weights, source: str) -> MultiTokenHead:
    """`weights` are the whole checkpoint's, with no adapter slots."""
    config, checkpoint, kernels = head_shape(weights.config), weights.checkpoint, weights.kernels
    head = replace(weights, config=config, prefix="model.mtp." if checkpoint.has_matrix("model.mtp.fc") else "mtp.")
    if checkpoint.names and not checkpoint.has_matrix(f"{head.prefix}fc"):
        raise ModelError(
            f"The weights of {source!r} have no multi-token head (the tensors 'mtp.*', which transformers drops when "
            "it saves a model); use a checkpoint that has one, or set the method of speculative_config to 'ngram'."
        )
    size, layer = config.hidden_size, head / "layers" / 0

    def norm(scope: Weights, name: str) -> Norm:
        return scope.rms_norm(name, size, config.norm_eps, offset=NORM_OFFSET)

    def pack_joining() -> tuple[Matrix, Matrix]:
        joining = dense(checkpoint.read_matrix(f"{head.prefix}fc", size, 2 * size))
        return kernels.pack(joining[:, :size]), kernels.pack(joining[:, size:])

    of_token, of_state = checkpoint.derive(pack_joining)
    assert isinstance(model.logits, Head) and model.logits.norm is not None
    built = MultiTokenHead(
        kernels,
        model_norm=model.logits.norm,
        embed=model.embed,
        of_token=Linear(kernels, of_token, norm(head, "pre_fc_norm_embedding")),
        of_state=Linear(kernels, of_state, norm(head, "pre_fc_norm_hidden")),
        layer=DecoderLayer(
            gated_attention(0, layer / "self_attn", norm(layer, "input_layernorm")),
            feed_forward(layer / "mlp", norm(layer, "post_attention_layernorm")),
        ),
        norm=norm(head, "norm"),
        logits=model.logits.after(None),
        rotary=model.rotary,
    )
    check_all_used(config, [name for name in checkpoint.unread() if name.startswith(head.prefix)])
    return built
