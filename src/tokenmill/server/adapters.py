"""The adapters that clients choose by giving their name as the model."""

from collections.abc import Sequence
from itertools import count

from tokenmill import checks
from tokenmill.api.adapters import LoadedAdapter
from tokenmill.api.remote import RemoteEngine
from tokenmill.config.adapter import locate_adapter
from tokenmill.config.lora_modules import LoraModule
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ValidationError
from tokenmill.logs import logger
from tokenmill.lora_request import LoRARequest
from tokenmill.server.errors import ApiError
from tokenmill.server.limits import MAX_ADAPTER_NAME_CHARACTERS


def check_modules(modules: Sequence[LoraModule], engine_args: EngineArgs) -> None:
    """Finds the faults of --lora-modules that need not wait for the model, and downloads the adapters."""
    for module in modules:
        _check_enabled(engine_args)
        locate_adapter(module.path, engine_args)


class ServedAdapters:
    """A name stands for the weights that were loaded under it, whatever has happened to their files since."""

    def __init__(self, engine: RemoteEngine, model_names: Sequence[str]) -> None:
        self.by_name: dict[str, LoadedAdapter] = {}  # replaced, never changed: threads read it
        self._engine = engine
        self._model_names = model_names
        self._ids = count(1)

    async def load_all(self, modules: Sequence[LoraModule]) -> None:
        for module in modules:
            await self.load(module)

    async def load(self, module: LoraModule, *, replace: bool = False) -> None:
        """If it fails, the name keeps the adapter that it had."""
        _check_enabled(self._engine.config.args)
        name = module.name
        self._check_name(name, replace)
        request = LoRARequest(name, next(self._ids), module.path, module.base_model_name, load_inplace=replace)
        adapter = await self._engine.load_adapter(request)
        self._check_name(name, replace)  # another client may have taken it meanwhile
        self.by_name = self.by_name | {name: adapter}
        logger.info("Loaded the adapter %r from %r.", name, module.path)

    def unload(self, name: str) -> None:
        """Requests that have it go on to their end."""
        if name not in self.by_name:
            raise ApiError(
                404, f"The adapter `{name}` is not loaded. /v1/models lists those that are.", parameter="lora_name"
            )
        self._engine.catalogue.forget(self.by_name[name].request)
        self.by_name = {each: adapter for each, adapter in self.by_name.items() if each != name}
        logger.info("Unloaded the adapter %r.", name)

    def _check_name(self, name: str, replace: bool) -> None:
        if not (name.isprintable() and 0 < len(name) <= MAX_ADAPTER_NAME_CHARACTERS):
            raise checks.refusal("lora_name", f"1 to {MAX_ADAPTER_NAME_CHARACTERS} printable characters", name)
        if name in self._model_names:
            raise ValidationError(f"{name!r} is the model's own name. Give the adapter another.", parameter="lora_name")
        if name in self.by_name and not replace:
            raise ValidationError(
                f"The adapter {name!r} has already been loaded. To replace it, set load_inplace.", parameter="lora_name"
            )


def _check_enabled(engine_args: EngineArgs) -> None:
    if not engine_args.enable_lora:
        raise ValidationError("The server has no room for adapters. Start it with --enable-lora.")
