"""A seeded sample of the lies in every_lie.py, and each kind that once got past the checks."""

import random

import pytest

from tests.lies.subjects import SUBJECTS, lies_for
from tests.lies.trial import judge, told

SAMPLE = 8
# By subject: the ends of their names.
ONCE_MISSED = {
    "llama": ["sparse", "max_position_embeddings = 2147483647"],
    "autogptq-4-ordered": ["group_size = 18446744073709551616", "down_proj.g_idx holding 2147483647"],
    "ct-packed": ["down_proj.weight_shape holding -2"],
    "adapter": [],
    "borrowed": ["num_hidden_layers = 1048576"],
    "sentence-transformer": ["linear.weight as torch.int32"],
    "tower-gemma4": ["pooling_kernel_size = 2", "pooling_kernel_size = 6"],
    "tower-smolvlm": [
        *("num_hidden_layers = 0", "num_hidden_layers = 1048576", "vision_config.hidden_size = 15"),
        *("scale_factor = 1048576", "num_channels = -1", "patch_size = 1048576"),
    ],
}


@pytest.mark.parametrize("subject", ONCE_MISSED)
def test_a_lie_is_refused_or_changes_nothing(subject, tmp_path):
    use = SUBJECTS[subject](folder := tmp_path / "model")
    truth, lies = use(folder), lies_for(subject, folder)
    missed = [next(lie for lie in lies if lie.name.endswith(ending)) for ending in ONCE_MISSED[subject]]
    for lie in missed + random.Random(0).sample(lies, SAMPLE):
        print(lie.name)
        with told(lie, folder):
            judge(lie, use, folder, truth)
