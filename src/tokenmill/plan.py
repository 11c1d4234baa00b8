"""What the rooms hand each other: a job goes in, plans and results circle, updates come out.

    api --Job--> scheduler --Plan--> runner --StepResult--> scheduler --Update--> api

Everything here is plain data about token ids. It is valid by the time it is built: the API checks at the door.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from tokenmill.pooled import Pooling

if TYPE_CHECKING:
    import numpy as np

    Ints: TypeAlias = array[int]
    Masks: TypeAlias = np.typing.NDArray[np.uint32]
else:
    Masks = object  # [draws, words]: bit t % 32 of word t // 32 allows token t
    Ints = array  # typecode "i": 32 bits, which the runner joins as bytes

FinishReason = Literal["stop", "length", "abort", "error"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]

# What the sampler draws from logits that hold NaN or +inf, or nothing but -inf.
NO_TOKEN = -1
NO_STATE = -1  # in the place of a state slot: an empty past

LEAST_CHUNK_BLOCKS = 8  # windows hold a whole chunk, so a prompt that fits no other way is cut as finely as this


def pending_token(draw: int) -> int:
    """Stands for a token that the host has not seen yet: the `draw`-th that the previous plan samples.

    Real ids are never negative. The device looks the value up, so the next step need not wait for it. The draws of
    a plan's own `draft_steps` are numbered on from `Limits.max_draws`.
    """
    return -1 - draw


class StepCosts(NamedTuple):
    """Estimates of time, by which drafts are judged. A step of one token takes 1."""

    cheap_tokens: int  # in a step, before the device is bound by arithmetic
    cheap_token: float  # each of those but the first
    dear_token: float  # each beyond them
    verifying: float = 0.0  # a step's having drafts at all
    draft_step: float = 0.0  # a draft model's step, as a share of the model's with as many tokens

    def of_step(self, tokens: int) -> float:
        num_dear = max(tokens - self.cheap_tokens, 0)
        return 1 + (tokens - num_dear - 1) * self.cheap_token + num_dear * self.dear_token if tokens else 0.0

    def of_one_more(self, tokens: int) -> float:
        return self.of_step(tokens + 1) - self.of_step(tokens)


@dataclass(frozen=True)
class Speculation:
    """How to draft. A *draft* is a guess at one of a job's next tokens, which a step computes in order to verify it."""

    max_length: int  # the most drafts for one job in a step
    lengths: tuple[tuple[int, int], ...]  # ascending batch sizes from 1, each with the most drafts from there on
    max_step_drafts: int  # for all jobs together
    costs: StepCosts
    ngram_sizes: tuple[int, int] | None  # the shortest and the longest to look up; None where a model drafts
    draft_context: int = 0  # the positions that a draft model may compute
    by_head: bool = False  # the model's own multi-token head drafts, and a plan's `draft_steps` are the head's

    def length_at(self, batch_size: int) -> int:
        return next(length for size, length in reversed(self.lengths) if size <= batch_size)


