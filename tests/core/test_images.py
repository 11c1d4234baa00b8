"""Pictures in prompts, against transformers."""

import asyncio
import importlib.util
from functools import cache

import pytest
import torch
import transformers

from tests.conftest import downloaded
from tests.core.quantised_twins import quantise_in_place
from tests.seeing import CASES, PLACEHOLDER, Seeing, photos, prompt
from tokenmill import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from tokenmill.api.images import expansion
from tokenmill.api.images.layouts import processor_class
from tokenmill.config.adapter_names import is_for_images
from tokenmill.errors import ModelError, ValidationError
from tokenmill.lora_request import LoRARequest
from tokenmill.models.towers.tower import Tower
from tokenmill.runner import images
from tokenmill.sampling_params import StructuredOutputsParams

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 0, "logit_bias": {PLACEHOLDER: -100}}
PARAMS = SamplingParams(**GREEDY)
WIDE, TALL = photos()
ONE = prompt("What is in <boi><image><eoi>, in a word or two?", WIDE)
TWO = prompt("Compare the first, <boi><image><eoi><boi><image><eoi>, with the second.", TALL, WIDE)
NONE = prompt("A prompt of only text.")


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return cache(lambda case: Seeing(case, tmp_path_factory.mktemp(case)))


@pytest.fixture
def start(make_llm):
    return lambda model, **options: make_llm(model.folder, skip_tokenizer_init=False, **options)


@pytest.fixture
def encoded(monkeypatch):
    """The digests of the images that towers are given."""
    digests, encode = [], Tower.__call__
    monkeypatch.setattr(Tower, "__call__", lambda tower, image: digests.append(image.digest) or encode(tower, image))
    return digests


def checked(model, llm, prompts, params=PARAMS, **options):
    outputs = llm.generate(prompts, params, use_tqdm=False)
    for given, output in zip(prompts, outputs, strict=True):
        model.check(given, output, **options)
    return outputs


@pytest.mark.parametrize("case", CASES)
def test_chunks_that_end_inside_images_and_prefix_hits_change_nothing(seeing, start, case):
    model = seeing(case)
    llm = start(model, max_num_batched_tokens=19)
    checked(model, llm, [ONE, NONE, TWO])
    again, other = checked(model, llm, [TWO, prompt(TWO["prompt"], TALL, WIDE.rotate(180))])
    assert again.num_cached_tokens > len(again.prompt_token_ids) - 33
    assert other.prompt_token_ids == again.prompt_token_ids
    assert other.num_cached_tokens < again.num_cached_tokens
    assert other.num_cached_tokens >= 32 or case.startswith("qwen")  # whose states are not kept at every block


@pytest.mark.parametrize(("case", "blocks"), [("idefics3", 9), ("qwen3_5", 9), ("gemma4_ahead", 10)])
def test_a_preempted_prompt_gets_its_images_again(seeing, start, monkeypatch, case, blocks):
    monkeypatch.setattr(images, "KEPT_BYTES", 0)
    llm = start(seeing(case), num_gpu_blocks_override=blocks, enable_prefix_caching=False)
    prompts = [prompt("<boi><image><eoi>?", each) for each in (WIDE, TALL)]
    checked(seeing(case), llm, prompts, SamplingParams(**GREEDY | {"max_tokens": 60}))
    assert llm._local._engine.scheduler.num_preemptions


def test_a_whole_image_has_room_beside_those_who_decode(seeing, start):
    llm = start(seeing("gemma4_ahead"), max_num_batched_tokens=19)
    limits = llm._local._engine.scheduler.limits
    assert limits.max_num_batched_tokens >= limits.whole_image_tokens + limits.max_num_seqs - 1 > 19


def test_a_picture_with_more_rows_than_the_tower_has_positions_is_refused(seeing, start):
    llm = start(seeing("gemma4"))
    with pytest.raises(ValidationError, match="1 by 199 pixels is too long and thin"):
        llm.generate(prompt("<image>?", WIDE.resize((1, 199))), PARAMS)
    checked(seeing("gemma4"), llm, [ONE])


def test_an_image_is_encoded_once_and_not_at_all_within_a_cached_prefix(seeing, start, encoded, monkeypatch):
    model = seeing("idefics3")
    llm = start(model, max_num_batched_tokens=7)
    checked(model, llm, [ONE, prompt("Again: <image>", WIDE.copy())])
    assert len(encoded) == len(set(encoded)) == 7
    monkeypatch.setattr(images, "KEPT_BYTES", 0)
    llm = start(model)
    checked(model, llm, [ONE])
    encoded.clear()
    checked(model, llm, [ONE | {"prompt": ONE["prompt"] + " Be brief."}])
    assert encoded == []


