"""The methods of LLM for a model that pools."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias, TypeVar

from tokenmill.api.blocking import BlockingEngine
from tokenmill.api.local import LocalEngine
from tokenmill.api.pooling.ahead import made_ahead
from tokenmill.api.pooling.intake import pooling_tokenization
from tokenmill.api.pooling.results import as_classes, as_embedding, as_pooled
from tokenmill.api.pooling.scoring import Scoring
from tokenmill.api.progress import Progress
from tokenmill.api.prompts import PromptType, Tokenization, one_each, split_prompts
from tokenmill.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringRequestOutput,
)
from tokenmill.plan import Job, Update
from tokenmill.pooled import PoolingParams
from tokenmill.text.chat import read_template

_Prompts: TypeAlias = PromptType | Sequence[PromptType]
_Params: TypeAlias = PoolingParams | Sequence[PoolingParams] | None
_Bar: TypeAlias = bool | Callable[..., Any]
_Output = TypeVar("_Output")


class PoolingMethods:
    """Each returns its outputs in the inputs' order. `pooling_params` is one for all prompts or one for each."""

    _local: LocalEngine | BlockingEngine
    _lock: threading.RLock

    def embed(
        self,
        prompts: _Prompts,
        *,
        pooling_params: _Params = None,
        use_tqdm: _Bar = True,
        lora_request: None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, in `.outputs.embedding`."""
        tokenization = pooling_tokenization(lora_request, truncate_prompt_tokens, tokenization_kwargs)
        return self._encode(prompts, pooling_params, "embed", tokenization, use_tqdm, as_embedding)

    def classify(
        self,
        prompts: _Prompts,
        *,
        pooling_params: _Params = None,
        use_tqdm: _Bar = True,
        lora_request: None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """The probability of each class for each prompt, in `.outputs.probs`."""
        tokenization = pooling_tokenization(lora_request, truncate_prompt_tokens, tokenization_kwargs)
        return self._encode(prompts, pooling_params, "classify", tokenization, use_tqdm, as_classes)

    def encode(
        self,
        prompts: _Prompts,
        pooling_params: _Params = None,
        *,
        pooling_task: str | None = None,
        use_tqdm: _Bar = True,
        lora_request: None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """A tensor for each prompt, in `.outputs.data`. token_embed and token_classify give a row for each token."""
        tokenization = pooling_tokenization(lora_request, truncate_prompt_tokens, tokenization_kwargs)
        return self._encode(prompts, pooling_params, pooling_task, tokenization, use_tqdm, as_pooled)

    def reward(self, prompts: _Prompts, **keywords: Any) -> list[PoolingRequestOutput[PoolingOutput]]:
        """The older name of `encode` with the task token_classify."""
        return self.encode(prompts, pooling_task="token_classify", **keywords)

    def score(
        self,
        data_1: _Prompts,
        data_2: _Prompts,
        /,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: _Bar = True,
        lora_request: None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """For each document in `data_2`, `.outputs.score` against the one query in `data_1`, or against its own."""
        tokenization = pooling_tokenization(lora_request, truncate_prompt_tokens, tokenization_kwargs)
        template = None if chat_template is None else read_template(chat_template)
        scoring = Scoring(self._local.pooling, data_1, data_2, pooling_params, tokenization, chat_template=template)
        return scoring.outputs(self._pool(scoring.batches, scoring.num_jobs, use_tqdm, lambda *result: result))

    def _encode(
        self,
        prompts: object,
        params: object,
        task: str | None,
        tokenization: Tokenization,
        use_tqdm: _Bar,
        make_output: Callable[[Job, Update], _Output],
    ) -> list[_Output]:
        listed = split_prompts(prompts)
        batches = self._local.pooling.admit(listed, one_each("pooling_params", params, len(listed)), task, tokenization)
        return self._pool(batches, len(listed), use_tqdm, make_output)

    def _pool(
        self, batches: Iterator[list[Job]], num_jobs: int, use_tqdm: _Bar, make_output: Callable[[Job, Update], _Output]
    ) -> list[_Output]:
        outputs: dict[int, _Output] = {}  # by job id, which ascends with the inputs
        with (
            self._lock,
            closing(made_ahead(batches, num_jobs)) as ahead,
            closing(Progress(num_jobs, use_tqdm, "Pooling")) as progress,
        ):

            def collect(finished: list[tuple[Job, Update]]) -> None:
                outputs.update({job.id: make_output(job, update) for job, update in finished})
                progress.advance(len(finished))

            self._local.pool(ahead, collect)
        return [outputs[job_id] for job_id in sorted(outputs)]
