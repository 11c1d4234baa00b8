"""The config of a *borrowed* model: one whose layers are transformers' own, or its repository's.

This settles only what the front must know. Windows and heads are what the layers turn out to use, once loaded.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.checks import one_line
from tokenmill.config.entries import Entries
from tokenmill.config.families.common import MAX_LAYERS, checkpoint_dtype
from tokenmill.config.files import ModelFiles, locate
from tokenmill.config.model import Borrowed, ModelConfig
from tokenmill.config.model_json import ConfigEntries
from tokenmill.config.options import EngineArgs, is_deterministic
from tokenmill.config.parallel import uses_ray
from tokenmill.errors import ModelError, TokenmillError, ValidationError

OLDEST_TRANSFORMERS = (5, 17)
CONFIG_CLASS, MODEL_CLASS = "AutoConfig", "AutoModelForCausalLM"  # as auto_map names them
_LAYER_TYPES = ("full_attention", "sliding_attention", "attention")
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3_text", "gemma3n_text", "glm4")
_OUR_CHOICES = ("quantization_config", "attn_implementation", "experts_implementation")
_ROTARY_KEYS = ("rope_theta", "partial_rotary_factor")
# Settings that act only on long sequences or on transformers' own cache, where no check at start could see them.
_UNSEEN = {
    ("attn_temperature_tuning", True): "it scales queries by their place in the batch",
    ("recurrent_kv_cache_mode", "last_loop"): "its loops read each other's cache",
}


def refusal(model_type: object, reason: str) -> ModelError:
    return ModelError(
        f"The model type {model_type!r} cannot run on transformers' layers: {reason}; "
        "use another model, or add a family for it with ModelRegistry.register_model."
    )


def borrowed_config(config: ConfigEntries, files: ModelFiles, args: EngineArgs) -> ModelConfig:
    model_type = config.get("model_type")
    _check_transformers(config)
    _check_arguments(args, model_type)
    values = with_changes(config.stored, config.changes, config)
    values = {key: value for key, value in values.items() if key.lstrip("_") not in _OUR_CHOICES}
    try:
        borrowed = Borrowed(json.dumps(values, default=vars), _remote_code(config, files, args))
        theirs, model_class = transformers_classes(borrowed)
        unchanged = type(theirs).from_dict(_decoded(json.dumps(config.stored))) if config.changes else theirs
        config.keys_read |= {key for key in config.changes if hasattr(unchanged, key)}
        config.keys_read |= {"rope_scaling", *_ROTARY_KEYS} if hasattr(unchanged, "rope_parameters") else set()
        _check_kind(theirs, model_class, config)
        return replace(_shape(theirs.get_text_config(), config), borrowed=borrowed)
    except TokenmillError:
        raise
    except Exception as error:  # their validators and a repository's code may raise anything
        raise refusal(model_type, f"reading its config raised {type(error).__name__} ({one_line(error)})") from error


def transformers_classes(borrowed: Borrowed) -> tuple[Any, Any]:
    """transformers' config object, and the class of the model."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    values = _decoded(borrowed.config_json)
    remote = {role: get_class_from_dynamic_module(name, folder) for role, folder, name in borrowed.remote_code}
    config = (remote.get(CONFIG_CLASS) or transformers.CONFIG_MAPPING[values["model_type"]]).from_dict(values)
    model_class = remote.get(MODEL_CLASS) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_class is None:
        raise refusal(values.get("model_type"), "transformers has no causal language model of that type")
    if "text_config" in config.sub_configs and model_class.config_class is config.sub_configs["text_config"]:
        config = config.get_text_config()
    return config, model_class


def _decoded(text: str) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return json.loads(text, object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each)


def _check_transformers(config: Entries) -> None:
    what = f"In {config.origin}, model_type {config.get('model_type')!r} needs transformers' own layers"
    try:
        import transformers
    except ImportError:
        raise ModelError(f"{what}; run `pip install 'tokenmill[transformers]'`.") from None
    if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST_TRANSFORMERS:
        raise ModelError(
            f"{what}, of version {'.'.join(map(str, OLDEST_TRANSFORMERS))} or later, and {transformers.__version__} "
            "is installed; run `pip install --upgrade 'tokenmill[transformers]'`."
        )


def _check_arguments(args: EngineArgs, model_type: object) -> None:
    refused = {
        "tensor_parallel_size": args.tensor_parallel_size > 1,
        "pipeline_parallel_size": args.pipeline_parallel_size > 1,
        "distributed_executor_backend": uses_ray(args),
        "deterministic": is_deterministic(args),
    }
    if name := next((name for name, is_set in refused.items() if is_set), None):
        raise ValidationError(
            f"{name} is not supported for {model_type!r}, which runs on transformers' layers; remove it.",
            parameter=name,
        )


def with_changes(stored: Mapping[str, Any], changes: Mapping[str, Any], config: Entries) -> dict[str, Any]:
    """transformers would pass over an older spelling beside rope_parameters, or lose the rest of them to it."""
    values = {**stored, **changes}
    if isinstance(text := stored.get("text_config"), dict) and isinstance(changes.get("text_config"), dict):
        values["text_config"] = with_changes(text, changes["text_config"], config)
    parameters = stored.get("rope_parameters")
    if not isinstance(parameters, dict) or changes.keys().isdisjoint(
        ["rope_parameters", "rope_scaling", *_ROTARY_KEYS]
    ):
        return values
    if any(isinstance(each, dict) for each in parameters.values()):
        if changes.keys() & {"rope_scaling", *_ROTARY_KEYS}:
            raise config.error("each type of layer has its own rope_parameters, so an override must replace those")
        return values
    scaling = changes.get("rope_scaling", values["rope_parameters"]) or {}
    kept = {key: parameters[key] for key in _ROTARY_KEYS if key in parameters}
    values["rope_parameters"] = kept | scaling | {key: changes[key] for key in _ROTARY_KEYS if key in changes}
    values.pop("rope_scaling", None)
    return values


