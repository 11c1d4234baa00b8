"""speculative_config, and the older and newer arguments that stand for its keys."""

from dataclasses import dataclass
from typing import Any

from tokenmill import checks
from tokenmill.config import kinds
from tokenmill.config.arguments import Arguments, option
from tokenmill.config.options import EngineArgs
from tokenmill.config.vllm_table import VllmTable
from tokenmill.errors import ValidationError
from tokenmill.logs import logger

MAX_DRAFT_LENGTH = 256
DEFAULT_NGRAM_SIZE = 5
_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
_NGRAM_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_MODEL_KEYS = ("revision", "quantization", "max_model_len", "enforce_eager", "kv_cache_dtype")
_IDLE_KEYS = {"ngram": _MODEL_KEYS, "draft_model": _NGRAM_KEYS, "mtp": _NGRAM_KEYS + _MODEL_KEYS}

# The engine arguments that stand for a key. Those of the first table also ask for speculation.
_ASKING = {
    "spec_method": "method",
    "spec_model": "model",
    "speculative_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "num_speculative_tokens": "num_speculative_tokens",
}
_TUNING = {
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "speculative_max_model_len": "max_model_len",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
    "speculative_model_quantization": "quantization",
}

_VLLM_KEYS = VllmTable()
_VLLM_KEYS.ignore("every rank runs the whole draft model", draft_tensor_parallel_size=1, tensor_parallel_size=1)
_VLLM_KEYS.refuse(
    "a draft is accepted only where the model draws the same token",
    values="synthetic_acceptance_rates synthetic_acceptance_length",
    rejection_sample_method=("standard", "block", "strict", "probabilistic"),
)
_VLLM_KEYS.refuse("a draft model must have the model's vocabulary", switches="use_heterogeneous_vocab")
_VLLM_KEYS.refuse(
    "drafts are one chain, drawn a token at a time", switches="parallel_drafting", values="speculative_token_tree"
)
_VLLM_KEYS.ignore(
    "a draft model draws as its request does, and a draft is accepted only where the model draws the same token",
    values="draft_sample_method posterior_threshold posterior_alpha",
    acceptance_method="rejection_sampler",
)
_VLLM_KEYS.ignore("the number of drafts always adapts", switches="enable_adaptive_verification")
_VLLM_KEYS.ignore("logprobs are always reported to those who ask", switches="disable_logprobs")
_VLLM_KEYS.ignore("the engine's disable_log_stats decides", switches="disable_log_stats")
_VLLM_KEYS.ignore(
    "it tunes vLLM's kernels or loader",
    switches="disable_mqa_scorer disable_padded_drafter_batch use_local_argmax_reduction enable_chunked_prefill",
    values="attention_backend moe_backend code_revision draft_load_config",
)
_VLLM_KEYS.ignore(
    "it tunes another method",
    switches="disable_eagle_block_drop index_share_for_mtp_iteration",
    values="""dspark_draft_topk suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests
    suffix_decoding_max_spec_factor suffix_decoding_min_token_prob""",
)


def _ranges(value: Any) -> list[list[int]]:
    ranges = sorted([kinds.integer(0).normalise(each) for each in (first, last, count)] for first, last, count in value)
    ends = [0, *(last for _, last, _ in ranges)]
    if not all(end < first <= last for end, (first, last, _) in zip(ends, ranges, strict=False)):
        raise ValueError
    return ranges


@dataclass(init=False)
class SpeculativeArgs(Arguments):
    """The keys of speculative_config."""

    description = "a key of speculative_config"
    vllm_options = _VLLM_KEYS

    method: str | None = option(
        kinds.TEXT, None, "ngram (or ngram_gpu), draft_model, or mtp (or qwen3_5_mtp). Unset: what model implies."
    )
    model: str | None = option(kinds.DRAFTER, None, "The draft model's repository or folder, or [ngram].")
    num_speculative_tokens: int = option(
        kinds.integer(1, MAX_DRAFT_LENGTH), None, "The most drafts for a request in one step. Required, or 1 with mtp."
    )
    prompt_lookup_min: int | None = option(kinds.integer(1, 1024), None, "The fewest tokens that must match.")
    prompt_lookup_max: int | None = option(kinds.integer(1, 1024), None, "The longest match that is looked for.")
    disable_by_batch_size: int | None = option(kinds.POSITIVE, None, "No drafts while this many sequences run.")
    num_speculative_tokens_per_batch_size: list[list[int]] | None = option(
        kinds.Kind("a list of [first, last, tokens] whose ranges of batch sizes do not overlap", _ranges),
        None,
        "A lower num_speculative_tokens from each of these batch sizes on.",
    )
    revision: str | None = option(kinds.TEXT, None, "The draft model's branch, tag or commit.")
    quantization: str | None = option(kinds.TEXT, None, "As the engine's, for the draft model.")
    max_model_len: int | None = option(kinds.LENGTH, None, "The draft model leaves longer sequences alone.")
    enforce_eager: bool | None = option(kinds.SWITCH, None, "As the engine's, for the draft model.")
    kv_cache_dtype: str | None = option(kinds.TEXT, None, "Only checks that it is the engine's.")

    @property
    def ngram_sizes(self) -> tuple[int, int]:
        """As in vLLM, one bound alone stands for both."""
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or DEFAULT_NGRAM_SIZE
        return shortest, self.prompt_lookup_max or shortest

    @property
    def lengths(self) -> tuple[tuple[int, int], ...]:
        """Pairs of a batch size and the most drafts for a request from there on, in order of size."""
        most, off = self.num_speculative_tokens, self.disable_by_batch_size
        ranges = self.num_speculative_tokens_per_batch_size or []
        lengths = [(1, most), *((first, min(count, most)) for first, _, count in ranges)]
        return tuple(lengths) if off is None else (*(each for each in lengths if each[0] < off), (off, 0))


