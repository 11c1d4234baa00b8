"""Measures `tokenmill run-batch` against `LLM.generate` on the same requests, and prints lines of JSON.

A job's time runs from its first row to its last write, as its summary gives it. Neither side's start is counted.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import cpu
import gpu
import workloads
from serve import rates, ratio, report, tiny_model
from served import TOKENMILL, as_flags
from worker import GREEDY, Worker


def job_rate(options, requests, environment):
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for index, each in enumerate(requests):
                body = {"prompt": each["prompt_token_ids"], "max_tokens": each["max_tokens"], "ignore_eos": True}
                row = {"custom_id": str(index), "method": "POST", "url": "/v1/completions", "body": body | GREEDY}
                print(json.dumps(row), file=file)
        command = [*TOKENMILL, "run-batch", "-i", source, "-o", output, *as_flags(options)]
        variables = os.environ | environment | {"TOKENMILL_LOGGING_LEVEL": "INFO"}
        job = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=variables)
        if job.returncode or not (summary := re.search(r" and 0 failed\. .* took ([\d.]+) s", job.stderr)):
            raise RuntimeError(f"the job failed:\n{job.stderr[-4000:]}")
        with output.open() as file:
            lengths = [json.loads(line)["response"]["body"]["usage"]["completion_tokens"] for line in file]
    if lengths != [each["max_tokens"] for each in requests]:
        raise RuntimeError("the job did not generate the requested number of tokens")
    return sum(lengths) / float(summary[1])


def compare(model, options, batch, num_warm_up_rows, num_rounds, environment):
    """One engine at a time, as each takes the whole device. Only `LLM.generate` gets a warm-up: a job never has one."""
    job_runs, offline_runs = [], []
    for number in range(num_rounds):
        requests = workloads.with_other_tokens(batch, number)
        job_runs.append(job_rate(options, requests, environment))
        with Worker("tokenmill", options, environment=environment) as offline:
            offline.seconds(workloads.warm_up(batch[:num_warm_up_rows]))
            offline_runs.append(offline.batch_rate(requests))
    where = {"model": model, "rows": len(batch)}
    report(where | {"engine": "tokenmill offline"} | rates(offline_runs))
    report(where | {"engine": "tokenmill run-batch"} | rates(job_runs) | {"to_offline": ratio(job_runs, offline_runs)})


def repeated(batch, args, longest):
    """With --slow-first, all later results wait in memory for the first."""
    rows = [batch[index % len(batch)] for index in range(args.rows)]
    return [rows[0] | {"max_tokens": longest}, *rows[1:]] if args.slow_first else rows


def measure_cpu(args):
    """SmolLM2 on two cores, which a job's front shares with its engine."""
    os.sched_setaffinity(0, cpu.CORES)
    compare("smol", cpu.MODEL, repeated(cpu.BATCH, args, 512), 16, args.rounds, {})


def measure_gpu(args):
    """Random weights."""
    with tiny_model() as tiny:
        for model in args.models:
            options = gpu.OPTIONS | {"model": tiny if model == "tiny" else str(gpu.MODELS / model)}
            batch = repeated(gpu.THROUGHPUT, args, 3000)
            compare(model, options, batch, 1024, args.rounds, {"HF_HUB_OFFLINE": "1"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for measure, rows, rounds in ((measure_cpu, 512, 3), (measure_gpu, 1024, 1)):
        own = commands.add_parser(measure.__name__.removeprefix("measure_"), help=measure.__doc__)
        own.set_defaults(measure=measure)
        own.add_argument("--rows", type=int, default=rows, help="fewer, for a trial; more, to outgrow the read-ahead")
        own.add_argument("--rounds", type=int, default=rounds, help="medians are reported")
        own.add_argument("--slow-first", action="store_true", help="make the first row several times the longest")
    models = [*sorted(path.name for path in gpu.MODELS.iterdir()), "tiny"]
    own.add_argument("--models", nargs="+", choices=models, default=["llama3-8b"], help="tiny is for a trial on a CPU")
    args = parser.parse_args()
    args.measure(args)


if __name__ == "__main__":
    main()
