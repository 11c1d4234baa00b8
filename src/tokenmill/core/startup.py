"""From a configuration to a runner with its weights and cache."""

import time
import traceback
from dataclasses import replace

import torch

from tokenmill.config.engine import EngineConfig
from tokenmill.config.environment import switch
from tokenmill.config.quantisation import describe_quantisation
from tokenmill.core import loading, sizing
from tokenmill.core.adapters.store import AdapterStore
from tokenmill.errors import CapacityError
from tokenmill.kernels.choice import choose_cache_dtype, choose_device, choose_dtype, choose_kernels
from tokenmill.kernels.interface import Kernels
from tokenmill.layers.rotary import Rotary
from tokenmill.logs import logger
from tokenmill.plan import Limits
from tokenmill.runner.runner import Runner


def start_runner(config: EngineConfig) -> tuple[Runner, Limits, AdapterStore | None]:
    device = choose_device(config.args.device)
    dtype = choose_dtype(config.args.dtype, config.model, device)
    cache_dtype = choose_cache_dtype(config.args.kv_cache_dtype, dtype)
    wanted = sizing.wanted_limits(config, device)
    sizing.check_weights_fit(config, device, dtype)
    deterministic = switch("BATCH_INVARIANT") if config.args.deterministic is None else config.args.deterministic
    kernels = choose_kernels(device, dtype, config.model, wanted.block_size, deterministic=deterministic)
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    logger.info("Running on %s, with %s.", place, kernels.description)
    try:
        with kernels.active():
            return _load(config, kernels, cache_dtype, wanted)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # a notebook keeps the traceback, which would keep the weights
        kernels.close()
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise CapacityError(
                f"{config.args.model!r} and its cache ran out of memory on {place}; "
                "free some, or lower gpu_memory_utilization, kv_cache_memory_bytes or max_model_len."
            ) from None
        raise


def _load(
    config: EngineConfig, kernels: Kernels, cache_dtype: torch.dtype, wanted: Limits
) -> tuple[Runner, Limits, AdapterStore | None]:
    began, shape = time.perf_counter(), config.model
    budget = sizing.MemoryBudget(config.args, kernels.device)
    rotary = None
    if shape.rotary is not None:
        rotary = Rotary(shape.rotary, wanted.max_model_len, wanted.max_num_batched_tokens, kernels.device)
    model, adapters = loading.load(config, kernels, rotary)
    if adapters is not None:
        wanted = replace(wanted, num_adapter_slots=config.args.max_loras if config.args.enable_lora else 1)
    traits = filter(None, [shape.family, str(kernels.dtype).removeprefix("torch."), describe_quantisation(shape)])
    logger.info("Loaded %s (%s) in %.1f s.", config.args.model, ", ".join(traits), time.perf_counter() - began)

    limits = sizing.fit_cache(config, wanted, model.attention_specs, kernels, cache_dtype, budget)
    return Runner(model, shape, kernels, limits, cache_dtype, record=not config.args.enforce_eager), limits, adapters
