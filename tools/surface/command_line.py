"""Commands, their flags, the arguments behind those, and environment variables."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module

from tokenmill.cli.main import COMMANDS
from tokenmill.config.batch_options import BatchArgs
from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs
from tokenmill.config.speculative_options import SpeculativeArgs
from tokenmill.config.variables import ENGINE_VARIABLES, SERVER_VARIABLES
from tools.surface.promises import line

_TABLES = {"engine": EngineArgs, "server": ServerArgs, "batch": BatchArgs, "speculative_config": SpeculativeArgs}
_COUNTS = {None: "one", 0: "none", "?": "one-or-none", "*": "any", "+": "one-or-more"}  # of words, by nargs


def lines() -> Iterator[str]:
    yield from _commands()
    yield from _arguments()
    yield from (line(f"variable TOKENMILL_{name}") for name in ENGINE_VARIABLES | SERVER_VARIABLES)


def _commands() -> Iterator[str]:
    """Most flags belong to five commands, so a flag has one line, and another where a command has its own values."""
    flags: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"tokenmill.cli.{command.replace('-', '_')}").add_flags(parser)
        places = [action for action in parser._actions if not action.option_strings]
        required = [action.option_strings[0] for action in parser._actions if action.option_strings and action.required]
        required += [f"word-{place}" for place, action in enumerate(places, 1) if action.nargs in (None, "+")]
        yield line(f"command {command}", requires=required)
        for place, action in enumerate(places, 1):
            yield line(f"command {command} word-{place}", words=_COUNTS[action.nargs], takes=action.choices)
        for action in (action for action in parser._actions if action not in places and not _is_refused(action)):
            name = action.option_strings[0].replace("_", "-")
            if name.startswith("--no-") and action.default is argparse.SUPPRESS:  # a switch's other spelling
                name = name.replace("--no-", "--", 1)
            flags[name]["commands"].add(command)
            flags[name]["spellings"].update(_spellings(action) - {name})
            flags[name]["takes"].add(_COUNTS[action.nargs])
            if action.default is not argparse.SUPPRESS:
                choices = map(str, action.choices or ())
                yield line(f"command {command} {name}", takes=choices, default=repr(action.default))
    for name, clauses in flags.items():
        yield line(f"flag {name}", **clauses)


def _is_refused(action: argparse.Action) -> bool:
    """`bench` declares vLLM's other flags only to refuse them, with whatever words follow."""
    return action.nargs == "*" and action.help is argparse.SUPPRESS


def _spellings(action: argparse.Action) -> set[str]:
    """Underscores for dashes are a rule of the parser, and would only double the record."""
    return {spelling.replace("_", "-") for spelling in action.option_strings}


def _arguments() -> Iterator[str]:
    for title, table in _TABLES.items():
        for name, option in table.options().items():
            _, _, choices = option.kind.description.partition("one of ")
            takes = [*choices.split(", "), "None"] if choices else None
            yield line(f"argument {title} {name}", takes=takes, default=repr(option.default))
        for name, option in table.vllm_options.items():
            yield line(f"argument {title} {name}", takes=map(str, (None, *option.neutral)) if option.refused else None)
