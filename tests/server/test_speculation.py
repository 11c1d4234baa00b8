"""A server with a draft model, on the real engine: its streams, metrics and log."""

import re

import pytest

from tests.server.running import Server, eventually

LINE = (
    r"SpecDecoding metrics: Mean acceptance length: \d\.\d\d, Accepted throughput: \d+\.\d\d tokens/s, "
    r"Drafted throughput: \d+\.\d\d tokens/s, Accepted: (\d+) tokens, Drafted: \d+ tokens, "
    r"Per-position acceptance rate: \d\.\d{3}, \d\.\d{3}, \d\.\d{3}, Avg Draft acceptance rate: \d+\.\d%\n"
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_stream_with_drafts_is_counted_token_by_token(device, tmp_path):
    from tests.checkpoints import tiny_checkpoint
    from tests.text import vocabularies

    vocabularies.llama3(tmp_path)
    tiny_checkpoint("llama", tmp_path)
    flags = ("--device", device, "--dtype", "float32", "-sc.model", tmp_path, "-sc.num_speculative_tokens", 3)
    often = {"TOKENMILL_LOG_STATS_INTERVAL": "0.05", "TOKENMILL_NUM_THREADS": "1"}
    with Server(tmp_path, *flags, launcher=("-m", "tokenmill", "serve"), environment=often) as server:
        assert server.metric("vllm:spec_decode_num_drafts_total") == 0
        body = {"prompt": [5, 6, 7], "max_tokens": 61, "ignore_eos": True, "seed": 1, "logprobs": 0, "stream": True}
        *events, last = server.ask("/v1/completions", body | {"stream_options": {"include_usage": True}}).events()
        assert sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in events) == 61
        assert last["usage"]["completion_tokens"] == server.metric("vllm:generation_tokens_total") == 61

        runs, drafted, accepted = (
            server.metric(f"vllm:spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
        assert 30 < accepted <= drafted <= 3 * runs
        by_place = [server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position=at) for at in "012"]
        assert sum(by_place) == accepted and by_place == sorted(by_place, reverse=True)
        assert server.metric("vllm:inter_token_latency_seconds_count") == 60 - accepted
        eventually(lambda: sum(map(int, re.findall(LINE, server.log))) == accepted)
