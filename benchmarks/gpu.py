"""Times Tokenmill and vLLM on one GPU, on random weights, and prints a line of JSON for each engine and model."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads
from worker import Worker

MODELS = Path(__file__).parent / "models"
OPTIONS = {"dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 4096}
CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
DECODE = (128, 256)
THROUGHPUT = workloads.batch(256, (100, 1024), (100, 1024))


def measure(engine, model, python, repeat, from_cold):
    with tempfile.TemporaryDirectory() as caches:
        environment = {name: str(Path(caches, name.lower())) for name in CACHES if from_cold}
        environment["HF_HUB_OFFLINE"] = "1"

        def start():
            return Worker(engine, OPTIONS | {"model": str(MODELS / model)}, python=python, environment=environment)

        starts = {}
        if from_cold:
            with start() as cold:
                starts["cold_start_s"] = round(cold.start_seconds, 1)
        with start() as warm:
            warm.prefill_and_decode_rates(*DECODE)
            decode = [warm.prefill_and_decode_rates(*DECODE)[1] for _ in range(repeat)]
            warm.seconds(workloads.warm_up(THROUGHPUT))
            throughput = [warm.batch_rate(THROUGHPUT) for _ in range(repeat)]
    return {
        "version": warm.version,
        **starts,
        "warm_start_s": round(warm.start_seconds, 1),
        "decode_tok_s": round(statistics.median(decode), 1),
        "throughput_tok_s": round(statistics.median(throughput)),
        "runs": {"decode": [round(rate, 1) for rate in decode], "throughput": [round(rate) for rate in throughput]},
    }


def main():
    models = sorted(path.name for path in MODELS.iterdir())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--engines", nargs="+", choices=["tokenmill", "vllm"], default=["tokenmill", "vllm"])
    parser.add_argument("--vllm-python", default=sys.executable, help="the Python that has vLLM installed")
    parser.add_argument("--repeat", type=int, default=3, help="timed runs of each workload; the median is reported")
    parser.add_argument("--keep-caches", action="store_true", help="use the kernel caches at hand; no cold start")
    args = parser.parse_args()
    card = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True).strip()
    for model in args.models:
        for engine in args.engines:
            python = args.vllm_python if engine == "vllm" else sys.executable
            figures = measure(engine, model, python, args.repeat, from_cold=not args.keep_caches)
            print(json.dumps({"card": card, "model": model, "engine": engine} | figures), flush=True)


if __name__ == "__main__":
    main()
