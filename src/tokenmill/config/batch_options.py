"""The arguments that `run-batch` has beside the server's and the engine's."""

from dataclasses import dataclass

from tokenmill.config import kinds
from tokenmill.config.arguments import Arguments, option
from tokenmill.config.vllm_table import VllmTable


@dataclass(init=False)
class BatchArgs(Arguments):
    description = "an argument of run-batch"
    vllm_options = VllmTable()

    input_file: str = option(
        kinds.TEXT, None, "The requests, one on each line: a path, an http(s) URL, or - for standard input. Required."
    )
    output_file: str = option(
        kinds.TEXT, None, "The results: a path, an http(s) URL to PUT them to, or - for standard output. Required."
    )
    resume: bool = option(kinds.SWITCH, False, "Keep the rows that the output has, and answer the rest.")
    overwrite: bool = option(kinds.SWITCH, False, "Replace an output that exists.")
    output_tmp_dir: str | None = option(
        kinds.TEXT, None, "Where an input from a pipe or a URL, and an output for a URL, are kept. Unset: TMPDIR."
    )
    enable_metrics: bool = option(kinds.SWITCH, False, "Serve Prometheus metrics at --host and --port.")
    url: str | None = option(kinds.TEXT, None, "An older name of --host.")
