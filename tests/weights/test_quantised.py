"""Each format's reader against its own library, and quantising on load."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.config.folders import refused, write_model
from tests.weights.quantised_checkpoints import FIXTURES, LAYER, NAMES, SHAPES, edited, matrices_of, opened
from tokenmill.config.quantisation_scheme import on_load_scheme
from tokenmill.kernels.quantised import Quantised
from tokenmill.weights.quantised import on_load, stacking
from tokenmill.weights.quantised.stacking import dense

CPU = torch.device("cpu")
QUERY, DOWN = f"{LAYER}self_attn.q_proj", f"{LAYER}mlp.down_proj"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_matrices_are_what_their_library_makes_of_them(name, device):
    products = torch.load(FIXTURES / name / "products.pt", weights_only=True)
    tolerance = 1e-2 if name in ("nf4", "nf4-nested", "ct-nvfp4") else 1e-5  # those libraries dequantise to bfloat16
    for module, matrix in matrices_of(FIXTURES / name, device).items():
        assert isinstance(matrix, Quantised) == (module in products and not name.startswith("nf4"))
        if module in products:
            assert dense(matrix).device.type == device
            product = dense(matrix).cpu() @ torch.arange(matrix.shape[1]).cos()
            assert (product - products[module]).abs().max() < tolerance * (1 + products[module].abs().max())


@pytest.mark.parametrize("name", NAMES)
def test_dummy_weights_are_encoded_as_the_stored_ones(name):
    def encoding(matrix):
        if isinstance(matrix, Quantised):
            return matrix.code, matrix.group_size, matrix.zeros is None, matrix.order is None, matrix.fp8_inputs

    stored = matrices_of(FIXTURES / name)
    for module, matrix in matrices_of(FIXTURES / name, load_format="dummy").items():
        assert encoding(matrix) == encoding(stored[module])
        assert 0.015 < dense(matrix).float().std() < 0.025


def test_only_formats_with_fp8_activations_allow_them():
    allowed = {module for module, each in matrices_of(FIXTURES / "ct-bytes").items() if getattr(each, "fp8_inputs", 0)}
    assert {module.rpartition(".")[2] for module in allowed} == {"q_proj", "k_proj", "v_proj", "gate_proj"}


@pytest.mark.parametrize(
    ("settings", "part", "shape"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", ()),
        ({"quant_method": "fp8"}, "weight_scale", (200,)),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", (200, 1)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", (2, 3)),
    ],
)
def test_fp8_scales_of_every_extent(tmp_path, settings, part, shape):
    weight, scales = torch.randn(200, 272).to(torch.float8_e4m3fn), torch.rand(shape)
    tensors = {"x.weight": weight, f"x.{part}": scales, "x.input_scale": torch.ones(()), "a.k_scale": torch.ones(())}
    tensors["x.act_scale"] = torch.ones(())  # early AutoFP8's name for input_scale
    save_file(tensors, write_model(tmp_path, quantization_config=settings) / "model.safetensors")
    spread = scales.kron(torch.ones(128, 128))[:200, :272] if shape == (2, 3) else scales.view(-1, 1)
    with opened(tmp_path) as checkpoint:
        assert torch.equal(checkpoint.read_matrix("x", 200, 272).dequantised(), weight.float() * spread)
        assert checkpoint.unread() == []


def test_vllms_two_arguments_for_bitsandbytes_check_the_format():
    named = matrices_of(FIXTURES / "nf4", quantization="bitsandbytes", load_format="bitsandbytes")
    assert torch.equal(named[QUERY], matrices_of(FIXTURES / "nf4")[QUERY])
    with refused("load_format='bitsandbytes' does not match"):
        opened(FIXTURES / "awq", load_format="bitsandbytes")


def test_only_a_bias_of_zeros_may_be_left_over(tmp_path):
    with opened(edited("autogptq-8-rows", tmp_path, tensors={f"{DOWN}.bias": torch.ones(64)})) as checkpoint:
        for module, shape in SHAPES.items():
            checkpoint.read_matrix(module, *shape)
        assert [name for name in checkpoint.unread() if name.endswith("bias")] == [f"{DOWN}.bias"]


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("awq", {"group_size": 64}, {}, "qzeros.*shape"),
        ("awq", {"quant_method": "gptq"}, {}, "qweight.*shape"),
        ("awq", {}, {f"{QUERY}.scales": None}, "lack.*scales"),
        ("gptqmodel-v2-ordered", {"bits": 8}, {}, "qweight.*shape"),
        ("gptqmodel-v2-ordered", {}, {f"{QUERY}.g_idx": None}, "lack.*g_idx"),
        ("gptqmodel-v2-ordered", {}, {f"{QUERY}.g_idx": torch.zeros(64, dtype=torch.int32)}, "g_idx whose groups"),
        ("ct-packed", {}, {f"{QUERY}.weight_zero_point": None}, "lack.*weight_zero_point"),
        ("ct-packed", {}, {f"{QUERY}.weight_shape": torch.tensor([64, 60])}, "weight_shape"),
        ("fp8-blocks", {}, {f"{QUERY}.weight": torch.zeros(64, 64).to(torch.float8_e5m2)}, "e5m2"),
        ("fp8-blocks", {}, {f"{QUERY}.weight_scale_inv": None}, "float8_e4m3fn"),
        ("modelopt-nvfp4", {}, {f"{QUERY}.pre_quant_scale": torch.ones(64)}, "pre_quant_scale"),
        ("nf4", {}, {f"{QUERY}.weight.quant_state.bitsandbytes__nf4": torch.ones(3, dtype=torch.uint8)}, "quant_state"),
    ],
)
def test_tensors_that_do_not_fit_their_settings_are_refused(tmp_path, name, settings, tensors, message):
    with refused(message):
        matrices_of(edited(name, tmp_path, settings, tensors))


def test_quantised_tensors_need_their_settings_and_a_linear_layer(tmp_path):
    (edited("autogptq-8-rows", tmp_path) / "quantize_config.json").unlink()
    with refused("no quantization_config says how"):
        matrices_of(tmp_path)
    with opened(FIXTURES / "ct-packed") as checkpoint, refused("only a linear layer"):
        checkpoint.read(f"{QUERY}.weight", (64, 64))


def test_parts_that_cannot_stay_packed_are_reported_once(log_lines):
    stacking.warn_of_dequantising.cache_clear()
    matrices = matrices_of(FIXTURES / "ct-packed")
    assert isinstance(stacking.stack([matrices[QUERY], matrices[f"{LAYER}mlp.up_proj"]], CPU), Quantised)
    assert log_lines == []
    for _ in range(2):
        assert stacking.stack([matrices[QUERY], matrices[f"{LAYER}self_attn.o_proj"]], CPU).shape == (128, 64)
    assert len(log_lines) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("target", "relative_error"), [("int4", 0.083), ("int8", 0.006), ("fp8", 0.028)])
def test_quantising_on_load(device, target, relative_error):
    """Plain rounding to int4 errs by 0.086."""
    weight = (torch.randn(1000, 300, generator=torch.Generator().manual_seed(0)) / 30).bfloat16().T
    weight[5], weight[6] = 0, weight[6] * 1e-30
    matrix = on_load.quantise(weight, on_load_scheme(target, is_head=False), torch.device(device))
    assert (matrix.dequantised().cpu() - weight).norm() < relative_error * weight.float().norm()
    assert not matrix.dequantised()[5].any()
    if target != "fp8":
        assert torch.equal(matrix.scales, matrix.scales.half().bfloat16().float())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pages_that_were_read_do_not_stay_resident(tmp_path):
    def resident_bytes():
        mappings = Path("/proc/self/smaps").read_text().split(str(tmp_path.resolve()))[1:]
        return sum(int(each.split("Rss:")[1].split()[0]) for each in mappings) * 1024

    path = write_model(tmp_path) / "model.safetensors"
    save_file({f"{index}.weight": torch.full((1024, 1024), 1.0 + index) for index in range(8)}, path)
    with opened(tmp_path) as checkpoint:
        matrices = []
        for index in range(8):
            matrices.append(checkpoint.read_matrix(str(index), 1024, 1024))
            matrices[-1].sum()
        assert resident_bytes() < path.stat().st_size / 3
    assert torch.equal(matrices[0], load_file(path)["0.weight"])
