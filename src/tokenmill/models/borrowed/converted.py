"""Checkpoints whose tensors transformers renames or merges as it loads them, such as most with experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from tokenmill.config.borrowed import refusal
from tokenmill.config.engine import EngineConfig
from tokenmill.config.text_files import plain_folder
from tokenmill.errors import ModelError
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.selection import select_weight_files
from tokenmill.weights.window import StackShape, Window

_USE_SAFETENSORS = {"safetensors": True, "pt": False}


def needs_conversion(model: Any, checkpoint: Checkpoint) -> bool:
    if not checkpoint.names:  # dummy weights have every name
        return False
    rules = get_model_conversion_mapping(model, add_legacy=False)
    if any(rule.rename_source_key(name)[1] is not None for rule in rules for name in checkpoint.names):
        return True
    ties = getattr(model, "all_tied_weights_keys", {})
    return not all(
        name in checkpoint.names or name in ties or checkpoint.has_matrix(name.removesuffix(".weight"))
        for name in model.state_dict()
    )


def converted(model_class: Any, their_config: Any, dtype: torch.dtype, config: EngineConfig) -> dict[str, Tensor]:
    """What from_pretrained makes of the files. Tensors that it leaves as they are stay mapped, and are not copied."""
    shape, source, folder = config.model, config.files.source, config.files.folder
    unusable = {"a quantised checkpoint": shape.quantisation, "an adapter": config.adapter}
    for what, is_used in (unusable | {"enable_lora": config.args.enable_lora}).items():
        if is_used:
            raise refusal(shape.family, f"{what} needs tensors that bear the names of the model's parameters")
    config.files.fetch(select_weight_files(config.files, config.args.load_format).names)
    loaded, report = model_class.from_pretrained(
        plain_folder({name: folder / name for name in config.files.names if config.files.on_disk(name)}, folder),
        config=their_config,
        dtype=dtype,
        use_safetensors=_USE_SAFETENSORS.get(config.args.load_format),
        attn_implementation="eager",
        local_files_only=True,
        output_loading_info=True,
    )
    for key, problem in {"missing_keys": "lack", "unexpected_keys": "hold, with no place for it,"}.items():
        if report[key]:
            raise ModelError(
                f"The weights of {source!r} {problem} the tensor {min(report[key])!r}; "
                "check that every shard is there and that config.json belongs to them."
            )
    return dict(loaded.state_dict())


class ConvertedCheckpoint(Checkpoint):
    """It lets go of each matrix as it is read. Vectors may be read twice."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.device = torch.device("cpu")
        self.names = frozenset(tensors)
        self.num_parameters = sum(tensor.numel() for tensor in tensors.values())
        self._tensors = tensors

    def read(self, name: str, shape: Sequence[int], rows: range | None = None) -> Tensor:
        assert rows is None
        return self._tensors.pop(name) if len(shape) > 1 else self._tensors[name]

    def read_matrix(
        self, module: str, outputs: int, inputs: int, *, transposed: bool = False, window: Window | None = None
    ) -> Tensor:
        assert not transposed and window is None
        return self.read(f"{module}.weight", (outputs, inputs))

    def read_stack(self, name: str, shape: StackShape, experts: range, *, transposed: bool = False) -> Tensor:
        raise NotImplementedError("transformers' experts are parameters like any other")

    def unread(self) -> list[str]:
        return []

    def close(self, *, complete: bool = False) -> None:
        self._tensors = {}
