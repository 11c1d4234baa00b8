"""Times SmolLM2 quantised on load beside llama.cpp's Q4_0 and Q8_0, in turn, and prints a line of JSON for each."""

import argparse
import json
import os
import statistics
from contextlib import ExitStack
from pathlib import Path

from cpu import CORES, MODEL, SINGLE
from llama_cpp import LlamaCpp, gguf_file
from worker import Worker

PEER_FORMATS = {"int4": "Q4_0", "int8": "Q8_0"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="where peers/install_cpu.sh installed")
    parser.add_argument("--rounds", type=int, default=7, help="medians are reported")
    args = parser.parse_args()
    os.sched_setaffinity(0, CORES)
    with ExitStack() as stack:
        engines = {}
        for ours, theirs in PEER_FORMATS.items():
            engines[f"tokenmill {ours}"] = stack.enter_context(Worker("tokenmill", MODEL | {"quantization": ours}))
            gguf = gguf_file(args.peers, "smol", theirs, MODEL["model"])
            engines[f"llama.cpp {theirs}"] = LlamaCpp(args.peers / "llama/bin", gguf, len(CORES))
        rounds = [[engine.prefill_and_decode_rates(*SINGLE) for engine in engines.values()] for _ in range(args.rounds)]
    for name, runs in zip(engines, zip(*rounds, strict=True), strict=True):
        prefill, decode = zip(*runs, strict=True)
        medians = {"prefill_tok_s": round(statistics.median(prefill)), "decode_tok_s": round(statistics.median(decode))}
        print(json.dumps({"engine": name} | medians | {"decode_runs": [round(rate) for rate in decode]}))


if __name__ == "__main__":
    main()
