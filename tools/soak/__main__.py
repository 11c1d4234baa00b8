"""Drives a real server hard for a set time, and checks that nothing is lost, wrong or left over.

Flags that are not listed here go to `tokenmill serve`, such as --tensor-parallel-size 2. See docs/testing.md.
"""

import argparse
import asyncio
import json
import signal
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

from tests.checkpoints import FAMILIES
from tools.soak.answers import read_answer
from tools.soak.findings import Findings
from tools.soak.model import write_adapters, write_model, write_retrained
from tools.soak.questions import CONTEXT, Questions
from tools.soak.server import Server
from tools.soak.traffic import BASE, QUEUE_LIMIT, Sample, Traffic
from tools.soak.vitals import Chart

NUM_SLOTS, NUM_ADAPTERS = 2, 5
BLOCK_SIZE = 16
SHARED_FLAGS = ["--served-model-name", BASE, "--max-model-len", CONTEXT, "--block-size", BLOCK_SIZE, "--deterministic"]
CRAMPED_FLAGS = [
    *("--num-gpu-blocks-override", 3 * CONTEXT // 2 // BLOCK_SIZE, "--max-num-queued-reqs", QUEUE_LIMIT),
    *("--max-num-seqs", 16, "--max-num-batched-tokens", 200),
]
QUIET_FLAGS = ["--no-enable-prefix-caching", "--max-num-seqs", 16, "--max-num-batched-tokens", CONTEXT]
PRESSURES = {
    "preemptions": ("vllm:num_preemptions_total", {}),
    "aborted choices": ("vllm:request_success_total", {"finished_reason": "abort"}),
    "cached prompt tokens": ("vllm:prefix_cache_hits_total", {}),
}


def parse(arguments: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("python -m tools.soak", description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=60, help="of traffic (default: 60)")
    parser.add_argument("--seed", type=int, default=0)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--family", choices=sorted(FAMILIES), default="llama", help="of the random model")
    source.add_argument("--model", help="a real one instead, which must have a chat template")
    parser.add_argument("--speculate", choices=["ngram", "draft_model", "mtp"], help="the model is its own draft model")
    parser.add_argument("--no-adapters", action="store_true")
    parser.add_argument("--no-upkeep", action="store_true", help="neither sleep nor replace the weights")
    parser.add_argument("--samples", type=int, default=400, help="answers to compare with a quiet server's")
    parser.add_argument("--patience", type=float, default=120, help="seconds within which a request must end")
    return parser.parse_known_args(arguments)


async def soak(server: Server, traffic: Traffic, seconds: float, adapters: list[str], findings: Findings) -> None:
    """Three equal rounds. The server comes to rest only after each."""
    await traffic.fill_caches()
    chart, began = Chart(server.process.pid), time.monotonic()
    for third in range(3):
        running = asyncio.create_task(traffic.run(seconds / 3))
        while not running.done():
            await asyncio.wait([running], timeout=min(seconds / 30, 2))
            chart.read(third, at_rest=False)
        running.result()
        if findings.faults["endings"]:
            return
        if not findings.faults["returns"]:
            await server.check_returns(adapters, NUM_SLOTS, findings)
        await asyncio.sleep(0.3)  # for the last connections to close
        vitals = ", ".join(f"{name} {each.memory:.0f} MiB" for name, each in chart.read(third, at_rest=True).items())
        answered = findings.counts["Requests"]["answered"]
        print(f"At {time.monotonic() - began:.0f} s: {answered:,} answered; {vitals}", flush=True)
    chart.judge(findings)
    findings.made |= {"endings", "replies", "returns"}


def check_pressure(server: Server, pressures: dict[str, tuple[str, dict]], findings: Findings) -> None:
    counts = findings.counts["In the engine"]
    counts.update({name: int(server.metric(metric, **labels)) for name, (metric, labels) in pressures.items()})
    for name, count in (*counts.items(), ("full queues", findings.counts["Requests"]["turned away"])):
        if not count:
            findings.fail("pressure", f"There were no {name}. Run for longer.")
    findings.made.add("pressure")


def compare(quiet: Server, samples: list[Sample], findings: Findings) -> None:
    """One at a time and whole, so a stream must also join to the whole reply."""
    for sample in samples:
        question = replace(sample.question, body=sample.question.body | {"stream": False})
        response = quiet.ask(question.path, question.body)
        if response.status != 200:
            findings.fail("answers", f"The quiet server gave {response.status} {response.body} for {question.body}")
            continue
        for busy, right in zip(sample.answer, read_answer(question, response.body), strict=True):
            if busy != right:
                name = next(name for name, value in asdict(busy).items() if value != getattr(right, name))
                values = f"{name} was {getattr(busy, name)!r:.300} and should be {getattr(right, name)!r:.300}"
                findings.fail("answers", f"{values}, for {question.path} {json.dumps(sample.question.body)}")
                break
    findings.notes.append(f"Compared with a quiet server: {len(samples):,} answers")
    if samples:
        findings.made.add("answers")


def run(options: argparse.Namespace, extra_flags: list[str], work: Path, findings: Findings) -> None:
    model = options.model or str(write_model(options.family, work / "model", with_head=options.speculate == "mtp"))
    flags, busy_flags, pressures = [model, *SHARED_FLAGS], list(CRAMPED_FLAGS), dict(PRESSURES)
    if not options.model:
        flags += ["--dtype", "bfloat16", "--reasoning-parser", "qwen3"]
    elif "--tool-call-parser" not in extra_flags:
        flags += ["--tool-call-parser", "hermes"]
    if adapters := {} if options.no_adapters else write_adapters(model, work, NUM_ADAPTERS):
        flags += ["--lora-modules", *(f"{name}={folder}" for name, folder in adapters.items()), "--enable-lora"]
        flags += ["--max-loras", NUM_SLOTS, "--max-cpu-loras", NUM_SLOTS + 1]
    if options.speculate:
        drafter = {"model": model} if options.speculate == "draft_model" else {}
        speculation = {"method": options.speculate, "num_speculative_tokens": 3} | drafter
        busy_flags += ["--speculative-config", json.dumps(speculation)]
        pressures["accepted drafts"] = ("vllm:spec_decode_num_accepted_tokens_total", {})
    weights = [model] if options.model else [str(write_retrained(Path(model), work / "retrained")), model]

    with Server(*flags, *busy_flags, *extra_flags) as server:
        server.await_start()
        questions = Questions(options.seed, can_think=not options.model)
        settings = {"seed": options.seed, "num_samples": options.samples, "patience": options.patience}
        traffic = Traffic(server.port, questions, adapters, [] if options.no_upkeep else weights, findings, **settings)
        asyncio.run(soak(server, traffic, options.seconds, list(adapters), findings))
        if not findings.faults["endings"]:
            check_pressure(server, pressures, findings)
        server.stop(findings)
    with Server(*flags, *QUIET_FLAGS, *extra_flags) as quiet:
        quiet.await_start()
        compare(quiet, traffic.samples, findings)
        quiet.stop(findings)


def main(arguments: list[str] | None = None) -> int:
    options, extra_flags = parse(arguments)
    findings = Findings()
    with tempfile.TemporaryDirectory(prefix="tokenmill-soak-") as work:
        try:
            run(options, extra_flags, Path(work), findings)
        finally:
            print(f"\n{findings.summary()}")
    return 0 if findings.has_passed else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server, in a session of its own, ends too
    sys.exit(main())
