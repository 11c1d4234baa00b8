"""Perplexity of a Llama-style model: quantised on load, with an FP8 cache, and as llama.cpp's GGUF files hold it.

    python benchmarks/perplexity.py --gguf DIR/smol-Q4_0.gguf DIR/smol-Q8_0.gguf
    python benchmarks/perplexity.py --quantization none --kv-cache-dtype fp8_e4m3 fp8_e5m2

Tokenmill scores every row, on the same windows of tokens. A GGUF file's weights are dequantised to float32 first, with
the gguf package, so its row shows what its weights lose and leaves out llama.cpp's rounding of activations.
A row agrees with the first where both take the same token for the likeliest.
"""

import argparse
import math
import operator
import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tokenmill import LLM, SamplingParams
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.core.footprint import weight_bytes


def windows_of(text, tokenizer_folder, count, length):
    """Spread evenly through the text."""
    token_ids = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json")).encode(text).ids
    count = min(count, len(token_ids) // length)
    if not count:
        raise SystemExit(f"The text has {len(token_ids)} tokens; give a longer one, or lower --length.")
    return [token_ids[start : start + length] for start in range(0, len(token_ids), len(token_ids) // count)][:count]


def score(model, windows, **options):
    """For every token but each window's first: its logprob, and the token that was likeliest in its place."""
    llm = LLM(str(model), skip_tokenizer_init=True, max_model_len=len(windows[0]) + 1, max_num_seqs=4, **options)
    prompts = [{"prompt_token_ids": window} for window in windows]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False)
    return [
        (entries[token_id].logprob, min(entries, key=lambda each: entries[each].rank))
        for output in outputs
        for token_id, entries in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    ]


def write_dequantised(path, config, folder):
    """Writes a GGUF file's weights as an ordinary checkpoint, and returns the bytes that they took."""
    import gguf

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.model.num_layers)
    settings, original = config.files.fetch(["config.json", "model.safetensors"])
    tensors = {}
    for name in load_file(original):
        packed = stored[names.get_name(name, try_suffixes=(".weight",))]
        weight = torch.tensor(gguf.dequantize(packed.data, packed.tensor_type))
        if "q_proj" in name or "k_proj" in name:  # GGUF interleaves the two halves of each head
            weight = weight.view(-1, config.model.head_size // 2, 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        tensors[name] = weight.contiguous()
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(settings, folder)
    return sum(int(tensor.n_bytes) for tensor in stored.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, the language reference that comes with Python")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--quantization", nargs="*", default=["none", "int8", "fp8", "int4"])
    parser.add_argument("--kv-cache-dtype", nargs="*", default=[], help="each is a row with unquantised weights")
    parser.add_argument("--dtype", default="auto", help="for every row but the GGUF files', which are in float32")
    parser.add_argument("--gguf", nargs="*", type=Path, default=[])
    args = parser.parse_args()

    config = resolve(EngineArgs(args.model))
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    windows = windows_of(" ".join(text.split()), config.tokenizer_folder, args.windows, args.length)

    choices_by_row = []

    def report(name, num_bytes, scores):
        logprobs, choices = zip(*scores, strict=True)
        choices_by_row.append(choices)
        perplexity, agreement = math.exp(-fmean(logprobs)), fmean(map(operator.eq, choices, choices_by_row[0]))
        print(
            f"{name:<20} {num_bytes / 1e6:7.1f} MB   perplexity {perplexity:.3f}   agrees {agreement:.2%}", flush=True
        )

    for name in args.quantization:
        quantization = None if name == "none" else name
        size = weight_bytes(resolve(EngineArgs(args.model, quantization=quantization)).model, torch.bfloat16)
        report(name, size, score(args.model, windows, quantization=quantization, dtype=args.dtype))
    for name in args.kv_cache_dtype:
        size = weight_bytes(config.model, torch.bfloat16)
        report(f"{name} cache", size, score(args.model, windows, kv_cache_dtype=name, dtype=args.dtype))
    for path in args.gguf:
        with tempfile.TemporaryDirectory() as folder:
            size = write_dequantised(path, config, Path(folder))
            report(path.name, size, score(folder, windows, dtype="float32"))


if __name__ == "__main__":
    main()
