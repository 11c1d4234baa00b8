"""What the config.json of BERT and its descendants means."""

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.families.common import ACTIVATIONS, LAYERS, checkpoint_dtype, even_share
from tokenmill.config.model import ModelConfig
from tokenmill.config.pooler import Dense, Encoder

# By model_type: how its classes' names begin, and its usual vocabulary.
ENCODERS = {"bert": ("Bert", 30522), "roberta": ("Roberta", 50265), "xlm-roberta": ("XLMRoberta", 30522)}


def is_encoder(config: Entries) -> bool:
    return str(config.get("model_type")) in ENCODERS


def read_encoder(config: Entries) -> Encoder:
    padding = None if config.get("model_type") == "bert" else config.get("pad_token_id", kinds.integer(0), 1)
    return Encoder(config.count("max_position_embeddings", 512), config.count("type_vocab_size", 2), padding)


def read_shape(config: Entries) -> ModelConfig:
    config.require_neutral("is_decoder", False)
    config.require_neutral("add_cross_attention", False)
    config.require_neutral("position_embedding_type", "absolute")
    if config.get("auto_map"):  # such as Jina's, whose layers differ under the same model_type
        raise config.error("auto_map names code of the model's own, which is not supported for encoders")
    family, encoder = config.get("model_type"), read_encoder(config)
    context = encoder.num_positions - (0 if encoder.padding_position is None else encoder.padding_position + 1)
    if context < 1:
        raise config.error("max_position_embeddings leaves no position after pad_token_id")
    hidden_size, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
    num_layers = config.get("num_hidden_layers", LAYERS, 12)
    return ModelConfig(
        family=family,
        vocab_size=config.count("vocab_size", ENCODERS[family][1]),
        hidden_size=hidden_size,
        intermediate_size=config.count("intermediate_size", 3072),
        num_layers=num_layers,
        num_heads=heads,
        num_kv_heads=heads,
        head_size=even_share(config, hidden_size, heads),
        context_length=context,
        activation=config.get("hidden_act", ACTIVATIONS, "gelu"),
        norm_eps=config.number("layer_norm_eps", 1e-12),
        tie_word_embeddings=True,
        checkpoint_dtype=checkpoint_dtype(config),
        windows=(None,) * num_layers,
    )


def sequence_classifier(model: ModelConfig, num_labels: int) -> tuple[Dense, ...]:
    """It reads the first token."""
    names = ("pooler.dense", "classifier") if model.family == "bert" else ("classifier.dense", "classifier.out_proj")
    size = model.hidden_size
    return Dense(names[0], size, size, True, "tanh"), Dense(names[1], size, num_labels, True)