@pytest.mark.parametrize(
    ("case", "of_engine", "of_request"),
    [
        ("idefics3", {"do_image_splitting": False}, {"do_image_splitting": True, "size": {"longest_edge": 64}}),
        ("qwen3_5", {"max_pixels": 150**2}, {"max_pixels": 100**2}),
        ("gemma4", {"max_soft_tokens": 70}, {"max_soft_tokens": 140}),
    ],
)
def test_a_requests_processor_settings_beat_the_engines(seeing, start, case, of_engine, of_request):
    model, text = seeing(case), "<boi><image><eoi>?"
    llm = start(model, mm_processor_kwargs=of_engine)
    plain, changed = llm.generate([prompt(text, TALL), prompt(text, TALL, **of_request)], PARAMS, use_tqdm=False)
    model.check(prompt(text, TALL, **of_engine), plain)
    model.check(prompt(text, TALL, **of_request), changed)
    assert len(plain.prompt_token_ids) != len(changed.prompt_token_ids)


def test_the_engines_settings_for_video_are_said_to_have_no_effect(seeing, start, log_lines):
    model, clips = seeing("qwen3_5"), {"fps": 2, "videos_kwargs": {"size": {"longest_edge": 469762048}}}
    llm = start(model, mm_processor_kwargs=clips | {"max_pixels": 100**2})
    assert any("no effect" in line and line.endswith(": fps, videos_kwargs.") for line in log_lines)
    model.check(prompt(ONE["prompt"], WIDE, max_pixels=100**2), *llm.generate(ONE, PARAMS, use_tqdm=False))
    with pytest.raises(ValidationError, match="'fsp' is not among"):
        start(model, mm_processor_kwargs={"fsp": 2})


def test_a_prompt_is_tokenized_beyond_the_context_and_up_to_a_limit(seeing, start, monkeypatch):
    intake = start(seeing("qwen3_5"), max_model_len=16)._local.intake
    assert intake.tokenize(TWO, add_special_tokens=True) == seeing("qwen3_5").inputs(TWO)["input_ids"][0].tolist()
    monkeypatch.setattr(expansion, "MAX_COUNTED_TOKENS", 50)
    with pytest.raises(ValidationError, match="images have more than 50 tokens"):
        intake.tokenize(TWO, add_special_tokens=True)


@pytest.mark.parametrize("with_tower", [False, True], ids=["decoder", "tower too"])
@pytest.mark.parametrize(
    ("case", "method"), [("idefics3", "awq"), ("qwen3_5", "fp8"), ("gemma4", "compressed-tensors")]
)
def test_a_quantised_checkpoint_sees_as_transformers_does_with_its_rounded_weights(
    start, tmp_path, case, method, with_tower
):
    model = Seeing(case, tmp_path)
    modules = quantise_in_place(model.model, tmp_path, method, lambda name: with_tower or not is_for_images(name))
    assert {is_for_images(name) for name in modules} == {False, with_tower}
    checked(model, start(model), [ONE, NONE], tolerance=5e-3)


def test_a_quantised_tensor_of_a_tower_that_is_no_linear_layers_is_refused_by_name(start, tmp_path):
    model = Seeing("idefics3", tmp_path)
    quantise_in_place(model.model, tmp_path, "fp8", lambda name: "position_embedding" in name, torch.nn.Embedding)
    with pytest.raises(ModelError, match=r"position_embedding\.weight' of .* is quantised, which only a linear"):
        start(model)


@pytest.mark.parametrize("case", ["idefics3", "qwen3_5", "gemma4_ahead"])
def test_sixteen_bits_stay_close(seeing, start, case):
    checked(seeing(case), start(seeing(case), dtype="bfloat16"), [ONE], tolerance=0.25, greedy=False)


def test_chat_constraints_and_drafts(seeing, start):
    model = seeing("qwen3_5")
    llm = start(model, speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})
    parts = [{"type": "image_pil", "image_pil": WIDE}, {"type": "text", "text": "abcabc"}]
    few = SamplingParams(**GREEDY | {"max_tokens": 12, "allowed_token_ids": [80]})
    free, bound, repeating = llm.chat(
        [[{"role": "user", "content": parts}]] * 3,
        [PARAMS, SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"])), few],
        use_tqdm=False,
    )
    model.check(prompt("<boi><image><eoi>abcabc", WIDE), free)
    model.check(prompt("<boi><image><eoi>abcabc", WIDE), repeating, greedy=False)
    assert bound.outputs[0].text in ("yes", "no")
    assert llm._local.draft_counts()[0].num_accepted


def test_an_adapter_changes_the_decoder_and_one_for_the_tower_refuses_images(seeing, start, tmp_path):
    peft, model = pytest.importorskip("peft"), seeing("idefics3")
    adapted = {}
    for name, modules in {"text": ".*text_model.*(q|down)_proj", "both": ".*q_proj"}.items():
        base = type(model.model).from_pretrained(model.folder)
        adapted[name] = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False))
        adapted[name].save_pretrained(tmp_path / name)
    llm = start(model, enable_lora=True)
    (output,) = llm.generate(ONE, PARAMS, lora_request=LoRARequest("text", 1, str(tmp_path / "text")), use_tqdm=False)
    model.check(ONE, output, model=adapted["text"].eval())
    with pytest.raises(ValidationError, match="the adapter changes the vision tower"):
        llm.generate(ONE, PARAMS, lora_request=LoRARequest("both", 2, str(tmp_path / "both")))


