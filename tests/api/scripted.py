"""An engine that writes what a test tells it to, so that everything around the engine runs with no model."""

import sys
import types
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.text import vocabularies
from tokenmill.config.engine import EngineConfig
from tokenmill.plan import NO_TOKEN, Job, TokenScore, Update
from tokenmill.text.tokenizer import Tokenizer

VOCAB_SIZE, CONTEXT = 400, 256
BOS, EOS, END_OF_TURN = 0, 1, 4  # the last ends a reply only because generation_config.json says so


def write_model(folder: Path) -> str:
    vocabularies.llama3(folder)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vocabularies.write_json(
        folder / "config.json",
        model_type="llama",
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCAB_SIZE,
        max_position_embeddings=CONTEXT,
        **shape,
    )
    vocabularies.write_json(folder / "generation_config.json", eos_token_id=[EOS, END_OF_TURN], temperature=0.6)
    return str(folder)


class ScriptedEngine:
    """Stands in for every engine that a test starts. Each job writes the script, and then its last token again."""

    def __init__(self, model: str, monkeypatch: pytest.MonkeyPatch) -> None:
        self.tokenizer = Tokenizer(Path(model))
        self.script: Callable[[Job], list[int]] = lambda job: [70]
        self.before_step: Callable[[], None] = lambda: None
        self.tokens_per_step = 1
        self.added: list[Job] = []
        self.running: dict[int, tuple[Job, int]] = {}  # with the number of tokens written
        self.num_steps = 0
        self.closed = False
        self.dtype = "float32"
        module = types.SimpleNamespace(Engine=self._start, starter=lambda args: None)
        monkeypatch.setitem(sys.modules, "tokenmill.core.engine", module)

    def _start(self, config: EngineConfig, tokenizer=None) -> "ScriptedEngine":
        self.max_model_len = config.args.max_model_len or config.model.context_length
        return self

    def says(self, text: str) -> None:
        """Scripts the text, then the end token."""
        token_ids = [*self.tokenizer.encode(text, add_special_tokens=False), EOS]
        self.script = lambda job: token_ids

    @property
    def has_work(self) -> bool:
        return bool(self.running)

    def check_ready(self) -> None:
        pass

    def add(self, job: Job) -> None:
        self.added.append(job)
        self.running[job.id] = job, 0

    def abort(self, job_id: int) -> None:
        self.running.pop(job_id, None)

    def reset(self) -> None:
        self.running.clear()

    def reset_prefix_cache(self) -> bool:
        return not self.running

    def close(self) -> None:
        self.closed = True

    def step(self) -> list[Update]:
        self.before_step()
        self.num_steps += 1
        return [self._advance(job, written) for job, written in reversed(list(self.running.values()))]

    def _advance(self, job: Job, written: int) -> Update:
        script, new, reason = self.script(job), [], None
        del self.running[job.id]
        while reason is None and len(new) < self.tokens_per_step:
            new.append(script[min(written + len(new), len(script) - 1)])
            if new[-1] == NO_TOKEN:
                return Update(job.id, [], "error")
            if new[-1] in job.stop_token_ids:
                reason = "stop"
            elif written + len(new) == job.max_tokens:
                reason = "length"
        if reason is None:
            self.running[job.id] = job, written + len(new)
        scores = _scores(new, job.sampling.logprobs)
        if written:
            return Update(job.id, new, reason, scores)
        return Update(job.id, new, reason, scores, _scores(job.prompt_token_ids[1:], job.sampling.prompt_logprobs), 3)


def _scores(token_ids: list[int], count: int | None) -> list[TokenScore] | None:
    """Token i has logprob -i and rank i + 1."""
    if count is None:
        return None
    return [TokenScore(-token, token + 1, list(range(count)), [-i for i in range(count)]) for token in token_ids]


@pytest.fixture(scope="session")
def model(tmp_path_factory: pytest.TempPathFactory) -> str:
    """A folder with everything but weights."""
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine(model: str, monkeypatch: pytest.MonkeyPatch) -> ScriptedEngine:
    return ScriptedEngine(model, monkeypatch)
