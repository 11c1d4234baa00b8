"""The settings of FP8 checkpoints: AutoFP8's, transformers' and DeepSeek's, and FBGEMM's."""

from tokenmill.config.entries import Entries
from tokenmill.config.quantisation.settings import PLAIN_HEAD, block_shape, exclusions, one_of
from tokenmill.config.quantisation_scheme import Rule, Scheme


def rules(settings: Entries) -> list[Rule]:
    activations = one_of(settings, "activation_scheme", "dynamic", "dynamic", "static", "none")
    one_of(settings, "fmt", "e4m3", "e4m3")
    settings.require_neutral("weight_scale_semantics")  # GPTQModel's, whose scales of the same name divide
    rows, columns = block_shape(settings, "weight_block_size") if settings.get("weight_block_size") else (1, None)
    scheme = Scheme("bytes", "fp8", columns, rows, fp8_inputs=activations != "none")
    return [PLAIN_HEAD, *exclusions(settings, "ignored_layers", "modules_to_not_convert"), Rule("", scheme)]
