"""The flags of `bench serve`, under the names and defaults of `vllm bench serve`."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any, NoReturn

from tokenmill.config.flags import TAKES_JSON
from tokenmill.errors import ValidationError
from tokenmill.logs import logger

METRICS = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Time between tokens",
    "e2el": "Whole request",
}
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
OWN_LENGTH = -1  # as --custom-output-len: each line of the dataset gives its own
_GOODPUT_METRICS = ("ttft", "tpot", "e2el")
_UNSUPPORTED = (
    "chat-template-kwargs enable-multimodal-chat hf-name hf-output-len hf-split hf-subset lora-assignment lora-modules "
    "no-stream plot-dataset-stats plot-timeline probe-request-rate profile ramp-up-end-rps ramp-up-start-rps "
    "ramp-up-strategy random-batch-size request-id-prefix self-timed sonnet-input-len sonnet-output-len "
    "sonnet-prefix-len tokenizer-mode"
)


def _reader(convert: Callable[[str], Any], requirement: str, holds: Callable[[Any], object]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            if holds(value := convert(text)):
                return value
        except (ValueError, RecursionError):
            pass
        raise argparse.ArgumentTypeError(f"must be {requirement}")  # without the text, as a header may hold a key

    return read


def _split_pair(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name.strip(), value.strip()


def _split_objective(text: str) -> tuple[str, float]:
    metric, milliseconds = text.split(":")
    return metric, float(milliseconds)


_COUNT = _reader(int, "a whole number from 1 to 10,000,000", lambda value: 1 <= value <= 10**7)
_WHOLE = _reader(int, "a whole number from 0 to 10,000,000", lambda value: 0 <= value <= 10**7)
_PORT = _reader(int, "from 1 to 65535", lambda value: 0 < value < 2**16)
_LENGTH_OR_OWN = _reader(int, f"at least 1, or {OWN_LENGTH}", lambda value: value >= 1 or value == OWN_LENGTH)
_POSITIVE = _reader(float, "a number above 0, or inf", lambda value: value > 0)
_SECONDS = _reader(float, "a number of seconds above 0", lambda value: 0 < value < 10**9)
_FINITE = _reader(float, "a number", math.isfinite)
_RATIO = _reader(float, "at least 0 and below 1 (0 gives fixed lengths)", lambda value: 0 <= value < 1)
_OBJECT = _reader(json.loads, "a JSON object, such as '{\"seed\": 1}'", lambda value: isinstance(value, dict))
_PAIR = _reader(_split_pair, "written as NAME=VALUE", lambda pair: pair[0])
_METRIC_LIST = _reader(
    lambda text: [name.strip() for name in text.split(",")],
    f"some of {','.join(METRICS)}, with commas between",
    lambda names: set(names) <= set(METRICS),
)
_PERCENTILES = _reader(
    lambda text: [float(each) for each in text.split(",")],
    "numbers from 0 to 100, with commas between",
    lambda values: all(0 <= value <= 100 for value in values),
)
_OBJECTIVE = _reader(
    _split_objective,
    f"one of {', '.join(_GOODPUT_METRICS)} and its limit in milliseconds, such as ttft:200",
    lambda pair: pair[0] in _GOODPUT_METRICS and pair[1] >= 0,
)


def _value(read: Callable[[str], Any], metavar: str, help: str, default: object = None, **how: Any) -> dict[str, Any]:
    shown = ",".join(map(str, default)) if isinstance(default, list) else default
    help += f" Default: {shown}." if default not in (None, []) else ""
    return {"type": read, "metavar": metavar, "help": help, "default": default, **how}


def _several(read: Callable[[str], Any], metavar: str, help: str) -> dict[str, Any]:
    return _value(read, metavar, help, [], nargs="*", action="extend")


def _choice(choices: list[str], help: str) -> dict[str, Any]:
    return {"choices": choices, "default": choices[0], "help": f"{help} Default: {choices[0]}."}


def _switch(help: str) -> dict[str, Any]:
    return {"action": "store_true", "default": False, "help": help}


_GROUPS: dict[str, dict[str, dict[str, Any]]] = {
    "server": {
        "backend": _choice(["openai", "vllm", "openai-chat"], "openai and vllm ask for completions."),
        "base_url": _value(str, "URL", "The server, with http:// or https://, in place of --host and --port."),
        "host": _value(str, "HOST", "The server's name or address.", "127.0.0.1"),
        "port": _value(_PORT, "PORT", "The server's port.", 8000),
        "endpoint": _value(str, "PATH", "Unset: /v1/completions, or /v1/chat/completions for openai-chat."),
        "model": _value(str, "MODEL", "Unset: the first in /v1/models."),
        "served_model_name": _value(str, "NAME", "The name in requests, where it differs from --model."),
        "header": _several(_PAIR, "NAME=VALUE", "Headers for every request. OPENAI_API_KEY gives the key."),
        "insecure": _switch("Accept any TLS certificate."),
        "ready_check_timeout_sec": _value(_WHOLE, "SECONDS", "Wait this long for a trial request to succeed.", 0),
        "stall_timeout": _value(_SECONDS, "SECONDS", "Waiting requests fail when the server is silent so long.", 300),
    },
    "prompts": {
        "dataset_name": _choice(["random", "sharegpt", "custom"], "Where the prompts come from."),
        "dataset_path": _value(str, "FILE", "ShareGPT's JSON, or for custom, JSON lines that each have a prompt."),
        "num_prompts": _value(_COUNT, "N", "How many requests to send.", 1000),
        "seed": _value(int, "N", "Decides the prompts, their order and the times of arrival.", 0),
        "tokenizer": _value(str, "NAME", "A Hugging Face repository, or a folder. Unset: the model's."),
        "skip_tokenizer_init": _switch("Load no tokenizer, and send random prompts as token ids."),
        "trust_remote_code": _switch("Changes nothing: no code of a repository is run."),
        "input_len": _value(_COUNT, "N", "Replaces --random-input-len."),
        "output_len": _value(_COUNT, "N", "Replaces the output length of any dataset."),
        "random_input_len": _value(_COUNT, "N", "Tokens in a prompt.", 1024),
        "random_output_len": _value(_COUNT, "N", "Tokens in a reply.", 128),
        "random_range_ratio": _value(_RATIO, "R", "Both lengths vary by this share either way.", 0.0),
        "random_prefix_len": _value(_WHOLE, "N", "Further tokens that all prompts begin with.", 0),
        "sharegpt_output_len": _value(_COUNT, "N", "Unset: as long as the recorded answer."),
        "custom_output_len": _value(_LENGTH_OR_OWN, "N", f"With {OWN_LENGTH}, each line's output_tokens.", 256),
        "skip_chat_template": _switch("Send custom prompts for completion as they are written."),
        "disable_shuffle": _switch("Keep the file's order."),
        "no_oversample": _switch("Send fewer requests than --num-prompts rather than repeat the file's prompts."),
    },
    "traffic": {
        "request_rate": _value(_POSITIVE, "R", "Requests that arrive each second; inf is all at once.", math.inf),
        "burstiness": _value(_POSITIVE, "B", "1 gives Poisson arrivals; less is burstier, and inf is even.", 1.0),
        "max_concurrency": _value(_COUNT, "N", "The most requests in flight; the others wait unsent."),
        "num_warmups": _value(_WHOLE, "N", "Send the first request this many times before measuring.", 0),
    },
    "requests": {
        "ignore_eos": _switch("Generate to the full length. Always on for random prompts."),
        **{name: _value(int if name == "top_k" else _FINITE, "X", "Unset: the server's.") for name in SAMPLING},
        "logprobs": _value(_WHOLE, "N", "Ask for this many logprobs with each token."),
        "use_beam_search": _switch("Ask for a beam search, whose width is n or best_of in --extra-body."),
        "extra_body": _value(_OBJECT, TAKES_JSON, "Fields for every request; they replace those of other flags."),
    },
    "report": {
        "percentile_metrics": _value(_METRIC_LIST, "NAMES", "Of ttft, tpot, itl and e2el.", ["ttft", "tpot", "itl"]),
        "metric_percentiles": _value(_PERCENTILES, "P,P", "Reported beside the mean and median.", [99]),
        "goodput": _several(_OBJECTIVE, "METRIC:MS", "Also report the rate of requests within all these limits."),
        "save_result": _switch("Write the figures as JSON. Each flag below, up to --metadata, implies it."),
        "save_detailed": _switch("Include each request's lengths, times and error."),
        "append_result": _switch("Add a line to the file rather than replace it."),
        "result_dir": _value(str, "FOLDER", "Unset: the current folder."),
        "result_filename": _value(str, "NAME", "Unset: made of the label, rate, model and time."),
        "label": _value(str, "TEXT", "Begins the file's name. Unset: the backend."),
        "metadata": _several(_PAIR, "NAME=VALUE", "Further entries for the file."),
        "disable_tqdm": _switch("Show no progress bar."),
    },
}
_DEFAULTS = {name: how["default"] for group in _GROUPS.values() for name, how in group.items()}
_SAVING = ("save_result", "save_detailed", "append_result", "result_dir", "result_filename", "label", "metadata")


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        parser.error(f"{self.option_strings[0]} is a flag of vLLM's benchmark that this one lacks; drop it")


def add_flags(parser: argparse.ArgumentParser) -> None:
    for title, flags in _GROUPS.items():
        group = parser.add_argument_group(title)
        for name, how in flags.items():
            group.add_argument(_spelling(name), **how)
    for name in _UNSUPPORTED.split():
        parser.add_argument(f"--{name}", nargs="*", action=_Refuse, help=argparse.SUPPRESS)


def settle(flags: argparse.Namespace) -> None:
    """Refuses flags that contradict each other, names those that change nothing, and fills in what others imply."""
    given = {name for name, default in _DEFAULTS.items() if getattr(flags, name) != default}
    flags.is_chat = flags.backend == "openai-chat"
    _refuse_contradictions(flags)
    for name, reason in _idle_flags(flags).items():
        if name in given:
            logger.warning("%s changes nothing %s.", _spelling(name), reason)

    if flags.base_url is None:
        host = f"[{flags.host}]" if ":" in flags.host and not flags.host.startswith("[") else flags.host
        flags.base_url = f"http://{host}:{flags.port}"
    flags.endpoint = flags.endpoint or ("/v1/chat/completions" if flags.is_chat else "/v1/completions")
    flags.random_input_len = flags.input_len or flags.random_input_len
    if flags.output_len:
        flags.random_output_len = flags.sharegpt_output_len = flags.custom_output_len = flags.output_len
    flags.ignore_eos |= flags.dataset_name == "random"
    flags.save_result = not given.isdisjoint(_SAVING)


def _refuse_contradictions(flags: argparse.Namespace) -> None:
    dataset = flags.dataset_name
    if dataset == "random" and flags.dataset_path is not None:
        raise ValidationError("Random prompts need no --dataset-path. Pass --dataset-name sharegpt or custom with it.")
    if dataset != "random" and flags.dataset_path is None:
        raise ValidationError(f"--dataset-name {dataset} reads a file. Name it with --dataset-path.")
    if flags.endpoint and not flags.is_chat and flags.endpoint.rstrip("/").endswith("/chat/completions"):
        raise ValidationError(f"{flags.endpoint} takes conversations. Pass --backend openai-chat.")
    if flags.skip_tokenizer_init and flags.tokenizer is not None:
        raise ValidationError("--skip-tokenizer-init leaves --tokenizer unread. Drop one of them.")
    if flags.skip_tokenizer_init and dataset == "random" and flags.is_chat:
        raise ValidationError("Chat takes text, and random text needs a tokenizer. Drop --skip-tokenizer-init.")
    if flags.skip_tokenizer_init and dataset == "sharegpt":
        raise ValidationError("ShareGPT's prompts are chosen by their length in tokens. Drop --skip-tokenizer-init.")


def _idle_flags(flags: argparse.Namespace) -> dict[str, str]:
    dataset = flags.dataset_name
    others = tuple(f"{name}_" for name in ("random", "sharegpt", "custom") if name != dataset)
    unread = [name for name in _DEFAULTS if name.startswith(others)]
    unread += ["disable_shuffle", "no_oversample"] if dataset == "random" else ["input_len"]
    unread += [] if dataset == "custom" else ["skip_chat_template"]
    idle = dict.fromkeys(unread, f"with --dataset-name {dataset}")
    idle["trust_remote_code"] = "here, as no code of a repository is run"
    if flags.is_chat:
        idle["skip_chat_template"] = "for chat, where the server applies the template"
    if dataset == "custom" and (flags.is_chat or flags.skip_chat_template):
        idle["tokenizer"] = "when custom prompts are sent as they are written"
    if flags.base_url is not None:
        idle |= dict.fromkeys(("host", "port"), "beside --base-url")
    if not (flags.base_url or "").lower().startswith("https:"):
        idle["insecure"] = "without an https:// --base-url"
    if flags.request_rate == math.inf:
        idle["burstiness"] = "without --request-rate"
    if flags.input_len and dataset == "random":
        idle["random_input_len"] = "beside --input-len"
    if flags.output_len:
        idle[f"{dataset}_output_len"] = "beside --output-len"
    return idle


def _spelling(name: str) -> str:
    return f"--{name.replace('_', '-')}"
