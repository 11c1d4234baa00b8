"""How a checkpoint is quantised, and how the user wants it to be. One file reads each format's settings."""

import reprlib
from dataclasses import replace
from typing import get_args

from tokenmill.config.entries import Entries
from tokenmill.config.files import ModelFiles
from tokenmill.config.json_file import read_json
from tokenmill.config.model import ModelConfig
from tokenmill.config.quantisation import awq, bitsandbytes, compressed_tensors, fp8, gptq, modelopt, mxfp4
from tokenmill.config.quantisation.settings import section
from tokenmill.config.quantisation_scheme import OnLoad, Quantisation
from tokenmill.errors import ValidationError

_READERS = {
    "awq": awq.rules,
    "gptq": gptq.rules,
    "compressed-tensors": compressed_tensors.rules,
    "fp8": fp8.rules,
    "fbgemm_fp8": fp8.rules,
    "modelopt": modelopt.rules,
    "mxfp4": mxfp4.rules,
    "bitsandbytes": bitsandbytes.rules,
}
# Older names, and vLLM's names for its kernels.
_SPELLINGS = {
    "awq_marlin": "awq",
    "auto_awq": "awq",
    "gptq_marlin": "gptq",
    "auto_gptq": "gptq",
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "gpt_oss_mxfp4": "mxfp4",
}
_GPTQ_FILE = "quantize_config.json"
_FILES = {_GPTQ_FILE: "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
# Other tools use those names too: transformers.js describes the ONNX copies of a 16-bit model in quantize_config.json.
_SIGNS_OF_SETTINGS = frozenset({"bits", "wbits", "w_bit", "quant_method", "quant_algo", "quantization"})
_TITLES = {"awq": "AWQ", "gptq": "GPTQ", "modelopt": "ModelOpt", "fbgemm_fp8": "FBGEMM", "fp8": ""}
_REMEDY = 'use another quantisation of the model, or its 16-bit checkpoint with quantization="int4", "int8" or "fp8"'


def with_quantisation(model: ModelConfig, config: Entries, files: ModelFiles, wanted: str | None) -> ModelConfig:
    """`wanted` is the engine's `quantization` argument."""
    stored = _detect(config, files)
    return replace(model, quantisation=stored, quantise_to=_on_load(wanted, stored, files.source))


def describe_quantisation(model: ModelConfig) -> str | None:
    """A few words, such as "AWQ int4 in groups of 128". None for an ordinary model."""
    if model.quantise_to:
        return f"quantised to {model.quantise_to} on load"
    if model.quantisation is None or not (schemes := model.quantisation.schemes):
        return None
    if schemes[0].code == "nf4":
        return "dequantised from bitsandbytes NF4"
    if schemes[0].layout == "mxfp4":
        return "MXFP4 experts"
    codes = " and ".join(sorted({"NVFP4" if scheme.code == "fp4" else scheme.code for scheme in schemes}))
    words = f"{_TITLES.get(model.quantisation.method, model.quantisation.method)} {codes}".strip()
    sizes = {scheme.group_size for scheme in schemes}
    if len(sizes) > 1 or None in sizes:
        return words
    return f"{words} in {'blocks' if schemes[0].block_rows > 1 else 'groups'} of {schemes[0].group_size}"


def _detect(config: Entries, files: ModelFiles) -> Quantisation | None:
    if config.get("quantization"):
        raise Entries({}, config.origin, _REMEDY).error(
            "the entry 'quantization' marks MLX's format, which is not read"
        )
    for key in ("quantization_config", "compression_config"):
        if values := config.get(key):
            settings = section(Entries({}, f"the {key} of {files.source!r}", _REMEDY), key, values)
            if settings.get("quant_method") == "gptq" and _GPTQ_FILE in files.names:
                # A copy in config.json may lack the format's version, which no tensor would give away.
                settings.values = _file_settings(files, _GPTQ_FILE).values | values
            return _read(settings, _implied_method(settings))
    for name, method in _FILES.items():
        if name in files.names and _SIGNS_OF_SETTINGS & (settings := _file_settings(files, name)).values.keys():
            return _read(settings, method)
    return None


def _file_settings(files: ModelFiles, name: str) -> Entries:
    (path,) = files.fetch([name])
    return Entries(read_json(path), f"the {name} of {files.source!r}", _REMEDY)


def _implied_method(settings: Entries) -> str | None:
    """For the writers that did not yet name themselves."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if settings.get("quant_algo") else None


def _read(settings: Entries, implied_method: str | None) -> Quantisation:
    named = settings.get("quant_method") or settings.get("method") or implied_method
    method = _one_spelling(str(named))
    if method not in _READERS:
        raise settings.error(f"quant_method={reprlib.repr(named)} is not supported (only {', '.join(_READERS)})")
    return Quantisation(method, tuple(_READERS[method](settings)))


def _one_spelling(method: str) -> str:
    return _SPELLINGS.get(method.lower(), method.lower())


def _on_load(wanted: str | None, stored: Quantisation | None, source: str) -> OnLoad | None:
    """Any other name that `wanted` holds must be the checkpoint's format."""
    if wanted is None:
        return None
    method = _one_spelling(wanted)
    target: OnLoad | None = next((each for each in get_args(OnLoad) if each == method), None)
    if target and (stored is None or all(scheme.code == "nf4" for scheme in stored.schemes)):
        return target
    if stored and stored.method == method:
        return None
    if not target and method not in _READERS:
        problem = f"is not supported; leave it out, or choose from int4, int8, {', '.join(_READERS)}"
    elif stored:
        problem = f"does not match {source!r}, which is quantised with {stored.method}; leave it out"
    else:
        problem = f"names a format, but {source!r} is not quantised; to quantise it on load pass int4, int8 or fp8"
    raise ValidationError(f"quantization={wanted!r} {problem}.", parameter="quantization")
