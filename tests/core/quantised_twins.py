"""Quantised checkpoints of other families than the fixtures' Llama, each with a twin: the same weights, plain."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import tiny_model, write_checkpoint
from tests.weights.quantised_checkpoints import FIXTURES, LAYER, matrices_of
from tokenmill.weights.quantised.stacking import dense

EXPERTS = [("gate_proj", "up_proj"), ("up_proj", "gate_proj"), ("up_proj", "up_proj")]  # where w1 and w3 come from


def _pair(folder, config, quantised, plain, settings):
    folder.mkdir(exist_ok=True)
    return (
        write_checkpoint(folder / "quantised", config, quantised, quantization_config=settings),
        write_checkpoint(folder / "twin", config, plain),
    )


def mixture_from_fixture(name, folder):
    """A Mixtral whose experts are the fixture's MLP, as its library packed it, with the halves changed about."""
    values = json.loads((FIXTURES / name / "config.json").read_text())
    sizes = {key: value for key, value in values.items() if key.startswith(("num_", "rms_")) or key.endswith("_size")}
    config = transformers.MixtralConfig(**sizes, num_local_experts=len(EXPERTS), max_position_embeddings=256)
    router = torch.randn(len(EXPERTS), config.hidden_size, generator=torch.Generator().manual_seed(0)) / 4

    sources = {
        f"{LAYER}block_sparse_moe.experts.{expert}.{new}": f"{LAYER}mlp.{old}"
        for expert, (gate, up) in enumerate(EXPERTS)
        for new, old in (("w1", gate), ("w3", up), ("w2", "down_proj"))
    }

    def as_mixture(tensors):
        mixture = {key: tensor for key, tensor in tensors.items() if ".mlp." not in key}
        for new, old in sources.items():
            mixture |= {key.replace(old, new): tensor for key, tensor in tensors.items() if key.startswith(old)}
        return mixture | {f"{LAYER}block_sparse_moe.gate.weight": router.bfloat16().float()}

    stored = load_file(FIXTURES / name / "model.safetensors")
    plain = {key: tensor.float() for key, tensor in stored.items() if "norm" in key or "embed" in key}
    plain |= {f"{module}.weight": dense(matrix).float() for module, matrix in matrices_of(FIXTURES / name).items()}
    settings = values.get("quantization_config") or json.loads((FIXTURES / name / "quantize_config.json").read_text())
    for group in settings.get("config_groups", {}).values():
        patterns = [target.removeprefix("re:") for target in group["targets"]]
        group["targets"] += [new for new, old in sources.items() if any(re.match(each, old) for each in patterns)]
    return _pair(folder, config, as_mixture(stored), as_mixture(plain), {"quant_method": "gptq"} | settings)


def fp8_in_blocks(base, tensors, folder, endings=("proj.weight",)):
    """Of the model in `base`, with these tensors."""
    quantised, plain, generator = dict(tensors), dict(tensors), torch.Generator().manual_seed(0)
    for name in (name for name in tensors if name.endswith(endings) and "vision" not in name):
        *experts, outputs, inputs = tensors[name].shape
        scales = (0.5 + torch.rand(*experts, -(-outputs // 128), -(-inputs // 128), generator=generator)) / 400
        quantised |= {name: (tensors[name] * 400).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :outputs, :inputs]
        plain[name] = quantised[name].float() * spread
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return _pair(folder, transformers.AutoConfig.from_pretrained(base), quantised, plain, settings)


def mxfp4(folder, **overrides):
    """A gpt-oss of random codes, which transformers dequantises."""
    convert_moe_packed_tensors = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    model, generator = tiny_model("gpt_oss", **overrides), torch.Generator().manual_seed(0)
    quantised, plain = model.state_dict(), model.state_dict()
    for name in [name for name in plain if name.endswith("_proj")]:
        count, inputs, outputs = quantised.pop(name).shape
        shape, least = (count, outputs, inputs // 32), 121 if "gate_up" in name else 118
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(least, least + 3, shape, generator=generator, dtype=torch.uint8)
        quantised |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).float().cpu()
    return _pair(folder, model.config, quantised, plain, {"quant_method": "mxfp4"})


def _words(codes):
    """int32 [rows, columns / 8], from codes of 4 bits with the first in the lowest."""
    return (codes.long().unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()


def _rounded(weight, method):
    """A module's stored tensors, and the weight that they stand for. Scales are powers of two, so it is exact."""
    groups = weight.unflatten(1, (-1, 16))
    if method == "fp8":
        scale = (weight.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale}, codes.float() * scale
    scales = (groups.abs().amax(2) / 7).log2().ceil().exp2()
    steps = (groups / scales[..., None]).round()
    codes, plain = steps.flatten(1) + 8, (steps * scales[..., None]).flatten(1)
    if method == "compressed-tensors":
        return {"weight_packed": _words(codes), "weight_scale": scales}, plain
    interleaved = codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)
    return {"qweight": _words(interleaved), "qzeros": _words(torch.full_like(scales.T, 8)), "scales": scales.T}, plain


_IN_GROUPS = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 16}}
_SETTINGS = {
    "fp8": {"activation_scheme": "dynamic"},
    "awq": {"bits": 4, "group_size": 16},
    "compressed-tensors": {"format": "pack-quantized", "config_groups": {"group_0": _IN_GROUPS}},
}


def quantise_in_place(model, folder, method, is_wanted, kind=torch.nn.Linear):
    """Rewrites the model's checkpoint in `folder`, and makes the model its twin. Returns the modules' names."""
    tensors, chosen = model.state_dict(), []
    for name, module in model.named_modules():
        if isinstance(module, kind) and name != "lm_head" and is_wanted(name):
            outputs, inputs = module.weight.shape
            if outputs % 8 == inputs % 16 == 0:
                stored, module.weight.data = _rounded(tensors.pop(f"{name}.weight"), method)
                tensors |= {f"{name}.{part}": tensor for part, tensor in stored.items()}
                chosen.append(name)
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")
    settings = {"quantization_config": {"quant_method": method} | _SETTINGS[method]}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return chosen
