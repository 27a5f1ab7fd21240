"""Which tokens a request may draw next: its grammar, its allowed ids and `min_tokens`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from tandem.messages import Request


class Grammar(Protocol):
    """Allows only stop tokens once it is complete. Either method may raise RequestError."""

    def fill_mask(self, words: np.ndarray) -> None:
        """Sets bit t % 32 of int32 word t // 32 for each token t that may come next."""

    def advance(self, token_id: int) -> None: ...

    def fork(self) -> "Grammar":
        """A copy at the same place, to try draft tokens on."""


class Constraint:
    def __init__(self, request: Request, grammar: Grammar | None, vocab_size: int) -> None:
        self.grammar = grammar
        self._words = -(-vocab_size // 32)
        allowed = request.allowed_token_ids
        self._allowed = None if allowed is None else self._mask_of(allowed)
        self._stop_token_ids = request.stop_token_ids
        self._earliest_stop = request.prompt_len + request.min_tokens
        self._not_stops = ~self._mask_of(request.stop_token_ids) if request.min_tokens else None
        self._real_tokens = np.packbits(
            np.arange(self._words * 32) < vocab_size, bitorder="little"
        ).view(np.int32)
        self.advance(request.token_ids[request.prompt_len :])

    @staticmethod
    def needed(request: Request, grammar: Grammar | None) -> bool:
        return bool(grammar or request.min_tokens or request.allowed_token_ids is not None)

    def advance(self, token_ids: Iterable[int]) -> None:
        if self.grammar:
            for token_id in token_ids:
                self.grammar.advance(token_id)

    def masks(self, position: int, drafts: Sequence[int] = ()) -> Iterator[np.ndarray | None]:
        """For the token at `position`, then for the one after each draft. None allows all.

        Ends at a draft after which nothing will be drawn: a forbidden one, or a stop.
        """
        grammar = self.grammar
        yield (mask := self._mask(position, grammar))
        for offset, token_id in enumerate(drafts, 1):
            forbidden = mask is not None and not (
                token_id < 32 * len(mask) and int(mask[token_id // 32]) >> token_id % 32 & 1
            )
            if forbidden or token_id in self._stop_token_ids:
                return
            if grammar:
                grammar = grammar.fork() if grammar is self.grammar else grammar
                grammar.advance(token_id)
            yield (mask := self._mask(position + offset, grammar))

    def _mask(self, position: int, grammar: Grammar | None) -> np.ndarray | None:
        """A weaker rule that would leave no token gives way to the stronger ones before it."""
        rules = [self._allowed, self._not_stops if position < self._earliest_stop else None]
        if grammar:
            words = np.zeros(self._words, np.int32)
            grammar.fill_mask(words)
            rules.insert(0, words)
        mask = self._real_tokens
        for rule in rules:
            if rule is not None and (narrower := mask & rule).any():
                mask = narrower
        return None if mask is self._real_tokens else mask

    def _mask_of(self, token_ids: Iterable[int]) -> np.ndarray:
        bits = np.zeros(self._words * 32, bool)
        bits[[token_id for token_id in token_ids if token_id < len(bits)]] = True
        return np.packbits(bits, bitorder="little").view(np.int32)
