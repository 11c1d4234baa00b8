"""Whole jobs on the stand-in engine. More of them, with kills and real models, are in survival.py."""

import json
import re
import resource
import signal
import subprocess
import urllib.request
from functools import partial

import pytest

from tests.batch.jobs import CHAT, assert_numbered, comparable, ended, numbered, read, row, run, started, write
from tests.server.agents import NUMBERS, call
from tests.server.running import Server, eventually, mishap
from tests.server.stand_in import say

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": NUMBERS}}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "sum", "schema": NUMBERS}}


def saying(script):
    return [{"role": "user", "content": say(script)}]


def test_each_row_gets_what_its_route_answers(agent_model, source, output):
    rows = [
        row(
            0, CHAT, model="agent", messages=saying(f"<think>\nHm 🙂\n</think>\n\n{call('add', a=1, b=2)}"), tools=TOOLS
        ),
        row(1, CHAT, messages=saying('{"a": 1, "b": 2}'), response_format=SCHEMA, logprobs=True, top_logprobs=2),
        row(2, prompt=["é 🙂", "b"], n=2, echo=True, logprobs=1, max_tokens=5),
        row(3, prompt="a", model="other"),
        row(4, prompt="a", temperature=float("nan")),
        row(5, prompt="a", **mishap("nan")),
        row(6, "/v1/embeddings", input="a"),
        row(7, prompt="a", n=9),
        row(8, prompt="a", user=json.loads("[" * 70 + "]" * 70)),
        row(9, prompt="a").replace('"a"', '"\\ud800"'),
    ]
    flags = ("--served-model-name", "agent", "--max-num-queued-reqs", 8)
    with Server(agent_model, *flags) as server:
        log = run(agent_model, write(source, rows), output, *flags)
        answers = [server.ask(each["url"], each["body"]) for each in map(json.loads, rows)]
    assert [each.status for each in answers] == [200, 200, 200, 404, 400, 500, 400, 400, 400, 400]
    assert answers[0].json()["choices"][0]["message"]["tool_calls"]
    for index, (result, answer) in enumerate(zip(read(output), answers, strict=True)):
        assert (result["custom_id"], result["response"]["status_code"]) == (str(index), answer.status)
        body = result["response"]["body"] if answer.status == 200 else {"error": result["error"]["error"]}
        assert comparable(body) == comparable(answer.json())
    assert "Done: 10 rows, 3 answered and 7 failed." in log and "10/10" in log


def test_a_broken_row_names_its_line_and_the_others_go_on_through_pipes(model):
    good = row("x", prompt="a")
    broken = [
        (good[:30], None, "not valid JSON"),
        (good + good, None, "not valid JSON"),
        (f"[{good}]", None, "not a JSON object"),
        ('{"a":' * 100_000, None, "nests deeper"),
        (good.replace('"a"', "9" * 5000), None, "huge number"),
        ('{"prompt": "a"}', None, "no custom_id. Give each row custom_id, method, url and body"),
        (good.replace('"x"', "7"), None, "custom_id must be a string"),
        (good.replace('"x"', '"\\udc00"'), None, "custom_id is not valid Unicode"),
        (good.replace('"a"', '"caf\udce9"'), "x", "Save the file as UTF-8"),
        (good.replace("POST", "GET"), "x", "method must be 'POST'"),
        (row("x", ["/v1/audio/transcriptions"]), "x", "not supported. Use one of /v1/chat"),
        (good.replace("body", "params"), "x", "body must be a JSON object"),
        (row("x", prompt="a", stream=True), "x", "Remove stream"),
        (row("x", prompt="a" * 2**24), "x", "over the limit of 16 MiB"),
    ]
    text = "\r\n\r\n".join([*(line for line, _, _ in broken), *numbered(2)])
    with started(model, "-", "-", stdin=subprocess.PIPE) as process:
        ended(process, stdin=b"\xef\xbb\xbf" + text.encode(errors="surrogateescape"))
    results = [json.loads(line) for line in process.printed.splitlines()]
    assert_numbered(results[len(broken) :], 2)
    for index, (result, (_, custom_id, said)) in enumerate(zip(results, broken, strict=False)):
        assert (result["custom_id"], result["error"]["line"]) == (custom_id, 2 * index + 1)
        assert re.match(f"Line {2 * index + 1}: .*{said}", result["error"]["message"])
    assert len({each["id"] for each in results}) == len(results)


@pytest.mark.slow
def test_a_job_outlives_a_full_disk_and_a_dead_engine(model, source, output):
    rows = numbered(200)
    write(source, [*rows[:100], numbered(101, **mishap("raise"))[100], *rows[101:]])
    fill_up = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (9000, 9000))
    how = {"preexec_fn": fill_up, "environment": {"PYTHONDONTWRITEBYTECODE": "1"}}
    log = run(model, source, output, "--max-num-seqs", 4, status=1, **how)
    assert re.search(r"error: The output .* cannot be written \(File too large\).*--resume.\n$", log)
    assert len(before := output.read_bytes()) > 8000 and len(read(output)) < 100

    log = run(model, source, output, "--resume", "--max-num-seqs", 4, status=1)
    assert "fell off the bus" in log and log.endswith("run again with --resume for the rest.\n")
    assert 90 < len(read(output)) <= 100 and output.read_bytes().startswith(before)

    run(model, write(source, rows), output, "--resume")
    assert_numbered(read(output), 200)
    assert output.read_bytes().startswith(before)


def test_rows_pass_a_slow_one_and_ctrl_c_keeps_those_before_it(model, source, output):
    """It needs 100,000 steps. The rest are many times the engine's seats."""
    rows = numbered(300)
    rows[5] = numbered(6, max_tokens=100_000, ignore_eos=True)[5]
    flags = ("--hf-overrides.max_position_embeddings", 2**17, "--max-num-seqs", 4)
    flags += ("--enable-metrics", "--host", "127.0.0.1", "--port", 0)
    with started(model, write(source, rows), output, *flags, environment={"STAND_IN_STEP_SECONDS": "0.001"}) as process:
        url = next(
            found[1] for line in process.stderr if (found := re.search(r"Metrics are at (\S+)\.", line.decode()))
        )
        scrape = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        eventually(lambda: re.search(rb'request_success_total.*"length".* 299', scrape(url).read()))
        process.send_signal(signal.SIGINT)
        assert "run again with --resume" in ended(process, 130)
    assert_numbered(read(output), 5)
