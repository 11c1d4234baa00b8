"""Arguments as command-line flags. A flag that is not given leaves no attribute behind."""

import argparse
import json
from collections.abc import Callable, Collection
from typing import Any

from tokenmill.config import kinds
from tokenmill.config.arguments import Arguments
from tokenmill.config.options import EngineArgs

TAKES_JSON = "JSON"  # the metavar of a flag that may be given key by key, as in --hf-overrides.rope_theta 1e6
TAKES_SECRET = "SECRET"  # and of one whose value is never printed
SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "enable_expert_parallel": "-ep",
    "api_server_count": "-asc",
    "quantization": "-q",
    "optimization_level": "-O",
    "compilation_config": "-cc",
    "attention_config": "-ac",
    "speculative_config": "-sc",
    "input_file": "-i",
    "output_file": "-o",
}
_FORMS: dict[kinds.Form, dict[str, Any]] = {
    "switch": {"action": argparse.BooleanOptionalAction},
    "value": {},
    "optional": {"nargs": "?", "const": True},
    "list": {"nargs": "+"},
    "repeated": {"action": "append"},
}


def add_flags(
    parser: argparse.ArgumentParser, title: str, arguments: type[Arguments], *, skip: Collection[str] = ()
) -> None:
    """Add a flag for every name that `arguments` answers. The help shows only those that do something."""
    group = parser.add_argument_group(title)

    def add(name: str, form: kinds.Form, help: str, **taking: Any) -> None:
        dashed = name.replace("_", "-")
        short = [SHORT_FLAGS[name]] if name in SHORT_FLAGS else []
        common: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
        how = common | _FORMS[form] | ({} if form == "switch" else taking)
        group.add_argument(f"--{dashed}", *short, help=help, **how)
        if dashed != name:
            group.add_argument(f"--{name}", help=argparse.SUPPRESS, **how)
        if form == "switch":
            group.add_argument(f"--no_{name}", action="store_false", help=argparse.SUPPRESS, **common)

    for name, option in arguments.options().items():
        kind = option.kind
        help = option.help if option.default in (None, []) else f"{option.help} Default: {option.default}."
        if kind.form == "value":
            metavar = TAKES_JSON if kind.parse in (json.loads, kinds.json_or_counts) else "VALUE"
            add(name, kind.form, f"{help} Takes {kind.description}.", type=_reader(kind), metavar=metavar)
        else:  # no reader, since argparse would print a secret that one refuses
            add(name, kind.form, help, metavar=TAKES_SECRET if option.secret else "NAME")

    for name, vllm_option in arguments.vllm_options.items():
        if name not in skip:
            add(name, vllm_option.form, argparse.SUPPRESS, type=json_or_text, metavar=TAKES_JSON)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "engine", EngineArgs)


def engine_args_from(namespace: argparse.Namespace) -> EngineArgs:
    return EngineArgs.from_cli_args(namespace)


def _reader(kind: kinds.Kind) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            return None if text in kind.unset else kind.normalise(kind.parse(text))
        except (TypeError, ValueError, RecursionError):
            in_json = ", in JSON" if kind.parse is json.loads else ""
            raise argparse.ArgumentTypeError(f"must be {kind.description}{in_json}, not {text[:200]!r}") from None

    return read


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return {"None": None, "True": True, "False": False}.get(text, text)
