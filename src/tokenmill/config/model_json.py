"""config.json into a ModelConfig: apply the user's overrides, find the family, and refuse what cannot run rightly."""

import copy
import difflib
import re
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

from tokenmill.config import encoders, kinds
from tokenmill.config.entries import Entries
from tokenmill.config.families import FAMILIES, Family
from tokenmill.config.model import MAX_HEAD_SIZE, ModelConfig
from tokenmill.config.registry import read_with_plugin
from tokenmill.config.rotary import flatten_rotary
from tokenmill.errors import ModelError, ValidationError
from tokenmill.logs import logger

# How the names of a family's classes end, where they can pool.
_POOLING_CLASSES = "(Text)?(Model|ForMaskedLM|ForPreTraining|ForSequenceClassification|ForTokenClassification)"

Overrides = dict[str, Any] | Callable[[Any], Any] | None


class _Attributes(SimpleNamespace):
    """What a function in hf_overrides gets in place of transformers' config object."""

    def update(self, values: dict[str, Any]) -> None:
        vars(self).update(values)


class ConfigEntries(Entries):
    """The entries of config.json with the overrides applied, each under one spelling."""

    stored: dict[str, Any]  # as they are spelt in the file
    changes: dict[str, Any]  # and in the overrides


def config_entries(values: dict[str, Any], overrides: Overrides, source: str) -> ConfigEntries:
    stored = values
    if callable(overrides):
        attributes = _Attributes(**copy.deepcopy(values))
        result = overrides(attributes)
        if result is not None and not hasattr(result, "__dict__"):
            raise ValidationError("A function in hf_overrides must return the config it got.", parameter="hf_overrides")
        values, overrides = vars(result or attributes), None
    config = ConfigEntries(
        _overridden(values, overrides or {}),
        origin=f"the config.json of {source!r}",
        remedy="use another checkpoint or, if the entry is a mistake, correct it with hf_overrides",
    )
    config.stored = stored
    config.changes = overrides or {key: value for key, value in values.items() if value != stored.get(key)}
    return config


def _overridden(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Overrides of text_config change its entries, and do not replace it."""
    values, overrides = _one_spelling(values), _one_spelling(overrides)
    text, changes = values.get("text_config"), overrides.get("text_config")
    if isinstance(text, dict) and isinstance(changes, dict):
        overrides["text_config"] = _overridden(text, changes)
    return values | overrides


def _one_spelling(values: dict[str, Any]) -> dict[str, Any]:
    values = flatten_rotary(values)
    if isinstance(text := values.get("text_config"), dict):
        if "eos_token_id" in text:
            values["eos_token_id"] = values.get("eos_token_id") or text["eos_token_id"]
        if text.get("pad_token_id") is not None:  # a classifier goes by the text model's
            values["pad_token_id"] = text["pad_token_id"]
    if "torch_dtype" in values:
        older = values.pop("torch_dtype")
        values["dtype"] = values.get("dtype") or older
    return values


def architectures_of(config: Entries) -> list[Any]:
    architectures = config.get("architectures") or []
    if not isinstance(architectures, list):
        raise config.error("architectures must be a list of class names")
    return architectures


def is_built_in(config: Entries) -> bool:
    """Not so a repository's own model that only bears a family's model_type."""
    model_type, auto_map = config.get("model_type"), config.get("auto_map", kinds.MAPPING, {})
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        return encoders.is_encoder(config)
    names = [str(name).lower() for name in architectures_of(config)]
    return "AutoModelForCausalLM" not in auto_map or not names or FAMILIES[model_type].architecture.lower() in names


def model_config(config: Entries, *, pools: bool = False, plugin: str | None = None) -> ModelConfig:
    read = _family(config, pools).read if plugin is None else partial(read_with_plugin, plugin)
    config.require_neutral("is_causal", not encoders.is_encoder(config))
    config.require_neutral("is_encoder_decoder", False)
    config.require_neutral("pruned_heads", {})

    model = read(config)
    if "per_layer_config" not in config.keys_read:
        config.require_neutral("per_layer_config", {})
    for num_kv_heads, head_size in filter(None, [(model.num_kv_heads, model.head_size), model.full_heads]):
        if head_size % 2 or head_size > MAX_HEAD_SIZE:
            raise config.error(f"the head size is {head_size}, but it must be even and at most {MAX_HEAD_SIZE}")
        if model.num_heads % num_kv_heads:
            raise config.error(
                f"num_attention_heads ({model.num_heads}) is not a multiple of num_key_value_heads ({num_kv_heads})"
            )
    return model


def _family(config: Entries, pools: bool) -> Family:
    model_type, architectures = config.get("model_type"), architectures_of(config)
    family = FAMILIES.get(model_type) if isinstance(model_type, str) else None
    if encoders.is_encoder(config):
        if not pools:
            raise ModelError(
                f"In {config.origin}, model_type {model_type!r} is an encoder, which cannot generate text; "
                "pass runner='pooling', or use another model."
            )
        family = Family(f"{encoders.ENCODERS[model_type][0]}Model", encoders.read_shape)
    if family is None:
        raise ModelError(
            f"In {config.origin}, model_type {model_type!r} with architectures {architectures!r} is not supported "
            f"{'for pooling' if pools else 'without transformers'}; "
            f"use a model of one of these types: {', '.join([*FAMILIES, *encoders.ENCODERS])}."
        )
    stem = re.sub("(ForCausalLM|ForConditionalGeneration|LMHeadModel|Model)$", "", family.architecture)
    if pools and any(re.fullmatch(stem + _POOLING_CLASSES, str(name), re.IGNORECASE) for name in architectures):
        return family
    if architectures and family.architecture.lower() not in (str(name).lower() for name in architectures):
        wanted = f"{stem}Model or {stem}ForSequenceClassification" if pools else family.architecture
        raise ModelError(
            f"In {config.origin}, the architecture {architectures[0]!r} is not supported; "
            f"use a checkpoint of {wanted}, the {model_type} model that {'pools' if pools else 'generates text'}."
        )
    return family


def report_idle_overrides(config: Entries, overridden: Iterable[str]) -> None:
    """Say which overrides nothing has read, since a misspelt one would otherwise pass for applied."""
    for key in sorted(_one_spelling(dict.fromkeys(overridden)).keys() - config.keys_read):
        nearest = difflib.get_close_matches(key, config.keys_read, 1, 0.8)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
        logger.warning("hf_overrides[%r] has no effect on this model%s", key, hint)
