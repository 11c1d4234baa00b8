"""The helpers that programs import from vLLM. Whole programs are in tests/programs."""

import asyncio
import copy
import json
import math
import pickle
import socket
import weakref
from pathlib import Path

import pytest
import torch
import transformers

from tests.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.config.folders import refused
from tests.text import vocabularies
from tokenmill import LLM, EngineArgs, SamplingParams
from tokenmill.compat.awaitable import awaitable
from tokenmill.compat.weight_transfer.nccl_common import trainer_init
from tokenmill.distributed import cleanup_dist_env_and_memory
from tokenmill.renderers.hf import resolve_chat_template
from tokenmill.tokenizers import get_tokenizer
from tokenmill.utils import FlexibleArgumentParser
from tokenmill.utils.network_utils import get_ip, get_open_port


@pytest.mark.parametrize("settings", [{}, {"add_bos_token": True}, {"add_bos_token": False}])
def test_get_tokenizer_gives_that_of_transformers(tmp_path, settings):
    vocabularies.llama2(tmp_path)
    ours = get_tokenizer(tmp_path, tokenizer_mode="auto", trust_remote_code=False, revision=None, **settings)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, **settings)
    assert ours("Hello").input_ids == theirs("Hello").input_ids and ours.name_or_path == str(tmp_path)
    with refused("^tokenizer_mode"):
        get_tokenizer(tmp_path, tokenizer_mode="mistral")


def test_a_template_is_resolved_as_transformers_chooses_one(tmp_path):
    vocabularies.llama2(tmp_path)
    tokenizer = get_tokenizer(tmp_path)
    tokenizer.chat_template = None
    assert resolve_chat_template(tokenizer=tokenizer, chat_template=None, tools=None, model_config=None) is None
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}", "rag": "{{ 3 }}"}
    for wanted, tools in [(None, None), (None, [{}]), ("rag", None), ("{{ 4 }}", [{}])]:
        assert resolve_chat_template(tokenizer, wanted, tools) == tokenizer.get_chat_template(wanted, tools)


def test_a_tokenizer_that_may_be_awaited_is_otherwise_the_same(tmp_path):
    vocabularies.llama2(tmp_path)
    plain, tokenizer = get_tokenizer(tmp_path), awaitable(get_tokenizer(tmp_path))

    async def awaited():
        return await tokenizer

    assert asyncio.run(awaited()) is tokenizer and isinstance(tokenizer, type(plain))
    for twin in (pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer)):
        assert type(twin) is type(plain) and twin("Hello") == tokenizer("Hello") == plain("Hello")
    configs = [each.save_pretrained(tmp_path / name)[0] for name, each in (("a", plain), ("b", tokenizer))]
    assert json.loads(Path(configs[0]).read_text()) == json.loads(Path(configs[1]).read_text())


def test_a_scripts_parser_reads_vllms_spellings():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for flag in ("--num-prompts", "--out_dir", "--out-dir-suffix"):
        parser.add_argument(flag)
    flags = parser.parse_args(["--model=m", "--num_prompts", "3", "--out_dir", "a", "--hf_overrides.rope_theta", "5"])
    assert (flags.num_prompts, flags.out_dir, flags.out_dir_suffix) == ("3", "a", None)
    assert EngineArgs.from_cli_args(flags).hf_overrides == {"rope_theta": 5}


def test_an_address_to_listen_on(monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    port = get_open_port()
    with socket.create_server((get_ip(), port)) as listener:
        assert listener.getsockname() == ("127.0.0.1", port)


def test_weights_over_nccl_are_refused():
    with refused("colocate"):
        trainer_init({"master_port": 1})


def test_a_trainers_way_to_the_weights(tmp_path):
    llm = LLM(tiny_checkpoint("llama", tmp_path), skip_tokenizer_init=True, dtype="float32", device="cpu")
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    assert model.load_weights([("model.norm.weight", torch.zeros(96))]) == {"model.norm.weight"}
    (output,) = llm.generate({"prompt_token_ids": [5]}, SamplingParams(max_tokens=1, logprobs=0), use_tqdm=False)
    assert output.outputs[0].cumulative_logprob == pytest.approx(-math.log(VOCAB_SIZE))
    with pytest.raises(AttributeError, match="no 'named_parameters' here"):
        model.named_parameters()


def test_a_scripts_way_to_free_an_engine(tmp_path):
    llm = LLM(tiny_checkpoint("llama", tmp_path), skip_tokenizer_init=True, dtype="float32", device="cpu")
    engine, llm.cycle = weakref.ref(llm.llm_engine), llm
    del llm.llm_engine.model_executor.driver_worker
    del llm.llm_engine.model_executor
    del llm
    cleanup_dist_env_and_memory()
    assert engine() is None
