"""The YAML file of `--config`: a map from the long names of flags to their values."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from tokenmill import checks
from tokenmill.config import kinds
from tokenmill.config.arguments import Arguments, Option
from tokenmill.config.dotted import with_entry
from tokenmill.config.flags import json_or_text
from tokenmill.errors import ValidationError
from tokenmill.logs import logger

MAX_BYTES = 256 * 1024  # room for a long chat template
MAX_VALUES = 10_000  # with every alias spelt out


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number and 2025-01-31 as text, as JSON would."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_config_file(path: str, tables: Sequence[type[Arguments]]) -> dict[str, Any]:
    """The values by the names of their arguments. Where two tables have a name, the first one's meaning holds."""
    values: dict[str, Any] = {}
    for key, node, value in _entries(path):
        try:
            name, value = _read_entry(key.value, node, value, tables, values)
        except ValidationError as error:
            raise _fault(path, str(error), key.start_mark) from None
        except RecursionError:
            raise _fault(path, "a key has too many dots; shorten it.", key.start_mark) from None
        values[name] = value
    if not values:
        logger.warning("--config %r sets nothing.", path)
    return values


def _fault(path: str, problem: str, mark: Any = None) -> ValidationError:
    line = "" if mark is None else f", line {mark.line + 1}"
    return ValidationError(f"--config {path!r}{line}: {problem}", parameter="config")


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node, Any]]:
    """Each key of the file, its value as written, and that value as YAML understands it."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, RuntimeError) as error:
        raise _fault(path, f"it cannot be read ({getattr(error, 'strerror', error)}); check the path.") from None
    if len(data) > MAX_BYTES:
        raise _fault(path, f"it is larger than {MAX_BYTES // 1024} KiB; name a YAML file of flags.")
    try:
        loader = _Loader(data)
        if (root := loader.get_single_node()) is None or root.tag == "tag:yaml.org,2002:null":
            return []
        _check_shape(path, root)
        assert isinstance(root, yaml.MappingNode)
        loader.flatten_mapping(root)  # spells out `<<`
        return [(key, node, loader.construct_object(node, deep=True)) for key, node in root.value]
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the file, and so perhaps a key. Punctuation and token names are safe to repeat.
        problem = re.sub(r""" (['"])(?!<)[^'"]{3,}\1""", "", ", ".join(filter(None, [error.context, error.problem])))
        raise _fault(path, f"it is not valid YAML ({problem}); correct it.", error.problem_mark) from None
    except yaml.YAMLError:
        raise _fault(path, "it is not text; save it as UTF-8.") from None
    except RecursionError:
        raise _fault(path, "it is nested too deeply; name a YAML file of flags.") from None
    except ValidationError:
        raise
    except (ValueError, LookupError, OverflowError):
        raise _fault(path, "a value does not fit its YAML type; put it in quotes, with no tag.") from None


def _check_shape(path: str, root: yaml.Node) -> None:
    if not isinstance(root, yaml.MappingNode):
        raise _fault(path, "it is not a map; write one flag on each line, as in `port: 8000`.")
    unvisited: list[yaml.Node] = [root]
    count = 0
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, yaml.MappingNode):
            _check_keys(path, node, are_flags=node is root)
            children = [value for _, value in node.value]
        else:
            children = node.value if isinstance(node, yaml.SequenceNode) else []
        unvisited += children
        if (count := count + len(children)) > MAX_VALUES:
            raise _fault(path, f"it holds more than {MAX_VALUES} values once its aliases are spelt out; remove them.")


def _check_keys(path: str, mapping: yaml.MappingNode, *, are_flags: bool) -> None:
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _fault(path, "a key is a list or a map; if it is text in braces, put it in quotes.", key.start_mark)
        name = key.value.replace("_", "-") if are_flags else key.value
        if name in seen:
            raise _fault(path, f"{key.value!r} is set twice; keep one.", key.start_mark)
        seen.add(name)


def _read_entry(
    key: str, node: yaml.Node, value: Any, tables: Sequence[type[Arguments]], earlier: dict[str, Any]
) -> tuple[str, Any]:
    flag, _, path = key.partition(".")
    name = flag.replace("-", "_")
    is_negated = name.startswith("no_")
    name = name.removeprefix("no_")
    table = next((table for table in tables if name in table.names()), None)
    if name == "config":
        raise ValidationError("one file cannot name another; copy its lines here.")
    if table is None:
        known = [each.replace("_", "-") for table in tables for each in table.names()]
        raise checks.unknown_name(flag, "a flag of this command", known)
    option = table.options().get(name)
    form = table.forms()[name]

    if path:
        value = with_entry(earlier.get(name), path, value)
    elif form == "switch" or is_negated:
        value = {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
        if form != "switch":
            raise ValidationError(f"{flag[3:]} is not a switch, so it has no `no-` form; remove the line.")
        return name, None if value is None else checks.switch(flag, value) != is_negated
    elif option is not None:
        value = _as_written(option, node, value)
    elif isinstance(value, str):
        value = json_or_text(value)
    if isinstance(value, dict) and isinstance(earlier.get(name), dict):
        value = earlier[name] | value
    return name, value if option is None or value is None else option.checked(flag, value)


def _as_written(option: Option, node: yaml.Node, value: Any) -> Any:
    """Reads a plain value as its flag would. YAML would make 83 of `revision: 0123`, and False of a name `no`."""
    kind = option.kind
    if kind is kinds.KEYS and value in (None, []):
        return ""  # which is refused: a key that a template left blank must not open the server
    if isinstance(node, yaml.SequenceNode):
        return [
            item.value if isinstance(item, yaml.ScalarNode) and understood is not None else understood
            for item, understood in zip(node.value, value, strict=True)
        ]
    if value is None or not isinstance(node, yaml.ScalarNode) or (kind.form == "optional" and isinstance(value, bool)):
        return value
    if node.value in kind.unset and kind.form == "value":
        return None
    with contextlib.suppress(ValueError, RecursionError):
        return kind.parse(node.value)
    return value
