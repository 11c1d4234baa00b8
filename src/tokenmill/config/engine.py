"""From the user's arguments to everything that an engine knows before it reads the weights."""

import copy
from dataclasses import dataclass
from pathlib import Path

from tokenmill.config.adapter import AdapterFiles
from tokenmill.config.entries import Entries
from tokenmill.config.environment import switch
from tokenmill.config.files import NAMED_TEMPLATES, ModelFiles, locate
from tokenmill.config.generation import GenerationConfig, generation_config
from tokenmill.config.json_file import read_json
from tokenmill.config.model import ModelConfig
from tokenmill.config.model_json import Overrides, config_entries, model_config, report_idle_overrides
from tokenmill.config.options import EngineArgs
from tokenmill.config.quantisation import with_quantisation
from tokenmill.config.variables import check_environment
from tokenmill.errors import ModelError, ValidationError
from tokenmill.logs import logger

_TOKENIZER_SETTINGS = (
    "config.json",  # its model_type picks the tokenizer's class when nothing else does
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"))


@dataclass(frozen=True)
class EngineConfig:
    args: EngineArgs
    model: ModelConfig
    files: ModelFiles
    tokenizer_folder: Path | None  # holds the tokenizer and its templates; None with skip_tokenizer_init
    generation: GenerationConfig
    adapter: AdapterFiles | None = None  # to be merged into the weights in `files`


def resolve(args: EngineArgs) -> EngineConfig:
    """Find the model and check it against the arguments. Downloads the small files only."""
    check_environment()
    overrides = _overrides(args)
    files = _locate(args.model, args.revision, args)
    config = _read_config(files, overrides)
    model = with_quantisation(model_config(config), config, files, args.quantization)
    _check_max_model_len(args.max_model_len, model)
    generation = _read_generation(files, config, model, args)
    if isinstance(overrides, dict):
        report_idle_overrides(config, overrides)
    tokenizer_folder = None if args.skip_tokenizer_init else _fetch_tokenizer(files, args)
    return EngineConfig(copy.copy(args), model, files, tokenizer_folder, generation)


def _overrides(args: EngineArgs) -> Overrides:
    rotary = {name: value for name in ("rope_scaling", "rope_theta") if (value := getattr(args, name))}
    if not rotary:
        return args.hf_overrides
    if callable(args.hf_overrides) or rotary.keys() & (args.hf_overrides or {}).keys():
        name = next(iter(rotary))
        raise ValidationError(f"{name} and hf_overrides may disagree; set it in hf_overrides alone.", parameter=name)
    return (args.hf_overrides or {}) | rotary


def _locate(source: str, revision: str | None, args: EngineArgs) -> ModelFiles:
    files = locate(source, revision=revision, download_dir=args.download_dir, token=args.hf_token)
    if files.snapshot is None and revision not in (None, "main"):
        logger.info("The revision %r is ignored: %s is a folder.", revision, source)
    return files


def _read_config(files: ModelFiles, overrides: Overrides) -> Entries:
    if "adapter_config.json" in files.names:
        raise ModelError(
            f"{files.source!r} holds a PEFT adapter (adapter_config.json), and adapters are not supported; "
            "merge it into its base model with merge_and_unload() and save the result in a new folder."
        )
    if "config.json" not in files.names:
        found = " (GGUF files are not supported)" if any(name.endswith(".gguf") for name in files.names) else ""
        raise ModelError(f"{files.source!r} has no config.json{found}; name a model in the format of transformers.")
    (path,) = files.fetch(["config.json"])
    return config_entries(read_json(path), overrides, files.source)


def _check_max_model_len(length: int | None, model: ModelConfig) -> None:
    if length is None or length <= model.context_length:
        return
    problem = f"max_model_len={length} is beyond the model's context of {model.context_length} tokens"
    if model.rotary is None:
        remedy = "lower it, as the model has learned no further positions"
    elif switch("ALLOW_LONG_MAX_MODEL_LEN"):
        logger.warning("%s; expect poor text past that point.", problem)
        return
    else:
        remedy = "lower it, or set TOKENMILL_ALLOW_LONG_MAX_MODEL_LEN=1 and expect poor text past that point"
    raise ValidationError(f"{problem}; {remedy}.", parameter="max_model_len")


def _read_generation(files: ModelFiles, config: Entries, model: ModelConfig, args: EngineArgs) -> GenerationConfig:
    model_files = [_generation_entries(files), config] if "generation_config.json" in files.names else [config]
    if args.generation_config == "auto":
        defaults = model_files[0]
    elif args.generation_config in ("vllm", "tokenmill"):
        defaults = None
    else:
        defaults = _generation_entries(_locate(args.generation_config, None, args))
    return generation_config(
        model_files=model_files,
        defaults=defaults,
        overrides=args.override_generation_config or {},
        vocab_size=model.vocab_size,
    )


def _generation_entries(files: ModelFiles) -> Entries:
    if "generation_config.json" not in files.names:
        raise ModelError(f"{files.source!r} has no generation_config.json; set generation_config to a folder with one.")
    (path,) = files.fetch(["generation_config.json"])
    origin = f"the generation_config.json of {files.source!r}"
    return Entries(read_json(path), origin, "correct it with override_generation_config")


def _fetch_tokenizer(files: ModelFiles, args: EngineArgs) -> Path:
    if args.tokenizer not in (None, args.model) or args.tokenizer_revision not in (None, args.revision):
        files = _locate(args.tokenizer or args.model, args.tokenizer_revision, args)
    vocabulary = next((names for names in _VOCABULARIES if files.names.issuperset(names)), None)
    if vocabulary is None:
        raise ModelError(
            f"{files.source!r} has neither tokenizer.json nor vocab.json with merges.txt; "
            "set tokenizer to a repository or folder that has, or pass skip_tokenizer_init=True."
        )
    settings = [name for name in files.names if name in _TOKENIZER_SETTINGS or name.startswith(f"{NAMED_TEMPLATES}/")]
    files.fetch([*vocabulary, *sorted(settings)])
    return files.folder
