"""The settings of compressed-tensors, which llm-compressor writes."""

import re
from dataclasses import replace

from tokenmill.config.entries import Entries
from tokenmill.config.quantisation.settings import (
    block_shape,
    group_size,
    integer_code,
    names,
    one_of,
    pattern,
    section,
    sections,
)
from tokenmill.config.quantisation_scheme import Rule, Scheme

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized")
_LINEAR_CLASSES = ("Linear", "Conv1D")


def rules(settings: Entries) -> list[Rule]:
    settings.require_neutral("transform_config", {})
    sparsity = section(settings, "sparsity_config", settings.get("sparsity_config", default={}))
    if (stored_as := sparsity.get("format", default="dense")) != "dense":  # dense holds its zeros like any weight
        raise settings.error(f"a sparsity_config with format={stored_as!r} is not supported")
    schemes: dict[str, Scheme] = {}
    for group in sections(settings, "config_groups").values():
        if group.get("weights") is not None:
            schemes |= dict.fromkeys(names(group, "targets"), _scheme(group, settings))
    if "Embedding" in schemes:
        raise settings.error("the target 'Embedding' is not supported, as only linear layers may be quantised")
    # The library's order: exact names, then expressions, then classes, each alphabetically.
    targets = sorted(schemes, key=lambda target: (target in _LINEAR_CLASSES, target.startswith("re:"), target))
    ignored = [Rule(_expression(settings, target), None) for target in names(settings, "ignore")]
    return [*ignored, *(Rule(_expression(settings, target), schemes[target]) for target in targets)]


def _expression(settings: Entries, target: str) -> str:
    if target in _LINEAR_CLASSES:
        return ""
    return pattern(settings, target[3:]) if target.startswith("re:") else f"{re.escape(target)}$"


def _scheme(group: Entries, settings: Entries) -> Scheme:
    weights = section(group, "weights", group.get("weights"))
    is_float = one_of(weights, "type", "int", "int", "float") == "float"
    stored_as = _format(group, settings, is_float=is_float)
    if stored_as == "pack-quantized":
        one_of(weights, "type", "int", "int")
        scheme = Scheme("packed_integers", integer_code(weights, "num_bits"))
    elif stored_as == "nvfp4-pack-quantized":
        one_of(weights, "type", "int", "float")
        one_of(weights, "num_bits", None, "4")
        scheme = Scheme("packed_fp4", "fp4")
    elif is_float:
        one_of(weights, "num_bits", "8", "8")
        scheme = Scheme("bytes", "fp8", fp8_inputs=_has_fp8_inputs(group))
    else:
        scheme = Scheme("bytes", integer_code(weights, "num_bits"))
    if is_float:
        weights.require_neutral("symmetric", True)

    implied = "group" if weights.get("group_size") else "tensor"
    strategy = one_of(weights, "strategy", implied, "tensor", "channel", "group", "tensor_group", "block")
    if strategy == "block":
        rows, columns = block_shape(weights, "block_structure")
        scheme = replace(scheme, group_size=columns, block_rows=rows)
    elif strategy.endswith("group"):
        scheme = replace(scheme, group_size=group_size(weights, -1))
    reordered = weights.get("actorder") in (True, "group", "dynamic") and scheme.group_size is not None
    return replace(scheme, symmetric=weights.switch("symmetric", True), reordered=reordered)


def _format(group: Entries, settings: Entries, *, is_float: bool) -> str:
    if group.get("format") is not None:
        return one_of(group, "format", None, *_FORMATS)
    if settings.get("format") != "mixed-precision":
        return one_of(settings, "format", None, *_FORMATS)
    # Early mixed checkpoints leave each group's format to be worked out from its settings.
    if is_float:
        return "nvfp4-pack-quantized" if group.get("weights").get("num_bits") == 4 else "float-quantized"
    return "pack-quantized" if group.get("input_activations") is None else "int-quantized"


def _has_fp8_inputs(group: Entries) -> bool:
    inputs = section(group, "input_activations", group.get("input_activations", default={}))
    return bool(inputs.get("type") == "float" and inputs.get("num_bits", default=8) == 8)
