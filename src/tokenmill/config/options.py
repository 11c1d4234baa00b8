"""The engine's arguments. Python keywords, flags and docs/engine-arguments.md all come from this one definition."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from tokenmill.config import kinds
from tokenmill.config.arguments import Arguments, option
from tokenmill.config.environment import switch
from tokenmill.config.model import DTypeName
from tokenmill.config.pooler import PoolerConfig
from tokenmill.config.vllm_options import VLLM_OPTIONS
from tokenmill.errors import ValidationError
from tokenmill.logs import logger

if TYPE_CHECKING:
    from tokenmill.config.views import ModelView

BLOCK_SIZE_MULTIPLE = 16  # attention kernels read the cache this many tokens at a time
ALREADY_MERGED = "already-merged"
_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer")
_DTYPE = kinds.choice("auto", "bfloat16", "float16", "float32", half="float16", float="float32")
_COUNT = kinds.integer(-(2**31))  # its range is checked where it takes effect
_COUNT_OR_LENGTH = replace(
    kinds.LENGTH, normalise=lambda value: None if value in (0, "0") else kinds.LENGTH.normalise(value)
)
_RANKS = kinds.integer(1, 1024)
_POOLER = replace(
    kinds.MAPPING_OR_JSON,
    normalise=lambda value: kinds.MAPPING_OR_JSON.normalise(vars(value) if isinstance(value, PoolerConfig) else value),
)
_PARSERS = kinds.choice(
    "auto", "deepseek_r1", "deepseek_v3", "gemma4", "glm45", "kimi_k2", "mistral", "olmo3", "openai_gptoss", "qwen3"
)
REASONING_PARSER = replace(_PARSERS, normalise=lambda value: None if value == "" else _PARSERS.normalise(value))

_Args = TypeVar("_Args", bound="EngineArgs")


def _speculative_key(kind: kinds.Kind, key: str) -> Any:
    return option(kinds.nullable(kind), None, f"Short for {key} in speculative_config.")


@dataclass(init=False)
class EngineArgs(Arguments):
    """Every value is checked and normalised when it is set. None stands for the default."""

    description = "an engine argument"
    vllm_options = VLLM_OPTIONS

    model: str = option(
        kinds.TEXT, None, "A Hugging Face repository or a folder, of a model or PEFT adapter. Required."
    )
    base_model: str | None = option(
        kinds.TEXT,
        None,
        "Where model is an adapter, the repository or folder to apply it to. Unset: the one that the adapter names. "
        f"With {ALREADY_MERGED}, the full weights beside the adapter run without it.",
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        kinds.choice("auto", "generate", "pooling"),
        "auto",
        "Whether the model generates text, or pools its hidden states into embeddings, classes or scores. "
        "With auto, its architecture and its sentence-transformers files decide.",
    )
    convert: str = option(
        kinds.choice("auto", "embed", "classify", "reward", none="auto"),
        "auto",
        "What a pooling model gives. With auto, classes if its architecture has them, and otherwise embeddings.",
    )
    task: str = option(
        kinds.choice("auto", "generate", "embed", "classify", "score", "reward", embedding="embed"),
        "auto",
        "The older way to set runner and convert.",
    )
    pooler_config: dict[str, Any] | None = option(
        _POOLER, None, "Replaces a pooling model's own settings: pooling_type, use_activation, dimensions and others."
    )
    override_pooler_config: dict[str, Any] | None = option(_POOLER, None, "The older name of pooler_config.")
    tokenizer: str | None = option(kinds.TEXT, None, "The tokenizer's repository or folder. Unset: the model's.")
    tokenizer_mode: str = option(
        kinds.choice("auto", hf="auto", slow="auto"), "auto", "All three modes use the tokenizers library."
    )
    skip_tokenizer_init: bool = option(
        kinds.SWITCH, False, "Load no tokenizer: prompts are token ids, and outputs have no text."
    )
    trust_remote_code: bool = option(
        kinds.SWITCH, False, "Let a model that runs on transformers' layers bring code of its own, which is then run."
    )
    code_revision: str | None = option(kinds.TEXT, None, "The branch, tag or commit of that code. Unset: revision.")
    model_impl: Literal["auto", "tokenmill", "transformers"] = option(
        kinds.choice("auto", "tokenmill", "transformers", vllm="tokenmill"),
        "auto",
        "Whose layers run the model. With auto, Tokenmill's if it has the family, and otherwise those of transformers.",
    )
    revision: str | None = option(kinds.TEXT, None, "The model's branch, tag or commit. Unset: main.")
    tokenizer_revision: str | None = option(
        kinds.TEXT, None, "The tokenizer's branch, tag or commit. Unset: revision, if it is in the model's repository."
    )
    download_dir: str | None = option(kinds.TEXT, None, "Where downloads are kept. Unset: the Hugging Face cache.")
    hf_token: str | bool | None = option(
        kinds.TOKEN,
        None,
        "A token for gated and private repositories. Unset: HF_TOKEN or the saved login.",
        secret=True,
    )
    hf_overrides: dict[str, Any] | Callable[[Any], Any] | None = option(
        kinds.MAPPING_OR_FUNCTION,
        None,
        "Values that replace those of config.json. A function gets them as attributes of an object, and returns it.",
    )
    rope_scaling: dict[str, Any] | None = option(kinds.MAPPING, None, "Short for this key of hf_overrides.")
    rope_theta: float | None = option(kinds.POSITIVE_NUMBER, None, "Short for this key of hf_overrides.")
    load_format: Literal["auto", "safetensors", "pt", "dummy", "bitsandbytes"] = option(
        kinds.choice(
            "auto", "safetensors", "pt", "dummy", "bitsandbytes", hf="auto", **dict.fromkeys(_LOADERS, "safetensors")
        ),
        "auto",
        "Which weights to read: auto prefers safetensors, pt is pytorch_model.bin, and dummy makes random ones. "
        "bitsandbytes is auto, and checks that the checkpoint has that format. "
        "The names of vLLM's other readers of safetensors stand for safetensors.",
    )
    dtype: Literal["auto"] | DTypeName = option(
        _DTYPE, "auto", "The type of weights and activations. With auto, the checkpoint and the device decide."
    )
    quantization: str | None = option(
        kinds.TEXT,
        None,
        "int4, int8 or fp8 quantises an ordinary checkpoint while it loads. A quantised one is detected; "
        "naming its format, as in vLLM, only checks that it is that.",
    )
    device: str = option(kinds.DEVICE, "auto", "Where to run. With auto, on an NVIDIA card if one is visible.")
    tensor_parallel_size: int = option(_RANKS, 1, "The number of shards into which each layer is cut.")
    pipeline_parallel_size: int = option(_RANKS, 1, "The number of stages among which the layers are shared out.")
    data_parallel_size: int = option(_RANKS, 1, "The number of replicas of the model, each with its own cache.")
    device_ids: list[int] | None = option(
        kinds.CARDS,
        None,
        "The card of each rank, replica by replica and stage by stage. Ranks that share one talk over Gloo. "
        "Unset: one card each, counting up from device.",
    )
    distributed_executor_backend: Literal["mp", "ray", "uni", "external_launcher"] = option(
        kinds.choice("mp", "ray", "uni", "external_launcher"),
        "mp",
        "With ray, a Ray cluster places the ranks. Otherwise they start on this machine; uni allows only one. "
        "So does external_launcher, which runs it on the card that LOCAL_RANK names.",
    )
    data_parallel_backend: Literal["mp", "ray"] = option(
        kinds.choice("mp", "ray"), "mp", "With several replicas, ray means distributed_executor_backend=ray."
    )
    worker_use_ray: bool = option(kinds.SWITCH, False, "With several ranks, it means distributed_executor_backend=ray.")
    data_parallel_size_local: int | None = option(
        kinds.integer(0), None, "Without Ray, it only checks that all replicas are on this machine."
    )
    distributed_timeout_seconds: float = option(
        kinds.POSITIVE_NUMBER, 1800.0, "How long ranks may take to be placed, to find each other, and to load, each."
    )
    seed: int = option(
        kinds.Kind("a 64-bit integer", kinds.integer(-(2**63), 2**64 - 1).normalise, int),
        0,
        "Seeds the requests that have no seed of their own.",
    )
    max_model_len: int | None = option(
        kinds.LENGTH,
        None,
        "The most tokens in a prompt and its output together. Unset: the model's context, or as much of it as fits.",
    )
    max_num_seqs: int | None = option(
        kinds.POSITIVE, None, "The most sequences in a step. Unset: chosen for the device."
    )
    max_num_batched_tokens: int | None = option(
        kinds.SIZE, None, "The most tokens in a step. Unset: chosen for the device."
    )
    gpu_memory_utilization: float | None = option(
        kinds.FRACTION, None, "The largest share of the card's memory that this engine may take."
    )
    cpu_offload_gb: float = option(
        kinds.AMOUNT, 0.0, "How many GiB of each card's weights stay in the host's memory. Steps become much slower."
    )
    kv_cache_memory_bytes: int | None = option(
        kinds.SIZE, None, "The size of the KV cache. Unset: what the requests could fill, within the free memory."
    )
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8_e5m2"] | DTypeName = option(
        kinds.choice("auto", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16", "float32", fp8="fp8_e4m3"),
        "auto",
        "The type of cached keys and values. FP8 holds twice the tokens, less exactly. "
        "With auto it is dtype, and naming a wider type only checks that it is that one.",
    )
    mamba_ssm_cache_dtype: Literal["auto"] | DTypeName = option(
        _DTYPE,
        "auto",
        "The type of recurrent layers' states: float32, or on a GPU also dtype, which halves their size. "
        "With auto, a GPU takes the checkpoint's mamba_ssm_dtype, or else dtype.",
    )
    block_size: int | None = option(
        kinds.integer(1, 2**16),
        None,
        f"Tokens in a cache block, rounded up to a multiple of {BLOCK_SIZE_MULTIPLE}. Unset: chosen for the device.",
    )
    num_gpu_blocks_override: int | None = option(
        kinds.POSITIVE, None, "The number of blocks in the cache, on any device."
    )
    enable_prefix_caching: bool = option(kinds.SWITCH, True, "Reuse the cache of prompts that begin alike.")
    enable_chunked_prefill: bool = option(kinds.SWITCH, True, "Spread a long prompt over several steps.")
    scheduling_policy: Literal["fcfs", "priority"] = option(
        kinds.choice("fcfs", "priority"),
        "fcfs",
        "Both serve the lowest priority value first, and requests of equal priority in order of arrival.",
    )
    async_scheduling: bool | None = option(
        kinds.SWITCH, None, "Plan the next step while this one runs. Unset: chosen for the device."
    )
    enforce_eager: bool = option(kinds.SWITCH, False, "Capture no CUDA graphs.")
    deterministic: bool | None = option(
        kinds.SWITCH,
        None,
        "On a GPU, the same tokens and logprobs bit for bit, whatever the batch, chunking or cache hits. "
        "On a CPU they always are. Unset: only with TOKENMILL_BATCH_INVARIANT=1.",
    )
    enable_lora: bool = option(kinds.SWITCH, False, "Let each request choose a LoRA adapter.")
    max_loras: int = option(kinds.integer(1, 1024), 1, "The most adapters in one step.")
    max_lora_rank: int = option(kinds.integer(1, 512), 16, "The highest rank that a request's adapter may have.")
    max_cpu_loras: int | None = option(
        kinds.POSITIVE, None, "The most adapters kept in the host's memory; at least max_loras. Unset: max_loras."
    )
    lora_dtype: Literal["auto"] | DTypeName = option(
        _DTYPE, "auto", "Adapters run in the model's dtype. Naming a type only checks that it is that one."
    )
    speculative_config: dict[str, Any] | None = option(
        kinds.nullable(kinds.MAPPING_OR_JSON),
        None,
        "Speculative decoding: method (ngram, draft_model or mtp), num_speculative_tokens and vLLM's other keys.",
    )
    spec_method: str | None = _speculative_key(kinds.TEXT, "method")
    spec_model: str | None = _speculative_key(kinds.DRAFTER, "model")
    spec_tokens: int | None = _speculative_key(_COUNT, "num_speculative_tokens")
    speculative_model: str | None = _speculative_key(kinds.DRAFTER, "model")
    num_speculative_tokens: int | None = _speculative_key(_COUNT, "num_speculative_tokens")
    ngram_prompt_lookup_max: int | None = _speculative_key(_COUNT, "prompt_lookup_max")
    ngram_prompt_lookup_min: int | None = _speculative_key(_COUNT, "prompt_lookup_min")
    speculative_max_model_len: int | None = _speculative_key(_COUNT_OR_LENGTH, "max_model_len")
    speculative_disable_by_batch_size: int | None = _speculative_key(_COUNT, "disable_by_batch_size")
    speculative_model_quantization: str | None = _speculative_key(kinds.TEXT_OR_EMPTY, "quantization")
    language_model_only: bool = option(kinds.SWITCH, False, "Load no vision tower, and refuse images.")
    limit_mm_per_prompt: dict[str, int] | None = option(
        kinds.MEDIA_COUNTS, None, "The most images in a prompt; 0 is language_model_only. Unset: 999."
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        kinds.MAPPING_OR_JSON, None, "Replaces settings of the model's image processor, such as its sizes."
    )
    allowed_media_domains: list[str] | None = option(
        kinds.NAMES, None, "The hosts from which a chat's images may be fetched. Unset: none, so only data URLs work."
    )
    allowed_local_media_path: str | None = option(
        kinds.TEXT_OR_EMPTY, None, "The folder within which a chat's file URLs may name images. Unset: none."
    )
    reasoning_parser: str | None = option(
        REASONING_PARSER,
        None,
        "How the model marks its thinking; with auto, as its chat template does. Constraints then start after the "
        "thinking, and the server's chat replies have it apart.",
    )
    enable_reasoning: bool = option(kinds.SWITCH, False, "It only checks that reasoning_parser is set.")
    structured_outputs_config: dict[str, Any] | None = option(
        kinds.MAPPING_OR_JSON,
        None,
        "Settings for every request: disable_any_whitespace, disable_additional_properties and reasoning_parser.",
    )
    guided_decoding_disable_any_whitespace: bool = option(kinds.SWITCH, False, "Short for that key of the above.")
    guided_decoding_disable_additional_properties: bool = option(kinds.SWITCH, False, "Likewise.")
    max_logprobs: int = option(
        kinds.integer(-1), 20, "The most logprobs that a request may ask for at a position; -1 is no limit."
    )
    logprobs_mode: Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"] = option(
        kinds.choice("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"),
        "raw_logprobs",
        "What is reported as a logprob. Raw values are the model's own; processed ones are those that the token was "
        "drawn from, after biases, penalties, temperature, min_p, top_k and top_p.",
    )
    generation_config: str = option(
        kinds.TEXT,
        "auto",
        "Where sampling defaults come from: auto is the model's generation_config.json, "
        "vllm or tokenmill is nowhere, and anything else is a folder or repository with that file.",
    )
    override_generation_config: dict[str, Any] | None = option(
        kinds.MAPPING, None, "Sampling defaults that replace those. Here max_new_tokens also caps every request."
    )
    chat_template: str | None = option(kinds.TEXT, None, "A Jinja chat template, or its path. Unset: the tokenizer's.")
    use_tqdm_on_load: bool = option(kinds.SWITCH, True, "Show a progress bar while weights are read.")

    def __init__(self, model: Any = None, **keywords: Any) -> None:
        super().__init__(model=model, **keywords)

    @classmethod
    def from_keywords(cls: type[_Args], **keywords: Any) -> _Args:
        return cls(**keywords)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        from tokenmill.config.flags import add_engine_flags

        add_engine_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls: type[_Args], args: argparse.Namespace) -> _Args:
        """Takes the engine's arguments out of a namespace that may hold a script's own too."""
        names = cls.names()
        return cls(**{name: value for name, value in vars(args).items() if name in names})

    def create_model_config(self) -> "ModelView":
        """What an engine would have as `model_config`, read without loading the weights."""
        from tokenmill.config.views import unloaded_model_view

        return unloaded_model_view(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model" and value is None:
            raise ValidationError("No model was given; name a Hugging Face repository or a folder.", parameter=name)
        super().__setattr__(name, value)
        if name == "block_size" and (size := self.block_size) and size % BLOCK_SIZE_MULTIPLE:
            self.block_size = rounded = size + -size % BLOCK_SIZE_MULTIPLE
            logger.info("block_size=%d is rounded up to %d, a multiple of %d.", size, rounded, BLOCK_SIZE_MULTIPLE)


def is_deterministic(args: EngineArgs) -> bool:
    return switch("BATCH_INVARIANT") if args.deterministic is None else args.deterministic
