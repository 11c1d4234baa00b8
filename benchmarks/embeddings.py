"""Embeddings of texts of mixed lengths, from strings to vectors on the host, against sentence-transformers.

The two take turns in one process, in the same dtype. sentence-transformers gets the best of several batch sizes.
Unless --model names a real one, the models are random, so no network is needed. Each prints one line of JSON.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import BertWordPieceTokenizer

from tokenmill import LLM
from tokenmill.config.host import usable_cores

MANUAL = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
SHAPES = {
    "minilm": {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    "bert-base": {},
}
MAX_LENGTH = 256  # as all-MiniLM-L6-v2 has it
MODES = {
    "cpu": {"device": "cpu", "dtype": "float32", "batch_sizes": (4, 16, 32), "texts": {"minilm": 256, "bert-base": 48}},
    "gpu": {
        "device": "cuda",
        "dtype": "float16",
        "batch_sizes": (64, 256, 1024),
        "texts": {"minilm": 16384, "bert-base": 8192},
    },
}


def mixed_texts(count):
    """Runs of the manual's words: from queries to passages, with a median of 36 words."""
    words = [word for page in MANUAL for word in page.read_text().split() if any(map(str.isalpha, word))]
    generator = random.Random(0)
    lengths = [min(max(round(generator.lognormvariate(3.6, 0.9)), 2), 250) for _ in range(count)]
    starts = [generator.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def write_random_model(folder, shape):
    def write(name, content):
        (folder / name).write_text(json.dumps(content))

    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(**shape)).save_pretrained(folder)
    trained = BertWordPieceTokenizer()
    trained.train(list(map(str, MANUAL)), min_frequency=1, show_progress=False)
    trained.save_model(str(folder))
    transformers.BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()
    ]
    write("modules.json", modules)
    write("sentence_bert_config.json", {"max_seq_length": MAX_LENGTH})
    (folder / "1_Pooling").mkdir()
    write("1_Pooling/config.json", {"word_embedding_dimension": shape.get("hidden_size", 768)})


def seconds_of(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(model, texts, device, dtype, batch_sizes, rounds):
    llm = LLM(model, device=device, dtype=dtype, use_tqdm_on_load=False)
    peer = SentenceTransformer(model, device=device).to(getattr(torch, dtype))

    def ours():
        return llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)

    def theirs(batch_size):
        return peer.encode(texts, batch_size=batch_size, show_progress_bar=False)

    outputs = ours()  # the first call of each also warms it up
    vectors = np.array([output.outputs.embedding for output in outputs]), theirs(batch_sizes[0]).astype(np.float64)
    cosines = np.prod([each / np.linalg.norm(each, axis=1, keepdims=True) for each in vectors], axis=0).sum(axis=1)
    num_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    del outputs
    by_batch_size = {size: seconds_of(partial(theirs, size)) for size in batch_sizes}
    best = min(by_batch_size, key=by_batch_size.get)
    turns = [(seconds_of(ours), seconds_of(partial(theirs, best))) for _ in range(rounds)]
    our_seconds, their_seconds = map(statistics.median, zip(*turns, strict=True))
    return {
        "texts": len(texts),
        "mean_tokens": round(num_tokens / len(texts), 1),
        "tokenmill_texts_per_s": round(len(texts) / our_seconds, 1),
        "sentence_transformers_texts_per_s": round(len(texts) / their_seconds, 1),
        "ratio": round(their_seconds / our_seconds, 2),
        "ratios": [round(theirs / ours, 2) for ours, theirs in turns],
        "batch_size": best,
        "texts_per_s_by_batch_size": {size: round(len(texts) / each, 1) for size, each in by_batch_size.items()},
        "lowest_cosine": round(cosines.min(), 6),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--model", help="A real model, in place of the random ones.")
    parser.add_argument("--texts", type=int)
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    mode = MODES[args.mode]
    device, dtype = mode["device"], args.dtype or mode["dtype"]
    torch.set_num_threads(usable_cores())
    place = {"device": torch.cuda.get_device_name() if device == "cuda" else "cpu", "cores": usable_cores()}
    for name in [args.model] if args.model else args.shapes:
        texts = mixed_texts(args.texts or mode["texts"].get(name, mode["texts"]["minilm"]))
        with tempfile.TemporaryDirectory() as folder:
            if not args.model:
                write_random_model(Path(folder), SHAPES[name])
            figures = compare(args.model or folder, texts, device, dtype, mode["batch_sizes"], args.rounds)
        print(json.dumps({"model": name, **place, "dtype": dtype, **figures}), flush=True)


if __name__ == "__main__":
    main()
