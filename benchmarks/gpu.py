"""Times Tokenmill and vLLM on one GPU, on random weights. Prints a line of JSON for each figure, then the tables."""

import argparse
import json
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from gpu_engines import OPTIONS, Launcher, ask_card, model_folder
from gpu_results import Results
from gpu_rows import COLD_START, MODELS, ON_REQUEST, ROW_MODELS, ROWS, THROUGHPUT, Start
from roofline import Roofline
from worker import EngineFailed

__all__ = ["MODELS", "OPTIONS", "THROUGHPUT"]  # which the other GPU benchmarks share

ENGINES = ("tokenmill", "vllm")
SHORT_RUNS = 3


def launch_settings(row, engine):
    """Options and environment. Rows with the same share a process."""
    reads_files = isinstance(row.workload, Start) and row.workload.reads_files
    options = row.variant.options | ({"load_format": "auto"} if reads_files else {})
    return options, (engine == "vllm" and row.vllm_environment) or {}


class Series:
    """The rows of one model on one engine, in as few starts as they allow."""

    def __init__(self, engine, rows, launcher, results, args):
        self._engine, self._launcher, self._results, self._args = engine, launcher, results, args
        self._pending = list(rows)
        self._caches_are_warm = False
        self.failures = 0

    def run(self):
        if self._pending[0].workload is COLD_START:
            self._launcher.empty_caches()
        while self._pending:
            settings = launch_settings(self._pending[0], self._engine)
            rows = [row for row in self._pending if launch_settings(row, self._engine) == settings]
            at_stake = rows
            try:
                with self._launcher.started(*settings) as worker:
                    self._record_start(rows, worker)
                    for row in (row for row in rows if not isinstance(row.workload, Start)):
                        at_stake = [row]
                        self._measure(row, worker)
            except (EngineFailed, OSError) as error:
                for row in at_stake:
                    self._record_failure(row, error)

    def _record_start(self, rows, worker):
        """A start counts as warm only after another. If it is the first, a warm row stays pending for the next."""
        for row in rows:
            if isinstance(row.workload, Start) and row.workload.is_cold != self._caches_are_warm:
                self._record(row, worker, [[worker.start_seconds]])
        self._caches_are_warm = True

    def _measure(self, row, worker):
        workload, sampling = row.workload, row.variant.sampling
        count = max(self._args.repeat, SHORT_RUNS) if workload.is_short else self._args.repeat
        workload.warm_up(worker, sampling)
        self._record(row, worker, [workload.run(worker, sampling) for _ in range(count)])

    def _record(self, row, worker, runs):
        self._pending.remove(row)
        config = json.loads((MODELS / row.model.name / "config.json").read_text())
        sizes = {"weight_bytes": row.model.weight_bytes, "cache_bytes": row.variant.cache_bytes}
        limits = row.workload.limits(Roofline(config, self._args.gb_s * 1e9, self._args.tflop_s * 1e12, **sizes))
        for figure, values, limit in zip(row.workload.figures, zip(*runs, strict=True), limits, strict=True):
            if None in values:  # the engine did not say
                continue
            record = self._names(row, figure.name) | {"value": round(statistics.median(values), 2), "unit": figure.unit}
            record |= {"runs": [round(value, 2) for value in values], "limit": limit and round(limit, 2)}
            record |= {"version": worker.version, "card": self._args.card, "at": time.strftime("%F %T", time.gmtime())}
            self._results.add(record)

    def _record_failure(self, row, error):
        self._pending.remove(row)
        self.failures += 1
        print(json.dumps(self._names(row, row.workload.figures[0].name) | {"error": str(error)}), flush=True)

    def _names(self, row, figure):
        return {"model": row.model.name, "figure": figure, "variant": row.variant.name, "engine": self._engine}


def chosen_rows(model, engine, results, args):
    return [
        row
        for row in ROWS
        if row.model is model
        and row.name in args.rows
        and (engine == "tokenmill" or row.has_peer)
        and not (args.keep_caches and row.workload is COLD_START)
        and not (args.resume and results.has(row, engine))
    ]


def measure(results, args):
    """Returns the number of rows that failed."""
    failures, models = 0, {model.name: model for model in ROW_MODELS}
    for model in (models[name] for name in args.models):
        with model_folder(model, args.work) as folder:
            for engine in args.engines:
                if rows := chosen_rows(model, engine, results, args):
                    python = args.vllm_python if engine == "vllm" else sys.executable
                    launcher = Launcher(engine, model, folder, python=python, work=args.work, timeout=args.timeout)
                    series = Series(engine, rows, launcher, results, args)
                    series.run()
                    failures += series.failures
    return failures


def parse_arguments():
    models, rows = [model.name for model in ROW_MODELS], list(dict.fromkeys(row.name for row in ROWS))
    work = Path(tempfile.gettempdir(), "tokenmill-benchmark")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=models, default=models)
    add("--rows", nargs="+", choices=rows, default=set(rows) - {ON_REQUEST}, help=f"by default all but {ON_REQUEST}")
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    add("--vllm-python", default=sys.executable, help="the Python that has vLLM installed")
    add("--repeat", type=int, default=3, help=f"timed runs, for their median; short rows get at least {SHORT_RUNS}")
    add("--keep-caches", action="store_true", help="use the kernel caches at hand; no cold start")
    add("--results", type=Path, help="a JSON file that keeps its figures and gains the new ones")
    add("--resume", action="store_true", help="skip the rows that the results already have")
    add("--gb-s", type=float, default=3191, help="the card's read bandwidth; by default an H100's")
    add("--tflop-s", type=float, default=799, help="its peak in 16-bit matmuls; by default an H100's")
    add("--timeout", type=float, default=200, help="seconds for a start or a run, after which the engine is killed")
    add("--work", type=Path, default=work, help="for the cold starts' caches, and for a while 16 GB of weights")
    args = parser.parse_args()
    args.work, args.card = args.work.resolve(), ask_card("name")
    return args


def main():
    args = parse_arguments()
    results = Results(args.results)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engine ends, and the tables are printed
    try:
        failures = measure(results, args)
    finally:
        print(f"\n{results.tables()}", flush=True)
    sys.exit(f"{failures} rows failed; their lines above say why." if failures else 0)


if __name__ == "__main__":
    main()
