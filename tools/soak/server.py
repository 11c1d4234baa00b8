"""`tokenmill serve` on loopback, and the checks that are made of it at rest and at its end."""

import asyncio
import re
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from tests.server import running
from tools.soak.client import Client
from tools.soak.findings import Findings
from tools.soak.questions import COMPLETIONS
from tools.soak.vitals import processes_of

ENVIRONMENT = {
    "TOKENMILL_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "TOKENMILL_SERVER_DEV_MODE": "1",
    "MALLOC_ARENA_TEST": "128",  # as many heaps as glibc allows on 16 cores; fewer would hide what they strand
}
SETTLING_SECONDS = 10
GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
# All that it may log once it serves.
EXPECTED = re.compile(
    r'.*"(GET|POST|DELETE) /\S* HTTP/1.1" (200|400|404|429|499|503)\b.*'
    r"|tokenmill: (Engine \d+: Avg |SpecDecoding metrics|(Loaded|Unloaded) the adapter |Stopp).*"
)


class Server(running.Server):
    def __init__(self, *flags: object) -> None:
        super().__init__(*flags, environment=ENVIRONMENT, launcher=("-m", "tokenmill", "serve"))

    def await_start(self) -> None:
        """For as long as it takes: a large model, or a card's first kernels, may need minutes."""
        while "Serving " not in self.log:
            if self.process.poll() is not None:
                raise SystemExit(f"The server did not start:\n{self.log}")
            time.sleep(0.1)

    async def check_returns(self, adapters: Sequence[str], num_slots: int, findings: Findings) -> None:
        """Once no client is left. The gauge of the cache covers state slots too, but adapter slots have none.

        One that is still held keeps one of two groups with no adapter in common from running all at once.
        """
        if not await _soon(self._is_at_rest):
            findings.fail("returns", f"With no client left, it still has {self._held()}.")
        for group in filter(None, (adapters[:num_slots], adapters[-num_slots:])):
            if not await _soon(partial(self._run_together, group)):
                return findings.fail("returns", f"{group} never ran together in the {num_slots} adapter slots.")

    def stop(self, findings: Findings) -> None:
        """As a service manager would, after which it reads the log."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.wait()
        if self.process.returncode != 0:
            findings.fail("exit", f"After SIGTERM its exit code is {self.process.returncode}.")
        if orphans := processes_of(self.process.pid):
            findings.fail("exit", f"The processes {orphans} are left.")
        _, *lines = self.log.partition("Serving ")[2].splitlines()
        if unexpected := [line for line in lines if not EXPECTED.fullmatch(line)]:
            findings.fail("log", "\n".join(unexpected))
        findings.made |= {"exit", "log"}

    def _held(self) -> dict[str, float]:
        return self.ask("/load").json() | {gauge: self.metric(gauge) for gauge in GAUGES}

    async def _is_at_rest(self) -> bool:
        return not any(self._held().values())

    async def _runs_nothing(self) -> bool:
        return self.metric(GAUGES[0]) == 0

    async def _run_together(self, adapters: Sequence[str]) -> bool:
        async def ask(adapter: str) -> None:
            with Client(self.port) as client:
                body = {"model": adapter, "prompt": "a", "max_tokens": 400, "ignore_eos": True}
                await asyncio.wait_for(client.ask("POST", COMPLETIONS, body), SETTLING_SECONDS)

        tasks, num_running = [asyncio.create_task(ask(adapter)) for adapter in adapters], 0.0
        while num_running < len(adapters) and not any(task.done() for task in tasks):
            num_running = await asyncio.to_thread(self.metric, GAUGES[0])
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return await _soon(self._runs_nothing) and num_running == len(adapters)


async def _soon(condition: Callable[[], Awaitable[bool]]) -> bool:
    deadline = time.monotonic() + SETTLING_SECONDS
    while not await condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.05)
    return True
