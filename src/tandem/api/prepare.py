"""The one place where a caller's prompt and parameters become checked requests."""

import copy
import functools
import itertools
import random
import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tandem.api.choice import ChoiceState, Prompt
from tandem.api.front_model import FrontModel
from tandem.api.params import (
    MAX_LABELS,
    SamplingParams,
    bad_words,
    check_integer,
    check_params,
    stop_strings,
)
from tandem.errors import RequestError
from tandem.messages import AdapterRef, EngineInfo, Request, Sampling

if TYPE_CHECKING:
    from tandem.images.photo import Photo
    from tandem.text.turns import TurnCache

T = TypeVar("T")

_GREEDY_BELOW = 1e-5
# The likeliest token always holds more than this, and float32 cannot hold much smaller values.
_LEAST_TOP_P = 1e-7
_LARGEST_BIAS = 100
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_MAX_SALT_LENGTH = 1024
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt", "multi_modal_data"}
_SLICE = 1 << 17
_TOKENS_ADDED_BY_A_CUT = 32
_TASKS = {
    "generate": ("a model that generates text", "/v1/chat/completions or LLM.chat"),
    "embed": ("an embedding model", "/v1/embeddings or LLM.embed"),
    "score": ("a reranker", "/v1/rerank or LLM.score"),
}


