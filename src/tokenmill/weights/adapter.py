"""A PEFT adapter in memory: what it adds to each module, and which tensors it replaces."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.config.adapter import AdapterFiles, Base
from tokenmill.config.adapter_names import PeftName, Role, bare, is_for_images, is_idle, is_in_mixture, parse_name
from tokenmill.config.adapter_settings import AdapterSettings, read_settings
from tokenmill.errors import ModelError
from tokenmill.logs import logger
from tokenmill.weights.formats import map_tensors

_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_TABLES = ("embed_tokens", "wte", "wpe", "embed_positions")
# Constants that older versions of transformers saved among a model's parameters.
_BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
_ENDINGS: dict[Role, str] = {
    "down": "lora_A.weight",
    "up": "lora_B.weight",
    "up_bias": "lora_B.bias",
    "table_down": "lora_embedding_A",
    "table_up": "lora_embedding_B",
    "magnitudes": "lora_magnitude_vector",
}
_SAVE_AGAIN = "save the adapter again with PEFT's save_pretrained()"
_CHECK_BASE = "check that the adapter was trained on this base model"


@dataclass(frozen=True)
class Change:
    """A module's weight [outputs, inputs] gains up @ down. With DoRA, each row is then scaled to its magnitude."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # float32 [outputs, rank], with the adapter's scale in it
    magnitudes: Tensor | None = None  # [outputs]
    is_table: bool = False  # of an embedding: the inputs are its rows, and the outputs its width
    bias: Tensor | None = None  # float32 [outputs], scaled like `up`

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    def tensor_name(self, module: str) -> str:
        """For messages: the name of `down` in the adapter's file."""
        return f"{module}.{_ENDINGS['table_down' if self.is_table else 'down']}"


class TokenRows(NamedTuple):
    """New values for some rows of the token embedding or of lm_head."""

    token_ids: Tensor  # int64 [tokens]
    rows: Tensor  # [tokens, width]


