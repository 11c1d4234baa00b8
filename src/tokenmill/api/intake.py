"""The door: prompts and parameters are checked here, and leave as jobs that the engine can trust."""

import dataclasses
import hashlib
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import EllipsisType

from tokenmill import checks
from tokenmill.api.adapters import LoadedAdapter
from tokenmill.api.constraints import Constraints
from tokenmill.api.images.expansion import Expander
from tokenmill.api.prompts import Prompt, Tokenization, read_prompt
from tokenmill.api.rules import ModelLimits, Rules, make_rules
from tokenmill.config.engine import EngineConfig
from tokenmill.config.structured_options import structured_settings
from tokenmill.config.vision import UNAPPLIED_ADAPTER
from tokenmill.errors import ValidationError
from tokenmill.logs import logger
from tokenmill.lora_request import LoRARequest
from tokenmill.params import SamplingParams, beam_width
from tokenmill.plan import Beams, Job, PlacedImage
from tokenmill.text.chat import engine_templates
from tokenmill.text.thinking import THINKING_FORMATS, ThinkingFormat, recognise_thinking
from tokenmill.text.tokenizer import Tokenizer

# The tokenizer works on a batch in parallel, but its results take tens of times the memory of the ids.
_PROMPTS_PER_ENCODING = 256
_MAX_CHARACTERS_PER_TOKEN = 128  # on average over a prompt; real text has about 4
# OpenAI's and vLLM's words. Gateways and agents look for them, and then shorten the conversation or try a larger model.
TOO_LONG = "This model's maximum context length is {} tokens."


@dataclass(frozen=True, slots=True)
class Request:
    """A prompt that passed the door, with a job for each choice."""

    id: str
    prompt: str | None
    params: SamplingParams
    jobs: list[Job]
    arrival_time: float
    trace_headers: Mapping[str, str] | None = None  # W3C trace context, from the client
    lora_request: LoRARequest | None = None
    kept_special_ids: frozenset[int] = frozenset()  # which reach the text in spite of skip_special_tokens
    replica: int | None = None  # the one that the client asks for

    def using(self, adapter: LoadedAdapter | None) -> "Request":
        if adapter is None:
            return self
        if adapter.changes_tower and self.jobs[0].images:
            raise ValidationError(f"Images are not accepted: {UNAPPLIED_ADAPTER}.", parameter="lora_request")
        jobs = [dataclasses.replace(job, adapter=adapter.digest) for job in self.jobs]
        return dataclasses.replace(self, jobs=jobs, lora_request=adapter.request)


