"""Counts what one replica does. The metrics and the statistics line both read it."""

from collections import deque
from typing import get_args

from tokenmill.api.intake import Request
from tokenmill.api.observer import JobProgress, Observer
from tokenmill.errors import EngineDeadError
from tokenmill.plan import FinishReason, Limits, Load
from tokenmill.server.reporting.choices import FinishedChoices
from tokenmill.server.reporting.histogram import Histogram

# vLLM's bounds: dashboards name them, and quantiles over a mixed fleet need the same in every server.
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))

_PROMPTS_IN_HIT_RATE = 1000


def _one_two_five(most: int) -> list[int]:
    return [bound for power in range(len(str(most))) for digit in (1, 2, 5) if (bound := digit * 10**power) <= most]


class Tally(Observer):
    """As in vLLM, each choice of a request counts as a request with a prompt of its own."""

    def __init__(self, limits: Limits, load: Load, max_model_len: int) -> None:
        """`max_model_len` is the server's, so that every replica's histograms have the same buckets."""
        self.load = load
        self.num_unfinished = 0
        self.num_finished: dict[FinishReason, int] = dict.fromkeys(get_args(FinishReason), 0)
        self.num_prompt_tokens = 0
        self.num_generated_tokens = 0
        self.num_queried_tokens = 0  # of the prefix cache
        self.num_cached_tokens = 0

        self.first_token_seconds = Histogram(_FIRST_TOKEN_SECONDS)
        self.between_tokens_seconds = Histogram(_TOKEN_SECONDS)
        self.step_tokens = Histogram(_STEP_TOKENS)
        # The rest take only choices that ran to their end.
        self.mean_token_seconds = Histogram(_TOKEN_SECONDS)
        self.whole_seconds = Histogram(_REQUEST_SECONDS)
        self.queue_seconds = Histogram(_REQUEST_SECONDS)
        self.inference_seconds = Histogram(_REQUEST_SECONDS)
        self.prefill_seconds = Histogram(_REQUEST_SECONDS)
        self.decode_seconds = Histogram(_REQUEST_SECONDS)
        lengths = _one_two_five(max_model_len)
        self.prompt_lengths = Histogram(lengths)
        self.output_lengths = Histogram(lengths)
        self.allowed_lengths = Histogram(lengths)
        self.longest_output_lengths = Histogram(lengths)
        self.choice_counts = Histogram(_one_two_five(20))

        self._has_prefix_cache = limits.prefix_caching
        self._recent_lookups: deque[tuple[int, int]] = deque(maxlen=_PROMPTS_IN_HIT_RATE)  # tokens queried, and found
        self._finished_choices = FinishedChoices()

    @property
    def num_waiting(self) -> int:
        """The engine hears of new jobs only between steps, which can be seconds apart. They wait all the same."""
        return max(self.load.num_waiting, self.num_unfinished - self.load.num_running)

    @property
    def recent_hit_rate(self) -> float:
        num_queried = sum(queried for queried, _ in self._recent_lookups)
        return sum(found for _, found in self._recent_lookups) / num_queried if num_queried else 0.0

    def submitted(self, request: Request) -> None:
        self.num_unfinished += len(request.jobs)

    def stepped(self, load: Load) -> None:
        if num_tokens := load.num_computed_tokens - self.load.num_computed_tokens:
            self.step_tokens.observe(num_tokens)
        self.load = load

    def generated(self, progress: JobProgress, num_tokens: int, now: float) -> None:
        self.num_generated_tokens += num_tokens
        if progress.last_token_time is None:
            self._count_prefill(progress, now)
        else:
            self.between_tokens_seconds.observe(now - progress.last_token_time)

    def finished(self, progress: JobProgress, now: float) -> None:
        assert progress.choice.finish_reason is not None
        self.num_unfinished -= 1
        self.num_finished[progress.choice.finish_reason] += 1
        if _ran_to_its_end(progress):
            self._count_choice(progress, now)
        if (choices := self._finished_choices.add(progress)) and all(map(_ran_to_its_end, choices)):
            self.choice_counts.observe(len(choices))
            self.longest_output_lengths.observe(max(len(each.choice.token_ids) for each in choices))

    def died(self, error: EngineDeadError) -> None:
        self.num_finished["error"] += self.num_unfinished
        self.num_unfinished = 0
        self.load = self.load._replace(num_running=0, num_waiting=0, cache_usage=0.0)

    def _count_prefill(self, progress: JobProgress, now: float) -> None:
        length = len(progress.job.prompt_token_ids)
        self.num_prompt_tokens += length
        self.first_token_seconds.observe(now - progress.request.arrival_time)
        if self._has_prefix_cache:
            self.num_queried_tokens += length
            self.num_cached_tokens += progress.num_cached_tokens
            self._recent_lookups.append((length, progress.num_cached_tokens))

    def _count_choice(self, progress: JobProgress, now: float) -> None:
        arrived, scheduled, first = progress.request.arrival_time, progress.scheduled_time, progress.first_token_time
        assert scheduled is not None and first is not None
        length = len(progress.choice.token_ids)
        self.whole_seconds.observe(now - arrived)
        self.queue_seconds.observe(scheduled - arrived)
        self.inference_seconds.observe(now - scheduled)
        self.prefill_seconds.observe(first - scheduled)
        self.decode_seconds.observe(now - first)
        if length > 1:  # a zero from each one-token probe would drag the quantiles down
            self.mean_token_seconds.observe((now - first) / (length - 1))
        self.prompt_lengths.observe(len(progress.job.prompt_token_ids))
        self.output_lengths.observe(length)
        if progress.job.pooling is None:
            self.allowed_lengths.observe(progress.job.max_tokens)


def _ran_to_its_end(progress: JobProgress) -> bool:
    return progress.choice.finish_reason in ("stop", "length")
