"""The errors that Tokenmill raises on purpose. Each message is one line: the cause, then the remedy."""


class TokenmillError(Exception):
    """Base of every error below."""


class ValidationError(TokenmillError, ValueError):
    """A prompt, a sampling parameter or an engine argument cannot be used."""

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class ModelError(TokenmillError, ValueError):
    """The model cannot be found, read or run."""


class CapacityError(TokenmillError, ValueError):
    """The model and its cache do not fit in memory with these arguments."""


class DeviceError(TokenmillError, RuntimeError):
    """The device cannot be used."""


class EngineDeadError(TokenmillError, RuntimeError):
    """The engine's process has ended, has stopped making progress, or was shut down."""


class EngineNotReadyError(TokenmillError, RuntimeError):
    """The engine is asleep, or its weights are incomplete or being replaced."""


def named(name: str) -> type[TokenmillError]:
    """For an error that has crossed from another process."""
    return next((kind for kind in TokenmillError.__subclasses__() if kind.__name__ == name), EngineDeadError)
