"""Each running request's settings, page tables and tokens, on the device. See `layout.py`."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import triton

from tandem.backends.backend import Limits
from tandem.backends.cuda import layout
from tandem.backends.cuda.kernels.copies import scatter_kernel
from tandem.backends.cuda.launch import Launcher
from tandem.backends.sampling import noise_key
from tandem.scheduling.plan import Joined, PageRun, TokenRun

_BLOCK = 1024
_OWN_COPY = 4096
"""So many tokens take longer to give a place each than to copy by themselves."""


class Rows:
    def __init__(self, launch: Launcher, limits: Limits, table_lengths: Sequence[int]) -> None:
        self._launch = launch
        self.vocab = limits.sampled_vocab
        lengths = map(_round_up, table_lengths)
        *self.tables_at, self.tokens_at = itertools.accumulate([layout.ROW_PAGES.value, *lengths])
        self.stride = self.tokens_at + _round_up(limits.context + 1)
        device = launch.gpu.device
        self.data = torch.zeros(limits.rows, self.stride, dtype=torch.int32, device=device)

    def from_table(self, table: int) -> torch.Tensor:
        """The rows, shifted so that a kernel finds this table in the place of the first."""
        return self.data[0, self.tables_at[table] - self.tables_at[0] :]

    def write(
        self, joined: Sequence[Joined], pages: Sequence[PageRun], tokens: Sequence[TokenRun] = ()
    ) -> None:
        """A step's changes in one copy and one kernel."""
        starts = [run.row * self.stride + self.tables_at[run.table] + run.first for run in pages]
        runs: list[Sequence[int] | np.ndarray] = [run.pages for run in pages]
        for join in joined:
            starts.append(join.row * self.stride)
            runs.append(self._settings(join))
            if len(join.token_ids) < _OWN_COPY:
                starts.append(starts[-1] + self.tokens_at)
                runs.append(join.token_ids)
            else:
                token_ids = np.asarray(join.token_ids).astype(np.int32)
                self._launch.gpu.upload(token_ids, self.data[join.row, self.tokens_at :])
        starts += [run.row * self.stride + self.tokens_at + run.first for run in tokens]
        runs += [run.token_ids for run in tokens]
        lengths = np.array([len(run) for run in runs])
        count = int(lengths.sum())
        places = np.arange(count) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        patch = self._launch.gpu.upload(
            np.concatenate([places, *runs], dtype=np.int64, casting="unsafe")
        )
        grid = (triton.cdiv(count, _BLOCK),)
        self._launch(scatter_kernel, grid, self.data, patch, count, BLOCK=_BLOCK, first=True)

    def _settings(self, join: Joined) -> np.ndarray:
        sampling = join.sampling
        penalties = (
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        # Within these bounds a temperature's inverse is a normal float32.
        temperature = sampling.temperature and min(max(sampling.temperature, 1e-30), 1e30)
        floats = np.array([temperature, sampling.top_p, sampling.min_p, *penalties], np.float32)
        top_k = sampling.top_k if 0 < sampling.top_k < self.vocab else 0
        biases = sampling.logit_bias
        integers = [
            top_k,
            *noise_key(sampling),
            0 if sampling.penalty_window else join.prompt_len,
            penalties != (1, 0, 0),
            len(biases),
            sampling.penalty_window or 2**31 - 1,
            0,  # The pairs start at an even word.
        ]
        bias_bits = np.array(list(biases.values()), np.float32).view(np.int32).tolist()
        pairs = [word for pair in zip(biases, bias_bits, strict=True) for word in pair]
        return np.array(floats.view(np.int32).tolist() + integers + pairs)


def _round_up(count: int) -> int:
    return triton.cdiv(count, 16) * 16
