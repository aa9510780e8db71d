"""Errors in OpenAI's form."""

import sys
import traceback
from typing import Any

from nibble_models.errors import ModelError, PromptError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_CHARACTERS = 1000  # A message may quote the request.


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_MAX_CHARACTERS].encode(errors="replace").decode())
        self.status, self.param, self.code = status, param and param[:_MAX_CHARACTERS], code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ModelError):
        return ApiError(400 if isinstance(error, PromptError) else 500, str(error))
    log_fault(error)
    return ApiError(500, f"the server failed with a {type(error).__name__}")


def log_fault(error: Exception) -> None:
    """Without the error's message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    print(f"Unexpected {type(error).__name__} at:\n{frames}", end="", file=sys.stderr)
