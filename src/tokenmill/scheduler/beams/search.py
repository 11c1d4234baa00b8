"""The search for one prompt's best continuations, scored as vLLM scores them. It knows nothing of blocks or steps."""

import heapq
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from tokenmill.plan import FinishReason, Job, TokenScore


class Path(NamedTuple):
    """A continuation of the prompt, as its last token and the path before that."""

    logprob: float  # of all its tokens
    token_id: int
    place: int  # of that token, among those of `offer`
    offer: TokenScore
    beam: int  # which of the step before it extends
    before: "Path | None"


class Result(NamedTuple):
    score: float
    path: Path
    finish_reason: FinishReason

    def tokens(self, num_likeliest: int) -> tuple[list[int], list[TokenScore]]:
        token_ids, scores = [], []
        path: Path | None = self.path
        while path is not None:
            top_ids, top_logprobs = path.offer.top_token_ids, path.offer.top_logprobs
            likeliest = top_ids[:num_likeliest], top_logprobs[:num_likeliest]
            token_ids.append(path.token_id)
            scores.append(TokenScore(top_logprobs[path.place], path.place + 1, *likeliest))
            path = path.before
        return token_ids[::-1], scores[::-1]


class Search:
    """At each step, every beam *offers* its 2 * width likeliest tokens. A stop token among them makes a result, and
    the `width` likeliest of all the other paths are the next beams. The last beams are results too.

    A result's score is its log-probability over length ** length_penalty. That length counts the prompt, and not a
    stop token.
    """

    def __init__(self, job: Job) -> None:
        assert job.beams is not None
        self._rules = job.beams
        self._stop_token_ids = job.stop_token_ids
        self._length = len(job.prompt_token_ids)  # of every beam
        self._max_length = self._length + job.max_tokens
        self._num_clear_stops = 0  # results that were among their step's `width` likeliest paths
        self.num_offered = 2 * job.beams.width
        self.beams: list[Path] = []  # likeliest first; before the first step the prompt is the only one
        self.results: list[Result] = []  # best first
        self.is_over = False

    def advance(self, offers: Sequence[TokenScore]) -> None:
        """Takes the likeliest tokens after each beam."""
        width, stops = self._rules.width, self._stop_token_ids
        paths = self._extended(offers)
        stopped = [path for path in paths if path.token_id in stops]
        self._keep(stopped, "stop")
        self._length += 1
        self.beams = _likeliest(width, [path for path in paths if path.token_id not in stops])
        if self._rules.stops_early:
            self._num_clear_stops += sum(path.token_id in stops for path in _likeliest(width, stopped + self.beams))
        if self._length == self._max_length:
            self._keep(self.beams, "length")
        self.is_over = self._length == self._max_length or self._num_clear_stops >= width or self._is_decided()

    def _extended(self, offers: Sequence[TokenScore]) -> list[Path]:
        paths = []
        for beam, offer in enumerate(offers):
            before = self.beams[beam] if self.beams else None
            so_far = before.logprob if before else 0.0
            offered = zip(offer.top_token_ids[: self.num_offered], offer.top_logprobs, strict=False)
            paths += [
                Path(so_far + logprob, token_id, place, offer, beam, before)
                for place, (token_id, logprob) in enumerate(offered)
            ]
        return paths

    def _keep(self, paths: list[Path], reason: FinishReason) -> None:
        if paths:
            found = self.results + [Result(self._score(path, self._length), path, reason) for path in paths]
            self.results = heapq.nlargest(len(self._rules.job_ids), found, key=attrgetter("score"))

    def _is_decided(self) -> bool:
        """Whether going on could change no result. A log-probability only falls, so a beam's score has a bound."""
        if not self.beams:
            return True
        if len(self.results) < len(self._rules.job_ids):
            return False
        bound = max(self._score(self.beams[0], length) for length in (self._length, self._max_length))
        return self.results[-1].score >= bound

    def _score(self, path: Path, length: int) -> float:
        score: float = path.logprob / length**self._rules.length_penalty
        return score


def _likeliest(count: int, paths: list[Path]) -> list[Path]:
    return heapq.nlargest(count, paths, key=attrgetter("logprob"))
