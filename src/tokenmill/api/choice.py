"""One job's updates, gathered into a CompletionOutput. Whole and streamed replies both come this way."""

from tokenmill.outputs import CompletionOutput, Logprob, SampleLogprobs
from tokenmill.params import SamplingParams
from tokenmill.plan import FinishReason, Job, TokenScore, Update
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.stops import StopStrings
from tokenmill.text.tokenizer import Tokenizer


class Choice:
    """`record` runs for every token, between two steps of the device, so it does little."""

    def __init__(
        self,
        index: int,
        job: Job,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        kept_special_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.index = index
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._params = params
        self._eos_token_id = tokenizer.eos_token_id if tokenizer and not params.ignore_eos else None
        self._tokenizer = tokenizer if params.detokenize else None

        self._pieces: list[str] = []  # text that is certain
        self._detokenizer: Detokenizer | None = None
        if self._tokenizer:
            self._detokenizer = Detokenizer(
                self._tokenizer,
                job.prompt_token_ids,
                skip_special_tokens=params.skip_special_tokens,
                spaces_between_special_tokens=params.spaces_between_special_tokens,
                kept_special_ids=kept_special_ids,
            )
        self._stops = StopStrings(params.stop, include_match=params.include_stop_str_in_output) if params.stop else None
        self._logprobs: SampleLogprobs = []
        self._cumulative_logprob = 0.0

        # How much earlier outputs have covered.
        self._num_taken_tokens = 0
        self._taken_text = ""
        self._end_taken = False

    @property
    def has_news(self) -> bool:
        return len(self.token_ids) > self._num_taken_tokens or (self.finish_reason is not None and not self._end_taken)

    @property
    def was_taken(self) -> bool:
        """Whether an earlier output has covered any of its tokens."""
        return self._num_taken_tokens > 0

    def record(self, update: Update) -> None:
        """A stop string may finish the choice before the engine does. The tokens after it are dropped."""
        for position, token_id in enumerate(update.token_ids):
            self.token_ids.append(token_id)
            if update.scores:
                self._logprobs.append(logprobs_at(token_id, update.scores[position], self._tokenizer))
                self._cumulative_logprob += update.scores[position].logprob
            if update.finish_reason == "stop" and position == len(update.token_ids) - 1:
                self._stop_reason = None if token_id == self._eos_token_id else token_id
                if not self._params.include_stop_str_in_output:
                    break
            if self._detokenizer is None:
                continue
            piece = self._detokenizer.add(token_id)
            if self._stops is None:
                self._pieces.append(piece)
                continue
            self._pieces.append(self._stops.feed(piece, may_stop=len(self.token_ids) > self._params.min_tokens))
            if self._stops.match is not None:
                self.finish_reason, self._stop_reason = "stop", self._stops.match
                return
        if update.finish_reason is not None:
            self._finish(update.finish_reason)

    def take(self, *, delta: bool) -> CompletionOutput:
        """The output so far, or with `delta` only what came since the last call."""
        first_token = self._num_taken_tokens if delta else 0
        text = "".join(self._pieces)
        self._pieces.clear()
        if not delta:
            text = self._taken_text = self._taken_text + text
        self._num_taken_tokens, self._end_taken = len(self.token_ids), self.finish_reason is not None
        scored = self._params.logprobs is not None
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=self.token_ids[first_token:],
            cumulative_logprob=self._cumulative_logprob if scored or self._params.use_beam_search else None,
            logprobs=self._logprobs[first_token:] if scored else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        if self._stops:
            self._pieces.append(self._stops.finish())
        if self._detokenizer:
            self._pieces.append(self._detokenizer.finish())


def logprobs_at(token_id: int, score: TokenScore, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The token at a position, then the likeliest tokens there."""
    entries = {token_id: Logprob(score.logprob, score.rank)}
    for rank, (top_id, logprob) in enumerate(zip(score.top_token_ids, score.top_logprobs, strict=True), start=1):
        entries[top_id] = Logprob(logprob, rank)
    if tokenizer:
        for each_id, entry in entries.items():
            entry.decoded_token = tokenizer.token_text(each_id)
    return entries
