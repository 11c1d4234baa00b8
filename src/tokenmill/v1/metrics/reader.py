"""vLLM's `vllm.v1.metrics.reader`."""

from tokenmill.api.metrics import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
