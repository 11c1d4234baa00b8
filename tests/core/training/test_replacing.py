"""An engine whose weights were replaced is a fresh one on the new weights. every_model.py has the other models."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import tiny_checkpoint, tiny_model, write_checkpoint
from tests.core.training.trained import PROMPTS, answers, check_every_way, push, recordings, saved, stepped
from tokenmill import SamplingParams, link
from tokenmill.core import process
from tokenmill.core.upkeep.replacing import Replacer
from tokenmill.errors import EngineNotReadyError, ModelError, ValidationError
from tokenmill.plan import Job

LAYER = "model.layers.0."


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def trained(model):
    return stepped(model)


@pytest.mark.parametrize(
    ("family", "overrides"), [("qwen3_5_moe_text", {}), ("qwen2", {"tie_word_embeddings": True})], ids=["moe", "tied"]
)
def test_every_source_gives_a_fresh_engines_bits(make_llm, tmp_path, family, overrides):
    model = tiny_model(family, **overrides)
    check_every_way(make_llm, model, stepped(model), tmp_path)


def test_recordings_stay_and_the_prefix_cache_goes(make_llm, tiny_llama, trained, tmp_path):
    llm = make_llm(tiny_llama, dtype="bfloat16")
    for _ in range(3):
        answers(llm)
    before = recordings(llm)
    assert before and llm.generate(PROMPTS[0], use_tqdm=False)[0].num_cached_tokens
    llm.load_weights({name: each.double().T.contiguous().T for name, each in _matrices(trained).items()})
    llm.load_weights(each for each in trained.named_parameters() if each[1].ndim == 1)
    assert answers(llm) == answers(make_llm(saved(trained, tmp_path), dtype="bfloat16"))
    assert all(recordings(llm)[key] is each for key, each in before.items() if each is not None)


def _matrices(model):
    return {name: each for name, each in model.named_parameters() if each.ndim == 2}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_some_modules_of_a_fused_matrix_leave_the_others(make_llm, tiny_llama, trained, tmp_path, dtype):
    def is_merged(name):
        return name.endswith(("q_proj.weight", "v_proj.weight", "up_proj.weight"))

    llm, merged = make_llm(tiny_llama, dtype=dtype), stepped(trained, is_merged)
    push(llm, trained)
    llm.load_weights([pair for pair in merged.named_parameters() if is_merged(pair[0])])
    assert answers(llm) == answers(make_llm(saved(merged, tmp_path), dtype=dtype))


def test_an_engines_process_outlives_weights_that_fail_to_settle(make_llm, tiny_llama, model, tmp_path, monkeypatch):
    name, prompt, news = f"{LAYER}self_attn.v_proj.weight", PROMPTS[0]["prompt_token_ids"], []
    llm, merged = make_llm(tiny_llama), stepped(model, name.__eq__)
    llm.load_weights({name: merged.get_parameter(name)})
    jobs = [Job(job_id, prompt, 1) for job_id in (1, 2)]

    def run_out_once(_):
        monkeypatch.undo()
        raise MemoryError

    def commands(wait):
        if not jobs:
            raise ConnectionResetError
        return [link.Add.of([jobs.pop(0)])]

    monkeypatch.setattr(Replacer, "settle", run_out_once)
    front = SimpleNamespace(speaks_within=lambda _: True, commands=commands, send=news.append)
    with pytest.raises(ConnectionResetError):
        process.serve(llm._local._engine, front)
    ends = [(update.job_id, update.finish_reason, update.error) for report in news for update in report.updates]
    assert ends == [(1, "error", "Memory ran out; free some, and repeat the call."), (2, "length", None)]
    llm.reset_prefix_cache()
    assert answers(llm) == answers(make_llm(saved(merged, tmp_path)))


def test_a_quantised_matrix_waits_for_all_of_its_modules(make_llm, tiny_llama, trained, tmp_path):
    llm, tensors = make_llm(tiny_llama, quantization="int4"), trained.state_dict()
    key = tensors.pop(f"{LAYER}self_attn.k_proj.weight")
    llm.load_weights(tensors)
    with pytest.raises(EngineNotReadyError, match=r"together with 'model.layers.0.self_attn.k_proj.weight'"):
        answers(llm)
    llm.load_weights({f"{LAYER}self_attn.k_proj.weight": key})
    expected = answers(make_llm(saved(trained, tmp_path), quantization="int4"))
    assert answers(llm) == expected
    llm.load_weights({f"{LAYER}self_attn.v_proj.weight": key})
    push(llm, trained)
    assert answers(llm) == expected


def test_faults_are_refused_before_anything_changes(make_llm, tiny_llama, model, trained, tmp_path):
    llm, tensors, name = make_llm(tiny_llama), trained.state_dict(), "model.norm.weight"
    original, short = answers(llm), {key: each for key, each in tensors.items() if key != name}
    for source, error, message in [
        (tensors | {"model.nrom.weight": tensors[name]}, ModelError, "no place for a tensor 'model.nrom.weight'"),
        (tensors | {f"{LAYER}mlp.up_proj.lora_A.default.weight": tensors[name]}, ModelError, "adapter merged"),
        (tensors | {name: torch.ones(5)}, ModelError, r"has the shape \[5\].* has \[96\]"),
        (tensors | {name: tensors[name].int()}, ValidationError, "torch.int32"),
        (tensors | {name: tensors[name].to("meta")}, ValidationError, "no dense values"),
        (tensors | {name: tensors[name].numpy()}, ValidationError, "a torch tensor"),
        (trained, ValidationError, "source must be a folder"),
        (tmp_path / "absent", ModelError, "no folder"),
        (tiny_checkpoint("qwen2", tmp_path / "qwen"), ModelError, "its family is qwen2"),
        (write_checkpoint(tmp_path / "eps", model.config, tensors, rms_norm_eps=0.1), ModelError, "its norm_eps"),
        (write_checkpoint(tmp_path / "short", model.config, short), ModelError, "lack 'model.norm.weight'"),
    ]:
        with pytest.raises(error, match=message):
            llm.load_weights(source)
        llm.reset_prefix_cache()
        assert answers(llm) == original


@pytest.mark.parametrize("error", [KeyboardInterrupt, ModelError])
def test_an_iterator_that_breaks_off_stops_generation_until_it_is_repeated(make_llm, tiny_llama, trained, error):
    def broken():
        yield from list(trained.named_parameters())[:3]
        if error is KeyboardInterrupt:
            raise error
        yield "stray", torch.ones(3)

    llm = make_llm(tiny_llama)
    original = answers(llm)
    with pytest.raises(error):
        llm.load_weights(broken())
    llm.load_weights({"model.norm.weight": trained.model.norm.weight})
    with pytest.raises(EngineNotReadyError, match=r"lacks 'model.embed_tokens.weight' and 2 more"):
        answers(llm)
    assert llm.collective_rpc("reload_weights") == [None]
    assert answers(llm) == original


def test_a_tied_head_cannot_be_parted_from_its_table(make_llm, tmp_path, trained):
    llm = make_llm(tiny_checkpoint("llama", tmp_path, tie_word_embeddings=True))
    with pytest.raises(ModelError, match="holds them as one"):
        llm.load_weights(trained.state_dict())


def test_dummy_weights_take_real_ones_in_another_spelling(make_llm, tmp_path):
    folder = tiny_checkpoint("mixtral", tmp_path)
    llm, expected = make_llm(folder, load_format="dummy"), answers(make_llm(folder))
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": load_file(folder / "model.safetensors").items()})
    assert answers(llm) == expected
    with pytest.raises(ValidationError, match="method must be 'reload_weights'"):
        llm.collective_rpc("echo")


def test_added_requests_finish_on_the_old_weights(make_llm, tiny_llama, trained):
    llm, params = make_llm(tiny_llama), SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
    (expected,) = llm.generate(PROMPTS[1], params, use_tqdm=False)
    llm.llm_engine.add_request("old", PROMPTS[1], params)
    llm.llm_engine.step()
    llm.llm_engine.load_weights(trained.state_dict())
    (output,) = llm.llm_engine.step()
    assert output.finished and output.outputs[0].token_ids == expected.outputs[0].token_ids


def test_a_source_with_no_tensors_does_not_pass_in_silence(make_llm, tiny_llama, trained, log_lines):
    llm, pairs = make_llm(tiny_llama), trained.named_parameters()
    for source in (pairs, pairs, {}):
        llm.load_weights(source)
    assert sum("no tensors" in line for line in log_lines) == 2
    with pytest.raises(ValidationError, match="weights_path must be"):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": []})