def test_faults_are_refused_at_the_door(seeing, start):
    llm = start(seeing("qwen3_5"), limit_mm_per_prompt={"image": 2}, max_model_len=64)
    faults = {
        r"1 of the placeholder '<image>', but 0 images\. That token is reserved": "What is <image>?",
        r"1 of the placeholder '<image>', but 2 images\. Write one for each": prompt("<image>", WIDE, TALL),
        "3 images, and at most 2": prompt("<image>" * 3, WIDE, WIDE, WIDE),
        "maximum context length is 64 tokens. With its images": prompt("<image>" * 2, WIDE, WIDE),
        "'video' in multi_modal_data is not supported": {"prompt": "a", "multi_modal_data": {"video": [WIDE]}},
        "'audio' in multi_modal_data is not supported": {"prompt": "a", "multi_modal_data": {"audio": (b"", 8000)}},
        "of type str. Pass a PIL image": prompt("<image>", "photo.jpg"),
        "cannot take an image of 640 by 1 pixels": prompt("<image>", WIDE.crop((0, 0, 640, 1))),
        "'patch_size' is not among this model's mm_processor_kwargs": prompt("<image>", WIDE, patch_size=2),
        "max_pixels must be a positive integer": prompt("<image>", WIDE, max_pixels="many"),
        "allows an image 976562 tokens, and the engine has room for 39": prompt("<image>", WIDE, min_pixels=10**9),
    }
    for message, given in faults.items():
        with pytest.raises(ValidationError, match=message):
            llm.generate(given)
    with pytest.raises(ValidationError, match="cannot cut a prompt that has images"):
        llm.generate(prompt("<image>", WIDE), SamplingParams(truncate_prompt_tokens=8))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"language_model_only": True}, "language_model_only is set"),
        ({"limit_mm_per_prompt": {"image": 0}}, "limit_mm_per_prompt allows none"),
        ({}, r"pip install --upgrade 'tokenmill\[vision\]'"),
    ],
)
def test_without_a_tower_text_is_served_and_images_are_refused(seeing, start, monkeypatch, log_lines, options, reason):
    model, find = seeing("idefics3"), importlib.util.find_spec
    if not options:
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda name, *rest: None if name == "PIL" else find(name, *rest)
        )
    llm = start(model, **options)
    checked(model, llm, [NONE])
    with pytest.raises(ValidationError, match=f"multi_modal_data is not supported: .*{reason}"):
        llm.generate(ONE)
    assert not any("vision tower" in line for line in log_lines)
    assert options or any(line.startswith("Only text is served") for line in log_lines)


@pytest.mark.slow
def test_an_engine_in_its_own_process_with_two_shards(seeing):
    model = seeing("gemma4_ahead")
    args = AsyncEngineArgs(model.folder, device="cpu", dtype="float32", tensor_parallel_size=2, max_num_seqs=4)
    engine = AsyncLLMEngine(args)

    async def last_output():
        return [output async for output in engine.generate(TWO, PARAMS, "a")][-1]

    try:
        model.check(TWO, asyncio.run(last_output()))
    finally:
        engine.shutdown()


@pytest.mark.slow
def test_smolvlm_describes_a_photo_as_transformers_does(device):
    name = downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")
    parts = [{"type": "image", "image": WIDE}, {"type": "text", "text": "What is this?"}]
    settings, messages = {"do_image_splitting": False}, [{"role": "user", "content": parts}]
    llm = LLM(name, dtype="float32", device=device, max_num_batched_tokens=48, max_num_seqs=2, max_model_len=256)
    (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8), mm_processor_kwargs=settings)
    # AutoProcessor wants torchvision in some versions.
    halves = processor_class("smolvlm").from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    processor = transformers.Idefics3Processor(*halves, image_seq_len=64)
    text = "<|im_start|>User:<image>What is this?<end_of_utterance>\nAssistant:"
    inputs = processor(text=text, images=[WIDE], return_tensors="pt", **settings)
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    theirs = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, len(output.prompt_token_ids) :]
    assert list(output.outputs[0].token_ids) == theirs.tolist()
