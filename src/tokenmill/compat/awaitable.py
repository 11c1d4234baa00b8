"""`get_tokenizer` of vLLM's async engine was once a coroutine, so some servers await its result and others do not."""

import copy
from collections.abc import Generator
from typing import Any


def awaitable(thing: Any) -> Any:
    """Changes `thing`, so that awaiting it gives itself. Its copies and pickles are of the class that it had."""
    plain_class = type(thing)

    def itself(self: Any) -> Generator[None, None, Any]:
        yield from ()
        return self

    def as_plain(self: Any, protocol: int) -> tuple[Any, ...]:
        plain = object.__new__(plain_class)
        vars(plain).update(vars(self))
        return copy.copy, (plain,)

    # transformers writes the name of the class into the files that it saves.
    thing.__class__ = type(plain_class.__name__, (plain_class,), {"__await__": itself, "__reduce_ex__": as_plain})
    return thing
