"""The state of each running request, kept on the host."""

from dataclasses import dataclass

import numpy as np

from tandem.backends.backend import Limits
from tandem.messages import PAGE_SIZE, Sampling
from tandem.scheduling.plan import Joined


@dataclass
class Row:
    token_ids: np.ndarray
    pages: np.ndarray
    prompt_len: int = 0
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)

    @classmethod
    def empty(cls, limits: Limits) -> "Row":
        # The last position of the context can still draw a token.
        return cls(np.zeros(limits.context + 1, np.int64), np.zeros(limits.pages_per_row, np.int64))

    def take_over(self, joined: Joined) -> None:
        self.token_ids[: len(joined.token_ids)] = joined.token_ids
        self.prompt_len = joined.prompt_len
        self.sampling = joined.sampling

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """Where these positions' keys and values lie in a layer's cache."""
        return self.pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
