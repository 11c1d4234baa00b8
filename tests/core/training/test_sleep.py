import mmap
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.checkpoints import tiny_model
from tests.core.oracle import random_prompts
from tests.core.training.trained import PROMPTS, answers
from tokenmill import SamplingParams
from tokenmill.core import startup
from tokenmill.core.upkeep.parking import Parking
from tokenmill.errors import CapacityError, EngineNotReadyError, ValidationError
from tokenmill.kernels.reference import ReferenceKernels


def used_mib(device):
    if device == "cuda":  # all that torch has from the driver, the graphs' pools too; other tests may share the card
        return torch.cuda.memory_reserved() / 2**20
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_goes_back_and_stays_flat(make_llm, device, tmp_path):
    config = tiny_model("llama").config
    config.update({"intermediate_size": 32768, "head_dim": 256, "num_key_value_heads": 6})
    config.save_pretrained(tmp_path)
    llm, weights, cache = make_llm(tmp_path, load_format="dummy", max_num_batched_tokens=64), 76, 23
    llm.generate(random_prompts([250] * 4), SamplingParams(max_tokens=3), use_tqdm=False)
    awake = used_mib(device)
    llm.sleep(level=1)
    light = used_mib(device)
    llm.sleep(level=2)
    deep = used_mib(device)
    assert awake - light > 0.8 * (cache + weights * (device == "cuda"))
    assert awake - deep > 0.8 * (cache + weights)
    assert device == "cuda" or light - deep > 0.8 * weights
    matrix = torch.ones(32768, 96)
    after = []
    for _ in range(3):
        llm.wake_up()
        llm.load_weights({f"model.layers.0.mlp.{half}_proj.weight": matrix for half in ("gate", "up")})
        llm.sleep(level=2)
        after.append(used_mib(device))
    assert after[-1] - after[0] < weights / 3


def test_it_generates_only_when_all_is_awake_and_whole(make_llm, tiny_llama):
    llm = make_llm(tiny_llama, enable_sleep_mode=True)
    original = answers(llm)
    llm.wake_up()
    llm.sleep()
    llm.sleep()
    with pytest.raises(EngineNotReadyError, match="weights are asleep"):
        llm.load_weights(tiny_llama)
    llm.wake_up(tags=["weights"])
    assert llm.is_sleeping()
    with pytest.raises(EngineNotReadyError, match=r"asleep \(kv_cache\); call wake_up"):
        answers(llm)
    llm.wake_up(tags=["kv_cache"])
    assert not llm.is_sleeping() and answers(llm) == original

    llm.sleep(level=2)
    llm.sleep(level=1)
    llm.wake_up()
    llm.load_weights({name: each for name, each in tiny_model("llama").named_parameters() if "1.mlp.up" not in name})
    with pytest.raises(EngineNotReadyError, match=r"lacks 'model.layers.1.mlp.up_proj.weight', after sleep"):
        answers(llm)
    llm.load_weights(tiny_llama)
    assert answers(llm) == original
    for call in (lambda: llm.sleep(0), lambda: llm.sleep(1, "keep"), lambda: llm.wake_up(["cache"])):
        with pytest.raises(ValidationError, match="must be"):
            call()


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_added_requests_end_first(make_llm, tiny_llama, mode, reason):
    engine = make_llm(tiny_llama, async_scheduling=True).llm_engine
    engine.add_request("one", PROMPTS[0], SamplingParams(max_tokens=9, ignore_eos=True))
    engine.step()
    engine.sleep(mode=mode)
    with_news = engine.step()
    assert [each.outputs[0].finish_reason for each in with_news] == [reason]
    with pytest.raises(EngineNotReadyError):
        engine.add_request("two", PROMPTS[0], SamplingParams())
    assert not engine.has_unfinished_requests()


def test_requests_that_are_refused_lose_no_finished_output(make_llm, tiny_llama):
    llm = make_llm(tiny_llama)
    llm.llm_engine.add_request("one", PROMPTS[0], SamplingParams(max_tokens=2))
    llm.sleep(mode="wait")
    for call in (lambda: llm.llm_engine.add_request("two", PROMPTS[0], SamplingParams()), lambda: answers(llm)):
        with pytest.raises(EngineNotReadyError):
            call()
    assert [(each.request_id, each.finished) for each in llm.llm_engine.step()] == [("one", True)]


def test_a_sleep_that_is_interrupted_can_be_woken_from(make_llm, tiny_llama, monkeypatch):
    llm = make_llm(tiny_llama)
    original = answers(llm)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def interrupting(*arguments, **keywords):
            patch.undo()
            signal.raise_signal(signal.SIGINT)
            Parking.release(*arguments, **keywords)

        patch.setattr(Parking, "release", interrupting)
        llm.sleep()
    assert llm.is_sleeping()
    llm.wake_up()
    assert answers(llm) == original


def test_a_wake_that_runs_out_of_memory_can_be_repeated(make_llm, tiny_llama, monkeypatch):
    """With the reference kernels a CPU frees storages as a GPU does."""
    monkeypatch.setattr(startup, "choose_kernels", lambda device, dtype, *_, **__: ReferenceKernels(device, dtype))
    llm, resize, grown = make_llm(tiny_llama), torch.UntypedStorage.resize_, []
    original = answers(llm)
    llm.sleep()

    def failing(storage, size):
        if size and grown:
            raise torch.OutOfMemoryError
        grown.extend([storage] if size else [])
        return resize(storage, size)

    with monkeypatch.context() as patch, pytest.raises(CapacityError, match="repeat the call"):
        patch.setattr(torch.UntypedStorage, "resize_", failing)
        llm.wake_up()
    assert llm.is_sleeping() and grown[0].nbytes() == 0
    llm.wake_up()
    assert answers(llm) == original


def test_views_get_their_values_back_from_the_host(device, monkeypatch):
    monkeypatch.setattr(Parking, "_is_host", False)
    with torch.inference_mode():
        whole, parking = torch.arange(24, device=device, dtype=torch.bfloat16).view(4, 6), Parking(torch.device(device))
        view, expected = whole[1:, 2:].T, whole[1:, 2:].T.clone()
        parking.release([whole, view], keep=True)
        assert whole.untyped_storage().nbytes() == 0
        parking.restore()
    assert torch.equal(view, expected)
