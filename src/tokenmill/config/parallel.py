"""How an engine is spread out: *replicas* of the model, each a pipeline of *stages*, each cut into *shards*.

A *rank* is the process that holds one shard of one stage. Ranks are numbered stage by stage within their replica.
"""

import math
import os
from dataclasses import dataclass

from tokenmill.config.model import ModelConfig
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ValidationError
from tokenmill.logs import logger


@dataclass(frozen=True)
class Seat:
    """A computing process's place among those that one engine starts on one machine."""

    index: int = 0
    count: int = 1
    card: int | None = None  # if it runs on a GPU; None is the current one
    num_on_card: int = 1
    is_pinned: bool = True  # on a CPU, to its own share of the cores


def num_ranks(args: EngineArgs) -> int:
    """Of one replica."""
    return args.tensor_parallel_size * args.pipeline_parallel_size


def uses_ray(args: EngineArgs) -> bool:
    return (
        args.distributed_executor_backend == "ray"
        or (args.worker_use_ray and num_ranks(args) > 1)
        or (args.data_parallel_backend == "ray" and args.data_parallel_size > 1)
    )


def has_ranks(args: EngineArgs) -> bool:
    """Whether the model runs in other processes than its scheduler."""
    return num_ranks(args) > 1 or uses_ray(args)


def seat_of(args: EngineArgs, replica: int, rank: int = 0) -> Seat:
    """Where all run on this machine."""
    index, count = replica * num_ranks(args) + rank, args.data_parallel_size * num_ranks(args)
    if args.device_ids:
        card = args.device_ids[index]
        return Seat(index, count, card, args.device_ids.count(card))
    first = args.device.partition(":")[2]
    return Seat(index, count, int(first or 0) + index if first or count > 1 else None)


def launchers_rank(args: EngineArgs) -> int | None:
    """This process's number on its machine, where a launcher such as torchrun is to decide the engine's card."""
    if args.distributed_executor_backend != "external_launcher" or args.device_ids or ":" in args.device:
        return None
    rank = os.environ.get("LOCAL_RANK", "").strip()
    if rank and not rank.isdecimal():
        raise ValidationError(f"LOCAL_RANK must be a number from 0, not {rank!r}; correct it, or unset it.")
    return int(rank) if rank else None


def stage_layers(num_layers: int, num_stages: int, stage: int) -> range:
    """Layers that are left over go to the stages before the last, which also has the head and the sampler."""
    size, extra = divmod(num_layers, num_stages)
    sizes = [size + (num_stages - 1 - extra <= each < num_stages - 1) for each in range(num_stages)]
    return range(sum(sizes[:stage]), sum(sizes[: stage + 1]))


def tensor_parallel_sizes(model: ModelConfig) -> list[int]:
    """Each shard has whole query heads, and either whole key heads or a copy of one. Recurrent heads are not copied."""
    whole = math.gcd(model.num_heads, model.recurrent.num_key_heads if model.recurrent else 0)
    kv_heads = [model.num_kv_heads, *(model.full_heads or ())[:1]]
    sizes = [size for size in range(1, whole + 1) if whole % size == 0]
    return [size for size in sizes if not any(count % size and size % count for count in kv_heads)]


def _parted_layer(model: ModelConfig, num_stages: int) -> int | None:
    """The first that would be in another stage than the layer whose cache it reads."""
    stages = [stage_layers(model.num_layers, num_stages, stage) for stage in range(num_stages) if model.cache_owners]
    return next((layer for layers in stages for layer in layers if model.cache_owners[layer] not in layers), None)


def check_parallel(args: EngineArgs, model: ModelConfig, *, has_draft_model: bool) -> None:
    _check_launcher(args)
    if args.tensor_parallel_size not in (sizes := tensor_parallel_sizes(model)):
        others = f" ({model.full_heads[0]} in the layers with no window)" if model.full_heads else ""
        others += f" and {model.recurrent.num_key_heads} recurrent key heads" if model.recurrent else ""
        raise ValidationError(
            f"tensor_parallel_size={args.tensor_parallel_size} does not divide the model's {model.num_heads} attention "
            f"heads and {model.num_kv_heads} key-value heads{others}; choose from {', '.join(map(str, sizes))}, "
            "or use pipeline_parallel_size.",
            parameter="tensor_parallel_size",
        )
    if args.pipeline_parallel_size > model.num_layers:
        raise ValidationError(
            f"pipeline_parallel_size={args.pipeline_parallel_size} is more than the model's {model.num_layers} layers; "
            f"choose from 1 to {model.num_layers}.",
            parameter="pipeline_parallel_size",
        )
    if (layer := _parted_layer(model, args.pipeline_parallel_size)) is not None:
        raise ValidationError(
            f"pipeline_parallel_size={args.pipeline_parallel_size} would part layer {layer} from layer "
            f"{model.cache_owners[layer]}, whose cache it reads; lower it, or use tensor_parallel_size.",
            parameter="pipeline_parallel_size",
        )
    if args.pipeline_parallel_size > 1 and has_draft_model:
        raise ValidationError(
            "A draft model cannot run in a pipeline; use tensor_parallel_size, or the method 'ngram'.",
            parameter="speculative_config",
        )
    if args.distributed_executor_backend == "uni" and num_ranks(args) > 1:
        raise ValidationError(
            f"distributed_executor_backend='uni' is one process, and {num_ranks(args)} ranks are asked for; remove it.",
            parameter="distributed_executor_backend",
        )
    _check_placement(args)


def _check_launcher(args: EngineArgs) -> None:
    if args.distributed_executor_backend != "external_launcher":
        return
    for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
        if (size := getattr(args, name)) > 1:
            raise ValidationError(
                f"{name}={size} is not supported with distributed_executor_backend='external_launcher', where each "
                "of the launcher's processes has a whole engine of its own; set it to 1.",
                parameter=name,
            )


def _check_placement(args: EngineArgs) -> None:
    needed = args.data_parallel_size * num_ranks(args)
    if uses_ray(args) and (args.device_ids or ":" in args.device):
        name = "device_ids" if args.device_ids else "device"
        raise ValidationError(f"Ray chooses the cards, so {name} cannot; remove it.", parameter=name)
    if args.device_ids and (args.device not in ("auto", "cuda") or len(args.device_ids) != needed):
        raise ValidationError(
            f"device_ids must name a card for each of the {needed} ranks, and device must be unset; "
            f"they are {args.device_ids} and {args.device!r}.",
            parameter="device_ids",
        )
    if args.data_parallel_size_local in (None, args.data_parallel_size):
        return
    if not uses_ray(args):
        raise ValidationError(
            "data_parallel_size_local must equal data_parallel_size, since only Ray starts replicas on other machines; "
            "remove it, or pass distributed_executor_backend='ray'.",
            parameter="data_parallel_size_local",
        )
    logger.info("data_parallel_size_local is ignored: Ray places the replicas.")
