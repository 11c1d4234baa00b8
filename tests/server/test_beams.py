"""use_beam_search on the real engine, with two replicas."""

import pytest

from tests.beams import plain_search
from tests.server.running import Server, eventually
from tests.server.test_real_engine import COMMAND

SEARCH = {"use_beam_search": True, "n": 2, "best_of": 3, "max_tokens": 8}
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}


def test_both_routes_search_and_count_the_results(tmp_path):
    from tests.checkpoints import tiny_checkpoint
    from tests.core.oracle import load_oracle, oracle_logits
    from tests.text import vocabularies

    vocabularies.llama3(tmp_path)
    oracle = load_oracle(tiny_checkpoint("llama", tmp_path, vocab_size=400))
    vocabularies.write_json(tmp_path / "generation_config.json", temperature=0.6, top_p=0.9)  # which are for sampling

    def expected(prompt):
        def logprobs_after(sequences):
            return [oracle_logits(oracle, each)[-1].log_softmax(-1).tolist() for each in sequences]

        return [tokens for tokens, _ in plain_search(logprobs_after, prompt, 3, 8)[:2]]

    body = SEARCH | {"ignore_eos": True, "return_token_ids": True}
    with Server(tmp_path, "--device", "cpu", "--dtype", "float32", "-dp", 2, launcher=COMMAND) as server:
        whole = server.ask("/v1/completions", body | {"prompt": [[5, 6, 7], [8]]}).json()
        assert [choice["token_ids"] for choice in whole["choices"]] == expected([5, 6, 7]) + expected([8])
        assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (4, 32)
        assert server.metric("vllm:generation_tokens_total") == 32 and server.metric("vllm:request_params_n_count") == 2

        chat = server.ask("/v1/chat/completions", body | CHAT).json()
        assert [choice["token_ids"] for choice in chat["choices"]] == expected(chat["prompt_token_ids"])
        events = server.ask("/v1/chat/completions", body | CHAT | {"stream": True}).events()
        pieces = [choice for event in events for choice in event["choices"] if choice["index"] == 1]
        assert "".join(piece["delta"]["content"] for piece in pieces) == chat["choices"][1]["message"]["content"]

        with server.open("/v1/completions", body | {"prompt": [5], "best_of": 200, "max_tokens": 250, "stream": True}):
            eventually(lambda: server.metric("vllm:num_requests_running"))
        eventually(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == 2)
        eventually(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)


@pytest.mark.parametrize(
    "fields", [{"stop": ["a"]}, {"temperature": 0.5}, {"best_of": 257}, {"response_format": {"type": "json_object"}}]
)
def test_what_a_search_cannot_honour_is_refused_by_name(server, fields):
    answer = server.ask("/v1/chat/completions", SEARCH | CHAT | fields)
    assert (answer.status, [answer.json()["error"]["param"]]) == (400, list(fields))
