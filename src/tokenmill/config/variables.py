"""Every environment variable that Tokenmill reads, and a notice for those that are set to no effect."""

import difflib
import os
import re

from tokenmill import logs
from tokenmill.config import kinds
from tokenmill.config.environment import has_unknown_word, setting
from tokenmill.errors import ValidationError
from tokenmill.logs import logger

# Each is read as TOKENMILL_<name>, else as VLLM_<name>. The reference pages print these tables.
ENGINE_VARIABLES = {
    "LOGGING_LEVEL": "`DEBUG`, `INFO` (the default), `WARNING`, `ERROR` or `CRITICAL`. Lines go to stderr.",
    "CONFIGURE_LOGGING": "`0` leaves the `tokenmill` logger to your own logging configuration.",
    "LOGGING_CONFIG_PATH": "A JSON file for `logging.config.dictConfig`, in place of the default handler. "
    "What it says of the `vllm` logger applies to `tokenmill`.",
    "ALLOW_LONG_MAX_MODEL_LEN": "`1` lets `max_model_len` exceed the context of a model with rotary positions.",
    "BATCH_INVARIANT": "`1` makes `deterministic=True` the default.",
    "CPU_KVCACHE_SPACE": "The size of the KV cache on a CPU, in GiB.",
    "NUM_THREADS": "CPU threads, of each rank or replica. Unset: one for each physical core, within the affinity mask "
    "and CPU quota, shared out among them.",
    "HOST_IP": "On a machine of a Ray cluster, the address at which the others reach it. Unset: Ray's for it.",
    "CACHE_ROOT": "Where compiled GPU kernels and the stand-in of `as-vllm` are kept. "
    "Unset: `tokenmill` in `XDG_CACHE_HOME` or `~/.cache`.",
    "USE_MODELSCOPE": "Nothing is downloaded from ModelScope. With `1`, a model that is not a folder is refused, since "
    "its name may mean another model on the Hugging Face Hub.",
    "NO_USAGE_STATS": "Accepted. Tokenmill sends no usage statistics either way.",
}
SERVER_VARIABLES = {
    "API_KEY": "The key, where `api-key` is neither a flag nor in the file. Set but empty, it stops the start.",
    "HTTP_TIMEOUT_KEEP_ALIVE": "Seconds for which an idle connection stays open. Unset: 5.",
    "LOG_STATS_INTERVAL": "Seconds between lines of statistics under load. Unset: 10.",
    "ENGINE_ITERATION_TIMEOUT_S": "Seconds without a step, while there is work, after which the engine counts as dead. "
    "Unset: 60 on a GPU, 600 on a CPU. With ranks it holds offline too.",
    "ALLOW_RUNTIME_LORA_UPDATING": "`1` adds `POST /v1/load_lora_adapter` and `/v1/unload_lora_adapter`.",
    "SERVER_DEV_MODE": "`1` adds `POST /reset_prefix_cache` and the routes for [training loops](training.md).",
}
SWITCHES = (
    *("CONFIGURE_LOGGING", "ALLOW_LONG_MAX_MODEL_LEN", "BATCH_INVARIANT", "USE_MODELSCOPE"),
    *("ALLOW_RUNTIME_LORA_UPDATING", "SERVER_DEV_MODE"),
)
_PREFIXES = ("TOKENMILL_", "VLLM_")
# Kubernetes sets these for a service called vllm or tokenmill.
_SERVICE_LINK = re.compile(r"(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP)\w*)")


def check_environment() -> None:
    """Called where an engine is asked for, and so not again in the engine's own process."""
    logs.report_configuration()
    for name in filter(has_unknown_word, SWITCHES):
        logger.warning("TOKENMILL_%s (or VLLM_) is %r, which counts as on; set it to 1 or 0.", name, setting(name))
    known = ENGINE_VARIABLES | SERVER_VARIABLES
    idle = []
    for variable, value in sorted(os.environ.items()):
        name = variable.partition("_")[2]
        if not variable.startswith(_PREFIXES) or name in known or not value:
            continue
        if _SERVICE_LINK.fullmatch(name) or value.startswith("tcp://"):
            continue
        if nearest := difflib.get_close_matches(name, known, 1, 0.85):
            logger.warning("%s is ignored; did you mean %s?", variable, variable.removesuffix(name) + nearest[0])
        else:
            idle.append(variable)
    if idle:
        logger.info("These environment variables change nothing here: %s.", ", ".join(idle))


def api_keys() -> list[str]:
    key = setting("API_KEY")
    if key is None and not any(f"{prefix}API_KEY" in os.environ for prefix in _PREFIXES):
        return []
    try:
        return list(kinds.KEYS.normalise(key or ""))
    except ValueError:
        raise ValidationError(
            "TOKENMILL_API_KEY (or VLLM_) is empty or not printable; set it to a key, or unset it to ask for none.",
            parameter="api_key",
        ) from None
