"""The answers to arguments that vLLM has and Tokenmill does not.

One that asks for a missing feature is refused. One that cannot change a result here gets a line of notice.
A neutral value, which asks for nothing, passes in silence.
"""

import reprlib
from dataclasses import dataclass
from typing import Any

from tokenmill.config.kinds import Form
from tokenmill.errors import ValidationError
from tokenmill.logs import logger

VLLM_RELEASE = "0.35.0"  # whose interface Tokenmill follows


@dataclass(frozen=True)
class VllmOption:
    refused: bool
    reason: str
    form: Form
    neutral: tuple[Any, ...]  # beside None and empty containers

    def answer(self, name: str, value: Any) -> None:
        if value is None or value in (*self.neutral, {}, [], ()):
            return
        if not self.refused:
            logger.info("%s is ignored: %s.", name, self.reason)
            return
        remedy = f"remove it or pass {self.neutral[0]!r}" if self.neutral else "remove it"
        raise ValidationError(
            f"{name}={reprlib.repr(value)} is not supported: {self.reason}; {remedy}.", parameter=name
        )


class VllmTable(dict[str, VllmOption]):
    """Names come as words of a string or, where they have neutral values (one, or a tuple), as keywords."""

    def refuse(self, reason: str, *, switches: str = "", values: str = "", lists: str = "", **neutral: Any) -> None:
        self._declare(True, reason, switches, values, lists, neutral)

    def ignore(self, reason: str, *, switches: str = "", values: str = "", lists: str = "", **neutral: Any) -> None:
        self._declare(False, reason, switches, values, lists, neutral)

    def _declare(
        self, refused: bool, reason: str, switches: str, values: str, lists: str, neutral: dict[str, Any]
    ) -> None:
        self.update(dict.fromkeys(switches.split(), VllmOption(refused, reason, "switch", (False,))))
        self.update(dict.fromkeys(values.split(), VllmOption(refused, reason, "value", ())))
        self.update(dict.fromkeys(lists.split(), VllmOption(refused, reason, "list", ())))
        for name, given in neutral.items():
            allowed = given if isinstance(given, tuple) else (given,)
            self[name] = VllmOption(refused, reason, "switch" if isinstance(allowed[0], bool) else "value", allowed)
