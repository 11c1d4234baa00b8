"""Reads the command line, runs a subcommand, and turns its errors into a line and an exit code."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from tokenmill import __version__
from tokenmill.cli import chat, generate
from tokenmill.errors import TokenmillError
from tokenmill.logs import printable

_COMMANDS = {"generate": generate, "chat": chat}
_EXIT_FAILED, _EXIT_USAGE = 1, 2
_EXIT_SIGNALLED = 128  # plus the signal's number, as shells report it


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_USAGE, f"tokenmill: error: {printable(message)}; see `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot
    try:
        _COMMANDS[flags.command].run(flags)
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


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tokenmill", description="Run a language model on a GPU or a CPU.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_flags(
            commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        )
    return parser
