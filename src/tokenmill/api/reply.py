"""A request's choices, gathered into a RequestOutput."""

import time
from dataclasses import replace

from tokenmill.api.choice import Choice, logprobs_at
from tokenmill.api.intake import Request
from tokenmill.outputs import PromptLogprobs, RequestMetrics, RequestOutput
from tokenmill.plan import TokenScore, Update
from tokenmill.text.tokenizer import Tokenizer


class Reply:
    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.choices = {
            job.id: Choice(index, job, request.params, tokenizer, request.kept_special_ids)
            for index, job in enumerate(request.jobs)
        }
        self.finished = False
        self.failed = False  # whether any choice has ended with "error"
        self.error: str | None = None  # its cause, unless that lay in the logits
        self.last_update: Update | None = None  # once it has finished; a pooling job's holds its result
        self._num_unfinished = len(request.jobs)
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._metrics = RequestMetrics(request.arrival_time)  # replaced, never changed: earlier outputs hold it
        self._prompt_scores: list[TokenScore] | None = None
        self._prompt_logprobs: PromptLogprobs | None = None  # made from those when they are wanted
        self._num_cached_tokens = 0

    def record(self, update: Update) -> Choice:
        """Returns the job's choice. If that has finished and the update has not, the caller aborts the job."""
        choice = self.choices[update.job_id]
        if not choice.token_ids:
            self._record_start(choice, update)
        choice.record(update)
        if choice.finish_reason is not None:
            self.failed |= choice.finish_reason == "error"
            self.error = self.error or update.error
            self._num_unfinished -= 1
            if self._num_unfinished == 0:
                self.last_update = update
                self.finished, self._metrics = True, replace(self._metrics, finished_time=time.time())
        return choice

    def prepare_prompt_logprobs(self) -> None:
        """The slow part of the first `take`. Another thread may do it while this one records later updates."""
        if self._prompt_scores is not None:
            scored = zip(self.request.jobs[0].prompt_token_ids[1:], self._prompt_scores, strict=True)
            self._prompt_logprobs = [None, *(logprobs_at(token, score, self._tokenizer) for token, score in scored)]
            self._prompt_scores = None

    def take(self, *, delta: bool = False) -> RequestOutput:
        """The output so far, or with `delta` only what came since the last call."""
        self.prepare_prompt_logprobs()
        output = RequestOutput(
            request_id=self.request.id,
            prompt=self.request.prompt,
            prompt_token_ids=self.request.jobs[0].prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            outputs=[choice.take(delta=delta) for choice in self.choices.values() if choice.has_news or not delta],
            finished=self.finished,
            metrics=self._metrics,
            lora_request=self.request.lora_request,
            num_cached_tokens=self._num_cached_tokens,
        )
        if delta:
            self._prompt_logprobs = None
        return output

    def _record_start(self, choice: Choice, update: Update) -> None:
        if self._metrics.first_token_time is None and update.token_ids:
            self._metrics = replace(
                self._metrics, first_token_time=time.time(), first_scheduled_time=update.scheduled_time
            )
        if choice.index > 0:  # the first choice speaks for the prompt: the others find its blocks in the cache
            return
        self._num_cached_tokens = update.num_cached_tokens
        self._prompt_scores = update.prompt_scores