@dataclass(frozen=True)
class Adapter:
    source: str
    digest: bytes  # of the settings and tensors as they were read
    changes: dict[str, Change]  # by module
    replacements: dict[str, Tensor]  # by tensor: modules_to_save, trained biases, and saved embeddings of the base
    copied_modules: frozenset[str] = frozenset()  # replaced modules that training untied from the rest of the base
    token_rows: dict[str, TokenRows] = field(default_factory=dict)  # by module
    base: Base | None = None

    @property
    def max_rank(self) -> int:
        return max((change.rank for change in self.changes.values()), default=0)

    def without_idle(self, cache_owners: Sequence[int]) -> "Adapter":
        """Without its changes to the projections that layers which share a cache never run."""
        return replace(
            self, changes={name: each for name, each in self.changes.items() if not is_idle(name, cache_owners)}
        )

    def unmatched(self, tensor_name: str) -> ModelError:
        if is_in_mixture(tensor_name):
            problem = "changes an expert or a router, which needs merging into an unquantised module of that name"
            return _fault(self.source, tensor_name, problem, "pass the adapter as the model, or merge it with PEFT")
        return _fault(self.source, tensor_name, "matches no layer of the model", _CHECK_BASE)

    def misshapen(self, tensor_name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> ModelError:
        problem = f"has the shape {list(shape)}, but the model needs {list(wanted)}"
        return _fault(self.source, tensor_name, problem, _CHECK_BASE)

    def check_fit(self, module: str, outputs: int, inputs: int) -> None:
        change = self.changes[module]
        if change.is_table != (module.rpartition(".")[2] in _TABLES):
            raise self.unmatched(change.tensor_name(module))
        if change.shape[1] != inputs:
            raise self.misshapen(change.tensor_name(module), change.down.shape, (change.rank, inputs))
        if change.shape[0] != outputs:
            name = f"{module}.{_ENDINGS['table_up' if change.is_table else 'up']}"
            raise self.misshapen(name, change.up.shape, (outputs, change.rank))


def matched(adapter: Adapter, shapes: Mapping[str, tuple[int, int]]) -> Adapter:
    """The adapter under the model's names, to be applied unmerged. `shapes` has each module's (outputs, inputs).

    A replacement that is outside those modules, such as a norm's, keeps its name: the caller applies or refuses it.
    """
    if adapter.token_rows:
        raise ModelError(
            f"The adapter {adapter.source!r} sets trainable_token_indices, which only merging can apply; "
            "pass it as the model."
        )
    modules = {bare(module): module for module in shapes}
    for module, change in adapter.changes.items():
        if bare(module) not in modules:
            raise adapter.unmatched(change.tensor_name(module))
        adapter.check_fit(module, *shapes[modules[bare(module)]])

    def renamed(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        return f"{modules.get(bare(module), module)}.{leaf}"

    return replace(
        adapter,
        changes={modules[bare(module)]: change for module, change in adapter.changes.items()},
        replacements={renamed(name): tensor for name, tensor in adapter.replacements.items()},
        copied_modules=frozenset(modules.get(bare(module), module) for module in adapter.copied_modules),
    )


def read_adapter(files: AdapterFiles) -> Adapter:
    """The result shares no memory with the files, which may be overwritten afterwards."""
    source, settings = files.source, read_settings(files.settings_path, files.source)
    tensors = _copy_tensors(files)
    factors: dict[str, dict[Role, Tensor]] = defaultdict(dict)
    replacements, copied_modules, token_rows = {}, set(), {}
    for name, tensor in tensors.items():
        if name.role == "token_rows":
            token_rows[name.module] = _token_rows(source, name.module, tensor, settings)
        elif name.role in _ENDINGS:
            factors[name.module][name.role] = tensor
        elif name.role == "copy" or name.plain not in replacements:
            replacements[name.plain] = tensor
            if name.role == "copy" or settings.trains_a_copy_of(name.module):
                copied_modules.add(name.module)
    _check_trained_parts(source, settings, copied_modules, has_token_rows=bool(token_rows))
    changes = {module: _change(source, module, parts, settings) for module, parts in factors.items()}
    digest = _digest(settings, tensors)
    return Adapter(source, digest, changes, replacements, frozenset(copied_modules), token_rows, files.base)


def _check_trained_parts(source: str, settings: AdapterSettings, copied: set[str], *, has_token_rows: bool) -> None:
    if any(settings.token_indices.values()) and not has_token_rows:
        raise ModelError(f"The adapter {source!r} sets trainable_token_indices, but lacks those rows; {_SAVE_AGAIN}.")
    for name in settings.modules_to_save:
        if not any(module.endswith(name) for module in copied):  # no fault if the model has no such module
            logger.warning("The adapter %s has no tensors for %r, which modules_to_save lists.", source, name)


def _fault(source: str, tensor_name: str, problem: str, remedy: str = _SAVE_AGAIN) -> ModelError:
    return ModelError(f"The tensor {tensor_name!r} of the adapter {source!r} {problem}; {remedy}.")


def _copy_tensors(files: AdapterFiles) -> dict[PeftName, Tensor]:
    source = files.source
    tensors: dict[PeftName, Tensor] = {}
    stored_names: dict[tuple[Role, str], str] = {}
    num_for_images = 0
    for path in files.weight_paths:
        for stored_name, tensor in sorted(map_tensors(path).items()):
            name = parse_name(stored_name)
            is_in_checkpoint = files.is_whole_model and not name.is_adapters_own
            if is_in_checkpoint or name.role == "original" or stored_name.endswith(_BUFFERS):
                continue
            if is_for_images(name.module):
                num_for_images += 1
                continue
            if name.role == "base" and (name.leaf not in ("weight", "bias") or ".lora_" in stored_name):
                raise _fault(source, stored_name, "is of a kind that is not supported", "merge the adapter with PEFT")
            if (twin := stored_names.setdefault((name.role, bare(name.plain)), stored_name)) != stored_name:
                raise _fault(source, stored_name, f"is for the same place as {twin!r}")
            if tensor.dtype not in _FLOAT_DTYPES:
                raise _fault(source, stored_name, f"is {tensor.dtype}, not a float of 16 bits or more")
            if tensor.is_meta or tensor.numel() == 0:
                raise _fault(source, stored_name, "has no values", f"gather a sharded model, and {_SAVE_AGAIN}")
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
            if not tensors[name].isfinite().all():
                raise _fault(source, stored_name, "holds NaN or infinity", "use a checkpoint from before that arose")
    if not tensors:
        kind = " for the text model" if num_for_images else ""
        raise ModelError(f"The adapter {source!r} holds no tensors{kind}; {_SAVE_AGAIN}.")
    if num_for_images:
        logger.info("%d tensors of the adapter %s are for images, and have no effect on text.", num_for_images, source)
    if len(adapters := sorted({name.adapter for name in tensors if name.adapter})) > 1:
        raise ModelError(f"{source!r} holds several adapters ({', '.join(adapters)}); {_SAVE_AGAIN}, and name one.")
    return tensors


def _change(source: str, module: str, parts: dict[Role, Tensor], settings: AdapterSettings) -> Change:
    is_table = "table_down" in parts or "table_up" in parts
    roles: list[Role] = ["table_down", "table_up"] if is_table else ["down", "up"]
    roles += ["magnitudes"] if settings.use_dora else []
    roles += ["up_bias"] if settings.lora_bias else []
    for role in sorted(parts.keys() ^ set(roles)):
        problem = "is not one that adapter_config.json provides for" if role in parts else "is missing"
        raise _fault(source, f"{module}.{_ENDINGS[role]}", problem)

    down, up, rank = parts[roles[0]], parts[roles[1]], settings.rank_of(module)
    inputs, outputs = down.shape[-1:], up.shape[:1]
    for role, wanted in zip(roles, [(rank, *inputs), (*outputs, rank), outputs], strict=False):
        if (shape := parts[role].shape) != wanted or not (inputs and outputs):
            problem = f"has the shape {list(shape)}, not the {list(wanted)} of rank {rank} in adapter_config.json"
            raise _fault(source, f"{module}.{_ENDINGS[role]}", problem)
    scale = settings.scale_of(module)
    bias = parts["up_bias"].float() * scale if settings.lora_bias else None
    return Change(down, up.float() * scale, parts.get("magnitudes"), is_table, bias)


def _token_rows(source: str, module: str, rows: Tensor, settings: AdapterSettings) -> TokenRows:
    token_ids = settings.token_ids_of(module)
    if rows.ndim != 2 or len(rows) != len(token_ids):
        problem = f"has the shape {list(rows.shape)}, but trainable_token_indices lists {len(token_ids)} tokens for it"
        raise _fault(source, f"{module}.token_adapter.trainable_tokens_delta", problem)
    return TokenRows(torch.tensor(token_ids), rows)


def _digest(settings: AdapterSettings, tensors: dict[PeftName, Tensor]) -> bytes:
    digest = hashlib.sha256(repr(settings).encode())
    for name, tensor in tensors.items():
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
