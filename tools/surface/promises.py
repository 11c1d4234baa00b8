"""The lines of the record, and which changes to them break a promise.

A line is a subject and its clauses: `argument engine dtype | takes auto half | default 'auto'`.
"""

import ast
from collections.abc import Iterable, Iterator
from inspect import Parameter

_SEPARATOR = " | "
_MAY_GROW = ("has", "commands", "spellings", "labels")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def line(subject: str, **clauses: str | Iterable[str] | None) -> str:
    """A clause that is no string is a set of words. One that is empty is left out."""
    texts = {
        name: each if isinstance(each, str) else " ".join(sorted({*(each or ())})) for name, each in clauses.items()
    }
    return _SEPARATOR.join([subject, *(f"{name} {text}" for name, text in texts.items() if text)])


def breaks(old_lines: Iterable[str], new_lines: Iterable[str]) -> list[str]:
    """A sentence for each change after which something that worked may fail. Any other change is an addition."""
    new, found = dict(map(_parsed, new_lines)), []
    for subject, before in map(_parsed, old_lines):
        if (after := new.get(subject)) is None:
            found.append(f"{subject}: it is gone")
            continue
        for name in before | after:
            changes = _clause_breaks(name, before.get(name, ""), after.get(name, ""))
            found += [f"{subject}: {change}" for change in changes]
    return found


def _parsed(text: str) -> tuple[str, dict[str, str]]:
    subject, *clauses = text.split(_SEPARATOR)
    return subject, dict(clause.split(" ", 1) for clause in clauses)


def _clause_breaks(name: str, before: str, after: str) -> Iterator[str]:
    lost, gained = sorted({*before.split()} - {*after.split()}), sorted({*after.split()} - {*before.split()})
    if name in _MAY_GROW:
        yield from (f"{word} is gone from `{name}`" for word in lost)
    elif name == "takes":  # without this clause, no limit is known
        if after and not before:
            yield f"it now takes only {after}"
        elif after:
            yield from (f"it no longer takes {word}" for word in lost)
    elif name == "requires":
        yield from (f"it now requires {word}" for word in gained)
    elif name == "call" and before and after:
        yield from _call_breaks(_parameters(before), _parameters(after))
    elif before != after and (before or name not in ("default", "call")):
        yield f"`{name}` was {before or 'absent'}, and is {after or 'absent'}"


def _call_breaks(before: list[Parameter], after: list[Parameter]) -> Iterator[str]:
    unmatched = list(after)
    for place, old in enumerate(before):
        if old.kind in _VARIADIC:
            new = next((each for each in after if each.kind == old.kind), None)
        elif old.kind == Parameter.POSITIONAL_ONLY:
            new = after[place] if place < len(after) else None
        else:
            new = next((each for each in after if each.name == old.name), None)
        if new is None:
            yield f"the parameter {old.name} is gone"
            continue
        unmatched = [each for each in unmatched if each is not new]
        if new.kind not in (old.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"the parameter {old.name} is now {new.kind.description}"
        elif old.kind in _POSITIONAL and after.index(new) != place:
            yield f"the parameter {old.name} has moved"
        if old.default not in (Parameter.empty, new.default):
            yield f"the default of {old.name} is no longer {old.default}"
    for new in unmatched:
        if new.default is Parameter.empty and new.kind not in _VARIADIC:
            yield f"it now requires {new.name}"


def _parameters(call: str) -> list[Parameter]:
    """Each default is its source text."""
    arguments = ast.parse(f"def f{call}: ...").body[0].args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= dict(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    kinds = {
        Parameter.POSITIONAL_ONLY: arguments.posonlyargs,
        Parameter.POSITIONAL_OR_KEYWORD: arguments.args,
        Parameter.VAR_POSITIONAL: [arguments.vararg],
        Parameter.KEYWORD_ONLY: arguments.kwonlyargs,
        Parameter.VAR_KEYWORD: [arguments.kwarg],
    }
    return [
        Parameter(each.arg, kind, default=ast.unparse(defaults[each]) if defaults.get(each) else Parameter.empty)
        for kind, of_kind in kinds.items()
        for each in filter(None, of_kind)
    ]
