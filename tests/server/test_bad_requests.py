"""A bad request gets a 400 that names its field, before any stream begins. An extreme one works."""

import json
import os
import subprocess
import sys

import pytest

from tests.server.running import mishap

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 4},
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [69]},
}
NAN, INFINITY, SURROGATE = float("nan"), float("inf"), "\ud83d"

BAD_ANYWHERE = {
    "n": [0, -1, 1025, 1.5, "two", 10**30],
    "temperature": [-1, NAN, INFINITY, "hot", []],
    "top_p": [0, 1.1, NAN],
    "top_k": [-2, 2**64],
    "min_p": [-0.1, 2],
    "seed": [2**64, -(2**63) - 1, "x"],
    "max_tokens": [0, -1, 257, 10**30],
    "min_tokens": [-1, 5],
    "presence_penalty": [3, NAN],
    "frequency_penalty": [-3],
    "repetition_penalty": [0, -1, INFINITY],
    "logit_bias": [{"400": 1}, {"-1": 1}, {"a": 1}, {"5": NAN}, {"9" * 5000: 1}, {"²": 1}, [1]],
    "allowed_token_ids": [[], [400], [-1], [2**70]],
    "stop_token_ids": [[400], [-1], ["a"], [5] * 1025],
    "stop": [[""], ["a"] * 257, "a" * 5000, SURROGATE, [1]],
    "bad_words": [[""], [" "], [SURROGATE], ["a" * 4000] * 40],
    "prompt_logprobs": [21, -2],
    "truncate_prompt_tokens": [0, -2],
    "truncation_side": ["middle"],
    "logprob_token_ids": [[5]],
    "repetition_detection": [{"max_pattern_size": 4, "min_count": 3}],
    "watermarking": [True],
    "priority": [2**63],
    "request_id": ["a\nb", "a" * 257, SURROGATE],
    "cache_salt": [SURROGATE],
    "stream_options": [[], {"include_usage": "perhaps"}],
    "best_of": [3],
    "length_penalty": [2.0],
    "response_format": [{"type": "json_schema"}, {"json_schema": {"schema": {}}}, {"schema": {}}],
    "structured_outputs": [{"regex": "("}],
    "guided_json": [{"type": "whole"}],
    "logits_processors": [["os.system"]],
}
BAD = {
    COMPLETIONS: BAD_ANYWHERE
    | {
        "prompt": [None, [], [[]], [400], [-1], [1.5], [69, "a"], ["a", 69], [69] * 256, SURROGATE, ["a"] * 2049, {}],
        "logprobs": [21, -2],
        "suffix": ["the end"],
    },
    CHAT: BAD_ANYWHERE
    | {
        "messages": [
            *([], "hello", [1], [{}], [{"role": 1}], [{"role": SURROGATE}]),
            *([{"role": "user", "content": each}] for each in (SURROGATE, "z" * 300, [{"type": "image_url"}])),
        ],
        "max_completion_tokens": [0, 257],
        "top_logprobs": [1],
        "modalities": [["text", "audio"]],
        "function_call": [{"name": "add"}],
        "audio": [{"voice": "alloy", "format": "wav"}],
        "web_search_options": [{}],
        "continue_final_message": [True],
        "tool_choice": ["required", {"type": "function"}],
    },
    "/tokenize": {"prompt": [None, SURROGATE, [69]]},
    "/detokenize": {"tokens": [[400], [-1], [2**64], "a", None]},
}


@pytest.mark.parametrize(("path", "field"), [(path, field) for path in BAD for field in BAD[path]])
def test_a_bad_value_is_named(server, path, field):
    for value in BAD[path][field]:
        answer = server.ask(path, GOOD[path] | {"stream": path == COMPLETIONS, field: value})
        error = answer.json()["error"]
        assert (answer.status, error["code"], error["param"]) == (400, 400, field), (value, error)
        assert error["type"] in ("BadRequestError", "Bad Request") and "\n" not in error["message"]


@pytest.mark.parametrize("path", GOOD)
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe{", b'{"prompt": 1' + b"0" * 5000 + b"}", b"{}"])
def test_a_body_that_is_no_request(server, path, body):
    assert server.ask(path, body).json()["error"]["code"] == 400


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_file_that_windows_saved(server, encoding):
    body = '{\r\n"prompt": "é",\r\n"max_tokens": 3\r\n}\r\n'.encode(encoding)
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # what `curl -d` says
    assert server.ask(COMPLETIONS, body, form).json()["choices"][0]["text"] == "é"


EXTREMES = [
    {"temperature": 1e-300},
    {"temperature": 1e6, "top_p": 1e-300, "top_k": 2**63 - 1, "min_p": 1},
    {"seed": 2**64 - 1, "priority": -(2**63)},
    {"seed": -(2**63), "top_k": -1},
    {"logit_bias": {"399": -1e308, "5": 1e308}, "repetition_penalty": 1e-6},
    {"stop": [f"{index}" * 1000 for index in range(256)]},
    {"n": 1024, "response_format": {}},
    {"max_tokens": 256, "min_tokens": 256},
    {"max_tokens": 4.0, "temperature": "0.5", "n": None, "stop": None, "model": "", "user": "someone"},
    {"response_format": {"type": "text"}, "best_of": 1, "vllm_xargs": {}, "guided_json": None},
]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("fields", EXTREMES, ids=lambda fields: "-".join(fields))
def test_an_extreme_value_works(server, path, fields):
    answer = server.ask(path, GOOD[path] | fields)
    assert answer.status == 200, answer.body
    assert len(answer.json()["choices"]) == (fields.get("n") or 1)


@pytest.mark.parametrize("length", [300, 40_000])
def test_a_long_prompt_is_refused_in_the_words_that_gateways_know(server, length):
    message = server.ask(COMPLETIONS, {"prompt": "z" * length}).json()["error"]["message"]
    assert message.startswith("This model's maximum context length is 256 tokens.")


def test_nan_logits_fail_their_request_alone(server):
    body = {"prompt": [69], "max_tokens": 200}
    with server.open(COMPLETIONS, body | {"stream": True}) as neighbour:
        assert server.ask(COMPLETIONS, body | mishap("nan")).json()["error"]["code"] == 500
        assert (
            "NaN" in server.ask(COMPLETIONS, body | mishap("nan") | {"stream": True}).events()[-1]["error"]["message"]
        )
        assert b'"finish_reason":"length"' in neighbour.read()


@pytest.mark.slow
def test_schemathesis_finds_no_fault(start_server, tmp_path):
    pytest.importorskip("schemathesis")
    server = start_server(environment={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"})
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = f"--checks {checks} --phases fuzzing --seed 1 --max-examples 15 --suppress-health-check filter_too_much"
    command = ["run", f"{server.url}/openapi.json", *options.split()]
    result = subprocess.run(
        [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", *command],
        cwd=tmp_path,
        env=os.environ | {"NO_COLOR": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f'"POST {CHAT}' in server.log and "Traceback" not in server.log
    assert json.loads(server.ask("/openapi.json").body)["paths"].keys() >= {*GOOD, "/v1/models", "/health"}
