"""SamplingParams: how a request chooses its tokens and when it stops, with vLLM's fields and defaults."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import Any, Literal, TypeVar

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.structured import StructuredOutputsParams, as_structured

_Class = TypeVar("_Class", bound=type[Any])

MAX_CHOICES = 16384
MAX_BEAM_WIDTH = 256  # a step ranks twice its square of paths on the host
MAX_LENGTH_PENALTY = 16  # either way; no length overflows by it
MAX_PHRASES = 1024  # in `stop`, and in `bad_words`
MAX_PHRASE_CHARACTERS = 4096
# Within these bounds no logit overflows float32 on its way to the draw.
MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 1e6
MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY = 1e-6, 1e6
MAX_BIAS = 1e9

# vLLM's fields that would change the result: the values under which each does nothing, and what to do instead.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "logits_processors": ((None, [], ()), "Use logit_bias, allowed_token_ids or bad_words."),
    "extra_args": ((None, {}), "Remove it: nothing here would read it."),
}
# What a beam search cannot honour, with the values under which each does nothing.
_NOT_WITH_BEAMS: dict[str, tuple[object, ...]] = {
    "temperature": (0, 1),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": (None, {}),
    "allowed_token_ids": (None,),
    "bad_words": ([],),
    "structured_outputs": (None,),
    "guided_decoding": (None,),
    "thinking_token_budget": (None,),
    "min_tokens": (0,),
    "stop": ([],),
}
# Spelling would not lead from these to the right field.
_TRANSFORMERS_NAMES = {
    "max_new_tokens": "Did you mean 'max_tokens'?",
    "num_return_sequences": "Did you mean 'n'?",
    "do_sample": "For greedy decoding, set temperature=0.",
}


class RequestOutputKind(Enum):
    """What each output of a stream holds. `LLM` returns finished requests, whatever the kind."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


def correcting_misspellings(what: str, remedies: Mapping[str, str] | None = None) -> Callable[[_Class], _Class]:
    """Keeps a dataclass's signature, by which some libraries choose the keywords that they pass on."""

    def decorate(cls: _Class) -> _Class:
        initialise, known = cls.__init__, cls.__dataclass_fields__

        @functools.wraps(initialise)
        def checked(self: object, *values: Any, **keywords: Any) -> None:
            for name in keywords:
                if remedies and name in remedies:
                    raise ValidationError(f"{name!r} is not {what}. {remedies[name]}", parameter=name)
                if name not in known:
                    raise checks.unknown_name(name, what, known)
            initialise(self, *values, **keywords)

        cls.__init__ = checked
        return cls

    return decorate


