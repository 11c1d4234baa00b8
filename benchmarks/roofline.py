"""The least time that a card could take for a workload, from the model's shapes.

It is all the bytes at the card's bandwidth, or all the operations at its peak, whichever takes longer. So prefill's
arithmetic may hide behind decode's reading, as it can when they share steps.
"""

import math
from typing import NamedTuple


class Lengths(NamedTuple):
    """Of one request, in tokens."""

    prompt: int
    new: int
    cached: int = 0  # the part of the prompt that need not be computed


def matrix_shapes(config):
    """[outputs, inputs] of each matrix in one layer of a Llama or a Qwen."""
    hidden, middle = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (middle, hidden),
        "mlp.up_proj": (middle, hidden),
        "mlp.down_proj": (hidden, middle),
    }


class Layer(NamedTuple):
    """All of it but the MLP, in numbers."""

    weights: int
    queries: int = 0  # for each token, as are the keys
    keys: int = 0
    window: float = math.inf
    state: int = 0  # for each request


def attention_layer(config, head_size, *, gated=False, window=math.inf):
    queries, keys = (config[heads] * head_size for heads in ("num_attention_heads", "num_key_value_heads"))
    inputs = 3 * config.get("hidden_size_per_layer_input", 0)  # Gemma 4's: projection, gate and way back
    return Layer(config["hidden_size"] * ((2 + gated) * queries + 2 * keys + inputs), queries, keys, window)


def recurrent_layer(config):
    keys, values = (config[f"linear_num_{of}_heads"] * config[f"linear_{of}_head_dim"] for of in ("key", "value"))
    return Layer(config["hidden_size"] * (2 * keys + 3 * values), state=values * config["linear_key_head_dim"])


def layers_of(config):
    """With their counts."""
    count, size = config["num_hidden_layers"], config["head_dim"]
    if interval := config.get("full_attention_interval"):
        full, other = attention_layer(config, size, gated=True), recurrent_layer(config)
    elif "global_head_dim" in config:
        interval, full = 6, attention_layer(config, config["global_head_dim"])
        other = attention_layer(config, size, window=config["sliding_window"])
    else:
        return [(attention_layer(config, size), count)]
    return [(full, count // interval), (other, count - count // interval)]


class Roofline:
    """The head, the activations and the arithmetic have 16 bits, and recurrent states 32.

    Tokens choose their experts evenly. An MLP counts as one expert, which all choose.
    """

    def __init__(self, config, bytes_a_second, flops, *, weight_bytes=2, cache_bytes=2):
        """`weight_bytes` and `cache_bytes` are the sizes of one number in the layers' matrices and in the KV cache."""
        config = config.get("text_config", config)
        self._layers, self._bytes_a_second, self._flops = layers_of(config), bytes_a_second, flops
        self._weight_bytes, self._cache_bytes = weight_bytes, cache_bytes
        self._num_experts, self._num_chosen = config.get("num_experts", 1), config.get("num_experts_per_tok", 1)
        inner = config.get("moe_intermediate_size", config["intermediate_size"])
        self._expert = config["num_hidden_layers"] * 3 * config["hidden_size"] * inner
        self._body = sum(count * layer.weights for layer, count in self._layers)
        self._head = config["hidden_size"] * config["vocab_size"]

    def seconds(self, requests, shared=0, *, prefill=True, decode=True):
        """All the requests start with the same `shared` tokens, which are computed once, and read once in a step."""
        steps = []
        if prefill:
            spans = [(0, shared)] + [(max(each.cached, shared), each.prompt) for each in requests]
            steps.append(self._step(spans, [each.cached for each in requests], shared=0))
        for step in range(1, max(each.new for each in requests) if decode else 0):
            contexts = [each.prompt + step for each in requests if each.new > step]
            steps.append(self._step([(context - 1, context) for context in contexts], contexts, shared))
        operations, moved = map(sum, zip(*steps, strict=True))
        return max(operations / self._flops, moved / self._bytes_a_second)

    def _step(self, spans, contexts, shared):
        """Its operations and its bytes. It computes the spans of positions, and reads each request's context."""
        tokens, draws = sum(end - start for start, end in spans), len(contexts)
        experts = self._num_experts * (1 - (1 - self._num_chosen / self._num_experts) ** tokens)
        operations = 2 * tokens * (self._body + self._num_chosen * self._expert) + 2 * draws * self._head
        moved = self._weight_bytes * (self._body + experts * self._expert) + 2 * self._head
        for layer, count in self._layers:
            pairs = sum((end - start) * min((start + end) / 2, layer.window) for start, end in spans)
            tokens_read = sum(min(context, layer.window) for context in contexts) - shared * (draws - 1)
            operations += count * 4 * layer.queries * pairs
            moved += count * 2 * (self._cache_bytes * layer.keys * tokens_read + 4 * layer.state * draws)
        return operations, moved
