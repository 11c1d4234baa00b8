"""A multi-token head: from the state that drew a token, and that token, to a state that draws the one after."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import Batch, Norm
from tokenmill.layers.blocks import DecoderLayer
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.linear import Head, Linear
from tokenmill.layers.rotary import Rotary


@dataclass(frozen=True)
class MultiTokenHead:
    """A *state* is a row as lm_head reads it: after `model_norm` if it is the model's, or `norm` if the head's own."""

    kernels: Kernels
    model_norm: Norm
    embed: Callable[[Batch], Tensor]  # the model's
    of_token: Linear  # these two are the halves of one matrix, each after a norm
    of_state: Linear
    layer: DecoderLayer
    norm: Norm
    logits: Head  # the model's, without its norm
    rotary: Rotary | None

    def join(self, batch: Batch, states: Tensor) -> Tensor:
        """The layer's input, where each of the batch's tokens is the one that follows its state."""
        return self.kernels.add(self.of_token(self.embed(batch), None), self.of_state(states, None))

    def as_decoder(self, states: Tensor) -> Decoder:
        """It finds a step's states in the first rows of `states`, and leaves `norm` to its caller."""
        return Decoder(
            lambda batch: self.join(batch, states[: len(batch.token_ids)]), [self.layer], self.logits, self.rotary
        )