def speculative_args(args: EngineArgs) -> SpeculativeArgs | None:
    """With `method` settled as "ngram", "draft_model" or "mtp". None where no speculation is asked for."""
    keys = {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    given = {name: value for name in _ASKING | _TUNING if (value := getattr(args, name))}
    if not keys and not given.keys() & _ASKING:
        for name in given:
            logger.info("%s is ignored: speculative_model is not set.", name)
        return None
    if not keys:
        _check_complete(given)
    for name, value in given.items():
        key = (_ASKING | _TUNING)[name]
        if keys.get(key) not in (None, value):
            raise ValidationError(
                f"{name}={value!r} disagrees with {key}={keys[key]!r} of speculative_config or another argument; "
                "set it in one place.",
                parameter=name,
            )
        keys[key] = value
    try:
        return _settled(SpeculativeArgs(**keys), args)
    except ValidationError as error:
        raise ValidationError(f"speculative_config: {error}", parameter="speculative_config") from None


def _check_complete(given: dict[str, Any]) -> None:
    """Answers in the names of the engine's arguments, for those who wrote no speculative_config."""
    names = {key: name for name, key in _ASKING.items() if name in given}
    if names.keys() == {"num_speculative_tokens"}:
        name = names["num_speculative_tokens"]
        raise ValidationError(
            f"{name} is set, but nothing makes the drafts; set speculative_model to a draft model or '[ngram]'.",
            parameter=name,
        )


def _settled(settings: SpeculativeArgs, args: EngineArgs) -> SpeculativeArgs:
    method = settings.method = _method(settings)
    if method == "mtp":
        if settings.model not in (None, args.model):
            raise ValidationError(f"the method 'mtp' uses the model's own head, not {settings.model!r}; remove model.")
        settings.num_speculative_tokens = settings.num_speculative_tokens or 1
    if settings.num_speculative_tokens is None:
        raise ValidationError(
            "num_speculative_tokens is missing or 0; set it to the most drafts for a step, such as 4."
        )
    for key in _IDLE_KEYS[method]:
        if getattr(settings, key) is not None:
            logger.info("%s of speculative_config is ignored: the method is %s.", key, method)
            setattr(settings, key, None)
    shortest, longest = settings.ngram_sizes
    if shortest > longest:
        raise ValidationError(f"prompt_lookup_min={shortest} is above prompt_lookup_max={longest}; lower it.")
    if settings.kv_cache_dtype is not None:
        dtype = args.options()["kv_cache_dtype"].checked("kv_cache_dtype", settings.kv_cache_dtype)
        if dtype != args.kv_cache_dtype:
            raise checks.refusal("kv_cache_dtype", f"the engine's, {args.kv_cache_dtype!r}", settings.kv_cache_dtype)
    return settings


def _method(settings: SpeculativeArgs) -> str:
    method, model = settings.method, settings.model
    if method is None and model is not None:
        is_eagle = "eagle" in model.rstrip("/").rpartition("/")[2].lower()  # as vLLM tells them
        method = "ngram" if model in _NGRAM_NAMES else "eagle" if is_eagle else "draft_model"
    if method in _NGRAM_NAMES:
        if model not in (None, *_NGRAM_NAMES):
            logger.info("model of speculative_config is ignored: the method is ngram.")
        return "ngram"
    if method is not None and method.rpartition("_")[2] == "mtp":  # vLLM has a spelling for each family
        return "mtp"
    if method not in (None, "draft_model"):
        raise ValidationError(f"the method {method!r} is not supported; set method to 'ngram', 'draft_model' or 'mtp'.")
    if model is None:
        raise ValidationError("nothing makes the drafts; set its key model to a draft model, or method to 'ngram'.")
    return "draft_model"
