import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.config.folders import refused, write_model
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ModelError
from tokenmill.weights.checkpoint import open_checkpoint

TENSORS = {"a.weight": torch.arange(600.0).view(20, 30).bfloat16(), "b.bias": torch.arange(4.0).half()}
STALE = {"a.weight": torch.zeros(20, 30)}


def save(tensors, path):
    save_file(tensors, path) if path.suffix == ".safetensors" else torch.save(tensors, path)


def save_sharded(folder, whole, *, index=True):
    stem, suffix = whole.split(".")
    homes = {name: f"{stem}-0000{i}-of-00002.{suffix}" for i, name in enumerate(TENSORS, 1)}
    for name, shard in homes.items():
        save({name: TENSORS[name]}, folder / shard)
    if index:
        (folder / f"{whole}.index.json").write_text(json.dumps({"weight_map": homes}))


def opened(folder, **keywords):
    return open_checkpoint(resolve(EngineArgs(write_model(folder), **keywords)), torch.device("cpu"))


def assert_holds_the_tensors(folder, **keywords):
    with opened(folder, **keywords) as checkpoint:
        assert (checkpoint.names, checkpoint.num_parameters) == (set(TENSORS), 604)
        first = checkpoint.read("a.weight", (20, 30))
        assert checkpoint.unread() == ["b.bias"]
        torch.testing.assert_close(checkpoint.read("b.bias", [4]), TENSORS["b.bias"], rtol=0, atol=0)
        assert checkpoint.unread() == []
    torch.testing.assert_close(first, TENSORS["a.weight"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "weights.safetensors", "pytorch_model.bin", "gptq_model-4bit-128g.bin"]
)
def test_one_file(tmp_path, name):
    save(TENSORS, tmp_path / name)
    save(STALE, tmp_path / "consolidated.safetensors")
    save(STALE, tmp_path / "training_args.bin")
    assert_holds_the_tensors(tmp_path)


