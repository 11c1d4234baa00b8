"""What the GPU table holds: its models, its workloads, and which of them make a row."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import workloads
from roofline import Lengths

MODELS = Path(__file__).parent / "models"
THROUGHPUT = workloads.batch(256, (100, 1024), (100, 1024))


@dataclass(frozen=True, eq=False)
class Model:
    name: str  # of its folder in MODELS
    title: str
    max_model_len: int  # one for all its rows, since vLLM compiles again for each
    weight_bytes: float = 2
    options: dict = field(default_factory=dict)  # for both engines
    vllm_options: dict = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Variant:
    """A setting of Tokenmill's, which is compared with Tokenmill's default."""

    name: str
    title: str
    options: dict = field(default_factory=dict)
    sampling: dict | None = None
    cache_bytes: int = 2


class Figure(NamedTuple):
    name: str
    title: str
    unit: str = "tokens/s"


class Workload:
    """`run` and `limits` give a value for each of the `figures`."""

    figures: list[Figure]
    is_short = True  # so it is always repeated

    def warm_up(self, worker, sampling):
        self.run(worker, sampling)

    def run(self, worker, sampling):
        raise NotImplementedError

    def limits(self, roofline):
        return [None] * len(self.figures)


@dataclass(eq=False)
class Single(Workload):
    """One request. Its decode rate counts from the first token; with two figures, its prefill rate comes before."""

    figures: list[Figure]
    prompt_tokens: int
    new_tokens: int

    def run(self, worker, sampling):
        return worker.prefill_and_decode_rates(self.prompt_tokens, self.new_tokens, sampling)[-len(self.figures) :]

    def limits(self, roofline):
        lengths = [Lengths(self.prompt_tokens, self.new_tokens)]
        prefill = self.prompt_tokens / roofline.seconds(lengths, decode=False)
        return [prefill, (self.new_tokens - 1) / roofline.seconds(lengths, prefill=False)][-len(self.figures) :]


@dataclass(eq=False)
class Batch(Workload):
    """Requests that arrive at once. The rate counts new tokens, over the time of prefill and decode."""

    figures: list[Figure]
    requests: list
    shared_tokens: int = 0  # a prefix that is put before every prompt
    is_short: bool = True

    def __post_init__(self):
        self.requests = workloads.with_shared_prefix(self.requests, self.shared_tokens)

    def warm_up(self, worker, sampling):
        requests = self.requests if self.is_short else workloads.warm_up(self.requests)
        worker.seconds(workloads.sampled(requests, sampling))

    def run(self, worker, sampling):
        return [worker.batch_rate(workloads.sampled(self.requests, sampling))]

    def limits(self, roofline):
        lengths = [Lengths(len(each["prompt_token_ids"]), each["max_tokens"]) for each in self.requests]
        return [workloads.new_tokens(self.requests) / roofline.seconds(lengths, self.shared_tokens)]


class Conversations(Workload):
    """Long conversations that take their turns together. Gives the first call's seconds, and the later ones' rate."""

    is_short = False

    def __init__(self, figures, count, prompt_tokens, turns, result_range, reply_tokens):
        self.figures = figures
        self._first = workloads.batch(count, (prompt_tokens, prompt_tokens), (reply_tokens, reply_tokens))
        self._results = workloads.tool_results(count, turns, result_range)
        self._new_tokens = turns * workloads.new_tokens(self._first)

    def warm_up(self, worker, sampling):
        self._converse(worker, workloads.sampled(workloads.warm_up(self._first), sampling))

    def run(self, worker, sampling):
        return self._values(self._converse(worker, workloads.sampled(self._first, sampling)))

    def limits(self, roofline):
        calls = [[Lengths(len(each["prompt_token_ids"]), each["max_tokens"]) for each in self._first]]
        for results in self._results:
            calls.append(
                [
                    Lengths(last.prompt + last.new + len(result), last.new, cached=last.prompt + last.new - 1)
                    for last, result in zip(calls[-1], results, strict=True)
                ]
            )
        return self._values([roofline.seconds(lengths) for lengths in calls])

    def _converse(self, worker, requests):
        """The seconds of each call."""
        seconds, replies = worker.generate(requests)
        calls = [seconds]
        for results in self._results:
            requests = workloads.next_turn(requests, replies, results)
            seconds, replies = worker.generate(requests, keep_prefix_cache=True)
            calls.append(seconds)
        return calls

    def _values(self, seconds):
        return [seconds[0], self._new_tokens / sum(seconds[1:])]


@dataclass(eq=False)
class Capacity(Workload):
    """How many tokens Tokenmill's KV cache holds."""

    figures: list[Figure]

    def run(self, worker, sampling):
        return [worker.cache_tokens]


@dataclass(eq=False)
class Start(Workload):
    """From the start of the process to its first token."""

    figures: list[Figure]
    is_cold: bool = False  # with empty kernel caches
    reads_files: bool = False


