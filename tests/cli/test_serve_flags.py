import argparse
import re
import shlex
from pathlib import Path

import pytest

from tests.cli.launch import launch
from tests.config.folders import refused
from tests.server.running import Server
from tokenmill.cli import serve
from tokenmill.cli.main import main
from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs
from tokenmill.errors import ValidationError

pytestmark = pytest.mark.usefixtures("bare_environment")

VLLM_FLAGS = re.findall(r"--[a-z0-9-]+", Path(__file__).with_name("vllm_serve_flags.txt").read_text())
SAMPLES = {
    "--allowed-origins": "https://a.example",
    "--block-size": "32",
    "--chat-template-content-format": "string",
    "--convert": "embed",
    "--data-parallel-backend": "ray",
    "--device": "cpu",
    "--distributed-executor-backend": "ray",
    "--dtype": "half",
    "--gpu-memory-utilization": "0.5",
    "--kv-cache-dtype": "fp8",
    "--limit-mm-per-prompt": '{"image": 7}',
    "--load-format": "dummy",
    "--log-level": "info",
    "--logprobs-mode": "raw_logits",
    "--lora-dtype": "half",
    "--lora-modules": "a=b",
    "--mamba-ssm-cache-dtype": "half",
    "--model-impl": "transformers",
    "--reasoning-parser": "qwen3",
    "--runner": "pooling",
    "--scheduling-policy": "priority",
    "--ssl-cert-reqs": "2",
    "--task": "embed",
    "--tool-call-parser": "hermes",
    "--uvicorn-log-level": "debug",
}


def test_every_flag_of_vllm_works_or_is_named_in_a_notice_or_a_refusal(log_lines):
    parser = argparse.ArgumentParser()
    serve.add_flags(parser)
    actions = {flag: action for action in parser._actions for flag in action.option_strings}

    def outcome(*words):
        return serve.arguments(parser.parse_args(["m", *words]))

    defaults = outcome()
    assert len(VLLM_FLAGS) > 350
    # The modes of --tokenizer-mode that pass are all one here, and the other two have tests of their own.
    for flag in set(VLLM_FLAGS) - {"--tokenizer-mode", "--model", "--config"}:
        action = actions[flag]
        if action.nargs == 0:
            tries = [[flag], [f"--no-{flag[2:]}"]]
        else:
            tries = [[flag, SAMPLES.get(flag, '{"a": 7}' if action.metavar == "JSON" else "7")]]
        log_lines.clear()
        try:
            outcomes = [outcome(*words) for words in tries]
        except ValidationError as error:
            assert re.match(rf"{action.dest}=.* is not supported: .*; remove it", str(error))
            continue
        if all(each == defaults for each in outcomes):
            (line,) = log_lines
            assert line.startswith(f"{action.dest} is ignored: ")


def test_a_name_has_one_answer_in_the_server():
    assert not ServerArgs.vllm_options.keys() & (ServerArgs.options().keys() | EngineArgs.names())
    assert not ServerArgs.options().keys() & EngineArgs.options().keys()


@pytest.mark.parametrize(
    ("line", "engine", "server"),
    [
        (
            "m --host 0.0.0.0 --tensor-parallel-size 1 --max-model-len 1024",
            {"max_model_len": 1024},
            {"host": "0.0.0.0"},
        ),
        ("--model m --port=9 --max_model_len=32k --root-path ''", {"max_model_len": 32000}, {"port": 9}),
        ("m --model m --max-model-len -1 -tp=1 -pp 1 -q None", {}, {}),
        ("--max-model-len auto m --tensor-parallel 1 --gpu-memory-util .5", {"gpu_memory_utilization": 0.5}, {}),
        ("m --enable-prefix-caching False --enforce-eager=true", {"enable_prefix_caching": 0, "enforce_eager": 1}, {}),
        (
            "m --no_enable-chunked_prefill --no-enforce-eager=false",
            {"enable_chunked_prefill": 0, "enforce_eager": 1},
            {},
        ),
        ("m -O3 -O 2 -O=1 -O.level=3 -cc.x=y -cc '{}' -cc.sizes+ 1,2 -ep --swap-space 16 -asc 2", {}, {}),
        (
            "m --limit-mm-per-prompt image=2,video=0 --attention-backend FLASHINFER",
            {"limit_mm_per_prompt": {"image": 2, "video": 0}},
            {},
        ),
        ("m --limit-mm-per-prompt.image.count 2", {"limit_mm_per_prompt": {"image": 2}}, {}),
        (
            "m --load-format fastsafetensors --kv-cache-memory=2G",
            {"load_format": "safetensors", "kv_cache_memory_bytes": 2**31},
            {},
        ),
        (
            """m --hf_overrides.rope_theta 1e6 --hf-overrides '{"n": -1}' --hf-overrides.a_b.c=x """
            "--hf-overrides.a_b.d -2",
            {"hf_overrides": {"rope_theta": 1e6, "n": -1, "a_b": {"c": "x", "d": -2}}},
            {},
        ),
        (
            "m --default-chat-template-kwargs.think=False --default-chat-template-kwargs.ids+ 1,b",
            {},
            {"default_chat_template_kwargs": {"think": False, "ids": [1, "b"]}},
        ),
        ("--served-model-name a 1 m", {}, {"served_model_name": ["a", "1"]}),
        ("--served-model-name a -cc.x 1 m", {}, {"served_model_name": ["a"]}),
        ("--served-model-name a b -- m", {}, {"served_model_name": ["a", "b"]}),
        ("--cudagraph-capture-sizes 1 2 m --api-key k l", {}, {"api_key": ["k", "l"]}),
        ("m --middleware a.b --middleware c.d", {}, {"middleware": ["a.b", "c.d"]}),
        (
            """m --allowed-origins '["*"]' --allowed-methods GET,POST""",
            {},
            {"allowed_origins": ["*"], "allowed_methods": ["GET", "POST"]},
        ),
        ("m --disable-log-requests --max-num-queued-tokens 1K", {}, {"max_num_queued_tokens": 1024}),
        ("m --no-disable-log-requests --shutdown-timeout 0", {}, {"enable_log_requests": True, "shutdown_timeout": 0}),
    ],
)
def test_spellings(line, engine, server):
    assert launch(line) == (EngineArgs("m", **engine), ServerArgs(**server))


