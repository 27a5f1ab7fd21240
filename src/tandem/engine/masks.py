"""Which tokens a request may draw next: its grammar, allowed ids, bad words and `min_tokens`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from tandem.messages import Request
from tandem.scheduling.plan import StepPlan
from tandem.scheduling.scheduler import Scheduler


class Question(NamedTuple):
    """What may come after a request's newest tokens, and after each draft that follows them?"""

    id: int
    token_ids: list[int]
    drafts: list[int]


Answer = list[np.ndarray] | str
"""Masks, which may end before the drafts do, or why the grammar failed. Bit t % 32 of int32 word
t // 32 allows token t. A grammar that is complete allows only the end of the sequence."""


class Grammars(Protocol):
    """Runs requests' grammars beside the engine, so that none can hold up a step."""

    def add(self, request: Request) -> None: ...

    def forget(self, request_id: int) -> None: ...

    def ask(self, questions: list[Question]) -> None: ...

    def collect(self, idle: bool) -> dict[int, Answer]:
        """Waits briefly: for the last questions, or if `idle` for any. A failure needs none."""


class _BadWords:
    """A word's last token is banned wherever the answer ends in its others."""

    def __init__(self, words: tuple[tuple[int, ...], ...], size: int) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for word in words:
            self._endings.setdefault(word[:-1], []).extend(word[-1:] if word[-1] < size else ())
        self._always = _bits(frozenset(self._endings.pop((), ())), size, True)
        self.lengths = sorted({len(start) for start in self._endings})

    def mask(self, answer: list[int], drafts: list[int]) -> np.ndarray:
        recent = answer[-self.lengths[-1] :] + drafts if self.lengths else []
        mask = self._always.copy()
        for length in self.lengths:
            for token_id in self._endings.get(tuple(recent[-length:]), ()):
                mask.view(np.uint32)[token_id // 32] &= ~np.uint32(1 << token_id % 32)
        return mask


@dataclass(slots=True)
class _Masked:
    request: Request
    untold: list[int]
    """Tokens that its grammar has not seen."""
    generated: list[int]
    bad_words: _BadWords | None
    allowed: np.ndarray | None
    not_stops: np.ndarray | None
    answer: list[np.ndarray] = field(default_factory=list)


class Masks:
    """A request whose mask is late is held, and draws in the first step after it has come."""

    def __init__(self, scheduler: Scheduler, vocab_size: int) -> None:
        self.grammars: Grammars | None = None
        self.start_grammars: Callable[[], Grammars | None] = lambda: None
        """Unless they are set before the first request that has one."""
        self._scheduler = scheduler
        self._size = vocab_size
        self._requests: dict[int, _Masked] = {}
        self._with_grammar: set[int] = set()
        self._need_tokens: set[int] = set()
        self._held: set[int] = set()
        self._real_tokens = _bits(frozenset(), vocab_size, True)

    def __bool__(self) -> bool:
        return bool(self._requests)

    @property
    def need_tokens(self) -> bool:
        """Whether a step's masks may depend on the tokens of the step before."""
        return bool(self._need_tokens)

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def add(self, request: Request) -> None:
        if request.grammar is not None:
            self.grammars = self.grammars or self.start_grammars()
            assert self.grammars
            self.grammars.add(request)
            self._with_grammar.add(request.id)
        elif not (request.min_tokens or request.bad_words) and request.allowed_token_ids is None:
            return
        allowed, stops, size = request.allowed_token_ids, request.stop_token_ids, self._size
        bad_words = _bad_words(request.bad_words, size) if request.bad_words else None
        if request.grammar is not None or (bad_words and bad_words.lengths):
            self._need_tokens.add(request.id)
        self._requests[request.id] = _Masked(
            request,
            list(request.token_ids[request.prompt_len :]),
            list(request.token_ids[request.prompt_len :]),
            bad_words,
            None if allowed is None else _bits(frozenset(allowed), size, False),
            _bits(frozenset(stops), size, True) if request.min_tokens else None,
        )

    def forget(self, request_id: int) -> None:
        self._requests.pop(request_id, None)
        self._held.discard(request_id)
        self._need_tokens.discard(request_id)
        if self.grammars and request_id in self._with_grammar:
            self._with_grammar.remove(request_id)
            self.grammars.forget(request_id)

    def advance(self, request_id: int, token_ids: list[int]) -> None:
        if request_id in self._need_tokens:
            masked = self._requests[request_id]
            masked.generated += token_ids
            masked.untold += token_ids
            masked.answer = []

    def ask(self, plan: StepPlan) -> None:
        """Once the host has seen all tokens before the plan's."""
        questions = []
        for entry in plan.sampled if self._with_grammar else ():
            if (id_ := plan.ids[entry]) in self._with_grammar and id_ not in self._held:
                masked = self._requests[id_]
                if not masked.answer:
                    questions.append(Question(id_, masked.untold, plan.drafts.get(entry, [])))
                    masked.untold = []
        if self.grammars and questions:
            self.grammars.ask(questions)

    def collect(self, idle: bool) -> dict[int, str]:
        """Returns the requests whose grammars failed, with the reasons."""
        failures = {}
        answers = self.grammars.collect(idle) if self.grammars and self._with_grammar else {}
        for request_id, answer in answers.items():
            masked = self._requests[request_id]
            if isinstance(answer, str):
                failures[request_id] = answer
            elif request_id in self._held:
                masked.answer = answer[:1]  # Its drafts will be others.
                self._held.remove(request_id)
                self._scheduler.release(request_id)
            else:
                masked.answer = answer
        return failures

    def for_step(self, plan: StepPlan) -> tuple[dict[int, np.ndarray], dict[int, int]]:
        """Masks by the number of the draw; and by place in `plan.sampled`, how many of its draws
        count, where some had no mask."""
        masks: dict[int, np.ndarray] = {}
        counted, first = {}, 0
        for place, entry in enumerate(plan.sampled if self._requests else ()):
            drafts = plan.drafts.get(entry, [])
            draws = len(drafts) + 1
            if masked := self._requests.get(plan.ids[entry]):
                position = plan.starts[entry] + plan.counts[entry] + 1 - draws
                if masked.request.grammar is not None and len(masked.answer) < draws:
                    counted[place] = len(masked.answer)
                for offset in range(counted.get(place, draws)):
                    if (mask := self._mask(masked, drafts[:offset], position + offset)) is not None:
                        masks[first + offset] = mask
                if counted.get(place) == 0:
                    self._held.add(plan.ids[entry])
                    self._scheduler.hold(plan.ids[entry])
            first += draws
        return masks, counted

    def _mask(self, masked: _Masked, drafts: list[int], position: int) -> np.ndarray | None:
        """A weaker rule that would leave no token gives way to the stronger ones before it."""
        early = position < masked.request.prompt_len + masked.request.min_tokens
        rules = (
            *masked.answer[len(drafts) : len(drafts) + 1],
            masked.allowed,
            masked.bad_words.mask(masked.generated, drafts) if masked.bad_words else None,
            masked.not_stops if early else None,
        )
        mask = self._real_tokens
        for rule in rules:
            if rule is not None and (narrower := mask & rule).any():
                mask = narrower
        return None if mask is self._real_tokens else mask


_bad_words = functools.lru_cache(8)(_BadWords)


@functools.lru_cache(8)  # The sequences of one call arrive together, and share their masks.
def _bits(token_ids: frozenset[int], size: int, inverted: bool) -> np.ndarray:
    bits = np.zeros(-(-size // 32) * 32, bool)
    bits[:size] = inverted
    bits[[token_id for token_id in token_ids if token_id < size]] = not inverted
    return np.packbits(bits, bitorder="little").view(np.int32)
