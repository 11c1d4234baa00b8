"""The progress bar of a call."""

import time
from collections.abc import Callable
from typing import Any

from tokenmill.logs import progress_bar
from tokenmill.outputs import RequestOutput


class Progress:
    def __init__(self, num_requests: int, use_tqdm: bool | Callable[..., Any], title: str = "Generating") -> None:
        if callable(use_tqdm):
            self._bar = use_tqdm(total=num_requests, desc=title, unit="prompt")
        else:
            self._bar = progress_bar(total=num_requests, description=title, unit="prompt", enabled=use_tqdm)
        self._start = time.perf_counter()
        self._num_prompt_tokens = 0
        self._num_output_tokens = 0

    def count(self, output: RequestOutput) -> None:
        self._num_prompt_tokens += len(output.prompt_token_ids)
        self._num_output_tokens += sum(len(choice.token_ids) for choice in output.outputs)
        seconds = time.perf_counter() - self._start
        # Assigning draws nothing, so the bar keeps its own pace, and it works on any bar that a caller brings.
        self._bar.postfix = (
            f"{self._num_prompt_tokens / seconds:.0f} tokens/s in, {self._num_output_tokens / seconds:.0f} out"
        )
        self._bar.update(1)

    def advance(self, num_requests: int) -> None:
        """For those that generate nothing."""
        self._bar.update(num_requests)

    def close(self) -> None:
        self._bar.close()
