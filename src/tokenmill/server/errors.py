"""Every failure as a status and a body in vLLM's shape."""

from http import HTTPStatus

import msgspec
from starlette.exceptions import HTTPException

from tokenmill.api.remote import ReplicaLostError
from tokenmill.errors import EngineDeadError, EngineNotReadyError, ValidationError

_MAX_MESSAGE_CHARACTERS = 2000
_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, parameter: str | None = None, kind: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.parameter = parameter
        self.kind = kind or _TYPES.get(status) or HTTPStatus(status).phrase


class StoppedError(EngineDeadError):
    """The engine was ended on purpose, so another server may take the request."""


class ErrorInfo(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int  # the HTTP status


class ErrorBody(msgspec.Struct):
    """An API's shape for errors."""

    @classmethod
    def of(cls, error: ErrorInfo) -> "ErrorBody":
        raise NotImplementedError


class ErrorResponse(ErrorBody):
    error: ErrorInfo

    @classmethod
    def of(cls, error: ErrorInfo) -> "ErrorResponse":
        return cls(error)


def describe(error: Exception) -> ErrorInfo:
    known = _as_api_error(error)
    parameter = known.parameter and _encodable(known.parameter)
    return ErrorInfo(_encodable(str(known)), known.kind, parameter, known.status)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        return ApiError(400, str(error), parameter=error.parameter)
    if isinstance(error, EngineNotReadyError):
        return ApiError(503, str(error))
    if isinstance(error, EngineDeadError):
        return ApiError(503 if isinstance(error, StoppedError | ReplicaLostError) else 500, str(error))
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    return ApiError(500, "The server failed on this request; its log has the cause.")


def _encodable(text: str) -> str:
    """A message may quote a client, whose JSON can spell a lone surrogate."""
    return text[:_MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
