"""What the rooms hand each other: a job goes in, plans and results circle, updates come out.

    api --Job--> scheduler --Plan--> runner --StepResult--> scheduler --Update--> api

Everything here is plain data about token ids. It is valid by the time it is built: the API checks at the door.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    Ints: TypeAlias = array[int]
else:
    Ints = array  # typecode "i": 32 bits, which the runner joins as bytes

FinishReason = Literal["stop", "length", "abort", "error"]

# What the sampler draws from logits that hold NaN or +inf, or nothing but -inf.
NO_TOKEN = -1


def pending_token(draw: int) -> int:
    """Stands for a token that the host has not seen yet: the `draw`-th that the previous plan samples.

    Real ids are never negative. The device looks the value up, so the next step need not wait for it.
    """
    return -1 - draw


@dataclass(frozen=True)
class Limits:
    """What every plan stays within."""

    max_model_len: int  # the blocks hold at least one sequence this long, so the first in line can always go on
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
    block_size: int
    prefix_caching: bool = True
    chunked_prefill: bool = True  # without it, max_num_batched_tokens is at least max_model_len
    num_adapter_slots: int = 0  # the distinct adapters that one step may use


@dataclass(frozen=True, slots=True)
class LogitEdits:
    """Changes to a row of logits before the draw, in their order of application."""

    allowed_token_ids: tuple[int, ...] | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    ending_token_ids: tuple[int, ...] = ()  # banned until the output has min_tokens
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bad_words: tuple[tuple[int, ...], ...] = ()  # a word's last token is banned when the output ends in the rest


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose each token of one job, and what to report about it."""

    temperature: float = 0.0  # 0 is greedy, and then the three filters are off
    top_k: int = 0  # 0 is off; otherwise less than the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 64 well-mixed bits, unsigned; with the position and the token id they fix the noise
    edits: LogitEdits | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class Job:
    """One sequence to generate. A request for `n` choices is `n` jobs, which share blocks through the prefix cache."""

    id: int
    prompt_token_ids: list[int]  # not empty
    max_tokens: int  # at least 1; with the prompt, at most the engine's max_model_len
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()  # end-of-sequence ids among them
    priority: int = 0  # lower runs first; equals run in order of arrival
    cache_salt: bytes = b""  # only jobs with the same salt share cached blocks
    adapter: bytes | None = None  # the digest of one that the engine has accepted


class Chunk(NamedTuple):
    """One job's share of a step: consecutive tokens whose keys and values the step computes."""

    job: Job
    start: int  # position of the first token; the cache holds all before it, or will once this step has stored its own
    token_ids: Ints  # only a decoding chunk's may be a pending_token
    blocks: Ints  # the job's block table, up to the block of the chunk's last token
    # One token, and earlier steps computed every token before it. The first chunk after admission is never
    # decoding, even if it is one token long: its cache hits may be blocks that this very step fills.
    decoding: bool
    samples: bool  # it ends at the job's last token, so the step draws the next
    # With `samples` and logit edits: all of the job's tokens, of which the last may be a pending_token.
    history: Ints | None = None
    # With prompt logprobs: positions in this chunk whose logits must score the prompt token that follows them.
    scored: range = range(0)

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True, slots=True)
class Plan:
    """One step. Decoding chunks come first. Draws are numbered in the order of the chunks that sample."""

    chunks: list[Chunk]
    num_tokens: int
    adapter_slots: dict[bytes, int] = field(default_factory=dict)  # where each adapter of its chunks is to be


class TokenScore(NamedTuple):
    """A token's log-probability before any edit or filter, and the likeliest tokens at its position."""

    logprob: float
    rank: int  # from 1
    top_token_ids: list[int]  # likeliest first
    top_logprobs: list[float]


@dataclass(frozen=True, slots=True)
class StepResult:
    """What the runner made of a plan."""

    token_ids: list[int]  # one for each draw, or NO_TOKEN
    scores: dict[int, TokenScore] = field(default_factory=dict)  # by job id, for draws that want logprobs
    prompt_scores: dict[int, list[TokenScore]] = field(default_factory=dict)  # by job id, one for each scored position


class Update(NamedTuple):
    """News of one job. The update that has a finish reason is its last."""

    job_id: int
    token_ids: list[int]  # new since the last update; with "stop" the last is the stop token; empty with "error"
    finish_reason: FinishReason | None = None
    scores: list[TokenScore] | None = None  # one for each new token, if the job wants logprobs
    # These come with a job's first update only.
    prompt_scores: list[TokenScore] | None = None  # for each prompt token but the first
    num_cached_tokens: int = 0
    scheduled_time: float | None = None  # when it first left the queue, as time.time() counts
    error: str | None = None  # the cause of an "error" that did not come from the logits


class Load(NamedTuple):
    """The scheduler at one moment."""

    num_running: int = 0  # jobs
    num_waiting: int = 0
    cache_usage: float = 0.0  # the share of blocks that jobs hold
    # Since it started:
    num_preemptions: int = 0
    num_computed_tokens: int = 0  # by the steps recorded so far
