"""Which models have a multi-token head, and its shape."""

from dataclasses import replace

from tokenmill.config.model import ModelConfig
from tokenmill.errors import ValidationError


def check(model: ModelConfig, *, num_stages: int) -> None:
    """Whether the checkpoint has kept its head shows only when the weights are read."""
    if model.family != "qwen3_5_text" or model.borrowed or model.plugin:
        problem = (
            "needs Tokenmill's own layers"
            if model.borrowed or model.plugin
            else f"is not supported for a {model.family} model"
        )
        raise ValidationError(
            f"speculative_config: the method 'mtp' drafts with Qwen3.5's multi-token head, and {problem}; "
            "set method to 'ngram' or 'draft_model'.",
            parameter="speculative_config",
        )
    if num_stages > 1:
        raise ValidationError(
            "speculative_config: the method 'mtp' cannot run in a pipeline; "
            "use tensor_parallel_size, or the method 'ngram'.",
            parameter="speculative_config",
        )


def head_shape(model: ModelConfig) -> ModelConfig:
    """The head as a model of its own: one of the layers that attend."""
    experts = model.experts and replace(model.experts, layers=(0,))
    return replace(model, num_layers=1, windows=(None,), recurrent=None, experts=experts)
