"""Writes the tiny checkpoints in tests/weights/fixtures, each with the packing code of its format's own library.

Install the libraries apart from the project, so that they cannot replace its torch:

    pip install --no-deps --no-build-isolation --target DIR autoawq auto-gptq gptqmodel compressed-tensors \\
        bitsandbytes nvidia-modelopt loguru omegaconf antlr4-python3-runtime==4.9.3 'pulp<4' nvidia-ml-py pypcre \\
        logbar tokenicer device-smi threadpoolctl defuser pillow
    HF_HUB_OFFLINE=1 PYTHONPATH=DIR python tools/quantised_fixtures.py [NAME ...]

Write ct-ordered with compressed-tensors 0.17, as 0.21 no longer has activation order by group, and the rest with 0.21.

The weights are random and simply rounded: no calibration changes a format. Beside each checkpoint, products.pt holds
each matrix, as its library dequantises it, times cos(0, 1, 2, ...).
"""

import importlib.util
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file

FIXTURES = Path(__file__).parent.parent / "tests/weights/fixtures"
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


def tiny_llama(dtype):
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, max_position_embeddings=128, **SHAPE)
    config.architectures, config.dtype = ["LlamaForCausalLM"], dtype
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape)
        parameter.copy_(noise / 8 * (0.5 + torch.rand(len(noise), 1)) if noise.ndim == 2 else 1 + noise / 5)
    return model.to(dtype).eval()


def linears(model, *, head=False):
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, torch.nn.Linear) and (head or name != "lm_head")}


def skip_initialisers(*packages):
    """Of retired libraries, whose model classes no longer import with transformers."""
    for package in packages:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def ranges(weight, groups, bits, *, symmetric):
    """Scales and zero points [outputs, groups]. `groups` gives each input's."""
    parts = [weight[:, groups == group].float() for group in range(int(groups.max()) + 1)]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in parts], 1)
    if symmetric:
        scales = torch.maximum(-low, high) / (2 ** (bits - 1) - 1.5)
        return scales.half().float(), torch.full_like(scales, 2 ** (bits - 1))
    scales = ((high - low) / (2**bits - 3)).half().float()  # with room to spare, since packers do not clamp
    return scales, (-low / scales).ceil()


def input_groups(inputs, group_size, *, shuffled):
    groups = torch.arange(inputs, dtype=torch.int32) // (inputs if group_size == -1 else group_size)
    return groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))] if shuffled else groups


def autoawq():
    skip_initialisers("awq", "awq.modules.linear", "awq.models")
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model, weights = tiny_llama(torch.float16), {}
    for name, linear in linears(model).items():
        scales, zeros = ranges(linear.weight, input_groups(linear.in_features, 32, shuffled=False), 4, symmetric=False)
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
        model.set_submodule(name, packed)
        weights[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    model.config.quantization_config = AwqConfig(q_group_size=32).to_transformers_dict()
    return model.config, model.state_dict(), weights, {}


def autogptq(bits, group_size, *, sym, desc_act):
    """With the biases of zeros and the settings file that AutoGPTQ saves."""
    skip_initialisers("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    model, weights = tiny_llama(torch.float16), {}
    for name, linear in linears(model).items():
        groups = input_groups(linear.in_features, group_size, shuffled=desc_act)
        packed = QuantLinear(bits, group_size, linear.in_features, linear.out_features, bias=True)
        packed.pack(linear, *ranges(linear.weight, groups, bits, symmetric=sym), groups)
        model.set_submodule(name, packed)
        packed.float()
        weights[name] = packed(torch.eye(linear.in_features)).T
        packed.half()
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act, "damp_percent": 0.01}
    return model.config, model.state_dict(), weights, {"quantize_config.json": settings}


def gptqmodel(**options):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = QuantizeConfig(bits=4, group_size=32, sym=False, offload_to_disk=False, **options)
    model, weights = tiny_llama(torch.float16), {}
    for name, linear in linears(model, head=settings.lm_head).items():
        if settings.dynamic_get(name) is False:
            continue
        bits, size = (settings.dynamic_get(name, key, getattr(settings, key)) for key in ("bits", "group_size"))
        linear.weight[3].abs_()  # a zero point of 0, which the first version of the format cannot simply store
        groups = input_groups(linear.in_features, size, shuffled=settings.desc_act)
        packed = TorchLinear(bits, size, False, settings.desc_act, linear.in_features, linear.out_features)
        packed.pack_original(linear, *ranges(linear.weight, groups, bits, symmetric=False), groups)
        packed.post_init()
        packed.float()
        weights[name] = packed.dequantize_weight().T
        packed.half()
        if settings.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, settings)
        model.set_submodule(name, packed)
    model.config.quantization_config = {key: value for key, value in settings.to_dict().items() if key != "meta"}
    return model.config, model.state_dict(), weights, {}


