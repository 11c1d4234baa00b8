"""The settings of AutoAWQ."""

from tokenmill.config.entries import Entries
from tokenmill.config.quantisation.settings import PLAIN_HEAD, exclusions, group_size, one_of, respelt
from tokenmill.config.quantisation_scheme import Rule, Scheme


def rules(settings: Entries) -> list[Rule]:
    settings = respelt(settings, {"w_bit": "bits", "q_group_size": "group_size"})
    one_of(settings, "bits", "4", "4")
    for key in ("version", "format", "checkpoint_format"):  # transformers and GPTQModel have renamed it
        one_of(settings, key, "gemm", "gemm")
    settings.require_neutral("rotation")
    if settings.get("backend") == "llm-awq":
        raise settings.error("backend='llm-awq' is not supported, as it has a layout of its own")
    scheme = Scheme("awq", "int4", group_size(settings, 128), symmetric=not settings.switch("zero_point", True))
    return [PLAIN_HEAD, *exclusions(settings, "modules_to_not_convert"), Rule("", scheme)]
