"""Decides whether a model generates or pools, and gathers its Pooler from the arguments and the model's files."""

from dataclasses import replace
from typing import Literal

from tokenmill.config import encoders, kinds, sentence_transformers
from tokenmill.config.entries import Entries
from tokenmill.config.files import ModelFiles
from tokenmill.config.model import ModelConfig
from tokenmill.config.options import EngineArgs, is_deterministic
from tokenmill.config.pooler import MODE_OF_TYPE, Dense, Function, Pooler, PoolerConfig
from tokenmill.errors import ValidationError
from tokenmill.logs import logger
from tokenmill.pooled import checked_task, wants_activation

Purpose = Literal["generate", "embed", "classify"]

_PURPOSE_OF_NAME: dict[str, Purpose] = {"embed": "embed", "classify": "classify", "reward": "classify"}
_ACTIVATION_OF_PROBLEM: dict[str, Function] = {"regression": "identity", "multi_label_classification": "sigmoid"}
_PROBLEMS = kinds.choice("single_label_classification", *_ACTIVATION_OF_PROBLEM)
_TOKEN_METHODS = kinds.choice("from_2_way_softmax", "no_post_processing")
_BY_NUMBER = kinds.Kind("an object from numbers to names", dict)
_SIZES = kinds.Kind("a list of positive integers", lambda value: tuple(map(kinds.POSITIVE.normalise, value)))


def choose_purpose(args: EngineArgs, config: Entries, files: ModelFiles) -> Purpose:
    asked = {_PURPOSE_OF_NAME[name] for name in (args.convert, args.task) if name in _PURPOSE_OF_NAME}
    must_pool = bool(asked) or args.runner == "pooling" or args.task == "score"
    must_generate = "generate" in (args.runner, args.task)
    if len(asked) > 1 or (must_pool and must_generate):
        raise ValidationError(
            f"runner={args.runner!r}, convert={args.convert!r} and task={args.task!r} disagree; "
            "remove task, and set convert only with runner='pooling'.",
            parameter="runner",
        )
    if must_generate:
        return "generate"
    if asked:
        return asked.pop()
    architecture = _architecture(config)
    if architecture.endswith("Classification"):
        return "classify"
    is_bare = architecture.endswith("Model") and not architecture.endswith("LMHeadModel")
    pools = must_pool or is_bare or encoders.is_encoder(config) or sentence_transformers.has_pooling_module(files)
    return "embed" if pools else "generate"


def with_pooler(
    model: ModelConfig, purpose: Purpose, args: EngineArgs, config: Entries, files: ModelFiles
) -> ModelConfig:
    if None not in (args.pooler_config, args.override_pooler_config):
        raise ValidationError("Both pooler_config and its old name are set; keep one.", parameter="pooler_config")
    settings = args.pooler_config or args.override_pooler_config
    if purpose == "generate":
        if settings:
            raise ValidationError(
                f"pooler_config is set, but {args.model!r} generates text; pass runner='pooling', or remove it.",
                parameter="pooler_config",
            )
        return model
    pooler = (_embedder if purpose == "embed" else _classifier)(model, config, files)
    if "reward" in (args.task, args.convert):
        pooler = replace(pooler, activated=False)
    pooler = _as_configured(pooler, PoolerConfig(**settings or {}))
    _check_arguments(args, pooler)
    return replace(model, pooler=pooler)


def checked_dimensions(pooler: Pooler, dimensions: int) -> int:
    allowed = pooler.allowed_dimensions
    if not pooler.embeds:
        problem = "applies only to embeddings. Remove it"
    elif dimensions > pooler.width:
        problem = f"is more than the model's {pooler.width}. Lower it"
    elif allowed is None or dimensions in (*allowed, pooler.width):
        return dimensions
    elif allowed:
        problem = f"is not among the model's matryoshka_dimensions. Choose from {', '.join(map(str, allowed))}"
    else:
        problem = (
            "needs a Matryoshka model, whose embeddings may be cut short. "
            "Remove it or, if this model is one, start it with hf_overrides={'is_matryoshka': True}"
        )
    raise ValidationError(f"dimensions={dimensions} {problem}.", parameter="dimensions")


def _architecture(config: Entries) -> str:
    names = config.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def _embedder(model: ModelConfig, config: Entries, files: ModelFiles) -> Pooler:
    encoder = encoders.read_encoder(config) if encoders.is_encoder(config) else None
    is_matryoshka, sizes = config.switch("is_matryoshka", False), config.get("matryoshka_dimensions", _SIZES)
    bare = Pooler(
        tasks=("embed", "token_embed"),
        modes=("cls",) if encoder else ("lasttoken",),
        width=model.embedding_size or model.hidden_size,
        activation="normalize",
        encoder=encoder,
        allowed_dimensions=sizes or (None if is_matryoshka else ()),
    )
    return sentence_transformers.with_embedding_modules(bare, files)


