"""Gated DeltaNet on every tuned path, against the float32 reference."""

import pytest
import torch

from tests.kernels.comparing import REFERENCE, TOLERANCE, assert_rows_close, is_interpreted, skip_in_interpreter
from tests.kernels.delta import Layer, random_delta, random_inputs

# Narrow heads are many. In a row of 20 channels one open gate can outweigh the rest, and with it one rounding error.
SHAPES = {"qwen3.5": (2, 4, 128, 128), "odd": (1, 3, 24, 40, 3), "narrow-values": (8, 8, 64, 10, 2)}


def steps_of(longest):
    """Prompts, snapshots within them, chunks shorter than the convolution, decoding in place, and drafts."""
    return [
        [(range(1), -1, {0: 0}), (range(2), -1, {1: 1}), (range(longest), -1, {15: 2, 16: 3, longest - 1: 4})],
        [(range(1, 2), 0, {1: 0}), (range(2, 7), 1, {2: 5, 3: 6, 4: 7, 6: 1}), (range(16, 40), 2, {39: 8})],
        [(range(2, 3), 0, {2: 0}), (range(4, 5), 6, {}), (range(3), 4, {}), (range(17, 36), 3, {17: 5, 35: 3})],
        [(range(1), slot, {}) for slot in (0, 1, 2, 2, 3, 5, 7, 8)],
    ]


def check_steps(kernels, spec, inputs, steps, dtype=torch.float32):
    ours, reference = Layer(kernels, spec, 9, dtype), Layer(REFERENCE, spec, 9)
    for number, sequences in enumerate(steps):
        actual, expected = ours.step(inputs, sequences, padding=3 * (number % 2)), reference.step(inputs, sequences)
        assert_rows_close(kernels, actual.flatten(), expected.flatten())
        # Where a query is nearly at right angles to the keys, the norm magnifies their rounding.
        assert_rows_close(kernels, actual, expected, at_least=5 * TOLERANCE[kernels.dtype])


@pytest.mark.parametrize("name", SHAPES)
def test_steps(kernels, name):
    skip_in_interpreter(kernels, unless=name == "odd" and kernels.dtype == torch.float16)
    spec, longest = random_delta(kernels, *SHAPES[name]), 90 if is_interpreted(kernels) else 300
    check_steps(kernels, spec, random_inputs(kernels, spec, longest), steps_of(longest))


def test_states_in_16_bits(kernels):
    if kernels.device.type != "cuda":
        pytest.skip("a CPU keeps them in float32")
    spec = random_delta(kernels, *SHAPES["qwen3.5"])
    check_steps(kernels, spec, random_inputs(kernels, spec, 100), steps_of(100), kernels.dtype)


def test_a_key_that_repeats_at_full_strength_with_no_decay(kernels):
    """The triangle that the scan inverts is then all ones."""
    skip_in_interpreter(kernels, unless=kernels.dtype == torch.float16)
    spec = random_delta(kernels, 1, 1, 32, 32)
    qkvz, steps = random_inputs(kernels, spec, 130)
    qkvz[:, :64], steps[:] = qkvz[0, :64].clone(), torch.tensor([8.0, -12.0])
    spec.convolution[:, :32], qkvz[:, :32] = spec.convolution[:, 32:64], qkvz[:, 32:64]  # so that queries read it all
    actual, expected = (
        Layer(each, spec, 1).step((qkvz, steps), [(range(130), -1, {})]) for each in (kernels, REFERENCE)
    )
    assert (actual.cpu() - expected).norm() < 10 * TOLERANCE[kernels.dtype] * expected.norm()
