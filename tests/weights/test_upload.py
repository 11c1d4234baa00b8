"""A GPU's way of loading. All but pinning and CUDA's events also runs with the CPU as the device."""

import errno
import os
import signal
import threading

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints import tiny_checkpoint
from tests.config.folders import refused, write_model
from tests.weights.quantised_checkpoints import FIXTURES, NAMES, matrices_of, opened
from tokenmill import LLM, SamplingParams
from tokenmill.errors import ModelError
from tokenmill.weights import checkpoint, upload
from tokenmill.weights.adapter import Adapter, Change
from tokenmill.weights.formats import map_tensors
from tokenmill.weights.merging import MergedCheckpoint
from tokenmill.weights.quantised.stacking import dense

PIECE_BYTES = 4096
LARGE = torch.arange(300_007.0)  # many more pieces than there are buffers
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(upload, "MIN_PIECE_BYTES", PIECE_BYTES)
    monkeypatch.setattr(upload, "MAX_PIECE_BYTES", PIECE_BYTES)


@pytest.fixture
def uploading(small_pieces, monkeypatch):
    monkeypatch.setattr(checkpoint, "_needs_upload", lambda device: True)


@pytest.fixture
def large_file(tmp_path):
    save_file({"large": LARGE, "small": torch.ones(3)}, write_model(tmp_path) / "model.safetensors")
    return tmp_path / "model.safetensors"


def octets(tensor):
    return tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_all_is_closed(path):
    assert not [thread for thread in threading.enumerate() if thread.name == "tokenmill-upload"]
    assert str(path) not in [os.path.realpath(entry.path) for entry in os.scandir("/dev/fd")]


@on_each_device
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_every_kind_of_tensor_arrives_bit_for_bit(tmp_path, small_pieces, name, device):
    sizes = {f"{size} bytes": torch.randint(256, (size,), dtype=torch.uint8) for size in (0, 1, 4095, 4096, 4097, 8192)}
    dtypes = (torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.float8_e4m3fn)
    tensors = sizes | {str(dtype): (torch.randn(77, 93) * 9).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(3.0), "large": LARGE}
    if name.endswith(".bin"):
        torch.save(
            tensors := tensors | {"strided": LARGE[:6000].view(60, 100).T, "part": LARGE[7:5000]}, tmp_path / name
        )
    else:
        save_file(tensors, tmp_path / name)
    uploader = upload.Uploader(dict.fromkeys(tensors, tmp_path / name), torch.device(device))
    copies = {key: uploader.upload(key, mapped) for key, mapped in map_tensors(tmp_path / name).items()}
    uploader.close()
    for key, tensor in tensors.items():
        assert (copies[key].device.type, copies[key].dtype, copies[key].shape) == (device, tensor.dtype, tensor.shape)
        assert torch.equal(octets(copies[key]), octets(tensor)), key


def test_a_few_buffers_serve_and_none_is_filled_before_its_copy_is_done(large_file, uploading, monkeypatch):
    buffers = set()

    class Late(upload._Buffer):
        """As on a busy card, the copy is made only when somebody waits for it."""

        def send(self, destination):
            buffers.add(self)
            self.destination = destination

        def wait_until_sent(self):
            super().send(self.destination)

    monkeypatch.setattr(upload, "_Buffer", Late)
    with opened(large_file.parent) as stored:
        copy = stored.read("large", LARGE.shape)
    for buffer in buffers:
        buffer.wait_until_sent()
    assert torch.equal(copy, LARGE)
    assert len(buffers) <= upload.MAX_THREADS + 2 * upload.SPARE_BUFFERS


@pytest.mark.gpu
def test_copies_keep_their_order_on_a_busy_stream(tmp_path):
    weight = torch.arange(40 << 20, dtype=torch.int32).view(torch.float32)
    save_file({"weight": weight}, write_model(tmp_path) / "model.safetensors")
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        with opened(tmp_path, "cuda") as stored:
            torch.cuda._sleep(500_000_000)
            copy = stored.read("weight", weight.shape).clone()
        assert torch.equal(octets(copy), octets(weight))


