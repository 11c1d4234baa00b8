"""The memory, threads and open files of a server's processes, from Linux's /proc, and the rule for "flat"."""

import os
import re
import statistics
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tokenmill.config.host import nvidia_card_visible
from tools.soak.findings import Findings

# How much each may rise from the middle third of a run to its last. The first third is for warming up.
# Pools of threads grow to their bounds by chance, in whichever burst first fills them.
ALLOWANCES = {"memory": 16, "threads": 8, "files": 1, "card": 32}
UNITS = {"memory": "MiB", "threads": "threads", "files": "files", "card": "MiB of the card"}


class Vitals(NamedTuple):
    memory: float  # resident MiB
    threads: int
    files: int
    card: int  # MiB


def processes_of(session: int) -> list[int]:
    """The live ones, with any that have lost their parent. The session's leader is first."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session, *_ = path.read_text().rpartition(")")[2].split()
            if int(its_session) == session and state != "Z":
                found.append(int(path.parent.name))
    return sorted(found, key=lambda pid: (pid != session, pid))


def card_memory() -> dict[int, int]:
    """MiB by process. Some containers hide their processes from the driver."""
    if not nvidia_card_visible():
        return {}
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = re.findall(r"(\d+), (\d+)", subprocess.check_output(query, text=True))
    return {int(pid): int(used) for pid, used in rows}


def measure(pid: int, card: int) -> Vitals:
    folder = Path(f"/proc/{pid}")
    memory = int((folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    return Vitals(memory, *(len(list((folder / name).iterdir())) for name in ("task", "fd")), card)


class Chart:
    """Memory is read under load, so that what only an idle moment frees still counts. The others are read at rest."""

    def __init__(self, session: int) -> None:
        pids = processes_of(session)
        names = ["front", "engine", *(f"process {pid}" for pid in pids[2:])]  # ranks, and other replicas
        self._pids = dict(zip(names, pids, strict=True))
        self._readings: list[tuple[int, bool, dict[str, Vitals]]] = []

    def read(self, third: int, *, at_rest: bool) -> dict[str, Vitals]:
        on_card = card_memory() if at_rest else {}
        with suppress(OSError):  # a death is for the other checks to report
            vitals = {name: measure(pid, on_card.get(pid, 0)) for name, pid in self._pids.items()}
            self._readings.append((third, at_rest, vitals))
        return self._readings[-1][2]

    def judge(self, findings: Findings) -> None:
        for name in self._pids:
            figures = []
            for quantity, allowance in ALLOWANCES.items():
                medians = [self._median(name, quantity, third) for third in range(3)]
                if not any(medians):  # it is not on a card
                    continue
                check = "memory" if quantity == "card" else quantity
                findings.made.add(check)
                figures.append(" > ".join(f"{median:.0f}" for median in medians) + f" {UNITS[quantity]}")
                if medians[2] - medians[1] > allowance:
                    findings.fail(check, f"The {name} went {figures[-1]}, and may rise by {allowance} at the last.")
            findings.notes.append(f"The {name}, by thirds: {', '.join(figures)}")

    def _median(self, name: str, quantity: str, third: int) -> float:
        wanted = (third, quantity != "memory")
        return statistics.median(getattr(each[2][name], quantity) for each in self._readings if each[:2] == wanted)
