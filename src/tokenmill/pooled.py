"""What is asked of a model that does not generate: PoolingParams by a caller, and Pooling by a job."""

import copy
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.params import RequestOutputKind, checked_truncation, correcting_misspellings

Task = Literal["embed", "classify", "token_embed", "token_classify"]
TASKS: tuple[Task, ...] = get_args(Task)
TOKEN_TASKS = ("token_embed", "token_classify")  # these give a row for each token
EMBEDDING_TASKS = ("embed", "token_embed")


class Pooling(NamedTuple):
    task: Task
    activated: bool  # embeddings are scaled to length 1, and logits become probabilities
    width: int  # of a row of the result: the first so many of the model's numbers
    num_skipped: int = 0  # tokens at the prompt's start that are not pooled; fewer than all
    second_start: int | None = None  # the first token of type 1, in a pair


@correcting_misspellings("a pooling parameter")
@dataclass(slots=True, kw_only=True)
class PoolingParams:
    """See docs/pooling.md for each field. Fields may be assigned later: a request checks them again."""

    use_activation: bool | None = None
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None
    task: str | None = None

    # Older names of use_activation: the first for embeddings, the others for classes.
    normalize: bool | None = field(default=None, repr=False)
    activation: bool | None = field(default=None, repr=False)
    softmax: bool | None = field(default=None, repr=False)
    output_kind: RequestOutputKind = field(default=RequestOutputKind.FINAL_ONLY, repr=False)

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        check_switches(self)
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1)
        self.truncate_prompt_tokens = checked_truncation(self.truncate_prompt_tokens)
        if self.prompt_name is not None:
            checks.text("prompt_name", self.prompt_name)
        if self.task is not None:
            checked_task("task", self.task)
        if self.output_kind is not RequestOutputKind.FINAL_ONLY:
            raise checks.refusal("output_kind", "FINAL_ONLY, since pooling has one result", self.output_kind)

    def clone(self) -> "PoolingParams":
        return copy.copy(self)


def checked_task(name: str, value: object) -> Task:
    if value not in TASKS:
        raise checks.refusal(name, f"one of {', '.join(TASKS)}", value)
    return TASKS[TASKS.index(value)]


def check_switches(settings: object) -> None:
    """Of use_activation and its older names, which PoolingParams and PoolerConfig share."""
    for name in ("use_activation", "normalize", "activation", "softmax"):
        if (value := getattr(settings, name)) is not None:
            setattr(settings, name, checks.switch(name, value))


def wants_activation(settings: object, *, embeds: bool) -> bool | None:
    """What use_activation and its older names say together. A name for the other kind of model may only be off."""
    own, other = ("normalize",), ("activation", "softmax")
    names, strays = (own, other) if embeds else (other, own)
    if stray := next((name for name in strays if getattr(settings, name)), None):
        kind = "embeddings" if embeds else "classes and scores"
        raise ValidationError(f"{stray} does not apply to {kind}. Set use_activation instead.", parameter=stray)
    given = {name: value for name in ("use_activation", *names) if (value := getattr(settings, name)) is not None}
    if len(set(given.values())) > 1:
        raise ValidationError(f"{' and '.join(given)} disagree. Set use_activation alone.", parameter="use_activation")
    return next(iter(given.values()), None)
