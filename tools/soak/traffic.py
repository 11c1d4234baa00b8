"""The clients of a soak: a crowd that swells and ebbs, bursts, and an operator who changes adapters and weights."""

import asyncio
import itertools
import json
import random
import time
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.text.grammar.vocabulary import NUM_REMEMBERED
from tools.soak.answers import BadReplyError, Choice, read_answer
from tools.soak.client import STAGES, Client, Manner, Response
from tools.soak.findings import Findings
from tools.soak.questions import COMPLETIONS, RESPONSES, Question, Questions, schema_up_to

BASE = "base"
PASSING_NAMES = ("passing-0", "passing-1")  # of adapters that are loaded, replaced and unloaded at run time
QUEUE_LIMIT = 96
CROWDS = (2, 8, 24, 40)  # clients at once; a small crowd leaves room for drafts
CROWD_SECONDS, BURST_SECONDS, OPERATOR_SECONDS, UPKEEP_SECONDS = 2, 15, 0.7, 25
UPKEEPS = ((None, "wait"), (1, "abort"), (2, "wait"), (1, "wait"), (2, "abort"))  # the level of sleep, and its mode


@dataclass
class Sample:
    question: Question  # naming its adapter by the name that is always loaded
    answer: list[Choice]


@dataclass
class _Holding:
    """What a passing name stands for. It is replaced whenever that changes."""

    adapter: str | None
    is_certain: bool = True