@pytest.mark.parametrize("whole", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("index", [True, False])
def test_shards(tmp_path, whole, index):
    save_sharded(tmp_path, whole, index=index)
    save(STALE, tmp_path / "consolidated.safetensors")
    assert_holds_the_tensors(tmp_path)


def test_a_pickle_from_before_zip_archives(tmp_path):
    torch.save(TENSORS, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_holds_the_tensors(tmp_path)


def test_load_format_picks_between_formats(tmp_path):
    with refused("no model.safetensors or pytorch_model.bin.*dummy", ModelError):
        opened(tmp_path)
    save(TENSORS, tmp_path / "pytorch_model.bin")
    with refused("no model.safetensors.*load_format='auto'", ModelError):
        opened(tmp_path, load_format="safetensors")
    save(STALE, tmp_path / "model.safetensors")
    assert_holds_the_tensors(tmp_path, load_format="pt")
    with opened(tmp_path) as checkpoint:
        assert checkpoint.names == set(STALE)


def test_what_an_earlier_save_left_behind(tmp_path, log_lines):
    save_sharded(tmp_path, "model.safetensors")
    save(STALE, tmp_path / "model.safetensors")
    save(STALE, tmp_path / "model-00001-of-00003.safetensors")
    assert_holds_the_tensors(tmp_path)
    assert "has both model.safetensors and" in log_lines[0]
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    save(TENSORS, tmp_path / "model.safetensors")
    assert_holds_the_tensors(tmp_path)


def test_a_tensor_in_two_files_is_refused_unless_the_index_decides(tmp_path):
    save_sharded(tmp_path, "model.safetensors")
    save(TENSORS | STALE, tmp_path / "model-00002-of-00002.safetensors")
    assert_holds_the_tensors(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with refused("'a.weight' is in both", ModelError):
        opened(tmp_path)


def test_a_missing_shard_or_a_bad_index_is_named(tmp_path):
    save_sharded(tmp_path, "model.safetensors")
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with refused("lacks 'model-00002-of-00002.safetensors'", ModelError):
        opened(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    with refused("index.json has no weight_map", ModelError):
        opened(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "is truncated or corrupt"),
        (lambda data: data[:20], "is truncated or corrupt"),
        (lambda data: b"", "is truncated or corrupt"),
        (lambda data: b"<html>Not Found</html>", "is truncated or corrupt"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "is a Git LFS.*git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, damage, message):
    save(TENSORS, tmp_path / name)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with refused(f"{name} {message}", ModelError):
        opened(tmp_path)


def test_a_pickle_with_code_is_refused_and_not_run(tmp_path):
    class TouchesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"a.weight": TouchesAFile()}, tmp_path / "pytorch_model.bin")
    with refused("pytorch_model.bin asks to run code", ModelError):
        opened(tmp_path)
    assert not (tmp_path / "ran").exists()
    torch.save({"model": TENSORS, "step": 3}, tmp_path / "pytorch_model.bin")
    with refused("other than named tensors", ModelError):
        opened(tmp_path)


def test_a_tensor_that_does_not_fit_is_named(tmp_path):
    packed = {"q": torch.zeros(2, dtype=torch.int32), "f8": torch.zeros(2).to(torch.float8_e4m3fn)}
    save(TENSORS | packed, tmp_path / "model.safetensors")
    with opened(tmp_path) as checkpoint:
        with refused("lack the tensor 'c.weight'", ModelError):
            checkpoint.read("c.weight", (2,))
        with refused(r"'a.weight'.*\[20, 30\].*\[30, 20\]", ModelError):
            checkpoint.read("a.weight", (30, 20))
        for name, tensor in packed.items():
            with refused(f"'{name}'.*{tensor.dtype}", ModelError):
                checkpoint.read(name, (2,))


def test_a_model_saved_in_a_wrapper_or_without_values_is_named(tmp_path):
    save({"_orig_mod.a": torch.zeros(2), "b": torch.zeros(2, device="meta")}, tmp_path / "pytorch_model.bin")
    with opened(tmp_path) as checkpoint:
        with refused("lack the tensor 'a', but have '_orig_mod.a'", ModelError):
            checkpoint.read("a", (2,))
        with refused("'b'.*meta device", ModelError):
            checkpoint.read("b", (2,))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_tensors_are_mapped_until_the_checkpoint_closes(tmp_path, name):
    def mapped_ranges():
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
        return [range(*(int(address, 16) for address in line.split()[0].split("-"))) for line in lines]

    save(TENSORS, tmp_path / name)
    with opened(tmp_path) as checkpoint:
        address = checkpoint.read("a.weight", (20, 30)).data_ptr()
        assert any(address in mapping for mapping in mapped_ranges())
    assert mapped_ranges() == []


def test_the_bar_ends_full_or_stays_away(tmp_path, capsys):
    save(TENSORS, tmp_path / "model.safetensors")
    with opened(tmp_path) as checkpoint:
        checkpoint.read("b.bias", (4,))
    assert "Loading weights: 100%" in capsys.readouterr().err
    assert_holds_the_tensors(tmp_path, use_tqdm_on_load=False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dummy_weights(tmp_path, device):
    config = resolve(EngineArgs(write_model(tmp_path), load_format="dummy"))
    global_state = torch.get_rng_state()
    with open_checkpoint(config, torch.device(device)) as checkpoint:
        matrix = checkpoint.read("up.weight", (2048, 1024))
        assert (matrix.dtype, matrix.device.type, matrix.shape) == (torch.bfloat16, device, (2048, 1024))
        assert matrix.float().std().item() == pytest.approx(0.02, rel=0.02)
        assert len(matrix[:, :8].float().unique(dim=0)) == 2048
        assert checkpoint.read("norm.weight", (256,)).float().mean().item() == pytest.approx(1, abs=0.01)
        assert checkpoint.read("up.bias", (256,)).float().mean().item() == pytest.approx(0, abs=0.01)
        assert torch.equal(checkpoint.read("up.weight", (2048, 1024)), matrix)
        assert not torch.equal(checkpoint.read("gate.weight", (2048, 1024)), matrix)
        assert (checkpoint.names, checkpoint.num_parameters, checkpoint.unread()) == (set(), None, [])
    assert torch.equal(torch.get_rng_state(), global_state)
