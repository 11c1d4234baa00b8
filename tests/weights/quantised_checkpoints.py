"""The checkpoints that tools/quantised_fixtures.py wrote, edited copies of them, and their matrices."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.weights.checkpoint import open_checkpoint

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
LAYER = "model.layers.0."
SHAPES = {
    f"{LAYER}self_attn.q_proj": (64, 64),
    f"{LAYER}self_attn.k_proj": (32, 64),
    f"{LAYER}self_attn.v_proj": (32, 64),
    f"{LAYER}self_attn.o_proj": (64, 64),
    f"{LAYER}mlp.gate_proj": (96, 64),
    f"{LAYER}mlp.up_proj": (96, 64),
    f"{LAYER}mlp.down_proj": (64, 96),
    "lm_head": (32, 64),
}


def opened(folder, device="cpu", **options):
    config = resolve(EngineArgs(str(folder), skip_tokenizer_init=True, use_tqdm_on_load=False, **options))
    return open_checkpoint(config, torch.device(device))


def matrices_of(folder, device="cpu", shapes=SHAPES, **options):
    with opened(folder, device, **options) as checkpoint:
        return {module: checkpoint.read_matrix(module, *shape) for module, shape in shapes.items()}


def edited(name, folder, settings=None, tensors=None):
    """`settings` joins the quantization_config. A tensor of None is removed."""
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    if settings:
        config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))
    merged = load_file(FIXTURES / name / "model.safetensors") | (tensors or {})
    save_file({key: tensor for key, tensor in merged.items() if tensor is not None}, folder / "model.safetensors")
    return folder
