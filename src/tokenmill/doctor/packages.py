"""Whether the packages that Tokenmill needs can be imported, and are of versions that it takes."""

import importlib
import importlib.metadata
import importlib.util
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import uses_ray
from tokenmill.config.server_options import ServerArgs
from tokenmill.doctor.findings import PIP, Finding, problem
from tokenmill.doctor.probe import Failure, Probe

_TOPIC = "Packages"
_MODULES = {"pyyaml": "yaml"}  # where a package's name does not give its module's


def check_torch(probe: Probe) -> Iterator[Finding]:
    yield check_package(probe, "torch", _requirements().get("torch", "torch"))


def check_others(probe: Probe) -> Iterator[Finding]:
    if not (others := [requirement for name, requirement in _requirements().items() if name != "torch"]):
        text = f"Tokenmill is not installed, so only torch is checked; run `{PIP} install .` in its folder."
        yield Finding(_TOPIC, text, "warning")
        return
    faults = [found for each in others if (found := check_package(probe, _TOPIC, each)).level == "problem"]
    yield from faults or [Finding(_TOPIC, f"The other {len(others)} that Tokenmill needs can be imported")]


def check_extras(probe: Probe, engine: EngineArgs, server: ServerArgs) -> Iterator[Finding]:
    """Those that flags ask for. The model's check names those that the model needs."""
    for extra, module, is_needed in (
        ("ray", "ray", uses_ray(engine)),
        ("otel", "tokenmill.server.reporting.otlp", server.otlp_traces_endpoint),
    ):
        try:
            if is_needed:
                probe.call("packages:load", module)
        except Failure as failure:
            remedy = f"Run `{PIP} install 'tokenmill[{extra}]'`."
            yield problem(_TOPIC, f"The flags need the extra {extra}, and importing it {failure} {remedy}")


def check_package(probe: Probe, topic: str, requirement: str) -> Finding:
    name, quoted = _name_in(requirement), shlex.quote(requirement)
    module = _MODULES.get(name, name.replace("-", "_"))
    try:
        if not probe.call("packages:is_there", module):
            return problem(topic, f"{name} is not installed; run `{PIP} install {quoted}`.")
        version, place = probe.call("packages:describe", name, module)
    except Failure as failure:
        return problem(topic, f"Importing {name} {failure} Run `{PIP} install --force-reinstall {quoted}`.")
    with suppress(Failure):  # a version that cannot be read is given the benefit of the doubt
        if not probe.call("packages:satisfies", version, requirement):
            return problem(topic, f"{name} is {version}, which Tokenmill does not take; run `{PIP} install {quoted}`.")
    return Finding(topic, f"{version} in {place}" if topic.lower() == name else f"{name} {version} in {place}")


def _requirements() -> dict[str, str]:
    try:
        listed = importlib.metadata.requires("tokenmill") or []
    except importlib.metadata.PackageNotFoundError:
        return {}
    return {_name_in(each): each for each in listed if ";" not in each}  # the extras' have a condition


def _name_in(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower()


# The probe's child runs those below.


def is_there(module: str) -> bool:
    """A folder that an uninstall left behind is no package."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None


def load(module: str) -> None:
    importlib.import_module(module)


def describe(name: str, module: str) -> tuple[str, Path]:
    """Its version and its place."""
    loaded = importlib.import_module(module)
    path = Path(str(loaded.__file__))
    version = str(vars(loaded).get("__version__") or importlib.metadata.version(name))
    return version, path.parent if path.stem == "__init__" else path


def satisfies(version: str, requirement: str) -> bool:
    from packaging.requirements import Requirement  # comes with huggingface_hub

    return Requirement(requirement).specifier.contains(version, prereleases=True)
