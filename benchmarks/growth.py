"""How CPU time and peak memory grow from a usual size to ten times that: python -m benchmarks.growth [WORD ...]

The model is tiny and has a window, so its own work is linear and the host's shows. Where two sizes could multiply,
both grow at once: linear code then takes ten times as long, and quadratic code a hundred. It needs Linux's /proc.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import re
import resource
import string
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from tokenmill import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from tokenmill.lora.request import LoRARequest
from tokenmill.plan import Job, Limits, StepResult
from tokenmill.sampling_params import RequestOutputKind, StructuredOutputsParams
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.text.parsing.formats import FORMATS
from tokenmill.text.parsing.parser import Calling, ReplyParser
from tokenmill.text.parsing.tool import Tool
from tokenmill.text.thinking import THINKING_FORMATS
from tools.soak.client import Client
from tools.soak.model import write_adapters, write_model
from tools.soak.questions import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tools.soak.server import Server
from tools.soak.vitals import processes_of

CONTEXT, NUM_ADAPTERS = 2**18, 400
ENGINE = {"device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 2**10}
WARM_UP, SUSPECT = 0.1, 25  # a share of the usual size; a ratio
# Each step of these goes over all the tokens so far, as attention does. So their time may grow a hundredfold.
OVER_THE_CONTEXT = ("output length, with penalties", "output length, streamed cumulatively")
LEAST_SECONDS, LEAST_MIB = 0.01, 1  # a smaller figure is noise, and counts as this in a ratio
rng = random.Random(0)


class Bench:
    """What the cases run on, each started when it is first asked for. A case returns the work to be measured."""

    def __init__(self, work: Path, stack: ExitStack) -> None:
        self.work, self.model, self.pids = work, str(work / "model"), [os.getpid()]
        self._stack = stack
        self.llm, self.async_llm, self.server = map(cache, (self._llm, self._async_llm, self._server))

    def _llm(self, **options) -> LLM:
        return LLM(self.model, **ENGINE, **options)

    def _async_llm(self) -> AsyncLLMEngine:
        return AsyncLLMEngine(AsyncEngineArgs(self.model, **ENGINE))

    def _server(self) -> Server:
        flags = [word for name, value in ENGINE.items() for word in (f"--{name}", value)]
        server = self._stack.enter_context(Server(self.model, *flags, "--reasoning-parser", "qwen3"))
        server.await_start()
        self.pids = processes_of(server.process.pid)
        return server


def words(count, length=8):
    return ["".join(rng.choices(string.ascii_lowercase, k=length)) for _ in range(count)]


def generate(bench, prompts=1, prompt=20, output=4, *, priorities=False, adapters=0, engine=None, **sampling):
    """A callable in `sampling` gives each prompt a value of its own."""
    llm = bench.llm(**({"enable_lora": True, "max_loras": 4} if adapters else engine or {}))
    make = partial(SamplingParams, max_tokens=output, ignore_eos=True, seed=0)
    if any(map(callable, sampling.values())):
        params = [make(**{name: value(index) for name, value in sampling.items()}) for index in range(prompts)]
    else:
        params = make(**sampling)
    loras = [LoRARequest(str(each), 1 + each, str(bench.work / f"adapter-{each}")) for each in range(adapters)]
    extra = {"lora_request": rng.choices(loras, k=prompts)} if adapters else {}
    extra |= {"priority": rng.choices(range(100), k=prompts)} if priorities else {}
    return partial(llm.generate, words(prompts, prompt), params, use_tqdm=False, **extra)


def schedule(bench, jobs=2, prompt=20, output=4, *, aborts=False, **limits):
    """The scheduler alone, with a device that takes no time. Its jobs have one prompt."""
    scheduler = Scheduler(Limits(CONTEXT, 256, 2048, CONTEXT // 8, 16, **limits))
    token_ids, aborted = rng.choices(range(300), k=prompt), rng.sample(range(jobs), jobs // 2 * aborts)

    def work():
        for job_id in range(jobs):
            scheduler.add(Job(job_id, token_ids, output, priority=job_id % 7))
        while plan := scheduler.plan():
            scheduler.record(plan, StepResult([7] * len(plan.drawing())))
            for _ in range(min(len(aborted), 200)):
                scheduler.abort(aborted.pop())

    return work


def stream(bench, kind, output):
    engine = bench.async_llm()
    params = SamplingParams(max_tokens=output, ignore_eos=True, logprobs=1, output_kind=RequestOutputKind[kind])

    async def read():
        async for _ in engine.generate("a", params, "only"):
            pass

    return lambda: asyncio.run(read())


def parse(bench, name, call, length):
    """Thinking, text, many short calls and one long one, four characters at a time."""
    thinking, text = THINKING_FORMATS["qwen3"], " ".join(words(length // 9))
    reply = f"<think>{text}</think>{text * (name != 'pythonic')}{call % 'a' * (length // 100)}{call % text}"
    tool = Tool("f", {"type": "object", "properties": {"x": {"type": "string"}}}, False)

    def work():
        parser = ReplyParser(thinking, Calling(FORMATS[name], {"f": tool}))
        for start in range(0, len(reply), 4):
            parser.feed(reply[start : start + 4])
        parser.finish()
        assert parser.num_calls == length // 100 + 1

    return work


def serve(bench, path, bodies):
    port = bench.server().port

    async def ask(body):
        with Client(port) as client:
            response = await client.ask("POST", path, {"ignore_eos": True} | body)
            assert response.status == 200, response.body

    async def ask_all():
        await asyncio.gather(*map(ask, bodies))

    return lambda: asyncio.run(ask_all())


def converse(bench, path, turns):
    """An agent's history: each turn has a question, a late system message, a call and its result."""
    history = []
    for word in words(turns):
        history += [{"role": "user", "content": word}, {"role": "system", "content": "Go."}]
        call = {"id": word, "type": "function", "function": {"name": "f", "arguments": "{}"}}
        history += {
            CHAT: [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": word, "content": "1"}],
            RESPONSES: [
                {"type": "function_call", "call_id": word, **call["function"]},
                {"type": "function_call_output", "call_id": word, "output": "1"},
            ],
            MESSAGES: [
                {"role": "assistant", "content": [{"type": "tool_use", "id": word, "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": word, "content": "1"}]},
            ],
        }[path]
    body = {"input": history, "max_output_tokens": 1} if path == RESPONSES else {"messages": history, "max_tokens": 1}
    return serve(bench, path, [body] * 5)


def schema(highest):
    return StructuredOutputsParams(json={"type": "array", "items": {"type": "integer", "maximum": highest}})


NGRAM = {"spec_method": "ngram", "spec_tokens": 3}
HERMES = '<tool_call>{"name": "f", "arguments": {"x": "%s"}}</tool_call>'
CODER = "<tool_call>\n<function=f>\n<parameter=x>\n%s\n</parameter>\n</function>\n</tool_call>"
# The usual size, and the case for a size n.
CASES: dict[str, tuple[int, Callable]] = {
    "prompts": (2000, lambda b, n: generate(b, n)),
    "prompts, with priorities": (2000, lambda b, n: generate(b, n, priorities=True)),
    "prompts, with logprobs": (2000, lambda b, n: generate(b, n, logprobs=5)),
    "prompts, on 8 adapters": (2000, lambda b, n: generate(b, n, adapters=8)),
    "prompts, and an adapter for every 50": (2000, lambda b, n: generate(b, n, adapters=n // 50, priorities=True)),
    "prompts, with one schema": (2000, lambda b, n: generate(b, n, structured_outputs=schema(9))),
    "prompts, each with its schema": (500, lambda b, n: generate(b, n, structured_outputs=schema)),
    "prompts, half aborted (scheduler)": (10_000, lambda b, n: schedule(b, n, aborts=True)),
    "choices of one prompt": (1000, lambda b, n: generate(b, n=n)),
    "prompt length": (10_000, lambda b, n: generate(b, 4, n)),
    "prompt length, with its logprobs": (4000, lambda b, n: generate(b, 1, n, prompt_logprobs=2)),
    "output length": (2000, lambda b, n: generate(b, 2, output=n)),
    "output length, with logprobs": (2000, lambda b, n: generate(b, 2, output=n, logprobs=5)),
    "output length, with n-gram drafts": (2000, lambda b, n: generate(b, 2, output=n, temperature=0, engine=NGRAM)),
    "output length, streamed as deltas": (2000, lambda b, n: stream(b, "DELTA", n)),
    "output length, streamed cumulatively": (2000, lambda b, n: stream(b, "CUMULATIVE", n)),
    "output length, with penalties": (
        1000,
        lambda b, n: generate(b, 2, output=n, repetition_penalty=1.1, frequency_penalty=0.1),
    ),
    "context (scheduler)": (4000, lambda b, n: schedule(b, 4, 4 * n, n)),
    "context, with windows (scheduler)": (4000, lambda b, n: schedule(b, 4, 4 * n, n, windows=(None, 512, 512))),
    "context, with states (scheduler)": (4000, lambda b, n: schedule(b, 4, 4 * n, n, num_state_slots=1024)),
    "reply length (hermes parser)": (40_000, lambda b, n: parse(b, "hermes", HERMES, n)),
    "reply length (qwen3_coder parser)": (40_000, lambda b, n: parse(b, "qwen3_coder", CODER, n)),
    "reply length (pythonic parser)": (40_000, lambda b, n: parse(b, "pythonic", '[f(x="%s")]', n)),
    "stop strings, and output length": (100, lambda b, n: generate(b, 16, output=5 * n, stop=words(n))),
    "stop strings, and prompts": (100, lambda b, n: generate(b, 10 * n, stop=words(n))),
    "stop strings' length, and output length": (400, lambda b, n: generate(b, 16, output=n, stop=words(20, n))),
    "bad words, and output length": (100, lambda b, n: generate(b, 2, output=2 * n, bad_words=words(n))),
    "bad words' length, and output length": (200, lambda b, n: generate(b, 2, output=n, bad_words=words(20, n))),
    "turns of history (chat)": (100, lambda b, n: converse(b, CHAT, n)),
    "turns of history (responses)": (100, lambda b, n: converse(b, RESPONSES, n)),
    "turns of history (messages)": (100, lambda b, n: converse(b, MESSAGES, n)),
    "concurrent streams": (
        400,
        lambda b, n: serve(b, COMPLETIONS, [{"prompt": word, "stream": True} for word in words(n)]),
    ),
    "prompts in one request": (200, lambda b, n: serve(b, COMPLETIONS, [{"prompt": words(n), "stream": True}])),
}


def cpu_seconds(pids):
    """A process's own clock has the id that clock_getcpuclockid gives."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def peak_mib(pids):
    return sum(int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) for pid in pids) / 1024


def measure(work: Path, name: str, scale: int) -> tuple[float, float]:
    """In a process of its own, so that no earlier peak has left it memory to reuse."""
    size, case = CASES[name]
    with ExitStack() as stack:
        bench = Bench(work, stack)
        case(bench, int(size * WARM_UP))()
        run = case(bench, size * scale)
        for pid in bench.pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # the peak starts again from here
        seconds, mib = cpu_seconds(bench.pids), peak_mib(bench.pids)
        run()
        return cpu_seconds(bench.pids) - seconds, peak_mib(bench.pids) - mib


def prepare(work: Path) -> None:
    model = write_model("mistral", work / "model", {"max_position_embeddings": CONTEXT, "num_hidden_layers": 1})
    write_adapters(str(model), work, NUM_ADAPTERS)


def in_a_fork(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    wanted, suspects = parser.parse_args().words or [""], []
    os.environ |= {"TOKENMILL_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}  # a thread that spins would count as work
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| What grows | From | CPU seconds | Ratio | MiB more at the peak | Ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        in_a_fork(prepare, Path(work))
        for name in (name for name in CASES if any(word in name for word in wanted)):
            seconds, mib = zip(*(in_a_fork(measure, Path(work), name, scale) for scale in (1, 10)), strict=True)
            ratios = seconds[1] / max(seconds[0], LEAST_SECONDS), mib[1] / max(mib[0], LEAST_MIB)
            times, memory = "{:.2f}, {:.2f}".format(*seconds), "{:.0f}, {:.0f}".format(*mib)
            print(
                f"| {name} | {CASES[name][0]:,} | {times} | {ratios[0]:.1f} | {memory} | {ratios[1]:.1f} |", flush=True
            )
            suspects += [name] * (ratios[0] > (100 if name in OVER_THE_CONTEXT else SUSPECT) or ratios[1] > SUSPECT)
    return f"These grew faster than their work: {'; '.join(suspects)}" if suspects else 0


if __name__ == "__main__":
    sys.exit(main())
