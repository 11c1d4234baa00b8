"""The front's side of adapters: finding their files, and knowing which of them the engine has accepted."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokenmill import checks
from tokenmill.config.adapter import AdapterFiles, locate_adapter
from tokenmill.config.options import EngineArgs
from tokenmill.config.stamp import Stamp, stamp
from tokenmill.config.vision import changes_tower
from tokenmill.errors import ValidationError
from tokenmill.lora_request import LoRARequest


class LoadedAdapter(NamedTuple):
    request: LoRARequest
    digest: bytes  # by which jobs name these very weights
    changes_tower: bool = False


class Sighting(NamedTuple):
    """An adapter's files at a moment before the engine read them."""

    files: AdapterFiles
    stamp: Stamp
    changes_tower: bool


class AdapterCatalogue:
    """Spares the engine from reading files again that have not changed since it accepted them."""

    def __init__(self, args: EngineArgs) -> None:
        self.listed: dict[int, LoRARequest] = {}  # by id, for `list_loras`
        self._args = args
        self._accepted: dict[str, tuple[Sighting, bytes]] = {}  # by lora_path
        self._for_towers: set[bytes] = set()  # digests

    def checked(self, request: object) -> LoRARequest:
        if not isinstance(request, LoRARequest):
            raise checks.refusal("lora_request", "a LoRARequest", request)
        if not self._args.enable_lora:
            raise ValidationError(
                f"The adapter {request.lora_name!r} needs an engine with room for adapters. "
                "Start it with enable_lora=True, or pass the adapter as the model.",
                parameter="lora_request",
            )
        return request

    def load_each(
        self, lora_requests: Sequence[object], load: Callable[[LoRARequest], bytes]
    ) -> list[LoadedAdapter | None]:
        """Takes LoRARequests and Nones. Each path is loaded once, so the requests that share it share a version."""
        requests = [None if each is None else self.checked(each) for each in lora_requests]
        digests: dict[str, bytes] = {}
        for request in requests:
            if request is not None and request.lora_path not in digests:
                digests[request.lora_path] = load(request)
        return [None if each is None else self.loaded(each, digests[each.lora_path]) for each in requests]

    def loaded(self, request: LoRARequest, digest: bytes) -> LoadedAdapter:
        return LoadedAdapter(request, digest, digest in self._for_towers)

    def current_digest(self, request: LoRARequest) -> bytes | None:
        """None if the files must be read."""
        if request.load_inplace or (known := self._accepted.get(request.lora_path)) is None:
            return None
        sighting, digest = known
        return digest if stamp(sighting.files.paths) == sighting.stamp else None

    def locate(self, request: LoRARequest) -> Sighting:
        """May download."""
        files = locate_adapter(request.lora_path, self._args)
        return Sighting(files, stamp(files.paths), changes_tower(files))

    def note(self, request: LoRARequest, sighting: Sighting, digest: bytes) -> None:
        self._accepted[request.lora_path] = sighting, digest
        if sighting.changes_tower:
            self._for_towers.add(digest)

    def forget(self, request: LoRARequest) -> None:
        self._accepted.pop(request.lora_path, None)

    def unlist(self, lora_id: int) -> bool:
        """Returns whether the id was listed."""
        if (removed := self.listed.pop(lora_id, None)) is not None:
            self.forget(removed)
        return removed is not None
