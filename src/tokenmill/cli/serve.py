"""Serve a model over OpenAI's HTTP API."""

import argparse
import os
import re
from typing import Any

from tokenmill import logs
from tokenmill.config import flags as declared
from tokenmill.config import variables
from tokenmill.config.arguments import Arguments
from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs
from tokenmill.errors import ValidationError

_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [FLAG ...]"
    parser.add_argument("model_name", metavar="MODEL", nargs="?", help="A Hugging Face repository, or a folder.")
    parser.add_argument(
        "--config", metavar="FILE", action="append", help="A YAML map of flags. Those on the command line win."
    )
    declared.add_flags(parser, "server", ServerArgs)
    declared.add_flags(parser, "engine", EngineArgs, skip=ServerArgs.names())


def run(flags: argparse.Namespace) -> None:
    engine_args, server_args = arguments(flags)
    from tokenmill.server.lifetime import serve

    serve(engine_args, server_args)


def arguments(flags: argparse.Namespace) -> tuple[EngineArgs, ServerArgs]:
    values = gather(flags)
    return split(values | {"api_key": values.get("api_key") or variables.api_keys()})


def gather(flags: argparse.Namespace, *more_tables: type[Arguments]) -> dict[str, Any]:
    """The values that were given. The command line beats the file, which beats the environment."""
    tables: list[type[Arguments]] = [*more_tables, ServerArgs, EngineArgs]
    names = {name for table in tables for name in table.names()}
    given = {name: value for name, value in vars(flags).items() if name in names}
    in_file = _read_file(flags.config, tables)
    if flags.model_name is not None:
        if given.setdefault("model", flags.model_name) != flags.model_name:
            raise ValidationError("The model is named twice. Drop --model.", parameter="model")
    elif "model" not in given and in_file.get("model") is None:
        given["model"] = _take_model_from_a_list(given)

    values = _translated(in_file) | _translated(given)
    if (level := ServerArgs(log_level=values.get("log_level")).log_level) is not None:
        logs.set_level(level)  # before any notice
    return values


def split(values: dict[str, Any]) -> tuple[EngineArgs, ServerArgs]:
    server_names = ServerArgs.names()
    server_args = ServerArgs(**{name: value for name, value in values.items() if name in server_names})
    server_args.report_idle()
    return EngineArgs(**{name: value for name, value in values.items() if name not in server_names}), server_args


def _read_file(paths: list[str] | None, tables: list[type[Arguments]]) -> dict[str, Any]:
    if not paths:
        return {}
    if len(paths) > 1:
        raise ValidationError("--config is given twice; put the flags in one file.", parameter="config")
    from tokenmill.config.config_file import read_config_file

    return read_config_file(paths[0], tables)


def _translated(values: dict[str, Any]) -> dict[str, Any]:
    values = dict(values)
    is_disabled = values.pop("disable_log_requests", None)
    if is_disabled is not None and values.setdefault("enable_log_requests", not is_disabled) == is_disabled:
        raise ValidationError("--enable-log-requests and --disable-log-requests disagree; drop one.")
    return values


def _take_model_from_a_list(given: dict[str, Any]) -> str | None:
    """In `--served-model-name a b MODEL`, argparse hands the model to the flag."""
    options, forms = ServerArgs.options(), EngineArgs.forms() | ServerArgs.forms()
    lists = {
        name: words
        for name, words in given.items()
        if forms[name] == "list" and len(words) > 1 and isinstance(words[-1], str)
    }
    # A key must not be taken for a model, whose name is printed and sent to the Hub.
    candidates = [name for name, words in lists.items() if _looks_like_a_model(words[-1])] or [
        name for name in lists if not (name in options and options[name].secret)
    ]
    if len(candidates) == 1:
        return str(lists[candidates[0]].pop())
    if lists:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in lists)
        raise ValidationError(f"No model was found among the words after {flags}; put it first.", parameter="model")
    return None


def _looks_like_a_model(word: str) -> bool:
    return _REPOSITORY.fullmatch(word) is not None or os.path.isdir(word)  # noqa: PTH112 (it takes any word)
