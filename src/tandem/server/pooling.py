"""Embeddings, reranking and scores, in the shapes of OpenAI, Cohere, Jina and vLLM."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta

from tandem.api.generation import Delta
from tandem.api.pooling import PooledChoice, PoolingParams, paired
from tandem.api.service import Service
from tandem.errors import RequestError
from tandem.server.errors import ApiError
from tandem.server.exchange import Exchange
from tandem.server.fields import RequestFields
from tandem.server.options import MAX_POOLED_INPUTS

_Count = Annotated[int, Meta(ge=0)]


class PoolingBody(RequestFields, kw_only=True):
    model: str | None = None
    priority: int | None = None
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    """vLLM's older names for `use_activation`."""
    prompt_name: str | None = None
    instruction: str | None = None
    # vLLM's, at the values that change nothing.
    stream: Literal[False, None] = None
    truncation_side: Literal["right", None] = None
    add_special_tokens: Literal[True, None] = None

    def params(self, dimensions: int | None = None, cuts: bool = False) -> PoolingParams:
        switches = self.use_activation, self.normalize, self.activation
        most = self.truncate_prompt_tokens
        return PoolingParams(
            dimensions=dimensions,
            use_activation=next((on for on in switches if on is not None), None),
            truncate_prompt_tokens=-1 if cuts and most is None else most,
            prompt_name=self.prompt_name,
            instruction=self.instruction,
        )


class EmbeddingsBody(PoolingBody, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64", None] = None
    dimensions: int | None = None
    embed_dtype: Literal["float32", None] = None
    endianness: Literal["native", "little", None] = None


class PairsBody(PoolingBody, kw_only=True):
    max_tokens_per_query: _Count | None = None
    max_tokens_per_doc: _Count | None = None


class Document(RequestFields, forbid_unknown_fields=True):
    text: str


class RerankBody(PairsBody, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: _Count | None = None
    return_documents: bool | None = None


class ScoreBody(PairsBody, kw_only=True):
    """vLLM has had three pairs of names."""

    queries: str | list[str] | None = None
    documents: str | list[str] | None = None
    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_1: str | list[str] | None = None
    data_2: str | list[str] | None = None


class PooledExchange(Exchange):
    """A subclass sets `choices`, and writes `whole`."""

    ID_PREFIX = "pool-"
    grammar_param = "input"
    choices: list[PooledChoice]  # type: ignore[assignment]

    def _never_streams(self, about: Delta | ApiError | None = None) -> bytes:
        raise AssertionError

    events = closing_events = error_events = _never_streams  # type: ignore[assignment]

    def _answer(self, **fields: Any) -> dict[str, Any]:
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        common = {"id": self.id, "object": "list", "created": self.created}
        return common | {"model": self.model_name, **fields, "usage": usage}

    def _score(self, body: PairsBody, service: Service, pairs: Sequence[tuple[str, str]]) -> None:
        most = body.max_tokens_per_query or None, body.max_tokens_per_doc or None
        # Whoever cuts documents, as Cohere does at 4,096 tokens, means them to fit.
        pairs, params = counted(pairs, "documents"), body.params(cuts=bool(most[1]))
        self.choices = service.pooler.score(
            pairs, params, body.priority or 0, body.cache_salt, most
        )


class Embeddings(PooledExchange):
    BODY = EmbeddingsBody

    def __init__(self, body: EmbeddingsBody, service: Service, model_name: str) -> None:
        super().__init__(body, service, model_name)
        given = body.input
        one = isinstance(given, str) or (given and isinstance(given[0], int))
        inputs, params = counted([given] if one else given, "input"), body.params(body.dimensions)
        self.choices = service.pooler.embed(inputs, params, body.priority or 0, body.cache_salt)
        self._base64 = body.encoding_format == "base64"

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        data = []
        for index, values in enumerate(PooledChoice.embeddings(self.choices)):
            written = base64.b64encode(values.data).decode() if self._base64 else values.tolist()
            data.append({"index": index, "object": "embedding", "embedding": written})
        return self._answer(data=data)


class Rerank(PooledExchange):
    BODY = RerankBody

    def __init__(self, body: RerankBody, service: Service, model_name: str) -> None:
        super().__init__(body, service, model_name)
        self._texts = [text if isinstance(text, str) else text.text for text in body.documents]
        self._score(body, service, [(body.query, text) for text in self._texts])
        self._top_n, self._echo = body.top_n or None, body.return_documents is not False

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        scores = enumerate(choice.score for choice in self.choices)
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": self._texts[index]}} if self._echo else {})
            for index, score in sorted(scores, key=lambda scored: -scored[1])[: self._top_n]
        ]
        return self._answer(results=results)


class Score(PooledExchange):
    BODY = ScoreBody

    def __init__(self, body: ScoreBody, service: Service, model_name: str) -> None:
        super().__init__(body, service, model_name)
        queries = [x for x in (body.queries, body.text_1, body.data_1) if x is not None]
        documents = [x for x in (body.documents, body.text_2, body.data_2) if x is not None]
        if len(queries) != 1 or len(documents) != 1:
            raise RequestError("give queries and documents, or text_1 and text_2", "queries")
        self._score(body, service, paired(*queries, *documents))

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        scores = enumerate(choice.score for choice in self.choices)
        return self._answer(data=[{"index": i, "object": "score", "score": s} for i, s in scores])


def counted(inputs: Sequence[Any], name: str) -> Sequence[Any]:
    if not 0 < len(inputs) <= MAX_POOLED_INPUTS:
        raise RequestError(f"{name} must have 1 to {MAX_POOLED_INPUTS} entries", name)
    return inputs
