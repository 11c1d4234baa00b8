"""What `cpu_offload_gb` means for the memory of the card and of the host. weights/offload.py moves the matrices."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tokenmill.config import host
from tokenmill.config.engine import EngineConfig
from tokenmill.config.parallel import num_ranks, uses_ray
from tokenmill.core.footprint import largest_layer_bytes, weight_parts
from tokenmill.errors import CapacityError
from tokenmill.kernels.interface import Kernels
from tokenmill.logs import amount, logger
from tokenmill.weights.offload import Offload


def wanted_bytes(config: EngineConfig, device: torch.device) -> int:
    return int(config.args.cpu_offload_gb * 2**30) if device.type == "cuda" else 0


def offloaded_bytes(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> int:
    """An estimate, for one rank. The head stays on the card."""
    parts = weight_parts(config.model, dtype)
    return min(wanted_bytes(config, device), (sum(parts) - parts.head) // num_ranks(config.args))


def fetched_bytes(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> int:
    """Room on the card for the matrix that a layer copies there: once in the graphs' memory, and once outside it."""
    parts = weight_parts(config.model, dtype)
    if wanted_bytes(config, device) <= (parts.tables + parts.stacks) // num_ranks(config.args):
        return 0
    return 2 * largest_layer_bytes(config.model, dtype) // config.args.tensor_parallel_size


def check_host_has_room(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Locked pages cannot be swapped out, so too many would end this process or another."""
    args = config.args
    if args.cpu_offload_gb and device.type != "cuda":
        logger.info("cpu_offload_gb changes nothing on a CPU, where all weights are in the host's memory.")
    needed = offloaded_bytes(config, device, dtype) * (1 if uses_ray(args) else num_ranks(args))
    if needed and needed > (free := host.available_memory_bytes()):
        raise CapacityError(
            f"cpu_offload_gb={args.cpu_offload_gb:g} takes {amount(needed)} of the host's memory, which has "
            f"{amount(free)} free; lower it, or free some."
        )


@contextmanager
def offloading(config: EngineConfig, kernels: Kernels, *, is_first_stage: bool) -> Iterator[Offload]:
    """For the loading of one model."""
    parts, args, wanted = weight_parts(config.model, kernels.dtype), config.args, wanted_bytes(config, kernels.device)
    tables = parts.tables // args.tensor_parallel_size if is_first_stage else 0
    offload = Offload(wanted, tables, parts.stacks // num_ranks(args))
    yield offload
    if wanted:
        logger.info("%s of the weights stay in the host's memory.", amount(offload.moved_bytes))