class Traffic:
    """Upkeep loads each of `weights`, of which the last are the model's own. With none, there is no upkeep."""

    def __init__(
        self,
        port: int,
        questions: Questions,
        adapters: dict[str, Path],
        weights: list[str],
        findings: Findings,
        *,
        seed: int,
        num_samples: int,
        patience: float,
    ) -> None:
        self.samples: list[Sample] = []
        self._port, self._questions, self._adapters, self._findings = port, questions, adapters, findings
        self._num_samples, self._patience = num_samples, patience
        self._seed, self._rng = seed, random.Random(seed)
        self._num_asked = self._num_answers = 0
        self._holdings = {name: _Holding(None) for name in PASSING_NAMES if adapters}
        self._weights, self._upkeeps = weights, itertools.cycle(UPKEEPS)
        self._eras = ["calm"]  # or, for a time of upkeep, its mode
        self._crowd = 0
        self._end = 0.0

    async def fill_caches(self) -> None:
        """Those of grammars, which would otherwise grow for the first few thousand requests as a leak does."""
        bodies = [
            {"prompt": "a", "max_tokens": 4, "structured_outputs": {"json": schema_up_to(10**6 + number)}}
            for number in range(NUM_REMEMBERED)
        ]
        for start in range(0, len(bodies), max(CROWDS)):
            batch = bodies[start : start + max(CROWDS)]
            await asyncio.gather(*(self._expect(200, "POST", COMPLETIONS, body) for body in batch))

    async def run(self, seconds: float) -> None:
        """Returns once every client has had its answer."""
        self._end = time.monotonic() + seconds
        await asyncio.gather(self._tide(), self._bursts(), self._operate(), *map(self._visit, range(max(CROWDS))))

    def stop(self) -> None:
        self._end = 0.0

    async def _goes_on_after(self, seconds: float) -> bool:
        await asyncio.sleep(min(seconds, self._end - time.monotonic()))
        return time.monotonic() < self._end

    async def _tide(self) -> None:
        self._crowd = max(CROWDS)
        while await self._goes_on_after(CROWD_SECONDS):
            self._crowd = self._rng.choice(CROWDS)

    async def _visit(self, place: int) -> None:
        with Client(self._port) as client:
            while await self._goes_on_after(0 if place < self._crowd else 0.2):
                if place < self._crowd and await self._ask(client) in (429, 503):
                    await asyncio.sleep(0.1)

    async def _bursts(self) -> None:
        async def once() -> None:
            with Client(self._port) as client:
                await self._ask(client)

        pause = 0.2
        while await self._goes_on_after(pause):
            await asyncio.gather(*(once() for _ in range(2 * QUEUE_LIMIT)), self._expect(200, "GET", "/health"))
            pause = BURST_SECONDS

    async def _operate(self) -> None:
        upkeep_at = time.monotonic() + 1
        while await self._goes_on_after(OPERATOR_SECONDS):
            await self._expect(200, "GET", self._rng.choice(["/health", "/metrics", "/v1/models", "/load"]))
            if self._rng.random() < 0.1:
                await self._expect(200, "POST", "/reset_prefix_cache")
            if self._adapters:
                await self._change_adapter(self._rng.choice(PASSING_NAMES))
            if self._weights and time.monotonic() > upkeep_at:
                await self._keep_up(*next(self._upkeeps))
                upkeep_at = time.monotonic() + UPKEEP_SECONDS

    async def _keep_up(self, level: int | None, mode: str) -> None:
        """As a training loop would. Whatever other weights leave behind makes a later answer wrong."""
        self._eras.append(mode)
        if level is not None:
            await self._expect(200, "POST", f"/sleep?level={level}&mode={mode}")
            await asyncio.sleep(0.2)
            await self._expect(200, "POST", "/wake_up")
        for folder in self._weights if level != 1 else ():
            body = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
            await self._expect(200, "POST", "/collective_rpc", body)
            await asyncio.sleep(0.5)
        self._eras.append("calm")
        self._findings.counts["Upkeep"][f"slept at level {level}" if level else "replaced the weights"] += 1

    async def _change_adapter(self, name: str) -> None:
        before, after = self._holdings[name].adapter, self._rng.choice(list(self._adapters))
        self._holdings[name] = _Holding(None, is_certain=False)
        if before is not None and self._rng.random() < 0.4:
            await self._expect(200, "POST", "/v1/unload_lora_adapter", {"lora_name": name})
            change, after = "unloaded", None
        else:
            body = {"lora_name": name, "lora_path": str(self._adapters[after]), "load_inplace": before is not None}
            await self._expect(200, "POST", "/v1/load_lora_adapter", body)
            change = "loaded" if before is None else "replaced"
        self._holdings[name] = _Holding(after)
        self._findings.counts["Adapters"][change] += 1

    async def _ask(self, client: Client) -> int | None:
        """Returns the status. A request depends only on the seed and its number, though their timing does not."""
        self._num_asked += 1
        rng, counts = random.Random(f"{self._seed} {self._num_asked}"), self._findings.counts
        if rng.random() < 0.08:
            path, body = self._questions.bad(rng)
            if (response := await self._exchange(client, "POST", path, body)) is None:
                return None
            if response.status not in (400, 404, 429) or b"message" not in response.body:
                self._findings.fail("replies", f"{response.status} {response.body[:300]} for the bad request {body}")
            counts["Requests"]["bad"] += 1
            return response.status

        question, manner = self._questions.good(rng), Manner(is_slow=rng.random() < 0.03)
        if rng.random() < 0.15:
            manner = Manner(leaves=rng.choice(STAGES), pause=rng.random() ** 3 / 2, resets=rng.random() < 0.5)
        elif question.path == RESPONSES and not question.body["stream"]:
            question.body["store"] = True  # and deleted below: the store takes long to fill, and would seem a leak
        name = rng.choice([*self._adapters, *self._holdings]) if self._adapters and rng.random() < 0.4 else BASE
        holding, first_era = self._holdings.get(name, _Holding(name)), len(self._eras) - 1
        response = await self._exchange(client, "POST", question.path, question.body | {"model": name}, manner)
        if response is None:
            counts["Disconnects"][manner.leaves or "by the server"] += 1
            return None
        counts["Requests"]["read slowly"] += manner.is_slow
        is_certain = holding.is_certain and self._holdings.get(name, holding) is holding
        await self._judge(question, response, holding.adapter, is_certain, set(self._eras[first_era:]))
        return response.status

    async def _judge(
        self, question: Question, response: Response, model: str | None, is_certain: bool, eras: set[str]
    ) -> None:
        """`model` was behind the name that it asked for, unless that is not certain. `eras` are those that it saw."""
        findings = self._findings
        statuses = (200, 404) if not is_certain else (404,) if model is None else (200,)
        if response.status not in (*statuses, 429) and (response.status != 503 or eras == {"calm"}):
            return findings.fail("replies", f"{response.status} {response.body[:300]} for {model}, {question.body}")
        outcomes = {200: "answered", 404: "for an unloaded adapter", 429: "turned away", 503: "during upkeep"}
        findings.counts["Requests"][outcomes[response.status]] += 1
        if response.status != 200 or "abort" in eras:
            return
        try:
            answer = read_answer(question, response.body)
        except (BadReplyError, ValueError, LookupError) as error:
            return findings.fail("replies", f"{error!r} in the reply to {question.path} {question.body}")
        findings.counts["Answered"].update(question.features | ({"adapter"} if model != BASE else set()))
        if question.body.get("store"):
            for method in ("GET", "DELETE"):
                await self._expect(200, method, f"{RESPONSES}/{json.loads(response.body)['id']}")
        if is_certain and eras == {"calm"}:
            self._keep(Sample(replace(question, body=question.body | {"model": model}), answer))

    def _keep(self, sample: Sample) -> None:
        """Each answer of the whole run is as likely as any other to be among the samples."""
        self._num_answers += 1
        if len(self.samples) < self._num_samples:
            self.samples.append(sample)
        elif (place := self._rng.randrange(self._num_answers)) < self._num_samples:
            self.samples[place] = sample

    async def _expect(self, status: int, method: str, path: str, body: object = b"") -> None:
        with Client(self._port) as client:
            response = await self._exchange(client, method, path, body)
        if response is not None and response.status != status:
            self._findings.fail("replies", f"{response.status} {response.body[:300]} for {method} {path} {body}")

    async def _exchange(
        self, client: Client, method: str, path: str, body: object, manner: Manner | None = None
    ) -> Response | None:
        try:
            return await asyncio.wait_for(client.ask(method, path, body, manner), self._patience)
        except (OSError, asyncio.TimeoutError) as error:
            self._findings.fail("endings", f"{error!r} for {method} {path} {body}")
            self.stop()
            return None
