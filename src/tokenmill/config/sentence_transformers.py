"""The files that sentence-transformers saves beside a model, in the spellings of its versions 2 to 6."""

import json
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple, get_args

from tokenmill import checks
from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.files import ModelFiles
from tokenmill.config.json_file import read_json
from tokenmill.config.pooler import Dense, Function, Mode, Pooler
from tokenmill.errors import ModelError

_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
_OLD_MODE_KEYS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_FUNCTIONS: dict[str, Function] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
}
_LONGEST_NAME = 255  # of a file, in bytes
_PROMPTS = kinds.Kind(
    "a dict of strings",
    lambda value: {name: checks.text("", text or "") for name, text in kinds.MAPPING.normalise(value).items()},
)
_REMEDY = "use another model, or a copy without that setting"


class _Module(NamedTuple):
    kind: str  # the class's name; its whole path if it is not one of sentence-transformers' own
    folder: PurePosixPath


def has_pooling_module(files: ModelFiles) -> bool:
    return any(module.kind == "Pooling" for module in _modules(files))


def with_embedding_modules(pooler: Pooler, files: ModelFiles) -> Pooler:
    """`pooler` is the bare model's, whose width is that of its hidden states."""
    modules = _modules(files)
    if [module.kind for module in modules] in ([], ["Transformer"]):
        return pooler
    if [module.kind for module in modules[:2]] != ["Transformer", "Pooling"] or modules[0].folder.parts:
        raise _unsupported(files, modules)
    pooling = _entries(files, modules[1].folder / "config.json", required=True)
    modes = _modes(pooling)
    width, dense, normalizes = len(modes) * pooler.width, [], False
    for module in modules[2:]:
        if module.kind not in ("Dense", "Normalize"):
            raise _unsupported(files, modules)
        config = _entries(files, module.folder / "config.json", required=module.kind == "Dense")
        config.require_neutral("module_input_name", "sentence_embedding")
        config.require_neutral("module_output_name", "sentence_embedding")
        if module.kind == "Dense":
            dense.append(replace(_dense(config, width, files, module.folder), normalizes_inputs=normalizes))
            width = dense[-1].outputs
        normalizes = module.kind == "Normalize"
    cut = _entries(files, _SETTINGS).get("truncate_dim", kinds.POSITIVE)
    return replace(
        _with_text_settings(pooler, files),
        tasks=pooler.tasks if len(modes) == 1 else ("embed",),
        modes=modes,
        width=width,
        dense=tuple(dense),
        activated=normalizes,
        pools_prompt=pooling.switch("include_prompt", True),
        dimensions=cut and min(cut, width),
        allowed_dimensions=None if cut else pooler.allowed_dimensions,
    )


def with_cross_encoder_settings(pooler: Pooler, files: ModelFiles, config: Entries) -> Pooler:
    modules, settings = _modules(files), _entries(files, _SETTINGS)
    if has_pooling_module(files):
        raise ModelError(f"{files.source!r} gives embeddings, and has no classes; remove convert and task.")
    if [module.kind for module in modules] not in ([], ["Transformer"]):
        raise _unsupported(files, modules)
    # Where versions 6, 4 and 2 write it.
    within = Entries(config.get("sentence_transformers", kinds.MAPPING, {}), config.origin, config.remedy)
    places = (settings, "activation_fn"), (within, "activation_fn"), (config, "sbert_ce_default_activation_function")
    activation = next(filter(None, (_function(*place) for place in places)), pooler.activation)
    if modules:
        pooler = _with_text_settings(pooler, files)
    elif pooler.encoder and pooler.width == 1:  # the older cross-encoders have none of those files
        pooler = replace(pooler, max_length=_tokenizers_length(files))
    return replace(pooler, activation=activation)


def _tokenizers_length(files: ModelFiles) -> int | None:
    length = _entries(files, "tokenizer_config.json").get("model_max_length", kinds.POSITIVE_NUMBER)
    return int(length) if length and length < 2**31 else None  # a tokenizer with no limit writes 1e30


