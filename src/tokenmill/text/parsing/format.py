"""How a family of models writes calls. A format reads them, and gives the grammar that allows only valid ones."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence

from tokenmill.text.grammar.lark import Tag, pattern, quoted
from tokenmill.text.grammar.schema import MAX_WHITESPACE
from tokenmill.text.parsing.calls import Calls
from tokenmill.text.parsing.grammar import CallRules
from tokenmill.text.parsing.scanner import Reading
from tokenmill.text.parsing.tool import Tool


class CallFormat(ABC):
    triggers: tuple[str, ...] = ()  # which begin calls anywhere in an answer
    openers: tuple[str, ...] = ()  # which may begin calls at its start, or right after others
    other_tags: tuple[str, ...] = ()  # which `read` must see too, where they are special tokens
    reply_ends: tuple[str, ...] = ()  # tokens that end a reply with calls, whether or not the checkpoint says so
    separator: str = ""  # between two calls, in the grammar

    @abstractmethod
    def is_taught_by(self, template: str) -> bool: ...

    @abstractmethod
    def read(self, calls: Calls) -> Reading[None]:
        """Starts at a trigger or an opener, and must read that at least."""

    @abstractmethod
    def only_calls(self, rules: CallRules, tools: Sequence[Tool], parallel: bool) -> str:
        """An expression for a reply of one call, or if `parallel` of several."""

    @abstractmethod
    def text_or_calls(self, rules: CallRules, tools: Sequence[Tool], parallel: bool) -> str:
        """An expression for any reply in which every call that `read` would find is valid."""

    def answer(self, rules: CallRules, text: str) -> str:
        """An expression for a reply with no call, whose text is the expression `text`."""
        return text

    def new_id(self) -> str:
        return f"call_{uuid.uuid4().hex[:24]}"


class TaggedFormat(CallFormat):
    """Every call comes after a trigger."""

    @abstractmethod
    def after_triggers(self, rules: CallRules, tools: Sequence[Tool], parallel: bool) -> list[str]:
        """An expression for what follows each of the triggers."""

    def only_calls(self, rules: CallRules, tools: Sequence[Tool], parallel: bool) -> str:
        call = rules.named(f"{rules.literal(self.triggers[0])} {self.after_triggers(rules, tools, parallel)[0]}")
        return f"{call} ({rules.literal(self.separator)} {call})*" if parallel else call

    def text_or_calls(self, rules: CallRules, tools: Sequence[Tool], parallel: bool) -> str:
        bodies = zip(self.triggers, self.after_triggers(rules, tools, parallel), strict=True)
        return rules.text_with([Tag(trigger, trigger, body, "") for trigger, body in bodies], only_one=not parallel)


class BareFormat(CallFormat):
    """Calls need no trigger, so only the tool's name tells them from text. Under a grammar they open the answer."""

    brackets: tuple[str, str] = ("", "")  # around all the calls

    @abstractmethod
    def head(self, name: str) -> str:
        """A call up to just past its name."""

    @abstractmethod
    def opening(self, name: str, blanks: str) -> str:
        """A regex for every spelling of the bracket and the first head that `read` takes. Both are regexes."""

    @abstractmethod
    def after_head(self, rules: CallRules, tool: Tool) -> str: ...

    def only_calls(self, rules: CallRules, tools: Sequence[Tool], parallel: bool) -> str:
        rests = {tool.name: self.after_head(rules, tool) for tool in tools}
        return self._wrapped(rules, self._call(rules, rests, self.brackets[0]), self._call(rules, rests), parallel)

    def text_or_calls(self, rules: CallRules, tools: Sequence[Tool], parallel: bool) -> str:
        # The lexer never goes back, so an opening must be one terminal to outlast the free text that it starts as.
        rests = {tool.name: self.after_head(rules, tool) for tool in tools}
        few, many = rf"[ \t\r\n]{{0,{MAX_WHITESPACE}}}", r"[ \t\r\n]*"
        first = rules.either(f"{pattern(few + self.opening(re.escape(n), few))} {rest}" for n, rest in rests.items())
        openings = [self.opening(f"({'|'.join(map(re.escape, rests))})", many), *map(re.escape, self.triggers)]
        text = rules.terminal(f"ANY_TEXT & ~({pattern(many + '(' + '|'.join(openings) + ')')} ANY_TEXT)")
        return f"{text} | {self._wrapped(rules, first, self._call(rules, rests), parallel)}"

    def _call(self, rules: CallRules, rests: dict[str, str], before: str = "") -> str:
        return rules.either(f"{quoted(before + self.head(name))} {rest}" for name, rest in rests.items())

    def _wrapped(self, rules: CallRules, first: str, later: str, parallel: bool) -> str:
        more = f"({quoted(self.separator)} {later})*" if parallel else ""
        before, after = rules.optional_tag(*self.triggers), rules.optional_tag(*self.other_tags)
        return f"{before} {first} {more} {quoted(self.brackets[1])} {after}"
