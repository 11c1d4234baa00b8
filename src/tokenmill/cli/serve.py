"""Serve a model over OpenAI's HTTP API."""

import argparse

from tokenmill.config.flags import add_engine_flags, engine_args_from
from tokenmill.config.server_options import ServerArgs


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_name", metavar="MODEL", nargs="?")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int, default=8000)
    add_engine_flags(parser)


def run(flags: argparse.Namespace) -> None:
    from tokenmill.server.lifetime import serve

    engine_args = engine_args_from(argparse.Namespace(**{"model": flags.model_name} | vars(flags)))
    serve(engine_args, ServerArgs(host=flags.host, port=flags.port))