def test_a_model_after_keys_is_found_but_a_key_is_never_taken_for_one():
    engine, server = launch("--served-model-name a b --api-key k l org/m")
    assert (engine.model, server.api_key, server.served_model_name) == ("org/m", ["k", "l"], ["a", "b"])
    with refused("^No model was found among the words after --api-key; put it first"):
        launch("--api-key k l")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 1, "No model was given"),
        ("a --model b", 1, "named twice"),
        ("m --tool-call-parser glm45", 2, "--tool-call-parser: must be one of hermes, qwen3_coder,"),
        ("m --lora-modules a", 1, "lora_modules must be"),
        ("m --nnodes 2", 1, "distributed_executor_backend=ray"),
        ("m --speculative-config 4", 2, "--speculative-config/-sc: must be a dict"),
        ("m --enable-log-requests --disable-log-requests", 1, "disagree"),
        ("m --api-key SECRET ''", 1, "api_key must be"),
        ("m --api-key ' '", 1, "api_key must be"),
        ("m --port 70000", 2, "--port: must be an integer from 0 to 65535"),
        ("m --shutdown-timeout nan", 2, "--shutdown-timeout: must be"),
        ("m --host.a 1", 2, "--host does not take a dict"),
        ("m --hf-overrides.a --port 1", 2, "--hf-overrides.a needs a value"),
        ("m --enforce-eager=maybe", 2, "takes true, false"),
        ("m --tensor_paralel_size 1", 2, "did you mean --tensor-parallel-size?"),
        ("m --hf-overides.a=1", 2, "did you mean --hf-overrides?"),
        ("m --apikey=SECRET", 2, "did you mean --api-key?"),
        ("m --apikey SECRET", 2, "did you mean --api-key?"),
        ("m --api-key k -SECRET", 2, "unknown argument after --api-key"),
        ("m --api-key=k SECRET", 2, "unknown argument after --api-key"),
        ("m n", 2, "unknown argument 'n'"),
    ],
)
def test_a_bad_line_gets_one_line_and_shows_no_key(capsys, line, status, message):
    try:
        assert main(["serve", *shlex.split(line)]) == status
    except SystemExit as exit:
        assert exit.code == status
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert "SECRET" not in error


def test_the_servers_arguments_get_a_notice_offline_and_none_in_the_server(log_lines):
    shared = {"served_model_name": "a", "max_num_queued_reqs": 5, "shutdown_timeout": 5, "enable_log_requests": True}
    shared |= {"max_log_len": 5, "otlp_traces_endpoint": "collector:4317", "max_num_queued_tokens": 5}
    assert launch("m " + " ".join(f"--{name} {value}" for name, value in shared.items()))[1] == ServerArgs(**shared)
    assert log_lines == []
    EngineArgs("m", **shared, disable_log_stats=False)
    assert [line.split()[0] for line in log_lines] == [*shared, "disable_log_stats"]


def test_flags_that_others_leave_idle_get_a_notice(log_lines):
    launch("m --allow-credentials --uds s --port 1 --served-model-name a --served-model-name b")
    assert [line.split()[0] for line in log_lines] == ["--served-model-name", "port", "allow_credentials"]


def test_the_log_level_holds_from_the_first_notice_and_reaches_the_engine(log_lines, bare_environment):
    launch("m --swap-space 4 --log-level WARNING")
    assert (log_lines, bare_environment["TOKENMILL_LOGGING_LEVEL"]) == ([], "warning")


def test_the_key_comes_from_the_environment_unless_a_flag_gives_one(bare_environment):
    bare_environment["VLLM_API_KEY"] = "theirs\n"
    assert launch("m")[1].api_key == ["theirs"]
    bare_environment["TOKENMILL_API_KEY"] = "ours"
    assert launch("m")[1].api_key == ["ours"]
    assert "ours" not in repr(launch("m"))
    bare_environment.update(TOKENMILL_API_KEY="", VLLM_API_KEY="")
    assert launch("m --api-key flag")[1].api_key == ["flag"]
    with refused("API_KEY .* is empty"):
        launch("m")


def test_a_server_gives_each_notice_once(model):
    environment = {"VLLM_USE_V1": "1", "VLLM_LOGGING_LEVEL": "loud", "VLLM_API_KEY": "SECRET"}
    with Server(model, "--swap-space", "4", "--block-size", "8", "-asc", "2", environment=environment) as server:
        assert server.ask("/v1/models").status == 401
        assert server.ask("/v1/models", headers={"Authorization": "Bearer SECRET"}).status == 200
        notices = ["swap_space", "block_size=8", "api_server_count", "VLLM_USE_V1", "LOUD"]
        assert [server.log.count(notice) for notice in notices] == [1] * len(notices)
        assert "SECRET" not in server.log
