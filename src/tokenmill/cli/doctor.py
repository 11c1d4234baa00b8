"""Check the installation, the device and a model, without loading it."""

import argparse
from collections.abc import Iterator

from tokenmill.cli import serve
from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs
from tokenmill.doctor.examination import Launch, examine
from tokenmill.doctor.findings import Finding, notices, problem
from tokenmill.errors import TokenmillError, ValidationError

_NO_MODEL = "no model"  # EngineArgs needs a name, which is then never looked up


def add_flags(parser: argparse.ArgumentParser) -> None:
    serve.add_flags(parser)
    parser.usage = "%(prog)s [MODEL] [FLAG ...]"


def run(flags: argparse.Namespace) -> None:
    num_problems = 0
    for finding in _findings(flags):
        print(finding, flush=True)
        num_problems += finding.level == "problem"
    if num_problems:
        count = "1 problem was" if num_problems == 1 else f"{num_problems} problems were"
        raise TokenmillError(f"{count} found; the lines above give the remedies.")
    print("No problem was found.")


def _findings(flags: argparse.Namespace) -> Iterator[Finding]:
    """A flag that is refused is one more problem, and the machine is examined all the same."""
    launch = Launch(EngineArgs(_NO_MODEL), ServerArgs(), has_model=False)
    with notices("Flags") as said:
        try:
            launch = _launch(flags)
        except TokenmillError as error:
            said.append(problem("Flags", str(error)))
        except ImportError as error:
            said.append(problem("Flags", f"They cannot be read ({error}); mend the packages first."))
    yield from dict.fromkeys(said)
    yield from examine(launch)


def _launch(flags: argparse.Namespace) -> Launch:
    try:
        return Launch(*serve.arguments(flags), has_model=True)
    except ValidationError as error:
        if error.parameter != "model" or flags.model_name is not None or "model" in flags:
            raise
    return Launch(*serve.arguments(argparse.Namespace(**vars(flags) | {"model_name": _NO_MODEL})), has_model=False)