class Intake:
    """Several threads may use it at once."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer | None, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._generation = config.generation
        self._pooling_model = config.args.model if config.model.pooler else None
        self._engine_seed = config.args.seed
        self._request_numbers = itertools.count()
        self._job_ids = itertools.count()

        eos_token_ids = config.eos_token_ids(tokenizer.eos_token_id if tokenizer else None)
        self._limits = ModelLimits(
            config.model.vocab_size, config.args.max_logprobs, eos_token_ids, config.args.logprobs_mode
        )
        self.constraints = Constraints(config, tokenizer) if tokenizer else None
        self._require_vision = config.require_vision
        self._expander = Expander(config.vision, tokenizer) if config.vision and tokenizer else None
        self.thinking = _named_thinking(config, tokenizer)

    def require_generation(self) -> None:
        if self._pooling_model is not None:
            raise ValidationError(
                f"{self._pooling_model!r} is running as a pooling model, which generates no text. Ask it for "
                "embeddings, classes or scores, or start a model that can generate with runner='generate'.",
                parameter="runner",
            )

    def default_params(self) -> SamplingParams:
        try:
            return SamplingParams.from_optional(**self._generation.sampling_defaults)
        except ValidationError as error:
            raise ValidationError(
                f"In the model's generation config, {error} Pass your own SamplingParams.", parameter=error.parameter
            ) from None

    def admit(
        self,
        prompts: Sequence[object],
        params: Sequence[object],
        priorities: Sequence[object],
        tokenization: Tokenization,
        *,
        thinking: ThinkingFormat | EllipsisType | None = ...,
    ) -> list[Request]:
        """Takes parameters and a priority for each prompt. One fault refuses them all, and leaves no trace.

        Constraints start after `thinking`, which is by default the engine's. A picture takes a tenth of a second or
        more, so a front with an event loop calls this in a worker thread.
        """
        self.require_generation()
        thinking = self.thinking if isinstance(thinking, EllipsisType) else thinking
        constrained: dict[tuple[int, str], Rules] = {}
        arrival_time = time.time()
        distinct = {id(each): each for each in params}  # most calls share one among all their prompts
        rules_of = {key: make_rules(each, self._limits, self._tokenizer) for key, each in distinct.items()}
        read = []
        for index, given in enumerate(prompts):
            with blaming("prompt", index, len(prompts)):
                read.append(read_prompt(given, may_have_images=True))
                if read[-1].token_ids is None and not (
                    rules_of[id(params[index])].params.truncate_prompt_tokens or tokenization.truncate_prompt_tokens
                ):
                    refuse_hopeless(read[-1].text or "", self._max_model_len)

        checked = []
        for index, (prompt, token_ids) in enumerate(self._with_token_ids(read, tokenization.add_special_tokens)):
            rules = rules_of[id(params[index])]
            with blaming("prompt", index, len(prompts)):
                num_kept = rules.params.truncate_prompt_tokens or tokenization.truncate_prompt_tokens
                token_ids, images = self._with_images(prompt, token_ids, num_kept)
                token_ids = self._fit(token_ids, num_kept, tokenization.truncation_side)
                priority = checks.integer("priority", priorities[index], -(2**63), 2**63 - 1)
                rules = self._constrained(rules, token_ids, thinking, constrained)
            checked.append((prompt, token_ids, images, rules, priority))

        requests = []
        for (prompt, token_ids, images, rules, priority), number in zip(checked, self._request_numbers, strict=False):
            jobs = self._jobs(number, token_ids, images, rules, priority, prompt.cache_salt)
            requests.append(Request(str(number), prompt.text, rules.params, jobs, arrival_time))
        return requests

    def tokenize(self, given: object, *, add_special_tokens: bool) -> list[int]:
        """The token ids that `admit` would give a prompt, with its images' among them, however many they are."""
        ((prompt, token_ids),) = self._with_token_ids([read_prompt(given, may_have_images=True)], add_special_tokens)
        if not prompt.pictures:
            return token_ids
        self._require_vision("multi_modal_data")
        assert self._expander is not None
        return self._expander.token_ids(token_ids, prompt.pictures, prompt.processor_changes)

    def _constrained(
        self, rules: Rules, token_ids: list[int], thinking: ThinkingFormat | None, made: dict[tuple[int, str], Rules]
    ) -> Rules:
        params = rules.params
        if self.constraints is None or (params.constraint is None and params.thinking_token_budget is None):
            return rules
        opening = self.constraints.opening_after(token_ids, thinking)
        if (key := (id(rules), opening)) not in made:
            sampling = dataclasses.replace(rules.sampling, constraint=self.constraints.make(params, thinking, opening))
            made[key] = dataclasses.replace(rules, sampling=sampling)
        return made[key]

    def _with_token_ids(self, prompts: list[Prompt], add_special_tokens: bool) -> Iterator[tuple[Prompt, list[int]]]:
        for start in range(0, len(prompts), _PROMPTS_PER_ENCODING):
            batch = prompts[start : start + _PROMPTS_PER_ENCODING]
            texts = [prompt.text or "" for prompt in batch if prompt.token_ids is None]
            encoded = iter(self._encode(texts, add_special_tokens) if texts else ())
            for prompt in batch:
                yield prompt, next(encoded) if prompt.token_ids is None else prompt.token_ids

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        return required(self._tokenizer, "A text prompt").encode_all(texts, add_special_tokens=add_special_tokens)

    def _with_images(
        self, prompt: Prompt, token_ids: list[int], num_kept: int | None
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        if prompt.pictures:
            self._require_vision("multi_modal_data")
        if self._expander is None:
            return token_ids, ()
        longest = self._max_model_len - 1
        token_ids, images = self._expander.expand(token_ids, prompt.pictures, prompt.processor_changes, longest)
        if images and len(token_ids) > longest:
            raise ValidationError(
                f"{TOO_LONG.format(self._max_model_len)} With its images the prompt has at least {len(token_ids)} "
                "tokens. Send fewer images, make them smaller with mm_processor_kwargs, or raise max_model_len.",
                parameter="prompt",
            )
        if images and num_kept is not None and 0 < num_kept < len(token_ids):
            raise ValidationError(
                "truncate_prompt_tokens cannot cut a prompt that has images. Remove it, and shorten the text.",
                parameter="truncate_prompt_tokens",
            )
        return token_ids, images

    def _fit(self, token_ids: list[int], num_kept: int | None, cut_side: str | None) -> list[int]:
        longest = self._max_model_len - 1  # the reply needs room for a token
        if num_kept is not None:
            num_kept = longest if num_kept == -1 else num_kept
            token_ids = token_ids[:num_kept] if cut_side == "right" else token_ids[-num_kept:]
        if not token_ids:
            raise ValidationError("The prompt is empty. Give it at least one token.", parameter="prompt")
        if len(token_ids) > longest:
            raise ValidationError(
                f"{TOO_LONG.format(self._max_model_len)} "
                f"The prompt has {len(token_ids)} tokens, but max_model_len is {self._max_model_len} and the reply "
                "needs at least one. Shorten the prompt, set truncate_prompt_tokens, or raise max_model_len.",
                parameter="prompt",
            )
        check_vocabulary(token_ids, self._limits.vocab_size)
        return token_ids

    def _jobs(
        self,
        number: int,
        token_ids: list[int],
        images: tuple[PlacedImage, ...],
        rules: Rules,
        priority: int,
        cache_salt: bytes,
    ) -> list[Job]:
        params = rules.params
        bounds = (self._max_model_len - len(token_ids), params.max_tokens, self._generation.max_tokens_cap)
        max_tokens = min(bound for bound in bounds if bound is not None)
        source = f"engine {self._engine_seed} {number}" if params.seed is None else f"request {params.seed}"
        jobs = []
        for choice in range(params.n):
            sampling = dataclasses.replace(
                rules.sampling,
                seed=int.from_bytes(hashlib.blake2b(f"{source} {choice}".encode(), digest_size=8).digest(), "little"),
                prompt_logprobs=rules.sampling.prompt_logprobs if choice == 0 else None,
            )
            job_id, stops = next(self._job_ids), rules.stop_token_ids
            jobs.append(Job(job_id, token_ids, max_tokens, sampling, stops, priority, cache_salt, images=images))
        if (width := beam_width(params)) is None:
            return jobs
        beams = Beams(tuple(job.id for job in jobs), width, params.length_penalty, params.early_stopping is True)
        return [dataclasses.replace(job, beams=beams) for job in jobs]


def _named_thinking(config: EngineConfig, tokenizer: Tokenizer | None) -> ThinkingFormat | None:
    name = structured_settings(config.args).reasoning_parser
    if name != "auto":
        return THINKING_FORMATS[name] if name else None
    templates = engine_templates(required(tokenizer, "reasoning_parser"), config.args.chat_template)
    if (found := recognise_thinking(templates.values())) is None:
        logger.info("reasoning_parser='auto' changes nothing: the chat template has no thinking tags.")
    return found


def refuse_hopeless(text: str, max_model_len: int) -> None:
    """Tokenizing takes about a second for each megabyte, so text that is far too long is refused unread."""
    if len(text) > (most := _MAX_CHARACTERS_PER_TOKEN * max_model_len):
        raise ValidationError(
            f"{TOO_LONG.format(max_model_len)} "
            f"The prompt has {len(text)} characters, and the limit for a max_model_len of {max_model_len} is {most}. "
            "Shorten the prompt, set truncate_prompt_tokens, or raise max_model_len.",
            parameter="prompt",
        )


def check_vocabulary(token_ids: list[int], vocab_size: int) -> None:
    if (highest := max(token_ids)) >= vocab_size:
        raise ValidationError(
            f"The prompt holds token id {highest}, but the model's vocabulary ends at {vocab_size - 1}. "
            "Use the tokenizer that belongs to this model.",
            parameter="prompt",
        )


def required(tokenizer: Tokenizer | None, by: str) -> Tokenizer:
    if tokenizer is None:
        raise ValidationError(
            f"{by} needs the tokenizer, which skip_tokenizer_init left out. Drop that argument, or use token ids.",
            parameter="skip_tokenizer_init",
        )
    return tokenizer


@contextmanager
def blaming(noun: str, index: int, count: int) -> Iterator[None]:
    """Says which of several inputs an error is about."""
    try:
        yield
    except ValidationError as error:
        raise blamed(error, noun, index, count) from None


def blamed(error: ValidationError, noun: str, index: int, count: int) -> ValidationError:
    if count == 1:
        return error
    return ValidationError(f"{error} (The {noun} at index {index}.)", parameter=error.parameter)
