"""`make test-batch`: jobs that are killed, long files, images, and the real engine against transformers."""

import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import transformers

from tests.batch.jobs import CHAT, REAL, assert_numbered, ended, numbered, read, row, run, started, write
from tests.core.pooling.conftest import cross_encoder, embedder
from tests.core.pooling.models import states, unit
from tests.process_tree import children, is_running
from tests.server.running import eventually, mishap
from tests.server.test_adapters import PROMPT, assert_match, folders, oracles
from tests.text import pictures

__all__ = ["cross_encoder", "embedder", "folders", "oracles"]

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SLOWLY = {"environment": {"STAND_IN_STEP_SECONDS": "0.01"}}


def size_of(path):
    return path.stat().st_size if path.exists() else 0


def bodies(path):
    return [each["response"]["body"] or pytest.fail(each["error"]["message"]) for each in read(path)]


def test_kills_at_any_moment_lose_no_row_and_double_none(model, source, output):
    write(source, numbered(6000))
    rng, whole = random.Random(0), b""
    for round_ in range(16):
        with started(model, source, output, "--resume", "--max-num-seqs", 16, **SLOWLY) as process:
            if round_ % 4:
                eventually(lambda: size_of(output) > len(whole) + 1000)  # noqa: B023
            time.sleep(rng.random() * (0.2 if round_ % 4 else 1))
            engines = children(process.pid)
        eventually(lambda: not any(map(is_running, engines)))  # noqa: B023
        now = output.read_bytes() if output.exists() else b""
        assert now.startswith(whole)
        whole = now[: now.rfind(b"\n") + 1]
    assert 0 < whole.count(b"\n") < 6000
    run(model, source, output, "--resume")
    assert output.read_bytes().startswith(whole)
    assert_numbered(read(output), 6000)


@pytest.mark.parametrize(("victim", "number", "status"), [("job", signal.SIGTERM, 143), ("engine", signal.SIGKILL, 1)])
def test_a_signal_leaves_only_answers(model, source, output, victim, number, status):
    with started(model, write(source, numbered(2000)), output, "--max-num-seqs", 4, **SLOWLY) as process:
        eventually(lambda: size_of(output))
        assert "Another run is writing" in run(model, source, output, "--resume", status=1)
        os.kill(process.pid if victim == "job" else children(process.pid)[0], number)
        assert "--resume" in ended(process, status).splitlines()[-1]
    assert 0 < len(bodies(output)) < 2000
    run(model, source, output, "--resume")
    assert_numbered(read(output), 2000)


def test_the_rows_of_a_lost_replica_go_to_the_other(model, source, output):
    with started(model, write(source, numbered(600)), output, "-dp", 2, "--max-num-seqs", 4, **SLOWLY) as process:
        eventually(lambda: size_of(output))
        os.kill(children(process.pid)[0], signal.SIGKILL)
        assert "which leaves 1 of 2" in ended(process)
    assert_numbered(read(output), 600)


def test_a_hung_engine_ends_the_job(model, source, output):
    write(source, [row(0, prompt="a", **mishap("hang"))])
    environment = {"TOKENMILL_ENGINE_ITERATION_TIMEOUT_S": "1"}
    assert "no progress" in run(model, source, output, status=1, environment=environment)
    assert read(output) == []


def test_a_stalled_reader_is_waited_for_and_one_that_leaves_ends_the_job(model, source):
    environment = {"TOKENMILL_ENGINE_ITERATION_TIMEOUT_S": "3"}
    with started(model, write(source, numbered(5000)), "/dev/stdout", environment=environment) as process:
        first = process.stdout.readline()
        time.sleep(4)
        assert_numbered([json.loads(first), *(json.loads(process.stdout.readline()) for _ in range(2999))], 3000)
        process.stdout.close()
        assert process.wait() == 141 and b"error" not in process.stderr.read()
    with started(model, source, "-") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130


def test_a_full_device_and_a_deleted_output_are_errors(model, source, output):
    assert "(No space left on device)" in run(model, write(source, numbered(400)), "/dev/full", status=1)
    with started(model, source, output, "--max-num-seqs", 4, **SLOWLY) as process:
        eventually(lambda: size_of(output))
        output.unlink()
        assert "was deleted" in ended(process, 1)


