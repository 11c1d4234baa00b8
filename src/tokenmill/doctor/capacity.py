"""For the probe's child: whether the model fits, with what context and concurrency, and which flags would give more."""

import copy
from collections.abc import Iterator, Sequence

import torch

from tokenmill.config.engine import EngineConfig, resolve
from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import num_ranks, tensor_parallel_sizes, uses_ray
from tokenmill.core.footprint import weight_bytes
from tokenmill.core.forecast import Forecast, forecast
from tokenmill.core.sizing import GIB
from tokenmill.doctor.findings import Finding, problem
from tokenmill.doctor.model import stored_bytes
from tokenmill.errors import CapacityError, TokenmillError
from tokenmill.logs import amount

_USEFUL_CONTEXT = 4096  # of a flag's values, the first that gives this much is the one to suggest


def check(args: EngineArgs) -> list[Finding]:
    config = resolve(args)
    is_quantised = config.model.quantisation is not None and args.load_format != "dummy"
    stored = stored_bytes(config) if is_quantised else 0
    try:
        expected = forecast(config, stored)
    except CapacityError as error:
        return [problem("Memory", str(error)), *_remedies(config, stored, context=0)]
    findings = [Finding("Memory", _memory(expected, args)), Finding("Capacity", _capacity(expected, args))]
    if uses_ray(args):
        text = "The cluster is not asked: each rank is taken to have a device like this machine's first."
        findings.append(Finding("Memory", text, "note"))
    if (context := expected.limits.max_model_len) < expected.wanted.max_model_len:
        text = f"The context is cut from the model's {expected.wanted.max_model_len:,} tokens, for want of memory."
        findings += [Finding("Capacity", text, "warning"), *_remedies(config, stored, context)]
    return findings


def _memory(expected: Forecast, args: EngineArgs) -> str:
    whose = "A rank's" if num_ranks(args) > 1 else "The"
    place = "the host" if expected.device == "cpu" else expected.device
    return (
        f"{whose} weights take about {amount(expected.weight_bytes)} with dtype {expected.dtype}, "
        f"of the {amount(expected.free_bytes)} that {place} has for it"
    )


def _capacity(expected: Forecast, args: EngineArgs) -> str:
    limits, each = expected.limits, ", in each replica" * (args.data_parallel_size > 1)
    if not expected.has_cache:
        return f"Inputs of {limits.max_model_len:,} tokens, and up to {limits.max_num_seqs:,} in a step{each}"
    num_whole = min(limits.num_pages // limits.pages_for(limits.max_model_len), limits.max_num_seqs)
    return (
        f"A context of {limits.max_model_len:,} and a cache of {limits.num_blocks * limits.block_size:,} tokens: "
        f"up to {limits.max_num_seqs:,} requests at once, and {num_whole:,} at the full context{each}"
    )


def _remedies(config: EngineConfig, stored: int, context: int) -> Iterator[Finding]:
    """Each flag that would give more than this context on its own."""
    for name, values in _alternatives(config).items():
        best, longest = None, context
        for value in values:
            if (reached := _context_with(config.args, name, value, stored)) > longest:
                best, longest = value, reached
                if longest >= min(_USEFUL_CONTEXT, config.args.max_model_len or config.model.context_length):
                    break
        if longest > context:
            flag = f"--{name.replace('_', '-')}"
            change = f"Without {flag}" if best is None else f"With {flag}" if best is True else f"With {flag} {best}"
            yield Finding("Remedy", f"{change}, it fits with a context of {longest:,}.", "note")


def _alternatives(config: EngineConfig) -> dict[str, Sequence[object]]:
    """For each argument, its values from the mildest on. None is the default."""
    args, model = config.args, config.model
    limiting = ("max_model_len", "gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override")
    choices: dict[str, Sequence[object]] = {name: [None] for name in limiting if getattr(args, name)}
    choices |= {"dtype": ["bfloat16"], "kv_cache_dtype": ["fp8"], "quantization": ["int8", "int4"]}
    if config.vision is not None:
        choices["language_model_only"] = [True]
    if args.device != "cpu" and torch.cuda.is_available():
        sizes = range(args.tensor_parallel_size + 1, torch.cuda.device_count() + 1)
        choices["tensor_parallel_size"] = [size for size in tensor_parallel_sizes(model) if size in sizes]
        choices["cpu_offload_gb"] = range(1, weight_bytes(model, torch.bfloat16) // num_ranks(args) // GIB + 1)
    return choices


def _context_with(args: EngineArgs, name: str, value: object, stored: int) -> int:
    """0 if the start would be refused."""
    changed = copy.copy(args)
    try:
        setattr(changed, name, value)
        return forecast(resolve(changed), stored).limits.max_model_len
    except TokenmillError:
        return 0
