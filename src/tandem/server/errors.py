"""Refusals, in the shapes that OpenAI's and Anthropic's clients expect."""

import logging
from collections.abc import Mapping
from typing import Any

from tandem.errors import EngineError, RequestError
from tandem.text.tokenizer import well_formed

log = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = well_formed(message)
        self.type = _TYPES.get(status, "invalid_request_error")
        self.param = param
        self.code = code
        self.headers = headers or {}

    def openai_body(self) -> dict[str, Any]:
        details = {"type": self.type, "param": self.param, "code": self.code}
        return {"error": {"message": self.message, **details}}

    def anthropic_body(self) -> dict[str, Any]:
        return {"type": "error", "error": {"type": self.type, "message": self.message}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.param, error.code)
    if isinstance(error, EngineError):
        return ApiError(503, str(error), code="engine_unavailable", headers={"Retry-After": "5"})
    log.error("A request met a bug in Tandem", exc_info=error)
    return ApiError(500, "an internal error, which the server's log describes")
