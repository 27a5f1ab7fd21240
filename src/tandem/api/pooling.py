"""Where a caller's texts become requests for vectors or scores, and what comes back for them."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tandem.api.choice import ChoiceState, Prompt
from tandem.api.front_model import FrontModel
from tandem.api.params import check_integer
from tandem.errors import RequestError
from tandem.messages import Request, Sampling, Update
from tandem.models.pooling import Pooling

if TYPE_CHECKING:
    from tandem.api.prepare import Preparer
    from tandem.text.tokenizer import Tokenizer

MAX_TEXT_CHARACTERS = 4 << 20
_TOKENS_NEAR_A_CUT = 32
_BATCH_CHARACTERS = 1 << 20
_ROWS_AT_ONCE = 128
_QUERY, _DOCUMENT = "{query}", "{document}"


@dataclass(kw_only=True)
class PoolingParams:
    """None leaves a value to the model's files."""

    dimensions: int | None = None
    """Keeps this many, for a model that was trained to put the most in the first."""
    use_activation: bool | None = None
    """Whether a vector is normalised, and a score goes through a sigmoid."""
    truncate_prompt_tokens: int | None = None
    """Cuts a longer input's end off. -1 is the model's limit."""
    prompt_name: str | None = None
    """One of the model's own prefixes, such as "query"."""
    instruction: str | None = None
    """A prefix of the caller's own. For a reranker with a template, the task."""

    def __post_init__(self) -> None:
        for name, least in ("dimensions", 1), ("truncate_prompt_tokens", -1):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, least, 2**31)
        for name, kind in ("use_activation", bool), ("prompt_name", str), ("instruction", str):
            if not isinstance(getattr(self, name), kind | None):
                raise RequestError(f"{name} must be a {kind.__name__}", name)


class PooledChoice(ChoiceState):
    """Its request draws no token, and ends with one update."""

    def __init__(
        self, prompt: Prompt, request: Request, dimensions: int | None, activation: bool
    ) -> None:
        super().__init__(0, prompt, request, frozenset())
        self._dimensions, self._activation = dimensions, activation
        self._vector = b""

    def absorb(self, update: Update) -> None:
        super().absorb(update)
        self._vector = update.vector or b""

    @staticmethod
    def embeddings(choices: Sequence["PooledChoice"]) -> Iterator[np.ndarray]:
        """Those of one call, in float32."""
        for start in range(0, len(choices), _ROWS_AT_ONCE):
            first, *_ = some = choices[start : start + _ROWS_AT_ONCE]
            rows = np.frombuffer(b"".join(choice._vector for choice in some), np.float32)
            rows = rows.reshape(len(some), -1)[:, : first._dimensions]
            if first._activation:
                norms = np.sqrt(np.square(rows, dtype=float).sum(1, keepdims=True))
                rows = rows / np.maximum(norms, 1e-12).astype(np.float32)
            yield from rows

    @property
    def score(self) -> float:
        yes, *no = np.frombuffer(self._vector, np.float32).tolist()
        logit = yes - sum(no)
        return 1 / (1 + math.exp(min(-logit, 700))) if self._activation else logit


