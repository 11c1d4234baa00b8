"""What this process may use of the machine: cores, memory, files and NVIDIA cards, within a container's limits."""

import ctypes
import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tokenmill.config.environment import setting
from tokenmill.errors import ValidationError

_ROOT = Path("/")  # tests put a made-up machine here


def usable_cores() -> int:
    """How many threads should compute: one for each physical core, within the affinity mask and the CPU quota."""
    if (chosen := setting("NUM_THREADS")) is not None:
        if not chosen.strip().isdecimal() or int(chosen) < 1:
            raise ValidationError(f"TOKENMILL_NUM_THREADS must be a positive integer, not {chosen!r}.")
        return int(chosen)
    cpus = _cpus()
    quota = min((max(1, int(cores)) for cores in _cpu_quotas()), default=len(cpus))
    # OMP_NUM_THREADS is often set for a whole image, so it does not lift the container's limits.
    if omp := re.match(r"\s*([1-9][0-9]*)", os.environ.get("OMP_NUM_THREADS", "")):
        return min(int(omp[1]), len(cpus), quota)
    return min(len(_cores(cpus)), quota)


def cpus_of_share(index: int, count: int) -> set[int]:
    """One of `count` runs of whole cores, which keep to one socket where they can. With too few cores, all of them."""
    cores = _cores(_cpus())
    if len(cores) >= count:
        cores = cores[len(cores) * index // count : len(cores) * (index + 1) // count]
    return set().union(*cores)


def available_memory_bytes() -> int:
    """What can be allocated without swapping or being killed. Cached files count as free, as the kernel drops them."""
    kibibytes = _counters(_ROOT / "proc/meminfo").get("MemAvailable")
    # Without /proc, as on macOS, half of the installed memory is taken to be free.
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if kibibytes is None else kibibytes * 1024
    return max(0, min([host, *_memory_headrooms()]))


def trim_heap() -> None:
    """Gives the system the freed memory that glibc keeps. Other C libraries have no such call."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def allow_many_connections() -> None:
    """Each is a file, and 1,024 files are a common limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65535 if hard < 0 else min(hard, 65535)), hard))


def nvidia_card_visible() -> bool:
    """Whether this process was given an NVIDIA card, whatever torch makes of it."""
    first_device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not re.fullmatch(r"[0-9]+|(GPU|MIG)-.+", first_device):  # CUDA stops at the first entry that names no card
        return False
    # "void" is no such sign: NVIDIA's container toolkit also sets it after it has handed a card over.
    if os.environ.get("NVIDIA_VISIBLE_DEVICES") == "none":
        return False
    if any(_ROOT.glob("dev/nvidia[0-9]*")):
        return True
    # A container sees the host's driver in /proc even when it was given no card, so only device nodes count.
    # WSL has one node for cards of every make, and adds NVIDIA's library for an NVIDIA card.
    return (_ROOT / "dev/dxg").exists() and any(_ROOT.glob("usr/lib/wsl/lib/libcuda.so*"))


def cpu_cache_bytes_setting() -> int | None:
    """The size of the KV cache on a CPU, if the environment gives one (in GiB; 0 leaves the choice to the engine)."""
    text = setting("CPU_KVCACHE_SPACE") or "0"
    try:
        gibibytes = float(text)
    except ValueError:
        gibibytes = math.nan
    if not 0 <= gibibytes < 2**30:
        raise ValidationError(f"TOKENMILL_CPU_KVCACHE_SPACE (or VLLM_) must be a number of GiB, not {text!r}.")
    return int(gibibytes * 2**30) or None


def _cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _cores(cpus: list[int]) -> list[set[int]]:
    """The hardware threads of each physical core, socket by socket."""
    cores: dict[tuple[str, str], set[int]] = {}
    for cpu in cpus:
        topology = _ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology"
        core = _read(topology / "physical_package_id"), _read(topology / "thread_siblings_list") or str(cpu)
        cores.setdefault(core, set()).add(cpu)
    return [cores[core] for core in sorted(cores, key=lambda core: core[0])]


def _cpu_quotas() -> Iterator[float]:
    for group in _control_groups("cpu"):
        words = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if len(words) == 2 and all(word.isdecimal() for word in words):  # no quota reads "max" in v2 and -1 in v1
            yield int(words[0]) / int(words[1])


def _memory_headrooms() -> Iterator[int]:
    for group in _control_groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
            stat = _counters(group / "memory.stat")
            cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            yield int(limit) - max(0, used - cached)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of its ancestors, whose limits bind it too."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 names no controllers
            mount = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            # In a container the mount is often the group itself, and the deeper folders do not exist.
            relative = Path(group.lstrip("/"))
            yield from (mount / path for path in (relative, *relative.parents))


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", _read(path), re.MULTILINE)}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