@dataclass(frozen=True)
class Limits:
    """What every plan stays within.

    Layers are in *groups*, each with one window and one block table. A *page* is one group's part of a block. All
    pages are alike, and any may serve any group. Their numbers are what tables hold and kernels know as blocks.
    """

    max_model_len: int  # the pages hold at least one sequence this long, so the first in line can always go on
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int  # of all layers
    block_size: int
    prefix_caching: bool = True
    chunked_prefill: bool = True  # without it, max_num_batched_tokens is at least max_model_len
    num_adapter_slots: int = 0  # the distinct adapters that one step may use
    speculation: Speculation | None = None
    num_stages: int = 1  # of the pipeline
    windows: tuple[int | None, ...] = (None,)  # of each group; those that keep every token come first
    layer_groups: tuple[int, ...] = ()  # for each layer of the whole model, unless all are in the first group
    switch_length: int | None = None  # LongRoPE's: a job that grows past it is computed again, as a *long* one
    strides: tuple[int, ...] = ()  # for each group, unless all are 1: the kernels' blocks from one page to the next
    num_state_slots: int = 0  # for recurrent layers; at least max_num_seqs, and with prefix caching at least 2
    state_dtype: str = "float32"
    whole_image_tokens: int = 0  # where no chunk may end within an image: the most in one, which any step can hold

    @property
    def num_groups(self) -> int:
        return len(self.windows)

    @property
    def num_pages(self) -> int:
        return self.num_blocks * self.num_groups

    def groups_of(self, layers: range) -> list[int]:
        return [self.layer_groups[layer] if self.layer_groups else 0 for layer in layers]

    def pages_for(self, length: int, chunk: int | None = None) -> int:
        """The most that a sequence holds at once on its way to this length, in chunks of at most `chunk` tokens.

        By default they are the shortest that are worth a step. A window may begin anywhere in a block.
        """
        size, most = self.block_size, self.max_num_batched_tokens
        least = max(LEAST_CHUNK_BLOCKS * size, self.whole_image_tokens)
        chunk = chunk or (min(least, most) if self.chunked_prefill else most)
        spans = [min(length, window + chunk + size - 2) if window else length for window in self.windows]
        return sum(-(-span // size) for span in spans)

    def in_one_group(self) -> Limits:
        """For a draft model, whose layers all use the first group's table."""
        return replace(self, num_blocks=self.num_pages, windows=(None,), layer_groups=(), strides=(), num_state_slots=0)

    def for_draft_model(self) -> Limits:
        assert self.speculation is not None
        length = min(self.max_model_len, self.speculation.draft_context)
        return replace(self, max_model_len=length, num_adapter_slots=0, speculation=None)

    def for_head(self) -> Limits:
        """For the steps in which a multi-token head drafts, which have one token of each job."""
        most = min(self.max_num_seqs, self.max_drafts)
        return replace(self, max_num_seqs=most, max_num_batched_tokens=most, num_adapter_slots=0, speculation=None)

    @property
    def lookahead(self) -> int:
        """How many tokens after a block its contents depend on. A multi-token head's keys do on one."""
        return int(self.speculation is not None and self.speculation.by_head)

    @property
    def max_drafts(self) -> int:
        return self.speculation.max_step_drafts if self.speculation else 0

    @property
    def max_draws(self) -> int:
        return self.max_num_seqs + self.max_drafts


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


class ThinkingBudget(NamedTuple):
    num_tokens: int  # between the tags
    start: bytes | None  # the tag with which a reply may begin; None where the prompt has opened it
    end: bytes
    end_token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Constraint:
    """What the tokens so far allow next. It becomes a mask, before any LogitEdits."""

    grammar: str | None  # as llguidance takes it
    min_tokens: int = 0  # before which the reply ends only if the grammar allows nothing else
    budget: ThinkingBudget | None = None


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
    constraint: Constraint | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"  # *processed* is after the edits, the temperature and the filters


@dataclass(frozen=True, slots=True)
class Image:
    """What a vision tower takes at once: a picture, or one tile of it. Its tokens are a grid, row by row."""

    digest: bytes  # of all that follows
    pixels: bytes = field(repr=False)  # [runs, 3 channels, any], in the order that the tower wants
    rows: int
    columns: int
    num_runs: int
    gains: tuple[float, ...]  # for each channel: the tower sees pixel * gain + offset
    offsets: tuple[float, ...]

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class PlacedImage(NamedTuple):
    start: int  # the position of its first token
    image: Image


class Beams(NamedTuple):
    """A beam search. It has a job for each result, which hears only of its end. The first stands for them all."""

    job_ids: tuple[int, ...]  # from the best result down; at most `width`
    width: int  # at most the vocabulary's size
    length_penalty: float = 1.0
    stops_early: bool = False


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
    pooling: Pooling | None = None  # with it, the job ends with its prompt, and its result is numbers
    images: tuple[PlacedImage, ...] = ()  # in the prompt's order
    beams: Beams | None = None  # with it, `sampling` is greedy, and has no edits and no constraint


class StateUse(NamedTuple):
    """The state slots of one chunk. No other chunk of its step writes them, or reads one that it writes."""

    read: int  # the state before its first token, which an earlier step wrote, or NO_STATE
    write: int  # for the state after its last token; it may be the one that is read
    earlier: tuple[tuple[int, int], ...] = ()  # other tokens whose states are kept: an index in the chunk, and a slot


class Chunk(NamedTuple):
    """One job's share of a step: consecutive tokens whose keys and values the step computes."""

    job: Job
    start: int  # position of the first token; the cache holds all before it, or will once this step has stored its own
    token_ids: Ints  # the job's last token and its drafts may be a pending_token
    # The job's block table as [blocks, groups], up to the block of the chunk's last token. Before a group's window,
    # an entry may be any page.
    blocks: Ints
    # One token, and earlier steps computed every token before it. The first chunk after admission is never
    # decoding, even if it is one token long: its cache hits may be blocks that this very step fills.
    decoding: bool
    samples: bool  # it ends at the job's last token, so the step draws the next
    # With `samples` and logit edits: all of the job's tokens up to the chunk's end, pending or not.
    history: Ints | None = None
    # With prompt logprobs: positions in this chunk whose logits must score the prompt token that follows them.
    scored: range = range(0)
    num_drafts: int = 0  # its tokens after the job's last; the step draws after each of those too
    is_long: bool = False  # see Limits.switch_length
    states: StateUse | None = None  # for a model with recurrent layers

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    def by_draw(self) -> list[Chunk]:
        """For a chunk that samples: itself as each of its draws sees it, with no drafts, with one, and so on."""
        job, start, token_ids, blocks, decoding, _, history, scored, num_drafts, is_long, _ = self
        return [
            Chunk(job, start, token_ids[:end], blocks, decoding, True, history and history[:end], scored, 0, is_long)
            for end in (*range(-num_drafts, 0), None)
        ]


class Copies(NamedTuple):
    """To be made before a step, in order, each from the first of a pair to the second."""

    pages: list[tuple[int, int]]
    state_slots: list[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Plan:
    """One step. Decoding chunks come first. Draws are numbered in the order of the chunks that sample."""

    chunks: list[Chunk]
    num_tokens: int
    adapter_slots: dict[bytes, int] = field(default_factory=dict)  # where each adapter of its chunks is to be
    num_drafts: int = 0  # among its tokens
    draft_steps: Sequence[Plan] = ()  # for a draft model, to be run first
    next_ids: Ints | None = None  # for a multi-token head: the token after each, pending where this very plan draws it
    copies: Copies | None = None  # for the beams that have forked since the last plan

    def drawing(self) -> list[Chunk]:
        """For each draw, a chunk that ends just before it."""
        sampling = [chunk for chunk in self.chunks if chunk.samples]
        return [each for chunk in sampling for each in chunk.by_draw()] if self.num_drafts else sampling


class TokenScore(NamedTuple):
    """A token's log-probability, or what else its job's `logprobs_mode` names, and the likeliest tokens there."""

    logprob: float
    rank: int  # from 1
    top_token_ids: list[int]  # likeliest first
    top_logprobs: list[float]


@dataclass(frozen=True, slots=True)
class StepResult:
    """What the runner made of a plan."""

    token_ids: list[int]  # one for each draw, or NO_TOKEN
    scores: dict[int, list[TokenScore]] = field(default_factory=dict)  # by job id, for draws that want logprobs
    prompt_scores: dict[int, list[TokenScore]] = field(default_factory=dict)  # by job id, one for each scored position
    draft_ids: Sequence[int] = ()  # the draws of the plan's draft_steps
    pooled: dict[int, bytes] = field(default_factory=dict)  # by job id: float32 results of this step's pooling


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
    pooled: bytes | None = None  # a pooling job's float32 results


class DraftCounts(NamedTuple):
    """Of verified drafts. As in vLLM's metrics, a *run* of them, one job's in one step, counts as one draft."""

    num_runs: int
    num_tokens: int
    num_accepted_at: tuple[int, ...]  # by place in the run

    @classmethod
    def zero(cls, max_length: int) -> DraftCounts:
        return cls(0, 0, (0,) * max_length)

    @property
    def num_accepted(self) -> int:
        return sum(self.num_accepted_at)

    def with_run(self, length: int, num_accepted: int) -> DraftCounts:
        accepted_at = tuple(count + (place < num_accepted) for place, count in enumerate(self.num_accepted_at))
        return DraftCounts(self.num_runs + 1, self.num_tokens + length, accepted_at)

    def since(self, earlier: DraftCounts) -> DraftCounts:
        accepted_at = tuple(now - then for now, then in zip(self.num_accepted_at, earlier.num_accepted_at, strict=True))
        return DraftCounts(self.num_runs - earlier.num_runs, self.num_tokens - earlier.num_tokens, accepted_at)


class Load(NamedTuple):
    """The scheduler at one moment."""

    num_running: int = 0  # jobs
    num_waiting: int = 0
    cache_usage: float = 0.0  # the share of pages that jobs hold, or of state slots if that is more
    # Since it started:
    num_preemptions: int = 0
    num_computed_tokens: int = 0  # by the steps recorded so far
    drafts: DraftCounts | None = None  # with speculation
