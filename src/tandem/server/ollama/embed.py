"""POST /api/embed, and the older /api/embeddings."""

from typing import Any

from tandem.api.generation import Delta
from tandem.api.pooling import PooledChoice, PoolingParams
from tandem.api.service import Service
from tandem.server.ollama.exchange import durations
from tandem.server.ollama.request import OllamaBody, Options
from tandem.server.pooling import PooledExchange, counted
from tandem.server.wire import convert


class EmbedBody(OllamaBody, kw_only=True):
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: int | None = None

    def empty_answer(self) -> dict[str, Any] | None:
        return None if self.input else {"model": self.model, "embeddings": []}


class OldEmbedBody(OllamaBody, kw_only=True):
    prompt: str | None = None

    def empty_answer(self) -> dict[str, Any] | None:
        return None if self.prompt else {"embedding": []}


class _Embedding(PooledExchange):
    def _embed(
        self, body: OllamaBody, service: Service, texts: list[str], cuts: bool, **params: Any
    ) -> None:
        """Of the options, only the context bears on a vector."""
        self.streaming = False
        asked = convert(body.options or {}, Options, "options").num_ctx or 0
        most = asked if 0 < asked < service.preparer.context else -1
        pooling = PoolingParams(truncate_prompt_tokens=most if cuts else None, **params)
        self.choices = service.pooler.embed(
            counted(texts, "input"), pooling, body.priority or 0, body.cache_salt
        )


class Embed(_Embedding):
    BODY = EmbedBody

    def __init__(self, body: EmbedBody, service: Service, model_name: str) -> None:
        super().__init__(body, service, body.model or model_name)
        texts = [body.input] if isinstance(body.input, str) else body.input or []
        cuts, dimensions = body.truncate is not False, body.dimensions or None
        self._embed(body, service, texts, cuts, dimensions=dimensions, use_activation=True)

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        vectors = [values.tolist() for values in PooledChoice.embeddings(self.choices)]
        return {"model": self.model_name, "embeddings": vectors, **durations(self)}


class OldEmbed(_Embedding):
    """Its vector is normalised only if the model's files say so."""

    BODY = OldEmbedBody

    def __init__(self, body: OldEmbedBody, service: Service, model_name: str) -> None:
        super().__init__(body, service, model_name)
        self._embed(body, service, [body.prompt or ""], cuts=True)

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        return {"embedding": next(PooledChoice.embeddings(self.choices)).tolist()}
