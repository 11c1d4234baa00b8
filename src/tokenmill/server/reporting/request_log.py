"""Lines that hold users' text. They are written only when a flag asks for them."""

import dataclasses
from typing import TypeVar

from tokenmill.api.intake import Request
from tokenmill.api.observer import JobProgress, Observer
from tokenmill.api.pooling.results import shape_of
from tokenmill.logs import logger
from tokenmill.params import SamplingParams
from tokenmill.pooled import EMBEDDING_TASKS
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.tokenizer import Tokenizer

_Content = TypeVar("_Content", str, list[int])


class PromptLog(Observer):
    def __init__(self, max_length: int | None) -> None:
        self._max_length = max_length
        defaults = SamplingParams()
        self._defaults = {each.name: getattr(defaults, each.name) for each in dataclasses.fields(defaults) if each.repr}

    def submitted(self, request: Request) -> None:
        logger.info(
            "Received request %s: prompt: %s, params: %s, prompt_token_ids: %s.",
            request.id,
            _quoted(request.prompt, self._max_length),
            self._params(request),
            _quoted(request.jobs[0].prompt_token_ids, self._max_length),
        )

    def _params(self, request: Request) -> str:
        if (pooling := request.jobs[0].pooling) is not None:
            width = f", dimensions={pooling.width}" if pooling.task in EMBEDDING_TASKS else ""
            return f"PoolingParams(task={pooling.task!r}, use_activation={pooling.activated}{width})"
        values = ((name, getattr(request.params, name), default) for name, default in self._defaults.items())
        changed = ", ".join(f"{name}={value!r}" for name, value, default in values if value != default)
        return f"SamplingParams({changed})"


class OutputLog(Observer):
    def __init__(self, max_length: int | None, tokenizer: Tokenizer | None) -> None:
        self._max_length = max_length
        self._tokenizer = tokenizer

    def finished(self, progress: JobProgress, now: float) -> None:
        if progress.job.pooling is not None:
            ending = (progress.request.id, shape_of(progress.job), progress.choice.finish_reason)
            logger.info("Pooled response %s: shape: %s, finish_reason: %s.", *ending)
            return
        logger.info(
            "Generated response %s (choice %d): output: %s, output_token_ids: %s, finish_reason: %s.",
            progress.request.id,
            progress.choice.index,
            _quoted(self._text(progress), self._max_length),
            _quoted(progress.choice.token_ids, self._max_length),
            progress.choice.finish_reason,
        )

    def _text(self, progress: JobProgress) -> str | None:
        """Decoded again, since a stream keeps no text that it has sent."""
        if self._tokenizer is None:
            return None
        params = progress.request.params
        detokenizer = Detokenizer(
            self._tokenizer,
            progress.job.prompt_token_ids,
            skip_special_tokens=params.skip_special_tokens,
            spaces_between_special_tokens=params.spaces_between_special_tokens,
        )
        return "".join(map(detokenizer.add, progress.choice.token_ids)) + detokenizer.finish()


def _quoted(content: _Content | None, max_length: int | None) -> str:
    if content is None or max_length is None or len(content) <= max_length:
        return repr(content)
    return f"{content[:max_length]!r}..."
