"""The least time that a card could take for a workload, from the model's shapes.

It is all the bytes at the card's bandwidth, or all the operations at its peak, whichever takes longer. So prefill's
arithmetic may hide behind decode's reading, as it can when they share steps.
"""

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


class Roofline:
    """The head, the activations and the arithmetic have 16 bits. Tokens choose their experts evenly; an MLP is one."""

    def __init__(self, config, bytes_a_second, flops, *, weight_bytes=2, cache_bytes=2):
        """`weight_bytes` and `cache_bytes` are the sizes of one number in the layers' matrices and in the KV cache."""
        layers, shapes = config["num_hidden_layers"], matrix_shapes(config)
        body = layers * sum(outputs * inputs for name, (outputs, inputs) in shapes.items() if "attn" in name)
        head = config["hidden_size"] * config["vocab_size"]
        self._num_experts, self._num_chosen = config.get("num_experts", 1), config.get("num_experts_per_tok", 1)
        expert = layers * 3 * config["hidden_size"] * config.get("moe_intermediate_size", config["intermediate_size"])
        self._expert_bytes = weight_bytes * expert
        self._bytes_a_second, self._flops = bytes_a_second, flops
        self._model_bytes = weight_bytes * body + 2 * head
        self._token_bytes = cache_bytes * layers * 2 * shapes["self_attn.k_proj"][0]
        self._token_operations, self._draw_operations = 2 * (body + self._num_chosen * expert), 2 * head
        self._pair_operations = 4 * layers * shapes["self_attn.q_proj"][0]  # for one query and one key

    def seconds(self, requests, shared=0, *, prefill=True, decode=True):
        """All the requests start with the same `shared` tokens, which are computed once, and read once in a step."""
        steps = [self._prefill(requests, shared)] if prefill else []
        if decode:
            steps += [self._decode(requests, shared, step) for step in range(1, max(each.new for each in requests))]
        operations, moved = map(sum, zip(*steps, strict=True))
        return max(operations / self._flops, moved / self._bytes_a_second)

    def _prefill(self, requests, shared):
        spans = [(0, shared)] + [(max(each.cached, shared), each.prompt) for each in requests]
        return self._step(
            tokens=sum(end - start for start, end in spans),
            draws=len(requests),
            pairs=sum(end * end - start * start for start, end in spans) / 2,
            tokens_read=sum(each.cached for each in requests),
        )

    def _decode(self, requests, shared, step):
        contexts = [each.prompt + step for each in requests if each.new > step]
        count, pairs = len(contexts), sum(contexts)
        return self._step(tokens=count, draws=count, pairs=pairs, tokens_read=pairs - shared * (count - 1))

    def _step(self, tokens, draws, pairs, tokens_read):
        """Its operations and its bytes."""
        operations = tokens * self._token_operations + draws * self._draw_operations + pairs * self._pair_operations
        experts = self._num_experts * (1 - (1 - self._num_chosen / self._num_experts) ** tokens)
        return operations, self._model_bytes + experts * self._expert_bytes + tokens_read * self._token_bytes
