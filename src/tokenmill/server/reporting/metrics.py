"""The tally in Prometheus's formats, under vLLM's names."""

from collections.abc import Iterator, Sequence

from prometheus_client import REGISTRY, CollectorRegistry, exposition
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tokenmill.api.metrics import ACCEPTED_BY_PLACE, draft_counters
from tokenmill.api.remote import RemoteEngine
from tokenmill.api.replica import Replica
from tokenmill.config.options import EngineArgs
from tokenmill.plan import Limits
from tokenmill.server.reporting.adapters import AdapterMetrics
from tokenmill.server.reporting.histogram import Histogram
from tokenmill.server.reporting.tally import Tally
from tokenmill.server.reporting.throughput import Throughput

_Sample = tuple[str, dict[str, str], float]  # the suffix of its name, its own labels, and its value

_SLEEP_STATES = ("awake", "weights_offloaded", "discard_all")  # by level

# Autoscalers and dashboards that were written for earlier releases of vLLM query these.
_OLDER_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "prefix_cache_queries": "gpu_prefix_cache_queries",
    "prefix_cache_hits": "gpu_prefix_cache_hits",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
}


class Metrics(Collector):
    """Scrapes run on the event loop, as the tally does, so each sees one moment and nothing needs a lock."""

    def __init__(self, engine: RemoteEngine, replicas: Sequence["ReplicaMetrics"]) -> None:
        self._replicas = replicas
        self._registry = CollectorRegistry()
        self._registry.register(self)
        if engine.config.args.enable_lora:
            self._registry.register(AdapterMetrics(engine))
        self._registry.register(REGISTRY)  # this process's memory and files, and whatever --middleware declares

    def exposition(self, accept: str) -> tuple[bytes, str]:
        """The body and its content type, for a request with this Accept header."""
        encode, content_type = exposition.choose_encoder(accept)
        return encode(self._registry), content_type

    def collect(self) -> Iterator[Metric]:
        """The formats allow each name once, with the samples of all replicas under it."""
        for family, *others in zip(*(replica.collect() for replica in self._replicas), strict=True):
            for other in others:
                family.samples += other.samples
            yield family


