"""Serve a model over OpenAI's HTTP API."""

import argparse

from tokenmill.config import flags as declared
from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_name", metavar="MODEL", nargs="?", help="A Hugging Face repository, or a folder.")
    declared.add_flags(parser, "server", ServerArgs)
    declared.add_flags(parser, "engine", EngineArgs, skip=ServerArgs.names())


def run(flags: argparse.Namespace) -> None:
    from tokenmill.server.lifetime import serve

    values = {"model": flags.model_name} | vars(flags)
    server_args = ServerArgs(**{name: values.pop(name) for name in ServerArgs.names() & values.keys()})
    serve(EngineArgs.from_cli_args(argparse.Namespace(**values)), server_args)
