"""What a protocol must supply: its request as choices, and their deltas as its response."""

import hashlib
import itertools
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from tandem.api.choice import ChoiceState
from tandem.api.generation import Delta, Generation
from tandem.api.service import Service
from tandem.server.errors import ApiError
from tandem.server.fields import RequestFields

_ID_KEY, _ID_NUMBERS = secrets.token_bytes(32), itertools.count()


class Exchange(ABC):
    """One request and its response. The constructor validates and tokenizes, off the event loop."""

    BODY: ClassVar[type[RequestFields]]
    ID_PREFIX: ClassVar[str]
    STREAM_TYPE: ClassVar[str] = "text/event-stream; charset=utf-8"

    choices: list[ChoiceState]
    grammar_param: str
    """The field to name if the grammar fails."""
    generation: Generation
    """Set once the choices are running."""
    arrived_at: float
    """Set with it. Between this and `began_at` the request waited for its model."""

    def __init__(self, body: Any, service: Service, model_name: str) -> None:
        self.id = new_id(self.ID_PREFIX)
        self.created = int(time.time())
        self.began_at = time.monotonic()
        self.model_name = model_name
        self.streaming = bool(body.stream)

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        """The body of a response that is not streamed, from one complete delta per choice."""

    def opening_events(self) -> bytes:
        return b""

    def keep_alive_events(self) -> bytes:
        return b": keep-alive\n\n"

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing_events(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> bytes:
        """For a failure after the stream's 200."""

    @property
    def prompt_tokens(self) -> int:
        return self.generation.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        return self.generation.cached_tokens

    @property
    def output_tokens(self) -> int:
        return self.generation.output_tokens


def new_id(prefix: str) -> str:
    """Cannot be guessed from others. Asking the system for each would give up the GIL."""
    number = next(_ID_NUMBERS).to_bytes(8)
    return prefix + hashlib.blake2s(number, key=_ID_KEY, digest_size=12).hexdigest()
