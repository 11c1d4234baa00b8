"""The tags between which a model thinks before it answers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tokenmill.text import gemma, harmony


@dataclass(frozen=True)
class ThinkingFormat:
    start: str
    end: str

    @property
    def tags(self) -> tuple[str, ...]:
        """Which a parser must see, where they are special tokens."""
        return self.start, self.end

    @property
    def ends(self) -> tuple[str, ...]:
        """At which a parser takes the thinking to be over."""
        return (self.end,)

    def is_open_after(self, prompt: str) -> bool:
        """Whether the template has begun the thinking, so that the reply will only end it."""
        return prompt.rstrip().endswith(self.start)

    def is_closed_after(self, prompt: str) -> bool:
        """Whether the template has ruled thinking out, by writing an empty pair of tags."""
        return prompt.rstrip().endswith(self.end)

    def spans(self, reply: bytes, *, is_open: bool) -> list[tuple[int, int]]:
        """Where the thinking lies in a reply that has some, tags included."""
        found = re.search("|".join(map(re.escape, self.ends)).encode(), reply)
        return [(0, found.end() if found else len(reply))]


@dataclass(frozen=True)
class GemmaThinking(ThinkingFormat):
    """Gemma 4 may go from its thinking straight to a call, and may open the channel again after an empty one."""

    start: str = f"{gemma.CHANNEL}thought"
    end: str = gemma.CHANNEL_END

    @property
    def tags(self) -> tuple[str, ...]:
        return gemma.CHANNEL, self.end

    @property
    def ends(self) -> tuple[str, ...]:
        return self.end, gemma.CALL

    def is_closed_after(self, prompt: str) -> bool:
        return False


@dataclass(frozen=True)
class Channels(ThinkingFormat):
    """Harmony's. Thinking is a message in the analysis channel, and what follows has a header too."""

    start: str = f"{harmony.CHANNEL}analysis{harmony.MESSAGE}"
    end: str = harmony.END
    is_answer_final: bool = True  # a constraint is on the final channel; otherwise its grammar has its own headers

    @property
    def tags(self) -> tuple[str, ...]:
        return harmony.MARKERS

    def is_closed_after(self, prompt: str) -> bool:
        return not prompt.endswith(harmony.ASSISTANT)

    def spans(self, reply: bytes, *, is_open: bool) -> list[tuple[int, int]]:
        start = re.escape(self.start) + (r"|\A" if is_open else "")
        thought = rf"(?s)({start}).*?({re.escape(self.end)}|\Z)"
        return [found.span() for found in re.finditer(thought.encode(), reply)]


_THINK, _MISTRAL = ThinkingFormat("<think>", "</think>"), ThinkingFormat("[THINK]", "[/THINK]")
CHANNELS, GEMMA = Channels(), GemmaThinking()
# By the names of vLLM's reasoning parsers.
THINKING_FORMATS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "kimi_k2", "olmo3"), _THINK),
    "gemma4": GEMMA,
    "mistral": _MISTRAL,
    "openai_gptoss": CHANNELS,
}


def recognise_thinking(templates: Iterable[str]) -> ThinkingFormat | None:
    text = "".join(templates)
    if harmony.is_taught_by(text):
        return CHANNELS
    return next((each for each in (GEMMA, _THINK, _MISTRAL) if each.end in text), None)
