"""Gives a process its device and, where an engine has several on one machine, its share of the cores."""

import os
import sys
from dataclasses import replace

import torch

from tokenmill.config import host
from tokenmill.config.environment import setting
from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import Seat, launchers_rank
from tokenmill.kernels.choice import choose_device


def take_seat(args: EngineArgs, seat: Seat) -> torch.device:
    """One of several is always a process of our own, so its settings are ours to change."""
    if (rank := launchers_rank(args)) is not None:  # a launcher may show each process only its own card
        seat = replace(seat, card=rank % max(torch.cuda.device_count(), 1))
    device = choose_device("cuda" if args.device_ids else args.device, seat)
    if seat.count == 1:
        return device
    threads = host.usable_cores() if setting("NUM_THREADS") else max(host.usable_cores() // seat.count, 1)
    os.environ["TOKENMILL_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif (
        seat.is_pinned
        and sys.platform == "linux"
        and len(cpus := host.cpus_of_share(seat.index, seat.count)) >= threads
    ):
        os.sched_setaffinity(0, cpus)  # before the weights are read, so that they come to lie beside these cores
    return device


def num_sharing(seat: Seat, device: torch.device) -> int:
    """How many of the engine's processes draw on this one's memory."""
    return seat.num_on_card if device.type == "cuda" else seat.count