class Pooler:
    """May be called from any thread."""

    def __init__(self, model: FrontModel, preparer: "Preparer") -> None:
        self._model, self._preparer = model, preparer
        self._template = lru_cache(16)(self._read_template)

    def embed(
        self, inputs: Sequence[Any], params: PoolingParams, priority: int = 0, salt: Any = None
    ) -> list[PooledChoice]:
        """Each input is a text, or token ids, which are taken as they are."""
        pooling, limit = self._pooling("embed"), self._limit(params)
        dimensions = params.dimensions or pooling.dimensions
        if dimensions and dimensions > (width := self._model.opened.config.hidden_size):
            raise RequestError(f"dimensions is above the model's {width}", "dimensions")
        prefix, inputs = self._prefix(pooling, params), list(map(_unwrapped, inputs))
        texts = self._tokenize([prefix + text for text in inputs if isinstance(text, str)], limit)
        normalise = params.use_activation
        if normalise is None:
            normalise = pooling.normalise or params.dimensions is not None
        choices, request_for = [], self._requests(priority, salt)
        for number, given in enumerate(inputs):
            if isinstance(given, str):
                tokenizer = self._tokenizer
                ids, before, after = next(texts), tokenizer.leading_ids, tokenizer.trailing_ids
            else:
                ids, before, after = self._preparer.checked_ids(given, "input"), [], []
            [ids] = _fitted([ids], len(before + after), limit, params, f"input {number}")
            request = request_for(before + ids + after, 0)
            choices.append(PooledChoice(Prompt(request.token_ids), request, dimensions, normalise))
        return choices

    def score(
        self,
        pairs: Sequence[tuple[str, str]],
        params: PoolingParams,
        priority: int = 0,
        salt: Any = None,
        most_tokens: tuple[int | None, int | None] = (None, None),
    ) -> list[PooledChoice]:
        """Each pair is a query and a document. `most_tokens` cuts them, each on its own."""
        pooling, limit = self._pooling("score"), self._limit(params)
        if params.dimensions:
            raise RequestError("a score has no dimensions", "dimensions")
        if not all(isinstance(text, str) for pair in pairs for text in pair):
            raise RequestError("queries and documents must be strings", "documents")
        prefix, tokenizer = self._prefix(pooling, params), self._tokenizer
        frame, typed = tokenizer.pair_ids, tokenizer.pair_is_typed
        if templated := pooling.mode == "last":
            template = self._template(prefix)
            frame, prefix = [tokenizer.encode(part, False) for part in template], ""
        pairs = [(prefix + query, document) for query, document in pairs]
        distinct = list({text: None for pair in pairs for text in pair})
        tokens = dict(zip(distinct, self._tokenize(distinct, limit), strict=True))
        sigmoid = pooling.sigmoid if params.use_activation is None else params.use_activation
        choices, request_for = [], self._requests(priority, salt)
        for number, pair in enumerate(pairs):
            parts = [tokens[text][:most] for text, most in zip(pair, most_tokens, strict=True)]
            name = f"document {number} with its query"
            query, document = _fitted(parts, sum(map(len, frame)), limit, params, name)
            first = frame[0] + query + frame[1]
            ids = first + document + frame[2]
            if templated:
                texts = [
                    text if len(kept) == len(tokens[text]) else tokenizer.decode(kept)
                    for text, kept in zip(pair, (query, document), strict=True)
                ]
                # Tokens merge across a template's joints, so it is tokenized whole if that fits.
                whole = self._filled(template, texts)
                if len(whole) > limit:
                    _fitted([whole], 0, limit, params, name)
                    whole = whole[: limit - len(frame[2])] + frame[2]
                ids = whole
            request = request_for(ids, len(first) if typed else 0)
            choices.append(PooledChoice(Prompt(ids), request, None, sigmoid))
        return choices

    @property
    def _tokenizer(self) -> "Tokenizer":
        return self._model.require_tokenizer("input")

    def _pooling(self, task: str) -> Pooling:
        self._preparer.require_task(task)
        assert self._model.opened.pooling
        return self._model.opened.pooling

    def _limit(self, params: PoolingParams) -> int:
        params.__post_init__()
        asked, context = params.truncate_prompt_tokens, self._preparer.context
        return asked if asked is not None and 0 <= asked < context else context

    def _prefix(self, pooling: Pooling, params: PoolingParams) -> str:
        if params.prompt_name is None:
            return pooling.default_prompt if params.instruction is None else params.instruction
        if params.instruction is not None:
            raise RequestError("give prompt_name or instruction, not both", "prompt_name")
        if params.prompt_name not in pooling.prompts:
            names = ", ".join(pooling.prompts) or "none"
            message = f"the model has no prompt {params.prompt_name!r:.60}; it has {names}"
            raise RequestError(message, "prompt_name")
        return pooling.prompts[params.prompt_name]

    def _tokenize(self, texts: list[str], limit: int) -> Iterator[list[int]]:
        """Of a long text only the start, which is enough to cut it or to refuse it.

        Tokenizing takes a hundred times the text's memory.
        """
        lower = bool((pooling := self._model.opened.pooling) and pooling.lower_case)
        enough = limit + _TOKENS_NEAR_A_CUT
        count = max(_BATCH_CHARACTERS // (8 * enough), 1)
        for start in range(0, len(texts), count):
            batch = [text.lower() if lower else text for text in texts[start : start + count]]
            starts = self._tokenizer.encode_each([text[: 8 * enough] for text in batch])
            for text, ids in zip(batch, starts, strict=True):
                end = 8 * enough
                while end < len(text) and len(ids) < enough:
                    if min(end := 4 * end, len(text)) > MAX_TEXT_CHARACTERS:
                        message = f"a text is above the limit of {MAX_TEXT_CHARACTERS} characters"
                        raise RequestError(message, "input")
                    ids = self._tokenizer.encode(text[:end], False)
                yield ids

    def _read_template(self, instruction: str) -> list[str]:
        """What stands before, between and after the query and the document."""
        text = self._pooling("score").template
        if text and instruction:
            raise RequestError("this reranker's template has a fixed instruction", "instruction")
        if not text:
            roles = {"system": instruction, "query": _QUERY, "document": _DOCUMENT}
            messages = [{"role": role, "content": said} for role, said in roles.items() if said]
            text = self._model.chat.template.render(messages, add_generation_prompt=False)
        before, query, rest = text.rpartition(_QUERY)
        between, document, after = rest.partition(_DOCUMENT)
        if not (query and document):
            raise RequestError("the model's template has no place for a query and a document")
        return [before, between, after]

    def _filled(self, template: list[str], texts: list[str]) -> list[int]:
        """Markers in the query and the document stay text."""
        whole, literal = template[0], []
        for text, following in zip(texts, template[1:], strict=True):
            literal.append((len(whole), len(whole) + len(text)))
            whole += text + following
        return self._tokenizer.encode(whole, False, literal)

    def _requests(self, priority: int, salt: Any) -> Callable[[list[int], int], Request]:
        check_integer("priority", priority, -(2**63), 2**63 - 1)
        salt, sampling = self._preparer.checked_salt(salt), Sampling()

        def request(ids: list[int], second_text: int) -> Request:
            if not ids:
                raise RequestError("an input has no tokens", "input")
            return Request(
                id=self._preparer.new_id(),
                token_ids=ids,
                prompt_len=len(ids),
                max_tokens=0,
                sampling=sampling,
                second_text=second_text,
                priority=priority,
                cache_salt=salt,
            )

        return request


def paired(queries: Any, documents: Any) -> list[tuple[str, str]]:
    """One query with each document, or each query with its own."""
    queries, documents = (
        x if isinstance(x, list | tuple | np.ndarray) else [x] for x in (queries, documents)
    )
    if len(queries) not in (1, len(documents)):
        message = f"there are {len(documents)} documents, so give one query or as many"
        raise RequestError(message, "queries")
    return list(zip(itertools.cycle(queries), documents))


def _unwrapped(given: Any) -> Any:
    if isinstance(given, Mapping) and given.keys() in ({"prompt"}, {"prompt_token_ids"}):
        [given] = given.values()
    return given


def _fitted(
    parts: list[list[int]], added: int, limit: int, params: PoolingParams, name: str
) -> list[list[int]]:
    """One text or two, which `added` tokens will frame. The longer is cut first."""
    room = limit - added
    if sum(map(len, parts)) <= room:
        return parts
    if params.truncate_prompt_tokens is None:
        raise RequestError(
            f"This model's maximum context length is {limit} tokens, and {name} has more; "
            "shorten it, or set truncate_prompt_tokens to -1",
            "input",
            "context_length_exceeded",
        )
    if room < len(parts):
        message = f"truncate_prompt_tokens leaves no room: the model itself adds {added} tokens"
        raise RequestError(message, "truncate_prompt_tokens")
    if len(parts) == 1:
        return [parts[0][:room]]
    short = int(len(parts[1]) < len(parts[0]))
    kept = min(len(parts[short]), room // 2)
    return [part[: kept if index == short else room - kept] for index, part in enumerate(parts)]
