"""The shape of a model once an adapter is merged into it."""

import contextlib
from dataclasses import asdict, replace

from tokenmill.config.adapter import AdapterFiles
from tokenmill.config.adapter_names import HEAD, in_text_model, is_token_table, is_vocabulary, parse_name
from tokenmill.config.adapter_settings import read_settings
from tokenmill.config.files import ModelFiles
from tokenmill.config.json_file import read_json
from tokenmill.config.model import ModelConfig
from tokenmill.config.model_json import Overrides, config_entries, model_config
from tokenmill.config.tensor_shapes import tensor_shapes
from tokenmill.errors import ModelError
from tokenmill.logs import logger

# What the adapter's tensors settle, and what only records how the base was loaded for training.
_MAY_DIFFER = ("vocab_size", "tie_word_embeddings", "checkpoint_dtype")


def with_adapter(model: ModelConfig, adapter: AdapterFiles) -> ModelConfig:
    """An adapter may bring a larger vocabulary, and may change only one of two modules that the base ties."""
    settings = read_settings(adapter.settings_path, adapter.source)
    shapes = {parse_name(name): shape for path in adapter.weight_paths for name, shape in tensor_shapes(path).items()}
    shapes = {name: shape for name, shape in shapes.items() if is_vocabulary(name.module)}
    rows = {
        in_text_model(name.module): shape[0]
        for name, shape in shapes.items()
        if name.leaf == "weight" and len(shape) == 2
    }
    vocab_size = next((rows[module] for module in rows if is_token_table(module)), rows.get(HEAD, model.vocab_size))
    if vocab_size != model.vocab_size and len(rows) < 2 and not model.tie_word_embeddings:
        raise ModelError(
            f"The adapter {adapter.source!r} resizes {next(iter(rows))!r} from {model.vocab_size} to {vocab_size} "
            "tokens, but does not hold both the embedding and lm_head; put both in modules_to_save, or set base_model "
            "to the resized model."
        )
    parts_them = any(
        settings.trains_a_copy_of(name.module)
        or (name.is_adapters_own and not (name.role == "token_rows" and is_token_table(name.module)))
        for name in shapes
    )
    return replace(model, vocab_size=vocab_size, tie_word_embeddings=model.tie_word_embeddings and not parts_them)


def report_unused_config(files: ModelFiles, base: ModelConfig, overrides: Overrides) -> None:
    """Like PEFT, we pass over a config.json beside an adapter. One with a longer context, say, may have been meant."""
    differences = []
    with contextlib.suppress(ModelError):  # often it is of the base's remote code, or of its quantised form
        (path,) = files.fetch(["config.json"])
        theirs = asdict(model_config(config_entries(read_json(path), overrides, files.source)))
        differences = [key for key, value in asdict(base).items() if key not in _MAY_DIFFER and theirs[key] != value]
    if differences:
        logger.warning(
            "The config.json beside the adapter %s differs from its base's (%s). The base's is used; "
            "hf_overrides changes it.",
            files.source,
            ", ".join(differences),
        )
