"""Replacing weights and sleep, over every kind of model and engine: make test-training"""

import asyncio
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.adapters import write_adapter
from tests.checkpoints import FAMILIES, GEMMA4_EXPERTS, tiny_checkpoint, tiny_model, write_checkpoint
from tests.core.borrowed import shrunk_model
from tests.core.pooling import models as pooling
from tests.core.quantised_twins import fp8_in_blocks
from tests.core.ranks.conftest import make_ranks, ranks
from tests.core.training.trained import PROMPTS, answers, check_every_way, push, saved, stepped
from tests.multi_token import WithHead
from tests.server.running import Server, eventually
from tests.text import vocabularies
from tests.weights.quantised_checkpoints import FIXTURES, NAMES
from tokenmill import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from tokenmill.errors import EngineNotReadyError, ModelError
from tokenmill.lora.request import LoRARequest

__all__ = ["make_ranks", "ranks"]

VARIANTS = [(family, {}) for family in FAMILIES] + [
    ("gemma4_text", GEMMA4_EXPERTS),
    ("opt", {"word_embed_proj_dim": 48, "do_layer_norm_before": False}),
    ("phi", {"tie_word_embeddings": True, "qk_layernorm": True}),
    ("gemma3", {}),  # read as its text model
]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "quantization": "int8"}], ids=["plain", "int8"])
@pytest.mark.parametrize(
    ("family", "overrides"), VARIANTS, ids=[family + "+" * bool(more) for family, more in VARIANTS]
)
def test_each_family(make_llm, tmp_path, family, overrides, options):
    model = tiny_model(family, **overrides)
    check_every_way(partial(make_llm, **options), model, stepped(model), tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_other_stored_tensor_leaves_the_rest(make_llm, tmp_path, family):
    model = tiny_model(family)
    old, new = (load_file(saved(each, tmp_path / name) / "model.safetensors") for name, each in _both(model))
    some = {name: new[name] for name in sorted(new)[::2]}
    llm = make_llm(tmp_path / "old")
    llm.load_weights(some)
    assert answers(llm) == answers(make_llm(write_checkpoint(tmp_path / "mixed", model.config, old | some)))


def _both(model):
    return [("old", model), ("new", stepped(model))]


@pytest.mark.parametrize(("shards", "stages"), [(2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt2", "gpt_oss"])
def test_ranks(make_ranks, tmp_path, family, shards, stages):
    model = tiny_model(family, **{"n_head": 6} if family == "gpt2" else {})
    start = partial(make_ranks, shards=shards, stages=stages)
    llm = check_every_way(start, model, stepped(model), tmp_path)
    merged = stepped(model, lambda name: "v_proj.weight" in name or "c_attn.bias" in name)
    llm.load_weights([each for each in merged.named_parameters() if "v_proj.weight" in each[0] or "n.bias" in each[0]])
    with pytest.raises(ModelError, match="no place"):
        llm.load_weights({"stray": torch.ones(2)})
    assert answers(llm) == answers(start(saved(merged, tmp_path / "merged")))


def test_replicas(make_llm, tmp_path, device):
    model, options = tiny_model("llama"), {"data_parallel_size": 2, "device_ids": [0, 0] if device == "cuda" else None}
    start = partial(make_llm, deterministic=True, num_gpu_blocks_override=64, **options)
    llm = check_every_way(start, model, stepped(model), tmp_path, partial(answers, prompts=PROMPTS * 3))
    llm.sleep()
    assert llm.is_sleeping()
    with pytest.raises(EngineNotReadyError, match="asleep"):
        answers(llm)


def test_replicas_take_requests_after_an_interrupted_order(make_llm, tiny_llama, device):
    options = {"data_parallel_size": 2, "device_ids": [0, 0] if device == "cuda" else None}
    llm = make_llm(tiny_llama, num_gpu_blocks_override=64, **options)
    original, replica = answers(llm), llm._local._engine.replicas[0]

    def interrupt():
        eventually(lambda: replica.owes_outcome)
        os.kill(os.getpid(), signal.SIGINT)

    os.kill(replica.child.pid, signal.SIGSTOP)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        llm.load_weights(tiny_llama)
    threading.Timer(0.5, os.kill, [replica.child.pid, signal.SIGCONT]).start()
    assert answers(llm) == original


@pytest.mark.parametrize("model_type", ["gemma2", "olmo2", "gpt_oss", "deepseek_v3", "gpt_neox"])
def test_borrowed_models(make_llm, tmp_path, model_type):
    model = shrunk_model(model_type)
    check_every_way(partial(make_llm, model_impl="transformers"), model, stepped(model), tmp_path)


@pytest.mark.parametrize(("family", "kind"), [("bert", ""), ("roberta", "ForSequenceClassification"), ("qwen3", "")])
def test_pooling_models(make_llm, tmp_path, family, kind):
    def pooled(llm):
        task = "classify" if kind else "embed"
        return [each.outputs.data.tolist() for each in llm.encode(PROMPTS, pooling_task=task, use_tqdm=False)]

    model = pooling.saved(tmp_path, family, kind)
    llm = check_every_way(partial(make_llm, runner="pooling"), model, stepped(model), tmp_path, pooled)
    if family == "bert":
        llm.load_weights([each for each in model.named_parameters() if "position" in each[0]])
        with pytest.raises(EngineNotReadyError, match="token_type_embeddings"):
            pooled(llm)


@pytest.mark.parametrize("case", ["smolvlm", "qwen3_5", "gemma4"])
def test_towers_and_their_kept_embeddings(make_llm, tmp_path, case):
    from tests.seeing import Seeing, photos, prompt

    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        model = Seeing(case, tmp_path / name).model
    seen = partial(answers, prompts=[prompt("What is <boi><image><eoi>?", photos()[0])])
    check_every_way(partial(make_llm, skip_tokenizer_init=False), model, stepped(model), tmp_path, seen)


def test_a_multi_token_head_follows_and_outlives_deep_sleep(make_llm, tmp_path):
    def head(llm):
        made = llm._local._engine.runner.draft._head
        with made.kernels.active():
            return [
                each.tolist() for each in (made.of_state.matrix.data, made.layer.mlp.up.matrix.data, made.norm.gain)
            ]

    start = partial(make_llm, speculative_config={"method": "mtp", "num_speculative_tokens": 2})
    old = WithHead("qwen3_5_text", tmp_path / "old")
    new = write_checkpoint(tmp_path / "new", old.model.config, {name: 0.9 * each for name, each in old.tensors.items()})
    llm, fresh = start(old.folder), start(new)
    llm.load_weights(new)
    assert head(llm) == head(fresh) and answers(llm) == answers(fresh)
    llm.sleep(level=2)
    llm.wake_up()
    llm.load_weights(saved(old.model, tmp_path / "headless"))
    assert head(llm) == head(fresh)
    assert [[max(step, key=step.get) for step in each] for each in answers(llm)] == [
        [max(step, key=step.get) for step in each] for each in answers(make_llm(old.folder))
    ]


def test_a_draft_model_outlives_deep_sleep(make_llm, tiny_llama):
    llm = make_llm(tiny_llama, speculative_config={"model": str(tiny_llama), "num_speculative_tokens": 2})
    matrix = llm._local._engine.draft.model.logits.matrix.data
    before, original = matrix.tolist(), answers(make_llm(tiny_llama))
    llm.sleep(level=2)
    llm.wake_up()
    llm.load_weights(tiny_llama)
    assert matrix.tolist() == before
    assert [[list(step) for step in each] for each in answers(llm)] == [[list(s) for s in each] for each in original]


@pytest.mark.parametrize("name", NAMES)
def test_a_quantised_checkpoint_reloads_and_takes_no_floats(make_llm, name):
    llm, prompts = make_llm(FIXTURES / name), [[1, 5, 9, 3]]
    original = answers(llm, prompts)
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    assert answers(llm, prompts) == original
    if not name.startswith("nf4"):  # which is dequantised as it loads
        with pytest.raises(ModelError, match="floats cannot replace it"):
            llm.load_weights({"model.layers.0.self_attn.q_proj.weight": torch.ones(64, 64)})


def test_a_quantised_folder_replaces_one_of_its_format(make_llm, tiny_llama, tmp_path):
    models = _both(tiny_model("llama"))
    old, new = (fp8_in_blocks(tiny_llama, model.state_dict(), tmp_path / name)[0] for name, model in models)
    llm = make_llm(old)
    llm.load_weights(new)
    with pytest.raises(ModelError, match="its quantisation is None"):
        llm.load_weights(tiny_llama)
    assert answers(llm) == answers(make_llm(new))


def test_what_is_built_into_the_steps_may_only_stay(make_llm, tmp_path):
    llm = make_llm(tiny_checkpoint("gemma4_text", tmp_path / "old"))
    path = shutil.copytree(tmp_path / "old", tmp_path / "new") / "model.safetensors"
    changed = {"model.layers.1.layer_scalar": torch.tensor([3.0])}
    save_file({name: each.clone() for name, each in load_file(path).items()} | changed, path)
    for source in (changed, path.parent):
        with pytest.raises(ModelError, match=r"'model.layers.1.layer_scalar' is built into"):
            llm.load_weights(source)


def test_an_adapter_is_merged_as_at_a_start(make_llm, tiny_llama, tmp_path):
    for seed, name in enumerate(("old", "new")):
        write_adapter(tiny_llama, tmp_path / name, seed=seed, use_dora=True)
    llm = make_llm(tmp_path / "old")
    for source in (tmp_path / "new", tiny_llama, tmp_path / "old"):
        llm.load_weights(source)
        assert answers(llm) == answers(make_llm(source))


def test_requests_adapters_apply_to_the_new_weights_or_are_refused(make_llm, tiny_llama, tmp_path):
    lora, dora = (LoRARequest(name, at, str(tmp_path / name)) for at, name in enumerate(("lora", "dora"), 1))
    write_adapter(tiny_llama, lora.lora_path)
    write_adapter(tiny_llama, dora.lora_path, use_dora=True)
    llm, trained = make_llm(tiny_llama, enable_lora=True), stepped(tiny_model("llama"))
    answers(llm, lora_request=lora)
    llm.sleep(level=2)
    llm.wake_up()
    push(llm, trained)
    fresh = make_llm(saved(trained, tmp_path / "new"), enable_lora=True)
    assert answers(llm, lora_request=lora) == answers(fresh, lora_request=lora)
    with pytest.raises(ModelError, match="which have been replaced"):
        answers(llm, lora_request=dora)
    llm.load_weights(tiny_llama)
    with_dora = answers(llm, lora_request=dora)
    with pytest.raises(ModelError, match="fitted to the present weights"):
        push(llm, trained)
    llm.load_weights(tiny_llama)
    assert answers(llm, lora_request=dora) == with_dora


def test_no_asynchronous_request_sees_two_models(make_llm, tiny_llama, device, tmp_path):
    trained, params = stepped(tiny_model("llama")), SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    old, new = (
        make_llm(folder).generate(PROMPTS[1], params, use_tqdm=False)[0].outputs[0].token_ids
        for folder in (tiny_llama, saved(trained, tmp_path))
    )
    sizes = {"num_gpu_blocks_override": 64, "block_size": 16}
    llm = AsyncLLMEngine(
        AsyncEngineArgs(str(tiny_llama), dtype="float32", skip_tokenizer_init=True, device=device, **sizes)
    )

    async def last(outputs):
        return [each async for each in outputs][-1].outputs[0]

    async def begun(name):
        outputs = llm.generate(PROMPTS[1], params, name)
        await anext(outputs)
        return outputs

    async def train():
        running = await begun("running")
        replacing = asyncio.create_task(llm.load_weights(trained.named_parameters()))
        await asyncio.sleep(0)
        assert (await last(llm.generate(PROMPTS[1], params, "late"))).token_ids == new
        assert replacing.done() and (await last(running)).token_ids == old
        running = await begun("aborted")
        await llm.sleep(level=2)
        assert (await last(running)).finish_reason == "abort" and await llm.is_sleeping()
        with pytest.raises(EngineNotReadyError, match="asleep"):
            await begun("refused")
        (replica,) = llm._engine.replicas
        replica._watchdog.cancel()
        replica._watchdog, replica._stall_seconds = None, 0.01
        os.kill(replica.child.pid, signal.SIGSTOP)
        asyncio.get_running_loop().call_later(0.2, os.kill, replica.child.pid, signal.SIGCONT)
        await llm.wake_up()  # which takes longer than the watchdog allows a step
        replica._stall_seconds = 600
        await llm.check_health()
        cancelled = asyncio.create_task(llm.load_weights(trained.state_dict()))
        await asyncio.sleep(0)
        cancelled.cancel()
        with pytest.raises(EngineNotReadyError, match="lacks"):
            await begun("refused")
        await llm.collective_rpc("reload_weights")
        assert (await last(llm.generate(PROMPTS[1], params, "again"))).token_ids == old

    try:
        asyncio.run(train())
    finally:
        llm.shutdown()


@pytest.mark.parametrize("flags", [(), ("--tensor-parallel-size", 2, "--data-parallel-size", 2)], ids=["one", "ranks"])
def test_the_server(tmp_path, flags):
    model = tiny_model("llama", max_position_embeddings=8192)
    (tmp_path / "old").mkdir()
    vocabularies.llama3(tmp_path / "old")
    old, new = (saved(each, tmp_path / name) for name, each in _both(model))
    environment = {"VLLM_SERVER_DEV_MODE": "1"}
    flags = (old, "--device", "cpu", "--enable-sleep-mode", *flags)
    question = {"prompt": [5, 9, 14, 200], "temperature": 0, "max_tokens": 4, "logprobs": 1}
    with Server(*flags, launcher=("-m", "tokenmill", "serve"), environment=environment) as server:

        def post(path, body=b""):
            return server.ask(path, body)

        def scores():
            return post("/v1/completions", question).json()["choices"][0]["logprobs"]["token_logprobs"]

        def reload(path):
            return post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})

        def state():
            states = ("awake", "weights_offloaded", "discard_all")
            return [each for each in states if server.metric("vllm:engine_sleep_state", sleep_state=each)]

        original = scores()
        assert reload(str(new)).status == 200 and scores() != original and state() == ["awake"]
        assert [reload(each).status for each in (str(tmp_path / "absent"), 5, [1], {"a": 1}, "/\0")] == [400] * 5
        assert [post(path).status for path in ("/sleep?level=x", "/sleep?mode=keep", "/wake_up?tags=x")] == [400] * 3
        with ThreadPoolExecutor() as pool:
            running = pool.submit(post, "/v1/completions", question | {"max_tokens": 8000, "ignore_eos": True})
            eventually(lambda: server.metric("vllm:num_requests_running"))
            assert post("/sleep").status == 200 and state() == ["weights_offloaded"]
            assert running.result().json()["choices"][0]["finish_reason"] == "abort"
        assert post("/sleep?level=2").status == 200 and state() == ["discard_all"]
        assert server.ask("/is_sleeping").json() == {"is_sleeping": True} and server.ask("/health").status == 200
        for body in (question, question | {"stream": True}):
            refused = post("/v1/completions", body)
            assert refused.status == 503 and "asleep" in refused.json()["error"]["message"]
        assert post("/wake_up?tags=weights&tags=kv_cache").status == 200
        assert server.ask("/is_sleeping").json() == {"is_sleeping": False}
        assert post("/v1/completions", question).status == 503
        assert reload(None).status == 200 and scores() == original


@pytest.mark.parametrize(
    ("runner", "path", "body"),
    [
        ("pooling", "/v1/embeddings", {"input": "a"}),
        ("generate", "/v1/messages", {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "a"}]}),
    ],
    ids=["embeddings", "messages"],
)
def test_a_reply_that_cannot_say_abort_is_an_error(tmp_path, runner, path, body):
    vocabularies.llama3(tmp_path)
    flags = (saved(tiny_model("llama"), tmp_path), "--device", "cpu", "--runner", runner, "--served-model-name", "m")
    with (
        ThreadPoolExecutor() as pool,
        Server(
            *(*flags, "--chat-template", "{{ messages[0].content }}"),
            launcher=("-m", "tokenmill", "serve"),
            environment={"VLLM_SERVER_DEV_MODE": "1"},
        ) as server,
    ):
        described = server.ask("/openapi.json").json()["paths"]
        os.kill(server.engine_pid, signal.SIGSTOP)
        running = pool.submit(server.ask, path, body)
        eventually(lambda: server.ask("/load").json()["server_load"])
        sleeping = pool.submit(server.ask, "/sleep", b"")
        answer = running.result()
        os.kill(server.engine_pid, signal.SIGCONT)
        assert (answer.status, sleeping.result().status) == (503, 200), answer.body
        assert "asleep" in answer.json()["error"]["message"]
        assert [each["name"] for each in described["/sleep"]["post"]["parameters"]] == ["level", "mode"]
