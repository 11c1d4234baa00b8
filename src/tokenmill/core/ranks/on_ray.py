"""Places a replica's ranks on a Ray cluster. Ray only starts the processes; no step passes through it."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from tokenmill import __version__
from tokenmill.checks import one_line
from tokenmill.config import host
from tokenmill.config.engine import EngineConfig
from tokenmill.config.environment import setting
from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import Seat, num_ranks
from tokenmill.core.ranks import placement
from tokenmill.core.ranks.placement import Placement, Rank
from tokenmill.errors import DeviceError, ValidationError
from tokenmill.logs import logger

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    from tokenmill.core.ranks.ray_host import CALL_SECONDS, RankHost, Whereabouts
except ImportError as error:
    raise ValidationError(
        f"Ray cannot be imported ({error}); install tokenmill's extra `ray` on every machine, "
        "or leave the backend unset to start the ranks on this one.",
        parameter="distributed_executor_backend",
    ) from None

_PASSED_ON = ("TOKENMILL_", "VLLM_", "HF_", "NCCL_")  # variables that ranks get, where their machines do not set them
_OF_ONE_MACHINE = ("_HOST_IP", "_SOCKET_IFNAME", "_HOSTID")


def place_on_ray(config: EngineConfig) -> Placement | None:
    """None where no cluster is running."""
    if not _connect():
        logger.info("No Ray cluster is running, so the ranks start on this machine.")
        return None
    with ExitStack() as undo:
        try:
            ranks, first_host = _start(config.args, undo)
        except (ray.exceptions.RayError, OSError) as error:
            raise DeviceError(
                f"Ray could not start the ranks ({one_line(error)[-300:]}); check that every machine has tokenmill "
                "installed, and that they reach each other on every port."
            ) from error
        return Placement(ranks, first_host, undo.pop_all().close)


def _connect() -> bool:
    if ray.is_initialized():
        return True
    try:
        with _keeping_sigterm():
            ray.init(address="auto", logging_level=logging.WARNING)
    except ConnectionError as error:
        if address := os.environ.get("RAY_ADDRESS"):
            raise DeviceError(f"No Ray cluster answers at RAY_ADDRESS={address!r}; start it, or unset that.") from error
        return False
    return True


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray would exit at it, in the middle of the requests that a server is still finishing."""
    usual = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if usual is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, usual)


def _start(args: EngineArgs, undo: ExitStack) -> tuple[list[Rank], str]:
    get: Callable[[Any], Any] = partial(ray.get, timeout=args.distributed_timeout_seconds)
    group, bundles = _reserve(args, undo)
    actors: list[Any] = []
    for index, bundle in bundles.items():
        resources = {"num_gpus": 1, "num_cpus": 0} if "GPU" in bundle else {"num_cpus": bundle["CPU"]}
        strategy = PlacementGroupSchedulingStrategy(group, index)
        actors.append(ray.remote(RankHost).options(scheduling_strategy=strategy, **resources).remote())
        undo.callback(_if_reachable, ray.kill, actors[-1])
    places: list[Whereabouts] = get([actor.whereabouts.remote() for actor in actors])
    if other := next((place for place in places if place.version != __version__), None):
        raise DeviceError(f"{other.address} has tokenmill {other.version}, not {__version__}; install the same on all.")

    # Machine by machine, so that the shards of a stage, which talk the most, are together wherever they can be.
    hosts = sorted(zip(places, actors, bundles.values(), strict=True), key=lambda each: (each[0].node, each[0].cards))
    is_one_machine = len({place.node for place in places}) == 1
    defaults = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PASSED_ON) and not name.endswith(_OF_ONE_MACHINE)
    }
    ranks = []
    for place, actor, bundle in hosts:
        neighbours = [other for other, _, _ in hosts if other.node == place.node]
        index = next(at for at, other in enumerate(neighbours) if other is place)
        # NCCL takes the direct way between two cards only if each rank sees both.
        settings = {"CUDA_VISIBLE_DEVICES": ",".join(card for other in neighbours for card in other.cards)}
        settings |= {} if "GPU" in bundle else {"TOKENMILL_NUM_THREADS": str(max(int(bundle["CPU"]), 1))}
        settings |= placement.ON_LOOPBACK if is_one_machine else {}
        secret = secrets.token_bytes(32)
        connection = undo.enter_context(_call(place.address, get(actor.listen.remote()), secret))
        pid = get(actor.start.remote(placement.RANK_MODULE, secret, defaults, settings))
        seat = Seat(index, len(neighbours), card=index, is_pinned=False)
        ranks.append(Rank(connection, seat, f"process {pid} on {place.address}", partial(_how_it_ended, actor)))
    logger.info("Ray placed the ranks on %s.", ", ".join(place.address for place, _, _ in hosts))
    return ranks, placement.LOOPBACK if is_one_machine else hosts[0][0].address


def _reserve(args: EngineArgs, undo: ExitStack) -> tuple[Any, dict[int, dict[str, float]]]:
    """A placement group, and a bundle of it for each rank, by its index. The caller's own group comes first."""
    count, has_cards = num_ranks(args), "GPU" in ray.cluster_resources() or host.nvidia_card_visible()
    resource = "GPU" if args.device.startswith("cuda") or (args.device == "auto" and has_cards) else "CPU"
    if (group := ray.util.get_current_placement_group()) is not None:
        usable = [(at, {resource: each[resource]}) for at, each in enumerate(group.bundle_specs) if each.get(resource)]
        if len(usable) >= count:
            return group, dict(usable[-count:])  # the caller itself tends to be in the first
    bundle = {resource: 1.0 if resource == "GPU" else float(_cores_each(args))}
    group = ray.util.placement_group([bundle] * count, strategy="PACK")
    undo.callback(_if_reachable, ray.util.remove_placement_group, group)
    if not group.wait(min(2.0, args.distributed_timeout_seconds)):
        free = ray.available_resources().get(resource, 0)
        need = f"{count} ranks with {bundle[resource]:g} {resource} each, and the Ray cluster has {free:g} free"
        logger.warning("Waiting for room for %s.", need)
        if not _is_placed_within(group, args.distributed_timeout_seconds):
            raise DeviceError(f"No room was found for {need}; add machines, or lower the parallel sizes.")
    return group, dict.fromkeys(range(count), bundle)


def _is_placed_within(group: Any, seconds: float) -> bool:
    """In short waits, since Ray holds Ctrl-C back until one ends."""
    deadline = time.monotonic() + seconds
    while not group.wait(1):
        if time.monotonic() > deadline:
            return False
    return True


def _cores_each(args: EngineArgs) -> int:
    """The most with which the ranks of all replicas fit."""
    if setting("NUM_THREADS"):
        return host.usable_cores()
    cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    needed = args.data_parallel_size * num_ranks(args)
    fitting = (each for each in range(1, max(cores) + 1) if sum(count // each for count in cores) >= needed)
    return max(fitting, default=1)


def _call(address: str, port: int, secret: bytes) -> socket.socket:
    connection = socket.create_connection((address, port), CALL_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(secret)
    connection.settimeout(None)
    return connection


def _how_it_ended(actor: Any) -> str:
    told = _if_reachable(lambda: ray.get(actor.how_it_ended.remote(), timeout=2))
    return told or "was lost with its Ray actor or its machine; see Ray's logs."


def _if_reachable(call: Callable[..., Any], *arguments: Any) -> Any:
    """None if the actor or the cluster is gone. After `ray.shutdown()`, a call would start a new cluster."""
    with suppress(Exception):
        return call(*arguments) if ray.is_initialized() else None
