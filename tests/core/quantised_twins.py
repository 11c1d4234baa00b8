"""Quantised checkpoints of other families than the fixtures' Llama, each with a twin: the same weights, plain."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file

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
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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
