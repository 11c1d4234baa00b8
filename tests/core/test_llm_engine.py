"""LLMEngine on real engines, against transformers and PEFT."""

import pytest
import torch

from tests.adapters import write_adapter
from tests.api.test_llm_engine import finish
from tests.core.oracle import errors_against, load_oracle, random_prompts
from tokenmill import PoolingParams, SamplingParams
from tokenmill.errors import ValidationError
from tokenmill.lora.request import LoRARequest

SCORED = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True, logprobs=2)


def test_requests_that_join_between_steps_and_calls_are_right(make_llm, tiny_llama, tmp_path):
    oracles = {"base": load_oracle(tiny_llama), "tuned": write_adapter(tiny_llama, tmp_path)}
    llm, prompts = make_llm(tiny_llama, enable_lora=True), random_prompts([20, 5, 33, 7])
    stepper = llm.llm_engine
    stepper.add_request("base", prompts[0], SCORED)
    stepper.add_request("aborted", prompts[1], SCORED)
    stepper.step()
    assert not stepper.reset_prefix_cache()
    stepper.add_request("tuned", prompts[2], SCORED, lora_request=LoRARequest("tuned", 7, str(tmp_path)))
    stepper.abort_request("aborted")
    own = llm.generate(prompts[3], SamplingParams(temperature=0, max_tokens=3, logprobs=2), use_tqdm=False)
    finished = {output.request_id: output for output in finish(stepper) if output.finished}
    assert finished.keys() == oracles.keys() and errors_against(oracles["base"], own).max() < 1e-3
    assert all(errors_against(oracles[name], [output]).max() < 1e-3 for name, output in finished.items())
    assert llm._local._engine.scheduler.pool.usage == 0 and stepper.reset_prefix_cache()
    assert stepper.list_loras() == {7} and stepper.remove_lora(7) and not stepper.remove_lora(7)
    assert stepper.model_config.dtype is torch.float32 and stepper.vllm_config.cache_config.block_size == 16


def test_a_pooling_request_has_one_output(make_llm, tiny_llama):
    llm, prompts = make_llm(tiny_llama, runner="pooling"), random_prompts([20, 5])
    llm.llm_engine.add_request("a", prompts[0], PoolingParams())
    with pytest.raises(ValidationError, match="vocabulary"):  # which must leave it alone
        llm.embed([10**6], use_tqdm=False)
    (other,) = llm.embed(prompts[1], use_tqdm=False)
    (output,) = finish(llm.llm_engine)
    assert (output.request_id, other.prompt_token_ids) == ("a", prompts[1]["prompt_token_ids"])
    state = load_oracle(tiny_llama).model(torch.tensor([output.prompt_token_ids])).last_hidden_state[0, -1]
    assert torch.allclose(output.outputs.data, state / state.norm(), atol=1e-4)
