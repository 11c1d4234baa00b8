"""A worker extension for vLLM, to compare models with experts on random weights.

A step's time depends on how many experts it reads, and so on the weights. vLLM's dummy ones are all within 0.001 of
zero, the norms' too, so they are drawn again from the distribution of Tokenmill's.
"""

EXTENSION = "vllm_experts.Extension"


def distinct_experts(choices):
    """From each layer's [tokens, experts] in turn: their numbers of tokens and of distinct experts."""
    return [(len(chosen), len(chosen.unique())) for chosen in choices]


class Extension:
    def redraw_weights(self):
        for parameter in self.model_runner.get_model().parameters():
            parameter.data.normal_(1.0 if parameter.ndim == 1 else 0.0, 0.02)

    def watch_experts(self):
        """Only with enforce_eager."""
        self.choices = []
        for module in self.model_runner.get_model().modules():
            if hasattr(router := getattr(module, "router", None), "set_capture_fn"):
                router.set_capture_fn(lambda chosen: self.choices.append(chosen.clone()))

    def count_experts(self):
        return distinct_experts(self.choices)