class ReplicaMetrics:
    def __init__(
        self, replica: Replica, args: EngineArgs, model_name: str, tally: Tally, throughput: Throughput
    ) -> None:
        self._replica = replica
        self._tally = tally
        self._throughput = throughput
        self._labels = {"engine": str(replica.index), "model_name": model_name}
        self._cache_settings = _cache_settings(replica.limits, args)

    def collect(self) -> Iterator[Metric]:
        for name, meaning, level in self._gauges():
            yield from self._families(name, meaning, "gauge", [("", {}, level)])
        for name, meaning, count in self._counters():
            yield from self._families(name, meaning, "counter", [("_total", {}, count)])
        for name, meaning, histogram in self._histograms():
            buckets = histogram.buckets()
            samples: list[_Sample] = [("_bucket", {"le": _label(bound)}, count) for bound, count in buckets]
            samples += [("_count", {}, buckets[-1][1]), ("_sum", {}, histogram.total)]
            yield from self._families(name, meaning, "histogram", samples)
        samples = [("_total", {"finished_reason": reason}, n) for reason, n in self._tally.num_finished.items()]
        yield from self._families("request_success", "Choices that have ended, by reason.", "counter", samples)
        if drafts := self._tally.load.drafts:
            samples = [("_total", {"position": str(place)}, n) for place, n in enumerate(drafts.num_accepted_at)]
            yield from self._families(ACCEPTED_BY_PLACE, "Accepted tokens, by place in the draft.", "counter", samples)
        samples = [("", self._cache_settings, 1)]
        yield from self._families("cache_config_info", "The cache's settings, as labels.", "gauge", samples)
        level = self._replica.outcome.sleep_level
        samples = [("", {"sleep_state": state}, int(level == at)) for at, state in enumerate(_SLEEP_STATES)]
        yield from self._families("engine_sleep_state", "1 for the state that the engine is in.", "gauge", samples)
        up = Metric("tokenmill:replica_up", "1 while the replica serves, and 0 once it has ended.", "gauge")
        up.add_sample(up.name, self._labels, int(self._replica.failure is None))
        yield up

    def _families(self, name: str, meaning: str, kind: str, samples: list[_Sample]) -> Iterator[Metric]:
        family = Metric(f"vllm:{name}", meaning, kind)
        for suffix, labels, value in samples:
            family.add_sample(family.name + suffix, self._labels | labels, value)
        yield family
        if name in _OLDER_NAMES:
            yield from self._families(_OLDER_NAMES[name], f"An older name for {family.name}.", kind, samples)

    def _gauges(self) -> list[tuple[str, str, float]]:
        tally, rates = self._tally, self._throughput
        return [
            ("num_requests_running", "Choices that hold cache blocks.", tally.load.num_running),
            ("num_requests_waiting", "Choices in the queue.", tally.num_waiting),
            ("kv_cache_usage_perc", "The share of cache blocks in use, from 0 to 1.", tally.load.cache_usage),
            ("gpu_prefix_cache_hit_rate", "The share of recent prompt tokens found cached.", tally.recent_hit_rate),
            ("avg_prompt_throughput_toks_per_s", "Over the last interval.", rates.prompt_tokens_per_second),
            ("avg_generation_throughput_toks_per_s", "Over the last interval.", rates.generated_tokens_per_second),
            *(
                (name, "Always 0: blocks are never swapped out.", 0)
                for name in ("num_requests_swapped", "cpu_cache_usage_perc", "cpu_prefix_cache_hit_rate")
            ),
        ]

    def _counters(self) -> list[tuple[str, str, int]]:
        tally = self._tally
        return [
            ("prompt_tokens", "Prompt tokens, cached or computed.", tally.num_prompt_tokens),
            ("generation_tokens", "Generated tokens.", tally.num_generated_tokens),
            ("num_preemptions", "Times that a choice gave up its blocks to another.", tally.load.num_preemptions),
            ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", tally.num_queried_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the prefix cache.", tally.num_cached_tokens),
            *(draft_counters(tally.load.drafts) if tally.load.drafts else ()),
        ]

    def _histograms(self) -> list[tuple[str, str, Histogram]]:
        tally = self._tally
        return [
            ("time_to_first_token_seconds", "From arrival to the first token.", tally.first_token_seconds),
            ("inter_token_latency_seconds", "From one token to the next.", tally.between_tokens_seconds),
            ("request_time_per_output_token_seconds", "A choice's mean time between tokens.", tally.mean_token_seconds),
            ("e2e_request_latency_seconds", "From arrival to the last token.", tally.whole_seconds),
            ("request_queue_time_seconds", "From arrival to the first step.", tally.queue_seconds),
            ("request_inference_time_seconds", "From the first step to the last token.", tally.inference_seconds),
            ("request_prefill_time_seconds", "From the first step to the first token.", tally.prefill_seconds),
            ("request_decode_time_seconds", "From the first token to the last.", tally.decode_seconds),
            ("request_prompt_tokens", "Tokens in a choice's prompt.", tally.prompt_lengths),
            ("request_generation_tokens", "Tokens that a choice generated.", tally.output_lengths),
            ("request_params_max_tokens", "Tokens that a choice was allowed.", tally.allowed_lengths),
            (
                "request_max_num_generation_tokens",
                "Tokens in a request's longest choice.",
                tally.longest_output_lengths,
            ),
            ("request_params_n", "Choices in a request.", tally.choice_counts),
            ("iteration_tokens_total", "Tokens that a step computed.", tally.step_tokens),
        ]


def _label(bound: float) -> str:
    return str(floatToGoString(bound))  # type: ignore[no-untyped-call]


def _cache_settings(limits: Limits, args: EngineArgs) -> dict[str, str]:
    settings = {
        "block_size": limits.block_size,
        "num_gpu_blocks": limits.num_blocks,  # on a CPU too: gateways read the capacity from it
        "num_cpu_blocks": 0,
        "cache_dtype": args.kv_cache_dtype,
        "enable_prefix_caching": limits.prefix_caching,
        "gpu_memory_utilization": args.gpu_memory_utilization,
        "kv_cache_memory_bytes": args.kv_cache_memory_bytes,
        "num_gpu_blocks_override": args.num_gpu_blocks_override,
    }
    return {name: str(value) for name, value in settings.items()}
