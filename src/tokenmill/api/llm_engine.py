"""LLMEngine: offline generation for a caller that turns the steps itself, with vLLM's interface."""

import math
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tokenmill import checks
from tokenmill.api.adapters import LoadedAdapter
from tokenmill.api.blocking import BlockingEngine
from tokenmill.api.intake import Request, required
from tokenmill.api.local import LocalEngine
from tokenmill.api.metrics import Metric, draft_metrics
from tokenmill.api.pooling.intake import pooling_tokenization
from tokenmill.api.pooling.requests import as_requests
from tokenmill.api.prompts import PLAIN_TEXT, PromptType
from tokenmill.api.stepping import StepOutput
from tokenmill.api.upkeep.offline import TrainingMethods
from tokenmill.compat.executor import Executor
from tokenmill.config.options import EngineArgs
from tokenmill.config.views import CacheView, EngineView, ModelView, ParallelView, SchedulerView, model_view
from tokenmill.errors import ValidationError
from tokenmill.logs import logger
from tokenmill.lora_request import LoRARequest
from tokenmill.params import SamplingParams
from tokenmill.pooled import PoolingParams
from tokenmill.text.public_tokenizer import public_tokenizer


class LLMEngine(TrainingMethods):
    """A model, loaded as `LLM` loads it. An `LLM` owns one, which never refers back to it.

    An error or Ctrl-C within a step aborts every request.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        if not isinstance(engine_args, EngineArgs):
            raise checks.refusal("engine_args", "an EngineArgs", engine_args)
        local = LocalEngine(engine_args) if engine_args.data_parallel_size == 1 else BlockingEngine(engine_args)
        self._local = local
        self._lock = threading.RLock()  # an interrupt just before its release must not lock this thread out
        self._public_tokenizer: Any = None
        self.model_config = model_view(local.config, local.max_model_len, local.dtype)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> "LLMEngine":
        """`usage_context` labels vLLM's usage reports. Tokenmill sends none."""
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: int = 0,
    ) -> str:
        """Checks the request and queues it. Returns its id, which is free again after its last output."""
        with self._lock:
            if checks.text("request_id", request_id) in self._local.unfinished_ids():
                raise ValidationError(
                    f"Request {request_id!r} is still running. Use another id.", parameter="request_id"
                )
            request = replace(self._admit(prompt, params, lora_request, tokenization_kwargs, priority), id=request_id)
            if arrival_time is not None:
                request = replace(request, arrival_time=checks.number("arrival_time", arrival_time, 0, math.inf))
            self._local.add(request)
        return request_id

    def step(self) -> list[StepOutput]:
        """Runs a step, and returns an output for each request that has news, as its `output_kind` says."""
        with self._lock:
            return self._local.step()

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They get no further output. Unknown ids are passed over."""
        listed = [request_ids] if isinstance(request_ids, str) else request_ids
        if not isinstance(listed, Iterable):
            raise checks.refusal("request_ids", "a string or a list of strings", request_ids)
        checked = [checks.text("request_ids", each) for each in listed]
        with self._lock:
            self._local.abort(checked)

    def get_num_unfinished_requests(self) -> int:
        """Those whose last output `step` has yet to return."""
        with self._lock:
            return len(self._local.unfinished_ids())

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads and checks an adapter before its first request. Returns True, or raises the reason for a refusal."""
        with self._lock:
            self._load(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Returns whether the id was listed. Running requests keep their weights."""
        with self._lock:
            return self._local.catalogue.unlist(lora_id)

    def list_loras(self) -> set[int]:
        """The ids that `add_lora` or `add_request` was given, and that were not removed since."""
        return set(self._local.catalogue.listed)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer where that package is installed, and otherwise one with its common methods."""
        if self._public_tokenizer is None:
            self._public_tokenizer = public_tokenizer(required(self._local.tokenizer, "get_tokenizer"))
        return self._public_tokenizer

    @property
    def tokenizer(self) -> Any:
        """None with skip_tokenizer_init."""
        return None if self._local.tokenizer is None else self.get_tokenizer()

    def get_model_config(self) -> ModelView:
        return self.model_config

    @property
    def vllm_config(self) -> EngineView:
        limits, args = self._local.limits, self._local.config.args
        return EngineView(
            self.model_config,
            CacheView(limits.block_size, limits.num_blocks, limits.prefix_caching),
            SchedulerView(limits.max_num_seqs, limits.max_num_batched_tokens),
            ParallelView(args.tensor_parallel_size, args.pipeline_parallel_size, args.data_parallel_size),
        )

    @property
    def model_executor(self) -> Executor:
        """Only as a way to `load_weights`, for trainers that take it."""
        return Executor(self.load_weights)

    @model_executor.deleter
    def model_executor(self) -> None:
        """Scripts delete it before the engine. The memory returns with the engine."""

    def get_supported_tasks(self) -> tuple[str, ...]:
        pooler = self._local.config.model.pooler
        return ("generate",) if pooler is None else pooler.tasks

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix, and returns whether it could: not while requests are running."""
        with self._lock:
            return self._local.reset_prefix_cache()

    def get_metrics(self) -> list[Metric]:
        """The counters of speculative decoding for each replica, since this object was made."""
        all_counts = [counts for counts in self._local.draft_counts() if counts is not None]
        if not all_counts:
            logger.info("get_metrics() is empty without speculative_config; the server's /metrics has the others.")
        model = self.model_config.model
        return [metric for replica, counts in enumerate(all_counts) for metric in draft_metrics(counts, model, replica)]

    def _admit(
        self,
        prompt: object,
        params: object,
        lora_request: LoRARequest | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        priority: int,
    ) -> Request:
        if isinstance(params, PoolingParams):
            tokenization = pooling_tokenization(lora_request, None, tokenization_kwargs)
            return as_requests(self._local.pooling.admit([prompt], [params], None, tokenization, priority))[0]
        if not isinstance(params, SamplingParams):
            raise checks.refusal("params", "a SamplingParams or a PoolingParams", params)
        (request,) = self._local.intake.admit(
            [prompt], [params], [priority], PLAIN_TEXT.changed_by(tokenization_kwargs)
        )
        return request if lora_request is None else request.using(self._load(lora_request))

    def _load(self, lora_request: LoRARequest) -> LoadedAdapter | None:
        catalogue = self._local.catalogue
        (adapter,) = self._local.load_adapters([catalogue.checked(lora_request)])
        catalogue.listed[lora_request.lora_int_id] = lora_request
        return adapter
