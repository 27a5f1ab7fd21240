"""JSON bodies in and out."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tandem.errors import RequestError
from tandem.server.errors import ApiError
from tandem.server.options import (
    MAX_BODY_BYTES,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
)
from tandem.text.nesting import nests_deeper

T = TypeVar("T")

encode = msgspec.json.Encoder().encode

# In order: a surrogate pair, a lone surrogate, and an escaped backslash, which starts neither.
_ESCAPE = re.compile(
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})|\\\\"
)
_FIELD_PATH = re.compile(r" - at `\$\.?(.*)`$")
_MISSING_FIELD = re.compile(r"missing required field `(\w+)`")


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(body), status, headers, "application/json")


def data_event(body: Any) -> bytes:
    return b"data: %b\n\n" % encode(body)


def named_event(body: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), encode(body))


async def read_body(request: Request) -> bytes:
    too_large = ApiError(
        413, f"the body is above the limit of {MAX_BODY_BYTES >> 20} MiB", code="request_too_large"
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def parse_body(raw: bytes, shape: type[T]) -> T:
    # Counted before decoding, which holds the GIL and makes an object of every value.
    containers = raw.count(b"{") + raw.count(b"[")
    if containers > MAX_JSON_CONTAINERS or raw.count(b",") > MAX_JSON_VALUES:
        raise RequestError(
            f"the JSON is above the limit of {MAX_JSON_VALUES} commas "
            f"or {MAX_JSON_CONTAINERS} brackets"
        )
    too_deep = RequestError(f"the JSON nests deeper than the limit of {MAX_JSON_DEPTH}")
    try:
        value = _decode(raw)
    except RecursionError:
        raise too_deep from None
    except msgspec.DecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if containers > MAX_JSON_DEPTH and nests_deeper(value, MAX_JSON_DEPTH):
        raise too_deep
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    for name, harmless in getattr(shape, "UNSUPPORTED", {}).items():
        if value.get(name) is not None and value[name] not in harmless:
            raise RequestError(f"{name} is not supported", name, "unsupported_parameter")
    return convert(value, shape)


def convert(value: Any, shape: type[T], where: str = "") -> T:
    """Checks part of a body against a type. `where` is its path, for the error."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        inner = found[1] if (found := _FIELD_PATH.search(str(error))) else ""
        problem = _FIELD_PATH.sub("", str(error))
        missing = found[1] if (found := _MISSING_FIELD.search(problem)) else ""
        path = ".".join(filter(None, [where, inner, missing])).replace(".[", "[")
        raise RequestError(f"{path}: {'is required' if missing else problem}", path) from None


def _decode(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # JavaScript clients cut strings between a character's halves.
        text = raw.decode("utf-8-sig", "replace")
        return msgspec.json.decode(_ESCAPE.sub(lambda m: "\ufffd" if m[1] else m[0], text))
