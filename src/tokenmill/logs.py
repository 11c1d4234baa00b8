"""What Tokenmill says while it works: log lines and progress bars, both on stderr."""

import json
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.config.environment import setting, switch
from tokenmill.errors import ValidationError

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger("tokenmill")
_LEVELS = ("DEBUG", "INFO", "WARNING", "WARN", "ERROR", "CRITICAL", "FATAL")


def printable(text: str) -> str:
    """Spell out line breaks and terminal escapes, so that a user's text cannot pass for a line of ours."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def amount(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


def prepare_progress_bars() -> None:
    """Import tqdm without its warning in a notebook that lacks ipywidgets. Call it before any library that has bars."""
    from tqdm import TqdmWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TqdmWarning)
        import tqdm.auto  # noqa: F401


def progress_bar(*, total: int | None, description: str, unit: str, enabled: bool = True) -> "tqdm[Any]":
    """A widget in a notebook that has ipywidgets, and a line of text elsewhere."""
    prepare_progress_bars()
    from tqdm.auto import tqdm

    # A log file keeps every redraw, so it gets few.
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        total=total,
        desc=printable(description),
        unit=unit,
        unit_scale=unit == "B",
        disable=not enabled,
        dynamic_ncols=True,
        miniters=1,
        mininterval=0.1 if watched else 10.0,
    )


class _StderrHandler(logging.Handler):
    """Looks sys.stderr up for each line, since notebooks replace it, and writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        try:
            tqdm.write(f"tokenmill: {level}{self.format(record)}", file=sys.stderr)
        except Exception:
            self.handleError(record)


def _keep_to_one_line(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


def set_level(level: str) -> None:
    """For this process and, through the environment, for the engine's."""
    os.environ["TOKENMILL_LOGGING_LEVEL"] = level
    logger.setLevel(level.upper())


def report_configuration() -> None:
    """Says what was wrong with the logging variables. An import must not fail, and would say it in every process."""
    if _file_fault is not None:
        raise ValidationError(f"TOKENMILL_LOGGING_CONFIG_PATH (or VLLM_) {printable(_file_fault)}.")
    if (level := _level()) not in _LEVELS:
        logger.warning("TOKENMILL_LOGGING_LEVEL (or VLLM_) is %r; use DEBUG, INFO, WARNING, ERROR or CRITICAL.", level)


def _level() -> str:
    return (setting("LOGGING_LEVEL") or "INFO").upper()


def _apply_file(path: str) -> None:
    """A file that was written for vLLM names its logger, its formatters and their field `fileinfo`."""
    from logging.config import dictConfig

    config = {"disable_existing_loggers": False} | json.loads(Path(path).expanduser().read_bytes())
    if "vllm" in config.get("loggers", {}):
        config["loggers"].setdefault(logger.name, config["loggers"].pop("vllm"))
    for formatter in config.get("formatters", {}).values():
        for key in ("class", "()"):
            if formatter.get(key, "").startswith("vllm."):
                del formatter[key]
        if "format" in formatter:
            formatter["format"] = formatter["format"].replace("%(fileinfo)", "%(filename)")
    dictConfig(config)


def _configure() -> str | None:
    """Returns what is wrong with the file of the logging configuration, if anything is."""
    logger.addFilter(_keep_to_one_line)
    path, fault = setting("LOGGING_CONFIG_PATH"), None
    if not switch("CONFIGURE_LOGGING", default=True):
        return path and "is set while CONFIGURE_LOGGING is 0; unset one of them"
    if path is not None:
        try:
            _apply_file(path)
        except Exception as error:  # the file may name any class, with errors of its own
            cause = f"{error}: {error.__cause__}" if error.__cause__ else error
            fault = f"names {path!r}, which cannot be used ({cause}); name UTF-8 JSON for logging.config.dictConfig"
    if path is None or fault is not None:
        logger.addHandler(_StderrHandler())
        logger.propagate = False
    if path is None or setting("LOGGING_LEVEL"):
        logger.setLevel(_level() if _level() in _LEVELS else logging.INFO)
    return fault


_file_fault = _configure()
