"""How a checkpoint is quantised, and how the user wants it to be."""

from tokenmill.config.entries import Entries
from tokenmill.config.files import ModelFiles
from tokenmill.config.model import ModelConfig
from tokenmill.errors import ModelError

_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


def with_quantisation(model: ModelConfig, config: Entries, files: ModelFiles, wanted: str | None) -> ModelConfig:
    """`wanted` is the engine's `quantization` argument."""
    if wanted or files.names.intersection(_FILES):
        raise ModelError(
            f"{files.source!r} has quantised weights, and those are not supported; use its 16-bit checkpoint."
        )
    return model
