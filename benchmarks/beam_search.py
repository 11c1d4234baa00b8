"""Beam search against sampling as many choices, which decodes as many tokens. Each width prints a line of JSON."""

import argparse
import json
import random
import statistics
import time

from tokenmill import LLM, SamplingParams
from tokenmill.sampling_params import BeamSearchParams


def seconds_of(llm, call, prompts, params):
    llm.reset_prefix_cache()
    start = time.perf_counter()
    call(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--widths", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3, help="after one that warms up")
    flags = parser.parse_args()

    llm, generator = LLM(flags.model, max_model_len=flags.input_len + flags.output_len), random.Random(0)
    vocabulary = range(llm.model_config.get_vocab_size())
    prompts = [generator.choices(vocabulary, k=flags.input_len) for _ in range(flags.prompts)]
    lengths = {"max_tokens": flags.output_len, "ignore_eos": True}
    for width in flags.widths:
        ways = {
            "beam_search": (llm.beam_search, prompts, BeamSearchParams(width, **lengths)),
            "sampling": (llm.generate, prompts, SamplingParams(n=width, **lengths)),
        }
        rounds = [{name: seconds_of(llm, *way) for name, way in ways.items()} for _ in range(1 + flags.repeats)]
        medians = {f"{name}_seconds": round(statistics.median(each[name] for each in rounds[1:]), 3) for name in ways}
        print(json.dumps({"width": width} | medians), flush=True)


if __name__ == "__main__":
    main()
