"""Pages to and from the host, on streams of their own, so that steps go on meanwhile.

A copy has two legs: a kernel between the pool and a buffer, and a transfer between that buffer and
the host. The kernels run in order, each after the steps that came before it, and a later step waits
for one only if a row is given a page that it touches. Transfers wait for each other only where they
share host memory, so the link works both ways at once, and does not pause for the kernels.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from tandem.backends.cuda.kernels.copies import page_kernel
from tandem.backends.cuda.launch import Launcher
from tandem.backends.pages import COPY_BYTES
from tandem.scheduling.plan import PageRun

_STREAMS_EACH_WAY = 2
"""One's kernel runs during the other's transfer."""


class _Copy(NamedTuple):
    pages: set[int]
    addresses: range
    """In the host's memory."""
    outward: bool
    left_pool: torch.cuda.Event
    done: torch.cuda.Event


class PageCopier:
    def __init__(self, launch: Launcher, pool: torch.Tensor) -> None:
        self._launch, self._pool, self._device = launch, pool, launch.gpu.device
        self._outward, self._inward = (
            itertools.cycle([torch.cuda.Stream(priority=-1) for _ in range(_STREAMS_EACH_WAY)])
            for _ in range(2)
        )
        self._under_way: deque[_Copy] = deque()

    def compile(self) -> None:
        self._launch_kernel(self._pool.new_zeros(1, dtype=torch.int32), self._pool, False)

    def export_pages(self, pages: Sequence[int], out: np.ndarray) -> torch.cuda.Event:
        steps = torch.cuda.current_stream(self._device)
        with self._copying(pages, out, outward=True) as (copy, indices):
            buffer = self._buffer(len(out), torch.uint8)
            self._move(copy, steps, indices, buffer.view(self._pool.dtype))
            self._wait_for_memory(copy)
            torch.from_numpy(out).copy_(buffer, non_blocking=True)
        return copy.done

    def import_pages(self, pages: Sequence[int], data: np.ndarray, dtype: str) -> torch.cuda.Event:
        steps = torch.cuda.current_stream(self._device)
        with self._copying(pages, data, outward=False) as (copy, indices):
            self._wait_for_memory(copy)
            raw = self._buffer(len(data), torch.uint8)
            raw.copy_(torch.from_numpy(data), non_blocking=True)
            buffer = raw.view(torch.uint8 if dtype == "fp8" else getattr(torch, dtype))
            if buffer.dtype != self._pool.dtype:
                buffer = self._buffer(len(buffer), self._pool.dtype).copy_(buffer)
            self._move(copy, steps, indices, buffer)
        return copy.done

    def wait_for(self, runs: Iterable[PageRun]) -> None:
        """Makes later steps wait for the copies that touch these pages."""
        self._forget_finished()
        if self._under_way:
            wanted = {page for run in runs for page in run.pages}
            for copy in reversed(self._under_way):
                if not wanted.isdisjoint(copy.pages):
                    copy.left_pool.wait()
                    break

    @contextmanager
    def _copying(
        self, pages: Sequence[int], memory: np.ndarray, outward: bool
    ) -> Iterator[tuple[_Copy, torch.Tensor]]:
        torch.cuda.set_device(self._device)
        self._forget_finished()
        addresses = range(start := memory.ctypes.data, start + memory.nbytes)
        copy = _Copy(set(pages), addresses, outward, torch.cuda.Event(), torch.cuda.Event())
        stream = next(self._outward if outward else self._inward)
        with torch.cuda.stream(stream):
            yield copy, self._launch.gpu.upload(np.array(pages, np.int32))
            copy.done.record(stream)
        self._under_way.append(copy)

    def _buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """All of one size: torch would keep a block for each size that a stream has asked for."""
        room = max(count, COPY_BYTES // dtype.itemsize)
        return torch.empty(room, dtype=dtype, device=self._device)[:count]

    def _wait_for_memory(self, copy: _Copy) -> None:
        own = copy.addresses
        for other in self._under_way:
            overlap = other.addresses.start < own.stop and own.start < other.addresses.stop
            if overlap and (copy.outward or other.outward):
                other.done.wait()

    def _move(
        self, copy: _Copy, steps: torch.cuda.Stream, indices: torch.Tensor, buffer: torch.Tensor
    ) -> None:
        if buffer.numel() != len(indices) * self._pool[:, 0].numel():
            raise ValueError(f"{buffer.numel():,} values are not {len(indices)} pages")
        stream = torch.cuda.current_stream()
        stream.wait_stream(steps)
        if self._under_way:
            self._under_way[-1].left_pool.wait(stream)
        self._launch_kernel(indices, buffer, copy.outward)
        copy.left_pool.record(stream)

    def _launch_kernel(self, indices: torch.Tensor, buffer: torch.Tensor, outward: bool) -> None:
        layers, pages, heads, *_, head_dim = self._pool.shape
        arguments = self._pool, pages, indices, buffer, int(outward), heads
        grid = len(indices), layers * heads
        self._launch(page_kernel, grid, *arguments, HEAD_DIM=head_dim, first=True)

    def _forget_finished(self) -> None:
        while self._under_way and self._under_way[0].done.query():
            self._under_way.popleft()
