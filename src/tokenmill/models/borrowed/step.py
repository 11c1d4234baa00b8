"""How a step's inputs reach our layers from within transformers' forward, which does not pass all arguments on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from tokenmill.kernels.operands import Routing

# Names of attention implementations. transformers makes masks for the second, and none for the first.
UNMASKED, MASKED = "tokenmill", "tokenmill_masked"


class AttentionCall(NamedTuple):
    module: Any
    query: Tensor  # [1, heads, tokens, size], rotated, as is the key
    key: Tensor
    value: Tensor
    mask: Tensor | None
    options: dict[str, Any]


Attend = Callable[[AttentionCall], Tensor]  # to [1, tokens, heads, size]


class Step(NamedTuple):
    attend: Attend | None = None
    routing: Routing | None = None


current_step: ContextVar[Step] = ContextVar("step")


@contextmanager
def stepping(attend: Attend | None = None, routing: Routing | None = None) -> Iterator[None]:
    token = current_step.set(Step(attend, routing))
    try:
        yield
    finally:
        current_step.reset(token)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """For transformers' AttentionInterface."""
    attend = current_step.get().attend
    assert attend is not None
    return attend(AttentionCall(module, query, key, value, attention_mask, options)), None


def use_attention(model: Any, implementation: str) -> None:
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = implementation  # type: ignore[union-attr]
