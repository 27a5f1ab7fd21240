"""The blocking Python API, with the engine in this process if one device does it all."""

import importlib
import logging
import numbers
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from tandem.api.adapters import LoRARequest, RequestedAdapters
from tandem.api.chat_options import ChatOptions, spelling_out_chat_options
from tandem.api.local import no_full_collections, run_to_completion
from tandem.api.metrics import Metric, engine_metrics
from tandem.api.outputs import OutputBuilder
from tandem.api.params import SamplingParams
from tandem.api.pooling import PooledChoice, Pooler, PoolingParams, paired
from tandem.api.prepare import Preparer
from tandem.api.results import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tandem.api.runtime import Runtime, Weights
from tandem.api.settings import split_options
from tandem.api.tokenizer import HfTokenizer
from tandem.api.vllm_arguments import with_vllm_parameters
from tandem.engine.engine import Engine
from tandem.errors import EngineError, RequestError
from tandem.messages import Update

if TYPE_CHECKING:
    from tandem.api.engine_args import EngineArgs
    from tandem.api.placed import PlacedEngine

log = logging.getLogger(__name__)

T = TypeVar("T")
PromptInput = str | Mapping[str, Any] | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
OnResult = Callable[[int, RequestOutput], object]


class LLM:
    """A model, loaded and ready to generate. docs/python-api.md lists the options."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        engine_options, front_options = split_options(model, options)
        self._runtime = Runtime(engine_options, front_options)
        self._model = self._runtime.model
        self._adapters = RequestedAdapters(self._model, engine_options)
        self._preparer = Preparer(self._model, self._runtime.engine.info)
        self._pooler = Pooler(self._model, self._preparer)
        self._lock = threading.RLock()
        self._in_use = False

    @classmethod
    def from_engine_args(cls, engine_args: "EngineArgs") -> Self:
        return cls(**vars(engine_args))

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its answer can hold together."""
        return self._preparer.context

    def get_tokenizer(self) -> HfTokenizer:
        return HfTokenizer(self._model)

    def get_default_sampling_params(self) -> SamplingParams:
        """The sampling that the checkpoint's generation_config.json recommends."""
        return SamplingParams(**self._model.sampling_defaults)

    @with_vllm_parameters
    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: Adapters = None,
        on_result: OnResult | None = None,
    ) -> list[RequestOutput]:
        """One result per prompt, in order. An invalid prompt raises before any of them runs.

        A grammar that does not compile raises a little later, while the first prompts run.
        `on_result` is given each prompt's number and result as it finishes. Ctrl-C waits for it.
        """
        batch = _as_batch(prompts)

        def prepare(preparer: Preparer, *request: Any) -> OutputBuilder:
            return OutputBuilder(preparer.request(*request), preparer.model.tokenizer)

        return self._run(
            prepare, batch, sampling_params, priority, lora_request, use_tqdm, on_result
        )

    @with_vllm_parameters
    @spelling_out_chat_options
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        lora_request: Adapters = None,
        on_result: OnResult | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """One result for a conversation, or one each for a list of them."""
        from tandem.api.chatting import chat_outputs

        batch = _as_list(messages, "messages")
        if not batch or not isinstance(batch[0], list | tuple):
            batch = [batch]
        given = None if chat_template is None else self._model.chat_with(chat_template)

        def prepare(preparer: Preparer, *request: Any) -> OutputBuilder:
            return chat_outputs(given or preparer.model.chat, preparer, *request, **options)

        return self._run(prepare, batch, sampling_params, None, lora_request, use_tqdm, on_result)

    @with_vllm_parameters
    @no_full_collections()
    def embed(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, in order."""
        params = _pooling_params(pooling_params, truncate_prompt_tokens)
        choices = self._pool(self._pooler.embed(_as_batch(prompts), params), use_tqdm)
        return [
            EmbeddingRequestOutput(
                str(c.request.id), c.prompt.token_ids, EmbeddingOutput(values.tolist())
            )
            for c, values in zip(choices, PooledChoice.embeddings(choices), strict=True)
        ]

    @with_vllm_parameters
    @no_full_collections()
    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[ScoringRequestOutput]:
        """A score for each document: against the one query, or against its own."""
        params = _pooling_params(pooling_params, truncate_prompt_tokens)
        choices = self._pooler.score(paired(queries, documents), params)
        return [
            ScoringRequestOutput(str(c.request.id), c.prompt.token_ids, ScoringOutput(c.score))
            for c in self._pool(choices, use_tqdm)
        ]

    def get_metrics(self) -> list[Metric]:
        return engine_metrics(self._engine.stats())

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Later prompts are computed afresh."""
        self._preparer.forget_prefixes()
        return True

    def sleep(self, level: int = 1) -> None:
        """Gives the device's memory back. At every level, waking reads the weights' files again."""
        with self._turn():
            self._runtime.sleep()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """With vLLM's `tags`, it sleeps on until both "weights" and "kv_cache" have been named."""
        with self._turn():
            self._runtime.wake_up(tags)
            if not self._runtime.asleep:
                self._preparer.context = self._engine.info.max_model_len

    def is_sleeping(self) -> bool:
        return bool(self._runtime.asleep)

    def load_weights(self, weights: Weights) -> None:
        """From another checkpoint of this model, or from some tensors under transformers' names.

        The engine starts again, with empty caches, when it is next needed.
        """
        with self._turn():
            self._runtime.load_weights(weights)

    @property
    def _engine(self) -> "Engine | PlacedEngine":
        return self._runtime.engine

    def _pool(self, choices: list[PooledChoice], use_tqdm: bool) -> list[PooledChoice]:
        with self._turn(), _progress(len(choices), use_tqdm, "Encoding", "input") as advance:

            def finished(update: Update) -> None:
                if update.error:
                    raise EngineError(update.error)
                advance()

            run_to_completion(self._engine, [*choices], finished)
        return choices

    def _run(
        self,
        prepare: Callable[[Preparer, Any, SamplingParams, int], OutputBuilder],
        prompts: list[Any],
        params: SamplingParams | Sequence[SamplingParams] | None,
        priority: Sequence[int] | None,
        adapters: Adapters,
        use_tqdm: bool,
        on_result: OnResult | None,
    ) -> list[RequestOutput]:
        each_adapter = _one_each(adapters, len(prompts), "lora_request")
        preparers = self._adapters.preparers(each_adapter, self._preparer)
        each_params = _one_each(params, len(prompts), "sampling_params")
        each_priority = _one_each(0 if priority is None else priority, len(prompts), "priority")
        groups: list[OutputBuilder] = []

        def refusal(number: int, error: RequestError) -> RequestError:
            where = f"prompt {number}: " if len(prompts) > 1 else ""
            return RequestError(f"{where}{error}", error.param, error.code)

        for preparer, given, own_params, own_priority in zip(
            preparers, prompts, each_params, each_priority, strict=True
        ):
            if own_params is None:
                own_params = SamplingParams(**preparer.model.sampling_defaults)
            try:
                groups.append(prepare(preparer, given, own_params, own_priority))
            except RequestError as error:
                raise refusal(len(groups), error) from None
        choices = {
            c.request.id: (number, c) for number, own in enumerate(groups) for c in own.choices
        }
        faults: list[str | None] = []

        with self._turn(), _progress(len(choices), use_tqdm) as advance:

            def finished(update: Update) -> None:
                advance()
                number, choice = choices[update.id]
                if update.engine_fault:
                    faults.append(update.error)
                elif update.error and not choice.token_ids:
                    # Grammars compile as the first prompts run, so little is lost.
                    raise refusal(number, RequestError(update.error, "structured_outputs"))
                elif update.error:
                    log.warning("Request %d failed: %s", update.id, update.error)
                if on_result and all(own.finish_reason for own in groups[number].choices):
                    on_result(number, groups[number].build())

            run_to_completion(self._engine, [choice for _, choice in choices.values()], finished)
        if faults and len(faults) == len(choices):
            raise EngineError(faults[0])
        return [group.build() for group in groups]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self._in_use:
                raise EngineError("on_result cannot use the LLM that calls it")
            try:
                self._in_use = True
                yield
            finally:
                self._in_use = False


@contextmanager
def _progress(
    total: int, shown: bool, doing: str = "Generating", unit: str = "answer"
) -> Iterator[Callable[[], object]]:
    if not shown:
        yield lambda: None
        return
    # The one that also suits notebooks takes twice as long to import.
    tqdm = importlib.import_module("tqdm.auto" if "IPython" in sys.modules else "tqdm").tqdm

    with tqdm(total=total, desc=doing, unit=unit) as bar:
        yield bar.update


def _as_batch(prompts: Any) -> list[Any]:
    batch = [prompts] if isinstance(prompts, str | Mapping) else _as_list(prompts, "prompts")
    return [batch] if batch and isinstance(batch[0], numbers.Integral) else batch


def _pooling_params(given: PoolingParams | None, truncate: int | None) -> PoolingParams:
    if not isinstance(params := given or PoolingParams(), PoolingParams):
        raise RequestError("pooling_params must be one PoolingParams", "pooling_params")
    return params if truncate is None else replace(params, truncate_prompt_tokens=truncate)


def _as_list(given: Any, name: str) -> list[Any]:
    try:
        return list(given)
    except TypeError:
        raise RequestError(f"{name} must be a list, not {type(given).__name__}", name) from None


def _one_each(given: T | Sequence[T], count: int, name: str) -> Sequence[T]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"there are {count} prompts, but {name} has {len(given)} entries", name)
    return given
