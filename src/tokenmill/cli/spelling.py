"""The spellings of a flag that vLLM reads and argparse does not, and the answer to a word that is no flag at all."""

import argparse
import difflib
import json
import re
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from tokenmill.config.dotted import with_entry
from tokenmill.config.flags import TAKES_JSON, TAKES_SECRET, json_or_text
from tokenmill.logs import logger

_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?:\.(?P<path>[^=\s]{1,200}))?(?:=(?P<value>.*))?", re.DOTALL)
_TRUTH = {"true": True, "false": False}


class FlexibleArgumentParser(argparse.ArgumentParser):
    """For scripts with flags of their own, beside those of `EngineArgs.add_cli_args`. It reads every spelling."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(respell(list(sys.argv[1:] if args is None else args), self), namespace)


def respell(words: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """Spells out underscores, abbreviations, `--switch false` and dotted keys. Other words stay as they are."""
    actions = _actions(parser)
    left, spelt = deque(words), []
    dicts: dict[str, Any] = {}  # what each JSON flag holds so far
    seen: set[str] = set()
    while left and left[0] != "--":
        word = left.popleft()
        match = _FLAG.fullmatch(word)
        if match is None or (flag := _full_name(match["name"], actions)) is None:
            spelt.append(word)
            continue
        action, path, value = actions[flag], match["path"], match["value"]
        if action.nargs == "+" and action.dest in seen:
            logger.warning("%s is given twice, and only the last counts; put all of its values after one.", flag)
        seen.add(action.dest)

        if path is not None:
            if action.metavar != TAKES_JSON:
                parser.error(f"{flag} does not take a dict, so it has no dotted keys")
            if value is None and (not left or left[0].startswith("--")):
                parser.error(f"{flag}.{path} needs a value")
            entry = json_or_text(left.popleft() if value is None else value)
            dicts[action.dest] = with_entry(dicts.get(action.dest), path, entry)
            try:
                value = json.dumps(dicts[action.dest])
            except RecursionError:
                parser.error(f"the value of {flag} is nested too deeply")
        elif action.metavar == TAKES_JSON and (left or value is not None):
            whole = json_or_text(left[0] if value is None else value)
            if isinstance(whole, dict):
                if value is None:
                    left.popleft()
                dicts[action.dest] = dicts.get(action.dest, {}) | whole
                value = json.dumps(dicts[action.dest])
        elif isinstance(action, argparse.BooleanOptionalAction):
            if value is None and left and left[0].lower() in _TRUTH:
                value = left.popleft()
            if value is not None:
                if value.lower() not in _TRUTH:
                    parser.error(f"{flag} takes true, false or no value, not {value!r}")
                is_on = _TRUTH[value.lower()] != flag.startswith("--no-")
                flag, value = f"--{'' if is_on else 'no-'}{action.dest.replace('_', '-')}", None
        spelt.append(flag if value is None else f"{flag}={value}")
    return [*spelt, *left]


def describe_unknown(word: str, words: Sequence[str], parser: argparse.ArgumentParser) -> str:
    """Names the nearest flag. It repeats neither a flag's value nor a word that may be a secret."""
    actions = _actions(parser)
    match = _FLAG.fullmatch(word)
    nearest = _nearest_flag(match["name"], actions) if match else None
    hint = f" (did you mean {nearest}?)" if nearest else ""
    before = [each.partition("=")[0] for each in words[: words.index(word)]] if word in words else []
    last_flag = next((each for each in reversed(before) if each in actions), None)
    if last_flag is not None and actions[last_flag].metavar == TAKES_SECRET:
        return f"unknown argument after {last_flag}{hint}; a secret that begins with a dash goes after ="
    return f"unknown argument {match['name'] if match else word!r}{hint}"


def _nearest_flag(name: str, actions: dict[str, argparse.Action]) -> str | None:
    """Prefers the flags that do something."""
    name = "--" + name.lstrip("-").replace("_", "-").lower()
    flags = [flag for flag in actions if "_" not in flag]
    shown = [flag for flag in flags if actions[flag].help != argparse.SUPPRESS]
    nearest = difflib.get_close_matches(name, shown, 1, 0.8) or difflib.get_close_matches(name, flags, 1, 0.7)
    return nearest[0] if nearest else None


def _actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {flag: action for action in parser._actions for flag in action.option_strings}


def _full_name(name: str, actions: dict[str, argparse.Action]) -> str | None:
    dashed = name.replace("_", "-")
    if dashed in actions:
        return dashed
    if name in actions:  # a script's own, declared with underscores
        return name
    longer = [flag for flag in actions if flag.startswith(dashed) and "_" not in flag]
    return longer[0] if len(longer) == 1 and name.startswith("--") else None
