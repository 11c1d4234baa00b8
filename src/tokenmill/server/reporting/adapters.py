"""vllm:lora_requests_info, by which gateways send a request to a server that has its adapter in use."""

import time
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tokenmill.api.remote import RemoteEngine


class AdapterMetrics(Collector):
    """Worked out at each scrape. A choice counts as waiting until its first token."""

    def __init__(self, engine: RemoteEngine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        running: set[str] = set()
        waiting: set[str] = set()
        for progress in self._engine.unfinished_jobs():
            if adapter := progress.request.lora_request:
                (waiting if progress.first_token_time is None else running).add(adapter.lora_name)
        labels = {
            "max_lora": str(self._engine.config.args.max_loras),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        family = Metric("vllm:lora_requests_info", "The adapters in use, as labels. The value is the time.", "gauge")
        family.add_sample(family.name, labels, time.time())
        yield family
