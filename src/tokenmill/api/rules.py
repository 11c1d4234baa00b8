"""SamplingParams, checked against one model and put in the engine's terms."""

import dataclasses
from dataclasses import dataclass

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.params import SamplingParams, beam_width
from tokenmill.plan import LogitEdits, LogprobsMode, Sampling
from tokenmill.text.tokenizer import Tokenizer

# The likeliest token alone has more probability than this, so any smaller top_p means the same but may round to 0.
_MIN_TOP_P = 1e-9


@dataclass(frozen=True)
class ModelLimits:
    vocab_size: int
    max_logprobs: int  # -1 is no limit
    eos_token_ids: frozenset[int]
    logprobs_mode: LogprobsMode


@dataclass(frozen=True)
class Rules:
    """What all jobs made from one SamplingParams share."""

    params: SamplingParams  # a checked copy, out of the caller's reach
    sampling: Sampling  # each job replaces the seed
    stop_token_ids: frozenset[int]


def make_rules(given: object, limits: ModelLimits, tokenizer: Tokenizer | None) -> Rules:
    if not isinstance(given, SamplingParams):
        raise checks.refusal("sampling_params", "a SamplingParams, or a list with one for each prompt", given)
    params = dataclasses.replace(given)  # runs the checks again, as fields may have been assigned since
    for name in ("stop", "bad_words", "structured_outputs", "guided_decoding", "thinking_token_budget"):
        if getattr(params, name) not in (None, []) and tokenizer is None:
            raise ValidationError(f"{name} needs the tokenizer. Drop it, or skip_tokenizer_init.", parameter=name)
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        checks.token_ids(name, list(getattr(params, name) or ()), limits.vocab_size)

    if (beam_width(params) or 0) > limits.vocab_size:
        name = "n" if params.best_of is None else "best_of"
        raise checks.refusal(
            name, f"a beam width of at most the vocabulary's size, {limits.vocab_size}", beam_width(params)
        )

    asked_stops = frozenset(params.stop_token_ids or ())
    ending_token_ids = asked_stops | limits.eos_token_ids
    held_back = asked_stops - limits.eos_token_ids if params.constraint else ending_token_ids
    sampling = Sampling(
        temperature=0.0 if params.use_beam_search else params.temperature,
        top_k=params.top_k if 0 < params.top_k < limits.vocab_size else 0,
        top_p=max(params.top_p, _MIN_TOP_P),
        min_p=params.min_p,
        edits=_edits(params, held_back, _bad_words(params, limits, tokenizer)),
        logprobs=_logprob_count("logprobs", params.logprobs, limits),
        prompt_logprobs=_logprob_count("prompt_logprobs", params.prompt_logprobs, limits),
        logprobs_mode=limits.logprobs_mode,
    )
    # A complete grammar ends the reply, so under one it is the mask that heeds min_tokens and ignore_eos.
    return Rules(params, sampling, asked_stops if params.ignore_eos and not params.constraint else ending_token_ids)


def _edits(
    params: SamplingParams, ending_token_ids: frozenset[int], bad_words: tuple[tuple[int, ...], ...]
) -> LogitEdits | None:
    """None where nothing would change, which keeps the job on the sampler's fast path."""
    held_back = ending_token_ids if params.min_tokens else frozenset()
    allowed = None if params.allowed_token_ids is None else frozenset(params.allowed_token_ids)
    if allowed is not None and allowed <= held_back.union(word[0] for word in bad_words if len(word) == 1):
        raise ValidationError(
            "min_tokens or bad_words bans every id in allowed_token_ids. Allow at least one other token.",
            parameter="allowed_token_ids",
        )
    edits = LogitEdits(
        allowed_token_ids=None if allowed is None else tuple(sorted(allowed)),
        logit_bias={token_id: bias for token_id, bias in (params.logit_bias or {}).items() if bias},
        min_tokens=params.min_tokens if held_back else 0,
        ending_token_ids=tuple(sorted(held_back)),
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        bad_words=bad_words,
    )
    return None if edits == LogitEdits() else edits


def _bad_words(params: SamplingParams, limits: ModelLimits, tokenizer: Tokenizer | None) -> tuple[tuple[int, ...], ...]:
    if not params.bad_words or tokenizer is None:
        return ()
    spellings = [space + word.lstrip() for word in params.bad_words for space in ("", " ")]
    words = {tuple(ids) for ids in tokenizer.encode_all(spellings, add_special_tokens=False)}
    # The model cannot write a token that is outside its vocabulary, so such a word needs no ban.
    return tuple(sorted(word for word in words if word and max(word) < limits.vocab_size))


def _logprob_count(name: str, asked: int | None, limits: ModelLimits) -> int | None:
    if asked is None:
        return None
    count = limits.vocab_size if asked == -1 else min(asked, limits.vocab_size)
    if limits.max_logprobs != -1 and count > limits.max_logprobs:
        raise ValidationError(
            f"{name}={asked} asks for more than the limit of {limits.max_logprobs} tokens. "
            "Ask for fewer, or raise the engine's max_logprobs (-1 lifts the limit).",
            parameter=name,
        )
    return count
