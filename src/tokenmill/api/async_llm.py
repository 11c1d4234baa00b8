"""AsyncLLM: streaming generation for people who write their own server, with vLLM's interface."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tokenmill import checks
from tokenmill.api.adapters import LoadedAdapter
from tokenmill.api.intake import Request, required
from tokenmill.api.pooling.intake import pooling_tokenization
from tokenmill.api.pooling.requests import as_requests, result_of
from tokenmill.api.pooling.results import as_pooled
from tokenmill.api.prompts import PLAIN_TEXT, PromptType
from tokenmill.api.remote import RemoteEngine
from tokenmill.api.stream import Stream
from tokenmill.api.upkeep import orders
from tokenmill.beams import BeamSearchParams, as_sampling_params
from tokenmill.compat.awaitable import awaitable
from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import num_ranks
from tokenmill.config.views import ModelView, model_view
from tokenmill.errors import EngineDeadError, ValidationError
from tokenmill.lora_request import LoRARequest
from tokenmill.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from tokenmill.params import RequestOutputKind, SamplingParams
from tokenmill.pooled import PoolingParams
from tokenmill.text.public_tokenizer import public_tokenizer


class AsyncEngineArgs(EngineArgs):
    """The same arguments, under the name that vLLM gives them here."""


class AsyncLLM:
    """A model, loaded in a child process for each replica. Creating it blocks until then, and needs no event loop.

    Use it from one event loop at a time. `shutdown`, deleting it, or the end of this process ends the children.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        if not isinstance(engine_args, EngineArgs):
            raise checks.refusal("engine_args", "an AsyncEngineArgs", engine_args)
        self._engine = RemoteEngine(engine_args)
        weakref.finalize(self, self._engine.close)
        self.model_config = model_view(self._engine.config, self._engine.max_model_len, self._engine.dtype)
        self._streams: dict[str, Stream | None] = {}  # by request id; None while the prompt is being read
        self._aborted_early: set[str] = set()
        self._public_tokenizer: Any = None

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> "AsyncLLM":
        """`usage_context` labels vLLM's usage reports. Tokenmill sends none."""
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        data_parallel_rank: int | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `sampling_params.output_kind` says. Closing or cancelling the generator aborts it."""
        tokenization = PLAIN_TEXT.changed_by(tokenization_kwargs)
        with self._holding(request_id):
            admit = self._engine.intake.admit
            (request,) = await asyncio.to_thread(admit, [prompt], [sampling_params], [priority], tokenization)
            adapter = None if lora_request is None else await self._load(lora_request)
            kind = request.params.output_kind
            request = replace(request.using(adapter), id=request_id, replica=data_parallel_rank)
            async for (reply,) in await self._submit(request, incremental=kind is not RequestOutputKind.FINAL_ONLY):
                yield reply.take(delta=kind is RequestOutputKind.DELTA)

    def beam_search(
        self, prompt: PromptType, request_id: str, params: BeamSearchParams, lora_request: LoRARequest | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields one output, whose choices are the beams, best first. It is aborted as `generate` is."""
        sampling = as_sampling_params(params, self._engine.config.args.max_logprobs)
        sampling.output_kind = RequestOutputKind.FINAL_ONLY
        return self.generate(prompt, sampling, request_id, lora_request=lora_request)

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        data_parallel_rank: int | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields one output, for `pooling_params.task` or the model's own. That of an aborted request is empty."""
        tokenization = pooling_tokenization(lora_request, truncate_prompt_tokens, tokenization_kwargs)
        with self._holding(request_id):
            batches = self._engine.pooling.admit([prompt], [pooling_params], None, tokenization, priority)
            (request,) = await asyncio.to_thread(as_requests, batches)
            request = replace(request, id=request_id, replica=data_parallel_rank)
            async for (reply,) in await self._submit(request, incremental=False):
                yield replace(as_pooled(*result_of(reply)), request_id=request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request's generator ends with an output whose finish reason is "abort". Unknown ids are passed over."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if stream := self._streams.get(each):
                self._engine.abort(stream)
            elif each in self._streams:
                self._aborted_early.add(each)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads and checks an adapter before its first request. Returns True, or raises the reason for a refusal."""
        await self._load(lora_request)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Returns whether the id was listed. Running requests keep their weights."""
        return self._engine.catalogue.unlist(lora_id)

    async def list_loras(self) -> set[int]:
        """The ids that were added or used, and not removed since."""
        return set(self._engine.catalogue.listed)

    def get_tokenizer(self, lora_request: LoRARequest | None = None) -> Any:
        """As `LLM.get_tokenizer`, and the result may be awaited. Every adapter uses the model's tokenizer."""
        if self._public_tokenizer is None:
            self._public_tokenizer = awaitable(public_tokenizer(required(self._engine.tokenizer, "get_tokenizer")))
        return self._public_tokenizer

    @property
    def tokenizer(self) -> Any:
        return self.get_tokenizer()

    async def get_model_config(self) -> ModelView:
        return self.model_config

    async def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix, and returns whether it could: not while requests are running."""
        return await self._engine.reset_prefix_cache()

    async def load_weights(self, source: orders.WeightSource) -> None:
        """As `LLM.load_weights`. Running requests finish on the old weights first, and new ones wait."""
        await self._engine.upkeep.load_weights(source)

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """As `LLM.collective_rpc`."""
        await self.load_weights(orders.reloaded_source(method, timeout, args, kwargs, self._engine.config))
        return [None] * num_ranks(self._engine.config.args)

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """As `LLM.sleep`."""
        await self._engine.upkeep.sleep(level, mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._engine.upkeep.wake_up(tags)

    async def is_sleeping(self) -> bool:
        return await self._engine.upkeep.is_sleeping()

    async def check_health(self) -> None:
        """Raises EngineDeadError if no replica is left."""
        self._engine.attach()
        if (death := self.dead_error) is not None:
            raise death

    @property
    def errored(self) -> bool:
        return self.dead_error is not None

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def is_stopped(self) -> bool:
        return self.errored

    @property
    def dead_error(self) -> EngineDeadError | None:
        return self._engine.death()

    def shutdown(self) -> None:
        """Ends the engine's processes. Running requests raise EngineDeadError."""
        self._engine.close()

    @contextmanager
    def _holding(self, request_id: str) -> Iterator[None]:
        """Whatever is unfinished under the id is aborted at the end."""
        if checks.text("request_id", request_id) in self._streams:
            raise ValidationError(f"Request {request_id!r} is still running. Use another id.", parameter="request_id")
        self._streams[request_id] = None
        try:
            yield
        finally:
            self._aborted_early.discard(request_id)
            if left := self._streams.pop(request_id):
                self._engine.abort(left)

    async def _submit(self, request: Request, *, incremental: bool) -> Stream:
        await self._engine.upkeep.wait()
        stream = self._streams[request.id] = self._engine.submit([request], incremental=incremental)
        if request.id in self._aborted_early:
            self._engine.abort(stream)
        return stream

    async def _load(self, lora_request: LoRARequest) -> LoadedAdapter:
        adapter = await self._engine.load_adapter(lora_request)
        self._engine.catalogue.listed[lora_request.lora_int_id] = lora_request
        return adapter


AsyncLLMEngine = AsyncLLM
