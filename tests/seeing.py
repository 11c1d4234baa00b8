"""Small random checkpoints that see images, and what transformers makes of a prompt with pictures."""

import importlib.util
import json
from functools import cache
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from tests.checkpoints import GEMMA4_EXPERTS, tiny_model
from tokenmill.api.images.layouts import processor_class

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("transformers", "5.17")

SPECIALS = ["<pad>", "<s>", "<end_of_utterance>", "<image>", "<boi>", "<eoi>", "<fake_token_around_image>"]
SPECIALS += ["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3))]
PLACEHOLDER, BOI, EOI = 3, 4, 5
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<boi><image><eoi>' }}{% endfor %}{% endfor %}"
)
HALVES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
SMOL = "smolvlm", {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}} | HALVES
QWEN = "qwen3_5", {"size": {"shortest_edge": 64**2, "longest_edge": 200**2}, "patch_size": 16} | HALVES
GEMMA = "gemma4", {"max_soft_tokens": 70}
LONG = {"max_position_embeddings": 512}
ROTARY = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}
# The family, its text model's overrides, and its image processor.
CASES = {
    "idefics3": ("idefics3", LONG, SMOL),
    "smolvlm": ("smolvlm", LONG, SMOL),
    "qwen3_5": ("qwen3_5", LONG | {"rope_parameters": ROTARY}, QWEN),
    "qwen3_5_moe": ("qwen3_5_moe", LONG | {"rope_parameters": ROTARY}, QWEN),
    "gemma4": ("gemma4", LONG, GEMMA),
    "gemma4_ahead": ("gemma4", LONG | GEMMA4_EXPERTS, GEMMA),
}


@cache
def photos():
    """scikit-learn's two, or else drawings. The second is upright."""
    if (package := importlib.util.find_spec("sklearn")) is None:
        planes = [Image.effect_mandelbrot((640, 427), (-2, -1, 1, 1), depth) for depth in (9, 30, 90)]
        wide, other = Image.merge("RGB", planes), Image.merge("RGB", planes[::-1])
    else:
        folder = Path(package.origin).parent / "datasets" / "images"
        wide, other = (Image.open(folder / name).convert("RGB") for name in ("china.jpg", "flower.jpg"))
    return wide, other.crop((180, 0, 460, 427))


def prompt(text, *pictures, **processor_kwargs):
    return {"prompt": text, "multi_modal_data": {"image": list(pictures)}, "mm_processor_kwargs": processor_kwargs}


class Seeing:
    def __init__(self, case, folder):
        family, overrides, (kind, self._settings) = CASES[case]
        self.folder, self._kind = str(folder), kind
        self.model = tiny_model(family, **overrides)
        self.model.config.update({"image_token_id": PLACEHOLDER, "boi_token_id": BOI, "eoi_token_id": EOI})
        self.model.model.image_token_id = PLACEHOLDER
        self.model.save_pretrained(folder)
        self._processor = processor_class(kind)
        (folder / "preprocessor_config.json").write_text(json.dumps(self._settings))
        vocabulary = [*SPECIALS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
        bytewise = tokenizers.Tokenizer(
            tokenizers.models.BPE({token: index for index, token in enumerate(vocabulary)}, [("Ċ", "Ċ")])
        )
        bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        bytewise.decoder = tokenizers.decoders.ByteLevel()
        bytewise.add_special_tokens(SPECIALS)
        self._tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=bytewise, eos_token=SPECIALS[2], chat_template=TEMPLATE
        )
        self._tokenizer.save_pretrained(folder)

    def inputs(self, given):
        """The whole processors of Qwen3.5 and Gemma 4 need torchvision, so their placeholders are expanded here."""
        text, pictures = given["prompt"], given["multi_modal_data"]["image"]
        processor = self._processor(**json.loads(json.dumps(self._settings)) | given["mm_processor_kwargs"])
        if not pictures:
            return dict(self._tokenizer(text, return_tensors="pt", return_token_type_ids=False))
        if self._kind == "smolvlm":
            whole = transformers.Idefics3Processor(processor, self._tokenizer, image_seq_len=4)
            made = whole(text=text, images=[pictures], return_tensors="pt")
            return {name: made[name] for name in ("input_ids", "pixel_values")}
        made = dict(processor(pictures, return_tensors="pt"))
        if self._kind == "gemma4":
            spans = [f"<boi>{'<image>' * int(count)}<eoi>" for count in made.pop("num_soft_tokens_per_image")]
        else:
            spans = ["<image>" * int(grid.prod() // 4) for grid in made["image_grid_thw"]]
        text = "".join(part + span for part, span in zip(text.split("<image>"), [*spans, ""], strict=True))
        return made | {"input_ids": self._tokenizer(text, return_tensors="pt").input_ids}

    def check(self, given, output, tolerance=2e-3, model=None, greedy=True):
        """Each token of a greedy reply with logprobs is transformers' choice, at transformers' logprob."""
        inputs, reply = self.inputs(given), output.outputs[0]
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        inputs.pop("attention_mask", None)
        inputs["input_ids"] = torch.tensor([output.prompt_token_ids + list(reply.token_ids[:-1])])
        if self._kind != "smolvlm":
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == PLACEHOLDER).int()
        self.model.model.rope_deltas = None
        with torch.no_grad():
            logits = (model or self.model)(**inputs, use_cache=False).logits[0, -len(reply.token_ids) :]
        theirs = logits.log_softmax(1)[range(len(logits)), reply.token_ids]
        ours = torch.tensor(
            [scores[each].logprob for each, scores in zip(reply.token_ids, reply.logprobs, strict=True)]
        )
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
        logits[:, PLACEHOLDER] = -torch.inf  # which the tests ban, as transformers would take it for an image's
        assert not greedy or logits.argmax(1).tolist() == list(reply.token_ids)
