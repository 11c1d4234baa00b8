"""Answers imports of `vllm.*` with our modules, in a program that `tokenmill as-vllm` runs."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

# Each has the same path in both packages, and so has everything below it.
SAME_PATHS = (
    *("beam_search", "config.pooler", "distributed", "engine", "entrypoints", "exceptions", "inputs", "logger"),
    *("logprobs", "lora", "outputs", "pooling_params", "renderers", "sampling_params", "sequence", "tokenizers"),
    *("transformers_utils", "usage", "utils", "v1"),
)
# The first that a path is or lies below applies.
HOMES = {"version": "compat.version", "distributed.weight_transfer": "compat.weight_transfer"} | {
    path: path for path in SAME_PATHS
}
_ROOM = "vllm.config"  # ours is full of internals, so this one is a module of its own


def install(package: ModuleType) -> None:
    """Called by the stand-in `vllm` package as it is imported."""
    sys.meta_path.insert(0, _Finder())
    _show_public_names(package, importlib.import_module("tokenmill"))
    version = importlib.import_module("vllm.version")
    vars(package).update(__version__=version.__version__, __version_tuple__=version.__version_tuple__)


def _show_public_names(face: ModuleType, ours: ModuleType) -> None:
    def look_up(name: str) -> object:
        if name in ours.__all__:
            return getattr(ours, name)
        if _find(path := f"{face.__name__}.{name}") is None:
            raise AttributeError(_lacking(path))
        module = importlib.import_module(path)
        # vLLM imports most of itself at once, so scripts say `vllm.lora.request.LoRARequest` after `import vllm`.
        for below in pkgutil.walk_packages(getattr(module, "__path__", ()), f"{module.__name__}."):
            importlib.import_module(below.name)
        return module

    vars(face).update(__all__=ours.__all__, __getattr__=look_up, __dir__=lambda: sorted({*vars(face), *ours.__all__}))


def _find(name: str) -> ModuleSpec | None:
    if name == _ROOM:
        return ModuleSpec(name, _RoomLoader(), is_package=True)
    path = name.removeprefix("vllm.")
    root = next((root for root in HOMES if f"{path}.".startswith(f"{root}.")), None)
    ours = root and importlib.util.find_spec(f"tokenmill.{HOMES[root]}{path.removeprefix(root)}")
    if not ours:
        return None
    is_package = ours.submodule_search_locations is not None
    return ModuleSpec(name, _AliasLoader(ours), origin=ours.origin, is_package=is_package)


def _lacking(name: str) -> str:
    return f"Tokenmill stands in for vLLM here and has no {name}; see docs/other-programs.md for what it has."


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("vllm."):
            return None
        spec = _find(name)
        # A program that only asks whether a path exists expects None. Between it and here is importlib's own search.
        if spec is None and sys._getframe(2).f_code is not importlib.util.find_spec.__code__:
            raise ModuleNotFoundError(f"No module named {name!r}: {_lacking(name)}", name=name)
        return spec


class _AliasLoader(Loader):
    def __init__(self, ours: ModuleSpec) -> None:
        self._ours = ours

    def exec_module(self, module: ModuleType) -> None:
        """An import returns whatever stands in `sys.modules` afterwards."""
        sys.modules[module.__name__] = importlib.import_module(self._ours.name)

    def get_code(self, name: str) -> CodeType | None:
        """For `python -m`."""
        assert isinstance(self._ours.loader, SourceFileLoader)
        return self._ours.loader.get_code(self._ours.name)


class _RoomLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        _show_public_names(module, importlib.import_module(module.__name__.replace("vllm", "tokenmill", 1)))