def compressed_tensors(*groups):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny_llama(torch.float32)
    config_groups = {f"group_{index}": {"targets": ["Linear"]} | group for index, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=config_groups, ignore=["lm_head"]))
    for linear in linears(model).values():
        settings, weight = linear.quantization_scheme.weights, linear.weight.data
        rows, columns = linear.weight_scale.shape if linear.weight_scale.ndim == 2 else (1, 1)
        if hasattr(linear, "weight_g_idx"):
            linear.weight_g_idx.copy_(input_groups(weight.shape[1], settings.group_size, shuffled=True))
            weight = weight[:, linear.weight_g_idx.argsort()]
        blocks, whole = weight.reshape(rows, len(weight) // rows, columns, -1), None
        if hasattr(linear, "weight_global_scale"):
            whole = linear.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, whole)
        for name, parameter in linear.named_parameters():
            if name in ("weight_scale", "weight_zero_point"):
                parameter.copy_((scales if name == "weight_scale" else zeros).view(parameter.shape))
            elif name.startswith("input"):
                parameter.copy_(torch.tensor(float(name.endswith("scale"))))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        compressor.update_config(folder)
        model.config.quantization_config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    return model.config, tensors, {name: linear.weight for name, linear in linears(model).items()}, {}


def transformers_fp8():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model, weights = tiny_llama(torch.bfloat16), {}
    settings = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer, tensors = SimpleNamespace(quantization_config=settings), model.state_dict()
    for name, linear in linears(model).items():
        tensors |= Fp8Quantize(quantizer).convert({f"{name}.weight": [linear.weight]})
        stored = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"]
        weights[name] = Fp8Dequantize(quantizer)._dequantize_one(*stored, output_dtype=torch.float32)
    model.config.quantization_config = settings.to_dict()
    return model.config, tensors, weights, {}


def modelopt(recipe, *, in_config):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.export.unified_export_hf import _export_transformers_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model, weights = tiny_llama(torch.bfloat16), {}
    shapes = {name: linear.weight.shape for name, linear in linears(model).items()}
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(torch.arange(32)[None]))
    tensors, settings = _export_transformers_checkpoint(model)
    for name, shape in shapes.items():
        codes, scale = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        if codes.dtype == torch.uint8:
            scales = {"scale": scale, "double_scale": tensors[f"{name}.weight_scale_2"], "block_sizes": {-1: 16}}
            weights[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(**scales)
        else:
            weights[name] = from_quantized_weight(codes, scale, "fp8", torch.float32)
    if in_config:
        model.config.quantization_config = convert_hf_quant_config_format(settings)
    return model.config, tensors, weights, {"hf_quant_config.json": settings}


def bitsandbytes(*, nested):
    import bitsandbytes as library

    model, weights = tiny_llama(torch.bfloat16), {}
    for name, linear in linears(model).items():
        packed = library.nn.Linear4bit(*linear.weight.shape[::-1], False, compress_statistics=nested, quant_type="nf4")
        packed.load_state_dict(linear.state_dict())
        model.set_submodule(name, packed.to("cpu"))
        weights[name] = library.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": nested}
    model.config.quantization_config = transformers.BitsAndBytesConfig(**options).to_dict()
    return model.config, model.state_dict(), weights, {}


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8, INT8 = {"num_bits": 8, "type": "float"}, {"num_bits": 8}
BY_CHANNEL, BY_TOKEN = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}
OVERRIDES = {r"-:.*\.o_proj": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 16}, "lm_head": {"bits": 8}}
WRITERS = {
    "awq": autoawq,
    "autogptq-4-ordered": partial(autogptq, 4, 32, sym=True, desc_act=True),
    "autogptq-8-rows": partial(autogptq, 8, -1, sym=False, desc_act=False),
    "gptqmodel-v1-dynamic": partial(gptqmodel, format="gptq", lm_head=True, dynamic=OVERRIDES),
    "gptqmodel-v2-ordered": partial(gptqmodel, format="gptq_v2", desc_act=True),
    "ct-packed": partial(
        compressed_tensors,
        {"weights": INT4 | {"symmetric": False}},
        {"weights": INT4, "targets": ["re:.*(gate|up)_proj"]},
        {"weights": INT8 | BY_CHANNEL | {"symmetric": False}, "targets": ["re:.*down_proj"]},
        {"weights": INT4 | INT8, "targets": ["model.layers.0.self_attn.o_proj"]},
    ),
    "ct-ordered": partial(compressed_tensors, {"weights": INT4 | {"actorder": "group"}}),
    "ct-bytes": partial(
        compressed_tensors,
        {"weights": FP8, "input_activations": FP8},
        {"weights": FP8 | BY_CHANNEL, "input_activations": FP8 | BY_TOKEN, "targets": ["re:.*gate_proj"]},
        {"weights": FP8 | {"strategy": "block", "block_structure": [16, 32]}, "targets": ["re:.*up_proj"]},
        {"weights": INT8 | BY_CHANNEL, "input_activations": INT8 | BY_TOKEN, "targets": ["re:.*down_proj"]},
        {"weights": INT4, "input_activations": INT8 | BY_TOKEN, "targets": ["re:.*o_proj"]},
    ),
    "ct-nvfp4": partial(compressed_tensors, {"weights": NVFP4, "input_activations": NVFP4 | {"dynamic": "local"}}),
    "fp8-blocks": transformers_fp8,
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG", in_config=False),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG", in_config=True),
    "nf4": partial(bitsandbytes, nested=False),
    "nf4-nested": partial(bitsandbytes, nested=True),
}


@torch.no_grad()
def write(name):
    torch.manual_seed(0)
    config, tensors, weights, other_files = WRITERS[name]()
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file_name, content in ({"config.json": json.loads(config.to_json_string())} | other_files).items():
        (folder / file_name).write_text(json.dumps(content) + "\n")
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    products = {module: weight.float() @ torch.arange(weight.shape[1]).cos() for module, weight in weights.items()}
    torch.save(products, folder / "products.pt")


if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        write(name)