@correcting_misspellings("a sampling parameter", _TRANSFORMERS_NAMES)
@dataclass(slots=True)
class SamplingParams:
    """See docs/python-api.md for each field. Fields may be assigned later: a request checks them again."""

    n: int = 1
    _: KW_ONLY
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None

    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = field(default=None, repr=False)  # its old name
    thinking_token_budget: int | None = None

    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    truncate_prompt_tokens: int | None = None

    use_beam_search: bool = False
    best_of: int | None = None  # the width of a beam search; otherwise only n
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    # Scripts pass and read these. Any value that would change the result is refused.
    logits_processors: Any = field(default=None, repr=False)
    extra_args: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.use_beam_search = checks.switch("use_beam_search", self.use_beam_search or False)
        self._check_draw()
        self._check_edits()
        self._check_constraints()
        self._check_stopping()
        self._check_reporting()
        self._check_search()
        self._refuse_unsupported()

    @classmethod
    def from_optional(cls, **keywords: Any) -> SamplingParams:
        """For an API's fields: None means the default (but no limit for max_tokens), and biases clamp to ±100."""
        params = cls(**{name: value for name, value in keywords.items() if value is not None or name == "max_tokens"})
        if params.logit_bias:
            params.logit_bias = {token: min(max(bias, -100.0), 100.0) for token, bias in params.logit_bias.items()}
        return params

    def clone(self) -> SamplingParams:
        return copy.deepcopy(self)

    def _check_draw(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_CHOICES)
        self.temperature = checks.number("temperature", self.temperature, 0, MAX_TEMPERATURE)
        self.top_p = checks.number("top_p", self.top_p, 0, 1)
        if self.top_p == 0:
            raise checks.refusal("top_p", "above 0 (for greedy decoding, set temperature=0)", self.top_p)
        self.top_k = checks.integer("top_k", self.top_k, -1, 2**63 - 1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed

        if self.temperature > 0:
            self.temperature = max(self.temperature, MIN_TEMPERATURE)
        elif self.n > 1 and not self.use_beam_search:
            raise checks.refusal("n", "1 at temperature 0, where all choices would be the same", self.n)
        else:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0

    def _check_edits(self) -> None:
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number(
            "repetition_penalty", self.repetition_penalty, MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY
        )
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checks.token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise checks.refusal("allowed_token_ids", "at least one id, or None to allow all", [])
        self.bad_words = _phrases("bad_words", self.bad_words)
        if any(word.isspace() for word in self.bad_words):
            raise ValidationError(
                "bad_words holds a word that is only white space. Ban such tokens with logit_bias.",
                parameter="bad_words",
            )

    @property
    def constraint(self) -> StructuredOutputsParams | None:
        return self.structured_outputs or self.guided_decoding

    def _check_constraints(self) -> None:
        self.structured_outputs = as_structured("structured_outputs", self.structured_outputs)
        self.guided_decoding = as_structured("guided_decoding", self.guided_decoding)
        if self.structured_outputs and self.guided_decoding:
            raise ValidationError(
                "guided_decoding is the old name of structured_outputs. Set only one.", parameter="guided_decoding"
            )
        if self.thinking_token_budget is not None:
            budget = checks.integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget

    def _check_stopping(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1, 2**63 - 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        self.stop = _phrases("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        stop_token_ids = [] if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = checks.token_ids("stop_token_ids", stop_token_ids)
        self.ignore_eos = checks.switch("ignore_eos", self.ignore_eos)
        self.include_stop_str_in_output = checks.switch("include_stop_str_in_output", self.include_stop_str_in_output)

    def _check_reporting(self) -> None:
        self.logprobs = _logprob_count("logprobs", self.logprobs)
        self.prompt_logprobs = _logprob_count("prompt_logprobs", self.prompt_logprobs)
        for name in ("detokenize", "skip_special_tokens", "spaces_between_special_tokens"):
            setattr(self, name, checks.switch(name, getattr(self, name)))
        if self.stop and not self.detokenize:
            raise ValidationError(
                "stop strings need text, but detokenize is False. Set it to True, or use stop_token_ids.",
                parameter="stop",
            )
        if not isinstance(self.output_kind, RequestOutputKind):
            raise checks.refusal("output_kind", "a RequestOutputKind", self.output_kind)
        self.truncate_prompt_tokens = checked_truncation(self.truncate_prompt_tokens)

    def _check_search(self) -> None:
        if not self.use_beam_search:
            self._refuse_search_options()
            return
        if self.best_of is None:
            checks.integer("n", self.n, 1, MAX_BEAM_WIDTH)
        else:
            self.best_of = checks.integer("best_of", self.best_of, min(self.n, MAX_BEAM_WIDTH), MAX_BEAM_WIDTH)
            checks.integer("n", self.n, 1, self.best_of)
        most = MAX_LENGTH_PENALTY
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -most, most)
        if self.early_stopping not in (True, False, "never"):
            raise checks.refusal("early_stopping", "True, False or 'never'", self.early_stopping)
        for name, harmless in _NOT_WITH_BEAMS.items():
            if getattr(self, name) not in harmless:
                raise not_with_beams(name)

    def _refuse_search_options(self) -> None:
        if self.best_of is not None and self.best_of != self.n:
            raise ValidationError(
                "best_of must equal n, except with use_beam_search. Raise n, set logprobs=0, and pick by "
                "cumulative_logprob.",
                parameter="best_of",
            )
        for name, harmless in (("length_penalty", 1), ("early_stopping", False)):
            if getattr(self, name) not in (None, harmless):
                raise ValidationError(
                    f"{name} belongs to beam search. Remove it, or set use_beam_search.", parameter=name
                )

    def _refuse_unsupported(self) -> None:
        for name, (harmless, remedy) in _UNSUPPORTED.items():
            if getattr(self, name) not in harmless:
                raise ValidationError(f"{name} is not supported. {remedy}", parameter=name)


def beam_width(params: SamplingParams) -> int | None:
    return (params.best_of or params.n) if params.use_beam_search else None


def not_with_beams(name: str) -> ValidationError:
    return ValidationError(
        f"{name} is not supported with beam search, which ranks tokens by the model's own probabilities. Remove it.",
        parameter=name,
    )


def checked_truncation(value: object) -> int | None:
    if value is None:
        return None
    if (count := checks.integer("truncate_prompt_tokens", value, -1)) == 0:
        raise checks.refusal("truncate_prompt_tokens", "at least 1, or -1 for as many as fit", 0)
    return count


def _phrases(name: str, value: object) -> list[str]:
    phrases = [] if value is None else [checks.text(name, each) for each in checks.items(name, value, of="strings")]
    if len(phrases) > MAX_PHRASES:
        raise checks.refusal(name, f"at most {MAX_PHRASES} strings", len(phrases))
    for phrase in phrases:
        if not 0 < len(phrase) <= MAX_PHRASE_CHARACTERS:
            raise checks.refusal(name, f"made of strings of 1 to {MAX_PHRASE_CHARACTERS} characters", phrase)
    return phrases


def _biases(value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise checks.refusal("logit_bias", "a dict from token id to bias", value)
    # JSON has only strings for keys.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in value]
    biases = (checks.number("logit_bias", bias, -math.inf, MAX_BIAS) for bias in value.values())
    return dict(zip(checks.token_ids("logit_bias", keys), (max(bias, -MAX_BIAS) for bias in biases), strict=True))


def _logprob_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    return 1 if value is True else checks.integer(name, value, -1)  # vLLM reads True as 1
