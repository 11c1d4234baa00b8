"""LLM: offline generation, with vLLM's interface."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenmill import checks
from tokenmill.api.beams import as_beam_output
from tokenmill.api.intake import blaming, required
from tokenmill.api.llm_engine import LLMEngine
from tokenmill.api.metrics import Metric
from tokenmill.api.pooling.offline import PoolingMethods
from tokenmill.api.progress import Progress
from tokenmill.api.prompts import PLAIN_TEXT, TEMPLATED_TEXT, PromptType, Tokenization, one_each, split_prompts
from tokenmill.api.reply import Reply
from tokenmill.api.upkeep.offline import TrainingMethods
from tokenmill.beams import BeamSearchOutput, BeamSearchParams, as_sampling_params
from tokenmill.config.options import EngineArgs
from tokenmill.lora_request import LoRARequest
from tokenmill.outputs import RequestOutput
from tokenmill.params import SamplingParams
from tokenmill.text.chat import ChatOptions, as_templates, model_templates, read_template
from tokenmill.text.images.prompt import chat_prompt


class LLM(PoolingMethods, TrainingMethods):
    """A model, loaded in this process. Keywords are the engine arguments: see docs/engine-arguments.md.

    Calls from several threads take turns. Deleting the object returns its memory. With several replicas, each runs in
    a child process.
    """

    def __init__(self, model: str | os.PathLike[str], **engine_args: Any) -> None:
        engine = self.llm_engine = LLMEngine(EngineArgs.from_keywords(model=model, **engine_args))
        self._local, self._lock = engine._local, engine._lock
        self.model_config = engine.model_config
        self.supported_tasks = engine.get_supported_tasks()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, and returns the outputs in the prompts' order.

        `sampling_params` and `lora_request` are one for all prompts or one for each; None takes the model's defaults,
        and no adapter. A lower `priority` runs first. `prompt_token_ids` is the old way to pass ids.
        """
        listed = split_prompts(prompts) if prompt_token_ids is None else _old_style_prompts(prompts, prompt_token_ids)
        return self._complete(
            listed, sampling_params, lora_request, priority, use_tqdm, PLAIN_TEXT.changed_by(tokenization_kwargs)
        )

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, written out by the model's chat template."""
        self._local.intake.require_generation()
        tokenizer = required(self._local.tokenizer, "chat")
        options = ChatOptions(
            chat_template=None if chat_template is None else read_template(chat_template),
            content_format=chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            template_variables=chat_template_kwargs,
        )
        options.refuse_variables("chat_template")
        # Scripts give a model a template by assigning `llm.get_tokenizer().chat_template`.
        assigned = getattr(self.llm_engine._public_tokenizer, "chat_template", None)
        templates = self._local.chat_templates
        is_theirs = assigned and as_templates(assigned) != model_templates(tokenizer)
        if is_theirs and self._local.config.args.chat_template is None:
            templates = as_templates(assigned)

        conversations = _split_conversations(messages)
        prompts = []
        for index, conversation in enumerate(conversations):
            with blaming("conversation", index, len(conversations)):
                prompt = chat_prompt(conversation, options, templates, tokenizer, self._local.config)
                prompts.append(prompt.read(mm_processor_kwargs))
        return self._complete(
            prompts, sampling_params, lora_request, priority, use_tqdm, TEMPLATED_TEXT.changed_by(tokenization_kwargs)
        )

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool | Callable[..., Any] = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` best continuations of each prompt. At most `concurrency_limit` prompts search at once."""
        sampling = as_sampling_params(params, self._local.config.args.max_logprobs)
        at_once = None if concurrency_limit is None else checks.integer("concurrency_limit", concurrency_limit, 1)
        outputs = self._complete(split_prompts(prompts), sampling, lora_request, None, use_tqdm, PLAIN_TEXT, at_once)
        return [as_beam_output(output, self._local.tokenizer) for output in outputs]

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer where that package is installed, and otherwise one with its common methods."""
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What `sampling_params=None` stands for: the defaults, changed by the model's generation_config.json."""
        return self._local.intake.default_params()

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix, and returns whether it could."""
        return self.llm_engine.reset_prefix_cache()

    def get_metrics(self) -> list[Metric]:
        """The counters of speculative decoding for each replica, since this object was made."""
        return self.llm_engine.get_metrics()

    def _complete(
        self,
        prompts: list[Any],
        params: object,
        lora_request: object,
        priority: object,
        use_tqdm: bool | Callable[..., Any],
        tokenization: Tokenization,
        at_once: int | None = None,
    ) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        all_params = one_each("sampling_params", params, len(prompts))
        priorities = one_each("priority", 0 if priority is None else priority, len(prompts))
        lora_requests = one_each("lora_request", lora_request, len(prompts))
        outputs: dict[str, RequestOutput] = {}
        with self._lock:
            adapters = self._local.load_adapters(lora_requests)
            admitted = self._local.intake.admit(prompts, all_params, priorities, tokenization)
            requests = [request.using(adapter) for request, adapter in zip(admitted, adapters, strict=True)]
            with contextlib.closing(Progress(len(requests), use_tqdm)) as progress:

                def collect(reply: Reply) -> None:
                    output = outputs[reply.request.id] = reply.take()
                    progress.count(output)

                at_once = at_once or max(len(requests), 1)
                for first in range(0, len(requests), at_once):
                    self._local.run(requests[first : first + at_once], collect)
        return [outputs[request.id] for request in requests]


def _split_conversations(messages: object) -> list[Any]:
    """One conversation or many, as a list. pandas reads each from a Parquet file as an array."""
    listed = checks.items("messages", messages, of="messages")
    return listed if all(isinstance(each, list | tuple) or hasattr(each, "tolist") for each in listed) else [listed]


def _old_style_prompts(texts: object, token_ids: object) -> list[Any]:
    listed = split_prompts(token_ids)
    labels = [None] * len(listed) if texts is None else one_each("prompts", split_prompts(texts), len(listed))
    return [{"prompt": text, "prompt_token_ids": ids} for text, ids in zip(labels, listed, strict=True)]
