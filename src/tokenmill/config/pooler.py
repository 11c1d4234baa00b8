"""How a model that does not generate turns hidden states into its results."""

from dataclasses import dataclass, field
from typing import Literal

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.params import correcting_misspellings
from tokenmill.pooled import EMBEDDING_TASKS, Task, check_switches, checked_task

__all__ = ["PoolerConfig"]  # vLLM has this path too, and the rest is not promised

# sentence-transformers' names, in the order in which its older files join them.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Function = Literal["identity", "tanh", "sigmoid", "softmax", "relu", "gelu", "normalize"]  # of each row
MODE_OF_TYPE: dict[str, Mode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling."""

    module: str  # its name among the tensors, below the model's prefix if it has one
    inputs: int
    outputs: int
    bias: bool
    function: Function = "identity"
    file: str | None = None  # of the model's files; None is the checkpoint itself
    normalizes_inputs: bool = False


@dataclass(frozen=True)
class Encoder:
    """In an encoder every token sees every other, so a prompt is one chunk and nothing of it is kept."""

    num_positions: int  # rows of the table
    num_token_types: int
    padding_position: int | None = None  # RoBERTa's: the padding token's id and row. Other tokens count on from it.


@dataclass(frozen=True)
class Pooler:
    """Hidden states are pooled by each mode and joined, pass the dense layers, and are cut and activated."""

    tasks: tuple[Task, ...]  # the first is the default
    modes: tuple[Mode, ...]
    width: int  # after the dense layers
    activation: Function
    activated: bool = True  # by default
    dense: tuple[Dense, ...] = ()
    encoder: Encoder | None = None
    max_length: int | None = None  # the default max_model_len, where the model was made for less than its context

    # Embeddings
    dimensions: int | None = None  # by default
    allowed_dimensions: tuple[int, ...] | None = ()  # None: any

    # Classes
    labels: tuple[str, ...] = ()
    label_tokens: tuple[str, ...] = ()  # the one dense layer is made of their rows of lm_head
    subtracts_tokens: bool = False  # the one label's logit is the second token's less the first's
    logit_mean: float = 0.0
    logit_sigma: float = 1.0
    padding_id: int | None = None  # a decoder's class is read at the last token that is not this one

    # Text
    prompts: dict[str, str] = field(default_factory=dict)  # by name, to stand before a text
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    separates_pairs: bool = True  # with the tokenizer's special tokens; otherwise the two texts are joined

    @property
    def embeds(self) -> bool:
        return self.tasks[0] in EMBEDDING_TASKS

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether a step must hold the hidden states of all of a prompt's tokens."""
        return self.encoder is not None or self.modes != ("lasttoken",)


@correcting_misspellings("a field of pooler_config")
@dataclass(kw_only=True)
class PoolerConfig:
    """What a user may change of the above, under vLLM's names, old and new. See docs/pooling.md."""

    task: str | None = None
    pooling_type: str | None = None
    seq_pooling_type: str | None = None
    tok_pooling_type: str | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    dimensions: int | None = None
    logit_mean: float | None = None
    logit_bias: float | None = None  # its old name
    logit_sigma: float | None = None

    # Scripts pass these. Any value that would change the result is refused.
    enable_chunked_processing: bool | None = None
    max_embed_len: int | None = None
    step_tag_id: int | None = None
    returned_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        check_switches(self)
        if self.task is not None:
            checked_task("task", self.task)
        self._check_types()
        if self.dimensions is not None:
            checks.integer("dimensions", self.dimensions, 1)
        for name, lowest in (("logit_mean", -1e9), ("logit_bias", -1e9), ("logit_sigma", 1e-9)):
            if (value := getattr(self, name)) is not None:
                checks.number(name, value, lowest, 1e9)
        for new, old in (("logit_mean", "logit_bias"), ("seq_pooling_type", "pooling_type")):
            if None not in (getattr(self, new), getattr(self, old)) and getattr(self, new) != getattr(self, old):
                raise ValidationError(f"{new} and {old} disagree. Set one of them.", parameter=old)
        for names, remedy in (
            (("enable_chunked_processing", "max_embed_len"), "Split long texts, or set truncate_prompt_tokens."),
            (("step_tag_id", "returned_token_ids"), "Pick the rows and columns from the result of token_classify."),
        ):
            for name in names:
                if getattr(self, name) is not None and getattr(self, name) is not False:
                    raise ValidationError(f"{name} is not supported. {remedy}", parameter=name)

    def _check_types(self) -> None:
        choices = {"pooling_type": [*MODE_OF_TYPE, "ALL"], "seq_pooling_type": [*MODE_OF_TYPE]}
        for name, allowed in (choices | {"tok_pooling_type": ["ALL"]}).items():
            if (value := getattr(self, name)) is not None:
                if str(value).upper() not in allowed:
                    raise checks.refusal(name, f"one of {', '.join(allowed)}", value)
                setattr(self, name, str(value).upper())
