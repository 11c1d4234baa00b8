"""Both launch forms on the real engine, on a GPU where there is one, against transformers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.server.running import Server

COMMAND = ("-m", "tokenmill", "serve")
MODULE = ("-m", "tokenmill.entrypoints.openai.api_server")


def test_a_typical_deployment(smollm2):
    import openai

    flags = ("--model", smollm2, "--tensor-parallel-size", 1, "--max-model-len", 1024)
    with Server(*flags, launcher=MODULE) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        question = {"model": smollm2, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
        assert client.chat.completions.create(**question, max_tokens=1).usage.completion_tokens == 1
        (reply,) = client.chat.completions.create(**question, temperature=0).choices
        assert "Paris" in reply.message.content and reply.finish_reason == "stop"
        assert server.metric("vllm:request_success_total") == 2
        if (mapped := Path(f"/proc/{server.process.pid}/maps")).exists():
            assert "libtorch" not in mapped.read_text()
        server.process.terminate()
        assert server.wait() == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_concurrent_clients_get_the_logprobs_of_transformers(device, tmp_path):
    from tests.checkpoints import tiny_checkpoint
    from tests.core.oracle import load_oracle, oracle_logits, random_prompts
    from tests.text import vocabularies

    vocabularies.llama3(tmp_path)
    oracle = load_oracle(tiny_checkpoint("llama", tmp_path))
    pressure = ("--max-num-batched-tokens", 37, "--block-size", 16, "--num-gpu-blocks-override", 20)

    def scored(prompt):
        body = {"prompt": prompt["prompt_token_ids"], "max_tokens": 30, "echo": True, "logprobs": 0, "stream": True}
        events = server.ask("/v1/completions", body | {"ignore_eos": True, "return_tokens_as_token_ids": True}).events()
        pieces = [event["choices"][0]["logprobs"] for event in events]
        token_ids = [int(label.removeprefix("token_id:")) for piece in pieces for label in piece["tokens"]]
        return token_ids, [logprob for piece in pieces for logprob in piece["token_logprobs"]]

    lengths = [1, 90, 33, 120, 7, 64]
    flags = ("--device", device, "--dtype", "float32", *pressure)
    with Server(tmp_path, *flags, launcher=COMMAND) as server, ThreadPoolExecutor(len(lengths)) as pool:
        replies = list(pool.map(scored, random_prompts(lengths)))
    for length, (token_ids, logprobs) in zip(lengths, replies, strict=True):
        expected = oracle_logits(oracle, token_ids).log_softmax(-1)[range(length + 29), token_ids[1:]]
        assert logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)
