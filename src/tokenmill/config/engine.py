"""From the user's arguments to everything that an engine knows before it reads the weights."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokenmill.config import draft_model, multi_token
from tokenmill.config.adapted_model import report_unused_config, with_adapter
from tokenmill.config.adapter import AdapterFiles, Base
from tokenmill.config.borrowed import borrowed_config
from tokenmill.config.entries import Entries
from tokenmill.config.environment import switch
from tokenmill.config.files import ModelFiles, locate
from tokenmill.config.generation import GenerationConfig, generation_config
from tokenmill.config.json_file import read_json
from tokenmill.config.model import ModelConfig
from tokenmill.config.model_json import (
    ConfigEntries,
    Overrides,
    architectures_of,
    config_entries,
    is_built_in,
    model_config,
    report_idle_overrides,
)
from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import check_parallel
from tokenmill.config.pooling import choose_purpose, with_pooler
from tokenmill.config.quantisation import with_quantisation
from tokenmill.config.registry import find_plugin
from tokenmill.config.sources import Sources, find_sources
from tokenmill.config.speculative_options import SpeculativeArgs, speculative_args
from tokenmill.config.structured_options import check_structured
from tokenmill.config.tokenizer_folder import fetch_tokenizer
from tokenmill.config.variables import check_environment
from tokenmill.config.vision import Blind, VisionConfig, read_vision
from tokenmill.errors import ModelError, ValidationError
from tokenmill.logs import logger


@dataclass(frozen=True)
class EngineConfig:
    args: EngineArgs
    model: ModelConfig
    files: ModelFiles
    tokenizer_folder: Path | None  # holds the tokenizer and its templates; None with skip_tokenizer_init
    generation: GenerationConfig
    adapter: AdapterFiles | None = None  # to be merged into the weights in `files`
    speculation: SpeculativeArgs | None = None
    draft: "EngineConfig | None" = None  # the draft model, if that is the method
    replica: int = 0  # which of data_parallel_size this is
    vision: VisionConfig | None = None  # None where images are refused
    why_blind: str = "this model takes only text"
    entries: ConfigEntries | None = field(default=None, compare=False, repr=False)  # of config.json; only in a front

    @property
    def drafts_by_head(self) -> bool:
        return self.speculation is not None and self.speculation.method == "mtp"

    def require_vision(self, parameter: str) -> VisionConfig:
        if self.vision is None:
            raise ValidationError(f"{parameter} is not supported: {self.why_blind}.", parameter=parameter)
        return self.vision

    def eos_token_ids(self, of_tokenizer: int | None) -> frozenset[int]:
        own = [of_tokenizer] if of_tokenizer is not None and of_tokenizer < self.model.vocab_size else []
        return frozenset([*self.generation.eos_token_ids, *own])


def resolve(args: EngineArgs) -> EngineConfig:
    """Find the model and check it against the arguments. Downloads the small files only."""
    check_environment()
    check_structured(args)
    speculation = speculative_args(args)
    config = replace(_resolve_model(args), speculation=speculation)
    check_parallel(args, config.model, has_draft_model=speculation is not None and speculation.method == "draft_model")
    if speculation is not None and config.model.pooler is not None:
        raise ValidationError(
            "speculative_config is not supported with a pooling model, which draws no tokens; remove it.",
            parameter="speculative_config",
        )
    if config.drafts_by_head:
        multi_token.check(config.model, num_stages=args.pipeline_parallel_size)
    if speculation is None or speculation.method != "draft_model":
        return config
    try:
        draft = _resolve_model(draft_model.arguments(speculation, args))
    except ValidationError as error:
        raise ValidationError(f"speculative_config: {error}", parameter="speculative_config") from None
    except ModelError as error:
        raise ModelError(f"The draft model of speculative_config cannot be used. {error}") from None
    draft_model.check(draft, config)
    return replace(config, draft=draft)


def _resolve_model(args: EngineArgs) -> EngineConfig:
    overrides = _overrides(args)
    sources = find_sources(_locate(args.model, args.revision, args), args)
    config = _read_config(sources.config, overrides)
    purpose = choose_purpose(args, config, sources.config)
    model, adapter = _read_model(config, sources.config, args, pools=purpose != "generate"), sources.adapter
    model = with_pooler(model, purpose, args, config, sources.config)
    if adapter is not None:
        if model.pooler is not None:
            raise ModelError(f"{args.model!r} is an adapter, which a pooling model cannot take; merge it with PEFT.")
        has_own_config = sources.config is not sources.named and "config.json" in sources.named.names
        if has_own_config and not (model.borrowed or model.plugin):
            report_unused_config(sources.named, model, overrides)
        base = Base(sources.weights.source, model.tie_word_embeddings, sources.weights is sources.named)
        adapter = replace(adapter, base=base)
        model = with_adapter(model, adapter)
    model = with_quantisation(model, config, sources.weights, args.quantization)
    _check_load_format(args.load_format, model, sources.weights.source)
    _check_max_model_len(args.max_model_len, model)
    _check_lora_arguments(args, model)
    generation = _read_generation(sources, config, model, args)
    if isinstance(overrides, dict):
        report_idle_overrides(config, overrides)
    tokenizer_folder = None if args.skip_tokenizer_init else _fetch_tokenizer(sources, args)
    resolved = EngineConfig(
        copy.copy(args), model, sources.weights, tokenizer_folder, generation, adapter, entries=config
    )
    try:
        return replace(resolved, vision=read_vision(args, config, model, sources))
    except Blind as reason:
        for name in ("mm_processor_kwargs", "allowed_media_domains", "allowed_local_media_path"):
            if getattr(args, name):
                logger.info("%s is ignored: the engine takes no images.", name)
        return replace(resolved, why_blind=str(reason))


def _read_model(config: ConfigEntries, files: ModelFiles, args: EngineArgs, *, pools: bool) -> ModelConfig:
    """By a plug-in, else by a family of our own, else by transformers."""
    plugin, is_forced = find_plugin(architectures_of(config)), args.model_impl == "transformers"
    if pools and (plugin or is_forced):
        what = "model_impl='transformers'" if is_forced else f"The registered family {plugin!r}"
        raise ValidationError(f"{what} only generates text, and cannot pool; leave it out.", parameter="runner")
    if is_forced or (args.model_impl == "auto" and not (plugin or pools or is_built_in(config))):
        model = borrowed_config(config, files, args)
    else:
        model = model_config(config, pools=pools, plugin=plugin)
    if args.code_revision and not (model.borrowed and model.borrowed.remote_code and files.snapshot):
        logger.info("code_revision is ignored: no code is fetched from the model's repository.")
    return model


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


def _read_config(files: ModelFiles, overrides: Overrides) -> ConfigEntries:
    if "config.json" not in files.names:
        found = " (GGUF files are not supported)" if any(name.endswith(".gguf") for name in files.names) else ""
        raise ModelError(f"{files.source!r} has no config.json{found}; name a model in the format of transformers.")
    (path,) = files.fetch(["config.json"])
    return config_entries(read_json(path), overrides, files.source)


def _check_load_format(load_format: str, model: ModelConfig, source: str) -> None:
    if load_format == "bitsandbytes" and not (model.quantisation and model.quantisation.method == load_format):
        raise ValidationError(
            f"load_format='bitsandbytes' does not match {source!r}, which is not stored in that format; leave it out.",
            parameter="load_format",
        )


def _check_max_model_len(length: int | None, model: ModelConfig) -> None:
    if length == 1:
        raise ValidationError("max_model_len=1 cannot hold a prompt and a reply; raise it.", parameter="max_model_len")
    if length is None or length <= model.context_length:
        return
    problem = f"max_model_len={length} is beyond the model's context of {model.context_length} tokens"
    if model.borrowed is not None:
        remedy = "lower it, as transformers' layers are used only that far"
    elif model.rotary is None:
        remedy = "lower it, as the model has learned no further positions"
    elif switch("ALLOW_LONG_MAX_MODEL_LEN"):
        logger.warning("%s; expect poor text past that point.", problem)
        return
    else:
        remedy = "lower it, or set TOKENMILL_ALLOW_LONG_MAX_MODEL_LEN=1 and expect poor text past that point"
    raise ValidationError(f"{problem}; {remedy}.", parameter="max_model_len")


def _check_lora_arguments(args: EngineArgs, model: ModelConfig) -> None:
    if not args.enable_lora:
        for name in ("max_loras", "max_lora_rank", "max_cpu_loras", "lora_dtype"):
            if getattr(args, name) != args.options()[name].default:
                logger.info("%s is ignored: enable_lora is not set.", name)
        return
    if args.max_cpu_loras is not None and args.max_cpu_loras < args.max_loras:
        raise ValidationError(
            f"max_cpu_loras={args.max_cpu_loras} is below max_loras={args.max_loras}; raise it, or leave it unset.",
            parameter="max_cpu_loras",
        )
    dtype = model.checkpoint_dtype if args.dtype == "auto" else args.dtype
    if args.lora_dtype not in ("auto", dtype):
        raise ValidationError(
            f"lora_dtype={args.lora_dtype!r} is not supported: adapters run in the model's dtype, {dtype}; "
            "remove it, or set dtype to the same.",
            parameter="lora_dtype",
        )


def _read_generation(sources: Sources, config: Entries, model: ModelConfig, args: EngineArgs) -> GenerationConfig:
    files = sources.named if "generation_config.json" in sources.named.names else sources.base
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


def _fetch_tokenizer(sources: Sources, args: EngineArgs) -> Path:
    if args.tokenizer in (None, args.model) and args.tokenizer_revision in (None, args.revision):
        return fetch_tokenizer(sources.named, sources.base)
    files = _locate(args.tokenizer or args.model, args.tokenizer_revision, args)
    return fetch_tokenizer(files, files)