def test_reads_may_come_short(large_file, uploading, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:1001]], offset))
    with opened(large_file.parent) as stored:
        assert torch.equal(stored.read("large", LARGE.shape), LARGE)


def test_a_file_that_is_cut_off_while_it_loads_is_named(large_file, uploading):
    with opened(large_file.parent) as stored:
        os.truncate(large_file, large_file.stat().st_size - 5000)
        with refused("model.safetensors is truncated or corrupt", ModelError):
            stored.read("large", LARGE.shape)
    assert_all_is_closed(large_file)


def test_a_file_that_is_replaced_while_it_loads_is_read_as_it_was(large_file, uploading):
    with opened(large_file.parent) as stored:
        save_file({"large": -LARGE}, large_file.with_name("new"))
        large_file.with_name("new").replace(large_file)
        assert torch.equal(stored.read("large", LARGE.shape), LARGE)


def test_a_failing_disk_is_named_and_spoils_no_later_read(large_file, uploading, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with opened(large_file.parent) as stored:
        with monkeypatch.context() as patch, refused(r"Cannot read .*safetensors \(Input/output error\)", ModelError):
            patch.setattr(os, "preadv", fail)
            stored.read("large", LARGE.shape)
        assert torch.equal(stored.read("large", LARGE.shape), LARGE)


def test_ctrl_c_leaves_no_thread_or_file(large_file, uploading, monkeypatch):
    preadv = os.preadv

    def interrupting(file, buffers, offset):
        if offset // PIECE_BYTES == 100:
            os.kill(os.getpid(), signal.SIGINT)
        return preadv(file, buffers, offset)

    monkeypatch.setattr(os, "preadv", interrupting)
    with pytest.raises(KeyboardInterrupt), opened(large_file.parent) as stored:
        stored.read("large", LARGE.shape)
    assert_all_is_closed(large_file)


@on_each_device
@pytest.mark.parametrize("name", NAMES)
def test_quantised_formats_read_the_same(name, device, request):
    mapped = matrices_of(FIXTURES / name)
    request.getfixturevalue("uploading")
    for module, matrix in matrices_of(FIXTURES / name, device).items():
        torch.testing.assert_close(dense(matrix).cpu(), dense(mapped[module]))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_an_adapter_changes_or_replaces_comes_on_the_device_too(tmp_path, device):
    shapes = {"changed.weight": (4, 6), "replaced.weight": (4, 6), "replaced.bias": (4,), "plain.weight": (4, 6)}
    save_file({name: torch.ones(shape) for name, shape in shapes.items()}, write_model(tmp_path) / "model.safetensors")
    change = Change(down=torch.ones(2, 6), up=torch.ones(4, 2), magnitudes=torch.ones(4))
    replacements = {name: torch.zeros(shape) for name, shape in shapes.items() if name.startswith("replaced")}
    with opened(tmp_path, device) as stored:
        merged = MergedCheckpoint(stored, Adapter("adapter", b"", {"changed": change}, replacements))
        tensors = [merged.read_matrix(module, 4, 6) for module in ("changed", "replaced", "plain")]
        assert {tensor.device.type for tensor in [*tensors, merged.read("replaced.bias", (4,))]} == {device}


@pytest.mark.parametrize(("family", "quantization"), [("gpt2", None), ("qwen2", None), ("llama", "int8")])
def test_a_model_generates_the_same(tmp_path, family, quantization, request):
    def logprobs():
        llm = LLM(tmp_path, device="cpu", skip_tokenizer_init=True, quantization=quantization)
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=3)
        return llm.generate({"prompt_token_ids": [5, 6, 7]}, params, use_tqdm=False)[0].outputs[0].logprobs

    tiny_checkpoint(family, tmp_path)
    mapped = logprobs()
    request.getfixturevalue("uploading")
    assert logprobs() == mapped
