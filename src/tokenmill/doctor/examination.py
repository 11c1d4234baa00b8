"""The order of the checks. Each is made only where those that it relies on have passed."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs
from tokenmill.doctor import device, interpreter, packages, toolchain
from tokenmill.doctor.driver import ask_driver
from tokenmill.doctor.findings import Finding, problem
from tokenmill.doctor.probe import Failure, Probe, Refusal

_PATIENCE = 5  # with a check that asks the Hub, or compiles a kernel


class Launch(NamedTuple):
    engine: EngineArgs
    server: ServerArgs
    has_model: bool


def examine(launch: Launch) -> Iterator[Finding]:
    args = launch.engine
    yield from interpreter.check()
    with closing(Probe()) as probe:
        has_torch = yield from _passes(packages.check_torch(probe))
        yield from packages.check_others(probe)
        yield from packages.check_extras(probe, args, launch.server)
        kind = yield from device.check(probe if has_torch else None, ask_driver(), args)
        can_compile = kind != "cuda" or (yield from _passes(toolchain.check(probe)))
        if kind == "cuda":
            yield from toolchain.check_cache()
        is_supported = launch.has_model and (yield from _passes(_in_child(probe, "Model", "model:check", args)))
        if is_supported:
            yield from _in_child(probe, "Weights", "model:check_weights", args)
        if kind is not None and can_compile:
            yield from _in_child(probe, "Kernels", "kernels:check", args, is_supported)
        if kind is not None and is_supported:
            yield from _in_child(probe, "Memory", "capacity:check", args)
        elif is_supported:
            yield Finding("Memory", "Whether the model fits is known once torch can use the device.", "note")


def _in_child(probe: Probe, topic: str, function: str, *arguments: object) -> Iterator[Finding]:
    try:
        yield from probe.call(function, *arguments, patience=_PATIENCE)
    except Refusal as refusal:
        yield problem(topic, str(refusal))
    except Failure as failure:
        yield problem(topic, f"The check {failure} Mend any problem above, or else report this as a bug.")


def _passes(findings: Iterator[Finding]) -> Generator[Finding, None, bool]:
    levels = set()
    for finding in findings:
        levels.add(finding.level)
        yield finding
    return "problem" not in levels
