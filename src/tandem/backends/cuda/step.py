"""A step's description on the device: where its tokens stand, and the kernels' lists of items."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np
import torch
import triton

from tandem.backends.backend import Batch, Limits
from tandem.backends.cuda import layout
from tandem.backends.cuda.launch import Gpu

NO_ITEMS = np.zeros((0, layout.ITEM_FIELDS.value), np.int32)


class Step:
    """See `layout.py`. Every list is added before the buffer is first used."""

    def __init__(self, gpu: Gpu, limits: Limits) -> None:
        self._gpu = gpu
        self.sent = np.zeros(0, np.int32)
        self._directory, self._size = 0, layout.HEADER.value + 2 * limits.step_tokens

    def add_list(self, most_items: int) -> int:
        """Returns its section: where its count and offset lie in the directory."""
        assert "words" not in vars(self)
        self._directory += 2
        self._size += most_items * layout.ITEM_FIELDS.value
        return self._directory - 2

    @cached_property
    def words(self) -> torch.Tensor:
        self._directory = triton.cdiv(self._directory, 4) * 4
        return torch.zeros(self._directory + self._size, dtype=torch.int32, device=self._gpu.device)

    @cached_property
    def tokens(self) -> torch.Tensor:
        """What follows the directory."""
        return self.words[self._directory :]

    def send(self, runs: np.ndarray, lists: Mapping[int, np.ndarray]) -> int:
        """Returns the number of tokens."""
        tokens, places = int(runs[-1, 0] + runs[-1, 1]), runs[:, 2:4]
        if tokens > len(runs):
            places = places.repeat(runs[:, 1], axis=0)
            places[:, 1] += count_within(runs[:, 1])
        head = [0] * (self._directory + layout.HEADER.value)
        head[self._directory], offset = tokens, len(head) + places.size
        for section, items in lists.items():
            head[section : section + 2] = len(items), offset
            offset += items.size
        self.sent = np.concatenate([head, places, *lists.values()], None, dtype=np.int32)
        self._gpu.upload(self.sent, self.words)
        return tokens

    def row_places(self, sections: Iterable[int], of_tokens: bool) -> np.ndarray:
        """The words that name a row, in these lists of the last step and perhaps in its tokens."""
        sent, fields = self.sent, layout.ITEM_FIELDS.value
        tokens = 2 * np.arange(sent[self._directory] * of_tokens) + layout.HEADER.value
        items = (sent[at + 1] + fields * np.arange(sent[at]) + 2 for at in sections)
        return np.concatenate([self._directory + tokens, *items])


def runs_of(batch: Batch) -> np.ndarray:
    """An item for each request, with the four fields that all items have."""
    runs = np.zeros((len(batch.rows), layout.ITEM_FIELDS.value), np.int32)
    firsts = batch.counts.cumsum() - batch.counts
    for field, column in enumerate((firsts, batch.counts, batch.rows, batch.starts)):
        runs[:, field] = column
    return runs


def pieces(runs: np.ndarray, most: int) -> np.ndarray:
    """The runs as items of at most so many tokens."""
    counts = -(-runs[:, 1] // most)
    items, skipped = runs.repeat(counts, axis=0), count_within(counts) * most
    items[:, 0] += skipped
    items[:, 1] = np.minimum(items[:, 1] - skipped, most)
    items[:, 3] += skipped
    return items


def count_within(lengths: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
