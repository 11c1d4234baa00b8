"""The engine's arguments as command-line flags."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from tokenmill.config import kinds
from tokenmill.config.options import EngineArgs
from tokenmill.config.vllm_options import VLLM_OPTIONS

_SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
    "optimization_level": "-O",
}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for every engine argument, vLLM's included. A flag that is not given leaves no attribute behind."""
    group = parser.add_argument_group("engine")

    def add(name: str, help: str, **how: Any) -> None:
        dashed = name.replace("_", "-")
        short = [_SHORT_FLAGS[name]] if name in _SHORT_FLAGS else []
        group.add_argument(f"--{dashed}", *short, dest=name, default=argparse.SUPPRESS, help=help, **how)
        if dashed != name:
            group.add_argument(f"--{name}", dest=name, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **how)
        if how.get("action") is argparse.BooleanOptionalAction:
            group.add_argument(
                f"--no_{name}", dest=name, action="store_false", default=argparse.SUPPRESS, help=argparse.SUPPRESS
            )

    for name, option in EngineArgs.options().items():
        help = option.help if option.default is None else f"{option.help} Default: {option.default}."
        if option.kind is kinds.SWITCH:
            add(name, help, action=argparse.BooleanOptionalAction)
        elif option.kind is kinds.TOKEN:
            add(name, help, nargs="?", const=True, metavar="TOKEN")
        else:
            add(name, f"{help} Takes {option.kind.description}.", type=_reader(option.kind), metavar="VALUE")

    for name, vllm_option in VLLM_OPTIONS.items():
        if vllm_option.form == "switch":
            add(name, argparse.SUPPRESS, action=argparse.BooleanOptionalAction)
        else:
            add(name, argparse.SUPPRESS, type=_json_or_text, nargs="+" if vllm_option.form == "list" else None)


def engine_args_from(namespace: argparse.Namespace) -> EngineArgs:
    return EngineArgs.from_cli_args(namespace)


def _reader(kind: kinds.Kind) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            return None if text == "None" else kind.normalise(kind.parse(text))
        except (TypeError, ValueError):
            in_json = ", in JSON" if kind.parse is json.loads else ""
            raise argparse.ArgumentTypeError(f"must be {kind.description}{in_json}, not {text!r}") from None

    return read


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None if text == "None" else text
