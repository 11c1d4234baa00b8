"""What can be imported, and what importing it costs."""

import importlib
import os
import subprocess
import sys

import pytest

import tokenmill

VLLM_PATHS = {
    "tokenmill": """LLM SamplingParams RequestOutput CompletionOutput EngineArgs AsyncEngineArgs AsyncLLMEngine
        TextPrompt TokensPrompt __version__ PoolingParams PoolingOutput PoolingRequestOutput EmbeddingOutput
        EmbeddingRequestOutput ClassificationOutput ClassificationRequestOutput ScoringOutput ScoringRequestOutput
        ModelRegistry LLMEngine PromptType""",
    "tokenmill.beam_search": "BeamSearchOutput BeamSearchSequence",
    "tokenmill.config": "PoolerConfig",
    "tokenmill.config.pooler": "PoolerConfig",
    "tokenmill.distributed": """cleanup_dist_env_and_memory destroy_distributed_environment
        destroy_model_parallel""",
    "tokenmill.distributed.parallel_state": """cleanup_dist_env_and_memory destroy_distributed_environment
        destroy_model_parallel""",
    "tokenmill.engine.arg_utils": "AsyncEngineArgs EngineArgs",
    "tokenmill.engine.async_llm_engine": "AsyncLLMEngine",
    "tokenmill.engine.llm_engine": "LLMEngine",
    "tokenmill.entrypoints.chat_utils": "resolve_hf_chat_template",
    "tokenmill.entrypoints.cli.main": "main",
    "tokenmill.entrypoints.generate.beam_search.utils": "BeamSearchOutput BeamSearchSequence",
    "tokenmill.entrypoints.llm": "LLM",
    "tokenmill.exceptions": "VLLMValidationError",
    "tokenmill.inputs": "PromptType TextPrompt TokensPrompt",
    "tokenmill.logger": "init_logger",
    "tokenmill.logprobs": "Logprob PromptLogprobs SampleLogprobs",
    "tokenmill.lora.request": "LoRARequest",
    "tokenmill.outputs": "CompletionOutput RequestOutput EmbeddingRequestOutput PoolingRequestOutput",
    "tokenmill.pooling_params": "PoolingParams",
    "tokenmill.renderers.hf": "resolve_chat_template",
    "tokenmill.sampling_params": "BeamSearchParams RequestOutputKind SamplingParams",
    "tokenmill.sequence": "Logprob PromptLogprobs SampleLogprobs",
    "tokenmill.tokenizers": "get_tokenizer",
    "tokenmill.transformers_utils.tokenizer": "get_tokenizer",
    "tokenmill.usage.usage_lib": "UsageContext",
    "tokenmill.utils": "FlexibleArgumentParser random_uuid",
    "tokenmill.utils.argparse_utils": "FlexibleArgumentParser",
    "tokenmill.utils.network_utils": "get_ip get_open_port",
    "tokenmill.v1.engine.async_llm": "AsyncLLM",
    "tokenmill.v1.engine.exceptions": "EngineDeadError",
    "tokenmill.v1.engine.llm_engine": "LLMEngine",
    "tokenmill.v1.metrics.reader": "Counter Gauge Histogram Metric Vector",
}
IMPORT_THE_FRONT = f"""
import importlib, pkgutil, sys
from tokenmill import *
for path in {list(VLLM_PATHS)}:
    importlib.import_module(path)
for room in ("api", "cli", "config", "scheduler", "server", "text"):
    package = importlib.import_module("tokenmill." + room)
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
"""


def modules_after(code):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    return set(subprocess.check_output(command, env=environment, text=True).split())


@pytest.mark.parametrize("path", VLLM_PATHS)
def test_vllms_import_paths_hold_its_names(path):
    module = importlib.import_module(path)
    for name in VLLM_PATHS[path].split():
        assert getattr(module, name) is getattr(tokenmill, name, getattr(module, name))


def test_the_top_level_promises_nothing_more():
    assert sorted(tokenmill.__all__) == sorted(VLLM_PATHS["tokenmill"].split())


def test_the_front_imports_neither_torch_nor_transformers():
    assert not modules_after(IMPORT_THE_FRONT) & {"torch", "transformers", "triton"}


def test_importing_the_package_imports_no_room():
    assert {name for name in modules_after("import tokenmill") if name.startswith("tokenmill")} == {"tokenmill"}
