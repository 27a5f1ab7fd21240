"""What images change in a step. Those that hold one are few, so they run outside the graphs."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn import functional

from tandem.backends.backend import Batch
from tandem.backends.cuda.launch import Gpu
from tandem.backends.cuda.places import Places
from tandem.backends.cuda.pool import Pool
from tandem.backends.cuda.rows import Rows
from tandem.backends.cuda.step import count_within
from tandem.graph import nodes
from tandem.messages import PAGE_SIZE


class Images:
    def __init__(self, gpu: Gpu, rows: Rows, pool: Pool, places: Places) -> None:
        self._gpu, self._rows, self._pool, self._places = gpu, rows, pool, places
        self._batch: Batch | None = None
        self._turned_apart = np.empty(0, np.intp)

    @contextmanager
    def of(self, batch: Batch) -> Iterator[bool]:
        """Around the launches of its layers. Outside it, the other methods do nothing.

        It gives whether they have anything to do. Text after an image is only turned otherwise.
        """
        images, self._turned_apart = batch.images, self._turned_apart[:0]
        assert images
        if (rotary := images.rotary) is not None:
            positions = batch.starts.repeat(batch.counts) + count_within(batch.counts)
            self._gpu.upload((positions - rotary[:, 0]).astype(np.int32), self._places.lags)
            self._turned_apart = np.flatnonzero((rotary != rotary[:, :1]).any(1))
        self._batch = batch
        try:
            yield bool(len(images.places) or len(self._turned_apart) or images.ends is not None)
        finally:
            self._batch = None
            self._places.lags.zero_()

    def splice(self, residual: torch.Tensor | None, *norm: torch.Tensor) -> None:
        """After `embed_kernel`. `norm` is the next one's weight, output and squares, if any."""
        if not (images := self._batch and self._batch.images):
            return
        upload = self._gpu.upload
        if len(images.places) and residual is not None:
            places = upload(images.places).long()
            residual[places] = rows = upload(images.rows).bfloat16()
            if norm:
                weight, normed, squares = norm
                normed[places] = (rows.float() * weight).bfloat16()
                squares[places] = rows.double().square().sum(1)
        if images.rotary is not None and len(apart := self._turned_apart):
            positions, pairs = upload(images.rotary[apart]).long(), images.rotary.shape[1]
            each = torch.arange(pairs, device=positions.device)
            arguments = self._places.arguments
            for (table, _), (out, _) in zip(
                arguments["ropes"], arguments["rotations"], strict=True
            ):
                out[upload(apart), : 2 * pairs] = table[positions, each].flatten(1)

    def look_ahead(self, node: nodes.Attention, queries: torch.Tensor, out: torch.Tensor) -> None:
        """After the causal kernels: attends again for the tokens that see later ones."""
        batch, spec = self._batch, node.spec
        if not batch or not (images := batch.images) or images.ends is None:
            return
        if images.windowed_only and not spec.window:
            return
        assert not (spec.softcap or node.sinks)
        rows = batch.rows.repeat(batch.counts).tolist()
        marks = zip(rows, images.ends.tolist(), strict=True)
        token = 0
        for (row, end), run in itertools.groupby(marks):
            count = len(list(run))
            own, token = slice(token, token + count), token + count
            if end:
                out[own] = self._attend(node, queries[own], row, end)

    def _attend(self, node: nodes.Attention, q: torch.Tensor, row: int, end: int) -> torch.Tensor:
        """The queries stand at the last positions before `end`."""
        spec, pool, device = node.spec, self._pool, q.device
        window = spec.window or end
        seen = torch.arange(max(end - len(q) + 1 - window, 0), end, device=device)
        table = self._rows.tables_at[pool.layout.kv[node].table]
        pages = self._rows.data[row, table + seen // PAGE_SIZE].long()
        plane = PAGE_SIZE * spec.head_dim
        starts = (
            pages * (2 * plane * spec.kv_heads + pool.gap(node)) + seen % PAGE_SIZE * spec.head_dim
        )
        planes = torch.arange(2 * spec.kv_heads, device=device)[:, None] * plane + starts
        stored = pool.layers[node].unfold(0, spec.head_dim, 1)[planes]
        if stored.dtype == torch.uint8:
            stored = stored.view(torch.float8_e4m3fn).bfloat16()
        both = stored.unflatten(0, (-1, 2)).repeat_interleave(spec.heads // spec.kv_heads, 0)
        mask = seen > torch.arange(end - len(q), end, device=device)[:, None] - window
        heads = q.unflatten(1, (spec.heads, -1)).transpose(0, 1)
        keys, values = both[None].unbind(2)
        attended = functional.scaled_dot_product_attention(heads[None], keys, values, mask)
        return attended[0].transpose(0, 1).flatten(1)
