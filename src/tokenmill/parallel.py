"""The collectives between the ranks of one replica: NCCL between cards of their own, and Gloo otherwise."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Group:
    """Some ranks, and this one's place among them. All must make the same calls, on tensors of the same shape.

    NCCL's calls are queued on the current stream, where a graph can capture them. Gloo's pass through the host.
    """

    members: Sequence[int] = (0,)
    index: int = 0
    handle: Any = None
    is_nccl: bool = False
    # A ring adds in an order that depends on where a number lies in its tensor, and so on the rest of the batch.
    sums_in_order: bool = False

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.size - 1

    @property
    def can_be_recorded(self) -> bool:
        return self.size == 1 or self.is_nccl

    def sum(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        if self.is_nccl and not (self.sums_in_order and self.size > 2):
            dist.all_reduce(x, group=self.handle)
            return x
        return reduce(torch.add, self.gather(x).float().unbind()).to(x.dtype)

    def gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""
        if self.is_nccl:
            gathered = x.new_empty(self.size, *x.shape)
            dist.all_gather_into_tensor(gathered, x, group=self.handle)
            return gathered
        gathered = torch.empty(self.size, *x.shape, dtype=x.dtype, device="cpu")
        dist.all_gather(list(gathered), x.cpu(), group=self.handle)
        return gathered.to(x.device)

    def join_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every rank's [rows, width], side by side."""
        parts = self.gather(x if x.shape[1] == max(widths) else F.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def copy_first(self, x: Tensor) -> None:
        """Overwrites `x` with the first rank's."""
        if self.size > 1:
            sent = x if self.is_nccl else x.cpu()
            dist.broadcast(sent, self.members[0], group=self.handle)
            if sent is not x:
                x.copy_(sent)

    def send_on(self, x: Tensor) -> None:
        """To the next rank. Later work on the stream waits until it has left."""
        dist.send(x if self.is_nccl else x.cpu(), self.members[self.index + 1], group=self.handle)

    def receive(self, out: Tensor) -> None:
        """From the previous rank."""
        received = out if self.is_nccl or out.is_cpu else torch.empty_like(out, device="cpu")
        dist.recv(received, self.members[self.index - 1], group=self.handle)
        if received is not out:
            out.copy_(received)

    def least(self, number: int) -> int:
        """Over Gloo."""
        return number if self.size == 1 else int(self.gather(torch.tensor([number], device="cpu")).min())


@dataclass(frozen=True)
class Peers:
    """A rank's groups. By default it is alone."""

    shards: Group = Group()  # of its stage
    stages: Group = Group()  # with its shard
    everyone: Group = Group()  # over Gloo, for agreeing at start

    @property
    def description(self) -> str:
        library = "NCCL" if self.shards.is_nccl or self.stages.is_nccl else "Gloo"
        return f"The ranks are {self.stages.size} x {self.shards.size} (stages x shards), and talk over {library}"


ALONE = Peers()


def join(
    meeting: tuple[str, int],
    listener: socket.socket | None,
    rank: int,
    num_shards: int,
    num_stages: int,
    device: torch.device,
    *,
    sums_in_order: bool,
    timeout: timedelta,
) -> Peers:
    """Rank 0 holds the meeting on `listener`: left to itself, torch would listen on every interface."""
    ranks = range(num_shards * num_stages)
    descriptor = None if listener is None else listener.detach()
    use_libuv = torch.__version__ >= "2.11"  # in older ones, such as 2.6, that server may refuse a ready socket
    store = dist.TCPStore(*meeting, len(ranks), rank == 0, timeout, master_listen_fd=descriptor, use_libuv=use_libuv)  # type: ignore[attr-defined]
    store.set(f"card {rank}", _card_identity(device))
    cards = {store.get(f"card {each}") for each in ranks}
    is_nccl = b"" not in cards and len(cards) == len(ranks)  # it refuses two ranks on one card
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(ranks), timeout=timeout)

    def own_group(groups: list[range]) -> Group:
        if len(groups[0]) == 1:
            return Group()
        handles = {each: dist.new_group(list(each), timeout, "nccl" if is_nccl else "gloo") for each in groups}
        own = next(each for each in groups if rank in each)
        return Group(own, own.index(rank), handles[own], is_nccl, sums_in_order)

    peers = Peers(
        shards=own_group([ranks[first : first + num_shards] for first in ranks[::num_shards]]),
        stages=own_group([ranks[shard::num_shards] for shard in range(num_shards)]),
        everyone=Group(ranks, rank),
    )
    _connect(peers, device)
    return peers


def _card_identity(device: torch.device) -> str:
    if device.type != "cuda" or not dist.is_nccl_available():
        return ""
    return f"{os.environ.get('NCCL_HOSTID', '')} {torch.cuda.get_device_properties(device).uuid}"


def _connect(peers: Peers, device: torch.device) -> None:
    """NCCL allocates at a first call, which must come before the cache is sized, and cannot be captured."""
    for size in (1, 1 << 20):  # it has other connections for large messages
        x = torch.zeros(size, device=device)
        if peers.shards.size > 1:
            peers.shards.copy_first(peers.shards.gather(peers.shards.sum(x)))
        if not peers.stages.is_first:
            peers.stages.receive(x)
        if not peers.stages.is_last:
            peers.stages.send_on(x)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
