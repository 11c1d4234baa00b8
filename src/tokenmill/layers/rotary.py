"""The table of cosines and sines that attention turns queries and keys by."""

import math

import torch
from torch import Tensor

from tokenmill.config.model import RotaryConfig


class Rotary:
    """Row p of `table` serves position p. Angles are float32 products, as they were in training.

    Under dynamic scaling a token's frequencies depend on the length of the sequence when it is computed. For a
    generated token that is p + 1, which the table covers. For a prompt beyond the trained length it is the prompt's
    length, so such tokens get rows of their own, step by step, from a spare part at the table's end.

    Under LongRoPE, row p has the short factors and row `first_long_row + p` the long ones.

    Under M-RoPE, each of an image's tokens has three positions, and borrows a spare row too.

    Layers with a window take `window_table`, which in most families is the same tensor.
    """

    def __init__(
        self,
        config: RotaryConfig,
        length: int,
        max_step_tokens: int,
        device: torch.device,
        *,
        takes_images: bool = False,
    ) -> None:
        self._config = config
        self._length = length
        self._device = device
        self.depends_on_prompt = config.stretches(length)
        self.has_image_positions = takes_images and bool(config.mrope_section)
        self.first_long_row = length if config.scaling == "longrope" else 0
        num_spare = max_step_tokens if self.depends_on_prompt or self.has_image_positions else 0
        positions = torch.arange(length + num_spare, device=device)
        if config.switch_length is None:
            self.table = self._rows(positions, positions + 1)
        else:
            lengths = torch.tensor([[1], [config.switch_length + 1]], device=device)
            self.table = torch.cat([self._rows(positions, each) for each in lengths])
        own = config.of_window_layers
        self.window_table = self.table if own is None else Rotary(own, length, 0, device).table

    def is_stretched(self, prompt_length: int) -> bool:
        return self._config.stretches(prompt_length)

    def lend_rows(self, first_token: int, positions: range, prompt_length: int) -> range:
        """Rows for some of a stretched prompt's tokens, which begin at the step's `first_token`."""
        rows = range(self._length + first_token, self._length + first_token + len(positions))
        angles_at = torch.arange(positions.start, positions.stop, device=self._device)
        self.table[rows.start : rows.stop] = self._rows(angles_at, torch.full_like(angles_at, prompt_length))
        return rows

    def lend_image_rows(self, first_token: int, positions: Tensor) -> range:
        """`positions` is [tokens, 3]. Pairs of channels take the three in turn, or time where a section is spent."""
        rows = range(self._length + first_token, self._length + first_token + len(positions))
        pairs, (_, by_row, by_column) = (
            torch.arange(self._config.size // 2, device=self._device),
            self._config.mrope_section,
        )
        axes = pairs % 3 * (pairs // 3 < torch.where(pairs % 3 == 1, by_row, by_column))
        self.table[rows.start : rows.stop] = self.table.gather(0, positions[:, axes.repeat(2)])
        return rows

    def _rows(self, positions: Tensor, sequence_lengths: Tensor) -> Tensor:
        angles = positions.float()[:, None] * self._frequencies(sequence_lengths)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self._config.attention_factor)

    def _frequencies(self, sequence_lengths: Tensor) -> Tensor:
        """Radians a position, for each pair of channels: [pairs], or [lengths, pairs] where the length matters."""
        config = self._config
        pairs = torch.arange(config.size // 2, device=self._device, dtype=torch.float32)
        exponents = 2 * pairs / config.size
        if config.scaling == "dynamic":
            excess = sequence_lengths.double().clamp(min=config.trained_length) / config.trained_length - 1
            theta = config.theta * (1 + config.factor * excess) ** (config.size / (config.size - 2))
            return torch.reciprocal(theta.float()[:, None] ** exponents)
        if config.scaling == "longrope":
            short, long = torch.tensor(
                [config.short_factors, config.long_factors], device=self._device, dtype=torch.float32
            )
            factors = torch.where(sequence_lengths[:, None] > config.trained_length, long, short)
            return torch.reciprocal(factors * config.theta**exponents)
        plain = torch.reciprocal(config.theta**exponents)
        if config.scaling == "default":
            return plain
        if config.scaling == "linear":
            return plain / config.factor
        if config.scaling == "proportional":
            return plain / config.factor * (pairs < config.turning_share * config.size // 2)
        # Fast pairs keep their frequency and slow ones are divided by the factor, with a ramp between.
        slowed = _llama3_ramp(config, plain) if config.scaling == "llama3" else _yarn_ramp(config, pairs)
        return torch.lerp(plain, plain / config.factor, slowed.clamp(0, 1))


def _llama3_ramp(config: RotaryConfig, frequencies: Tensor) -> Tensor:
    turns = frequencies * (config.trained_length / math.tau)
    width = config.high_freq_factor - config.low_freq_factor
    return (config.high_freq_factor - turns) / max(width, 1e-9)


def _yarn_ramp(config: RotaryConfig, pairs: Tensor) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        return config.size / 2 * math.log(config.trained_length / (turns * math.tau), config.theta)

    first, last = pair_that_makes(config.beta_fast), pair_that_makes(config.beta_slow)
    if config.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.size - 1)
    return (pairs - first) / (last - first or 0.001)
