"""Which device the engine would run on, and what keeps torch from a card that is there."""

import os
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Literal, NamedTuple

from tokenmill.config import host
from tokenmill.config.options import EngineArgs
from tokenmill.doctor.driver import Driver
from tokenmill.doctor.findings import PIP, Finding, problem
from tokenmill.doctor.probe import Failure, Probe
from tokenmill.errors import TokenmillError
from tokenmill.logs import amount

_TOPIC = "Device"
_OR_CPU = "or pass --device cpu"
_MEND_DRIVER = f"reboot if the driver was updated, else install it again, {_OR_CPU}"


class TorchsView(NamedTuple):
    cuda: str | None  # that it is built for
    cards: list[str]  # that it can use
    complaint: str  # its warnings while it looked for them


def check(
    probe: Probe | None, driver: Driver, args: EngineArgs
) -> Generator[Finding, None, Literal["cpu", "cuda"] | None]:
    """Returns the kind of device, or None where it is not usable. With no `probe`, torch is not."""
    if driver.cards:
        newest = f", for CUDA up to {driver.cuda}" if driver.cuda else ""
        yield Finding("Driver", f"{driver.version}{newest}, with {_counted(driver.cards)}")
    if args.device == "cpu":
        yield (cpu := _cpu("The CPU, as --device asks"))
        return "cpu" if probe is not None and cpu.level == "ok" else None
    try:
        view: TorchsView | None = None if probe is None else probe.call("torchs_view:look")
    except Failure as failure:
        yield problem(_TOPIC, f"torch's search for cards {failure} Check nvidia-smi; {_MEND_DRIVER}.")
        return None
    if view is not None and view.cards:
        yield Finding(_TOPIC, _counted(view.cards) + (f", through CUDA {view.cuda}" if view.cuda else ""))
        return "cuda"
    wants_card = args.device != "auto" or bool(args.device_ids)
    if faults := [problem(_TOPIC, text) for text in _obstacles(view, driver, wants_card=wants_card)]:
        yield from faults
    elif view is not None:
        yield (cpu := _cpu("The CPU, since no NVIDIA card is visible"))
        return "cpu" if cpu.level == "ok" else None
    return None


def _obstacles(view: TorchsView | None, driver: Driver, *, wants_card: bool) -> Iterator[str]:
    """Between a card and torch, which has found none."""
    if driver.fault:
        yield f"nvidia-smi fails ({driver.fault}); {_MEND_DRIVER}."
        return
    if not driver.cards and not host.nvidia_card_visible():
        if wants_card:
            yield f"The flags ask for a card, and none is visible; give a container `--gpus all`, {_OR_CPU}."
        return
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    is_hidden = chosen is not None and bool(driver.cards) and not _begins_with_a_card(chosen, len(driver.cards))
    if is_hidden:
        numbers = ", ".join(map(str, range(len(driver.cards))))
        yield f"CUDA_VISIBLE_DEVICES={chosen!r} hides every card; unset it, choose from {numbers}, {_OR_CPU}."
    if view is None:
        return
    build = f"a build of torch for CUDA {driver.cuda} or older" if driver.cuda else "a build of torch for CUDA"
    install = f"run `{PIP} uninstall torch` and install {build}"
    if view.cuda is None:
        yield f"There is an NVIDIA card, but this torch is built without CUDA; {install}, {_OR_CPU}."
    elif driver.cuda and _major(view.cuda) > _major(driver.cuda):  # within a major version, any driver will do
        yield f"The driver {driver.version} is too old for torch's CUDA {view.cuda}; update it, or {install}."
    elif not is_hidden:
        cause = f" ({view.complaint})" if view.complaint else ""
        yield f"torch cannot use the card{cause}; check CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH, {_MEND_DRIVER}."


def _begins_with_a_card(chosen: str, num_cards: int) -> bool:
    """CUDA stops at the first entry that names none."""
    first = chosen.split(",")[0].strip()
    return int(first) < num_cards if first.isdecimal() else first.startswith(("GPU-", "MIG-"))


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _counted(cards: list[str] | tuple[str, ...]) -> str:
    return " and ".join(f"{count} x {name}" for name, count in Counter(cards).items())


def _cpu(why: str) -> Finding:
    try:
        cores = host.usable_cores()
    except TokenmillError as error:
        return problem(_TOPIC, str(error))
    return Finding(_TOPIC, f"{why}: {cores} core{'s' * (cores > 1)}, and {amount(host.available_memory_bytes())} free")
