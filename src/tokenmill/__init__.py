"""Tokenmill: a fast LLM engine for GPUs and CPUs, with vLLM's interface."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LLMEngine",
    "ModelRegistry",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

# Each name is imported on first use, so that importing one room does not import the others.
_HOMES = {
    "LLM": "api.llm",
    "AsyncEngineArgs": "api.async_llm",
    "AsyncLLMEngine": "api.async_llm",
    "ClassificationOutput": "outputs",
    "ClassificationRequestOutput": "outputs",
    "CompletionOutput": "outputs",
    "EmbeddingOutput": "outputs",
    "EmbeddingRequestOutput": "outputs",
    "EngineArgs": "config.options",
    "LLMEngine": "api.llm_engine",
    "ModelRegistry": "config.registry",
    "PoolingOutput": "outputs",
    "PoolingParams": "pooled",
    "PoolingRequestOutput": "outputs",
    "PromptType": "api.prompts",
    "RequestOutput": "outputs",
    "SamplingParams": "params",
    "ScoringOutput": "outputs",
    "ScoringRequestOutput": "outputs",
    "TextPrompt": "api.prompts",
    "TokensPrompt": "api.prompts",
}

if TYPE_CHECKING:
    from tokenmill.api.async_llm import AsyncEngineArgs, AsyncLLMEngine
    from tokenmill.api.llm import LLM
    from tokenmill.api.llm_engine import LLMEngine
    from tokenmill.api.prompts import PromptType, TextPrompt, TokensPrompt
    from tokenmill.config.options import EngineArgs
    from tokenmill.config.registry import ModelRegistry
    from tokenmill.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from tokenmill.params import SamplingParams
    from tokenmill.pooled import PoolingParams
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tokenmill.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
