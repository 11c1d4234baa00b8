"""Reads the command line, runs a subcommand, and turns its errors into a line and an exit code."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import NoReturn, cast

from tokenmill import __version__
from tokenmill.cli.spelling import describe_unknown, respell
from tokenmill.errors import TokenmillError
from tokenmill.logs import printable

COMMANDS = ("generate", "chat", "serve", "run-batch", "bench", "as-vllm", "doctor")  # each has a module in this room
_EXIT_FAILED, _EXIT_USAGE = 1, 2
_EXIT_SIGNALLED = 128  # plus the signal's number, as shells report it


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_USAGE, f"tokenmill: error: {printable(message)}; see `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot
    try:
        _module(flags.command).run(flags)
        sys.stdout.flush()
    except TokenmillError as error:
        print(f"tokenmill: error: {printable(str(error))}", file=sys.stderr)
        return _EXIT_FAILED
    except KeyboardInterrupt:
        return _EXIT_SIGNALLED + signal.SIGINT
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        return _EXIT_SIGNALLED + signal.SIGPIPE
    return 0


def _module(command: str) -> ModuleType:
    """Only the command that is run is imported, since `doctor` must work where the others' packages do not."""
    return import_module(f"tokenmill.cli.{command.replace('-', '_')}")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="tokenmill", description="Run a language model on a GPU or a CPU.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in [name for name in COMMANDS if name in words[:1]] or COMMANDS:
        summary = _module(name).__doc__
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    chosen = parser.parse_args(words[:1])

    # The command's own parser reads the rest, as only then may flags stand between the model and a prompt.
    parser = commands.choices[chosen.command]
    _module(chosen.command).add_flags(parser)
    if chosen.command == "as-vllm":
        return cast(argparse.Namespace, _module("as-vllm").read_words(words[1:], parser, chosen))
    words = respell(words[1:], parser)
    flags, unknown = parser.parse_known_intermixed_args(words, chosen)
    if unknown:
        # A misspelt flag pushes its value into the model's place, and the model out: the flag is the cause.
        parser.error(describe_unknown(next((word for word in unknown if word[:1] == "-"), unknown[0]), words, parser))
    return flags
