"""Weights that our kernels hold, in the modules of a model that does not know it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmill.errors import ModelError
from tokenmill.kernels.operands import Routing
from tokenmill.layers.linear import Embedding, Head, Linear
from tokenmill.models.borrowed.step import current_step

ALIGNMENT = 16  # bytes; a slice of one token is contiguous, but may begin anywhere


class Packed(Tensor):
    """Stands in for a weight, and turns F.linear and F.embedding into calls of our layers.

    It has the weight's shape and no memory. Its values are NaN, so any other use of it fails the check at start.
    """

    linear: Linear | Head | None
    table: Embedding | None

    @classmethod
    def of(
        cls, like: Tensor, device: torch.device, linear: Linear | Head | None, table: Embedding | None = None
    ) -> "Packed":
        packed = torch.full((), torch.nan, dtype=like.dtype, device=device).expand(like.shape).as_subclass(cls)
        packed.linear, packed.table = linear, table
        return packed

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (F.linear, F.embedding) and len(args) > 1 and isinstance(weight := args[1], Packed):
            x, routing = args[0], current_step.get().routing
            if func is F.embedding and weight.table is not None:
                return weight.table(x.reshape(-1).int(), routing).view(*x.shape, -1)
            has_bias = (args[2] if len(args) > 2 else (kwargs or {}).get("bias")) is not None
            if func is F.linear and (layer := weight.linear) and has_bias == (layer.matrix.bias is not None):
                return product(layer, x, routing)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def product(layer: Linear | Head, x: Tensor, routing: Routing | None) -> Tensor:
    if x.shape[-1] != layer.matrix.inputs:  # torch would say so too, but a kernel would read past the rows
        raise ModelError(
            f"One of transformers' modules gave {x.shape[-1]} inputs to a matrix of {layer.matrix.inputs}; "
            "check that config.json and the processor's files belong to these weights."
        )
    shape = (*x.shape[:-1], layer.matrix.outputs)
    if not x.numel():  # an expert that no token chose
        return x.new_empty(shape)
    rows = x.reshape(-1, x.shape[-1]).to(layer.kernels.activation_dtype).contiguous()
    y = layer(rows.clone() if rows.data_ptr() % ALIGNMENT else rows, routing).view(shape)
    return y if isinstance(layer, Head) else y.to(x.dtype)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """For building modules with no weights. Buffers are real, since no checkpoint holds such as rotary frequencies."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, torch.inference_mode(False):
        yield
