"""The routes that do not generate."""

import tokenmill


def test_models_lists_every_served_name(client, model):
    cards = client.models.list().data
    assert [(card.id, card.root, card.max_model_len) for card in cards] == [
        ("parrot", model, 256),
        ("polly", model, 256),
    ]
    assert client.models.retrieve("polly") == cards[1]


def test_a_models_name_may_hold_slashes(start_server, model):
    server = start_server()
    assert server.ask(f"/v1/models/{model}").json()["id"] == model
    assert server.ask("/v1/models/another/model").status == 404


def test_tokenize_and_detokenize_are_inverse(server):
    tokens = server.ask("/tokenize", {"prompt": "a b", "return_token_strs": True}).json()
    assert tokens["count"] == len(tokens["tokens"]) and tokens["max_model_len"] == 256
    assert "".join(tokens["token_strs"]) == "<s>aĠb"
    assert server.ask("/detokenize", {"tokens": tokens["tokens"]}).json() == {"prompt": "<s>a b"}
    assert server.ask("/tokenize", {"prompt": "a", "add_special_tokens": False}).json()["tokens"] == [69]


def test_probes(server):
    for path, method in [("/health", "GET"), ("/health", "HEAD"), ("/ping", "GET"), ("/ping", "POST")]:
        answer = server.ask(path, method=method)
        assert (answer.status, answer.body) == (200, b"")
    assert server.ask("/version").json() == {"version": tokenmill.__version__}
    assert server.ask("/load").json() == {"server_load": 0}


def test_a_trailing_slash_changes_nothing(server):
    assert server.ask("/v1/models/").json() == server.ask("/v1/models").json()
    assert (server.ask("/health/").status, server.ask("/v1/completions/", {"prompt": "a"}).status) == (200, 200)


def test_other_paths_and_methods_get_the_error_shape(server):
    assert server.ask("/v1/nothing").json()["error"]["code"] == 404
    assert server.ask("/v1/completions").json()["error"]["code"] == 405
    assert server.ask("/reset_prefix_cache", method="POST").status == 404


def test_developer_mode_empties_the_prefix_cache_and_refuses_stray_settings(start_server):
    server = start_server("--enable-prompt-tokens-details", environment={"VLLM_SERVER_DEV_MODE": "1"})

    def cached():
        return server.ask("/v1/completions", {"prompt": [69] * 20}).json()["usage"]["prompt_tokens_details"]

    assert (cached(), cached()) == ({"cached_tokens": 0}, {"cached_tokens": 16})
    assert server.ask("/reset_prefix_cache", method="POST").json() == {"success": True}
    assert cached() == {"cached_tokens": 0}

    assert "as in ?level=2" in server.ask("/sleep", {"level": 2}).json()["error"]["message"]
    assert "Did you mean 'tags'?" in server.ask("/wake_up?tag=weights", method="POST").json()["error"]["message"]
    assert server.ask("/is_sleeping").json() == {"is_sleeping": False}
    assert server.ask("/wake_up?tags=weights", {}).status == 200
