"""The settings of bitsandbytes. Each matrix carries its own block size and table of values."""

from tokenmill.config.entries import Entries
from tokenmill.config.quantisation.settings import PLAIN_HEAD, one_of, respelt
from tokenmill.config.quantisation_scheme import Rule, Scheme


def rules(settings: Entries) -> list[Rule]:
    settings = respelt(settings, {"_load_in_8bit": "load_in_8bit"})
    settings.require_neutral("load_in_8bit", False)
    one_of(settings, "bnb_4bit_quant_type", "fp4", "nf4")
    return [PLAIN_HEAD, Rule("", Scheme("bitsandbytes", "nf4"))]
