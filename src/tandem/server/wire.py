"""JSON bodies in and out."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tandem.errors import RequestError
from tandem.server.errors import ApiError
from tandem.server.fields import GenerationBody
from tandem.server.options import (
    MAX_BODY_BYTES,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
)
from tandem.server.unsupported import refuse_unsupported
from tandem.text.nesting import nests_deeper

T = TypeVar("T")

encode = msgspec.json.Encoder().encode

_FIELD_PATH = re.compile(r" - at `\$\.?(.*)`$")
_TOO_DEEP = f"the JSON nests deeper than the limit of {MAX_JSON_DEPTH}"
_MISSING_FIELD = re.compile(r"missing required field `(\w+)`")


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(body), status, headers, "application/json")


def data_event(body: Any) -> bytes:
    return b"data: %b\n\n" % encode(body)


def named_event(body: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), encode(body))


def escape_line_ends(events: bytes) -> bytes:
    """JSON may hold these as they are, but Python's clients would end an event's line there."""
    if not events.isascii():
        for character in "\x85\u2028\u2029":
            events = events.replace(character.encode(), b"\\u%04x" % ord(character))
    return events


async def read_body(request: Request, hold: Callable[[int], None]) -> bytearray:
    """`hold` is told the size of each piece, and may refuse it."""
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        hold(len(chunk))
        body += chunk
        _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"the body is above the limit of {MAX_BODY_BYTES >> 20} MiB"
        raise ApiError(413, message, code="request_too_large")


def parse_body(raw: bytearray, shape: type[T]) -> T:
    # Counted before decoding, which holds the GIL and makes an object of every value.
    containers = raw.count(b"{") + raw.count(b"[")
    if containers > MAX_JSON_CONTAINERS or raw.count(b",") > MAX_JSON_VALUES:
        raise RequestError(
            f"the JSON is above the limit of {MAX_JSON_VALUES} commas "
            f"or {MAX_JSON_CONTAINERS} brackets"
        )
    try:
        value = _decode(raw.decode("utf-8-sig"))
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if containers > MAX_JSON_DEPTH and nests_deeper(value, MAX_JSON_DEPTH):
        raise RequestError(_TOO_DEEP)
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    if issubclass(shape, GenerationBody):
        refuse_unsupported(value, shape.__struct_fields__)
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


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


# Unlike msgspec's, it takes half a surrogate pair, which JavaScript's cut strings can hold.
_decode = json.JSONDecoder(parse_constant=_not_json).decode
