"""What a reply is made of, piece by piece. No piece of text is empty. Thinking comes first, except in harmony."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(slots=True)
class Thinking:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class CallBegun:
    """Only Arguments follow, up to CallEnded. A call that is cut short has no CallEnded, and is the reply's last."""

    index: int
    id: str
    name: str


@dataclass(slots=True)
class Arguments:
    """The pieces join to the start of a JSON object. It is closed if and only if the call ends."""

    text: str
    index: int  # the call's


@dataclass(slots=True)
class CallEnded:
    pass


Piece: TypeAlias = Thinking | Text | CallBegun | Arguments | CallEnded
