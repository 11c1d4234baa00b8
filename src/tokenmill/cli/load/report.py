"""A run's figures as a table, and as a file of JSON."""

import argparse
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenmill.cli.load.figures import percentile_name
from tokenmill.cli.load.flags import METRICS
from tokenmill.errors import ValidationError
from tokenmill.logs import printable

_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "total_output_chunks": "Output chunks",
    "max_concurrent_requests": "Peak concurrent requests",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Output tokens in the busiest second",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_LABEL_WIDTH, _CELL_WIDTH = 36, 11
_MAX_CAUSES_SHOWN = 10


def table(figures: Mapping[str, Any], metrics: Sequence[str], percentiles: Sequence[float]) -> Iterator[str]:
    for key, label in _TOTALS.items():
        if figures[key] is not None:
            yield _row(label, [figures[key]])
    if figures["completed"]:
        columns = ["mean", "median", *map(percentile_name, percentiles)]
        yield ""
        yield _row("Milliseconds", columns)
        for metric in metrics:
            yield _row(f"{METRICS[metric]} ({metric.upper()})", [figures[f"{name}_{metric}_ms"] for name in columns])
    if causes := list(figures["failure_causes"].items()):
        yield ""
        yield "Failed, and left out of the figures above:"
        yield from (f"{count:>7}  {printable(cause)}" for cause, count in causes[:_MAX_CAUSES_SHOWN])
        if rest := causes[_MAX_CAUSES_SHOWN:]:
            yield f"{sum(count for _, count in rest):>7}  for other causes, which --save-result lists"


def _row(label: str, cells: Sequence[object]) -> str:
    texts = [f"{cell:.2f}" if isinstance(cell, float) else "-" if cell is None else str(cell) for cell in cells]
    return label.ljust(_LABEL_WIDTH) + "".join(f" {text:>{_CELL_WIDTH}}" for text in texts)


def settings(flags: argparse.Namespace, model: str, num_prompts: int, date: str) -> dict[str, Any]:
    def strict(number: float) -> float | str:
        return "inf" if number == math.inf else number

    return {
        "date": date,
        "endpoint_type": flags.backend,
        "backend": flags.backend,
        "label": flags.label,
        "model_id": model,
        "tokenizer_id": None if flags.skip_tokenizer_init else flags.tokenizer or model,
        "num_prompts": num_prompts,
        "request_rate": strict(flags.request_rate),
        "burstiness": strict(flags.burstiness),
        "max_concurrency": flags.max_concurrency,
    }


def prepare_path(flags: argparse.Namespace, model: str, date: str) -> Path:
    """Where the result will go. It is checked before the run, which may be long."""
    concurrency = f"-concurrency{flags.max_concurrency}" if flags.max_concurrency else ""
    name = f"{flags.label or flags.backend}-{flags.request_rate}qps{concurrency}-{Path(model).name}-{date}.json"
    path = Path(flags.result_dir or "", flags.result_filename or name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not os.path.lexists(path)
        path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise _unwritable(path, error) from None
    return path


def save(path: Path, result: Mapping[str, Any], *, append: bool) -> None:
    try:
        is_mid_line = append and path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")  # as vLLM leaves it
        with path.open("a" if append else "w", encoding="ascii") as file:
            file.write("\n" * is_mid_line + json.dumps(result) + "\n")
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> ValidationError:
    return ValidationError(f"Cannot write {path} ({error.strerror}). Check --result-dir and --result-filename.")
