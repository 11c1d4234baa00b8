"""The tokens a second that a model would reach at this machine's limits, which cpu_limits.c measures."""

import os
import subprocess
import tempfile
from pathlib import Path

from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs


def measure_limits():
    """Bytes read, and floating-point operations, in a second."""
    with tempfile.TemporaryDirectory() as folder:
        program, flags = Path(folder, "limits"), ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(
            [os.environ.get("CC", "cc"), *flags, Path(__file__).with_suffix(".c"), "-o", program], check=True
        )
        return tuple(map(float, subprocess.check_output(program).split()))


class Costs:
    """The least that a token of a Llama-style model needs, with 16-bit weights and cache."""

    def __init__(self, options):
        model = resolve(EngineArgs(**options)).model
        query_size, kv_size = model.num_heads * model.head_size, model.num_kv_heads * model.head_size
        layer_rows = 2 * query_size + 2 * kv_size + 3 * model.intermediate_size
        self._layer_weights = model.num_layers * layer_rows * model.hidden_size
        self._head_weights = model.vocab_size * model.hidden_size
        self._operations_per_key = model.num_layers * 4 * query_size
        self._bytes_per_key = model.num_layers * 4 * kv_size

    def prefill_operations(self, prompt_tokens):
        return 2 * self._layer_weights + self._operations_per_key * prompt_tokens / 2

    def decode_bytes(self, context):
        return 2 * (self._layer_weights + self._head_weights) + self._bytes_per_key * context