def _classifier(model: ModelConfig, config: Entries, files: ModelFiles) -> Pooler:
    tokens, subtracts = _label_tokens(config)
    labels = tokens[subtracts:] or _labels(config)
    width, size = len(labels), model.embedding_size or model.hidden_size
    problem = config.get("problem_type", _PROBLEMS)
    separates = config.switch("use_sep_token", config.switch("use_pad_token", not tokens))
    pooler = Pooler(
        tasks=("classify", "token_classify"),
        modes=("lasttoken",),
        width=width,
        activation=_ACTIVATION_OF_PROBLEM.get(problem, "softmax" if width > 1 else "sigmoid"),
        dense=(Dense("score", size, width, bias=False),),
        labels=labels,
        separates_pairs=separates,
    )
    if tokens:
        return replace(pooler, label_tokens=tokens, subtracts_tokens=subtracts)
    if encoders.is_encoder(config):
        dense = encoders.sequence_classifier(model, width)
        pooler = replace(pooler, tasks=("classify",), modes=("cls",), dense=dense)
        pooler = replace(pooler, encoder=encoders.read_encoder(config))
    else:
        pooler = replace(pooler, padding_id=config.get("pad_token_id", kinds.integer(-1)))
    if _architecture(config).endswith("ForTokenClassification"):
        name = "classifier" if pooler.encoder else "score"
        dense = (Dense(name, size, width, config.switch("token_classification_bias", True)),)
        return replace(pooler, tasks=("token_classify",), dense=dense)
    return sentence_transformers.with_cross_encoder_settings(pooler, files, config)


def _labels(config: Entries) -> tuple[str, ...]:
    names = {str(index): str(name) for index, name in (config.get("id2label", _BY_NUMBER) or {}).items()}
    count = config.get("num_labels", kinds.integer(1, 2**20), len(names) or 2)
    return tuple(names.get(str(index), f"LABEL_{index}") for index in range(count))


def _label_tokens(config: Entries) -> tuple[tuple[str, ...], bool]:
    """The tokens whose logits a model that generates gives as its classes, and whether it is their difference."""
    tokens = tuple(config.get("classifier_from_token", kinds.NAMES, ()))
    implied = "from_2_way_softmax" if config.switch("is_original_qwen3_reranker", False) else None
    method = config.get("method", _TOKEN_METHODS, implied)
    if not tokens and not method:
        return (), False
    subtracts = method == "from_2_way_softmax"
    if not tokens or not method or (subtracts and len(tokens) != 2) or encoders.is_encoder(config):
        raise config.error(
            "classifier_from_token needs a decoder, and as its method either no_post_processing or, "
            "with two tokens such as ['no', 'yes'], from_2_way_softmax"
        )
    return tokens, subtracts


def _as_configured(pooler: Pooler, settings: PoolerConfig) -> Pooler:
    pooling_type = settings.seq_pooling_type or settings.pooling_type
    task = settings.task
    if pooling_type == "ALL":
        task = task or ("token_embed" if pooler.embeds else "token_classify")
    elif pooling_type is not None:
        if len(pooler.modes) > 1 or pooler.tasks == ("token_classify",):
            raise ValidationError(
                "pooling_type does not suit this model, which pools several ways or not at all; remove it.",
                parameter="pooler_config",
            )
        pooler = replace(pooler, modes=(MODE_OF_TYPE[pooling_type],))
    if pooler.modes != ("lasttoken",):
        pooler = replace(pooler, padding_id=None)
    if task is not None:
        if task not in pooler.tasks:
            raise ValidationError(
                f"pooler_config asks for {task!r}, but this model offers {' and '.join(pooler.tasks)}; "
                "remove that, or change convert.",
                parameter="pooler_config",
            )
        pooler = replace(pooler, tasks=tuple(dict.fromkeys([checked_task("task", task), *pooler.tasks])))
    if (activated := wants_activation(settings, embeds=pooler.embeds)) is not None:
        pooler = replace(pooler, activated=activated)
    if settings.dimensions is not None:
        pooler = replace(pooler, dimensions=checked_dimensions(pooler, settings.dimensions))
    mean, sigma = settings.logit_mean or settings.logit_bias, settings.logit_sigma
    if pooler.embeds and (mean or sigma):
        raise ValidationError("Embeddings have no logit_mean or logit_sigma; remove them.", parameter="pooler_config")
    return replace(pooler, logit_mean=float(mean or 0), logit_sigma=float(sigma or 1))


def _check_arguments(args: EngineArgs, pooler: Pooler) -> None:
    refused = {
        "enable_lora": args.enable_lora,
        "pipeline_parallel_size": args.pipeline_parallel_size > 1,
        "deterministic": is_deterministic(args),
        "kv_cache_dtype": pooler.encoder and args.kv_cache_dtype.startswith("fp8"),
        "skip_tokenizer_init": pooler.label_tokens and args.skip_tokenizer_init,
    }
    if name := next((name for name, is_set in refused.items() if is_set), None):
        raise ValidationError(f"{name} is not supported with this pooling model; remove it.", parameter=name)
    for name in ("kv_cache_memory_bytes", "num_gpu_blocks_override", "gpu_memory_utilization"):
        if pooler.encoder and getattr(args, name):
            logger.info("%s is ignored: an encoder keeps no cache.", name)
