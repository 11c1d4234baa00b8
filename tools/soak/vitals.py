"""The memory, threads and open files of a server's processes, from Linux's /proc, and the rule for "flat"."""

import os
import statistics
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tools.soak.findings import Findings

# How much each may rise from the middle third of a run to its last. The first third is for warming up.
# Pools of threads grow to their bounds by chance, in whichever burst first fills them.
ALLOWANCES = {"memory": 16, "threads": 8, "files": 1}
UNITS = {"memory": "MiB", "threads": "threads", "files": "files"}


class Vitals(NamedTuple):
    memory: float  # resident MiB
    threads: int
    files: int


def processes_of(session: int) -> list[int]:
    """The live ones, with any that have lost their parent. The session's leader is first."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session, *_ = path.read_text().rpartition(")")[2].split()
            if int(its_session) == session and state != "Z":
                found.append(int(path.parent.name))
    return sorted(found, key=lambda pid: (pid != session, pid))


def measure(pid: int) -> Vitals:
    folder = Path(f"/proc/{pid}")
    memory = int((folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    return Vitals(memory, *(len(list((folder / name).iterdir())) for name in ("task", "fd")))


class Chart:
    """Memory is read under load, so that what only an idle moment frees still counts. The others are read at rest."""

    def __init__(self, session: int) -> None:
        pids = processes_of(session)
        names = ["front", "engine", *(f"process {pid}" for pid in pids[2:])]  # ranks, and other replicas
        self._pids = dict(zip(names, pids, strict=True))
        self._readings: list[tuple[int, bool, dict[str, Vitals]]] = []

    def read(self, third: int, *, at_rest: bool) -> dict[str, Vitals]:
        with suppress(OSError):  # a death is for the other checks to report
            self._readings.append((third, at_rest, {name: measure(pid) for name, pid in self._pids.items()}))
        return self._readings[-1][2]

    def judge(self, findings: Findings) -> None:
        for name in self._pids:
            figures = []
            for quantity, allowance in ALLOWANCES.items():
                medians = [self._median(name, quantity, third) for third in range(3)]
                figures.append(" > ".join(f"{median:.0f}" for median in medians) + f" {UNITS[quantity]}")
                if medians[2] - medians[1] > allowance:
                    findings.fail(quantity, f"The {name} went {figures[-1]}, and may rise by {allowance} at the last.")
            findings.notes.append(f"The {name}, by thirds: {', '.join(figures)}")
        findings.made |= ALLOWANCES.keys()

    def _median(self, name: str, quantity: str, third: int) -> float:
        wanted = (third, quantity != "memory")
        return statistics.median(getattr(each[2][name], quantity) for each in self._readings if each[:2] == wanted)
