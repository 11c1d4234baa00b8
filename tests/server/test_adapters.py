"""Adapters in the server and in AsyncLLM, on the real engine and against PEFT."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.running import Server
from tests.text import vocabularies
from tokenmill import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from tokenmill.errors import ModelError
from tokenmill.lora.request import LoRARequest

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
UPDATING = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
KEY = {"Authorization": "Bearer key"}
PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def oracles(folders):
    from tests.adapters import write_adapter
    from tests.checkpoints import tiny_checkpoint
    from tests.core.oracle import load_oracle

    (base := folders / "base").mkdir()
    vocabularies.llama3(base)
    oracles = {"base": load_oracle(tiny_checkpoint("llama", base))}
    for seed, (name, settings) in enumerate({"a": {}, "b": {"use_dora": True}, "wide": {"r": 20}}.items()):
        oracles[name] = write_adapter(base, folders / name, seed=seed, **settings)
    return oracles


def assert_match(oracle, token_ids, logprobs):
    from tests.core.oracle import oracle_logits

    rows = oracle_logits(oracle, PROMPT + token_ids).log_softmax(-1)[len(PROMPT) - 1 :]
    assert logprobs == pytest.approx(rows[range(len(token_ids)), token_ids].tolist(), abs=1e-3)


@pytest.fixture(scope="module", params=DEVICES)
def server(request, folders, oracles):
    flags = ("--device", request.param, "--dtype", "float32", "--num-gpu-blocks-override", 200, "--api-key", "key")
    second = json.dumps({"name": 'b"\\', "path": str(folders / "b"), "base_model_name": "origin"})
    flags += ("--served-model-name", "base", "--enable-lora", "--max-loras", 2)
    flags += ("--lora-modules", f"a={folders / 'a'}", second)
    with Server(folders / "base", *flags, launcher=("-m", "tokenmill", "serve"), environment=UPDATING) as server:
        yield server


def completion(model, **fields):
    return {"model": model, "prompt": PROMPT, "logprobs": 0, "ignore_eos": True, "return_token_ids": True} | fields


def assert_answers_like(oracle, server, model):
    reply = server.ask("/v1/completions", completion(model), KEY).json()
    assert reply["model"] == model
    assert_match(oracle, reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]["token_logprobs"])


def test_the_model_field_chooses_the_adapter(server, oracles):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_answers_like, map(oracles.get, ["a", "b", "base"]), [server] * 3, ["a", 'b"\\', "base"]))
    chat = {"model": "a", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True}
    assert {event["model"] for event in server.ask("/v1/chat/completions", chat, KEY).events()} == {"a"}
    assert server.ask("/v1/completions", completion("c"), KEY).status == 404


def test_adapters_are_listed_with_their_parent(server, folders):
    cards = server.ask("/v1/models", headers=KEY).json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("base", None), ("a", "base"), ('b"\\', "origin")]
    assert server.ask("/v1/models/a", headers=KEY).json()["root"] == str(folders / "a")
    assert server.metric("vllm:lora_requests_info", max_lora="2", running_lora_adapters="") > 1e9


def test_an_adapter_is_loaded_replaced_and_unloaded_under_running_requests(server, folders, oracles, tmp_path):
    body = {"lora_name": "live", "lora_path": str(shutil.copytree(folders / "a", tmp_path / "live"))}
    assert server.ask(LOAD, body).status == server.ask(UNLOAD, body).status == 401
    assert server.ask(LOAD, body, KEY).body == b"Success: LoRA adapter 'live' added successfully."
    assert_answers_like(oracles["a"], server, "live")

    with server.open("/v1/completions", completion("live", max_tokens=200, stream=True), KEY) as running:
        begun = running.readline()
        shutil.copytree(folders / "b", tmp_path / "live", dirs_exist_ok=True)
        assert "load_inplace" in server.ask(LOAD, body, KEY).json()["error"]["message"]
        assert server.ask(LOAD, body | {"lora_path": str(folders / "wide"), "load_inplace": True}, KEY).status == 400
        assert_answers_like(oracles["a"], server, "live")
        assert server.ask(LOAD, body | {"load_inplace": True}, KEY).status == 200
        assert_answers_like(oracles["b"], server, "live")
        assert [server.ask(UNLOAD, body, KEY).status for _ in range(2)] == [200, 404]
        pieces = [json.loads(frame[6:])["choices"][0] for frame in (begun + running.read()).split(b"\n\n")[:-2]]
    token_ids = [token_id for piece in pieces for token_id in piece["token_ids"]]
    assert len(token_ids) == 200
    assert_match(oracles["a"], token_ids, [each for piece in pieces for each in piece["logprobs"]["token_logprobs"]])
    assert server.ask("/v1/completions", completion("live"), KEY).status == 404


@pytest.mark.parametrize(
    ("name", "folder", "message"),
    [
        ("new", "wide", "max_lora_rank=20"),
        ("new", "missing", "There is no folder"),
        ("new", "base", "no adapter_config.json"),
        ("base", "a", "the model's own name"),
        ("two\nlines", "a", "printable"),
    ],
)
def test_a_bad_load_is_refused_with_its_cause(server, folders, name, folder, message):
    answer = server.ask(LOAD, {"lora_name": name, "lora_path": str(folders / folder)}, KEY)
    assert answer.status == 400 and message in answer.json()["error"]["message"]


def test_the_gauge_names_running_and_waiting_adapters():
    from types import SimpleNamespace as Fields

    from tokenmill.server.reporting.adapters import AdapterMetrics

    jobs = [
        Fields(request=Fields(lora_request=name and LoRARequest(name, 1, "./path")), first_token_time=time)
        for name, time in [("b", 1.0), ("a", 1.0), ("b", 1.0), (None, 1.0), ("c", None)]
    ]
    (family,) = AdapterMetrics(Fields(unfinished_jobs=lambda: jobs, config=Fields(args=Fields(max_loras=2)))).collect()
    assert family.samples[0].labels == {"max_lora": "2", "running_lora_adapters": "a,b", "waiting_lora_adapters": "c"}


def test_the_routes_need_their_switch_and_a_bad_module_fails_the_start(start_server, tmp_path):
    module = ("--lora-modules", f"a={tmp_path / 'missing'}")
    plain, disabled, missing = start_server(), start_server(*module), start_server("--enable-lora", *module)
    assert plain.ask(LOAD, {"lora_name": "a", "lora_path": str(tmp_path)}).status == 404
    assert disabled.wait() != 0 and "--enable-lora" in disabled.log
    assert missing.wait() != 0 and "There is no folder" in missing.log


@pytest.mark.parametrize("device", DEVICES)
def test_async_llm(device, folders, oracles):
    options = {"device": device, "dtype": "float32", "num_gpu_blocks_override": 200, "enable_lora": True}
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=str(folders / "base"), **options))
    a, b, wide = (LoRARequest(name, n, lora_local_path=folders / name) for n, name in enumerate(["a", "b", "wide"], 1))

    async def check(number, adapter):
        params = SamplingParams(max_tokens=8, logprobs=0, ignore_eos=True)
        stream = engine.generate({"prompt_token_ids": PROMPT}, params, str(number), lora_request=adapter)
        output = [each async for each in stream][-1]
        token_ids, entries = output.outputs[0].token_ids, output.outputs[0].logprobs
        assert output.lora_request is adapter
        logprobs = [entry[token_id].logprob for token_id, entry in zip(token_ids, entries, strict=True)]
        assert_match(oracles[adapter.lora_name if adapter else "base"], token_ids, logprobs)

    async def main():
        assert await engine.add_lora(a)
        *results, refusal = await asyncio.gather(
            *(check(number, each) for number, each in enumerate([a, b, None, b, a, wide])), return_exceptions=True
        )
        assert results == [None] * 5 and isinstance(refusal, ModelError)
        assert await engine.list_loras() == {1, 2}
        assert [await engine.remove_lora(1), await engine.remove_lora(1)] == [True, False]
        assert await engine.list_loras() == {2}

    try:
        asyncio.run(main())
    finally:
        engine.shutdown()
