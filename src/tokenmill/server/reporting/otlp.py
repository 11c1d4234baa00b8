"""Sends spans to an OTLP receiver, from a thread of its own. Importing it needs the otel extra."""

import logging
import math
import os
import threading
import time
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from tokenmill import __version__
from tokenmill.checks import one_line
from tokenmill.errors import ValidationError
from tokenmill.logs import logger

FLUSH_SECONDS = 3
_SECONDS_BETWEEN_COMPLAINTS = 60


class SpanSender:
    def __init__(self, endpoint: str) -> None:
        library_logger = logging.getLogger("opentelemetry")
        library_logger.handlers, library_logger.propagate = [_Complaints()], False
        logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # its warnings quote clients' headers
        try:
            processor = BatchSpanProcessor(_exporter(endpoint))
        except ValidationError:
            raise
        except (OSError, ValueError) as error:
            raise _refusal(f"Tracing cannot be set up ({one_line(error)}); check the OTEL_ variables.") from None
        resource = Resource.create({SERVICE_NAME: "tokenmill"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)  # that would wait with no bound
        self._provider.add_span_processor(processor)
        self.tracer = self._provider.get_tracer("tokenmill", __version__)

    def close(self) -> None:
        """The library's own flush outlasts its time limit while an exporter retries, so a thread bounds it."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)
        if flush.is_alive():
            logger.warning("The last traces were not taken within %d s; check --otlp-traces-endpoint.", FLUSH_SECONDS)


class _Complaints(logging.Handler):
    """A dead receiver draws a warning for each retry, and a full queue one for each span. One a minute is passed on."""

    _last_time = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING and time.monotonic() - self._last_time > _SECONDS_BETWEEN_COMPLAINTS:
            self._last_time = time.monotonic()
            logger.warning("Traces may be lost; check --otlp-traces-endpoint. OpenTelemetry: %s", record.getMessage())


def _exporter(endpoint: str) -> SpanExporter:
    protocol = _setting("PROTOCOL") or "grpc"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        # The library takes a bare host:port for TLS. vLLM's users write one for a plain receiver.
        is_decided = endpoint.startswith("https://") or _setting("INSECURE") or _setting("CERTIFICATE")
        return over_grpc.OTLPSpanExporter(endpoint, insecure=None if is_decided else True)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        address = urlsplit(endpoint)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise _refusal("With http/protobuf, --otlp-traces-endpoint is a URL; write http://HOST:4318/v1/traces.")
        return over_http.OTLPSpanExporter(
            endpoint if address.path.strip("/") else address._replace(path="/v1/traces").geturl()
        )
    raise _refusal(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL cannot be {protocol!r}; use grpc or http/protobuf.")


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _refusal(message: str) -> ValidationError:
    return ValidationError(message, parameter="otlp_traces_endpoint")
