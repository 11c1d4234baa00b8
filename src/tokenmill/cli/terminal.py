"""Streams a reply to standard output."""

import re
import sys

from tokenmill.api.intake import Request
from tokenmill.api.local import LocalEngine
from tokenmill.api.reply import Reply
from tokenmill.errors import ModelError
from tokenmill.logs import printable
from tokenmill.plan import FinishReason

# Every control character but tab and line feed, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def show(text: str) -> None:
    """Spells control characters out, so that a model cannot move the cursor or write to the clipboard."""
    sys.stdout.write(_CONTROLS.sub(lambda control: printable(control[0]), text))
    sys.stdout.flush()


def stream(engine: LocalEngine, request: Request, pieces: list[str]) -> FinishReason | None:
    """Shows the reply as it comes, and adds it to `pieces`, where the caller finds it after Ctrl-C too."""
    finish_reason = None

    def report(reply: Reply) -> None:
        nonlocal finish_reason
        for choice in reply.take(delta=True).outputs:
            pieces.append(choice.text)
            show(choice.text)
            finish_reason = choice.finish_reason

    try:
        engine.run([request], report, streaming=True)
    finally:
        show("\n")
    if finish_reason == "error":
        raise ModelError("The model's logits held NaN, so the reply is cut short. Try --dtype float32.")
    return finish_reason