LLAMA = Model("llama3-8b", "Llama-3-8B", 8192)
QWEN = Model("qwen3-0.6b", "Qwen3-0.6B", 40960)
LLAMA_INT4 = Model("llama3-8b-int4", "Llama-3-8B, 4-bit", 8192, weight_bytes=1 / 2 + 2 / 128)
LLAMA_FP8 = Model("llama3-8b-fp8", "Llama-3-8B, FP8", 8192, weight_bytes=1)
QWEN_EXPERTS = Model("qwen3-30b-a3b", "Qwen3-30B-A3B", 4096)
# For these two, vLLM runs its own Triton kernels, as its defaults need FlashInfer and the CuTe DSL.
QWEN_HYBRID = Model(
    "qwen3.5",
    "Qwen3.5, 9B",
    4096,
    options={"language_model_only": True},
    vllm_options={"gdn_prefill_backend": "triton"},
)
GEMMA = Model(
    "gemma4",
    "Gemma 4, 5B",
    4096,
    # transformers drops that entry as it reads the config, and vLLM would then build narrower heads.
    options={"hf_overrides": {"global_head_dim": 512}},
    vllm_options={"attention_backend": "TRITON_ATTN"},
)

DEFAULT = Variant("default", "")
TOP_P = Variant("top-p", "temperature 0.8, `top_p` 0.95", sampling={"temperature": 0.8, "top_p": 0.95})
FP8_CACHE = Variant("fp8-cache", '`kv_cache_dtype="fp8"`', {"kv_cache_dtype": "fp8"}, cache_bytes=1)
DETERMINISTIC = Variant("deterministic", "`deterministic=True`", {"deterministic": True})

DECODE = Single([Figure("decode", "decode")], 128, 256)
MANY = Batch([Figure("throughput", "throughput")], THROUGHPUT, is_short=False)
AT_ONCE = [
    Batch([Figure(f"{count}-at-once", f"{count} requests at once")], workloads.batch(count, (512, 512), (256, 256)))
    for count in (16, 64)
]
LONG_PROMPT = Single(
    [Figure("long-prefill", "prefill of 8,000 tokens"), Figure("long-decode", "decode after 8,000 tokens")], 8000, 128
)
SHARED_PREFIX = Batch(
    [Figure("shared-prefix", "256 requests on one prefix")], workloads.batch(256, (32, 128), (128, 128)), 2000
)
CONVERSATIONS = Conversations(
    [
        Figure("first-fill", "8 long conversations: first fill", "s"),
        Figure("turns", "8 long conversations: five turns"),
    ],
    count=8,
    prompt_tokens=30_000,
    turns=5,
    result_range=(200, 600),
    reply_tokens=128,
)
CAPACITY = Capacity([Figure("capacity", "the cache's capacity", "tokens")])
COLD_START = Start([Figure("cold-start", "cold start", "s")], is_cold=True)
WARM_START = Start([Figure("warm-start", "warm start", "s")])
FILES_START = Start([Figure("files-start", "warm start on safetensors in the page cache", "s")], reads_files=True)


class Row(NamedTuple):
    name: str  # by which the command line chooses it
    model: Model
    workload: Workload
    variant: Variant = DEFAULT
    vllm_environment: dict | None = None  # where a setting other than its default is the faster

    @property
    def has_peer(self):
        return self.variant is DEFAULT and self.workload is not CAPACITY


ON_REQUEST = "more-quantised"
# In the order in which they run, for each model and engine.
ROWS = [
    *(Row("cold-start", model, COLD_START) for model in (LLAMA, QWEN)),
    *(Row("decode", model, DECODE) for model in (LLAMA, LLAMA_INT4)),
    *(Row("throughput", model, MANY) for model in (LLAMA, QWEN)),
    *(Row("decode", model, DECODE) for model in (QWEN_EXPERTS, QWEN_HYBRID, GEMMA)),
    *(Row("throughput", model, MANY) for model in (QWEN_EXPERTS, QWEN_HYBRID)),
    *(Row("at-once", LLAMA, workload) for workload in AT_ONCE),
    Row("long-prompt", LLAMA, LONG_PROMPT),
    Row("shared-prefix", LLAMA, SHARED_PREFIX),
    Row("conversations", QWEN, CONVERSATIONS),
    Row("conversations", QWEN, CAPACITY),
    Row(ON_REQUEST, LLAMA_INT4, MANY),
    *(Row(ON_REQUEST, LLAMA_FP8, workload) for workload in (DECODE, MANY)),
    *(Row("top-p", model, workload, TOP_P) for model, workload in [(LLAMA, DECODE), (QWEN, DECODE), (QWEN, MANY)]),
    *(Row("warm-start", model, WARM_START) for model in (LLAMA, QWEN)),
    Row("decode", QWEN, DECODE, vllm_environment={"VLLM_USE_V2_MODEL_RUNNER": "0"}),
    Row("files-start", LLAMA, FILES_START),
    *(Row("fp8-cache", QWEN, workload, FP8_CACHE) for workload in (CAPACITY, CONVERSATIONS)),
    *(Row("deterministic", model, workload, DETERMINISTIC) for model in (LLAMA, QWEN) for workload in (DECODE, MANY)),
]
ROW_MODELS = list(dict.fromkeys(row.model for row in ROWS))
