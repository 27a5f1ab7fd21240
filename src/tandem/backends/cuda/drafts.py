"""`DeviceDrafts`, and how a step that was planned with slack is moved to where it belongs."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from tandem.backends.backend import Batch
from tandem.backends.cuda.kernels.drafts import copy_kernel, look_up_kernel, verify_kernel
from tandem.backends.cuda.launch import Launcher, download
from tandem.backends.cuda.rows import Rows
from tandem.backends.cuda.sampler import Sampler
from tandem.backends.cuda.step import Step

_NO_SPANS = np.zeros((1, 4), np.int32)


class Drafts:
    def __init__(self, launch: Launcher, step: Step, rows: Rows, sampler: Sampler) -> None:
        self._launch, self._step, self._rows, self._sampler = launch, step, rows, sampler
        self._accepted = rows.data.new_zeros(len(rows.data))
        self._side = self._accepted, rows.data[0, rows.tokens_at :], rows.stride

    def compile(self) -> None:
        self._verify(_NO_SPANS)
        self.look_up(_NO_SPANS)
        self.copy(self, _NO_SPANS)

    def verify(self, spans: np.ndarray) -> Callable[[], np.ndarray]:
        self._verify(spans)
        return download(self._accepted)

    def look_up(self, spans: np.ndarray) -> None:
        self._run(look_up_kernel, spans, *self._side, num_warps=16)

    def copy(self, source: "Drafts", spans: np.ndarray) -> None:
        self._run(copy_kernel, spans, source._side, self._side, self._rows.vocab, num_warps=1)

    def move_step(self, batch: Batch, sections: Iterable[int]) -> None:
        """Once it is sent. `sections` are recurrent layers' if it replays, and else attention's."""
        places = self._step.row_places(sections, of_tokens=not batch.replays)
        # What follows a row is a position, and in a recurrent item then what its state keeps.
        self.move(self._step.words, places + 1 + batch.replays, self._step.sent[places], batch)

    def move(self, words: torch.Tensor, places: np.ndarray, rows: np.ndarray, batch: Batch) -> None:
        """Adds to each of these words the right drafts of its row, if that has slack."""
        assert batch.slack is not None
        has_slack = np.zeros(len(self._accepted), bool)
        has_slack[batch.rows] = batch.slack
        moves = self._launch.gpu.upload(np.stack([places, rows]).compress(has_slack[rows], 1))
        words.index_add_(0, moves[0], self._accepted.index_select(0, moves[1]))

    def _verify(self, spans: np.ndarray) -> None:
        draws = self._sampler.token_ids, self._sampler.replaced
        self._run(verify_kernel, spans, self._accepted, *draws, num_warps=1)

    def _run(self, kernel: Any, spans: np.ndarray, *arguments: Any, num_warps: int) -> None:
        torch.cuda.set_device(self._launch.gpu.device)
        uploaded = self._launch.gpu.upload(spans)
        self._launch(kernel, (len(spans),), uploaded, *arguments, num_warps=num_warps, first=True)