class Preparer:
    """May be called from any thread."""

    def __init__(self, model: FrontModel, info: EngineInfo) -> None:
        self.model = model
        self.context = info.max_model_len
        self._vocab_size = info.vocab_size
        self._ids = itertools.count()
        self._epoch = ""
        self._seeds = random.Random(model.options.seed)
        self._adapter: AdapterRef | None = None

    def for_adapter(self, model: FrontModel, adapter: AdapterRef) -> "Preparer":
        """It draws on the same ids and seeds."""
        own = copy.copy(self)
        own.model, own._adapter = model, adapter
        return own

    def request(self, given: Any, params: SamplingParams, priority: int = 0) -> list[ChoiceState]:
        """`prompt`, then `choices`, for parameters that may have been assigned to since made."""
        check_params(params)
        prompt = self.prompt(given, params.truncate_prompt_tokens)
        grammar = self.grammar(params, "structured_outputs")
        return self.choices(prompt, params, priority=priority, grammar=grammar)

    def prompt(
        self,
        given: Any,
        keep_last: int | None = None,
        add_special: bool = True,
        literal: Sequence[tuple[int, int]] = (),
    ) -> Prompt:
        """From a string, token ids, or a dict with `prompt` or `prompt_token_ids`.

        Markers in the `literal` spans of a string stay text.
        """
        self.require_task("generate")
        salt, photos = None, []
        if isinstance(given, Mapping):
            if unknown := given.keys() - _PROMPT_KEYS:
                raise RequestError(f"a prompt's {unknown.pop()!r} is not supported", "prompt")
            salt = given.get("cache_salt")
            if media := given.get("multi_modal_data"):
                photos = self.photos(media)
            given = given.get("prompt_token_ids", given.get("prompt"))
        salt = self.checked_salt(salt)
        if keep_last == -1:
            keep_last = self.context - 1

        text = given if isinstance(given, str) else None
        if text is not None:
            if photos:
                given, literal = self.model.images.written_out(text, literal, photos)
            given = self._encode(given, add_special, keep_last, literal, salt)
        known = text and self.model.require_tokenizer("prompt").size <= self._vocab_size
        token_ids = given if known else self._packed_ids(given, "prompt")
        if keep_last:
            token_ids = token_ids[-keep_last:]
        if not token_ids:
            raise RequestError("the prompt has no tokens", "prompt")
        if len(token_ids) >= self.context:
            raise self._too_long(str(len(token_ids)))
        tiles = self.model.images.tiles(token_ids, photos, salt) if photos else ()
        return Prompt(token_ids, text, salt, tiles)

    def photos(self, media: Any) -> list["Photo"]:
        """From vLLM's `multi_modal_data`. Only their headers are read."""
        if not isinstance(media, Mapping) or media.keys() != {"image"}:
            raise RequestError("multi_modal_data may hold only an image, or a list", "prompt")
        given = media["image"] if isinstance(media["image"], list | tuple) else [media["image"]]
        return self.model.images.open(given) if given else []

    def infill(
        self,
        prefix: str,
        suffix: str,
        files: Sequence[tuple[str, str]] = (),
        room: int | None = None,
        cache_salt: str | None = None,
        param: str = "suffix",
    ) -> Prompt:
        """For the code between the two. `files` are the names and texts of others, as context.

        With `room` it is cut to that many tokens, and the caller must have bounded the texts.
        """
        from tandem.text.infill import InfillFormat

        self.require_task("generate")
        tokenizer = self.model.require_tokenizer(param)

        def encode(text: str) -> list[int]:
            literal = [(0, len(text))]
            if room is None:
                return self._encode(text, False, None, literal)
            return tokenizer.encode(text, False, literal)

        form = InfillFormat(tokenizer, param)
        token_ids, truncated = form.token_ids((prefix, suffix), files, encode, room)
        prompt = self.prompt({"prompt": token_ids, "cache_salt": cache_salt})
        return replace(prompt, stop_ids=form.stop_ids, truncated=truncated)

    def choices(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        priority: int = 0,
        grammar: str | None = None,
        shown_ids: frozenset[int] = frozenset(),
        starts_text: bool = False,
    ) -> list[ChoiceState]:
        """One for each of `n`. `shown_ids` are special tokens to keep in the text regardless.

        `starts_text` is for a reply, which does not continue the words of the prompt.
        """
        check_integer("priority", priority, -(2**63), 2**63 - 1)

        params = self.model.defaults.applied_to(params)
        eos_ids = self.model.eos_token_ids
        if prompt.stop_ids:
            eos_ids = eos_ids.union(i for i in prompt.stop_ids if i < self._vocab_size)
        # A finished grammar allows nothing else, so it cannot ignore the end of the sequence.
        stop_ids = frozenset() if params.ignore_eos and grammar is None else eos_ids
        if params.stop_token_ids is not None:
            stop_ids = _shared(
                stop_ids.union(self.checked_ids(params.stop_token_ids, "stop_token_ids"))
            )
        room = self.context - len(prompt.ids)
        max_tokens = room if params.max_tokens is None else min(int(params.max_tokens), room)
        sampling, allowed = self._sampling_fields(params), self._allowed_ids(params)
        banned = self._bad_words(params) if params.bad_words else ()

        labels = sampling["logprob_token_ids"] = self._labels(params)
        top = len(labels) or self.alternatives("logprobs", params.logprobs)
        prompt_top = self.alternatives("prompt_logprobs", params.prompt_logprobs)

        ids = [self.new_id() for _ in range(params.n)]
        requests = [
            Request(
                id=request_id,
                token_ids=prompt.ids,
                prompt_len=len(prompt.ids),
                max_tokens=max_tokens,
                sampling=Sampling(**sampling, choice=index),
                stop_token_ids=stop_ids,
                min_tokens=min(int(params.min_tokens), max_tokens),
                allowed_token_ids=allowed,
                bad_words=banned,
                grammar=grammar,
                logprobs=top,
                prompt_logprobs=None if index else prompt_top,
                priority=int(priority),
                cache_salt=prompt.cache_salt,
                tiles=prompt.tiles,
                adapter=self._adapter,
                group=ids[0] if len(ids) > 1 else None,
            )
            for index, request_id in enumerate(ids)
        ]
        stops = stop_strings(params) if params.stop else []
        by_lines = params.n_indent > 0 or params.t_max_predict_ms > 0
        needs_text = "stop" if stops else "a limit by lines" if by_lines else None
        tokenizer = self.model.require_tokenizer(needs_text) if needs_text else self.model.tokenizer
        if tokenizer is None or not params.detokenize:
            return [ChoiceState(i, prompt, request, eos_ids) for i, request in enumerate(requests)]

        from tandem.api.text_choice import TextChoice
        from tandem.text.detokenizer import Detokenizer
        from tandem.text.stops import LineLimits
        from tandem.text.tokenizer import well_formed

        hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        hidden = hidden - shown_ids if shown_ids else hidden
        stops = [well_formed(stop) for stop in stops]
        include_stop = bool(params.include_stop_str_in_output)
        return [
            TextChoice(
                i,
                prompt,
                request,
                eos_ids,
                Detokenizer(tokenizer, hidden, starts_text),
                stops,
                include_stop,
                LineLimits(params.n_indent, params.t_max_predict_ms / 1e3) if by_lines else None,
            )
            for i, request in enumerate(requests)
        ]

    def grammar(self, params: SamplingParams, param: str) -> str | None:
        """`param` is the caller's name for the structured output, for errors."""
        if params.structured_outputs is None:
            return None
        from tandem.text.grammar import checked_grammar, output_rule

        self.model.require_tokenizer(param)
        rule = output_rule(vars(params.structured_outputs), param)
        return checked_grammar(f"start: {rule}", param)

    def require_task(self, task: str) -> None:
        if (own := self.model.opened.task) != task:
            kind, use = _TASKS[own]
            raise RequestError(
                f"{self.model.name} is {kind}, not {_TASKS[task][0]}; use {use}", "model"
            )

    def new_id(self) -> int:
        return next(self._ids)

    def checked_salt(self, salt: Any) -> str:
        if salt is not None and not (isinstance(salt, str) and len(salt) <= _MAX_SALT_LENGTH):
            raise RequestError(
                f"cache_salt must be a string of at most {_MAX_SALT_LENGTH} characters",
                "cache_salt",
            )
        return self._epoch + (ascii(salt) if salt else "")

    def forget_prefixes(self) -> None:
        """No later prompt finds an earlier one's pages, wherever they are. They then age out."""
        self._epoch = secrets.token_hex(8)

    def checked_ids(self, given: Any, name: str) -> list[int]:
        """A copy, of plain integers that the model has embeddings for."""
        return self._packed_ids(given, name).tolist()

    def _packed_ids(self, given: Any, name: str) -> "array[int]":
        if isinstance(given, np.ndarray):
            given = given.tolist()
        if not isinstance(given, Sequence | set | frozenset) or isinstance(given, str | bytes):
            expected = "a string or token ids" if name == "prompt" else "a list of token ids"
            raise RequestError(f"{name} must be {expected}, not {type(given).__name__}", name)
        try:
            packed = array("I", given)
            if np.frombuffer(packed, np.uint32).max(initial=0) < self._vocab_size:
                return packed
        except (TypeError, OverflowError):
            pass
        raise RequestError(
            f"{name} may hold only token ids, which are integers from 0 to {self._vocab_size - 1}",
            name,
        )

    def _encode(
        self,
        text: str,
        add_special: bool,
        keep_last: int | None,
        literal: Sequence[tuple[int, int]],
        salt: str | None = None,
    ) -> list[int]:
        tokenizer = self.model.require_tokenizer("prompt")
        # Models depend on their BOS, so a cut keeps it, whether tokenizer or template wrote it.
        leading = tokenizer.leading_ids if keep_last else []
        if leading and not add_special and not text.startswith(tokenizer.decode(leading)):
            leading = []
        # Tokenizing takes a hundred times the text's memory, so measure a suspect one in slices.
        if len(text) > max(8 * self.context, _SLICE):
            count = 0
            for end in range(len(text), 0, -_SLICE):
                start = max(0, end - _SLICE)
                count += len(tokenizer.encode(text[start:end], False)) - _TOKENS_ADDED_BY_A_CUT
                if count >= self.context:
                    if not keep_last or keep_last >= self.context:
                        raise self._too_long(f"at least {count}")
                    text = text[start:]
                    literal = [(first - start, last - start) for first, last in literal]
                    break
        if salt is not None and self.model.caches_prefixes:
            token_ids = self._turns.encode(text, add_special, literal, salt)
        else:
            token_ids = tokenizer.encode(text, add_special, literal)
        if keep_last and len(leading) < keep_last < len(token_ids):
            return leading + token_ids[len(leading) - keep_last :]
        return token_ids

    @functools.cached_property
    def _turns(self) -> "TurnCache":
        from tandem.text.turns import TurnCache

        return TurnCache(self.model.require_tokenizer("prompt"))

    def _too_long(self, length: str) -> RequestError:
        # Clients recognise overflow by these two phrases.
        return RequestError(
            f"This model's maximum context length is {self.context} tokens, one of them for "
            f"the answer. The prompt is too long: {length} tokens > {self.context - 1} maximum",
            "prompt",
            "context_length_exceeded",
        )

    def _sampling_fields(self, params: SamplingParams) -> dict[str, Any]:
        unseeded = params.seed is None or params.seed == -1
        window = params.repeat_last_n
        penalties = {name: float(getattr(params, name)) for name in _PENALTIES if window != 0}
        if window:
            penalties["penalty_window"] = int(window if 0 < window < self.context else self.context)
        return {
            **penalties,
            "logprobs_mode": self.model.options.logprobs_mode,
            "temperature": float(params.temperature)
            if params.temperature >= _GREEDY_BELOW
            else 0.0,
            "top_k": int(params.top_k) if 0 < params.top_k < self._vocab_size else 0,
            "top_p": max(float(params.top_p), _LEAST_TOP_P),
            "min_p": float(params.min_p),
            "logit_bias": self._logit_bias(params.logit_bias) if params.logit_bias else {},
            "seed": self._seeds.getrandbits(63) if unseeded else _optional_int(params.seed),
        }

    def alternatives(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count, most = (
            int(self._vocab_size if asked == -1 else asked),
            self.model.options.max_logprobs,
        )
        if 0 <= most < count:
            raise RequestError(f"{name} is {asked}, above max_logprobs, which is {most}", name)
        return min(count, self._vocab_size)

    def _labels(self, params: SamplingParams) -> tuple[int, ...]:
        name, given = "logprob_token_ids", params.logprob_token_ids
        labels = [] if given is None else self.checked_ids(given, name)
        if len(labels) > MAX_LABELS:
            raise RequestError(f"{name} may hold at most {MAX_LABELS} ids", name)
        if labels and params.logprobs not in (None, 0, len(labels)):
            raise RequestError(f"with {name}, logprobs must be their number or unset", name)
        return tuple(dict.fromkeys(labels))

    def _logit_bias(self, biases: Mapping[Any, float]) -> dict[int, float]:
        # JSON can only have strings for keys.
        keys = [
            int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
            for key in biases
        ]
        values = [float(max(-_LARGEST_BIAS, min(_LARGEST_BIAS, bias))) for bias in biases.values()]
        return dict(zip(self.checked_ids(keys, "logit_bias"), values, strict=True))

    def _bad_words(self, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
        tokenizer = self.model.require_tokenizer("bad_words")
        words = {tuple(tokenizer.encode(word, False)) for word in bad_words(params)}
        return _shared(tuple(sorted(words - {()})))

    def _allowed_ids(self, params: SamplingParams) -> frozenset[int] | None:
        if params.allowed_token_ids is None:
            return None
        allowed = self.checked_ids(params.allowed_token_ids, "allowed_token_ids")
        if not allowed or min(allowed) >= (self.model.tokenizer_size or self._vocab_size):
            raise RequestError("allowed_token_ids must allow some token", "allowed_token_ids")
        return _shared(frozenset(allowed))


@functools.lru_cache(4)
def _shared(token_ids: T) -> T:
    """The first of equal collections, so that the prompts of one call hold one copy."""
    return token_ids


def _optional_int(value: int | None) -> int | None:
    return None if value is None else int(value)
