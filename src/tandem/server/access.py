"""Who may use the server: API keys, and which web pages may call it from a browser."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence

from starlette.datastructures import Headers

from tandem.server.errors import ApiError
from tandem.server.options import ServerOptions


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def check_api_key(headers: Headers, keys: Sequence[str]) -> None:
    if not keys:
        return
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    # Digests have one length, so the time taken says nothing of a key's length either.
    matches = [
        hmac.compare_digest(_digest(given.encode("latin-1")), _digest(key.encode()))
        for given in offered
        for key in keys
    ]
    if not any(matches):
        raise ApiError(
            401,
            "send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )


def check_origin(headers: Headers, options: ServerOptions) -> None:
    """CORS only hides the answer from a foreign page. This keeps it from starting work at all."""
    origin = headers.get("origin")
    if origin is None or origin in options.allowed_origins or "*" in options.allowed_origins:
        return
    host = headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    # A page can point its own domain at 127.0.0.1, and so pass for ours.
    rebound = is_loopback(options.host) and not is_loopback(name) and not options.api_keys
    if origin.partition("://")[2] != host or rebound:
        raise ApiError(
            403,
            f"pages from {origin[:200]} may not call this server; see --allowed-origins",
            code="origin_not_allowed",
        )


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
