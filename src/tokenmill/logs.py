"""What Tokenmill says while it works: log lines and progress bars, both on stderr."""

import logging
import sys
import warnings
from typing import TYPE_CHECKING, Any

from tokenmill.config.environment import setting, switch

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger("tokenmill")


def printable(text: str) -> str:
    """Spell out line breaks and terminal escapes, so that a user's text cannot pass for a line of ours."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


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


def _configure() -> None:
    logger.addFilter(_keep_to_one_line)
    if not switch("CONFIGURE_LOGGING", default=True):
        return
    logger.addHandler(_StderrHandler())
    logger.propagate = False
    level = (setting("LOGGING_LEVEL") or "INFO").upper()
    try:
        logger.setLevel(level)
    except ValueError:
        logger.setLevel(logging.INFO)
        logger.warning("TOKENMILL_LOGGING_LEVEL (or VLLM_) is %r; use DEBUG, INFO, WARNING, ERROR or CRITICAL.", level)


_configure()
