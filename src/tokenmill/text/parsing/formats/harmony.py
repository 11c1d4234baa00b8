"""gpt-oss: a call is a message to functions.NAME, with the recipient before or after the channel."""

import re
from collections.abc import Sequence

from tokenmill.text import harmony
from tokenmill.text.grammar.writing import final_header, json_label
from tokenmill.text.harmony import ASSISTANT, CHANNEL, END, FUNCTIONS, MESSAGE, REPLY_ENDS, START
from tokenmill.text.parsing.calls import Calls
from tokenmill.text.parsing.format import CallFormat
from tokenmill.text.parsing.grammar import CallRules
from tokenmill.text.parsing.scanner import MismatchError, Reading, Scanner
from tokenmill.text.parsing.tool import NAME_CHARACTERS, Tool

HEADER_STARTS = (START, CHANNEL, harmony.CONSTRAIN, MESSAGE, "to=")
_RECIPIENT = re.compile(f"to=({NAME_CHARACTERS}+)")


def read_header(scanner: Scanner) -> Reading[str | None]:
    """Up to a message's text. None if the message ends first."""
    parts: list[str] = []
    yield from scanner.until((MESSAGE, END, *REPLY_ENDS), parts.append)
    return "".join(parts) if (yield from scanner.take(MESSAGE)) else None


class Harmony(CallFormat):
    """The model ends its reply with its first call, so a grammar allows no second."""

    other_tags = harmony.MARKERS

    def is_taught_by(self, template: str) -> bool:
        return harmony.is_taught_by(template)

    def read(self, calls: Calls) -> Reading[None]:
        if not (recipient := _RECIPIENT.search((yield from read_header(calls.scanner)) or "")):
            raise MismatchError
        yield from calls.begin_with_object(calls.tool(recipient[1].removeprefix(FUNCTIONS)))
        calls.end()

    def only_calls(self, rules: CallRules, tools: Sequence[Tool], parallel: bool) -> str:
        channel, rest = f"{CHANNEL}commentary", f"{json_label(rules)} {rules.literal(MESSAGE)}"

        def call(tool: Tool) -> str:
            recipient = f" to={FUNCTIONS}{tool.name}"
            header = rules.either(map(rules.literal, (channel + recipient, recipient + channel)))
            return f"{header} {rest} {rules.json(tool.schema)}"

        return rules.either(map(call, tools))

    def text_or_calls(self, rules: CallRules, tools: Sequence[Tool], parallel: bool) -> str:
        preamble = (
            f"{rules.literal(f'{CHANNEL}commentary{MESSAGE}')} {rules.text_up_to(END)} {rules.literal(ASSISTANT)}"
        )
        return f"({preamble})? ({self.only_calls(rules, tools, parallel)} | {self.answer(rules, 'ANY_TEXT')})"

    def answer(self, rules: CallRules, text: str) -> str:
        return f"{final_header(rules)} {text}"
