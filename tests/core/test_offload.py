"""cpu_offload_gb. Without a card, only the choice of matrices and the life of the locked pages can be tested."""

from types import SimpleNamespace

import pytest
import torch

from tests.checkpoints import tiny_checkpoint, tiny_model
from tests.core.oracle import random_prompts
from tokenmill import LLM, SamplingParams
from tokenmill.errors import CapacityError, ValidationError
from tokenmill.weights import offload

GIB = 2**30
TABLE_BYTES = 331 * 96 * 4
PARAMS = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=2)


def answers(llm):
    """A long prompt, a batch, and steps that are captured."""
    outputs = llm.generate(random_prompts([150, 3, 20]), PARAMS, use_tqdm=False)
    llm.reset_prefix_cache()
    return [(output.outputs[0].token_ids, output.outputs[0].logprobs) for output in outputs]


def on_cpu(folder, **options):
    return LLM(folder, device="cpu", dtype="float32", skip_tokenizer_init=True, max_num_seqs=4, **options)


@pytest.fixture
def moved(monkeypatch):
    """Makes the CPU offload as a card would, and lists the size of each matrix and whether it is read in place."""
    listed = []

    def on_host(data, *, mapped):
        listed.append((data.nbytes, mapped))
        return data.clone()

    monkeypatch.setattr("tokenmill.kernels.cpu.library.runnable_variants", lambda: [])  # for a card's layouts
    monkeypatch.setattr("tokenmill.core.offloading.wanted_bytes", lambda config, _: config.args.cpu_offload_gb * GIB)
    monkeypatch.setattr(offload, "on_host", on_host)
    return listed


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma4_text"])
def test_what_steps_read_least_goes_first_and_no_more_than_is_asked(moved, tmp_path, family):
    folder = tiny_checkpoint(family, tmp_path, tie_word_embeddings=False)
    expected = answers(on_cpu(folder))
    assert moved == []

    assert answers(on_cpu(folder, cpu_offload_gb=1)) == expected
    in_place, everything = sum(size for size, mapped in moved if mapped), sum(size for size, _ in moved)
    largest = max(size for size, _ in moved)
    assert TABLE_BYTES <= in_place < everything

    for wanted in in_place - 1, (in_place + everything) // 2:
        moved.clear()
        on_cpu(folder, cpu_offload_gb=wanted / GIB)
        assert wanted <= sum(size for size, _ in moved) < wanted + largest
        assert sum(size for size, mapped in moved if mapped) == in_place
        assert any(not mapped for _, mapped in moved) == (wanted > in_place)


def test_a_table_that_is_also_the_head_stays(moved, tmp_path):
    on_cpu(tiny_checkpoint("llama", tmp_path, tie_word_embeddings=True), cpu_offload_gb=1)
    assert moved and not any(mapped for _, mapped in moved)


def test_offloaded_weights_are_replaced_too(moved, tiny_llama, tmp_path):
    other, model = tmp_path, tiny_model("llama")
    for parameter in model.parameters():
        parameter.data.neg_().add_(0.01)
    model.save_pretrained(other)
    llm = on_cpu(tiny_llama, cpu_offload_gb=1)
    llm.load_weights(other)
    assert answers(llm) == answers(on_cpu(other))


def test_offloading_makes_room_in_the_estimate_if_the_host_has_it(moved, tiny_llama, monkeypatch):
    monkeypatch.setattr("tokenmill.core.sizing.free_bytes", lambda _: 2 * TABLE_BYTES)
    with pytest.raises(CapacityError, match="The weights of"):
        on_cpu(tiny_llama)
    with pytest.raises(CapacityError, match="No memory is left for the cache"):
        on_cpu(tiny_llama, cpu_offload_gb=1)
    monkeypatch.setattr("tokenmill.config.host.available_memory_bytes", lambda: TABLE_BYTES)
    with pytest.raises(CapacityError, match=r"cpu_offload_gb=1 takes .* of the host's memory"):
        on_cpu(tiny_llama, cpu_offload_gb=1)


def test_a_cpu_says_that_it_changes_nothing(tiny_llama, log_lines):
    on_cpu(tiny_llama, cpu_offload_gb=4)
    assert any("cpu_offload_gb changes nothing on a CPU" in line for line in log_lines)
    with pytest.raises(ValidationError, match="cpu_offload_gb"):
        on_cpu(tiny_llama, cpu_offload_gb=-1)


def test_pages_stay_locked_as_long_as_their_tensor_lives(monkeypatch):
    locked = {}

    def register(address, size, flags):
        if size > 100:
            return 2
        locked[address] = size
        return 0

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=locked.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    data = torch.randn(3, 5).bfloat16()
    copy = offload.on_host(data, mapped=False)
    assert torch.equal(copy, data) and locked == {copy.data_ptr(): 30}
    del copy
    assert locked == {}
    with pytest.raises(CapacityError, match="could not lock"):
        offload.on_host(torch.zeros(101), mapped=False)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_card_gives_the_same_answers_in_less_memory(tmp_path, family, quantization):
    shape = {"hidden_size": 384, "intermediate_size": 1024, "tie_word_embeddings": False}
    folder = tiny_checkpoint(family, tmp_path, **shape)

    def start(**options):
        before = torch.cuda.memory_allocated()
        options |= {"device": "cuda", "dtype": "bfloat16", "quantization": quantization, "max_num_seqs": 4}
        llm = LLM(folder, skip_tokenizer_init=True, **options)
        return llm, torch.cuda.memory_allocated() - before

    (whole, whole_bytes), (offloaded, offloaded_bytes) = start(), start(cpu_offload_gb=1)
    assert whole_bytes - offloaded_bytes > 2 * 3 * 384 * 1024 // 2
    expected = answers(whole)
    assert answers(offloaded) == answers(offloaded) == expected

    offloaded.sleep(level=2)
    offloaded.wake_up()
    offloaded.load_weights(folder)
    assert answers(offloaded) == expected
