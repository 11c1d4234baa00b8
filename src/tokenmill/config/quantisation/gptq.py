"""The settings of AutoGPTQ and GPTQModel."""

import re
from dataclasses import replace

from tokenmill.config.entries import Entries
from tokenmill.config.quantisation.settings import (
    PLAIN_HEAD,
    group_size,
    integer_code,
    one_of,
    pattern,
    respelt,
    sections,
)
from tokenmill.config.quantisation_scheme import HEAD, Rule, Scheme

_IN_A_LAYER = r".*\.\d+\."


def rules(settings: Entries) -> list[Rule]:
    settings = respelt(settings, {"wbits": "bits", "w_bit": "bits", "format": "checkpoint_format"})
    scheme = _scheme(settings)
    found = [] if settings.switch("lm_head", False) else [PLAIN_HEAD]
    for key, overrides in sections(settings, "dynamic").items():
        changed = Entries({**settings.values, **overrides.values}, settings.origin, settings.remedy)
        expression = pattern(settings, key[2:] if key.startswith(("+:", "-:")) else key)
        found.append(Rule(expression, None if key.startswith("-:") else _scheme(changed)))
    return [*found, Rule(f"{HEAD}$|{_IN_A_LAYER}{_chosen_modules(settings)}", scheme)]


def _scheme(settings: Entries) -> Scheme:
    version = one_of(settings, "checkpoint_format", "gptq", "gptq", "gptq_v2")
    one_of(settings, "pack_dtype", "int32", "int32")
    settings.require_neutral("is_marlin_format", False)
    settings.require_neutral("rotation")
    settings.require_neutral("adapter")  # EoRA's correction, in a file of its own
    scheme = Scheme(
        "gptq_v2" if version == "gptq_v2" else "gptq",
        integer_code(settings, "bits"),
        group_size(settings, -1),
        symmetric=settings.switch("sym", True),
    )
    reordered = settings.switch("desc_act", False) and not settings.switch("static_groups", False)
    return replace(scheme, reordered=reordered and scheme.group_size is not None)


def _chosen_modules(settings: Entries) -> str:
    stages = settings.get("modules_in_block_to_quantize", default=[])
    if not isinstance(stages, list) or not all(isinstance(stage, list) for stage in stages):
        raise settings.error("modules_in_block_to_quantize must be a list of lists of names")
    return "({})".format("|".join(re.escape(str(name)) for stage in stages for name in stage))