def test_a_small_queue_turns_no_row_away_and_overwrite_replaces(model, source, output):
    output.write_text("old\n" * 100_000)
    flags = ("--max-num-queued-reqs", 3, "--max-num-queued-tokens", 3, "--overwrite")
    run(model, write(source, numbered(100, n=3)), output, *flags)
    assert_numbered(read(output), 100)


def test_memory_does_not_grow_with_the_file(model, source, output):
    def peak_bytes(count):
        with source.open("w") as file:
            note = {"user": "x" * 4000}
            file.writelines(f"{each}\n" for each in numbered(count, max_tokens=1, **note))
        with started(model, source, output, "--overwrite", stderr=subprocess.DEVNULL) as process:
            peak = 0
            while process.poll() is None:
                _, found, rest = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")
                peak = int(rest.split()[0]) * 1024 if found else peak
                time.sleep(0.05)
        assert process.returncode == 0 and len(read(output)) == count
        return peak

    assert peak_bytes(25_000) - peak_bytes(5_000) < 8e6  # the input is 80 MB longer, and the output 10 MB


def test_images(vision_model, source, output):
    part = pictures.image_part(pictures.encoded(pictures.picture()))
    write(source, [row(0, CHAT, messages=[{"role": "user", "content": [part]}], max_tokens=30, ignore_eos=True)])
    run(vision_model, source, output, environment={"STAND_IN_SEES": "1"})
    assert "[3x2 ff0000]" in bodies(output)[0]["choices"][0]["message"]["content"]


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_match_peft(folders, oracles, source, output, device):
    names = ["base", "a", "b"]
    fields = {"prompt": PROMPT, "max_tokens": 6, "logprobs": 0, "return_token_ids": True}
    write(source, [row(name, model=name, **fields) for name in names])
    flags = ("--served-model-name", "base", "--enable-lora", "--lora-modules", *(f"{n}={folders / n}" for n in "ab"))
    run(folders / "base", source, output, *flags, "--device", device, "--dtype", "float32", launcher=REAL)
    for name, body in zip(names, bodies(output), strict=True):
        (choice,) = body["choices"]
        assert_match(oracles[name], choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.mark.parametrize("device", DEVICES)
def test_embeddings_scores_and_ranks_match_transformers(embedder, cross_encoder, source, output, device):
    texts, flags = ["Hello World", "no no"], ("--device", device, "--dtype", "float32", "--overwrite")
    tokenizer = transformers.AutoTokenizer.from_pretrained(embedder[0])
    run(embedder[0], write(source, [row(0, "/v1/embeddings", input=texts)]), output, *flags, launcher=REAL)
    for text, each in zip(texts, bodies(output)[0]["data"], strict=True):
        expected = unit(states(embedder[1], tokenizer.encode(text)).mean(0))
        assert each["embedding"] == pytest.approx(expected.tolist(), abs=1e-3)

    rows = [row(0, "/v1/score", text_1="yes", text_2=texts), row(1, "/v1/rerank", query="yes", documents=texts)]
    run(cross_encoder[0], write(source, rows), output, *flags, launcher=REAL)
    with torch.no_grad():
        logits = [cross_encoder[1](**tokenizer("yes", text, return_tensors="pt")).logits for text in texts]
    expected, (scores, ranking) = [each.sigmoid().item() for each in logits], bodies(output)
    assert [each["score"] for each in scores["data"]] == pytest.approx(expected, abs=1e-3)
    assert [each["relevance_score"] for each in ranking["results"]] == pytest.approx(sorted(expected)[::-1], abs=1e-3)


def test_beams_are_the_routes_too(folders, oracles, source, output):
    fields = {"prompt": PROMPT, "max_tokens": 4, "n": 2, "use_beam_search": True, "return_token_ids": True}
    write(source, [row(index, **fields) for index in range(40)])
    run(folders / "base", source, output, "--dtype", "float32", "--max-num-seqs", 4, launcher=REAL)
    best = oracles["base"].generate(torch.tensor([PROMPT]), max_new_tokens=4, num_beams=2, do_sample=False)
    assert [body["choices"][0]["token_ids"] for body in bodies(output)] == [best[0, len(PROMPT) :].tolist()] * 40
