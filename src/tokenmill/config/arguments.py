"""What the engine's and the server's arguments share: a table of typed options, each checked when it is set."""

import copy
import dataclasses
import difflib
import functools
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenmill import checks
from tokenmill.config.kinds import Form, Kind
from tokenmill.config.vllm_table import VllmTable
from tokenmill.errors import ValidationError


@dataclass(frozen=True)
class Option:
    kind: Kind
    default: Any
    help: str
    secret: bool  # its value is never printed

    def checked(self, name: str, value: Any) -> Any:
        if value is None:
            return copy.copy(self.default)
        try:
            return self.kind.normalise(value)
        except (TypeError, ValueError, RecursionError):
            if self.secret:
                raise ValidationError(f"{name} must be {self.kind.description}.", parameter=name) from None
            raise checks.refusal(name, self.kind.description, value) from None


def option(kind: Kind, default: Any, help: str, *, secret: bool = False) -> Any:
    metadata = {"option": Option(kind, default, help, secret)}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, repr=not secret, metadata=metadata)
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


@dataclass(init=False)
class Arguments:
    """A subclass is a dataclass whose fields are made by `option`. None stands for the default."""

    description: ClassVar[str]  # completes "<name> is not ..."
    vllm_options: ClassVar[VllmTable]  # the names that vLLM has beside these

    def __init__(self, /, **keywords: Any) -> None:
        for name, value in (dict.fromkeys(self.options()) | keywords).items():
            setattr(self, name, value)

    @classmethod
    @functools.cache  # every assignment asks
    def options(cls) -> dict[str, Option]:
        return {field.name: field.metadata["option"] for field in dataclasses.fields(cls)}

    @classmethod
    def names(cls) -> set[str]:
        """Every name that gets an answer."""
        return cls.options().keys() | cls.vllm_options.keys()

    @classmethod
    def forms(cls) -> dict[str, Form]:
        ours = {name: option.kind.form for name, option in cls.options().items()}
        return ours | {name: option.form for name, option in cls.vllm_options.items()}

    def __setattr__(self, name: str, value: Any) -> None:
        options = self.options()
        if name in options:
            super().__setattr__(name, options[name].checked(name, value))
        elif name in self.vllm_options:
            self.vllm_options[name].answer(name, value)
        else:
            nearest = difflib.get_close_matches(name, options, 1, 0.8) or difflib.get_close_matches(
                name, self.names(), 1
            )
            remedy = f"did you mean {nearest[0]!r}?" if nearest else "remove it."
            raise ValidationError(f"{name!r} is not {self.description}; {remedy}", parameter=name)
