"""The settings of gpt-oss's MXFP4, which quantises only experts."""

from tokenmill.config.entries import Entries
from tokenmill.config.quantisation.settings import exclusions
from tokenmill.config.quantisation_scheme import MXFP4_GROUP, Rule, Scheme


def rules(settings: Entries) -> list[Rule]:
    return [
        *exclusions(settings, "modules_to_not_convert"),
        Rule(r".*\.experts\.", Scheme("mxfp4", "fp4", MXFP4_GROUP)),
    ]
