"""Import paths, and the functions and classes behind them."""

import dis
import inspect
import pkgutil
from collections.abc import Iterator
from enum import Enum
from importlib import import_module
from types import ModuleType
from typing import Any, is_typeddict

from tokenmill.compat import alias
from tools.surface.promises import line

_OUR_PATHS = ("tokenmill", "tokenmill.config", "tokenmill.errors", "tokenmill.models.toolkit")  # beside vLLM's
# Classes that a script is handed and never imports, by the way to them.
_HANDED_OUT = {
    "model_config": "config.views:ModelView",
    "vllm_config": "config.views:EngineView",
    "vllm_config.cache_config": "config.views:CacheView",
    "vllm_config.parallel_config": "config.views:ParallelView",
    "vllm_config.scheduler_config": "config.views:SchedulerView",
    "model_executor": "compat.executor:Executor",
    "get_tokenizer()": "text.public_tokenizer:BasicTokenizer",
    "Weights.kernels": "kernels.interface:Kernels",
}
_MADE_BY_THE_ENGINE = ("Batch", "Entries", "KVCache", "ModelConfig", "Weights")  # so no constructor is promised
# Of these, a family may use only what docs/adding-a-model.md lists.
_PARTLY_PUBLIC = {
    "Batch": "routing token_ids",
    "Decoder": "can_be_recorded embed layers logits rotary",
    "Entries": "count get number require_neutral switch",
    "KVCache": "",
    "Weights": "__truediv__ inner kernels keys layer_norm layers linear queries rms_norm rotary vocabulary",
    "Weights.kernels": "add normalize scale",
}
_OPERATORS = ("__call__", "__len__", "__truediv__")


def lines() -> Iterator[str]:
    under_as_vllm = dict(_vllm_paths())
    ours = {*_OUR_PATHS, *(home for home in under_as_vllm.values() if not home.startswith("tokenmill.compat"))}
    for path, home in (under_as_vllm | {path: path for path in ours}).items():
        module = import_module(home)
        yield line(f"path {path}", has=_exports(module))
        for name in _exports(module):
            yield from _described(name, getattr(module, name))
    for name, home in _HANDED_OUT.items():
        yield from _members(name, pkgutil.resolve_name(f"tokenmill.{home}"))


def _vllm_paths() -> Iterator[tuple[str, str]]:
    yield from (("vllm", "tokenmill"), ("vllm.config", "tokenmill.config"))
    for path, home in alias.HOMES.items():
        module = import_module(f"tokenmill.{home}")
        below = pkgutil.walk_packages(getattr(module, "__path__", ()), f"{module.__name__}.")
        for name in (module.__name__, *(each.name for each in below)):
            yield f"vllm.{path}{name.removeprefix(module.__name__)}", name


def _exports(module: ModuleType) -> list[str]:
    """Without `__all__`, the classes that it defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    classes = inspect.getmembers(module, inspect.isclass)
    return [name for name, each in classes if each.__module__ == module.__name__ and not name.startswith("_")]


def _described(name: str, thing: Any) -> Iterator[str]:
    if inspect.isfunction(thing):
        yield _function(name, thing)
    elif not (inspect.isclass(thing) and _is_ours(thing)):
        return  # a constant or a type alias, which its path's line names
    elif is_typeddict(thing):
        yield line(f"python {name}", has=thing.__annotations__, requires=thing.__required_keys__)
    elif issubclass(thing, Enum):
        yield from (line(f"python {name}.{each.name}", value=repr(each.value)) for each in thing)
    else:
        has_call = _is_ours(next(each for each in thing.__mro__ if "__init__" in vars(each)))
        has_call = has_call and name not in _MADE_BY_THE_ENGINE
        yield line(f"python {name}", call=_call(thing.__init__, skip=1) if has_call else None)
        if issubclass(thing, Exception):
            yield from (line(f"python {name} is a {base.__name__}") for base in thing.__mro__[1:-3])
        yield from _members(name, thing)


def _members(name: str, cls: type) -> Iterator[str]:
    members: dict[str, object] = {}
    for each in filter(_is_ours, reversed(cls.__mro__)):
        members |= dict.fromkeys([*inspect.get_annotations(each), *_assigned(vars(each).get("__init__"))])
        members |= vars(each)
    public = [each for each in members if not each.startswith("_") or each in _OPERATORS]
    for each in {*public} & {*_PARTLY_PUBLIC[name].split()} if name in _PARTLY_PUBLIC else public:
        if isinstance(members[each], staticmethod | classmethod):
            yield _function(f"{name}.{each}", getattr(cls, each), on="the class")
        elif inspect.isfunction(members[each]):
            yield _function(f"{name}.{each}", members[each], skip=1)
        else:  # a field, an attribute or a property, any of which may become another
            yield line(f"python {name}.{each}")


def _assigned(initialiser: Any) -> list[str]:
    steps = dis.get_instructions(initialiser) if inspect.isfunction(initialiser) else ()
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("tokenmill.")


def _function(name: str, function: Any, *, skip: int = 0, on: str | None = None) -> str:
    gives = "a coroutine" if inspect.iscoroutinefunction(function) else None
    return line(f"python {name}", call=_call(function, skip=skip), on=on, gives=gives)


class _Source(str):
    """Stands in a signature without quotation marks."""

    __repr__ = str.__str__


def _call(function: Any, *, skip: int) -> str:
    """Without annotations, which each version of Python prints in its own way."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    bare = [each.replace(annotation=each.empty, default=_literal(each.default)) for each in parameters]
    return str(inspect.Signature(bare))


def _literal(default: object) -> object:
    if isinstance(default, Enum):
        return _Source(f"{type(default).__name__}.{default.name}")
    is_literal = default in (None, inspect.Parameter.empty) or isinstance(default, str | int | float | tuple)
    return default if is_literal else _Source("...")
