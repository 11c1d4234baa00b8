"""The settings of NVIDIA's ModelOpt, from config.json or from hf_quant_config.json."""

from tokenmill.config.entries import Entries
from tokenmill.config.quantisation.settings import exclusions, group_size, one_of, section
from tokenmill.config.quantisation_scheme import Rule, Scheme


def rules(settings: Entries) -> list[Rule]:
    settings = section(settings, "quantization", settings.get("quantization", default=settings.values))
    if settings.get("quant_algo") is None and settings.get("kv_cache_quant_algo"):
        return []
    algorithm = one_of(settings, "quant_algo", None, "fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4")
    settings.require_neutral("pre_quant_scale", False)
    if algorithm.startswith("fp8"):
        scheme = Scheme("bytes", "fp8", fp8_inputs=True)
    else:
        scheme = Scheme("modelopt_fp4", "fp4", group_size(settings, 16))
    return [*exclusions(settings, "exclude_modules", "ignore"), Rule("", scheme)]
