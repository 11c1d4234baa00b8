"""An engine's settings as scripts read them, under vLLM's names. Nothing in the engine reads these."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenmill.config.borrowed import transformers_classes, with_changes
from tokenmill.config.engine import EngineConfig, resolve
from tokenmill.config.model import ModelConfig
from tokenmill.config.model_json import ConfigEntries
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ModelError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ModelView:
    """`model_config`. It imports torch or transformers only if the caller reads what needs them.

    Programs pickle and log it, so it holds neither the arguments nor the model's files: both have the Hub's token.
    """

    model: str
    max_model_len: int
    tokenizer: str
    revision: str | None
    trust_remote_code: bool
    seed: int
    max_logprobs: int
    is_multimodal_model: bool
    _dtype: str = field(repr=False)
    _shape: ModelConfig = field(repr=False, compare=False)
    _sampling_defaults: dict[str, Any] = field(repr=False, compare=False)
    _entries: ConfigEntries = field(repr=False, compare=False)

    @property
    def dtype(self) -> "torch.dtype":
        dtype: torch.dtype = getattr(import_module("torch"), self._dtype)
        return dtype

    @property
    def runner_type(self) -> str:
        return "generate" if self._shape.pooler is None else "pooling"

    def get_vocab_size(self) -> int:
        return self._shape.vocab_size

    def get_hidden_size(self) -> int:
        return self._shape.hidden_size

    def get_diff_sampling_param(self) -> dict[str, Any]:
        """The sampling defaults that the model's generation config changes."""
        return dict(self._sampling_defaults)

    @cached_property
    def hf_config(self) -> Any:
        """transformers' config object, with hf_overrides applied."""
        try:
            import transformers
        except ImportError:
            raise ModelError("hf_config needs transformers; run `pip install 'tokenmill[transformers]'`.") from None
        entries, borrowed = self._entries, self._shape.borrowed
        if borrowed is not None and borrowed.remote_code:
            return transformers_classes(borrowed)[0]
        values = copy.deepcopy(with_changes(entries.stored, entries.changes, entries))
        is_known = values.get("model_type") in transformers.CONFIG_MAPPING  # a plug-in's is not
        kind = transformers.CONFIG_MAPPING[values["model_type"]] if is_known else transformers.PretrainedConfig
        return kind.from_dict(values, name_or_path=self.model)

    @property
    def hf_text_config(self) -> Any:
        return self.hf_config.get_text_config()


def model_view(config: EngineConfig, max_model_len: int, dtype: str) -> ModelView:
    args = config.args
    assert config.entries is not None
    return ModelView(
        model=args.model,
        max_model_len=max_model_len,
        tokenizer=args.tokenizer or args.model,
        revision=args.revision,
        trust_remote_code=args.trust_remote_code,
        seed=args.seed,
        max_logprobs=args.max_logprobs,
        is_multimodal_model=config.vision is not None,
        _dtype=dtype,
        _shape=config.model,
        _sampling_defaults=config.generation.sampling_defaults,
        _entries=config.entries,
    )


def unloaded_model_view(args: EngineArgs) -> ModelView:
    """With the context and dtype that are asked for, which an engine may yet fit to its device."""
    config = resolve(args)
    dtype = config.model.checkpoint_dtype if args.dtype == "auto" else args.dtype
    return model_view(config, args.max_model_len or config.model.context_length, dtype)


@dataclass(frozen=True)
class CacheView:
    block_size: int
    num_gpu_blocks: int  # of each replica, on any device
    enable_prefix_caching: bool


@dataclass(frozen=True)
class SchedulerView:
    max_num_seqs: int
    max_num_batched_tokens: int


@dataclass(frozen=True)
class ParallelView:
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int


@dataclass(frozen=True)
class EngineView:
    """`vllm_config`."""

    model_config: ModelView
    cache_config: CacheView
    scheduler_config: SchedulerView
    parallel_config: ParallelView