def _remote_code(config: Entries, files: ModelFiles, args: EngineArgs) -> tuple[tuple[str, str, str], ...]:
    """Downloads it, if it is needed and allowed. As in transformers, code that is trusted comes before its own."""
    import transformers

    model_type, auto_map = config.get("model_type"), config.get("auto_map", default={})
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    if MODEL_CLASS not in auto_map or (is_known and not args.trust_remote_code):
        if is_known:
            return ()
        raise ModelError(
            f"In {config.origin}, model_type {model_type!r} is known neither to Tokenmill nor to transformers "
            f"{transformers.__version__}; upgrade transformers, or add a family with ModelRegistry.register_model."
        )
    if not args.trust_remote_code:
        raise ModelError(
            f"{files.source!r} needs code from its repository ({auto_map[MODEL_CLASS]}), which has not been run; "
            "read it, and pass trust_remote_code=True (--trust-remote-code) if you trust it."
        )
    code = []
    for role in auto_map.keys() & {CONFIG_CLASS, MODEL_CLASS}:
        source, _, name = auto_map[role].rpartition("--")
        home = files
        if source or args.code_revision:
            source = source or files.source
            home = locate(source, revision=args.code_revision, download_dir=args.download_dir, token=args.hf_token)
        home.fetch(each for each in home.names if each.endswith(".py"))
        code.append((role, str(home.folder), name))
    return tuple(sorted(code))


def _check_kind(theirs: Any, model_class: Any, config: Entries) -> None:
    model_type, text, name = config.get("model_type"), theirs.get_text_config(), model_class.__name__
    architectures = [str(each).lower() for each in config.get("architectures") or [name]]
    is_text_part = "text_config" in config.values and architectures[0].endswith("forconditionalgeneration")
    if name.lower() not in architectures and not is_text_part:
        hint = ", unless trust_remote_code=True lets its repository's code run" if "auto_map" in config.values else ""
        raise refusal(model_type, f"the architecture {config.get('architectures')[0]!r} is not {name}{hint}")
    if config.get("is_encoder_decoder") or getattr(text, "add_cross_attention", False):
        raise refusal(model_type, "it has cross-attention")
    if others := sorted(set(getattr(text, "layer_types", None) or ()).difference(_LAYER_TYPES)):
        raise refusal(model_type, f"it has layers of the type {others[0]!r}")
    if getattr(model_class, "_is_stateful", False) and not getattr(text, "layer_types", None):
        raise refusal(model_type, "it has recurrent layers")
    for (key, value), reason in _UNSEEN.items():
        if (found := getattr(text, key, None)) == value or (value is True and found):
            raise refusal(model_type, f"{reason} ({key})")


def _shape(text: Any, config: Entries) -> ModelConfig:
    """But for the vocabulary, the hidden size and the context, these sizes serve only to estimate memory."""
    values = text.to_dict()

    def size(*keys: str, default: int | None = None) -> int:
        found = (values.get(text.attribute_map.get(key, key)) or getattr(text, key, None) for key in keys)
        if value := next((each for each in found if isinstance(each, int) and each > 0), default):
            return value
        raise refusal(config.get("model_type"), f"its config has no {keys[0]}, as if it had ALiBi or no attention")

    hidden, layers, heads = size("hidden_size"), size("num_hidden_layers"), size("num_attention_heads")
    if layers > MAX_LAYERS:  # their code would build them all before a tensor is missed
        raise config.error(f"num_hidden_layers must be at most {MAX_LAYERS}, not {layers}")
    positions = size("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")
    return ModelConfig(
        family=str(config.get("model_type")),
        vocab_size=size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=size("intermediate_size", "ffn_dim", default=4 * hidden),
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=size("num_key_value_heads", default=heads),
        head_size=size("head_dim", default=hidden // heads),
        context_length=_context_length(positions, values.get("rope_parameters") or values.get("rope_scaling") or {}),
        activation="silu",
        norm_eps=0.0,
        tie_word_embeddings=bool(getattr(text, "tie_word_embeddings", False)),
        checkpoint_dtype=checkpoint_dtype(config),
        windows=(None,) * layers,
        fits_float16=text.model_type not in _OVERFLOW_FLOAT16,
    )


def _context_length(positions: int, rotary: dict[str, Any]) -> int:
    """Past this, dynamic scaling and LongRoPE would rotate each sequence by the longest one in its step."""
    if by_layer_type := [each for each in rotary.values() if isinstance(each, dict)]:
        return min(_context_length(positions, each) for each in by_layer_type)
    scaling = rotary.get("rope_type") or rotary.get("type")
    trained = int(rotary.get("original_max_position_embeddings") or positions)
    if scaling in ("longrope", "su"):
        return min(positions, trained)
    return max(positions, int(trained * (rotary.get("factor") or 1))) if scaling == "yarn" else positions
