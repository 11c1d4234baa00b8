"""SmolVLM on a CPU, from pictures to text, against transformers. Prints one line of JSON.

The two take turns in one process. transformers gets its faster dtype, and its best turn among several batch sizes.
Every turn has new crops of scikit-learn's two photos, so no cache helps. Without --split, a picture is one tile.
"""

import argparse
import json
import os
import random
import statistics
import time
from functools import partial

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from tokenmill import LLM, SamplingParams
from tokenmill.config.host import usable_cores

MESSAGES = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]}]


def crops(count, generator):
    photos = [Image.fromarray(each) for each in load_sample_images().images]
    corners = [(generator.randrange(128), generator.randrange(64)) for _ in range(count)]
    return [photos[index % 2].crop((x, y, x + 512, y + 360)) for index, (x, y) in enumerate(corners)]


def timed(work):
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def faster_dtype(model):
    """Judged by one layer of the tower, which takes most of the time. A slow dtype would take minutes for a turn."""
    config, seconds = model.config.vision_config, {}
    states = torch.randn(1, (config.image_size // config.patch_size) ** 2, config.hidden_size)
    for dtype in (torch.float32, torch.bfloat16):
        layer = type(model.model.vision_model.encoder.layers[0])(config).to(dtype)
        seconds[dtype] = min(timed(partial(layer, states.to(dtype), None))[0] for _ in range(3))
    return min(seconds, key=seconds.get)


@torch.inference_mode()
def compare(args):
    settings, generator = {"do_image_splitting": args.split}, random.Random(0)
    llm = LLM(args.model, device="cpu", dtype=args.dtype, mm_processor_kwargs=settings, use_tqdm_on_load=False)
    processor = transformers.AutoProcessor.from_pretrained(args.model, backend="pil")
    peer = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    peer.to(faster_dtype(peer))
    text = processor.apply_chat_template(MESSAGES, add_generation_prompt=True)

    def ours(pictures, tokens):
        prompts = [{"prompt": text, "multi_modal_data": {"image": each}} for each in pictures]
        params = SamplingParams(temperature=0, max_tokens=tokens, min_tokens=tokens)
        return [list(output.outputs[0].token_ids) for output in llm.generate(prompts, params, use_tqdm=False)]

    def theirs(pictures, tokens, batch_size):
        replies = []
        for first in range(0, len(pictures), batch_size):
            batch = [[each] for each in pictures[first : first + batch_size]]
            inputs = processor(text=[text] * len(batch), images=batch, return_tensors="pt", **settings)
            drawn = peer.generate(**inputs, do_sample=False, max_new_tokens=tokens, min_new_tokens=tokens)
            replies += drawn[:, -tokens:].tolist()
        return replies

    ours(crops(1, generator), 2), theirs(crops(1, generator), 2, 1)  # to warm both up
    our_seconds, their_seconds, num_equal = [], {}, 0
    for batch_size in args.batch_sizes:
        pictures = crops(args.pictures, generator)
        seconds, our_replies = timed(partial(ours, pictures, args.tokens))
        our_seconds.append(seconds)
        their_seconds[batch_size], their_replies = timed(partial(theirs, pictures, args.tokens, batch_size))
        num_equal += sum(one == other for one, other in zip(our_replies, their_replies, strict=True))
    return {
        "pictures": args.pictures,
        "tokens": args.tokens,
        "split": args.split,
        "threads": torch.get_num_threads(),
        "tokenmill_seconds": [round(each, 2) for each in our_seconds],
        "transformers_seconds_by_batch_size": {size: round(each, 2) for size, each in their_seconds.items()},
        "transformers_dtype": str(peer.dtype).removeprefix("torch."),
        "ratio": round(min(their_seconds.values()) / statistics.median(our_seconds), 2),
        "equal_replies": f"{num_equal} of {args.pictures * len(our_seconds)}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--pictures", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64, help="Generated for each picture.")
    parser.add_argument("--split", action="store_true", help="The model's default: 13 tiles for each of these.")
    parser.add_argument("--dtype", default="auto", help="Tokenmill's.")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 8], help="One turn for each.")
    torch.set_num_threads(usable_cores())
    print(json.dumps(compare(parser.parse_args())))


if __name__ == "__main__":
    main()