def _with_text_settings(pooler: Pooler, files: ModelFiles) -> Pooler:
    name = next((name for name in _TRANSFORMER_FILES if name in files.names), _TRANSFORMER_FILES[0])
    transformer, settings = _entries(files, name), _entries(files, _SETTINGS)
    settings.require_neutral("model_type", "SentenceTransformer", "CrossEncoder")
    transformer.require_neutral("transformer_task", "feature-extraction", "sequence-classification")
    outputs = ("last_hidden_state", "logits")
    plain_text = [{"text": {"method": "forward", "method_output_name": output}} for output in outputs]
    transformer.require_neutral("modality_config", *plain_text)
    for key in ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"):
        transformer.require_neutral(key)
    for key in ("processing_kwargs", "processor_kwargs", "tokenizer_args", "config_kwargs", "config_args"):
        transformer.require_neutral(key, {})

    prompts = settings.get("prompts", _PROMPTS, {})
    default = settings.get("default_prompt_name", kinds.TEXT)
    if default not in (None, *prompts):
        raise settings.error("default_prompt_name must be one of the names in prompts")
    return replace(
        pooler,
        max_length=transformer.get("max_seq_length", kinds.POSITIVE, _tokenizers_length(files)),
        lower_case=transformer.switch("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
    )


def _modes(pooling: Entries) -> tuple[Mode, ...]:
    known = get_args(Mode)
    if (named := pooling.get("pooling_mode", kinds.NAMES)) is None:
        keys = zip(known, _OLD_MODE_KEYS, strict=True)
        named = [mode for mode, key in keys if pooling.switch(f"pooling_mode_{key}", False)] or ["mean"]
    if not named or not set(named) <= set(known):
        raise pooling.error(f"pooling_mode must be made of {', '.join(known)}, not {named}")
    return tuple(named)


def _dense(config: Entries, inputs: int, files: ModelFiles, folder: PurePosixPath) -> Dense:
    config.require_neutral("use_residual", False)
    if config.count("in_features", inputs) != inputs:
        raise config.error(f"in_features must be {inputs}, which the module before it gives")
    names = [str(folder / name) for name in ("model.safetensors", "pytorch_model.bin")]
    if (file := next((name for name in names if _has(files, name)), None)) is None:
        raise ModelError(f"{files.source!r} lacks {names[0]}; download or copy it again.")
    function = _function(config, "activation_function") or "tanh"
    return Dense("linear", inputs, config.count("out_features", inputs), config.switch("bias", True), function, file)


def _function(config: Entries, key: str) -> Function | None:
    if (path := config.get(key, kinds.TEXT)) is None:
        return None
    package, _, name = path.rpartition(".")
    if not package.startswith("torch.nn") or name not in _FUNCTIONS:
        raise config.error(f"{key}={path!r} is not supported, but only torch's {', '.join(_FUNCTIONS)}")
    return _FUNCTIONS[name]


def _modules(files: ModelFiles) -> list[_Module]:
    if _MODULES not in files.names:
        return []
    (path,) = files.fetch([_MODULES])
    try:
        modules = [_module(entry) for entry in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ModelError(
            f"{path} must list modules, each with a type and a path within the model; "
            "mend it and save it as UTF-8, or download it again."
        ) from None
    return modules


def _module(entry: dict[str, Any]) -> _Module:
    kind, folder = entry["type"], PurePosixPath(entry["path"])
    is_plain = f"{kind}{folder}".isprintable() and len(bytes(folder)) <= _LONGEST_NAME
    if not is_plain or folder.is_absolute() or ".." in folder.parts:
        raise ValueError
    return _Module(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder)


def _unsupported(files: ModelFiles, modules: list[_Module]) -> ModelError:
    names = [module.kind for module in modules]
    remedy = "use a model with a Transformer at its root, then Pooling, then only Dense and Normalize"
    if "LogitScore" in names:
        remedy = "name its tokens with classifier_from_token in hf_overrides, as for Qwen3-Reranker"
    return ModelError(f"The {_MODULES} of {files.source!r} lists {', '.join(names)}, which is not supported; {remedy}.")


def _has(files: ModelFiles, name: str) -> bool:
    return name in files.names or files.on_disk(name)  # a folder's names leave its subfolders out


def _entries(files: ModelFiles, name: str | PurePosixPath, *, required: bool = False) -> Entries:
    values = read_json(files.fetch([str(name)])[0]) if required or _has(files, str(name)) else {}
    return Entries(values, f"the {name} of {files.source!r}", _REMEDY)
